"""Keeps a number that comes from a vector as a tile of one element, if it is only to meet other tiles.

It assumes that no op has a role yet, but for pins.
It guarantees the same results.

Each role computes scalars for itself, and one that comes from a tile needs a channel of its own to reach them. As a
tile, it is worked on once, by the role that has the vector, and travels in one slot with that role's other results.

    last = reshape (slice g)            last = slice g
    keep = exp last             =>      keep = exp last             (a tile of one element)
    s = mul s, keep                     s = mul s, reshape keep
"""

from collections.abc import Mapping

from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import rebuild, remove_dead, users
from raddle.ir.facts import Fact
from raddle.ir.ops import KINDS
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target


@compiler_pass(needs=[Fact.SIMPLE], before=[Fact.ROLES], gives=[], decides=["shuffle"])
def keep_elements(program: Program, schedule: Schedule, target: Target) -> None:
    """Rewrites each loop that has products, unless the schedule says that parts of tiles are not to be shuffled."""
    schedule.shuffle = schedule.shuffle is not False
    if not schedule.shuffle:
        return
    uses = users(program.body)
    scalars: set[Value] = set()
    for loop in program.find("for"):
        if any(op.kind == "dot" for op in loop.body.ops):
            scalars |= _only_for_tiles(loop.body, uses)
    if scalars:
        _turn_into_tiles(program.body, scalars)
        remove_dead(program.body)


def _only_for_tiles(body: Block, uses: Mapping[Value, list[Op]]) -> set[Value]:
    """The scalars that the block takes from vectors, and those that it makes of them, if all end in work on tiles."""
    found: set[Value] = set()
    for op in body.ops:
        if _takes_scalar_from_vector(op):
            found |= _with_descendants(op.result, uses)
    return found


def _takes_scalar_from_vector(op: Op) -> bool:
    """Whether the op gives one element of a vector, or a reduction of one, as a scalar."""
    if op.kind != "reshape" or op.result.shape or op.role:
        return False
    element = op.args[0]
    while element.kind == "reshape":
        element = element.source.args[0]
    if element.kind not in ("slice", "sum", "max", "min"):
        return False
    whole = element.source.args[0]
    return whole.size in whole.shape


def _with_descendants(scalar: Value, uses: Mapping[Value, list[Op]]) -> set[Value]:
    """The scalar and those that follow from it, by elementwise ops and from step to step of a loop.

    There are none if any of them has a use of another kind.
    """
    found = {scalar}
    work = [scalar]
    while work:
        value = work.pop()
        for user in uses[value]:
            if KINDS[user.kind].elementwise or user.kind == "convert":
                following = user.results
            elif user.kind == "for" and value not in user.args:
                following = [each for same, (_, passed) in carried(user) if passed is value for each in same]
            else:
                return set()
            new = [each for each in following if not each.shape and each not in found]
            found.update(new)
            work += new
    return found


def _turn_into_tiles(body: Block, scalars: set[Value]) -> None:
    """Gives these scalars the shape (1,), and each user a view of them that has as many axes as its result."""
    for scalar in scalars:
        scalar.shape = (1,)
    for op, build in rebuild(body):
        if op.kind == "for":
            for at, result in enumerate(op.results, start=len(op.args) - len(op.results)):
                if result in scalars:
                    op.args[at] = build.reshape(op.args[at], result.shape)
        elif not scalars.isdisjoint(op.args):
            shape = (1,) * len(op.result.shape)
            op.args = [build.reshape(arg, shape) if arg in scalars else arg for arg in op.args]
        build.ops.append(op)
