"""Where a key lies in a cache.

A cache is [sequences, capacity, heads, dim]. With a table of `pages`, which is [sequences, pages of each], it is
[pages, page size, heads, dim] instead.
"""

import operator
from typing import NamedTuple

import raddle as rd
from raddle.kernels.indices import narrowed

LEAST_RUN = 16  # keys that are worth a copy of their own. Shorter runs are gathered row by row


class KeyRange(NamedTuple):
    """Some neighbouring keys of a sequence."""

    start: rd.Scalar | None  # None if they start with its first
    stop: rd.Scalar


def page_of(cache: rd.Array, pages: rd.Array | None, b: rd.Scalar, key: rd.Scalar) -> tuple[rd.Scalar, rd.Scalar]:
    """The first two indices into the cache for this key of sequence b."""
    if pages is None:
        return b, key
    size = cache.shape[1]
    return narrowed(pages[b, key // size]), key % size


def load_runs(
    cache: rd.Array, pages: rd.Array, b: rd.Scalar, head: rd.Scalar, n: rd.Scalar,
    *, wanted: KeyRange | None, shape: tuple[int, int], run: int,
) -> rd.Tile:  # fmt: skip
    """Loads tile n of the keys, which spans pages. They lie together in runs of so many.

    If only some are `wanted`, the runs before those read as 0, and so does every key after them.
    """
    count, width = shape
    if run < LEAST_RUN:
        keys = n * count + rd.arange(count)
        is_wanted = None if wanted is None else keys < wanted.stop
        if wanted is not None and wanted.start is not None:
            is_wanted = (keys >= wanted.start) & (keys < wanted.stop)
        return load_each(cache, pages, b, head, keys, is_wanted, width)

    runs, in_a_page = [], operator.index(cache.shape[1]) // run
    for i, offset in enumerate(range(0, count, run)):
        entry, place = _divided(n * (count // run) + i, in_a_page)
        page, start, stop = narrowed(pages[b, entry]), place * run, None
        if wanted is not None:
            stop = start + (wanted.stop - n * count) - offset
            if wanted.start is not None:
                page = rd.where(offset + run > wanted.start - n * count, page, -1)
        runs.append(cache[page, rd.span(start, run, stop), head, :width])
    return rd.concatenate(runs, axis=0)


def load_each(
    cache: rd.Array, pages: rd.Array | None, b: rd.Scalar, head: rd.Scalar, keys: rd.Tile, is_wanted: rd.Tile | None,
    width: int,
) -> rd.Tile:  # fmt: skip
    """Loads a row for each of these keys of sequence b. Any that are not wanted read as 0."""
    if pages is None:
        page, place = b, keys
    else:
        entry, place = _divided(keys, operator.index(cache.shape[1]))
        page = narrowed(pages[b, entry])
    if is_wanted is not None and pages is None:
        place = rd.where(is_wanted, place, -1)
    elif is_wanted is not None:
        page = rd.where(is_wanted, page, -1)
    columns = [index[:, None] if isinstance(index, rd.Tile) else index for index in (page, place)]
    return cache[*columns, head, rd.arange(width)]


def _divided(number: rd.Scalar, size: int) -> tuple[rd.Scalar, rd.Scalar]:
    """The quotient and the remainder. The size is a constant, which is far cheaper to divide by."""
    return (number, 0) if size == 1 else (number // size, number % size)


def capacity(cache: rd.Array, pages: rd.Array | None) -> rd.Scalar:
    """The most keys that one sequence can have."""
    return cache.shape[1] * (1 if pages is None else pages.shape[1])
