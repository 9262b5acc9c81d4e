"""A few bits of an integer that stand for a small number, as the bits of a quantised weight do."""

from dataclasses import dataclass

import numpy as np

from raddle.ir.types import Data

WIDEST_FIELD = 8  # bits
LARGEST_OFFSET = 128  # in size, so that a 16-bit float can hold the sum of an offset and a power of two


@dataclass(frozen=True)
class Field:
    """Some neighbouring bits, read as a number, to which an offset is added.

    The upper nibble of a byte, less 8, is `Field(start=4, width=4, signed=False, offset=-8)`.
    """

    start: int  # the lowest of the bits
    width: int
    signed: bool  # the highest of them counts as negative
    offset: int

    @property
    def mask(self) -> int:
        """A number with as many bits set, from the lowest on."""
        return (1 << self.width) - 1

    @property
    def flips(self) -> int:
        """The bits to flip, so that the numbers are in the order of the unsigned ones. That is the sign, if any."""
        return 1 << (self.width - 1) if self.signed else 0

    @property
    def least(self) -> int:
        """The smallest number that the field can stand for."""
        return self.offset - self.flips

    def numbers(self, integers: Data) -> Data:
        """The number for which this field of each integer stands."""
        bits = (integers.astype(np.int64) >> self.start) & self.mask
        numbers: Data = (bits ^ self.flips) + self.least
        return numbers

    def __str__(self) -> str:
        offset = f"{self.offset:+}" if self.offset else ""
        return f"{'signed' if self.signed else 'bits'}[{self.start}:{self.start + self.width}]{offset}"
