"""The timed simulator: one block's roles on the machine's units, with real scalars and no tiles.

It runs a sample of the work items, and of the steps of their loops (see `sampling.py`), and scales up. Each unit serves
requests in the order in which they come. A scalar that it cannot know, from a tile or from an array that it was not
given, is 1.
"""

import contextlib
import heapq
import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raddle.errors import Position
from raddle.ir.core import Block, Op, Program, Role
from raddle.ir.types import cdiv
from raddle.machines import Machine
from raddle.machines.hopper import RESERVED_BYTES, RESIDENT_WARPS
from raddle.simulate.sequential import Steps, count_items
from raddle.targets.nvidia.demands import demands
from raddle.timing.loops import LoopRunner, Scalars
from raddle.timing.nests import Nests
from raddle.timing.sampling import SAMPLINGS, Sampler, Sampling, TooLong
from raddle.timing.timeline import MARKED, WAITS, Lane, Mark, Timeline, Work, awaited, lanes

_SAMPLES, _SURVEYED = 16, 4096  # work items that are run, and that they are picked from, where lengths differ
_SPOKEN = {"instructions": "the issue of instructions", "L2": "the path from L2", "memory": "memory bandwidth"}
_GOLDEN = (5**0.5 - 1) / 2
_SATURATED = 0.85
_FEW = 16  # instructions, which are not worth queueing for
UNITS = ("matrix unit", "instructions", "special unit", "scratchpad", "L2")


@dataclass
class Estimate:
    timeline: Timeline
    cycles: float
    utilization: dict[str, float]
    limit: str  # the unit or the role that sets the pace
    guessed: list[Position]  # where a scalar that decides a loop or a branch was taken to be 1


class SharedUnits:
    """What the lanes share."""

    def __init__(self, program: Program, machine: Machine, items: list[int], sampler: Sampler) -> None:
        self.program, self.machine, self.items, self.sampler = program, machine, items, sampler
        self.needed = sampler.nests.needed
        self.free: defaultdict[str, float] = defaultdict(float)
        self.arrivals: defaultdict[object, list[float]] = defaultdict(list)
        self.guessed: set[Position] = set()
        self.messages: dict[object, list[Any]] = {}
        self.units: defaultdict[str, list[Mark]] = defaultdict(list)

    def serve(self, unit: str, cycles: float, at: float) -> float:
        self.free[unit] = max(self.free[unit], at) + cycles
        return self.free[unit]


class _Stretch(NamedTuple):
    """Ops that ptxas interleaves, and then perhaps a wait, a loop or a branch."""

    needs: Counter[str]
    ops: list[Op]
    acts: list[Op]  # those of the ops that the simulator has to carry out
    last: Op | None


