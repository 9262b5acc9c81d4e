"""The language's rules for element types and broadcasting.

An operand is a tile, a run-time scalar or a number. The functions here turn operands into values of the program.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from raddle.ir.core import Value, literal
from raddle.ir.ops import KINDS
from raddle.ir.types import (
    CODES,
    FLOATS,
    INTEGERS,
    MAX_SIZE,
    QUARTERS,
    WIDE_INTEGERS,
    DType,
    Shape,
    boolean,
    float32,
    holds,
    int32,
    int64,
    uint32,
)
from raddle.language.context import current, refuse


class Traced:
    """A value of the program, as Python code holds it. `Tile` adds the operators."""

    __slots__ = ("__weakref__", "_is_python", "_trace", "_value")

    def __init__(self, value: Value, is_python: bool | None = False) -> None:
        """Wraps a value of the current trace. `is_python` is what `is_python_number` is to say of a scalar."""
        self._value = value
        self._trace = current()
        self._is_python = False if value.shape else is_python

    @property
    def dtype(self) -> DType:
        """The element type, such as `rd.float32`."""
        return self._value.dtype

    @property
    def shape(self) -> Shape:
        """The extent along each axis. These are Python ints, known at compile time."""
        return self._value.shape


def is_operand(x: object) -> bool:
    """Whether this is a tile, a run-time scalar, or a real number of Python's or numpy's."""
    return isinstance(x, Traced | numbers.Real | np.generic) and not isinstance(x, np.flexible | np.complexfloating)


def is_python_number(x: Any) -> bool | None:
    """Whether plain Python would have an int, a float or a bool here, rather than one of numpy's scalars.

    It is None if that is decided at run time.
    """
    if isinstance(x, Traced):
        return x._is_python
    return not isinstance(x, np.generic)


def shape_of(x: Any) -> Shape:
    """The shape of a tile or an array, or () for anything that has none."""
    return getattr(x, "shape", ())


def natural_type(x: Any) -> DType:
    """The element type that an operand has by itself. Refuses anything that is not an operand."""
    if isinstance(x, Traced):
        return x.dtype
    if not is_operand(x):
        if hasattr(x, "_refuse_use"):  # an array, say, which has better advice to give
            x._refuse_use()
        refuse(f"expected a tile or a number, not {type(x).__name__}")
    if isinstance(x, bool | np.bool_):
        return boolean
    if isinstance(x, numbers.Integral):
        return int32 if holds(int32, int(x)) else int64
    return float32


def common_type(*operands: Any) -> DType:
    """The type in which these operands meet.

    A number takes the tiles' type if that can hold its kind. Mixed floats, or integers with floats, give fp32.
    Mixed integers give the first of int32, uint32 and int64 that holds them all.
    """
    tile_types = {x.dtype for x in operands if isinstance(x, Traced)}
    number_types = {natural_type(x) for x in operands if not isinstance(x, Traced)}
    widens_python_ints = int64 in number_types and all(is_python_number(x) is not False for x in operands)
    if len(tile_types) == 1 and not widens_python_ints:
        (dtype,) = tile_types
        if _can_hold(dtype, number_types):
            return dtype
    all_types = tile_types | number_types
    if any(dtype in FLOATS for dtype in all_types):
        return float32
    if all_types == {boolean}:
        return boolean
    if all_types.isdisjoint(WIDE_INTEGERS):
        return int32
    return int64 if any(dtype.kind == "i" for dtype in all_types) else uint32


def _can_hold(dtype: DType, number_types: set[DType]) -> bool:
    """Whether numbers of these natural types take on a tile's type, rather than change it."""
    if dtype in FLOATS:
        return True
    if dtype in INTEGERS:
        return float32 not in number_types
    return number_types <= {boolean}


def reduced_type(dtype: DType) -> DType:
    """The type in which elements of this type are summed, or their extreme is found."""
    if dtype in WIDE_INTEGERS:
        return dtype
    return float32 if dtype in FLOATS else int32


def as_value(x: Any, dtype: DType | None = None) -> Value:
    """The program's value for an operand, converted to `dtype` if that is given."""
    natural = natural_type(x)
    if dtype is None:
        dtype = natural
    if dtype in CODES:
        refuse(f"no tile can be converted to {dtype}; to decode integers that hold such codes, use .view")
    if isinstance(x, Traced):
        return current().build.convert(_in_scope(x), dtype)
    if natural == float32:
        return current().build.convert(literal(x, float32), dtype)
    if natural in INTEGERS and dtype in INTEGERS and not holds(dtype, x):
        refuse(f"{x} does not fit in {dtype}")
    return literal(x, dtype)


