"""Makes one loop of a nest, or of a loop around a branch, so that one pipeline runs through all its steps.

It assumes that ops have roles, and that there are no channels yet.
It guarantees that the inner body runs for the same indices as before, in the same order.

It applies where the outer body holds only scalars beside the inner region. The steps are counted first, and each then
seeks its indices. A role that needs no index never seeks.

    for i in range(n):                  steps = the sum of flag(i)
        if flag(i):             =>      for _ in range(steps):
            acc = dot ..                    i = the next with flag(i)
                                            acc = dot ..
"""

from typing import NamedTuple

from raddle.analysis.nesting import controls
from raddle.ir.build import Builder
from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import clone, remove_dead, substitute, users
from raddle.ir.facts import Fact
from raddle.ir.types import boolean, int32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_MOST_SCALARS = 256  # ops beside the inner region, which are copied three times for each level of a nest


@compiler_pass(needs=[Fact.PLACES], before=[Fact.SLICED, Fact.ASYNCHRONOUS_PRODUCTS, Fact.CHANNELS], gives=[Fact.FLAT])
def flatten(program: Program, schedule: Schedule, target: Target) -> None:
    """Flattens every nest that it can, innermost first. Without overlap between steps there is nothing to gain."""
    if schedule.overlap:
        for block in list(program.items.body.blocks()):
            for outer in [op for op in block.ops if op.kind == "for"]:
                _flatten_if_possible(block, outer)
    remove_dead(program.body)


def _flatten_if_possible(block: Block, outer: Op) -> None:
    """Replaces a loop of `block`, and the region inside it, with one loop."""
    inner = _sole_region(outer)
    if inner is None or not _passes_values_through(outer, inner):
        return
    if inner.kind != "for":
        inner = _branch_as_loop(outer, inner)
    at = block.ops.index(outer)
    block.ops[at : at + 1] = _Nest(outer, inner).flattened()


def _sole_region(outer: Op) -> Op | None:
    """The loop or branch with products in the outer body, if there are only a few scalars beside it."""
    working = [op for op in outer.body.ops if any(inner.role or inner.kind == "barrier" for inner in op.walk())]
    if len(working) != 1:
        return None
    (region,) = working
    if not region.blocks or not any(op.kind == "dot" for op in region.body.ops):
        return None
    if region.kind == "if" and region.blocks[1].ops:
        return None
    beside = Block(ops=[op for op in outer.body.ops if op is not region])
    return region if len(list(beside.walk())) <= _MOST_SCALARS else None


def _passes_values_through(outer: Op, inner: Op) -> bool:
    """Whether the outer loop just hands its carried values to the inner region, and takes them back."""
    params, yields = outer.body.params[1:], outer.body.yields
    # What each of the region's results is if its body does not run.
    entering = inner.args[2:] if inner.kind == "for" else inner.blocks[1].yields
    initial_of = dict(zip(inner.results, entering))
    if any(initial_of.get(passed) is not param for param, passed in zip(params, yields)):
        return False

    uses = users(Block(ops=[outer]))
    for result, initial in initial_of.items():
        if result in yields:
            if len(uses[result]) != 1:
                return False
        elif uses[result] or initial.shape:  # only an unused scalar may start afresh in each outer step
            return False

    # A branch runs at most once, so inside it a carried value is still the one that the outer step began with.
    may_read = set(inner.body.walk()) if inner.kind == "if" else set()
    for param in params:
        other_users = [user for user in uses[param] if user not in may_read]
        if other_users != [inner] or param in controls(inner):
            return False
    return True


def _branch_as_loop(outer: Op, branch: Op) -> Op:
    """Replaces a branch that has no `else` with a loop of one step or none, and returns that."""
    body, initial = branch.body, branch.blocks[1].yields
    params = [result.like() for result in branch.results]
    body.params = [Value(int32), *params]
    substitute(body, {value: param for value, param in zip(initial, params) if value.op is outer})

    build = Builder([], branch.position)
    trips = build.convert(branch.args[0], int32)
    loop = build.op("for", [literal(0), trips, *initial], branch.results, [body], step=1)
    at = outer.body.ops.index(branch)
    outer.body.ops[at : at + 1] = build.ops
    return loop


def _trips(build: Builder, start: Value, stop: Value, step: int) -> Value:
    """Builds the number of steps in `range(start, stop, step)`."""
    low, high = (start, stop) if step > 0 else (stop, start)
    distance_to_last = build("sub", build("sub", high, low), 1)
    count = build("add", build("floordiv", distance_to_last, abs(step)), 1)
    return build("where", build("lt", low, high), count, 0)


class _Carried(NamedTuple):
    """A value that the inner loop carries."""

    param: Value
    initial: Value
    passed: Value  # what each step yields for it