class TimedLane(LoopRunner):
    def __init__(self, shared: SharedUnits, lane: Lane, arguments: Sequence[Any]) -> None:
        super().__init__(shared.program, arguments, shared.sampler)
        self.shared, self.lane, self.machine = shared, lane, shared.machine
        self.landing = 0.0
        self.counts: Counter[object] = Counter()
        self.products: list[float] = []
        self.marks: list[Mark] = []
        self.unsignalled: list[Mark] = []
        self.work: list[Work] = []
        self.ends: list[tuple[float, Counter[str]]] = []  # of each item
        self.plans: dict[Block, list[_Stretch]] = {}

    def plan(self, block: Block) -> list[_Stretch]:
        """Cuts the block into stretches, each of which ends where the lane meets a unit or another lane."""
        stretches = [_Stretch(Counter(), [], [], None)]
        for op in block.ops:
            stretch = stretches[-1]
            stretch.needs.update(demands(op, self.lane.role, self.machine) if not op.blocks else {"instructions": 2})
            if op.blocks or op.kind in WAITS:
                stretches[-1:] = [stretch._replace(last=op), _Stretch(Counter(), [], [], None)]
                continue
            stretch.ops.append(op)
            if op.kind in (*MARKED, "pass_turn", "copy") or (op.kind == "load" and op.result.shape):
                stretch.acts.append(op)
                stretches.append(_Stretch(Counter(), [], [], None))
            elif op.kind in ("reserve", "receive", "put", "get") or self.shared.needed.intersection(op.results):
                stretch.acts.append(op)
        return stretches

    def block(self, block: Block, params: Sequence[Any] = ()) -> Steps:
        self.set(block.params, params)
        shared = self.shared
        for needs, ops, acts, last in self.plans.get(block) or self.plans.setdefault(block, self.plan(block)):
            if needs["instructions"] > _FEW or "matrix unit" in needs or "L2" in needs:
                yield always, last or ops[-1]
            self.totals.update(needs)
            began, alone = self.now, needs["instructions"] * 100 / self.machine.lone_issue_percent
            shorter, longer = sorted((alone, needs["special unit"]))
            self.now += longer + shorter * self.machine.special_serial_percent / 100
            for unit in ("instructions", "special unit") if needs["instructions"] > _FEW else ():
                self.now = max(self.now, shared.serve(unit, needs[unit], began))
            for op in acts:
                self.act(op, needs, began)
            self.work.append(Work(ops, began, self.now))
            if last is None:
                continue
            if last.blocks:
                yield from self.op(last)
            elif last.kind == "await":
                self.act(last, needs, began)
            else:
                yield from self.wait(last)

    def op(self, op: Op) -> Steps:
        return self.items(op) if op in self.nests.item_loops else super().op(op)

    def items(self, op: Op) -> Steps:
        leads, params = self.lane.role is self.shared.program.roles[0], self.all(op.args)
        for item in self.shared.items:
            self.indices[op.attrs["site"]] = int(item)
            yield from self.block(op.body, [np.True_, np.int32(item)] if leads else params)
            params = self.all(op.body.yields)
            self.ends.append((self.now + self.totals["skipped"], self.totals.copy()))

    def mark(self, op: Op, start: float) -> None:
        """Notes that the op has lasted until now. Waits are totalled too, so that they scale with their loops."""
        self.marks.append(Mark(op, start, self.now))
        if op.kind in WAITS:
            self.totals.update({awaited(op): self.now - start})

    def scaled_stalls(self) -> dict[str, float]:
        """The share of the lane's time that it waits for each thing, with the steps that were left out."""
        causes = dict.fromkeys(awaited(mark.op) for mark in self.marks if mark.op.kind in WAITS)
        time = max(1, self.now + self.totals["skipped"])
        return {cause: self.totals[cause] / time for cause in sorted(causes, key=lambda cause: -self.totals[cause])}

    def count(self, what: object) -> int:
        self.counts[what] += 1
        return self.counts[what] - 1

    def awaited(self, op: Op) -> tuple[tuple[object, ...], int]:
        """The signal on a channel that the op waits for, and from how many lanes."""
        channel, number = op.attrs["channel"], self.get(op.args[0])
        if op.kind == "wait":
            return (channel, "publish", number), _lanes([channel.producer])
        return (channel, "release", number - channel.depth), _lanes(channel.consumers) * (number >= channel.depth)

    def wait(self, op: Op) -> Steps:
        role, group = self.lane
        key: tuple[object, ...]
        if op.kind == "take_turn":
            turn = self.count("turn") - (group == 0)
            key, parties = (role, (group - 1) % role.groups, turn), int(turn >= 0)
        elif op.kind == "barrier":
            key, parties = (op.attrs["roles"], self.count(op.attrs["roles"]), 0), _lanes(op.attrs["roles"])
            self.shared.arrivals[key].append(self.now)
        else:
            key, parties = self.awaited(op)
        times, began = self.shared.arrivals[key], self.now
        if len(times) < parties:
            yield lambda: len(times) >= parties, op
        latency = self.machine.signal_latency / (4 if op.kind == "take_turn" else 1)
        self.now = max([began + self.machine.wait_cycles, *(time + latency for time in times)])
        self.mark(op, began)

    def act(self, op: Op, needs: Counter[str], began: float) -> None:
        shared, machine, start = self.shared, self.machine, self.now
        if op.kind in ("reserve", "receive"):
            self.set(op.results, [self.count((op.kind, op.attrs["channel"]))] * len(op.results))
        elif op.kind == "put":
            shared.messages[op.args[0].source.attrs["channel"], self.get(op.args[0])] = self.all(op.args[1:])
        elif op.kind == "get":
            self.set(op.results, shared.messages[op.args[0].source.attrs["channel"], self.get(op.args[0])])
        elif op.kind in ("publish", "release"):
            key = op.attrs["channel"], op.kind, self.get(op.args[0])
            shared.arrivals[key].append(max(start, self.landing if op.kind == "publish" else 0))
            self.landing = 0
        elif op.kind == "pass_turn":
            shared.arrivals[*self.lane, self.count("pass")].append(start)
        elif op.kind == "issue":
            cycles = max(needs["matrix unit"], needs["scratchpad"]) + machine.product_gap
            shared.serve("instructions", cycles * machine.product_issue_percent / 100, start)
            end = shared.serve("matrix unit", cycles, start)
            shared.units["matrix unit"].append(Mark(op, end - cycles, end))
            self.products.append(end + machine.product_latency)
            self.now = max(start, end - cycles * machine.product_queued_percent / 100)
        elif op.kind == "await":
            self.now = max([start, *self.products[: max(0, len(self.products) - op.attrs["pending"])][-1:]])
        elif "L2" in needs and op.kind in ("copy", "load", "store") and any(x.shape for x in (*op.args, *op.results)):
            end = shared.serve("L2", needs["L2"], began)
            shared.units["L2"].append(Mark(op, end - needs["L2"], end))
            if self.lane.role.copies_asynchronously:
                self.landing = end + machine.copy_latency
            elif op.kind != "store":
                self.now = max(start, end + machine.copy_latency)
        elif op.kind == "load" and isinstance(self.arguments[op.attrs["window"].array.index], np.ndarray):
            self.set(op.results, [self.load(op)])
        elif op.kind in ("load", "reshape") and not op.result.shape and op.result in shared.needed:
            shared.guessed.add(op.position)
        else:
            self.evaluate(op)
        if op.kind in MARKED:
            self.mark(op, began if op.kind == "store" else start)


