"""Which buffers could take turns at the same bytes, and the synchronisation that lets them.

Two can if the one sequence is done with one before it starts on the other. The roles run ahead of each other, so each
reader of the one then tells the writer of the other when it is done, through a channel that carries no data.

    release@math q                      release@math q;  slot = transfer (math to storer)
    ..                          =>      ..
    store@storer o                      release@storer slot;  store@storer o
"""

import itertools
from dataclasses import dataclass, field

from raddle.analysis.nesting import nesting
from raddle.ir.build import Builder
from raddle.ir.channels import Buffer, Channel
from raddle.ir.core import Block, Op, Program
from raddle.ir.roles import Role
from raddle.passes.memory.channels import open_transfer

# Weights in a sharing's cost. Each is more than all the lesser ones can add up to.
_EVERY_STEP = 9  # the two change places in every step of a loop
_IN_A_LOOP = 3  # for each of the two that is used in a loop
_FETCHED = 1  # for each of the two that is fetched


@dataclass(eq=False)
class Lifetime:
    """The part of the sequence in which a channel's buffers, or a role's staging bytes, are in use."""

    name: str
    buffers: list[Buffer]
    ops: list[Op]  # all that start or end a use
    writer: Role
    readers: list[Role]
    enclosing: set[Op] = field(default_factory=set)  # those ops, and the loops and branches around them

    @property
    def bytes(self) -> int:
        """The size of its buffers."""
        return sum(buffer.bytes for buffer in self.buffers)

    @property
    def is_staging(self) -> bool:
        """Whether stores leave through its bytes."""
        return self.ops[0].kind == "store"

    def ops_in(self, block: Block) -> list[Op]:
        """The block's ops that are, or hold, one of its own."""
        return [op for op in block.ops if op in self.enclosing]


@dataclass
class Sharing:
    """Two lifetimes that could have the same bytes, since the first ends before the second starts."""

    block: Block  # the innermost that holds all the ops of both
    looped: bool  # they would change places in every step of a loop
    first: Lifetime
    second: Lifetime

    @property
    def saving(self) -> int:
        """The most bytes that it can save."""
        return min(self.first.bytes, self.second.bytes)

    @property
    def cost(self) -> int:
        """A rank for what is lost: a ring cannot be filled ahead. That is worse in a loop, and worst in every step."""
        cost = _EVERY_STEP if self.looped else 0
        for lifetime in (self.first, self.second):
            if any(op.kind == "for" for op in lifetime.enclosing):
                cost += _IN_A_LOOP
            if lifetime.writer.fetches:
                cost += _FETCHED
        return cost

    @property
    def overlaps(self) -> bool:
        """Whether the two really have bytes in common, as they are laid out."""
        return any(a.overlaps(b) for a in self.first.buffers for b in self.second.buffers)

    @property
    def channel_count(self) -> int:
        """How many channels, of one slot each, `hand_over` adds."""
        return len(self.first.readers) + len(self.second.readers)

    def hand_over(self, program: Program) -> None:
        """Adds the channels by which the bytes pass from the first lifetime to the second, and back."""
        ops = self.block.ops
        for reader in self.first.readers:
            first_ends = ops.index(self.first.ops_in(self.block)[-1])
            self._signal(program, reader, old=self.first, new=self.second, at=first_ends + 1)
        # They go back at the top of the block: its last run is over then, and its first run has nothing to wait for.
        for reader in self.second.readers:
            self._signal(program, reader, old=self.second, new=self.first, at=0)

    def _signal(self, program: Program, reader: Role, old: Lifetime, new: Lifetime, at: int) -> None:
        """Has a reader of `old` say, at this index, that it is done. The writer of `new` waits for that to start."""
        start = new.ops_in(self.block)[0]
        channel = Channel(f"{old.name}>{new.name}", reader, [new.writer], [], start.position)
        program.channels.append(channel)
        transfer, readers_part = open_transfer(channel, [], old.ops[-1].position)
        if old.is_staging:
            readers_part.op("drain")
        elif new.writer.copies_need_fence and not _releases_are_fenced(old):
            readers_part.op("fence")
        release = Builder([], start.position, new.writer).op("release", transfer.results, channel=channel)

        ops = self.block.ops
        ops.insert(at, transfer)
        ops.insert(ops.index(start), release)


def _releases_are_fenced(lifetime: Lifetime) -> bool:
    """Whether its readers fence as they release its slots, as they do if its own writer's copies need that."""
    return lifetime.writer.copies_need_fence


def possible_sharings(program: Program, stagings: list[Lifetime]) -> list[Sharing]:
    """Each pair of lifetimes, among the channels' and these others, of which one ends before the other starts."""
    lifetimes = stagings + _channel_lifetimes(program)
    around = dict(nesting(program.items.body))
    for lifetime in lifetimes:
        lifetime.enclosing = {outer for op in lifetime.ops for outer in (op, *around[op])}

    sharings = []
    for a, b in itertools.combinations(lifetimes, 2):
        block, looped = _innermost_block_of_both(program.items.body, a, b)
        for first, second in ((a, b), (b, a)):
            first_ends = block.ops.index(first.ops_in(block)[-1])
            second_starts = block.ops.index(second.ops_in(block)[0])
            if first_ends < second_starts:
                sharings.append(Sharing(block, looped, first, second))
    return sharings


def _channel_lifetimes(program: Program) -> list[Lifetime]:
    """Those of the channels that may share. A multicast channel's bytes are also another block's concern."""
    uses = program.find("transfer", "release")
    lifetimes = []
    for channel in program.channels:
        ops = [op for op in uses if op.attrs["channel"] is channel]
        if ops and not channel.multicast:
            lifetimes.append(Lifetime(channel.name, channel.buffers, ops, channel.producer, channel.consumers))
    return lifetimes


def _innermost_block_of_both(block: Block, a: Lifetime, b: Lifetime) -> tuple[Block, bool]:
    """The innermost block, from this one down, that holds all the ops of both, and whether it is in a loop."""
    looped = False
    while True:
        holders = {*a.ops_in(block), *b.ops_in(block)}
        if len(holders) != 1:
            return block, looped
        (holder,) = holders
        sides = [side for side in holder.blocks if a.ops_in(side) or b.ops_in(side)]
        if len(sides) > 1:
            return block, looped
        block = sides[0]
        looped = looped or holder.kind == "for"
