"""The gradients of the arrays that change the scores: a bias, ALiBi's slopes, and the tables of a user's function.

Each takes a pass of its own, which finds dS again as backward.py explains, from notes that are not in base 2. With Z
the scores that the user's function is given, or the final ones if there is none:

    d bias = dZ        d slope = -sum(dZ * distance)        d table = dS times the function's derivative by the table

A bias and slopes are summed in a fixed order, over the axes along which they broadcast. A table is added to atomically.
"""

from math import inf
from typing import NamedTuple

import raddle as rd
from raddle.kernels.attention.backward import Noted, load_notes, product_in_slices
from raddle.kernels.attention.block_mask import BlockMask, stretches
from raddle.kernels.attention.dropout import is_kept
from raddle.kernels.attention.grid import item_at, item_extents
from raddle.kernels.attention.item import Batch, Item, clamp
from raddle.kernels.attention.scores import Mods, Terms, scoring, visible
from raddle.kernels.indices import narrowed


class Summed(NamedTuple):
    """Whether a kernel sums along each axis of the scores."""

    batch: bool
    heads: bool
    queries: bool
    keys: bool


@rd.kernel
def bias_gradient(
    q: rd.Array, k: rd.Array, v: rd.Array, d_out: rd.Array, notes: rd.Array, parts: rd.Array, scale: rd.Scalar,
    batch: Batch[rd.Array], terms: Terms[rd.Array],
    *, causal: bool, positive: bool, mods: Mods, summed: Summed, sliced: bool, BM: int, BN: int,
) -> None:  # fmt: skip
    """Sets `parts`, of [batch, heads, queries, keys], to dZ. A work item holds one tile of it.

    Sequences and heads that are `summed` pass through that item, and `parts` has just one. Queries and keys are summed
    only within a tile, and `parts` has one for each tile.
    """
    sequences = q.shape[0] if summed.batch else 1
    heads = q.shape[2] if summed.heads else 1
    for b, h, i, n in rd.parallel(*parts.shape[:2], rd.cdiv(q.shape[1], BM), rd.cdiv(k.shape[1], BN)):
        tiles = item_at((b, h, i), q, k, q, batch, causal=causal, BM=BM, BN=BN).key_tiles()
        total = rd.zeros((BM, BN))
        for step in range(rd.where((tiles.begin <= n) & (n < tiles.end), sequences * heads, 0)):
            item = item_at((b + step // heads, h + step % heads, i), q, k, q, batch, causal=causal, BM=BM, BN=BN)
            rows = _rows(item, q, d_out, notes, sliced)
            total += _differentiated(item, n, True, rows, k, v, scale, positive, terms, mods).dz

        in_rows = total.sum(axis=0, keepdims=True) if summed.queries else total
        part = in_rows.sum(axis=1, keepdims=True) if summed.keys else in_rows
        height, width = part.shape
        parts[b, h, rd.span(i * height, height), rd.span(n * width, width)] = part


@rd.kernel
def slopes_or_table_gradient(
    q: rd.Array, k: rd.Array, v: rd.Array, d_out: rd.Array, notes: rd.Array, sums: rd.Array, scale: rd.Scalar,
    batch: Batch[rd.Array], terms: Terms[rd.Array], survey: BlockMask[rd.Array],
    *, causal: bool, positive: bool, mods: Mods, table: int | None, sliced: bool, BM: int, BN: int,
) -> None:  # fmt: skip
    """Adds the gradient of the table in this place to `sums`. A work item holds BM queries while the keys pass.

    With no `table`, it sets `sums`, of [batch, heads, items], to each item's share of its slope's gradient.
    """
    for b, h, i in rd.parallel(*item_extents(q, q, batch, BM=BM)):
        item = item_at((b, h, i), q, k, q, batch, causal=causal, BM=BM, BN=BN)
        rows = _rows(item, q, d_out, notes, sliced)
        moments = rd.zeros((BM, 1))
        for masked, steps, tile_of in stretches(item, survey, terms, mods):
            for step in steps:
                n = tile_of(step)
                scores = _differentiated(item, n, masked, rows, k, v, scale, positive, terms, mods)
                if table is None:
                    moments += (scores.dz * item.distances(n)).sum(axis=1, keepdims=True)
                else:
                    _add_to_table(sums, table, item, n, scores, terms.tables, mods)
        if table is None:
            sums[*item.index] = -moments.sum()


class _Rows(NamedTuple):
    """What an item has loaded for its queries."""

    Q: rd.Tile
    dO: rd.Tile | rd.Array  # the array, if it is to be loaded in slices
    noted: Noted


def _rows(item: Item, q: rd.Array, d_out: rd.Array, notes: rd.Array, sliced: bool) -> _Rows:
    """Loads them. If `sliced`, dO is left for `product_in_slices`."""
    return _Rows(item.queries(q), d_out if sliced else item.queries(d_out), load_notes(item, notes, item.BM))


class _Scores(NamedTuple):
    """A tile of Z, with its gradient and that of the final scores. Both are 0 where a score does not count."""

    z: rd.Tile
    dz: rd.Tile
    ds: rd.Tile


def _differentiated(
    item: Item, n: rd.Scalar, masked: bool, rows: _Rows, k: rd.Array, v: rd.Array, scale: rd.Scalar, positive: bool,
    terms: Terms[rd.Array], mods: Mods,
) -> _Scores:  # fmt: skip
    """The scores of an item's rows with tile n of the keys, and their gradients."""
    products = rows.Q @ item.keys(k, n, clipped=True).T
    if isinstance(rows.dO, rd.Array):
        dp = product_in_slices(item, rows.dO, v, n)
    else:
        dp = rows.dO @ item.keys(v, n, clipped=True).T
    if terms.dropout is not None:
        dp = rd.where(is_kept(terms.dropout, item, n), dp, 0.0) * terms.dropout.gain

    scores, unit = scoring(item, terms, Mods(), scale, positive)
    z = scores(products, n) * unit
    s, slope = rd.derivative(lambda z: _through_function(z, item, n, terms.tables, mods), z)
    log_total, delta = rows.noted
    p = rd.where(log_total < inf, rd.exp(s - log_total), 0.0)
    if masked:
        p = rd.where(visible(item, terms, mods, n), p, 0.0)
    ds = p * (dp - delta)
    return _Scores(z, ds if mods.score is None else rd.where(p == 0, 0.0, ds * slope), ds)


def _through_function(z: rd.Tile, item: Item, n: rd.Scalar, tables: tuple[rd.Array, ...], mods: Mods) -> rd.Tile:
    """The final scores."""
    return z if mods.score is None else rd.full(z.shape, mods.score(z, *item.indices(n), *tables))


def _add_to_table(
    sums: rd.Array, place: int, item: Item, n: rd.Scalar, scores: _Scores, tables: tuple[rd.Array, ...], mods: Mods
) -> None:
    """Adds a tile's share of the gradient of the table in this place."""

    def final_scores(table: rd.Array) -> rd.Tile:
        return _through_function(scores.z, item, n, (*tables[:place], table, *tables[place + 1 :]), mods)

    rd.add_gradient(sums, final_scores, tables[place], scores.ds)


@rd.kernel
def sum_parts(parts: rd.Array, out: rd.Array, *, summed: Summed, BM: int, BN: int) -> None:
    """Sets `out` to the sums of `parts`. Both have four axes, and `out` has one element along those `summed`."""
    extents = parts.shape[0], parts.shape[1], rd.cdiv(parts.shape[2], BM), rd.cdiv(parts.shape[3], BN)
    sequences, heads, down, across = [extent if is_summed else 1 for extent, is_summed in zip(extents, summed)]
    for b, h, i, n in rd.parallel(*out.shape[:2], rd.cdiv(out.shape[2], BM), rd.cdiv(out.shape[3], BN)):
        total = rd.zeros((BM, BN))
        for matrix in range(sequences * heads):
            for tile in range(down * across):
                rows, columns = rd.span((i + tile // across) * BM, BM), rd.span((n + tile % across) * BN, BN)
                total += parts[b + matrix // heads, h + matrix % heads, rows, columns]
        in_rows = total.sum(axis=0, keepdims=True) if summed.queries else total
        whole = in_rows.sum(axis=1, keepdims=True) if summed.keys else in_rows
        out[b, h, rd.span(i * BM, whole.shape[0]), rd.span(n * BN, whole.shape[1])] = whole


@rd.kernel
def sum_by_sequence(
    shares: rd.Array, offsets: rd.Array, tokens: rd.Scalar, out: rd.Array, *, BM: int, N: int = 128
) -> None:
    """Sets `out`, of [sequences, heads, 1], to the sums of the `shares` of a packed batch's items, of BM queries."""
    for b, h in rd.parallel(*out.shape[:2]):
        begin, end = [clamp(narrowed(offsets[each]), 0, tokens) // BM + each for each in (b, b + 1)]
        total = rd.zeros(N)
        for first in range(begin, end, N):
            total += shares[0, h, rd.span(first, N, stop=end)]
        out[b, h, 0] = total.sum()


@rd.kernel
def clear_row(row: rd.Array, *, N: int) -> None:
    """Sets a matrix of one row to 0."""
    for i in rd.parallel(rd.cdiv(row.shape[1], N)):
        row[0, rd.span(i * N, N)] = 0.0
