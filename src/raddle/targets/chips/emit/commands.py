"""The commands that a commanding role puts in its `queue`: copies into the scratchpad, and products."""

from raddle.analysis.statements import before_rounding
from raddle.analysis.values import is_zero
from raddle.ir.core import Op, Value
from raddle.targets.chips.emit.addresses import Access, block_strides, byte_strides
from raddle.targets.chips.emit.writer import Writer


def start_copy(w: Writer, op: Op, queue: str) -> None:
    """Starts to copy a window of an array to a tile. What lies outside the array is cleared instead.

    A command moves rows of neighbouring bytes. A row of the command is one of the tile's layout in the scratchpad.
    """
    tile = op.args[1]
    layout = tile.scratch
    access = Access(w, op)
    extents = dict(zip(access.axes, tile.shape))  # by axis of the array

    def inside(axis: int) -> str:
        return access.range_inside(access.starts, axis, extents[axis], skipping=access.axes)

    inner_axis, *outer_axes = access.axes if layout.is_transposed else reversed(access.axes)
    if outer_axes:
        row_axis = outer_axes[0]
        rows, row_stride, rows_inside = extents[row_axis], access.strides[row_axis], inside(row_axis)
    else:
        rows, row_stride, rows_inside = 1, "0", "(range){0, 1}"

    source = access.address(access.data, access.starts)
    row_bytes = extents[inner_axis] * access.itemsize
    command = f"(port_copy){{{w.name(tile)}, {source}, {layout.row_bytes}, {row_stride}, {rows}, {row_bytes}}}"
    w.line(f"start_copy({queue}, {command}, {access.itemsize}, {rows_inside}, {inside(inner_axis)});")


def start_product(w: Writer, sink: Op, tile: Value, queue: str) -> None:
    """Starts the matrix unit on a statement: `c = a @ b + onto`, where `c` is the tile that the sink writes.

    A statement that is no product has no `a` and `b`. It moves a tile, or with no `onto` either, it clears `c`.
    """
    tile = before_rounding(tile)
    is_product = tile.kind == "dot"
    if is_product:
        operands = dict(zip(("a", "b", "onto"), tile.source.args))
    elif is_zero(tile):
        operands = {}
    else:
        operands = {"onto": tile}
    operands["c"] = sink.args[0]

    fields = [f".{name} = {_port_tile(w, operand)}" for name, operand in operands.items()]
    fields += [f".rows = {tile.shape[0]}", f".columns = {tile.shape[1]}"]
    if is_product:
        left = operands["a"]
        fields += [f".depth = {left.shape[1]}", f".type = PORT_{left.dtype.name.upper()}"]
    w.line(f"start_product({queue}, (port_product){{{', '.join(fields)}}});")


def _port_tile(w: Writer, operand: Value) -> str:
    """The `port_tile` for an operand: the tile in the scratchpad behind it, with its strides in the operand's order."""
    tile = operand
    transposed = False
    while not tile.in_scratchpad:
        if tile.kind == "transpose":
            transposed = not transposed
        tile = tile.source.args[0]

    in_tiles = w.chip is not None and not w.chip.transposes  # HMX wants the strides of whole tiles
    row_stride, column_stride = block_strides(tile) if in_tiles else byte_strides(tile)
    if transposed:
        row_stride, column_stride = column_stride, row_stride
    return f"{{{w.name(tile)}, {row_stride}, {column_stride}}}"
