"""The meaning of the op `random`: Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""

from collections.abc import Sequence

import numpy as np

from raddle.ir.types import Data

BLOCK_WORDS = 4

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD_BITS = 32
_WORD_MASK = (1 << _WORD_BITS) - 1
_FLOAT_BITS = 24  # that a float32 below 1 can have, if its values are to be evenly spaced


def philox(counter: Sequence[Data], key: Sequence[Data]) -> list[Data]:
    """The four random words for a counter of four words and a key of two. Only each number's low 32 bits count."""
    a, b, c, d, low, high = (np.asarray(word).astype(np.uint64) & _WORD_MASK for word in (*counter, *key))
    for _ in range(_ROUNDS):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b = (second >> _WORD_BITS) ^ b ^ low, second & _WORD_MASK
        c, d = (first >> _WORD_BITS) ^ d ^ high, first & _WORD_MASK
        low, high = (low + _KEY_STEPS[0]) & _WORD_MASK, (high + _KEY_STEPS[1]) & _WORD_MASK
    return [a, b, c, d]


def uniform(counters: Data, key_low: Data, key_high: Data) -> Data:
    """For each counter `c`, the high 24 bits of word `c % 4` of block `c // 4`, as a fraction."""
    block, place = np.divmod(np.asarray(counters).astype(np.int64), BLOCK_WORDS)
    zero = np.zeros_like(block)
    words = philox([block, block >> _WORD_BITS, zero, zero], [key_low, key_high])
    fractions: Data = (np.choose(place, words) >> (_WORD_BITS - _FLOAT_BITS)) * 2.0**-_FLOAT_BITS
    return fractions
