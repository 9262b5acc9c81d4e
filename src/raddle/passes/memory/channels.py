"""Gives each tile in the scratchpad a channel.

The program is still one sequence: a `transfer` stands for the producer filling a slot and the consumers waiting for it.
Tiles that are needed together share a slot, and transfers that are never held at once share a ring.

    x = load@loader a[..]               slot, x = transfer
    ..                                      copy@loader a[..]
    issue@math x, ..            =>      issue@math x, ..
    await@math ..                       await@math ..
                                        release@math slot
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from raddle.analysis.flow import ancestors, dependents
from raddle.analysis.statements import sunk, tree
from raddle.analysis.values import viewed
from raddle.errors import Position
from raddle.ir.build import Builder
from raddle.ir.core import Block, Buffer, Channel, Op, Program, Role, Value
from raddle.ir.facts import Fact
from raddle.ir.types import int32, round_up
from raddle.passes.cost import matrix_cycles
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_LARGEST_BUNDLE = 48 * 1024  # bytes; a larger slot would leave its ring too few
_LARGEST_RIDER = 1024
_LARGEST_STASHES = 16 * 1024  # the earlier ones wait in registers for the last


@dataclass
class _Slot:
    fills: list[Op]  # loads, or stashes
    first: int  # the index of the op before which they are transferred
    users: list[tuple[int, Op]]  # each with the index of the op that it is, or is inside

    def by(self, role: Role) -> list[tuple[int, Op]]:
        return [(index, user) for index, user in self.users if user.role is role]


@compiler_pass(needs=[Fact.PLACES, Fact.ITEM_ORDER], gives=[Fact.CHANNELS])
def add_channels(program: Program, schedule: Schedule, target: Target) -> None:
    rings: defaultdict[object, list[Channel]] = defaultdict(list)

    def free_channel(slot: _Slot, held: set[tuple[Channel, Role]], step_cycles: int) -> Channel:
        def source(op: Op) -> object:
            array = op.attrs["window"].array if op.kind == "load" else None
            return array, op.result.place, op.role, op.attrs.get("multicast")

        consumers = [role for role in program.roles if slot.by(role)]
        alike, busy = rings[step_cycles > 0, *consumers, *map(source, slot.fills)], {channel for channel, _ in held}
        if busy.issuperset(alike) or (schedule.pack and slot.fills[0].kind == "stash"):  # those share bytes instead
            alike.append(_new_channel(program, slot.fills, consumers))
            alike[-1].step_cycles = step_cycles
            return alike[-1]
        return next(channel for channel in alike if channel not in busy)

    def visit(block: Block, held: set[tuple[Channel, Role]], step_cycles: int) -> None:
        _early_first(block)
        slots, old = _slots(block), block.ops
        slots = _shared(block, slots) if target.bundles_tiles else slots
        ending: defaultdict[int, list[Op]] = defaultdict(list)
        starting, fills = defaultdict(list), {op for slot in slots for op in slot.fills}
        for slot in slots:
            starting[slot.first].append(slot)
        block.ops = []
        for index, op in enumerate(old):
            for slot in starting[index]:
                channel = free_channel(slot, held, step_cycles)
                block.ops.append(transfer := _transfer(slot, channel))
                for role in channel.consumers:
                    held = held | {(channel, role)}
                    release = Builder([], transfer.position, role).op("release", transfer.results, channel=channel)
                    if channel.producer.copies_need_fence and any(user.kind == "read" for _, user in slot.by(role)):
                        release.attrs["fenced"] = True  # the copy engine is the next to write here
                    ending[max(at for at, _ in slot.by(role))].append(release)
            if op not in fills:
                block.ops.append(op)
            for inner in op.blocks:
                visit(
                    inner,
                    held,
                    max(1, round(matrix_cycles(inner, target.machine))) if op.kind == "for" else step_cycles,
                )
            for release in ending[index]:
                block.ops.append(release)
                held = held - {(release.attrs["channel"], release.role)}

    visit(program.items.body, set(), 0)


def _early_first(block: Block) -> None:
    """Addresses and the work on vectors, so that a later load or vector can share an earlier one's slot."""
    minor = {op for op in block.ops if op.role and op.role.minor and not op.role.fetches}
    needed = ancestors(block, (arg for op in block.ops if op.kind == "load" or op in minor for arg in op.args))
    first, members = dict[Op, None](), set(block.ops)
    for op in block.ops:
        plain = not op.role and not op.blocks and needed.intersection(op.results)
        if (plain or op in minor) and all(arg.op in first or arg.op not in members for arg in op.args):
            first[op] = None
    block.ops = [*first, *(op for op in block.ops if op not in first)]


def _slots(block: Block) -> list[_Slot]:
    slots = {
        op.result: _Slot([op], index if op.kind == "stash" else len(block.ops), [])
        for index, op in enumerate(block.ops)
        if op.kind in ("load", "stash") and op.result.in_scratchpad
    }
    sinks = {inner: index for index, op in enumerate(block.ops) for inner in _statement(op)}
    for index, op in enumerate(block.ops):
        for user in op.walk():
            for slot in (slots[viewed(arg)] for arg in user.args if viewed(arg) in slots):
                slot.first = min(slot.first, index)
                slot.users += [(sinks.get(op, index), user)] * (user.kind not in ("transpose", "slice"))
    return list(slots.values())


def _statement(op: Op) -> list[Op]:
    """The ops that really happen only at this one."""
    tile = sunk(op)
    return tree(tile) if tile else []


