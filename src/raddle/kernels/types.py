"""The types that the kernels' annotations need, beside `rd.Array`, `rd.Tile` and `rd.Scalar`."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import raddle as rd
from raddle.ir.types import DType
from raddle.language.arrays import Span

__all__ = ["ArrayT", "DType", "Span", "UserFunction"]

# The arrays in a named tuple: `rd.Array` inside a kernel, and whatever stands for an array outside.
ArrayT = TypeVar("ArrayT")

# One of the user's functions, such as an epilogue. It takes tiles, scalars and then the user's tables.
UserFunction: TypeAlias = Callable[..., rd.Tile]
