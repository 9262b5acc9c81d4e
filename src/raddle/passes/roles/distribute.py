"""Turns each role's `parallel` into a loop over the items that its block takes.

The first role picks each item and works out its indices, ahead of the others, and tells them through a channel.
Afterwards the program yields the extents whose product is the number of items for the clusters to share.

    parallel m, n       =>      loader:  while item < m * n:        math:  while more:
        body(i, j)                           send i, j; body(i, j)             body(i, j)
                                             item = next                       more, i, j = receive
"""

import functools

from raddle.ir.build import Builder
from raddle.ir.core import Block, Channel, Op, Program, Value, literal
from raddle.ir.edit import rebuild, remove_dead, substitute
from raddle.ir.facts import Fact
from raddle.ir.types import boolean, int32
from raddle.passes.manager import compiler_pass
from raddle.passes.roles.scalars import message
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_YES, _NO = literal(True, boolean), literal(False, boolean)


@compiler_pass(needs=[Fact.SPLIT], gives=[Fact.DISTRIBUTED])
def distribute(program: Program, schedule: Schedule, target: Target) -> None:
    leader, *followers = roles = program.find("role")
    items = leader.body.ops[0]
    rank = len(items.body.params)
    build = Builder([], items.position)
    counts = [build("maximum", extent, 0) for extent in items.args[:rank]]
    if program.cluster > 1:
        counts[program.cluster_axis] = build("floordiv", build("add", counts[program.cluster_axis], 1), 2)
    program.body.ops[-len(roles) : -len(roles)] = build.ops
    program.body.yields = counts
    for role in followers:
        _follow(program, role.body, items.attrs["channel"])
    _lead(program, leader.body, counts, items.attrs.get("channel"), bool(schedule.dynamic))
    for role in roles:
        if not schedule.persistent:
            next(op for op in role.body.ops if op.kind == "while").attrs["once"] = True
        commands = role.role and role.role.commands_units
        if commands or any("staging" in op.attrs for op in role.walk()):  # a block must outlive what it has started
            Builder(role.body.ops, items.position).op("drain")
    remove_dead(program.body)


def _take(build: Builder, kinds: tuple[str, str], channel: Channel, rank: int) -> list[Value]:
    slot, tile = build.op(kinds[0], [], [Value(int32, name="slot"), message(rank + 2, "item")], channel=channel).results
    build.op(kinds[1], [slot], channel=channel)
    return [slot, tile]


def _lead(program: Program, body: Block, counts: list[Value], channel: Channel | None, dynamic: bool) -> None:
    items = body.ops.pop()
    build = Builder(body.ops, items.position)

    def send(scalars: list[Value]) -> None:
        if channel:
            slot, tile = _take(build, ("reserve", "acquire"), channel, len(counts))
            build.op("put", [tile, *scalars])
            build.op("publish", [slot], channel=channel)

    total = functools.reduce(functools.partial(build, "mul"), counts)
    if program.roles[0].lockstep:
        total = build.op("clip_items", [total], [Value(int32, name="end")]).result
    first, clusters = build.value("cluster_id", [], int32), build.value("clusters", [], int32)
    item = Value(int32, name="item")
    with build.inside(Block([Value(boolean, name="more"), item])) as step:
        indices, real = _indices(build, item, counts, items), _YES
        if program.cluster > 1:
            axis = program.cluster_axis
            index = build("add", build("mul", indices[axis], program.cluster), build.value("rank", [], int32))
            real = build("lt", index, items.args[axis])  # or else it repeats its neighbour's item, and stores nothing
            indices[axis] = build("minimum", index, build("sub", items.args[axis], 1))
        for index, param in zip(indices, items.body.params):
            index.name = param.name
        send([_YES, real, *indices])
        substitute(items.body, dict(zip(items.body.params, indices)))
        build.ops += items.body.ops
        following = build("add", clusters, build.value("draw", [total], int32) if dynamic else item)
        step.yields = [build("lt", following, total), following]
    results = [value.like() for value in step.params]
    build.op("while", [build("lt", first, total), first], results, [step], site=items.attrs["site"])
    send([_NO, _NO, *[literal(0)] * len(counts)])


def _indices(build: Builder, item: Value, counts: list[Value], items: Op) -> list[Value]:
    minor, indices = items.attrs["axis"], list(counts)
    majors = [axis for axis in range(len(counts)) if axis != minor]
    if not majors:
        indices[minor] = item
    else:
        rows = functools.reduce(functools.partial(build, "mul"), [counts[axis] for axis in majors])
        if items.args[-1].literal == 1:
            row, indices[minor] = build("floordiv", item, counts[minor]), build("mod", item, counts[minor])
        else:
            band = build("minimum", items.args[-1], rows)
            first = build("mul", build("floordiv", item, build("mul", band, counts[minor])), band)
            height = build("minimum", band, build("sub", rows, first))
            inside = build("sub", item, build("mul", first, counts[minor]))
            row, indices[minor] = build("add", first, build("mod", inside, height)), build("floordiv", inside, height)
        for axis in reversed(majors[1:]):
            indices[axis], row = build("mod", row, counts[axis]), build("floordiv", row, counts[axis])
        indices[majors[0]] = row
    if items.attrs["step"] < 0:
        indices[minor] = build("sub", build("sub", counts[minor], 1), indices[minor])
    return indices


def _follow(program: Program, body: Block, channel: Channel) -> None:
    items = body.ops.pop()
    build, step = Builder(body.ops, items.position), items.body
    real = Value(boolean, name="real")
    step.params = [Value(boolean, name="more"), real, *step.params]

    def receive() -> list[Value]:
        slot, tile = _take(build, ("receive", "wait"), channel, len(step.params) - 2)
        scalars = build.op("get", [tile], [param.like() for param in step.params]).results
        build.op("release", [slot], channel=channel)
        return scalars[:]

    for op, inner in rebuild(step):
        if op.kind == "store" and program.cluster > 1:
            inner.op("if", [real], [], [Block(ops=[op]), Block()])
        else:
            inner.ops.append(op)
    with build.inside(step):
        step.yields = receive()
    build.op("while", receive(), [param.like() for param in step.params], [step], site=items.attrs["site"])
