"""The op `matmul`: it checks the arguments, and chooses the kernels and their tiles."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from raddle.api.arguments import View
from raddle.ir.types import QUARTERS, DType, Shape, as_dtype, bfloat16, cdiv, float32, round_up
from raddle.kernels.matmul import Finish, add_parts, fused_matmul
from raddle.kernels.matmul import matmul as plain_matmul
from raddle.ops.checks import expect_functions, expect_operands, factor
from raddle.ops.interfaces import Matmul
from raddle.ops.limits import MATMUL_AXES
from raddle.ops.operation import operation, seen_as
from raddle.ops.recipe import Recipe, addressable
from raddle.targets.target import Target


class _Tile(NamedTuple):
    """The part of the result that one work item computes."""

    rows: int
    columns: int


# Tiles, each with the time that it takes per element of the result, relative to the first.
_TILES = {_Tile(128, 256): 1.0, _Tile(128, 128): 1.25, _Tile(64, 128): 1.8}
# The same for 8-bit floats, where each step's sum needs registers of its own.
_FP8_TILES = {_Tile(192, 128): 1.0, _Tile(128, 128): 1.08, _Tile(64, 128): 1.6}
_STEP_BYTES = 128  # of each row of a, that one step of the sum reads

_THIN = 128  # rows, up to which a product's speed depends on how many multiprocessors fetch b
_THIN_COLUMNS = 64  # of such a product's tile
_FEW_ROWS, _ROW_STEP = 8, 16  # that tile has these few rows if they are enough, or else a multiple of the step

_LEAST_PART = 1024  # of K, below which a part does not pay
_MOST_PARTS = 16
_ADDING_TILE = _Tile(8, 256)  # of the kernel that adds the parts


@dataclass(frozen=True, eq=False)
class MatmulArguments:
    """The op's parameters. `Matmul` explains them."""

    a: View
    b: View
    _: KW_ONLY
    a_scale: View | float | None = None
    b_scale: View | float | None = None
    epilogue: Callable[..., Any] | None = None
    tables: tuple[View, ...] = ()
    out_dtype: Any = None


class _Sizes(NamedTuple):
    """Of a product: [*batch, m, k] @ [*batch, k, n]."""

    batch: Shape
    m: int
    n: int
    k: int


@seen_as(Matmul)
@operation(MatmulArguments, arrays=2)
def matmul(recipe: Recipe, given: MatmulArguments) -> View:
    """Launches a @ b. Where the sum is split, one kernel computes the parts and a second adds them."""
    target, a, b = recipe.target, given.a, given.b
    is_fp8 = a.dtype == b.dtype and a.dtype in QUARTERS and target.multiplies_fp8
    if not is_fp8:
        expect_operands(target, ", or of one 8-bit float" if target.multiplies_fp8 else "", a=a, b=b)
    batch, m, n, _ = sizes = _checked_sizes(a, b)
    batch_indices = ["a batch index"] * len(batch)
    expect_functions(given.tables, epilogue=(given.epilogue, ["x", *batch_indices, "i", "j"]))
    a_scale = factor(recipe, "a_scale", given.a_scale, (*batch, m, 1))
    b_scale = factor(recipe, "b_scale", given.b_scale, (*batch, 1, n))
    finish = Finish((a_scale, b_scale), given.tables)
    c = recipe.empty((*batch, m, n), _result_type(given, is_fp8))

    if is_fp8:  # the matrix unit then needs the axis of K contiguous in both
        a, b = addressable(recipe, a, by_columns=False), addressable(recipe, b, by_columns=True)
    else:
        a, b = addressable(recipe, a), addressable(recipe, b)
    constants, parts = _tiling(target, sizes, a.dtype.itemsize)

    if not batch and parts == 1 and finish == Finish() and given.epilogue is None:
        recipe.launch(plain_matmul, a, b, c, **constants)
        return c
    all_a = recipe.broadcast("a", a, (*batch, *a.shape[-2:]), (a.dtype,))
    all_b = recipe.broadcast("b", b, (*batch, *b.shape[-2:]), (b.dtype,))
    if parts == 1:
        recipe.launch(fused_matmul, all_a, all_b, c, finish, epilogue=given.epilogue, **constants)
        return c
    sums = recipe.empty((parts, *c.shape), float32)
    recipe.launch(fused_matmul, all_a, all_b, sums, Finish(), **constants)
    rows = 1 if m < _ADDING_TILE.rows else _ADDING_TILE.rows
    recipe.launch(
        add_parts, sums, c, finish, epilogue=given.epilogue, count=parts, BM=rows, BN=_ADDING_TILE.columns, main=False
    )
    return c


def _checked_sizes(a: View, b: View) -> _Sizes:
    """Returns the sizes of the product, and refuses shapes that have none."""
    are_matrices = all(2 <= len(x.shape) <= MATMUL_AXES for x in (a, b))
    if not are_matrices or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"a and b must have shapes (M, K) and (K, N), after up to {MATMUL_AXES - 2} more axes, "
            f"not {a.shape} and {b.shape}"
        )
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return _Sizes(batch, m=a.shape[-2], n=b.shape[-1], k=a.shape[-1])


def _result_type(given: MatmulArguments, is_fp8: bool) -> DType:
    """Returns the type that was asked for, or else the default for such operands."""
    if given.out_dtype is not None:
        return as_dtype(given.out_dtype)
    return bfloat16 if is_fp8 else given.a.dtype


def _tiling(target: Target, sizes: _Sizes, itemsize: int) -> tuple[dict[str, Any], int]:
    """Returns the main kernel's constants, and the number of parts into which K is split."""
    if target.square_tile is not None:
        return dict.fromkeys(("BM", "BN", "BK"), target.square_tile), 1
    depth = _STEP_BYTES // itemsize
    if sizes.m <= _THIN and math.prod(sizes.batch) == 1:
        rows = _FEW_ROWS if sizes.m <= _FEW_ROWS else round_up(sizes.m, _ROW_STEP)
        tile = _Tile(rows, _THIN_COLUMNS)
        depth *= 2
    else:
        tile = _fastest_tile(target, sizes, _TILES if itemsize > 1 else _FP8_TILES)
    return {"BM": tile.rows, "BN": tile.columns, "BK": depth}, _parts(target, sizes, tile)


def _items(sizes: _Sizes, tile: _Tile) -> int:
    """Returns the number of work items, if K is not split."""
    return math.prod(sizes.batch) * cdiv(sizes.m, tile.rows) * cdiv(sizes.n, tile.columns)


def _fastest_tile(target: Target, sizes: _Sizes, times: dict[_Tile, float]) -> _Tile:
    """Returns the tile with which the busiest multiprocessor finishes first."""

    def time(tile: _Tile) -> float:
        rounds = cdiv(_items(sizes, tile), target.multiprocessors)
        return rounds * tile.rows * tile.columns * times[tile]

    return min(times, key=time)


def _parts(target: Target, sizes: _Sizes, tile: _Tile) -> int:
    """Returns the number of parts of K that gives idle multiprocessors work."""
    if not target.splits_sums:
        return 1
    for_each_item = target.multiprocessors // max(1, _items(sizes, tile))
    return max(1, min(for_each_item, sizes.k // _LEAST_PART, _MOST_PARTS))
