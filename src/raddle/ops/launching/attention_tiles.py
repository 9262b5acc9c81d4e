"""The tiles of attention's forward pass: how many queries and keys they have, and which heads share one."""

from math import inf
from typing import NamedTuple

from raddle.errors import CompileError
from raddle.ir.types import HALVES, QUARTERS, cdiv, round_up
from raddle.ops.launching.attention import AttentionCall, Tiles
from raddle.varying import chosen_by

_SQUARE_HEAD = 64  # the widest head for which the target's square tile has room
_LEAST_SQUARE = 16
_LEAST_KEYS = 16  # of a tile, which has a multiple of this
_MOST_RUNS = 4  # in a tile, if they may start within pages
_USUAL_HEADS = 256  # the widest for which a block has room for several warp groups' queries
_WIDEST_IF_CRAMPED = 512  # for which a small scratchpad has room, if keys and values are loaded apart


class _Short(NamedTuple):
    """Hopper's tiles for short sequences."""

    tiles: Tiles
    widest: int  # head, for which they have room
    cost: float  # of each score, relative to the first's


_SHORT = 768  # queries and keys, up to which padding may outweigh the advantage of large tiles
_ITEM_KEYS = 64  # that would take as long as a work item's start and end do
_SHORT_TILES = [
    _Short(Tiles(128, 128), widest=192, cost=1),
    _Short(Tiles(192, 128), widest=64, cost=0.85),
    _Short(Tiles(128, 112), widest=128, cost=1.01),
    _Short(Tiles(128, 96), widest=128, cost=1.03),
    _Short(Tiles(192, 96), widest=96, cost=0.93),
    _Short(Tiles(256, 64), widest=96, cost=0.9),
]


class Grouping(NamedTuple):
    """Tiles whose rows are neighbouring heads of each token."""

    tiles: Tiles
    group: int  # so many heads, which share a key head
    blocks: int  # that the whole machine runs at once


def full_tiles(call: AttentionCall) -> Tiles:
    """The tiles for sequences that have many queries."""
    return _fitted_to_pages(call, _largest_tiles(call))


