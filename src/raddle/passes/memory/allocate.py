"""Fixes the depth of each ring and the offset of each buffer.

It assumes that every channel exists, and that transfers and releases are in their final order.
It guarantees that the buffers and the barriers fit a resident's share of the scratchpad. Two buffers overlap only if
channels hand the bytes over from one to the other.

Every ring starts as deep as its latency asks for, and stores leave through staging bytes by the copy engine. While that
does not fit, the cheapest thing is given up; in the end the kernel is refused with an itemised bill. A large slot may
free more than was needed, so costly things that went before it are taken back if they then fit.

    channel k, v; store o       =>      k: 2 x 32768 at 0;  v: 2 x 32768 at 65536;  staging: 2 x 16384 at 131072
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from raddle.analysis.nesting import in_loops
from raddle.ir.channels import Channel
from raddle.ir.core import Program
from raddle.ir.facts import Fact
from raddle.ir.types import cdiv
from raddle.passes.manager import compiler_pass
from raddle.passes.memory.channels import add_buffer
from raddle.passes.memory.lifetimes import Sharing, possible_sharings
from raddle.passes.memory.scratchpad import Allocator, BufferPair, buffer_pairs
from raddle.passes.memory.staging import stage_stores, stage_sums
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_DEEPEST = 6  # slots that a ring is given for the sake of speed
_SPARE_FOR_VECTORS = 2  # more slots, since the vectors role feeds both the first of the roles and the last
_SMALL = 1024  # bytes that are not worth giving anything up for
_TINY_SLOT = 2 * _SMALL  # bytes; a ring of such slots is among the last to shrink
_BARRIER_BYTES = 8
_BARRIER_PAIR = 2 * _BARRIER_BYTES  # each slot has a full and an empty barrier


@compiler_pass(needs=[Fact.SCALARS_SENT], gives=[Fact.OFFSETS], decides=["depths", "staging"])
def allocate(program: Program, schedule: Schedule, target: Target) -> None:
    """Fits the rings, the staging buffers and the barriers into the scratchpad."""
    allocator = _DeepRings(program, schedule, target)
    allocator.size_rings()
    allocator.shrink_to_fit()
    allocator.take_back()
    allocator.pad_sums()

    schedule.staging = max((staging.buffer.slots for staging in allocator.stores), default=0)
    for staging in allocator.stores + allocator.sums:
        staging.attach()
    for sharing in allocator.sharings_in_use:
        sharing.hand_over(program)
        program.notes.append(f"overlap between {sharing.first.name} and {sharing.second.name}, which share bytes")

    offset = allocator.barriers.offset
    for channel in program.channels:
        channel.barriers = offset
        offset += _BARRIER_PAIR * channel.depth
    program.buffers = sorted((buffer for buffer in program.buffers if buffer.bytes), key=lambda buffer: buffer.offset)


class _Loss(NamedTuple):
    """Something that has been given up: a ring's slot, or the staging buffers'."""

    note: str
    resize: Callable[[int], None]
    slots: int  # that there were before


class _DeepRings(Allocator):
    """Hides latency by deep rings. Buffers share bytes only if they must, since their roles then have to wait."""

    def __init__(self, program: Program, schedule: Schedule, target: Target) -> None:
        # The system reserves some bytes for each resident. The machine's figure is what is left if there is just one.
        all_bytes = target.machine.scratchpad_bytes + target.reserved_bytes
        budget = all_bytes // program.residents - target.reserved_bytes
        super().__init__(program, schedule, target.machine, budget)
        self.stores = stage_stores(program, schedule, target.matrix)
        self.sums = stage_sums(program, target.matrix)
        self.barriers = add_buffer(program, "barriers", 0, _BARRIER_BYTES)
        # The sets of sharings that `arrange` may try, in turn. At first nothing may share, and `sacrifices` adds more.
        self.permitted: list[list[Sharing]] = [[]]
        self.sharings_in_use: list[Sharing] = []
        self._costly_losses: list[_Loss] = []  # in the order in which they were made

    def wanted_depth(self, channel: Channel) -> int:
        """Enough spare slots for the producer to stay ahead of its consumers."""
        producer, looped = channel.producer, channel.step_cycles > 0
        if channel.stays_in_role:
            return channel.least_depth
        spare = 1
        if looped:
            if producer.fetches:
                spare = cdiv(self.machine.load_latency, channel.step_cycles)
            if producer.host:  # a slot is filled again only after the next wait
                spare += 1
            spare += len(channel.consumers) - 1  # they may be a step apart
        if producer.is_less_than_a_group and not producer.fetches:
            spare += _SPARE_FOR_VECTORS
        return max(channel.least_depth + 1, min(channel.least_depth + spare, _DEEPEST))

    def sacrifices(self) -> Iterator[str | None]:
        """Gives up spare slots, staging and separate bytes, in the order that docs/schedules.md lists.

        A permission to share bytes has no note here. It gets one in the end, if it is used.
        """
        worth_shrinking = [channel for channel in self.free_channels if channel.bytes > _SMALL]
        tiny = [channel for channel in worth_shrinking if channel.bytes <= _TINY_SLOT * channel.depth]
        looped = [channel for channel in worth_shrinking if channel not in tiny and channel.step_cycles]
        once_an_item = [channel for channel in worth_shrinking if channel not in tiny and not channel.step_cycles]
        sharings = possible_sharings(self.program, [staging.lifetime() for staging in self.stores + self.sums])

        yield from self._shrink_rings(looped, spare=2)
        yield from self._shrink_staging(slots=1, note="the second staging slot for stores")
        yield from self._shrink_rings(once_an_item, spare=0)
        yield from self._shrink_rings(looped, spare=1)
        self.permitted.append([sharing for sharing in sharings if not sharing.looped])
        yield None
        in_a_loop = in_loops(self.program.body)
        if not any(staging.turns_tiles(in_a_loop) for staging in self.stores):
            yield from self._take_staging()
        yield from self._take_turned_sums()
        yield from self._take_last_spare_slots(looped + tiny)
        yield from self._take_staging()
        self._costly_losses.clear()  # none is worth more than the separate bytes that go next
        self.permitted.append(sharings)
        yield None

    def _shrink_rings(self, channels: list[Channel], spare: int) -> Iterator[str]:
        """Takes slots until no ring has more spare ones than this: from that with the most, or else the largest."""
        while deep := [channel for channel in channels if channel.depth > channel.least_depth + spare]:
            yield self.give_up_slot(max(deep, key=lambda channel: (channel.depth - channel.least_depth, channel.bytes)))

    def _shrink_staging(self, slots: int, note: str) -> Iterator[str]:
        """Cuts all the roles' buffers for stores down to so many slots, unless the schedule says how many."""
        if self.schedule.staging is None and any(staging.buffer.slots > slots for staging in self.stores):
            self._resize_staging(slots)
            yield note

    def _take_staging(self) -> Iterator[str]:
        """Has stores go straight from registers, if any are still staged."""
        for note in self._shrink_staging(slots=0, note="staging: stores go straight from registers"):
            self._costly_losses.append(_Loss(note, self._resize_staging, slots=1))
            yield note

    def _take_turned_sums(self) -> Iterator[str]:
        """Has a role's atomic adds go straight from registers, if all of them transpose their tiles."""
        for staging in self.sums:
            if staging.turns_every_tile():
                staging.buffer.slots = 0
                yield "staging: transposed atomic adds go straight from registers"

    def _resize_staging(self, slots: int) -> None:
        """Gives each role's buffer for stores so many slots."""
        for staging in self.stores:
            staging.buffer.slots = slots

    def _take_last_spare_slots(self, channels: list[Channel]) -> Iterator[str]:
        """Takes the spare slots that are left, always that which costs least for each missing byte that it frees."""

        def cost_of_a_byte(channel: Channel) -> float:
            missing = self.program.scratchpad_bytes - self.budget
            spare = channel.depth - channel.least_depth
            return self._refill_cycles(channel) / spare / min(missing, channel.bytes // channel.depth)

        while deep := [channel for channel in channels if channel.depth > channel.least_depth]:
            cheapest = min(deep, key=cost_of_a_byte)
            note = self.give_up_slot(cheapest)
            self._costly_losses.append(_Loss(note, cheapest.resize, cheapest.depth + 1))
            yield note

    def _refill_cycles(self, channel: Channel) -> float:
        """How long the consumers wait in each step, if the ring has no spare slot: from a release until it is full."""
        slot_bytes = channel.bytes / channel.depth
        if channel.producer.fetches:
            return self.machine.load_latency + slot_bytes / self.machine.fill_bytes_per_cycle
        return 2 * self.machine.signal_latency + slot_bytes / self.machine.scratchpad_bytes_per_cycle

    def take_back(self) -> None:
        """Undoes each costly loss for which there is room after all, the dearest first."""
        settled = []  # the ways to resize what must stay as it is
        for note, resize, slots in reversed(self._costly_losses):
            if resize in settled:
                continue
            resize(slots)
            self.arrange()
            if self.fits():
                self.program.notes.remove(note)
            else:
                resize(slots - 1)
                self.arrange()
                settled.append(resize)
        self.schedule.depths = {channel.name: channel.depth for channel in self.program.channels}

    def pad_sums(self) -> None:
        """Pads the rows of each role's staged atomic adds, if there are bytes left over for that."""
        for staging in self.sums:
            shared = len(self.sharings_in_use)
            staging.pad(staging.buffer.slots > 0)
            self.arrange()
            if not self.fits() or len(self.sharings_in_use) > shared:
                staging.pad(False)
                self.arrange()

    def arrange(self) -> None:
        """Uses the first permitted set of sharings that is enough, less those that it can do without."""
        for permitted in self.permitted:
            sharings = [sharing for sharing in permitted if sharing.saving > _SMALL]
            sharings.sort(key=lambda sharing: (-sharing.cost, sharing.saving))  # those best done without come first
            if self._fits_with(sharings):
                self._use_fewest_of(sharings)
                return

    def _use_fewest_of(self, sharings: list[Sharing]) -> None:
        """Drops each of these sharings in turn, if the rest are enough, and lays the buffers out with what remains."""
        needed = sharings
        for sharing in sharings:
            without = [other for other in needed if other is not sharing]
            if self._fits_with(without):
                needed = without
        self._fits_with(needed)
        self.sharings_in_use = [sharing for sharing in needed if sharing.overlaps]

    def _fits_with(self, sharings: list[Sharing]) -> bool:
        """Lays the buffers out, such that these sharings may be used, and says whether they fit."""
        shareable: set[BufferPair] = set()
        for sharing in sharings:
            shareable |= buffer_pairs(sharing.first.buffers, sharing.second.buffers)
        buffers = [buffer for buffer in self.program.buffers if buffer is not self.barriers]
        # The most aligned go first, which leaves no gaps. Among those, large ones go before any that could lie in them.
        if sharings:
            buffers.sort(key=lambda buffer: (-buffer.alignment, -buffer.bytes))
        else:
            buffers.sort(key=lambda buffer: -buffer.alignment)
        self.lay_out(buffers, shareable)

        # The barriers come last, since each sharing that is really used needs some too.
        slots = sum(channel.depth for channel in self.program.channels)
        slots += sum(sharing.channel_count for sharing in sharings if sharing.overlaps)
        self.barriers.slot_bytes = _BARRIER_PAIR * slots
        self.place(self.barriers)
        return self.fits()
