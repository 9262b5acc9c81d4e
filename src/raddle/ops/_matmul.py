"""The op `matmul`: it checks the arguments, and chooses the kernels and their tiles."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from raddle.api.arguments import View
from raddle.ir.products import product_type
from raddle.ir.types import HALVES, QUARTERS, DType, Shape, as_dtype, bfloat16, cdiv, float32, int32, round_up
from raddle.kernels.matmul import Finish, add_parts, fused_matmul
from raddle.kernels.matmul import matmul as plain_matmul
from raddle.ops.checks import expect, expect_functions, expect_operands, factor
from raddle.ops.interfaces import Matmul
from raddle.ops.limits import MATMUL_AXES
from raddle.ops.matmul_prices import Ending, Tile, cheapest, constants_for
from raddle.ops.operation import operation, seen_as
from raddle.ops.recipe import Recipe, addressable
from raddle.targets.target import Target

# `matmul_prices` divides most products of 16-bit floats. These tiles are for the others, first for int8 and tfloat32.
# Each has the time that it takes per element of the result, relative to the first.
_TILES = {Tile(128, 256): 1.0, Tile(128, 128): 1.25, Tile(64, 128): 1.8}
# The same for 8-bit floats, where each step's sum needs registers of its own.
_FP8_TILES = {Tile(192, 128): 1.0, Tile(128, 128): 1.08, Tile(64, 128): 1.6}
# For float32, where they do too, and the operands pass through registers.
_FLOAT32_TILES = {Tile(128, 128): 1.0, Tile(64, 128): 1.6}
# For tfloat32, where the matrix unit computes the transpose.
_TURNED_TILES = {Tile(tile.columns, tile.rows): time for tile, time in _TILES.items()}
# If the threads must store such a result by themselves, the addresses of a taller tile's rows would spill.
_SHORT_TURNED_TILES = {tile: time for tile, time in _TURNED_TILES.items() if tile.rows <= 128}
_ROW_ALIGNMENT = 16  # bytes, without which they must
_BLOCK = 128  # the side of a block of b that has a scale of its own, and the length of one of a
_BLOCK_SCALED_TILES = {Tile(128, 128): 1.0, Tile(64, 128): 1.5}
# For a target that prefers small tiles; and if each step's sum needs registers of its own.
_SMALL_TILES = {Tile(128, 256): 1.0, Tile(128, 128): 1.06, Tile(64, 128): 1.4}
_SMALL_TILES_FOR_TF32 = {Tile(128, 128): 1.0, Tile(64, 128): 1.3}  # whose operands may pass through registers
_SMALL_TILES_FOR_TWO_SUMS = {Tile(128, 64): 1.0, Tile(64, 64): 1.3}
_STEP_BYTES = 128  # of each row of a, that one step of the sum reads

_THIN = 128  # rows, up to which a product's speed depends on how many multiprocessors fetch b
_THIN_COLUMNS = 64  # of such a product's tile
_FEW_ROWS, _ROW_STEP = 8, 16  # that tile has these few rows if they are enough, or else a multiple of the step

_LEAST_PART = 1024  # of K, below which a part does not pay
_MOST_PARTS = 16
_ADDING_TILE = Tile(8, 256)  # of the kernel that adds the parts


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
    tf32: bool = False
    out: View | None = None


class _Sizes(NamedTuple):
    """Of a product: [*batch, m, k] @ [*batch, k, n]."""

    batch: Shape
    m: int
    n: int
    k: int

    @property
    def is_thin(self) -> bool:
        """Whether it is one product with few rows."""
        return self.m <= _THIN and math.prod(self.batch) == 1


@seen_as(Matmul)
@operation(MatmulArguments, arrays=2)
def matmul(recipe: Recipe, given: MatmulArguments) -> View:
    """Launches a @ b. Where the sum is split, one kernel computes the parts and a second adds them."""
    target, a, b = recipe.target, given.a, given.b
    sums_type = _checked_sums_type(target, a, b)
    batch, m, n, _ = sizes = _checked_sizes(a, b)
    batch_indices = ["a batch index"] * len(batch)
    expect_functions(given.tables, epilogue=(given.epilogue, ["x", *batch_indices, "i", "j"]))
    blocks = _block_scales(recipe, given, sizes)
    a_scale = None if blocks else factor(recipe, "a_scale", given.a_scale, (*batch, m, 1))
    b_scale = None if blocks else factor(recipe, "b_scale", given.b_scale, (*batch, 1, n))
    finish = Finish((a_scale, b_scale), given.tables)
    c = recipe.result(given.out, (*batch, m, n), _result_type(given, sums_type))

    is_tf32 = bool(given.tf32) and a.dtype == float32
    a, b = _laid_out(recipe, a, b, sizes, is_tf32)
    is_bare = finish == Finish() and given.epilogue is None
    if _is_priced(target, sizes, b):
        constants, parts = _priced_tiling(target, sizes, _ending(c, is_bare))
    else:
        constants, parts = _tiling(target, sizes, b, is_tf32, has_blocks=blocks is not None)

    is_plain = sums_type == float32 and not is_tf32 and blocks is None and is_bare
    if is_plain and not batch and parts == 1:
        recipe.launch(plain_matmul, a, b, c, **constants)
        return c
    if is_tf32:
        constants["tf32"] = True
    all_a = recipe.broadcast("a", a, (*batch, *a.shape[-2:]), (a.dtype,))
    all_b = recipe.broadcast("b", b, (*batch, *b.shape[-2:]), (b.dtype,))
    if parts == 1:
        recipe.launch(fused_matmul, all_a, all_b, c, finish, blocks, epilogue=given.epilogue, **constants)
        return c
    sums = recipe.empty((parts, *c.shape), sums_type)
    recipe.launch(fused_matmul, all_a, all_b, sums, Finish(), blocks, **constants)
    rows = 1 if m < _ADDING_TILE.rows else _ADDING_TILE.rows
    adding = {"count": parts, "BM": rows, "BN": _ADDING_TILE.columns}
    recipe.launch(add_parts, sums, c, finish, epilogue=given.epilogue, **adding, main=False, follows=True)
    return c


def _checked_sums_type(target: Target, a: View, b: View) -> DType:
    """Returns the type in which the product is summed, and refuses operands that the target cannot multiply."""
    dtype = product_type(a.dtype, b.dtype)
    has_float32 = bfloat16 in target.wide_operand_types  # the compiler splits it into those
    if dtype == int32:
        return int32
    if dtype is not None and ((a.dtype in QUARTERS and target.multiplies_fp8) or (a.dtype == float32 and has_float32)):
        return float32
    others = " or all float32" if has_float32 and float32 not in target.wide_operand_types else ""
    others += ", or 8-bit floats" if target.multiplies_fp8 else ""
    expect_operands(target, f"{others}, or 8-bit integers", a=a, b=b)
    return float32


def _checked_sizes(a: View, b: View) -> _Sizes:
    """Returns the sizes of the product, and refuses shapes that have none."""
    are_matrices = all(2 <= len(x.shape) <= MATMUL_AXES for x in (a, b))
    if not are_matrices or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"a and b must have shapes (M, K) and (K, N), after up to {MATMUL_AXES - 2} more axes, "
            f"not {a.shape} and {b.shape}"
        )
    pairs = [*zip_longest(reversed(a.shape[:-2]), reversed(b.shape[:-2]), fillvalue=1)]
    if any(of_a != of_b and 1 not in (of_a, of_b) for of_a, of_b in pairs):
        raise ValueError(f"shape mismatch: the batch axes of a, {a.shape}, and of b, {b.shape}, do not broadcast")
    batch = tuple(of_b if of_a == 1 else of_a for of_a, of_b in reversed(pairs))  # numpy would pin a size that varies
    return _Sizes(batch, m=a.shape[-2], n=b.shape[-1], k=a.shape[-1])


def _block_scales(recipe: Recipe, given: MatmulArguments, sizes: _Sizes) -> tuple[View, View] | None:
    """Returns the scales, for all batches, if their shapes say that they are for blocks and not for the result."""
    a_scale, b_scale = given.a_scale, given.b_scale
    batch, m, n, k = sizes
    if given.a.dtype not in QUARTERS or (_fits(a_scale, (m, 1)) and _fits(b_scale, (1, n))):
        return None
    of_a, of_b = (m, cdiv(k, _BLOCK)), (cdiv(k, _BLOCK), cdiv(n, _BLOCK))
    a_shape, b_shape = (scale.shape if isinstance(scale, View) else () for scale in (a_scale, b_scale))
    if a_shape[-2:] != of_a or b_shape[-2:] != of_b:
        raise ValueError(
            f"a_scale has shape {a_shape} and b_scale {b_shape}, a pair which does not broadcast to {(*batch, m, 1)} "
            f"and {(*batch, 1, n)}; scales for blocks of {_BLOCK} must have shapes that end in {of_a} and {of_b}"
        )
    assert isinstance(a_scale, View) and isinstance(b_scale, View)
    expect("a_scale", a_scale, a_shape, dtypes=(float32,))
    a_scale = addressable(recipe, a_scale, by_columns=True)  # so that a step's scales are fetched with its operands
    all_a = recipe.broadcast("a_scale", a_scale, (*batch, *of_a), (float32,))
    all_b = recipe.broadcast("b_scale", b_scale, (*batch, *of_b), (float32,))
    assert all_a is not None and all_b is not None
    return all_a, all_b


def _fits(scale: View | float | None, matrix: Shape) -> bool:
    """Whether a scale is no array, or one whose last axes broadcast to this shape."""
    shape = scale.shape if isinstance(scale, View) else ()
    return all(size in (1, wanted) for size, wanted in zip(reversed(shape), reversed(matrix)))


def _result_type(given: MatmulArguments, sums_type: DType) -> DType:
    """Returns the type that was asked for, or else the default for such operands."""
    if given.out_dtype is not None:
        return as_dtype(given.out_dtype)
    if sums_type == int32 and given.a_scale is None and given.b_scale is None:
        return int32
    return bfloat16 if given.a.dtype.itemsize == 1 else given.a.dtype


def _laid_out(recipe: Recipe, a: View, b: View, sizes: _Sizes, is_tf32: bool) -> tuple[View, View]:
    """Returns the operands, or copies of those that the matrix unit could not take at full speed as they lie."""
    matrix = recipe.target.matrix
    if a.dtype in QUARTERS or (a.dtype.itemsize == 1 and matrix.multiplies_bytes):  # K must be contiguous in both
        return addressable(recipe, a, by_columns=False), addressable(recipe, b, by_columns=True)
    if is_tf32 and matrix.multiplies_tfloat32 and (sizes.is_thin or not _lies_by_columns(b)):
        return addressable(recipe, a, by_columns=False), addressable(recipe, b)  # in a, if the transpose is computed
    return addressable(recipe, a), addressable(recipe, b)


def _lies_by_columns(x: View) -> bool:
    """Whether the columns of these matrices are contiguous."""
    return x.storage.inner == len(x.shape) - 2


def _is_priced(target: Target, sizes: _Sizes, b: View) -> bool:
    """Whether `matmul_prices` divides the product. It knows 16-bit floats, on GPUs that suit large tiles."""
    return b.dtype in HALVES and target.square_tile is None and not target.prefers_small_tiles and not sizes.is_thin


def _ending(c: View, is_bare: bool) -> Ending:
    """Returns the ending of a product with this result. It `is_bare` if it has no scales and no epilogue."""
    storage = c.storage
    if c.dtype in HALVES and storage.inner == len(c.shape) - 1 and storage.aligned and storage.ends_aligned:
        return Ending.BARE if is_bare else Ending.BY_TMA
    return Ending.ANY


def _priced_tiling(target: Target, sizes: _Sizes, ending: Ending) -> tuple[dict[str, Any], int]:
    """Returns the main kernel's constants and the number of parts of K, for the cheapest division."""
    batch = math.prod(sizes.batch)
    division = cheapest(target.machine, batch, sizes.m, sizes.n, sizes.k, ending)
    return constants_for(division, target.machine, batch, sizes.m, sizes.n), division.parts


