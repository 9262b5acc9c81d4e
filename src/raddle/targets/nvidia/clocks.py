"""A quick model of the time that one block takes over a typical work item, by which candidates are priced.

It runs the ops of a program that is scheduled but not yet split, in their order, at the prices of `demands.py`. Each
role has a clock for its warps and one for its queue of products, which stand for any one of its warp groups. An op
starts when its role is free and its operands are ready, and a slot is filled once it has been released.

    loader    copy k1   copy v1     .      copy k2          a ring that is too shallow, or a role that
    math         .      q @ k1   softmax   p @ v1           cannot keep up, shows as a gap in another's row

The clocks see each warp group alone. What all of them ask of each unit is summed beside that, and a step takes as long
as the slowest clock or the busiest unit, and longer if those are close.
"""

import functools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from raddle.analysis.nesting import nesting
from raddle.analysis.typical import TYPICAL_TRIPS, Typical
from raddle.analysis.values import viewed
from raddle.ir.channels import Channel
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.roles import Role
from raddle.machines.capabilities import HOPPER
from raddle.machines.figures import GpuFigures
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.demands import (
    INSTRUCTIONS,
    L2,
    MATRIX_UNIT,
    PER_SIGNAL,
    SPECIAL_UNIT,
    UNITS,
    demands,
    fold_coordinates,
    interleaved_cycles,
    product_cycles,
    signal_cycles,
)
from raddle.targets.nvidia.mma import slices_of
from raddle.targets.nvidia.register_shares import register_shares
from raddle.targets.nvidia.sharing import add_spills, expected_spills, unspilled_ops
from raddle.timing.scaling import overlapped

_SETTLING = 2  # steps after which a loop is in its steady state, if its rings are no deeper
_SURE = 0.95  # odds above which a branch is taken to go one way
_SHARPNESS = 8  # with which a block's warp groups overlap, as `overlapped` takes it; turns keep them apart
_PER_FILL = PER_SIGNAL["reserve"] + PER_SIGNAL["acquire"] + PER_SIGNAL["publish"]  # instructions
_PER_RECEIPT = PER_SIGNAL["receive"] + PER_SIGNAL["wait"]


class Pace(NamedTuple):
    """The cycles of one step, or of one work item."""

    slowest: float  # of the clocks; residents can hide what this has over `busiest`
    busiest: float  # of the units


def item_pace(program: Program, schedule: Schedule, machine: GpuFigures) -> Pace:
    """The pace of a block that has a multiprocessor to itself, for a program that is scheduled but not yet split."""
    spills = _spills_by_op(program, register_shares(program, schedule.registers), machine)
    clocks = _Clocks(machine, _ops_in_step(program), spills, Typical(program), program.channels)
    return clocks.item(program.items.body, is_first=not schedule.persistent)


def role_paces(body: Block, machine: GpuFigures) -> dict[Role, float]:
    """The cycles of each computing role in a steady step of an innermost loop, whose rings have no depths yet.

    The fetching roles are taken to be always ahead. A role's warp groups are taken to be in step, so that only the
    order of its ops can hide one's time under another's.
    """
    return _Clocks(machine, set(body.walk()), spills={}, typical=None, rings=()).role_paces(body)


class _Price(NamedTuple):
    """What one op costs its role."""

    warps: float  # the cycles for which it keeps them
    product: float  # those for which it then keeps the matrix unit
    moving: float  # or the path from L2
    busy: tuple[tuple[str, float], ...]  # the cycles that all the role's warp groups ask of each unit
    operands: list[Value]  # those that it may have to wait for


_Clock = tuple[Role | None, str]  # a role's "warps" or "products"; or with no role, the path from L2


@dataclass
class _State:
    """How far a block has come."""

    at: defaultdict[_Clock, float] = field(default_factory=lambda: defaultdict(float))  # when each is next free
    busy: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # each unit's cycles so far
    freed: dict[tuple[Channel, Role], deque[float]] = field(default_factory=dict)  # when a consumer left each slot

    def copy(self) -> "_State":
        """A state that can go on without changing this one."""
        return _State(self.at.copy(), self.busy.copy(), {key: times.copy() for key, times in self.freed.items()})