def _largest_tiles(call: AttentionCall) -> Tiles:
    """The largest tiles for which there is room, unless they would mostly be padding."""
    target = call.recipe.target
    if target.square_tile is not None:
        squares = _next_power_of_2(cdiv(call.widest, _SQUARE_HEAD))
        side = max(_LEAST_SQUARE, target.square_tile // squares)
        return Tiles(side, side)
    if call.widest > _USUAL_HEADS:
        return _for_wide_heads(call)

    if target.prefers_small_tiles:
        if call.widest > 128:
            return Tiles(queries=64, keys=32 if target.has_small_scratchpad else 64)
        queries = 64 if target.widens_fp8 and call.v.dtype in QUARTERS else 128
        if call.widest <= 64:
            return Tiles(queries, keys=64 if call.needs_indices else 128)
        is_crowded = call.terms.slopes is not None and call.batch.pages is None  # a page needs a power of two
        return Tiles(queries, keys=48 if is_crowded else 64)

    if call.value_width > 128 or call.key_width > 192 or call.terms.bias is not None:
        return Tiles(128, 64)
    if call.is_invariant:  # its queries stay in registers, and a window has every tile masked
        is_crowded = call.widest > 64 and (call.batch.left is not None or call.needs_indices or call.has_small_pages)
        return Tiles(128, 64 if is_crowded else 128)
    if call.needs_indices or call.v.dtype not in HALVES:
        return Tiles(128, 128)
    if call.terms.dropout:  # the keys' words take registers, so a third warp group has room only for fewer keys
        has_third = call.widest <= 64 and call.queries > _SHORT and call.batch.lengths is None
        return Tiles(192, 96) if has_third else Tiles(128, 128)
    if not any(call.batch[:4]) and call.keys <= _SHORT and call.queries <= _SHORT:
        is_banded = call.causal or call.batch.left is not None or call.batch.right is not None
        choose = _least_padded_band if is_banded else _least_padded
        return _SHORT_TILES[chosen_by(choose, int(call.widest), call.queries, call.keys)].tiles
    # A third warp group leaves the loader too few registers for several pages, or for passing over sequences.
    is_loader_busy = call.run_in(Tiles(192, 128)) is not None or bool(call.batch.offsets and call.has_earlier_keys)
    return Tiles(192 if call.widest <= 64 and not is_loader_busy else 128, 128)


def _least_padded(width: int, queries: int, keys: int, candidates: int = len(_SHORT_TILES)) -> int:
    """The number of the tiles that take least time on short sequences, among the first so many candidates."""

    def price(number: int) -> float:
        (rows, columns), widest, cost = _SHORT_TILES[number]
        return cost * round_up(queries, rows) * (round_up(keys, columns) + _ITEM_KEYS) if width <= widest else inf

    return min(range(candidates), key=price)


def _least_padded_band(width: int, queries: int, keys: int) -> int:
    """The same where a window hides some keys, and so the number of keys says little."""
    return _least_padded(width, queries, keys, candidates=2)


def _fitted_to_pages(call: AttentionCall, tiles: Tiles) -> Tiles:
    """The tiles, with fewer keys if the ends of pages would otherwise cut them in too many places."""
    run = call.run_in(tiles)
    if run is None or run < _LEAST_KEYS or call.is_invariant:
        return tiles
    if call.recipe.target.square_tile is not None:  # its copy engine loads from one page only
        return Tiles(tiles.queries, run)
    if run == call.k.shape[1]:  # a tile has whole pages, which are simple to find
        return tiles
    candidates = (Tiles(tiles.queries, keys) for keys in range(tiles.keys, 0, -_LEAST_KEYS))
    return next(each for each in candidates if each.keys <= _MOST_RUNS * (call.run_in(each) or each.keys))


def grouping_for(call: AttentionCall, queries: int) -> Grouping:
    """The tiles for sequences of so few queries that one head would not fill a tile.

    They hold all a sequence's queries if they can. Where a key head's group is then cut up, the items that share its
    keys run side by side, so that L2 serves all but one.
    """
    target = call.recipe.target
    rows, blocks_each = target.matrix.rows, 2
    if call.widest > _USUAL_HEADS:
        tiles, blocks_each = _for_wide_heads(call), 1
    elif queries * call.group > rows and (full := full_tiles(call)).queries > rows:
        tiles, blocks_each = Tiles(2 * rows, full.keys), 1
    else:
        tiles = Tiles(rows, keys=64 if call.value_width <= 128 else 32)
    return Grouping(tiles, heads_in_a_tile(call, tiles.queries, queries), blocks_each * target.multiprocessors)


def heads_in_a_tile(call: AttentionCall, rows: int, queries: int = 1) -> int:
    """The most heads, of equal shares of a key head's group, whose queries fit into so many rows. At least one."""
    group = max(1, int(call.group))
    return next(
        heads for heads in range(group, 0, -1) if heads == 1 or (group % heads == 0 and heads * queries <= rows)
    )


def _for_wide_heads(call: AttentionCall) -> Tiles:
    """The tiles for heads so wide that the warps must share out the columns of the output."""
    target = call.recipe.target
    if target.has_small_scratchpad and call.widest > _WIDEST_IF_CRAMPED and not call.is_latent:
        raise CompileError(
            f"{target.machine.name} has room for a head size of up to {_WIDEST_IF_CRAMPED}, not {call.widest}, "
            "unless v is a view of the first channels of k"
        )
    if target.prefers_small_tiles:
        return Tiles(16, 16) if target.has_small_scratchpad else Tiles(32, 32)
    return Tiles(target.matrix.rows, keys=64 if call.is_latent and call.k.dtype in HALVES else 32)


def _next_power_of_2(number: int) -> int:
    """The least power of 2 that is no smaller than the number."""
    return 1 << (number - 1).bit_length()
