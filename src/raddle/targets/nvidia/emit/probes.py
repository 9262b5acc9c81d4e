"""What a kernel writes for the host to look at: records of values, and stamps of the clock.

`runtime/log.py` reads the records, and `runtime/profile.py` the stamps.
"""

import math

from raddle.ir.core import Op, Value
from raddle.ir.types import FLOATS
from raddle.targets.nvidia.emit.parameters import LOG_WORDS, STAMP_BYTES, STAMP_TRACKS, STAMPS, WARP_LANES, Parameter
from raddle.targets.nvidia.emit.writer import Writer, all_of
from raddle.targets.nvidia.wgmma import WGMMA

_WORDS_PER_ELEMENT = 2  # of a record: where the element lies in its tile, and its bits


def record(w: Writer, op: Op) -> None:
    """Has each warp append its part of a value to the log, if there is room.

    The head of an entry is the op's number and the indices of the loops around it. Each element of each lane follows.
    """
    value, *indices = op.args
    log = w.parameter(Parameter("log"), "u32*", "log")
    head = [str(len(w.recorded)), *map(w.name, indices)]
    position = _position_in_tile(w, value)
    element = w.element(value, "r", "c")
    bits = f"__float_as_uint({element})" if value.dtype in FLOATS else f"({element})"

    rows, columns = value.registers.counts(value.shape) if value.shape else (1, 1)  # of each thread
    elements = rows * columns * WARP_LANES
    w.recorded.append((op, elements))
    words = len(head) + _WORDS_PER_ELEMENT * elements
    with w.block(f"if (u32* at = log_reserve({log}, {words}, {LOG_WORDS}, lane))"):
        w.statements([f"at[{place}] = {word};" for place, word in enumerate(head)])
        pair = f"u32* pair = at + {len(head)} + ((r * {columns} + c) * {WARP_LANES} + lane) * {_WORDS_PER_ELEMENT};"
        w.line(f"EACH(r, {rows}) EACH(c, {columns}) {{ {pair} pair[0] = {position}; pair[1] = {bits}; }}")


def _position_in_tile(w: Writer, value: Value) -> str:
    """Where a thread's element [r][c] lies in the flattened tile, or -1 if it is padding."""
    if not value.shape:
        return "0"
    terms = []
    for axis, coordinate in enumerate(w.coordinates(value, "r", "c")):
        terms.append(f"{coordinate} * {math.prod(value.shape[axis + 1 :])}")
    return f"{all_of(w.inside(value, 'r', 'c'))} ? {' + '.join(terms)} : -1"


def begin_stamps(w: Writer) -> None:
    """Declares `next_stamp`, the offset in the table at which this thread leaves its next stamp.

    Each warp group of each role is a track. Only its first thread stamps, and only in block 0. The others get an
    offset that is past the table's end.
    """
    earlier_roles = w.program.roles[: w.program.roles.index(w.role)]
    track = f"{sum(role.groups for role in earlier_roles)} + warp / {WGMMA.warps}"
    is_first_thread = "true" if w.role.is_one_thread else f"warp % {WGMMA.warps} == 0 && lane == 0"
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
