"""Fixes the depth of each ring and the offset of each buffer.

It assumes that every channel exists, and that transfers and releases are in their final order.
It guarantees that the buffers and the barriers fit a resident's share of the scratchpad. Two buffers overlap only if
channels hand the bytes over from one to the other.

Every ring starts as deep as its latency asks for, and stores leave through staging bytes by the copy engine. While that
does not fit, the cheapest thing is given up; in the end the kernel is refused with an itemised bill.

    channel k, v; store o       =>      k: 2 x 32768 at 0;  v: 2 x 32768 at 65536;  staging: 2 x 16384 at 131072
"""

from collections.abc import Iterator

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

    def wanted_depth(self, channel: Channel) -> int:
        """Enough spare slots for the producer to stay ahead of its consumers."""
        producer, looped = channel.producer, channel.step_cycles > 0
        if channel.consumers == [producer]:
            return channel.least_depth
        spare = 1
        if looped:
            if producer.fetches:
                spare = cdiv(self.machine.load_latency, channel.step_cycles)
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
        yield from self._shrink_staging(slots=0, note="staging: stores go straight from registers")
        yield from self._shrink_rings(looped + tiny, spare=0)
        self.permitted.append(sharings)
        yield None

    def _shrink_rings(self, channels: list[Channel], spare: int) -> Iterator[str]:
        """Takes slots until no ring has more spare ones than this: from that with the most, or else the largest."""
        while deep := [channel for channel in channels if channel.depth > channel.least_depth + spare]:
            yield self.give_up_slot(max(deep, key=lambda channel: (channel.depth - channel.least_depth, channel.bytes)))

    def _shrink_staging(self, slots: int, note: str) -> Iterator[str]:
        """Cuts each role's buffer for stores down to so many slots, unless the schedule says how many."""
        for staging in self.stores:
            if self.schedule.staging is None and staging.buffer.slots > slots:
                staging.buffer.slots = slots
                yield note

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
