"""Three chunked recurrences, as first drafts. See README.md in this folder."""

import math
from math import inf

import raddle as rd

LOG2E = math.log2(math.e)
bf16 = rd.bfloat16


@rd.kernel
def delta(
    q: rd.Array, k: rd.Array, v: rd.Array, g: rd.Array, beta: rd.Array, o: rd.Array, scale: rd.Scalar, *, C: int = 64
) -> None:
    """Gated DeltaNet's chunked form, as its paper gives it."""
    (B, T, HV, DV), (_, _, H, DK), dt = v.shape, k.shape, k.dtype
    for b, h in rd.parallel(B, HV):
        S, i, j = rd.zeros((DK, DV)), rd.arange(C)[:, None], rd.arange(C)
        for t in range(0, T, C):
            r = rd.span(t, C)
            Q, K, V, bt = q[b, r, h // (HV // H), :], k[b, r, h // (HV // H), :], v[b, r, h, :], beta[b, r, h][:, None]
            G = g[b, r, h].cumsum(axis=0)
            decay, e = rd.exp(rd.where(i >= j, G[:, None] - G, -inf)), rd.exp(G)[:, None]
            X = rd.inverse_lower(K @ K.T * decay * bt).astype(dt)
            U = X @ ((V - (K @ S.astype(dt)) * e) * bt).astype(dt)
            o[b, r, h, :] = ((Q @ S.astype(dt)) * e + (Q @ K.T * decay).astype(dt) @ U.astype(dt)) * scale
            S = S * rd.exp(G[-1]) + K.T @ (U * rd.exp(G[-1] - G)[:, None]).astype(dt)


@rd.kernel
def ssd(
    x: rd.Array, dt: rd.Array, A: rd.Array, Bm: rd.Array, Cm: rd.Array, y: rd.Array, final: rd.Array, *, C: int = 64
) -> None:
    """Mamba-2's scan. x is [B, L, H, P], dt is [B, L, H], A is [H], and Bm and Cm are [B, L, G, N]."""
    (B, L, H, P), (_, _, G, N) = x.shape, Bm.shape
    for b, h in rd.parallel(B, H):
        state, g = rd.zeros((N, P)), h // (H // G)
        for t in range(0, L, C):
            rows = rd.span(t, C)
            d = dt[b, rows, h]
            a = (d * (A[h] * LOG2E)).cumsum(0)
            xs, bs, cs = x[b, rows, h, :], Bm[b, rows, g, :], Cm[b, rows, g, :]
            decay = rd.where(rd.arange(C)[:, None] >= rd.arange(C), rd.exp2(a[:, None] - a) * d, 0.0)
            y[b, rows, h, :] = (cs @ bs.T * decay).astype(bf16) @ xs + (cs @ state.astype(bf16)) * rd.exp2(a)[:, None]
            state = state * rd.exp2(a[-1]) + bs.T @ (xs * (rd.exp2(a[-1] - a) * d)[:, None]).astype(bf16)
        final[b, h, :, :] = state


@rd.kernel
def gla(q: rd.Array, k: rd.Array, v: rd.Array, g: rd.Array, out: rd.Array, *, C: int = 64, BV: int = 128) -> None:
    """Gated linear attention, with a decay for each key channel. Fit for mild gates only."""
    B, L, H, D = q.shape
    for b, h, j in rd.parallel(B, H, v.shape[3] // BV):
        state, columns = rd.zeros((D, BV)), rd.span(j * BV, BV)
        for t in range(0, L, C):
            r = rd.span(t, C)
            a = g[b, r, h, :].cumsum(0)
            qs, ks, vs = (q[b, r, h, :] * rd.exp(a)).astype(bf16), k[b, r, h, :], v[b, r, h, columns]
            s = rd.where(rd.arange(C)[:, None] >= rd.arange(C), qs @ (ks * rd.exp(-a)).astype(bf16).T, 0.0)
            out[b, r, h, columns] = s.astype(bf16) @ vs + qs @ state.astype(bf16)
            state = state * rd.exp(a[-1])[:, None] + (ks * rd.exp(a[-1] - a)).astype(bf16).T @ vs
