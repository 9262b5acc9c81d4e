"""The decays between the tokens of a chunk, where each key channel has a gate of its own.

Such a decay differs from channel to channel, so it must go into the operands of a product. The decay from token j to
token i is split at a token between them: j's row is decayed up to there, and i's row from there on. So neither factor
overflows. That token is the middle of the smallest aligned block that holds both, and each size of block takes one
product. The smallest blocks, of `near` tokens, are not divided further, so there one factor may be above 1.
"""

from typing import NamedTuple

import raddle as rd
from raddle.kernels.delta.head import Head

MOST_NEAR = 8  # tokens in the smallest blocks

# No gate is taken as steeper than this. That keeps the factors in the smallest blocks within bfloat16's range, and
# what it lets through is below fp32's rounding.
_FLOOR = -26.0
GAIN = 1024.0  # gates are summed in float16, whose range they fill when they are multiplied by this


class Level(NamedTuple):
    """The pairs of tokens that one product takes."""

    G: rd.Tile  # [C, channels]: the sums of the gates between each token and the one at which its decay is split
    pairs: rd.Tile  # [C, C]: whether the decay to token i from token j is split there


def block_sizes(C: int, near: int) -> list[int]:
    """The sizes of the blocks that are taken in pairs: `near`, twice that, and so on up to half the chunk."""
    levels = (C // near).bit_length() - 1
    return [near << level for level in range(levels)]


def signs_within(i: rd.Tile, j: rd.Tile, near: int) -> rd.Tile:
    """The sign of gate j in token i's running sum, if that is counted from the middle of its smallest block."""
    return (j <= i).astype(rd.float32) - (j < i // near * near + (near + 1) // 2)


def signs_between(i: rd.Tile, j: rd.Tile, size: int) -> rd.Tile:
    """Whether gate j lies between token i and the border within its pair of blocks of this size."""
    return (j <= i) ^ (j // size < (i // size | 1))  # it is up to the token, or before the border, but not both


class GateSums:
    """Sums of a chunk's gates over runs of tokens, for each channel. The matrix unit works them out."""

    def __init__(self, head: Head, t: rd.Scalar, C: int) -> None:
        self.i = rd.arange(C)[:, None]
        self.j = rd.arange(C)
        self.gates = rd.maximum(head.gates(t, C), _FLOOR)
        self.narrow = (self.gates * GAIN).astype(rd.float16)

    def of(self, signs: rd.Tile) -> rd.Tile:
        """A tile whose row i is the sum of the gates j, each times `signs[i, j]`, which is 1, 0 or -1."""
        return (signs * (1 / GAIN)).astype(rd.float16) @ self.narrow

    def within(self, near: int) -> rd.Tile:
        """The running sums, counted from the middle of each token's smallest block."""
        return self.of(signs_within(self.i, self.j, near))

    def between(self, size: int) -> Level:
        """The level that splits the decays at the border within each pair of blocks of this size."""
        i, j = self.i, self.j
        return Level(
            G=self.of(signs_between(i, j, size)),
            # Token j is in the block before that of token i, which is the second of its pair.
            pairs=(j // size == i // size - 1) & (i // size % 2 == 1),
        )
