"""Caches of keys and values: [batch, capacity, heads, dim], or [pages, page size, heads, dim] with a table."""

import functools
from typing import Any

import numpy as np

from raddle.api.arguments import View, on_host
from raddle.ir.types import FLOATS, int32
from raddle.kernels.attention.cache import append
from raddle.ops.checks import expect, factor
from raddle.ops.operation import operation
from raddle.ops.recipe import Recipe

_PAGE_STEP = 16  # keys


def check_cache(k: View, sequences: int, lengths: View | None, pages: View | None) -> int:
    """The keys that a sequence can have."""
    expect("lengths", lengths, (sequences,), dtypes=(int32,))
    if pages is None:
        if k.shape[0] != sequences:
            raise ValueError(f"there are {sequences} sequences, but the keys have shape {k.shape}")
        return k.shape[1]
    if lengths is None or len(pages.shape) != 2:
        raise ValueError("pages must be [sequences, pages of each], and needs lengths too")
    expect("pages", pages, (sequences, pages.shape[1]), dtypes=(int32,))
    if k.shape[1] == 0 or (pages.shape[1] > 1 and k.shape[1] % _PAGE_STEP):
        raise ValueError(f"a page must hold a multiple of {_PAGE_STEP} keys, not {k.shape[1]}")
    return k.shape[1] * pages.shape[1]


def check_reading(cache: View, queries: int, left: int | None, lengths: Any, pages: Any, offsets: Any) -> None:
    """Refuses lengths that do not fit the cache, and bad entries for the pages of the keys that some query sees.

    Each sequence has so many `queries`, unless there are `offsets`. Each query sees `left` keys before its own.
    """
    have = _checked_lengths(cache, lengths, pages, 0)
    if pages is None:
        return
    asking = queries if offsets is None else np.diff(on_host(offsets))
    first = 0 if left is None else have - asking - left
    _checked_pages(cache, pages, np.where(asking > 0, first, have), have)


def _check_appending(cache: View, added: int, lengths: Any, pages: Any) -> None:
    """Refuses lengths that leave no room, and bad entries for the pages that are written."""
    have = _checked_lengths(cache, lengths, pages, added)
    if pages is None:
        return
    written = _checked_pages(cache, pages, have, have + added)
    for page in np.flatnonzero(np.bincount(written) > 1):
        raise ValueError(f"page {page} would be appended to twice")


def _checked_lengths(cache: View, lengths: Any, pages: Any, added: int) -> Any:
    """The lengths, on the host. Each must leave room for so many more keys."""
    have = on_host(lengths).astype(np.int64)
    room = cache.shape[1] * (1 if pages is None else pages.shape[1])
    for b in np.flatnonzero((have < 0) | (have + added > room)):
        more = f" and gets {added} more" if added else ""
        raise ValueError(f"sequence {b} has {have[b]} keys{more}, but the cache holds 0 to {room}")
    return have


def _checked_pages(cache: View, pages: Any, first: Any, end: Any) -> Any:
    """The pages that hold the keys of each sequence b from `first[b]` up to `end[b]`. Other entries may be anything."""
    (count, size), table = cache.shape[:2], on_host(pages)
    starts = np.arange(table.shape[1]) * size
    needed = np.maximum(starts, first[:, None]) < np.minimum(starts + size, end[:, None])
    for b, place in np.argwhere(needed & ((table < 0) | (table >= count))):
        raise ValueError(f"pages[{b}, {place}] is {table[b, place]}, but the cache has {count} pages")
    return table[needed]


@operation(arrays=6)
def append_to_cache(
    recipe: Recipe,
    k_cache: View,
    v_cache: View,
    k: View,
    v: View,
    lengths: View,
    pages: View | None = None,
    *,
    k_scale: View | float | None = None,
    v_scale: View | float | None = None,
    check: bool = True,
) -> View:
    """Writes k and v, of [batch, tokens, heads, dim], after each sequence's `lengths` keys. Returns the new lengths.

    They are divided by their scales, and converted to the caches' type.
    """
    shapes = f"they are {k_cache.shape}, {v_cache.shape}, {k.shape} and {v.shape}"
    if {len(x.shape) for x in (k_cache, v_cache, k, v)} != {4} or k_cache.shape[:3] != v_cache.shape[:3]:
        raise ValueError(f"the caches, k and v must have four axes, and the caches must agree on three; {shapes}")
    for name, cache, new in ("k", k_cache, k), ("v", v_cache, v):
        expect(name, new, (*k.shape[:2], *cache.shape[2:]), dtypes=FLOATS)
        expect(f"{name}_cache", cache, cache.shape, dtypes=FLOATS)
        recipe.updated.append(cache)
    check_cache(k_cache, k.shape[0], lengths, pages)
    if check:
        recipe.check(functools.partial(_check_appending, k_cache, k.shape[1]), lengths, pages)
    if 0 in (k_scale, v_scale):
        raise ValueError("k and v are divided by their scales, so neither can be 0")
    scales = [
        factor(recipe, name, x, (k.shape[0], k.shape[2])) for name, x in (("k_scale", k_scale), ("v_scale", v_scale))
    ]
    grown = recipe.empty(lengths.shape, int32)
    recipe.launch(append, (k_cache, v_cache), (k, v), tuple(scales), lengths, pages, grown)
    return grown
