"""Counts a scheduled program's work items, on the host. Arrays need only have a shape.

The simulator could run the program's setup. But most counts take a few sums and quotients, and Python's own arithmetic
does those both sooner and on sizes that vary (`raddle.varying`).
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raddle.ir.chains import memoised
from raddle.ir.core import Program, Value
from raddle.ir.types import boolean, int32, int64
from raddle.simulate.sequential import check_item_count, run_setup

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "maximum": max,
    "minimum": min,
    "convert": lambda number: number,
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "where": lambda condition, one, other: one if condition else other,
}
_RANGES = {dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in (int32, int64)} | {boolean: (0, 1)}


class _NotPlain(Exception):
    """A count needs another op than those above, or one of them would wrap or divide by 0."""


def items_along_axes(program: Program, arguments: Sequence[Any]) -> list[int]:
    """How many work items there are along each parallel axis."""
    return _integers(program, arguments, program.item_counts)


def count_items(program: Program, arguments: Sequence[Any]) -> int:
    """How many work items the clusters share."""
    count = math.prod(_integers(program, arguments, program.body.yields))
    check_item_count(count * program.cluster, program.body.ops[-1].position)
    return count


def scalars_that_count_items(program: Program) -> list[int]:
    """The positions of the scalar arguments that the number of work items may depend on."""
    read = {*program.body.yields, *(value for op in program.setup for value in op.reads())}
    return [index for index, scalar in program.scalars.items() if scalar in read]


def _integers(program: Program, arguments: Sequence[Any], wanted: Sequence[Value]) -> list[int]:
    """These values of the program's setup."""
    given = {scalar: arguments[index] for index, scalar in program.scalars.items()}
    for array in program.arrays:
        given.update(zip(array.sizes, arguments[array.index].shape))

    @memoised
    def number(value: Value) -> Any:
        if value.dtype not in _RANGES:
            raise _NotPlain
        if value.literal is not None:
            return int(value.literal)
        if value in given:
            return int(given[value]) if isinstance(given[value], np.generic) else given[value]
        if value.kind not in _ARITHMETIC:
            raise _NotPlain
        operands = [number(arg) for arg in value.source.args]
        if value.kind in ("floordiv", "mod") and operands[1] == 0:
            raise _NotPlain
        result, (least, most) = _ARITHMETIC[value.kind](*operands), _RANGES[value.dtype]
        if not least <= result <= most:
            raise _NotPlain
        return result

    try:
        return [number(value) for value in wanted]
    except _NotPlain:
        return [int(count) for count in run_setup(program, arguments).all(wanted)]
