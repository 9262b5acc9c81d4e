"""What the compiler chose, as plain data."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from raddle.analysis.nesting import in_loops
from raddle.analysis.statements import sunk
from raddle.errors import Position
from raddle.ir.channels import Buffer, Channel
from raddle.ir.core import Op, Program
from raddle.ir.ops import KINDS
from raddle.ir.roles import Role
from raddle.machines.figures import Figures
from raddle.timing.model import Estimate

_Row = dict[str, Any]

_NOTABLE_WAIT = 0.01  # of a track's time
_CHANNEL_VERBS = {"acquire": "fill", "wait": "wait for", "release": "release"}


def report(program: Program, machine: Figures, estimate: Estimate) -> dict[str, Any]:
    """The program's roles, stages, channels and buffers, and what the model says of it, ready for JSON."""
    return {
        "kernel": program.name,
        "file": program.position.file,
        "line": program.position.line,
        "machine": machine.name,
        "roles": [_role_row(role) for role in program.roles],
        "stages": _stage_rows(program),
        "channels": [_channel_row(channel) for channel in program.channels],
        "buffers": [_buffer_row(buffer) for buffer in program.buffers],
        "scratchpad_bytes": estimate.scratchpad_bytes,
        "lines": _line_rows(program),
        "modelled_cycles": round(estimate.cycles),
        "modelled_seconds": estimate.timeline.seconds,
        "matrix_utilization": estimate.utilization["matrix unit"],
        "utilization": estimate.utilization,
        "stalls": estimate.timeline.stalls(),
        "limit": estimate.limit,
        "guessed": [str(position) for position in estimate.guessed],
        "assumed": estimate.assumed,
        "given_up": list(program.notes),
        "slow_paths": list(dict.fromkeys(program.slow_paths)),
    }


def main_waits(waits: Mapping[str, float]) -> dict[str, float]:
    """Those of a track's waits that take 1% of its time or more."""
    return {cause: share for cause, share in waits.items() if share >= _NOTABLE_WAIT}


def _role_row(role: Role) -> _Row:
    """What a report says of a role."""
    return {"name": role.name, "warps": role.warps, "first_warp": role.first_warp, "registers": role.registers}


def _channel_row(channel: Channel) -> _Row:
    """What a report says of a channel."""
    return {
        "name": channel.name,
        "producer": channel.producer.name,
        "consumers": [role.name for role in channel.consumers],
        "depth": channel.depth,
        "bytes": channel.bytes,
        "multicast": channel.multicast,
    }


def _buffer_row(buffer: Buffer) -> _Row:
    """What a report says of a buffer."""
    return {"name": buffer.name, "offset": buffer.offset, "bytes": buffer.bytes}


def _line_rows(program: Program) -> list[_Row]:
    """Who runs each line of the source that works on tiles; and in which stages, if it is in a loop."""
    stages_by_line: defaultdict[Position, dict[str, set[int]]] = defaultdict(dict)
    for role, body in program.bodies.items():
        looped = in_loops(body)
        for op in body.walk():
            if op.role is role and _does_work_of_source(op):
                stages = stages_by_line[op.position].setdefault(role.name, set())
                if op in looped:
                    stages.add(op.attrs.get("stage", 0))

    rows = []
    for position in sorted(stages_by_line):
        roles = {name: sorted(stages) for name, stages in stages_by_line[position].items()}
        rows.append({"file": position.file, "line": position.line, "roles": roles})
    return rows


def _does_work_of_source(op: Op) -> bool:
    """Whether the op computes or moves something for its line. Control flow, views and signals between roles do not."""
    return not op.blocks and KINDS[op.kind].unit not in ("sync", "none") and op.kind != "put"


class _StageRow(NamedTuple):
    """One thing that a role does in a loop. The fields are a report's keys."""

    role: str
    stage: int
    action: str
    file: str
    line: int


def _stage_rows(program: Program) -> list[_Row]:
    """The asynchronous ops of each role's loops, in the order in which it runs them. Equal rows become one."""
    rows = []
    for role, body in program.bodies.items():
        loops = [op for op in body.walk() if op.kind == "for"]
        for loop in loops:
            for op in loop.body.ops:
                if action := _action(op):
                    stage = op.attrs.get("stage", 0)
                    rows.append(_StageRow(role.name, stage, action, op.position.file, op.position.line))
    return [row._asdict() for row in dict.fromkeys(rows)]


def _action(op: Op) -> str | None:
    """What the table of stages says that the op does, or None if the op is not in it."""
    if op.kind in _CHANNEL_VERBS:
        return f"{_CHANNEL_VERBS[op.kind]} {op.attrs['channel'].name}"
    if op.kind in ("issue", "dot"):
        return f"issue {product_label(op)}"
    if op.kind == "await":
        return "await product"
    tile = sunk(op)  # the op ends a statement
    if tile and tile.kind != "dot":
        verb = "store" if op.kind == "store" else "make"
        return f"{verb} {tile.name or 'a tile'}"
    return None


def product_label(op: Op) -> str:
    """Names a `dot` or an `issue` by its rows, columns and depth."""
    rows, columns = op.result.shape
    depth = op.args[0].shape[1]
    return f"{rows} x {columns} x {depth} product"
