"""Where a tile lives: dealt out to the registers of a role's threads, in a loop's vectors, or in the scratchpad.

A layout in registers writes an element's coordinate along each axis as a number in a mixed radix. Each digit comes
from the number of a register, of a lane or of a warp. With the digits (2 registers, 4 lanes), an axis is dealt out so:

    coordinate   0 1 2 3 4 5 6 7   8 9 ...
    lane         0 0 1 1 2 2 3 3   0 0
    register     0 1 0 1 0 1 0 1   2 3

The digits cover one *period* of the axis, here 8. Then the pattern starts again in the next registers. So one layout
serves tiles of every shape, and tiles that broadcast against each other can share it. A digit can have any size.

A tile may have fewer axes than its layout. As in broadcasting, it then has extent 1 along the first ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, TypeAlias, TypeVar

from raddle.ir.types import HALVES, DType, Shape, cdiv, round_up
from raddle.locks import cached_property

T = TypeVar("T")
Level: TypeAlias = Literal["register", "lane", "warp"]
Order: TypeAlias = tuple[int, ...]  # a tile's axes in the order in which they are stored, the outermost first

BY_ROWS: Order = (0, 1)
BY_COLUMNS: Order = (1, 0)


def rearranged(each: Sequence[T], order: Order, missing: T) -> tuple[T, ...]:
    """Puts one item for each axis of a tile into a stored order. `missing` stands for the axes that the tile lacks."""
    padded = [missing] * (len(order) - len(each)) + list(each)
    return tuple([padded[axis] for axis in order])


def dense_strides(extents: Sequence[int]) -> tuple[int, ...]:
    """Returns the step along each axis of an array that has these extents, the last innermost, and no gaps."""
    return tuple(math.prod(extents[axis + 1 :]) for axis in range(len(extents)))


class Digit(NamedTuple):
    """One digit of a coordinate: `number // stride % size`, where the number is that of a register, lane or warp.

    Registers are numbered along each axis by itself. Lanes and warps are shared among all the axes.
    """

    size: int
    level: Level
    stride: int = 1


@dataclass(frozen=True)
class AxisLayout:
    """How one axis of a tile is dealt out. The least significant digit comes first.

    With no digits, every thread holds the whole axis.
    """

    digits: tuple[Digit, ...] = ()

    @staticmethod
    def of(*digits: Digit) -> "AxisLayout":
        """Makes a layout of these digits, less those that say nothing, so that they spoil no comparison."""
        return AxisLayout(tuple(digit for digit in digits if (digit.size, digit.stride) != (1, 1)))

    def digits_at(self, level: Level) -> list[Digit]:
        """Returns the digits that come from registers, from lanes or from warps."""
        return [digit for digit in self.digits if digit.level == level]

    def weighted(self) -> list[tuple[Digit, int]]:
        """Returns each digit, with how far one step of it moves along the axis."""
        found = []
        weight = 1
        for digit in self.digits:
            found.append((digit, weight))
            weight *= digit.size
        return found

    @cached_property
    def period(self) -> int:
        """The number of elements after which the pattern starts again."""
        return math.prod(digit.size for digit in self.digits)

    @cached_property
    def registers_per_period(self) -> int:
        """How many elements of each period one thread holds."""
        return math.prod(digit.size for digit in self.digits_at("register"))

    @cached_property
    def lanes(self) -> int:
        """How many lanes share the axis."""
        return math.prod(digit.size for digit in self.digits_at("lane"))

    @cached_property
    def warps(self) -> int:
        """How many warps share the axis."""
        return math.prod(digit.size for digit in self.digits_at("warp"))

    @cached_property
    def run(self) -> int:
        """How many neighbouring elements of a period a thread holds in neighbouring registers."""
        run = 1
        for digit in self.digits:
            if digit.level != "register" or digit.stride != run:
                break
            run *= digit.size
        return run

    @property
    def lane_span(self) -> int:
        """The length of the shortest aligned blocks such that, in any one register, a warp's lanes share a block."""
        return max(
            (weight * digit.size for digit, weight in self.weighted() if digit.level == "lane"), default=self.run
        )

    def count(self, extent: int) -> int:
        """Returns how many elements each thread holds. Along an axis of extent 1, every thread holds the one."""
        if extent == 1:
            return 1
        return cdiv(extent, self.period) * self.registers_per_period

    def is_padded(self, extent: int) -> bool:
        """Whether some threads have registers for elements beyond the end of an axis of this extent."""
        return extent > 1 and extent % self.period != 0


