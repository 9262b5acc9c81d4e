"""A rough model of the time of a loop's step and of a work item, good enough to rank schedules.

It runs the ops of a program that is not yet split, in their order, and moves clocks. Each computing role has one for
its warps, and one for its queue of products. An op starts when its role is free and its operands are ready. Fetching
roles are taken to be always ahead.
"""

import functools
from collections import defaultdict
from typing import Literal

from raddle.analysis.nesting import nesting
from raddle.analysis.values import viewed
from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.roles import Role
from raddle.machines.figures import GpuFigures
from raddle.machines.hopper import WARP_GROUP
from raddle.passes.cost import TYPICAL_TRIPS, cycles
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.clocks import item_pace
from raddle.targets.nvidia.sharing import resident_blocks
from raddle.timing.scaling import overlapped

_SETTLED = 4  # steps after which a loop is in its steady state
_SETTLING = 2  # levels of a nest that are run until then, from the innermost; each multiplies the model's work
_FULL_RATE_WARPS = 2 * WARP_GROUP  # a scheduler with one warp of a role issues every other cycle at best

# A role's clock says when its warps, or its queue of products, are next free. With no role, it is a unit's total work.
_Clock = tuple[Role | None, Literal["warps", "products", "matrix", "vector"]]


def step_cycles(body: Block, machine: GpuFigures) -> float:
    """The time of one step of a loop in its steady state, in this order, summed over the roles."""
    moves = _Clocks(machine, staggered=False).steady_moves(body)
    roles = dict.fromkeys(role for role, _ in moves if role)
    return sum(max(moves.get((role, "warps"), 0), moves.get((role, "products"), 0)) for role in roles)


def item_cycles(body: Block, machine: GpuFigures) -> float:
    """The time of a typical work item: that of the slowest role, or of the busiest unit."""
    moves = _Clocks(machine, staggered=True).steady_moves(body)
    return max(moves.values(), default=0)


def price(program: Program, schedule: Schedule, machine: GpuFigures) -> float:
    """The cycles of a multiprocessor that a work item takes, for a program that is scheduled but not yet split."""
    alone, busiest = item_pace(program, schedule, machine)
    residents = program.residents if schedule.persistent else resident_blocks(program, machine)
    return max(alone, busiest) if residents == 1 else overlapped(alone / residents, busiest)


def _steps_to_run(loop: Op) -> int:
    """How many of the loop's steps the model runs: enough to settle, or only one if a deep nest lies within."""
    levels_within = 0
    for op, around in nesting(loop.body):
        if op.kind == "for":
            levels_within = max(levels_within, 1 + sum(1 for outer in around if outer.kind == "for"))
    return _SETTLED if levels_within < _SETTLING else 1


def _trips(loop: Op) -> int:
    """How many steps the loop has, or a typical number if its bounds are not known."""
    start, stop = loop.args[0].literal, loop.args[1].literal
    if start is None or stop is None:
        return TYPICAL_TRIPS
    return len(range(start, stop, loop.attrs["step"]))


class _Clocks:
    """The state of the model: each clock, and when each value that takes a while is ready."""

    def __init__(self, machine: GpuFigures, staggered: bool) -> None:
        self._machine = machine
        self._staggered = staggered  # a role's warp groups drift apart, so each waits only for its own products
        self._cycles = functools.cache(functools.partial(cycles, machine=machine))
        self._steps_to_run = functools.cache(_steps_to_run)
        self._at: defaultdict[_Clock, float] = defaultdict(float)
        self._ready: dict[Value, float] = {}

    def steady_moves(self, body: Block, steps: int = _SETTLED) -> dict[_Clock, float]:
        """Runs this many steps of a loop's body, and returns how far each clock moves in the last."""
        carried_params = body.params[len(body.params) - len(body.yields) :]
        for _ in range(steps):
            before = self._at.copy()
            self._run_block(body)
            self._hand_on(carried_params, body.yields)
        return {clock: time - before[clock] for clock, time in self._at.items()}

    def _run_block(self, block: Block) -> None:
        """Runs each op in turn."""
        for op in block.ops:
            if op.kind == "for":
                self._run_loop(op)
            elif op.blocks:
                self._run_longest_side(op)
            elif op.role and not op.role.fetches:
                self._run_op(op, op.role)

    def _run_op(self, op: Op, role: Role) -> None:
        """Runs a computing role's op that has no blocks. A product joins the queue; any other op takes the warps."""
        at, ready, time = self._at, self._ready, self._cycles(op)
        now = at[role, "warps"]
        if op.kind != "collect":  # its await has done the waiting
            for value in op.args:
                now = max(now, ready.get(viewed(value), 0))
        if op.kind == "issue":
            at[None, "matrix"] += time
            waited_for = WARP_GROUP / role.warps if self._staggered else 1  # as a share of the product
            at[role, "products"] = max(now, at[role, "products"]) + time * waited_for
            ticket = op.results[1]
            ready[ticket] = at[role, "products"] + self._machine.product_latency
        else:
            at[None, "vector"] += time
            now += time * max(1, _FULL_RATE_WARPS / role.warps)
        at[role, "warps"] = now

    def _run_longest_side(self, op: Op) -> None:
        """Runs the longer side of a branch, or the one block of a transfer, whose tiles are ready a signal later."""
        side = max(op.blocks, key=lambda block: sum(map(self._cycles, block.ops)))
        self._run_block(side)
        self._hand_on(op.results, side.yields)
        if op.kind == "transfer":
            full = self._at[op.attrs["channel"].producer, "warps"] + self._machine.signal_latency
            self._ready.update(dict.fromkeys(op.results, full))

    def _run_loop(self, loop: Op) -> None:
        """Runs a few steps of a loop, and moves each clock on as if the others were like the last."""
        steps = self._steps_to_run(loop)
        left_out = _trips(loop) - steps
        self._hand_on(loop.body.params[1:], loop.args[2:])
        for clock, move in self.steady_moves(loop.body, steps).items():
            self._at[clock] += left_out * move
        for same, _ in carried(loop):
            self._ready.update(dict.fromkeys(same, 0))

    def _hand_on(self, targets: list[Value], sources: list[Value]) -> None:
        """Makes each target ready when its source is."""
        self._ready.update({target: self._ready.get(source, 0) for target, source in zip(targets, sources)})
