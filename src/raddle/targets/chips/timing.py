"""The timed simulator's roles, where the matrix unit works in the scratchpad. They do as `emit/c` has them do."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from raddle.analysis.statements import sunk, tree
from raddle.ir.core import Block, Op, Program
from raddle.machines import Machine
from raddle.simulate.sequential import Steps, count_items
from raddle.targets.chips.costs import command_cycles, worker_cycles
from raddle.timing.model import Estimate, SharedUnits, TimedLane, always, limit_of, run_samples, scaled, timeline_of
from raddle.timing.timeline import Lane, Mark, Work

UNITS = ("matrix unit", "workers", "DMA")


class _Role(TimedLane):
    def __init__(self, shared: SharedUnits, lane: Lane, arguments: Sequence[Any]) -> None:
        super().__init__(shared, lane, arguments)
        self.flying: list[tuple[Op, float]] = []  # commands, each with its end
        self.owed: list[tuple[Op, object]] = []
        self.teams = shared.program.residents * len(shared.program.math_roles)

    def block(self, block: Block, params: Sequence[Any] = ()) -> Steps:
        self.set(block.params, params)
        solo = self.lane.role.commands_units
        for op in block.ops:
            channel, tile = op.attrs.get("channel"), sunk(op)
            if op.blocks:
                yield from self.op(op)
            elif op.kind == "copy" or (tile and solo):
                yield always, op
                self.command(op)
            elif tile:
                cycles = worker_cycles(op, tile, self.machine, self.machine.workers / self.teams)
                self.work.append(Work([*reversed(tree(tile)), op], self.now, self.now + cycles))
                self.now += cycles
                self.totals.update({"workers": cycles / self.teams})
                self.act(op, Counter(), self.now - cycles)
            elif channel and channel.consumers == [channel.producer] and not solo and not op.results:
                self.unsignalled.append(Mark(op, self.now, self.now))
            elif op.kind in ("acquire", "wait", "barrier"):
                yield always, op
                if channel and not self.is_ready(op):
                    self.finish()
                yield from self.wait(op)
            elif op.kind in ("publish", "release") and self.flying:
                self.owed.append((op, (channel, op.kind, self.get(op.args[0]))))
            elif op.kind == "drain":
                self.finish()
            elif op.kind in (
                "reserve",
                "receive",
                "put",
                "get",
                "publish",
                "release",
            ) or self.shared.needed.intersection(op.results):
                self.act(op, Counter(), self.now)

    def is_ready(self, op: Op) -> bool:
        key, parties = self.awaited(op)
        times = self.shared.arrivals[key]
        return len(times) >= parties and max(times, default=0) <= self.now

    def command(self, op: Op) -> None:
        shared, unit = self.shared, "DMA" if op.kind == "copy" else "matrix unit"
        second_product = op.kind != "copy" and any(other.kind != "copy" for other, _ in self.flying)
        if second_product or len(self.flying) == shared.program.queue:
            self.finish()
        arithmetic, moves = command_cycles(op, self.machine)
        end = shared.serve(unit, arithmetic + moves, self.now)
        shared.units[unit].append(Mark(op, end - arithmetic - moves, end))
        self.totals.update({unit: arithmetic if op.kind != "copy" else moves, f"{unit} held": arithmetic + moves})
        self.flying.append((op, end + self.machine.command_latency))

    def finish(self) -> None:
        if self.flying:
            op, end = max(self.flying, key=lambda pair: pair[1])
            began, self.now = self.now, max(self.now, end)
            self.mark(Op("await", [], [], op.position), began)
        for op, key in self.owed:
            self.shared.arrivals[key].append(self.now)
            self.mark(op, self.now)
        self.flying, self.owed = [], []


def estimate(program: Program, machine: Machine, arguments: Sequence[Any], dynamic: bool) -> Estimate:
    total = count_items(program, arguments)
    shared, every = run_samples(program, machine, arguments, total, _Role)
    units = (*UNITS, "matrix unit held")
    cycles, busy = scaled(every, total, True, dynamic, units) if total else (0.0, dict.fromkeys(units, 0.0))
    utilization = {unit: busy[unit] / max(cycles, 1) for unit in UNITS}
    timeline = timeline_of(shared, every, cycles / machine.clock_mhz / 1e6)
    limit = limit_of(timeline, utilization) if total else "the launch"
    return Estimate(timeline, cycles, utilization, limit, sorted(shared.guessed))
