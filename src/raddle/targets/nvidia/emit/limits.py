"""Comparisons of indices that take one instruction for each element, and no registers."""

from collections.abc import Sequence

from raddle.analysis.values import literal_of
from raddle.ir.core import Op, Value
from raddle.ir.types import int32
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


def tests_signs(mask: Value) -> bool:
    """Whether it is a matrix of bools that say of integers whether they are negative."""
    if mask.kind not in ("lt", "le") or "slope" in mask.source.attrs or mask.size == max(mask.shape, default=1):
        return False
    return any(arg.dtype == int32 and literal_of(arg) in (0, -1) for arg in mask.source.args)


def _lead(ahead: str, behind: str) -> str:
    """Returns an expression for one int less another, which is kept from -1 to `_FAR` and so cannot wrap.

    It has no choice in it, since NVRTC would make that choice again for each element.
    """
    return f"((int)min((u32)max({ahead}, {behind}) - (u32){behind}, {_FAR}u) - ({ahead} < {behind}))"
