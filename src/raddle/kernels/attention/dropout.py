"""Dropout of the softmax's weights, for a multiplication and a comparison at each score.

Philox for each score would take longer than the products do. So `draw` gives each query and each key of each head one
random odd word, and the 32-bit product of a query's word and a key's word decides on their weight.

Multiplying by an odd word only permutes the odd words. So the products along any row or column are independent and
uniform, as the words are. Nothing depends on the tiles, so the backward pass finds the same mask from the same seed.

The words are [batch, heads, places]. Each packed sequence starts at a multiple of WORDS_AT_ONCE, so loads are aligned.
"""

from typing import Generic, NamedTuple

import raddle as rd
from raddle.kernels.attention.grid import sequence_of
from raddle.kernels.attention.item import Item, clamp
from raddle.kernels.indices import narrowed
from raddle.kernels.types import ArrayT

WORDS_AT_ONCE = 128

_SEQUENCE_STEP = 0x4F1BBCDCBFA53E0B  # between Philox's keys. It is large, so that neighbouring seeds share none
_HALF_BITS = 16  # of a word. `rd.random` has too few for a whole one


class Dropout(NamedTuple, Generic[ArrayT]):
    """What decides which weights are dropped."""

    query_words: ArrayT
    key_words: ArrayT
    threshold: int  # a weight is kept if the product of its words, as an int32, is above this
    gain: float  # multiplies those that are kept


def is_kept(dropout: Dropout[rd.Array], item: Item, n: rd.Scalar) -> rd.Tile:
    """Whether each weight of the item's rows with tile n of the keys is kept."""
    of_queries = _words(dropout.query_words, item, item.batch.offsets, item.start, item.first, item.BM)
    of_keys = _words(dropout.key_words, item, item.batch.key_offsets, item.key_start, n * item.BN, item.BN)
    return of_queries[:, None] * of_keys[None, :] > dropout.threshold


def _words(
    words: rd.Array, item: Item, offsets: rd.Array | None, start: rd.Scalar, first: rd.Scalar, count: int
) -> rd.Tile:
    """Loads so many words of the item's sequence and head, from the `first`. A packed sequence has this `start`."""
    if offsets is None:
        return words[item.b, item.head, rd.span(first, count)]
    return words[0, item.head, rd.span((item.b + start // WORDS_AT_ONCE) * WORDS_AT_ONCE + first, count)]


@rd.kernel
def draw(seed: rd.Array, words: rd.Array, offsets: rd.Array | None, tokens: rd.Scalar, *, for_keys: bool) -> None:
    """Fills the words of the queries, or of the keys. Any `offsets` cut so many `tokens` into sequences."""
    for batch, h, tile in rd.parallel(words.shape[0], words.shape[1], words.shape[2] // WORDS_AT_ONCE):
        b, first = batch, tile * WORDS_AT_ONCE
        if offsets is not None:
            b = sequence_of(tile, offsets, tokens, 1, WORDS_AT_ONCE)
            first -= (b + clamp(narrowed(offsets[b]), 0, tokens) // WORDS_AT_ONCE) * WORDS_AT_ONCE

        # Each half of each head's words has a stream of 2 ** 31 counters.
        key = seed[0] + b.astype(rd.int64) * _SEQUENCE_STEP
        stream = h.astype(rd.int64) * 4 + (2 if for_keys else 0)
        places = first + rd.arange(WORDS_AT_ONCE)
        high, low = _half_words(key, stream, places), _half_words(key, stream + 1, places)
        words[batch, h, rd.span(tile * WORDS_AT_ONCE, WORDS_AT_ONCE)] = (high << _HALF_BITS) | low | 1


def _half_words(key: rd.Scalar, stream: rd.Scalar, places: rd.Tile) -> rd.Tile:
    """Random integers of 16 bits, from these places of a stream."""
    return (rd.random(key, (stream << 31) + places) * (1 << _HALF_BITS)).astype(rd.int32)
