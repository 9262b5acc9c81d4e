"""The chips' part of the timed simulator. Its roles do as `emit/roles.py` has them do.

The control role only queues commands, for the DMA engine and the matrix unit. Its signals wait for those commands.
Through a port it gives them only once it has stopped to wait for all; with a chip's own instructions, as soon as they
are due. Any other role is a team of workers, which runs one statement at a time.
`costs.py` prices commands and statements.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from raddle.analysis.statements import sunk, tree
from raddle.ir.core import Block, Op, Program, Value
from raddle.machines import Machine
from raddle.simulate.counting import count_items
from raddle.simulate.sequential import Steps
from raddle.targets.chips.costs import DMA_ENGINE, MATRIX_UNIT, WORKERS, command_cycles, worker_cycles
from raddle.targets.chips.instructions import chip_of
from raddle.timing.model import Estimate, run_sample
from raddle.timing.scaling import limit_of, scale_up
from raddle.timing.timeline import Mark, Track, Work
from raddle.timing.tracks import SharedState, TimedTrack, always

_UNITS = (MATRIX_UNIT, WORKERS, DMA_ENGINE)
# The matrix unit also moves its tiles. That time bounds the launch's, but a report does not count it as busy.
_MATRIX_UNIT_HELD = "matrix unit held"


def estimate(program: Program, machine: Machine, arguments: Sequence[Any], dynamic: bool) -> Estimate:
    """Models a launch on these arguments. Arrays need only have a shape."""
    items = count_items(program, arguments)
    run = run_sample(program, machine, arguments, items, _ChipRole)
    cycles, busy = scale_up(run, items, (*_UNITS, _MATRIX_UNIT_HELD), dynamic=dynamic)
    utilization = {unit: busy[unit] / max(cycles, 1) for unit in _UNITS}
    timeline = run.timeline(seconds=cycles / machine.clock_mhz / 1e6)
    limit = limit_of(timeline, utilization, spoken={})
    scratchpad_bytes = program.scratchpad_bytes * program.residents + program.port_bytes  # one launch has them all
    return Estimate(timeline, cycles, utilization, limit, run.guessed, scratchpad_bytes, run.assumed)


class _Command(NamedTuple):
    """A command in flight, and when its issuer can know that it has finished."""

    op: Op
    end: float


class _OwedSignal(NamedTuple):
    """A `publish` or a `release` that waits for the commands in flight."""

    op: Op
    signal: Hashable


class _ChipRole(TimedTrack):
    """The track of the control role, or of a team of workers."""

    def __init__(self, shared: SharedState, track: Track, arguments: Sequence[Any]) -> None:
        super().__init__(shared, track, arguments)
        self._in_flight: list[_Command] = []
        self._owed: list[_OwedSignal] = []
        self._chip = chip_of(self.machine)
        self._teams = shared.program.residents * len(shared.program.computing_roles)  # that share the chip's workers

    def block(self, block: Block, params: Sequence[Any] = ()) -> Steps:
        self.set(block.params, params)
        commands_units = self.track.role.commands_units
        for op in block.ops:
            tile = sunk(op)
            if op.blocks:
                yield from self.op(op)
            elif op.kind == "copy" or (tile and commands_units):
                yield always, op
                self._command(op)
            elif tile:
                self._run_statement(op, tile)
            elif not commands_units and _signals_only_itself(op):
                self.unsignalled.append(Mark(op, self.now, self.now))
            elif op.kind in ("acquire", "wait", "barrier"):
                yield always, op
                if "channel" in op.attrs and not self._chip and not self._slot_is_ready(op):
                    self._finish_commands()  # the other role may be waiting for a signal that this one owes
                yield from self.wait(op)
            elif op.kind in ("publish", "release"):
                self._signal(op)
            elif op.kind == "drain":
                self._finish_commands()
            elif self.needs_results_of(op):
                self.carry_out(op)

    def _run_statement(self, sink: Op, tile: Value) -> None:
        """Has this team's workers run the statement that ends in `sink`, which takes this fused tile."""
        cycles = worker_cycles(sink, tile, self.machine, self.machine.workers / self._teams)
        self.work.append(Work([*reversed(tree(tile)), sink], self.now, self.now + cycles))
        self.now += cycles
        self.spend(WORKERS, cycles / self._teams)
        self.carry_out(sink)
        if sink.kind == "store":
            self.mark(sink, self.now - cycles)

    def _signal(self, op: Op) -> None:
        """Publishes or releases a slot: at once, or when the commands in flight have finished."""
        if self._in_flight and not self._chip:
            self._owed.append(_OwedSignal(op, self.signal_of(op)))
        else:
            self.give(self.signal_of(op), max([self.now, *(command.end for command in self._in_flight)]))
            self.mark(op, self.now)

    def _slot_is_ready(self, op: Op) -> bool:
        """Whether a `wait` or an `acquire` would end at once."""
        signal, parties = self.awaited_on_channel(op)
        arrivals = self.shared.arrivals[signal]
        return len(arrivals) >= parties and max(arrivals, default=0) <= self.now

    def _command(self, op: Op) -> None:
        """Queues a copy for the DMA engine, or a statement for the matrix unit. That takes one at a time."""
        is_copy = op.kind == "copy"
        matrix_unit_is_taken = not is_copy and any(other.op.kind != "copy" for other in self._in_flight)
        is_full = len(self._in_flight) == self.shared.program.queue
        if self._chip and is_full:
            self._wait_for(self._in_flight.pop(0))
        elif not self._chip and (matrix_unit_is_taken or is_full):
            self._finish_commands()

        unit = DMA_ENGINE if is_copy else MATRIX_UNIT
        arithmetic, moves = command_cycles(op, self.machine)
        overtaken = self._in_flight[:-1] if self._chip else []  # a command overlaps only the one before it
        earliest = max([self.now, *(command.end - self.machine.command_latency for command in overtaken)])
        end = self.shared.serve(unit, arithmetic + moves, earliest)
        self.shared.units[unit].append(Mark(op, end - arithmetic - moves, end))
        if is_copy:
            self.spend(DMA_ENGINE, moves)
        else:
            self.spend(MATRIX_UNIT, arithmetic)
            self.spend(_MATRIX_UNIT_HELD, arithmetic + moves)
        self._in_flight.append(_Command(op, end + self.machine.command_latency))
        if self._chip and self._chip.has_matrix_thread and not is_copy:
            self._wait_for(self._in_flight.pop())

    def _wait_for(self, command: _Command) -> None:
        """Waits until the role knows that a command has finished."""
        began = self.now
        self.now = max(began, command.end)
        self.mark(Op("await", [], [], command.op.position), began)  # the program has no op for this wait

    def _finish_commands(self) -> None:
        """Waits for every command in flight, and then gives the signals that it owes."""
        if self._in_flight:
            self._wait_for(max(self._in_flight, key=lambda command: command.end))
        for op, signal in self._owed:
            self.give(signal, self.now)
            self.mark(op, self.now)
        self._in_flight = []
        self._owed = []


def _signals_only_itself(op: Op) -> bool:
    """Whether the op is a signal or a wait on a channel whose slots one role keeps to itself."""
    channel = op.attrs.get("channel")
    return channel is not None and channel.stays_in_role and not op.results
