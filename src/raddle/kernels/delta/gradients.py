"""The gradients of q, k, the gates and beta, a chunk at a time, from what the sweeps leave.

A token's query and key read the chunk's first state and the earlier tokens' u, and its key writes its own u. The
gradient of the gates' running sum is q dq + k dk for the reading, less k dk for the writing. Both take each pair of
tokens rounded alike, so what should cancel does. The gradient of beta is dv u / beta^2, so beta is kept away from 0.
"""

from functools import partial
from math import log
from typing import Any, NamedTuple

import raddle as rd
from raddle.kernels.delta.head import Form, Head, inverse_norm, sequence_of
from raddle.kernels.delta.prepare import Sums
from raddle.kernels.delta.sweeps import between, decays

LEAST_BETA = 2.0**-30
_NEAR = 8


class Notes(NamedTuple):
    """What `finish_gates` needs, as [chunks, heads, parts of the keys, ...]."""

    products: Any  # dv u
    sums: Any = None  # three shares in the gradient of the running sums; for KDA that of the gates, shaped as they are
    totals: Any = None  # what the state's decay adds to the gradient of every gate


def _dot(a: Any, b: Any) -> Any:
    return (a.astype(rd.float32) * b).sum(axis=1)


def _diagonal(x: Any) -> Any:
    i = rd.arange(x.shape[0])
    return rd.where(i[:, None] == i, x, 0.0).sum(axis=1)


