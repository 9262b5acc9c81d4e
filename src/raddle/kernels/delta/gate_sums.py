"""The decays between the tokens of a chunk, where each key channel has a gate of its own.

Such a decay differs from channel to channel, so it must go into the operands of a product. The decay from token j to
token i is split at a token between them: j's row is decayed up to there, and i's row from there on. So neither factor
overflows. That token is the middle of the smallest aligned block that holds both, and each size of block takes one
product. The smallest blocks, of `near` tokens, are not divided further, so there one factor may be above 1.
"""

from typing import NamedTuple

import raddle as rd
from raddle.kernels.delta.head import ALL_CHANNELS, Head
from raddle.kernels.types import Span

MOST_NEAR = 8  # tokens in the smallest blocks

# No gate is taken as steeper than this. That keeps the factors in the smallest blocks within bfloat16's range, and
# what it lets through is below fp32's rounding.
_FLOOR = -26.0
_GAIN = 1024.0  # gates are summed in float16, whose range they fill when they are multiplied by this


class Level(NamedTuple):
    """The pairs of tokens that one product takes."""

    G: rd.Tile  # [C, channels]: the sums of the gates between each token and the one at which its decay is split
    pairs: rd.Tile  # [C, C]: whether the decay to token i from token j is split there


class GateSums:
    """Sums of a chunk's gates over runs of tokens, for each channel. The matrix unit works them out."""

    def __init__(self, head: Head, t: rd.Scalar, C: int, channels: Span | slice = ALL_CHANNELS) -> None:
        self.i = rd.arange(C)[:, None]
        self.j = rd.arange(C)
        self.gates = rd.maximum(head.gates(t, C, channels), _FLOOR)
        self.narrow = (self.gates * _GAIN).astype(rd.float16)

    def of(self, signs: rd.Tile) -> rd.Tile:
        """A tile whose row i is the sum of the gates j, each times `signs[i, j]`, which is 1, 0 or -1."""
        return (signs * (1 / _GAIN)).astype(rd.float16) @ self.narrow

    def within(self, near: int) -> rd.Tile:
        """The running sums, counted from the middle of each token's smallest block."""
        return self.of((self.j <= self.i).astype(rd.float32) - (self.j < self.i // near * near + (near + 1) // 2))

    def sizes(self, near: int) -> list[int]:
        """The sizes of the blocks that are taken in pairs: `near`, twice that, and so on up to half the chunk."""
        levels = (self.j.shape[0] // near).bit_length() - 1
        return [near << level for level in range(levels)]

    def between(self, size: int) -> Level:
        """The level that splits the decays at the border within each pair of blocks of this size."""
        i, j = self.i, self.j
        return Level(
            # The gates up to token i, or those before the border, but not both: those between the two.
            G=self.of((j <= i) ^ (j // size < (i // size | 1))),
            # Token j is in the block before that of token i, which is the second of its pair.
            pairs=(j // size == i // size - 1) & (i // size % 2 == 1),
        )
