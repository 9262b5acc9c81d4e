"""Which buffers could take turns at the same bytes, and the synchronisation that lets them.

Two can if the one sequence is done with one before it starts on the other. The roles run ahead of each other, so each
reader of the one then tells the writer of the other when it is done, through a channel that carries no data.

    release@math q                      release@math q;  slot = transfer (math to storer)
    ..                          =>      ..
    store@storer o                      release@storer slot;  store@storer o
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from raddle.analysis.nesting import nesting
from raddle.ir.build import Builder
from raddle.ir.core import Block, Buffer, Channel, Op, Program, Role
from raddle.passes.memory.channels import open_transfer


@dataclass(eq=False)
class Tenant:
    """A channel's buffers, or a role's staging bytes."""

    name: str
    buffers: list[Buffer]
    ops: list[Op]  # all that start or end a use
    writer: Role
    readers: list[Role]
    within: set[Op] = field(default_factory=set)  # those ops, and the loops and branches around them

    @property
    def bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.buffers)

    def inside(self, block: Block) -> list[Op]:
        """The block's ops that are, or hold, one of these."""
        return [op for op in block.ops if op in self.within]


@dataclass
class Sharing:
    block: Block  # the innermost that holds all the ops of both
    looped: bool  # they would change places in every step of a loop
    first: Tenant
    second: Tenant

    @property
    def saving(self) -> int:
        return min(self.first.bytes, self.second.bytes)

    @property
    def cost(self) -> int:
        """Ranks what is lost: a ring can no longer be filled ahead, worse if a loop's, and most of all within that."""
        both = self.first, self.second
        in_loops = sum(any(op.kind == "for" for op in x.within) for x in both)
        return 9 * self.looped + 3 * in_loops + sum(x.writer.fetches for x in both)

    @property
    def overlaps(self) -> bool:
        return any(a.overlaps(b) for a in self.first.buffers for b in self.second.buffers)

    def hand_over(self, program: Program) -> None:
        ops = self.block.ops
        for old, new in (self.first, self.second), (self.second, self.first):
            starts = new.inside(self.block)[0]
            for reader in old.readers:
                channel = Channel(f"{old.name}>{new.name}", reader, [new.writer], [], starts.position)
                program.channels.append(channel)
                transfer, producer = open_transfer(channel, [], old.ops[-1].position)
                if old.ops[0].kind == "store":
                    producer.op("drain")
                elif (
                    not old.writer.copies_need_fence and new.writer.copies_need_fence
                ):  # otherwise the releases are fenced, or need not be
                    producer.op("fence")
                ops.insert(ops.index(old.inside(self.block)[-1]) + 1 if old is self.first else 0, transfer)
                release = Builder([], starts.position, new.writer).op("release", transfer.results, channel=channel)
                ops.insert(ops.index(starts), release)


def possible_sharings(program: Program, stagings: list[Tenant]) -> Iterator[Sharing]:
    """A multicast channel's bytes are also another block's concern, so it shares none."""
    tenants, uses = list(stagings), program.find("transfer", "release")
    for channel in program.channels:
        if (ops := [op for op in uses if op.attrs["channel"] is channel]) and not channel.multicast:
            tenants.append(Tenant(channel.name, channel.buffers, ops, channel.producer, channel.consumers))
    around_op = dict(nesting(program.items.body))
    for tenant in tenants:
        tenant.within = {outer for op in tenant.ops for outer in (op, *around_op[op])}
    for a, b in itertools.combinations(tenants, 2):
        block, looped = program.items.body, False
        while len(around := {*a.inside(block), *b.inside(block)}) == 1:
            (outer,) = around
            sides = [side for side in outer.blocks if a.inside(side) or b.inside(side)]
            if len(sides) > 1:
                break
            block, looped = sides[0], looped or outer.kind == "for"
        for first, second in (a, b), (b, a):
            if block.ops.index(first.inside(block)[-1]) < block.ops.index(second.inside(block)[0]):
                yield Sharing(block, looped, first, second)
