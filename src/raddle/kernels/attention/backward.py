"""The gradients. With P the softmax's weights, and delta each query's sum of O * dO:

    dS = P * (dO V' - delta)        dV = P' dO        dK = dS' Q        dQ = dS K

Dropout multiplies P by a mask and a gain on its way to dV, and dO V' by the same on its way to dS.

`weigh` finds delta. An item of `by_keys` then holds a tile of keys while the queries pass, and adds its share of dQ to
sums in fp32, which `finish` converts. Without those, `by_queries` finds dQ in a pass of its own, in a fixed order.

Two workspaces pass between the kernels. In both, each packed sequence starts a new tile of `weigh`'s items.

    notes   [batch, heads, 2, rows]             each query's log-sum-exp, and its delta
    sums    [batch, heads, tiles, BM, dim]      dQ so far
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import e, inf, log2
from typing import NamedTuple

import raddle as rd
from raddle.kernels.attention.block_mask import BlockMask, stretches
from raddle.kernels.attention.dropout import is_kept
from raddle.kernels.attention.grid import item_at, item_extents
from raddle.kernels.attention.item import Batch, Item
from raddle.kernels.attention.scores import Mods, Terms, is_bounded, scoring, visible

_LOG_TOTAL, _DELTA = 0, 1  # along the third axis of the notes
_SLICE = 64  # channels


@rd.kernel
def weigh(
    out: rd.Array, d_out: rd.Array, lse: rd.Array, d_lse: rd.Array | None,
    notes: rd.Array, sums: rd.Array | None, sinks: rd.Array | None, d_sinks: rd.Array | None, batch: Batch[rd.Array],
    *, bounded: bool, BM: int,
) -> None:  # fmt: skip
    """Fills the notes and clears the sums. `d_sinks`, of [heads, batch, tiles], gets each item's share of theirs.

    If the scores are `bounded`, the log-sum-exps are noted in base 2.
    """
    for b, h, i in rd.parallel(*item_extents(out, out, batch, BM=BM)):
        item = item_at((b, h, i), out, out, out, batch, BM=BM, BN=BM)
        delta = (item.queries(out).astype(rd.float32) * item.queries(d_out)).sum(axis=1)
        if d_lse is not None:
            delta = delta - item.row_values(d_lse)

        # A row that sees no key, or is padding, gets an infinite log-sum-exp, and so no weights.
        log_total = item.row_values(lse)
        log_total = rd.where((item.rows()[:, 0] < item.Lq) & (log_total != -inf), log_total, inf)

        rows = rd.span(item.index.tile * BM, BM)
        notes[b, h, _LOG_TOTAL, rows] = log_total * (log2(e) if bounded else 1)
        notes[b, h, _DELTA, rows] = delta
        if sums is not None:
            sums[*item.index] = 0.0
        if sinks is not None and d_sinks is not None:
            d_sinks[h, b, item.index.tile] = item.unless_spare(-(rd.exp(sinks[h] - log_total) * delta).sum())


@rd.kernel
def by_keys(
    q: rd.Array, k: rd.Array, v: rd.Array, d_out: rd.Array, notes: rd.Array,
    sums: rd.Array | None, dk: rd.Array | None, dv: rd.Array | None, scale: rd.Scalar,
    batch: Batch[rd.Array] = Batch(), terms: Terms[rd.Array] = Terms(), survey: BlockMask[rd.Array] = BlockMask(),
    *, causal: bool, positive: bool = True, mods: Mods = Mods(), group: int = 1, BM: int = 64, BN: int = 128,
    sliced: bool = False, rounded: bool = False, apart: bool = False,
) -> None:  # fmt: skip
    """Sets `dk` and `dv`, and adds dQ to the `sums`. Any of the three may be None.

    A work item holds BN keys of one head, which a `group` of query heads share. It is an item of the mirrored batch, so
    its "queries" are those keys, and its "keys" are the queries that see them. `survey` is that batch's block mask.

    - `sliced` has dO V' found by `product_in_slices`.
    - `rounded` has dS made from P and dO V' - delta in bfloat16, which takes fewer registers.
    - If the heads are `apart`, each query head has its own items. `dk` and `dv` are then sums too, for `finish`.
    """
    softmax = _Softmax(scale, positive, terms, mods, rounded)
    mirrored = (batch._replace(right=0) if causal else batch).mirrored()
    for b, head, n in rd.parallel(*item_extents(k, q if apart else k, mirrored, BM=BN)):
        key_head = head // group if apart else head
        held = item_at((b, key_head, n), k, q, q, mirrored, BM=BN, BN=BM)
        K, V = held.queries(k), held.queries(v)
        dK, dV = rd.zeros(K.shape), rd.zeros(V.shape)
        for h in _query_heads(head, 1 if apart else group):
            mirror = replace(held, index=held.index._replace(head=h), key_head=h)
            for masked, steps, tile_of in stretches(mirror, survey, terms, mods, ragged=held.first + BN > held.Lq):
                for step in steps:
                    i = tile_of(step)
                    item = mirror.mirrored(i, key_head)
                    Q, dO = mirror.keys(q, i, clipped=True), mirror.keys(d_out, i, clipped=True)
                    s = (K @ Q.T).T
                    dp = (product_in_slices(mirror, v, d_out, i) if sliced else V @ dO.T).T
                    p, score_gradient = softmax.weights(item, held.first // BN, masked, s, load_notes(item, notes, BM))
                    dV += p.astype(q.dtype).T @ dO
                    ds = score_gradient(dp).astype(q.dtype)
                    dK += ds.T @ Q
                    if sums is not None:
                        *at, first = _place_in_workspaces(item, BM)
                        # The product is transposed, so that the warp groups share its longer side.
                        rd.atomic_add(sums, (*at, max(first // BM, 0)), (K.T @ ds.T).T)
        if dk is not None:
            _hand_in(held, dk, dK * scale if positive else dK, apart)
        if dv is not None:
            _hand_in(held, dv, dV if terms.dropout is None else dV * terms.dropout.gain, apart)


def _hand_in(held: Item, array: rd.Array, gradient: rd.Tile, is_a_share: bool) -> None:
    """Stores the gradient of an item's keys or values, or adds it to their sums if it is only one head's share."""
    if is_a_share:
        rd.atomic_add(array, tuple(held.index), gradient)
    else:
        held.store(array, gradient)


@rd.kernel
def clear_sums(dk: rd.Array, dv: rd.Array) -> None:
    """Sets the sums of the keys' and the values' gradients to 0."""
    for b, h, n in rd.parallel(*dk.shape[:3]):
        dk[b, h, n] = 0.0
        dv[b, h, n] = 0.0


@rd.kernel
def finish(sums: rd.Array, dq: rd.Array, factor: rd.Scalar, batch: Batch[rd.Array]) -> None:
    """Sets `dq`, or another gradient, to the sums that `by_keys` has left, times the factor."""
    BM = int(sums.shape[3])
    extents = item_extents(dq, dq, batch, BM=BM)
    for b, h, i in rd.parallel(*extents):
        last_first = extents.batch - 1 - b, extents.head - 1 - h, i  # the last heads' sums are still in L2
        item = item_at(last_first, dq, dq, dq, batch, BM=BM, BN=BM)
        item.store(dq, sums[*item.index] * factor)


@rd.kernel
def by_queries(
    q: rd.Array, k: rd.Array, v: rd.Array, d_out: rd.Array, notes: rd.Array, dq: rd.Array, scale: rd.Scalar,
    batch: Batch[rd.Array] = Batch(), terms: Terms[rd.Array] = Terms(), survey: BlockMask[rd.Array] = BlockMask(),
    *, causal: bool, positive: bool = True, mods: Mods = Mods(), padding: int, BM: int = 128, BN: int = 128,
    sliced: bool = False,
) -> None:  # fmt: skip
    """Sets `dq`. A work item holds BM queries while the keys pass, as in the forward pass.

    `survey` is the block mask, and `padding` is the BM with which `weigh` made the notes. `sliced` is as in `by_keys`.
    """
    softmax = _Softmax(scale, positive, terms, mods)
    for b, h, i in rd.parallel(*item_extents(q, dq, batch, BM=BM)):
        item = item_at((b, h, i), q, k, dq, batch, causal=causal, BM=BM, BN=BN)
        Q, dO = item.queries(q), item.queries(d_out)
        dQ = rd.zeros(Q.shape)
        noted = load_notes(item, notes, padding)
        for masked, steps, tile_of in stretches(item, survey, terms, mods):
            for step in steps:
                n = tile_of(step)
                K, V = item.keys(k, n, clipped=True), item.keys(v, n, clipped=True)
                s = Q @ K.T
                dp = product_in_slices(item, d_out, v, n) if sliced else dO @ V.T
                _, score_gradient = softmax.weights(item, n, masked, s, noted)
                dQ += score_gradient(dp).astype(q.dtype) @ K
        item.store(dq, dQ * scale if positive else dQ)


def product_in_slices(item: Item, rows: rd.Array, columns: rd.Array, n: rd.Scalar) -> rd.Tile:
    """The product of an item's rows of one array with tile n of another, a slice of their channels at a time.

    That loads the rows again for each tile, but needs no room in the scratchpad for all their channels.
    """
    product = rd.zeros((item.BM, item.BN))
    for start in range(0, rows.shape[-1], _SLICE):
        channels = rd.span(start, _SLICE)
        product += item.queries(rows, channels) @ item.adjacent_keys(columns, n, True, channels).T
    return product


def _query_heads(key_head: rd.Scalar, group: int) -> Sequence[rd.Scalar]:
    """The query heads that share this key head. Just one makes no run-time loop."""
    if group > 1:
        return range(key_head * group, (key_head + 1) * group)
    return [key_head]


def _place_in_workspaces(item: Item, padding: int) -> tuple[rd.Scalar, rd.Scalar, rd.Scalar]:
    """The batch, head and row at which an item starts. Each packed sequence starts at a multiple of `padding`."""
    if item.batch.offsets is None:
        return item.b, item.heads(), item.first
    return 0, item.heads(), (item.b + item.start // padding) * padding + item.first


class Noted(NamedTuple):
    """What `weigh` has noted for an item's queries, as columns."""

    log_total: rd.Tile
    delta: rd.Tile


