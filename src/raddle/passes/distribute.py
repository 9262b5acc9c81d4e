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
from raddle.ir.layouts import Scratch
from raddle.ir.types import boolean, int32, round_up
from raddle.machines import Machine
from raddle.passes.channels import add_buffer
from raddle.passes.schedule import Schedule

_REAL, _STAND_IN = 1, 2  # a block with no item of its own repeats its neighbour's, and stores nothing


def distribute(program: Program, schedule: Schedule, machine: Machine) -> None:
    leader, *followers = roles = program.find("role")
    items = leader.body.ops[0]
    rank = len(items.body.params)
    build = Builder([], items.position)
    counts = [build("maximum", extent, 0) for extent in items.args[:rank]]
    if program.cluster > 1:
        counts[program.cluster_axis] = build("floordiv", build("add", counts[program.cluster_axis], 1), 2)
    program.body.ops[-len(roles) : -len(roles)] = build.ops
    program.body.yields = counts
    channel = None
    if followers:
        buffer = add_buffer(program, "item", round_up(4 * (rank + 1), 16), 16)
        channel = Channel(buffer.name, program.roles[0], program.roles[1:], [buffer], items.position)
        program.channels.append(channel)
        for role in followers:
            _follow(program, role.body, channel)
    _lead(program, leader.body, counts, channel, bool(schedule.dynamic))
    remove_dead(program.body)


def _message(rank: int) -> list[Value]:
    layout = Scratch(1, rank + 1, 1, 4, swizzled=False, flipped=False)
    return [Value(int32, name="slot"), Value(int32, (rank + 1,), "item", layout)]


def _lead(program: Program, body: Block, counts: list[Value], channel: Channel | None, dynamic: bool) -> None:
    items = body.ops.pop()
    build = Builder(body.ops, items.position)

    def send(scalars: list[Value]) -> None:
        if channel:
            slot, tile = build.op("acquire", [], _message(len(counts)), channel=channel).results
            build.op("put", [tile, *scalars])
            build.op("publish", [slot], channel=channel)

    total = functools.reduce(functools.partial(build, "mul"), counts)
    first, clusters = build.value("cluster_id", [], int32), build.value("clusters", [], int32)
    item = Value(int32, name="item")
    with build.inside(Block([Value(boolean, name="more"), item])) as step:
        indices, state = _indices(build, item, counts, items), literal(_REAL)
        if program.cluster > 1:
            axis = program.cluster_axis
            index = build("add", build("mul", indices[axis], program.cluster), build.value("rank", [], int32))
            state = build("where", build("lt", index, items.args[axis]), _REAL, _STAND_IN)
            indices[axis] = build("minimum", index, build("sub", items.args[axis], 1))
        for index, param in zip(indices, items.body.params):
            index.name = param.name
        send([state, *indices])
        substitute(items.body, dict(zip(items.body.params, indices)))
        build.ops += items.body.ops
        following = build("add", clusters, build.value("draw", [total], int32) if dynamic else item)
        step.yields = [build("lt", following, total), following]
    build.op("while", [build("lt", first, total), first], [value.like() for value in step.params], [step])
    send([literal(0)] * (len(counts) + 1))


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
    state = Value(int32, name="state")
    step.params = [Value(boolean, name="more"), state, *step.params]

    def receive() -> list[Value]:
        slot, tile = build.op("wait", [], _message(len(step.params) - 2), channel=channel).results
        scalars = build.op("get", [tile], [param.like() for param in step.params[1:]]).results
        build.op("release", [slot], channel=channel)
        return [build("ne", scalars[0], 0), *scalars]

    for op, inner in rebuild(step):
        if op.kind == "store" and program.cluster > 1:
            inner.op("if", [inner("eq", state, _REAL)], [], [Block(ops=[op]), Block()])
        else:
            inner.ops.append(op)
    with build.inside(step):
        step.yields = receive()
    build.op("while", receive(), [param.like() for param in step.params], [step])
