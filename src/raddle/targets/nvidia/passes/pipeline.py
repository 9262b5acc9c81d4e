"""Software-pipelines the innermost loops, so that one step's vector work runs under another step's products.

It assumes that products are split into issues and awaits, and that channels exist but have no depths yet.
It guarantees the same results. Each op that runs a step late is marked with its stage.

A *cut* splits a loop's body into an early stage and a late one, which then runs with the next step's early stage.
`cuts.py` chooses the cut, `passes/loops/rotate.py` rewrites the loop, and `order.py` orders its new body.

    for i in range(a, b):               if a < b:
        early(i)                            early(a)
        late(i)             =>              for i in range(a + 1, b):
                                                reordered(late(i - 1), early(i))
                                            late(b - 1)

Consecutive loops whose late stages match form a *chain*, which shares one prologue and one drain. Loads are transfers
here, so the loader inherits the order in which their tiles are needed.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

from raddle.analysis.nesting import is_innermost
from raddle.analysis.values import viewed
from raddle.ir.carrying import select_carried
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import clone, remove_dead, users
from raddle.ir.facts import Fact
from raddle.ir.ops import has_effect
from raddle.passes.loops.rotate import Cut, rotate
from raddle.passes.manager import compiler_pass
from raddle.passes.roles.accesses import has_ordered_access
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.cuts import Room, Ways, cut_or_reorder
from raddle.targets.nvidia.passes.groups import count_needs
from raddle.targets.nvidia.register_shares import register_shares
from raddle.targets.nvidia.registers import spare_in_loops
from raddle.targets.target import Target

_LONGEST_CHAIN = 8  # loops that share a prologue, which nests a branch for each


@compiler_pass(
    needs=[Fact.ASYNCHRONOUS_PRODUCTS, Fact.CHANNELS],
    before=[Fact.SCALARS_SENT],
    gives=[Fact.PIPELINED],
    decides=["lag", "lead", "keep_order"],
)
def pipeline(program: Program, schedule: Schedule, target: Target) -> None:
    """Cuts, or only reorders, each innermost loop that has products, if the schedule allows overlap."""
    allowed = Ways(lag=schedule.lag is not False, lead=schedule.lead, keep_order=schedule.keep_order is not False)
    used = Ways()
    if schedule.overlap:
        _pipeline_loops(program, schedule, partial(cut_or_reorder, machine=target.machine, allowed=allowed, used=used))
    schedule.lag, schedule.lead, schedule.keep_order = used.lag, used.lead, used.keep_order


def _pipeline_loops(program: Program, schedule: Schedule, choose_cut: Callable[..., Cut | None]) -> None:
    """Cuts each loop as `choose_cut` says, given the loop and each role's registers."""
    shares = register_shares(program, schedule.registers)
    spare = {role: spare_in_loops(program.body, role, shares[role]) for role in program.computing_roles}
    count_needs(program)  # they have grown, now that products are in flight
    shares = register_shares(program, schedule.registers)
    rooms = {role: Room(shares[role], spare[role]) for role in spare}
    for block in list(program.items.body.blocks()):
        for chain in _cut_loops(block, partial(choose_cut, rooms=rooms)):
            _always_scale_earlier_sums(rotate(block, chain), block)
        _release_early(block)
    remove_dead(program.body)


def _always_scale_earlier_sums(pipelined: Op, block: Block) -> None:
    """Keeps the prologue from skipping the scaling of a sum that an earlier loop of the block has left.

    With that branch, ptxas gives the two loops' sums different registers, and moves the sum in every step.
    """
    for op in pipelined.walk():
        if op.attrs.get("skip_ones") and op.args[0].kind == "for" and op.args[0].op in block.ops:
            del op.attrs["skip_ones"]


def _is_worth_pipelining(op: Op) -> bool:
    """Whether the op is an innermost loop that issues products."""
    return op.kind == "for" and any(inner.kind == "issue" for inner in op.body.ops) and is_innermost(op)