class _Clocks:
    """Runs one program on the clocks."""

    def __init__(
        self,
        machine: GpuFigures,
        in_step: Set[Op],
        spills: Mapping[Op, float],
        typical: Typical | None,
        rings: Sequence[Channel],
    ) -> None:
        """A role's groups do the ops `in_step` together. Only the channels in `rings` have depths."""
        self._machine = machine
        self._in_step = in_step
        self._spills = spills
        self._is_whole_program = typical is not None
        self._trips = typical.trips if typical else {}
        self._odds = typical.odds if typical else {}
        self._rings = set(rings)
        self._prices: dict[Op, _Price] = {}
        self._ready: dict[Value, float] = {}  # each value that takes a while
        self._state = _State()
        for channel in rings:
            self._state.freed.update({(channel, role): deque([0.0] * channel.depth) for role in channel.consumers})

    def role_paces(self, body: Block) -> dict[Role, float]:
        """How far each role's clocks move in a step of a loop, once that has settled."""
        self._steps(body, settling=_SETTLING, measured=1)
        before = self._state.at.copy()
        self._run_block(body)
        paces: dict[Role, float] = {}
        for (role, clock), time in self._state.at.items():
            if role and not role.fetches:
                paces[role] = max(paces.get(role, 0), time - before[role, clock])
        return paces

    def item(self, body: Block, is_first: bool) -> Pace:
        """The pace of a block's first work item, or of one that follows others."""
        if is_first:
            return self._steps(body, settling=0, measured=1)
        steps = 1 if any(op.kind == "for" for op in body.walk()) else _SETTLING
        return self._steps(body, settling=steps, measured=steps)

    def _steps(self, body: Block, settling: int, measured: int) -> Pace:
        """Runs a loop's body so many times and then so many more, and gives the pace of the latter."""
        carried = body.params[len(body.params) - len(body.yields) :]
        for step in range(settling + measured):
            if step == settling:
                at, busy = self._state.at.copy(), self._state.busy.copy()
            self._run_block(body)
            self._hand_on(carried, body.yields)

        # Some clocks run ahead of the work and then stall, so the latest of those that moved tells the pace.
        moved = [clock for clock, time in self._state.at.items() if time != at[clock]]
        began = max((at[clock] for clock in moved), default=0)
        slowest = max((self._state.at[clock] for clock in moved), default=0) - began
        busiest = self._together([cycles - busy[unit] for unit, cycles in self._state.busy.items()])
        return Pace(slowest / measured, busiest / measured)

    def _together(self, units: list[float]) -> float:
        """The least time in which the units can do so many cycles of work each.

        wgmma and TMA work by themselves. Elsewhere a warp that waits for one unit starts nothing on the others.
        """
        if self._machine.capability == HOPPER:
            return max(units, default=0)
        return functools.reduce(overlapped, units, 0.0)

    def _run_block(self, block: Block) -> None:
        """Runs each op in turn. Scalars cost little, and are left out."""
        for op in block.ops:
            if op.kind == "transfer":
                self._run_transfer(op)
            elif op.kind == "for":
                self._run_loop(op)
            elif op.kind == "if":
                self._run_branch(op)
            elif op.role and not op.blocks:
                self._run_op(op, op.role)

    def _run_op(self, op: Op, role: Role) -> float:
        """Runs an op that has no blocks, and returns when all its effects have happened."""
        state, ready, machine = self._state, self._ready, self._machine
        cost = self._prices.get(op) or self._price(op, role)
        now = state.at[role, "warps"]
        for value in cost.operands:
            now = max(now, ready.get(value, 0))
        began = now
        done = now = now + cost.warps
        for unit, cycles in cost.busy:
            state.busy[unit] += cycles

        if cost.product:
            end = state.at[role, "products"] = max(now, state.at[role, "products"]) + cost.product
            now = max(now, end - cost.product * machine.product_queued_percent / 100)
            ready[op.results[-1]] = end + machine.product_latency
            if "defers" in op.attrs:  # the warps go on while its last slice is multiplied
                now = ready[op.results[-1]] = end - cost.product / slices_of(op)
        elif cost.moving and op.kind != "store":
            end = state.at[None, L2] = max(began, state.at[None, L2]) + cost.moving
            done = max(now, end + machine.copy_latency)
            if op.results:  # the warps wait for a load only when they use it
                ready[op.result] = done
            elif not role.copies_asynchronously:
                now = done
        elif op.kind == "release" and op.attrs["channel"] in self._rings:
            state.freed[op.attrs["channel"], role].append(now + signal_cycles(op.attrs["channel"], machine))
        state.at[role, "warps"] = now
        return done

    def _price(self, op: Op, role: Role) -> _Price:
        """Works out what the op costs, and remembers that."""
        machine = self._machine
        needs = demands(op, role, machine)
        if self._is_whole_program:
            fold_coordinates(needs, op)
        add_spills(needs, self._spills.get(op, 0))
        warps = interleaved_cycles(needs, machine)
        product = product_cycles(needs, machine) if needs[MATRIX_UNIT] else 0
        if product:
            needs.update({INSTRUCTIONS: product * machine.product_issue_percent / 100})
            needs.update({MATRIX_UNIT: product - needs[MATRIX_UNIT]})
        if op in self._in_step:
            warps = max(warps, role.groups * max(needs[INSTRUCTIONS], needs[SPECIAL_UNIT]))
            product *= role.groups
        busy = tuple((unit, needs[unit] * role.groups) for unit in UNITS if needs[unit])
        waits = op.kind not in ("collect", "release", "transpose", "slice")
        operands = [viewed(value) for value in op.args if value.literal is None] if waits else []
        self._prices[op] = _Price(warps, product, needs[L2], busy, operands)
        return self._prices[op]

    def _run_transfer(self, transfer: Op) -> None:
        """Fills a slot, once it is empty. Its tiles are ready a signal later."""
        state, channel = self._state, transfer.attrs["channel"]
        if channel.producer.fetches and channel not in self._rings:
            return
        empty = 0.0
        for role in channel.consumers:
            if freed := state.freed.get((channel, role)):
                empty = max(empty, freed.popleft())
            self._signal(role, _PER_RECEIPT)
        self._signal(channel.producer, _PER_FILL)
        full = state.at[channel.producer, "warps"] = max(empty, state.at[channel.producer, "warps"])
        for op in transfer.body.ops:
            if op.role and not op.blocks:
                full = max(full, self._run_op(op, op.role))
        self._ready.update(dict.fromkeys(transfer.results, full + signal_cycles(channel, self._machine)))

    def _signal(self, role: Role, instructions: int) -> None:
        """Charges the role for its part in one use of a slot."""
        issuing = interleaved_cycles(Counter({INSTRUCTIONS: instructions}), self._machine)
        self._state.at[role, "warps"] += issuing + self._machine.wait_cycles
        self._state.busy[INSTRUCTIONS] += instructions * role.groups

    def _run_branch(self, branch: Op) -> None:
        """Runs the likelier side, and moves the clocks towards where the other would leave them, by its odds."""
        likely, unlikely = branch.blocks
        odds = self._odds.get(branch)
        if odds is None:  # the side with more to do is taken to run
            odds = float(_size(likely) >= _size(unlikely))
        if odds < 0.5:
            likely, unlikely, odds = unlikely, likely, 1 - odds
        other = None
        if odds < _SURE:
            before = self._state.copy()
            self._run_block(unlikely)
            other, self._state = self._state, before
        self._run_block(likely)
        self._hand_on(branch.results, likely.yields)
        if other:
            at, busy = self._state.at, self._state.busy
            at.update({clock: odds * at[clock] + (1 - odds) * other.at[clock] for clock in (*at, *other.at)})
            busy.update({unit: odds * busy[unit] + (1 - odds) * other.busy[unit] for unit in UNITS})

    def _run_loop(self, loop: Op) -> None:
        """Runs a few steps of a loop, and moves everything on as if all the steps had the pace of the last ones."""
        trips, carried = self._trips.get(loop, TYPICAL_TRIPS), loop.body.params[1:]
        self._hand_on(carried, loop.args[2:])
        if not trips:
            self._hand_on(loop.results, carried)
            return
        channels = {op.attrs["channel"] for op in loop.walk() if op.kind == "transfer"}
        levels = _levels_within(loop)
        is_innermost = levels == 0
        if is_innermost:  # its fullest ring must go round once, and then again
            measured = max([_SETTLING, *(channel.depth for channel in channels)])
            settling = measured + 1
        else:  # each level of a nest multiplies the model's work
            settling, measured = (1, 1) if levels == 1 else (0, 1)
        settling = min(settling, math.ceil(trips) // 2)
        measured = min(measured, math.ceil(trips) - settling)

        before = self._state.copy()
        slowest, busiest = self._steps(loop.body, settling, measured)
        state, run = self._state, settling + measured
        period = overlapped(slowest, busiest, _SHARPNESS) if is_innermost else max(slowest, busiest)
        delay = trips * period - run * slowest
        for clock, time in state.at.items():
            if time != before.at[clock]:
                state.at[clock] += delay
        for unit, cycles in state.busy.items():
            state.busy[unit] += (cycles - before.busy[unit]) * (trips / run - 1)
        for (channel, role), times in state.freed.items():
            if channel in channels:
                state.freed[channel, role] = deque(time + delay for time in times)
        for result, param in zip(loop.results, carried):
            self._ready[result] = self._ready[param] + delay if self._ready[param] else 0

    def _hand_on(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """Makes each target ready when its source is."""
        self._ready.update({target: self._ready.get(viewed(source), 0) for target, source in zip(targets, sources)})


def _size(block: Block) -> int:
    """The elements of all the tiles that the block makes."""
    return sum(value.size for op in block.walk() for value in op.results)


def _levels_within(loop: Op) -> int:
    """How deep the nest of loops in this one's body is."""
    nests = [(op, *around) for op, around in nesting(loop.body) if op.kind == "for"]
    return max((sum(1 for op in nest if op.kind == "for") for nest in nests), default=0)


def _spills_by_op(program: Program, shares: Mapping[Role, int], machine: GpuFigures) -> dict[Op, float]:
    """The ops to which ptxas is expected to add spills, each with the number for each of its instructions."""
    found: dict[Op, float] = {}
    for role, spills in expected_spills(program, shares, machine).items():
        if spills:
            spared = unspilled_ops(program, role, shares[role])
            found.update({op: spills for op in program.body.walk() if op.role is role and op not in spared})
    return found


def _ops_in_step(program: Program) -> set[Op]:
    """The ops of the loops in which a role's warp groups cannot drift apart, since they pool their tiles."""
    found: set[Op] = set()
    for loop in program.find("for"):
        if not any("lags" in op.attrs for op in loop.body.ops):
            channels = [op.attrs["channel"] for op in loop.body.ops if op.kind == "transfer"]
            roles = {channel.producer for channel in channels if channel.producer in channel.consumers}
            found.update(op for op in loop.walk() if op.role in roles)
    return found