@dataclass(frozen=True, kw_only=True)
class _Ordered:
    """A layout that stores a tile's axes in some order. A transpose changes the order, and so moves no data."""

    order: Order = BY_ROWS

    @property
    def rank(self) -> int:
        """The number of its axes."""
        return len(self.order)

    @property
    def is_transposed(self) -> bool:
        """Whether it stores the axes in another order than the tile's."""
        return self.order != tuple(range(self.rank))

    def position(self, shape: Shape, axis: int) -> int:
        """Returns where an axis of a tile of this shape comes in the stored order."""
        return self.order.index(self.rank - len(shape) + axis)

    def is_innermost(self, shape: Shape, axis: int) -> bool:
        """Whether this axis of the tile is the one whose elements are stored side by side."""
        return self.position(shape, axis) == self.rank - 1

    def in_stored_order(self, each: Sequence[T], missing: T) -> tuple[T, ...]:
        """Rearranges one item for each axis of a tile. `missing` stands for the axes that the tile lacks."""
        return rearranged(each, self.order, missing)

    def in_tile_order(self, shape: Shape, stored: Sequence[T]) -> list[T]:
        """Does the reverse: it picks the item for each axis of a tile of this shape."""
        return [stored[self.position(shape, axis)] for axis in range(len(shape))]

    def extents(self, shape: Shape) -> Shape:
        """Returns the tile's extents in the stored order."""
        return rearranged(shape, self.order, 1)

    def permuted(self, axes: Sequence[int]) -> Self:
        """Returns the layout that the same data has as `numpy.transpose(tile, axes)`."""
        return replace(self, order=tuple(axes.index(axis) for axis in self.order))

    def transposed(self) -> Self:
        """Returns the layout that the same data has as `tile.T`."""
        return self.permuted(range(self.rank)[::-1])


@dataclass(frozen=True)
class Registers(_Ordered):
    """A tile that is dealt out to a role's threads. Each holds a small array, with an index for each of `axes`.

    Those are in the stored order: `axes[i]` deals out the tile's axis `order[i]`.
    """

    axes: tuple[AxisLayout, ...]
    of_matrix_unit: bool = False  # it is one in which the matrix instruction has its result or an operand
    packing: int = 1  # if more, so many 8-bit neighbours share a register, and only the matrix unit can use them

    @property
    def outermost(self) -> AxisLayout:
        """The layout of the first stored axis, such as an accumulator's rows."""
        return self.axes[0]

    @property
    def innermost(self) -> AxisLayout:
        """The layout of the last stored axis, along which a thread's registers are neighbours."""
        return self.axes[-1]

    def along(self, shape: Shape, axis: int) -> AxisLayout:
        """Returns the layout of one axis of a tile of this shape."""
        return self.axes[self.position(shape, axis)]

    def counts(self, shape: Shape) -> Shape:
        """Returns the shape of each thread's array."""
        return tuple(map(AxisLayout.count, self.axes, self.extents(shape)))

    def per_register(self, dtype: DType) -> int:
        """Returns how many numbers of this type share a register. 16-bit floats are in pairs in every layout."""
        return 2 if dtype in HALVES else self.packing

    def with_axis(self, shape: Shape, axis: int, layout: AxisLayout) -> "Registers":
        """Returns this layout with one axis of the tile dealt out in another way."""
        axes = list(self.axes)
        axes[self.position(shape, axis)] = layout
        return Registers(tuple(axes), order=self.order)

    def within_a_warp(self, shape: Shape, axis: int) -> "Registers":
        """Returns this layout with each warp holding the whole of one axis, in the same pattern of lanes."""
        digits = self.along(shape, axis).digits
        alone = AxisLayout.of(*(digit._replace(size=1) if digit.level == "warp" else digit for digit in digits))
        return replace(self, axes=self.with_axis(shape, axis, alone).axes)

    def __str__(self) -> str:
        name = "accumulator" if self.of_matrix_unit else "registers"
        return f"{name}.T" if self.is_transposed else name


@dataclass(frozen=True)
class Fused:
    """A tile that exists a vector at a time, within one statement."""

    def __str__(self) -> str:
        return "fused"


_SWIZZLE_BYTES = (128, 64, 32)  # the lengths that a swizzled row can have
_SWIZZLE_ROWS = 8  # after which a swizzle repeats
_MOST_COPIED_ROWS = 256  # that the copy engine fills at a time
_BANKS = 32  # of the scratchpad
_ROW_MULTIPLE, _ROW_PADDING = 16, 8  # elements, for a row that is not swizzled


