"""Checks of arguments that several ops have."""

import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from raddle.api.arguments import View
from raddle.ir.types import HALVES, DType, Shape, float32, int32, int64
from raddle.ops.recipe import Recipe
from raddle.targets.target import Target

INDEX_TYPES = (int32, int64)  # of offsets, lengths, pages and slots
_LARGEST_SCALE = 1e30
_MOST_SHOWN = 8  # offsets that a message lists


# Arrays and functions.


def expect(name: str, x: View | None, *shapes: Shape, dtypes: tuple[DType, ...] = (float32, *HALVES)) -> View | None:
    """Returns x. It refuses an array that has none of these shapes, or none of these types."""
    if x is None:
        return None
    if x.shape not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {x.shape}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    return x


def expect_operands(target: Target, others: str = "", **views: View) -> None:
    """Refuses arrays that do not all have one type that the target multiplies.

    `others` is for the message. It names any further types, which the caller has ruled out already.
    """
    allowed = target.wide_operand_types
    if float32 in allowed:  # a narrower type can be widened
        allowed = (float32, *HALVES)
    dtypes = {view.dtype for view in views.values()}
    if len(dtypes) != 1 or not dtypes <= set(allowed):
        choices = " or all ".join(dtype.name for dtype in allowed)
        found = ", ".join(f"{name} is {view.dtype}" for name, view in views.items())
        raise TypeError(f"the inputs must all be {choices}{others}, but {found}")


def expect_functions(tables: tuple[View, ...], **functions: tuple[Any, list[str]]) -> None:
    """Refuses options that are neither None nor a function of the right arguments, and tables that none would take.

    Each option's value comes with the names of what the function takes before the tables.
    """
    if tables and all(function is None for function, _ in functions.values()):
        raise ValueError(f"tables are for {' or '.join(functions)}, and there is none")
    for name, (function, before) in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function or None, not {type(function).__name__}")
        if function:
            _expect_parameters(name, function, before, tables)


def _expect_parameters(name: str, function: Callable[..., Any], before: list[str], tables: tuple[View, ...]) -> None:
    """Refuses a function that cannot take the arguments of these names, and then the tables."""
    try:
        inspect.signature(function).bind(*before, *tables)
    except TypeError as error:
        raise TypeError(f"{name} must take {', '.join(before)} and {len(tables)} tables: {error}") from None


def count_packed(offsets: View) -> int:
    """Returns the number of sequences that these offsets are for. It refuses an array that is no list of integers."""
    if len(offsets.shape) != 1 or 0 in offsets.shape:
        raise ValueError(f"offsets must have one axis, of one more than the sequences, not shape {offsets.shape}")
    expect("offsets", offsets, offsets.shape, dtypes=INDEX_TYPES)
    return offsets.shape[0] - 1


def check_offsets(name: str, tokens: int, offsets: Any) -> None:
    """Refuses offsets that do not cut the tokens into sequences. They may leave spare ones at the end.

    It reads the caller's own array, so it is for `Recipe.check`.
    """
    ends = offsets.tolist()
    falls = any(earlier > later for earlier, later in itertools.pairwise(ends))
    if ends[0] != 0 or ends[-1] > tokens or falls:
        shown = ends if len(ends) <= _MOST_SHOWN else f"{len(ends)} from {ends[0]} to {ends[-1]}"
        raise ValueError(f"{name} must rise from 0 to the {tokens} tokens or fewer, and never fall, but are {shown}")


# Scales and rates.


def checked_scale(scale: Any, dim: int) -> float:
    """The `scale` option as a float. By default it is 1 / the square root of the head size `dim`."""
    if not isinstance(scale, numbers.Real | None):
        raise TypeError(f"scale must be a number or None, not {type(scale).__name__}")
    number = int(dim) ** -0.5 if scale is None else float(scale)
    if not abs(number) <= _LARGEST_SCALE:  # NaN fails this too
        raise ValueError(f"scale must be finite, and at most {_LARGEST_SCALE:g} in size, not {scale}")
    return float(number)


def checked_rate(name: str, rate: Any) -> float:
    """A rate of dropout as a float."""
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(rate).__name__}")
    if not 0 <= float(rate) <= 1:  # NaN fails this too
        raise ValueError(f"{name} must be from 0 to 1, not {rate}")
    return float(rate)


def factor(recipe: Recipe, name: str, x: View | float | None, shape: Shape) -> View | float | None:
    """What an array of 8-bit floats is to be multiplied by: None, a checked number, or an array of this shape."""
    if isinstance(x, View | None):
        return recipe.broadcast(name, x, shape, (float32,))
    if not 0 <= x < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {x}")
    return float(x)


def refuse_bool_scales(arguments: Mapping[str, Any]) -> None:
    """Refuses a bool as any scale. It is nearly always a flag such as `causal`, given in the wrong position."""
    for name, x in arguments.items():
        if x is not None and name.endswith("scale") and isinstance(x, (bool, np.bool_)):  # the quickest test is first
            raise TypeError(f"{name} must be a number, not {x}; are the arguments in the right order?")


class _NoBool(float):
    """A number that differs from True and False, although Python's 1 and 0 equal them."""

    __hash__ = float.__hash__
    __array_ufunc__ = None  # so that numpy's bools ask `__eq__` too

    def __eq__(self, other: Any) -> Any:
        return not isinstance(other, (bool, np.bool_)) and float(self) == other


def strict_scale(name: str, x: Any) -> Any:
    """An option's value, to compare later calls with. If it is a scale, no bool equals it."""
    if name.endswith("scale") and isinstance(x, numbers.Real) and float(x) in (0, 1):
        return _NoBool(x)
    return x
