"""Where a key lies in a cache.

A cache is [sequences, capacity, heads, dim]. With a table of `pages`, which is [sequences, pages of each], it is
[pages, page size, heads, dim] instead.
"""

import raddle as rd
from raddle.kernels.indices import narrowed


def page_of(cache: rd.Array, pages: rd.Array | None, b: rd.Scalar, key: rd.Scalar) -> tuple[rd.Scalar, rd.Scalar]:
    """The first two indices into the cache for this key of sequence b."""
    if pages is None:
        return b, key
    size = int(cache.shape[1])
    return narrowed(pages[b, key // size]), key % size


def capacity(cache: rd.Array, pages: rd.Array | None) -> rd.Scalar:
    """The most keys that one sequence can have."""
    return cache.shape[1] * (1 if pages is None else pages.shape[1])
