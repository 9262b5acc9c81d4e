import math
from collections.abc import Callable
from typing import Any

import numpy as np

from raddle.api.arguments import View
from raddle.ir.types import QUARTERS, as_dtype, bfloat16, cdiv, float32, round_up
from raddle.kernels.matmul import Finish, add_parts, fused_matmul
from raddle.kernels.matmul import matmul as plain
from raddle.machines import Machine
from raddle.ops.checks import check_operands, expect_functions, factor
from raddle.ops.operation import operation
from raddle.ops.recipe import Recipe, addressable, square_tile

# Tiles, each with the time that it takes per element of the result, relative to the first.
_TILES = {(128, 256): 1.0, (128, 128): 1.25, (64, 128): 1.8}
_NARROW_TILES = {(192, 128): 1.0, (128, 128): 1.08, (64, 128): 1.6}  # each step's sum needs registers of its own
MOST_AXES = 5  # of an operand
_THIN = 128  # rows
_ALONE = 64 << 20  # bytes of operands up to which blocks do as well without sharing their loads
_PART, _MOST_PARTS = 1024, 16  # of K, below which a part does not pay


@operation(arrays=2)
def matmul(
    recipe: Recipe,
    a: View,
    b: View,
    *,
    a_scale: View | float | None = None,
    b_scale: View | float | None = None,
    epilogue: Callable[..., Any] | None = None,
    tables: tuple[View, ...] = (),
    out_dtype: Any = None,
) -> View:
    """a @ b for matrices, or batches of them, summed in fp32. docs/ops.md explains the options."""
    machine, narrow = recipe.machine, a.dtype == b.dtype and a.dtype in QUARTERS and recipe.machine.multiplies_fp8
    if not narrow:
        check_operands(machine, ", or of one 8-bit float" * machine.multiplies_fp8, a=a, b=b)
    if not all(2 <= len(x.shape) <= MOST_AXES for x in (a, b)) or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"a and b must have shapes (M, K) and (K, N), after up to 3 more axes, not {a.shape} and {b.shape}"
        )
    batch, (m, k), n = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    expect_functions(tables, epilogue=(epilogue, ["x", *["a batch index"] * len(batch), "i", "j"]))
    scales = factor(recipe, "a_scale", a_scale, (*batch, m, 1)), factor(recipe, "b_scale", b_scale, (*batch, 1, n))
    finish = Finish(scales, tables)
    c = recipe.empty((*batch, m, n), as_dtype(out_dtype) if out_dtype is not None else bfloat16 if narrow else a.dtype)
    tiles: dict[str, Any]
    if machine.works_in_scratchpad:
        tiles, count = dict.fromkeys(("BM", "BN", "BK"), square_tile(machine)), 1
    else:
        a, b = addressable(recipe, a, False if narrow else None), addressable(recipe, b, True if narrow else None)
        tiles, count = _tiles(machine, math.prod(batch), m, n, k, a.dtype.itemsize)
    if not batch and count == 1 and finish == Finish() and epilogue is None:
        recipe.launch(plain, a, b, c, **tiles)
        return c
    operands = [recipe.broadcast(name, x, (*batch, *x.shape[-2:]), (x.dtype,)) for name, x in (("a", a), ("b", b))]
    if count == 1:
        recipe.launch(fused_matmul, *operands, c, finish, epilogue=epilogue, **tiles)
    else:
        parts, rows = recipe.empty((count, *c.shape), float32), 1 if m < 8 else 8
        recipe.launch(fused_matmul, *operands, parts, Finish(), **tiles)
        recipe.launch(add_parts, parts, c, finish, epilogue=epilogue, count=count, BM=rows, BN=256, main=False)
    return c


def _tiles(machine: Machine, batch: int, m: int, n: int, k: int, itemsize: int) -> tuple[dict[str, Any], int]:
    """The kernel's constants, and the parts into which K is split."""
    times, depth = _TILES if itemsize > 1 else _NARROW_TILES, 128 // itemsize

    def items(tile: tuple[int, int]) -> int:
        return batch * cdiv(m, tile[0]) * cdiv(n, tile[1])

    def time(tile: tuple[int, int]) -> float:
        return cdiv(items(tile), machine.multiprocessors) * tile[0] * tile[1] * times[tile]

    rows, columns = min(times, key=time)
    if m <= _THIN and batch == 1:  # all depends on how many multiprocessors fetch b
        rows, columns, depth = round_up(max(m, 1), 8 if m <= 8 else 16), 64, 2 * depth
    count = max(1, min(machine.multiprocessors // max(1, items((rows, columns))), k // _PART, _MOST_PARTS))
    paired = cdiv(m, rows) % 2 == 0 or cdiv(m, rows) > 16  # otherwise too many blocks would lack a neighbour
    shared = paired and (m + n) * k * itemsize > _ALONE
    return {"BM": rows, "BN": columns, "BK": depth, "schedule": {} if shared else {"cluster": 1}}, count
