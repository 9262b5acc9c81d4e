"""Matrices from one layout to another."""

from typing import Any

import raddle as rd


@rd.kernel
def copy(source: Any, target: Any, *, BM: int, BN: int) -> None:
    *batch, M, N = source.shape
    for *at, i, j in rd.parallel(*batch, rd.cdiv(M, BM), rd.cdiv(N, BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        target[*at, rows, columns] = source[*at, rows, columns]
