"""Hopper's two ways to fill shared memory: TMA, its copy engine, and plain loads for what TMA cannot address."""

from raddle.analysis.integers import factor, never_negative
from raddle.ir.copying import Completion, CopyMethod, Issuer
from raddle.ir.core import Op, Program


def clipping_obstacle(op: Op, program: Program) -> str | None:
    """Why the copy engine cannot end this load or store at its `stop`, if it has one."""
    window = op.attrs["window"]
    if not window.clipped:
        return None
    if len(window.clipped) > 1 or window.array.storage().inner in window.clipped:
        return "the copy engine clips at one `stop`, and not along the contiguous axis"
    if not never_negative(window.starts(op)[window.clipped[0]], program):
        return "a span with a `stop` may start below 0; write max(start, 0) where the start comes from"
    return None


def copy_engine_obstacle(op: Op, program: Program) -> str | None:
    """Why the copy engine (TMA) cannot do this load or store of a tile, if it cannot."""
    window = op.attrs["window"]
    array, storage = window.array, window.array.storage()
    if op.kind == "load" and (obstacle := clipping_obstacle(op, program)):
        return obstacle
    if len(array.sizes) > 5:
        return f"{array.name} has more than 5 axes"
    if storage.inner is None or storage.inner not in window.axes:
        return f"no axis of the tile is contiguous in {array.name}"
    if len(window.axes) == 1 and window.shape[0] > 256:
        return "the tile has one axis, of more than 256 elements"
    if not storage.aligned:
        return f"the rows of {array.name} do not all start on 16-byte boundaries, in rising order"
    if op.kind == "store" and not array.storage("ends_aligned").ends_aligned:
        return f"the copy engine would write past the ends of the rows of {array.name}, up to a 16-byte boundary"
    if factor(window.starts(op)[storage.inner]) * array.dtype.itemsize % 16:
        return f"the tile may start off a 16-byte boundary along axis {storage.inner} of {array.name}"
    return None


TMA = CopyMethod("TMA", Issuer.ONE_THREAD, Completion.BY_BARRIER, copy_engine_obstacle, needs_fence=True)
PLAIN_LOADS = CopyMethod("plain loads", Issuer.EVERY_THREAD, Completion.IN_ORDER)
