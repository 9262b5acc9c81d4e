"""Packed copies of keys and values that are slow to read where they are, for the sequences that read them often.

Every tile of queries reads its keys anew. If they are of 8 bits it must widen them each time, and if their pages are
tiny it must gather them row by row. A copy does that once.

`plan_copies` picks the sequences and says where each one's copy starts, and `copy_keys` makes the copies. A sequence is
picked if it has enough queries, and if there is still room. Keys that lie behind all its windows are left out, which
changes nothing: a query finds its own key by counting from the last.
"""

from typing import Generic, NamedTuple

import raddle as rd
from raddle.kernels.attention.grid import keys_of, queries_of, sequence_of
from raddle.kernels.attention.item import Batch, padded_width
from raddle.kernels.attention.pages import load_each
from raddle.kernels.types import ArrayT

_AT_ONCE = 128  # sequences that are planned in one step


class Copies(NamedTuple, Generic[ArrayT]):
    """The copies, and whose they are."""

    k: ArrayT  # [room, key heads, dim]
    v: ArrayT
    offsets: ArrayT  # [sequences + 1]: where each starts
    is_copied: ArrayT  # [sequences + 1]: 1 or 0. The last is for the spare rows of a packed batch


def _seen_keys(b: rd.Scalar, q: rd.Array, k: rd.Array, batch: Batch[rd.Array]) -> tuple[rd.Scalar, rd.Scalar]:
    """The first key that a query of sequence b sees, and how many there are from that one on."""
    (_, Lq), (key_start, Lk) = queries_of(b, q, batch), keys_of(b, k, batch)
    behind = batch.keys_behind(Lq, Lk)
    return key_start + behind, Lk - behind


@rd.kernel
def plan_copies(q: rd.Array, k: rd.Array, batch: Batch[rd.Array], copies: Copies[rd.Array], *, least: int) -> None:
    """Sets the `offsets` and `is_copied`, for the sequences that have at `least` so many queries."""
    room, sequences = copies.k.shape[0], copies.offsets.shape[0] - 1
    for _ in rd.parallel(1):
        passed, used = [rd.zeros((), rd.int32)] * 2
        for first in range(0, sequences + 1, _AT_ONCE):
            b = first + rd.arange(_AT_ONCE)
            (_, Lq), (_, keys) = queries_of(b, q, batch), _seen_keys(b, q, k, batch)
            is_wanted = (b < sequences) & (Lq >= least) & (keys <= room)
            wanted = rd.where(is_wanted, keys, 0)
            is_copied = is_wanted & (passed + wanted.cumsum() <= room)
            lengths = rd.where(is_copied, keys, 0)
            copies.offsets[rd.span(first, _AT_ONCE)] = used + lengths.cumsum() - lengths
            copies.is_copied[rd.span(first, _AT_ONCE)] = is_copied.astype(rd.int32)
            passed += wanted.sum()
            used += lengths.sum()


@rd.kernel
def copy_keys(
    q: rd.Array, k: rd.Array, v: rd.Array, batch: Batch[rd.Array], copies: Copies[rd.Array], workers: rd.Scalar,
    *, BN: int = 64,
) -> None:  # fmt: skip
    """Makes the copies. Only the GPU knows how many tiles there are, so for each head some `workers` take turns."""
    room, heads, _ = copies.k.shape
    sequences = copies.offsets.shape[0] - 1
    for worker, head in rd.parallel(workers, heads):
        for tile in range(worker, copies.offsets[sequences] // BN + sequences, workers):
            b = sequence_of(tile, copies.offsets, room, 1, BN)
            start, stop = copies.offsets[b], copies.offsets[b + 1]
            done = (tile - b - start // BN) * BN
            if start + done < stop:
                first, _ = _seen_keys(b, q, k, batch)
                loaded = [_load(x, batch, b, head, first + done, stop - start - done, BN) for x in (k, v)]
                for copy, rows in zip((copies.k, copies.v), loaded):
                    copy[rd.span(start + done, BN, stop), head, : rows.shape[1]] = rows.astype(copy.dtype)


def _load(
    x: rd.Array, batch: Batch[rd.Array], b: rd.Scalar, head: rd.Scalar, first: rd.Scalar, left: rd.Scalar, BN: int
) -> rd.Tile:
    """Loads BN keys or values of sequence b from the `first` on, where so many are `left`."""
    if batch.key_offsets is not None:
        return x[rd.span(first, BN), head, : padded_width(x)]
    return load_each(x, batch.pages, b, head, first + rd.arange(BN), rd.arange(BN) < left, padded_width(x))
