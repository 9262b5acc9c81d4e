"""The statements that the pass `fuse` makes, and what each consists of.

A statement is one loop over the vectors of a tile. It is a tree of ops whose results are fused, so that they exist only
a vector at a time, and one op that ends it by taking the tree's root: a store, a write or a stash, for example.

    a: fused = read x
    b: fused = exp a            the root
    write y, b                  ends the statement
"""

from raddle.ir.core import Op, Value
from raddle.ir.layouts import Fused
from raddle.ir.ops import REDUCTIONS
from raddle.ir.types import FLOATS


def is_fused(value: Value) -> bool:
    """Whether it is a tile that exists only a vector at a time, within one statement."""
    return isinstance(value.place, Fused)


def sunk(op: Op) -> Value | None:
    """The root of the statement that this op ends, or None if it ends none."""
    for result in op.results:
        if is_fused(result):
            return None
    for arg in op.args:
        if is_fused(arg):
            return arg
    return None


def tree(tile: Value) -> list[Op]:
    """The ops that make a fused tile, each once: its own op first, and then depth first through the operands."""
    found: dict[Op, None] = {}
    work = [tile.source]
    while work:
        op = work.pop()
        if op not in found:
            found[op] = None
            work += [arg.source for arg in reversed(op.args) if is_fused(arg)]
    return list(found)


def lane_axis(tile: Value) -> int:
    """The axis along which a vector's lanes run: the last, unless the tile is one column."""
    return 0 if tile.shape[-1] == 1 else len(tile.shape) - 1


def gone_through(tile: Value) -> Value:
    """The tile over whose elements the loop of a statement with this root runs."""
    if tile.kind in REDUCTIONS or tile.kind == "cumsum":
        return tile.source.args[0]
    return tile


def before_rounding(tile: Value) -> Value:
    """The tile, or its operand if it only converts one float to another. Encoding rounds in just the same way."""
    if tile.kind == "convert" and tile.dtype in FLOATS and tile.source.args[0].dtype in FLOATS:
        return tile.source.args[0]
    return tile
