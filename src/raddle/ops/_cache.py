"""The op `append_to_cache`, and the checks of a cache that `attention` makes too.

A cache of keys or values is [batch, capacity, heads, dim]. Or it is [pages, page size, heads, dim], with a table that
lists each sequence's pages.
"""

import functools
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from raddle.api.arguments import View, on_host
from raddle.ir.types import FLOATS, MAX_SIZE, Data
from raddle.kernels.attention.cache import append, append_at_slots, append_packed
from raddle.kernels.rotary import Pairing, Rotary
from raddle.ops._rotary import check_positions, checked_rotary
from raddle.ops.checks import INDEX_TYPES, check_offsets, count_packed, expect, factor
from raddle.ops.interfaces import AppendToCache
from raddle.ops.operation import operation, seen_as
from raddle.ops.recipe import Recipe


@dataclass(frozen=True, eq=False)
class CacheArguments:
    """The op's parameters. `AppendToCache` explains them."""

    k_cache: View
    v_cache: View
    k: View
    v: View
    lengths: View | None = None
    pages: View | None = None
    _: KW_ONLY
    k_scale: View | float | None = None
    v_scale: View | float | None = None
    check: bool = True
    offsets: View | None = None
    slots: View | None = None
    padding_slot: int | None = None
    cos: View | None = None
    sin: View | None = None
    positions: View | None = None
    interleaved: bool = False
    out: View | None = None


@seen_as(AppendToCache)
@operation(CacheArguments, arrays=6)
def append_to_cache(recipe: Recipe, given: CacheArguments) -> View | None:
    """Launches the kernel that appends to both caches. Returns the new lengths, or None if there are slots."""
    _check_way(given)
    _check_arrays(given)
    recipe.updated.extend((given.k_cache, given.v_cache))
    if given.lengths is None:
        _launch_at_slots(recipe, given)
        return None
    return _launch_after_lengths(recipe, given, given.lengths)


def _launch_after_lengths(recipe: Recipe, given: CacheArguments, lengths: View) -> View:
    """Adds the launch that writes each sequence's tokens after its keys. Returns the new lengths."""
    pages, offsets, tokens = given.pages, given.offsets, given.k.shape[-3]
    sequences = count_packed(offsets) if offsets else given.k.shape[0]
    check_cache(given.k_cache, sequences, lengths, pages)
    rotary = _rotary(given, sequences, given.positions or lengths)
    if given.check:
        recipe.check(functools.partial(check_offsets, "offsets", tokens), offsets)
        recipe.check(functools.partial(_check_appending, given.k_cache, tokens), lengths, pages, offsets)
        if rotary.cos:
            recipe.check(functools.partial(_check_rows, rotary.cos.shape[0], tokens), rotary.positions, offsets)

    grown = recipe.result(given.out, lengths.shape, lengths.dtype)
    arguments = *_pairs(recipe, given, sequences), lengths, pages, grown
    if offsets:
        recipe.launch(append_packed, *arguments, offsets, rotary, pairing=_pairing(given))
    else:
        recipe.launch(append, *arguments, rotary, pairing=_pairing(given))
    return grown


def _launch_at_slots(recipe: Recipe, given: CacheArguments) -> None:
    """Adds the launch that writes each token at its slot."""
    tokens, padding = given.k.shape[0], given.padding_slot
    slots = expect("slots", given.slots, (tokens,), dtypes=INDEX_TYPES)
    count = given.k_cache.shape[0] * given.k_cache.shape[1]
    if count > MAX_SIZE:
        raise ValueError(f"a cache can have {MAX_SIZE:,} slots, not {count:,}")
    if padding is not None and (isinstance(padding, bool) or not _is_index(padding)):
        raise ValueError(f"padding_slot must be None or the number of a slot, not {padding!r}")
    padding = None if padding is None else int(padding)
    if given.cos and not given.positions:
        raise ValueError("with slots, the rotary tables need positions")
    rotary = _rotary(given, tokens, given.positions)
    if given.check:
        rows = rotary.cos.shape[0] if rotary.cos else 0
        recipe.check(functools.partial(_check_slots, count, padding, rows), slots, rotary.positions)
    pairs = _pairs(recipe, given, tokens)
    recipe.launch(append_at_slots, *pairs, slots, padding, rotary, pairing=_pairing(given))


def _is_index(x: Any) -> bool:
    """Whether it is a whole number that may index an axis."""
    return isinstance(x, numbers.Integral) and 0 <= int(x) <= MAX_SIZE


def _pairs(recipe: Recipe, given: CacheArguments, rows: int) -> tuple[tuple[Any, Any], ...]:
    """Returns the caches, the new tokens and their scales. An array of scales has so many rows."""
    if 0 in (given.k_scale, given.v_scale):
        raise ValueError("k and v are divided by their scales, so neither can be 0")
    heads = given.k.shape[-2]
    k_scale = factor(recipe, "k_scale", given.k_scale, (rows, heads))
    v_scale = factor(recipe, "v_scale", given.v_scale, (rows, heads))
    return (given.k_cache, given.v_cache), (given.k, given.v), (k_scale, v_scale)


def _rotary(given: CacheArguments, count: int, positions: View | None) -> Rotary[View]:
    """Returns the checked tables with their positions, of which there are so many; or nothing, if there are none."""
    if given.cos is None and given.sin is None:
        if given.positions:
            raise ValueError("positions are for the rotary tables cos and sin, and there are none")
        return Rotary()
    return checked_rotary(given.cos, given.sin, positions, count, given.k.shape[-1])


