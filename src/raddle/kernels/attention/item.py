"""A work item: a tile of one sequence's queries, and where the keys that they see are.

The spare rows of a packed batch, which follow its last sequence, count as one more sequence. It has no keys.
"""

from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeAlias

import raddle as rd
from raddle.kernels.attention.pages import KeyRange, load_runs, page_of
from raddle.kernels.types import ArrayT, Span

HEAD_STEP = 32  # heads are padded with zeros to a multiple of this, which the matrix unit reads quickly

Rows: TypeAlias = rd.Scalar  # a number for one row, or a column with one for each


class Batch(NamedTuple, Generic[ArrayT]):
    """Where each sequence's queries and keys lie, and which of those keys a query sees. Each may be None."""

    offsets: ArrayT | None = None  # [sequences + 1]: where each starts, if the queries are packed
    key_offsets: ArrayT | None = None  # the same for packed keys
    lengths: ArrayT | None = None  # [sequences]: the keys that each has in a cache
    pages: ArrayT | None = None  # [sequences, pages of each]
    left: int | None = None  # how many keys a query sees before its own
    right: int | None = None  # and after
    kinds: ArrayT | None = None  # [sequences + 1]: a number for each, if several launches share them out

    def keys_behind(self, Lq: rd.Scalar, Lk: rd.Scalar) -> rd.Scalar:
        """How many of a sequence's first keys lie behind the windows of all its queries."""
        return 0 if self.left is None else rd.maximum(Lk - Lq - self.left, 0)

    def mirrored(self) -> "Batch[ArrayT]":
        """The batch with queries and keys swapped, as if each key attended to the queries that see it."""
        return Batch(self.key_offsets, self.offsets, left=self.right, right=self.left)


class ItemIndex(NamedTuple):
    """A work item's place among the others. Packed sequences all lie in batch 0, and their tiles are counted on."""

    batch: rd.Scalar
    head: rd.Scalar
    tile: rd.Scalar


class KeyTiles(NamedTuple):
    """The tiles of keys that an item visits: from `begin` up to `end`. From `inner` up to `clear`, all rows see all."""

    begin: rd.Scalar
    inner: rd.Scalar
    clear: rd.Scalar
    end: rd.Scalar


class Part(NamedTuple):
    """One of the equal parts into which an item's keys are split."""

    number: rd.Scalar
    of: rd.Scalar
    column: rd.Scalar  # of the results, which has a group's parts side by side
    least_tiles: int = 0  # fewer are split as if there were so many, which leaves the last parts empty

    @property
    def is_first(self) -> rd.Scalar:
        """Whether it is the one that has what must be counted just once."""
        return self.number == 0

    def within(self, begin: rd.Scalar, end: rd.Scalar) -> tuple[rd.Scalar, rd.Scalar]:
        """Where its own tiles begin and end, among all those of the item."""
        share = rd.cdiv(max(end - begin, self.least_tiles) if self.least_tiles else end - begin, self.of)
        low = min(begin + share * self.number, end)
        return low, min(low + share, end)


class Piece(NamedTuple):
    """A part of any length: the tiles from `low` up to `high`, counted from the item's first. It acts as a `Part`."""

    low: rd.Scalar
    high: rd.Scalar
    is_first: rd.Scalar

    def within(self, begin: rd.Scalar, end: rd.Scalar) -> tuple[rd.Scalar, rd.Scalar]:
        """Where its own tiles begin and end, among all those of the item."""
        return clamp(begin + self.low, begin, end), clamp(begin + self.high, begin, end)


class ScoreIndices(NamedTuple):
    """The indices of a tile of scores, which broadcast to its shape."""

    sequence: rd.Scalar
    head: rd.Tile
    query: rd.Tile
    key: rd.Tile


def clamp(x: rd.Scalar, least: rd.Scalar, most: rd.Scalar) -> rd.Scalar:
    """The number nearest to x from `least` to `most`."""
    return rd.maximum(rd.minimum(x, most), least)


def padded_width(x: rd.Array) -> int:
    """The columns of a tile that holds one of this array's heads."""
    return rd.cdiv(int(x.shape[-1]), HEAD_STEP) * HEAD_STEP


def _or_all(channels: Span | None, x: rd.Array) -> Span | slice:
    """These channels of the array's heads, or by default all."""
    return slice(padded_width(x)) if channels is None else channels


def is_spare(offsets: rd.Array, b: rd.Scalar) -> rd.Scalar:
    """Whether b is the number that stands for the spare rows."""
    return b == offsets.shape[0] - 1


