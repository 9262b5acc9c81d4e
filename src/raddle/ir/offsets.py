"""The type rule and the meaning of a `take`. `takes.py` explains the op, and builds it."""

import numpy as np

from raddle.ir.core import Op
from raddle.ir.meanings import repeat
from raddle.ir.types import Data

ANY = -1  # in place of an offset


def rule(op: Op) -> bool:
    """The result has an axis for each table of `offsets`, and takes no element past the operand's last."""
    (source,), (result,), offsets = op.args, op.results, op.attrs["offsets"]
    is_inside = sum(map(max, offsets)) < source.size
    return result.dtype == source.dtype and result.shape == tuple(map(len, offsets)) and is_inside


def meaning(op: Op, x: Data) -> Data:
    """The elements of `x` at the sums of the offsets. Where any will do, an offset counts as 0."""
    grids = np.ix_(*(np.maximum(table, 0) for table in op.attrs["offsets"]))
    taken: Data = x.ravel()[sum(grids)]
    return taken


def as_read(op: Op, tile: Data) -> Data:
    """What a `read` gives of a tile in the scratchpad, whose elements it may move or repeat."""
    return meaning(op, tile) if "offsets" in op.attrs else repeat(op, tile)
