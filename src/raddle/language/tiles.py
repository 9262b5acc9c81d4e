"""`rd.Tile`: the values that a kernel computes with.

While a kernel is traced, a run-time scalar is a `Tile` with no axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, overload

import numpy as np

from raddle.ir.core import Value
from raddle.ir.takes import concatenated, with_extent
from raddle.ir.types import FLOATS, INT32_MAX, as_dtype, boolean, float32
from raddle.language import shapes
from raddle.language.arithmetic import bit_cast, power
from raddle.language.context import current, refuse
from raddle.language.operands import (
    Traced,
    as_integer,
    as_value,
    broadcast,
    elementwise,
    is_python_number,
    natural_type,
    reduced_type,
    shape_of,
)
from raddle.language.products import product, result_type, tfloat32
from raddle.language.scalars import Scalar
from raddle.language.suggestions import missing_attribute

Number: TypeAlias = float | np.generic  # to a type checker, ints, bools and run-time scalars are floats too
Operand: TypeAlias = "Tile | Number"
Axes: TypeAlias = int | tuple[int, ...] | None

_SMALL_PRODUCT = 8 * 8 * 8  # multiply-adds
_MOST_TERMS = 1 << 15  # of a batch of small products


def apply(kind: str, *operands: Any) -> Tile:
    """The result of an elementwise op on tiles, scalars and numbers."""
    return Tile(elementwise(kind, *operands))


def operate(kind: str, *operands: Any) -> Tile:
    """The result of one of Python's operators. Unlike `apply`'s, it is a Python number if all the operands are."""
    return Tile(elementwise(kind, *operands), _are_python_numbers(*operands))


def _are_python_numbers(*operands: Any) -> bool | None:
    """Whether plain Python would have its own numbers for all of these, or None if that is decided at run time."""
    answers = set(map(is_python_number, operands))
    if False in answers:
        return False
    return None if None in answers else True


def either_of(value: Value, *choices: Any) -> Tile:
    """Wraps a value that is one of these tiles and numbers, as decided at run time."""
    answers = set(map(is_python_number, choices))
    if len(answers) == 1 and all(natural_type(x) == value.dtype for x in choices):
        return Tile(value, is_python=answers.pop())
    return Tile(value, is_python=None)


def _operator(kind: str, swapped: bool = False) -> Callable[[Tile, Operand], Tile]:
    """Makes the method for a binary operator. If `swapped`, the tile is the op's second operand."""

    def method(self: Tile, other: Any) -> Any:
        if isinstance(other, _Inverted) and kind == "and":
            return other & self
        return operate(kind, other, self) if swapped else operate(kind, self, other)

    return method


