"""How a layout in registers is spelled in C++: the array that each thread holds, and its elements' coordinates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from raddle.ir.core import Value
from raddle.ir.layouts import AxisLayout, Digit, Level, dense_strides
from raddle.ir.types import cdiv


def loop_variables(last: str, count: int) -> list[str]:
    """Returns names for the variables of nested loops, such as r0, r1, r."""
    return [f"{last}{depth}" for depth in range(count - 1)] + [last]


def loops(variables: Sequence[str], counts: Sequence[int]) -> str:
    """Returns the heads of nested loops, which are all unrolled."""
    return " ".join(f"EACH({variable}, {count})" for variable, count in zip(variables, counts))


def flat_index(index: Sequence[str], strides: Sequence[int]) -> str:
    """Returns one index that stands for several. The last stride is 1."""
    terms = [f"({each}) * {stride}" for each, stride in zip(index[:-1], strides)]
    return " + ".join([*terms, index[-1]])


class ThreadArray:
    """The array in which each thread holds its part of a tile.

    An *index* has an expression for each axis of the layout, in the stored order. The C++ array always has two
    subscripts: a row, for all the outer axes together, and a word, along the innermost. A word is one register.
    """

    def __init__(self, tile: Value) -> None:
        layout = tile.registers
        *self.outer_counts, self.columns = layout.counts(tile.shape)
        self.rows = math.prod(self.outer_counts)
        self.words = cdiv(self.columns, layout.per_register(tile.dtype))  # in each row
        self.outer = loop_variables("r", len(self.outer_counts))

    @property
    def each_row(self) -> str:
        """The heads of the loops over `outer`."""
        return loops(self.outer, self.outer_counts)

    @property
    def row(self) -> str:
        """The row that those loops have reached."""
        return self.row_of(self.outer)

    def row_of(self, outer: Sequence[str]) -> str:
        """Returns the row that has these indices along the outer axes."""
        return flat_index(outer, dense_strides(self.outer_counts))

    def subscripts(self, index: Sequence[str]) -> str:
        """Returns the two subscripts for an index whose last part counts words."""
        return f"[{self.row_of(index[:-1])}][{index[-1]}]"


class Spread(NamedTuple):
    """The arguments of the prelude's `Spread`: digits of registers, lanes, registers again and warps, in that order."""

    run: int
    lanes: int
    lane_stride: int
    repeat: int
    warps: int
    warp_stride: int


def as_spread(axis: AxisLayout) -> Spread | None:
    """Returns the axis as an instance of the prelude's template, or None if its digits come in another order."""
    remaining = list(axis.digits)

    def take(level: Level, usual_stride: int = 1) -> Digit:
        if remaining and remaining[0].level == level:
            return remaining.pop(0)
        return Digit(1, level, usual_stride)

    run = take("register")
    lanes = take("lane")
    repeat = take("register", run.size)
    warps = take("warp")
    if remaining or run.stride != 1 or repeat.stride != run.size:
        return None
    return Spread(run.size, lanes.size, lanes.stride, repeat.size, warps.size, warps.stride)


def axis_members(axis: AxisLayout) -> str:
    """Returns the body of a struct that does for any digits what `Spread` does for its own."""
    by_register = [f"i / {axis.registers_per_period} * {axis.period}"]
    by_thread = ["0"]
    for digit, weight in axis.weighted():
        if digit.level == "register":
            by_register.append(f"i / {digit.stride} % {digit.size} * {weight}")
        else:
            by_thread.append(f"{digit.level} / {digit.stride} % {digit.size} * {weight}")
    return (
        f"  static INLINE int step(int i) {{ return {' + '.join(by_register)}; }}\n"
        f"  static INLINE int at(u32 warp, u32 lane, int i) {{ return (int)({' + '.join(by_thread)}) + step(i); }}\n"
    )


def shuffle_masks(axis: AxisLayout) -> list[int]:
    """Returns the bits of a lane's number that choose among the lanes that share an axis."""
    masks = []
    for digit in axis.digits_at("lane"):
        bits = digit.size.bit_length() - 1  # lanes' digits divide a warp, so they are powers of two
        masks += [digit.stride << bit for bit in range(bits)]
    return masks
