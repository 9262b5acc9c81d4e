"""Powers, and changes of type that keep an element's bits."""

from typing import Any

from raddle.ir.core import Value
from raddle.ir.types import DType
from raddle.language.context import refuse
from raddle.language.operands import Traced, as_value, common_type, elementwise, is_operand


def power(base: Any, exponent: Any) -> Value:
    """`base ** exponent`."""
    if not is_operand(exponent) or isinstance(exponent, Traced) or exponent not in (2, 0.5, -0.5):
        refuse("** takes the exponents 2, 0.5 and -0.5; use rd.exp2 and rd.log2 for others")
    if exponent == 2:
        factor = Traced(as_value(base, common_type(base, exponent)))
        return elementwise("mul", factor, factor)
    inverse_root = elementwise("rsqrt", base)
    return inverse_root if exponent < 0 else elementwise("div", 1, Traced(inverse_root))


def bit_cast(tile: Traced, dtype: DType) -> Value:
    """The tile's bits, as elements of another type."""
    if dtype != tile.dtype:
        refuse(f"cannot view {tile!r} as {dtype}")
    return as_value(tile)
