"""Turns each role's `parallel` into a loop over the items that its block takes.

It assumes that each role has its own program, and that `order_work` has settled the order of the items.
It guarantees that no `parallel` is left, and that all of a block's roles go through the same items in the same order.
Afterwards the program yields the extents whose product is the number of items for the clusters to share.

The first role leads: it picks each item and works out its indices, ahead of the others. They follow, and learn each
item through a channel.

    parallel m, n       =>      loader:  while item < m * n:        math:  while more:
        body(i, j)                           send i, j; body(i, j)             body(i, j)
                                             item = next                       more, i, j = receive
"""

from typing import NamedTuple

from raddle.ir.build import Builder
from raddle.ir.channels import Channel
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import rebuild, remove_dead, substitute
from raddle.ir.facts import Fact
from raddle.ir.types import boolean, int32
from raddle.passes.loops.items import product_of
from raddle.passes.manager import compiler_pass
from raddle.passes.roles.scalars import item_message
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_YES = literal(True, boolean)
_NO = literal(False, boolean)
_CLOSING_ROUNDS = 2  # of items for each multiprocessor, in the last band of a sloping grid


class _Bands(NamedTuple):
    """How the grid's rows are divided."""

    height: Value  # the rows in a band
    last_start: Value | None  # the row from which on all are one band. With None, the last band is what is left over


@compiler_pass(needs=[Fact.SPLIT], gives=[Fact.DISTRIBUTED])
def distribute(program: Program, schedule: Schedule, target: Target) -> None:
    """Makes the first role pick the block's items, and the others follow it."""
    role_ops = program.find("role")
    leader, *followers = role_ops
    items = leader.body.ops[0]

    build = Builder([], items.position)
    counts = _item_counts(build, program, items)
    bands = _bands(build, program, items, counts, target)
    first_role = program.body.ops.index(leader)
    program.body.ops[first_role:first_role] = build.ops
    program.body.yields = counts

    for follower in followers:
        _follow(program, follower.body, items.attrs["channel"])
    _lead(program, leader.body, counts, bands, schedule, target)

    for role_op in role_ops:
        if not schedule.persistent:
            item_loop = next(op for op in role_op.body.ops if op.kind == "while")
            item_loop.attrs["once"] = True
        if _leaves_work_in_flight(role_op):  # a block must outlive what it has started
            Builder(role_op.body.ops, items.position).op("drain")
    remove_dead(program.body)


def _item_counts(build: Builder, program: Program, items: Op) -> list[Value]:
    """Builds the number of items along each axis. The neighbours that a cluster takes together count as one."""
    extents = items.args[: len(items.body.params)]
    counts = [build("maximum", extent, 0) for extent in extents]
    program.item_counts = list(counts)
    if program.cluster > 1:
        rounded_up = build("add", counts[program.cluster_axis], program.cluster - 1)
        counts[program.cluster_axis] = build("floordiv", rounded_up, program.cluster)
    return counts


def _bands(build: Builder, program: Program, items: Op, counts: list[Value], target: Target) -> _Bands:
    """Builds the division of the rows into bands.

    If the items' lengths slope, the last band takes in enough rows to fill the machine twice. Otherwise its longest
    items would start so late that all the other blocks were idle before they ended.
    """
    minor, height = items.attrs["axis"], items.args[-1]
    if not program.sloping or len(counts) == 1 or height.literal == 1:
        return _Bands(height, last_start=None)
    rows = product_of(build, counts[:minor] + counts[minor + 1 :])
    if program.shares_sums:  # more rows would push the sums out of L2, so it only takes in those that are left over
        closing_rows = height
    else:
        closing_items = _CLOSING_ROUNDS * target.machine.multiprocessors
        closing_rows = build("floordiv", closing_items, build("maximum", counts[minor], 1))
    earlier_rows = build("maximum", build("sub", rows, build("maximum", closing_rows, 1)), 0)
    return _Bands(height, last_start=build("sub", earlier_rows, build("mod", earlier_rows, height)))


def _leaves_work_in_flight(role_op: Op) -> bool:
    """Whether commands, copies or staged stores that the role has started may still be running at its end."""
    if role_op.role and role_op.role.commands_units:
        return True
    has_own_loads = any(op.kind == "copy" and op.attrs["channel"].is_own for op in role_op.walk())
    return has_own_loads or any("staging" in op.attrs for op in role_op.walk())


