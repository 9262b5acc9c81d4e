"""A timeline as one self-contained page, or as a Chrome trace."""

import itertools
import json
import linecache
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from raddle.errors import Position
from raddle.files import write_whole
from raddle.ir.core import Buffer, Program
from raddle.timing.timeline import Timeline
from raddle.view.report import main_waits
from raddle.view.spans import Span, buffer_spans, lane_spans

_MOST_LINES = 400  # of one file


def write_timeline(path: Path, timeline: Timeline, limit: str | None) -> None:
    """`limit` is what the model says limits the kernel's speed, if that is known."""
    if path.suffix.lower() == ".json":
        text = json.dumps(_chrome_trace(timeline))
    else:
        page = Path(__file__).with_name("timeline.html").read_text(encoding="utf-8")
        text = page.replace("TIMELINE_DATA", json.dumps(_page_data(timeline, limit)).replace("<", "\\u003c"))
    write_whole(path, text.encode())


def _chrome_trace(timeline: Timeline) -> dict[str, Any]:
    """The format counts microseconds, so a viewer's microsecond is a cycle here."""
    events: list[dict[str, Any]] = []
    for thread, (name, spans) in enumerate(lane_spans(timeline).items()):
        place = {"pid": 0, "tid": thread}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": name}, **place})
        for span in spans:
            times = {"ts": span.start, "dur": span.end - span.start}
            lines = {"lines": [str(line.position) for line in span.lines]}
            events.append({"ph": "X", "name": span.label, "cat": span.style, "args": lines, **times, **place})
    return {"traceEvents": events, "otherData": {"kernel": timeline.program.name, "time unit": "cycle"}}


def _page_data(timeline: Timeline, limit: str | None) -> dict[str, Any]:
    """What the page's script is given. Spans that differ only in their times share one entry of `jobs`."""
    lanes, buffers, program = lane_spans(timeline), buffer_spans(timeline), timeline.program
    spans = [*itertools.chain(*lanes.values()), *(span for uses in buffers.values() for _, span in uses)]
    jobs = {job: number for number, job in enumerate(dict.fromkeys((x.style, x.label, x.lines) for x in spans))}
    source = _source_lines(program, (line.position for _, _, lines in jobs for line in lines))
    rows, stalls = {position: row for row, position in enumerate(source)}, timeline.stalls()

    def plain(span: Span) -> list[int]:
        return [round(span.start), round(span.end), jobs[span.style, span.label, span.lines]]

    return {
        "title": program.name,
        "subtitle": _subtitle(timeline),
        "limit": _limit_sentence(timeline, limit),
        "jobs": [
            {"style": style, "label": label, "lines": [[rows[position], depth] for position, depth in lines]}
            for style, label, lines in jobs
        ],
        "lanes": [
            {"name": name, "note": _waits_note(stalls.get(name, {})), "spans": list(map(plain, own))}
            for name, own in lanes.items()
        ],
        "scratchpad": program.scratchpad_bytes,
        "buffers": [
            {
                "name": buffer.name,
                "offset": buffer.offset,
                "slots": buffer.slots,
                "slotBytes": buffer.slot_bytes,
                "note": _sharing_note(buffer, program),
                "spans": [[*plain(span), slot] for slot, span in uses],
            }
            for buffer, uses in buffers.items()
        ],
        "source": [[f"{Path(x.file).name}:{x.line}", linecache.getline(*x).rstrip()] for x in source],
    }


def _source_lines(program: Program, used: Iterable[Position]) -> list[Position]:
    """These lines, and those between them unless a file has too many. The kernel's own file comes first."""
    shown = {program.position, *used}
    for file in {position.file for position in shown}:
        numbers = sorted(position.line for position in shown if position.file == file)
        if numbers[-1] - numbers[0] < _MOST_LINES:
            shown.update(Position(file, number) for number in range(numbers[0], numbers[-1]))
    return sorted(shown, key=lambda position: (position.file != program.position.file, position))


def _subtitle(timeline: Timeline) -> str:
    time = f"{timeline.seconds * 1e6:,.1f} µs a launch"
    if timeline.overhead is None:
        return f"Modelled: {time}. One block runs a sample of the work items, with long loops cut short."
    return f"Measured: {time}, to which the clock stamps add {timeline.overhead:.1%}. This is block 0."


def _limit_sentence(timeline: Timeline, limit: str | None) -> str:
    """Stamps cannot see how busy a unit is, so a measured page quotes the model."""
    if limit is None:
        return ""
    if timeline.overhead is None:
        return f"Speed is limited by {limit}."
    return f"In the model, for the compiled sizes, speed is limited by {limit}."


def _waits_note(waits: Mapping[str, float]) -> str:
    parts = [f"{share:.0%} for {cause}" for cause, share in main_waits(waits).items()]
    return f"waits {', '.join(parts)}" if parts else ""


def _sharing_note(buffer: Buffer, program: Program) -> str:
    names = [other.name for other in program.buffers if other is not buffer and other.overlaps(buffer)]
    return f"shares bytes with {', '.join(names)}" if names else ""
