"""Fixes the ring depths, the offsets and the number of residents, where the matrix unit works in the scratchpad.

It assumes that every channel exists, and that transfers and releases are in their final order.
It guarantees that all the residents fit the scratchpad together, and that each team has its workers.

Residents overlap each other, so each is packed tight: only loads have a spare slot, and two buffers share bytes if the
channels that exist already order their uses. If not even one fits, it gives up its spare slots.

    k = copy;  h = stash (convert k);  s = stash (dot h, h);  p = stash (exp2 s)       =>      p has the bytes of h
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from raddle.ir.channels import Channel
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.facts import Fact
from raddle.ir.roles import Role
from raddle.ir.types import round_up
from raddle.machines import Machine
from raddle.passes.manager import compiler_pass
from raddle.passes.memory.scratchpad import Allocator, BufferPair, OverBudget, buffer_pairs
from raddle.passes.schedule import Schedule
from raddle.targets.chips.costs import best_residents
from raddle.targets.chips.instructions import chip_of, cores_of, most_teams
from raddle.targets.target import Target


@compiler_pass(needs=[Fact.SCALARS_SENT], gives=[Fact.OFFSETS], decides=["depths", "residents"])
def pack(program: Program, schedule: Schedule, target: Target) -> None:
    """Lays out one resident's buffers, chooses how many residents to have, and shares the workers among them."""
    machine = target.machine
    program.residents = schedule.residents or 1
    allocator = _TightPacking(program, schedule, machine)
    allocator.size_rings()
    most = min(machine.most_residents, most_teams(machine) // len(program.computing_roles))
    if program.residents > most:
        message = f"{machine.name} can keep {most} such work items in flight, not {schedule.residents}"
        raise OverBudget(message, program.position)
    allocator.shrink_to_fit()

    program.most_residents = min(most, allocator.room // max(1, program.scratchpad_bytes))
    if not schedule.residents:
        schedule.residents = best_residents(program, machine, program.most_residents)
    program.residents = schedule.residents
    program.port_bytes = allocator.port_bytes
    program.buffers.sort(key=lambda buffer: buffer.offset)

    for team in program.computing_roles:
        team.warps = most_teams(machine) // program.residents // len(program.computing_roles) * cores_of(machine)
    for previous, role in itertools.pairwise(program.roles):
        role.first_warp = previous.first_warp + previous.warps


class _TightPacking(Allocator):
    """Keeps a resident small, so that many fit. Buffers share bytes wherever that costs no further wait."""

    def __init__(self, program: Program, schedule: Schedule, machine: Machine) -> None:
        # Residents lie one after another, and each must start where any of its buffers may.
        self.granule = max((buffer.alignment for buffer in program.buffers), default=1)
        self.port_bytes = round_up(_reserved_bytes(program, machine), self.granule)
        self.room = machine.scratchpad_bytes - self.port_bytes  # for all the residents
        super().__init__(program, schedule, machine, budget=self.room // program.residents)
        if machine.opposite_halves:
            self.further_rule = "the two operands of a product must also lie in opposite halves"
        self.shareable: set[BufferPair] = set()

    def size_rings(self) -> None:
        """Also finds the buffers that may share bytes, which depends on the depths that rings start with."""
        super().size_rings()
        if self.schedule.pack:
            channels = _lone_stashes(self.program)
            for block in self.program.body.blocks():
                for a, b in _TurnTaking(channels).pairs_in(block):
                    self.shareable |= buffer_pairs(a.buffers, b.buffers)

    def wanted_depth(self, channel: Channel) -> int:
        """With overlap, loads and work items have a spare slot. Unless it is packed, so has all that crosses roles."""
        crosses_roles = not channel.stays_in_role
        runs_ahead = channel.fetched or channel.announces_items or (crosses_roles and not self.schedule.pack)
        if self.schedule.overlap and runs_ahead:
            return channel.least_depth + 1
        return channel.least_depth

    def arrange(self) -> None:
        """Those that must lie in one half go first, and otherwise the largest."""
        buffers = sorted(self.program.buffers, key=lambda buffer: (buffer.half is None, -buffer.bytes))
        self.lay_out(buffers, self.shareable)

    def sacrifices(self) -> Iterator[str]:
        """Spare slots go, largest first: those outside loops, then those inside, and last that of the work items."""

        def dispensability(channel: Channel) -> tuple[bool, bool, int]:
            return not channel.announces_items, not channel.step_cycles, channel.bytes

        while deep := [channel for channel in self.free_channels if channel.depth > channel.least_depth]:
            yield self.give_up_slot(max(deep, key=dispensability))


def _reserved_bytes(program: Program, machine: Machine) -> int:
    """The bytes at the scratchpad's end that are the port's. Lanes that are threads need theirs in any kernel."""
    chip = chip_of(machine)
    if program.find("dot") or (chip and chip.lanes_are_threads):
        return chip.reserved_bytes if chip else machine.port_bytes
    return 0


def _lone_stashes(program: Program) -> set[Channel]:
    """The channels that have one slot, which just one stash fills. Only these are candidates for sharing bytes."""
    stashes = Counter(op.attrs["channel"] for op in program.find("transfer") if op.body.ops[0].kind == "write")
    return {channel for channel, count in stashes.items() if count == 1 and channel.depth == 1}


Clock = dict[Role | None, int]  # for each role, the time up to which its ops are known to be done


class _TurnTaking:
    """Finds which channels of a block take turns already, so that they could share bytes without a new wait.

    It runs through the block with a vector clock for each role. A role learns what another has done when it reads a
    tile from it. Two channels clash if one is filled before its producer knows that the other's readers are done.
    The verifier checks the outcome with clocks of its own.
    """

    def __init__(self, channels: set[Channel]) -> None:
        self.channels = channels
        self.clocks: defaultdict[Role | None, Clock] = defaultdict(dict)
        self.published: dict[Value, Clock] = {}  # for each transferred tile, what its producer knew
        self.holders: dict[Channel, int] = {}  # for each channel filled so far, the consumers yet to release it
        self.last_uses: defaultdict[Channel, Clock] = defaultdict(dict)  # when each consumer was last done with it
        self.clashes: set[frozenset[Channel]] = set()

    def pairs_in(self, block: Block) -> list[tuple[Channel, Channel]]:
        """The pairs of the block's channels that never clash. It runs twice, as a loop or the next item would."""
        for time, op in enumerate(block.ops + block.ops, start=1):
            if op.kind == "release":
                self._release(op)
                continue
            for role in {inner.role for inner in op.walk()}:
                self.clocks[role][role] = time
            if op.kind == "read":
                self._read(op)
            elif op.kind == "transfer":
                self._fill(op)
        return [pair for pair in itertools.combinations(self.holders, 2) if frozenset(pair) not in self.clashes]

    def _release(self, release: Op) -> None:
        """Notes when a consumer was done with a slot."""
        channel, role = release.attrs["channel"], release.role
        if channel in self.holders:
            self.holders[channel] -= 1
            self.last_uses[channel][role] = self.clocks[role].get(role, 0)

    def _read(self, read: Op) -> None:
        """Lets the reader learn all that the tile's producer knew."""
        clock = self.clocks[read.role]
        for role, time in self.published.get(read.args[0], {}).items():
            clock[role] = max(time, clock.get(role, 0))

    def _fill(self, transfer: Op) -> None:
        """Publishes the producer's clock, and notes a clash with each channel that may still be in use."""
        channel = transfer.attrs["channel"]
        known = self.clocks[channel.producer]
        self.published.update(dict.fromkeys(transfer.results, known.copy()))
        if channel not in self.channels:
            return
        for other, holders in self.holders.items():
            known_done = all(known.get(role, 0) >= time for role, time in self.last_uses[other].items())
            if holders or not known_done:
                self.clashes.add(frozenset((channel, other)))
        self.holders[channel] = len(channel.consumers)
