"""The step of `place` that lets a role's warps divide the columns of its products, as well as the rows.

With `mma.sync`, each warp reads its own rows of the left operand and its own columns of the right one. The squarer its
part of the result, the less it reads for the same work. For four warps and a result of 128 x 128:

    0 0 0 0     32 rows and 128 columns each:       0 0 1 1     64 rows and 64 columns each:
    1 1 1 1     10 reads for each slice             0 0 1 1     8 reads
    2 2 2 2                                         2 2 3 3
    3 3 3 3                                         2 2 3 3

A warp then has no whole row. So this is only for sums that are no product's operand, and whose rows are never combined.
"""

from raddle.analysis.values import viewed
from raddle.ir.core import Block, Op, Value
from raddle.ir.layouts import AxisLayout, Digit, Registers
from raddle.ir.ops import KINDS
from raddle.ir.types import cdiv
from raddle.targets.nvidia.mma import READ_LINES, WARP_COLUMNS
from raddle.targets.nvidia.passes.place.stashes import is_shared
from raddle.targets.nvidia.wgmma import WARP_ROWS, is_accumulator

_ACROSS = (1, 2, 4)  # warps that may lie side by side
# Beside elementwise ops, these need no element of another thread, and suit any layout.
_LOCAL = ("arange", "broadcast", "convert", "reshape", "transpose", "load", "gather", "read", "store", "for", "if")


def lay_warps_in_grids(body: Block) -> bool:
    """Changes the layout of the products of each role that would read less so. Returns whether there is such a role."""
    products = [op for op in body.walk() if op.kind == "dot"]
    found = False
    for role in dict.fromkeys(op.role for op in products):
        assert role is not None
        own = [op for op in products if op.role is role]
        across = min((count for count in _ACROSS if _divides(own, role.warps, count)), key=lambda n: _reads(own, n))
        tiles = [value for op in body.walk() for value in op.defined() if value.role is role and _is_of_sums(value)]
        if across > 1 and all(_suits(op) for op in body.walk() if not set(tiles).isdisjoint(_tiles_of(op))):
            found = True
            for tile in tiles:
                tile.place = _in_a_grid(tile.registers, across)
    return found


def _extents(product: Op) -> tuple[int, int]:
    """The rows and the columns of a result, as the matrix unit computes it."""
    return product.result.shape[product.left], product.result.shape[1 - product.left]


def _divides(products: list[Op], warps: int, across: int) -> bool:
    """Whether so many warps side by side can share each product's columns evenly. `ldmatrix` needs powers of two."""
    is_even = all(columns % (across * WARP_COLUMNS) == 0 for _, columns in map(_extents, products))
    return across == 1 or (warps.bit_count() == 1 and is_even)


def _reads(products: list[Op], across: int) -> int:
    """A measure of the fragments that each warp would read for these products."""
    total = 0
    for product in products:
        rows, columns = _extents(product)
        down = product.result.registers.outermost.warps // across
        total += product.args[0].shape[1] * (cdiv(rows, down * WARP_ROWS) + cdiv(columns, across * READ_LINES))
    return total


def _is_of_sums(value: Value) -> bool:
    """Whether it is a tile in the accumulator's layout."""
    return isinstance(value.place, Registers) and value.place.of_matrix_unit and is_accumulator(value.place)


def _tiles_of(op: Op) -> list[Value]:
    """What an op takes or makes."""
    return [*op.args, *op.results]


def _suits(op: Op) -> bool:
    """Whether the op can work on sums whose rows several warps share.

    A read that repeats or moves its elements was planned for whole rows.
    """
    if op.kind == "dot":
        return all(is_shared(operand) and not _is_sliced(operand) for operand in op.args[:2])
    return (KINDS[op.kind].elementwise or op.kind in _LOCAL) and not {"offsets", "repeat"} & op.attrs.keys()


def _is_sliced(operand: Value) -> bool:
    """Whether it is only a part of a tile. Its first line may then lie within a warp's share of that tile."""
    return operand.size != viewed(operand).size


def _in_a_grid(layout: Registers, across: int) -> Registers:
    """The accumulator's layout, with so many of its warps side by side."""
    *of_rows, warps = layout.outermost.digits
    columns = layout.innermost
    blocks = Digit(WARP_COLUMNS // columns.period, "register", stride=columns.registers_per_period)
    axes = (
        AxisLayout.of(*of_rows, Digit(warps.size // across, "warp", stride=across)),
        AxisLayout.of(*columns.digits, blocks, Digit(across, "warp")),
    )
    return Registers(axes, order=layout.order, of_matrix_unit=True)
