"""The price of each op on a GPU: what it asks of the multiprocessor's units, for one warp group.

Every choice of the compiler that weighs time, and the timed simulator, adds these up. A warp group has one warp on
each scheduler, so its instructions are counted for one warp. The counts follow the text that `emit` writes for the op.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping

from raddle.ir.channels import Channel
from raddle.ir.core import Op, Value
from raddle.ir.fields import Table
from raddle.ir.layouts import Registers
from raddle.ir.ops import FROM_BITS, KINDS, REDUCTIONS, ROUNDINGS, VIEWS
from raddle.ir.philox import BLOCK_WORDS
from raddle.ir.roles import Role
from raddle.ir.types import (
    FLOATS,
    HALVES,
    INTEGERS,
    QUARTERS,
    bfloat16,
    cdiv,
    float16,
    float32,
    int8,
    int32,
    int64,
    uint8,
)
from raddle.machines.capabilities import HOPPER
from raddle.machines.figures import GpuFigures
from raddle.machines.hopper import WARP_GROUP, WARP_LANES
from raddle.targets.nvidia.gathering import blocks_of
from raddle.targets.nvidia.mma import BLOCK_COLUMNS, READ_LINES
from raddle.targets.nvidia.registers import elements_per_thread
from raddle.targets.nvidia.shuffling import moves_of, shuffles_in
from raddle.targets.nvidia.wgmma import ROW_LANES, THREAD_ROWS, WGMMA, is_accumulator

# The units, as reports name them.
MATRIX_UNIT = "matrix unit"
INSTRUCTIONS = "instructions"
SPECIAL_UNIT = "special unit"
SHARED_MEMORY = "scratchpad"
L2 = "L2"
UNITS = (MATRIX_UNIT, INSTRUCTIONS, SPECIAL_UNIT, SHARED_MEMORY, L2)
LATENCY = "latency"  # no unit is busy for these cycles, but the warp waits for a result of its own
MULTICAST = "multicast"  # those of the cycles of the path from L2 for which another block has asked

Needs = Mapping[str, float]  # the cycles of each unit

# The instructions that ptxas makes of one element, where that is not one.
_PER_ELEMENT = {
    "make_operand": 1.25,
    "div": 6,
    "exp": 2,
    "log": 2,
    "log1p": 20,
    "tanh": 14,
    "sigmoid": 9,
    "exact_div": 11,
    "sqrt": 4,
    "exact_sqrt": 10,
    "pow": 60,
    "sin": 16,
    "cos": 17,
    "erf": 24,
    "integer_pow": 30,
    "floordiv": 24,
    "mod": 26,
}
# The same for 64-bit integers, where that is not two.
_PER_INT64 = {
    "mul": 3,
    "mulhi": 12,
    "integer_pow": 70,
    "maximum": 4,
    "minimum": 4,
    "abs": 6,
    "floordiv": 80,
    "mod": 85,
}
_PER_RANDOM_BLOCK = 44
_PER_RANDOM_NUMBER = 3  # more, to make a float of a word
_PER_DIVISION_BY_LITERAL = 5
_PER_HALF = 1.5  # more, to widen a 16-bit float for arithmetic and to narrow it again
_PER_HALF_OF_PAIR = 0.5  # where one instruction takes two
_PER_FIELD = 2  # a mask and a subtraction make a float, or a pair of them, of a few bits
_PER_TABLE = 2.5  # ten, mostly `prmt`, look up four codes
_PER_WIDE_TABLE = 3.5  # where a code's fourth bit is no sign
_PER_BYTE = 1  # more, to cut a narrow integer out of its word, or down to its bits
# Sums and products of floats have two pipes on each scheduler, and these have one. Each counts as so many instructions.
_ONE_PIPE = {"maximum", "minimum", "max", "min", "lt", "le", "eq", "ne", "where", "convert", "make_operand"}
_ONE_PIPE_WEIGHT = 1.5
_UNFOLDED = 1 / 6  # of work on coordinates alone; ptxas folds the rest, or does it once for many elements
_DEEPEST_FOLDED = 6  # ops in a chain of such work
_SPECIAL_TWICE = ("tanh", "sigmoid")  # these use the special unit twice for each element
_NOT_SPECIAL = ("sin", "cos", "random")  # these are long, but do not use it at all

# The instructions of one whole op, or of a part of one.
PER_SIGNAL = {"reserve": 4, "receive": 4, "acquire": 3, "wait": 3, "publish": 3, "release": 4}
_PER_OP = {**PER_SIGNAL, "fence": 12, "hold": 4}
_PER_PRODUCT = 4
_PER_WGMMA = 3
_PER_ENTRY = 3  # of a table, after the first: a test, a load and a zero
_PER_ADDRESS = 12  # of a tile in an array, of a box that TMA copies, or of an element that a thread copies
_PER_COPIED_ROW = 5  # to learn where a gathered row lies
_PER_ASYNCHRONOUS_COPY = 2  # of one thread's widest access
_PER_CHUNK_OF_WINDOW = 4  # for the same, with its address and its test
_PER_WIDENED_FRAGMENT = 48  # to turn the 16 8-bit floats that a lane reads at once into float16
_PER_GATHERED_INDEX = 3
_PER_SKIPPED_MULTIPLICATION = 6  # its factors are taken to be all 1
_PER_INVERSION = 100  # instructions' worth of waiting for a chain of a warp's own products

# Cycles for which a warp waits.
_SHUFFLE_LATENCY = 24
_SLICE_LATENCY = 30  # of a read for a slice of an operand, which has no other work between two waits for products
_CACHED_LOAD_LATENCY = 60  # of a scalar or a few elements, which mostly lie in L1

_WIDEST_ACCESS = 16  # bytes that one instruction moves for one thread
_COPIED_BATCH = 8  # plain loads that a thread of a copying role waits for together
_CACHED_GATHER = 1024  # elements; a larger gather comes from L2


def demands(op: Op, role: Role, machine: GpuFigures) -> Counter[str]:
    """The cycles of each unit that one warp group of the role needs for this op, which has no blocks."""
    return Counter(_PRICES.get(op.kind, _in_registers)(op, role, machine))


def fold_coordinates(needs: Counter[str], op: Op) -> None:
    """Takes from an op's needs what ptxas saves if it works on coordinates alone, as a triangular mask does.

    That depends on the code around the op. So it counts for a whole program, and not while a loop's order is open.
    """
    is_on_indices = KINDS[op.kind].elementwise and op.result.shape and op.result.dtype not in FLOATS
    if is_on_indices and _follows_from_coordinates(op.result):
        needs.update({INSTRUCTIONS: (_UNFOLDED - 1) * needs[INSTRUCTIONS]})


def unplaced_cycles(op: Op, machine: GpuFigures) -> float:
    """How long an op on tiles that have no layouts yet keeps its unit busy, if they can be dealt out evenly."""
    unit, size = KINDS[op.kind].unit, max(value.size for value in (*op.args, *op.results))
    if unit == "matrix":
        steps = op.args[0].shape[1] / WGMMA.depth(op.args[0].dtype)
        return op.result.size * steps * WGMMA.depth(float16) / machine.multiply_adds_per_cycle
    if unit == "special":
        return size / machine.special_lanes
    return size / machine.vector_lanes * (_instructions_per_element(op) * _weight(op) if unit == "vector" else 1)


def lone_cycles(needs: Counter[str], machine: GpuFigures) -> float:
    """How long a warp group with the multiprocessor to itself takes over some ops, but for products and copies.

    It hides most of the shorter kind of work, special or other, under the longer.
    """
    issuing = needs[INSTRUCTIONS] * 100 / machine.lone_issue_percent
    shorter, longer = sorted((issuing, needs[SPECIAL_UNIT]))
    return longer + shorter * machine.special_serial_percent / 100 + needs[LATENCY]


def interleaved_cycles(needs: Counter[str], machine: GpuFigures) -> float:
    """What one op adds to `lone_cycles`, if the ops around it have enough other work to hide its special work."""
    issuing = needs[INSTRUCTIONS] * 100 / machine.lone_issue_percent
    return issuing + needs[SPECIAL_UNIT] * machine.special_serial_percent / 100 + needs[LATENCY]


def product_cycles(needs: Counter[str], machine: GpuFigures) -> float:
    """How long a product with these needs keeps the matrix unit, which may have to wait for its operands' bytes."""
    return max(needs[MATRIX_UNIT], needs[SHARED_MEMORY]) + machine.product_gap


