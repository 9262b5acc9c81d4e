"""Decoding's other kernels: one adds to a cache, and one joins the parts into which its keys were split."""

from math import inf

import raddle as rd
from raddle.kernels.attention.pages import capacity, page_of
from raddle.kernels.indices import narrowed
from raddle.kernels.types import Span


@rd.kernel
def append(
    caches: tuple[rd.Array, rd.Array],
    news: tuple[rd.Array, rd.Array],
    scales: tuple[rd.Array | float | None, rd.Array | float | None],
    lengths: rd.Array,
    pages: rd.Array | None,
    grown: rd.Array,
    *,
    BH: int = 8,
) -> None:
    """Writes new tokens after the `lengths` keys that each sequence has, and sets `grown` to the new lengths.

    The first three parameters are pairs, for the keys and the values. The `news` are [sequences, tokens, heads, dim].
    They are divided by their scales, each of which is None, a number, or [sequences, heads]. A token for which the
    cache has no room is dropped. A work item has BH heads of one token.
    """
    batch, tokens, heads, _ = news[0].shape
    for b, t, h in rd.parallel(batch, max(tokens, 1), rd.cdiv(heads, BH)):  # `grown` is set even with no tokens
        key = narrowed(lengths[b]) + t
        own_heads = rd.span(h * BH, BH)
        if t < tokens and 0 <= key < capacity(caches[0], pages):
            for cache, new, scale in zip(caches, news, scales):
                cache[*page_of(cache, pages, b, key), own_heads, :] = _scaled_token(new, scale, b, t, own_heads)
        if t == 0 and h == 0:
            length = key if lengths.dtype == rd.int32 else lengths[b]  # an int64 keeps all its bits
            grown[b] = length + tokens


def _scaled_token(new: rd.Array, scale: rd.Array | float | None, b: rd.Scalar, t: rd.Scalar, heads: Span) -> rd.Tile:
    """Loads these heads of token t of sequence b, divided by their scale."""
    if scale is None:
        return new[b, t, heads, :]
    divisor = scale[b, heads][:, None] if isinstance(scale, rd.Array) else scale
    return new[b, t, heads, :].astype(rd.float32) / divisor


@rd.kernel
def merge(parts: rd.Array, part_lses: rd.Array, out: rd.Array, lse: rd.Array | None, *, group: int, most: int) -> None:
    """Sets `out` and `lse` from the results that `attention`, given a `group`, has left for up to `most` parts.

    `parts` is [batch, tokens * group, key heads * parts, dim], and `part_lses` is [batch, key heads * parts, tokens *
    group]. Packed arrays have no axis for the batch. The output is the parts' mean, weighted by their sums of weights.
    """
    count = parts.shape[-2] * group // out.shape[-2]  # of parts
    for *at, t, h in rd.parallel(*out.shape[:-1]):
        row = t * group + h % group
        own_parts = rd.span(h // group * count, most, stop=(h // group + 1) * count)

        # A softmax over the parts' log-sum-exps.
        each = rd.where(rd.arange(most) < count, part_lses[*at, own_parts, row], -inf)
        top = each.max(keepdims=True)
        shares = rd.exp(each - rd.where(top == -inf, 0.0, top))
        total = shares.sum(keepdims=True)

        out[*at, t, h, :] = (parts[*at, row, own_parts, :] * shares[:, None]).sum(axis=0) * _reciprocal_or_zero(total)
        if lse is not None:
            lse[*at, h, rd.span(t, 1)] = top + rd.log(total)


def _reciprocal_or_zero(total: rd.Tile) -> rd.Tile:
    """1 / total, or 0 for a query that has seen no key."""
    return rd.where(total > 0, 1 / total, 0.0)
