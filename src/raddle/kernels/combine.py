"""Attention over all the keys, from its results over separate parts of them."""

from math import inf

import raddle as rd


@rd.kernel
def combine(parts: rd.Array, lses: rd.Array, out: rd.Array, lse: rd.Array, *, BH: int = 8) -> None:
    """Sets `out` to the mean of the `parts`, weighted by their sums of weights, and `lse` to the log of their total.

    `parts` is [count, ..., heads, dim] and `lses` is [count, ..., heads]. The results lack the first axis. A part whose
    log-sum-exp is -inf has seen no key, and may hold anything. A work item has BH heads of one token.
    """
    count, *outer, heads, dim = parts.shape
    for *token, h in rd.parallel(*outer, rd.cdiv(heads, BH)):
        at = *token, rd.span(h * BH, BH)
        top = rd.full((BH,), -inf)
        for part in range(count):
            top = rd.maximum(top, lses[part, *at])
        base = rd.where(top == -inf, 0.0, top)

        total, acc = rd.zeros((BH,)), rd.zeros((BH, dim))
        for part in range(count):
            own = lses[part, *at]
            share = rd.exp(own - base)
            total += share
            acc += rd.where(own[:, None] == -inf, 0.0, parts[part, *at, :] * share[:, None])

        out[*at, :] = acc * rd.where(total == 0, 0.0, 1 / total)[:, None]
        lse[*at] = base + rd.log(total)
