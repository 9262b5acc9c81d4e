"""The gradients. With P the softmax's weights and dS = P (dO V' - delta):  dV = P' dO;  dK = dS' Q;  dQ = dS K.

`weigh` finds delta. An item of `by_keys` then holds a tile of keys while the queries pass, and adds its share of dQ to
sums in fp32, which `finish` converts. Without those, `by_queries` finds dQ in a pass of its own, in a fixed order.
"""

from collections.abc import Callable
from dataclasses import replace
from math import e, inf, log2
from typing import Any

import raddle as rd
from raddle.kernels.attention.item import Batch, Item, item_at, items
from raddle.kernels.attention.scores import Mods, Terms, is_bounded, scoring, visible
from raddle.kernels.attention.survey import Survey, stretches


def _place(item: Item, padding: int) -> tuple[Any, Any, Any]:
    """Of an item's first row in the workspaces, where each sequence starts at a multiple of `padding`."""
    if item.batch.offsets is None:
        return item.b, item.heads(), item.first
    return 0, item.heads(), (item.b + item.start // padding) * padding + item.first


@rd.kernel
def weigh(
    out: Any, d_out: Any, lse: Any, d_lse: Any, notes: Any, sums: Any, sinks: Any, d_sinks: Any, batch: Batch,
    *, bounded: bool, BM: int,
) -> None:  # fmt: skip
    """Fills `notes`, of [batch, heads, 2, rows], with the log-sum-exps and delta, and clears the sums.

    A row that sees no key, or is padding, gets an infinite log-sum-exp, and so no weights.
    """
    for b, h, i in rd.parallel(*items(out, out, batch, None, BM)):
        item = item_at(b, h, i, out, out, out, batch, False, None, BM, BM)
        delta = (item.queries(out).astype(rd.float32) * item.queries(d_out)).sum(axis=1)
        delta, log_total = delta if d_lse is None else delta - item.of_rows(d_lse), item.of_rows(lse)
        log_total = rd.where((item.rows()[:, 0] < item.Lq) & (log_total != -inf), log_total, inf)
        rows = rd.span(item.index[2] * BM, BM)
        notes[b, h, 0, rows], notes[b, h, 1, rows] = log_total * (log2(e) if bounded else 1), delta
        if sums is not None:
            sums[*item.index] = 0.0
        if sinks is not None:
            d_sinks[h, b, item.index[2]] = item.unless_spare(-(rd.exp(sinks[h] - log_total) * delta).sum())


def _notes(item: Item, notes: Any, padding: int) -> Any:
    b, h, first = _place(item, padding)
    return [notes[b, h, which, rd.span(first, item.BM)][:, None] for which in range(2)]


def _weights(
    item: Item, n: Any, masked: bool, s: Any, noted: Any, scale: Any, positive: bool, terms: Terms, mods: Mods
) -> tuple[Any, Callable[[Any], Any]]:
    """P for tile n of the keys, from Q K'; and dS as a function of dO V'. A `positive` scale is left out of that."""
    (scores, unit), (log_total, delta) = scoring(item, terms, mods, scale, positive), noted
    s, slope = rd.derivative(lambda s: scores(s, n), s)
    p = rd.exp2(s * (log2(e) * unit) - log_total if is_bounded(terms, mods) else (s - log_total) * log2(e))
    p = rd.where(visible(item, terms, mods, n), p, 0.0) if masked else p
    p = p if mods.score is None else rd.where(log_total < inf, p, 0.0)  # where it does not count, it may give NaN

    def gradient(dp: Any) -> Any:
        ds = p * (dp - delta)
        if not isinstance(slope, float) or slope != 1:
            ds *= slope * (unit / scale if positive else unit)
        return ds if mods.score is None else rd.where(p == 0, 0.0, ds)

    return p, gradient


@rd.kernel
def by_keys(
    q: Any, k: Any, v: Any, d_out: Any, notes: Any, sums: Any, dk: Any, dv: Any, scale: Any,
    batch: Batch = Batch(), terms: Terms = Terms(), survey: Survey = Survey(),
    *, causal: bool, positive: bool = True, mods: Mods = Mods(), group: int = 1, BM: int = 64, BN: int = 128,
) -> None:  # fmt: skip
    """`sums` is [batch, heads, tiles, BM, dim]. It may be None, and so may `dk` or `dv`."""
    batch = batch._replace(right=0) if causal else batch
    for b, key_head, n in rd.parallel(*items(k, k, batch.mirrored(), None, BN)):
        held = item_at(b, key_head, n, k, q, q, batch.mirrored(), False, None, BN, BM)
        K, V = held.queries(k), held.queries(v)
        dK, dV = rd.zeros(K.shape), rd.zeros(V.shape)
        for h in range(key_head * group, (key_head + 1) * group) if group > 1 else [key_head]:
            mirror = replace(held, index=(b, h, held.index[2]), key_head=h)
            for masked, steps, tile in stretches(mirror, survey, terms, mods, held.first + BN > held.Lq):
                for step in steps:
                    i = tile(step)
                    item, Q, dO = mirror.mirrored(i, key_head), mirror.keys(q, i, True), mirror.keys(d_out, i, True)
                    s, dp, given = (K @ Q.T).T, (V @ dO.T).T, (scale, positive, terms, mods)
                    p, gradient = _weights(item, held.first // BN, masked, s, _notes(item, notes, BM), *given)
                    dV += p.astype(q.dtype).T @ dO
                    ds = gradient(dp).astype(q.dtype)
                    dK += ds.T @ Q
                    if sums is not None:  # transposed, so that the warp groups share the longer side
                        *at, first = _place(item, BM)
                        rd.atomic_add(sums, (*at, max(first // BM, 0)), (K.T @ ds.T).T)
        if dk is not None:
            held.store(dk, dK * scale if positive else dK)
        if dv is not None:
            held.store(dv, dV)


@rd.kernel
def finish(sums: Any, dq: Any, factor: Any, batch: Batch) -> None:
    BM = int(sums.shape[3])
    for b, h, i in rd.parallel(*items(dq, dq, batch, None, BM)):
        item = item_at(b, h, i, dq, dq, dq, batch, False, None, BM, BM)
        item.store(dq, sums[*item.index] * factor)


@rd.kernel
def by_queries(
    q: Any, k: Any, v: Any, d_out: Any, notes: Any, dq: Any, scale: Any,
    batch: Batch = Batch(), terms: Terms = Terms(), survey: Survey = Survey(),
    *, causal: bool, positive: bool = True, mods: Mods = Mods(), padding: int, BM: int = 128, BN: int = 128,
) -> None:  # fmt: skip
    for b, h, i in rd.parallel(*items(q, dq, batch, None, BM)):
        item = item_at(b, h, i, q, k, dq, batch, causal, None, BM, BN)
        Q, dO = item.queries(q), item.queries(d_out)
        dQ, noted = rd.zeros(Q.shape), _notes(item, notes, padding)
        for masked, steps, tile in stretches(item, survey, terms, mods):
            for step in steps:
                n = tile(step)
                K, V = item.keys(k, n, clipped=True), item.keys(v, n, clipped=True)
                s, dp = Q @ K.T, dO @ V.T
                gradient = _weights(item, n, masked, s, noted, scale, positive, terms, mods)[1]
                dQ += gradient(dp).astype(q.dtype) @ K
        item.store(dq, dQ * scale if positive else dQ)
