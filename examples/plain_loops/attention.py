"""Five kinds of attention, as first drafts. See README.md in this folder."""

from math import e, inf, log2

import raddle as rd

LOG2E = log2(e)
bf16 = rd.bfloat16


@rd.kernel
def attention(
    q: rd.Array, k: rd.Array, v: rd.Array, o: rd.Array, scale: rd.Scalar, *, causal: bool, BM: int = 128, BN: int = 128
) -> None:
    """Attention as a tutorial gives it, with a mask and a scale in every step. Arrays are [B, L, H, D]."""
    B, L, H, D = q.shape
    for b, h, i in rd.parallel(B, H, rd.cdiv(L, BM)):
        rows = rd.span(i * BM, BM)
        Q = q[b, rows, h, :]
        m, total, acc = rd.full((BM, 1), -inf), rd.zeros((BM, 1)), rd.zeros((BM, D))
        for n in range(0, (i + 1) * BM if causal else L, BN):
            s = Q @ k[b, rd.span(n, BN), h, :].T * scale
            if causal:
                s = rd.where(i * BM + rd.arange(BM)[:, None] >= n + rd.arange(BN), s, -inf)
            new = rd.maximum(m, s.max(axis=1, keepdims=True))
            p, alpha = rd.exp(s - new), rd.exp(m - new)
            total = total * alpha + p.sum(axis=1, keepdims=True)
            acc = acc * alpha + p.astype(v.dtype) @ v[b, rd.span(n, BN), h, :]
            m = new
        o[b, rows, h, :] = acc / total


def online(s: rd.Tile, top: rd.Tile, total: rd.Tile, axis: int = 1) -> tuple[rd.Tile, rd.Tile, rd.Tile, rd.Tile]:
    """One step of the online softmax. Gives the weights, the factor for earlier sums, the maximum and the total."""
    new = rd.maximum(top, s.max(axis=axis, keepdims=True))
    p, shrink = rd.exp2(s - new), rd.exp2(top - new)
    return p, shrink, new, total * shrink + p.sum(axis=axis, keepdims=True)


@rd.kernel
def rope_attention(
    q: rd.Array,
    k: rd.Array,
    v: rd.Array,
    cos: rd.Array,
    sin: rd.Array,
    out: rd.Array,
    scale: rd.Scalar,
    *,
    BM: int = 128,
    BN: int = 128,
    INTERLEAVED: bool = False,
) -> None:
    """Attention that rotates q on the way in. cos and sin are [L, D], already widened and signed."""
    B, L, H, D = q.shape
    for b, h, i in rd.parallel(B, H, rd.cdiv(L, BM)):
        rows, d = rd.span(i * BM, BM), rd.arange(D)
        partner = q[b, i * BM + rd.arange(BM)[:, None], h, d ^ 1 if INTERLEAVED else (d + D // 2) % D]
        queries = (q[b, rows, h, :] * cos[rows, :] + partner * sin[rows, :]).astype(bf16)
        top, total, acc = rd.full((BM, 1), -inf), rd.zeros((BM, 1)), rd.zeros((BM, D))
        for n in range(0, L, BN):
            keys = rd.span(n, BN)
            p, shrink, top, total = online(queries @ k[b, keys, h, :].T * (scale * LOG2E), top, total)
            acc = acc * shrink + p.astype(bf16) @ v[b, keys, h, :]
        out[b, rows, h, :] = acc * (1 / total)


@rd.kernel
def mla(
    q: rd.Array,
    cache: rd.Array,
    pages: rd.Array,
    lengths: rd.Array,
    out: rd.Array,
    scale: rd.Scalar,
    *,
    BH: int = 64,
    BN: int = 64,
) -> None:
    """DeepSeek's latent attention, decoding: q [B, H, 576], cache [pages, 64, 576], out [B, H, 512]."""
    for b, h in rd.parallel(q.shape[0], q.shape[1] // BH):
        heads = rd.span(h * BH, BH)
        queries = q[b, heads, :]
        top, total, acc = rd.full((BH, 1), -inf), rd.zeros((BH, 1)), rd.zeros((BH, 512))
        for n in range(0, lengths[b], BN):
            kv = cache[pages[b, n // 64], rd.span(n % 64, BN), :]
            s = rd.where(rd.arange(BN) < lengths[b] - n, queries @ kv.T * (scale * LOG2E), -inf)
            p, shrink, top, total = online(s, top, total)
            acc = acc * shrink + p.astype(bf16) @ kv[:, :512]
        out[b, heads, :] = acc * (1 / total)


@rd.kernel
def sparse_mla(
    q: rd.Array, kv: rd.Array, chosen: rd.Array, out: rd.Array, scale: rd.Scalar, *, BH: int = 64, BN: int = 64
) -> None:
    """Latent attention over a list of tokens for each query.

    q is [T, H, 576], kv is [S, 576], and chosen is [T, topk], with -1 for no token.
    """
    for b, h in rd.parallel(q.shape[0], q.shape[1] // BH):
        heads = rd.span(h * BH, BH)
        queries = q[b, heads, :]
        top, total, acc = rd.full((BH, 1), -inf), rd.zeros((BH, 1)), rd.zeros((BH, 512))
        for n in range(0, chosen.shape[1], BN):
            t = chosen[b, rd.span(n, BN)]
            c = kv[t[:, None], rd.arange(576)]
            p, shrink, top, total = online(rd.where(t >= 0, queries @ c.T * (scale * LOG2E), -inf), top, total)
            acc = acc * shrink + p.astype(bf16) @ c[:, :512]
        out[b, heads, :] = acc * (1 / total)


@rd.kernel
def nsa(
    q: rd.Array, k: rd.Array, v: rd.Array, blocks: rd.Array, out: rd.Array, scale: rd.Scalar, *, BN: int = 64
) -> None:
    """Native sparse attention: the G heads of a query attend to the blocks of keys that were chosen for it.

    q is [T, Hk, G, D], k and v are [T, Hk, D], and blocks is [T, Hk, S], with -1 for no block.
    """
    T, Hk, G, D = q.shape
    for h, t in rd.parallel(Hk, T):
        queries = q[t, h, :, :]
        top, total, acc = rd.full((G, 1), -inf), rd.zeros((G, 1)), rd.zeros((G, D))
        for n in range(blocks.shape[2]):
            start = blocks[t, h, n] * BN
            if start >= 0:
                keys = rd.span(start, BN)
                s = rd.where(rd.arange(BN) <= t - start, queries @ k[keys, h, :].T * (scale * LOG2E), -inf)
                p, shrink, top, total = online(s, top, total)
                acc = acc * shrink + p.astype(bf16) @ v[keys, h, :]
        out[t, h, :, :] = acc * (1 / total)
