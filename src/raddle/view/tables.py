"""Reports as tables for a terminal."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(*columns, title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for row in rows:
        result.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in row))
    return result


def plan_tables(report: Mapping[str, Any]) -> Iterator[Table]:
    yield table("Roles", ["role", "warps", "first warp", "registers"], (role.values() for role in report["roles"]))
    stages = [(x["role"], x["stage"], x["action"], f"{Path(x['file']).name}:{x['line']}") for x in report["stages"]]
    yield table("Stages (stage 1 runs a step late)", ["role", "stage", "action", "line"], stages)
    channels = [
        (x["name"], x["producer"], ", ".join(x["consumers"]), x["depth"], x["bytes"]) for x in report["channels"]
    ]
    yield table("Channels", ["channel", "from", "to", "slots", "bytes"], channels)
    title = f"Scratchpad ({report['scratchpad_bytes']:,} bytes)"
    yield table(title, ["buffer", "offset", "bytes"], (buffer.values() for buffer in report["buffers"]))
    if report["given_up"]:
        yield table("Given up to fit", ["what"], ([note] for note in report["given_up"]))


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
