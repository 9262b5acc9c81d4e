"""Powers, the high halves of products, and changes of type that keep an element's bits."""

from typing import Any

from raddle.ir.core import Value
from raddle.ir.ops import FROM_BITS, KINDS
from raddle.ir.types import CODES, FLOATS, INTEGERS, QUARTERS, DType, boolean, float32, int32
from raddle.language.codes import decoded
from raddle.language.context import current, refuse
from raddle.language.operands import Traced, as_value, broadcast, common_type, elementwise, shape_of

_MOST_FACTORS = 16  # of a float's power that is multiplied out. With more, the roundings would add up to over 1e-6
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}


def power(base: Any, exponent: Any) -> Value:
    """`base ** exponent`. A constant exponent that is whole and not negative keeps the type. Others give fp32.

    But two integers give an integer, if the exponent is known only at run time.
    """
    dtype = common_type(base, exponent)
    if dtype == boolean:
        dtype = int32
    if isinstance(exponent, Traced):
        if dtype in INTEGERS:
            return elementwise("integer_pow", base, exponent)
        if not isinstance(base, Traced) and base == 2:
            return elementwise("exp2", exponent)
    elif exponent in _ROOTS:
        return elementwise(_ROOTS[exponent], base)
    elif dtype in INTEGERS and exponent >= 0:
        return _multiplied_out(base, int(exponent), dtype)
    elif abs(exponent) <= _MOST_FACTORS and exponent == int(exponent):
        return _whole_power_of_float(base, int(exponent), dtype)
    return elementwise("pow", *(Traced(as_value(x, float32)) for x in (base, exponent)))


def _whole_power_of_float(base: Any, exponent: int, dtype: DType) -> Value:
    """A small power, by multiplying. A 16-bit result is rounded only once."""
    if exponent < 0:
        return elementwise("div", 1, Traced(_multiplied_out(base, -exponent, float32)))
    if exponent == 2:
        return _multiplied_out(base, exponent, dtype)
    wide = _multiplied_out(base, exponent, float32)
    return wide if dtype in QUARTERS else current().build.convert(wide, dtype)


def _multiplied_out(base: Any, exponent: int, dtype: DType) -> Value:
    """A power in this type, by squaring once for each bit of the exponent, which is not negative."""
    if exponent == 0:
        return broadcast(as_value(1, dtype), shape_of(base))
    result = factor = Traced(as_value(base, dtype))
    for bit in f"{exponent:b}"[1:]:
        result = Traced(elementwise("mul", result, result))
        if bit == "1":
            result = Traced(elementwise("mul", result, factor))
    return as_value(result)


def high_product(a: Any, b: Any) -> Value:
    """The high half of the product of two integers, which has twice the bits of their common type."""
    dtype = common_type(a, b)
    if dtype not in INTEGERS:
        refuse(f"rd.mulhi is defined on integers, not on {dtype}")
    if dtype in KINDS["mulhi"].takes:
        return elementwise("mulhi", a, b)
    whole = elementwise("mul", *(Traced(as_value(Traced(as_value(x, dtype)), int32)) for x in (a, b)))
    return current().build.convert(elementwise("shr", Traced(whole), 8 * dtype.itemsize), dtype)


def bit_cast(tile: Traced, dtype: DType) -> Value:
    """The tile's bits, as elements of another type of the same size, or the numbers for which they are the codes."""
    build, value = current().build, as_value(tile)
    if dtype in CODES:
        return decoded(tile, dtype)
    if dtype == tile.dtype:
        return value
    if dtype.itemsize != tile.dtype.itemsize:
        refuse(f"cannot view {tile!r} as {dtype}, which has another size; use shifts and .astype")
    if dtype == boolean:
        refuse(f"cannot view {tile!r} as bool; compare it with 0")
    if value.dtype in FLOATS:
        value = build("to_bits", value)
    if dtype in FLOATS:
        return build(FROM_BITS[dtype], build.convert(value, int32))
    return build.convert(value, dtype)
