"""Makes up the contents of the integer arrays that decide how long loops are, where the model cannot read them.

Such an array, of lengths say, may lie on the GPU. But the way in which the kernel uses it sets a bound: its loops must
not run off the arrays that they go through. The model takes the arrays to be full.

    for n in range(0, lengths[b], 64):
        cache[pages[b, n // 64], :, :]      =>      `pages` has 32 columns, so each length is taken to be 2,048

An array that is read at both `i` and `i + 1` holds offsets, which are taken to share out evenly the axis that they
index. For any other the bound is found by bisection. Each try runs only the scalars of the traced program, in the
corners of its grid of work items.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from raddle.analysis.flow import ancestors
from raddle.analysis.typical import TYPICAL_TRIPS
from raddle.analysis.values import index_tiles
from raddle.errors import Position
from raddle.ir.arrays import Array
from raddle.ir.carrying import is_endless
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.types import INTEGERS, Data
from raddle.timing.loops import Scalars

_KEEP_OFFSETS = ("add", "convert", "maximum", "minimum", "where")  # of an offset, these give one along the same axis
_LARGEST = 1 << 24  # number that is tried
_FOLLOWED_STEPS = 256  # of loops that carry scalars, in one work item; of other loops only the last step is run
_CORNER_AXES = 3  # the first and last item are tried along so many of the grid's axes, counting from the last


class Assumption(NamedTuple):
    """What the model has taken an array to hold."""

    positions: list[Position]  # at which it is loaded
    sentence: str


def assume(traced: Program, arguments: Sequence[Any]) -> tuple[list[Any], list[Assumption]]:
    """The arguments, with made-up contents for the arrays of which the model has only a shape and needs more."""
    arguments = list(arguments)
    tables = _unread_tables(traced, arguments)
    for table in tables:
        arguments[table.array.index] = table.filled(_even_step(traced, arguments, table) or 1)
    assumptions = []
    with np.errstate(all="ignore"):
        for table in tables:
            number = _even_step(traced, arguments, table) or _Search(traced, arguments, table).best()
            arguments[table.array.index] = table.filled(number)
            positions = sorted({load.position for load in table.loads})
            assumptions.append(Assumption(positions, table.described(number)))
    return arguments, assumptions


class _Table(NamedTuple):
    """An array from which the bounds of loops come."""

    array: Array
    shape: tuple[int, ...]
    loads: list[Op]

    @property
    def has_offsets(self) -> bool:
        """Whether some load of it is one element further along its last axis than another."""
        places = [load.args[-1] for load in self.loads if load.args]
        return any(_is_next(first, second) for first, second in itertools.permutations(places, 2))

    @property
    def intervals(self) -> int:
        """How many lie between its offsets."""
        return max(1, self.shape[-1] - 1)

    def filled(self, number: int) -> Data:
        """The array, if each of its elements is this number, or if its offsets are so far apart."""
        row = np.arange(self.shape[-1]) * number if self.has_offsets else np.int64(number)
        clipped = np.minimum(row, np.iinfo(self.array.dtype).max)
        return np.broadcast_to(clipped.astype(self.array.dtype), self.shape)

    def described(self, number: int) -> str:
        """Says what `filled` gives."""
        if self.has_offsets:
            return f"{self.array.name} rises from 0 in steps of {number:,}"
        return f"each element of {self.array.name} is {number:,}"


def _is_next(first: Value, second: Value) -> bool:
    """Whether the second index is the first plus 1."""
    if first.literal is not None and second.literal is not None:
        return bool(second.literal == first.literal + 1)
    terms = second.source.args if second.kind == "add" else []
    return first in terms and any(term.literal == 1 for term in terms)


def _unread_tables(traced: Program, arguments: Sequence[Any]) -> list[_Table]:
    """The integer arrays that decide the bounds of loops, and whose elements the model was not given."""
    bounds = ancestors(traced.body, [bound for loop in traced.find("for") for bound in loop.args[:2]])
    tables: dict[Array, _Table] = {}
    for load in traced.find("load"):
        array = load.attrs["window"].array
        given = arguments[array.index]
        is_unread = array.dtype in INTEGERS and not isinstance(given, np.ndarray) and all(given.shape)
        if is_unread and load.result in bounds and not load.result.shape:
            tables.setdefault(array, _Table(array, tuple(given.shape), [])).loads.append(load)
    return list(tables.values())


def _even_step(traced: Program, arguments: Sequence[Any], table: _Table) -> int | None:
    """If the table has offsets along an axis of some array, the step between them that shares that axis out evenly."""
    if not table.has_offsets:
        return None
    offsets = {load.result for load in table.loads}  # and what is added to them, or counts on from them
    for op in traced.body.walk():
        keeps = op.kind in _KEEP_OFFSETS or (op.kind == "mul" and any(arg.literal == 1 for arg in op.args))
        if keeps and not offsets.isdisjoint(op.args):
            offsets.add(op.result)
        elif op.kind == "for" and op.args[0] in offsets:
            offsets.add(op.body.params[0])
        elif "window" in op.attrs:
            window = op.attrs["window"]
            for size, start in zip(arguments[window.array.index].shape, window.starts(op)):
                if start in offsets and window.array is not table.array:
                    return max(1, int(size) // table.intervals)
    return None


class _Outcome(NamedTuple):
    """What the work items in the corners do with some arguments."""

    steps: int  # of all their loops
    strays: set[Op]  # the loads and stores that start beyond their arrays' ends


class _Search:
    """Seeks the number with which to fill one table, while the other arguments stay as they are."""

    def __init__(self, traced: Program, arguments: Sequence[Any], table: _Table) -> None:
        self._traced = traced
        self._arguments = list(arguments)
        self._table = table
        gathered_at = ancestors(traced.body, [index for op in traced.find("gather") for index in op.args])
        self._indices = index_tiles(traced.body) & gathered_at
        self._largest = min(_LARGEST, np.iinfo(table.array.dtype).max)
        if table.has_offsets:
            self._largest //= table.intervals
        self._outcome = functools.cache(self._try)

    def best(self) -> int:
        """The number that makes the loops longest, while they stay within the arrays."""
        always_astray = self._outcome(1).strays
        most = self._first(lambda outcome: not outcome.strays <= always_astray) - 1
        longest = self._outcome(most).steps
        if longest < self._outcome(0).steps:  # the table says where loops start
            return 0
        if most < self._largest:
            return most
        if longest == self._outcome(most // 2).steps:  # the kernel clips them itself
            return self._first(lambda outcome: outcome.steps >= longest)
        enough = self._outcome(1).steps * TYPICAL_TRIPS  # nothing bounds them
        return self._first(lambda outcome: outcome.steps >= enough)

    def _first(self, holds: Callable[[_Outcome], bool]) -> int:
        """The least number from 1 up for which this holds, as it then does for all greater ones; or one too great."""
        high = 1
        while high <= self._largest and not holds(self._outcome(high)):
            high *= 4
        numbers = range(max(1, high // 4), min(high, self._largest) + 1)
        return numbers.start + bisect.bisect_left(numbers, True, key=lambda number: holds(self._outcome(number)))

    def _try(self, number: int) -> _Outcome:
        """Runs the corners with the table filled by this number."""
        self._arguments[self._table.array.index] = self._table.filled(number)
        probe = _Probe(self._traced, self._arguments, self._indices)
        probe.run(self._traced.body)
        return _Outcome(probe.steps, probe.strays)


class _Probe(Scalars):
    """Runs the scalars of a traced program, for a few work items and a few steps."""

    def __init__(self, program: Program, arguments: Sequence[Any], indices: Set[Value]) -> None:
        """The `indices` are tiles that it computes too, from coordinates and scalars."""
        super().__init__(program, arguments)
        self._indices = indices
        self.steps = 0
        self.strays: set[Op] = set()
        self._steps_to_follow = _FOLLOWED_STEPS

    def run(self, block: Block, params: Sequence[Any] = ()) -> list[Any]:
        """Runs a block, and gives what it yields."""
        self.set(block.params, params)
        for op in block.ops:
            if op.kind == "parallel":
                self._run_corners(op)
            elif op.kind == "for":
                self._run_loop(op)
            elif op.kind == "if":
                self.set(op.results, self.run(op.blocks[0 if self.get(op.args[0]) else 1]))
            elif "window" in op.attrs:
                self._access(op)
            elif op.kind == "gather":
                self._gather(op)
            elif op.results and op.result in self._indices:
                self.set(op.results, self.compute(op, self.all(op.args)))
            elif op.results and not op.result.shape:
                self.evaluate(op)
        return self.all(block.yields)

    def _run_corners(self, items: Op) -> None:
        """Runs the work items that are first or last along each axis."""
        lasts = [np.int32(max(0, count - 1)) for count in self.all(items.args[: len(items.body.params)])]
        ends = [[last] for last in lasts[:-_CORNER_AXES]]
        ends += [sorted({np.int32(0), last}) for last in lasts[-_CORNER_AXES:]]
        for corner in itertools.product(*ends):
            self._steps_to_follow = _FOLLOWED_STEPS
            self.run(items.body, corner)

    def _run_loop(self, loop: Op) -> None:
        """Runs a loop's last step, or all its steps if they hand on integers and are few."""
        start, stop, *carried = self.all(loop.args)
        indices = range(TYPICAL_TRIPS) if is_endless(loop) else range(start, stop, loop.attrs["step"])
        self.steps += len(indices)
        hands_on = any(value.dtype in INTEGERS and not value.shape for value in loop.results)
        if hands_on and len(indices) <= self._steps_to_follow:
            self._steps_to_follow -= len(indices)
        else:
            indices = indices[-1:]
        for index in indices:
            carried = self.run(loop.body, [np.int32(index), *carried])
        self.set(loop.results, carried)

    def _gather(self, op: Op) -> None:
        """Notes a gather that lies wholly beyond its array, as far as its indices are known."""
        sizes = self.arguments[op.attrs["array"].index].shape
        if any(np.min(index) >= size for index, size in zip(self.all(op.args), sizes)):
            self.strays.add(op)

    def _access(self, op: Op) -> None:
        """Notes a load or store that starts beyond its array, and does the load of a scalar if it can."""
        window = op.attrs["window"]
        array = self.arguments[window.array.index]
        if any(start >= size for start, size in zip(self.all(window.starts(op)), array.shape)):
            self.strays.add(op)
        if op.kind == "load" and not op.result.shape and isinstance(array, np.ndarray):
            self.set(op.results, [self.load(op)])
