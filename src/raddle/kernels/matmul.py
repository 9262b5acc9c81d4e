"""Matrix multiplication."""

from typing import Any

import raddle as rd


@rd.kernel
def matmul(a: Any, b: Any, c: Any, *, BM: int = 128, BN: int = 256, BK: int = 64) -> None:
    (M, K), N = a.shape, b.shape[1]
    for i, j in rd.parallel(rd.cdiv(M, BM), rd.cdiv(N, BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        acc = rd.zeros((BM, BN))
        for k in range(0, K, BK):
            acc += a[rows, rd.span(k, BK)] @ b[rd.span(k, BK), columns]
        c[rows, columns] = acc
