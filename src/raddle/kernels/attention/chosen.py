"""Attention in which each query sees only a list of keys, or of blocks of keys, that were chosen for it.

A work item has a group of heads of one token, since no two tokens need have the same keys. Its tiles of keys are those
of the list: tile n has the keys from place n * BN on, with the blocks spelled out.
"""

from dataclasses import dataclass
from typing import ClassVar

import raddle as rd
from raddle.kernels.attention.block_mask import BlockMask
from raddle.kernels.attention.forward import attend
from raddle.kernels.attention.grid import head_extent, heads_at, keys_of, queries_of
from raddle.kernels.attention.item import Batch, Item, ItemIndex, KeyTiles, is_spare, padded_width
from raddle.kernels.attention.pages import load_each
from raddle.kernels.attention.scores import Mods, Terms
from raddle.kernels.indices import narrowed
from raddle.kernels.packed import place_of
from raddle.kernels.types import DType, Span


@dataclass(kw_only=True)
class ChosenItem(Item):
    """An item whose rows are heads of one token, and whose keys come from that token's list."""

    chosen: rd.Array
    place: tuple[rd.Scalar, ...]  # of the list in that array
    block: int  # the keys that an entry stands for

    masks_every_tile: ClassVar[bool] = True

    def row_stop(self) -> rd.Scalar:
        """The first row of the next token."""
        return rd.minimum(self.first + self.rows_per_token, super().row_stop())

    def _place(self, rows_per_token: int) -> tuple[list[rd.Scalar], Span]:
        """Where its rows lie in an array: the index of the batch, unless the array is packed, and their span."""
        before = self.start * rows_per_token
        rows = rd.span(max(before + self.first, 0), self.BM, stop=before + self.row_stop())
        return [self.b] if self.batch.offsets is None else [], rows

    def key_tiles(self) -> KeyTiles:
        """The tiles of the list, within the item's part. All of them need the mask."""
        end = rd.where(self.Lk > 0, rd.cdiv(self.chosen.shape[-1] * self.block, self.BN), 0)
        return self.own_part(KeyTiles(0, 0, 0, end))

    def _key_at(self, place: rd.Scalar) -> rd.Scalar:
        """The key at this place in the list, or at each of these. Where there is none, it is past the last key."""
        number = place // self.block
        entry, blocks = narrowed(self.chosen[*self.place, number]), rd.cdiv(self.Lk, self.block)
        is_real = (number < self.chosen.shape[-1]) & (entry >= 0) & (entry < blocks)
        return rd.where(is_real, entry, blocks) * self.block + place % self.block

    @property
    def _has_whole_tiles(self) -> bool:
        """Whether each tile of the list is one of the sequence's own tiles, which the copy engine can load."""
        return self.block % self.BN == 0

    def key_numbers(self, n: rd.Scalar) -> rd.Tile:
        """The number of each key of tile n, within the sequence."""
        if self._has_whole_tiles:
            return self._key_at(n * self.BN) + rd.arange(self.BN)
        return self._key_at(n * self.BN + rd.arange(self.BN))

    def distances(self, n: rd.Scalar) -> rd.Tile:
        """How far each key of tile n is from the token's own key, in fp32."""
        return abs(self.token(self.first) + self.Lk - self.Lq - self.key_numbers(n)).astype(rd.float32)[None, :]

    def _is_seen(self, keys: rd.Tile) -> rd.Tile:
        """Whether the token's window holds each of these keys."""
        start, stop = self.reach(self.first)
        return keys < stop if self.batch.left is None else (keys >= start) & (keys < stop)

    def sees(self, n: rd.Scalar) -> rd.Tile:
        """Whether the token's window holds each key of tile n."""
        return self._is_seen(self.key_numbers(n))[None, :]

    def keys(self, x: rd.Array, n: rd.Scalar, clipped: bool = False) -> rd.Tile:
        """Loads tile n of the keys or the values. If `clipped`, those that may hold anything read as 0."""
        if self._has_whole_tiles:
            key = self._key_at(n * self.BN)
            soonest, _ = self.reach(self.first)
            return super().keys(
                x, rd.where(key + self.BN > soonest, key // self.BN, rd.cdiv(self.Lk, self.BN)), clipped
            )
        keys = self.key_numbers(n)
        if self.batch.key_offsets is None:
            return load_each(x, self.batch.pages, self.b, self.key_head, keys, self._is_seen(keys), padded_width(x))
        rows = rd.where(self._is_seen(keys), self.key_start + keys, -1)
        return x[rows[:, None], self.key_head, rd.arange(padded_width(x))]


@rd.kernel
def attention_to_chosen(
    q: rd.Array, k: rd.Array, v: rd.Array, out: rd.Array, lse: rd.Array | None, scale: rd.Scalar,
    batch: Batch[rd.Array], terms: Terms[rd.Array], chosen: rd.Array,
    *, causal: bool, positive: bool = True, mods: Mods = Mods(), group: int, split: bool, block: int = 1,
    weights: DType | None = None, latent: bool = False, run: int | None = None, BM: int = 64, BN: int = 64,
) -> None:  # fmt: skip
    """Does what `attention` does, on the keys that are `chosen`.

    That is [batch, queries, key heads, entries], with no batch if the queries are packed. An entry is the number of a
    `block` of so many keys. One that is negative, or is past the sequence's end, stands for none.
    """
    batches = q.shape[0] if batch.offsets is None else 1
    for b, i, h in rd.parallel(batches, q.shape[-3], head_extent(out, group, split)):
        head, key_head, part = heads_at(h, q, k, out, group, split)
        place = (b, i, key_head) if batch.offsets is None else (i, key_head)
        sequence = b if batch.offsets is None else place_of(batch.offsets, i)[0]
        start, Lq = queries_of(sequence, q, batch)
        key_start, Lk = keys_of(sequence, k, batch)
        if batch.offsets is not None:
            Lk = rd.where(is_spare(batch.offsets, sequence), 0, Lk)
        item = ChosenItem(
            batch=batch._replace(right=0) if causal else batch, index=ItemIndex(b, h, i), b=sequence, head=head,
            key_head=key_head, first=max(i - start, 0) * group, start=start, key_start=key_start, Lq=Lq, Lk=Lk,
            group=group, part=part, BM=BM, BN=BN, run=run, chosen=chosen, place=place, block=block,
        )  # fmt: skip
        result, log_total = attend(item, q, k, v, scale, terms, BlockMask(), positive, mods, weights, latent)
        item.store(out, result, lse, log_total)
