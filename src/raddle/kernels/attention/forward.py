"""The loop, with an online softmax in base 2."""

from math import e, inf, log, log2
from typing import Any

import raddle as rd
from raddle.kernels.attention.item import Batch, item_at, items
from raddle.kernels.attention.scores import Mods, Terms, is_bounded, scoring, visible, with_sinks, with_spare_rows
from raddle.kernels.attention.survey import Survey, stretches


@rd.kernel
def attention(
    q: Any, k: Any, v: Any, out: Any, lse: Any, scale: Any,
    batch: Batch = Batch(), terms: Terms = Terms(), survey: Survey = Survey(),
    *, causal: bool, positive: bool = True, mods: Mods = Mods(), group: int | None = None, weights: Any = None,
    BM: int = 128, BN: int = 128,
) -> None:  # fmt: skip
    """Arrays are [batch, length, heads, dim], and `lse` is [batch, heads, length] or None. Packed ones have no batch.

    `weights` is the type of the second product's operands, if not that of `v`.
    """
    weights = v.dtype if weights is None else weights
    slack, lift = (2, 6) if weights == rd.float8_e4m3 else (8, 0)  # weights reach 2^(slack + lift)
    bounded = is_bounded(terms, mods)
    for b, h, i in rd.parallel(*items(q, out, batch, group, BM)):
        item = item_at(b, h, i, q, k, out, batch, causal, group, BM, BN)
        queries, (scores, unit) = item.queries(q), scoring(item, terms, mods, scale, positive)
        c = log2(e) * unit

        top, total, acc = rd.full((BM, 1), -inf), rd.zeros((BM, 1)), rd.zeros((BM, item.width(v)))
        for masked, steps, tile in stretches(item, survey, terms, mods):
            for step in steps:
                n = tile(step)
                s = scores(queries @ item.keys(k, n).astype(q.dtype).T, n)
                if masked:
                    s = rd.where(visible(item, terms, mods, n), s, -inf)
                high = s.max(axis=1, keepdims=True)
                new = rd.where((high - top) * c > slack, high, top)  # a stale one makes most factors below exactly 1
                base = new if bounded and not masked else rd.where(new == -inf, 0.0, new)
                p = rd.exp2(s * c - (base * c - lift) if bounded else (s - base) * c + lift)
                shrink, top = rd.exp2((top - base) * c), new
                total = total * shrink + p.sum(axis=1, keepdims=True)
                acc = acc * shrink + p.astype(weights) @ item.keys(v, n, clipped=True).astype(weights)

        factor, log_total = rd.where(total > 0, 1 / total, 0.0), top * unit + (rd.log2(total) - lift) * log(2)
        factor, log_total = with_sinks(factor * item.scale(terms.v_scale), log_total, item, terms)
        factor, log_total = with_spare_rows(factor, log_total, item)
        item.store(out, acc * factor, lse, log_total[:, 0])