def _shared(block: Block, slots: list[_Slot]) -> list[_Slot]:
    # A run of ops lasts until something uses a product's result, or a loop or branch comes.
    results, runs = dependents(block, (op.result for op in block.ops if op.kind == "collect")), [0]
    for op in block.ops:
        runs.append(runs[-1] + bool(op.blocks or results.intersection(op.results)))
    together = _merged(block, slots, range(len(block.ops)), limit=math.inf)
    return _bundled(_with_riders(block, _merged(block, together, runs, limit=_LARGEST_BUNDLE)))


def _with_riders(block: Block, slots: list[_Slot]) -> list[_Slot]:
    """A short vector comes in the slot of a larger load, if the same roles hold that whenever they need the vector."""

    def span(slot: _Slot) -> range:
        return range(slot.first, max(at for at, _ in slot.users) + 1)

    def carries(host: _Slot, rider: _Slot) -> bool:
        alike = [(x.fills[0].role, {user.role for _, user in x.users}) for x in (host, rider)]
        addressed = not any(arg.op in block.ops[host.first :] for op in rider.fills for arg in op.args)
        return alike[0] == alike[1] and addressed and all(at in span(host) for at in span(rider))

    loads = [slot for slot in slots if slot.fills[0].kind == "load"]
    riders = [slot for slot in loads if sum(op.result.scratch.bytes for op in slot.fills) <= _LARGEST_RIDER]
    for rider in riders:
        if host := next((slot for slot in loads if slot not in riders and carries(slot, rider)), None):
            host.fills += rider.fills
            host.users += rider.users
            slots = [slot for slot in slots if slot is not rider]
    return slots


def _bundled(slots: list[_Slot]) -> list[_Slot]:
    """Joins the stashes that one role makes for the same others, if the last is made before any is used.

    Vectors are so small that they join whoever they are for.
    """
    found: list[_Slot] = []
    latest: dict[object, _Slot] = {}
    for slot in slots:
        fill, readers = slot.fills[0], frozenset(user.role for _, user in slot.users)
        key = fill.role, None if fill.role and fill.role.minor else readers
        sent = fill.kind == "stash" and fill.role not in readers
        other = latest.get(key) if sent else None
        size = sum(op.result.scratch.bytes for op in (*other.fills, fill)) if other else 0
        if other and slot.first < min(at for at, _ in other.users) and size <= _LARGEST_STASHES:
            other.fills.append(fill)
            other.users += slot.users
            other.first = slot.first
        else:
            found.append(slot)
            latest |= {key: slot} if sent else {}
    return found


def _merged(block: Block, slots: Iterable[_Slot], times: Sequence[int], limit: float) -> list[_Slot]:
    """Joins the loads that one role does for the same others, if they are first and last used at the same times."""

    def fit(a: _Slot, b: _Slot) -> bool:
        fills, later = [*a.fills, *b.fills], block.ops[min(a.first, b.first) :]
        addressed = not any(arg.op in later for op in fills for arg in op.args)
        return addressed and sum(op.result.scratch.bytes for op in fills) <= limit

    found: list[_Slot] = []
    latest: dict[object, _Slot] = {}
    for slot in slots:
        used = [times[index] for index, _ in slot.users]
        key = slot.fills[0].role, frozenset(user.role for _, user in slot.users), min(used), max(used)
        other = latest.get(key) if slot.fills[0].kind == "load" else None
        if other and fit(other, slot):
            other.fills += slot.fills
            other.users += slot.users
            other.first = min(other.first, slot.first)
        else:
            found.append(slot)
            latest |= {key: slot} if slot.fills[0].kind == "load" else {}
    return found


def _new_channel(program: Program, fills: list[Op], consumers: list[Role]) -> Channel:
    tiles = [(op.attrs["window"].array.name if op.kind == "load" else op.result.name, op.result) for op in fills]
    assert fills[0].role is not None
    channel = add_channel(program, fills[0].role, consumers, tiles, fills[0].position)
    channel.fetched = fills[0].kind == "load"
    channel.multicast = any(op.attrs.get("multicast") for op in fills)
    return channel


def add_channel(
    program: Program, producer: Role, consumers: list[Role], tiles: list[tuple[str, Value]], position: Position
) -> Channel:
    """A ring whose slots hold such tiles, in buffers of these names."""
    buffers = [
        add_buffer(program, name or "tile", round_up(x.scratch.bytes, x.scratch.alignment), x.scratch.alignment)
        for name, x in tiles
    ]
    for buffer, (_, tile) in zip(buffers, tiles):
        buffer.half = tile.scratch.half
    program.channels.append(Channel("+".join(b.name for b in buffers), producer, consumers, buffers, position))
    return program.channels[-1]


def add_buffer(program: Program, name: str, slot_bytes: int, alignment: int) -> Buffer:
    count = sum(buffer.name.partition(".")[0] == name for buffer in program.buffers)
    program.buffers.append(Buffer(f"{name}.{count}" if count else name, slot_bytes, alignment))
    return program.buffers[-1]


def open_transfer(channel: Channel, tiles: list[Value], position: Position) -> tuple[Op, Builder]:
    """A transfer that gives these tiles, and a builder of the producer's part."""
    results = [Value(int32, name="slot"), *tiles]
    transfer = Op("transfer", [], results, position, {"channel": channel}, [Block([x.like() for x in results])])
    return transfer, Builder(transfer.body.ops, position, channel.producer)


def _transfer(slot: _Slot, channel: Channel) -> Op:
    transfer, build = open_transfer(channel, [op.result for op in slot.fills], slot.fills[0].position)
    number, *tiles = transfer.body.params
    for op, tile in zip(slot.fills, tiles):
        build.position = op.position
        if op.kind == "load":
            build.op("copy", [number, tile, *op.args], **op.attrs).attrs["channel"] = channel
        else:
            build.op("write", [tile, *op.args])
    if not channel.producer.copies_need_fence and any(user.kind == "issue" for _, user in slot.users):
        build.op("fence")
    return transfer
