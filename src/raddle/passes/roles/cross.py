"""Makes every tile that passes from one role to another go through the scratchpad, once, whoever reads it and when.

It assumes that the ops that make or store tiles have roles, but for views, index tiles and most loads.
It guarantees that every tile has a role, and that a role reads another's tile only from a `stash` or a fetched load.

Index tiles, views and the widening of 16-bit tiles are redone by each user. With `narrow`, so is a matrix such as
`x[:, None] - x`. A loop carries a recurrence in the role that computes it. An older value that is merely handed on is
carried by each role that reads it. So one channel serves all its readers, however many steps back they look.

    for .. (prev):                      for .. (prev@b):
        x = make@a                          x = make@a;  t = stash@a x
        f@b prev            =>              f@b prev
        yield x                             yield@b t
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from raddle.analysis.values import index_tiles, viewed
from raddle.ir.build import Builder
from raddle.ir.carrying import add_carried, carried, carried_in, source_lists
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import clone, remove_dead
from raddle.ir.facts import Fact
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.roles import Role
from raddle.ir.types import HALVES, float32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target


class Use(NamedTuple):
    """One place in which a value is read, and by whom."""

    values: list[Value]  # an op's arguments, or a block's yields
    at: int
    role: Role | None

    @property
    def value(self) -> Value:
        """What is read there."""
        return self.values[self.at]

    def replace(self, value: Value) -> None:
        """Makes it read another value."""
        self.values[self.at] = value


@compiler_pass(needs=[Fact.ROLES], before=[Fact.PLACES], gives=[Fact.CROSSINGS])
def cross_roles(program: Program, schedule: Schedule, target: Target) -> None:
    """Gives the remaining tiles their roles, and stashes those that another role reads."""
    body = program.items.body
    _recompute_at_each_use(body, also=_spread_for_others(body) if schedule.narrow else ())
    _settle_roles(body, program.computing_roles)
    _carry_in_readers(body)
    _recompute_at_each_use(body)  # again, for the tiles that have only just got a role or a new use
    _stash_for_others(body)


def uses_by(op: Op) -> Iterator[Use]:
    """Where the op reads values. A loop or branch reads what flows into each result, in that result's role."""
    if not op.blocks:
        for at in range(len(op.args)):
            yield Use(op.args, at, op.role)
        return
    for number, result in enumerate(op.results):
        for values in source_lists(op):
            first = len(values) - len(op.results)  # a loop's bounds come before its initial values
            yield Use(values, first + number, result.role)


def _tile_uses(body: Block) -> list[Use]:
    """Every use of a tile, in program order."""
    return [use for op in body.walk() for use in uses_by(op) if use.value.shape]


# Cheap tiles are made again wherever they are used.


def _recompute_at_each_use(body: Block, also: Iterable[Value] = ()) -> None:
    """Gives each use of a cheap tile its own copy of the ops that make it, in the user's role."""
    cheap = index_tiles(body).union(also)
    for op in body.walk():
        is_view = op.kind in VIEWS or (op.kind == "slice" and op.role is None)
        if (is_view and op.result.shape) or _is_cheap_widening(op):
            cheap.add(op.result)
    _recompute_in(body, [], cheap)
    remove_dead(body)


def _spread_for_others(body: Block) -> set[Value]:
    """The matrices that one step of arithmetic makes of a row and a column, and that another role reads.

    Sending the two vectors costs less than sending the matrix.
    """
    found = set()
    for use in _tile_uses(body):
        tile = use.value
        if tile.role and use.role not in (None, tile.role) and _spreads(tile.source):
            found.add(tile)
    return found


def _spreads(op: Op) -> bool:
    """Whether the op is plain arithmetic that makes a matrix of smaller operands."""
    is_arithmetic = KINDS[op.kind].elementwise and KINDS[op.kind].unit == "vector"
    return is_arithmetic and all(arg.size < op.result.size for arg in op.args) and op.result.size > max(op.result.shape)


def _is_cheap_widening(op: Op) -> bool:
    """Whether it widens a 16-bit matrix that is in the scratchpad, or is the role's own.

    Doing that again costs less than keeping the wide one.
    """
    if op.kind != "convert" or op.args[0].dtype not in HALVES or op.result.dtype != float32:
        return False
    owner = viewed(op.args[0]).role
    is_at_hand = owner is not None and (owner.fetches or owner is op.role)
    shape = op.result.shape
    return is_at_hand and len(shape) >= 2 and min(shape[-2:]) > 1


def _recompute_in(block: Block, keepers: list[Role | None], cheap: set[Value]) -> None:
    """Drops the block's cheap ops, and puts copies before each use. `keepers` are the roles that take its yields."""
    old_ops, block.ops = block.ops, []
    for op in old_ops:
        if not cheap.isdisjoint(op.results):
            continue
        for inner in op.blocks:
            _recompute_in(inner, [result.role for result in op.results], cheap)
        for use in uses_by(op):
            if use.values is op.args:  # an inner block has seen to its own yields
                use.replace(_recomputed(use.value, use.role, block.ops, cheap, {}))
        block.ops.append(op)
    block.yields = [_recomputed(value, role, block.ops, cheap, {}) for value, role in zip(block.yields, keepers)]


