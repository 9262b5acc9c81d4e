"""Python's built-in functions and comparisons, where they would answer wrongly for a run-time value.

Rewritten code calls a function of `REPLACEMENTS` in place of the built-in one, and `compare` for `==`, `is` and `in`.
Each gives the answer that the kernel would get as plain Python on numpy's arrays, or else refuses.
"""

import operator
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from raddle.ir.types import DTYPES, WIDE_INTEGERS, int64
from raddle.language.arrays import Array
from raddle.language.branches import negate, truth
from raddle.language.context import current, refuse
from raddle.language.loops import Range
from raddle.language.operands import as_integer, as_value, is_operand, natural_type, shape_of
from raddle.language.text import marked, unmarked
from raddle.language.tiles import Tile, apply, either_of, plain_types

_ARRAY_CLASSES = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray"}  # by library
_COLLECTIONS = (tuple, list, set, frozenset, dict)


def _range(*args: Any) -> range | Range:
    """`range`, whose start, stop and step may be run-time scalars."""
    if not any(isinstance(arg, Tile) for arg in args) or len(args) > 3:
        return range(*args)
    if len(args) == 1:
        return Range(0, args[0], 1)
    if len(args) == 2:
        return Range(args[0], args[1], 1)
    start, stop, step = args
    if isinstance(step, Tile):
        step = Tile(as_integer(step, "a loop's step"), is_python=True)
        if as_value(step).literal is None:
            return Range(start, stop, step)
    return Range(start, stop, range(0, 0, step).step)  # Python checks the step, and makes it an int


