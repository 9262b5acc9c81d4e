"""Hopper's part of the timed simulator: how long a warp group takes over its ops, and a GPU over a launch.

`demands.py` says what each op asks of each unit. ptxas interleaves neighbouring ops, so they are timed together, in
stretches. A stretch ends where the warp group meets another, or hands work to the matrix unit or to TMA.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.layouts import Registers
from raddle.ir.roles import Role
from raddle.ir.types import cdiv
from raddle.machines import Machine
from raddle.passes.schedule import Schedule
from raddle.simulate.counting import count_items
from raddle.simulate.sequential import Steps
from raddle.targets.nvidia.demands import (
    INSTRUCTIONS,
    L2,
    MATRIX_UNIT,
    MULTICAST,
    SHARED_MEMORY,
    SPECIAL_UNIT,
    UNITS,
    demands,
    fold_coordinates,
    lone_cycles,
    product_cycles,
    signal_cycles,
    waits_for_l2,
    wgmma_count,
)
from raddle.targets.nvidia.mma import slices_of
from raddle.targets.nvidia.runtime.nvrtc import Binary
from raddle.targets.nvidia.sharing import add_spills, expected_spills, resident_blocks, spills_of_build
from raddle.timing.model import Estimate, run_sample
from raddle.timing.scaling import limit_of, overlapped, scale_up
from raddle.timing.timeline import MARKED, WAITS, Mark, Track, Work, touches_tiles
from raddle.timing.tracks import Awaited, SharedState, TimedTrack, always

# These are units of the whole GPU, so no track asks for them.
_MEMORY = "memory"
_L2_CACHE = "L2 cache"
_SPOKEN = {
    INSTRUCTIONS: "the issue of instructions",
    L2: "the path from L2",
    _L2_CACHE: "L2's bandwidth",
    _MEMORY: "memory bandwidth",
}

_FEW_INSTRUCTIONS = 16  # are not worth queueing for
_BRANCH_INSTRUCTIONS = 2  # to enter a loop or a branch
_SERIALISED_WAIT = 60  # cycles from the end of a wgmma that is awaited at once to the next instruction
_OPERANDS_DELAY = 0.2  # of the time for which a product reads the scratchpad, by which it delays other accesses
_MEMORY_SHARPNESS = 8  # with which the multiprocessors' work overlaps that of device memory, as `overlapped` takes it
_L2_SHARPNESS = 12  # the same for L2
_L2_PEAK = 1.15  # times the rate above which blocks gain from sharing their loads
_TURN_SPEEDUP = 4  # a turn reaches the next warp group this many times as fast as an mbarrier's signal would


class _Built(NamedTuple):
    """What ptxas has made of the code, or is expected to."""

    spills: Mapping[Role, float]  # moves to and from memory, for each of a role's other instructions
    is_serialised: bool  # each wgmma is awaited at once


def estimate(
    program: Program, schedule: Schedule, machine: Machine, arguments: Sequence[Any], binary: Binary | None
) -> Estimate:
    """Models a launch on these arguments, whose arrays need only have a shape. It heeds the binary, if there is one."""
    if binary is None:
        shares = {role: role.registers for role in program.roles}
        built = _Built(expected_spills(program, shares, machine), is_serialised=False)
    else:
        built = _Built(spills_of_build(program, binary.spill_moves, machine), binary.is_serialised)
    persistent, dynamic = bool(schedule.persistent), bool(schedule.dynamic)
    items = count_items(program, arguments)
    run = run_sample(program, machine, arguments, items, partial(_WarpGroup, built=built))
    blocks = None
    if items and not persistent:
        blocks = min(resident_blocks(program, machine), cdiv(items, machine.multiprocessors))
    cycles, busy = scale_up(run, items, (*UNITS, MULTICAST), dynamic=dynamic, resident_blocks=blocks)

    hertz = _clock_hertz(machine, items * program.cluster, busy[MATRIX_UNIT], cycles)
    busy[_MEMORY] = _memory_seconds(program, machine, arguments, busy[L2]) * hertz
    busy[_L2_CACHE] = _l2_seconds(machine, busy[L2] - busy.pop(MULTICAST)) * hertz
    cycles = overlapped(cycles, busy[_L2_CACHE], _L2_SHARPNESS)
    cycles = max(overlapped(cycles, busy[_MEMORY], _MEMORY_SHARPNESS), *busy.values())
    utilization = {unit: time / max(cycles, 1) for unit, time in busy.items()}
    timeline = run.timeline(seconds=cycles / hertz + machine.launch_ns / 1e9)
    limit = limit_of(timeline, utilization, _SPOKEN)
    return Estimate(timeline, cycles, utilization, limit, run.guessed, program.scratchpad_bytes, run.assumed)


def _clock_hertz(machine: Machine, blocks: int, matrix_cycles: float, cycles: float) -> float:
    """The clock's rate. The power limit lowers it, by as much as the GPU's matrix units are busy."""
    occupied = min(1, blocks / machine.multiprocessors)
    most_slowing = (machine.clock_mhz - machine.busy_clock_mhz) * occupied
    return 1e6 * (machine.clock_mhz - most_slowing * matrix_cycles / max(cycles, 1))


def _l2_seconds(machine: Machine, path_cycles: float) -> float:
    """The time for which L2 is busy, if each multiprocessor asks for so many cycles of its path from there.

    L2 cannot fill all those paths at once. Its clock does not slow with the multiprocessors'.
    """
    bytes_per_second = _L2_PEAK * machine.l2_bytes_per_cycle * machine.clock_mhz * 1e6
    return path_cycles * machine.fill_bytes_per_cycle / bytes_per_second


def _memory_seconds(program: Program, machine: Machine, arguments: Sequence[Any], l2_cycles: float) -> float:
    """The time for which device memory is busy. Whatever is moved a second time is taken to hit in L2."""
    accesses = program.find("copy", "load", "gather", "store")
    arrays = {op.attrs["window"].array if "window" in op.attrs else op.attrs["array"] for op in accesses}
    array_bytes = sum(math.prod(arguments[array.index].shape) * array.dtype.itemsize for array in arrays)
    l2_bytes = l2_cycles * machine.fill_bytes_per_cycle * machine.multiprocessors
    moved: float = min(array_bytes, l2_bytes)
    return moved / machine.memory_gigabytes_per_second / 1e9


@dataclass
class _Stretch:
    """Ops that ptxas interleaves, and then perhaps a wait, a loop or a branch."""

    needs: Counter[str] = field(default_factory=Counter)  # the cycles of each unit
    accesses: float = 0  # those of the scratchpad's for which the warps must wait: not a product's, nor a copy's
    ops: list[Op] = field(default_factory=list)
    loaded: list[Value] = field(default_factory=list)  # the tiles that they use, and that may not have arrived
    carried_out: list[Op] = field(default_factory=list)  # those of the ops whose effects the simulator needs
    ending: Op | None = None  # the wait, loop or branch


class _InFlight(NamedTuple):
    """What the simulator holds in place of a tile that a load has asked for."""

    arrival: float


def _may_be_in_flight(value: Value) -> bool:
    """Whether the value is a tile in registers that comes straight from a load, or that a loop or branch carries."""
    return isinstance(value.place, Registers) and value.kind in ("load", "gather", "for", "if")


def _meets_others(op: Op) -> bool:
    """Whether the op's exact time matters to a unit, to another track or to the timeline."""
    if op.kind in ("load", "gather"):
        return waits_for_l2(op)
    return op.kind in MARKED or op.kind in ("pass_turn", "copy")


