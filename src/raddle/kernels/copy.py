"""Matrices from one layout or type to another."""

import raddle as rd


@rd.kernel
def copy(source: rd.Array, target: rd.Array, *, BM: int, BN: int) -> None:
    """Copies `source` to `target`. Both are [..., M, N], and they may differ in their strides and their type."""
    *batch, M, N = source.shape
    for *at, i, j in rd.parallel(*batch, rd.cdiv(M, BM), rd.cdiv(N, BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        target[*at, rows, columns] = source[*at, rows, columns]
