"""`rd.scan`, `rd.sort` and `rd.topk`. Each is a fixed network of moves and elementwise ops, which all threads share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from raddle.ir.core import Block, Value, literal
from raddle.ir.offsets import ANY
from raddle.ir.takes import with_extent
from raddle.ir.types import FLOATS, boolean, int32
from raddle.language.context import current, refuse
from raddle.language.functions import full, where, zeros
from raddle.language.hooks import callee
from raddle.language.operands import as_value, broadcast, common_shape, is_operand
from raddle.language.shapes import as_axis, at_positions, coordinates
from raddle.language.tiles import Operand, Tile
from raddle.language.variables import leaves, refilled

Tiles = TypeVar("Tiles", bound=Tile | tuple[Tile, ...])

_MOST_UNROLLED = 1 << 14  # elements that the steps of a top k look at in all


def scan(function: Callable[[Tiles, Tiles], Tiles], tiles: Tiles, axis: int, reverse: bool = False) -> Tiles:
    """The running results of an associative function along an axis, each including its own element.

    `tiles` is a tile or a tuple of tiles, which broadcast to one shape. `function(earlier, later)` takes two such,
    works element by element, and gives one. This solves `h[t] = a[t] * h[t - 1] + b[t]`:

        _, h = rd.scan(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), (a, b), axis=1)

    With `reverse`, it runs from the last element to the first, so `earlier` lies further along the axis.
    """
    if not leaves(tiles) or not all(isinstance(tile, Tile) for tile in leaves(tiles)):
        refuse("rd.scan takes a function, a tile or a tuple of tiles, and an axis")
    shape = common_shape([as_value(tile) for tile in leaves(tiles)])
    axis = as_axis(axis, len(shape), leaves(tiles)[0])
    running = [Tile(broadcast(as_value(tile), shape)) for tile in leaves(tiles)]
    extent, position = shape[axis], Tile(coordinates(shape, axis))

    # In each round, the later half of every block takes in the result for the whole of its earlier half.
    for half in (1 << level for level in range((extent - 1).bit_length())):
        middles = np.arange(extent) // (2 * half) * (2 * half) + half
        if reverse:
            sources = np.where(middles < extent, middles, ANY)
            is_later = _among_first((position & half) == 0, position | half, extent, half)
        else:
            sources = np.where(middles <= extent, middles - 1, ANY)
            is_later = (position & half) != 0
        earlier = [_moved(tile, axis, sources) for tile in running]
        combined = _checked(callee(function)(refilled(tiles, earlier), refilled(tiles, running)), running)
        running = [where(is_later, new, old) for new, old in zip(combined, running)]
    return cast(Tiles, refilled(tiles, running))


def _among_first(condition: Tile, position: Tile, extent: int, half: int) -> Tile:
    """The condition, for those whose block has a second half within the extent."""
    if extent % (2 * half) == 0:
        return condition
    return condition & ((position & -half) < extent)


def _checked(results: Any, like: Sequence[Tile]) -> list[Tile]:
    """What the user's function gave, in the types of the tiles that are scanned."""
    found = leaves(results)
    if len(found) != len(like) or not all(map(is_operand, found)):
        refuse(f"the function of rd.scan must give {len(like)} tiles, as each of its arguments has, not {results!r}")
    for result, tile in zip(found, like):
        if isinstance(result, Tile) and result.dtype != tile.dtype:
            refuse(f"the function of rd.scan turns {tile!r} into {result.dtype}; convert it before the scan")
    return [Tile(broadcast(as_value(result, tile.dtype), tile.shape)) for result, tile in zip(found, like)]


def _moved(tile: Tile, axis: int, positions: Any) -> Tile:
    """The tile's elements at these positions along an axis."""
    return Tile(at_positions(as_value(tile), axis, positions.tolist()))


def sort(tile: Tile, axis: int = -1, descending: bool = False) -> Tile:
    """The elements in order along an axis, the least first unless `descending`. NaN counts as the greatest."""
    _check_tile("sort", tile)
    axis = as_axis(axis, len(tile.shape), tile)

    def comes_first(a: Sequence[Tile], b: Sequence[Tile]) -> Tile:
        return _is_less(b[0], a[0]) if descending else _is_less(a[0], b[0])

    (ordered,) = _sorted([tile], axis, comes_first)
    return ordered


def topk(tile: Tile, k: int) -> tuple[Tile, Tile]:
    """The `k` greatest elements along the last axis, the greatest first, and their positions as int32.

    Of equal elements, the one at the lower position comes first. NaN counts as the greatest. `k` is a constant.
    """
    _check_tile("topk", tile)
    axis, extent = len(tile.shape) - 1, tile.shape[-1]
    if not isinstance(k, int | np.integer) or not 1 <= k <= extent:
        refuse(f"rd.topk takes a constant k from 1 to {extent}, not {k!r}")
    if k <= len(list(_rounds(extent))):  # finding one element costs about as much as a round of a sort
        return _one_by_one(tile, int(k))

    positions = Tile(broadcast(coordinates(tile.shape, axis), tile.shape))
    values, positions = _sorted([tile, positions], axis, _ranks_before)
    return values[..., :k], positions[..., :k]


