"""The functions that kernels call as `rd.name`."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

from raddle.ir.core import Value
from raddle.ir.types import as_dtype, boolean, float32, int32
from raddle.language.arrays import Array, Index, Span, as_extent
from raddle.language.branches import Branch
from raddle.language.context import current, refuse
from raddle.language.loops import Parallel
from raddle.language.pins import Pin
from raddle.language.regions import Statement
from raddle.language.text import unmarked
from raddle.language.tiles import Number, Operand, Scalar, Tile, apply, as_value, broadcast, is_python_number

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1}  # the second operands that change nothing


@overload
def parallel(extent: int, /) -> Iterable[Scalar]: ...
@overload
def parallel(*extents: int) -> Iterable[tuple[Scalar, ...]]: ...
def parallel(*extents: int) -> Iterable[Any]:
    """Independent work items, as tuples of indices (a bare index for one axis), in no particular order."""
    if not extents:
        refuse("rd.parallel needs at least one extent")
    return Parallel(extents)


def role(name: str) -> Pin:
    """`with rd.role(name):` pins the statements inside to the warps of one role. It changes no result."""
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        refuse(f"a role's name is made of letters, digits and underscores, not {name!r}")
    if name in ("loader", "copier", "vectors", "control"):
        refuse(f"{name!r} is the compiler's own role; choose another name")
    return Pin(name)


def print(value: Operand, label: str | None = None) -> None:
    """Shows a scalar or a tile once the kernel has ended, in the order of the plain loop, with its line and indices."""
    shown = as_value(value)
    current().record("print", shown.name if label is None else unmarked(label), shown)


def check(condition: Operand, message: str = "") -> None:
    """Makes the call raise `rd.CheckError` unless the scalar, or all of the tile, is true. The kernel runs on."""
    holds = Tile(as_value(condition, boolean))
    branch = Branch(holds.min() == 0, Statement())
    if branch.runs(True):
        current().record("check", unmarked(message), as_value(holds))
    branch.switch()
    branch.merge()


def span(start: int, size: int, stop: int | None = None) -> Span:
    """A slice with a run-time start and a fixed size. From `stop` on, reads give 0 and writes are dropped."""
    return Span(start, as_extent(size), stop)


def atomic_add(array: Array, index: Index, tile: Operand) -> None:
    """`array[index] += tile`, where other work items may add to the same elements, in any order."""
    if not isinstance(array, Array):
        refuse(f"rd.atomic_add takes an array, an index and a tile, not {array!r} first")
    array._add(index, tile)


@overload
def cdiv(a: int, b: int) -> int: ...
@overload
def cdiv(a: Tile, b: Operand) -> Tile: ...
@overload
def cdiv(a: Operand, b: Tile) -> Tile: ...
def cdiv(a: Any, b: Any) -> Any:
    """Division that rounds up."""
    traced = [x for x in (a, b) if isinstance(x, Tile)]
    if not traced or (all(x.dtype == int32 for x in traced) and _can_be_negated(as_value(a))):
        return -(-a // b)
    quotient, inexact = a // b, a % b != 0
    return quotient + Tile(as_value(inexact, quotient.dtype), is_python_number(inexact))


def _can_be_negated(value: Value) -> bool:
    """Whether this integer is known not to be -2**31, whose negation wraps. It only saves an instruction or two."""
    if value.literal is not None:
        return bool(value.literal > -(2**31))
    if value.kind == "maximum":
        return any(x.literal is not None and _can_be_negated(x) for x in value.source.args)
    if value.kind in _NEUTRAL and value.source.args[1].literal == _NEUTRAL[value.kind]:
        value = value.source.args[0]
    return value in current().sizes


@overload
def full(shape: tuple[()], value: Operand, dtype: Any = float32) -> Scalar: ...
@overload
def full(shape: int | Sequence[int], value: Operand, dtype: Any = float32) -> Tile: ...
def full(shape: Any, value: Operand, dtype: Any = float32) -> Tile:
    extents = tuple(map(as_extent, shape if isinstance(shape, tuple | list) else (shape,)))
    return Tile(broadcast(as_value(value, as_dtype(dtype)), extents))


@overload
def zeros(shape: tuple[()], dtype: Any = float32) -> Scalar: ...
@overload
def zeros(shape: int | Sequence[int], dtype: Any = float32) -> Tile: ...
def zeros(shape: int | Sequence[int], dtype: Any = float32) -> Tile:
    return full(shape, 0, dtype)


def arange(size: int) -> Tile:
    """The int32 tile 0, 1, ... size - 1."""
    return Tile(current().build.value("arange", [], int32, (as_extent(size),)))


def inverse_lower(lower: Tile) -> Tile:
    """The inverse of the identity plus what is below the diagonal of a square tile: fp32, but as good as float16."""
    value = as_value(lower, float32)
    if len(value.shape) != 2 or value.shape[0] != value.shape[1]:
        refuse(f"rd.inverse_lower takes a square tile, not {lower!r}")
    return Tile(current().build.value("inverse_lower", [value], float32, value.shape))


@overload
def where(condition: Number, a: Number, b: Number) -> Scalar: ...
@overload
def where(condition: Operand, a: Operand, b: Operand) -> Tile: ...
def where(condition: Operand, a: Operand, b: Operand) -> Tile:
    return apply("where", condition, a, b)


@overload
def maximum(a: Number, b: Number) -> Scalar: ...
@overload
def maximum(a: Operand, b: Operand) -> Tile: ...
def maximum(a: Operand, b: Operand) -> Tile:
    return apply("maximum", a, b)


@overload
def minimum(a: Number, b: Number) -> Scalar: ...
@overload
def minimum(a: Operand, b: Operand) -> Tile: ...
def minimum(a: Operand, b: Operand) -> Tile:
    return apply("minimum", a, b)


@overload
def exp(x: Number) -> Scalar: ...
@overload
def exp(x: Tile) -> Tile: ...
def exp(x: Operand) -> Tile:
    return apply("exp", x)


@overload
def exp2(x: Number) -> Scalar: ...
@overload
def exp2(x: Tile) -> Tile: ...
def exp2(x: Operand) -> Tile:
    return apply("exp2", x)


@overload
def log(x: Number) -> Scalar: ...
@overload
def log(x: Tile) -> Tile: ...
def log(x: Operand) -> Tile:
    return apply("log", x)


@overload
def log2(x: Number) -> Scalar: ...
@overload
def log2(x: Tile) -> Tile: ...
def log2(x: Operand) -> Tile:
    return apply("log2", x)


@overload
def log1p(x: Number) -> Scalar: ...
@overload
def log1p(x: Tile) -> Tile: ...
def log1p(x: Operand) -> Tile:
    return apply("log1p", x)


@overload
def tanh(x: Number, rough: bool = False) -> Scalar: ...
@overload
def tanh(x: Tile, rough: bool = False) -> Tile: ...
def tanh(x: Operand, rough: bool = False) -> Tile:
    """A `rough` one may be off by 5e-4 of its value, and is one instruction on Hopper."""
    return apply("rough_tanh" if rough else "tanh", x)


@overload
def sigmoid(x: Number) -> Scalar: ...
@overload
def sigmoid(x: Tile) -> Tile: ...
def sigmoid(x: Operand) -> Tile:
    return apply("sigmoid", x)


@overload
def rsqrt(x: Number) -> Scalar: ...
@overload
def rsqrt(x: Tile) -> Tile: ...
def rsqrt(x: Operand) -> Tile:
    return apply("rsqrt", x)
