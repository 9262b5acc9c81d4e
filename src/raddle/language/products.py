"""The operator `@` on two matrices, and `rd.tfloat32`."""

from raddle.ir.core import Value
from raddle.ir.products import product_type
from raddle.ir.types import DType
from raddle.language.context import current, refuse
from raddle.language.operands import Traced, as_value


class _TensorFloat:
    """`x.astype(rd.tfloat32)` cuts each number down to 10 bits of fraction, so that `@` takes it at full speed.

    The result is a float32 tile. No array has this type.
    """

    def __repr__(self) -> str:
        return "tfloat32"


tfloat32 = _TensorFloat()


def result_type(left: Traced, right: Traced) -> DType:
    """The element type of their product. Refuses operands that cannot be multiplied."""
    dtype = product_type(left.dtype, right.dtype)
    if dtype is None:
        refuse(
            "@ needs operands of one float type, or two 8-bit floats, or two 8-bit integers, "
            f"not {left!r} and {right!r}; convert with .astype"
        )
    return dtype


def product(left: Traced, right: Traced) -> Value:
    """The product of tiles of shapes (m, k) and (k, n)."""
    a, b = as_value(left), as_value(right)
    return current().build.value("dot", [a, b], result_type(left, right), (a.shape[0], b.shape[1]))
