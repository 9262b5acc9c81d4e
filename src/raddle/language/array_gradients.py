"""`rd.add_gradient`: differentiates an elementwise function by an array that it reads.

The function is traced several times, on a stand-in for the array that sees each read:

1. Once, to count the reads.
2. Once for each read, with a nudge added to what it gives. The derivative by that nudge is the read's slope.
3. Once more, in which each read adds its share of the gradient at its own index. It does so inside whatever branch it
   is in, where that index is known.

No result of the function is used, so the compiler keeps only what the slopes and the indices need.
"""

import itertools
from collections.abc import Callable
from typing import Any

from raddle.ir.core import Value, literal
from raddle.ir.types import FLOATS, float32
from raddle.language.arrays import Array, Index
from raddle.language.atomics import atomic_add
from raddle.language.context import current, refuse
from raddle.language.derivative import derivative
from raddle.language.hooks import callee
from raddle.language.tiles import Operand, Tile, apply

_OnRead = Callable[[int, Index, Tile], Tile]  # takes a read's number, its index and its tile, and gives a tile


def add_gradient(sums: Array, function: Callable[[Array], Operand], array: Array, weights: Tile) -> None:
    """Adds to `sums` the gradient of `(weights * function(array)).sum()` by the array, as `rd.atomic_add` would.

        rd.add_gradient(d_table, lambda table: x * table[rows - columns], table, d_y)

    `sums` has the array's shape. The function may read the array any number of times, and must treat what it reads as
    `rd.derivative` asks. Its result broadcasts to the shape of `weights`. An element whose weight is 0 adds nothing,
    even if its slope is NaN.
    """
    if not (type(array) is Array and array.dtype in FLOATS):
        refuse(f"rd.add_gradient differentiates by an array of floats, not {array!r}")
    if not isinstance(sums, Array) or sums.ndim != array.ndim:
        refuse(f"rd.add_gradient needs an array with {array.ndim} axes for the sums, not {sums!r}")
    if not isinstance(weights, Tile):
        refuse(f"rd.add_gradient takes a tile or a run-time scalar for the weights, not {weights!r}")

    def traced(on_read: _OnRead) -> Any:
        return callee(function)(_Watched(array, on_read))

    shares = [_share(weights, _slope(traced, number)) for number in range(_count_reads(traced))]

    def add_share(number: int, index: Index, tile: Tile) -> Tile:
        if (share := shares[number]) is not None:
            atomic_add(sums, index, _summed_to(share, tile.shape))
        return tile

    traced(add_share)


class _Watched(Array):
    """An array that hands each tile that is read to a function, and gives what that returns."""

    __slots__ = ("_numbers", "_on_read")

    def __init__(self, array: Array, on_read: _OnRead) -> None:
        super().__init__(array._array)
        self._numbers, self._on_read = itertools.count(), on_read

    def __getitem__(self, index: Any) -> Any:
        tile = Array(self._array)[index]  # a plain one, since a load may index its array again
        return self._on_read(next(self._numbers), index, tile)


def _count_reads(traced: Callable[[_OnRead], Any]) -> int:
    """How many times the function reads the array, on all sides of its branches."""
    numbers = []

    def note(number: int, index: Index, tile: Tile) -> Tile:
        numbers.append(number)
        return tile

    traced(note)
    return len(numbers)


def _slope(traced: Callable[[_OnRead], Any], wanted: int) -> Tile | float:
    """The derivative of each element of the result by what it has from the read of this number."""

    def nudged(nudge: Tile) -> Any:
        def on_read(number: int, index: Index, tile: Tile) -> Tile:
            return (tile.astype(float32) + nudge).astype(tile.dtype) if number == wanted else tile

        return traced(on_read)

    zero = current().build.op("convert", [literal(0)], [Value(float32, ())]).result  # a constant would be folded away
    return derivative(nudged, Tile(zero))[1]


def _share(weights: Tile, slope: Tile | float) -> Tile | None:
    """The weights times a read's slope, or None if the result does not depend on that read."""
    if isinstance(slope, Tile):
        return apply("where", weights == 0, 0.0, weights * slope)
    return None if slope == 0 else weights * slope


def _summed_to(tile: Tile, shape: tuple[int, ...]) -> Tile:
    """The tile, summed along the axes over which one of this shape would be broadcast to it."""
    while len(tile.shape) > len(shape):
        tile = tile.sum(axis=0)
    added = len(shape) - len(tile.shape)
    for axis, size in enumerate(tile.shape):
        if size > 1 and shape[added + axis] == 1:
            tile = tile.sum(axis=axis, keepdims=True)
    return tile
