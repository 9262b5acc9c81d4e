"""Makes every tile that passes from one role to another go through the scratchpad, once, whoever reads it and when.

Index tiles, views and the widening of 16-bit tiles are redone by each user. A loop carries a recurrence in the role
that computes it; an older value that is merely handed on is carried by each role that reads it, so one channel serves
every distance.

    for .. (prev):                      for .. (prev@b):
        x = make@a                          x = make@a;  t = stash@a x
        f@b prev            =>              f@b prev
        yield x                             yield@b t
"""

from collections import defaultdict
from collections.abc import Iterator

from raddle.analysis.values import index_tiles, viewed
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Role, Value
from raddle.ir.edit import add_carried, carried, clone, remove_dead, source_lists
from raddle.ir.facts import Fact
from raddle.ir.ops import VIEWS
from raddle.ir.types import HALVES, float32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

Use = tuple[list[Value], int, Role | None]  # where a value is read, and by whom


@compiler_pass(needs=[Fact.ROLES], before=[Fact.PLACES], gives=[Fact.CROSSINGS])
def cross_roles(program: Program, schedule: Schedule, target: Target) -> None:
    body = program.items.body
    _recompute_at_each_use(body)
    _settle(body, program.math_roles)
    _carry_in_readers(body)
    _recompute_at_each_use(body)
    _stash_for_others(body)


def uses_by(op: Op) -> Iterator[Use]:
    if not op.blocks:
        yield from ((op.args, i, op.role) for i in range(len(op.args)))
    for i, result in enumerate(op.results if op.blocks else (), -len(op.results)):
        yield from ((values, len(values) + i, result.role) for values in source_lists(op))


def _uses(body: Block) -> Iterator[Use]:
    return (use for op in body.walk() for use in uses_by(op) if use[0][use[1]].shape)


def _cheap(body: Block) -> set[Value]:
    views = {op.result for op in body.walk() if op.kind in VIEWS and op.result.shape}
    return index_tiles(body) | views | {op.result for op in body.walk() if _widens(op)}


def _widens(op: Op) -> bool:
    """Doing that again, from the scratchpad or from the role's own tile, costs less than keeping the wide one."""
    if op.kind != "convert" or op.args[0].dtype not in HALVES or op.result.dtype != float32:
        return False
    source = viewed(op.args[0]).role
    return bool(source and (source.fetches or source is op.role)) and min((1, 1, *op.result.shape)[-2:]) > 1


def _recompute_at_each_use(body: Block) -> None:
    cheap = _cheap(body)

    def recompute(value: Value, role: Role | None, ops: list[Op], renamed: dict[Value, Value]) -> Value:
        if value in cheap and value not in renamed:
            # Broadcasting may use one vector along both axes, so each side gets its own copy.
            fresh = {x: recompute(x, role, ops, renamed if x.shape == value.shape else {}) for x in value.source.args}
            ops += clone([value.source], fresh)
            ops[-1].role, renamed[value] = role, fresh[value]
        return renamed.get(value, value)

    def visit(block: Block, keepers: list[Role | None]) -> None:
        old, block.ops = block.ops, []
        for op in old:
            if cheap.isdisjoint(op.results):
                for inner in op.blocks:
                    visit(inner, [result.role for result in op.results])
                for values, i, role in uses_by(op):
                    if values is op.args:
                        values[i] = recompute(values[i], role, block.ops, {})
                block.ops.append(op)
        block.yields = [recompute(value, role, block.ops, {}) for value, role in zip(block.yields, keepers)]

    visit(body, [])
    remove_dead(body)


def _settle(body: Block, roles: list[Role]) -> None:
    """What has no role yet takes that of what flows into it, or else that of a user."""
    columns = [(same, sources) for op in body.walk() for same, sources in carried(op) if same[0].shape]
    links = [(same[0], _under_views(source)) for same, sources in columns for source in sources[::-1]]
    links += [
        (op.result, _under_views(op.args[0])) for op in body.walk() if op.kind == "reshape" and not op.result.shape
    ]
    same_as = {value: same for same, _ in columns for value in same}

    def give(value: Value, role: Role | None) -> bool:
        if value.role or role is None or role.fetches:
            return False
        for each in same_as.get(value, ()):
            each.keeper = role
        if not value.source.blocks:
            value.source.role = role
        return True

    while any(give(value, source.role) for value, source in links) or any(
        [give(values[i], role) for values, i, role in reversed(list(_uses(body)))]
    ):
        pass
    for value in (value for op in body.walk() for value in op.results):
        if value.shape or value.kind == "reshape":
            give(value, next((role for role in roles if role.name == "math"), roles[0]))


def _under_views(value: Value) -> Value:
    while value.kind in VIEWS and value.source.args[0].shape:
        value = value.source.args[0]
    return value


def _carry_in_readers(body: Block) -> None:
    handed = {
        same[1]: (op, sources)
        for op in body.walk()
        if op.kind == "for"
        for same, sources in carried(op)
        if same[0].shape
    }
    reads = [(op.args, i, op.role) for op in body.walk() if not op.blocks for i in range(len(op.args))]
    recurrent = {values[i] for values, i, role in reads if values[i].role is role}
    copies: dict[tuple[Value, Role], Value] = {}

    def local(value: Value, role: Role | None) -> Value:
        if value not in handed or value in recurrent or role is None or role is value.role:
            return value
        if (value, role) not in copies:
            loop, (initial, passed) = handed[value]
            like = Value(value.dtype, value.shape, value.name, keeper=role)
            copies[value, role] = add_carried(loop, like, [local(initial, role), passed])[1]
            at = len(loop.results) - 1
            loop.body.yields[at] = local(passed, role)
        return copies[value, role]

    for values, i, role in reads:
        values[i] = local(values[i], role)


def _stash_for_others(body: Block) -> None:
    wanted = defaultdict(list)
    for values, i, role in _uses(body):
        if (owner := values[i].role) and owner is not role and not owner.fetches:
            wanted[values[i]].append((values, i))

    def stash(values: list[Value], ops: list[Op]) -> None:
        for value in filter(wanted.__contains__, values):
            stashed = Builder(ops, value.source.position, value.role).op("stash", [value], [value.like()]).result
            for holder, i in wanted[value]:
                holder[i] = stashed

    for block in body.blocks():
        old, block.ops = block.ops, []
        stash(block.params, block.ops)
        for op in old:
            block.ops.append(op)
            stash(op.results, block.ops)