@rd.kernel
def chunk_gradients(
    q: Any, k: Any, d_out: Any, g: Any, offsets: Any, a_log: Any, dt_bias: Any, states: Any, d_states: Any, u: Any,
    dv: Any, dq: Any, dk: Any, notes: Notes, scale: Any, *, form: Form, BK: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """An item has BK key channels of a head of `dq` and `dk`, which sums over a group that shares its q and k.

    With a gate per channel, each group is one head.
    """
    group = form.heads[2] // int(dq.shape[2])
    for c, shared, part in rd.parallel(states.shape[0], dq.shape[2], rd.cdiv(k.shape[3], BK)):
        n, channels = sequence_of(c, d_out, offsets, C), rd.span(part * BK, BK)
        first = Head(form, n, shared * group, q, k, d_out, g, None, offsets, a_log, dt_bias)
        t = first.first_of(c, C)
        r, dQ, dK = first.span(t, C), rd.zeros((C, BK)), rd.zeros((C, BK))
        Q, K = first.queries(r, channels)[0], first.keys(r, channels)[0]
        for h in range(shared * group, (shared + 1) * group) if g.ndim == 3 else [shared]:
            head = Head(form, n, h, q, k, d_out, g, None, offsets, a_log, dt_bias)
            tiles = (
                d_out[head.batch, r, h],
                dv[head.batch, r, h],
                u[c, h].T,
                states[c, h, :, channels],
                d_states[c, h, :, channels],
            )
            if g.ndim == 3:
                dQ, dK = _with_a_gate_per_head(head, t, (c, h, part), Q, K, *tiles, dQ, dK, notes, scale)
            else:
                dQ, dK = _with_a_gate_per_channel(head, t, (c, h, part), Q, K, *tiles, dQ, dK, notes, scale)
        with rd.role("queries" if g.ndim == 3 else "math"):
            dq[first.batch, r, shared, channels] = dQ
        dk[first.batch, r, shared, channels] = dK


def _with_a_gate_per_head(
    head: Head, t: Any, at: Any, Q: Any, K: Any, dO: Any, dV: Any, U: Any, S: Any, dS: Any, dQ: Any, dK: Any,
    notes: Notes, scale: Any,
) -> tuple[Any, Any]:  # fmt: skip
    G, faded, to_end, keep = decays(head, t, Q.shape[0])
    with rd.role("queries"):
        notes.totals[*at, 0:1] = keep * (S.astype(rd.float32) * dS).sum()
        scores = (dO @ U.T * between(G) * scale).astype(Q.dtype)
        asked = dO @ S * (faded * scale)[:, None] + scores @ K
        notes.sums[*at, 0], dQ = _dot(Q, asked), dQ + asked
    with rd.role("math"):
        pairs = dV @ U.T
        notes.products[*at], keys = _diagonal(pairs), (pairs * -between(G, strictly=True)).astype(Q.dtype)
        read = dV @ S * -faded[:, None] + keys @ K
        reading, dK = _dot(K, read), dK + read
        written = U @ dS * to_end[:, None]
        notes.sums[*at, 2] = _dot(K, written)
        written = written + keys.T @ K + scores.T @ Q
        notes.sums[*at, 1] = reading - _dot(K, written)
        return dQ, dK + written


def _with_a_gate_per_channel(
    head: Head, t: Any, at: Any, Q: Any, K: Any, dO: Any, dV: Any, U: Any, S: Any, dS: Any, dQ: Any, dK: Any,
    notes: Notes, scale: Any,
) -> tuple[Any, Any]:  # fmt: skip
    (C, BK), half = Q.shape, Q.dtype
    channels, i, j = rd.span(at[2] * BK, BK), rd.arange(C)[:, None], rd.arange(C)
    with rd.role("decays"):
        sums = Sums(head, t, C, channels)
        faded, to_end = (rd.exp2(sums.of(x)).astype(half) for x in (j <= i, j > i))
    scores, keys = dO @ U.T * scale, dV @ U.T
    own, notes.products[*at] = _diagonal(scores)[:, None], _diagonal(keys)
    scores, keys = scores.astype(half), (-keys).astype(half)
    asked = dO @ S * faded * scale
    dG, dQ = Q * asked, dQ + asked + own * K
    read = dV @ S * faded
    dG, dK = dG - K * read, dK - read + own * Q
    written = U @ dS * to_end
    later, dK = (K * written).astype(half), dK + written
    for size in None, *sums.sizes(_NEAR):
        with rd.role("decays"):
            G, chosen = sums.between(size) if size else (sums.within(_NEAR), (j < i) & (j // _NEAR == i // _NEAR))
            to, since = rd.exp2(G).astype(half), rd.exp2(G if size else -G).astype(half)
            queries, readers, writers = Q * to, K * to, K * since
        by_queries, by_keys = rd.where(chosen, scores, 0.0), rd.where(chosen, keys, 0.0)
        asked = by_queries @ writers
        dQ, dG = dQ + asked * to, dG + asked * queries
        read = by_keys @ writers
        dK, dG = dK + read * to, dG + read * readers
        written = by_queries.T @ queries + by_keys.T @ readers
        dK, dG = dK + written * since, dG - written * writers
    with rd.role("decays"):
        kept = (S.astype(rd.float32) * dS).sum(axis=0) * rd.exp2(sums.gates.sum(axis=0))
    high, onwards = dG.astype(half), (j >= i).astype(half)  # two halves keep enough digits for what cancels
    dG = onwards @ high + onwards @ (dG - high).astype(half) + (j < i).astype(half) @ later
    notes.sums[head.batch, head.span(t, C), head.h, channels] = dG + kept
    return dQ, dK


@rd.kernel
def finish_gates(
    v: Any, g: Any, beta: Any, offsets: Any, a_log: Any, dt_bias: Any, notes: Notes, dg: Any, d_beta: Any,
    d_a_log: Any, d_dt_bias: Any, *, form: Form, C: int = 64,
) -> None:  # fmt: skip
    """The last two get each chunk's share, as [heads, 1, chunks], with the channels after that for a bias of KDA.

    `dg` is None if it is finished already.
    """
    for c, h in rd.parallel(*notes.products.shape[:2]):
        head = Head(form, sequence_of(c, v, offsets, C), h, None, None, v, g, beta, offsets, a_log, dt_bias)
        t = head.first_of(c, C)
        at = head.batch, head.span(t, C), h
        slope, weight = rd.derivative(head.activated_beta, beta[at].astype(rd.float32))[1], head.weight(at[1])
        d_beta[at] = notes.products[c, h, 0] / (weight * weight) * slope
        if dg is not None:
            d_log = notes.sums[at] if g.ndim == 4 else rd.where(rd.arange(C) < head.end - t, _summed(notes, c, h), 0.0)
            _through_activation(head, at, c, d_log * log(2), dg, d_a_log, d_dt_bias)


def _summed(notes: Notes, c: Any, h: Any) -> Any:
    """A gate counts in the running sums from its token on, and in the decay of what earlier tokens write."""
    parts = tuple(range(notes.sums.shape[2]))
    sums: Any = sum(notes.sums[c, h, part, 0] + notes.sums[c, h, part, 1] for part in parts)
    total = sum(notes.sums[c, h, part, 2].sum(keepdims=True) + notes.totals[c, h, part, :] for part in parts)
    return total + sums.sum(keepdims=True) - sums.cumsum() + sums


def _through_activation(head: Head, at: Any, c: Any, d_log: Any, dg: Any, d_a_log: Any, d_dt_bias: Any) -> None:
    h, raw = head.h, head.g[at].astype(rd.float32)
    raw = raw if head.dt_bias is None else raw + head.dt_bias[h]
    rate = None if head.a_log is None else head.a_log[h].astype(rd.float32)
    dg[at] = d_raw = d_log * rd.derivative(partial(head.activated_gate, a_log=rate), raw)[1]
    if d_a_log is not None:
        d_a_log[h, 0, c] = (d_log * rd.derivative(partial(head.activated_gate, raw), rate)[1]).sum()
    if d_dt_bias is not None:
        d_dt_bias[h, 0, c] = d_raw.sum(axis=0)


@rd.kernel
def pool(parts: Any, x: Any, dx: Any, *, form: Form, BT: int = 32) -> None:
    """Sums the gradients of a q or k over the batches and heads that share it, and takes them through its norm."""
    sharers, group = parts.shape[0] // x.shape[0], int(parts.shape[2] // x.shape[2])
    for b, block, h in rd.parallel(x.shape[0], rd.cdiv(x.shape[1], BT), x.shape[2]):
        r, total = rd.span(block * BT, BT), rd.zeros((BT, x.shape[3]))
        for i in range(sharers * group):
            total += parts[
                b * sharers + i // group, r, h + i % group * x.shape[2] if form.tiled else h * group + i % group
            ]
        if form.normalize:
            rows = x[b, r, h].astype(rd.float32)
            norm = inverse_norm(rows)[:, None]
            total = (total - rows * (norm * norm * _dot(rows, total)[:, None])) * norm
        dx[b, r, h] = total
