"""Checks of arguments that several ops have."""

import inspect
import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from raddle.api.arguments import View
from raddle.ir.types import HALVES, DType, Shape, float32
from raddle.machines import Machine
from raddle.ops.recipe import Recipe
from raddle.targets.registry import target_for
from raddle.targets.target import Target

_LARGEST_SCALE = 1e30


def expect(name: str, x: View | None, *shapes: Shape, dtypes: tuple[DType, ...] = (float32, *HALVES)) -> View | None:
    if x is not None and x.shape not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {x.shape}")
    if x is not None and x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    return x


def expect_functions(tables: tuple[View, ...], **functions: tuple[Any, list[str]]) -> None:
    """Each comes with the names of what it takes before the tables."""
    if tables and all(function is None for function, _ in functions.values()):
        raise ValueError(f"tables are for {' or '.join(functions)}, and there is none")
    for name, (function, before) in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function or None, not {type(function).__name__}")
        try:
            function and inspect.signature(function).bind(*before, *tables)
        except TypeError as error:
            raise TypeError(f"{name} must take {', '.join(before)} and {len(tables)} tables: {error}") from None


def check_operands(machine: Machine, others: str = "", **views: View) -> None:  # TEMPORARY: use expect_operands
    expect_operands(target_for(machine), others, **views)


def expect_operands(target: Target, others: str = "", **views: View) -> None:
    """Refuses arrays that do not all have one type that the target multiplies. `others` joins the message's list."""
    names = tuple(dtype.name for dtype in target.wide_operand_types)
    allowed = ("float32", "bfloat16", "float16") if "float32" in names else names
    if {view.dtype.name for view in views.values()} not in ({name} for name in allowed):
        found = ", ".join(f"{name} is {view.dtype}" for name, view in views.items())
        raise TypeError(f"the inputs must all be {' or all '.join(allowed)}{others}, but {found}")


def refuse_bool_scales(arguments: Mapping[str, Any]) -> None:
    """A bool there is nearly always a flag such as `causal`, given in the wrong position."""
    for name, x in arguments.items():
        if name.endswith("scale") and isinstance(x, (bool, np.bool_)):
            raise TypeError(f"{name} must be a number, not {x}; are the arguments in the right order?")


class _NoBool(float):
    """A number that differs from True and False, although Python's 1 and 0 equal them."""

    __hash__ = float.__hash__
    __array_ufunc__ = None  # so that numpy's bools ask `__eq__` too

    def __eq__(self, other: Any) -> Any:
        return not isinstance(other, (bool, np.bool_)) and float(self) == other


def strict_scale(name: str, x: Any) -> Any:
    """An option's value, to compare later calls with. If it is a scale, no bool equals it."""
    return _NoBool(x) if name.endswith("scale") and isinstance(x, numbers.Real) and float(x) in (0, 1) else x


def checked_scale(scale: Any, dim: int) -> float:
    if not isinstance(scale, numbers.Real | None):
        raise TypeError(f"scale must be a number or None, not {type(scale).__name__}")
    if not abs(number := dim**-0.5 if scale is None else float(scale)) <= _LARGEST_SCALE:
        raise ValueError(f"scale must be finite, and at most {_LARGEST_SCALE:g} in size, not {scale}")
    return float(number)


def factor(recipe: Recipe, name: str, x: View | float | None, shape: Shape) -> View | float | None:
    """What an array of 8-bit floats is to be multiplied by."""
    if isinstance(x, View | None):
        return recipe.broadcast(name, x, shape, (float32,))
    if not 0 <= x < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {x}")
    return float(x)


def check_offsets(name: str, tokens: int, offsets: Any) -> None:
    """Refuses offsets that do not cut the tokens into sequences. They may leave spare ones at the end."""
    ends = offsets.tolist()
    if ends[0] != 0 or ends[-1] > tokens or any(a > b for a, b in itertools.pairwise(ends)):
        shown = ends if len(ends) <= 8 else f"{len(ends)} from {ends[0]} to {ends[-1]}"
        raise ValueError(f"{name} must rise from 0 to the {tokens} tokens or fewer, and never fall, but are {shown}")
