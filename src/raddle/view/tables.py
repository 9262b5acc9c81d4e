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

from raddle.view.report import main_waits

_BAR, _GAP = 40, 12  # characters in a bar; lines without a role that are still shown


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(*columns, title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for row in rows:
        result.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in row))
    return result


def explanation(report: Mapping[str, Any]) -> Iterator[RenderableType]:
    yield from _sources(report)
    yield table("Roles", ["role", "warps", "first warp", "registers"], (role.values() for role in report["roles"]))
    stages = [(x["role"], x["stage"], x["action"], f"{Path(x['file']).name}:{x['line']}") for x in report["stages"]]
    if stages:
        yield table("Stages (stage 1 runs a step late)", ["role", "stage", "action", "line"], stages)
    channels = [
        (x["name"], x["producer"], ", ".join(x["consumers"]), x["depth"], x["bytes"]) for x in report["channels"]
    ]
    if channels:
        yield table("Channels", ["channel", "from", "to", "slots", "bytes"], channels)
        total = report["scratchpad_bytes"]
        buffers = [(*x.values(), _bar(x["offset"] / total, x["bytes"] / total)) for x in report["buffers"]]
        yield table(f"Scratchpad ({total:,} bytes)", ["buffer", "offset", "bytes", "map"], buffers)
    for title, key in ("Given up to fit", "given_up"), ("Slow paths", "slow_paths"):
        if report[key]:
            yield table(title, ["what"], ([note] for note in report[key]))
    title = f"Modelled: {report['modelled_seconds'] * 1e6:,.1f} µs, {report['modelled_cycles']:,} cycles"
    yield table(title, ["unit", "busy", ""], ((x, f"{y:.0%}", _bar(0, y)) for x, y in report["utilization"].items()))
    yield stall_table("Modelled waits", report["stalls"])
    if report["guessed"]:
        yield Text(f"The model guessed 1 for the data that decides loops at {', '.join(report['guessed'])}.\n")
    yield Text(f"Speed is limited by {report['limit']}.", "bold")


def _bar(start: float, length: float) -> str:
    return ("·" * round(start * _BAR) + "█" * max(length > 0, round(length * _BAR))).ljust(_BAR, "·")


def _sources(report: Mapping[str, Any]) -> Iterator[Table]:
    """A table for each file. Long stretches that no role runs are left out."""
    files: dict[str, dict[int, Mapping[str, list[int]]]] = {report["file"]: {report["line"]: {}}}
    for row in report["lines"]:
        files.setdefault(row["file"], {})[row["line"]] = row["roles"]
    for file, lines in files.items():
        rows = []
        for number, following in itertools.pairwise([*sorted(lines), max(lines) + 1]):
            for n in range(number, following if following - number <= _GAP else number + 1):
                parts = (f"{role} {'+'.join(map(str, stages))}".strip() for role, stages in lines.get(n, {}).items())
                rows.append((str(n), ", ".join(parts), linecache.getline(file, n).rstrip()))
        result = table(f"Source: {Path(file).name}", ["line", "role and stage", ""], rows)
        result.columns[0].no_wrap = result.columns[1].no_wrap = True
        yield result


def stall_table(title: str, stalls: Mapping[str, Mapping[str, float]]) -> Table:
    rows = [
        (lane, f"{share:.0%}", cause) for lane, waits in stalls.items() for cause, share in main_waits(waits).items()
    ]
    return table(title, ["lane", "of its time", "for"], rows)


def as_html(parts: Iterable[RenderableType]) -> str:
    console = Console(record=True, width=160, file=io.StringIO())
    console.print(*parts)
    return console.export_html(inline_styles=True, code_format='<pre style="line-height: normal">{code}</pre>')


def speed_table(suite: str, result: Mapping[str, Any]) -> Table:
    rows = [
        (
            x["case"],
            f"{x['raddle_tflops']:.0f}",
            f"{x['peer_tflops']:.0f}",
            f"{x['speedup']:.3f}",
            f"{x['difference']:.1e}",
        )
        for x in result["cases"]
    ]
    rows.append(("geometric mean", "", "", f"{result['speedup']:.3f}", ""))
    return table(f"{suite}, TFLOP/s", ["case", "Raddle", result["peer"], "speedup", "difference"], rows)


def tuning_table(outcomes: Iterable[Mapping[str, Any]]) -> Table:
    def measured(outcome: Mapping[str, Any]) -> str:
        return f"{outcome['measured_ms']:.4f}" if "measured_ms" in outcome else str(outcome.get("rejected", ""))

    order = sorted(outcomes, key=lambda x: ("rejected" in x, x.get("measured_ms", x["modelled_ms"])))
    rows = [(x["options"], f"{x['modelled_ms']:.4f}", measured(x)) for x in order]
    return table("Candidates", ["options", "modelled ms", "measured ms"], rows)
