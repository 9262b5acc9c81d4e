"""Left operands of 8 or 32 bits, which wgmma takes from registers in other layouts than an accumulator's.

Four neighbouring lanes share a row. These are the columns that the first two of them have:

    accumulator     0 1  8 9            2 3  10 11
    8 bits          0 1 2 3             4 5 6 7
    32 bits         0  4  8  12         1  5  9  13
"""

from dataclasses import replace

from raddle.ir.core import Op, Value
from raddle.ir.types import QUARTERS, float32
from raddle.targets.nvidia.emit.layouts import ThreadArray
from raddle.targets.nvidia.emit.writer import Writer, c_type
from raddle.targets.nvidia.wgmma import THREAD_ROWS, WGMMA

_WIDEST_SWIZZLE = 128  # bytes
_STEP = WGMMA.depth(float32)  # of the depth, which is also the rows after which that swizzle repeats

# It does for integers what the prelude's `pack_quarters` does for floats.
_PACK_BYTES = """INLINE void pack_bytes(u32& upper, u32& lower, const int (&x)[2][4], u32 lane) {
  u32 halves[2];
  EACH(i, 2) {
    const u32 above = __byte_perm(x[0][2 * i], x[0][2 * i + 1], 0x40);
    const u32 below = __byte_perm(x[1][2 * i], x[1][2 * i + 1], 0x40);
    halves[i] = __byte_perm(above, below, 0x5410);
  }
  const u32 source = lane % 2 * 2 + lane / 2 % 2, order = lane & 2 ? 0x1054 : 0x5410;
  const u32 first = __shfl_sync(~0u, select(lane & 1, halves[1], halves[0]), source, 4);
  const u32 second = __shfl_sync(~0u, select(lane & 1, halves[0], halves[1]), source ^ 1, 4);
  upper = __byte_perm(first, second, order);
  lower = __byte_perm(first, second, order + 0x2222);
}"""

# Of 8 columns, lane t has 2t and 2t + 1, and needs t and t + 4. The first shuffle moves columns 0, 2, 5 and 7.
_DEAL_FLOATS = """INLINE void deal_floats(float* dealt, float even, float odd, u32 lane) {
  const u32 source = lane % 2 * 2 + lane / 2 % 2;
  const float first = __shfl_sync(~0u, select(lane & 2, odd, even), source, 4);
  const float second = __shfl_sync(~0u, select(lane & 2, even, odd), source ^ 2, 4);
  dealt[0] = select(lane & 1, second, first);
  dealt[1] = select(lane & 1, first, second);
}"""


def is_read_across(shared: Value, tile: Value) -> bool:
    """Whether the tile is a whole 32-bit left operand, and its depth runs down the widest swizzle's rows."""
    layout, scratch = tile.registers, shared.scratch
    if tile.dtype != float32 or layout.axes != WGMMA.left_layout(float32, layout.outermost.warps).axes:
        return False
    if not layout.of_matrix_unit or layout.order == scratch.order:
        return False
    rows, depth = layout.extents(tile.shape)
    first_row, _ = scratch.origin
    is_whole = rows % layout.outermost.period == 0 and depth % _STEP == 0 and first_row % _STEP == 0
    return is_whole and scratch.swizzled and scratch.row_bytes == _WIDEST_SWIZZLE


def read_across(w: Writer, shared: Value, tile: Value) -> None:
    """Writes the read of such an operand from shared memory.

    If all lanes read the same register at once, they would use only half of the banks. So the upper half of a warp
    reads each pair in the other order. Whole steps of the depth are constant offsets, so few addresses serve for all.
    """
    layout, array, name = tile.registers, ThreadArray(tile), w.name(tile)
    first_row, first_column = shared.scratch.origin
    from_top = Value(shared.dtype, shared.shape, shared.name, replace(shared.scratch, origin=(0, first_column)))
    w.names[from_top] = w.name(shared)
    coordinates = [w.coordinate(layout.outermost, "r"), "lane % 4 + (lane / 16 ^ i) * 4"]
    first = w.shared_reference(from_top, "float", layout.in_tile_order(tile.shape, coordinates))
    w.line(f"{w.declaration(tile)};")
    with w.block(f"EACH(j, {array.words // 2}) EACH(r, {array.rows})"):
        w.line(f"float x[2]; EACH(i, 2) x[i] = (&{first})[({first_row} + {_STEP} * j) * {shared.scratch.width}];")
        w.line(f"EACH(i, 2) {name}[r][2 * j + i] = select(lane & 16, x[1 - i], x[i]);")


def make_operand(w: Writer, op: Op) -> None:
    """Writes the change from an accumulator's layout to that of a left operand."""
    (tile,), operand = op.args, op.result
    w.line(f"{w.declaration(operand)};")
    if operand.dtype == float32:
        _deal_floats(w, tile, operand)
    else:
        _pack(w, tile, operand)


def _deal_floats(w: Writer, tile: Value, operand: Value) -> None:
    """Writes the loops that fill a 32-bit operand, two registers of a row at a time."""
    w.helpers["deal_floats"] = _DEAL_FLOATS
    array = ThreadArray(operand)
    even, odd = w.element(tile, "r", "2 * j"), w.element(tile, "r", "2 * j + 1")
    call = f"deal_floats({w.name(operand)}[r] + 2 * j, {even}, {odd}, lane);"
    w.line(f"EACH(j, {array.words // 2}) EACH(r, {array.rows}) {call}")


def _pack(w: Writer, tile: Value, operand: Value) -> None:
    """Writes the loops that fill an 8-bit operand, a word of two rows at a time."""
    if operand.dtype in QUARTERS:
        function = f"pack_quarters<{operand.dtype}>"
    else:
        function = "pack_bytes"
        w.helpers[function] = _PACK_BYTES
    array, name, packing = ThreadArray(operand), w.name(operand), operand.registers.packing
    element = w.element(tile, "2 * r + i", f"{packing} * j + c")
    with w.block(f"EACH(j, {array.words}) EACH(r, {array.rows // THREAD_ROWS})"):
        w.line(f"{c_type(operand.dtype)} x[2][{packing}]; EACH(i, 2) EACH(c, {packing}) x[i][c] = {element};")
        w.line(f"{function}({name}[2 * r][j], {name}[2 * r + 1][j], x, lane);")
