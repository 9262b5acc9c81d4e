"""Caches of keys and values: [batch, capacity, heads, dim], or [pages, page size, heads, dim] with a table."""

from typing import Any

import numpy as np

from raddle.ir.types import FLOATS, int32
from raddle.kernels.attention.cache import append
from raddle.ops.checks import expect, factor
from raddle.ops.operation import operation
from raddle.ops.recipe import Recipe
from raddle.runtime.arguments import View, on_host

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


def check_contents(recipe: Recipe, k: View, lengths: View | None, pages: View | None, added: int) -> None:
    count, size = k.shape[:2]

    def check(given: Any, table: Any = None) -> None:
        have, room = on_host(given).astype(np.int64), size * (1 if table is None else table.shape[1])
        for b in np.flatnonzero((have < 0) | (have + added > room)):
            more = f" and gets {added} more" * bool(added)
            raise ValueError(f"sequence {b} has {have[b]} keys{more}, but the cache holds 0 to {room}")
        if table is not None:
            table = on_host(table)
            used = np.arange(table.shape[1]) * size < have[:, None] + added
            for b, place in np.argwhere(used & ((table < 0) | (table >= count))):
                raise ValueError(f"pages[{b}, {place}] is {table[b, place]}, but the cache has {count} pages")
            written = table[used & (np.arange(1, table.shape[1] + 1) * size > have[:, None])] if added else []
            for page in np.flatnonzero(np.bincount(written) > 1):
                raise ValueError(f"page {page} would be appended to twice")

    recipe.check(check, lengths, pages)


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
        check_contents(recipe, k_cache, lengths, pages, k.shape[1])
    if 0 in (k_scale, v_scale):
        raise ValueError("k and v are divided by their scales, so neither can be 0")
    scales = [
        factor(recipe, name, x, (k.shape[0], k.shape[2])) for name, x in (("k_scale", k_scale), ("v_scale", v_scale))
    ]
    grown = recipe.empty(lengths.shape, int32)
    recipe.launch(append, (k_cache, v_cache), (k, v), tuple(scales), lengths, pages, grown)
    return grown
