"""The launches of attention's forward pass.

Usually one kernel does it all. When decoding, there are too few queries to keep the machine busy. So the heads of a
group share a tile, the keys are split into parts, and a second kernel merges the parts' results.
"""

from typing import Any

from raddle.api.arguments import View
from raddle.ir.types import HALVES, QUARTERS, DType, cdiv, float8_e4m3, float16, float32
from raddle.kernels.attention import attention
from raddle.kernels.attention.block_mask import BlockMask
from raddle.kernels.attention.cache import merge
from raddle.ops.launching.attention import AttentionCall, Tiles, make_block_mask
from raddle.ops.recipe import addressable

_FEW_QUERIES = 16  # of a sequence, up to which a call counts as decoding
_LEAST_PART = 256  # keys, below which a part does not pay
_FEW_PARTS, _MOST_PARTS = 8, 128  # `merge` is compiled for one of these two
_ITEMS_EACH = 4  # for each multiprocessor, at which splitting aims: two rounds, of two blocks at once

_SQUARE_HEAD = 64  # the widest head for which the target's square tile has room
_LEAST_SQUARE = 16


def launch_attention(call: AttentionCall, out: View, lse: View | None) -> None:
    """Adds the launches that set the output, and the log-sum-exps if they are wanted."""
    if call.recipe.target.splits_sums and _is_decoding(call) and 0 not in out.shape:
        _launch_in_parts(call, out, lse)
    else:
        _launch_whole(call, out, lse)


def _is_decoding(call: AttentionCall) -> bool:
    """Whether the sequences have few queries each, and keys from earlier tokens."""
    queries = call.q.shape[-3]  # of all sequences, if they are packed
    most = _FEW_QUERIES * call.sequences if call.batch.offsets else _FEW_QUERIES
    return queries <= most and (call.keys > queries or call.batch.lengths is not None)


def _launch_whole(call: AttentionCall, out: View, lse: View | None) -> None:
    """Adds a launch in which each work item sees all its keys."""
    tiles = call.within_a_page(_tiles(call))
    block_mask = make_block_mask(call, tiles)
    if _has_fp8_weights(call):
        v, weights = _with_keys_contiguous(call), {}
    else:
        v, weights = call.v, _wider_weights(call)
    _launch(call, v, out, lse, block_mask, **call.constants(tiles), **weights)


def _tiles(call: AttentionCall) -> Tiles:
    """The largest tiles for which there is room."""
    target = call.recipe.target
    if target.square_tile is not None:
        squares = _next_power_of_2(cdiv(call.widest, _SQUARE_HEAD))
        side = max(_LEAST_SQUARE, target.square_tile // squares)
        return Tiles(side, side)

    if target.prefers_small_tiles:
        if call.widest > 128:
            return Tiles(queries=64, keys=32 if target.has_small_scratchpad else 64)
        queries = 64 if target.widens_fp8 and call.v.dtype in QUARTERS else 128
        if call.widest <= 64:
            return Tiles(queries, keys=64 if call.needs_indices else 128)
        is_crowded = call.terms.slopes is not None and call.batch.pages is None  # a page needs a power of two
        return Tiles(queries, keys=48 if is_crowded else 64)

    is_light = call.widest <= 64 and not call.needs_indices and call.v.dtype in HALVES
    is_heavy = call.value_width > 128 or call.key_width > 192 or call.terms.bias is not None
    return Tiles(queries=target.matrix.rows * (3 if is_light else 2), keys=64 if is_heavy else 128)


def _next_power_of_2(number: int) -> int:
    """The least power of 2 that is no smaller than the number."""
    return 1 << (number - 1).bit_length()


def _has_fp8_weights(call: AttentionCall) -> bool:
    """Whether the second product is in 8 bits too. It then needs a copy of the values, so they must be dense."""
    is_dense = not (call.batch.key_offsets or call.batch.lengths)
    is_narrow = call.v.dtype == call.q.dtype == float8_e4m3 and call.value_width <= 128
    return is_narrow and is_dense and not call.recipe.target.widens_fp8


def _with_keys_contiguous(call: AttentionCall) -> View:
    """The values, or a copy, in which the axis of the keys is contiguous. The matrix unit needs that for 8 bits."""
    recipe = call.recipe
    by_head = recipe.permuted(call.v, 0, 2, 1, 3)
    return recipe.permuted(addressable(recipe, by_head, by_columns=True), 0, 2, 1, 3)


def _wider_weights(call: AttentionCall) -> dict[str, DType]:
    """The constant that has the kernel widen 8-bit values for the second product. Other values need none."""
    if call.v.dtype not in QUARTERS:
        return {}
    return {"weights": call.q.dtype if call.q.dtype in HALVES else float16}


def _launch_in_parts(call: AttentionCall, out: View, lse: View | None) -> None:
    """Adds a launch in which each work item sees one part of its keys, and one that merges the parts."""
    recipe = call.recipe
    *outer, queries, _, _ = call.q.shape  # packed queries have no axis for the batch
    key_heads, value_size = call.v.shape[-2:]
    tiles = call.within_a_page(Tiles(recipe.target.matrix.rows, keys=64 if value_size <= 128 else 32))
    rows = queries * call.group
    count = _count_parts(call, rows, tiles)

    parts = recipe.empty((*outer, rows, key_heads * count, value_size), float32)
    part_lses = recipe.empty((*outer, key_heads * count, rows), float32)
    constants = {**call.constants(tiles), "group": call.group, **_wider_weights(call)}
    _launch(call, call.v, parts, part_lses, BlockMask(), **constants)

    most = _FEW_PARTS if count <= _FEW_PARTS else _MOST_PARTS
    recipe.launch(merge, parts, part_lses, out, lse, group=call.group, most=most, main=False)


def _count_parts(call: AttentionCall, rows: int, tiles: Tiles) -> int:
    """Into how many parts the keys are split. `rows` are those of one sequence, or of all if they are packed."""
    sharing = call.sequences if call.batch.offsets else 1
    unsplit_items = call.sequences * call.v.shape[-2] * cdiv(rows, tiles.queries * sharing)
    wanted_items = _ITEMS_EACH * call.recipe.target.multiprocessors
    return max(1, min(wanted_items // unsplit_items, call.keys // _LEAST_PART, _MOST_PARTS))


def _launch(
    call: AttentionCall, v: View, out: View, lse: View | None, block_mask: BlockMask[View], **constants: Any
) -> None:
    """Adds the launch of the main kernel."""
    arguments = call.q, call.k, v, out, lse, call.scale, call.batch, call.terms, block_mask
    call.recipe.launch(attention, *arguments, positive=call.is_positive, **constants)
