"""Adds the synchronisation that only steers timing: no result depends on it.

It assumes that each role has its own program, with the ops in their final order.

Warp groups take turns at issuing a step's products, so that one's vector work falls under another's products. And
vector work that was scheduled under a product is held there, since ptxas would move the wait above it.

    issue; issue; await; vector; await   =>   take_turn; issue; issue; pass_turn; await; vector; hold; await
"""

import itertools

from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.facts import Fact
from raddle.ir.layouts import Registers
from raddle.ir.types import HALVES
from raddle.machines import Machine
from raddle.passes.cost import cycles, matrix_cycles
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.warps import WARP_GROUP
from raddle.targets.target import Target

_SUBSTANTIAL = 0.25  # vector time, as a share of matrix time, that is worth steering


@compiler_pass(
    needs=[Fact.DISTRIBUTED, Fact.ASYNCHRONOUS_PRODUCTS],
    before=[Fact.WAITS_COUNTED],
    gives=[Fact.STEERED],
    decides=["turns", "hold"],
)
def steer(program: Program, schedule: Schedule, target: Target) -> None:
    machine = target.machine

    def vector_cycles(ops: list[Op]) -> float:
        return sum(cycles(op, machine) for op in ops if op.kind not in ("issue", "write") and "ahead" not in op.attrs)

    loops = {op.body: x.role for op in program.find("for") for x in op.body.ops if x.kind == "issue"}
    shared = [body for body, role in loops.items() if role and role.warps > WARP_GROUP]
    mixed = {body for body in loops if vector_cycles(body.ops) > _SUBSTANTIAL * matrix_cycles(body, machine)}
    schedule.turns = any(body in mixed or schedule.turns for body in shared) and schedule.turns is not False
    schedule.hold = bool(mixed) if schedule.hold is None else schedule.hold
    for block in program.body.blocks():
        _hold_packed(block)
    for body in loops:
        if schedule.hold:
            _hold(body)
        if schedule.turns and body in shared:
            _take_turns(body, machine)


def _hold_packed(block: Block) -> None:
    """Tiles of 16-bit floats that have to outlast a product are made before it."""
    made: list[Value] = []
    for op in list(block.ops):
        made = [tile for tile in made if tile not in op.reads()]
        if op.kind == "issue" and made:
            at = block.ops.index(op)
            following = next((i for i, x in enumerate(block.ops[at:], at) if x.kind == "await"), len(block.ops))
            if kept := [tile for tile in made if not any(tile in x.reads() for x in block.ops[at:following])]:
                block.ops.insert(at, Builder([], op.position).op("hold", kept))
            made = []
        elif op.kind in ("convert", "where") and op.result.shape and op.result.dtype in HALVES:
            made.append(op.result)


def _hold(body: Block) -> None:
    work: list[Op] = []
    for op in list(body.ops):
        if op.kind == "await" and work:
            at = body.ops.index(op)
            needed = {*body.yields, *(value for later in body.ops[at:] for value in later.reads())}
            tiles = [value for done in work for value in done.results if value in needed]
            body.ops.insert(at, Builder([], op.position).op("hold", tiles))
        if op.kind in ("issue", "await"):
            work = []
        elif op.kind != "collect" and any(isinstance(value.place, Registers) for value in op.results):
            work.append(op)


def _take_turns(body: Block, machine: Machine) -> None:
    """A turn holds nothing that another group could be waiting for, so it cannot deadlock.

    Where a product lags, the groups may settle in step or apart, by luck. One turn keeps them apart. It lasts over
    half the step's products, unless a slot changes hands before that.
    """
    lags = any("lags" in op.attrs for op in body.ops)

    def may_be_in_turn(op: Op) -> bool:
        if op.kind == "wait":
            return op.attrs["channel"].producer not in op.attrs["channel"].consumers
        vector = op.kind in ("hold", "await") or any(isinstance(x.place, Registers) for x in op.results)
        return op.kind == "issue" or (not op.blocks and (lags if vector else bool(op.results)))

    runs = [list(run) for _, run in itertools.groupby(body.ops, may_be_in_turn)]
    turns = [issues for run in runs if (issues := [op for op in run if op.kind == "issue"])]
    if lags:
        times = itertools.accumulate(cycles(op, machine) for op in turns[0])
        turns = [turns[0][: 1 + sum(2 * time <= matrix_cycles(body, machine) for time in times)]]
    for issues in turns:
        build = Builder([], issues[0].position)
        body.ops.insert(body.ops.index(issues[0]), build.op("take_turn"))
        body.ops.insert(body.ops.index(issues[-1]) + 1, build.op("pass_turn"))
