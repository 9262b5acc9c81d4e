"""A kernel's array arguments, and the parts of them that loads and stores cover."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raddle.ir.types import DType, Shape

if TYPE_CHECKING:
    from raddle.ir.core import Block, Op, Value


@dataclass(frozen=True)
class Storage:
    """How an array lies in memory."""

    inner: int | None  # the axis of stride 1, if it has one
    aligned: bool  # all its rows start on 16-byte boundaries
    ends_aligned: bool = False  # they end on such boundaries too
    has_elements: bool = False
    is_near: bool = False  # 32 bits can count the 16-byte pieces from its first element to its last


@dataclass(eq=False)
class Array:
    """An array argument. A plan serves every array with the sizes and storage that the compiler asked about."""

    name: str
    index: int  # its position among the kernel's arguments
    dtype: DType
    sizes: list[Value]  # a size becomes a literal once the kernel has needed its number
    example: Storage  # of the argument that the kernel was traced with
    asked: set[str] = field(default_factory=set)  # the fields of `example` that the plan depends on
    told_apart: bool = False  # the kernel asked whether this array `is` another

    def storage(self, *others: str) -> Storage:
        """Returns how the array lies, and makes the plan depend on `inner`, `aligned` and these other fields."""
        self.asked |= {"inner", "aligned", *others}
        return self.example

    def mismatch(self, shape: Shape, storage: Storage) -> str | None:
        """Says why the plan cannot serve an array of this shape and storage, or returns None if it can."""
        for axis, (size, given) in enumerate(zip(self.sizes, shape)):
            if size.literal is not None and size.literal != given:
                return f"axis {axis} of {self.name} had size {size.literal}, not {given}"
        if any(getattr(storage, key) != getattr(self.example, key) for key in self.asked):
            return f"{self.name} had another contiguous axis or alignment"
        return None


@dataclass(frozen=True, eq=False)
class Rows:
    """Where each row of a gathered tile starts in its array.

    The block has ops on vectors, which have an element for each row. It reads nothing but its parameters, and arrays
    that the kernel does not write. It is no part of the program, so no pass walks into it.

    A row may itself be gathered, in chunks of neighbours. The block's tiles then have two axes: rows, and chunks.
    """

    count: int
    axes: tuple[int, ...]  # of the array, along which the rows start at different indices
    block: Block  # it yields a tile for each of those, which is added to the window's start
    chunk: int | None = None  # the elements in each chunk, unless a row lies in one piece


@dataclass(frozen=True)
class Window:
    """The part of an array that a load, store or copy covers.

    The op's last operands are its indices: a start for each axis, and then a stop for each clipped axis.

    A window with `rows` has an extent only along the array's contiguous axis, and its tile has that many columns. Each
    row lies somewhere else. The op's operands before its indices are then the parameters of the rows' block.

    A *joined* window is several `segments`, which lie anywhere in the array, and one below another in the tile. Each
    has the window's extents, and indices of its own. `segments_of` gives their starts and stops.
    """

    array: Array
    extents: tuple[int | None, ...]  # along each of the array's axes; None for an integer index
    clipped: tuple[int, ...] = ()  # the axes along which it ends at a stop, if that comes before the array's end
    rows: Rows | None = None
    is_apart: bool = False  # a work item is known to touch its elements only here, and only once
    scattered: Shape = ()  # if a store's starts are tiles, with an index for each element: the shape of its tile
    segments: int = 1

    @property
    def is_joined(self) -> bool:
        """Whether it has several segments."""
        return self.segments > 1

    @property
    def is_one_box(self) -> bool:
        """Whether all its rows lie together in the array, so that they are neither gathered nor joined."""
        return self.rows is None and not self.is_joined

    @property
    def axes(self) -> tuple[int, ...]:
        """The array's axis behind each of the tile's. Gathered rows have none, and get one beyond the last."""
        spanned = tuple(axis for axis, extent in enumerate(self.extents) if extent is not None)
        return (len(self.extents), *spanned) if self.rows else spanned

    @property
    def shape(self) -> Shape:
        """The shape of the tile."""
        if self.scattered:
            return self.scattered
        spans = tuple(extent for extent in self.extents if extent is not None)
        if self.is_joined:
            height, width = spans
            return self.segments * height, width
        return (self.rows.count, *spans) if self.rows else spans

    @property
    def index_count(self) -> int:
        """How many of its op's operands are indices."""
        return self.segments * (len(self.extents) + len(self.clipped))

    def starts(self, op: Op) -> list[Value]:
        """The index at which the op's window starts, along each of the array's axes."""
        assert not self.is_joined
        first = len(op.args) - self.index_count
        return op.args[first : first + len(self.extents)]

    def stops(self, op: Op) -> dict[int, Value]:
        """The index at which the op's window stops, for each clipped axis."""
        assert not self.is_joined
        first = len(op.args) - len(self.clipped)
        return dict(zip(self.clipped, op.args[first:]))

    def row_inputs(self, op: Op) -> list[Value]:
        """The op's operands that the block of the `rows` takes."""
        count = len(self.rows.block.params) if self.rows else 0
        end = len(op.args) - self.index_count
        return op.args[end - count : end]

    def moving_axes(self, op: Op) -> list[int]:
        """All the array's axes but those that the op indexes by the constant 0."""
        return [axis for axis, start in enumerate(self.starts(op)) if self.extents[axis] or start.literal != 0]
