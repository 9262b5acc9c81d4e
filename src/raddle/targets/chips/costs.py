"""The modelled time of commands and of statements."""

from collections import Counter

from raddle.analysis.statements import gone_through, lane_axis, sunk, tree
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.types import cdiv, float32, int32, round_up
from raddle.machines import Machine
from raddle.passes.cost import TYPICAL_TRIPS

_LOOP, _SPECIAL, _NARROW = 2, 16, 8  # instructions, for a vector: of the loop; of a function; to change its width


def command_cycles(op: Op, machine: Machine) -> tuple[float, float]:
    """Of a copy, or of a statement of the control role: the cycles of arithmetic, and those of moving tiles."""
    tile = op.args[1]
    if op.kind == "copy":
        return 0, tile.size * tile.dtype.itemsize / machine.fill_bytes_per_cycle
    moves = (1 + (len(tile.source.args) == 3)) * tile.size * tile.dtype.itemsize / machine.scratchpad_bytes_per_cycle
    if tile.kind != "dot":
        return 0, moves
    rows, columns, depth = (round_up(n, machine.matrix_tile) for n in (*tile.shape, tile.source.args[0].shape[1]))
    return rows * columns * depth / machine.multiply_adds_per_cycle, moves


def worker_cycles(sink: Op, tile: Value, machine: Machine, workers: float) -> float:
    whole, lanes, ops = gone_through(tile), machine.lanes, tree(tile)
    extent = whole.shape[lane_axis(whole)]
    instructions, moved = float(_LOOP), sink.args[0].dtype.itemsize * lanes * (sink.kind == "store")
    for op in ops:
        narrow = op.kind == "convert" and not {op.result.dtype, op.args[0].dtype} <= {float32, int32}
        if op.kind == "transpose" and min(op.result.shape) > 1:
            instructions += lanes  # a gather
        elif op.kind not in VIEWS:
            instructions += _SPECIAL if KINDS[op.kind].unit == "special" else _NARROW if narrow else 1
        moved += op.result.dtype.itemsize * lanes * (op.kind == "load")
    each = (instructions + 1) * machine.instruction_cycles + moved / machine.worker_bytes_per_cycle
    rows, vectors = whole.size // extent, cdiv(extent, lanes)
    if whole is tile:
        shares, time = rows * vectors, each
    elif tile.source.attrs["axis"] == lane_axis(whole):
        shares, time = rows, vectors * each + 2 * lanes.bit_length() * machine.instruction_cycles
    else:
        shares, time = vectors, rows * each
    return -(-shares // workers) * time + machine.barrier_cycles * (workers > 1)


def _typical(block: Block, machine: Machine, workers: float) -> Counter[str]:
    needs: Counter[str] = Counter()
    for op in block.ops:
        trips = TYPICAL_TRIPS if op.kind == "for" else 1
        for inner in op.blocks:
            needs.update({unit: time * trips for unit, time in _typical(inner, machine, workers).items()})
        if op.kind == "copy" or (op.kind == "write" and op.role and op.role.commands_units):
            unit = "DMA" if op.kind == "copy" else "matrix unit"
            needs.update({unit: sum(command_cycles(op, machine))})
            needs["latency"] += (machine.command_latency + 2 * machine.signal_latency) * (op.kind != "copy")
        elif tile := sunk(op):
            needs.update({"workers": worker_cycles(op, tile, machine, workers)})
    return needs


def best_residents(program: Program, machine: Machine, most: int, items: int | None = None) -> int:
    """How many work items to keep in flight. Each has fewer workers then, but they hide each other's waits."""

    def time(residents: int) -> float:
        needs = _typical(program.body, machine, machine.workers / residents / len(program.math_roles))
        alone = needs["workers"] + needs["matrix unit"] + needs["latency"]
        rounds = 1 / residents if items is None else cdiv(items, residents)
        return rounds * max(alone, residents * needs["matrix unit"], residents * needs["DMA"])

    return min(range(1, most + 1), key=time)