def _cut_loops(block: Block, choose_cut: Callable[[Op], Cut | None]) -> list[list[Cut]]:
    """The cuts of the block's own loops, in chains. The loops of a chain are moved next to each other."""
    loops = [op for op in block.ops if _is_worth_pipelining(op)]
    use_counts = _count_uses(block) if len(loops) > 1 else Counter()
    chains: list[list[Cut]] = []
    for loop in loops:
        cut = choose_cut(loop)
        if cut is None:
            continue
        if not chains or not _try_to_extend(chains[-1], cut, block, use_counts):
            chains.append([cut])
    return chains


def _count_uses(block: Block) -> Counter[Value]:
    """How often each value is used within the block, or yielded by it."""
    counts = Counter(block.yields)
    counts.update({value: len(ops) for value, ops in users(block).items()})
    return counts


def _try_to_extend(chain: list[Cut], cut: Cut, block: Block, use_counts: Counter[Value]) -> bool:
    """Adds the cut to the chain, if its loop continues where the chain leaves off. Returns whether it did.

    The ops that lay between the two loops then move to before the chain.
    """
    if len(chain) == _LONGEST_CHAIN:
        return False
    first, second = chain[-1].loop, cut.loop
    gap = slice(block.ops.index(first) + 1, block.ops.index(second))

    # An accumulator that is collected only to go into the next loop may stay in flight, and its collect can go.
    collects = [op for op in block.ops[gap] if op.kind == "collect" and op.args[0] in first.results]
    in_flight = {op.result: op.args[0] for op in collects}
    initial = second.args[2:]
    handed_on = [in_flight.get(value, value) for value in initial]

    takes_all_results = len(handed_on) == len(first.results) and set(handed_on) == set(first.results)
    takes_all_collected = all(value in initial for value in in_flight)
    is_only_user = all(use_counts[value] == 1 for value in (*handed_on, *in_flight))
    if not (takes_all_results and takes_all_collected and is_only_user):
        return False
    between = [op for op in block.ops[gap] if op not in collects]
    if any(has_effect(op) or has_ordered_access(op) for op in between):
        return False

    # The signatures can be equal only if both loops carry their values in the same order.
    select_carried(second, [handed_on.index(result) for result in first.results])
    if chain[-1].signature() != cut.signature():
        return False

    del block.ops[gap]
    chain_start = block.ops.index(chain[0].loop)
    block.ops[chain_start:chain_start] = between
    chain.append(cut)
    return True


def _release_early(block: Block) -> None:
    """Moves a release into both sides of a branch, if the branch has the last use of its tiles.

    A pipelined loop is such a branch. Its drain may be long, and the slot need not wait for the end of that.
    """
    for release in [op for op in block.ops if op.kind == "release"]:
        tiles = set(release.args[1:])
        at = block.ops.index(release)
        end_of_uses = _end_of_uses(block.ops[:at], tiles)
        if end_of_uses == 0 or block.ops[end_of_uses - 1].kind != "if":
            continue
        if any(_may_await_a_reader(op, tiles) for op in block.ops[end_of_uses:at]):
            continue
        branch = block.ops[end_of_uses - 1]
        del block.ops[at]
        for side in branch.blocks:
            place = len(side.ops) if _may_hide_uses(side) else _end_of_uses(side.ops, tiles)
            side.ops[place:place] = clone([release], {})


def _may_await_a_reader(op: Op, tiles: set[Value]) -> bool:
    """Whether the op awaits a product that may be reading one of the tiles until then."""
    if op.kind != "await":
        return False
    issue = op.args[0].source
    return issue.kind != "issue" or not tiles.isdisjoint(map(viewed, issue.args))


def _end_of_uses(ops: list[Op], tiles: set[Value]) -> int:
    """The index just after the last op that reads one of the tiles or a view of one, or 0 if none does."""
    for index in reversed(range(len(ops))):
        if not tiles.isdisjoint(map(viewed, ops[index].reads())):
            return index + 1
    return 0


def _may_hide_uses(block: Block) -> bool:
    """Whether a loop or a branch in the block gives a tile in shared memory, which may be any slot's by a new name."""
    for op in block.ops:
        if op.blocks and op.kind != "transfer" and any(value.in_scratchpad for value in op.results):
            return True
    return False
