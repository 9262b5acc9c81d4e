"""The strands of the work that runs ahead, some of which its role can hand back to `math`.

A *strand* is a set of ops that pass tiles only among themselves, and to later roles. So any role can run it. If `ahead`
has more to do than `math`, handing back a strand evens them out:

    x = invert(k @ k.T * decay)         the longest strand, which stays
    p = q @ k.T * decay
    u = x @ narrow(k * beta)            but for its *tail*, if it leads to larger products
    w = narrow(v * beta)                a strand of its own
"""

from collections.abc import Sequence

from raddle.analysis.flow import ancestors, connected, dependents
from raddle.ir.core import Op, Program, Value
from raddle.ir.ops import VIEWS


def spare_strands(program: Program, ahead: Sequence[Op]) -> list[list[Op]]:
    """All the strands of these ops but the longest, in the order in which to hand them back.

    First come those that make a product's left operand, which can then stay in registers. Then come the shortest.
    """
    strands = _strands(ahead)
    spare = [strand for strand in strands[:-1] if any(len(value.shape) > 1 for op in strand for value in op.results)]
    left_operands = {_under_views(op.args[op.left]) for op in program.find("dot")}
    return sorted(spare, key=lambda strand: all(left_operands.isdisjoint(op.results) for op in strand))


def tail(program: Program, ahead: Sequence[Op]) -> list[Op]:
    """The products of the longest strand that are larger than its first, with what follows from or serves only them.

    Without those, the role needs far fewer registers. It hands them back last of all.
    """
    strands = _strands(ahead)
    longest = strands[-1] if strands else []
    results = [op.result for op in longest if op.kind == "dot"]
    following = dependents(program.body, [tile for tile in results if tile.size > results[0].size])
    if not following or results[0] in following:
        return []
    fed = dependents(program.body, results) - following
    staying = ancestors(program.body, [tile for op in longest for tile in op.results if tile in fed])
    return [op for op in longest if staying.isdisjoint(op.results)]


def _strands(ahead: Sequence[Op]) -> list[list[Op]]:
    """The strands of these ops, the shortest first."""
    made = {value for op in ahead for value in op.results if not _is_widened_load(value)}
    links = [[tile for tile in map(_under_views, (*op.args, *op.results)) if tile in made] for op in ahead]
    strands = [[op for op in ahead if not tiles.isdisjoint(op.results)] for tiles in connected(links)]
    return sorted(strands, key=_work)


def _is_widened_load(tile: Value) -> bool:
    """Whether it is a loaded tile in a wider type. Each of its users widens that for itself, so it joins no strands."""
    if tile.kind != "convert":
        return False
    (narrow,) = tile.source.args
    return _under_views(narrow).kind == "load" and tile.dtype.itemsize > narrow.dtype.itemsize


def _under_views(tile: Value) -> Value:
    """The tile of which this is a view, or itself."""
    while tile.kind in VIEWS:
        tile = tile.source.args[0]
    return tile


def _work(strand: list[Op]) -> int:
    """The elements of all that the strand makes."""
    return sum(value.size for op in strand for value in op.results)
