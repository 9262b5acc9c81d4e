"""`rd.random`: random numbers that are a function of a seed and a counter, so that no state passes between items."""

from typing import overload

from raddle.ir.types import INTEGERS, WIDE_INTEGERS, int32, int64
from raddle.language.context import refuse
from raddle.language.operands import as_value, natural_type
from raddle.language.scalars import Scalar
from raddle.language.tiles import Number, Operand, Tile, apply


@overload
def random(seed: Number, counters: Number) -> Scalar: ...
@overload
def random(seed: Operand, counters: Operand) -> Tile: ...
def random(seed: Operand, counters: Operand) -> Tile:
    """A uniform fp32 number from 0 up to 1, for each counter. The same seed and counter always give the same number.

        kept = rd.random(seed, start + rd.arange(1024)) >= rate

    Both are integers of up to 64 bits, and they broadcast. Counter `c` gets the high 24 bits of word `c % 4` of block
    `c // 4` of Philox4x32-10. It is fastest where the counters count up along a row, from a multiple of 4.
    """
    for name, given in ("seed", seed), ("counters", counters):
        if natural_type(given) not in INTEGERS:
            refuse(f"rd.random takes integers for its {name}, not {given!r}")
    dtype = int64 if natural_type(counters) in WIDE_INTEGERS else int32
    key = Tile(as_value(seed, int64))
    return apply("random", Tile(as_value(counters, dtype)), key.astype(dtype), (key >> 32).astype(dtype))