class Tile(Traced):
    """A block of numbers that a kernel computes with, with up to four axes whose extents are fixed at compile time.

    Indexing an `rd.Array` loads one, and `rd.zeros`, `rd.full` and `rd.arange` make one. Do not call the class.

    Tiles broadcast as numpy's arrays do, under `+ - * / // %`, `abs`, the comparisons, `& | ^ ~ << >>` and `**`.
    `a @ b` is the matrix product, of each matrix if there are batch axes. `tile[:, None]` adds an axis, and constant
    indices and slices take a part.

    A tile never changes: `acc += x` gives the name `acc` a new tile.
    """

    __slots__ = ()
    __array_ufunc__ = None  # numpy's scalars then defer to the operators here

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swapped=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swapped=True)
    __and__, __rand__ = _operator("and"), _operator("and", swapped=True)
    __or__, __ror__ = _operator("or"), _operator("or", swapped=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swapped=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swapped=True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __neg__(self) -> Tile:
        return operate("neg", self)

    def __pos__(self) -> Tile:
        return self + 0 if _is_python_bool(self) else self  # in Python, +True is 1

    def __abs__(self) -> Tile:
        return operate("abs", self)

    def __invert__(self) -> Tile:
        if _is_python_bool(self):
            return _Inverted(self)  # type: ignore[return-value]
        return operate("not", self)

    def __pow__(self, exponent: Operand) -> Tile:
        return Tile(power(self, exponent), _are_python_numbers(self, exponent))

    def __rpow__(self, base: Operand) -> Tile:
        return Tile(power(base, self), _are_python_numbers(base, self))

    def __matmul__(self, other: Tile) -> Tile:
        natural_type(other)  # it refuses what is no operand
        left, right = self.shape, shape_of(other)
        if not left or not right or left[-1] != right[-min(2, len(right))]:
            refuse(f"@ needs shapes (m, k) and (k, n), after any batch axes, not {left} and {right}")
        if len(right) == 1:  # as in numpy, a vector is a column here and a row on the left, and then loses that axis
            return (self @ other[:, None])[..., 0]
        if len(left) == 1:
            return (self[None] @ other)[..., 0, :]
        if len(left) == len(right) == 2:
            return Tile(product(self, other))
        if len(right) == 2:  # the batches are just more rows
            return (self.reshape(-1, left[-1]) @ other).reshape(*left[:-1], right[-1])
        return _batched_product(self, other)

    @property
    def T(self) -> Tile:
        """The tile with its axes in reverse. A tile with one axis is its own transpose."""
        return self.transpose()

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def transpose(self, *axes: int | Sequence[int]) -> Tile:
        """The tile whose axis `i` is this one's axis `axes[i]`. With no axes given, they are reversed."""
        if self.ndim <= 1 and not axes:
            return self
        order = [self._axis(axis) for axis in _spread(axes)] if axes else range(self.ndim)[::-1]
        return Tile(shapes.transposed(as_value(self), order))

    def reshape(self, *shape: int | Sequence[int]) -> Tile:
        """The same elements, row by row, in another shape. One extent may be -1, for whatever is left."""
        return Tile(shapes.reshaped(as_value(self), _spread(shape)))

    def astype(self, dtype: Any) -> Tile:
        """The same numbers in another element type.

        A float becomes an integer by truncation, and NaN becomes 0. Conversion to fp8 saturates.
        """
        if dtype is tfloat32:
            return apply("to_tfloat32", self.astype(float32))
        return Tile(as_value(self, as_dtype(dtype)))

    def view(self, dtype: Any) -> Tile:
        """The same bits, as elements of another type of the same size.

        Integers may also be viewed as `rd.int4`, `rd.uint4`, `rd.float4_e2m1` or `rd.float8_e8m0`. That gives the
        number for which the low bits of each stand.
        """
        return Tile(bit_cast(self, as_dtype(dtype)))

    @overload
    def __getitem__(self, index: int | tuple[int, ...]) -> Scalar: ...
    @overload
    def __getitem__(self, index: slice | tuple[int | slice | EllipsisType | None, ...] | None) -> Tile: ...
    def __getitem__(self, index: Any) -> Tile:
        """A part of the tile, by constant indices and slices. A None adds an axis."""
        return Tile(shapes.indexed(as_value(self), index if isinstance(index, tuple) else (index,), self))

    @overload
    def sum(self, axis: None = None, keepdims: Literal[False] = False) -> Scalar: ...
    @overload
    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tile: ...
    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """The sum along an axis, or of all. It is fp32 for floats, and int32 for small integers and bools.

        `axis` may be a tuple. With `keepdims`, a summed axis stays, with an extent of 1. The order of the additions
        is the compiler's.
        """
        return self._reduce("sum", axis, keepdims)

    @overload
    def max(self, axis: None = None, keepdims: Literal[False] = False) -> Scalar: ...
    @overload
    def max(self, axis: Axes = None, keepdims: bool = False) -> Tile: ...
    def max(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """The largest element along an axis, or of all. Its type and `keepdims` are as for `sum`. NaN is passed on."""
        return self._reduce("max", axis, keepdims)

    @overload
    def min(self, axis: None = None, keepdims: Literal[False] = False) -> Scalar: ...
    @overload
    def min(self, axis: Axes = None, keepdims: bool = False) -> Tile: ...
    def min(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """The least element along an axis, or of all. Its type and `keepdims` are as for `sum`. NaN is passed on."""
        return self._reduce("min", axis, keepdims)

    @overload
    def mean(self, axis: None = None, keepdims: Literal[False] = False) -> Scalar: ...
    @overload
    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tile: ...
    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """The mean along an axis, or of all the elements, in fp32."""
        count = math.prod(self.shape[each] for each in self._axes(axis))
        return self.astype(float32).sum(axis, keepdims) / count

    @overload
    def any(self, axis: None = None, keepdims: Literal[False] = False) -> Scalar: ...
    @overload
    def any(self, axis: Axes = None, keepdims: bool = False) -> Tile: ...
    def any(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """Whether any element along an axis, or any at all, is not 0."""
        return self.astype(boolean).max(axis, keepdims) != 0

    @overload
    def all(self, axis: None = None, keepdims: Literal[False] = False) -> Scalar: ...
    @overload
    def all(self, axis: Axes = None, keepdims: bool = False) -> Tile: ...
    def all(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """Whether no element along an axis, or none at all, is 0."""
        return self.astype(boolean).min(axis, keepdims) != 0

    @overload
    def argmax(self, axis: None = None, keepdims: Literal[False] = False) -> Scalar: ...
    @overload
    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tile: ...
    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tile:
        """The position of the first of the largest elements along an axis, as int32. NaN counts as the largest.

        With no axis, it is the element's number in the whole tile, counted row by row.
        """
        return self._position_of("max", axis, keepdims)

    @overload
    def argmin(self, axis: None = None, keepdims: Literal[False] = False) -> Scalar: ...
    @overload
    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tile: ...
    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tile:
        """As `argmax`, for the least element. NaN counts as the least."""
        return self._position_of("min", axis, keepdims)

    def cumsum(self, axis: int = 0) -> Tile:
        """The running sums along an axis, each including its own element. Their type is as for `sum`."""
        if self.ndim > 2:  # the lines along that axis become the rows of a matrix
            order = [each for each in range(self.ndim) if each != self._axis(axis)] + [self._axis(axis)]
            lines = self.transpose(order)
            sums = lines.reshape(-1, lines.shape[-1]).cumsum(1).reshape(lines.shape)
            return sums.transpose([order.index(each) for each in range(self.ndim)])
        value = self._widened()
        return Tile(current().build.value("cumsum", [value], value.dtype, value.shape, axis=self._axis(axis)))

    def _widened(self) -> Value:
        """The tile in the type in which it is reduced."""
        return as_value(self, reduced_type(self.dtype))

    def _axis(self, axis: Any) -> int:
        """Checks an axis that the user gave, and returns it as counted from the first."""
        return shapes.as_axis(axis, self.ndim, self)

    def _axes(self, axis: Axes) -> list[int]:
        """The axes that a reduction is to take, in order."""
        if axis is None:
            return list(range(self.ndim))
        axes = sorted(map(self._axis, _spread([axis])))
        if len(set(axes)) < len(axes):
            refuse(f"an axis is named twice in {axis}")
        return axes

    def _is_extreme(self, extreme: Tile) -> Tile:
        """Where the tile has its maximum or its minimum, which is NaN if any element is."""
        return (self == extreme) | (self != self) if self.dtype in FLOATS else self == extreme

    def _position_of(self, kind: str, axis: int | None, keepdims: bool) -> Tile:
        """The first position of the "max" or the "min"."""
        axes = self._axes(None if axis is None else self._axis(axis))
        if not axes:
            return Tile(as_value(0))
        first, *others = [Tile(shapes.coordinates(self.shape, each)) for each in axes]
        number = first
        for each, position in zip(axes[1:], others):
            number = number * self.shape[each] + position
        wide = Tile(self._widened())
        is_extreme = wide._is_extreme(wide._reduce(kind, axis, keepdims=True))
        return apply("where", is_extreme, number, INT32_MAX)._reduce("min", axis, keepdims)

    def _reduce(self, kind: str, axis: Axes, keepdims: bool) -> Tile:
        """Reduces some axes, or else all of them, the last first."""
        build, axes = current().build, self._axes(axis)
        value = self._widened()
        for reduced in reversed(axes):
            if value.shape[reduced] > 1:
                value = build.value(kind, [value], value.dtype, with_extent(value.shape, reduced, 1), axis=reduced)
        shape = tuple(extent for each, extent in enumerate(value.shape) if keepdims or each not in axes)
        return Tile(build.reshape(value, shape))

    # The rest answers what Python itself asks of an object, or refuses where any answer could be wrong.

    def __bool__(self) -> bool:
        known = as_value(self).literal
        if known is None:
            refuse(
                f"Python cannot decide on {self!r} here, in an `assert`, an `in`, a comparison of tuples or a function "
                "with no source file; check sizes before the call, and branch by `if` on a scalar or by rd.where"
            )
        return bool(known)

    def __index__(self) -> int:
        """The scalar's number, which must follow from the arrays' sizes. The plan then serves only those sizes."""
        return int(current().specialise(as_integer(self, "a size or a position")))

    def __float__(self) -> float:
        """As `__index__`, for a float."""
        return float(current().specialise(as_value(self)))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class that `isinstance` goes by, even in code that is not rewritten."""
        candidates = plain_types(self)
        return candidates[0] if len(candidates) == 1 else Tile

    @property
    def __array__(self) -> NoReturn:
        """Refuses numpy's functions. They would take a tile for a single element, so np.median would be wrong."""
        if self.shape:
            refuse(f"numpy's functions do not take {self!r}; use its operators and methods, and rd's functions")
        raise AttributeError("__array__")

    def __repr__(self) -> str:
        """Describes the tile. The trace notes the words, so that `text.marked` knows them again."""
        text = f"a {self.dtype} tile of shape {self.shape}" if self.shape else f"a run-time {self.dtype} scalar"
        self._trace.descriptions.add(text)
        return text

    def __copy__(self) -> Tile:
        return self

    def __deepcopy__(self, memo: Any) -> Tile:
        return self

    def __reduce__(self) -> NoReturn:
        refuse(f"{self!r} cannot be pickled")

    if not TYPE_CHECKING:  # so that a type checker refuses these too

        def __setitem__(self, index: Any, value: Any) -> NoReturn:
            refuse("tiles are immutable; make a new one with rd.where")

        def __getattr__(self, name: str) -> NoReturn:
            raise missing_attribute("Tile", name, dir(Tile))

    def __iter__(self) -> NoReturn:
        refuse(f"cannot iterate over {self!r}")


def _spread(arguments: Sequence[Any]) -> list[Any]:
    """The numbers that were given one by one, or as one tuple or list."""
    return list(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments)


def _batched_product(left: Tile, right: Tile) -> Tile:
    """The product of each matrix with its partner. The axes before the last two broadcast.

    Small matrices would leave the matrix unit nearly idle, so they are multiplied element by element, all at once.
    """
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        refuse(f"the batch axes of shapes {left.shape} and {right.shape} do not broadcast")

    (m, k), n = left.shape[-2:], right.shape[-1]
    if m * k * n <= _SMALL_PRODUCT and math.prod(batch) * m * k * n <= _MOST_TERMS:
        dtype = result_type(left, right)
        a, b = (Tile(broadcast(as_value(x, dtype), (*batch, *x.shape[-2:]))) for x in (left, right))
        return (a.reshape(-1, m, k, 1) * b.reshape(-1, 1, k, n)).sum(2).reshape(*batch, m, n)

    def matrix(tile: Tile, index: tuple[int, ...]) -> Tile:
        own = zip(index[len(batch) + 2 - tile.ndim :], tile.shape)
        return tile[tuple(position % extent for position, extent in own)]

    products = [as_value((matrix(left, index) @ matrix(right, index))[None]) for index in np.ndindex(batch)]
    return Tile(concatenated(current().build, products, 0)).reshape(*batch, left.shape[-2], right.shape[-1])


def plain_types(tile: Tile) -> list[type]:
    """The types that plain Python might find this value to have. A tile with axes has a type of its own."""
    if tile.shape:
        return [Tile]
    python_types: list[type]  # whose numbers the element type can hold, its own kind first
    if tile.dtype == boolean:
        python_types = [bool]
    elif tile.dtype in FLOATS:
        python_types = [float, int, bool]
    else:
        python_types = [int, bool]
    if tile._is_python is None:
        return [tile.dtype.type, *python_types]
    return [python_types[0]] if tile._is_python else [tile.dtype.type]


def _is_python_bool(tile: Tile) -> bool:
    """Whether plain Python would surely have a `bool` here, rather than numpy's."""
    return tile.dtype == boolean and bool(tile._is_python)


class _Inverted:
    """What `~` gives for a Python bool. Only `&` may use it.

    In Python it is -1 or -2, though numpy's meaning, `not`, is nearly always intended. Under `&` the two agree.
    """

    def __init__(self, flag: Tile) -> None:
        self.flag = flag

    def __and__(self, other: Any) -> Any:
        if isinstance(other, _Inverted):
            return _Inverted(self.flag | other.flag)
        if natural_type(other) != boolean:
            self._refuse_use()
        return operate("and", operate("not", self.flag), other)

    def _refuse_use(self, *_: Any) -> NoReturn:
        """Says what to write instead."""
        refuse("in Python, `~` of a bool is -1 or -2, which are both true; write `not` for a scalar condition")

    __rand__ = __and__
    __bool__ = __eq__ = __ne__ = __invert__ = __or__ = __ror__ = __getattr__ = _refuse_use
