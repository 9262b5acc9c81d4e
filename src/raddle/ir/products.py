"""The type rules and the meanings of products. The table in `ops.py` gives each to its kind."""

import numpy as np

from raddle.ir.core import Op
from raddle.ir.types import FLOATS, QUARTERS, Data, DType, float32, int8, int32, uint8

BYTES = (int8, uint8)  # the integers that can be multiplied

_TFLOAT32_BITS = 0xFFFFE000  # of a float32: its sign, its exponent and the first 10 bits of its fraction


def product_type(left: DType, right: DType) -> DType | None:
    """The type of a product whose operands have these types, or None if they cannot be multiplied."""
    if left in BYTES and right in BYTES:
        return int32
    if (left in QUARTERS and right in QUARTERS) or (left == right and left in FLOATS):
        return float32
    return None


def is_product(op: Op) -> bool:
    """Whether the op's first result has the type of the product of its first two operands, as a third must too."""
    left, right, *onto = op.args
    (rows, depth), (right_depth, columns) = left.shape, right.shape
    dtype = product_type(left.dtype, right.dtype)
    if dtype is None or depth != right_depth or len(onto) > 1 or ("truncates" in op.attrs and left.dtype != float32):
        return False
    return all(total.dtype == dtype and total.shape == (rows, columns) for total in (op.result, *onto))


def dot(op: Op, a: Data, b: Data, onto: Data | int = 0) -> Data:
    """`a @ b + onto`, in float32, or exactly in int32, which wraps."""
    if op.result.dtype == int32:
        exact: Data = a.astype(np.float64) @ b.astype(np.float64) + onto  # numpy multiplies integers slowly
        return exact.astype(np.int64).astype(int32)
    if "truncates" in op.attrs:
        a, b = to_tfloat32(a), to_tfloat32(b)
    product: Data = a.astype(float32) @ b.astype(float32) + onto
    return product


def to_tfloat32(x: Data) -> Data:
    """The floats without the last 13 bits of their fractions, which a matrix unit ignores."""
    return (np.asarray(x).view(np.uint32) & np.uint32(_TFLOAT32_BITS)).view(float32)


def make_operand(op: Op) -> bool:
    """A tile in registers gives a left operand of its shape and type. One of any floats may give 8-bit floats."""
    (source,), (result,) = op.args, op.results
    if source.shape != result.shape or source.in_scratchpad:
        return False
    if result.dtype in QUARTERS:
        return source.dtype in FLOATS
    return source.dtype == result.dtype and result.dtype in (*BYTES, float32)
