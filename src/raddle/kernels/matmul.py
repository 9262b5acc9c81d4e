"""Matrix multiplication."""

from typing import Any, NamedTuple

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


class Finish(NamedTuple):
    scales: tuple[Any, Any] = None, None  # of a and b: numbers, or arrays with one column and with one row
    tables: tuple[Any, ...] = ()  # for the epilogue


def _finish(c: Any, acc: Any, at: list[Any], row: Any, column: Any, finish: Finish, epilogue: Any) -> None:
    (rows, columns), (a_scale, b_scale) = acc.shape, finish.scales
    i, j = row + rd.arange(rows)[:, None], column + rd.arange(columns)[None, :]
    at = [index.astype(rd.int32) for index in at]  # as numpy's integers, so that an epilogue may write `~(b == 0)`
    for scale, index in (a_scale, (i, 0)), (b_scale, (0, j)):
        if scale is not None:
            acc *= scale[*at, *index] if hasattr(scale, "ndim") else scale
    c[*at, rd.span(row, rows), rd.span(column, columns)] = (
        acc if epilogue is None else epilogue(acc, *at, i, j, *finish.tables)
    )


@rd.kernel
def fused_matmul(
    a: Any, b: Any, c: Any, finish: Finish, *, epilogue: Any = None, BM: int, BN: int, BK: int = 64
) -> None:
    """For batches too. If `c` has one more axis in front, each of its entries gets the sum over a part of K."""
    *batch, M, N = c.shape
    for *at, i, j in rd.parallel(*batch, rd.cdiv(M, BM), rd.cdiv(N, BN)):
        rows, columns, which, steps = rd.span(i * BM, BM), rd.span(j * BN, BN), at, rd.cdiv(a.shape[-1], BK)
        first, acc = 0, rd.zeros((BM, BN))
        if c.ndim > a.ndim:
            which, steps = at[1:], rd.cdiv(steps, batch[0])
            first = at[0] * steps
        for k in range(steps):
            depths = rd.span((first + k) * BK, BK)
            acc += a[*which, rows, depths] @ b[*which, depths, columns]
        _finish(c, acc, at, i * BM, j * BN, finish, epilogue)


@rd.kernel
def add_parts(parts: Any, c: Any, finish: Finish, *, epilogue: Any = None, count: int, BM: int, BN: int) -> None:
    *batch, M, N = c.shape
    for *at, i, j in rd.parallel(*batch, rd.cdiv(M, BM), rd.cdiv(N, BN)):
        first, *rest = [parts[part, *at, rd.span(i * BM, BM), rd.span(j * BN, BN)] for part in range(count)]
        _finish(c, sum(rest, first), at, i * BM, j * BN, finish, epilogue)
