"""A rough model of how long ops take, good enough to rank schedules."""

import math

from raddle.ir.core import Block, Op, Value
from raddle.ir.layouts import Registers
from raddle.ir.ops import KINDS
from raddle.ir.types import round_up
from raddle.machines.figures import GpuFigures

TYPICAL_TRIPS = 16  # of a loop whose bounds are not known
_RATED_ITEMSIZE = 2  # bytes: a machine's rate of multiply-adds is for 16-bit operands, and doubles for 8-bit ones
_MOVES = ("read", "write", "load", "gather", "store")  # these take a vector lane for each element, as arithmetic does


def cycles(op: Op, machine: GpuFigures) -> float:
    """How long the op keeps its unit busy, over all the warps of its role.

    A branch counts as its longer side, and a loop as one step.
    """
    if op.blocks:
        return max(sum(cycles(inner, machine) for inner in block.ops) for block in op.blocks)
    unit = KINDS[op.kind].unit
    if unit == "matrix":
        operand = op.args[0]
        multiply_adds = _padded_size(op.result) * operand.shape[1]
        return multiply_adds * operand.dtype.itemsize / _RATED_ITEMSIZE / machine.multiply_adds_per_cycle
    if unit in ("vector", "special") or op.kind in _MOVES:
        elements = max(map(_padded_size, (*op.args, *op.results)))
        lanes = machine.special_lanes if unit == "special" else machine.vector_lanes
        return elements / lanes
    return 0


def matrix_cycles(block: Block, machine: GpuFigures) -> float:
    """How long the block's products keep the matrix unit busy, if each runs once."""
    return sum(cycles(op, machine) for op in block.walk() if KINDS[op.kind].unit == "matrix")


def _padded_size(value: Value) -> int:
    """The value's elements, and those that warps work on for want of real rows."""
    layout = value.place
    if not isinstance(layout, Registers) or not layout.of_matrix_unit:
        return value.size
    rows, *others = layout.extents(value.shape)
    columns = math.prod(others)
    if rows == 1 or columns == 1:  # a vector is not padded
        return value.size
    return round_up(rows, layout.outermost.period) * columns
