"""Where an array's elements lie, and whether they exist, as expressions in C or C++.

An element's address is the array's, plus its index times the stride along each axis. It exists if each index lies
between 0 and the end of its axis. A gather has only indices, and needs only `strided_terms` and `bounds_tests`.

A load, store or copy covers a window. A target derives from `WindowAccess`, and says how it spells four things:

    class Access(WindowAccess):
        unsigned_type = "u32"

        def __init__(self, w, op):
            self.w = w  # `stride` needs it while the base class is set up
            super().__init__(op, w.name)

        def clipped_end(self, size, stop):
            return f"max(0, min({size}, {stop}))"

        def index(self, start, offset):
            return f"{start} + {offset or 0}"

        def stride(self, axis):
            return ...

    origin = access.address(pointer, access.starts)            # of the window's first element
    element = " + ".join(["origin", *access.offset_terms(at)])  # of the one at the tile's coordinates `at`
    valid = access.bounds(access.indices(at))                   # the conditions for that one to exist
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar

from raddle.ir.core import Op, Value


def strided_terms(indices: Sequence[str], strides: Sequence[str]) -> list[str]:
    """Each index times its stride. The sum of these terms is an element's offset."""
    return [f"{index} * {stride}" for index, stride in zip(indices, strides)]


def bounds_tests(indices: Sequence[str], ends: Sequence[str], unsigned_type: str) -> list[str]:
    """For each index, the condition that it lies from 0 up to its end.

    One comparison tests both, since a negative index is larger than any end once it is unsigned.
    """
    return [f"({unsigned_type}){index} < ({unsigned_type}){end}" for index, end in zip(indices, ends)]


class WindowAccess(ABC):
    """The addresses and the bounds of the window that a load, store or copy covers.

    *Coordinates* count from the window's first element, and there is one for each axis of the tile.
    *Indices* count from the array's first element, and there is one for each axis of the array.
    """

    unsigned_type: ClassVar[str]  # of 32 bits

    def __init__(self, op: Op, name: Callable[[Value], str]) -> None:
        """Names the starts, the sizes, the stops and the strides, in that order."""
        self.window = op.attrs["window"]
        self.array = self.window.array
        self.axes = self.window.axes  # the array's axis behind each of the tile's

        # These three have an entry for each axis of the array.
        self.starts = [name(start) for start in self.window.starts(op)]
        self.ends = [name(size) for size in self.array.sizes]
        for axis, stop in self.window.stops(op).items():
            self.ends[axis] = self.clipped_end(self.ends[axis], name(stop))
        self.strides = [self.stride(axis) for axis in range(len(self.array.sizes))]

    @abstractmethod
    def clipped_end(self, size: str, stop: str) -> str:
        """Where an axis with a `stop` ends: there, but never below 0 or beyond the axis's size."""

    @abstractmethod
    def index(self, start: str, offset: str | None) -> str:
        """The index at this offset from a start. An axis that the tile lacks has no offset."""

    @abstractmethod
    def stride(self, axis: int) -> str:
        """The step along this axis of the array, in the units in which the target's pointer moves."""

    def indices(self, coordinates: Sequence[str]) -> list[str]:
        """The indices of the element at these coordinates."""
        offsets = dict(zip(self.axes, coordinates))
        return [self.index(start, offsets.get(axis)) for axis, start in enumerate(self.starts)]

    def address(self, pointer: str, indices: Sequence[str]) -> str:
        """The address of the element with these indices, in an array that starts at `pointer`."""
        return " + ".join([pointer, *strided_terms(indices, self.strides)])

    def offset_terms(self, coordinates: Sequence[str]) -> list[str]:
        """What to add to the address of the window's first element, to reach the one at these coordinates."""
        return strided_terms(coordinates, [self.strides[axis] for axis in self.axes])

    def bounds(self, indices: Sequence[str], skipping: Collection[int] = ()) -> list[str]:
        """The conditions for the element with these indices to exist, but for those axes of the array to skip."""
        tests = bounds_tests(indices, self.ends, self.unsigned_type)
        return [test for axis, test in enumerate(tests) if axis not in skipping]
