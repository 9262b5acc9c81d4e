"""Sums of what the work items of another kernel have left, in a fixed order."""

import raddle as rd


@rd.kernel
def total(parts: rd.Array, out: rd.Array, *, BM: int = 256, BN: int = 1) -> None:
    """Sums `parts`, of [heads, batches, parts], into `out`, of [heads].

    Both may have one more axis at the end, of up to BN channels, which are summed apart.
    """
    for h in rd.parallel(out.shape[0]):
        if out.ndim == 1:
            channels = []
            sums = rd.zeros(BM)
        else:
            channels = [rd.span(0, BN)]
            sums = rd.zeros((BM, BN))
        for b in range(parts.shape[1]):
            for start in range(0, parts.shape[2], BM):
                sums += parts[h, b, rd.span(start, BM), *channels]
        out[h, *channels] = sums.sum(axis=0)