def _tiling(target: Target, sizes: _Sizes, b: View, is_tf32: bool, has_blocks: bool) -> tuple[dict[str, Any], int]:
    """Returns the same for any other product."""
    if target.square_tile is not None:
        return dict.fromkeys(("BM", "BN", "BK"), target.square_tile), 1
    depth = _STEP_BYTES // b.dtype.itemsize // (2 if target.has_small_scratchpad else 1)
    if sizes.is_thin:
        rows = _FEW_ROWS if sizes.m <= _FEW_ROWS else round_up(sizes.m, _ROW_STEP)
        tile = Tile(rows, _THIN_COLUMNS)
        depth *= 2
    elif target.prefers_small_tiles:
        tile = _fastest_tile(target, sizes, _small_tiles_for(b, is_tf32))
    else:
        tile = _fastest_tile(target, sizes, _BLOCK_SCALED_TILES if has_blocks else _tiles_for(sizes, b, is_tf32))
    return {"BM": tile.rows, "BN": tile.columns, "BK": _BLOCK if has_blocks else depth}, _parts(target, sizes, tile)


def _tiles_for(sizes: _Sizes, b: View, is_tf32: bool) -> dict[Tile, float]:
    """Returns the tiles that suit a product with this right operand."""
    if is_tf32 and _lies_by_columns(b):
        return _TILES
    if is_tf32:
        has_aligned_rows = sizes.n * float32.itemsize % _ROW_ALIGNMENT == 0
        return _TURNED_TILES if has_aligned_rows else _SHORT_TURNED_TILES
    if b.dtype == float32:
        return _FLOAT32_TILES
    return _FP8_TILES if b.dtype in QUARTERS else _TILES


