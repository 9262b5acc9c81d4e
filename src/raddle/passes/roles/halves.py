"""Two more ways to divide a kernel, for those in which little or nothing can run ahead of a recurrence or behind it.

A loop may carry sums of which neither needs the other. One role would have to hold them all. The **partner** takes the
lighter, with all that leads to it, and any other work that needs nothing from the rest:

    for h:  (carries dq, dk)
        s = f(load ..)                  partner
        dq = dq + s @ k                 partner
        dk = dk + g(..) + s.T @ q       (math)

A kernel may have no loop around its products, so that each work item is one long step. The **preparer** then takes what
no product feeds, and runs an item ahead. A product with a constant factor only forms sums of rows, and does not count:

    g = triangle @ load gates           preparer
    x = (load k) * exp g                preparer
    y = (load q) @ x.T                  (math)
"""

from collections.abc import Collection

from raddle.analysis.flow import ancestors, connected, dependents
from raddle.analysis.nesting import in_loops
from raddle.analysis.values import index_tiles, is_matrix
from raddle.ir.carrying import carried
from raddle.ir.core import Op, Program, Value

OTHER_PARTS = ("partner", "preparer")
_MOST_SUMS = 8  # carried matrices; tracing each takes a walk of the program


def halves(program: Program, free: Collection[Op]) -> dict[str, list[Op]]:
    """The ops of each of these two parts that the kernel has. They are taken from those that are `free` to move."""
    products = program.find("dot")
    if in_loops(program.body).keys().isdisjoint(products):
        name, staying = "preparer", _fed_by_products(program, products)
    else:
        name, staying = "partner", _fed_by_heavier_sums(program, free)
    moving = [op for op in free if staying.isdisjoint((*op.args, *op.results))]
    read_there = {arg for op in moving for arg in op.args}
    moving = [op for op in moving if not _widens(op) or op.result in read_there]  # the narrow tile is the one to send
    is_worth_a_role = any(is_matrix(value) for op in moving for value in op.results)
    return {name: moving} if staying and is_worth_a_role else {}


def _fed_by_products(program: Program, products: list[Op]) -> set[Value]:
    """The values that depend on a product of which neither factor is a constant."""
    constants = index_tiles(program.body)
    return dependents(program.body, [op.result for op in products if constants.isdisjoint(op.args[:2])])


def _fed_by_heavier_sums(program: Program, free: Collection[Op]) -> set[Value]:
    """The values that depend on work for any sum but the lightest. There are none unless some sums are independent."""
    body = program.body
    sums = [param for loop in program.find("for") for (_, param), _ in carried(loop) if is_matrix(param)]
    if not 1 < len(sums) <= _MOST_SUMS:
        return set()
    sources = {tile: ancestors(body, [tile]) for tile in sums}
    entangled = connected([other for other in sums if other in sources[tile]] for tile in sums)
    independent = [set().union(*(sources[tile] for tile in group)) for group in entangled]
    if len(independent) < 2:
        return set()
    lightest = min(independent, key=_multiply_adds)
    if not _multiply_adds(lightest):
        return set()
    for_others = set().union(*independent) - lightest
    return dependents(body, [value for op in free for value in op.results if value in for_others and is_matrix(value)])


def _multiply_adds(values: set[Value]) -> int:
    """The work of the products that make any of these values."""
    return sum(value.size * value.source.args[0].shape[1] for value in values if value.kind == "dot")


def _widens(op: Op) -> bool:
    """Whether the op converts a tile to a wider type."""
    return op.kind == "convert" and op.result.dtype.itemsize > op.args[0].dtype.itemsize
