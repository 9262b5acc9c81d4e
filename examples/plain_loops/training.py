"""Two fused steps of training, as first drafts. See README.md in this folder."""

from math import inf

import raddle as rd

f32, i32 = rd.float32, rd.int32


@rd.kernel
def linear_ce(
    x: rd.Array,
    w: rd.Array,
    labels: rd.Array,
    lse: rd.Array,
    picked: rd.Array,
    best: rd.Array,
    where: rd.Array,
    *,
    BM: int = 128,
    BN: int = 256,
    BK: int = 64,
) -> None:
    """The cross-entropy and the argmax of x @ w.T, which is never stored.

    The vocabulary is cut into lse.shape[0] parts, and `linear_ce_join` joins them.
    """
    (M, K), V, parts = x.shape, w.shape[0], lse.shape[0]
    size = rd.cdiv(V, parts * BN) * BN
    for part, i in rd.parallel(parts, rd.cdiv(M, BM)):
        rows = rd.span(i * BM, BM)
        label = labels[rows][:, None]
        top, total, hit, arg = rd.full((BM, 1), -inf), rd.zeros((BM, 1)), rd.zeros((BM, 1)), rd.zeros((BM, 1), i32)
        for n in range(part * size, min(V, part * size + size), BN):
            s = rd.zeros((BM, BN))
            for k in range(0, K, BK):
                s += x[rows, rd.span(k, BK)] @ w[rd.span(n, BN), rd.span(k, BK)].T
            column = rd.arange(BN)
            s = rd.where(column < V - n, s, -inf)
            hit += rd.where(column == label - n, s, 0.0).sum(axis=1, keepdims=True)
            m = s.max(axis=1, keepdims=True)
            arg = rd.where(m > top, n + rd.where(s == m, column, BN).min(axis=1, keepdims=True), arg)
            new = rd.maximum(top, m)
            total, top = total * rd.exp(top - new) + rd.exp(s - new).sum(axis=1, keepdims=True), new
        lse[part, rows], picked[part, rows] = (top + rd.log(total))[:, 0], hit[:, 0]
        best[part, rows], where[part, rows] = top[:, 0], arg[:, 0]


@rd.kernel
def linear_ce_join(
    lse: rd.Array, picked: rd.Array, best: rd.Array, where: rd.Array, loss: rd.Array, argmax: rd.Array, *, BM: int = 128
) -> None:
    """Joins the parts that `linear_ce` has made into each row's loss and argmax."""
    for i in rd.parallel(rd.cdiv(loss.shape[0], BM)):
        rows = rd.span(i * BM, BM)
        m = lse[:, rows].max(axis=0)
        loss[rows] = m + rd.log(rd.exp(lse[:, rows] - m).sum(axis=0)) - picked[:, rows].sum(axis=0)
        argmax[rows] = rd.where(best[:, rows] == best[:, rows].max(axis=0), where[:, rows], 2**31 - 1).min(axis=0)


@rd.kernel
def norm_backward(
    x: rd.Array,
    dy: rd.Array,
    weight: rd.Array,
    mean: rd.Array,
    rstd: rd.Array,
    dx: rd.Array,
    dw: rd.Array,
    db: rd.Array,
    *,
    ROWS: int = 32,
    LAYER: bool = True,
) -> None:
    """The gradients of LayerNorm, or of RMSNorm if LAYER is false. dw and db must start as zeros."""
    M, D = x.shape
    for i in rd.parallel(rd.cdiv(M, ROWS)):
        w, sw, sb = weight[:].astype(f32), rd.zeros((D,)), rd.zeros((D,))
        for r in range(i * ROWS, min(M, i * ROWS + ROWS)):
            xhat, g = (x[r, :].astype(f32) - (mean[r] if LAYER else 0.0)) * rstd[r], dy[r, :].astype(f32)
            wg = w * g
            dx[r, :] = (wg - xhat * ((xhat * wg).sum() / D) - (wg.sum() / D if LAYER else 0.0)) * rstd[r]
            sw, sb = sw + g * xhat, sb + g
        rd.atomic_add(dw, rd.span(0, D), sw)
        if LAYER:
            rd.atomic_add(db, rd.span(0, D), sb)
