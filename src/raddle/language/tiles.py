"""Traced scalars and tiles, with the language's rules for types and broadcasting."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, TypeAlias, overload

import numpy as np

from raddle.errors import CompileError
from raddle.ir.core import Value, literal
from raddle.ir.ops import KINDS
from raddle.ir.types import FLOATS, INTEGERS, QUARTERS, DType, Shape, as_dtype, boolean, float32, int32
from raddle.language.context import current, refuse

Number: TypeAlias = float | np.generic  # to a type checker, ints, bools and run-time scalars are floats too
Operand: TypeAlias = "Tile | Number"


def is_operand(x: object) -> bool:
    return isinstance(x, Tile | numbers.Real | np.generic) and not isinstance(x, np.flexible | np.complexfloating)


def natural_type(x: Any) -> DType:
    if isinstance(x, Tile):
        return x.dtype
    if not is_operand(x):
        if hasattr(x, "explain"):
            x.explain()
        refuse(f"expected a tile or a number, not {type(x).__name__}")
    return boolean if isinstance(x, bool | np.bool_) else int32 if isinstance(x, numbers.Integral) else float32


def as_value(x: Any, dtype: DType | None = None) -> Value:
    natural = natural_type(x)
    dtype = natural if dtype is None else dtype
    if isinstance(x, Tile):
        return current().build.convert(_in_scope(x), dtype)
    if natural == int32 and dtype in INTEGERS and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max:
        refuse(f"{x} does not fit in {dtype}")
    return current().build.convert(literal(x, float32), dtype) if natural == float32 else literal(x, dtype)


def _in_scope(tile: Tile) -> Value:
    trace = current()
    if tile._trace is trace and tile._value not in trace.closed:
        return tile._value
    return trace.recomputed(tile._value, is_own=tile._trace is trace)


def as_index(x: Any, what: str) -> Value:
    if natural_type(x) not in INTEGERS or (isinstance(x, Tile) and x.shape):
        refuse(f"{what} must be an integer scalar, not {x!r}")
    return as_value(x, int32)


def common_type(*operands: Any) -> DType:
    """A Python number takes the tile's type; mixed floats, or integers with floats, give fp32."""
    traced = {x.dtype for x in operands if isinstance(x, Tile)}
    plain = {natural_type(x) for x in operands if not isinstance(x, Tile)}
    if len(traced) == 1:
        (dtype,) = traced
        if dtype in FLOATS or plain <= {boolean} or (dtype in INTEGERS and float32 not in plain):
            return dtype
    if any(dtype in FLOATS for dtype in traced | plain):
        return float32
    return boolean if traced | plain == {boolean} else int32


def common_shape(values: list[Value]) -> Shape:
    try:
        return np.broadcast_shapes(*(value.shape for value in values))
    except ValueError:
        refuse(f"shapes {' and '.join(str(value.shape) for value in values)} do not broadcast")


def with_rank(value: Value, rank: int) -> Value:
    return current().build.reshape(value, (1,) * (rank - len(value.shape)) + value.shape) if value.shape else value


def apply(kind: str, *operands: Any) -> Tile:
    """An elementwise op on anything that the language lets meet."""
    condition, rest = operands[: kind == "where"], operands[kind == "where" :]
    dtype, takes = common_type(*rest), KINDS[kind].takes
    if (dtype not in takes and KINDS[kind].unit == "special") or dtype in QUARTERS:
        dtype = float32
    elif dtype not in takes and dtype == boolean:
        dtype = int32
    elif dtype not in takes:
        refuse(f"this operator is defined on integers, not on {dtype}; convert with .astype")
    args = [as_value(x, boolean) for x in condition] + [as_value(x, dtype) for x in rest]
    rank = len(common_shape(args))
    return Tile(current().build(kind, *(with_rank(arg, rank) for arg in args)))


def broadcast(value: Value, shape: Shape) -> Value:
    if len(value.shape) > len(shape) or any(n not in (1, m) for n, m in zip(value.shape[::-1], shape[::-1])):
        refuse(f"a tile of shape {value.shape} does not fit shape {shape}")
    value = with_rank(value, len(shape))
    return value if value.shape == shape else current().build.value("broadcast", [value], value.dtype, shape)


