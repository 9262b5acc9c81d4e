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


def item_extents(q: ShapedT, out: ShapedT, batch: Batch[ShapedT], *, group: int | None = None, BM: int) -> ItemIndex:
    """How many work items there are along each axis. They have as many heads as `out` has."""
    rows = q.shape[-3] * (group or 1)
    if batch.offsets is None:
        return ItemIndex(q.shape[0], out.shape[-2], rd.cdiv(rows, BM))
    return ItemIndex(1, out.shape[-2], rows // BM + batch.offsets.shape[0])


def item_at(
    place: tuple[rd.Scalar, rd.Scalar, rd.Scalar],
    q: rd.Array,
    k: rd.Array,
    out: rd.Array,
    batch: Batch[rd.Array],
    *,
    causal: bool = False,
    group: int | None = None,
    BM: int,
    BN: int,
) -> Item:
    """The work item at this place among the `item_extents`.

    Several heads of `out` may share a key head. With a `group`, they are the parts into which its keys are split.
    """
    b, h, i = place
    rows_per_token = group or 1
    if batch.offsets is None:
        index = ItemIndex(b, h, i)
        first, start, Lq = i * BM, 0, q.shape[1]
    else:
        # A sequence's last tiles have the most work, so they go first.
        index = ItemIndex(b, h, item_extents(q, out, batch, group=group, BM=BM).tile - 1 - i)
        b = _sequence_of(index.tile, batch.offsets, q.shape[0], rows_per_token, BM)
        start, Lq = _start_and_length(batch.offsets, b, q.shape[0])
        first = max(index.tile - b - start * rows_per_token // BM, 0) * BM

    key_start, Lk = _keys_of(b, k, batch)
    if batch.offsets is not None:  # an unused tile and the spare rows see no keys
        Lk = rd.where((first >= Lq * rows_per_token) | is_spare(batch.offsets, b), 0, Lk)

    sharers = out.shape[-2] // k.shape[-2]
    return Item(
        batch=batch._replace(right=0) if causal else batch,
        index=index,
        b=b,
        key_head=h // sharers,
        first=first,
        start=start,
        key_start=key_start,
        Lq=Lq,
        Lk=Lk,
        group=group,
        part=Part(h % sharers, of=sharers),
        BM=BM,
        BN=BN,
    )


def _keys_of(b: rd.Scalar, k: rd.Array, batch: Batch[rd.Array]) -> tuple[rd.Scalar, rd.Scalar]:
    """Where the keys of sequence b start, and how many it has."""
    if batch.key_offsets is not None:
        return _start_and_length(batch.key_offsets, b, k.shape[0])
    Lk = capacity(k, batch.pages)
    if batch.lengths is not None:
        Lk = clamp(narrowed(batch.lengths[b]), 0, Lk)
    return 0, Lk


def _sequence_of(tile: rd.Scalar, offsets: rd.Array, tokens: rd.Scalar, rows_per_token: int, BM: int) -> rd.Scalar:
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
