"""`for` statements. Over a range or over work items, the kernel runs the loop. Over anything else it is unrolled.

For a run-time loop, Python runs the body with a traced index, and what it does becomes the body of one op. A variable
that the body assigns is carried from step to step, if it holds tiles or numbers before the loop. A `break` has become
an assignment to a flag (see `jumps.py`), by which the op ends early.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from raddle.ir.carrying import end_early
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.types import INT32_MAX, boolean, int32, int64
from raddle.language.context import OpenLoop, current, refuse
from raddle.language.counting import length_of_range
from raddle.language.operands import as_index, as_integer, as_value, common_type, shape_of
from raddle.language.positions import user_frame
from raddle.language.regions import Region, Statement, note_consumer, refuse_change_in_place
from raddle.language.sameness import same_blocks
from raddle.language.tiles import Tile
from raddle.language.variables import Unavailable, Variable, can_carry, leaves, mapped, refilled


@dataclass(eq=False)
class Parallel:
    """What `rd.parallel` gives."""

    extents: Sequence[Any]

    def _refuse_use(self, *_: Any) -> NoReturn:
        """Refuses any use but by a `for` statement, which does not ask for an iterator."""
        refuse("rd.parallel works only directly in a `for` statement")

    __iter__ = __bool__ = __eq__ = __ne__ = _refuse_use


@dataclass(eq=False, repr=False)
class Range:
    """A range with a run-time start, stop or step. Any use but a `for`, `reversed` or `if` needs them all fixed."""

    start: Any
    stop: Any
    step: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class that `isinstance` goes by."""
        return range

    def has_items(self) -> Any:
        """Whether the range is not empty, as a run-time bool."""
        if isinstance(self.step, Tile):
            return ((self.step > 0) & (self.start < self.stop)) | ((self.step < 0) & (self.start > self.stop))
        return self.start < self.stop if self.step > 0 else self.start > self.stop

    def _fixed(self) -> range:
        """Python's own range. It fixes the array sizes that the ends depend on, and refuses any other run-time end."""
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
        return f"range({self.start!r}, {self.stop!r}, {self.step!r})"

    def __reversed__(self) -> "ReversedRange":
        count = -((self.start - self.stop) // self.step)
        last = self.start + (count - 1) * self.step
        return ReversedRange(Range(last, self.start - self.step, -self.step))


class ReversedRange:
    """What `reversed` gives for a run-time range. In Python that is an iterator, so it serves once."""

    def __init__(self, items: Range) -> None:
        self._items: Range | None = items
        self._depth = len(current().open)

    def take(self) -> Range:
        """The range, for its one use. A use in a deeper loop or branch is refused, as that may run many times."""
        items = self._items
        if items is None or len(current().open) > self._depth:
            refuse("reversed(range(...)) is used up by one loop; write it in each `for` statement")
        self._items = None
        return items

    def __iter__(self) -> Iterator[int]:
        return iter(self.take())


class Loop:
    """What a rewritten `for` statement iterates over."""

    def __init__(self, iterable: Any, statement: Statement) -> None:
        self.iterable = iterable.take() if isinstance(iterable, ReversedRange) else iterable
        self.statement = statement
        self.is_run_time = isinstance(self.iterable, range | Range | Parallel)

    def __iter__(self) -> Iterator[Any]:
        if self.is_run_time:
            return RunTimeLoop(self.iterable, self.statement).trace_body()
        return self._unrolled()

    def _unrolled(self) -> Iterator[Any]:
        """Yields the items as Python would, and counts them."""
        items = iter(self.iterable)
        note_consumer(items, self.statement, user_frame(), resumer=sys._getframe())
        for item in items:
            current().count_unrolled_step()
            yield item


class RunTimeLoop(Region):
    """A loop that becomes a `for` op or a `parallel` op."""

    def __init__(self, iterable: range | Range | Parallel, statement: Statement) -> None:
        super().__init__(statement)
        self.is_parallel = isinstance(iterable, Parallel)
        self.before = {variable: variable.get() for variable in self.variables}
        self.initial: dict[Variable, Any] = {}  # for each variable that the loop may carry, a tree of values
        self.params: dict[Variable, Any] = {}  # the same trees, of the open body's parameters
        self.indices: list[Value] = []  # of the open body
        self.going = self.variables[statement.assigned.index(statement.going)] if statement.going else None
        self.scaling: tuple[Value, Value] | None = None  # the range's start and step, if the op only counts the steps
        if isinstance(iterable, Parallel):
            if len(self.trace.open) > 1:
                refuse("rd.parallel must be the outermost loop, outside any run-time branch; give it several extents")
            self.bounds = [as_index(extent, "an extent") for extent in iterable.extents]
            self.step = 1
        else:
            self.bounds = [as_integer(bound, "a loop bound") for bound in (iterable.start, iterable.stop)]
            self.step = iterable.step
            numbers = [*self.bounds, as_value(iterable.step)]
            if any(number.dtype == int64 for number in numbers):
                self._count_steps(*(self.build.convert(number, int64) for number in numbers))
            elif isinstance(iterable.step, Tile):
                self._count_steps(*numbers)
            self._choose_carried(iterable)

    def _count_steps(self, start: Value, stop: Value, step: Value) -> None:
        """Has the op's index, which is an int32, only count the steps of this range."""
        steps = length_of_range(self.build, start, stop, step)
        if steps.dtype == int64:
            steps = self.build.convert(self.build("minimum", steps, literal(INT32_MAX, int64)), int32)
        self.bounds, self.step = [literal(0), steps], 1
        self.scaling = start, step

    def _choose_carried(self, iterable: range | Range) -> None:
        """Notes what the loop may carry. With a `break` that includes the index, which tells where it stopped."""
        for variable, tree in self.before.items():
            if variable.is_target and not self.going:
                continue
            if variable.is_target and type(iterable) is range and iterable:  # the first step is sure to assign it
                self.before[variable] = tree = iterable.start
            if can_carry(tree):
                self.initial[variable] = mapped(tree, as_value)

    def trace_body(self) -> Iterator[Any]:
        """Yields the index for each time that Python is to run the body, and then adds the loop to the program.

        The first run gives the body. A second checks that the next step would be the same code.
        """
        trace = self.trace
        start = trace.progress
        self.note_lists()
        self.begin_body()
        yield self._open()
        goes_on = self._goes_on()
        self.end_body()
        body, carried = self._close(goes_on)

        if trace.is_kept:
            with trace.repeat(start):
                _assign(self.before)
                self.start_watch()
                yield self._open()
                goes_on = self._goes_on()
                self.check_finished()
                changes = self.end_watch().mattering
                again, _ = self._close(goes_on)
            if changes:
                refuse_change_in_place(changes[0].name, self.build.position)
            if not same_blocks(body, again, trace.reloaded):
                refuse(
                    "the second step of this run-time loop is not the same code as the first, so some Python state is "
                    "changed in place inside it; assign to a plain variable in the body itself"
                )
        self._finish(body, carried)

    def _open(self) -> Any:
        """Starts a body, and gives the variables what they hold at the start of a step. Returns the loop's index."""
        self.indices = [Value(int32) for _ in range(len(self.bounds) if self.is_parallel else 1)]
        names = ["step"] if self.scaling else self.statement.targets or ["step"]
        for index, name in zip(self.indices, names):
            index.name = name
        self.params = {variable: _parameters_like(tree, variable.name) for variable, tree in self.initial.items()}
        self.enter(Block([*self.indices, *leaves(list(self.params.values()))]))
        direction = -1 if self.step < 0 else 1
        self.trace.loops += [OpenLoop(index, self.trace.steps, direction) for index in self.indices]
        for variable in self.variables:
            variable.set(self._at_start_of_step(variable))
        self.note_lists()
        if self.scaling:
            start, step = self.scaling
            build = self.trace.build
            number = build.convert(self.indices[0], step.dtype)
            return Tile(build("add", start, build("mul", number, step)), is_python=True)
        indices = tuple(Tile(index, is_python=True) for index in self.indices)
        return indices if len(indices) > 1 else indices[0]

    def _at_start_of_step(self, variable: Variable) -> Any:
        """What a variable that the body assigns holds until it does."""
        name = variable.name
        if variable is self.going:
            return True
        if variable in self.params:
            return _carried_tiles(self.params[variable])
        if self.is_parallel:
            return Unavailable(f"work items are independent, so `{name}` cannot pass from one to the next")
        return Unavailable(f"to be carried by this loop, `{name}` must be a tile or a number before it starts")

    def _goes_on(self) -> Tile | bool:
        """Whether the step that has just been traced lets another follow."""
        going: Tile | bool = self.going.get() if self.going else True
        if self.is_parallel and going is not True:
            refuse("work items run in any order, so `break` cannot leave rd.parallel; `continue` ends one item")
        return going

    def _close(self, goes_on: Tile | bool) -> tuple[Block, list[Variable]]:
        """Ends the body. Returns it, with the variables that it carries: those that keep their shapes and types.

        A variable may change its shape or type only if no step uses what it came in with. Until `_finish`, the body
        yields `goes_on` after all that it carries.
        """
        self.note_lists()
        body = self.block
        passed = {variable: self._passed_on(variable) for variable in self.params}
        carried = [variable for variable, values in passed.items() if values is not None]
        body.yields = [*leaves([passed[variable] for variable in carried]), as_value(goes_on)]
        used = {*body.yields, *(value for op in body.ops for value in op.reads())}
        for variable, values in passed.items():
            if values is None and used.intersection(leaves(self.params[variable])):
                refuse(
                    f"`{variable.name}` enters this loop as {mapped(self.initial[variable], Tile)!r} but ends a step "
                    f"as {variable.get()!r}; a carried variable keeps its shape and type"
                )
        self.trace.close()
        body.params[len(self.indices) :] = leaves([self.params[variable] for variable in carried])
        return body, carried

    def _passed_on(self, variable: Variable) -> list[Value] | None:
        """The values that the variable passes to the next step, or None if they are unlike those it came with."""
        tree = variable.get()
        if not can_carry(self.before[variable], tree):
            return None
        pairs = list(zip(leaves(self.params[variable]), leaves(tree)))
        for param, leaf in pairs:
            dtype = leaf.dtype if isinstance(leaf, Tile) else common_type(Tile(param), leaf)
            if shape_of(leaf) != param.shape or dtype != param.dtype:
                return None
        return [as_value(leaf, param.dtype) for param, leaf in pairs]

    def _finish(self, body: Block, carried: list[Variable]) -> None:
        """Adds the loop's op, and gives the variables what they hold after it."""
        initial = [self.initial[variable] for variable in carried]
        results = [param.like() for param in body.params[len(self.indices) :]]
        goes_on = body.yields.pop()
        going = None  # the place of that flag among the carried values, if a step may break off
        if self.going in carried:
            place = len(leaves(initial[: carried.index(self.going)]))
            going = None if body.yields[place].literal and self.before[self.going] is True else place
        if self.is_parallel:
            self.build.op("parallel", self.bounds, [], [body])
        else:
            loop = self.build.op("for", [*self.bounds, *leaves(initial)], results, [body], step=self.step)
            self._limit_steps(loop, goes_on, going)
        reason = f"has no value after the loop at {self.build.position}; to keep it, give it its shape and type before"
        _assign({variable: Unavailable(f"`{variable.name}` {reason}") for variable in self.variables})
        _assign(dict(zip(carried, _carried_tiles(refilled(initial, results)))))
        if self.going and going is None:
            self.going.set(True)
        self.fix_shared_lists(list(self.initial))

    def _limit_steps(self, loop: Op, goes_on: Value, going: int | None) -> None:
        """Has the op end after a step that leaves `goes_on` false."""
        end_early(loop, literal(True, boolean), goes_on)


def _assign(values: dict[Variable, Any]) -> None:
    """Sets each of these variables."""
    for variable, value in values.items():
        variable.set(value)


def _parameters_like(tree: Any, name: str) -> Any:
    """A tree of new values with this name, of the same types and shapes as those of the given tree."""
    return mapped(tree, lambda value: Value(value.dtype, value.shape, name))


def _carried_tiles(tree: Any) -> Any:
    """Wraps a tree of carried values. A scalar may be Python's number in one step and numpy's in the next."""
    return mapped(tree, lambda value: Tile(value, is_python=None))
