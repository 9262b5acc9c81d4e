"""Buffers in the scratchpad, and the channels through which roles pass them to each other."""

from __future__ import annotations

from dataclasses import dataclass

from raddle.errors import Position
from raddle.ir.roles import Role


@dataclass(eq=False)
class Buffer:
    """`slots` equal pieces of the scratchpad, one after another."""

    name: str
    slot_bytes: int
    alignment: int
    slots: int = 1
    offset: int = 0  # of the first slot, in bytes
    half: int | None = None  # of the scratchpad, in which it must lie

    @property
    def bytes(self) -> int:
        """The size of all its slots together."""
        return self.slots * self.slot_bytes

    def overlaps(self, other: Buffer) -> bool:
        """Whether the two have a byte in common."""
        return max(self.offset, other.offset) < min(self.offset + self.bytes, other.offset + other.bytes)


@dataclass(eq=False)
class Channel:
    """A ring of slots with a full and an empty barrier each. A slot holds one tile in each of the buffers, if any."""

    name: str
    producer: Role
    consumers: list[Role]
    buffers: list[Buffer]
    position: Position
    multicast: bool = False  # the blocks of a cluster fill each other's slots, so both must release them
    fetched: bool = False  # loads fill it
    is_own: bool = False  # its one consumer starts those loads itself, and does not wait for them there
    announces_items: bool = False  # it is the one by which the first role tells the others of each work item
    least_depth: int = 1  # with fewer slots, the roles would deadlock
    step_cycles: int = 0  # modelled time between uses; 0 if it is used once per work item
    barriers: int = 0  # offset of the full barriers, which the empty ones follow
    depth: int = 1  # how many slots it has

    def resize(self, depth: int) -> None:
        """Gives the ring, and each of its buffers, this many slots."""
        self.depth = depth
        for buffer in self.buffers:
            buffer.slots = depth

    @property
    def stays_in_role(self) -> bool:
        """Whether the role that fills it is the only one that reads it."""
        return self.consumers == [self.producer]

    @property
    def threads_report_copies(self) -> bool:
        """Whether its full barrier counts each of the producer's threads, once that one's copies have arrived."""
        return self.is_own or (self.fetched and self.producer.threads_report_copies)

    @property
    def bytes(self) -> int:
        """The size of all its buffers together."""
        return sum(buffer.bytes for buffer in self.buffers)
