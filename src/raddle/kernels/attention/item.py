"""A work item: a tile of one sequence's queries, and where the keys that they see are.

The spare rows of a packed batch, which follow its last sequence, count as one more sequence. It has no keys.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import raddle as rd


class Batch(NamedTuple):
    offsets: Any = None  # of packed queries
    key_offsets: Any = None
    lengths: Any = None  # of the keys in a cache
    pages: Any = None
    left: Any = None  # keys that a query sees before its own, and after
    right: Any = None

    def mirrored(self) -> "Batch":
        """As if the keys attended to the queries that see them."""
        return Batch(self.key_offsets, self.offsets, left=self.right, right=self.left)


def clamp(x: Any, least: Any, most: Any) -> Any:
    return rd.maximum(rd.minimum(x, most), least)


def page_of(cache: Any, pages: Any, b: Any, key: Any) -> tuple[Any, Any]:
    """The cache's first two indices."""
    if pages is None:
        return b, key
    size = int(cache.shape[1])
    return pages[b, key // size], key % size


def capacity(cache: Any, pages: Any) -> Any:
    return cache.shape[1] * (1 if pages is None else pages.shape[1])


def items(q: Any, out: Any, batch: Batch, group: int | None, BM: int) -> tuple[Any, Any, Any]:
    """The extents of the work items. Each packed sequence starts a tile, and so do the spare rows."""
    rows = q.shape[-3] * (group or 1)
    if batch.offsets is None:
        return q.shape[0], out.shape[-2], rd.cdiv(rows, BM)
    return 1, out.shape[-2], rows // BM + batch.offsets.shape[0]


@dataclass
class Item:
    batch: Batch
    index: tuple[Any, Any, Any]  # among the items
    b: Any  # the sequence
    key_head: Any
    first: Any  # row, in the sequence
    start: Any  # of the sequence's queries, and of its keys
    key_start: Any
    Lq: Any
    Lk: Any
    group: int | None  # the query heads of a key head, if each token has a row for each
    part: tuple[Any, Any]  # of the keys, and of how many parts
    BM: int
    BN: int

    def mirrored(self, n: Any, key_head: Any) -> "Item":
        """If this is an item of a mirrored batch, the real one for tile n of what it takes for keys."""
        places = n * self.BN, self.key_start, self.start, self.Lk, self.Lq
        return Item(self.batch.mirrored(), self.index, self.b, key_head, *places, None, self.part, self.BN, self.BM)

    def unless_spare(self, x: Any, otherwise: Any = 0.0) -> Any:
        """`x` if the item's rows belong to a sequence, and `otherwise` if they are spare."""
        offsets = self.batch.offsets
        return x if offsets is None else rd.where(_is_spare(offsets, self.b), otherwise, x)

    def rows(self) -> Any:
        return self.first + rd.arange(self.BM)[:, None]

    def token(self, row: Any) -> Any:
        return row // self.group if (self.group or 1) > 1 else row

    def heads(self) -> Any:
        """A scalar, or one for each row."""
        if self.group is None:
            return self.index[1]
        return self.key_head * self.group + (self.rows() % self.group if self.group > 1 else 0)

    def indices(self, n: Any) -> tuple[Any, Any, Any, Any]:
        """Of the sequence, the head, the query and the key, for the scores with tile n of the keys.

        All behave as numpy's integers do, and not as Python's, so that a mod may write `~(h == 0)`.
        """
        b, h = self.b.astype(rd.int32), self.heads().astype(rd.int32)
        return b, h, self.token(self.rows()), n * self.BN + rd.arange(self.BN)[None, :]

    def scale(self, given: Any) -> Any:
        """A number, an array of [sequences, key heads], or None."""
        return 1.0 if given is None else given[self.b, self.key_head] if hasattr(given, "ndim") else given

    def reach(self, row: Any) -> tuple[Any, Any]:
        """The first key that it sees, and the first that it does not."""
        own, left, right = self.token(row) + self.Lk - self.Lq, self.batch.left, self.batch.right
        return 0 if left is None else own - left, self.Lk if right is None else rd.minimum(own + right + 1, self.Lk)

    def sees(self, n: Any) -> Any:
        (start, stop), columns = self.reach(self.rows()), rd.arange(self.BN)[None, :]
        before = columns < stop - n * self.BN
        return before if self.batch.left is None else before & (columns >= start - n * self.BN)

    def tiles(self) -> tuple[Any, Any, Any, Any]:
        """Some row sees those from the first up to the fourth. Those from the second to the third need no mask."""
        (soonest, least), (latest, most) = self.reach(self.first), self.reach(self.first + self.BM - 1)
        begin, inner, clear, end = 0, 0, max(least, 0) // self.BN, rd.cdiv(max(most, 0), self.BN)
        if self.batch.left is not None:
            begin, inner = clamp(soonest // self.BN, 0, end), clamp(rd.cdiv(latest, self.BN), 0, end)
            clear = max(clear, inner)
        if self.group is None:
            return begin, inner, clear, end
        share = rd.cdiv(end - begin, self.part[1])
        low = min(begin + share * self.part[0], end)
        high = min(low + share, end)
        return low, clamp(inner, low, high), clamp(clear, low, high), high

    def width(self, x: Any) -> int:
        """Heads are padded with zeros to what the matrix unit reads quickly."""
        return int(rd.cdiv(int(x.shape[-1]), 32)) * 32

    def _tokens(self, group: int) -> tuple[Any, ...]:
        if self.batch.offsets is None:
            return self.b, rd.span(self.first, self.BM)
        return (rd.span(max(self.start * group + self.first, 0), self.BM, (self.start + self.Lq) * group),)

    def queries(self, q: Any) -> Any:
        if (self.group or 1) == 1:
            return q[*self._tokens(1), self.heads(), : self.width(q)]
        tokens = self.token(self.rows())
        at = (self.b, tokens) if self.batch.offsets is None else (self.start + tokens,)
        return q[*at, self.heads(), rd.arange(self.width(q))]

    def keys(self, x: Any, n: Any, clipped: bool = False) -> Any:
        """Tile n of the keys or the values. What follows a sequence may be anything; if `clipped`, it reads as 0."""
        batch, key = self.batch, max(n, 0) * self.BN if clipped and self.ends_early() else n * self.BN
        if batch.key_offsets is None:
            *outer, start = page_of(x, batch.pages, self.b, key)
        else:
            outer, start = [], self.key_start + key
        stop = start + self.Lk - key if clipped and self.ends_early() else None
        return x[*outer, rd.span(start, self.BN, stop), self.key_head, : self.width(x)]

    def ends_early(self) -> bool:
        return self.batch.key_offsets is not None or self.batch.lengths is not None

    def of_rows(self, lse: Any) -> Any:
        *outer, rows = self._tokens(1)
        return lse[*outer, self.index[1], rows]

    def store(self, out: Any, tile: Any, lse: Any = None, log_total: Any = None) -> None:
        *outer, rows = self._tokens(self.group or 1)
        out[*outer, rows, self.index[1], : tile.shape[1]] = tile
        if lse is not None:
            lse[*outer, self.index[1], rows] = log_total


def _is_spare(offsets: Any, b: Any) -> Any:
    return b == offsets.shape[0] - 1


def _sequence_of(tile: Any, offsets: Any, group: int, BM: int) -> Any:
    """The sequence that has this tile, found by bisection."""
    count, b = offsets.shape[0], rd.zeros((), rd.int32)
    for bit in range(int(rd.log2(count) + 0.01), -1, -1):
        later = b + (1 << bit)
        b = rd.where((later < count) & (offsets[later] * group // BM + later <= tile), later, b)
    return b


def _part(offsets: Any, b: Any, size: Any) -> tuple[Any, Any]:
    """A start and a length that stay in the array, whatever the offsets."""
    start = clamp(offsets[b], 0, size)
    end = rd.where(_is_spare(offsets, b), size, offsets[b + 1])
    return start, clamp(end, start, size) - start


def item_at(
    b: Any, h: Any, i: Any, q: Any, k: Any, out: Any, batch: Batch, causal: bool, group: int | None, BM: int, BN: int
) -> Item:
    """With a `group`, the heads of `out` are the key heads, each with the parts into which its keys are split."""
    rows = group or 1
    if batch.offsets is None:
        index, first, start, Lq = (b, h, i), i * BM, 0, q.shape[1]
    else:
        index = b, h, items(q, out, batch, group, BM)[2] - 1 - i  # a sequence's last tiles are its longest
        b = _sequence_of(index[2], batch.offsets, rows, BM)
        start, Lq = _part(batch.offsets, b, q.shape[0])
        first = max(index[2] - b - start * rows // BM, 0) * BM
    if batch.key_offsets is None:
        key_start, Lk = 0, capacity(k, batch.pages)
        Lk = Lk if batch.lengths is None else clamp(batch.lengths[b], 0, Lk)
    else:
        key_start, Lk = _part(batch.key_offsets, b, k.shape[0])
    if batch.offsets is not None:  # an unused tile and the spare rows see no keys
        Lk = rd.where((first >= Lq * rows) | _is_spare(batch.offsets, b), 0, Lk)
    sharers = out.shape[-2] // k.shape[-2]
    batch = batch._replace(right=0) if causal else batch
    return Item(batch, index, b, h // sharers, first, start, key_start, Lq, Lk, group, (h % sharers, sharers), BM, BN)
