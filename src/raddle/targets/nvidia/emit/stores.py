"""Stores to arrays that each thread does for itself, without TMA. What lies outside an array is not stored.

Most have two branches, between which the kernel chooses as it runs. One is for a window that lies well, and stores
whole runs, or tests less. The other takes one element at a time.
"""

from raddle.analysis.values import is_matrix
from raddle.ir.core import Op, Value
from raddle.ir.types import HALVES, float32
from raddle.machines.capabilities import HOPPER
from raddle.targets.nvidia.emit.atomics import moves_runs, storing, storing_run
from raddle.targets.nvidia.emit.layouts import ThreadArray
from raddle.targets.nvidia.emit.memory import Access, axis_of_runs
from raddle.targets.nvidia.emit.runs import Elements, Runs, encoded_scalar, run_width
from raddle.targets.nvidia.emit.trading import trading
from raddle.targets.nvidia.emit.writer import Writer, all_of
from raddle.targets.nvidia.mma import BLOCK_COLUMNS, WARP_COLUMNS
from raddle.targets.nvidia.wgmma import ROW_LANES

_TRADING_ROWS = 4  # of the 8 that a warp's lanes have; an atomic add then covers 64 bytes of each of 2


def store(w: Writer, op: Op) -> None:
    """Writes the store, or the atomic add, of a scalar or of a tile in registers."""
    value = op.args[0]
    with w.block(""):
        access = Access(w, op)
        if value.shape:
            _store_tile(w, op, access)
        else:
            conditions = ["warp == 0 && lane == 0", *access.exists([])]
            w.line(f"if ({all_of(conditions)}) {storing(w, op, 'origin', encoded_scalar(w, value))};")


def _store_tile(w: Writer, op: Op, access: Access) -> None:
    """Writes a branch that stores the tile faster, if there can be one, and then the stores of single elements."""
    tile, elements = op.args[0], Elements(op.args[0])
    axis = axis_of_runs(op, tile) if moves_runs(op) else None
    has_branch = axis is not None or _adds_single_floats(w, op)
    if _adds_single_floats(w, op):
        _add_within_array(w, op, access, axis)
    elif axis is not None and tile.dtype in HALVES and "atomic" not in op.attrs and _can_trade(w, tile, axis):
        _store_traded(w, access, tile, axis)
    elif axis is not None:
        width = run_width(tile, axis)
        runs = Runs(tile, width)
        with w.block(f"if ({access.suits_runs(axis, width)})"):
            conditions = is_first_holder(w, tile) + access.can_move(tile, runs.index, known_axis=axis)
            runs.store(w, storing_run(w, op, access.of_element(tile, runs.index), width), conditions)

    with w.block("else" if has_branch else ""):
        conditions = is_first_holder(w, tile) + access.can_move(tile, elements.index)
        statement = storing(w, op, access.of_element(tile, elements.index), elements.encoded(w))
        w.line(f"{elements.loops} if ({all_of(conditions)}) {statement};")


def _adds_single_floats(w: Writer, op: Op) -> bool:
    """Whether the op adds float32 atomically, on a GPU that has no instruction to add several at once."""
    return op.attrs.get("atomic") == "add" and op.args[0].dtype == float32 and w.program.capability < HOPPER


def _can_trade(w: Writer, tile: Value, axis: int) -> bool:
    """Whether it is a matrix of sums, of which each warp has 32 neighbours along this axis. Hopper has TMA instead."""
    layout = tile.registers
    is_whole = tile.shape[axis] % max(WARP_COLUMNS, layout.innermost.period) == 0
    return w.program.capability != HOPPER and layout.of_matrix_unit and is_matrix(tile) and is_whole


def _store_traded(w: Writer, access: Access, tile: Value, axis: int) -> None:
    """Writes the branch in which the four lanes of each row trade their pairs, so that each stores 16 bytes."""
    array, width = ThreadArray(tile), 2 * ROW_LANES
    index = *array.outer, f"j * {width}"
    address = f"{access.of_element(tile, index)} + lane % {ROW_LANES} * {width - 2}"
    exists = all_of(access.can_move(tile, index, known_axis=axis))
    with w.block(f"if ({access.suits_runs(axis, width)}) {array.each_row} EACH(j, {array.columns // width})"):
        w.line(trading(w, "u32", ROW_LANES, f"{w.name(tile)}[{array.row}][j * {ROW_LANES} + i]"))
        w.line(f"if ({exists}) store_whole({address}, v);")


def _add_within_array(w: Writer, op: Op, access: Access, axis: int | None) -> None:
    """Writes the branch of an atomic add for a window that lies inside its array.

    Its elements then need no tests, of each of which ptxas would make a branch.
    """
    tile, elements = op.args[0], Elements(op.args[0])
    with w.block(f"if ({access.lies_inside()})"):
        if axis is not None and _can_trade(w, tile, axis) and not w.inside(tile, *elements.index):
            _add_traded(w, op, access)
        else:
            conditions = is_first_holder(w, tile) + w.inside(tile, *elements.index)
            statement = storing(w, op, access.of_element(tile, elements.index), elements.encoded(w))
            w.line(f"{elements.loops} if ({all_of(conditions)}) {statement};")


def _add_traded(w: Writer, op: Op, access: Access) -> None:
    """Writes atomic adds for which the lanes of neighbouring rows first trade, so that each covers fewer rows.

    A lane has columns 0, 1, 8 and 9 of its row, counted from its first. Afterwards, it has one of those in four rows.
    """
    tile, count = op.args[0], _TRADING_ROWS
    array, layout = ThreadArray(tile), tile.registers
    place = f"(int)(lane / {ROW_LANES} % {count})"  # among the lanes that trade
    row, column = layout.in_stored_order(w.first_coordinates(tile), "0")
    first = [f"({row} - {place})", f"({column} + {place} % 2 + {place} / 2 * {BLOCK_COLUMNS})"]
    down, across = layout.in_stored_order(w.steps(tile, "r", f"j * {count}"), "0")
    steps = access.offset_terms(layout.in_tile_order(tile.shape, [f"({down} + i)", across]))
    address = " + ".join([f"({access.at(layout.in_tile_order(tile.shape, first))})", *steps])
    with w.block(f"EACH(r, {array.rows}) EACH(j, {array.columns // count})"):
        w.line(trading(w, "float", count, f"{w.name(tile)}[r][j * {count} + i]", lane_stride=ROW_LANES))
        w.line(f"EACH(i, {count}) {storing(w, op, address, 'v.at[i]')};")


def is_first_holder(w: Writer, tile: Value) -> list[str]:
    """Returns the conditions for a thread to be the first of those that hold the same elements.

    Along an axis of extent 1 many threads hold each element, and only one may store it.
    """
    layout = tile.registers
    repeated = [axis for axis, extent in zip(layout.axes, layout.extents(tile.shape)) if extent == 1]
    return [f"{w.coordinate(axis, '0')} == 0" for axis in repeated]
