"""Reports as tables for a terminal."""

import io
import itertools
import linecache
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from raddle.view.choices import as_keywords
from raddle.view.report import main_waits

_Data = Mapping[str, Any]  # a report, or a part of one

_BAR_WIDTH = 40  # characters
_HTML_WIDTH = 160  # characters
_LONGEST_GAP = 12  # from one line of the source that has a role to the next, for the lines between them to be shown


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table in the style that all share. Its cells are plain text, and never markup."""
    result = Table(*columns, title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def _cell(content: object) -> Text:
    """The text of a cell. An integer has its thousands set apart."""
    return Text(f"{content:,}" if isinstance(content, int) else str(content))


def as_html(parts: Iterable[RenderableType]) -> str:
    """What a terminal would show of these, as HTML for a notebook."""
    console = Console(record=True, width=_HTML_WIDTH, file=io.StringIO())
    console.print(*parts)
    return console.export_html(inline_styles=True, code_format='<pre style="line-height: normal">{code}</pre>')


def explanation(report: _Data) -> Iterator[RenderableType]:
    """All that `raddle explain` shows of a report. A table that would be empty is left out."""
    yield from _source_tables(report)
    if "chosen" in report:
        yield _choice_table(report)
    yield _role_table(report["roles"])
    if report["stages"]:
        yield _stage_table(report["stages"])
    if report["channels"]:
        yield _channel_table(report["channels"])
        yield _scratchpad_table(report["buffers"], report["scratchpad_bytes"])
    if report["given_up"]:
        yield _note_table("Given up to fit", report["given_up"])
    if report["slow_paths"]:
        yield _note_table("Slow paths", report["slow_paths"])
    yield _unit_table(report)
    yield stall_table("Modelled waits", report["stalls"])
    if report["assumed"]:
        yield Text(f"The model could not read all that decides loops. It assumed: {'; '.join(report['assumed'])}.\n")
    yield Text(f"Speed is limited by {report['limit']}.", "bold")


def _choice_table(report: _Data) -> Table:
    """The combinations that were considered for `rd.choose`, the winner first."""
    rows = []
    for row in report["considered"]:
        seconds = row["modelled_seconds"]
        time = "" if seconds is None else f"{seconds * 1e6:,.1f}"
        rows.append((as_keywords(row["constants"]), time, row["fault"] or ""))
    columns = ["constants", "modelled µs, at rounded sizes", "fault"]
    return table(f"Chosen: {as_keywords(report['chosen'])}", columns, rows)


def _source_tables(report: _Data) -> Iterator[Table]:
    """A table for each file of the source, the kernel's first, with the roles that run each line."""
    roles_by_file: dict[str, dict[int, _Data]] = {report["file"]: {report["line"]: {}}}
    for row in report["lines"]:
        roles_by_file.setdefault(row["file"], {})[row["line"]] = row["roles"]
    for file, roles_by_line in roles_by_file.items():
        rows = []
        for number in _with_short_gaps(sorted(roles_by_line)):
            roles = _roles_and_stages(roles_by_line.get(number, {}))
            rows.append((str(number), roles, linecache.getline(file, number).rstrip()))
        result = table(f"Source: {Path(file).name}", ["line", "role and stage", ""], rows)
        for column in result.columns[:2]:
            column.no_wrap = True
        yield result


def _with_short_gaps(numbers: list[int]) -> Iterator[int]:
    """These numbers of lines, and those between them. Long stretches are left out."""
    for number, following in itertools.pairwise(numbers):
        if following - number <= _LONGEST_GAP:
            yield from range(number, following)
        else:
            yield number
    yield numbers[-1]


def _roles_and_stages(stages_by_role: Mapping[str, list[int]]) -> str:
    """Says who runs a line, such as `loader 0, math 0+1`."""
    parts = []
    for role, stages in stages_by_role.items():
        joined = "+".join(map(str, stages))
        parts.append(f"{role} {joined}".strip())
    return ", ".join(parts)


