"""Makes one loop of a nest, or of a loop around a branch, so that one pipeline runs through all its steps.

It assumes that ops have roles, and that there are no channels yet.

It applies where the outer body holds only scalars beside the inner region. The steps are counted first, and each then
seeks its indices. A role that needs no index never seeks.

    for i in range(n):                  steps = the sum of flag(i)
        if flag(i):             =>      for _ in range(steps):
            acc = dot ..                    i = the next with flag(i)
                                            acc = dot ..
"""

from raddle.analysis.nesting import controls
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import carried, clone, remove_dead, substitute, users
from raddle.ir.facts import Fact
from raddle.ir.types import boolean, int32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_MOST_SCALARS = 256  # ops beside the inner region, which are copied three times for each level of a nest


@compiler_pass(needs=[Fact.PLACES], before=[Fact.SLICED, Fact.ASYNCHRONOUS_PRODUCTS, Fact.CHANNELS], gives=[Fact.FLAT])
def flatten(program: Program, schedule: Schedule, target: Target) -> None:
    for block in list(program.items.body.blocks()) if schedule.overlap else ():
        for outer in [op for op in block.ops if op.kind == "for"]:
            if inner := _only_region(outer):
                at = block.ops.index(outer)
                block.ops[at : at + 1] = _flattened(outer, inner if inner.kind == "for" else _as_loop(outer, inner))
    remove_dead(program.body)


def _only_region(outer: Op) -> Op | None:
    """The loop or branch with products, if the outer loop just hands it the carried values and takes them back."""
    regions = [op for op in outer.body.ops if any(x.role or x.kind == "barrier" for x in op.walk())]
    if len(regions) != 1 or not regions[0].blocks or not any(op.kind == "dot" for op in regions[0].body.ops):
        return None
    if sum(1 for op in outer.body.ops if op is not regions[0] for _ in op.walk()) > _MOST_SCALARS:
        return None
    inner, uses = regions[0], users(Block(ops=[outer]))
    entering = inner.args[2:] if inner.kind == "for" else inner.blocks[1].yields
    through = dict(zip(inner.results, entering))
    if any(through.get(passed) is not param for param, passed in zip(outer.body.params[1:], outer.body.yields)):
        return None
    if any(len(uses[result]) != (result in outer.body.yields) for result in inner.results):
        return None
    # A branch runs at most once, so inside it a carried value is still the one that the outer step began with.
    allowed = set(inner.body.walk()) if inner.kind == "if" else set()
    for param in outer.body.params[1:]:
        if [user for user in uses[param] if user not in allowed] != [inner] or param in controls(inner):
            return None
    others = [value for result, value in through.items() if result not in outer.body.yields]
    return None if any(value.shape for value in others) or (inner.kind == "if" and inner.blocks[1].ops) else inner


def _as_loop(outer: Op, branch: Op) -> Op:
    build, initial = Builder([], branch.position), branch.blocks[1].yields
    branch.body.params = [Value(int32), *(result.like() for result in branch.results)]
    substitute(branch.body, {old: new for old, new in zip(initial, branch.body.params[1:]) if old.op is outer})
    trips = build.convert(branch.args[0], int32)
    loop = build.op("for", [literal(0), trips, *initial], branch.results, [branch.body], step=1)
    at = outer.body.ops.index(branch)
    outer.body.ops[at : at + 1] = build.ops
    return loop


def _trips(build: Builder, start: Value, stop: Value, step: int) -> Value:
    low, high = (start, stop) if step > 0 else (stop, start)
    count = build("add", build("floordiv", build("sub", build("sub", high, low), 1), abs(step)), 1)
    return build("where", build("lt", low, high), count, 0)


def _flattened(outer: Op, inner: Op) -> list[Op]:
    build, index = Builder([], outer.position), outer.body.params[0]
    scalars = [op for op in outer.body.ops if op is not inner]
    columns = {same[0]: (same[1], *sources) for same, sources in carried(inner)}
    through = [columns.pop(result) for result in outer.body.yields]
    restarted = [inner.body.params[0], *(param for param, _, _ in columns.values())]  # by each outer step

    def enter(at: Value) -> tuple[dict[Value, Value], Value, list[Value]]:
        """For that outer step: its scalars, its number of steps, and the values that they start with."""
        renamed = {index: at}
        build.ops += clone(scalars, renamed)
        start, stop, *rest = (renamed.get(x, x) for x in (*inner.args[:2], *(x for _, x, _ in columns.values())))
        return renamed, _trips(build, start, stop, inner.attrs["step"]), [start, *rest]

    if any(bound.op in scalars or bound is index for bound in inner.args[:2]):
        with build.inside(Block([index.like(), Value(int32, name="steps")])) as count:
            count.yields = [build("add", count.params[1], enter(count.params[0])[1])]
        total = build.op("for", [*outer.args[:2], literal(0)], [count.params[1].like()], [count], **outer.attrs).result
    else:
        total = build("mul", *(_trips(build, op.args[0], op.args[1], op.attrs["step"]) for op in (outer, inner)))
    before = build("sub", outer.args[0], outer.attrs["step"])
    position = [index.like(), Value(int32, name="left"), *(value.like() for value in restarted)]
    with build.inside(Block([Value(int32), *(param.like() for param, _, _ in through), *position])) as body:
        with build.inside(Block([Value(boolean, name="more"), *(value.like() for value in position)])) as seek:
            following = build("add", seek.params[1], outer.attrs["step"])
            _, left, starts = enter(following)
            seek.yields = [build("eq", left, 0), following, left, *starts]
        results = [value.like() for value in seek.params]
        _, at, left, *current = build.op("while", [build("eq", position[1], 0), *position], results, [seek]).results
        renamed = enter(at)[0] | dict(zip([*(param for param, _, _ in through)], body.params[1:]))
        renamed |= dict(zip(restarted, current))
        build.ops += clone(inner.body.ops, renamed)
        kept, others = ([renamed.get(x, x) for _, _, x in group] for group in (through, columns.values()))
        body.yields = [*kept, at, build("sub", left, 1), build("add", current[0], inner.attrs["step"]), *others]
    initial = [*outer.args[2:], before, *(literal(0, value.dtype) for value in position[1:])]
    build.op("for", [literal(0), total, *initial], [*outer.results, *(x.like() for x in position)], [body], step=1)
    return build.ops