def load_notes(item: Item, notes: rd.Array, padding: int) -> Noted:
    """Loads an item's rows of the notes."""
    b, h, first = _place_in_workspaces(item, padding)
    rows = rd.span(first, item.BM)
    return Noted(notes[b, h, _LOG_TOTAL, rows][:, None], notes[b, h, _DELTA, rows][:, None])


class _Softmax(NamedTuple):
    """How the forward pass went from products to weights."""

    scale: rd.Scalar
    positive: bool
    terms: Terms[rd.Array]
    mods: Mods
    rounded: bool = False

    def weights(
        self, item: Item, n: rd.Scalar, masked: bool, s: rd.Tile, noted: Noted
    ) -> tuple[rd.Tile, Callable[[rd.Tile], rd.Tile]]:
        """P for tile n of the keys, from s = Q K'; and a function that gives dS from dO V'.

        A `positive` scale is left out of dS, and the caller applies it once, to the sum. So it does with dropout's
        gain, which is left out of P. The weights that are dropped are 0 there.
        """
        scale, positive, terms, mods, rounded = self
        scores, unit = scoring(item, terms, mods, scale, positive)
        log_total, delta = noted
        s, slope = rd.derivative(lambda s: scores(s, n), s)
        in_base_2 = is_bounded(terms, mods)  # as `weigh` has noted the log-sum-exps
        p = rd.exp2(s * (log2(e) * unit) - log_total if in_base_2 else (s - log_total) * log2(e))
        if masked:
            p = rd.where(visible(item, terms, mods, n), p, 0.0)
        if mods.score is not None:  # where a score does not count, the user's function may give NaN
            p = rd.where(log_total < inf, p, 0.0)
        if rounded:
            p = p.astype(rd.bfloat16)
        dropout = terms.dropout
        kept = None if dropout is None else is_kept(dropout, item, n)
        kept_p = p if kept is None else rd.where(kept, p, 0.0)

        def sloped(x: rd.Tile) -> rd.Tile:
            return x if _is_exactly_one(slope) else x * (slope * (unit / scale if positive else unit))

        def score_gradient(dp: rd.Tile) -> rd.Tile:
            ds: rd.Tile
            if dropout is not None and kept is not None:
                dp = (dp if rounded else rd.where(kept, dp, 0.0)) * dropout.gain
            if not rounded:
                ds = sloped(p * (dp - delta))
            else:
                ds = kept_p * sloped(dp - delta).astype(rd.bfloat16)
                if dropout is not None:  # the weights that were dropped. To keep the mask would take more registers
                    ds += (kept_p - p) * sloped(delta).astype(rd.bfloat16)
            return ds if mods.score is None else rd.where(p == 0, 0.0, ds)

        return kept_p, score_gradient


def _is_exactly_one(slope: rd.Tile | float) -> bool:
    """Whether a derivative is the number 1, as it is when nothing but a scale lies between products and scores."""
    return isinstance(slope, float) and slope == 1