def _in_scope(tile: Traced) -> Value:
    """The tile's value. It is computed again if it comes from another trace, or from a loop or branch that is over."""
    trace = current()
    is_own = tile._trace is trace
    if is_own and tile._value not in trace.closed:
        return tile._value
    return trace.recomputed(tile._value, is_own=is_own)


def as_integer(x: Any, what: str) -> Value:
    """The value of an integer scalar, as int32 or else as int64. `what` names its purpose, for an error."""
    _check_integer_scalar(x, what)
    return as_value(x, int64 if natural_type(x) in WIDE_INTEGERS else int32)


def as_index(x: Any, what: str) -> Value:
    """As `as_indices`, for a scalar. `what` names its purpose, for an error."""
    _check_integer_scalar(x, what)
    return as_indices(x)


def _check_integer_scalar(x: Any, what: str) -> None:
    """Refuses anything but an integer scalar."""
    if natural_type(x) not in INTEGERS or (isinstance(x, Traced) and x.shape):
        refuse(f"{what} must be an integer scalar, not {x!r}")


def as_indices(x: Any) -> Value:
    """The int32 value of an integer scalar or tile that is to index an array.

    One that an int32 cannot hold does not wrap. It becomes another that is outside every array, on the same side.
    """
    if isinstance(x, Traced) and x.dtype in WIDE_INTEGERS:
        return _narrowed_index(as_value(x))
    return as_value(x, int32)


def _narrowed_index(index: Value) -> Value:
    """A wide index as int32. In `start + rd.arange(n)` only the start is clamped, so that it is still seen as a run."""
    build = current().build
    if index.kind == "reshape" and index.shape:
        return build.reshape(_narrowed_index(index.source.args[0]), index.shape)
    if index.kind == "add" and index.dtype == int64:
        for start, steps in index.source.args, index.source.args[::-1]:
            if counter := _counter_before_widening(steps):
                return build("add", _clamped_index(start), counter)
    return _clamped_index(index)


def _counter_before_widening(tile: Value) -> Value | None:
    """The tile as int32, if it is only an `arange` that has been widened and given more axes."""
    origin = tile
    while origin.kind == "reshape" or (origin.kind == "convert" and origin.dtype == int64):
        origin = origin.source.args[0]
    if origin.kind != "arange" or not tile.shape:
        return None
    return current().build.reshape(origin, tile.shape)


def _clamped_index(index: Value) -> Value:
    """A wide index as an int32 that is at most `MAX_SIZE` from 0, so that a tile's extent can be added to it."""
    build = current().build
    if index.dtype == int64:
        index = build("maximum", index, literal(-MAX_SIZE, int64))
    return build.convert(build("minimum", index, literal(MAX_SIZE, index.dtype)), int32)


def common_shape(values: Sequence[Value]) -> Shape:
    """The shape to which these values broadcast, by numpy's rules."""
    try:
        return np.broadcast_shapes(*(value.shape for value in values))
    except ValueError:
        refuse(f"shapes {' and '.join(str(value.shape) for value in values)} do not broadcast")


def with_rank(value: Value, rank: int) -> Value:
    """The value with leading axes of extent 1 added, so that it has `rank` axes. A scalar stays a scalar."""
    if not value.shape:
        return value
    added = (1,) * (rank - len(value.shape))
    return current().build.reshape(value, added + value.shape)


def broadcast(value: Value, shape: Shape) -> Value:
    """The value, repeated along its axes of extent 1 so that it has exactly this shape."""
    aligned = zip(reversed(value.shape), reversed(shape))
    if len(value.shape) > len(shape) or any(extent not in (1, wanted) for extent, wanted in aligned):
        refuse(f"a tile of shape {value.shape} does not fit shape {shape}")
    value = with_rank(value, len(shape))
    if value.shape == shape:
        return value
    return current().build.value("broadcast", [value], value.dtype, shape)


def elementwise(kind: str, *operands: Any) -> Value:
    """Adds an elementwise op to the program, after giving its operands one type and one rank. Returns its result."""
    conditions: Sequence[Any] = ()
    if kind == "where":  # its condition has no say in the type
        conditions, operands = operands[:1], operands[1:]
    dtype = _working_type(kind, common_type(*operands))
    args = [as_value(x, boolean) for x in conditions] + [as_value(x, dtype) for x in operands]
    rank = len(common_shape(args))
    return current().build(kind, *(with_rank(arg, rank) for arg in args))


def _working_type(kind: str, dtype: DType) -> DType:
    """The type in which an op of this kind works on operands that meet in `dtype`."""
    if dtype in QUARTERS:
        return float32
    if dtype in KINDS[kind].takes:
        return dtype
    if KINDS[kind].unit == "special":
        return float32
    if dtype == boolean:
        return int32
    refuse(f"this operator is defined on integers, not on {dtype}; convert with .astype")
