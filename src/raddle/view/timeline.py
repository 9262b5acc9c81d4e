"""A timeline as one self-contained page, or as a Chrome trace."""

import json
import linecache
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from raddle.errors import Position
from raddle.ir.core import Channel, Op
from raddle.ir.ops import KINDS
from raddle.runtime.files import write_whole
from raddle.timing.timeline import MARKED, WAITS, Mark, Timeline, awaited

_MOST_LINES = 400  # of one file


class _Span(NamedTuple):
    start: float
    end: float
    style: str  # work, stall or busy
    label: str
    lines: tuple[Position, ...]


def _work_before(timeline: Timeline) -> dict[Op, list[Op]]:
    """For each marked op, those on tiles since the marked one before it."""
    found: dict[Op, list[Op]] = {}
    for body in timeline.program.bodies.values():
        work: list[Op] = []
        for op in body.walk():
            if op.kind in MARKED:
                found[op], work = [*work, op][: len(work) or 1], []
            elif KINDS[op.kind].unit not in ("none", "sync") and any(x.shape for x in (*op.args, *op.results)):
                work.append(op)
    return found


def _role_spans(marks: list[Mark], work: dict[Op, list[Op]]) -> Iterator[_Span]:
    now = marks[0].start if marks else 0
    for op, start, end in marks:
        waits = op.kind in WAITS
        ops = work.get(op, []) if waits else [*work[op], op]
        label = ", ".join(dict.fromkeys(x.kind for x in ops if x.kind not in WAITS)) or "indices"
        yield _Span(now, start if waits else end, "work", label, tuple(dict.fromkeys(x.position for x in ops)))
        if waits:
            yield _Span(start, end, "stall", f"waits for {awaited(op)}", (op.position,))
        now = end


def _unit_label(op: Op) -> str:
    if op.kind == "write" and (op := op.args[1].source).kind != "dot":
        return "move"
    if op.kind in ("issue", "dot"):
        return f"{op.result.shape[0]} x {op.result.shape[1]} x {op.args[0].shape[1]} product"
    return f"fill {op.attrs['channel'].name}" if op.kind == "publish" else f"{op.kind} {op.attrs['window'].array.name}"


def _lanes(timeline: Timeline) -> dict[str, list[_Span]]:
    work = _work_before(timeline)
    found = {lane.name: list(_role_spans(marks, work)) for lane, marks in timeline.marks.items()}
    for unit, marks in timeline.units.items():
        name = f"{unit} (at most)" if timeline.overhead is not None else f"{unit} (unit)" if unit in found else unit
        found[name] = [_Span(start, end, "busy", _unit_label(op), (op.position,)) for op, start, end in marks]
    return {name: [span for span in spans if span.end > span.start] for name, spans in found.items() if spans}


def _lifetimes(timeline: Timeline) -> Iterator[tuple[int, int, _Span]]:
    """Offsets and sizes. A slot is live from when its producer has it until its last consumer lets it go."""
    uses: defaultdict[tuple[Channel, str, int], list[Mark]] = defaultdict(list)
    for marks in timeline.marks.values():
        counts: defaultdict[object, int] = defaultdict(int)
        for mark in marks:
            if mark.op.kind in ("acquire", "release"):
                key = mark.op.attrs["channel"], mark.op.kind
                uses[*key, counts[key]].append(mark)
                counts[key] += 1
            elif staging := mark.op.attrs.get("staging"):
                yield staging.offset, staging.bytes, _Span(*mark[1:], "busy", staging.name, (mark.op.position,))
    for (channel, kind, number), taken in uses.items():
        if kind == "acquire" and (released := uses.get((channel, "release", number))):
            start, end, slot = min(x.end for x in taken), max(x.end for x in released), number % channel.depth
            for buffer in channel.buffers:
                span = _Span(start, end, "busy", f"{buffer.name}, slot {slot}", (taken[0].op.position,))
                yield buffer.offset + slot * buffer.slot_bytes, buffer.slot_bytes, span


def _page_data(timeline: Timeline) -> dict[str, Any]:
    lanes, lifetimes, program = _lanes(timeline), list(_lifetimes(timeline)), timeline.program
    spans = [*(span for spans in lanes.values() for span in spans), *(span for _, _, span in lifetimes)]
    used = sorted({program.position, *(position for span in spans for position in span.lines)})
    shown = set(used)
    for file in {position.file for position in used}:
        numbers = [position.line for position in used if position.file == file]
        if numbers[-1] - numbers[0] < _MOST_LINES:
            shown.update(Position(file, number) for number in range(numbers[0], numbers[-1]))
    rows = {position: row for row, position in enumerate(sorted(shown))}

    def plain(span: _Span) -> list[Any]:
        return [round(span.start), round(span.end), span.style, span.label, [rows[line] for line in span.lines]]

    time = f"{timeline.seconds * 1e6:,.1f} µs a launch"
    if timeline.overhead is None:
        subtitle = f"Modelled: {time}. One block runs a sample of the work items, with long loops cut short."
    else:
        subtitle = f"Measured: {time}, to which the clock stamps add {timeline.overhead:.1%}. This is block 0."
    return {
        "title": program.name,
        "subtitle": subtitle,
        "lanes": [{"name": name, "spans": list(map(plain, spans))} for name, spans in lanes.items()],
        "scratchpad": program.scratchpad_bytes,
        "buffers": [[buffer.name, buffer.offset, buffer.bytes] for buffer in program.buffers],
        "lifetimes": [[offset, size, plain(span)] for offset, size, span in lifetimes],
        "source": [[f"{Path(x.file).name}:{x.line}", linecache.getline(*x).rstrip()] for x in rows],
    }


def _chrome_trace(timeline: Timeline) -> dict[str, Any]:
    """The format counts microseconds, so a viewer's microsecond is a cycle here."""
    events: list[dict[str, Any]] = []
    for thread, (name, spans) in enumerate(_lanes(timeline).items()):
        place = {"pid": 0, "tid": thread}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": name}, **place})
        for span in spans:
            times, lines = {"ts": span.start, "dur": span.end - span.start}, {"lines": list(map(str, span.lines))}
            events.append({"ph": "X", "name": span.label, "cat": span.style, "args": lines, **times, **place})
    return {"traceEvents": events, "otherData": {"kernel": timeline.program.name, "time unit": "cycle"}}


def write_timeline(path: Path, timeline: Timeline) -> None:
    if path.suffix.lower() == ".json":
        text = json.dumps(_chrome_trace(timeline))
    else:
        page = Path(__file__).with_name("timeline.html").read_text(encoding="utf-8")
        text = page.replace("TIMELINE_DATA", json.dumps(_page_data(timeline)).replace("<", "\\u003c"))
    write_whole(path, text.encode())