@dataclass
class Item:
    """BM rows of one sequence. A row is a query of one head.

    Without a `group`, the rows are neighbouring tokens of one head. With one, each token has a row for each of so many
    neighbouring heads, which share a key head. Such an item may see only a `part` of the keys.
    """

    batch: Batch[rd.Array]
    index: ItemIndex
    b: rd.Scalar  # the sequence
    head: rd.Scalar  # the query head, or the first of the group
    key_head: rd.Scalar
    first: rd.Scalar  # its first row, within the sequence
    start: rd.Scalar  # of the sequence's queries in a packed array
    key_start: rd.Scalar  # and of its keys
    Lq: rd.Scalar  # how many queries the sequence has
    Lk: rd.Scalar  # and how many keys
    group: int | None
    part: Part | Piece | None
    BM: int
    BN: int
    run: int | None = None  # if a tile of keys spans pages, how many of its keys lie together

    masks_every_tile: ClassVar[bool] = False

    def mirrored(self, n: rd.Scalar, key_head: rd.Scalar) -> "Item":
        """The real item for tile n of the queries, given this item of a mirrored batch, which takes them for keys."""
        return Item(
            batch=self.batch.mirrored(),
            index=self.index,
            b=self.b,
            head=self.index.head,
            key_head=key_head,
            first=n * self.BN,
            start=self.key_start,
            key_start=self.start,
            Lq=self.Lk,
            Lk=self.Lq,
            group=None,
            part=self.part,
            BM=self.BN,
            BN=self.BM,
        )

    # Its rows.

    @property
    def rows_per_token(self) -> int:
        """How many heads of one token lie in the tile."""
        return self.group or 1

    def rows(self) -> rd.Tile:
        """The number of each row within the sequence, as a column."""
        return self.first + rd.arange(self.BM)[:, None]

    def row_stop(self) -> rd.Scalar:
        """The first row that is not its to store, though its tile may end before that."""
        return self.Lq * self.rows_per_token

    def token(self, row: Rows) -> Rows:
        """The token of this row, or of each of these."""
        return row // self.rows_per_token if self.rows_per_token > 1 else row

    def heads(self) -> rd.Tile:
        """The query head: a scalar, or a column with one for each row."""
        return self.head + self.rows() % self.rows_per_token if self.rows_per_token > 1 else self.head

    def indices(self, n: rd.Scalar) -> ScoreIndices:
        """The indices of the scores with tile n of the keys.

        All behave as numpy's integers do, and not as Python's, so that a mod may write `~(h == 0)`.
        """
        b = self.b.astype(rd.int32)
        h = self.heads().astype(rd.int32)
        return ScoreIndices(b, h, self.token(self.rows()), self.key_numbers(n)[None, :])

    def key_numbers(self, n: rd.Scalar) -> rd.Tile:
        """The number of each key of tile n, within the sequence."""
        return n * self.BN + rd.arange(self.BN)

    def distances(self, n: rd.Scalar) -> rd.Tile:
        """How far each key of tile n is from each row's own key, in fp32."""
        own = self.token(self.rows()) + (self.Lk - self.Lq - n * self.BN)  # counted from the tile's first key
        return abs(own.astype(rd.float32) - rd.arange(self.BN).astype(rd.float32))

    def unless_spare(self, x: rd.Tile, otherwise: rd.Scalar = 0.0) -> rd.Tile:
        """`x` if the item's rows belong to a sequence, and `otherwise` if they are spare."""
        if self.batch.offsets is None:
            return x
        return rd.where(is_spare(self.batch.offsets, self.b), otherwise, x)

    def factor(self, scale: rd.Array | float | None) -> rd.Scalar:
        """The item's factor, from a scale that is None, a number, or an array of [sequences, key heads]."""
        if isinstance(scale, rd.Array):
            return scale[self.b, self.key_head]
        return 1.0 if scale is None else scale

    # The keys that they see.

    def reach(self, row: Rows) -> tuple[Rows, Rows]:
        """The first key that a row sees, and the first after it that the row does not see."""
        own = self.token(row) + self.Lk - self.Lq  # the last query's own key is the last key
        return self._first_seen(own), self._first_unseen(own)

    def _first_seen(self, own: Rows) -> Rows:
        """The start of the window around a query's own key. It may be below 0."""
        left = self.batch.left
        return 0 if left is None else own - left

    def _first_unseen(self, own: Rows) -> Rows:
        """The end of the window around a query's own key."""
        right = self.batch.right
        return self.Lk if right is None else rd.minimum(own + right + 1, self.Lk)

    def sees(self, n: rd.Scalar) -> rd.Tile:
        """Whether each row's window holds each key of tile n."""
        start, stop = self.reach(self.rows())
        columns = rd.arange(self.BN)[None, :]
        before = columns < stop - n * self.BN
        if self.batch.left is None:
            return before
        return before & (columns >= start - n * self.BN)

    def key_tiles(self) -> KeyTiles:
        """The tiles of keys that some row's window reaches, within the item's part."""
        soonest, least = self.reach(self.first)  # the first row's window starts and ends first
        latest, most = self.reach(self.first + self.BM - 1)
        clear = max(least, 0) // self.BN
        end = rd.cdiv(max(most, 0), self.BN)
        if self.batch.left is None:
            begin, inner = 0, 0
        else:
            begin = clamp(soonest // self.BN, 0, end)
            inner = clamp(rd.cdiv(latest, self.BN), 0, end)
            clear = max(clear, inner)
        return self.own_part(KeyTiles(begin, inner, clear, end))

    def own_part(self, tiles: KeyTiles) -> KeyTiles:
        """Those of the tiles that fall to this item."""
        if self.part is None:
            return tiles
        low, high = self.part.within(tiles.begin, tiles.end)
        return KeyTiles(low, clamp(tiles.inner, low, high), clamp(tiles.clear, low, high), high)

    # Loads and stores.

    def _place(self, rows_per_token: int) -> tuple[list[rd.Scalar], Span]:
        """Where its rows lie in an array: the index of the batch, unless the array is packed, and their span."""
        if self.batch.offsets is None:
            return [self.b], rd.span(self.first, self.BM)
        return [], rd.span(
            start=max(self.start * rows_per_token + self.first, 0),
            size=self.BM,
            stop=self.start * rows_per_token + self.row_stop(),
        )

    def queries(self, q: rd.Array, channels: Span | None = None) -> rd.Tile:
        """Loads its rows of the queries, or of any array that is laid out as they are.

        An item with no group may load only some `channels`.
        """
        if self.rows_per_token == 1:
            outer, rows = self._place(1)
            return q[*outer, rows, self.heads(), _or_all(channels, q)]
        tokens = self.token(self.rows())
        at = (self.b, tokens) if self.batch.offsets is None else (self.start + tokens,)
        return q[*at, self.heads(), rd.arange(padded_width(q))]

    def keys(self, x: rd.Array, n: rd.Scalar, clipped: bool = False) -> rd.Tile:
        """Loads tile n of the keys or the values.

        What follows a sequence's last key may be anything, even NaN. If `clipped`, it reads as 0.
        """
        batch = self.batch
        if self.run is not None and batch.pages is not None:
            soonest = None if batch.left is None else self.reach(0)[0]  # pages behind every window may be anything too
            wanted = KeyRange(soonest, self.Lk) if clipped else None
            shape = self.BN, padded_width(x)
            return load_runs(x, batch.pages, self.b, self.key_head, n, wanted=wanted, shape=shape, run=self.run)
        return self.adjacent_keys(x, n, clipped)

    def adjacent_keys(self, x: rd.Array, n: rd.Scalar, clipped: bool, channels: Span | None = None) -> rd.Tile:
        """Does the work of `keys` for a tile that spans no pages. It may load only some `channels`."""
        batch = self.batch
        may_end_early = batch.key_offsets is not None or batch.lengths is not None
        needs_stop = clipped and may_end_early
        key = max(n, 0) * self.BN if needs_stop else n * self.BN  # the copy engine clips no span that starts below 0
        if batch.key_offsets is None:
            *outer, start = page_of(x, batch.pages, self.b, key)
        else:
            outer, start = [], self.key_start + key
        stop = start + self.Lk - key if needs_stop else None
        return x[*outer, rd.span(start, self.BN, stop), self.key_head, _or_all(channels, x)]

    def row_values(self, lse: rd.Array) -> rd.Tile:
        """Loads a number for each row, from an array that is laid out as the log-sum-exps are."""
        outer, rows = self._place(1)
        return lse[*outer, self.index.head, rows]

    def store(
        self, out: rd.Array, tile: rd.Tile, lse: rd.Array | None = None, log_total: rd.Tile | float = 0.0
    ) -> None:
        """Stores its rows of `out`, and their `log_total` too if there is an `lse`.

        The results of a `Part` stay rows, with a column of `out` for each part. Any others go to their own heads.
        """
        if self.rows_per_token > 1 and not isinstance(self.part, Part):
            self._store_by_head(out, tile, lse, log_total)
            return
        outer, rows = self._place(self.rows_per_token)
        column = self.part.column if isinstance(self.part, Part) else self.index.head
        out[*outer, rows, column, : tile.shape[1]] = tile
        if lse is not None:
            lse[*outer, column, rows] = log_total

    def _store_by_head(self, out: rd.Array, tile: rd.Tile, lse: rd.Array | None, log_total: rd.Tile | float) -> None:
        """Stores each row of a group at its token and its head."""
        outer = [self.b] if self.batch.offsets is None else []
        rows = self.first + rd.arange(self.BM)
        tokens = rd.where(rows < self.row_stop(), self.start + self.token(rows), -1)
        heads = self.head + rows % self.rows_per_token
        out[*outer, tokens[:, None], heads[:, None], rd.arange(tile.shape[1])] = tile
        if lse is not None:
            lse[*outer, heads, tokens] = log_total
