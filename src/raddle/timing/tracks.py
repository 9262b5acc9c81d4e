"""One track of the timed simulator, as far as all targets agree: its work items, its signals and its waits.

Each track has a clock of its own, `now`. A signal is noted with the time at which it was given. A track that waits for
it is put aside until then, and its clock moves on to that time.

A target's subclass supplies `block`, which runs ops and says how long each takes.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raddle.errors import Position
from raddle.ir.channels import Channel
from raddle.ir.core import Op, Program
from raddle.ir.roles import Role
from raddle.machines import Machine
from raddle.simulate.sequential import Steps
from raddle.timing.loops import SKIPPED, LoopRunner
from raddle.timing.sampling import Sampler
from raddle.timing.timeline import WAITS, Mark, Track, Work, awaited


class SharedState:
    """What the tracks of one block share: the machine's units, and the signals and scalars that they have sent."""

    def __init__(self, program: Program, machine: Machine, items: list[int], sampler: Sampler) -> None:
        self.program = program
        self.machine = machine
        self.items = items  # the work items to run, in order
        self.sampler = sampler
        self.arrivals: defaultdict[Hashable, list[float]] = defaultdict(list)  # when each party gave each signal
        self.messages: dict[tuple[Channel, int], list[Any]] = {}  # the scalars that were put in each use of a slot
        self.guessed: set[Position] = set()  # where a scalar that decides a loop or a branch is unknown
        self.units: defaultdict[str, list[Mark]] = defaultdict(list)  # the ops that have kept each unit busy
        self._free_at: defaultdict[str, float] = defaultdict(float)

    def serve(self, unit: str, cycles: float, at: float) -> float:
        """Queues a request that reaches the unit at this time, and returns the time at which it is done."""
        self._free_at[unit] = max(self._free_at[unit], at) + cycles
        return self._free_at[unit]


class Awaited(NamedTuple):
    """A signal, and how many tracks must give it before a wait for it ends."""

    signal: Hashable
    parties: int


class ItemEnd(NamedTuple):
    """How far a track had come when it ended a work item. Both figures include the steps that were left out."""

    time: float
    totals: Counter[str]


def always() -> bool:
    """A condition that holds. A track yields it so that any track that is behind it in time goes first."""
    return True


