"""What a kernel writes for the host to look at: records of values, and stamps of the clock.

`runtime/log.py` reads the records, and `runtime/profile.py` the stamps.
"""

import math
from typing import NamedTuple

from raddle.ir.core import Op, Value
from raddle.ir.types import FLOATS, int64
from raddle.machines.hopper import WARP_GROUP, WARP_LANES
from raddle.targets.nvidia.emit.layouts import ThreadArray
from raddle.targets.nvidia.emit.parameters import LOG_WORDS, STAMP_BYTES, STAMP_TRACKS, STAMPS, Parameter
from raddle.targets.nvidia.emit.writer import Writer, all_of

_WORDS_PER_ELEMENT = 2  # of a record: where the element lies in its tile, and its bits


class _Part(NamedTuple):
    """What one thread records of a value. The last three are expressions for the element that `loops` have reached."""

    size: int  # in elements
    loops: str
    number: str  # among the thread's elements
    position: str  # in the flattened tile, or -1 if it is padding
    element: str


def record(w: Writer, op: Op) -> None:
    """Has each warp append its part of a value to the log, if there is room.

    The head of an entry is the op's number and the indices of the loops around it. Each element of each lane follows.
    """
    value, *indices = op.args
    log = w.parameter(Parameter("log"), "u32*", "log")
    head = [str(len(w.recorded)), *map(w.name, indices)]
    part = _part_of_tile(w, value) if value.shape else _part_of_scalar(w, value)
    if value.dtype == int64:
        part = _in_halves(part)
    bits = f"__float_as_uint({part.element})" if value.dtype in FLOATS else f"({part.element})"

    elements = part.size * WARP_LANES
    w.recorded.append((op, elements))
    words = len(head) + _WORDS_PER_ELEMENT * elements
    with w.block(f"if (u32* at = log_reserve({log}, {words}, {LOG_WORDS}, lane))"):
        w.statements([f"at[{place}] = {word};" for place, word in enumerate(head)])
        pair = f"u32* pair = at + {len(head)} + (({part.number}) * {WARP_LANES} + lane) * {_WORDS_PER_ELEMENT};"
        w.line(f"{part.loops} {{ {pair} pair[0] = {part.position}; pair[1] = {bits}; }}")


def _in_halves(part: _Part) -> _Part:
    """A part of a tile of int64, as one of twice as many words. Each lower half comes first."""
    return _Part(
        size=2 * part.size,
        loops=f"{part.loops} EACH(half, 2)",
        number=f"2 * ({part.number}) + half",
        position=f"2 * ({part.position}) + half",
        element=f"{part.element} >> 32 * half",
    )


def _part_of_tile(w: Writer, tile: Value) -> _Part:
    """The elements of a tile that a thread holds."""
    array = ThreadArray(tile)
    index = [*array.outer, "c"]
    terms = []
    for axis, coordinate in enumerate(w.coordinates(tile, *index)):
        terms.append(f"{coordinate} * {math.prod(tile.shape[axis + 1 :])}")
    row = array.row if array.row.isidentifier() else f"({array.row})"
    return _Part(
        size=array.rows * array.columns,
        loops=f"{array.each_row} EACH(c, {array.columns})",
        number=f"{row} * {array.columns} + c",
        position=f"{all_of(w.inside(tile, *index))} ? {' + '.join(terms)} : -1",
        element=w.element(tile, *index),
    )


def _part_of_scalar(w: Writer, scalar: Value) -> _Part:
    """A scalar, which every thread records as a tile of one element."""
    return _Part(size=1, loops="EACH(r, 1) EACH(c, 1)", number="r * 1 + c", position="0", element=w.name(scalar))


def begin_stamps(w: Writer) -> None:
    """Declares `next_stamp`, the offset in the table at which this thread leaves its next stamp.

    Each warp group of each role is a track. Only its first thread stamps, and only in block 0. The others get an
    offset that is past the table's end.
    """
    earlier_roles = w.program.roles[: w.program.roles.index(w.role)]
    track = f"{sum(role.groups for role in earlier_roles)} + warp / {WARP_GROUP}"
    is_first_thread = "true" if w.role.is_one_thread else f"warp % {WARP_GROUP} == 0 && lane == 0"
    w.line(f"u32 next_stamp = blockIdx.x == 0 && {is_first_thread} ? ({track}) * {STAMP_BYTES} : ~0u;")


def stamp_before(w: Writer) -> None:
    """Stamps the clock before the op that `stamp_after` will get next. `Source.stamped` explains the numbers."""
    _stamp(w, 2 * len(w.stamped) + 1)


def stamp_after(w: Writer, op: Op) -> None:
    """Stamps the clock after this op."""
    w.stamped.append(op)
    _stamp(w, 2 * len(w.stamped))


def _stamp(w: Writer, number: int) -> None:
    """Leaves this number and the time in the track's next row of the table, unless that is full."""
    table = w.parameter(Parameter("stamps"), "u8*", "stamps")
    row_bytes = STAMP_BYTES * STAMP_TRACKS
    w.line(f"stamp<{row_bytes}, {row_bytes * STAMPS}>({table}, next_stamp, {number});")
