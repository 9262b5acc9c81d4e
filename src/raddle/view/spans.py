"""The bars of a timeline: what each lane, unit and buffer did when, and for which lines of the source."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from raddle.errors import Position
from raddle.ir.core import Buffer, Op, Program
from raddle.ir.ops import KINDS
from raddle.timing.timeline import WAITS, Timeline, Track, Work, awaited, works_on_tiles
from raddle.view.slots import Slots


class Line(NamedTuple):
    position: Position
    depth: int  # 0 for the kernel's own line, 1 for that of a helper that it calls, and so on


class Span(NamedTuple):
    start: float  # in cycles
    end: float
    style: Literal["work", "stall", "busy"]
    label: str
    lines: tuple[Line, ...]


def lane_spans(timeline: Timeline) -> dict[str, list[Span]]:
    """The spans of each lane and then of each unit, by name, in the order of time."""
    slots, found = Slots(timeline), {}
    for lane in timeline.marks:
        spans = [*_work_spans(timeline.work.get(lane, [])), *_wait_spans(lane, slots)]
        found[lane.name] = sorted(spans, key=lambda span: span.start)
    for unit, marks in timeline.units.items():
        name = f"{unit} (at most)" if timeline.overhead is not None else f"{unit} (unit)" if unit in found else unit
        found[name] = [Span(start, end, "busy", *_unit_job(op, slots)) for op, start, end in marks]
    return {name: [span for span in spans if span.end > span.start] for name, spans in found.items() if spans}


def buffer_spans(timeline: Timeline) -> dict[Buffer, list[tuple[int | None, Span]]]:
    """When each buffer is in use, and which of its slots. None stands for all of them."""
    found: dict[Buffer, list[tuple[int | None, Span]]] = {buffer: [] for buffer in timeline.program.buffers}
    for use in Slots(timeline).uses():
        for buffer, position in use.lines.items():
            span = Span(use.start, use.end, "busy", f"{buffer.name}, slot {use.slot}", _outline([position]))
            found[buffer].append((use.slot, span))
    marks = list(itertools.chain(*timeline.marks.values()))
    for op, start, end in marks:
        if staging := op.attrs.get("staging"):
            found[staging].append((None, Span(start, end, "busy", staging.name, _outline([op.position]))))
    last = max((mark.end for mark in marks), default=0)
    for buffer in _held_throughout(timeline.program):
        found[buffer].append((None, Span(0, last, "busy", buffer.name, ())))
    return found


def _held_throughout(program: Program) -> list[Buffer]:
    """The buffers that are neither a channel's nor for staging, such as the barriers."""
    in_channels = {buffer for channel in program.channels for buffer in channel.buffers}
    stagings = {op.attrs.get("staging") for op in program.find("store")}
    return [buffer for buffer in program.buffers if buffer not in in_channels | stagings]


def _outline(positions: Iterable[Position]) -> tuple[Line, ...]:
    """The kernel's lines in the order in which they first come, each followed by the lines of the helpers it calls."""

    def lines(chains: list[tuple[Position, ...]], depth: int) -> Iterator[Line]:
        called = defaultdict(list)
        for first, *rest in filter(None, chains):
            called[first].append(tuple(rest))
        for position, rests in called.items():
            yield Line(position, depth)
            yield from lines(rests, depth + 1)

    return tuple(lines([position.chain for position in positions], 0))


def _work_spans(work: list[Work]) -> Iterator[Span]:
    described: dict[tuple[Op, ...], tuple[str, tuple[Line, ...]]] = {}  # the same ops come in every step of a loop
    for ops, start, end in _joined(work):
        if (key := tuple(ops)) not in described:
            described[key] = _described(ops)
        yield Span(start, end, "work", *described[key])


def _joined(work: list[Work]) -> list[Work]:
    """Makes one stretch of neighbours that have only scalars and signals. A search may have thousands."""
    joined: list[Work] = []
    for each in work:
        last = joined[-1] if joined else None
        if last and last.end == each.start and not any(map(_is_named, (*last.ops, *each.ops))):
            joined[-1] = Work(list(dict.fromkeys([*last.ops, *each.ops])), last.start, each.end)
        else:
            joined.append(each)
    return joined


def _is_named(op: Op) -> bool:
    return works_on_tiles(op) or op.kind == "store"


def _described(ops: Sequence[Op]) -> tuple[str, tuple[Line, ...]]:
    """A label and the lines. Scalars count only where there is no work on tiles."""
    if named := list(filter(_is_named, ops)):
        return ", ".join(dict.fromkeys(op.kind for op in named)), _outline(op.position for op in named)
    if scalars := [op for op in ops if KINDS[op.kind].unit not in ("none", "sync")]:
        return "indices", _outline(op.position for op in scalars)
    return "signals", ()


def _wait_spans(lane: Track, slots: Slots) -> Iterator[Span]:
    for (op, start, end), filler in slots.with_fillers(lane):
        if op.kind in WAITS:
            positions = slots.lines(filler).values() if filler else ()
            yield Span(start, end, "stall", f"waits for {awaited(op)}", _outline(positions or [op.position]))


def _unit_job(op: Op, slots: Slots) -> tuple[str, tuple[Line, ...]]:
    """A label and the lines, for what an op asks of a unit."""
    if op.kind == "publish":
        return f"fill {op.attrs['channel'].name}", _outline(slots.lines(op).values() or [op.position])
    if op.kind == "write" and op.args[1].kind == "dot":
        op = op.args[1].source
    if op.kind in ("issue", "dot"):
        label = f"{op.result.shape[0]} x {op.result.shape[1]} x {op.args[0].shape[1]} product"
    else:
        label = "move" if op.kind == "write" else f"{op.kind} {op.attrs['window'].array.name}"
    return label, _outline([op.position])
