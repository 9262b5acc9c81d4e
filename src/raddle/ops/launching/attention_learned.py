"""The launches of the gradients of a bias, slopes and tables. kernels/attention/learned.py explains the kernels."""

from typing import Any

from raddle.api.arguments import View
from raddle.ir.types import cdiv, float32
from raddle.kernels.attention.backward import weigh
from raddle.kernels.attention.grid import item_extents
from raddle.kernels.attention.item import Batch
from raddle.kernels.attention.learned import (
    Summed,
    bias_gradient,
    clear_row,
    slopes_or_table_gradient,
    sum_by_sequence,
    sum_parts,
)
from raddle.kernels.copy import copy
from raddle.ops.launching.attention import AttentionCall, Tiles, make_block_mask
from raddle.ops.launching.attention_backward import AttentionResults, is_sliced, tiles_by_queries
from raddle.ops.recipe import Recipe

_MOST_KEYS = 64  # of a tile. More would leave no registers for what is done with dS
_ROW_TILE = 1024  # elements of a table that a work item clears or converts
_SUMMED_TILE = 16, 128  # of the parts


def launch_bias_gradient(call: AttentionCall, results: AttentionResults, gradient: View) -> None:
    """Adds the launches that set the gradient of the bias, which has the shape in which the bias was given."""
    recipe, tiles, heads = call.recipe, _tiles(call), call.q.shape[-2]
    out = _with_leading_axes(recipe, gradient, 4)
    summed = Summed(*[bool(size == 1) for size in out.shape])
    down, across = cdiv(call.queries, tiles.queries), cdiv(call.keys, tiles.keys)

    # If there would be too few work items, each head gets its own, and then each sequence.
    items = out.shape[0] * out.shape[1] * down * across
    if summed.heads and items < recipe.target.multiprocessors:
        summed, items = summed._replace(heads=False), items * heads
    if summed.batch and items < recipe.target.multiprocessors:
        summed = summed._replace(batch=False)

    shape = (
        1 if summed.batch else call.sequences,
        1 if summed.heads else heads,
        down if summed.queries else call.queries,
        across if summed.keys else call.keys,
    )
    parts = out if shape == out.shape else recipe.empty(shape, float32)
    arguments = *_inputs(call, results), parts, call.scale, call.batch, call.terms
    recipe.launch(bias_gradient, *arguments, **_constants(call), summed=summed)
    if parts is not out:
        _sum(recipe, parts, out)


def launch_slopes_gradient(call: AttentionCall, results: AttentionResults, gradient: View) -> None:
    """Adds the launches that set the gradient of the slopes, which has the shape in which they were given."""
    recipe, offsets, rows = call.recipe, call.batch.offsets, _tiles(call).queries
    shares = recipe.empty(item_extents(call.q, call.q, call.batch, BM=rows), float32)
    _by_queries(call, results, shares, table=None)
    if offsets:
        of_items, shares = shares, recipe.empty((call.sequences, call.q.shape[-2], 1), float32)
        recipe.launch(sum_by_sequence, of_items, offsets, call.queries, shares, BM=rows, main=False)
    out = _with_leading_axes(recipe, gradient, 2)
    _sum(recipe, recipe.with_axis(shares, 2), recipe.with_axis(recipe.with_axis(out, 2), 2))


def launch_table_gradient(call: AttentionCall, results: AttentionResults, table: int, gradient: View) -> None:
    """Adds the launches that set the gradient of the table in this place. It is summed in fp32."""
    recipe = call.recipe
    sums = gradient if gradient.dtype == float32 else recipe.empty(gradient.shape, float32)
    recipe.launch(clear_row, recipe.as_row(sums), N=_ROW_TILE)
    if call.mods.score is not None:  # a mask has no slope
        _by_queries(call, results, sums, table)
    if sums is not gradient:
        recipe.launch(copy, recipe.as_row(sums), recipe.as_row(gradient), BM=1, BN=_ROW_TILE, main=False)


def _tiles(call: AttentionCall) -> Tiles:
    """The tiles of all these kernels."""
    queries, keys = tiles_by_queries(call)
    return Tiles(queries, min(keys, _MOST_KEYS))


def _constants(call: AttentionCall) -> dict[str, Any]:
    """The constants of the kernels that find dS."""
    return {**call.constants(_tiles(call)), "positive": call.is_positive, "sliced": is_sliced(call)}


def _inputs(call: AttentionCall, results: AttentionResults) -> tuple[View | None, ...]:
    """Adds the notes and the launch that fills them. Returns the first arguments of the kernels that find dS."""
    recipe, rows = call.recipe, _tiles(call).queries
    items = item_extents(call.q, call.q, call.batch, BM=rows)
    notes = recipe.empty((items.batch, items.head, 2, items.tile * rows), float32)
    recipe.launch(weigh, *results, notes, None, None, None, Batch(call.batch.offsets), bounded=False, BM=rows)
    return call.q, call.k, call.v, results.d_out, notes


def _by_queries(call: AttentionCall, results: AttentionResults, sums: View, table: int | None) -> None:
    """Adds the launch of `slopes_or_table_gradient`, and those that it needs."""
    options = call.scale, call.batch, call.terms, make_block_mask(call, _tiles(call))
    arguments = *_inputs(call, results), sums, *options
    call.recipe.launch(slopes_or_table_gradient, *arguments, **_constants(call), table=table)


def _sum(recipe: Recipe, parts: View, out: View) -> None:
    """Adds the launch that sums the parts along each axis on which `out` has one element."""
    summed = Summed(*[bool(size == 1) for size in out.shape])
    rows, columns = _SUMMED_TILE
    recipe.launch(sum_parts, parts, out, summed=summed, BM=rows, BN=columns, main=False)


def _with_leading_axes(recipe: Recipe, x: View, count: int) -> View:
    """A view of x with axes of size 1 in front, so that it has this many."""
    while len(x.shape) < count:
        x = recipe.with_axis(x, 0)
    return x
