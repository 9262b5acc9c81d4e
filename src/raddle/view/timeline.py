"""A timeline as one self-contained page, or as a Chrome trace. The page is timeline.html, with its data filled in."""

import itertools
import json
import linecache
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from raddle.errors import Position
from raddle.files import write_whole
from raddle.ir.channels import Buffer
from raddle.ir.core import Program
from raddle.timing.timeline import Timeline
from raddle.view.report import main_waits
from raddle.view.spans import BufferSpan, Job, Span, buffer_spans, track_spans

_Json = dict[str, Any]

_MOST_LINES = 400  # of one file, that the page shows without gaps


def write_timeline(path: Path, timeline: Timeline, limit: str | None) -> None:
    """Writes a Chrome trace if the path ends in .json, and otherwise a page.

    `limit` is what the model says limits the kernel's speed, if that is known.
    """
    if path.suffix.lower() == ".json":
        text = json.dumps(_chrome_trace(timeline))
    else:
        page = Path(__file__).with_name("timeline.html").read_text(encoding="utf-8")
        data = json.dumps(_page_data(timeline, limit)).replace("<", "\\u003c")  # so that no source can end the script
        text = page.replace("TIMELINE_DATA", data)
    write_whole(path, text.encode())


def _chrome_trace(timeline: Timeline) -> _Json:
    """The timeline as trace events, with a thread for each track. A viewer's microsecond is a cycle here."""
    events: list[_Json] = []
    for thread, (name, spans) in enumerate(track_spans(timeline).items()):
        events.append({"ph": "M", "name": "thread_name", "args": {"name": name}, "pid": 0, "tid": thread})
        events += [_trace_event(span, thread) for span in spans]
    return {"traceEvents": events, "otherData": {"kernel": timeline.program.name, "time unit": "cycle"}}


def _trace_event(span: Span, thread: int) -> _Json:
    """A span as the format's "complete event"."""
    return {
        "ph": "X",
        "name": span.label,
        "cat": span.style,
        "args": {"lines": [str(line.position) for line in span.lines]},
        "ts": span.start,
        "dur": span.end - span.start,
        "pid": 0,
        "tid": thread,
    }


def _page_data(timeline: Timeline, limit: str | None) -> _Json:
    """What the page's script is given.

    To keep it small, a span has only its times and a place in `jobs`, and a job's lines are places in `source`.
    """
    program = timeline.program
    by_track = track_spans(timeline)
    by_buffer = buffer_spans(timeline)
    every_span = list(itertools.chain(*by_track.values()))
    every_span += [use.span for use in itertools.chain(*by_buffer.values())]

    jobs = dict.fromkeys(span.job for span in every_span)
    job_numbers = {job: number for number, job in enumerate(jobs)}
    source = _source_lines(program, [line.position for job in jobs for line in job.lines])
    source_rows = {position: row for row, position in enumerate(source)}
    stalls = timeline.stalls()
    return {
        "title": program.name,
        "subtitle": _subtitle(timeline),
        "limit": _limit_sentence(timeline, limit),
        "jobs": [_job_data(job, source_rows) for job in jobs],
        "lanes": [_track_data(name, spans, stalls.get(name, {}), job_numbers) for name, spans in by_track.items()],
        "scratchpad": program.scratchpad_bytes,
        "buffers": [_buffer_data(buffer, uses, program, job_numbers) for buffer, uses in by_buffer.items()],
        "source": [_source_data(position) for position in source],
    }


def _job_data(job: Job, source_rows: Mapping[Position, int]) -> _Json:
    """What the page is told of a job."""
    lines = [[source_rows[line.position], line.depth] for line in job.lines]
    return {"style": job.style, "label": job.label, "lines": lines}


def _span_data(span: Span, job_numbers: Mapping[Job, int]) -> list[int]:
    """What the page is told of a span: its start, its end and its job."""
    return [round(span.start), round(span.end), job_numbers[span.job]]


def _track_data(name: str, spans: list[Span], waits: Mapping[str, float], job_numbers: Mapping[Job, int]) -> _Json:
    """What the page is told of a track or a unit."""
    return {"name": name, "note": _waits_note(waits), "spans": [_span_data(span, job_numbers) for span in spans]}


def _buffer_data(buffer: Buffer, uses: list[BufferSpan], program: Program, job_numbers: Mapping[Job, int]) -> _Json:
    """What the page is told of a buffer."""
    return {
        "name": buffer.name,
        "offset": buffer.offset,
        "slots": buffer.slots,
        "slotBytes": buffer.slot_bytes,
        "note": _sharing_note(buffer, program),
        "spans": [[*_span_data(use.span, job_numbers), use.slot] for use in uses],
    }


def _source_data(position: Position) -> list[str]:
    """What the page is told of a line of the source: where it is, and its text with its indentation."""
    return [f"{Path(position.file).name}:{position.line}", linecache.getline(position.file, position.line).rstrip()]


def _source_lines(program: Program, used: Iterable[Position]) -> list[Position]:
    """These lines, and those between them unless a file has too many. The kernel's own file comes first."""
    shown = {program.position, *used}
    for file in {position.file for position in shown}:
        numbers = [position.line for position in shown if position.file == file]
        first, last = min(numbers), max(numbers)
        if last - first < _MOST_LINES:
            shown.update(Position(file, number) for number in range(first, last))
    return sorted(shown, key=lambda position: (position.file != program.position.file, position))


def _subtitle(timeline: Timeline) -> str:
    """Says how long a launch takes, and where the timeline comes from."""
    time = f"{timeline.seconds * 1e6:,.1f} µs a launch"
    if timeline.is_measured:
        return f"Measured: {time}, to which the clock stamps add {timeline.overhead:.1%}. This is block 0."
    return f"Modelled: {time}. One block runs a sample of the work items, with long loops cut short."


def _limit_sentence(timeline: Timeline, limit: str | None) -> str:
    """Says what limits the speed. Stamps cannot see how busy a unit is, so a measured page quotes the model."""
    if limit is None:
        return ""
    if timeline.is_measured:
        return f"In the model, for the compiled sizes, speed is limited by {limit}."
    return f"Speed is limited by {limit}."


def _waits_note(waits: Mapping[str, float]) -> str:
    """Says what a track mainly waits for, if anything."""
    parts = [f"{share:.0%} for {cause}" for cause, share in main_waits(waits).items()]
    return f"waits {', '.join(parts)}" if parts else ""


def _sharing_note(buffer: Buffer, program: Program) -> str:
    """Says which other buffers lie in the same bytes, if any."""
    names = [other.name for other in program.buffers if other is not buffer and other.overlaps(buffer)]
    return f"shares bytes with {', '.join(names)}" if names else ""
