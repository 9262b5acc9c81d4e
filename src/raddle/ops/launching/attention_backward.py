"""The launches of attention's gradients. kernels/attention/backward.py explains the kernels and their workspaces."""

import math
from typing import Any, NamedTuple

from raddle.api.arguments import View
from raddle.ir.types import bfloat16, float32
from raddle.kernels.attention.backward import by_keys, by_queries, clear_sums, finish, weigh
from raddle.kernels.attention.block_mask import BlockMask
from raddle.kernels.attention.grid import item_extents
from raddle.kernels.attention.item import Batch
from raddle.kernels.attention.scores import is_bounded
from raddle.kernels.total import total
from raddle.ops.launching.attention import AttentionCall, Tiles, make_block_mask

_WIDEST_PAIR = 128  # the widest heads for which dK and dV both fit the registers
_WIDEST_USUAL = 256  # and those for which one of the two fits the registers of the warps that have its rows
_VERY_WIDE = 384  # of a key and a value together, above which only the smallest tiles fit
_LONG = 2048  # queries of a sequence, from which sums of dK and dV in memory cost little
_ROUNDS, _ROUNDS_IF_SLOPING = 2, 8  # of items for each multiprocessor, with which their work evens out


class AttentionResults(NamedTuple):
    """What the forward pass gave, each with its gradient. Only `d_lse` may be left out."""

    out: View | None
    d_out: View | None
    lse: View | None
    d_lse: View | None


class AttentionGradients(NamedTuple):
    """The arrays that the backward pass sets."""

    q: View
    k: View
    v: View
    sinks: View


class _Workspaces(NamedTuple):
    """What `weigh` leaves for the other kernels."""

    notes: View
    sums: View | None  # None if dQ has a pass of its own
    padding: int  # the queries in each of their tiles


def launch_attention_gradients(
    call: AttentionCall, results: AttentionResults, gradients: AttentionGradients, deterministic: bool, any_order: bool
) -> None:
    """Adds the launches that set the gradients. The op explains `deterministic` and `any_order`."""
    workspaces = _weigh(call, results, gradients.sinks, _adds_atomically(call, any_order) and not deterministic)
    _find_dk_and_dv(call, results.d_out, workspaces, gradients)
    if workspaces.sums is None:
        _find_dq(call, results.d_out, workspaces, gradients.q)
    else:
        factor = call.scale if call.is_positive else 1.0
        call.recipe.launch(finish, workspaces.sums, gradients.q, factor, Batch(call.batch.offsets), main=False)


def _adds_atomically(call: AttentionCall, any_order: bool) -> bool:
    """Whether `by_keys` should sum dQ too. For small heads that pays only with tiles that fill the registers."""
    if call.widest <= 64:
        has_packed_groups = call.batch.offsets and call.group > 1 and not _keeps_heads_apart(call)
        has_room = _is_plain(call) and not (call.terms.dropout or has_packed_groups) and call.batch.left is None
        return any_order and call.key_width == 64 and has_room and _can_round(call)
    return call.key_width > 64 and call.widest <= _WIDEST_PAIR


def _can_round(call: AttentionCall) -> bool:
    """Whether a pass that sums dQ should make dS in 16 bits. The range of float16 is too small for that."""
    return call.q.dtype == bfloat16 and not call.recipe.target.prefers_small_tiles


def _keeps_heads_apart(call: AttentionCall) -> bool:
    """Whether each query head of a group should have its own items, in a pass that may add in any order.

    With the whole group in an item, a few long items would leave multiprocessors idle, and would not share L2.
    """
    if call.group == 1 or call.recipe.target.prefers_small_tiles:
        return False
    items = item_extents(call.k, call.k, call.batch.mirrored(), BM=_held(call))
    rounds = math.prod(items) // call.recipe.target.multiprocessors
    is_sloping = call.causal and call.batch.left is None
    is_long = call.queries >= _LONG * (call.sequences if call.batch.offsets else 1)
    return bool(is_long and rounds < (_ROUNDS_IF_SLOPING if is_sloping else _ROUNDS))