def _lead(
    program: Program, body: Block, counts: list[Value], bands: _Bands, schedule: Schedule, target: Target
) -> None:
    """Replaces the first role's `parallel` with a loop that picks each item, announces it and runs it.

    Items are numbered in the order in which they are to start. Each cluster starts on the item with its own number.
    Then it goes on in strides of the number of clusters, or, if `dynamic`, draws the next that nobody has taken.
    """
    items = body.ops.pop()
    channel = items.attrs.get("channel")  # there is none if no role follows
    build = Builder(body.ops, items.position)

    total = product_of(build, counts)
    if target.launches_some_items:
        total = build.op("clip_items", [total], [Value(int32, name="end")]).result
    first_item = build.value("cluster_id", [], int32)
    clusters = build.value("clusters", [], int32)

    item = Value(int32, name="item")
    with build.inside(Block([Value(boolean, name="more"), item])) as step:
        indices = _item_indices(build, item, counts, bands, items)
        real = _YES
        if program.cluster > 1:
            axis = program.cluster_axis
            indices[axis], real = _index_in_cluster(build, indices[axis], items.args[axis], program.cluster)
        for index, param in zip(indices, items.body.params):
            index.name = param.name
        if channel:
            _announce(build, channel, _YES, real, indices)

        substitute(items.body, dict(zip(items.body.params, indices)))
        build.ops += items.body.ops

        offset = build.value("draw", [total], int32) if schedule.dynamic else item
        next_item = build("add", clusters, offset)
        step.yields = [build("lt", next_item, total), next_item]
    results = [param.like() for param in step.params]
    build.op("while", [build("lt", first_item, total), first_item], results, [step], site=items.attrs["site"])
    if channel:
        _announce(build, channel, _NO, _NO, [literal(0)] * len(counts))


def _index_in_cluster(build: Builder, cluster_index: Value, extent: Value, cluster: int) -> tuple[Value, Value]:
    """Builds this block's own index along the cluster's axis, and whether its item is a real one.

    A block that is past the end repeats its neighbour's item, so that the two can share loads, and stores nothing.
    """
    first = build("mul", cluster_index, cluster)
    index = build("add", first, build.value("rank", [], int32))
    real = build("lt", index, extent)
    return build("minimum", index, build("sub", extent, 1)), real


def _item_indices(build: Builder, item: Value, counts: list[Value], bands: _Bands, items: Op) -> list[Value]:
    """Builds the indices of the item with this number. `loops/items.py` describes the order."""
    minor = items.attrs["axis"]
    majors = [axis for axis in range(len(counts)) if axis != minor]
    indices = {minor: item}
    if majors:
        rows = product_of(build, [counts[axis] for axis in majors])
        row, indices[minor] = _row_and_column(build, item, rows, counts[minor], bands)
        for axis in reversed(majors[1:]):
            indices[axis] = build("mod", row, counts[axis])
            row = build("floordiv", row, counts[axis])
        indices[majors[0]] = row
    if items.attrs["step"] < 0:  # the last along the minor axis is the longest, and goes first
        last = build("sub", counts[minor], 1)
        indices[minor] = build("sub", last, indices[minor])
    return [indices[axis] for axis in range(len(counts))]


def _row_and_column(build: Builder, item: Value, rows: Value, columns: Value, bands: _Bands) -> tuple[Value, Value]:
    """Builds where an item lies in a grid that is numbered a band of rows at a time, and in a band column by column.

    With 3 rows, 3 columns and a band of 2:     0 2 4
                                                1 3 5
                                                6 7 8
    """
    if bands.height.literal == 1:
        return build("floordiv", item, columns), build("mod", item, columns)
    band = build("minimum", bands.height, rows)
    bands_before = build("floordiv", item, build("mul", band, columns))
    first_row = build("mul", bands_before, band)
    if bands.last_start is None:
        height = build("minimum", band, build("sub", rows, first_row))
    else:
        first_row = build("minimum", first_row, bands.last_start)
        height = build("where", build("lt", first_row, bands.last_start), band, build("sub", rows, first_row))
    within_band = build("sub", item, build("mul", first_row, columns))
    row = build("add", first_row, build("mod", within_band, height))
    return row, build("floordiv", within_band, height)


def _follow(program: Program, body: Block, channel: Channel) -> None:
    """Replaces a later role's `parallel` with a loop that runs each item that the first role announces."""
    items = body.ops.pop()
    build = Builder(body.ops, items.position)
    step = items.body
    rank = len(step.params)
    real = Value(boolean, name="real")
    step.params = [Value(boolean, name="more"), real, *step.params]

    for op, inner in rebuild(step):
        if op.kind == "store" and program.cluster > 1:
            inner.op("if", [real], [], [Block(ops=[op]), Block()])
        else:
            inner.ops.append(op)
    with build.inside(step):
        step.yields = _receive(build, channel, rank, step.params)
    first = _receive(build, channel, rank, step.params)
    build.op("while", first, [param.like() for param in step.params], [step], site=items.attrs["site"])


def _announce(build: Builder, channel: Channel, more: Value, real: Value, indices: list[Value]) -> None:
    """Builds the leader's side of one message: whether there is another item, whether it is real, and its indices."""
    slot, tile = Value(int32, name="slot"), item_message(len(indices))
    build.op("reserve", [], [slot, tile], channel=channel)
    build.op("acquire", [slot], channel=channel)
    build.op("put", [tile, more, real, *indices])
    build.op("publish", [slot], channel=channel)


def _receive(build: Builder, channel: Channel, rank: int, like: list[Value]) -> list[Value]:
    """Builds a follower's side of one message, and returns the scalars in it."""
    slot, tile = Value(int32, name="slot"), item_message(rank)
    scalars = [value.like() for value in like]
    build.op("receive", [], [slot, tile], channel=channel)
    build.op("wait", [slot], channel=channel)
    build.op("get", [tile], scalars)
    build.op("release", [slot], channel=channel)
    return scalars
