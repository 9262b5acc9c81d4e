"""The steps of `place` that lay out the tiles in shared memory, and that say which stores may leave through it."""

from collections.abc import Mapping, Set
from dataclasses import replace

from raddle.analysis.flow import dependents
from raddle.analysis.integers import never_negative
from raddle.analysis.values import viewed
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import users
from raddle.ir.layouts import BY_COLUMNS, BY_ROWS, Order, Scratch
from raddle.ir.types import HALVES, Shape, float32, int32, round_up
from raddle.targets.matrix import MatrixInstruction
from raddle.targets.nvidia.copying import clipping_obstacle, copy_engine_obstacle
from raddle.targets.nvidia.passes.place.depths import order_of_load, turn_along_depths
from raddle.targets.nvidia.passes.place.stashes import is_shared

WIDEST_SUMS = 128  # columns of an atomic add that a warp stages at once

_Users = Mapping[Value, list[Op]]


def lay_out_shared_memory(body: Block, matrix: MatrixInstruction, is_compact: bool) -> None:
    """Gives every tile in shared memory its layout.

    A loaded tile lies as it does in its array, and a stashed one as it does in registers, unless a product needs it
    the other way. It is swizzled if it is a loaded matrix, or an operand of a product.
    """
    needed_orders = turn_along_depths(body, matrix)
    uses = users(body)
    products = [op for op in body.walk() if op.kind == "dot"]
    operands = {viewed(operand) for op in products for operand in op.args[:2]}
    for op in body.walk():
        if op.kind == "transpose" and op.args[0].in_scratchpad:
            op.result.place = op.args[0].scratch.transposed()
        elif op.kind == "slice":
            op.result.place = op.args[0].scratch.sliced(op.result.shape, op.attrs["axis"], op.attrs["start"])
        elif op.kind == "load" and is_shared(op.result):
            window = op.attrs["window"]
            op.result.place = _layout(op.result, uses, order_of_load(window), swizzled=len(window.axes) == 2)
        elif op.kind == "stash":
            order = _order_of_stash(op.args[0], may_turn=is_compact and op.result not in operands)
            order = needed_orders.get(op.result, order)
            op.result.place = _layout(op.result, uses, order, swizzled=matrix.reads_swizzled and op.result in operands)


def _order_of_stash(tile: Value, may_turn: bool) -> Order:
    """Returns how a tile from registers is to lie. A vector that `may_turn` lies in one row, as rows are padded."""
    if len(tile.shape) != 2:
        return BY_ROWS
    if not may_turn or min(tile.shape) > 1 or tile.size == 1:
        return tile.registers.order
    return BY_ROWS if tile.shape[0] == 1 else BY_COLUMNS


def _layout(tile: Value, uses: _Users, order: Order, swizzled: bool) -> Scratch:
    """Returns a layout that holds the tile, and whatever wgmma reads beyond its end."""
    itemsize = tile.dtype.itemsize
    padded = Scratch.holding(_shape_read(tile, uses), itemsize, order=order, swizzled=swizzled)
    bare = Scratch.holding(tile.shape, itemsize, order=order, swizzled=swizzled)
    return replace(padded, spare_rows=padded.rows - bare.rows)


def _shape_read(tile: Value, uses: _Users) -> Shape:
    """Returns the tile's shape, with the padding that products read of it or of its views.

    Every warp reads its rows of a left operand, whether or not they exist. What it makes of the padding is never used.
    """
    shape = list(tile.shape)
    for user in uses[tile]:
        if user.kind == "transpose":
            transposed = _shape_read(user.result, uses)
            shape = [max(pair) for pair in zip(shape, reversed(transposed))]
        elif user.kind == "slice":
            reach = list(_shape_read(user.result, uses))
            reach[user.attrs["axis"]] += user.attrs["start"]
            shape = [max(pair) for pair in zip(shape, reach)]
        elif user.kind == "dot" and user.args[user.left] is tile:
            rows_axis = user.left  # a product that is computed transposed has its left operand's rows last
            shape[rows_axis] = round_up(shape[rows_axis], user.result.registers.outermost.period)
    return tuple(shape)


def mark_stores(program: Program, matrix: MatrixInstruction) -> None:
    """Says of each store whether TMA could do it (`bulk`), and whether that needs a test as it runs (`guarded`)."""
    wide_results = _wide_results(program)
    for op in program.find("store"):
        op.attrs["bulk"] = _can_be_staged(op, matrix, wide_results) and copy_engine_obstacle(op, program) is None
        op.attrs["guarded"] = _needs_guard(op, program)


def _wide_results(program: Program) -> set[Value]:
    """Returns the tiles of 32 bits that are worth staging: those that come from products of integers or tfloat32."""
    products = [op for op in program.find("dot") if "truncates" in op.attrs or op.result.dtype == int32]
    fed = dependents(program.body, [op.result for op in products])
    return {tile for tile in fed if tile.dtype in (float32, int32)}


def _can_be_staged(store: Op, matrix: MatrixInstruction, wide_results: Set[Value]) -> bool:
    """Whether each warp can write its rows of the tile to shared memory in whole pieces, for TMA to send later."""
    tile = store.args[0]
    if len(tile.shape) != 2 or "ordered" in store.attrs or not tile.registers.of_matrix_unit:
        return False
    if not matrix.staged_columns:
        return False
    rows, columns = tile.registers.extents(tile.shape)
    if "atomic" in store.attrs:
        columns_fit = columns % matrix.columns.step == 0 and columns <= WIDEST_SUMS
    elif tile.dtype in HALVES:
        columns_fit = matrix.stages_halves(columns)
    else:
        columns_fit = tile in wide_results and columns % matrix.staged_columns == 0
    assert matrix.rows_per_warp is not None
    return columns_fit and rows % matrix.rows_per_warp == 0


def _needs_guard(store: Op, program: Program) -> bool:
    """Whether the store may start below 0, or has a `stop` at which TMA cannot clip it."""
    if clipping_obstacle(store, program):
        return True
    return not all(never_negative(start, program) for start in store.attrs["window"].starts(store))
