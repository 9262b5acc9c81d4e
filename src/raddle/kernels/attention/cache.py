"""Decoding's other kernels: three add to a cache, and one joins the parts into which its keys were split.

The first three parameters of those that add are pairs, for the keys and the values. The `news` are divided by their
scales, each of which is None, a number, or an array with a column for each head. The keys are first rotated, if there
are `rotary` tables. A token for which the cache has no room is dropped. A work item has BH heads of one token.
"""

from math import inf, prod
from typing import TypeAlias

import raddle as rd
from raddle.kernels.attention.pages import capacity, page_of
from raddle.kernels.attention.scores import reciprocal_or_zero
from raddle.kernels.indices import narrowed
from raddle.kernels.packed import place_of
from raddle.kernels.rotary import Pairing, Rotary, rotated
from raddle.kernels.types import Span

Pair: TypeAlias = tuple[rd.Array, rd.Array]
Scale: TypeAlias = rd.Array | float | None


@rd.kernel
def append(
    caches: Pair, news: Pair, scales: tuple[Scale, Scale], lengths: rd.Array, pages: rd.Array | None, grown: rd.Array,
    rotary: Rotary[rd.Array] = Rotary(), *, pairing: Pairing = Pairing(), BH: int = 8,
) -> None:  # fmt: skip
    """Writes new tokens after the `lengths` keys that each sequence has, and sets `grown` to the new lengths.

    The `news` are [sequences, tokens, heads, dim]. The scales and the positions have a row for each sequence.
    """
    batch, tokens, heads, _ = news[0].shape
    for b, t, h in rd.parallel(batch, max(tokens, 1), rd.cdiv(heads, BH)):  # `grown` is set even with no tokens
        key = narrowed(lengths[b]) + t
        own_heads = rd.span(h * BH, BH)
        if t < tokens and 0 <= key < capacity(caches[0], pages):
            for cache, new, scale, tables in zip(caches, news, scales, (rotary, Rotary())):
                divisor = _divisor(scale, b, own_heads)
                for channels, x in rotated(new, (b, t, own_heads), tables, b, t, pairing):
                    cache[*page_of(cache, pages, b, key), own_heads, channels] = _divided(x, divisor)
        if t == 0 and h == 0:
            length = key if lengths.dtype == rd.int32 else lengths[b]  # an int64 keeps all its bits
            grown[b] = length + tokens


@rd.kernel
def append_packed(
    caches: Pair, news: Pair, scales: tuple[Scale, Scale], lengths: rd.Array, pages: rd.Array | None, grown: rd.Array,
    offsets: rd.Array, rotary: Rotary[rd.Array] = Rotary(), *, pairing: Pairing = Pairing(), BH: int = 8,
) -> None:  # fmt: skip
    """Does what `append` does, for `news` of [tokens, heads, dim] that the `offsets` cut into sequences.

    The items of token i also set the new length of sequence i, so there are enough of them for either.
    """
    tokens, heads, _ = news[0].shape
    sequences = lengths.shape[0]
    for i, h in rd.parallel(max(tokens, sequences), rd.cdiv(heads, BH)):
        b, t = place_of(offsets, i)
        key = narrowed(lengths[b]) + t
        own_heads = rd.span(h * BH, BH)
        if i < tokens and b < sequences and 0 <= key < capacity(caches[0], pages):
            for cache, new, scale, tables in zip(caches, news, scales, (rotary, Rotary())):
                divisor = _divisor(scale, b, own_heads)
                for channels, x in rotated(new, (i, own_heads), tables, b, t, pairing):
                    cache[*page_of(cache, pages, b, key), own_heads, channels] = _divided(x, divisor)
        if i < sequences and h == 0:
            grown[i] = lengths[i] + (offsets[i + 1] - offsets[i])


@rd.kernel
def append_at_slots(
    caches: Pair, news: Pair, scales: tuple[Scale, Scale], slots: rd.Array, padding: rd.Scalar | None,
    rotary: Rotary[rd.Array] = Rotary(), *, pairing: Pairing = Pairing(), BH: int = 8,
) -> None:  # fmt: skip
    """Writes each token at its slot, unless that is negative or is the `padding`. Slots are counted page by page.

    The `news` are [tokens, heads, dim]. The scales and the positions have a row for each token.
    """
    tokens, heads, _ = news[0].shape
    page_count, page_size = caches[0].shape[:2]
    for i, h in rd.parallel(tokens, rd.cdiv(heads, BH)):
        slot = narrowed(slots[i])
        own_heads = rd.span(h * BH, BH)
        if 0 <= slot < page_count * page_size and (padding is None or slot != padding):
            for cache, new, scale, tables in zip(caches, news, scales, (rotary, Rotary())):
                divisor = _divisor(scale, i, own_heads)
                for channels, x in rotated(new, (i, own_heads), tables, i, 0, pairing):
                    cache[slot // page_size, slot % page_size, own_heads, channels] = _divided(x, divisor)


def _divisor(scale: Scale, row: rd.Scalar, heads: Span) -> rd.Tile | float | None:
    """The scale of these heads: a column from this row of an array, or else the number or the None that it is."""
    return scale[row, heads][:, None] if isinstance(scale, rd.Array) else scale


def _divided(x: rd.Tile, divisor: rd.Tile | float | None) -> rd.Tile:
    """x / divisor in fp32, or x as it is if there is no divisor."""
    return x if divisor is None else x.astype(rd.float32) / divisor


@rd.kernel
def merge(parts: rd.Array, part_lses: rd.Array, out: rd.Array, lse: rd.Array | None, *, group: int, most: int) -> None:
    """Sets `out` and `lse` from the results that `attention`, given a `group`, has left for up to `most` parts.

    `parts` is [batch, tokens * group, key heads * parts, dim], and `part_lses` is [batch, key heads * parts, tokens *
    group]. Packed arrays have no axis for the batch. The output is the parts' mean, weighted by their sums of weights.
    """
    *batch, tokens, heads, _ = out.shape
    count = parts.shape[-2] * group // heads  # of parts
    for item in rd.parallel(prod(out.shape[:-1])):  # more axes would take more divisions, which are slow
        token = item // heads
        at = [token // tokens] if batch else []
        t, h = token - sum(at) * tokens, item - token * heads
        row = t * group + h % group
        own_parts = rd.span(h // group * count, most, stop=(h // group + 1) * count)
        lses, results = part_lses[*at, own_parts, row], parts[*at, row, own_parts, :]  # both are on their way at once

        # A softmax over the parts' log-sum-exps.
        each = rd.where(rd.arange(most) < count, lses, -inf)
        top = each.max(keepdims=True)
        shares = rd.exp(each - rd.where(top == -inf, 0.0, top))
        total = shares.sum(keepdims=True)

        out[*at, t, h, :] = (results * shares[:, None]).sum(axis=0) * reciprocal_or_zero(total)
        if lse is not None:
            lse[*at, h, rd.span(t, 1)] = top + rd.log(total)