class TimedTrack(LoopRunner):
    """Runs one track's program, and keeps what a timeline needs to know of it."""

    def __init__(self, shared: SharedState, track: Track, arguments: Sequence[Any]) -> None:
        super().__init__(shared.program, arguments, shared.sampler)
        self.shared = shared
        self.track = track
        self.machine = shared.machine
        self.marks: list[Mark] = []
        self.unsignalled: list[Mark] = []
        self.work: list[Work] = []
        self.item_ends: list[ItemEnd] = []
        self._counts: Counter[Hashable] = Counter()

    def op(self, op: Op) -> Steps:
        if op in self.nests.item_loops:
            return self._run_items(op)
        return super().op(op)

    def _run_items(self, loop: Op) -> Steps:
        """Runs the loop over work items on the sample. The first role is given each item, and tells the others."""
        leads = self.track.role is self.shared.program.roles[0]
        params = self.all(loop.args)
        for item in self.shared.items:
            self.indices[loop.attrs["site"]] = int(item)
            if leads:
                params = [np.True_, np.int32(item)]
            yield from self.block(loop.body, params)
            params = self.all(loop.body.yields)
            self.item_ends.append(ItemEnd(self.now + self.totals[SKIPPED], self.totals.copy()))

    def count(self, event: Hashable) -> int:
        """Counts the event, and returns how often this track had met it before."""
        earlier = self._counts[event]
        self._counts[event] = earlier + 1
        return earlier

    def mark(self, op: Op, start: float) -> None:
        """Notes that the op has lasted until now. Waits are totalled too, so that they scale with their loops."""
        self.marks.append(Mark(op, start, self.now))
        if op.kind in WAITS:
            self.spend(awaited(op), self.now - start)

    def scaled_stalls(self) -> dict[str, float]:
        """The share of the track's time that it waits for each thing, with the steps that were left out."""
        causes = dict.fromkeys(awaited(mark.op) for mark in self.marks if mark.op.kind in WAITS)
        longest_first = sorted(causes, key=lambda cause: -self.totals[cause])
        whole = max(1, self.now + self.totals[SKIPPED])
        return {cause: self.totals[cause] / whole for cause in longest_first}

    def signal_of(self, op: Op) -> Hashable:
        """The signal that a `publish` or a `release` gives."""
        return op.attrs["channel"], op.kind, self.get(op.args[0])

    def give(self, signal: Hashable, at: float) -> None:
        """Notes that this track has given the signal at this time."""
        self.shared.arrivals[signal].append(at)

    def awaited_on_channel(self, op: Op) -> Awaited:
        """What a `wait` or an `acquire` waits for. A slot counts the uses of its channel here, and never wraps."""
        channel = op.attrs["channel"]
        use = self.get(op.args[0])
        if op.kind == "wait":
            return Awaited((channel, "publish", use), channel.producer.groups)
        last_use = use - channel.depth  # of the same slot
        parties = _count_tracks(channel.consumers) if last_use >= 0 else 0
        return Awaited((channel, "release", last_use), parties)

    def wait(self, op: Op) -> Steps:
        """Runs a `wait`, an `acquire` or a `barrier`."""
        if op.kind == "barrier":
            roles = op.attrs["roles"]
            wanted = Awaited((roles, self.count(roles)), _count_tracks(roles))
            self.give(wanted.signal, self.now)
        else:
            wanted = self.awaited_on_channel(op)
        return self.wait_for(op, wanted, self.machine.signal_latency)

    def wait_for(self, op: Op, wanted: Awaited, latency: float) -> Steps:
        """Stalls at the op until every party has given the signal, which then takes `latency` to get here."""
        began = self.now
        arrivals = self.shared.arrivals[wanted.signal]
        if len(arrivals) < wanted.parties:
            yield lambda: len(arrivals) >= wanted.parties, op
        self.now = max([began + self.machine.wait_cycles, *(time + latency for time in arrivals)])
        self.mark(op, began)

    def needs_results_of(self, op: Op) -> bool:
        """Whether the op counts slots, passes scalars, or computes one that decides a loop or a branch."""
        return op.kind in ("reserve", "receive", "put", "get") or not self.nests.needed.isdisjoint(op.results)

    def carry_out(self, op: Op) -> None:
        """Does what an op that never waits does to slots, signals and scalars. The clock stays where it is."""
        if op.kind in ("reserve", "receive"):
            use = self.count((op.kind, op.attrs["channel"]))
            self.set(op.results, [use] * len(op.results))  # a slot's tiles stand for its number too
        elif op.kind == "put":
            self.shared.messages[self._slot_of_message(op)] = self.all(op.args[1:])
        elif op.kind == "get":
            self.set(op.results, self.shared.messages[self._slot_of_message(op)])
        elif op.kind in ("publish", "release"):
            self.give(self.signal_of(op), self.now)
        elif op.kind == "load" and self._has_data_for(op):
            self.set(op.results, [self.load(op)])
        elif op.kind in ("load", "reshape") and not op.result.shape and op.result in self.nests.needed:
            self.shared.guessed.add(op.position)  # it comes from an array that was not given, or from a tile
        else:
            self.evaluate(op)

    def _slot_of_message(self, op: Op) -> tuple[Channel, int]:
        """The channel, and which use of it, through which a `put` or a `get` passes its scalars."""
        tile = op.args[0]
        return tile.source.attrs["channel"], self.get(tile)

    def _has_data_for(self, load: Op) -> bool:
        """Whether the model was given the elements of the array, and not only its shape."""
        return isinstance(self.arguments[load.attrs["window"].array.index], np.ndarray)


def _count_tracks(roles: Sequence[Role]) -> int:
    """How many tracks these roles have between them."""
    return sum(role.groups for role in roles)
