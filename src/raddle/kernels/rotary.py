"""Rotary embeddings: each pair of a head's channels is turned by an angle that depends on the token's position.

    x, y  ->  x cos - y sin,  x sin + y cos

The tables have a column for each pair. A pair is channels i and i + pairs, or if `interleaved` 2 i and 2 i + 1. The
channels after the last pair stay as they are.
"""

from typing import Generic, NamedTuple

import raddle as rd
from raddle.kernels.indices import narrowed
from raddle.kernels.packed import place_of
from raddle.kernels.types import ArrayT, Span


class Rotary(NamedTuple, Generic[ArrayT]):
    """The tables, and where in them each sequence starts. All three are None if nothing is rotated."""

    cos: ArrayT | None = None  # [positions, pairs]
    sin: ArrayT | None = None
    positions: ArrayT | None = None  # [sequences]


class Pairing(NamedTuple):
    """Which of a head's channels are turned together. The kernels are compiled for it."""

    pairs: int = 0
    dim: int = 0  # of a head
    interleaved: bool = False


def rotated(
    x: rd.Array,
    at: tuple[rd.Scalar | Span, ...],
    rotary: Rotary[rd.Array],
    b: rd.Scalar,
    t: rd.Scalar,
    pairing: Pairing,
) -> list[tuple[slice, rd.Tile]]:
    """Loads the heads `x[*at]`, rotated as token t of sequence b is. They come in pieces, each with its channels."""
    if rotary.cos is None or rotary.sin is None or rotary.positions is None:
        return [(slice(None), x[*at, :])]
    pairs, dim, interleaved = pairing
    position = narrowed(rotary.positions[b]) + t
    cos = rotary.cos[position, :pairs].astype(rd.float32)
    sin = rotary.sin[position, :pairs].astype(rd.float32)

    def turned(first: rd.Tile, second: rd.Tile) -> list[rd.Tile]:
        return [first * cos - second * sin, first * sin + second * cos]

    if interleaved:
        both = x[*at, : 2 * pairs].astype(rd.float32)
        pieces = [(slice(0, 2 * pairs), rd.stack(turned(both[:, ::2], both[:, 1::2]), -1).reshape(both.shape))]
    else:
        halves = slice(0, pairs), slice(pairs, 2 * pairs)
        pieces = list(zip(halves, turned(x[*at, halves[0]], x[*at, halves[1]])))
    if 2 * pairs < dim:
        pieces.append((slice(2 * pairs, dim), x[*at, 2 * pairs : dim]))
    return pieces


@rd.kernel
def rotate(
    x: rd.Array, out: rd.Array, offsets: rd.Array | None, rotary: Rotary[rd.Array],
    *, pairing: Pairing, advances: bool, BH: int = 8,
) -> None:  # fmt: skip
    """Sets `out` to the rotated `x`. Both are [sequences, tokens, heads, dim], or with `offsets` [tokens, heads, dim].

    If it `advances`, each token of a sequence has the position after the last one's. Otherwise all have the first's.
    A work item has BH heads of one token.
    """
    *outer, heads, _ = x.shape
    for *token, h in rd.parallel(*outer, rd.cdiv(heads, BH)):
        b, t = token if offsets is None else place_of(offsets, token[0])
        at = *token, rd.span(h * BH, BH)
        for channels, piece in rotated(x, at, rotary, b, t if advances else 0, pairing):
            out[*at, channels] = piece
