"""Python's built-in functions and comparisons, where they would answer wrongly for a run-time value."""

import operator
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from raddle.ir.types import DTYPES
from raddle.language.arrays import Array
from raddle.language.branches import negate, truth
from raddle.language.context import current, refuse
from raddle.language.loops import Range
from raddle.language.text import marked, unmarked
from raddle.language.tiles import Tile, apply, as_value, either_of, is_operand, natural_type, plain_types


def _range(*args: Any) -> range | Range:
    if not any(isinstance(arg, Tile) for arg in args) or len(args) > 3:
        return range(*args)
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    return Range(start, stop, range(0, 0, step).step)


def _extreme(builtin: Callable[..., Any], kind: str) -> Callable[..., Any]:
    """`min` or `max`."""

    def function(*args: Any, **options: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else list(args)
        if options or not any(isinstance(item, Tile) for item in items):
            return builtin(items, **options)
        if any(getattr(item, "shape", ()) for item in items):
            refuse(f"{builtin.__name__} takes scalars; use rd.{kind} on tiles")
        result, *rest = items
        for item in rest:
            result = apply(kind, result, item)
        return either_of(as_value(result), *items)

    return function


def _cast(builtin: type) -> Callable[..., Any]:
    """`int`, `float` or `bool`."""

    def function(*args: Any, **options: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Tile):
            return Tile(as_value(args[0], natural_type(builtin())), is_python=True)
        if builtin is bool and len(args) == 1:
            return truth(args[0])
        return builtin(*args, **options)

    return function


def _about_type(x: Tile, question: Callable[[Any], Any]) -> Any:
    """The answer for a number of the type that plain Python would have in place of this scalar."""
    first, *others = [question(kind(0)) for kind in plain_types(x)]
    if any(other != first for other in others):
        refuse(
            "whether this scalar is a Python number or numpy's is decided at run time; ask for its .dtype, "
            "or convert it with int, float or bool first"
        )
    return first


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Tile) and not x.shape


def _isinstance(x: Any, kinds: Any, /) -> bool:
    if _is_scalar(x):
        return bool(_about_type(x, lambda number: isinstance(number, kinds)))
    if isinstance(x, Array) and any(issubclass(kind, kinds) for kind in _array_types() if kinds is not object):
        _refuse_class_of_array()
    return isinstance(x, kinds)


def _refuse_class_of_array() -> NoReturn:
    refuse("one compiled kernel serves the arrays of every library; ask hasattr(x, 'ndim') to tell an array")


def _array_types() -> list[type]:
    names = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray"}
    return [getattr(sys.modules[library], name) for library, name in names.items() if library in sys.modules]


def _type(*args: Any, **options: Any) -> Any:
    if len(args) == 1 and _is_scalar(args[0]):
        return _about_type(args[0], type)
    return range if len(args) == 1 and isinstance(args[0], Range) else type(*args, **options)


def _hasattr(x: Any, name: str, /) -> bool:
    """An attribute that numpy has and Raddle lacks counts too, so that its use is refused and not skipped."""
    if _is_scalar(x):
        return bool(_about_type(x, lambda number: hasattr(number, name)))
    if isinstance(x, Tile | Array):
        return hasattr(np.ndarray, name)
    return hasattr(range if isinstance(x, Range) else x, name)


def _getattr(x: Any, name: str, /, *default: Any) -> Any:
    if default and isinstance(x, Tile | Array | Range):
        return getattr(x, name) if _hasattr(x, name) else default[0]
    return getattr(x, name, *default)


def _print(*args: Any, **options: Any) -> None:
    """Prints only in the trace that is kept."""
    if not current().repeating and current().undoes is None:
        print(*args, **options)


def _warn(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **options: Any) -> None:
    text = unmarked(message) if isinstance(message, str) else message
    warnings.warn(text, category, stacklevel + 1, *args, **options)


def making_text(function: Callable[..., Any]) -> Callable[..., Any]:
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


def _is(a: Any, b: Any) -> Any:
    """Which objects are the same may be decided at run time, and for numbers it is CPython's own affair."""
    if isinstance(a, Array) and isinstance(b, Array):
        current().told_apart |= {a._array, b._array}
    if a is b:
        return True
    tiles = [x for x in (a, b) if isinstance(x, Tile)]
    if not tiles or not (is_operand(a) and is_operand(b)) or getattr(a, "shape", ()) != getattr(b, "shape", ()):
        return False
    if len(tiles) == 1 and any(x is True or x is False for x in (a, b)):
        return _about_type(tiles[0], lambda number: type(number) is bool) and a == b
    if not tiles[0].shape:
        refuse("`is` does not compare run-time numbers; write ==")
    if any(x._value.op is None or x._value.op.blocks for x in tiles):
        refuse("whether these are the same tile is decided at run time; keep a flag that says so")
    return False


def _own_type(x: Any) -> Any:
    """An array's `.dtype` is Raddle's, whatever library it came from, so torch's types are compared as Raddle's."""
    if type(x).__name__ == "dtype" and type(x).__module__ == "torch":
        return DTYPES.get(str(x).removeprefix("torch."), x)
    return x


def _is_in(x: Any, items: Any) -> Any:
    if isinstance(x, np.dtype) and isinstance(items, tuple | list | set | frozenset | dict):
        return x in items or any(x is _own_type(item) for item in items)
    return x in items


def compare(kind: str, a: Any, b: Any) -> Any:
    """`kind` is the name of the comparison's class in `ast`."""
    if a is Array or b is Array:  # what `type` gave for an array
        others = b if isinstance(b, tuple | list | set | frozenset | dict) else (a, b)
        if any(other is array for other in others for array in _array_types()):
            _refuse_class_of_array()
    if kind in ("In", "NotIn"):
        return _is_in(a, b) if kind == "In" else not _is_in(a, b)
    if isinstance(a, np.dtype) or isinstance(b, np.dtype):
        a, b = _own_type(a), _own_type(b)
    if kind in ("Is", "IsNot"):
        return _is(a, b) if kind == "Is" else negate(_is(a, b))
    return operator.eq(a, b) if kind == "Eq" else operator.ne(a, b)