def _small_tiles_for(b: View, is_tf32: bool) -> dict[Tile, float]:
    """The same for a target that prefers small tiles."""
    if is_tf32:
        return _SMALL_TILES_FOR_TF32
    return _SMALL_TILES_FOR_TWO_SUMS if b.dtype in (*QUARTERS, float32) else _SMALL_TILES


def _items(sizes: _Sizes, tile: Tile) -> int:
    """Returns the number of work items, if K is not split."""
    return math.prod(sizes.batch) * cdiv(sizes.m, tile.rows) * cdiv(sizes.n, tile.columns)


def _fastest_tile(target: Target, sizes: _Sizes, times: dict[Tile, float]) -> Tile:
    """Returns the tile with which the busiest multiprocessor finishes first."""

    def time(tile: Tile) -> float:
        rounds = cdiv(_items(sizes, tile), target.multiprocessors)
        return rounds * tile.rows * tile.columns * times[tile]

    return min(times, key=time)


def _parts(target: Target, sizes: _Sizes, tile: Tile) -> int:
    """Returns the number of parts of K that gives idle multiprocessors work."""
    if not target.splits_sums:
        return 1
    for_each_item = target.multiprocessors // max(1, _items(sizes, tile))
    return max(1, min(for_each_item, sizes.k // _LEAST_PART, _MOST_PARTS))
