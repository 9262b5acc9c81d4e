"""What the compiler chose, as plain data."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from raddle.analysis.nesting import in_loops
from raddle.analysis.statements import sunk
from raddle.errors import Position
from raddle.ir.core import Op, Program
from raddle.ir.ops import KINDS
from raddle.machines import Machine
from raddle.timing.model import Estimate


def report(program: Program, machine: Machine, estimate: Estimate) -> dict[str, Any]:
    return {
        "kernel": program.name,
        "file": program.position.file,
        "line": program.position.line,
        "machine": machine.name,
        "roles": [
            {"name": role.name, "warps": role.warps, "first_warp": role.first_warp, "registers": role.registers}
            for role in program.roles
        ],
        "stages": _stages(program),
        "channels": [
            {
                "name": channel.name,
                "producer": channel.producer.name,
                "consumers": [role.name for role in channel.consumers],
                "depth": channel.depth,
                "bytes": channel.bytes,
                "multicast": channel.multicast,
            }
            for channel in program.channels
        ],
        "buffers": [
            {"name": buffer.name, "offset": buffer.offset, "bytes": buffer.bytes} for buffer in program.buffers
        ],
        "scratchpad_bytes": estimate.scratchpad_bytes,
        "lines": _lines(program),
        "modelled_cycles": round(estimate.cycles),
        "modelled_seconds": estimate.timeline.seconds,
        "matrix_utilization": estimate.utilization["matrix unit"],
        "utilization": estimate.utilization,
        "stalls": estimate.timeline.stalls(),
        "limit": estimate.limit,
        "guessed": list(map(str, estimate.guessed)),
        "given_up": list(program.notes),
        "slow_paths": list(dict.fromkeys(program.slow_paths)),
    }


def main_waits(waits: Mapping[str, float]) -> dict[str, float]:
    """Those of a lane's waits that take 1% of its time or more."""
    return {cause: share for cause, share in waits.items() if share >= 0.01}


def _lines(program: Program) -> list[dict[str, Any]]:
    """Who runs each line of the source that works on tiles; and in which stages, if it is in a loop."""
    found: defaultdict[Position, dict[str, set[int]]] = defaultdict(dict)
    for role, body in program.bodies.items():
        looped = in_loops(body)
        for op in body.walk():
            if op.role is role and not op.blocks and KINDS[op.kind].unit not in ("sync", "none") and op.kind != "put":
                found[op.position].setdefault(role.name, set()).update([op.attrs.get("stage", 0)] * (op in looped))
    return [
        {"file": file, "line": line, "roles": {name: sorted(stages) for name, stages in found[file, line].items()}}  # type: ignore[index]
        for file, line in sorted(found)
    ]


def _stages(program: Program) -> list[dict[str, Any]]:
    """The asynchronous ops of each role's loops, in the order in which it runs them."""
    rows = {}
    for role, body in program.bodies.items():
        for loop in (op for op in body.walk() if op.kind == "for"):
            for op in loop.body.ops:
                if action := _action(op):
                    row = (role.name, op.attrs.get("stage", 0), action, *op.position)
                    rows[row] = dict(zip(("role", "stage", "action", "file", "line"), row))
    return list(rows.values())


def _action(op: Op) -> str | None:
    if op.kind in ("acquire", "wait", "release"):
        verb = {"acquire": "fill", "wait": "wait for"}.get(op.kind, op.kind)
        return f"{verb} {op.attrs['channel'].name}"
    if op.kind in ("issue", "dot"):
        (rows, depth), columns = op.args[0].shape, op.result.shape[1]
        return f"issue {rows} x {columns} x {depth} product"
    if (tile := sunk(op)) and tile.kind != "dot":
        return f"{'store' if op.kind == 'store' else 'make'} {tile.name or 'a tile'}"
    return "await product" if op.kind == "await" else None
