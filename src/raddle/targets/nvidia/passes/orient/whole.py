"""What a schedule asks for with `transpose=True` and no list of products.

Products whose tiles flow into each other are swapped all together, where fewer elements then go to shared memory.
Stored schedules name the channels that follow from this, so it must not depend on any estimate of time.
"""

from collections.abc import Iterator, Mapping, Sequence

from raddle.analysis.flow import connected
from raddle.analysis.nesting import nesting
from raddle.analysis.values import viewed
from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Value
from raddle.ir.ops import REDUCTIONS
from raddle.targets.matrix import MatrixInstruction
from raddle.targets.nvidia.passes.orient.groups import can_swap

# A group with one of these stays as written. A transpose would turn its work within warps into work across them.
_ALONG_ROWS = (*REDUCTIONS, "cumsum", "invert_blocks")
_TRIPS = 16  # that every loop is taken to have


def sparing_shared_memory(body: Block, matrix: MatrixInstruction) -> list[Op]:
    """The products of each connected group that writes less to shared memory if it is swapped."""
    depths = _loop_depths(body)
    swapped = []
    for group in _connected_tiles(body):
        products = [tile.source for tile in group if tile.kind == "dot"]
        if _can_swap(group, products, matrix) and _saved_elements(products, depths) > 0:
            swapped += products
    return swapped


def _loop_depths(body: Block) -> dict[Op, int]:
    """For each op, the number of loops around it. A loop counts itself, since its carried tiles change each step."""
    depths = {}
    for op, around in nesting(body):
        depths[op] = sum(1 for outer in (*around, op) if outer.kind == "for")
    return depths


def _connected_tiles(body: Block) -> list[set[Value]]:
    """The groups of computed tiles that flow into each other. A loaded tile can be read either way, and joins none."""
    links = []
    for op in body.walk():
        for values in _values_that_meet(op):
            links.append([value for value in values if value.shape and viewed(value).kind != "load"])
    return connected(links)


def _values_that_meet(op: Op) -> Iterator[Sequence[Value]]:
    """An op's operands with its results; or for a loop or a branch, each carried value with its sources."""
    if not op.blocks:
        yield (*op.args, *op.results)
        return
    for same, sources in carried(op):
        yield (*same, *sources)


def _can_swap(group: set[Value], products: list[Op], matrix: MatrixInstruction) -> bool:
    """Whether the group's transpose suits the matrix unit: its rows fill whole instructions, and none is 8-bit."""
    if any(tile.kind in _ALONG_ROWS for tile in group):
        return False
    return all(op.result.shape[1] % matrix.rows == 0 and can_swap(op) for op in products)


def _saved_elements(products: list[Op], depths: Mapping[Op, int]) -> int:
    """How many fewer elements a typical work item writes to shared memory if these products are swapped."""
    as_written = sum(_written_elements(op.args[1], depths) for op in products)
    if_swapped = sum(_written_elements(op.args[0], depths) for op in products)
    return as_written - if_swapped


def _written_elements(operand: Value, depths: Mapping[Op, int]) -> int:
    """The elements that a typical work item writes to shared memory if this is a right operand."""
    tile = viewed(operand)
    if tile.kind == "load":
        return 0  # it is there anyway
    times: int = _TRIPS ** depths[tile.source]
    return tile.size * times