class _WarpGroup(TimedTrack):
    """The track of one warp group, or of a role that has less than a warp group."""

    def __init__(self, shared: SharedState, track: Track, arguments: Sequence[Any], built: _Built) -> None:
        super().__init__(shared, track, arguments)
        self._spills = built.spills[track.role]
        self._is_serialised = built.is_serialised
        self._copies_land = 0.0  # when the copies into the slot that it is filling will have arrived
        self._products_end: list[float] = []  # for each that it has issued, when its result can be used
        self._stretches: dict[Block, list[_Stretch]] = {}

    def block(self, block: Block, params: Sequence[Any] = ()) -> Steps:
        self.set(block.params, params)
        if block not in self._stretches:
            self._stretches[block] = self._cut_into_stretches(block)
        for stretch in self._stretches[block]:
            needs, ending = stretch.needs, stretch.ending
            if needs[INSTRUCTIONS] > _FEW_INSTRUCTIONS or MATRIX_UNIT in needs or L2 in needs:
                yield always, ending or stretch.ops[-1]  # it is about to queue for a unit
            self._run_stretch(stretch)
            if ending is None:
                continue
            if ending.blocks:
                yield from self.op(ending)
            elif ending.kind == "await":
                self._await_products(ending)
            elif ending.kind == "take_turn":
                yield from self._take_turn(ending)
            elif ending.kind == "barrier":
                yield from self.wait(ending)
            else:
                latency = signal_cycles(ending.attrs["channel"], self.machine)
                yield from self.wait_for(ending, self.awaited_on_channel(ending), latency)

    def _cut_into_stretches(self, block: Block) -> list[_Stretch]:
        """The block's ops in stretches, each of which ends where the track meets a unit or another track."""
        stretches = [_Stretch()]
        for op in block.ops:
            stretch = stretches[-1]
            if op.blocks:
                stretch.needs[INSTRUCTIONS] += _BRANCH_INSTRUCTIONS
            else:
                needs = demands(op, self.track.role, self.machine)
                fold_coordinates(needs, op)
                add_spills(needs, self._spills)
                stretch.needs.update(needs)
                if op.kind not in ("issue", "copy"):
                    stretch.accesses += needs[SHARED_MEMORY]
            if op.blocks or op.kind in WAITS:
                stretch.ending = op
                stretches.append(_Stretch())
                continue
            stretch.ops.append(op)
            stretch.loaded += filter(_may_be_in_flight, op.args)
            if _meets_others(op):
                stretch.carried_out.append(op)
                stretches.append(_Stretch())
            elif self.needs_results_of(op):
                stretch.carried_out.append(op)
        return stretches

    def _run_stretch(self, stretch: _Stretch) -> None:
        """Moves the clock over the stretch's instructions, and then carries out those of its ops that matter."""
        machine, needs, called = self.machine, stretch.needs, self.now
        arrivals = [held.arrival for held in self.all(stretch.loaded) if isinstance(held, _InFlight)]
        began = self.now = max([called, *arrivals])
        self.totals.update(needs)

        self.now += lone_cycles(needs, machine)
        if needs[INSTRUCTIONS] > _FEW_INSTRUCTIONS:
            for unit in (INSTRUCTIONS, SPECIAL_UNIT):
                self.now = max(self.now, self.shared.serve(unit, needs[unit], began))
        if stretch.accesses:
            self.now = max(self.now, self.shared.serve(SHARED_MEMORY, stretch.accesses, began))

        for op in stretch.carried_out:
            self._carry_out_after(op, needs, began)
        self.work.append(Work(stretch.ops, called, self.now))

    def _carry_out_after(self, op: Op, needs: Counter[str], began: float) -> None:
        """Carries out an op of the stretch that has these needs and that began at this time."""
        start = began if op.kind == "store" else self.now
        if op.kind in ("publish", "release"):
            self._signal(op)
        elif op.kind == "pass_turn":
            self.give((self.track, self.count("pass_turn")), self.now)
        elif op.kind == "issue":
            self._issue_product(op, needs)
        elif op.kind in ("copy", "load", "gather", "store") and touches_tiles(op):
            self._move_tile(op, needs[L2], began)
        else:
            self.carry_out(op)
        if op.kind in MARKED:
            self.mark(op, start)

    def _signal(self, op: Op) -> None:
        """Publishes or releases a slot. One that TMA fills is full only once its bytes have arrived."""
        at = max(self.now, self._copies_land) if op.kind == "publish" else self.now
        self.give(self.signal_of(op), at)
        self._copies_land = 0

    def _take_turn(self, op: Op) -> Steps:
        """Waits until the warp group before this one has passed its turn. The first group has the first turn."""
        role, group = self.track
        previous = Track(role, (group - 1) % role.groups)
        turn = self.count("take_turn")
        if group == 0:
            turn -= 1  # it follows the last group's turn of the round before
        wanted = Awaited((previous, turn), parties=1 if turn >= 0 else 0)
        return self.wait_for(op, wanted, self.machine.signal_latency / _TURN_SPEEDUP)

    def _issue_product(self, op: Op, needs: Counter[str]) -> None:
        """Queues a product for the matrix unit. The warp group goes on while the last part of it is still to do."""
        shared, machine, start = self.shared, self.machine, self.now
        cycles = product_cycles(needs, machine)
        shared.serve(INSTRUCTIONS, cycles * machine.product_issue_percent / 100, start)
        shared.serve(SHARED_MEMORY, needs[SHARED_MEMORY] * _OPERANDS_DELAY, start)
        end = shared.serve(MATRIX_UNIT, cycles, start)
        shared.units[MATRIX_UNIT].append(Mark(op, end - cycles, end))
        self._products_end.append(end + machine.product_latency)
        if self._is_serialised:
            self.now = self._products_end[-1] = end + _SERIALISED_WAIT * wgmma_count(op)
        elif "defers" in op.attrs:  # the warps go on while its last slice is multiplied
            self.now = self._products_end[-1] = end - cycles / slices_of(op)
        else:
            self.now = max(start, end - cycles * machine.product_queued_percent / 100)

    def _await_products(self, op: Op) -> None:
        """Waits until all but the op's pending products have ended."""
        began = self.now
        finished = len(self._products_end) - op.attrs["pending"]
        if finished > 0:
            self.now = max(began, self._products_end[finished - 1])
        self.mark(op, began)

    def _move_tile(self, op: Op, cycles: float, began: float) -> None:
        """Queues a tile for the path from L2. The track waits here only for a copy by plain loads."""
        end = self.shared.serve(L2, cycles, began)
        self.shared.units[L2].append(Mark(op, end - cycles, end))
        arrival = end + self.machine.copy_latency
        if self.track.role.copies_asynchronously or (op.kind == "copy" and op.attrs["channel"].is_own):
            self._copies_land = arrival
        elif op.kind == "copy":
            self.now = max(self.now, arrival)
        elif op.results:
            self.set(op.results, [_InFlight(arrival)])
