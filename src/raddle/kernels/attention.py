"""Attention's forward pass, with an online softmax in base 2."""

from math import e, inf, log, log2
from typing import Any

import raddle as rd


@rd.kernel
def attention(
    q: Any, k: Any, v: Any, out: Any, lse: Any, scale: Any,
    *, causal: bool, positive: bool = True, BM: int = 128, BN: int = 128,
) -> None:  # fmt: skip
    """Arrays are [batch, length, heads, dim]; `lse` is [batch, heads, length] or None."""
    (B, Lq, H, _), (_, Lk, HK, DV) = q.shape, v.shape
    c = log2(e) * scale if positive else log2(e)  # a scale vouched positive can wait until the maximum is known
    for b, h, i in rd.parallel(B, H, rd.cdiv(Lq, BM)):
        rows, hk = rd.span(i * BM, BM), h // (H // HK)
        queries = q[b, rows, h, :]
        first = i * BM + Lk - Lq + 1 if causal else Lk  # the number of keys that the first row sees
        visible = rd.minimum(first + rd.arange(BM), Lk)[:, None]
        clear, end = max(min(first, Lk), 0) // BN, rd.cdiv(max(min(first + BM - 1, Lk), 0), BN)

        top, total, acc = rd.full((BM, 1), -inf), rd.zeros((BM, 1)), rd.zeros((BM, DV))
        for masked, start, stop in (True, end, clear), (False, clear, 0):
            for n in range(start - 1, stop - 1, -1):
                keys = rd.span(n * BN, BN)
                s = queries @ k[b, keys, hk, :].T
                s = s if positive else s * scale
                if masked:
                    s = rd.where(rd.arange(BN) < visible - n * BN, s, -inf)
                high = s.max(axis=1, keepdims=True)
                new = rd.where((high - top) * c > 8, high, top)  # a stale maximum makes most factors below exactly 1
                base = rd.where(new == -inf, 0.0, new) if masked else new
                p, shrink, top = rd.exp2(s * c - base * c), rd.exp2((top - base) * c), new
                total = total * shrink + p.sum(axis=1, keepdims=True)
                acc = acc * shrink + p.astype(v.dtype) @ v[b, keys, hk, :]

        out[b, rows, h, :] = acc * rd.where(total > 0, 1 / total, 0.0)
        if lse is not None:
            lse[b, h, rows] = ((top * c + rd.log2(total)) * log(2))[:, 0]
