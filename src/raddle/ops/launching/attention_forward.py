"""The launches of attention's forward pass.

Usually one kernel does it all. But few queries cannot keep the machine busy. The heads of a group then share a tile,
the keys are split, and a second kernel puts the results together:

- Sequences that are alike are each split into the same number of *parts*.
- Where their lengths may differ, the whole batch is cut into equal *shares*, on the GPU.
- Any sequences of a packed batch that have many queries are left to the usual kernel. If even those are too few for the
  machine, their keys are cut into *slices*, on the GPU too.
"""

from typing import Any

from raddle.api.arguments import View
from raddle.ir.types import HALVES, INT32_MAX, QUARTERS, DType, cdiv, float8_e4m3, float32, int32
from raddle.kernels.attention import attention
from raddle.kernels.attention.block_mask import BlockMask
from raddle.kernels.attention.cache import merge
from raddle.kernels.attention.chosen import attention_to_chosen
from raddle.kernels.attention.scores import has_mask
from raddle.kernels.attention.shares import OVERHEAD, Pieces, Share, attention_in_shares, join_pieces, plan_shares
from raddle.kernels.attention.slices import Slice, attention_in_slices, join_slices, most_slices, plan_slices
from raddle.ops.launching.attention import AttentionCall, Tiles, make_block_mask
from raddle.ops.launching.attention_copies import copied, queries_that_pay, weights_type
from raddle.ops.launching.attention_tiles import Grouping, full_tiles, grouping_for, heads_in_a_tile
from raddle.ops.recipe import addressable

_FEW_QUERIES = 16  # of a sequence, up to which it counts as decoding
_FEW_ROWS = 128  # of a key head's group in a packed batch, up to which a sequence counts so too
_BUSY = 0.75  # of the multiprocessors. With work for fewer, long keys are split
_LONG_KEYS = 2048  # from which that pays, if they are also several times as many as the queries
_KEYS_PER_QUERY = 4

_LEAST_PART = 2  # tiles of keys, below which a part does not pay
_SHORT_TILES = 16  # of keys, up to which a sequence is done soonest in few parts
_SLOW_TO_ARRIVE = range(65, 129)  # head sizes at which a tile takes far longer to load than a block takes over it
_FULL_ENOUGH = 0.85  # of the blocks that run at once. If one round of parts would have fewer, there are two rounds
_FEW_KEYS, _FEW_SEQUENCES = 2048, 8  # up to either of which equal parts leave too little to balance to pay for a plan
_PART_COUNTS = 8, 32, 128  # `merge` is compiled for up to one of these
_PIECES_AT_ONCE = 8, 32  # and `join_pieces` for one of these
_JOINING_REGISTERS = 48 * 128  # that a block of that kernel needs, apart from those for the results that it loads
_ALL_REGISTERS = 1 << 16  # of a multiprocessor
_ROUNDS_OF_SLICES = 2  # of blocks. Slices differ in size, so one round would often leave many idle

_FIXED_SCHEDULE = {"residents": 1, "cluster": 1}  # the choices that would otherwise depend on a call's sizes


def launch_attention(call: AttentionCall, out: View, lse: View | None) -> None:
    """Adds the launches that set the output, and the log-sum-exps if they are wanted."""
    may_split = call.recipe.target.splits_sums and not call.is_invariant and 0 not in (*out.shape, call.sequences)
    if call.chosen:
        _launch_on_chosen(call, out, lse, may_split)
    elif not may_split or call.terms.dropout:
        _launch_whole(call, out, lse)
    elif _is_uneven(call) and call.batch.offsets:
        _launch_mixed(call, out, lse)
    elif not _has_few_queries(call):
        _launch_long(call, out, lse)
    else:
        _launch_split(call, out, lse, call.queries)


def _launch_split(call: AttentionCall, out: View, lse: View | None, queries: int) -> None:
    """Adds the launches for a batch in which no sequence has many queries. Most have so many."""
    if _is_uneven(call) and call.keys > _FEW_KEYS and call.sequences > _FEW_SEQUENCES:
        _launch_in_shares(call, out, lse, queries)
    else:
        _launch_in_parts(call, out, lse)