def always() -> bool:
    return True


def _lanes(roles: Sequence[Role]) -> int:
    return sum(role.groups for role in roles)


def _run_lanes(shared: SharedUnits, arguments: Sequence[Any], kind: type[TimedLane]) -> list[TimedLane]:
    """The lane that is furthest behind goes next, so that each unit sees its requests in the order of time."""
    program = shared.program
    setup = [op for op in program.body.ops if op.kind != "role"]
    every = [kind(shared, lane, arguments) for lane in lanes(program)]
    steps: list[Iterator[tuple[Callable[[], bool], Op]]] = [
        lane.block(Block(ops=setup + program.bodies[lane.lane.role].ops)) for lane in every
    ]
    ready, blocked = [(0.0, index) for index in range(len(every))], dict[int, Callable[[], bool]]()
    while ready:
        index = heapq.heappop(ready)[1]
        if step := next(steps[index], None):
            blocked[index] = step[0]
        for index in [index for index, condition in blocked.items() if condition()]:
            del blocked[index]
            heapq.heappush(ready, (every[index].now, index))
    return every


def _samples_of(program: Program, arguments: Sequence[Any], total: int) -> list[int]:
    """Work items, longest first, that are spread evenly over the lengths that the first role's loops have."""
    if not program.uneven or total <= _SAMPLES:
        return list(range(total if program.uneven else min(total, 2)))
    items = (np.arange(_SURVEYED) * _GOLDEN % 1 * total).astype(np.int32)
    loop = next(op for op in program.bodies[program.roles[0]].ops if op.kind == "while")
    survey = Scalars(program, arguments)
    survey.set(loop.body.params[1:], [items])
    steps = np.zeros(_SURVEYED)
    for op in (*program.body.ops, *loop.walk()):
        survey.evaluate(op)
        if op.kind == "for":
            steps += np.maximum(0, (survey.get(op.args[1]) - survey.get(op.args[0])) / op.attrs["step"])
    return list(items[np.argsort(-steps, kind="stable")][_SURVEYED // _SAMPLES // 2 :: _SURVEYED // _SAMPLES])


def run_samples(
    program: Program, machine: Machine, arguments: Sequence[Any], total: int, kind: type[TimedLane] = TimedLane
) -> tuple[SharedUnits, list[TimedLane]]:
    """Runs some work items, with the finest sampling that ends in time. The first runs twice, to fill the pipeline."""
    with np.errstate(all="ignore"):
        samples, nests = _samples_of(program, arguments, total), Nests(program)

        def run(sampling: Sampling) -> tuple[SharedUnits, list[TimedLane]]:
            shared = SharedUnits(program, machine, [*samples[:1], *samples], Sampler(sampling, nests))
            return shared, _run_lanes(shared, arguments, kind)

        for sampling in SAMPLINGS[:-1]:
            with contextlib.suppress(TooLong):
                return run(sampling)
        return run(SAMPLINGS[-1])


def timeline_of(shared: SharedUnits, every: list[TimedLane], seconds: float) -> Timeline:
    ran = every if shared.items else []
    timeline = Timeline(shared.program, {x.lane: x.marks for x in ran}, dict(shared.units), seconds)
    timeline.work = {x.lane: x.work for x in ran}
    timeline.unsignalled = {x.lane: x.unsignalled for x in ran}
    if shared.sampler.sampling.recalls:
        timeline.scaled_stalls = {x.lane.name: x.scaled_stalls() for x in ran}
    return timeline


def estimate(program: Program, machine: Machine, arguments: Sequence[Any], persistent: bool, dynamic: bool) -> Estimate:
    """Arrays need only have a shape."""
    total = count_items(program, arguments)
    shared, every = run_samples(program, machine, arguments, total)
    cycles, busy = scaled(every, total, persistent, dynamic) if total else (0.0, dict.fromkeys(UNITS, 0.0))
    arrays = {op.attrs["window"].array for op in program.find("copy", "load", "store")}
    stored = sum(math.prod(arguments[array.index].shape) * array.dtype.itemsize for array in arrays)
    moved = min(stored, busy["L2"] * machine.fill_bytes_per_cycle * machine.multiprocessors)
    slowing = (machine.clock_mhz - machine.busy_clock_mhz) * min(1, total * program.cluster / machine.multiprocessors)
    hertz = 1e6 * (machine.clock_mhz - slowing * busy["matrix unit"] / max(cycles, 1))
    busy["memory"] = moved / machine.memory_gigabytes_per_second / 1e9 * hertz
    cycles = max(cycles, *busy.values())
    utilization = {unit: time / max(cycles, 1) for unit, time in busy.items()}
    seconds = cycles / hertz + machine.launch_ns / 1e9
    timeline = timeline_of(shared, every, seconds)
    return Estimate(
        timeline,
        cycles,
        utilization,
        limit_of(timeline, utilization) if total else "the launch",
        sorted(shared.guessed),
    )


def scaled(
    every: list[TimedLane], total: int, persistent: bool, dynamic: bool, units: Sequence[str] = UNITS
) -> tuple[float, dict[str, float]]:
    """From the items that ran, whose first only fills the pipeline: the launch's cycles, and each unit's."""
    program, machine = every[0].shared.program, every[0].machine
    ends = [max(column) for column in zip(*([time for time, _ in x.ends] for x in every if not x.lane.role.fetches))]
    times = [after - before for before, after in itertools.pairwise(ends)]
    mean, fill, clusters = (
        statistics.mean(times),
        max(0, ends[0] - times[0]),
        machine.multiprocessors // program.cluster,
    )
    share = total / max(1, clusters)
    each = {unit: sum(x.ends[-1][1][unit] - x.ends[0][1][unit] for x in every) / len(times) for unit in units}
    rounds = share if program.uneven and (dynamic or not persistent) else math.ceil(share)
    if not persistent:  # several blocks may be resident, and hide each other's waits
        registers = program.registers if len(program.roles) > 1 else program.roles[0].need
        resident = min(
            machine.registers // (32 * program.warps * registers),
            machine.scratchpad_bytes // (program.scratchpad_bytes + RESERVED_BYTES),
            RESIDENT_WARPS // program.warps,
            cdiv(total, machine.multiprocessors),
        )
        mean, fill = (mean + fill) / max(1, resident), 0
    else:
        mean /= max(1, min(program.residents, share))
    spread = statistics.pstdev(times) * (0.5 if dynamic or not persistent else 1.5 * rounds**0.5) * (share > 1)
    cycles = fill + max(*times, rounds * max(mean, *each.values()) + spread)
    return cycles, {unit: time * share for unit, time in each.items()}


def limit_of(timeline: Timeline, utilization: dict[str, float]) -> str:
    unit = max(utilization, key=utilization.__getitem__)
    if utilization[unit] >= _SATURATED:
        return f"{_SPOKEN.get(unit, f'the {unit}')}, busy {utilization[unit]:.0%} of the time"
    stalls = timeline.stalls()
    lane = min(
        (x for x in timeline.marks if not x.role.copies_asynchronously),
        key=lambda lane: sum(stalls[lane.name].values()),
    )
    waits = stalls[lane.name]
    worst = f" and waits {next(iter(waits.values())):.0%} for {next(iter(waits))}" if waits else ""
    return f"the {lane.role.name} role, which works {1 - sum(waits.values()):.0%} of the time{worst}"
