"""Software-pipelines the innermost loops.

It assumes that products are split into issues and waits, and that channels exist but have no depths yet.

A cut splits a loop's body into an early stage and a late one, which then runs with the next step's early stage. Each
product suggests a cut; each cut is list-scheduled and timed, and the fastest that fits the registers wins.

    for i in range(a, b):               if a < b:
        early(i)                            early(a)
        late(i)             =>              for i in range(a + 1, b):
                                                reordered(late(i - 1), early(i))
                                            late(b - 1)

Consecutive loops whose late stages match share one prologue and one drain. Loads are transfers here, so the loader
inherits the order in which their tiles are needed.
"""

from collections import Counter

from raddle.analysis.dependences import dependences, descendants, fetches
from raddle.analysis.nesting import is_innermost
from raddle.analysis.values import viewed
from raddle.ir.core import Block, Op, Program, Role, Value
from raddle.ir.edit import clone, remove_dead, select_carried, users
from raddle.ir.facts import Fact
from raddle.ir.ops import has_effect
from raddle.machines import Machine
from raddle.passes.loops.rotate import Cut, rotate
from raddle.passes.manager import compiler_pass
from raddle.passes.roles.accesses import has_ordered_access
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.costs import step_cycles
from raddle.targets.nvidia.passes.order import reorder, sink_waits
from raddle.targets.nvidia.passes.warps import register_shares
from raddle.targets.nvidia.registers import register_need
from raddle.targets.target import Target

_WORTHWHILE = 0.97  # a later candidate must take at most this share of the best time so far
_SPARE = 32  # registers; with fewer, ptxas serialises products that are moved about beside several running sums
_EFFORT = 2400  # ops, over all the cuts that are tried for a role; its last products go first
_LONGEST_CHAIN = 8  # loops that share a prologue, which nests a branch for each


@compiler_pass(needs=[Fact.ASYNCHRONOUS_PRODUCTS, Fact.CHANNELS], before=[Fact.SCALARS_SENT], gives=[Fact.PIPELINED])
def pipeline(program: Program, schedule: Schedule, target: Target) -> None:
    if not schedule.overlap:
        return
    shares = register_shares(program, schedule.registers)
    spare = {role: shares[role] - register_need(program.body, role) for role in program.math_roles}
    for block in list(program.items.body.blocks()):
        chains: list[list[Cut]] = []
        loops = [op for op in block.ops if op.kind == "for" and _is_pipelined(op)]
        uses = Counter([*block.yields, *(x for x, ops in users(block).items() for _ in ops)] if loops[1:] else ())
        for loop in loops:
            if cut := _best_cut(loop, target.machine, spare):
                if chains and len(chains[-1]) < _LONGEST_CHAIN and _join(uses, block, chains[-1], cut):
                    chains[-1].append(cut)
                else:
                    chains.append([cut])
        for chain in chains:
            rotate(block, chain, target.machine)
        _release_early(block)
    remove_dead(program.body)


def _is_pipelined(loop: Op) -> bool:
    return any(op.kind == "issue" for op in loop.body.ops) and is_innermost(loop)