def signal_cycles(channel: Channel, machine: GpuFigures) -> int:
    """How long a channel's signals take to arrive. A lone warp group that passes tiles to itself only has to meet."""
    is_within_group = channel.stays_in_role and channel.producer.groups == 1
    return 0 if is_within_group else machine.signal_latency


def waits_for_l2(load: Op) -> bool:
    """Whether a `load` or a `gather` takes so much that it must come from L2, and not from the cache before that."""
    tile = load.result
    return bool(tile.shape) if load.kind == "load" else tile.size > _CACHED_GATHER


def wgmma_count(product: Op) -> int:
    """The instructions for the matrix unit that one warp group issues for a product."""
    strips, columns, steps = _product_extents(product)
    return strips * steps * cdiv(columns, WGMMA.columns[-1])


def counters_at_once(random: Op) -> int:
    """How many neighbouring elements of a `random` a thread takes together, in the hope that they share a block."""
    tile = random.result
    if not isinstance(tile.place, Registers):
        return 1
    if any(word.shape and word.registers.extents(word.shape)[-1] > 1 for word in random.args[1:]):  # keys differ
        return 1
    return math.gcd(BLOCK_WORDS, tile.place.innermost.run, tile.place.counts(tile.shape)[-1])


def _elements(op: Op) -> int:
    """The elements that one thread has of the op's largest tile."""
    return max(map(elements_per_thread, (*op.args, *op.results)), default=1)


