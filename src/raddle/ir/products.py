"""The type rules and the meanings of products. The table in `ops.py` gives each to its kind."""

import numpy as np

from raddle.ir.core import Op
from raddle.ir.types import FLOATS, Data, float32

_TFLOAT32_BITS = 0xFFFFE000  # of a float32: its sign, its exponent and the first 10 bits of its fraction


def is_product(op: Op) -> bool:
    """Whether the op's first result has the type of the product of its first two operands, as a third must too."""
    left, right, *onto = op.args
    (rows, depth), (right_depth, columns) = left.shape, right.shape
    if left.dtype != right.dtype or left.dtype not in FLOATS or depth != right_depth or len(onto) > 1:
        return False
    return all(total.dtype == float32 and total.shape == (rows, columns) for total in (op.result, *onto))


def dot(op: Op, a: Data, b: Data, onto: Data | float = 0.0) -> Data:
    """`a @ b + onto`, in float32."""
    product: Data = a.astype(float32) @ b.astype(float32) + onto
    return product


def to_tfloat32(x: Data) -> Data:
    """The floats without the last 13 bits of their fractions, which a matrix unit ignores."""
    return (np.asarray(x).view(np.uint32) & np.uint32(_TFLOAT32_BITS)).view(float32)


def make_operand(op: Op) -> bool:
    """A tile of floats gives one of 8-bit floats, of the same shape."""
    (source,), (result,) = op.args, op.results
    return (
        source.shape == result.shape
        and not source.in_scratchpad
        and source.dtype in FLOATS
        and result.dtype.itemsize == 1
    )
