"""A rough model of time and registers, good enough to rank schedules."""

import math

from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.layouts import Registers
from raddle.ir.ops import KINDS
from raddle.ir.types import HALVES, boolean, cdiv, round_up
from raddle.machines import Machine
from raddle.passes.analysis import index_tiles

WARP_GROUP = 4  # warps that issue a product, and change their register count, together
HELPER_REGISTERS = (40, 32, 24)  # what a group of loading roles can do with, best first
_ADDRESS_REGISTERS = 16  # what a math role needs beside its tiles


def cycles(op: Op, machine: Machine) -> float:
    """How long the op keeps its unit busy, over all the warps of its role."""
    unit = KINDS[op.kind].unit
    if op.blocks:
        return max(sum(cycles(inner, machine) for inner in block.ops) for block in op.blocks)
    if unit == "matrix":
        (rows, depth), columns = op.args[0].shape, op.result.shape[1]
        return round_up(rows, 64) * columns * depth / machine.multiply_adds_per_cycle
    if unit in ("vector", "special") or op.kind in ("read", "write", "load", "store"):
        elements = max(value.size for value in (*op.args, *op.results))
        return elements / (machine.special_lanes if unit == "special" else machine.vector_lanes)
    return 0


def matrix_cycles(block: Block, machine: Machine) -> float:
    return sum(cycles(op, machine) for op in block.walk() if KINDS[op.kind].unit == "matrix")


def step_cycles(body: Block, machine: Machine) -> float:
    """The time of one step of a loop in its steady state, when a role runs the ops in this order."""
    now = before = unit_free = 0.0
    ready: dict[Value, float] = {}
    for _ in range(4):
        before = max(now, unit_free)
        for op in body.ops:
            if op.kind == "issue":
                unit_free = max(now, unit_free) + cycles(op, machine)
                ready[op.results[1]] = unit_free + machine.product_latency
            elif op.kind == "await":
                now = max(now, ready.get(op.args[0], 0))
            else:
                now += cycles(op, machine)
        ready = {param: ready.get(passed, 0) for param, passed in zip(body.params[1:], body.yields)}
    return max(now, unit_free) - before


def registers_of(value: Value) -> int:
    if not isinstance(value.place, Registers):
        return 0
    per_register = 32 if value.dtype == boolean else 2 if value.dtype in HALVES else 1
    return cdiv(math.prod(value.place.counts(value.shape)), per_register)


def register_need(block: Block) -> int:
    """The most registers that a thread needs at once. Tiles that are made as they are consumed count for nothing."""
    free = index_tiles(block)
    for op in block.walk():
        if op.kind == "read" or (op.kind == "convert" and op.args[0].kind == "read"):
            free.add(op.result)

    def peak(block: Block, after: set[Value]) -> int:
        live, most = after | set(block.yields), 0
        for op in reversed(block.ops):
            most = max(most, sum(registers_of(value) for value in live - free))
            live -= set(op.results)
            through = live | (set(op.reads()) - set(op.args) if op.kind == "for" else set())
            most = max([most, *(peak(inner, through) for inner in op.blocks)])
            live |= set(op.reads())
        return most

    return peak(block, set()) + _ADDRESS_REGISTERS


def launch_registers(groups: int, machine: Machine) -> int:
    """What each thread starts with when a block of this many warp groups has a multiprocessor to itself."""
    return min(255, machine.registers // (groups * WARP_GROUP * 32) // 8 * 8)


def register_split(program: Program, machine: Machine, helper: int) -> int:
    """Registers for each math thread if the loading roles' group keeps `helper`."""
    groups = program.role("math").warps // WARP_GROUP
    if len(program.roles) == 1 or launch_registers(groups + 1, machine) == 255:
        return launch_registers(groups + (len(program.roles) > 1), machine)
    return min(248, (launch_registers(groups + 1, machine) * (groups + 1) - helper) // groups // 8 * 8)


def register_limit(program: Program, machine: Machine) -> int:
    return register_split(program, machine, HELPER_REGISTERS[-1])
