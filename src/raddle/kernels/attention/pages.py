"""Where a key lies in a cache.

A cache is [sequences, capacity, heads, dim]. With a table of `pages`, which is [sequences, pages of each], it is
[pages, page size, heads, dim] instead.
"""

import operator
from typing import NamedTuple

import raddle as rd
from raddle.kernels.indices import narrowed

_LEAST_RUN = 16  # keys that are worth a copy of their own. Shorter runs are gathered row by row


class KeyRange(NamedTuple):
    """Some neighbouring keys of a sequence."""

    start: rd.Scalar
    stop: rd.Scalar


def page_of(
    cache: rd.Array, pages: rd.Array | None, b: rd.Scalar, key: rd.Scalar, size: int | None = None
) -> tuple[rd.Scalar, rd.Scalar]:
    """The first two indices into the cache for this key of sequence b. A constant `size` of the pages is cheaper."""
    if pages is None:
        return b, key
    size = size or cache.shape[1]
    return narrowed(pages[b, key // size]), key % size


def load_runs(
    cache: rd.Array, pages: rd.Array, b: rd.Scalar, head: rd.Scalar, start: rd.Scalar,
    *, wanted: KeyRange | None, shape: tuple[int, int], run: int,
) -> rd.Tile:  # fmt: skip
    """Loads the keys from `start` on, where they span pages. They lie together in runs of so many.

    Runs with no `wanted` key read as 0, and so does all that follows those keys.
    """
    count, width = shape
    if run < _LEAST_RUN:
        keys = start + rd.arange(count)
        is_wanted = True if wanted is None else (keys >= wanted.start) & (keys < wanted.stop)
        return load_each(cache, pages, b, head, keys, is_wanted, width)
    runs = []
    for key in [start + offset for offset in range(0, count, run)]:
        page, place = page_of(cache, pages, b, key, operator.index(cache.shape[1]))
        stop = None
        if wanted is not None:
            page, stop = rd.where(key + run > wanted.start, page, -1), place + wanted.stop - key
        runs.append(cache[page, rd.span(place, run, stop), head, :width])
    return rd.concatenate(runs, axis=0)


def load_each(
    cache: rd.Array, pages: rd.Array | None, b: rd.Scalar, head: rd.Scalar, keys: rd.Tile, is_wanted: rd.Tile | bool,
    width: int,
) -> rd.Tile:  # fmt: skip
    """Loads a row for each of these keys of sequence b. Those that are not wanted read as 0."""
    page, place = page_of(cache, pages, b, keys, None if pages is None else operator.index(cache.shape[1]))
    if is_wanted is not True:
        place = rd.where(is_wanted, place, -1)
    return cache[page if pages is None else page[:, None], place[:, None], head, rd.arange(width)]


def capacity(cache: rd.Array, pages: rd.Array | None) -> rd.Scalar:
    """The most keys that one sequence can have."""
    return cache.shape[1] * (1 if pages is None else pages.shape[1])