def is_python_number(x: Any) -> bool | None:
    """Whether plain Python would have an int, a float or a bool here, not one of numpy's. None if it depends."""
    return x._is_python if isinstance(x, Tile) else not isinstance(x, np.generic)


def operate(kind: str, *operands: Any) -> Tile:
    """`apply`, for one of Python's operators, which gives a Python number if all its operands are such."""
    result, answers = apply(kind, *operands), set(map(is_python_number, operands))
    result._is_python = False if False in answers else None if None in answers else True
    return result


def either_of(value: Value, *choices: Any) -> Tile:
    """A tile for a value that is one of these tiles and numbers, as decided at run time."""
    answers = set(map(is_python_number, choices))
    alike = len(answers) == 1 and all(natural_type(x) == value.dtype for x in choices)
    return Tile(value, answers.pop() if alike else None)


def _operator(kind: str, swapped: bool = False) -> Callable[[Tile, Operand], Tile]:
    def method(self: Tile, other: Any) -> Any:
        if isinstance(other, _Inverted) and kind == "and":
            return other & self
        return operate(kind, other, self) if swapped else operate(kind, self, other)

    return method


class _Inverted:
    """`~` of a Python bool. That is -1 or -2, though numpy's `not` is nearly always meant; under `&` the two agree."""

    def __init__(self, flag: Tile) -> None:
        self.flag = flag

    def __and__(self, other: Any) -> Any:
        if isinstance(other, _Inverted):
            return _Inverted(self.flag | other.flag)
        return operate("and", operate("not", self.flag), other) if natural_type(other) == boolean else self.explain()

    def explain(self, *_: Any) -> NoReturn:
        refuse("in Python, `~` of a bool is -1 or -2, which are both true; write `not` for a scalar condition")

    __rand__ = __and__
    __bool__ = __eq__ = __ne__ = __invert__ = __or__ = __ror__ = __getattr__ = explain


def _positions(item: Any, extent: int) -> range:
    """Those that a constant index or slice picks from a tile's axis. As in numpy, negative ones count from the end."""
    if isinstance(item, bool):
        refuse(f"{item} does not index a tile's axis")
    try:
        kept = range(extent)[item]
    except CompileError:
        refuse("a tile is indexed by constants; for a run-time index, load the part that you need or use rd.where")
    except (IndexError, TypeError):
        refuse(f"{item!r} does not index a tile's axis of extent {extent}")
    kept = range(kept, kept + 1) if isinstance(kept, int) else kept
    if not kept or kept.step != 1:
        refuse("a slice of a tile has no step, and is not empty")
    return kept