class _Cursor(NamedTuple):
    """How far the flat loop has come through the nest. The flat loop carries these scalars."""

    outer_index: Value
    steps_left: Value  # of the inner loop, in this outer step
    inner_index: Value
    restarted: list[Value]  # the inner loop's own carried scalars, which start afresh in each outer step

    @staticmethod
    def of(values: list[Value]) -> "_Cursor":
        """The cursor that these values stand for, in the order of `values`."""
        outer_index, steps_left, inner_index, *restarted = values
        return _Cursor(outer_index, steps_left, inner_index, restarted)

    @property
    def values(self) -> list[Value]:
        """Its scalars in a row, as a loop carries them."""
        return [self.outer_index, self.steps_left, self.inner_index, *self.restarted]

    def fresh_values(self) -> list[Value]:
        """New values like its own."""
        return [value.like() for value in self.values]


class _Nest:
    """Two loops, one in the other, and the building of the one loop that stands for both."""

    def __init__(self, outer: Op, inner: Op) -> None:
        self.outer = outer
        self.inner = inner
        self.build = Builder([], outer.position)
        self.scalars = [op for op in outer.body.ops if op is not inner]
        by_result = {result: _Carried(param, *sources) for (result, param), sources in carried(inner)}
        self.kept = [by_result.pop(result) for result in outer.body.yields]  # these go through the whole nest
        self.restarted = list(by_result.values())

    def flattened(self) -> list[Op]:
        """The ops that take the place of the outer loop."""
        outer, build = self.outer, self.build
        total = self._count_steps()
        # It starts just before the first outer step, with no inner step left. So its first step seeks.
        before_first = build("sub", outer.args[0], outer.attrs["step"])
        cursor = _Cursor(
            outer_index=outer.body.params[0].like(),
            steps_left=Value(int32, name="left"),
            inner_index=self.inner.body.params[0].like(),
            restarted=[each.param.like() for each in self.restarted],
        )
        body = self._flat_body(cursor)
        zeros = [literal(0, value.dtype) for value in cursor.values[1:]]
        initial = [*outer.args[2:], before_first, *zeros]
        build.op("for", [literal(0), total, *initial], [*outer.results, *cursor.fresh_values()], [body], step=1)
        return build.ops

    def _count_steps(self) -> Value:
        """Builds the number of inner steps in the whole nest."""
        outer, inner, build = self.outer, self.inner, self.build
        index = outer.body.params[0]
        bounds_vary = any(bound is index or bound.op in self.scalars for bound in inner.args[:2])
        if not bounds_vary:
            outer_trips = _trips(build, outer.args[0], outer.args[1], outer.attrs["step"])
            inner_trips = _trips(build, inner.args[0], inner.args[1], inner.attrs["step"])
            return build("mul", outer_trips, inner_trips)
        counted_index, steps = index.like(), Value(int32, name="steps")
        with build.inside(Block([counted_index, steps])) as counting:
            _, entered = self._enter(counted_index)
            counting.yields = [build("add", steps, entered.steps_left)]
        return build.op("for", [*outer.args[:2], literal(0)], [steps.like()], [counting], **outer.attrs).result

    def _flat_body(self, cursor: _Cursor) -> Block:
        """Builds one step: it seeks, runs the inner body, and moves the cursor on. `cursor` is among its parameters."""
        inner, build = self.inner, self.build
        kept_params = [each.param.like() for each in self.kept]
        with build.inside(Block([Value(int32), *kept_params, *cursor.values])) as body:
            here = self._seek(cursor)
            renamed, _ = self._enter(here.outer_index)
            renamed.update(zip([each.param for each in self.kept], kept_params))
            renamed[inner.body.params[0]] = here.inner_index
            renamed.update(zip([each.param for each in self.restarted], here.restarted))
            build.ops += clone(inner.body.ops, renamed)

            following = _Cursor(
                outer_index=here.outer_index,
                steps_left=build("sub", here.steps_left, 1),
                inner_index=build("add", here.inner_index, inner.attrs["step"]),
                restarted=[renamed.get(each.passed, each.passed) for each in self.restarted],
            )
            body.yields = [renamed.get(each.passed, each.passed) for each in self.kept] + following.values
        return body

    def _seek(self, cursor: _Cursor) -> _Cursor:
        """Builds a loop that goes on to the next outer step for as long as no inner step is left."""
        build = self.build
        seeking = _Cursor.of(cursor.fresh_values())
        with build.inside(Block([Value(boolean, name="more"), *seeking.values])) as body:
            _, entered = self._enter(build("add", seeking.outer_index, self.outer.attrs["step"]))
            body.yields = [build("eq", entered.steps_left, 0), *entered.values]
        results = [param.like() for param in body.params]
        build.op("while", [build("eq", cursor.steps_left, 0), *cursor.values], results, [body])
        return _Cursor.of(results[1:])

    def _enter(self, outer_index: Value) -> tuple[dict[Value, Value], _Cursor]:
        """Builds that outer step's scalars. Returns the new value for each old one, and the cursor at its start."""
        renamed = {self.outer.body.params[0]: outer_index}
        self.build.ops += clone(self.scalars, renamed)
        start, stop = (renamed.get(bound, bound) for bound in self.inner.args[:2])
        steps = _trips(self.build, start, stop, self.inner.attrs["step"])
        restarted = [renamed.get(each.initial, each.initial) for each in self.restarted]
        return renamed, _Cursor(outer_index, steps, start, restarted)
