"""First drafts in Triton, untuned, of the loops that torch has no equal of."""

import triton
import triton.language as tl


@triton.jit
def _nsa(q, k, v, blocks, out, scale, HK: tl.constexpr, G: tl.constexpr, D: tl.constexpr, S: tl.constexpr):
    t, h = tl.program_id(0), tl.program_id(1)
    d, n = tl.arange(0, D), tl.arange(0, 64)
    at = ((t * HK + h) * G + tl.arange(0, G)[:, None]) * D + d[None, :]
    queries = tl.load(q + at)
    top, total, acc = tl.full((G,), float("-inf"), tl.float32), tl.zeros((G,), tl.float32), tl.zeros((G, D), tl.float32)
    for i in range(S):
        start = tl.load(blocks + (t * HK + h) * S + i) * 64
        if start >= 0:
            keys = ((start + n[:, None]) * HK + h) * D + d[None, :]
            s = tl.dot(queries, tl.trans(tl.load(k + keys))) * (scale * 1.44269504)
            s = tl.where(start + n[None, :] <= t, s, float("-inf"))
            new = tl.maximum(top, tl.max(s, 1))
            p, shrink = tl.exp2(s - new[:, None]), tl.exp2(top - new)
            total = total * shrink + tl.sum(p, 1)
            acc = acc * shrink[:, None] + tl.dot(p.to(out.dtype.element_ty), tl.load(v + keys))
            top = new
    tl.store(out + at, (acc / total[:, None]).to(out.dtype.element_ty))


def nsa(out, q, k, v, blocks, scale):
    T, HK, G, D = q.shape
    _nsa[T, HK](q, k, v, blocks, out, scale, HK, G, D, blocks.shape[2], num_warps=4)


@triton.jit
def _mla(q, kv, table, lengths, out, scale, H: tl.constexpr, W: tl.constexpr, PAGED: tl.constexpr):
    h, b = tl.program_id(0), tl.program_id(1)
    d, r, n = tl.arange(0, 512), 512 + tl.arange(0, 64), tl.arange(0, 64)
    rows = (b * H + h * 64 + n)[:, None]
    qc, qr = tl.load(q + rows * 576 + d[None, :]), tl.load(q + rows * 576 + r[None, :])
    top, total, acc = (
        tl.full((64,), float("-inf"), tl.float32),
        tl.zeros((64,), tl.float32),
        tl.zeros((64, 512), tl.float32),
    )
    length = W
    if PAGED:
        length = tl.load(lengths + b)
    for i in range(0, W * 64 if PAGED else W, 64):
        if PAGED:  # noqa: SIM108
            t = tl.load(table + b * W + i // 64) * 64 + n
        else:
            t = tl.load(table + b * W + i + n)
        c, e = tl.load(kv + t[:, None] * 576 + d[None, :]), tl.load(kv + t[:, None] * 576 + r[None, :])
        s = tl.dot(qr, tl.trans(e), tl.dot(qc, tl.trans(c))) * (scale * 1.44269504)
        s = tl.where(i + n[None, :] < length, s, float("-inf"))
        new = tl.maximum(top, tl.max(s, 1))
        p, shrink = tl.exp2(s - new[:, None]), tl.exp2(top - new)
        total = total * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(out.dtype.element_ty), c, acc * shrink[:, None])
        top = new
    tl.store(out + rows * 512 + d[None, :], (acc / total[:, None]).to(out.dtype.element_ty))


def mla(out, q, kv, table, lengths, scale):
    """With `lengths`, the table has pages of 64 tokens. Without, it has tokens."""
    B, H, _ = q.shape
    paged = lengths is not None
    _mla[H // 64, B](
        q, kv, table, lengths if paged else table, out, scale, H, table.shape[1], paged, num_warps=8, num_stages=2
    )
