"""Follows each slot of a channel from the role that fills it to the roles that use it.

A channel's slots are taken in turn. So a track's n-th wait on it, and its n-th release, go with the n-th acquire.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from raddle.errors import Position
from raddle.ir.channels import Buffer, Channel
from raddle.ir.core import Op, Program, Value
from raddle.timing.timeline import Mark, Timeline, Track


class Use(NamedTuple):
    """A slot, from when its producer has it until its last consumer lets it go."""

    slot: int
    start: float
    end: float
    lines: dict[Buffer, Position]  # that fill each buffer


class Slots:
    """The uses of the channels' slots in one timeline."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._lines = _filling_lines(timeline.program)
        # For the n-th use of each channel, the mark of each track that takes part in it.
        self._acquires: defaultdict[tuple[Channel, int], list[Mark]] = defaultdict(list)
        self._releases: defaultdict[tuple[Channel, int], list[Mark]] = defaultdict(list)
        for marks in itertools.chain(timeline.marks.values(), timeline.unsignalled.values()):
            for mark, number in _numbered(marks):
                if mark.op.kind == "acquire":
                    self._acquires[mark.op.attrs["channel"], number].append(mark)
                elif mark.op.kind == "release":
                    self._releases[mark.op.attrs["channel"], number].append(mark)

    def lines(self, op: Op) -> dict[Buffer, Position]:
        """The line that fills each buffer of the slot that this op acquires or publishes."""
        return self._lines[op]

    def with_fillers(self, track: Track) -> Iterator[tuple[Mark, Op | None]]:
        """The track's marks. One that waits for a slot comes with the op that acquires that slot to fill it."""
        for mark, number in _numbered(self._timeline.marks[track]):
            acquires = None
            if mark.op.kind in ("acquire", "wait"):
                acquires = self._acquires.get((mark.op.attrs["channel"], number))
            yield mark, acquires[0].op if acquires else None

    def uses(self) -> Iterator[Use]:
        """Each use of a slot that both begins and ends within the timeline."""
        for (channel, number), acquires in self._acquires.items():
            releases = self._releases.get((channel, number))
            if releases:
                start = min(mark.end for mark in acquires)
                end = max(mark.end for mark in releases)
                yield Use(number % channel.depth, start, end, self.lines(acquires[0].op))


def _numbered(marks: list[Mark]) -> Iterator[tuple[Mark, int]]:
    """Each mark, with how many of its kind have come before it on its channel."""
    counts: Counter[tuple[Channel | None, str]] = Counter()
    for mark in marks:
        key = mark.op.attrs.get("channel"), mark.op.kind
        yield mark, counts[key]
        counts[key] += 1


def _filling_lines(program: Program) -> dict[Op, dict[Buffer, Position]]:
    """For each `acquire` and `publish`: its channel's buffers, each with the line that copies or writes its tile."""
    filled_at: dict[Value, Position] = {}
    for op in program.find("copy", "write"):
        tile = op.args[1] if op.kind == "copy" else op.args[0]
        filled_at[tile] = op.position

    found = {}
    for op in program.find("acquire", "publish"):
        reserve = op.args[0].source
        tiles = reserve.results[1:]  # one for each buffer
        buffers = op.attrs["channel"].buffers
        found[op] = {buffer: filled_at.get(tile, op.position) for buffer, tile in zip(buffers, tiles)}
    return found