def _extreme(builtin: Callable[..., Any], kind: str) -> Callable[..., Any]:
    """The replacement for `min` or `max`, which on run-time scalars adds ops of this kind."""

    def function(*args: Any, **options: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else list(args)
        if options or not any(isinstance(item, Tile) for item in items):
            return builtin(items, **options)
        if any(map(shape_of, items)):
            refuse(f"{builtin.__name__} takes scalars; use rd.{kind} on tiles")
        result = items[0]
        for item in items[1:]:
            result = apply(kind, result, item)
        return either_of(as_value(result), *items)

    return function


def _cast(builtin: type) -> Callable[..., Any]:
    """The replacement for `int`, `float` or `bool`, which converts a run-time scalar at run time."""

    def function(*args: Any, **options: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Tile):
            is_wide = builtin is int and args[0].dtype in WIDE_INTEGERS
            return Tile(as_value(args[0], int64 if is_wide else natural_type(builtin())), is_python=True)
        if builtin is bool and len(args) == 1:
            return truth(args[0])
        return builtin(*args, **options)

    return function


def _is_run_time_scalar(x: Any) -> bool:
    """Whether this is a tile with no axes."""
    return isinstance(x, Tile) and not x.shape


def _ask_of_plain_number(scalar: Tile, question: Callable[[Any], Any]) -> Any:
    """The answer for a number of the type that plain Python would have in place of this scalar.

    If it could have several types, they must agree.
    """
    first, *others = [question(kind(0)) for kind in plain_types(scalar)]
    if any(other != first for other in others):
        refuse(
            "whether this scalar is a Python number or numpy's is decided at run time; ask for its .dtype, "
            "or convert it with int, float or bool first"
        )
    return first


def _array_classes() -> list[type]:
    """The array class of each library that has been imported."""
    return [getattr(sys.modules[library], name) for library, name in _ARRAY_CLASSES.items() if library in sys.modules]


def _refuse_class_of_array() -> NoReturn:
    """Refuses to say which library an array is from."""
    refuse("one compiled kernel serves the arrays of every library; ask hasattr(x, 'ndim') to tell an array")


def _isinstance(x: Any, kinds: Any, /) -> bool:
    """`isinstance`, for which a run-time scalar is a number."""
    if _is_run_time_scalar(x):
        return bool(_ask_of_plain_number(x, lambda number: isinstance(number, kinds)))
    if isinstance(x, Array) and kinds is not object and any(issubclass(kind, kinds) for kind in _array_classes()):
        _refuse_class_of_array()
    return isinstance(x, kinds)


def _type(*args: Any, **options: Any) -> Any:
    """`type`, for which a run-time scalar is a number, and a run-time range is a range."""
    if len(args) == 1 and _is_run_time_scalar(args[0]):
        return _ask_of_plain_number(args[0], type)
    if len(args) == 1 and isinstance(args[0], Range):
        return range
    return type(*args, **options)


def _hasattr(x: Any, name: str, /) -> bool:
    """`hasattr`. An attribute that numpy has and Raddle lacks counts too, so that its use is refused, not skipped."""
    if _is_run_time_scalar(x):
        return bool(_ask_of_plain_number(x, lambda number: hasattr(number, name)))
    if isinstance(x, Tile | Array):
        return hasattr(np.ndarray, name)
    if isinstance(x, Range):
        return hasattr(range, name)
    return hasattr(x, name)


def _getattr(x: Any, name: str, /, *default: Any) -> Any:
    """`getattr`, which gives the default only where `_hasattr` says no."""
    if default and isinstance(x, Tile | Array | Range):
        return getattr(x, name) if _hasattr(x, name) else default[0]
    return getattr(x, name, *default)


def _print(*args: Any, **options: Any) -> None:
    """`print`, which is silent while code is traced again as a check."""
    if current().is_kept:
        print(*args, **options)


def _warn(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **options: Any) -> None:
    """`warnings.warn`, whose filters may examine a message that is made from a run-time value."""
    text = unmarked(message) if isinstance(message, str) else message
    warnings.warn(text, category, stacklevel + 1, *args, **options)


def making_text(function: Callable[..., Any]) -> Callable[..., Any]:
    """The replacement for a function that may put a run-time value into a text, which it then marks."""
    return lambda *args, **options: marked(function(*args, **options))


# By the identity of the function that each replaces, since not all that can be called can be hashed.
REPLACEMENTS: dict[int, Callable[..., Any]] = {
    id(range): _range,
    id(min): _extreme(min, "minimum"),
    id(max): _extreme(max, "maximum"),
    id(isinstance): _isinstance,
    id(type): _type,
    id(hasattr): _hasattr,
    id(getattr): _getattr,
    id(operator.is_): lambda a, b, /: compare("Is", a, b),
    id(operator.is_not): lambda a, b, /: compare("IsNot", a, b),
    id(print): _print,
    id(warnings.warn): _warn,
    **{id(builtin): _cast(builtin) for builtin in (int, float, bool)},
    **{id(builtin): making_text(builtin) for builtin in (str, repr, ascii, format)},
}


def compare(kind: str, a: Any, b: Any) -> Any:
    """The value of `==`, `!=`, `is`, `is not`, `in` or `not in`. `kind` is the name of its class in `ast`."""
    if _compares_class_of_array(a, b):
        _refuse_class_of_array()
    if kind == "In":
        return _is_in(a, b)
    if kind == "NotIn":
        return not _is_in(a, b)
    if isinstance(a, np.dtype) or isinstance(b, np.dtype):
        a, b = _from_torch_type(a), _from_torch_type(b)
    if kind == "Is":
        return _is(a, b)
    if kind == "IsNot":
        return negate(_is(a, b))
    return operator.eq(a, b) if kind == "Eq" else operator.ne(a, b)


def _compares_class_of_array(a: Any, b: Any) -> bool:
    """Whether this is `type(array)` against a library's array class, or against a collection with one in it."""
    if a is not Array and b is not Array:
        return False
    others = b if isinstance(b, _COLLECTIONS) else (a, b)
    return any(other is kind for other in others for kind in _array_classes())


def _from_torch_type(x: Any) -> Any:
    """Raddle's element type in place of torch's, and anything else as it is.

    An array's `.dtype` is Raddle's whatever library it came from, and `x.dtype == torch.float16` has to work.
    """
    if type(x).__name__ == "dtype" and type(x).__module__ == "torch":
        return DTYPES.get(str(x).removeprefix("torch."), x)
    return x


def _is_in(x: Any, items: Any) -> Any:
    """The value of `x in items`, where torch's element types count as Raddle's."""
    if isinstance(x, np.dtype) and isinstance(items, _COLLECTIONS):
        return x in items or any(x is _from_torch_type(item) for item in items)
    return x in items


def _is(a: Any, b: Any) -> Any:
    """The value of `a is b`.

    Refuses where that is decided at run time, and between numbers, whose identity is CPython's own affair.
    """
    if isinstance(a, Array) and isinstance(b, Array):
        current().told_apart |= {a._array, b._array}
    if a is b:
        return True
    tiles = [x for x in (a, b) if isinstance(x, Tile)]
    if not tiles or not (is_operand(a) and is_operand(b)) or shape_of(a) != shape_of(b):
        return False
    if len(tiles) == 1 and any(x is True or x is False for x in (a, b)):
        is_python_bool = _ask_of_plain_number(tiles[0], lambda number: type(number) is bool)
        return is_python_bool and a == b
    if not tiles[0].shape:
        refuse("`is` does not compare run-time numbers; write ==")
    if any(map(_is_chosen_at_run_time, tiles)):
        refuse("whether these are the same tile is decided at run time; keep a flag that says so")
    return False


def _is_chosen_at_run_time(tile: Tile) -> bool:
    """Whether a loop carries this tile or a branch gives it, so that it may be any of several."""
    op = tile._value.op
    return op is None or bool(op.blocks)
