"""Gives each tile in the scratchpad a channel.

It assumes that each tile has a role and a place, and that loads know whether they are multicast.
It guarantees that each load into the scratchpad, and each stash, has become a `transfer`. Each role that reads the slot
releases it after its last use.

The program is still one sequence: a `transfer` stands for the producer filling a slot and the consumers waiting for it.
Tiles that are needed together share a slot, and transfers that are never held at once share a ring.

    x = load@loader a[..]               slot, x = transfer
    ..                                      copy@loader a[..]
    issue@math x, ..            =>      issue@math x, ..
    await@math ..                       await@math ..
                                        release@math slot
"""

from collections import defaultdict
from collections.abc import Set
from typing import NamedTuple

from raddle.analysis.flow import ancestors
from raddle.errors import Position
from raddle.ir.build import Builder
from raddle.ir.channels import Buffer, Channel
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.facts import Fact
from raddle.ir.roles import Role
from raddle.ir.types import int32, round_up
from raddle.passes.cost import matrix_cycles
from raddle.passes.manager import compiler_pass
from raddle.passes.memory.slots import Slot, bundled, find_slots
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target


@compiler_pass(needs=[Fact.PLACES, Fact.ITEM_ORDER], gives=[Fact.CHANNELS])
def add_channels(program: Program, schedule: Schedule, target: Target) -> None:
    """Puts transfers and releases in every block, and makes the channels for them."""
    _Channeller(program, schedule, target).rewrite(program.items.body, held_outside=set(), step_cycles=0)


class _Hold(NamedTuple):
    """A consumer has a slot of this channel, which it has yet to release."""

    channel: Channel
    role: Role | None


class _Channeller:
    """Goes through the program in order, and remembers the rings that it has made so that it can use them again."""

    def __init__(self, program: Program, schedule: Schedule, target: Target) -> None:
        self.program = program
        self.schedule = schedule
        self.target = target
        self.rings: defaultdict[object, list[Channel]] = defaultdict(list)  # by what they can carry, and for whom

    def rewrite(self, block: Block, held_outside: Set[_Hold], step_cycles: int) -> None:
        """Rewrites a block and those in it. `step_cycles` is the time of a step of the loop around it, or 0."""
        _hoist_addresses_and_vectors(block)
        slots = find_slots(block)
        if self.target.bundles_tiles:
            slots = bundled(block, slots)
        fills = {op for slot in slots for op in slot.fills}
        starting_before: defaultdict[int, list[Slot]] = defaultdict(list)
        for slot in slots:
            starting_before[slot.start].append(slot)
        releases_after: defaultdict[int, list[Op]] = defaultdict(list)

        held = set(held_outside)
        old_ops, block.ops = block.ops, []
        for index, op in enumerate(old_ops):
            for slot in starting_before[index]:
                channel = self._channel_for(slot, held, step_cycles)
                transfer = _transfer(slot, channel)
                block.ops.append(transfer)
                for role in channel.consumers:
                    held.add(_Hold(channel, role))
                    last_use = max(use.at for use in slot.uses_by(role))
                    releases_after[last_use].append(_release(slot, transfer, role))
            if op not in fills:
                block.ops.append(op)
            for inner in op.blocks:
                self.rewrite(inner, held, self._step_cycles(op) if op.kind == "for" else step_cycles)
            for release in releases_after[index]:
                block.ops.append(release)
                held.discard(_Hold(release.attrs["channel"], release.role))

    def _step_cycles(self, loop: Op) -> int:
        """The modelled time of one step. It is at least 1, since 0 says that a channel is in no loop."""
        return max(1, round(matrix_cycles(loop.body, self.target)))

    def _channel_for(self, slot: Slot, held: Set[_Hold], step_cycles: int) -> Channel:
        """A ring that carries such slots and of which nobody holds one; or else a new ring."""
        consumers = [role for role in self.program.roles if slot.uses_by(role)]
        looped = step_cycles > 0
        alike = self.rings[looped, *consumers, *map(_kind_of_fill, slot.fills)]
        if slot.is_loaded or not self.schedule.pack:  # packed stashes share bytes instead
            busy = {hold.channel for hold in held}
            for channel in alike:
                if channel not in busy:
                    if (self.schedule.unroll or 1) > 1:  # a slot lasts for one step of the loop as it was written
                        channel.step_cycles = min(channel.step_cycles, step_cycles)
                    return channel

        tiles = [(_buffer_name(op), op.result) for op in slot.fills]
        channel = add_channel(self.program, slot.producer, consumers, tiles, slot.fills[0].position)
        channel.fetched = slot.is_loaded
        channel.multicast = any(op.attrs.get("multicast") for op in slot.fills)
        channel.step_cycles = step_cycles
        alike.append(channel)
        return channel


