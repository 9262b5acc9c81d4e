"""The step of `place` that gives wgmma its operands of tfloat32 the way round that it needs.

In shared memory, such an operand must be contiguous along the *depth*, which is the axis that the product sums over.
A stash can be written either way. A loaded tile lies as its array does, so one that lies the other way is read. If it
is the left operand, it then stays in registers.

    b = load ..     (by rows)               b = load ..
    y = dot a, b swapped            =>      t = read b      (in the layout of a left operand)
                                            y = dot a, t swapped
"""

from dataclasses import replace

from raddle.ir.arrays import Window
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import rebuild
from raddle.ir.layouts import BY_COLUMNS, BY_ROWS, Order
from raddle.targets.matrix import MatrixInstruction
from raddle.targets.nvidia.passes.place.stashes import is_shared, stash

_ALONG_DEPTH = BY_ROWS, BY_COLUMNS  # the orders in which a product's first and second operands are contiguous so


def order_of_load(window: Window) -> Order:
    """Returns how a tile that is copied from this window lies in shared memory."""
    by_columns = len(window.axes) == 2 and window.array.storage().inner == window.axes[0]
    return BY_COLUMNS if by_columns else BY_ROWS


def is_loaded_across_depth(product: Op, which: int) -> bool:
    """Whether this operand is a loaded tile that lies in a way in which wgmma cannot read it."""
    if "truncates" not in product.attrs:
        return False
    whole, order = _whole_and_order(product, which)
    return whole.kind == "load" and order_of_load(whole.source.attrs["window"]) != order


def _whole_and_order(product: Op, which: int) -> tuple[Value, Order]:
    """Returns the tile of which an operand is a view, and the order in which that is contiguous along the depth."""
    tile, order = product.args[which], _ALONG_DEPTH[which]
    while tile.kind in ("transpose", "slice"):
        if tile.kind == "transpose":
            order = order[::-1]
        tile = tile.source.args[0]
    return tile, order


def turn_along_depths(body: Block, matrix: MatrixInstruction) -> dict[Value, Order]:
    """Moves the operands that cannot lie along the depth where they are. Returns the orders that stashes must have."""
    orders: dict[Value, Order] = {}
    for op, build in rebuild(body):
        if op.kind == "dot" and "truncates" in op.attrs:
            for which in 0, 1:
                if is_shared(op.args[which]) and not _claim_order(op, which, orders):
                    _move(build, op, which, matrix, orders)
        build.ops.append(op)
    return orders


def _claim_order(product: Op, which: int, orders: dict[Value, Order]) -> bool:
    """Has an operand in shared memory lie along the depth, and says if it does. The first claim on a stash wins."""
    whole, order = _whole_and_order(product, which)
    if whole.kind == "stash":
        return orders.setdefault(whole, order) == order
    return not is_loaded_across_depth(product, which)


def _move(build: Builder, product: Op, which: int, matrix: MatrixInstruction, orders: dict[Value, Order]) -> None:
    """Reads an operand into registers. A right one then goes back to shared memory, the other way round."""
    shared, sums = product.args[which], product.result.registers
    if which == product.left:
        layout = replace(matrix.left_layout(shared.dtype, sums.outermost.warps), order=sums.order)
    else:
        layout = replace(sums, order=_ALONG_DEPTH[which])
    tile = build.op("read", [shared], [Value(shared.dtype, shared.shape, shared.name, layout)]).result
    if which != product.left:
        tile = stash(build, tile)
        orders[tile] = _ALONG_DEPTH[which]
    product.args[which] = tile
