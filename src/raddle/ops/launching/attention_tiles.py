"""The tiles of attention's forward pass: how many queries and keys they have, and which heads share one."""

from typing import NamedTuple

from raddle.ir.types import HALVES, QUARTERS, cdiv
from raddle.ops.launching.attention import AttentionCall, Tiles

_SQUARE_HEAD = 64  # the widest head for which the target's square tile has room
_LEAST_SQUARE = 16
_USUAL_HEADS = 256  # the widest for which a block has room for several warp groups' queries


class Grouping(NamedTuple):
    """Tiles whose rows are neighbouring heads of each token."""

    tiles: Tiles
    group: int  # so many heads, which share a key head
    blocks: int  # that the whole machine runs at once


def full_tiles(call: AttentionCall) -> Tiles:
    """The largest tiles for which there is room."""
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

    is_light = call.widest <= 64 and not call.needs_indices and call.v.dtype in HALVES
    is_light &= (call.run_in(Tiles(0, 128)) or 128) >= 64  # a third warp group leaves the loader too few registers
    is_heavy = call.value_width > 128 or call.key_width > 192 or call.terms.bias is not None
    return Tiles(queries=target.matrix.rows * (3 if is_light else 2), keys=64 if is_heavy else 128)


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
    group = int(call.group)
    return next(
        heads for heads in range(group, 0, -1) if heads == 1 or (group % heads == 0 and heads * queries <= rows)
    )


def _for_wide_heads(call: AttentionCall) -> Tiles:
    """The tiles for heads so wide that the warps must share out the columns of the output."""
    target = call.recipe.target
    if target.prefers_small_tiles:
        return Tiles(16, 16) if target.has_small_scratchpad else Tiles(32, 32)
    return Tiles(target.matrix.rows, keys=64 if call.is_latent and call.k.dtype in HALVES else 32)


def _next_power_of_2(number: int) -> int:
    """The least power of 2 that is no smaller than the number."""
    return 1 << (number - 1).bit_length()
