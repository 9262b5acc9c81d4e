"""Sums of what the work items of another kernel have left, in a fixed order."""

from typing import Any

import raddle as rd


@rd.kernel
def total(parts: Any, out: Any, *, BM: int = 256, BN: int = 1) -> None:
    """From [heads, batches, parts] to [heads], or with one more axis after each, of up to BN."""
    for h in rd.parallel(out.shape[0]):
        channels = [rd.span(0, BN)] * (out.ndim - 1)
        sums = rd.zeros((BM, BN)[: out.ndim])
        for b in range(parts.shape[1]):
            for start in range(0, parts.shape[2], BM):
                sums += parts[h, b, rd.span(start, BM), *channels]
        out[h, *channels] = sums.sum(axis=0)
