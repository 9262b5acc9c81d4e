"""A kernel's array arguments, and the parts of them that loads and stores cover."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raddle.ir.types import DType, Shape

if TYPE_CHECKING:
    from raddle.ir.core import Op, Value


@dataclass(frozen=True)
class Storage:
    """How an array lies in memory."""

    inner: int | None  # the axis of stride 1, if it has one
    aligned: bool  # all its rows start on 16-byte boundaries
    ends_aligned: bool = False  # they end on such boundaries too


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


@dataclass(frozen=True)
class Window:
    """The part of an array that a load, store or copy covers.

    The op's last operands are its indices: a start for each axis, and then a stop for each clipped axis.
    """

    array: Array
    extents: tuple[int | None, ...]  # along each of the array's axes; None for an integer index
    clipped: tuple[int, ...] = ()  # the axes along which it ends at a stop, if that comes before the array's end

    @property
    def axes(self) -> tuple[int, ...]:
        """The array's axis behind each of the tile's."""
        return tuple(axis for axis, extent in enumerate(self.extents) if extent is not None)

    @property
    def shape(self) -> Shape:
        """The shape of the tile."""
        return tuple(extent for extent in self.extents if extent is not None)

    @property
    def index_count(self) -> int:
        """How many of its op's operands are indices."""
        return len(self.extents) + len(self.clipped)

    def starts(self, op: Op) -> list[Value]:
        """The index at which the op's window starts, along each of the array's axes."""
        first = len(op.args) - self.index_count
        return op.args[first : first + len(self.extents)]

    def stops(self, op: Op) -> dict[int, Value]:
        """The index at which the op's window stops, for each clipped axis."""
        first = len(op.args) - len(self.clipped)
        return dict(zip(self.clipped, op.args[first:]))

    def moving_axes(self, op: Op) -> list[int]:
        """All the array's axes but those that the op indexes by the constant 0."""
        return [axis for axis, start in enumerate(self.starts(op)) if self.extents[axis] or start.literal != 0]
