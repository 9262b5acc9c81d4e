"""Times the cases of `raddle bench`, and compares their results. It needs a GPU and a CUDA build of torch."""

import statistics
from collections.abc import Mapping
from typing import Any

import torch
from rich.table import Table

from raddle.cli.bench import Call, Case, first_line
from raddle.cli.suites import SUITES
from raddle.errors import CompileError
from raddle.targets.nvidia.runtime.timer import race
from raddle.view.tables import speed_table, table

TOLERANCE = 2e-2  # of the relative RMS difference from a peer
_REFUSALS = (CompileError, NotImplementedError, TypeError, ValueError)  # with which an op declines a call

Row = dict[str, Any]  # a case's figures, as they go into the JSON


def environment() -> dict[str, Any]:
    """Returns the name of the GPU, and the versions of torch and cuDNN."""
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}


def measure(suite: str) -> dict[str, Any]:
    """Returns a row for each case of a suite, and their mean speedup if all were timed beside one peer."""
    rows = [_row(case) for case in SUITES[suite]()]
    peer = rows[0]["peer"]
    if not all(row["peer"] == peer and "speedup" in row for row in rows):
        return {"cases": rows}
    return {"peer": peer, "cases": rows, "speedup": statistics.geometric_mean(row["speedup"] for row in rows)}


def _row(case: Case) -> Row:
    """Times a case. `speedup` is the peer's time over ours. Without the peer, there are only our figures."""

    def prepared(call: Call) -> Call:
        return _graphed(call, case.graph_calls) if case.graph else call

    row: Row = {"case": case.name, "peer": case.peer}
    try:
        calls = {"raddle": prepared(case.ours)}
        results = calls["raddle"]()
    except _REFUSALS as error:
        return row | {"refused": first_line(error)}
    if theirs := case.theirs:
        case = case.with_peer(lambda: prepared(theirs))
    if case.theirs:
        calls["peer"] = case.theirs

    if case.failure:
        row["skipped"] = case.failure
    if case.theirs and case.compare:
        row["difference"] = difference(results, case.theirs())
        row["agrees"] = row["difference"] <= TOLERANCE
    timer = case.timer or race
    for name, timed_ms in timer(calls).items():
        ms = timed_ms / case.graph_calls if case.graph else timed_ms
        row[f"{name}_ms"] = ms
        if case.flops:
            row[f"{name}_tflops"] = case.flops / ms / 1e9
        if case.tokens:
            row[f"{name}_tokens_a_second"] = case.tokens / ms * 1e3
    if case.theirs:
        row["speedup"] = row["peer_ms"] / row["raddle_ms"]
    return row


def _graphed(call: Call, count: int) -> Call:
    """Returns a function that replays so many calls from a CUDA graph, and returns the last one's results."""
    call()  # compiles, which a capture forbids
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            results = call()

    def replay() -> Any:
        graph.replay()
        return results

    return replay


def difference(ours: Any, theirs: Any) -> float:
    """Returns the relative RMS difference of two arrays, or the largest over two tuples of them."""
    if not isinstance(ours, tuple):
        ours, theirs = (ours,), (theirs,)
    differences = []
    for got, want in zip(ours, theirs, strict=True):
        error = got.float().flatten() - want.float().flatten()
        differences.append(error.norm() / want.float().norm())
    return float(torch.stack(differences).max())  # Python's `max` could lose a NaN


def disagreements(suites: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Returns the names of the cases whose results differ from the peer's, given what `measure` found of each suite."""
    wrong = []
    for suite, result in suites.items():
        wrong += [f"{suite} {row['case']}" for row in result["cases"] if not row.get("agrees", True)]
    return wrong


def as_table(suite: str, result: Mapping[str, Any]) -> Table:
    """Returns a table of what `measure` found: of TFLOP/s if the cases have those and one peer, else of times."""
    if "raddle_tflops" in result["cases"][0] and "peer" in result:
        return speed_table(suite, result)
    columns = ["case", "Raddle", "peer", "its time", "speedup", "difference"]
    return table(f"{suite}, µs", columns, map(_cells, result["cases"]))


def _cells(row: Row) -> list[str]:
    """Returns a case's line in a table of times."""
    if "refused" in row:
        return [row["case"], f"refused: {row['refused']}"]
    ours = [row["case"], _time(row, "raddle")]
    if "skipped" in row:
        return [*ours, f"{row['peer']} is skipped: {row['skipped']}"]
    if "peer_ms" not in row:
        return [*ours, f"{row['peer']} is not installed"]
    compared = f"{row['difference']:.1e}" if "difference" in row else ""
    return [*ours, row["peer"], _time(row, "peer"), f"{row['speedup']:.3f}", compared]


def _time(row: Row, side: str) -> str:
    """Returns the microseconds of "raddle" or of "peer", with their rate if the case has one."""
    microseconds = f"{row[f'{side}_ms'] * 1e3:,.1f}"
    for key, unit in ("tflops", "TFLOP/s"), ("tokens_a_second", "tokens/s"):
        if rate := row.get(f"{side}_{key}"):
            return f"{microseconds} ({rate:,.0f} {unit})"
    return microseconds
