"""Comparisons of indices that take one instruction for each element, and no registers."""

from collections.abc import Sequence

from raddle.ir.core import Op
from raddle.targets.nvidia.emit.writer import Writer

_FAR = 1 << 30  # more than any element's place in a row, times any slope


def compared_with_limit(w: Writer, op: Op, index: Sequence[str]) -> list[str]:
    """Returns other operands for a comparison that has a `slope`: a constant, and a limit for the thread's row.

    The limit is how far apart the two sides are at the thread's first element of the row.
    """
    tile, slope = op.result, op.attrs["slope"]
    position = tile.registers.position(tile.shape, op.attrs["axis"])
    first = [*index[:position], "0", *index[position + 1 :]]
    left, right = (w.element(arg, *first) for arg in op.args)
    moved = f"{abs(slope)} * (int){w.step(tile.registers.axes[position], index[position])}"
    return [moved, _lead(right, left)] if slope > 0 else [_lead(left, right), moved]


def _lead(ahead: str, behind: str) -> str:
    """Returns an expression for one int less another, which is kept from -1 to `_FAR` and so cannot wrap.

    It has no choice in it, since NVRTC would make that choice again for each element.
    """
    return f"((int)min((u32)max({ahead}, {behind}) - (u32){behind}, {_FAR}u) - ({ahead} < {behind}))"
