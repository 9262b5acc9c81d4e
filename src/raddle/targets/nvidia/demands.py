"""What each op asks of the multiprocessor's units, for one warp group."""

import math
from collections import Counter

from raddle.ir.core import Op, Role, Value
from raddle.ir.layouts import Registers
from raddle.ir.ops import KINDS, REDUCTIONS
from raddle.ir.types import HALVES, cdiv
from raddle.machines import Machine

# What ptxas makes of one element, where that is not one instruction; and then of one whole op.
_PER_ELEMENT = {
    "make_operand": 1.25,
    "div": 6,
    "exp": 2,
    "log": 2,
    "log1p": 20,
    "tanh": 14,
    "sigmoid": 9,
    "floordiv": 24,
    "mod": 26,
}
_PER_OP = {"reserve": 4, "receive": 4, "acquire": 3, "wait": 3, "publish": 3, "release": 4, "fence": 12, "hold": 4}
_SPECIAL_TWICE = ("tanh", "sigmoid")
_SCHEDULERS = 4
_CHAIN = 100  # instructions' worth of waiting
_SPILL = 32  # instructions' worth, at each product, for each register that the role is short of


def _elements(value: Value) -> int:
    return math.prod(value.place.counts(value.shape)) if isinstance(value.place, Registers) else 1


def _bytes(tile: Value) -> int:
    return tile.size * tile.dtype.itemsize


def demands(op: Op, role: Role, machine: Machine) -> Counter[str]:
    """Cycles of each unit. A warp group has one warp on each scheduler, so "instructions" counts that warp's."""
    groups, unit = role.groups, KINDS[op.kind].unit
    elements = max(map(_elements, (*op.args, *op.results)), default=1)
    needs: dict[str, float] = {"instructions": _PER_OP.get(op.kind, unit != "none")}
    if op.kind == "issue":
        strips = op.result.registers.counts(op.result.shape)[0] // 2
        steps = op.args[0].shape[1] * op.args[0].dtype.itemsize // 32
        columns, left = op.result.shape[1 - op.left], 64 * op.args[op.left].in_scratchpad
        needs["matrix unit"] = strips * steps * 64 * columns * 16 / machine.multiply_adds_per_cycle
        needs["scratchpad"] = strips * steps * (columns + left) * 32 / machine.scratchpad_bytes_per_cycle
        needs["instructions"] = (
            4 + 3 * strips * steps * cdiv(columns, 256) + _SPILL * max(0, role.need - role.registers)
        )
    elif op.kind in ("copy", "load", "store"):
        tile = op.result if op.kind == "load" else op.args[op.kind == "copy"]
        needs["L2"] = _bytes(tile) / groups / machine.fill_bytes_per_cycle
        if op.kind == "copy" or "staging" in op.attrs:
            needs["scratchpad"] = (
                _bytes(tile) / groups / machine.scratchpad_bytes_per_cycle * (1 + (op.kind == "store"))
            )
        if op.kind == "copy":
            needs["instructions"] = (
                12 * len(tile.scratch.pieces()) if role.copies_asynchronously else 12 * tile.size / 32 / role.warps
            )
        else:
            needs["instructions"] = 12 + elements * (1 if "staging" in op.attrs else 2)
    elif op.kind == "gather":
        needs["instructions"] = _CHAIN + 3 * len(op.args) * elements
    elif op.kind in ("read", "write"):
        tile = op.result if op.kind == "read" else op.args[1]
        needs["scratchpad"] = _bytes(tile) / groups / machine.scratchpad_bytes_per_cycle
        needs["instructions"] = elements / min(2, tile.registers.across.run)
    elif op.kind in REDUCTIONS:
        spread = op.args[0].registers.spread(op.args[0].shape, op.attrs["axis"])
        shuffles = (spread.lanes.bit_length() - 1) * (op.result.shape[op.attrs["axis"]] == 1)
        needs["instructions"] = elements + 4 * shuffles * _elements(op.result)
    elif op.kind in ("cumsum", "invert_blocks"):  # chains of shuffles, or of a warp's own products
        needs["instructions"] = 2 * elements + _CHAIN
    elif op.attrs.get("skip_ones"):
        needs["instructions"] = 6  # the factors are taken to be all 1
    elif unit in ("vector", "special"):
        each = _PER_ELEMENT.get(op.kind, 1)
        paired = op.result.dtype in HALVES
        needs["instructions"] = elements * ((0.5 if paired else 1) if op.kind == "convert" else each + 1.5 * paired)
        if unit == "special" or (op.kind == "convert" and op.args[0].dtype.kind in "iu" and op.args[0].shape):
            needs["special unit"] = (
                elements * (1 + (op.kind in _SPECIAL_TWICE)) * 32 * _SCHEDULERS / machine.special_lanes
            )
    return Counter(needs)