class Piece(NamedTuple):
    """Some rows of one panel, which the copy engine fills at a time."""

    panel: int
    rows: range


class Blocks(NamedTuple):
    """Square blocks, each of which lies in one piece, in the way that its matrix unit has it."""

    side: int
    by_columns: bool = False  # the blocks of a column of blocks follow each other, and not those of a row
    saturates: bool = False  # the unit writes it, with the largest finite number in place of any larger one


@dataclass(frozen=True)
class Scratch(_Ordered):
    """A tile in the scratchpad: `panels` side by side, each of `rows` x `width` elements.

    The innermost axis runs along a row, from panel to panel. The other axes number the rows. In a `swizzled` panel the
    16-byte pieces of a row are permuted as the copy engine and the matrix unit expect.
    """

    rows: int
    width: int
    panels: int
    itemsize: int
    swizzled: bool
    origin: tuple[int, int] = (0, 0)  # the row and column at which a slice starts
    aligned: int = 128  # bytes, unless it is swizzled
    half: int | None = None  # of the scratchpad, in which it must lie
    spare_rows: int = 0  # at the end, which a copy leaves as they are: rows outside an array slow the copy engine
    blocks: Blocks | None = None  # if it lies in the blocks of a chip's matrix unit, and not row after row
    row_strides: tuple[int, ...] = (1,)  # the rows between neighbours, along each stored axis but the innermost

    @staticmethod
    def holding(shape: Shape, itemsize: int, *, order: Order, swizzled: bool) -> "Scratch":
        """Returns the smallest layout that holds a tile of this shape."""
        *outer, columns = rearranged(shape, order, 1)
        rows = math.prod(outer)
        if swizzled:
            all_bytes = round_up(columns * itemsize, min(_SWIZZLE_BYTES))
            row_bytes = next(size for size in _SWIZZLE_BYTES if all_bytes % size == 0)
            rows = round_up(rows, _SWIZZLE_ROWS)
            width, panels = row_bytes // itemsize, all_bytes // row_bytes
        else:
            width, panels = round_up(columns, _ROW_MULTIPLE), 1
            if rows > 1 and columns % _BANKS == 0:
                width += _ROW_PADDING  # which puts neighbouring rows in different banks
        return Scratch(rows, width, panels, itemsize, swizzled, order=order, row_strides=dense_strides(outer))

    @property
    def row_bytes(self) -> int:
        """The size of a row of one panel."""
        return self.width * self.itemsize

    @property
    def panel_bytes(self) -> int:
        """The size of one panel."""
        return self.rows * self.row_bytes

    @property
    def bytes(self) -> int:
        """The size of the whole."""
        return self.panels * self.panel_bytes

    @property
    def alignment(self) -> int:
        """What its address must be a multiple of."""
        return _SWIZZLE_ROWS * self.row_bytes if self.swizzled else self.aligned

    def sliced(self, shape: Shape, axis: int, start: int) -> "Scratch":
        """Returns the layout of the part of a tile of this shape that begins at `start` along an axis."""
        row, column = self.origin
        if self.is_innermost(shape, axis):
            column += start
        else:
            row += start * self.row_strides[self.position(shape, axis)]
        return replace(self, origin=(row, column))

    def pieces(self, blocks: int = 1, segments: int = 1) -> list[Piece]:
        """Returns the fewest pieces in which the copy engine can fill it, such that `blocks` can share them evenly.

        If it is filled in several `segments`, no piece spans two. The list is empty if there is no such way to cut it.
        """
        if not self.swizzled:
            return [Piece(0, range(self.rows))] if blocks == 1 else []
        filled = self.rows - self.spare_rows
        for cuts in range(cdiv(filled, _MOST_COPIED_ROWS), filled // _SWIZZLE_ROWS + 1):
            if filled % (_SWIZZLE_ROWS * cuts) == 0 and cuts % segments == 0 and cuts * self.panels % blocks == 0:
                height = filled // cuts
                bands = [range(start, start + height) for start in range(0, filled, height)]
                return [Piece(panel, band) for panel in range(self.panels) for band in bands]
        return []

    def __str__(self) -> str:
        text = "scratchpad.T" if self.is_transposed else "scratchpad"
        return f"{text}.blocks" if self.blocks else text
