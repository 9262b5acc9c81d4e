"""The statements that `fuse` makes: what each consists of, and its modelled time."""

from raddle.ir.core import Op, Value
from raddle.ir.layouts import Fused
from raddle.ir.ops import REDUCTIONS


def is_fused(value: Value) -> bool:
    return isinstance(value.place, Fused)


def sunk(op: Op) -> Value | None:
    """If the op ends a statement, the tile that it takes."""
    return None if any(map(is_fused, op.results)) else next(filter(is_fused, op.args), None)


def tree(tile: Value) -> list[Op]:
    found, work = dict[Op, None](), [tile.source]
    while work:
        if (op := work.pop()) not in found:
            found[op] = None
            work += [arg.source for arg in op.args[::-1] if is_fused(arg)]
    return list(found)


def lane_axis(tile: Value) -> int:
    return 0 if tile.shape[-1] == 1 else len(tile.shape) - 1


def gone_through(tile: Value) -> Value:
    """The tile over whose elements the statement's loop runs."""
    return tile.source.args[0] if tile.kind in (*REDUCTIONS, "cumsum") else tile