def _check_tile(function: str, tile: Any) -> None:
    """Refuses anything but a tile of numbers."""
    if not isinstance(tile, Tile) or not tile.shape or tile.dtype == boolean:
        refuse(f"rd.{function} takes a tile of numbers, not {tile!r}")


def _is_nan(tile: Tile) -> Tile:
    """Where a tile of floats has NaN."""
    return tile != tile


def _is_less(a: Tile, b: Tile) -> Tile:
    """`a < b`, where NaN is greater than any number."""
    return ~((a >= b) | _is_nan(a)) if a.dtype in FLOATS else a < b


def _ranks_before(a: Sequence[Tile], b: Sequence[Tile]) -> Tile:
    """Whether one element comes before another in a top k. Each is given as its value and its position."""
    return _is_less(b[0], a[0]) | (~_is_less(a[0], b[0]) & (a[1] < b[1]))


def _one_by_one(tile: Tile, k: int) -> tuple[Tile, Tile]:
    """Does `topk` by finding the greatest element that is left, k times."""
    axis, extent = len(tile.shape) - 1, tile.shape[-1]
    shape = with_extent(tile.shape, axis, k)
    position, rank = Tile(coordinates(tile.shape, axis)), Tile(coordinates(shape, axis))
    wide = Tile(tile._widened())
    is_float = wide.dtype in FLOATS
    lowest, highest = (-np.inf, np.nan) if is_float else (np.iinfo(wide.dtype).min, np.iinfo(wide.dtype).max)

    def step(number: Operand, last: Tile, last_position: Tile, values: Tile, positions: Tile) -> list[Tile]:
        """Finds the first element that comes after the last one that was found."""
        is_left = _ranks_before([last, last_position], [wide, position])
        greatest = where(is_left, wide, lowest).max(axis, keepdims=True)
        found = where(is_left & ~_is_less(wide, greatest), position, extent).min(axis, keepdims=True)
        return [greatest, found, where(rank == number, greatest, values), where(rank == number, found, positions)]

    column = with_extent(shape, axis, 1)
    state = [full(column, highest, wide.dtype), full(column, -1, int32), zeros(shape, wide.dtype), zeros(shape, int32)]
    is_short = k * as_value(tile).size <= _MOST_UNROLLED
    *_, values, positions = _unrolled(k, step, state) if is_short else _looped(k, step, state)
    return values.astype(tile.dtype), positions


def _unrolled(count: int, step: Callable[..., list[Tile]], state: list[Tile]) -> list[Tile]:
    """The state after `step(number, *state)` for each number up to `count`."""
    for number in range(count):
        state = step(number, *state)
    return state


def _looped(count: int, step: Callable[..., list[Tile]], state: list[Tile]) -> list[Tile]:
    """The same, by a run-time loop."""
    trace, initial = current(), [as_value(tile) for tile in state]
    build, body = trace.build, Block([Value(int32), *(value.like() for value in initial)])
    trace.enter(body)
    body.yields = [as_value(tile) for tile in step(*map(Tile, body.params))]
    trace.close()
    loop = build.op("for", [literal(0), literal(count), *initial], [value.like() for value in initial], [body], step=1)
    return [Tile(result) for result in loop.results]


def _rounds(extent: int) -> Iterator[int]:
    """For each round of a bitonic sort, the bits in which the positions of two partners differ.

    A merge starts by pairing each element with its mirror image. Every pair then puts the same one first, so the
    network also sorts an axis whose extent is no power of two.
    """
    for level in range((extent - 1).bit_length()):
        yield (2 << level) - 1
        yield from (1 << bit for bit in reversed(range(level)))


def _sorted(tiles: list[Tile], axis: int, comes_first: Callable[[list[Tile], list[Tile]], Tile]) -> list[Tile]:
    """The tiles, with the elements of all moved alike along an axis, into the order that `comes_first` gives."""
    extent, position = tiles[0].shape[axis], Tile(coordinates(tiles[0].shape, axis))
    for bits in _rounds(extent):
        partners = np.arange(extent) ^ bits
        theirs = [_moved(tile, axis, np.where(partners < extent, partners, ANY)) for tile in tiles]
        is_lower = (position & (1 << (bits.bit_length() - 1))) == 0
        swaps = where(is_lower, comes_first(theirs, tiles), comes_first(tiles, theirs))
        if partners.max() >= extent:
            swaps = swaps & ((position ^ bits) < extent)
        tiles = [where(swaps, other, own) for other, own in zip(theirs, tiles)]
    return tiles
