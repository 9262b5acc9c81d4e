"""The launches of attention's gradients. kernels/attention/backward.py explains the kernels and their workspaces."""

from typing import NamedTuple

from raddle.api.arguments import View
from raddle.ir.types import float32
from raddle.kernels.attention.backward import by_keys, by_queries, finish, weigh
from raddle.kernels.attention.block_mask import BlockMask
from raddle.kernels.attention.grid import item_extents
from raddle.kernels.attention.item import Batch
from raddle.kernels.attention.scores import is_bounded
from raddle.kernels.total import total
from raddle.ops.launching.attention import AttentionCall, Tiles, make_block_mask

_WIDEST_PAIR = 128  # the widest heads for which dK and dV both fit the registers
_WIDEST_USUAL = 256  # and those for which one of the two fits the registers of the warps that have its rows
_VERY_WIDE = 384  # of a key and a value together, above which only the smallest tiles fit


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
    call: AttentionCall, results: AttentionResults, gradients: AttentionGradients, deterministic: bool
) -> None:
    """Adds the launches that set the gradients. If `deterministic`, none adds atomically."""
    workspaces = _weigh(call, results, gradients.sinks, _adds_atomically(call) and not deterministic)
    _find_dk_and_dv(call, results.d_out, workspaces, gradients)
    if workspaces.sums is None:
        _find_dq(call, results.d_out, workspaces, gradients.q)
    else:
        factor = call.scale if call.is_positive else 1.0
        call.recipe.launch(finish, workspaces.sums, gradients.q, factor, Batch(call.batch.offsets), main=False)


def _adds_atomically(call: AttentionCall) -> bool:
    """Whether `by_keys` should sum dQ too. For smaller heads the adds cost more than a second pass."""
    return call.key_width > 64 and call.widest <= _WIDEST_PAIR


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
    return 112 if call.widest <= 64 and _is_plain(call) else 64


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
    recipe, sinks, rows = call.recipe, call.terms.sinks, _passing_queries(call)
    items = item_extents(call.q, call.q, call.batch, BM=rows)
    sums = None
    if with_sums:  # each tile lies by columns, as the transposed product gives it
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
    if call.terms.dropout and 64 < call.widest <= _WIDEST_PAIR and not call.recipe.target.prefers_small_tiles:
        constants["schedule"] = {"overlap": False}  # the mask takes the registers that overlapping would

    def launch(dk: View | None, dv: View | None) -> None:
        call.recipe.launch(by_keys, *inputs, dk, dv, *options, **constants)

    if call.widest <= _WIDEST_PAIR:
        launch(gradients.k, gradients.v)
    else:
        launch(None, gradients.v)
        launch(gradients.k, None)


def _find_dq(call: AttentionCall, d_out: View | None, workspaces: _Workspaces, dq: View) -> None:
    """Adds the launch of `by_queries`."""
    tiles = tiles_by_queries(call)
    inputs = call.q, call.k, call.v, d_out, workspaces.notes
    options = call.scale, call.batch, call.terms, make_block_mask(call, tiles)
    constants = {"positive": call.is_positive, "padding": workspaces.padding, **call.constants(tiles)}
    call.recipe.launch(by_queries, *inputs, dq, *options, **constants, sliced=is_sliced(call), main=False)
