"""Matrix multiplication. A work item has one BM x BN tile of the result, and sums BK terms of it at each step."""

from typing import Generic, NamedTuple

import raddle as rd
from raddle.kernels.types import ArrayT, UserFunction


@rd.kernel
def matmul(a: rd.Array, b: rd.Array, c: rd.Array, *, BM: int = 128, BN: int = 256, BK: int = 64) -> None:
    """Sets c = a @ b, summed in fp32. `a` is [M, K], `b` is [K, N] and `c` is [M, N]."""
    (M, K), N = a.shape, b.shape[1]
    for i, j in rd.parallel(rd.cdiv(M, BM), rd.cdiv(N, BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        acc = rd.zeros((BM, BN))
        for k in range(0, K, BK):
            acc += a[rows, rd.span(k, BK)] @ b[rd.span(k, BK), columns]
        c[rows, columns] = acc


class Finish(NamedTuple, Generic[ArrayT]):
    """What a product needs once it is summed."""

    # The factors of a and of b. Each is None, a number, or an array: [..., M, 1] for a, and [..., 1, N] for b.
    scales: tuple[ArrayT | float | None, ArrayT | float | None] = None, None
    tables: tuple[ArrayT, ...] = ()  # for the epilogue


@rd.kernel
def fused_matmul(
    a: rd.Array, b: rd.Array, c: rd.Array, finish: Finish[rd.Array], blocks: tuple[rd.Array, rd.Array] | None = None,
    *, epilogue: UserFunction | None = None, tf32: bool = False, BM: int, BN: int, BK: int = 64,
) -> None:  # fmt: skip
    """Sets c = epilogue(scales * a @ b), for batches of matrices: [..., M, K] by [..., K, N] gives [..., M, N].

    If `c` has one more axis in front, K is cut into that many parts, and each entry gets the sum over one of them.
    `blocks` has a scale for each 1 x BK of `a`, and one for each BK x BK of `b`. BN must then divide BK.
    """
    *batch, M, N = c.shape
    for *at, i, j in rd.parallel(*batch, rd.cdiv(M, BM), rd.cdiv(N, BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        matrix, first, steps = at, 0, rd.cdiv(a.shape[-1], BK)
        acc = rd.zeros((BM, BN), rd.int32 if a.dtype in (rd.int8, rd.uint8) else rd.float32)
        if c.ndim > a.ndim:
            part, *matrix = at
            steps = rd.cdiv(steps, batch[0])
            first = part * steps
        for k in range(steps):
            depths = rd.span((first + k) * BK, BK)
            term = _product(a[*matrix, rows, depths], b[*matrix, depths, columns], tf32)
            if blocks is not None:
                a_scales, b_scales = blocks
                term *= a_scales[*matrix, rows, first + k][:, None] * b_scales[*matrix, first + k, j * BN // BK]
            acc += term
        _finish_tile(c, acc, at, i * BM, j * BN, finish, epilogue)


@rd.kernel
def add_parts(
    parts: rd.Array, c: rd.Array, finish: Finish[rd.Array],
    *, epilogue: UserFunction | None = None, count: int, BM: int, BN: int,
) -> None:  # fmt: skip
    """Sets c = epilogue(scales * the sum of the parts). `fused_matmul` has left `parts`, as [count, ..., M, N]."""
    *batch, M, N = c.shape
    for *at, i, j in rd.parallel(*batch, rd.cdiv(M, BM), rd.cdiv(N, BN)):
        first, *rest = [parts[part, *at, rd.span(i * BM, BM), rd.span(j * BN, BN)] for part in range(count)]
        _finish_tile(c, sum(rest, first), at, i * BM, j * BN, finish, epilogue)


def _product(a: rd.Tile, b: rd.Tile, tf32: bool) -> rd.Tile:
    """Returns a @ b, after cutting both down to tfloat32 if `tf32` says to."""
    if tf32:
        return a.astype(rd.tfloat32) @ b.astype(rd.tfloat32)
    return a @ b


def _finish_tile(
    c: rd.Array,
    acc: rd.Tile,
    at: list[rd.Scalar],
    row: rd.Scalar,
    column: rd.Scalar,
    finish: Finish[rd.Array],
    epilogue: UserFunction | None,
) -> None:
    """Scales a tile of sums, passes it through the epilogue, and stores it from `c[*at, row, column]` on."""
    rows, columns = acc.shape
    i = row + rd.arange(rows)[:, None]
    j = column + rd.arange(columns)[None, :]
    at = [index.astype(rd.int32) for index in at]  # as numpy's integers, so that an epilogue may write `~(b == 0)`

    a_scale, b_scale = finish.scales
    if a_scale is not None:
        acc *= a_scale[*at, i, 0] if isinstance(a_scale, rd.Array) else a_scale
    if b_scale is not None:
        acc *= b_scale[*at, 0, j] if isinstance(b_scale, rd.Array) else b_scale

    place = *at, rd.span(row, rows), rd.span(column, columns)
    c[place] = acc if epilogue is None else epilogue(acc, *at, i, j, *finish.tables)