def _kind_of_fill(op: Op) -> object:
    """Equal for two loads, or two stashes, that could use the same buffer."""
    array = op.attrs["window"].array if op.kind == "load" else None
    return array, op.result.place, op.role, op.attrs.get("multicast")


def _buffer_name(fill: Op) -> str:
    """A load's buffer is named for its array, and a stash's for its tile."""
    return fill.attrs["window"].array.name if fill.kind == "load" else fill.result.name


def _hoist_addresses_and_vectors(block: Block) -> None:
    """Moves loads' addresses and the work on vectors to the top, so that later tiles can share earlier ones' slots."""
    vector_work = {op for op in block.ops if op.role and op.role.is_less_than_a_group and not op.role.fetches}
    wanted_early = [op for op in block.ops if op.kind == "load" or op in vector_work]
    inputs = ancestors(block, (arg for op in wanted_early for arg in op.args))

    hoisted = []
    staying = set(block.ops)
    for op in block.ops:
        makes_an_input = not op.role and not op.blocks and not inputs.isdisjoint(op.results)
        if (makes_an_input or op in vector_work) and not any(arg.op in staying for arg in op.args):
            hoisted.append(op)
            staying.remove(op)
    block.ops = hoisted + [op for op in block.ops if op in staying]


def _transfer(slot: Slot, channel: Channel) -> Op:
    """The op that takes the place of a slot's loads or stashes, and gives their tiles."""
    transfer, build = open_transfer(channel, [op.result for op in slot.fills], slot.fills[0].position)
    slot_number, *tiles = transfer.body.params
    for op, tile in zip(slot.fills, tiles):
        build.position = op.position
        if op.kind == "load":
            copy = build.op("copy", [slot_number, tile, *op.args], **op.attrs)
            copy.attrs["channel"] = channel
        else:
            build.op("write", [tile, *op.args])
    # The matrix unit reads asynchronously, so it could miss what threads have written with ordinary stores.
    written_by_threads = not channel.producer.copies_asynchronously
    if written_by_threads and any(use.op.kind == "issue" for use in slot.uses):
        build.op("fence")
    return transfer


def _release(slot: Slot, transfer: Op, role: Role) -> Op:
    """The op by which one consumer gives the slot back."""
    channel = transfer.attrs["channel"]
    release = Builder([], transfer.position, role).op("release", transfer.results, channel=channel)
    if channel.producer.copies_need_fence and any(use.op.kind == "read" for use in slot.uses_by(role)):
        release.attrs["fenced"] = True  # the next copy into the slot must not overtake those reads
    return release


# For this pass, and for the later ones that add channels and buffers.


def add_channel(
    program: Program, producer: Role, consumers: list[Role], tiles: list[tuple[str, Value]], position: Position
) -> Channel:
    """Adds a ring whose slots hold such tiles, in buffers of these names, and returns it."""
    buffers = []
    for name, tile in tiles:
        layout = tile.scratch
        buffer = add_buffer(program, name or "tile", round_up(layout.bytes, layout.alignment), layout.alignment)
        buffer.half = layout.half
        buffers.append(buffer)
    channel = Channel("+".join(buffer.name for buffer in buffers), producer, consumers, buffers, position)
    program.channels.append(channel)
    return channel


def add_buffer(program: Program, name: str, slot_bytes: int, alignment: int) -> Buffer:
    """Adds a buffer and returns it. Those that ask for the same name are called `k`, `k.1`, `k.2` and so on."""
    namesakes = [buffer for buffer in program.buffers if buffer.name.partition(".")[0] == name]
    buffer = Buffer(f"{name}.{len(namesakes)}" if namesakes else name, slot_bytes, alignment)
    program.buffers.append(buffer)
    return buffer


def open_transfer(channel: Channel, tiles: list[Value], position: Position) -> tuple[Op, Builder]:
    """A transfer that gives a slot and these tiles, and a builder of the producer's part, which is empty so far."""
    results = [Value(int32, name="slot"), *tiles]
    producers_part = Block([result.like() for result in results])
    transfer = Op("transfer", [], results, position, {"channel": channel}, [producers_part])
    return transfer, Builder(producers_part.ops, position, channel.producer)