def _is_plain(call: AttentionCall) -> bool:
    """Whether no option needs registers of its own. Here a cap does too, for its derivative."""
    return not (call.needs_indices or call.terms.cap)


def _is_cramped(call: AttentionCall) -> bool:
    """Whether the scratchpad has too little room for the usual tiles of such heads."""
    target = call.recipe.target
    return target.prefers_small_tiles and call.widest > (64 if target.has_small_scratchpad else 128)


def _holds_more_for_fewer(call: AttentionCall) -> bool:
    """Whether `by_keys` keeps its usual keys although it is cramped, and takes fewer queries at each step instead."""
    return _is_cramped(call) and call.widest <= _WIDEST_PAIR and _is_plain(call)


class _WideTiles(NamedTuple):
    """The rows that a work item holds, and those that pass at each step."""

    held: int
    passing: int


def _wide_tiles(call: AttentionCall) -> _WideTiles:
    """The tiles for heads so wide that the warps must share out the columns of a gradient."""
    return _WideTiles(held=64, passing=16 if call.recipe.target.prefers_small_tiles else 32)


def is_sliced(call: AttentionCall) -> bool:
    """Whether the scratchpad has room for an item to hold only one of its two tiles."""
    return call.widest > _WIDEST_USUAL and call.recipe.target.prefers_small_tiles


def _held(call: AttentionCall) -> int:
    """The keys that an item of `by_keys` holds, and the queries that one of `by_queries` holds."""
    if call.widest > _WIDEST_USUAL:
        return _wide_tiles(call).held
    return 64 if _is_cramped(call) else 128


def _passes_few(call: AttentionCall) -> bool:
    """Whether a step has room for only the smallest tile."""
    return call.key_width + call.value_width > _VERY_WIDE or (_is_cramped(call) and call.widest > 128)


def _passing_queries(call: AttentionCall) -> int:
    """The queries that `by_keys` takes at each step."""
    if call.widest > _WIDEST_USUAL:
        return _wide_tiles(call).passing
    if _passes_few(call) or _holds_more_for_fewer(call):
        return 32
    if call.recipe.target.prefers_small_tiles:  # with few, one warp group has room for all the keys of a small head
        return 32 if call.widest <= 64 and not call.terms.dropout else 64
    if call.widest > 64:
        return 64
    if not _is_plain(call):
        return 48 if call.terms.mask else 64  # an array's tile takes registers beside the scores
    return 112 if call.batch.offsets or call.terms.dropout else 128  # those two take a few registers


def _passing_keys(call: AttentionCall) -> int:
    """The keys that `by_queries` takes at each step."""
    if call.widest > _WIDEST_USUAL:
        return _wide_tiles(call).passing
    if _passes_few(call):
        return 32
    if call.widest > 128 or not _is_plain(call) or call.recipe.target.prefers_small_tiles:
        return 64
    return 96 if call.widest > 64 or call.terms.dropout else 128


def tiles_by_queries(call: AttentionCall) -> Tiles:
    """The tiles of a kernel that holds queries while the keys pass."""
    return Tiles(queries=_held(call), keys=_passing_keys(call))


