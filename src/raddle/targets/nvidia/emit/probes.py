"""What a kernel writes for the host to look at: records, and clock stamps."""

import math

from raddle.ir.core import Op
from raddle.ir.types import FLOATS
from raddle.targets.nvidia.emit.parameters import LOG_WORDS, STAMP_LANES, STAMPS, Parameter
from raddle.targets.nvidia.emit.writer import Writer, all_of


def record(w: Writer, op: Op) -> None:
    """Each warp appends the op's number, the indices, and a position and a value for each element of each lane."""
    (value, *indices), log = op.args, w.parameter(Parameter("log"), "u32*", "log")
    down, across = value.registers.counts(value.shape) if value.shape else (1, 1)
    position, head = "0", [str(len(w.recorded)), *map(w.name, indices)]
    if value.shape:
        terms = (f"{at} * {math.prod(value.shape[i + 1 :])}" for i, at in enumerate(w.coordinates(value, "r", "c")))
        position = f"{all_of(w.inside(value, 'r', 'c'))} ? {' + '.join(terms)} : -1"
    bits = f"{'__float_as_uint' * (value.dtype in FLOATS)}({w.element(value, 'r', 'c')})"
    w.recorded.append((op, down * across * 32))
    with w.block(f"if (u32* at = log_reserve({log}, {len(head) + down * across * 64}, {LOG_WORDS}, lane))"):
        w.line(" ".join(f"at[{i}] = {word};" for i, word in enumerate(head)))
        pair = f"u32* pair = at + {len(head)} + ((r * {across} + c) * 32 + lane) * 2;"
        w.line(f"EACH(r, {down}) EACH(c, {across}) {{ {pair} pair[0] = {position}; pair[1] = {bits}; }}")


def begin_stamps(w: Writer) -> None:
    """In block 0, the first thread of each lane keeps its stamps at every STAMP_LANES-th place."""
    before = w.program.roles[: w.program.roles.index(w.role)]
    lane = f"{sum(role.groups for role in before)} + warp / 4"
    first = "true" if w.role.is_one_thread else "warp % 4 == 0 && lane == 0"
    w.line(f"u32 next_stamp = blockIdx.x == 0 && {first} ? ({lane}) * 8 : ~0u;")


def stamp(w: Writer, number: int) -> None:
    stamps = w.parameter(Parameter("stamps"), "u8*", "stamps")
    w.line(f"stamp<{8 * STAMP_LANES}, {8 * STAMP_LANES * STAMPS}>({stamps}, next_stamp, {number});")
