"""The modelled time of commands and of statements, and the number of residents that follows from it."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from raddle.analysis.statements import before_rounding, gone_through, lane_axis, sunk, tree
from raddle.analysis.typical import TYPICAL_TRIPS
from raddle.analysis.values import is_zero
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.types import cdiv, float32, int32, round_up
from raddle.machines.figures import ChipFigures
from raddle.targets.chips.instructions import chip_of, cores_of, takes_whole_rows

# The units, as reports name them.
MATRIX_UNIT = "matrix unit"
WORKERS = "workers"
DMA_ENGINE = "DMA"
_LATENCY = "latency"  # no unit is busy then, but the work item waits


class _Counts(NamedTuple):
    """The instructions that a worker runs."""

    each_statement: int  # for its slots, its waits and its bounds
    each_share: int
    each_vector: int  # for the loop, and to write or store it
    shuffle: int  # to move a vector's lanes
    resizing: int  # to change the width of its elements
    special: int  # for a function such as exp
    of_kinds: Mapping[str, int]  # for the ops that take other counts than those, or than 1


_AS_VECTORS = _Counts(0, 0, each_vector=3, shuffle=1, resizing=8, special=16, of_kinds={})  # guesses
# Where each lane is a thread. These were counted in Virgo's emulator, and a test compares them with it.
_AS_THREADS = _Counts(
    each_statement=22,
    each_share=8,
    each_vector=1,
    shuffle=2,
    resizing=25,
    special=100,
    of_kinds={"exp2": 19, "exp": 20, "rsqrt": 68, "sigmoid": 85, "log": 158, "log2": 157, "cumsum": 58}
    | {"maximum": 6, "minimum": 6, "max": 6, "min": 6, "where": 6, "lt": 3, "le": 3, "eq": 3, "ne": 3},
)


class CommandCycles(NamedTuple):
    """How long a command keeps its unit."""

    arithmetic: float
    moves: float  # of tiles


def cycles(op: Op, machine: ChipFigures) -> float:
    """How long a product, a copy or a statement keeps its unit busy. Any other op is a part of some statement."""
    if op.kind == "dot":
        return _product_cycles(op, machine)
    if op.kind == "copy":
        return sum(command_cycles(op, machine))
    if op.kind == "write" and op.role and op.role.commands_units:
        return command_cycles(op, machine).moves
    tile = sunk(op)
    return worker_cycles(op, tile, machine, op.role.warps) if tile and op.role else 0


def command_cycles(op: Op, machine: ChipFigures) -> CommandCycles:
    """The cycles of a copy, or of a statement of the control role, which the matrix unit runs."""
    tile = op.args[1]
    if op.kind == "copy":
        return CommandCycles(0, tile.size * tile.dtype.itemsize / machine.fill_bytes_per_cycle)
    made = before_rounding(tile)
    accumulates = len(made.source.args) == 3
    tiles_moved = 2 if accumulates else 1  # the result goes out, and an accumulator comes in first
    if chip_of(machine) and (accumulates or is_zero(made)):  # on a chip, a sum stays in the unit until it is moved
        tiles_moved = 0
    moves = tiles_moved * tile.size * tile.dtype.itemsize / machine.scratchpad_bytes_per_cycle
    return CommandCycles(_product_cycles(made.source, machine) if made.kind == "dot" else 0, moves)


def _product_cycles(product: Op, machine: ChipFigures) -> float:
    """The cycles of a product's arithmetic, which the matrix unit does in whole tiles of its own."""
    extents = (*product.result.shape, product.args[0].shape[1])
    rows, columns, depth = (round_up(extent, machine.matrix_tile) for extent in extents)
    return rows * columns * depth / machine.multiply_adds_per_cycle


