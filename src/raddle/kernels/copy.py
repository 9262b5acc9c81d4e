"""A matrix from one layout to another."""

from typing import Any

import raddle as rd


@rd.kernel
def copy(source: Any, target: Any, *, BM: int, BN: int) -> None:
    M, N = source.shape
    for i, j in rd.parallel(rd.cdiv(M, BM), rd.cdiv(N, BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        target[rows, columns] = source[rows, columns]
