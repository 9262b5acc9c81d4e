"""The bars of a timeline: what each track, unit and buffer did when, and for which lines of the source."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from raddle.errors import Position
from raddle.ir.channels import Buffer
from raddle.ir.core import Op, Program
from raddle.ir.ops import KINDS
from raddle.timing.timeline import WAITS, Timeline, Track, Work, awaited, works_on_tiles
from raddle.view.report import product_label
from raddle.view.slots import Slots

Style = Literal["work", "stall", "busy"]  # a track works or stalls; a unit or a buffer is busy


class Line(NamedTuple):
    """A line of the source, in an outline of calls."""

    position: Position
    depth: int  # 0 for the kernel's own line, 1 for that of a helper that it calls, and so on


class Job(NamedTuple):
    """All that a span says, apart from its times."""

    style: Style
    label: str
    lines: tuple[Line, ...]

    def during(self, start: float, end: float) -> "Span":
        """The span in which the job runs between these times."""
        return Span(start, end, self.style, self.label, self.lines)


class Span(NamedTuple):
    """One bar. Its times are in cycles."""

    start: float
    end: float
    style: Style
    label: str
    lines: tuple[Line, ...]

    @property
    def job(self) -> Job:
        """What it has in common with the same span in another step."""
        return Job(self.style, self.label, self.lines)


class BufferSpan(NamedTuple):
    """A time in which a buffer is in use."""

    slot: int | None  # None for all of them
    span: Span


def track_spans(timeline: Timeline) -> dict[str, list[Span]]:
    """The spans of each track and then of each unit, by name, in the order of time."""
    slots = Slots(timeline)
    found: dict[str, list[Span]] = {}
    for track in timeline.marks:
        spans = [*_work_spans(timeline.work.get(track, [])), *_wait_spans(track, slots)]
        found[track.name] = sorted(spans, key=lambda span: span.start)
    for unit, marks in timeline.units.items():
        if timeline.is_measured:
            name = f"{unit} (at most)"  # stamps cannot see inside it
        elif unit in found:
            name = f"{unit} (unit)"  # a role has the same name
        else:
            name = unit
        found[name] = [_unit_job(op, slots).during(start, end) for op, start, end in marks]
    return {name: _without_empty(spans) for name, spans in found.items() if spans}


def _without_empty(spans: list[Span]) -> list[Span]:
    """Those of the spans that take any time."""
    return [span for span in spans if span.end > span.start]


def buffer_spans(timeline: Timeline) -> dict[Buffer, list[BufferSpan]]:
    """When each buffer is in use, and which of its slots."""
    found: dict[Buffer, list[BufferSpan]] = {buffer: [] for buffer in timeline.program.buffers}
    for use in Slots(timeline).uses():
        for buffer, position in use.lines.items():
            span = Span(use.start, use.end, "busy", f"{buffer.name}, slot {use.slot}", _outline([position]))
            found[buffer].append(BufferSpan(use.slot, span))

    marks = list(itertools.chain(*timeline.marks.values()))
    for op, start, end in marks:
        if staging := op.attrs.get("staging"):
            span = Span(start, end, "busy", staging.name, _outline([op.position]))
            found[staging].append(BufferSpan(None, span))

    last = max((mark.end for mark in marks), default=0)
    for buffer in _held_throughout(timeline.program):
        found[buffer].append(BufferSpan(None, Span(0, last, "busy", buffer.name, ())))
    return found


def _held_throughout(program: Program) -> list[Buffer]:
    """The buffers that are neither a channel's nor for staging, such as the barriers."""
    in_channels = {buffer for channel in program.channels for buffer in channel.buffers}
    stagings = {op.attrs.get("staging") for op in program.find("store")}
    return [buffer for buffer in program.buffers if buffer not in in_channels and buffer not in stagings]


def _outline(positions: Iterable[Position]) -> tuple[Line, ...]:
    """The kernel's lines in the order in which they first come, each followed by the lines of the helpers it calls."""
    return tuple(_outline_of_calls([position.chain for position in positions], depth=0))


def _outline_of_calls(chains: list[tuple[Position, ...]], depth: int) -> Iterator[Line]:
    """The outline of these chains of calls, whose first lines lie at this depth."""
    called_from: defaultdict[Position, list[tuple[Position, ...]]] = defaultdict(list)
    for chain in chains:
        if chain:
            called_from[chain[0]].append(chain[1:])
    for position, inner_chains in called_from.items():
        yield Line(position, depth)
        yield from _outline_of_calls(inner_chains, depth + 1)


def _work_spans(work: list[Work]) -> Iterator[Span]:
    """The spans in which one track works."""
    jobs: dict[tuple[Op, ...], Job] = {}  # the same ops come in every step of a loop
    for ops, start, end in _joined(work):
        key = tuple(ops)
        if key not in jobs:
            jobs[key] = _work_job(ops)
        yield jobs[key].during(start, end)


def _joined(work: list[Work]) -> list[Work]:
    """Makes one stretch of neighbours that have only scalars and signals. A search may have thousands."""
    joined: list[Work] = []
    for each in work:
        if joined and _can_join(joined[-1], each):
            last = joined.pop()
            ops = list(dict.fromkeys([*last.ops, *each.ops]))
            joined.append(Work(ops, last.start, each.end))
        else:
            joined.append(each)
    return joined


def _can_join(first: Work, second: Work) -> bool:
    """Whether one stretch follows the other at once, and neither has an op that a label would name."""
    return first.end == second.start and not any(_is_named(op) for op in (*first.ops, *second.ops))


def _is_named(op: Op) -> bool:
    """Whether the label of a span of work names this op."""
    return works_on_tiles(op) or op.kind == "store"


def _work_job(ops: Sequence[Op]) -> Job:
    """The job of a track that runs these ops. Scalars count only where there is no work on tiles."""
    named = [op for op in ops if _is_named(op)]
    if named:
        kinds = dict.fromkeys(op.kind for op in named)
        return Job("work", ", ".join(kinds), _outline(op.position for op in named))
    scalars = [op for op in ops if KINDS[op.kind].unit not in ("none", "sync")]
    if scalars:
        return Job("work", "indices", _outline(op.position for op in scalars))
    return Job("work", "signals", ())


def _wait_spans(track: Track, slots: Slots) -> Iterator[Span]:
    """The spans in which one track waits. A wait for a slot has the lines that fill it, and any other has its own."""
    for (op, start, end), filler in slots.with_fillers(track):
        if op.kind in WAITS:
            filling = slots.lines(filler).values() if filler else ()
            yield Span(start, end, "stall", f"waits for {awaited(op)}", _outline(filling or [op.position]))


def _unit_job(op: Op, slots: Slots) -> Job:
    """The job that an op gives a unit."""
    if op.kind == "publish":  # a profile sees a slot's copies as one
        filling = slots.lines(op).values()
        return Job("busy", f"fill {op.attrs['channel'].name}", _outline(filling or [op.position]))
    if op.kind == "write" and op.args[1].kind == "dot":  # a statement that is a product
        op = op.args[1].source
    if op.kind in ("issue", "dot"):
        label = product_label(op)
    elif op.kind == "write":
        label = "move"
    else:
        label = f"{op.kind} {op.attrs['window'].array.name}"
    return Job("busy", label, _outline([op.position]))
