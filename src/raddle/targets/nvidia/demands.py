"""What each op asks of the multiprocessor's units, for one warp group. The timed simulator adds these up.

A warp group has one warp on each scheduler, so its instructions are counted for one warp.
"""

from collections import Counter

from raddle.ir.core import Op, Value
from raddle.ir.ops import KINDS, REDUCTIONS
from raddle.ir.roles import Role
from raddle.ir.types import HALVES, cdiv, float16
from raddle.machines.figures import GpuFigures
from raddle.machines.hopper import WARP_GROUP, WARP_LANES
from raddle.targets.nvidia.registers import elements_per_thread
from raddle.targets.nvidia.wgmma import THREAD_ROWS, WGMMA

# The units, as reports name them.
MATRIX_UNIT = "matrix unit"
INSTRUCTIONS = "instructions"
SPECIAL_UNIT = "special unit"
SHARED_MEMORY = "scratchpad"
L2 = "L2"
UNITS = (MATRIX_UNIT, INSTRUCTIONS, SPECIAL_UNIT, SHARED_MEMORY, L2)

_Needs = dict[str, float]  # the cycles of each unit

# The instructions that ptxas makes of one element, where that is not one.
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
_PER_HALF = 1.5  # more, to widen a 16-bit float for arithmetic and to narrow it again
_PER_HALF_CONVERTED = 0.5  # one instruction converts a pair
_SPECIAL_TWICE = ("tanh", "sigmoid")  # these use the special unit twice for each element

# The instructions of one whole op, or of a part of one.
_PER_OP = {"reserve": 4, "receive": 4, "acquire": 3, "wait": 3, "publish": 3, "release": 4, "fence": 12, "hold": 4}
_PER_PRODUCT = 4
_PER_WGMMA = 3
_PER_SPILL = 32  # at each product, for each register that the role is short of
_PER_ADDRESS = 12  # of a tile in an array, of a box that TMA copies, or of an element that a thread copies
_PER_GATHERED_INDEX = 3
_PER_SHUFFLE = 4
_PER_CHAIN = 100  # instructions' worth of waiting, where each needs the one before
_PER_SKIPPED_MULTIPLICATION = 6  # its factors are taken to be all 1


def demands(op: Op, role: Role, machine: GpuFigures) -> Counter[str]:
    """The cycles of each unit that one warp group of the role needs for this op, which has no blocks."""
    if op.kind == "issue":
        return Counter(_product(op, role, machine))
    if op.kind == "copy":
        return Counter(_copy(op, role, machine))
    if op.kind in ("load", "store"):
        return Counter(_load_or_store(op, role, machine))
    if op.kind in ("read", "write"):
        return Counter(_read_or_write(op, role, machine))
    return Counter(_in_registers(op, machine))


def _elements(op: Op) -> int:
    """The elements that one thread has of the op's largest tile."""
    return max(map(elements_per_thread, (*op.args, *op.results)), default=1)


def _bytes_per_group(tile: Value, role: Role) -> float:
    """One warp group's share of the tile's bytes."""
    return tile.size * tile.dtype.itemsize / role.groups


def _product(op: Op, role: Role, machine: GpuFigures) -> _Needs:
    """The needs of an `issue`: a row of wgmmas for each strip of the result's rows, and each step of the depth."""
    rows_per_thread, _ = op.result.registers.counts(op.result.shape)
    strips = rows_per_thread // THREAD_ROWS
    steps = op.args[0].shape[1] // WGMMA.depth(op.args[0].dtype)
    columns = op.result.shape[1 - op.left]
    multiply_adds = strips * steps * WGMMA.rows * columns * WGMMA.depth(float16)  # a step of any type takes as long

    rows_read = columns  # of the right operand
    if op.args[op.left].in_scratchpad:
        rows_read += WGMMA.rows
    wgmmas = strips * steps * cdiv(columns, WGMMA.columns[-1])
    spills = max(0, role.need - role.registers)
    return {
        INSTRUCTIONS: _PER_PRODUCT + _PER_WGMMA * wgmmas + _PER_SPILL * spills,
        MATRIX_UNIT: multiply_adds / machine.multiply_adds_per_cycle,
        SHARED_MEMORY: strips * steps * rows_read * WGMMA.depth_bytes / machine.scratchpad_bytes_per_cycle,
    }