def _pairing(given: CacheArguments) -> Pairing:
    """Returns which of a key's channels the rotary tables turn together, if there are any."""
    return Pairing(given.cos.shape[1], given.k.shape[-1], bool(given.interleaved)) if given.cos else Pairing()


def _check_way(given: CacheArguments) -> None:
    """Refuses a call that does not say in just one way where the tokens go."""
    if given.slots is None:
        if given.lengths is None:
            raise TypeError("append_to_cache needs lengths or slots")
        if given.padding_slot is not None:
            raise ValueError("padding_slot is for slots, and there are none")
    elif given.lengths or given.pages or given.offsets or given.out:
        raise ValueError("slots say where each token goes, and give no lengths; drop lengths, pages, offsets and out")


def _check_arrays(given: CacheArguments) -> None:
    """Refuses caches, keys and values whose shapes or types do not go together."""
    k_cache, v_cache, k, v = given.k_cache, given.v_cache, given.k, given.v
    axes = 3 if given.offsets or given.slots else 4
    ranks = [len(x.shape) for x in (k_cache, v_cache, k, v)]
    if ranks != [4, 4, axes, axes] or k_cache.shape[:3] != v_cache.shape[:3]:
        raise ValueError(
            "the caches, k and v must have four axes, and the caches must agree on three; with offsets or slots, "
            f"k and v have no batch axis. They are {k_cache.shape}, {v_cache.shape}, {k.shape} and {v.shape}"
        )
    for name, cache, new in ("k", k_cache, k), ("v", v_cache, v):
        expect(name, new, (*k.shape[:-2], *cache.shape[2:]), dtypes=FLOATS)
        expect(f"{name}_cache", cache, cache.shape, dtypes=FLOATS)
        if cache.shape[3] == 0:
            raise ValueError(f"the heads of {name}_cache must have at least one channel")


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
    if page_size == 0:
        raise ValueError("a page must hold at least one key")
    return page_size * pages_of_each


# The checks below read a call's arrays, so the lengths, pages, offsets, slots and positions are no views.


def check_reading(cache: View, queries: int, left: int | None, lengths: Any, pages: Any, offsets: Any) -> None:
    """Refuses lengths that do not fit the cache, and bad entries for the pages of the keys that some query sees.

    Each sequence has so many `queries`, unless there are `offsets`. Each query sees `left` keys before its own.
    """
    keys = _checked_lengths(cache, lengths, pages, added=0)
    if pages is None:
        return
    queries_of_each = _tokens_of_each(queries, offsets)
    first_seen = 0 if left is None else keys - queries_of_each - left
    first_read = np.where(queries_of_each > 0, first_seen, keys)  # a sequence with no queries reads nothing
    _checked_pages(cache, pages, first_read, keys)


def _tokens_of_each(tokens: int, offsets: Any) -> Any:
    """Returns how many tokens each sequence has: what the offsets say, or with none the same number for all."""
    return tokens if offsets is None else np.diff(on_host(offsets))


def _check_rows(rows: int, tokens: int, positions: Any, offsets: Any) -> None:
    """Refuses positions from which a sequence's new tokens do not all lie in rotary tables of so many rows."""
    check_positions(rows, on_host(positions), _tokens_of_each(tokens, offsets))


def _check_slots(count: int, padding: int | None, rows: int, slots: Any, positions: Any) -> None:
    """Refuses a slot that is outside the cache or is used twice, and a position that is outside the rotary tables."""
    slots = on_host(slots)
    is_real = slots >= 0 if padding is None else (slots >= 0) & (slots != padding)
    outside = np.flatnonzero(is_real & (slots >= count))
    if len(outside):
        raise ValueError(f"slots[{outside[0]}] is {slots[outside[0]]}, but the cache has {count} slots")
    used, uses = np.unique(slots[is_real], return_counts=True)
    if (uses > 1).any():
        raise ValueError(f"slot {used[uses > 1][0]} would be written twice; mark padding with -1 or padding_slot")
    if positions is not None:
        check_positions(rows, on_host(positions), is_real.astype(np.int64))


def _check_appending(cache: View, tokens: int, lengths: Any, pages: Any, offsets: Any) -> None:
    """Refuses lengths that leave no room, and bad entries for the pages that are written."""
    added = _tokens_of_each(tokens, offsets)
    keys = _checked_lengths(cache, lengths, pages, added)
    if pages is None:
        return
    written = _checked_pages(cache, pages, keys, keys + added)
    repeated = np.flatnonzero(np.bincount(written) > 1)
    if len(repeated):
        raise ValueError(f"page {repeated[0]} would be appended to twice")


def _checked_lengths(cache: View, lengths: Any, pages: Any, added: Any) -> Data:
    """Returns the lengths, on the host. Each must leave room for the `added` keys: one count, or one for each."""
    keys: Data = on_host(lengths).astype(np.int64)
    room = cache.shape[1] if pages is None else cache.shape[1] * pages.shape[1]
    wrong = np.flatnonzero((keys < 0) | (keys > room - added))
    if len(wrong):
        sequence = wrong[0]
        count = np.broadcast_to(added, keys.shape)[sequence]
        more = f" and gets {count} more" if count else ""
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