def _best_cut(loop: Op, machine: Machine, spare: dict[Role, int]) -> Cut | None:
    """Each role in turn may add to the late stage. Where no cut pays, the loop is only reordered, if that does."""
    body, before = loop.body, dependences(loop.body)
    issues = [op for op in body.ops if op.kind == "issue"]
    collected = {op.args[1] for op in body.ops if op.kind == "collect"}
    allowed = {role: register_need(body, role) + max(count, 0) for role, count in spare.items()}
    after = {op: list[Op]() for op in filter(fetches, reversed(body.ops))}
    for user, needs in before.items():
        for op in after.keys() & needs:
            after[op].append(user)
    best: Cut | None = None
    best_body, best_time = body, step_cycles(body, machine)

    def consider(cut: Cut | None, candidate: Block) -> None:
        nonlocal best, best_body, best_time
        time = step_cycles(candidate, machine)
        if time <= _WORTHWHILE * best_time and all(register_need(candidate, role) <= n for role, n in allowed.items()):
            best, best_body, best_time = cut, candidate, time

    if lagging := _lagging(body, before):
        for op in lagging.intersection(issues):
            op.attrs["lags"] = True
        return Cut(loop, lagging, None, behind=True)
    if any(spare[role] < _SPARE for role in spare if _sums_held(body, role) > 1):
        sink_waits(body)
        return None
    reordered = Block(body.params, list(body.ops), body.yields)
    reorder(reordered, machine, allowed)
    consider(None, reordered)
    for role in spare:
        settled, own = list(best.late) if best else [], [op for op in body.ops if op.role is role]
        in_flight = [op for op in own if op.kind == "await" and op.args[0] not in collected]
        suggested = [[op] for op in own if op.kind == "issue"][:0:-1][: max(1, _EFFORT // len(body.ops))]
        for seeds in filter(None, [in_flight, *suggested]):
            late = descendants(before, settled + seeds)
            for op, needing in after.items():  # a tile that only the late stage needs is waited for there
                if late.issuperset(needing):
                    late.add(op)
            # The next step's first product would overwrite an accumulator that was left in flight at the cut.
            if not any(
                x.op in before and x.kind == "issue" and x.op not in late
                for op in issues
                if op in late
                for x in op.args[2:]
            ):
                consider(cut := Cut(loop, late, allowed), cut.steady_body(machine))
    if best is None:
        body.ops = best_body.ops
    return best


def _sums_held(body: Block, role: Role) -> int:
    """The accumulators that stay in flight around the loop, if the role has other products too."""
    issues = [op for op in body.ops if op.kind == "issue" and op.role is role]
    held = sum(op.result in body.yields for op in issues)
    return held if held < len(issues) else 0


def _lagging(body: Block, before: dict[Op, list[Op]]) -> set[Op]:
    """The products that need rows from all the groups of their role, and what follows, if the next step needs none.

    Done a step late, they let the groups drift apart, so that one's vector work falls under another's products.
    What is late then runs after the next step's early stage. So the loads and stores that must keep their order have
    to be all late or all early, and a late one takes its barrier along.
    """
    channels = {op: op.attrs["channel"] for op in body.ops if op.kind == "transfer"}
    shared = {x for op, ring in channels.items() if ring.consumers == [ring.producer] for x in op.results}
    issues = [op for op in body.ops if op.kind == "issue" and op.role and op.role.groups > 1]
    late = descendants(before, [op for op in issues if shared.intersection(map(viewed, op.args))])
    accesses = {op for op in body.ops if has_ordered_access(op)}
    if any(value.op in late for value in body.yields) or (accesses & late and accesses - late):
        return set()
    barriers = {need for access in accesses & late for need in before[access] if need.kind == "barrier"}
    return late | barriers


def _join(uses: Counter[Value], block: Block, chain: list[Cut], cut: Cut) -> bool:
    """Makes `cut`'s loop the next op after the chain, if it continues where that leaves off."""
    first, second = chain[-1].loop, cut.loop
    between = block.ops[block.ops.index(first) + 1 : block.ops.index(second)]
    # An accumulator that is collected only to go into the next loop may stay in flight.
    collects = {op.result: op for op in between if op.kind == "collect" and op.args[0] in first.results}
    handed = [collects[value].args[0] if value in collects else value for value in second.args[2:]]
    between = [op for op in between if op not in collects.values()]
    if len(handed) != len(first.results) or set(handed) != set(first.results):
        return False
    if any(uses[value] != 1 for value in (*handed, *collects)) or any(
        value not in second.args[2:] for value in collects
    ):
        return False
    if any(has_effect(op) or has_ordered_access(op) for op in between):
        return False
    select_carried(second, [handed.index(result) for result in first.results])
    if chain[-1].signature() != cut.signature():
        return False
    del block.ops[block.ops.index(first) + 1 : block.ops.index(second)]
    at = block.ops.index(chain[0].loop)
    block.ops[at:at] = between
    return True


def _release_early(block: Block) -> None:
    """A release that follows a branch moves into both its sides, to just after the last use there."""
    for release in [op for op in block.ops if op.kind == "release"]:
        at = block.ops.index(release)
        tiles = set(release.args[1:])

        def last_use(ops: list[Op], tiles: set[Value] = tiles) -> int:
            return next((i for i in range(len(ops))[::-1] if not tiles.isdisjoint(map(viewed, ops[i].reads()))), -1)

        branch = block.ops[last_use(block.ops[:at])]
        if branch.kind == "if" and not tiles.isdisjoint(map(viewed, branch.reads())):
            del block.ops[at]
            for side in branch.blocks:
                if not any(
                    value.in_scratchpad
                    for op in side.ops
                    if op.blocks and op.kind != "transfer"
                    for value in op.results
                ):
                    side.ops[last_use(side.ops) + 1 : 0] = clone([release], {})
                else:
                    side.ops += clone([release], {})
