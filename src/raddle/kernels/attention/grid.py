"""How the queries are cut into work items, and how an item finds its sequence.

The items are counted by batch, head and tile. In a packed batch, each sequence starts a new tile, and so do the spare
rows. Sequence b starts at tile `offsets[b] // BM + b`, which leaves some tiles unused but needs no table.
"""

from typing import Protocol, TypeVar

import raddle as rd
from raddle.kernels.attention.item import Batch, Item, ItemIndex, Part, clamp, is_spare
from raddle.kernels.attention.pages import capacity
from raddle.kernels.indices import narrowed


class Shaped(Protocol):
    """An array, inside a kernel or outside."""

    @property
    def shape(self) -> tuple[int, ...]: ...


ShapedT = TypeVar("ShapedT", bound=Shaped)


def item_extents(
    q: ShapedT, out: ShapedT, batch: Batch[ShapedT], *, group: int | None = None, split: bool = True, BM: int
) -> ItemIndex:
    """How many work items there are along each axis."""
    rows, heads = q.shape[-3] * (group or 1), head_extent(out, group, split)
    if batch.offsets is None:
        return ItemIndex(q.shape[0], heads, rd.cdiv(rows, BM))
    return ItemIndex(1, heads, rows // BM + batch.offsets.shape[0])


def head_extent(out: Shaped, group: int | None, split: bool) -> rd.Scalar:
    """How many items there are for the same tokens: one for each head, each group, or each part of a `split` group."""
    return out.shape[-2] if group is None or split else out.shape[-2] // group


def heads_at(
    h: rd.Scalar, q: rd.Array, k: rd.Array, out: rd.Array, group: int | None, split: bool, least_tiles: int = 0
) -> tuple[rd.Scalar, rd.Scalar, Part | None]:
    """The first query head, the key head and the part of the keys, for place h within the `head_extent`.

    The first parts of all the groups come first, since later ones may be empty.
    """
    if group is None:
        return h, h // (out.shape[-2] // k.shape[-2]), None
    part = None
    if split:
        groups = q.shape[-2] // group
        parts, number = out.shape[-2] // groups, h // groups
        h -= number * groups
        part = Part(number, of=parts, column=h * parts + number, least_tiles=least_tiles)
    return h * group, h * group // (q.shape[-2] // k.shape[-2]), part


def item_at(
    place: tuple[rd.Scalar, rd.Scalar, rd.Scalar],
    q: rd.Array,
    k: rd.Array,
    out: rd.Array,
    batch: Batch[rd.Array],
    *,
    causal: bool = False,
    group: int | None = None,
    split: bool = True,
    BM: int,
    BN: int,
    run: int | None = None,
    least_tiles: int = 0,
) -> Item:
    """The work item at this place among the `item_extents`."""
    b, h, i = place
    rows_per_token = group or 1
    if batch.offsets is None:
        index = ItemIndex(b, h, i)
        first, start, Lq = i * BM, 0, q.shape[1]
    else:
        # A sequence's last tiles have the most work, so they go first.
        index = ItemIndex(b, h, item_extents(q, out, batch, group=group, split=split, BM=BM).tile - 1 - i)
        b = sequence_of(index.tile, batch.offsets, q.shape[0], rows_per_token, BM)
        start, Lq = queries_of(b, q, batch)
        first = max(index.tile - b - start * rows_per_token // BM, 0) * BM

    key_start, Lk = keys_of(b, k, batch)
    if batch.offsets is not None:  # an unused tile and the spare rows see no keys
        Lk = rd.where((first >= Lq * rows_per_token) | is_spare(batch.offsets, b), 0, Lk)

    head, key_head, part = heads_at(h, q, k, out, group, split, least_tiles)
    return Item(
        batch=batch._replace(right=0) if causal else batch,
        index=index,
        b=b,
        head=head,
        key_head=key_head,
        first=first,
        start=start,
        key_start=key_start,
        Lq=Lq,
        Lk=Lk,
        group=group,
        part=part,
        BM=BM,
        BN=BN,
        run=run,
    )


def queries_of(b: rd.Scalar, q: rd.Array, batch: Batch[rd.Array]) -> tuple[rd.Scalar, rd.Scalar]:
    """Where the queries of sequence b start, and how many it has."""
    return (0, q.shape[1]) if batch.offsets is None else _start_and_length(batch.offsets, b, q.shape[0])


def keys_of(b: rd.Scalar, k: rd.Array, batch: Batch[rd.Array]) -> tuple[rd.Scalar, rd.Scalar]:
    """Where the keys of sequence b start, and how many it has."""
    if batch.key_offsets is not None:
        return _start_and_length(batch.key_offsets, b, k.shape[0])
    Lk = capacity(k, batch.pages)
    if batch.lengths is not None:
        Lk = clamp(narrowed(batch.lengths[b]), 0, Lk)
    return 0, Lk


def sequence_of(tile: rd.Scalar, offsets: rd.Array, tokens: rd.Scalar, rows_per_token: int, BM: int) -> rd.Scalar:
    """The packed sequence that has this tile: the last that starts no later. It is found a bit at a time."""
    count = offsets.shape[0]
    b = rd.zeros((), rd.int32)
    for bit in range(_highest_bit(count), -1, -1):
        later = b + (1 << bit)
        b = rd.where(
            (later < count) & (narrowed(offsets[later], tokens) * rows_per_token // BM + later <= tile), later, b
        )
    return b


def _highest_bit(count: rd.Scalar) -> int:
    """At least the place of the highest bit that is set. The margin allows for a logarithm that is a little low."""
    return int(rd.log2(count) + 0.01)


def _start_and_length(offsets: rd.Array, b: rd.Scalar, tokens: rd.Scalar) -> tuple[rd.Scalar, rd.Scalar]:
    """The start and the length of packed sequence b. They stay within the tokens, whatever the offsets hold."""
    start = clamp(narrowed(offsets[b]), 0, tokens)
    end = rd.where(is_spare(offsets, b), tokens, narrowed(offsets[b + 1]))
    return start, clamp(end, start, tokens) - start
