"""What the compiler chose, as plain data."""

from typing import Any

from raddle.ir.core import Op, Program
from raddle.machines import Machine


def report(program: Program, machine: Machine) -> dict[str, Any]:
    return {
        "kernel": program.name,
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
        "scratchpad_bytes": program.scratchpad_bytes,
        "given_up": list(program.notes),
        "slow_paths": list(dict.fromkeys(program.slow_paths)),
    }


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
    if op.kind == "issue":
        (rows, depth), columns = op.args[0].shape, op.result.shape[1]
        return f"issue {rows} x {columns} x {depth} product"
    return "await product" if op.kind == "await" else None
