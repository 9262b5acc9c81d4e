"""Which of a block's tiles travel through the scratchpad, when they are used, and which of them share a slot.

Each slot costs its consumers a wait and a release. So tiles that are needed together are better off in one.

    a = load a[..];  b = load b[..];  dot a, b      =>      one slot holds both a and b
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raddle.analysis.flow import dependents
from raddle.analysis.statements import sunk, tree
from raddle.analysis.values import viewed
from raddle.ir.core import Block, Op
from raddle.ir.roles import Role

# Limits, in bytes.
_LARGEST_BUNDLE = 48 * 1024  # of loads that are used at nearly the same time; more would leave the ring too few slots
_LARGEST_COMPANION = 1024  # a short vector that shares a larger tile's slot
_LARGEST_STASHES = 16 * 1024  # that share a slot; the earlier ones wait in registers for the last


class SlotUse(NamedTuple):
    """An op that uses one of a slot's tiles."""

    at: int  # the index of the block's op in which that happens
    op: Op


@dataclass(eq=False)
class Slot:
    """Tiles that are to be transferred together. Its indices count the ops of their block."""

    fills: list[Op]  # the loads, or the stashes, that make the tiles
    start: int  # the index of the op before which they are transferred
    uses: list[SlotUse] = field(default_factory=list)

    @property
    def is_loaded(self) -> bool:
        """Whether its tiles come from arrays, and not from a role's own work."""
        return self.fills[0].kind == "load"

    @property
    def producer(self) -> Role:
        """The role that fills it."""
        role = self.fills[0].role
        assert role is not None
        return role

    @property
    def readers(self) -> frozenset[Role | None]:
        """The roles of the ops that use it."""
        return frozenset(use.op.role for use in self.uses)

    @property
    def bytes(self) -> int:
        """The size of all its tiles."""
        return sum(op.result.scratch.bytes for op in self.fills)

    @property
    def first_use(self) -> int:
        """The index of the first op that uses it."""
        return min(use.at for use in self.uses)

    @property
    def last_use(self) -> int:
        """The index of the last op that uses it."""
        return max(use.at for use in self.uses)

    def uses_by(self, role: Role) -> list[SlotUse]:
        """The uses that this role makes of it."""
        return [use for use in self.uses if use.op.role is role]

    def take_in(self, other: "Slot", start: int) -> None:
        """Adds another slot's tiles to its own. They are all transferred at `start`."""
        self.fills += other.fills
        self.uses += other.uses
        self.start = start


def find_slots(block: Block) -> list[Slot]:
    """A slot for each tile that the block itself loads or stashes in the scratchpad.

    A stash is transferred where it stands. A load is transferred just before the first op that mentions it.
    """
    slots = {}
    for index, op in enumerate(block.ops):
        if op.kind in ("load", "stash") and op.result.in_scratchpad:
            slots[op.result] = Slot([op], start=index if op.kind == "stash" else len(block.ops))

    statement_ends = _statement_ends(block)
    for index, op in enumerate(block.ops):
        for user in op.walk():
            for arg in user.args:
                slot = slots.get(viewed(arg))
                if slot is None:
                    continue
                slot.start = min(slot.start, index)
                if user.kind not in ("transpose", "slice"):  # a view reads nothing
                    slot.uses.append(SlotUse(statement_ends.get(op, index), user))
    return list(slots.values())


def _statement_ends(block: Block) -> dict[Op, int]:
    """For each op that makes a fused tile, the index of the op that ends its statement. It really runs only there."""
    ends = {}
    for index, op in enumerate(block.ops):
        tile = sunk(op)
        if tile:
            ends.update(dict.fromkeys(tree(tile), index))
    return ends


def bundled(block: Block, slots: list[Slot]) -> list[Slot]:
    """Fewer slots with the same tiles: those that are needed together are joined."""
    slots = _join_loads(block, slots, times=range(len(block.ops)), most_bytes=math.inf)
    slots = _join_loads(block, slots, times=_stretches(block), most_bytes=_LARGEST_BUNDLE)
    slots = _join_companions(block, slots)
    return _join_stashes(block, slots)


def _stretches(block: Block) -> list[int]:
    """For each op, the number of its stretch. A stretch ends at a use of a product's result, a loop or a branch."""
    from_products = dependents(block, (op.result for op in block.ops if op.kind == "collect"))
    numbers = []
    current = 0
    for op in block.ops:
        numbers.append(current)
        if op.blocks or not from_products.isdisjoint(op.results):
            current += 1
    return numbers


def _join_loads(block: Block, slots: list[Slot], times: Sequence[int], most_bytes: float) -> list[Slot]:
    """Joins the loads that one role does for the same others, if they are first and last used at the same times.

    `times` has the time of each of the block's ops, and never falls.
    """
    joined: list[Slot] = []
    latest: dict[object, Slot] = {}
    for slot in slots:
        if slot.is_loaded:
            key = slot.producer, slot.readers, times[slot.first_use], times[slot.last_use]
            earlier = latest.get(key)
            if earlier and earlier.bytes + slot.bytes <= most_bytes:
                start = min(earlier.start, slot.start)
                if _are_addressed_before(block, earlier.fills + slot.fills, start):
                    earlier.take_in(slot, start)
                    continue
            latest[key] = slot
        joined.append(slot)
    return joined


def _are_addressed_before(block: Block, loads: list[Op], index: int) -> bool:
    """Whether all the loads' indices are known before the block's op with this index."""
    later = block.ops[index:]
    return not any(arg.op in later for load in loads for arg in load.args)


def _join_companions(block: Block, slots: list[Slot]) -> list[Slot]:
    """Puts each short loaded vector in the slot of the first larger load that can take it along."""
    loads = [slot for slot in slots if slot.is_loaded]
    companions = [slot for slot in loads if slot.bytes <= _LARGEST_COMPANION]
    hosts = [slot for slot in loads if slot not in companions]
    taken = set()
    for companion in companions:
        host = next((host for host in hosts if _can_take_along(block, host, companion)), None)
        if host:
            host.take_in(companion, host.start)
            taken.add(companion)
    return [slot for slot in slots if slot not in taken]


def _can_take_along(block: Block, host: Slot, companion: Slot) -> bool:
    """Whether the same roles fill and read both, and hold the host whenever they need the companion."""
    if host.producer is not companion.producer or host.readers != companion.readers:
        return False
    if companion.start < host.start or companion.last_use > host.last_use:
        return False
    return _are_addressed_before(block, companion.fills, host.start)


def _join_stashes(block: Block, slots: list[Slot]) -> list[Slot]:
    """Joins the stashes that one role makes for the same others, if the last is made before any is mentioned.

    A role of less than a warp group makes only vectors. Those are so small that they join whoever they are for.
    """
    joined: list[Slot] = []
    latest: dict[object, Slot] = {}
    for slot in slots:
        if not slot.is_loaded and slot.producer not in slot.readers:
            key = slot.producer, None if slot.producer.is_less_than_a_group else slot.readers
            earlier = latest.get(key)
            if earlier and _can_wait(block, earlier, slot.start) and earlier.bytes + slot.bytes <= _LARGEST_STASHES:
                earlier.take_in(slot, slot.start)
                continue
            latest[key] = slot
        joined.append(slot)
    return joined


def _can_wait(block: Block, slot: Slot, until: int) -> bool:
    """Whether the slot can be transferred as late as the op with this index. Even a view needs its tile to exist."""
    tiles = {op.result for op in slot.fills}
    return until < slot.first_use and all(tiles.isdisjoint(op.reads()) for op in block.ops[slot.start : until])