def _role_table(roles: Iterable[_Data]) -> Table:
    """The warps and registers of each role."""
    rows = [(role["name"], role["warps"], role["first_warp"], role["registers"]) for role in roles]
    return table("Roles", ["role", "warps", "first warp", "registers"], rows)


def _stage_table(stages: Iterable[_Data]) -> Table:
    """What each role does in its loops, in order."""
    rows = [(row["role"], row["stage"], row["action"], f"{Path(row['file']).name}:{row['line']}") for row in stages]
    return table("Stages (stage 1 runs a step late)", ["role", "stage", "action", "line"], rows)


def _channel_table(channels: Iterable[_Data]) -> Table:
    """The ends and the size of each channel."""
    rows = [
        (channel["name"], channel["producer"], ", ".join(channel["consumers"]), channel["depth"], channel["bytes"])
        for channel in channels
    ]
    return table("Channels", ["channel", "from", "to", "slots", "bytes"], rows)


def _scratchpad_table(buffers: Iterable[_Data], total: int) -> Table:
    """Where each buffer lies among the `total` bytes."""
    rows = []
    for buffer in buffers:
        offset, size = buffer["offset"], buffer["bytes"]
        rows.append((buffer["name"], offset, size, _bar(offset / total, size / total)))
    return table(f"Scratchpad ({total:,} bytes)", ["buffer", "offset", "bytes", "map"], rows)


def _note_table(title: str, notes: Iterable[str]) -> Table:
    """One note in each row."""
    return table(title, ["what"], [[note] for note in notes])


def _unit_table(report: _Data) -> Table:
    """The modelled time, and how busy each unit is."""
    title = f"Modelled: {report['modelled_seconds'] * 1e6:,.1f} µs, {report['modelled_cycles']:,} cycles"
    rows = [(unit, f"{share:.0%}", _bar(0, share)) for unit, share in report["utilization"].items()]
    return table(title, ["unit", "busy", ""], rows)


def _bar(start: float, length: float) -> str:
    """Draws a part of a whole, given as fractions of it. Any length above 0 shows."""
    filled = max(1, round(length * _BAR_WIDTH)) if length > 0 else 0
    return ("·" * round(start * _BAR_WIDTH) + "█" * filled).ljust(_BAR_WIDTH, "·")


def stall_table(title: str, stalls: Mapping[str, Mapping[str, float]]) -> Table:
    """The main waits of each track. `stalls` is as `Timeline.stalls` gives it."""
    rows = []
    for track, waits in stalls.items():
        for cause, share in main_waits(waits).items():
            rows.append((track, f"{share:.0%}", cause))
    return table(title, ["lane", "of its time", "for"], rows)


def speed_table(suite: str, result: _Data) -> Table:
    """The result of a suite of `raddle bench`: Raddle's speed and its peer's in each case."""
    rows = [
        (
            case["case"],
            f"{case['raddle_tflops']:.0f}",
            f"{case['peer_tflops']:.0f}",
            f"{case['speedup']:.3f}",
            f"{case['difference']:.1e}" if "difference" in case else "",
        )
        for case in result["cases"]
    ]
    rows.append(("geometric mean", "", "", f"{result['speedup']:.3f}", ""))
    return table(f"{suite}, TFLOP/s", ["case", "Raddle", result["peer"], "speedup", "difference"], rows)


def tuning_table(outcomes: Iterable[_Data]) -> Table:
    """The candidates that tuning tried: the fastest first, and those that it rejected last."""

    def rank(outcome: _Data) -> tuple[bool, float]:
        return "rejected" in outcome, outcome.get("measured_ms", outcome["modelled_ms"])

    rows = []
    for outcome in sorted(outcomes, key=rank):
        measured = f"{outcome['measured_ms']:.4f}" if "measured_ms" in outcome else str(outcome.get("rejected", ""))
        rows.append((outcome["options"], f"{outcome['modelled_ms']:.4f}", measured))
    return table("Candidates", ["options", "modelled ms", "measured ms"], rows)
