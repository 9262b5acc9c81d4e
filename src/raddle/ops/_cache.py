"""The op `append_to_cache`, and the checks of a cache that `attention` makes too.

A cache of keys or values is [batch, capacity, heads, dim]. Or it is [pages, page size, heads, dim], with a table that
lists each sequence's pages.
"""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from raddle.api.arguments import View, on_host
from raddle.ir.types import FLOATS, Data
from raddle.kernels.attention.cache import append
from raddle.ops.checks import INDEX_TYPES, expect, factor
from raddle.ops.interfaces import AppendToCache
from raddle.ops.operation import operation, seen_as
from raddle.ops.recipe import Recipe

_PAGE_STEP = 16  # keys. A page holds a multiple of this, unless each sequence has only one page


@dataclass(frozen=True, eq=False)
class CacheArguments:
    """The op's parameters. `AppendToCache` explains them."""

    k_cache: View
    v_cache: View
    k: View
    v: View
    lengths: View
    pages: View | None = None
    _: KW_ONLY
    k_scale: View | float | None = None
    v_scale: View | float | None = None
    check: bool = True


@seen_as(AppendToCache)
@operation(CacheArguments, arrays=6)
def append_to_cache(recipe: Recipe, given: CacheArguments) -> View:
    """Launches the kernel that appends to both caches. Returns the new lengths."""
    _check_arrays(given)
    sequences, tokens, heads, _ = given.k.shape
    check_cache(given.k_cache, sequences, given.lengths, given.pages)
    if given.check:
        recipe.check(functools.partial(_check_appending, given.k_cache, tokens), given.lengths, given.pages)
    if 0 in (given.k_scale, given.v_scale):
        raise ValueError("k and v are divided by their scales, so neither can be 0")
    k_scale = factor(recipe, "k_scale", given.k_scale, (sequences, heads))
    v_scale = factor(recipe, "v_scale", given.v_scale, (sequences, heads))

    caches = given.k_cache, given.v_cache
    recipe.updated.extend(caches)
    grown = recipe.like(given.lengths)
    recipe.launch(append, caches, (given.k, given.v), (k_scale, v_scale), given.lengths, given.pages, grown)
    return grown


def _check_arrays(given: CacheArguments) -> None:
    """Refuses caches, keys and values whose shapes or types do not go together."""
    k_cache, v_cache, k, v = given.k_cache, given.v_cache, given.k, given.v
    if any(len(x.shape) != 4 for x in (k_cache, v_cache, k, v)) or k_cache.shape[:3] != v_cache.shape[:3]:
        shapes = f"they are {k_cache.shape}, {v_cache.shape}, {k.shape} and {v.shape}"
        raise ValueError(f"the caches, k and v must have four axes, and the caches must agree on three; {shapes}")
    for name, cache, new in ("k", k_cache, k), ("v", v_cache, v):
        expect(name, new, (*k.shape[:2], *cache.shape[2:]), dtypes=FLOATS)
        expect(f"{name}_cache", cache, cache.shape, dtypes=FLOATS)


def check_cache(cache: View, sequences: int, lengths: View | None, pages: View | None) -> int:
    """Refuses lengths and pages whose shapes do not suit the cache. Returns how many keys a sequence can have."""
    expect("lengths", lengths, (sequences,), dtypes=INDEX_TYPES)
    if pages is None:
        if cache.shape[0] != sequences:
            raise ValueError(f"there are {sequences} sequences, but the keys have shape {cache.shape}")
        return cache.shape[1]
    if lengths is None or len(pages.shape) != 2:
        raise ValueError("pages must be [sequences, pages of each], and needs lengths too")
    page_size, pages_of_each = cache.shape[1], pages.shape[1]
    expect("pages", pages, (sequences, pages_of_each), dtypes=INDEX_TYPES)
    if page_size == 0 or (pages_of_each > 1 and page_size % _PAGE_STEP):
        raise ValueError(f"a page must hold a multiple of {_PAGE_STEP} keys, not {page_size}")
    return page_size * pages_of_each


# The checks below read the contents of a call's arrays, so `lengths`, `pages` and `offsets` are no views.


def check_reading(cache: View, queries: int, left: int | None, lengths: Any, pages: Any, offsets: Any) -> None:
    """Refuses lengths that do not fit the cache, and bad entries for the pages of the keys that some query sees.

    Each sequence has so many `queries`, unless there are `offsets`. Each query sees `left` keys before its own.
    """
    keys = _checked_lengths(cache, lengths, pages, added=0)
    if pages is None:
        return
    queries_of_each = queries if offsets is None else np.diff(on_host(offsets))
    first_seen = 0 if left is None else keys - queries_of_each - left
    first_read = np.where(queries_of_each > 0, first_seen, keys)  # a sequence with no queries reads nothing
    _checked_pages(cache, pages, first_read, keys)


def _check_appending(cache: View, added: int, lengths: Any, pages: Any) -> None:
    """Refuses lengths that leave no room, and bad entries for the pages that are written."""
    keys = _checked_lengths(cache, lengths, pages, added)
    if pages is None:
        return
    written = _checked_pages(cache, pages, keys, keys + added)
    repeated = np.flatnonzero(np.bincount(written) > 1)
    if len(repeated):
        raise ValueError(f"page {repeated[0]} would be appended to twice")


def _checked_lengths(cache: View, lengths: Any, pages: Any, added: int) -> Data:
    """Returns the lengths, on the host. Each must leave room for so many more keys."""
    keys: Data = on_host(lengths).astype(np.int64)
    room = cache.shape[1] if pages is None else cache.shape[1] * pages.shape[1]
    wrong = np.flatnonzero((keys < 0) | (keys > room - added))
    if len(wrong):
        sequence = wrong[0]
        more = f" and gets {added} more" if added else ""
        raise ValueError(f"sequence {sequence} has {keys[sequence]} keys{more}, but the cache holds 0 to {room}")
    return keys


def _checked_pages(cache: View, pages: Any, first: Data, end: Data) -> Data:
    """Returns the pages that hold the keys of each sequence b from `first[b]` up to `end[b]`.

    Those must be pages of the cache. The table's other entries may be anything.
    """
    count, page_size = cache.shape[:2]
    table: Data = on_host(pages)
    starts = np.arange(table.shape[1]) * page_size
    is_needed = np.maximum(starts, first[:, None]) < np.minimum(starts + page_size, end[:, None])
    wrong = np.argwhere(is_needed & ((table < 0) | (table >= count)))
    if len(wrong):
        sequence, place = wrong[0]
        raise ValueError(f"pages[{sequence}, {place}] is {table[sequence, place]}, but the cache has {count} pages")
    needed: Data = table[is_needed]
    return needed