def _recomputed(value: Value, role: Role | None, ops: list[Op], cheap: set[Value], copies: dict[Value, Value]) -> Value:
    """A copy of a cheap tile, whose ops are appended to `ops`; or else the value itself. `copies` may be used again."""
    if value not in cheap:
        return value
    if value not in copies:
        renamed = {}
        for arg in value.source.args:
            # Broadcasting may use one vector along both axes, so each side gets its own copy.
            reusable = copies if arg.shape == value.shape else {}
            renamed[arg] = _recomputed(arg, role, ops, cheap, reusable)
        (copy,) = clone([value.source], renamed)
        copy.role = role
        ops.append(copy)
        copies[value] = renamed[value]
    return copies[value]


# Loads, carried tiles and scalars taken from tiles get their roles from their neighbours.


def _settle_roles(body: Block, roles: list[Role]) -> None:
    """Gives what has no role yet that of what flows into it, or else that of a user, or else the math role."""
    aliases: dict[Value, list[Value]] = {}  # for a carried tile: all the values that stand for it
    inflows: list[tuple[Value, Value]] = []  # a value, and a tile that flows into it
    for same, sources in carried_in(body):
        if same[0].shape:
            aliases.update(dict.fromkeys(same, same))
            # What a step yields counts before what the loop starts with.
            inflows += [(same[0], _under_views(source)) for source in reversed(sources)]
    for op in body.walk():
        if op.kind == "reshape" and not op.result.shape:  # it takes a scalar from a tile
            inflows.append((op.result, _under_views(op.args[0])))

    def give(value: Value, role: Role | None) -> bool:
        """Gives the value this role, if it has none and that one does vector work. Says whether it did."""
        if value.role or role is None or role.fetches:
            return False
        for alias in aliases.get(value, ()):
            alias.keeper = role
        if not value.source.blocks:
            value.source.role = role
        return True

    changed = True
    while changed:
        changed = any(give(value, source.role) for value, source in inflows)  # one at a time, the first that can
        if not changed:
            for use in reversed(_tile_uses(body)):
                changed |= give(use.value, use.role)

    fallback = next((role for role in roles if role.name == "math"), roles[0])
    for op in body.walk():
        for value in op.results:
            if value.shape or op.kind == "reshape":
                give(value, fallback)


def _under_views(value: Value) -> Value:
    """The tile of which this is a view, or itself."""
    while value.kind in VIEWS and value.source.args[0].shape:
        value = value.source.args[0]
    return value


# A tile from an earlier step is carried by the role that reads it.


class _CarriedTile(NamedTuple):
    """Where a tile that a loop carries comes from."""

    loop: Op
    initial: Value
    passed: Value  # what each step yields for it


def _carry_in_readers(body: Block) -> None:
    """Gives each reader of a carried tile a carried copy of its own, unless the tile's own role reads it too."""
    reads = [use for op in body.walk() if not op.blocks for use in uses_by(op)]
    recurrent = {use.value for use in reads if use.value.role is use.role}
    handed_on: dict[Value, _CarriedTile] = {}
    for loop in body.walk():
        if loop.kind == "for":
            for (_, param), (initial, passed) in carried(loop):
                if param.shape and param not in recurrent:
                    handed_on[param] = _CarriedTile(loop, initial, passed)
    copies: dict[tuple[Value, Role], Value] = {}

    def own_copy(value: Value, role: Role | None) -> Value:
        """What the role is to read for this value."""
        if value not in handed_on or role is None or role is value.role:
            return value
        if (value, role) not in copies:
            loop, initial, passed = handed_on[value]
            like = Value(value.dtype, value.shape, value.name, keeper=role)
            _, param = add_carried(loop, like, [own_copy(initial, role), passed])
            copies[value, role] = param
            # The yield comes last, since it may be a carried tile too, even this one.
            at = len(loop.results) - 1
            loop.body.yields[at] = own_copy(passed, role)
        return copies[value, role]

    for use in reads:
        use.replace(own_copy(use.value, use.role))


# What still crosses goes through the scratchpad.


def _stash_for_others(body: Block) -> None:
    """Stashes each tile that another role reads, just after it is made, and has those roles read the stash."""
    foreign_uses: defaultdict[Value, list[Use]] = defaultdict(list)
    for use in _tile_uses(body):
        owner = use.value.role
        if owner and owner is not use.role and not owner.fetches:  # a fetched tile is in the scratchpad already
            foreign_uses[use.value].append(use)

    def stash(values: list[Value], ops: list[Op]) -> None:
        for value in values:
            if value in foreign_uses:
                build = Builder(ops, value.source.position, value.role)
                stashed = build.op("stash", [value], [value.like()]).result
                for use in foreign_uses[value]:
                    use.replace(stashed)

    for block in body.blocks():
        old_ops, block.ops = block.ops, []
        stash(block.params, block.ops)
        for op in old_ops:
            block.ops.append(op)
            stash(op.results, block.ops)
