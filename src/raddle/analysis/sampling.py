"""Works out scalars for made-up arguments, to tell what is likely. One plan serves all sizes, so none is known.

Only choices that affect speed may rest on this.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from raddle.analysis.typical import TYPICAL_TRIPS
from raddle.ir.carrying import is_endless
from raddle.ir.chains import memoised
from raddle.ir.core import Op, Program, Value
from raddle.ir.ops import KINDS, evaluate
from raddle.ir.types import Data, boolean

SAMPLES = 64
_LONG = 4096  # the size of an axis along which tiles lie
_SHORT = 16  # that of any other, such as an axis of heads
_NUMBERS = (0, 1, 5, 30, 1000, 1500, 3001, 4096)  # an argument or a loaded element: a count, a window, a length


class Samples:
    """Some made-up runs of a program, each at one work item and one step of each loop. `given` fixes some scalars."""

    def __init__(self, program: Program, given: Mapping[Value, Data | int] | None = None) -> None:
        self._sizes = _made_up_sizes(program)
        self._given = given or {}
        self._random = np.random.default_rng(0)
        self._of = memoised(self._derive)

    def of(self, scalar: Value) -> Data:
        """The scalar's value in each run."""
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._of(scalar), SAMPLES)

    def steps_of(self, loop: Op) -> Data:
        """How many steps a `for` has in each run."""
        if is_endless(loop):
            return np.full(SAMPLES, TYPICAL_TRIPS)
        return _count(self.of(loop.args[0]), self.of(loop.args[1]), loop.attrs["step"])

    def reach(self, loops: Iterable[Op]) -> Data:
        """Whether each run has a step in every one of these loops."""
        reached = np.ones(SAMPLES, bool)
        for loop in loops:
            reached &= self.steps_of(loop) > 0
        return reached

    def _derive(self, value: Value) -> Any:
        """Computes a scalar from its operands if it is plain arithmetic, and otherwise makes it up."""
        op = value.op
        if value.literal is not None:
            return value.literal
        if value in self._given:
            return np.asarray(self._given[value], value.dtype)
        if value in self._sizes:
            return value.dtype.type(self._sizes[value])
        if op and _is_scalar_arithmetic(op):
            return evaluate(op, [self._of(arg) for arg in op.args])
        if op and op.kind == "if":
            first, second = (self._of(side.yields[op.results.index(value)]) for side in op.blocks)
            return np.where(self._of(op.args[0]), first, second)
        if op and op.kind == "parallel":
            return self._below(self._of(op.args[op.body.params.index(value)])).astype(value.dtype)
        if op and op.kind == "for" and value is op.body.params[0]:
            start, stop, step = self._of(op.args[0]), self._of(op.args[1]), op.attrs["step"]
            return (start + step * self._below(_count(start, stop, step))).astype(value.dtype)
        return self._random.choice((0, 1) if value.dtype == boolean else _NUMBERS, SAMPLES).astype(value.dtype)

    def _below(self, counts: Any) -> Data:
        """For each run, some number from 0 up to its count."""
        return np.asarray(self._random.random(SAMPLES) * np.maximum(counts, 1), np.int64)


def _made_up_sizes(program: Program) -> dict[Value, int]:
    """A number for each size of each array."""
    sizes = dict.fromkeys(program.sizes, _SHORT)
    for op in program.body.walk():
        if window := op.attrs.get("window"):
            axes = (*window.axes, *(window.rows.axes if window.rows else ()))
            sizes.update({size: _LONG for axis, size in enumerate(window.array.sizes) if axis in axes})
        elif array := op.attrs.get("array"):
            sizes.update(dict.fromkeys(array.sizes, _LONG))
    return sizes


def _is_scalar_arithmetic(op: Op) -> bool:
    """Whether it is an elementwise op or a conversion, of scalars."""
    return (KINDS[op.kind].elementwise or op.kind == "convert") and not op.result.shape


def _count(start: Any, stop: Any, step: int) -> Data:
    """The lengths of these ranges."""
    lengths: Data = np.maximum(-((np.asarray(start, np.int64) - stop) // step), 0)
    return lengths