def _is_uneven(call: AttentionCall) -> bool:
    """Whether the sequences may differ in how many earlier keys or how many queries they have.

    The kernel that balances them counts their steps in 32 bits.
    """
    if not any(call.batch[:3]) or call.sequences <= 1 or not call.has_earlier_keys:
        return False
    tokens = call.queries + 1 if call.batch.offsets else call.queries * call.sequences
    return (tokens + call.sequences) * (call.keys // 16 + OVERHEAD + 1) <= INT32_MAX // 2


def _has_few_queries(call: AttentionCall) -> bool:
    """Whether the queries alone are too few to share among the multiprocessors, and there are keys to split."""
    packed = call.sequences if call.batch.offsets else 1
    if call.queries <= _FEW_QUERIES * packed:
        return call.has_earlier_keys
    if not _has_long_keys(call, call.queries):
        return False
    items = call.sequences * call.q.shape[-2] * cdiv(call.queries, full_tiles(call).queries * packed)
    return _leaves_idle(call, items)


def _has_long_keys(call: AttentionCall, queries: int) -> bool:
    """Whether it may pay to split the keys of a sequence that has so many queries."""
    keys = call.keys if call.batch.left is None else min(call.keys, queries + call.batch.left)
    return keys >= _LONG_KEYS and keys >= _KEYS_PER_QUERY * queries and not has_mask(call.terms, call.mods)


def _leaves_idle(call: AttentionCall, items: int) -> bool:
    """Whether so many work items are too few for the multiprocessors."""
    return items < int(_BUSY * call.recipe.target.multiprocessors)


# Each work item sees all its keys.


def _launch_long(call: AttentionCall, out: View, lse: View | None, few: int | None = None) -> None:
    """Adds the launches for the sequences of more than `few` queries: on copies of their keys, where those pay."""
    least = None if _has_fp8_weights(call) else queries_that_pay(call, full_tiles(call))
    if least is None:
        _launch_whole(call, out, lse, few)
        return
    on_copies, is_copied = copied(call, least)
    _launch_whole(on_copies, out, lse, kinds=is_copied, kind=1, follows=True)
    if is_copied is not None:
        _launch_whole(call, out, lse, few, kinds=is_copied, kind=0, follows=True, main=False)


def _launch_whole(
    call: AttentionCall, out: View, lse: View | None, few: int | None = None, kinds: View | None = None, **more: Any
) -> None:
    """Adds a launch in which each work item sees all its keys. The kernel explains `few` and `kinds`."""
    tiles = full_tiles(call)
    constants: dict[str, Any] = {"few": few, **more}
    is_grouped = call.is_invariant or _shares_full_tiles(call, is_mixed=few is not None)
    if is_grouped:
        constants |= {"group": heads_in_a_tile(call, tiles.queries), "split": False}
    if call.is_invariant:
        constants |= {"in_order": True, **_scheduled(call, _FIXED_SCHEDULE)}
    block_mask = BlockMask[View]() if is_grouped else make_block_mask(call, tiles)
    v = call.v
    if _has_fp8_weights(call):
        v = _with_keys_contiguous(call)
    else:
        constants |= _wider_weights(call)
    arguments = call.q, call.k, v, out, lse, call.scale, call.batch._replace(kinds=kinds), call.terms, block_mask
    call.recipe.launch(attention, *arguments, **_constants(call, tiles), **constants)


def _shares_full_tiles(call: AttentionCall, is_mixed: bool) -> bool:
    """Whether heads share a tile, even in the sequences that have many queries.

    They do where some sequences may be short. Then fewer items are mostly or wholly empty. But such queries may stay in
    registers, of which small pages and the widening of 8 bits leave too few.
    """
    if call.terms.dropout:  # its words are loaded for one head
        return False
    has_room = not call.has_small_pages and call.v.dtype not in QUARTERS
    may_be_short = call.is_latent or (is_mixed and has_room)
    return may_be_short and call.recipe.target.scatters and not has_mask(call.terms, call.mods)


def _scheduled(call: AttentionCall, choices: dict[str, Any]) -> dict[str, Any]:
    """The constant that gives a kernel those of these choices that the target has, if there are any."""
    schedule = {name: choice for name, choice in choices.items() if name not in call.recipe.target.lacking_choices}
    return {"schedule": schedule} if schedule else {}


def _constants(call: AttentionCall, tiles: Tiles) -> dict[str, Any]:
    """The constants that all the forward kernels have."""
    return {**call.constants(tiles), "positive": call.is_positive, "latent": call.is_latent, "run": call.run_in(tiles)}


def _has_fp8_weights(call: AttentionCall) -> bool:
    """Whether the second product is in 8 bits too. It then needs a copy of the values, so they must be dense."""
    is_dense = not (call.batch.key_offsets or call.batch.lengths)
    is_narrow = call.v.dtype == call.q.dtype == float8_e4m3 and call.value_width <= 128 and not call.is_latent
    return is_narrow and is_dense and not call.recipe.target.widens_fp8


def _with_keys_contiguous(call: AttentionCall) -> View:
    """The values, or a copy, in which the axis of the keys is contiguous. The matrix unit needs that for 8 bits."""
    recipe = call.recipe
    by_head = recipe.permuted(call.v, 0, 2, 1, 3)
    return recipe.permuted(addressable(recipe, by_head, by_columns=True), 0, 2, 1, 3)


def _wider_weights(call: AttentionCall) -> dict[str, DType]:
    """The constant that has the kernel widen 8-bit values for the second product. Other values need none."""
    return {"weights": weights_type(call)} if call.v.dtype in QUARTERS else {}


# Each sequence's keys are split into the same number of parts.


def _launch_in_parts(call: AttentionCall, out: View, lse: View | None) -> None:
    """Adds a launch in which each work item sees one part of its keys, and one that merges the parts."""
    queries = cdiv(call.queries, call.sequences) if call.batch.offsets else call.queries
    grouping = tiles, group, _ = grouping_for(call, queries)
    items = call.sequences * (call.q.shape[-2] // group) * cdiv(queries * group, tiles.queries)
    constants = {**_constants(call, tiles), **_wider_weights(call), "group": group}
    multiprocessors, one_keeps_up = call.recipe.target.multiprocessors, _one_block_keeps_up(call, grouping)
    are_alike = call.keys <= _FEW_KEYS or not _is_uneven(call)
    choices: dict[str, Any] = {}
    if not are_alike:  # short sequences then fill only a half or a quarter of their parts
        constants["least_tiles"] = _SHORT_TILES * (4 if one_keeps_up else 2)
        constants["one_tile"] = not call.batch.offsets and bool(queries * group <= tiles.queries)
    elif one_keeps_up and _fill(items, multiprocessors):
        grouping = grouping._replace(blocks=multiprocessors)
        # The other's room lets `merge` set itself up early. One round of items needs no bands, which take time to find.
        choices |= {"most_residents": 2, "band": 1}
    if group == call.group and queries * group <= tiles.queries:  # no two items read the same keys
        choices["evict_first"] = True  # which leaves the parts in L2 for `merge`
    constants |= _scheduled(call, choices)
    count = _count_parts(grouping, items, call.keys, are_alike)
    _in_parts(call, out, lse, count, attention, BlockMask(), constants)


def _one_block_keeps_up(call: AttentionCall, grouping: Grouping) -> bool:
    """Whether two blocks fit a multiprocessor, but one can take keys as fast as the memory brings them."""
    target = call.recipe.target
    has_plain_keys = call.k.dtype in HALVES and not call.has_small_pages and int(call.widest) in _SLOW_TO_ARRIVE
    return has_plain_keys and not target.prefers_small_tiles and grouping.blocks > target.multiprocessors


def _fill(items: int, blocks: int) -> bool:
    """Whether so many items, each split into the same number of parts, can nearly fill one round of so many blocks."""
    return blocks // items * items >= int(_FULL_ENOUGH * blocks)


def _count_parts(grouping: Grouping, items: int, keys: int, are_alike: bool = True) -> int:
    """Into how many parts so many keys are split, if there would otherwise be so many work items.

    Items that are not alike get two rounds, so that the parts of a long one alone keep the memory busy.
    """
    rounds = 1 if are_alike and _fill(items, grouping.blocks) else 2
    count = rounds * grouping.blocks // items
    return max(1, min(count, keys // (_LEAST_PART * grouping.tiles.keys), _PART_COUNTS[-1]))


def _in_parts(
    call: AttentionCall, out: View, lse: View | None, count: int, kernel: Any, last: Any, constants: dict[str, Any]
) -> None:
    """Adds the launch of a kernel on so many parts, with this `last` argument, and any that must merge them."""
    recipe, group = call.recipe, constants["group"]
    results: tuple[View, View | None] = out, lse
    is_split = bool(count > 1)
    if is_split:
        outer, rows, columns = call.q.shape[:-3], call.queries * group, call.q.shape[-2] // group * count
        parts = recipe.empty((*outer, rows, columns, call.v.shape[-1]), float32)
        results = parts, recipe.empty((*outer, columns, rows), float32)
    arguments = call.q, call.k, call.v, *results, call.scale, call.batch, call.terms, last
    recipe.launch(kernel, *arguments, **constants, split=is_split)
    if is_split:
        most = next(most for most in _PART_COUNTS if count <= most)
        recipe.launch(merge, *results, out, lse, group=group, most=most, main=False, follows=True)


def _launch_on_chosen(call: AttentionCall, out: View, lse: View | None, may_split: bool) -> None:
    """Adds the launches in which a work item has one token, and its list of keys or a part of that."""
    assert call.chosen is not None
    grouping = grouping_for(call, queries=1)
    tiles, group, _ = grouping
    if call.chosen_block % tiles.keys and call.chosen_block % (tiles.keys // 2) == 0 and tiles.keys > 16:
        tiles = Tiles(tiles.queries, tiles.keys // 2)  # so that the copy engine can load a block
    tokens = call.queries * (1 if call.batch.offsets else call.sequences)
    keys = call.chosen.shape[-1] * call.chosen_block
    count = _count_parts(grouping, tokens * (call.q.shape[-2] // group), keys) if may_split else 1
    constants = {**_constants(call, tiles), **_wider_weights(call), "group": group, "block": call.chosen_block}
    if call.is_invariant:
        constants |= _scheduled(call, _FIXED_SCHEDULE)
    _in_parts(call, out, lse, count, attention_to_chosen, call.chosen, constants)


# The whole batch is cut into equal shares.


def _launch_mixed(call: AttentionCall, out: View, lse: View | None) -> None:
    """Adds the launches for a packed batch in which each sequence may have few queries or many.

    Only the GPU knows which. But if there is about one query for each sequence, none can have many.
    """
    few = max(_FEW_QUERIES, _FEW_ROWS // int(call.group))
    average = call.queries // call.sequences
    is_speculating = average <= _FEW_QUERIES and average * call.sequences == call.queries
    usual = average if is_speculating else 1
    if call.most_queries <= few:
        _launch_split(call, out, lse, usual)
        return
    items = cdiv(call.queries * call.q.shape[-2], full_tiles(call).queries)  # which bounds the slices' memory too
    if _has_long_keys(call, call.most_queries) and _leaves_idle(call, items):
        _launch_in_slices(call, out, lse, few)
    else:
        _launch_long(call, out, lse, few)
    _launch_in_shares(call, out, lse, usual, few, main=bool(average <= _FEW_QUERIES))


def _launch_in_shares(
    call: AttentionCall, out: View, lse: View | None, queries: int, few: int | None = None, main: bool = True
) -> None:
    """Adds the launches that plan the shares, run them and join their pieces. Most sequences have so many queries."""
    recipe = call.recipe
    tiles, group, blocks = grouping_for(call, queries)
    groups = call.q.shape[-2] // group
    shares = max(1, blocks // groups)
    plan = recipe.empty((shares, len(Share._fields)), int32)
    cutting = {"group": group, "few": few, "BM": tiles.queries, "BN": tiles.keys}
    recipe.launch(plan_shares, call.q, call.k, call.batch, plan, **cutting, main=False, follows=few is not None)

    rows = 2, shares, groups, tiles.queries
    pieces = Pieces(results=recipe.empty((*rows, call.v.shape[-1]), float32), lses=recipe.empty(rows, float32))
    arguments = call.q, call.k, call.v, out, lse, call.scale, call.batch, call.terms, plan, pieces
    constants = _constants(call, tiles) | _wider_weights(call) | cutting
    recipe.launch(attention_in_shares, *arguments, **constants, main=main, follows=True)

    fewest, most = _PIECES_AT_ONCE
    at_once = fewest if shares <= call.sequences * fewest // 2 else most
    room = _resident_joiners(call, at_once) // (shares * groups)
    lanes = max(1, min(queries * group, tiles.queries, room))
    arguments_of_join = plan, pieces, out, lse, call.batch.offsets, lanes
    recipe.launch(join_pieces, *arguments_of_join, group=group, BP=at_once, main=False, follows=True)


def _resident_joiners(call: AttentionCall, at_once: int) -> int:
    """The blocks of `join_pieces` that run at once. Any more would add a load's latency, even with no work to do."""
    registers = _JOINING_REGISTERS + at_once * call.value_width
    return max(1, _ALL_REGISTERS // registers) * call.recipe.target.multiprocessors


def _launch_in_slices(call: AttentionCall, out: View, lse: View | None, few: int) -> None:
    """Adds the launches that plan slices of the sequences of more than `few` queries, run them and join them."""
    recipe, tiles = call.recipe, full_tiles(call)
    group = heads_in_a_tile(call, tiles.queries) if _shares_full_tiles(call, is_mixed=True) else 1
    groups = call.q.shape[-2] // group
    wanted = max(1, _ROUNDS_OF_SLICES * recipe.target.multiprocessors // groups)
    most_units = call.queries * group // tiles.queries + call.queries // (few + 1)  # each may end in a partial tile
    slices = most_slices(most_units, wanted)
    plan = recipe.empty((slices, len(Slice._fields)), int32)
    cutting: dict[str, Any] = {"group": group, "few": few, "BM": tiles.queries, "BN": tiles.keys}
    recipe.launch(plan_slices, call.q, call.k, call.batch, plan, wanted, **cutting, main=False)

    rows = slices, groups, tiles.queries
    results, lses = recipe.empty((*rows, call.v.shape[-1]), float32), recipe.empty(rows, float32)
    arguments = call.q, call.k, call.v, results, lses, call.scale, call.batch, call.terms, plan
    constants = {**_constants(call, tiles), **_wider_weights(call), "group": group}
    recipe.launch(attention_in_slices, *arguments, **constants, follows=True)
    recipe.launch(join_slices, plan, results, lses, out, lse, call.batch.offsets, group=group, main=False, follows=True)
