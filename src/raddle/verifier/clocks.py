"""Vector clocks, and the record of accesses to memory by which they show a race.

An actor is anything that does things in an order of its own: an agent, which is some of a role's threads, or a stream
of copies, products or staged stores. Each counts its own time. A clock says how far each actor is known to have got, so
an event happens before whoever has a clock that has reached it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from raddle.ir.arrays import Array
from raddle.ir.channels import Buffer
from raddle.ir.core import Op
from raddle.ir.roles import Role
from raddle.verifier.findings import Fault, Finding, Party


class Threads:
    """An actor whose accesses are ordinary ones. The others are asynchronous, and any hashable key stands for them."""

    def __init__(self) -> None:
        # Under this key, a clock has how far these threads had got before some proxy fence.
        self.fenced = object()


class Clock(dict[Hashable, int]):
    """For each actor, the latest of its times that is known to have passed."""

    def join(self, other: Clock) -> None:
        """Learns all that the other clock knows."""
        known = self.get
        self.update([(actor, time) for actor, time in other.items() if known(actor, 0) < time])

    def fence(self) -> None:
        """Notes that a proxy fence follows every ordinary access that this clock knows of."""
        self.update([(actor.fenced, time) for actor, time in self.items() if isinstance(actor, Threads)])


class Event(NamedTuple):
    """An op that an actor does at one of its times."""

    actor: Hashable
    time: int
    role: Role
    op: Op
    use: object = None  # the writes of one use touch different elements, or agree
    needs_fence: bool = False  # it can overtake an ordinary access, unless a proxy fence comes between

    def precedes(self, clock: Clock) -> bool:
        """Whether it is known, to whoever has this clock, to have happened."""
        return clock.get(self.actor, 0) >= self.time

    def is_fenced(self, clock: Clock) -> bool:
        """Whether a proxy fence is known to have followed it, or it is asynchronous and so needs none."""
        return not isinstance(self.actor, Threads) or clock.get(self.actor.fenced, 0) >= self.time

    @property
    def party(self) -> Party:
        """How a finding names it."""
        return Party.of(self.role, self.op)


class Cell(NamedTuple):
    """What an access touches: a slot of a buffer, or a whole array, as one block of the cluster sees it."""

    block: int
    memory: Buffer | Array
    slot: int = 0


class Accesses:
    """Each actor's last read and last write of each cell. It adds the races that it sees to `findings`."""

    def __init__(self, buffers: list[Buffer], findings: list[Finding]) -> None:
        self._findings = findings
        self._last: defaultdict[Cell, dict[tuple[Hashable, bool], Event]] = defaultdict(dict)  # by actor and `writes`
        self._overlapping = {
            buffer: [other for other in buffers if other is not buffer and buffer.overlaps(other)] for buffer in buffers
        }
        self._sharers: dict[Cell, list[Cell]] = {}

    def add(self, cell: Cell, event: Event, clock: Clock, writes: bool) -> None:
        """Notes an access by one who has this clock, and reports each earlier one that may race with it."""
        for other in self._cells_on_the_bytes_of(cell):
            for (_, wrote), earlier in self._last[other].items():
                if not writes and not wrote:
                    continue
                if writes and wrote and earlier.use == event.use:
                    continue
                if not earlier.precedes(clock):
                    self._findings.append(Finding(_race(cell, other, writes), earlier.party, event.party))
                elif event.needs_fence and not earlier.is_fenced(clock):
                    self._findings.append(Finding("missing proxy fence", earlier.party, event.party))
        self._last[cell][event.actor, writes] = event

    def _cells_on_the_bytes_of(self, cell: Cell) -> Iterable[Cell]:
        """The cell itself, and every slot of each buffer that overlaps its own."""
        if cell not in self._sharers:
            buffers = self._overlapping[cell.memory] if isinstance(cell.memory, Buffer) else []
            others = [Cell(cell.block, buffer, slot) for buffer in buffers for slot in range(buffer.slots)]
            self._sharers[cell] = [cell, *others]
        return self._sharers[cell]


def _race(cell: Cell, other: Cell, writes: bool) -> Fault:
    """The fault of an access to `cell` that nothing orders after one to `other`."""
    if isinstance(cell.memory, Array):
        return "unordered accesses to an array"
    if other != cell:
        return "two live buffers on the same bytes"
    return "overwrite before release" if writes else "read before landing"