def _copy(op: Op, role: Role, machine: GpuFigures) -> _Needs:
    """The needs of a `copy` from an array to shared memory."""
    tile = op.args[1]
    instructions: float
    if role.is_one_thread:  # it describes the tile to TMA, a box at a time
        instructions = _PER_ADDRESS * len(tile.scratch.pieces())
    else:
        instructions = _PER_ADDRESS * tile.size / WARP_LANES / role.warps
    moved = _bytes_per_group(tile, role)
    return {
        INSTRUCTIONS: instructions,
        L2: moved / machine.fill_bytes_per_cycle,
        SHARED_MEMORY: moved / machine.scratchpad_bytes_per_cycle,
    }


def _load_or_store(op: Op, role: Role, machine: GpuFigures) -> _Needs:
    """The needs of a move between an array and registers."""
    tile = op.result if op.kind == "load" else op.args[0]
    moved = _bytes_per_group(tile, role)
    is_staged = "staging" in op.attrs
    per_element = 1 if is_staged else 2
    needs = {INSTRUCTIONS: _PER_ADDRESS + _elements(op) * per_element, L2: moved / machine.fill_bytes_per_cycle}
    if is_staged:  # the threads write it to shared memory, and TMA reads it there
        needs[SHARED_MEMORY] = moved / machine.scratchpad_bytes_per_cycle * 2
    return needs


def _read_or_write(op: Op, role: Role, machine: GpuFigures) -> _Needs:
    """The needs of a move between shared memory and registers. Neighbours in a thread go in pairs."""
    tile = op.result if op.kind == "read" else op.args[1]
    per_instruction = min(2, tile.registers.innermost.run)
    return {
        INSTRUCTIONS: _elements(op) / per_instruction,
        SHARED_MEMORY: _bytes_per_group(tile, role) / machine.scratchpad_bytes_per_cycle,
    }


def _in_registers(op: Op, machine: GpuFigures) -> _Needs:
    """The needs of any other op: instructions, and perhaps the special unit."""
    unit, elements = KINDS[op.kind].unit, _elements(op)
    if op.kind == "gather":
        return {INSTRUCTIONS: _PER_CHAIN + _PER_GATHERED_INDEX * len(op.args) * elements}
    if op.kind in REDUCTIONS:
        return {INSTRUCTIONS: elements + _PER_SHUFFLE * _shuffles(op) * elements_per_thread(op.result)}
    if op.kind in ("cumsum", "invert_blocks"):  # chains of shuffles, or of a warp's own products
        return {INSTRUCTIONS: 2 * elements + _PER_CHAIN}
    if op.attrs.get("skip_ones"):
        return {INSTRUCTIONS: _PER_SKIPPED_MULTIPLICATION}
    if unit not in ("vector", "special"):
        return {INSTRUCTIONS: _PER_OP.get(op.kind, 0 if unit == "none" else 1)}

    needs = {INSTRUCTIONS: elements * _instructions_per_element(op)}
    if unit == "special" or _converts_integers(op):
        uses = 2 if op.kind in _SPECIAL_TWICE else 1
        needs[SPECIAL_UNIT] = elements * uses * WARP_LANES * WARP_GROUP / machine.special_lanes
    return needs


def _shuffles(reduction: Op) -> int:
    """The levels of shuffles that combine each result across lanes. There are none if the lanes keep their parts."""
    tile, axis = reduction.args[0], reduction.attrs["axis"]
    if reduction.result.shape[axis] > 1:
        return 0
    return tile.registers.along(tile.shape, axis).lanes.bit_length() - 1


def _instructions_per_element(op: Op) -> float:
    """What ptxas makes of one element of an elementwise op."""
    gives_halves = op.result.dtype in HALVES
    if op.kind == "convert":
        return _PER_HALF_CONVERTED if gives_halves else 1
    instructions = _PER_ELEMENT.get(op.kind, 1)
    return instructions + _PER_HALF if gives_halves else instructions


def _converts_integers(op: Op) -> bool:
    """Whether the op converts a tile of integers, which takes the special unit."""
    return op.kind == "convert" and op.args[0].dtype.kind in "iu" and bool(op.args[0].shape)
