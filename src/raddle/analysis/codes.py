"""Finds the tiles that depend on nothing but a few bits of an integer, which are then a *code* for each element.

A weight of 4 bits may be decoded by any arithmetic, or looked up in an array. Either way it has at most 16 values, so
the ops need only be run on each code once. `fields.py` has the special case in which the values are consecutive.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from raddle.analysis.fields import Integers, bits_that_differ, is_word, keeps_elements_apart, run_chain, sole_origins
from raddle.ir.core import Op, Value
from raddle.ir.fields import Field
from raddle.ir.ops import KINDS
from raddle.ir.types import Data, DType, float32

_LONGEST_DECODING = 64  # ops; a comparison and a choice for each of 16 codes take half as many


class Decoding(NamedTuple):
    """Some ops that make a tile from one field of `packed`, and from constants and arrays."""

    packed: Value
    code: Field  # the only bits of `packed` on which the result depends
    chain: list[Op]

    @property
    def gathers(self) -> bool:
        """Whether the values come from an array, and so are known only at run time."""
        return any(op.kind == "gather" for op in self.chain)

    def values(self) -> Data:
        """The result for each value of the field's bits, in order, if no op gathers."""
        bits = np.arange(1 << self.code.width) << self.code.start
        return run_chain(
            self.chain, self.packed, (self.code.numbers(bits) << self.code.start).astype(self.packed.dtype)
        )


def decodings(tile: Value, positions: Mapping[Op, int], integers: Integers) -> Iterator[Decoding]:
    """The ways in which the tile follows from at most 8 bits, from the earliest integers to the latest.

    It looks only through the ops that have `positions`, which give their order.
    """
    for packed, chain in reversed(list(sole_origins(tile, positions, _decodes, _LONGEST_DECODING))):
        if is_word(packed) and (codes := bits_that_differ(chain, packed, integers)):
            yield Decoding(packed, codes[0], chain)


def _decodes(op: Op) -> bool:
    """Whether the op makes each element from the like elements of its operands alone."""
    return keeps_elements_apart(op) or KINDS[op.kind].elementwise or op.kind in ("unpack", "gather")


def always_fits(tile: Value, dtype: DType, positions: Mapping[Op, int], integers: Integers) -> bool:
    """Whether a tile of fp32 is decoded from a few bits, and has only values that this type holds exactly."""
    for decoding in decodings(tile, positions, integers):
        if not decoding.gathers:
            values = decoding.values()
            with np.errstate(all="ignore"):
                return bool(np.array_equal(values.astype(dtype).astype(float32), values, equal_nan=True))
    return False
