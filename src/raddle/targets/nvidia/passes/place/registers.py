"""The step of `place` that chooses a layout in registers for each family of tiles.

A family with products has the accumulator's layout. Any other has a plain one, which suits its loads and stores.
"""

from collections import defaultdict
from collections.abc import Set
from typing import NamedTuple

from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import rebuild
from raddle.ir.layouts import BY_COLUMNS, BY_ROWS, AxisLayout, Digit, Registers, rearranged
from raddle.ir.ops import REDUCTIONS
from raddle.ir.types import Shape, cdiv, float32
from raddle.machines.hopper import WARP_LANES
from raddle.targets.matrix import MatrixInstruction
from raddle.targets.nvidia.gathering import axis_of_blocks
from raddle.targets.nvidia.passes.place.families import Families
from raddle.targets.nvidia.passes.place.stashes import by_way_of_shared_memory, is_shared

_WORTH_TRANSPOSING = 8192  # elements
_RUN_BYTES = 16  # that one instruction loads or stores for one thread
_LONGEST_RUN = 8  # elements
_TURNED_BYTES = 64  # of a row that a warp stores after a transpose. More would crowd a bank, and fewer slow L2


def _is_matrix(shape: Shape) -> bool:
    """Whether a tile has more than one row and more than one column."""
    return len(shape) == 2 and min(shape) > 1


def lies_by_columns(op: Op) -> bool | None:
    """Whether the first axis of the tile that this op moves is the contiguous one; None if it came from no array."""
    if "offsets" in op.attrs:
        return None
    if op.kind in ("read", "transpose"):
        by_columns = lies_by_columns(op.args[0].source)
        if by_columns is not None and op.kind == "transpose":
            return not by_columns
        return by_columns
    if op.kind == "gather":
        axis = axis_of_blocks(op)
        return None if axis is None else _is_matrix(op.result.shape) and axis == 0
    window = op.attrs.get("window")
    if window is None:
        return None
    if window.scattered:
        inner = window.array.storage().inner
        return _is_matrix(window.shape) and inner is not None and window.starts(op)[inner].shape == (window.shape[0], 1)
    return _is_matrix(window.shape) and window.array.storage().inner == window.axes[0]


def transpose_before_stores(body: Block, families: Families) -> set[Value]:
    """Sends a large tile by way of shared memory, if it is loaded along one axis and stored along the other.

    Otherwise one of the two would move single elements, far apart. It returns the tiles that are read back.
    """

    def head_lies_by_columns(access: Op, tile: Value) -> bool:
        return families.find(tile).transposed != bool(lies_by_columns(access))

    loaded: defaultdict[tuple[Value, int], set[bool]] = defaultdict(set)  # by the head and the tile's size
    for op in body.walk():
        if op.kind == "load" and _is_matrix(op.result.shape) and not is_shared(op.result):
            loaded[families.find(op.result).head, op.result.size].add(head_lies_by_columns(op, op.result))

    turned = set()
    for op, build in rebuild(body):
        if op.kind == "store" and op.args[0].size >= _WORTH_TRANSPOSING:
            tile = op.args[0]
            head = families.find(tile).head
            stored = head_lies_by_columns(op, tile)
            is_only_loaded_otherwise = loaded[head, tile.size] == {not stored}
            if is_only_loaded_otherwise and not families.has_products(head):
                op.args[0] = by_way_of_shared_memory(build, tile)
                turned.add(op.args[0])
        build.ops.append(op)
    return turned


class _Access(NamedTuple):
    """A tile in registers that comes from an array or goes to one, and how it lies there."""

    tile: Value
    by_columns: bool


def lay_out_registers(body: Block, families: Families, matrix: MatrixInstruction, turned: Set[Value]) -> None:
    """Gives every tile in registers its layout. Those that are `turned` are read across their rows in shared memory."""
    members: defaultdict[Value, list[Value]] = defaultdict(list)  # these three are by the family's head
    accesses: defaultdict[Value, list[_Access]] = defaultdict(list)
    reductions: defaultdict[Value, list[Op]] = defaultdict(list)
    for op in body.walk():
        if op.kind in REDUCTIONS and _is_matrix(op.args[0].shape):
            reductions[families.find(op.args[0]).head].append(op)
        for value in op.defined():
            if value.shape and not is_shared(value):
                members[families.find(value).head].append(value)
        if op.kind in ("load", "gather", "store", "read") and (by_columns := lies_by_columns(op)) is not None:
            tile = op.args[0] if op.kind == "store" else op.result
            accesses[families.find(tile).head].append(_Access(tile, by_columns))

    for head, tiles in members.items():
        role = tiles[0].role
        assert role is not None
        if families.has_products(head):
            layout = matrix.result_layout(role.warps)
        else:
            layout = _plain_layout(families, tiles, accesses[head], reductions[head], role.warps, head in turned)
        transposed = layout.transposed()
        for tile in tiles:
            tile.place = transposed if families.find(tile).transposed else layout