def _bytes_per_group(tile: Value, role: Role) -> float:
    """One warp group's share of the tile's bytes."""
    return tile.size * tile.dtype.itemsize / role.groups


def _warps_per_group(role: Role) -> int:
    """The warps that share a group's work. A small role has fewer than a whole group's."""
    return min(role.warps, WARP_GROUP)


# Products.


def _product_extents(product: Op) -> tuple[int, int, int]:
    """One warp group's strips of rows, its columns, and the steps of the depth. Padding counts."""
    rows_per_thread, columns_per_thread = product.result.registers.counts(product.result.shape)
    steps = cdiv(product.args[0].shape[1], WGMMA.depth(product.args[0].dtype))
    return cdiv(rows_per_thread, THREAD_ROWS), columns_per_thread * ROW_LANES, steps


def _product(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of a product: a row of wgmmas for each strip of the result's rows, and each step of the depth."""
    strips, columns, steps = _product_extents(op)
    multiply_adds = strips * steps * WGMMA.rows * columns * WGMMA.depth(float16)  # a step of any type takes as long
    if machine.capability != HOPPER:
        return _product_of_warps(op, multiply_adds, machine)
    rows_read = columns  # of the right operand
    if op.args[op.left].in_scratchpad:
        rows_read += WGMMA.rows
    return {
        INSTRUCTIONS: _PER_PRODUCT + _PER_WGMMA * wgmma_count(op),
        MATRIX_UNIT: multiply_adds / machine.multiply_adds_per_cycle,
        SHARED_MEMORY: strips * steps * rows_read * WGMMA.depth_bytes / machine.scratchpad_bytes_per_cycle,
    }


def _product_of_warps(op: Op, multiply_adds: int, machine: GpuFigures) -> Needs:
    """The needs of a product by `mma.sync`. Each warp reads all of the right operand, and its rows of the left."""
    strips, columns, steps = _product_extents(op)
    reads = steps * (cdiv(columns, READ_LINES) + (strips if op.args[op.left].in_scratchpad else 0))
    instructions = steps * strips * columns // BLOCK_COLUMNS
    widening = 0
    if op.args[0].dtype in QUARTERS and not machine.multiplies_fp8:
        instructions, multiply_adds = 2 * instructions, 2 * multiply_adds
        widening = _PER_WIDENED_FRAGMENT * steps * (strips + cdiv(columns, READ_LINES))
    return {
        INSTRUCTIONS: instructions + reads + widening,
        MATRIX_UNIT: multiply_adds / machine.multiply_adds_per_cycle,
        SHARED_MEMORY: reads * WARP_GROUP * READ_LINES * WGMMA.depth_bytes / machine.scratchpad_bytes_per_cycle,
    }


# Moves.


def _copy(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of a `copy` from an array to shared memory."""
    tile, threads = op.args[1], WARP_LANES * role.warps
    moved = _bytes_per_group(tile, role)
    needs = {L2: moved / machine.fill_bytes_per_cycle, SHARED_MEMORY: moved / machine.scratchpad_bytes_per_cycle}
    if role.is_one_thread:  # it describes the tile to TMA, a box at a time
        needs[INSTRUCTIONS] = _PER_ADDRESS * len(tile.scratch.pieces(segments=op.attrs["window"].segments))
        needs[MULTICAST] = needs[L2] / 2 if "multicast" in op.attrs else 0
    elif op.attrs["channel"].threads_report_copies and not op.attrs["window"].rows:
        accesses = tile.size * tile.dtype.itemsize / _WIDEST_ACCESS / threads
        needs[INSTRUCTIONS] = _PER_ADDRESS + _PER_CHUNK_OF_WINDOW * accesses
        needs[INSTRUCTIONS] += 2 * (op.attrs["window"].segments - 1)  # a thread chooses its own segment's indices
    elif role.copies_asynchronously:
        accesses = tile.size * tile.dtype.itemsize / _WIDEST_ACCESS / threads
        rows = accesses / tile.scratch.panels  # of which a thread copies a part
        window = op.attrs["window"]
        if window.rows and window.rows.chunk:  # each has a place of its own, from all its indices
            rows = accesses * len(window.rows.axes)
        needs[INSTRUCTIONS] = 2 * _PER_ADDRESS + _PER_COPIED_ROW * rows + _PER_ASYNCHRONOUS_COPY * accesses
    else:
        needs[INSTRUCTIONS] = _PER_ADDRESS * tile.size / threads
        needs[LATENCY] = machine.copy_latency * (cdiv(tile.size, threads * _COPIED_BATCH) - 1)  # but for the last
    return needs


def _load_or_store(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of a move between an array and registers."""
    tile = op.result if op.kind == "load" else op.args[0]
    if op.attrs.get("entry"):  # it shares the address and the latency of an earlier entry of its table
        return {INSTRUCTIONS: _PER_ENTRY}
    if not tile.shape:
        return {INSTRUCTIONS: _PER_ADDRESS, LATENCY: _CACHED_LOAD_LATENCY if op.kind == "load" else 0}
    moved = _bytes_per_group(tile, role)
    needs = {L2: moved / machine.fill_bytes_per_cycle}
    if "staging" in op.attrs:  # the threads write it to shared memory, and TMA reads it there
        needs[INSTRUCTIONS] = _PER_ADDRESS + _elements(op)
        needs[SHARED_MEMORY] = moved / machine.scratchpad_bytes_per_cycle * 2
    elif isinstance(tile.place, Registers):
        accesses = _elements(op) / _run_length(tile)
        needs[INSTRUCTIONS] = _PER_ADDRESS + _elements(op) + 2 * accesses
        needs[SHARED_MEMORY] = _cache_cycles(tile, role, accesses)
    return needs


def _gather(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of a load whose indices are tiles. Each block, or else each element, has an address and a test."""
    blocks = blocks_of(op)
    tile, elements = op.result, _elements(op) / (len(blocks.picks) if blocks else 1)
    needs: dict[str, float] = {INSTRUCTIONS: _PER_ADDRESS + _PER_GATHERED_INDEX * len(op.args) * elements}
    if not waits_for_l2(op):
        return needs | {LATENCY: 2 * _CACHED_LOAD_LATENCY}
    moved = _bytes_per_group(tile, role)
    return needs | {L2: moved / machine.fill_bytes_per_cycle, SHARED_MEMORY: _cache_cycles(tile, role, elements)}


def _cache_cycles(tile: Value, role: Role, accesses: float) -> float:
    """The cycles of L1, which is one unit with shared memory. It takes the rows of a warp's access in turn."""
    rows = WARP_LANES // tile.registers.innermost.lanes if len(tile.shape) > 1 else 1
    return accesses * rows * _warps_per_group(role)


def _run_length(tile: Value) -> int:
    """The most neighbours that a thread can move with one instruction."""
    return math.gcd(tile.registers.innermost.run, _WIDEST_ACCESS // tile.dtype.itemsize, elements_per_thread(tile))


def _read_or_write(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of a move between shared memory and registers. Each access of a warp takes at least a cycle there."""
    shared, tile = op.args[0], op.result if op.kind == "read" else op.args[1]
    elements = _elements(op)
    if "offsets" in op.attrs:
        per_access = 1
    elif tile.dtype in HALVES and len(tile.shape) > 1 and is_accumulator(tile.registers):
        per_access = _WIDEST_ACCESS // tile.dtype.itemsize  # by ldmatrix or stmatrix
    elif len(tile.shape) == 1 or tile.registers.order == shared.scratch.order:
        per_access = _run_length(tile)
    else:
        per_access = 1
    accesses = elements / per_access
    if "repeat" in op.attrs:
        axis, times, *_ = op.attrs["repeat"]
        layout = tile.registers.along(tile.shape, axis)
        accesses = elements / max(1, math.gcd(times, layout.run), times * layout.registers_per_period // layout.period)
    # Bytes of integers are usually unpacked where they lie in their words, and a few addresses serve them all.
    is_packed = tile.dtype in (int8, uint8) or ("repeat" in op.attrs and op.attrs["repeat"].splits)
    unpacking = _PER_BYTE * elements if tile.dtype.itemsize == 1 else 0
    by_bytes = _bytes_per_group(tile, role) / machine.scratchpad_bytes_per_cycle
    return {
        INSTRUCTIONS: accesses if is_packed else 2 * accesses + unpacking,  # with its address
        SHARED_MEMORY: max(by_bytes, accesses * _warps_per_group(role)),
        LATENCY: _SLICE_LATENCY if "ahead" in op.attrs else 0,
    }


# Arithmetic.


def _reduction(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of a sum, a maximum or a minimum: within each thread, and then a level of shuffles at a time."""
    tile, axis = op.args[0], op.attrs["axis"]
    lanes_keep_parts = op.result.shape[axis] > 1
    levels = 0 if lanes_keep_parts else _levels(tile, axis)
    shuffles = levels * elements_per_thread(op.result)
    return {
        INSTRUCTIONS: _elements(op) * _weight(op) + 2 * shuffles,
        SHARED_MEMORY: shuffles * _warps_per_group(role),
        LATENCY: levels * _SHUFFLE_LATENCY,
    }


def _exponent(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of an `exponent`: a multiply-add for each element, a test of each top, and a branch."""
    return {INSTRUCTIONS: _elements(op) + 3 * elements_per_thread(op.args[1]) + 2}


def _running_sum(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of a `cumsum`. Each run of neighbours has a scan over the lanes, and two shuffles to pass it on."""
    tile, axis = op.args[0], op.attrs["axis"]
    levels = _levels(tile, axis) + 2
    shuffles = levels * _elements(op) / tile.registers.along(tile.shape, axis).run
    return {
        INSTRUCTIONS: _elements(op) + 2 * shuffles,
        SHARED_MEMORY: shuffles * _warps_per_group(role),
        LATENCY: levels * _SHUFFLE_LATENCY,
    }


def _pick(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of a `pick`: a shuffle for each element of its result."""
    shuffles = elements_per_thread(op.result)
    return {INSTRUCTIONS: shuffles, SHARED_MEMORY: shuffles * _warps_per_group(role), LATENCY: _SHUFFLE_LATENCY}


def _take(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of a `take` in registers: its shuffles, and a choice wherever lanes take from different registers."""
    moves = moves_of(op) or {}
    shuffles = len(shuffles_in(moves))
    choices = sum(max(0, len(each) - 1) for each in moves.values())
    return {
        INSTRUCTIONS: shuffles + choices * _ONE_PIPE_WEIGHT,
        SHARED_MEMORY: shuffles * _warps_per_group(role),
        LATENCY: _SHUFFLE_LATENCY if shuffles else 0,
    }


def _look_up(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of a `look_up`: a shuffle for each element, after any shift of its code."""
    shuffles = elements_per_thread(op.result)
    each = 1 + (1 if op.attrs["start"] else 0) + (_PER_HALF_OF_PAIR if op.result.dtype in HALVES else 0)
    return {INSTRUCTIONS: shuffles * each, SHARED_MEMORY: shuffles * _warps_per_group(role)}


def _levels(tile: Value, axis: int) -> int:
    """The levels of shuffles that combine the lanes along an axis of the tile."""
    return tile.registers.along(tile.shape, axis).lanes.bit_length() - 1


def _inversion(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of `invert_blocks`."""
    return {INSTRUCTIONS: 2 * _elements(op) + _PER_INVERSION}


def _in_registers(op: Op, role: Role, machine: GpuFigures) -> Needs:
    """The needs of any other op: instructions, and perhaps the special unit."""
    unit, elements = KINDS[op.kind].unit, _elements(op)
    if op.attrs.get("skip_ones"):
        return {INSTRUCTIONS: _PER_SKIPPED_MULTIPLICATION}
    if unit not in ("vector", "special"):
        return {INSTRUCTIONS: _PER_OP.get(op.kind, 0 if unit == "none" else 1)}

    needs = {INSTRUCTIONS: elements * _instructions_per_element(op) * _weight(op)}
    is_special = unit == "special" and op.kind not in _NOT_SPECIAL
    if is_special or op.kind in ROUNDINGS or _converts_integers(op):
        uses = 2 if op.kind in _SPECIAL_TWICE else 1
        needs[SPECIAL_UNIT] = elements * uses * WARP_LANES * _warps_per_group(role) / machine.special_lanes
    return needs


def _follows_from_coordinates(value: Value, depth: int = _DEEPEST_FOLDED) -> bool:
    """Whether a few ops make it of nothing but coordinates and literals, as they do a triangular mask."""
    if value.literal is not None or value.kind == "arange":
        return True
    if value.kind == "slice" and value.source.args[0].kind == "arange":
        return True
    if depth == 0 or value.op is None or not (value.kind in VIEWS or KINDS[value.kind].elementwise):
        return False
    return all(_follows_from_coordinates(arg, depth - 1) for arg in value.op.args)


def _weight(op: Op) -> float:
    """What each of the instructions for an op's elements counts as. All arithmetic on integers has one pipe."""
    return _ONE_PIPE_WEIGHT if op.kind in _ONE_PIPE or op.result.dtype not in FLOATS else 1


def _instructions_per_element(op: Op) -> float:
    """What ptxas makes of one element of an elementwise op."""
    result = op.result
    gives_halves = result.dtype in HALVES
    if op.kind == "stripes":
        return _instructions_for_stripes(op)
    if op.kind == "convert" and op.args[0].dtype in INTEGERS and result.dtype == int32:
        return 0  # a register holds any integer so
    if op.kind == "convert":
        widens = op.args[0].dtype != float32
        return (1 if widens else 0) + _PER_HALF_OF_PAIR if gives_halves else 1
    if op.kind == "unpack":
        return _instructions_to_unpack(op)
    if op.kind == "random":
        return _PER_RANDOM_BLOCK / counters_at_once(op) + _PER_RANDOM_NUMBER
    if op.kind in ("to_bits", *FROM_BITS.values()):
        return 0 if float32 in (op.args[0].dtype, result.dtype) else 1
    if _joins_a_multiplication(op):
        return 0
    if gives_halves and op.kind in ("add", "sub", "mul"):
        return _PER_HALF_OF_PAIR
    if gives_halves and op.kind == "where" and all(arg.shape in ((), result.shape) for arg in op.args[-2:]):
        return _PER_HALF_OF_PAIR
    if op.args and op.args[-1].dtype == int64:
        return _instructions_for_int64(op)
    if op.kind in ("floordiv", "mod") and (divisor := op.args[1].literal) is not None:
        return 1 if int(divisor).bit_count() == 1 else _PER_DIVISION_BY_LITERAL
    instructions = _PER_ELEMENT.get(op.kind, 1)
    if gives_halves:
        return instructions + _PER_HALF
    return instructions + _PER_BYTE if result.dtype.kind in "iu" and result.dtype.itemsize < 4 else instructions


def _instructions_for_int64(op: Op) -> float:
    """Those for one element of an op on 64-bit integers, each of which is two registers."""
    if op.kind in ("floordiv", "mod") and (divisor := op.args[1].literal) is not None:
        return 2 if int(divisor).bit_count() == 1 else 4 * _PER_DIVISION_BY_LITERAL
    return _PER_INT64.get(op.kind, 2)


def _instructions_for_stripes(op: Op) -> float:
    """Those for one element: none, unless threads differ in which stripe a register has, and must choose."""
    axis, times, *_ = op.attrs["repeat"]
    layout = op.result.place.along(op.result.shape, axis) if isinstance(op.result.place, Registers) else None
    return 0 if layout is None or times % layout.period == 0 else 1 / layout.run


def _instructions_to_unpack(op: Op) -> float:
    """Those for one element: a mask and a subtraction. A pair is first put side by side, and may need one step more."""
    field = op.attrs["field"]
    if isinstance(field, Table):
        return _PER_WIDE_TABLE if len(field.entries) > 8 and not field.has_sign_bit else _PER_TABLE
    if op.result.dtype not in HALVES:
        return _PER_FIELD
    fills_a_byte = op.result.dtype == bfloat16 and field.start % 8 + field.width >= 8
    spared = 1 if field.least == field.base_in(op.result.dtype) else 0  # there is then nothing to take away
    return (_PER_FIELD + (2 if fills_a_byte else 1) - spared) * _PER_HALF_OF_PAIR


def _joins_a_multiplication(op: Op) -> bool:
    """Whether the op adds a product of float32 tiles, so that the two become one multiply-add."""
    result = op.result
    if op.kind != "add" or result.dtype != float32 or not result.shape:
        return False
    products = [arg for arg in op.args if arg.kind == "mul" and arg.shape == result.shape]
    return any(not product.source.attrs.get("skip_ones") for product in products)


def _converts_integers(op: Op) -> bool:
    """Whether the op converts a tile of integers to floats, which takes the special unit."""
    return op.kind == "convert" and op.args[0].dtype in INTEGERS and op.result.dtype in FLOATS and bool(op.result.shape)


_PRICES: dict[str, Callable[[Op, Role, GpuFigures], Needs]] = {
    "dot": _product,
    "issue": _product,
    "copy": _copy,
    "load": _load_or_store,
    "store": _load_or_store,
    "gather": _gather,
    "read": _read_or_write,
    "write": _read_or_write,
    "pick": _pick,
    "take": _take,
    "look_up": _look_up,
    "extreme": _reduction,
    "exponent": _exponent,
    "cumsum": _running_sum,
    "invert_blocks": _inversion,
    **dict.fromkeys(REDUCTIONS, _reduction),
}
