"""Has the matrix unit compute the transposes of some products.

`a @ w` is the transpose of `w.T @ a.T`, and wgmma treats its two operands differently. Only the left one can come from
registers. It has 64 rows for each warp group, where the right one may have as few as 8 columns. So a transpose can

- keep a computed right operand in registers, such as converted weights or the state of a recurrence;
- take a right operand of tfloat32 that is not contiguous along the depth, which only a left one may be;
- spare the padding of a few rows to 64;
- let several warp groups share a result that is wide but short.

It assumes that no op has a role yet.
It guarantees that the schedule lists the swapped products, by their numbers in program order. The values keep their
shapes: only the layouts that `place` gives them are transposed.

    w = convert x                   w = convert x
    y = dot a, w        =>          y = dot a, w swapped

If the schedule leaves the choice open, the pass takes the way that `estimate.py` likes best. `other_orientations`
then names its close rivals, for the search to compile and price.
"""

from collections.abc import Iterator

from raddle.analysis.flow import dependents
from raddle.analysis.values import viewed
from raddle.errors import CompileError
from raddle.ir.core import Block, Op, Program
from raddle.ir.facts import Fact
from raddle.ir.types import round_up
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.orient.estimate import Estimate
from raddle.targets.nvidia.passes.orient.groups import Group, can_swap, find_groups
from raddle.targets.nvidia.passes.orient.whole import sparing_shared_memory
from raddle.targets.nvidia.passes.place.depths import is_loaded_across_depth
from raddle.targets.nvidia.search import Choices, Situation
from raddle.targets.target import Target

Orientation = frozenset[Op]  # the products that are swapped

_GAIN = 0.97  # of the estimate, to which a change must bring it
_RIVAL = 1.25  # times the best estimate, up to which the kernel as written is compiled too


@compiler_pass(needs=[Fact.SIMPLE], before=[Fact.ROLES], gives=[Fact.ORIENTED], decides=["transpose", "transposed"])
def orient(program: Program, schedule: Schedule, target: Target) -> None:
    """Swaps the operands of the products that the schedule lists, or else of those that seem to gain by it."""
    swapped = _chosen(program, schedule, target)
    for op in swapped:
        op.attrs["swapped"] = True
    schedule.transposed = _numbers(program, swapped)
    schedule.transpose = bool(swapped)
    _warn_of_turned_operands(program)


def _warn_of_turned_operands(program: Program) -> None:
    """Tells the user of each loaded operand that `place` will have to write to shared memory a second time."""
    for op in program.find("dot"):
        if is_loaded_across_depth(op, 1 - op.left):
            array = viewed(op.args[1 - op.left]).source.attrs["window"].array
            program.slow_paths.append(
                f"{op.position}: an operand of tfloat32 is transposed in the scratchpad: "
                f"the axis that the product sums over is not the contiguous one of {array.name}"
            )


def other_orientations(situation: Situation) -> Iterator[Choices]:
    """Suggests the transposes that would give work to idle warp groups, and then the kernel as it is written.

    That is left out if the estimate is clearly against it, and something has compiled.
    """
    prepared, wanted, best, target = situation
    if wanted.transpose is not None or wanted.transposed is not None:
        return
    if best and (turned := _with_idle_groups(prepared, best[0], target)):
        yield {"transposed": _numbers(prepared, _listed(prepared, best[1].transposed or []) ^ turned)}
    if best is None or best[1].transpose:
        estimates = descent(prepared.body, target)
        is_close = estimates[frozenset()] <= _RIVAL * min(estimates.values())
        if len(estimates) > 1 and (is_close or best is None):
            yield {"transposed": []}
            if wanted.residents:  # the search may have chosen those, and the roles, to suit the transposes
                yield {"transposed": [], "residents": None, "roles": {}}


def _with_idle_groups(prepared: Program, scheduled: Program, target: Target) -> Orientation:
    """The products of each group in which one has no rows for some of its role's warp groups, but would if turned.

    The estimate has to guess the roles, so it can miss these.
    """
    idle = set()
    for op in scheduled.find("issue"):
        rows, columns = op.result.registers.extents(op.result.shape)
        of_role = op.result.registers.outermost.period
        if rows + target.matrix.rows <= of_role and columns % of_role == 0:
            idle.add((op.position, op.result.shape))
    groups = [group for group in find_groups(prepared.body) if group.can_swap] if idle else []
    turned = [group for group in groups if any((op.position, op.result.shape) in idle for op in group.products)]
    return frozenset(op for group in turned for op in group.products)


def _chosen(program: Program, schedule: Schedule, target: Target) -> Orientation:
    """The products to swap."""
    if schedule.transpose is False:
        return frozenset()
    if schedule.transposed is not None:
        return _listed(program, schedule.transposed)
    if schedule.transpose and (sparing := sparing_shared_memory(program.body, target.matrix)):
        return frozenset(sparing)
    *_, best = descent(program.body, target)
    return best


def _listed(program: Program, numbers: list[int]) -> Orientation:
    """The products that have these numbers. It refuses one that does not exist, or that cannot be swapped."""
    products = program.find("dot")
    for number in numbers:
        if number >= len(products):
            reason = f"the schedule transposes product {number}, but the kernel has {len(products)}, counted from 0"
            raise CompileError(reason, program.position)
        if not can_swap(products[number]):
            raise CompileError("a product of 8-bit floats or integers cannot be transposed", products[number].position)
    return frozenset(products[number] for number in numbers)


def _numbers(program: Program, swapped: Orientation) -> list[int]:
    """The numbers by which a schedule lists these products."""
    return [number for number, op in enumerate(program.find("dot")) if op in swapped]


def descent(body: Block, target: Target) -> dict[Orientation, float]:
    """Better and better orientations, with their estimates. It starts as written, and always makes the best change."""
    groups = find_groups(body)
    estimate = Estimate(body, groups, target)
    swappable = [group for group in groups if group.products and group.can_swap]
    changes = _changes(body, [group for group in swappable if not _adds_padding(group, target.matrix.rows)])
    best: Orientation = frozenset()
    found = {best: estimate.cycles(best)}
    while changes:
        nearby = {best ^ change: estimate.cycles(best ^ change) for change in changes}
        nearest = min(nearby, key=lambda swapped: (nearby[swapped], len(swapped)))
        if nearby[nearest] >= _GAIN * found[best]:
            break
        best = nearest
        found[best] = nearby[best]
    return found


def _adds_padding(group: Group, rows: int) -> bool:
    """Whether a larger share of some result's rows would be padding, if an instruction has so many.

    Such a tile leaves warps idle, and moves an element at a time. That costs far more than the estimate says.
    """
    shapes = [op.result.shape for op in group.products]
    return any(round_up(across, rows) / across > round_up(down, rows) / down for down, across in shapes)


def _changes(body: Block, groups: list[Group]) -> list[Orientation]:
    """The sets of products that are worth turning round at once: a group's, and those with all that the group feeds.

    If a group's products lie opposite ways as they are written, so are those of either way.
    """
    changes = []
    for group in groups:
        fed = dependents(body, group.tiles)
        followers = [other for other in groups if not fed.isdisjoint(other.tiles)]
        changes.append(frozenset(group.products))
        changes.append(frozenset(op for other in followers for op in other.products))
        for way in False, True:
            changes.append(frozenset(op for op in group.products if group.tiles[op.result] == way))
    changes.append(frozenset(op for group in groups for op in group.products))
    return [change for change in dict.fromkeys(changes) if change]
