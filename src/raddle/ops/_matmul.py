from raddle.ir.types import cdiv, round_up
from raddle.kernels.copy import copy
from raddle.kernels.matmul import matmul as kernel
from raddle.ops.operation import Recipe, check_operands, operation, square_tile
from raddle.runtime.arguments import View

# Tiles, each with the time that it takes per element of the result, relative to the first.
_TILES = {(128, 256): 1.0, (128, 128): 1.25, (64, 128): 1.8}
_ALONE = 64 << 20  # bytes of operands up to which blocks do as well without sharing their loads


@operation(arrays=2)
def matmul(recipe: Recipe, a: View, b: View) -> View:
    """a @ b for matrices of bfloat16 or float16, summed in fp32. Either may be a transposed or strided view."""
    check_operands(recipe.machine, a=a, b=b)
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"a and b must have shapes (M, K) and (K, N), not {a.shape} and {b.shape}")
    m, n = a.shape[0], b.shape[1]
    c = recipe.empty((m, n), a.dtype)
    if recipe.machine.works_in_scratchpad:
        recipe.launch(kernel, a, b, c, **dict.fromkeys(("BM", "BN", "BK"), square_tile(recipe.machine)))
        return c

    def time(tile: tuple[int, int]) -> float:
        waves = cdiv(cdiv(m, tile[0]) * cdiv(n, tile[1]), recipe.machine.multiprocessors)
        return waves * tile[0] * tile[1] * _TILES[tile]

    rows, columns = min(_TILES, key=time)
    paired = cdiv(m, rows) % 2 == 0 or cdiv(m, rows) > 16  # otherwise too many blocks would lack a neighbour
    shared = paired and (m + n) * a.shape[1] * a.dtype.itemsize > _ALONE
    operands = _addressable(recipe, a), _addressable(recipe, b)
    recipe.launch(kernel, *operands, c, BM=rows, BN=columns, schedule={} if shared else {"cluster": 1})
    return c


def _addressable(recipe: Recipe, x: View) -> View:
    """The matrix, or a padded copy if the copy engine cannot address it: that costs less than doing without."""
    if x.storage.aligned:
        return x
    by_columns = x.storage.inner == 0
    stride = round_up(x.shape[not by_columns], 64)
    padded = recipe.empty(x.shape, x.dtype, (1, stride) if by_columns else (stride, 1))
    recipe.launch(copy, x, padded, BM=256 if by_columns else 16, BN=16 if by_columns else 256)
    return padded