def _weigh(call: AttentionCall, results: AttentionResults, d_sinks: View, with_sums: bool) -> _Workspaces:
    """Adds the workspaces and the launch that fills them. That gives the sinks' gradient too."""
    recipe, sinks = call.recipe, call.terms.sinks
    is_small = with_sums and call.widest <= 64
    rows = 128 if is_small else _passing_queries(call)
    items = item_extents(call.q, call.q, call.batch, BM=rows)
    sums = None
    if is_small:  # the warp groups share the product's queries, so its tiles lie by rows
        sums = recipe.empty((*items, rows, call.key_width), float32)
    elif with_sums:  # each tile lies by columns, as the transposed product gives it
        sums = recipe.permuted(recipe.empty((*items, call.key_width, rows), float32), 0, 1, 2, 4, 3)
    notes = recipe.empty((items.batch, items.head, 2, items.tile * rows), float32)
    shares = None if sinks is None else recipe.empty((items.head, items.batch, items.tile), float32)

    bounded = is_bounded(call.terms, call.mods)
    recipe.launch(weigh, *results, notes, sums, sinks, shares, Batch(call.batch.offsets), bounded=bounded, BM=rows)
    if shares is not None:
        recipe.launch(total, shares, d_sinks)
    return _Workspaces(notes, sums, padding=rows)


def _find_dk_and_dv(
    call: AttentionCall, d_out: View | None, workspaces: _Workspaces, gradients: AttentionGradients
) -> None:
    """Adds the launch of `by_keys`, or one for each of its two results if the heads are wide."""
    tiles = Tiles(queries=workspaces.padding, keys=128 if _holds_more_for_fewer(call) else _held(call))
    is_packed = call.batch.offsets or call.batch.key_offsets
    block_mask: BlockMask[View] = BlockMask() if is_packed else make_block_mask(call, tiles, mirrored=True)

    inputs = call.q, call.k, call.v, d_out, workspaces.notes, workspaces.sums
    options = call.scale, call.batch, call.terms, block_mask
    constants = {**call.constants(tiles), "positive": call.is_positive, "group": call.group, "sliced": is_sliced(call)}
    rounded = workspaces.sums is not None and _can_round(call)
    apart = workspaces.sums is not None and _keeps_heads_apart(call)
    constants |= {"rounded": rounded, "apart": apart, **_choices_by_keys(call, rounded)}

    def launch(dk: View | None, dv: View | None) -> None:
        call.recipe.launch(by_keys, *inputs, dk, dv, *options, **constants)

    if apart:
        items = item_extents(call.k, call.k, call.batch.mirrored(), BM=tiles.keys)
        dk, dv = (call.recipe.empty((*items, tiles.keys, each), float32) for each in (call.key_width, call.value_width))
        call.recipe.launch(clear_sums, dk, dv, main=False)
        launch(dk, dv)
        for sums, gradient in (dk, gradients.k), (dv, gradients.v):
            call.recipe.launch(finish, sums, gradient, 1.0, Batch(call.batch.key_offsets), main=False)
    elif call.widest <= _WIDEST_PAIR:
        launch(gradients.k, gradients.v)
    else:
        launch(None, gradients.v)
        launch(gradients.k, None)


def _choices_by_keys(call: AttentionCall, rounded: bool) -> dict[str, Any]:
    """The constant that gives `by_keys` a schedule, where the compiler's own is slower on Hopper."""
    if call.recipe.target.prefers_small_tiles or call.widest > _WIDEST_USUAL:
        return {}
    if call.widest > _WIDEST_PAIR:
        return {"schedule": {"turns": False}}  # a step is too short for them
    if call.terms.dropout and call.widest > 64 and not rounded:
        return {"schedule": {"overlap": False}}  # the mask takes the registers that overlapping would
    if rounded and call.widest <= 64:
        return {"schedule": {"lead": True}}  # the registers are enough, though the compiler doubts it
    return {}


def _find_dq(call: AttentionCall, d_out: View | None, workspaces: _Workspaces, dq: View) -> None:
    """Adds the launch of `by_queries`."""
    tiles = tiles_by_queries(call)
    inputs = call.q, call.k, call.v, d_out, workspaces.notes
    options = call.scale, call.batch, call.terms, make_block_mask(call, tiles)
    constants = {"positive": call.is_positive, "padding": workspaces.padding, **call.constants(tiles)}
    call.recipe.launch(by_queries, *inputs, dq, *options, **constants, sliced=is_sliced(call), main=False)
