"""Follows each slot of a channel from the role that fills it to the roles that use it.

A channel's slots are taken in turn. So a lane's n-th wait on it, and its n-th release, go with the n-th acquire.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from raddle.errors import Position
from raddle.ir.core import Buffer, Channel, Op, Program
from raddle.timing.timeline import Mark, Timeline, Track


class Use(NamedTuple):
    """A slot, from when its producer has it until its last consumer lets it go."""

    slot: int
    start: float
    end: float
    lines: dict[Buffer, Position]  # that fill each buffer


class Slots:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._lines = timeline, _filling_lines(timeline.program)
        self._marks: defaultdict[tuple[Channel, str, int], list[Mark]] = defaultdict(list)  # one from each lane
        for marks in *timeline.marks.values(), *timeline.unsignalled.values():
            for mark, number in _numbered(marks):
                if mark.op.kind in ("acquire", "release"):
                    self._marks[mark.op.attrs["channel"], mark.op.kind, number].append(mark)

    def lines(self, op: Op) -> dict[Buffer, Position]:
        """The line that fills each buffer of the slot that this op acquires or publishes."""
        return self._lines[op]

    def with_fillers(self, lane: Track) -> Iterator[tuple[Mark, Op | None]]:
        """The lane's marks. One that waits for a slot comes with the op that acquires that slot to fill it."""
        for mark, number in _numbered(self._timeline.marks[lane]):
            waits = mark.op.kind in ("acquire", "wait")
            acquired = self._marks.get((mark.op.attrs["channel"], "acquire", number)) if waits else None
            yield mark, acquired[0].op if acquired else None

    def uses(self) -> Iterator[Use]:
        for (channel, kind, number), acquired in self._marks.items():
            if kind == "acquire" and (released := self._marks.get((channel, "release", number))):
                start, end = min(mark.end for mark in acquired), max(mark.end for mark in released)
                yield Use(number % channel.depth, start, end, self.lines(acquired[0].op))


def _numbered(marks: list[Mark]) -> Iterator[tuple[Mark, int]]:
    """Each mark, with how many of its kind have come before it on its channel."""
    counts: Counter[object] = Counter()
    for mark in marks:
        key = mark.op.attrs.get("channel"), mark.op.kind
        yield mark, counts[key]
        counts[key] += 1


def _filling_lines(program: Program) -> dict[Op, dict[Buffer, Position]]:
    """For each `acquire` and `publish`: its channel's buffers, each with the line that copies or writes its tile."""
    filled = {op.args[1] if op.kind == "copy" else op.args[0]: op.position for op in program.find("copy", "write")}
    found = {}
    for op in program.find("acquire", "publish"):
        tiles = op.args[0].source.results[1:]  # of the `reserve`, one for each buffer
        found[op] = {buffer: filled.get(tile, op.position) for buffer, tile in zip(op.attrs["channel"].buffers, tiles)}
    return found