def worker_cycles(sink: Op, tile: Value, machine: ChipFigures, workers: float) -> float:
    """The cycles that this many workers take over the statement that ends in `sink`, which takes this fused tile."""
    chip = chip_of(machine)
    counts = _AS_THREADS if chip and chip.lanes_are_threads else _AS_VECTORS
    per_vector = _vector_cycles(sink, tile, machine, counts)
    whole = gone_through(tile)
    extent = whole.shape[lane_axis(whole)]
    rows, vectors_per_row = whole.size // extent, cdiv(extent, machine.lanes)

    # The workers take shares in turn. A reduction or a scan keeps all that it combines in one share.
    if whole is tile and takes_whole_rows(rows, chip, machine):
        shares = rows
        per_share = vectors_per_row * per_vector
    elif whole is tile:
        shares = rows * vectors_per_row
        per_share = per_vector
    elif tile.source.attrs["axis"] == lane_axis(whole):
        is_counted_whole = tile.kind == "cumsum" and "cumsum" in counts.of_kinds  # with its work across the lanes
        combining = 0 if is_counted_whole else _instructions(tile.source, machine, counts)
        across_lanes = machine.lanes.bit_length() * (counts.shuffle + combining)
        shares = rows
        per_share = vectors_per_row * per_vector + across_lanes * machine.instruction_cycles
    else:
        shares = vectors_per_row
        per_share = rows * per_vector

    rounds = -(-shares // workers)  # rounded up; `workers` may be a fraction
    if cores_of(machine) > 1:  # a core's workers take turns, so those that have a share more gain the rest's turns
        rounds = max(1, round_up(shares, cores_of(machine)) / workers)
    meeting = machine.barrier_cycles if workers > 1 else 0
    indexing = rounds * counts.each_share + counts.each_statement
    return rounds * per_share + indexing * machine.instruction_cycles + meeting


def _vector_cycles(sink: Op, tile: Value, machine: ChipFigures, counts: _Counts) -> float:
    """The cycles that one worker takes over one vector of a statement: its instructions, and its traffic to arrays."""
    ops = tree(tile)
    instructions = counts.each_vector + sum(_instructions(op, machine, counts) for op in ops)
    bytes_per_lane = sum(op.result.dtype.itemsize for op in ops if op.kind == "load")
    if sink.kind == "store":
        bytes_per_lane += sink.args[0].dtype.itemsize
    return instructions * machine.instruction_cycles + bytes_per_lane * machine.lanes / machine.worker_bytes_per_cycle


def _instructions(op: Op, machine: ChipFigures, counts: _Counts) -> int:
    """The instructions that an op within a statement takes for each vector."""
    if op.kind == "transpose" and min(op.result.shape) > 1:
        return machine.lanes  # a gather, or its addresses
    if op.kind in VIEWS:
        return 0
    if op.kind in counts.of_kinds:
        return counts.of_kinds[op.kind]
    if KINDS[op.kind].unit == "special":
        return counts.special
    if op.kind == "convert" and not {op.result.dtype, op.args[0].dtype} <= {float32, int32}:
        return counts.resizing
    return 1


def _typical_needs(block: Block, machine: ChipFigures, workers: float) -> Counter[str]:
    """The cycles that the block asks of each unit, if each loop has a typical number of steps and each branch runs."""
    needs: Counter[str] = Counter()
    for op in block.ops:
        trips = TYPICAL_TRIPS if op.kind == "for" else 1
        for inner in op.blocks:
            needs.update({unit: time * trips for unit, time in _typical_needs(inner, machine, workers).items()})
        if op.kind == "copy":
            needs.update({DMA_ENGINE: sum(command_cycles(op, machine))})
        elif op.kind == "write" and op.role and op.role.commands_units:
            needs.update({MATRIX_UNIT: sum(command_cycles(op, machine))})
            needs[_LATENCY] += machine.command_latency + 2 * machine.signal_latency  # a signal there, and one back
        elif tile := sunk(op):
            needs.update({WORKERS: worker_cycles(op, tile, machine, workers)})
    return needs


def best_residents(program: Program, machine: ChipFigures, most: int, items: int | None = None) -> int:
    """How many work items to keep in flight, up to `most`, in a launch of this many items or of very many.

    With more residents each has fewer workers, but they hide each other's waits.
    """

    def launch_cycles(residents: int) -> float:
        needs = _typical_needs(program.body, machine, machine.workers / residents / len(program.computing_roles))
        one_item = needs[WORKERS] + needs[MATRIX_UNIT] + needs[_LATENCY]
        one_round = max(one_item, residents * needs[MATRIX_UNIT], residents * needs[DMA_ENGINE])
        rounds = 1 / residents if items is None else cdiv(items, residents)
        return rounds * one_round

    return min(range(1, most + 1), key=launch_cycles)
