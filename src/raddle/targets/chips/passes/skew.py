"""Software-pipelines the innermost loops of a control role that shares one queue between its copies and products.

It assumes that channels exist but have no depths yet.
It guarantees that, as far as the loop's recurrences allow, no role waits for what another makes in the same step.

Each tile that changes role, outside a recurrence, starts a new stage, and a load comes one stage before its first use.
A step runs the last stage first.

    for t:                                  for t:
        k = load;  s = dot q, k     =>          acc = f(acc, y[t - 4]);  y[t - 3] = dot p[t - 3], v[t - 3]
        p = exp2 s                              p[t - 2] = exp2 s[t - 2]
        v = load;  y = dot p, v                 v[t - 2] = load;  s[t - 1] = dot q, k[t - 1]
        acc = f(acc, y)                         k[t] = load
"""

from typing import NamedTuple

from raddle.analysis.dependences import BETWEEN_STAGES, DependenceGraph, reachable
from raddle.analysis.nesting import is_innermost
from raddle.ir.carrying import condition_place
from raddle.ir.core import Block, Op, Program
from raddle.ir.edit import remove_dead
from raddle.ir.facts import Fact
from raddle.passes.loops.rotate import Cut, rotate
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.chips.instructions import chip_of
from raddle.targets.target import Target

_LAST_STAGE = 4  # no op runs more steps late than this


class _Gap(NamedTuple):
    """A demand that `second` be at least `stages` later than `first`."""

    first: Op
    second: Op
    stages: int


@compiler_pass(needs=[Fact.CHANNELS], before=[Fact.SCALARS_SENT], gives=[Fact.PIPELINED])
def skew(program: Program, schedule: Schedule, target: Target) -> None:
    """Cuts loops into stages. A packed kernel is left as it is, since its residents overlap each other instead."""
    if schedule.overlap and not schedule.pack:
        for block in list(program.items.body.blocks()):
            for loop in [op for op in block.ops if _is_worth_skewing(op)]:
                _skew_loop(block, loop, fills_evenly=chip_of(target.machine) is not None)
    for op in program.body.walk():
        op.attrs.pop("due", None)
    remove_dead(program.body)


def _is_worth_skewing(op: Op) -> bool:
    """Whether it is an innermost loop in which a DMA or the matrix unit makes a tile."""
    if op.kind != "for" or not is_innermost(op) or condition_place(op) is not None:
        return False
    return any(inner.kind == "transfer" and inner.attrs["channel"].producer.commands_units for inner in op.body.ops)


def _skew_loop(block: Block, loop: Op, fills_evenly: bool) -> None:
    """Rotates the loop once for each stage but the first.

    Each rotation's prologue runs the stages before its cut one after another, and its drain those after. To fill
    evenly, it cuts from the early stages to the late, but off the loads last. Then no early product waits for the
    workers. Otherwise it starts with the last, which gives the depths that stored schedules of portable C have.
    """
    stages = _stages(loop.body)
    for op, stage in stages.items():
        op.attrs["due"] = stage  # each rotation copies the ops, and an attribute goes along
    cuts = list(range(1, max(stages.values()) + 1))
    for stage in cuts[1:] + cuts[:1] if fills_evenly else reversed(cuts):
        late = {op for op in loop.body.ops if op.attrs["due"] >= stage}
        block = rotate(block, [Cut(loop, late)]).body
        # The steady loop is the new one. Any other was copied from the body, and so has a stage.
        loop = next(op for op in block.ops if op.kind == "for" and "due" not in op.attrs)


def _stages(body: Block) -> dict[Op, int]:
    """How many steps late each op of a loop's body is to run."""
    after = DependenceGraph(body).successors(BETWEEN_STAGES)
    gaps = []
    for op, followers in after.items():
        for follower in followers:
            new_stage = _hands_tile_over(op, follower) and op not in reachable(after, follower)  # a cycle cannot be cut
            gaps.append(_Gap(op, follower, 1 if new_stage else 0))

    stages = dict.fromkeys(body.ops, 0)
    _keep_gaps(stages, gaps)
    for op in body.ops:
        if op.kind == "transfer" and op.attrs["channel"].fetched:  # an earlier load would only hold more slots
            first_use = min(stages[follower] for follower in after[op])
            stages[op] = max(stages[op], first_use - 1)
    _keep_gaps(stages, gaps)
    return stages


def _hands_tile_over(op: Op, user: Op) -> bool:
    """Whether `op` is a transfer for which `user` would have to wait: a load, or a tile from another role."""
    if op.kind != "transfer" or user.kind == "release" or set(op.results).isdisjoint(user.reads()):
        return False
    channel = op.attrs["channel"]
    return channel.fetched or any(inner.role not in (None, channel.producer) for inner in user.walk())


def _keep_gaps(stages: dict[Op, int], gaps: list[_Gap]) -> None:
    """Puts ops off, by as little as possible, until each gap is kept or its second op is in the last stage."""
    changed = True
    while changed:
        changed = False
        for gap in gaps:
            earliest = min(stages[gap.first] + gap.stages, _LAST_STAGE)
            if stages[gap.second] < earliest:
                stages[gap.second] = earliest
                changed = True
