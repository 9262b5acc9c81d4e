"""The operator `@` on two matrices, and `rd.tfloat32`."""

from raddle.ir.core import Value
from raddle.ir.types import FLOATS, float32
from raddle.language.context import current, refuse
from raddle.language.operands import Traced, as_value


class _TensorFloat:
    """`x.astype(rd.tfloat32)` cuts each number down to 10 bits of fraction, so that `@` takes it at full speed.

    The result is a float32 tile. No array has this type.
    """

    def __repr__(self) -> str:
        return "tfloat32"


tfloat32 = _TensorFloat()


def product(left: Traced, right: Traced) -> Value:
    """The product of tiles of shapes (m, k) and (k, n)."""
    if right.dtype != left.dtype or left.dtype not in FLOATS:
        refuse(f"@ needs operands of one float type, not {left!r} and {right!r}; convert with .astype")
    a, b = as_value(left), as_value(right)
    return current().build.value("dot", [a, b], float32, (a.shape[0], b.shape[1]))