class Tile:
    """An immutable value in a kernel. One with no axes is a run-time scalar."""

    __slots__ = ("__weakref__", "_is_python", "_trace", "_value")
    __array_ufunc__ = None  # numpy's scalars then defer to the operators here

    def __init__(self, value: Value, is_python: bool | None = False) -> None:
        self._value, self._trace = value, current()
        self._is_python = False if value.shape else is_python  # see `is_python_number`

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` goes by, in code that is not rewritten too."""
        kind, *others = plain_types(self)
        return Tile if others else kind

    @property
    def __array__(self) -> NoReturn:
        """numpy would otherwise take a tile for a single element, so that np.mean and np.dot would be wrong."""
        if self.shape:
            refuse(f"numpy's functions do not take {self!r}; use its operators and methods, and rd's functions")
        raise AttributeError("__array__")

    def __repr__(self) -> str:
        text = f"a {self.dtype} tile of shape {self.shape}" if self.shape else f"a run-time {self.dtype} scalar"
        self._trace.descriptions.add(text)
        return text

    def __copy__(self) -> Tile:
        return self

    def __deepcopy__(self, memo: Any) -> Tile:
        return self

    def __reduce__(self) -> NoReturn:
        refuse(f"{self!r} cannot be pickled")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __neg__(self) -> Tile:
        return operate("neg", self)

    def __pos__(self) -> Tile:
        return self + 0 if self.dtype == boolean and self._is_python else self

    def __abs__(self) -> Tile:
        return operate("abs", self)

    def __invert__(self) -> Tile:
        if self.dtype == boolean and self._is_python:
            return _Inverted(self)  # type: ignore[return-value]
        return operate("not", self)

    def __pow__(self, exponent: float) -> Tile:
        if not is_operand(exponent) or isinstance(exponent, Tile) or exponent not in (2, 0.5, -0.5):
            refuse("** takes the exponents 2, 0.5 and -0.5; use rd.exp2 and rd.log2 for others")
        if exponent == 2:
            base = self.astype(common_type(self, exponent))
            power = base * base
        else:
            power = apply("rsqrt", self) if exponent < 0 else 1 / apply("rsqrt", self)
        return Tile(power._value, self._is_python if is_python_number(exponent) else False)

    def __matmul__(self, other: Tile) -> Tile:
        if natural_type(other) != self.dtype or self.dtype not in FLOATS:
            refuse(f"@ needs operands of one float type, not {self!r} and {other!r}; convert with .astype")
        a, b = as_value(self), as_value(other)
        if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
            refuse(f"@ needs shapes (m, k) and (k, n), not {a.shape} and {b.shape}")
        return Tile(current().build.value("dot", [a, b], float32, (a.shape[0], b.shape[1])))

    @property
    def T(self) -> Tile:
        return Tile(current().build.transpose(as_value(self))) if len(self.shape) > 1 else self

    def astype(self, dtype: Any) -> Tile:
        return Tile(as_value(self, as_dtype(dtype)))

    @overload
    def __getitem__(self, index: int | tuple[int, ...]) -> Scalar: ...
    @overload
    def __getitem__(self, index: slice | tuple[int | slice | None, ...] | None) -> Tile: ...
    def __getitem__(self, index: Any) -> Tile:
        value, build = as_value(self), current().build
        axes, shape = iter(range(len(self.shape))), list[int]()
        for item in index if isinstance(index, tuple) else (index,):
            if item is None:
                shape.append(1)
                continue
            if (axis := next(axes, None)) is None:
                refuse(f"too many indices for {self!r}")
            kept = _positions(item, self.shape[axis])
            shape += [len(kept)] * isinstance(item, slice)
            if len(kept) < self.shape[axis]:
                sliced = (*value.shape[:axis], len(kept), *value.shape[axis + 1 :])
                value = build.value("slice", [value], value.dtype, sliced, axis=axis, start=kept.start)
        return Tile(build.reshape(value, (*shape, *(self.shape[axis] for axis in axes))))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        refuse("tiles are immutable; make a new one with rd.where")

    @overload
    def sum(self, axis: None = None, keepdims: Literal[False] = False) -> Scalar: ...
    @overload
    def sum(self, axis: int | None = None, keepdims: bool = False) -> Tile: ...
    def sum(self, axis: int | None = None, keepdims: bool = False) -> Tile:
        return self._reduce("sum", axis, keepdims)

    @overload
    def max(self, axis: None = None, keepdims: Literal[False] = False) -> Scalar: ...
    @overload
    def max(self, axis: int | None = None, keepdims: bool = False) -> Tile: ...
    def max(self, axis: int | None = None, keepdims: bool = False) -> Tile:
        return self._reduce("max", axis, keepdims)

    @overload
    def min(self, axis: None = None, keepdims: Literal[False] = False) -> Scalar: ...
    @overload
    def min(self, axis: int | None = None, keepdims: bool = False) -> Tile: ...
    def min(self, axis: int | None = None, keepdims: bool = False) -> Tile:
        return self._reduce("min", axis, keepdims)

    def cumsum(self, axis: int = 0) -> Tile:
        value = as_value(self, float32 if self.dtype in FLOATS else int32)
        return Tile(current().build.value("cumsum", [value], value.dtype, value.shape, axis=self._axis(axis)))

    def _axis(self, axis: int) -> int:
        if not (isinstance(axis, int | np.integer) and -len(self.shape) <= axis < len(self.shape)):
            refuse(f"{self!r} has no axis {axis}")
        return int(axis) % len(self.shape)

    def _reduce(self, kind: str, axis: int | None, keepdims: bool) -> Tile:
        rank, build = len(self.shape), current().build
        axes = range(rank) if axis is None else [self._axis(axis)]
        value = as_value(self, float32 if self.dtype in FLOATS else int32)
        for each in reversed(axes):
            if value.shape[each] > 1:
                shape = (*value.shape[:each], 1, *value.shape[each + 1 :])
                value = build.value(kind, [value], value.dtype, shape, axis=each)
        return Tile(build.reshape(value, tuple(n for i, n in enumerate(value.shape) if keepdims or i not in axes)))

    def __bool__(self) -> bool:
        if (known := as_value(self).literal) is None:
            refuse(
                f"Python cannot decide on {self!r} here, in an `assert`, an `in`, a comparison of tuples or a function "
                "with no source file; check sizes before the call, and branch by `if` on a scalar or by rd.where"
            )
        return bool(known)

    def __index__(self) -> int:
        return int(current().specialise(as_index(self, "a size or a position")))

    def __float__(self) -> float:
        return float(current().specialise(as_value(self)))

    def __iter__(self) -> NoReturn:
        refuse(f"cannot iterate over {self!r}")


if TYPE_CHECKING:

    class _ScalarOperator(Protocol):
        """A scalar's operator, which gives a scalar unless the other operand is a tile."""

        @overload
        def __call__(self, other: Number, /) -> Scalar: ...
        @overload
        def __call__(self, other: Tile, /) -> Tile: ...

    class RunTimeScalar(Tile, bool, float):  # type: ignore[misc]
        """A tile with no axes, as a type checker sees it: it may go wherever a bool, an int or a float may."""

        __add__: _ScalarOperator
        __radd__: _ScalarOperator
        __sub__: _ScalarOperator
        __rsub__: _ScalarOperator
        __mul__: _ScalarOperator
        __rmul__: _ScalarOperator
        __truediv__: _ScalarOperator
        __rtruediv__: _ScalarOperator
        __floordiv__: _ScalarOperator
        __rfloordiv__: _ScalarOperator
        __mod__: _ScalarOperator
        __rmod__: _ScalarOperator
        __and__: _ScalarOperator
        __rand__: _ScalarOperator
        __or__: _ScalarOperator
        __ror__: _ScalarOperator
        __xor__: _ScalarOperator
        __rxor__: _ScalarOperator
        __lshift__: _ScalarOperator
        __rlshift__: _ScalarOperator
        __rshift__: _ScalarOperator
        __rrshift__: _ScalarOperator
        __lt__: _ScalarOperator
        __le__: _ScalarOperator
        __gt__: _ScalarOperator
        __ge__: _ScalarOperator
        __eq__: _ScalarOperator  # type: ignore[assignment]
        __ne__: _ScalarOperator  # type: ignore[assignment]

        def __neg__(self) -> Scalar: ...
        def __pos__(self) -> Scalar: ...
        def __abs__(self) -> Scalar: ...
        def __invert__(self) -> Scalar: ...
        def __pow__(self, exponent: float) -> Scalar: ...  # type: ignore[override]
        def astype(self, dtype: Any) -> Scalar: ...

    # A scalar has the members of `RunTimeScalar`. The `Any` lets a Python number be given for one. Naming `float` there
    # instead would forbid `range(n)`.
    Scalar: TypeAlias = RunTimeScalar | Any

else:

    class Scalar:
        """A single number in a kernel, which may be known only at run time."""


def plain_types(x: Tile) -> list[type]:
    """The types that plain Python might find this value to have. A tile with axes has a type of its own."""
    if x.shape:
        return [Tile]
    numbers_that_fit: list[type] = (
        [bool] if x.dtype == boolean else [float, int, bool] if x.dtype in FLOATS else [int, bool]
    )
    if x._is_python is None:
        return [x.dtype.type, *numbers_that_fit]
    return numbers_that_fit[:1] if x._is_python else [x.dtype.type]
