"""`for` statements. Over a range or over work items the kernel runs the loop; over anything else it is unrolled."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from raddle.ir.core import Block, Value
from raddle.ir.types import int32
from raddle.language.context import current, refuse
from raddle.language.positions import user_frame
from raddle.language.regions import Region, Statement, changed_in_place, consume
from raddle.language.sameness import same_blocks
from raddle.language.tiles import Tile, as_index, as_value, common_type
from raddle.language.variables import Unavailable, Variable, can_carry, leaves, mapped, refilled


@dataclass(eq=False)
class Parallel:
    """What `rd.parallel` gives."""

    extents: Sequence[Any]

    def explain(self, *_: Any) -> NoReturn:
        refuse("rd.parallel works only directly in a `for` statement")

    __iter__ = __bool__ = __eq__ = __ne__ = explain


@dataclass(eq=False, repr=False)
class Range:
    """A range with a run-time start or stop. Any use but a `for`, `reversed` or `if` needs them at compile time."""

    start: Any
    stop: Any
    step: int

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return range

    def has_items(self) -> Any:
        """A run-time bool."""
        return self.start < self.stop if self.step > 0 else self.start > self.stop

    def _fixed(self) -> range:
        return range(self.start, self.stop, self.step)

    def __bool__(self) -> bool:
        return bool(self._fixed())

    def __len__(self) -> int:
        return len(self._fixed())

    def __iter__(self) -> Iterator[int]:
        return iter(self._fixed())

    def __getitem__(self, index: Any) -> Any:
        return self._fixed()[index]

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, range) and self._fixed() == other)

    def __hash__(self) -> int:
        return hash(self._fixed())

    def __repr__(self) -> str:
        return f"range({self.start!r}, {self.stop!r}, {self.step})"

    def __reversed__(self) -> "ReversedRange":
        steps = -((self.start - self.stop) // self.step)
        return ReversedRange(Range(self.start + (steps - 1) * self.step, self.start - self.step, -self.step))


class ReversedRange:
    """What `reversed` gives for a run-time range. In Python that is an iterator, so it serves once."""

    def __init__(self, items: Range) -> None:
        self._items, self._depth = [items], len(current().open)

    def take(self) -> Range:
        if not self._items or len(current().open) > self._depth:
            refuse("reversed(range(...)) is used up by one loop; write it in each `for` statement")
        return self._items.pop()

    def __iter__(self) -> Iterator[int]:
        return iter(self.take())


class Loop:
    """What a rewritten `for` statement iterates over."""

    def __init__(self, iterable: Any, statement: Statement) -> None:
        self.iterable = iterable.take() if isinstance(iterable, ReversedRange) else iterable
        self.statement = statement
        self.dynamic = isinstance(self.iterable, range | Range | Parallel)

    def __iter__(self) -> Iterator[Any]:
        return _RunTimeLoop(self.iterable, self.statement).trace_body() if self.dynamic else self._unrolled()

    def _unrolled(self) -> Iterator[Any]:
        items = iter(self.iterable)
        consume(items, self.statement, user_frame(), resumer=sys._getframe())
        for item in items:
            current().count_unrolled_step()
            yield item


class _RunTimeLoop(Region):
    def __init__(self, iterable: range | Range | Parallel, statement: Statement) -> None:
        super().__init__(statement)
        self.iterable, self.before = iterable, {variable: variable.get() for variable in self.variables}
        self.initial: dict[Variable, Any] = {}  # of the variables that the loop carries, as values
        self.step = 1
        if isinstance(iterable, Parallel):
            if len(self.trace.open) > 1:
                refuse("rd.parallel must be the outermost loop, outside any run-time branch; give it several extents")
            self.bounds = [as_index(extent, "an extent") for extent in iterable.extents]
        else:
            self.bounds = [as_index(bound, "a loop bound") for bound in (iterable.start, iterable.stop)]
            self.initial = {v: mapped(x, as_value) for v, x in self.before.items() if not v.is_target and can_carry(x)}
            self.step = iterable.step

    def trace_body(self) -> Iterator[Any]:
        """Yields the index for each time that Python is to run the body, and then adds the loop to the program."""
        trace = self.trace
        counts, specialised = trace.counts, len(trace.specialised)
        self.note_lists()
        self.begin_body()
        yield self._open()
        self.end_body()
        body, carried = self._close()
        if not trace.repeating and trace.undoes is None:
            with trace.repeat(counts, specialised):
                self._set(self.before)
                self.watch()
                yield self._open()
                self.check_finished()
                (_, changes), again = self.changes(), self._close()[0]
            if changes:
                changed_in_place(changes[0].name, self.build.position)
            if not same_blocks(body, again, trace.reloaded):
                refuse(
                    "the second step of this run-time loop is not the same code as the first, so some Python state is "
                    "changed in place inside it; assign to a plain variable in the body itself"
                )
        self._finish(body, carried)

    def _set(self, values: dict[Variable, Any]) -> None:
        for variable, x in values.items():
            variable.set(x)

    def _open(self) -> Any:
        """Starts a body, gives the variables the values that they have at the start of a step, and gives the index."""
        is_parallel = isinstance(self.iterable, Parallel)
        self.indices = [Value(int32) for _ in range(len(self.bounds) if is_parallel else 1)]
        for index, name in zip(self.indices, self.statement.targets):
            index.name = name
        self.params = {variable: _named_like(x, variable.name) for variable, x in self.initial.items()}
        self.enter(Block([*self.indices, *leaves(list(self.params.values()))]))
        self.trace.loops += [(index, self.trace.steps, -1 if self.step < 0 else 1) for index in self.indices]
        for variable in self.variables:
            name = variable.name
            if variable in self.params:
                variable.set(_carried_tiles(self.params[variable]))
            elif is_parallel:
                variable.set(Unavailable(f"work items are independent, so `{name}` cannot pass from one to the next"))
            else:
                reason = f"to be carried by this loop, `{name}` must be a tile or a number before it starts"
                variable.set(Unavailable(reason))
        self.note_lists()
        indices = tuple(Tile(index, is_python=True) for index in self.indices)
        return indices if len(indices) > 1 else indices[0]

    def _close(self) -> tuple[Block, list[Variable]]:
        """Ends the body. Gives it, with the variables that it carries: those that keep their shapes and types."""
        self.note_lists()
        body, passed = self.block, {variable: self._passed(variable) for variable in self.params}
        body.yields = leaves([x for x in passed.values() if x is not None])
        used = {*body.yields, *(value for op in body.ops for value in op.reads())}
        for variable, x in passed.items():
            if x is None and used.intersection(leaves(self.params[variable])):
                refuse(
                    f"`{variable.name}` enters this loop as {mapped(self.initial[variable], Tile)!r} but ends a step "
                    f"as {variable.get()!r}; a carried variable keeps its shape and type"
                )
        carried = [variable for variable, x in passed.items() if x is not None]
        self.trace.close()
        body.params[len(self.indices) :] = leaves([self.params[variable] for variable in carried])
        return body, carried

    def _passed(self, variable: Variable) -> list[Value] | None:
        """The values that the variable passes to the next step, or None if they are unlike those it came with."""
        params, tree = leaves(self.params[variable]), variable.get()
        if not can_carry(self.before[variable], tree):
            return None
        for param, x in zip(params, leaves(tree)):
            dtype = x.dtype if isinstance(x, Tile) else common_type(Tile(param), x)
            if getattr(x, "shape", ()) != param.shape or dtype != param.dtype:
                return None
        return [as_value(x, param.dtype) for param, x in zip(params, leaves(tree))]

    def _finish(self, body: Block, carried: list[Variable]) -> None:
        """Adds the loop's op, and gives the variables the values that they have after it."""
        initial = [self.initial[variable] for variable in carried]
        results = [param.like() for param in body.params[len(self.indices) :]]
        if isinstance(self.iterable, Parallel):
            self.build.op("parallel", self.bounds, [], [body])
        else:
            self.build.op("for", [*self.bounds, *leaves(initial)], results, [body], step=self.step)
        reason = f"has no value after the loop at {self.build.position}; to keep it, give it its shape and type before"
        self._set({variable: Unavailable(f"`{variable.name}` {reason}") for variable in self.variables})
        self._set(dict(zip(carried, _carried_tiles(refilled(initial, results)))))
        self.fix_shared_lists(list(self.initial))


def _named_like(values: Any, name: str) -> Any:
    return mapped(values, lambda value: Value(value.dtype, value.shape, name))


def _carried_tiles(values: Any) -> Any:
    """A carried scalar may be a Python number in one step and numpy's in the next."""
    return mapped(values, lambda value: Tile(value, is_python=None))
