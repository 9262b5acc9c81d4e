"""How many elements a thread can load at once, in a gather that goes straight into its registers.

A thread holds runs of neighbours. If each run comes from one aligned *block* of the array, one load serves all of it:

    x[rows, k + arange]             a run of 8 is a block of 8, in order
    x[rows, arange ^ 1]             a block of 8, with each pair swapped
    x[rows, (k + arange) // 2]      a block of 4, with each element taken twice
"""

import math
from typing import NamedTuple

from raddle.analysis.runs import Pattern, index_patterns, repeats
from raddle.ir.core import Op
from raddle.targets.nvidia.copying import CHUNK_BYTES, chunk_obstacle

_LONGEST_RUN = 8  # elements
_LARGEST_SMALL = 1024  # elements, up to which it does not matter that each is loaded alone


class Blocks(NamedTuple):
    """Each run of a gather comes from `size` neighbours in the array."""

    size: int
    picks: tuple[int, ...]  # for each element of a run: its place in the block


def blocks_of(gather: Op) -> Blocks | None:
    """The blocks that give a placed gather in the fewest loads, or None if each element needs its own."""
    tile = gather.result
    layout = tile.registers
    for axis in range(-len(tile.shape), 0):
        if layout.is_innermost(tile.shape, axis + len(tile.shape)):
            width = math.gcd(layout.innermost.run, tile.shape[axis], _LONGEST_RUN)
            while width > 1:
                if blocks := _blocks(gather, axis, width):
                    return blocks
                width //= 2
    return None


def _blocks(gather: Op, axis: int, width: int) -> Blocks | None:
    """The blocks of the runs of `width` along an axis, which counts from the end, if one load can fetch each."""
    array = gather.attrs["array"]
    changing = _changing_indices(gather, axis, width)
    if not changing:
        return Blocks(1, (0,) * width)
    if chunk_obstacle(array) or not array.storage("ends_aligned").ends_aligned:
        return None
    inner = array.storage().inner
    assert inner is not None
    pattern = changing.pop(inner, None)
    if changing or pattern is None or pattern.block is None or pattern.block * array.dtype.itemsize > CHUNK_BYTES:
        return None
    return Blocks(pattern.block, tuple(offset % pattern.block for offset in pattern.offsets))


def _changing_indices(gather: Op, axis: int, width: int) -> dict[int, Pattern | None]:
    """The patterns of the indices that may change within a run, by the array's axis."""
    patterns = index_patterns(gather, axis, width, [gather.attrs["array"]])
    return {number: pattern for number, pattern in enumerate(patterns) if pattern is None or not pattern.is_uniform}


def axis_of_blocks(gather: Op) -> int | None:
    """The axis of the tile along which neighbours could share a load, if any does in some layout."""
    shape = gather.result.shape
    for axis in reversed(range(-len(shape), 0)):
        for width in 2, 4:  # a run of 2 may only repeat an element, where a longer one takes several
            blocks = _blocks(gather, axis, width) if shape[axis] % width == 0 else None
            if blocks and blocks.size > 1:
                return axis + len(shape)
    return None


def _has_whole_lines(gather: Op) -> bool:
    """Whether the neighbours along some axis of the tile are neighbours along the array's last axis."""
    shape, last = gather.result.shape, len(gather.args) - 1
    for axis in range(-len(shape), 0):
        changing = _changing_indices(gather, axis, _LONGEST_RUN) if shape[axis] % _LONGEST_RUN == 0 else {}
        pattern = changing.pop(last, None)
        if pattern and pattern.counts_up and not changing:
            return True
    return False


def element_obstacle(gather: Op) -> str | None:
    """Why a placed gather loads many elements, each by itself. It is None if it loads blocks, or few elements.

    It is also None for whole lines of an unaligned array, which load no worse than a window of that array.
    """
    tile, array = gather.result, gather.attrs["array"]
    blocks = blocks_of(gather)
    distinct = tile.size // math.prod(repeats(gather, axis) for axis in range(-len(tile.shape), 0))
    if (blocks and blocks.size > 1) or distinct <= _LARGEST_SMALL:
        return None
    is_aligned = not chunk_obstacle(array) and array.storage("ends_aligned").ends_aligned
    if not is_aligned and _has_whole_lines(gather):
        return None
    if obstacle := chunk_obstacle(array):
        return obstacle
    if not array.storage("ends_aligned").ends_aligned:
        return f"the rows of {array.name} do not end on {CHUNK_BYTES}-byte boundaries"
    if axis_of_blocks(gather) is not None:
        return f"no thread needs two elements that are neighbours in {array.name}"
    return f"its indices are not known to name aligned neighbours along axis {array.storage().inner} of {array.name}"
