"""Exact products of 8-bit integers, on a matrix unit that rounds its results to float16.

That type has every integer up to 2,048. So each operand is written in two digits of 4 bits, and the depth is cut into
pieces so short that no sum of their products is larger.

    a @ b       =>      256 (a_high @ b_high) + 16 (a_high @ b_low) + 16 (a_low @ b_high) + a_low @ b_low
"""

import itertools
import math

import numpy as np

from raddle.ir.build import Builder
from raddle.ir.core import Op, Value
from raddle.ir.types import float16, float32, int32

_EXACT = 2048
_BITS = 4
_MIDDLE = 1 << (_BITS - 1)  # a low digit is from minus this up to just below it


def product_by_digits(build: Builder, product: Op) -> Value:
    """Builds the product, as int32."""
    left, right = product.args
    (rows, depth), columns = left.shape, right.shape[1]
    longest = _EXACT // math.prod((np.iinfo(arg.dtype).max + _MIDDLE) >> _BITS for arg in product.args)
    total = None
    for start in range(0, depth, longest):
        length = min(longest, depth - start)
        a = build.convert(build.value("slice", [left], left.dtype, (rows, length), axis=1, start=start), int32)
        b = build.convert(build.value("slice", [right], right.dtype, (length, columns), axis=0, start=start), int32)
        for term in [build("mul", a, b)] if length == 1 else _terms(build, a, b):
            total = term if total is None else build("add", total, term)
    assert total is not None
    return total


def _terms(build: Builder, a: Value, b: Value) -> list[Value]:
    """Builds the four products of the digits of these tiles, each times its weight."""
    terms = []
    for (i, left), (j, right) in itertools.product(enumerate(_digits(build, a)), enumerate(_digits(build, b))):
        sums = build.value("dot", [left, right], float32, (a.shape[0], b.shape[1]))
        terms.append(build("mul", build.convert(sums, int32), 1 << (_BITS * (i + j))))
    return terms


def _digits(build: Builder, x: Value) -> list[Value]:
    """Builds a tile's low digits and its high ones, as float16."""
    high = build("floordiv", build("add", x, _MIDDLE), 1 << _BITS)
    low = build("sub", x, build("mul", high, 1 << _BITS))
    return [build.convert(digits, float16) for digits in (low, high)]
