"""Element types, which are numpy's dtype objects, and arithmetic on sizes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Data: TypeAlias = np.ndarray[Any, Any]  # the elements of a tile or an array, on the host

float32: DType = np.dtype(np.float32)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype(np.float16)
float8_e4m3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
int64: DType = np.dtype(np.int64)
int32: DType = np.dtype(np.int32)
uint32: DType = np.dtype(np.uint32)
int16: DType = np.dtype(np.int16)
uint16: DType = np.dtype(np.uint16)
int8: DType = np.dtype(np.int8)
uint8: DType = np.dtype(np.uint8)
boolean: DType = np.dtype(np.bool_)

# Formats that an array may have, and that integers may be viewed as. No value of a program has one.
int4: DType = np.dtype(ml_dtypes.int4)
uint4: DType = np.dtype(ml_dtypes.uint4)
float4_e2m1: DType = np.dtype(ml_dtypes.float4_e2m1fn)
float8_e8m0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
CODES = (int4, uint4, float4_e2m1, float8_e8m0)

HALVES = (bfloat16, float16)  # the floats of 16 bits
QUARTERS = {float8_e4m3: 448, float8_e5m2: 57344}  # those of 8, each with its largest value; arithmetic is in fp32
FLOATS = (float32, *HALVES, *QUARTERS)
WIDE_INTEGERS = (int64, uint32)  # those with values that an int32 cannot hold
INTEGERS = (int32, int8, uint8, int16, uint16, *WIDE_INTEGERS)
DTYPES = {dtype.name: dtype for dtype in (*FLOATS, *INTEGERS, boolean, *CODES)}

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1
MAX_SIZE = 2**31 - 2**20  # of an array along one axis, so that a 32-bit index can step past the end


def as_dtype(like: Any) -> DType:
    """The element type that a dtype of Raddle, numpy or torch, or its name, stands for."""
    name = np.dtype(like).name if isinstance(like, type) else str(like).removeprefix("torch.")
    if name not in DTYPES:
        raise TypeError(f"element type {name} is not supported; use one of {', '.join(DTYPES)}")
    return DTYPES[name]


def holds(dtype: DType, number: int) -> bool:
    """Whether this type of integer has the number among its values."""
    limits = np.iinfo(dtype)
    return limits.min <= int(number) <= limits.max


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    """The least multiple of `b` that is at least `a`."""
    return cdiv(a, b) * b