def _plain_layout(
    families: Families, tiles: list[Value], accesses: list[_Access], reductions: list[Op], warps: int, is_turned: bool
) -> Registers:
    """Returns a layout for the head of a family that has no products.

    Neighbouring lanes take neighbouring runs of the largest tile that is loaded or stored, as that lies in its array.
    """
    if accesses:
        main = max(accesses, key=lambda access: access.tile.size)
    else:
        main = _Access(max(tiles, key=lambda tile: tile.size), by_columns=False)
    head_by_columns = _is_stored_by_columns(main) != families.find(main.tile).transposed

    # The layout must cover every tile of the family.
    rows = columns = 1
    for tile in tiles:
        by_columns = head_by_columns != families.find(tile).transposed
        outer, inner = rearranged(tile.shape, BY_COLUMNS if by_columns else BY_ROWS, 1)
        rows, columns = max(rows, outer), max(columns, inner)

    itemsizes = [access.tile.dtype.itemsize for access in accesses if access.tile.size == main.tile.size]
    longest_run = min(_LONGEST_RUN, _RUN_BYTES // min(itemsizes, default=float32.itemsize))
    order = BY_COLUMNS if head_by_columns else BY_ROWS
    for op in reductions:
        lies_across = head_by_columns != families.find(op.args[0]).transposed
        combines_rows = op.attrs["axis"] == (1 if lies_across else 0)
        if combines_rows and (along := _shared_by_all_warps(columns, longest_run, warps)):
            return Registers((AxisLayout(), along), order=order)
    most_lanes = _TURNED_BYTES // (longest_run * main.tile.dtype.itemsize) if is_turned else WARP_LANES
    return Registers(deal_out(rows, columns, longest_run, warps, most_lanes), order=order)


def _shared_by_all_warps(columns: int, longest_run: int, warps: int) -> AxisLayout | None:
    """Returns a layout that deals out a long row evenly to all the threads, if there is one.

    Each thread then has whole columns. Otherwise, to combine the rows, all the tile would pass through shared memory.
    """
    threads = WARP_LANES * warps
    for run in longest_run, longest_run // 2:
        if columns >= longest_run * threads and columns % (run * threads) == 0:
            return AxisLayout.of(Digit(run, "register"), Digit(WARP_LANES, "lane"), Digit(warps, "warp"))
    return None


def _is_stored_by_columns(access: _Access) -> bool:
    """Whether a thread's neighbouring registers should go down this tile. They do if it is a single column."""
    shape = access.tile.shape
    is_column = len(shape) == 2 and shape[0] > 1 and shape[1] == 1
    return access.by_columns or is_column


def deal_out(
    rows: int, columns: int, longest_run: int, warps: int, most_lanes: int = WARP_LANES
) -> tuple[AxisLayout, AxisLayout]:
    """Returns layouts for the rows and the columns of a tile, in which up to `most_lanes` of a warp lie along a row.

    Runs are as long as they can be, while they divide a row and every thread gets one. Lanes that a row has no use for
    take further rows. Warps take further rows too, and share a row only if there are too few.
    """
    run = longest_run
    while run > 1 and (columns % run != 0 or rows * columns < run * WARP_LANES * warps):
        run //= 2
    runs_per_row = cdiv(columns, run)
    lanes_across = min(most_lanes, 1 << (runs_per_row - 1).bit_length())  # a power of two
    lanes_down = WARP_LANES // lanes_across

    most_warps_down = min(warps, cdiv(rows, lanes_down))
    warps_down = max(count for count in range(1, most_warps_down + 1) if warps % count == 0)
    warps_across = warps // warps_down
    return (
        AxisLayout.of(Digit(lanes_down, "lane", stride=lanes_across), Digit(warps_down, "warp", stride=warps_across)),
        AxisLayout.of(Digit(run, "register"), Digit(lanes_across, "lane"), Digit(warps_across, "warp")),
    )
