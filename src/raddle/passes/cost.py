"""A rough model of time and registers, good enough to rank schedules."""

from raddle.ir.core import Block, Op, Value
from raddle.ir.layouts import Registers
from raddle.ir.ops import KINDS
from raddle.ir.types import round_up
from raddle.machines import Machine

TYPICAL_TRIPS = 16  # of a loop whose bounds are not known


def cycles(op: Op, machine: Machine) -> float:
    """How long the op keeps its unit busy, over all the warps of its role."""
    unit = KINDS[op.kind].unit
    if op.blocks:
        return max(sum(cycles(inner, machine) for inner in block.ops) for block in op.blocks)
    if unit == "matrix":
        return (
            _padded(op.result) * op.args[0].shape[1] * op.args[0].dtype.itemsize / 2 / machine.multiply_adds_per_cycle
        )
    if unit in ("vector", "special") or op.kind in ("read", "write", "load", "gather", "store"):
        elements = max(map(_padded, (*op.args, *op.results)))
        return elements / (machine.special_lanes if unit == "special" else machine.vector_lanes)
    return 0


def _padded(value: Value) -> int:
    """Its elements, and those that warps work on for want of real ones."""
    if not isinstance(value.place, Registers) or not value.place.is_accumulator:
        return value.size
    down, across = value.place.extents(value.shape)
    return value.size if min(down, across) == 1 else round_up(down, value.place.down.period) * across


def matrix_cycles(block: Block, machine: Machine) -> float:
    return sum(cycles(op, machine) for op in block.walk() if KINDS[op.kind].unit == "matrix")
