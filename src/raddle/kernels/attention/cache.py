"""Adding to a cache, and joining the parts into which its keys were split."""

from math import inf
from typing import Any

import raddle as rd
from raddle.kernels.attention.item import capacity, page_of


@rd.kernel
def append(caches: Any, news: Any, scales: Any, lengths: Any, pages: Any, grown: Any, *, BH: int = 8) -> None:
    """The first three are pairs, for keys and values. A scale is None, a number, or [sequences, heads]."""
    batch, tokens, heads, _ = news[0].shape
    for b, t, h in rd.parallel(batch, max(tokens, 1), rd.cdiv(heads, BH)):
        key, some = lengths[b] + t, rd.span(h * BH, BH)
        if t < tokens and 0 <= key < capacity(caches[0], pages):
            for cache, new, scale in zip(caches, news, scales):
                divisor = scale[b, some][:, None] if hasattr(scale, "ndim") else scale
                cache[*page_of(cache, pages, b, key), some, :] = (
                    new[b, t, some, :] if scale is None else new[b, t, some, :].astype(rd.float32) / divisor
                )
        if t == 0 and h == 0:
            grown[b] = key + tokens


@rd.kernel
def merge(parts: Any, part_lses: Any, out: Any, lse: Any, *, group: int, most: int) -> None:
    """From what `attention` leaves when it has a `group`. There are up to `most` parts."""
    count = parts.shape[-2] * group // out.shape[-2]
    for *at, t, h in rd.parallel(*out.shape[:-1]):
        row, mine = t * group + h % group, rd.span(h // group * count, most, (h // group + 1) * count)
        each = rd.where(rd.arange(most) < count, part_lses[*at, mine, row], -inf)
        top = each.max(keepdims=True)
        shares = rd.exp(each - rd.where(top == -inf, 0.0, top))
        total = shares.sum(keepdims=True)
        out[*at, t, h, :] = (parts[*at, row, mine, :] * shares[:, None]).sum(axis=0) * rd.where(
            total > 0, 1 / total, 0.0
        )
        if lse is not None:
            lse[*at, h, rd.span(t, 1)] = top + rd.log(total)
