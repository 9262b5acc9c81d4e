"""What the host sends to ports/runner.c for one launch, and what it does with the answer.

The runner is another process, perhaps of another architecture. So the arrays travel in an *image* of their memory, in
which each keeps the strides that it has. The runner answers with the image as the kernel left it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raddle.api.arguments import View, describe
from raddle.ir.arrays import Array
from raddle.ir.core import Program
from raddle.ir.types import Data, float32, int32, round_up
from raddle.targets.chips.emit.kernel import AXES

_LARGEST_IMAGE = 1 << 30  # bytes
_ARRAY_ALIGNMENT = 128  # of the lowest byte of each array, in the image
# The struct `described` of request.h. The offset is that of the array's first element in the image.
_DESCRIBED = np.dtype([("offset", int32), ("size", int32, AXES), ("stride", int32, AXES)])


class Request:
    """The arguments of a launch, with its arrays copied into an image."""

    def __init__(self, program: Program, arguments: Sequence[Any], items: range) -> None:
        self.program = program
        self.arguments = arguments
        self.items = items
        self.offsets, self.image_bytes = _lay_out(program, arguments)
        self.image = np.zeros(self.image_bytes, np.uint8)

        self.copies: dict[Array, Data] = {}  # views of the image
        for array, offset in self.offsets.items():
            given = arguments[array.index]
            if given.size:
                self.copies[array] = np.ndarray(given.shape, given.dtype, self.image, offset, given.strides)
                self.copies[array][...] = given

    def encoded(self) -> bytes:
        """The `head`, and then the image."""
        return self.head() + self.image.tobytes()

    def head(self) -> bytes:
        """The struct `request` of request.h."""
        counts = np.array([self.image_bytes, self.items.start, self.items.stop], int32)
        return b"".join(part.tobytes() for part in (counts, self._arrays(), self._scalars()))

    def copy_back(self, image: bytes) -> None:
        """Updates the arrays that the kernel writes, from the image that the runner answered with."""
        self.image[:] = np.frombuffer(image, np.uint8)
        for array in self.program.written & self.copies.keys():
            self.arguments[array.index][...] = self.copies[array]

    def _arrays(self) -> Data:
        """A description for each argument. That of a scalar is all zeros."""
        table = np.zeros(len(self.arguments), _DESCRIBED)
        for array, offset in self.offsets.items():
            given = self.arguments[array.index]
            table["offset"][array.index] = offset
            table["size"][array.index, : given.ndim] = given.shape
            table["stride"][array.index, : given.ndim] = _used_strides(given)
        return table

    def _scalars(self) -> Data:
        """A word for each argument. The first ones hold the scalars, in the order of the launch record."""
        words = np.zeros(len(self.arguments), int32)
        for place, (index, scalar) in enumerate(self.program.scalars.items()):
            held_as = float32 if scalar.dtype == float32 else int32
            words.view(held_as)[place] = self.arguments[index]
        return words


def _lay_out(program: Program, arguments: Sequence[Any]) -> tuple[dict[Array, int], int]:
    """The offset of each array's first element in an image that holds them one after another, and its size."""
    offsets = {}
    size = 0
    for array in program.arrays:
        view = describe(array.name, arguments[array.index])
        assert isinstance(view, View)
        low, high = view.reach  # from the first element; a negative stride reaches below it
        offsets[array] = size - low
        size += round_up(high - low, _ARRAY_ALIGNMENT)
        if size > _LARGEST_IMAGE:
            raise ValueError(f"the arrays of a run may span {_LARGEST_IMAGE:,} bytes in all")
    return offsets, size


def _used_strides(given: Data) -> list[int]:
    """An array's strides, with 0 for each that no index can use. NumPy allows those any value, however large."""
    if not given.size:
        return [0] * given.ndim
    return [stride if extent > 1 else 0 for stride, extent in zip(given.strides, given.shape)]
