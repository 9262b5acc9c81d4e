"""Attention for few queries, balanced by work: each work item takes an equal share of the whole batch's tiles of keys.

A *unit* is one tile of a sequence's queries, with all the keys that they see. Think of the units as laid end to end,
each as long as it has steps. That line is cut into equal shares, wherever the cuts fall:

    units     | 0 |         1         | 2 | 3 |
    shares    |    0    |    1    |    2      |

The lengths are read on the GPU, so the balance holds in a CUDA graph too. A unit that lies within one share is stored
at once. One that is cut leaves a result for each piece, and `join_pieces` puts those together. A share has at most two
such pieces: one that goes on from the share before, and one that starts a unit and is cut at the share's end.
"""

from math import inf
from typing import Generic, NamedTuple

import raddle as rd
from raddle.kernels.attention.block_mask import BlockMask
from raddle.kernels.attention.forward import attend
from raddle.kernels.attention.grid import heads_at, keys_of, queries_of
from raddle.kernels.attention.item import Batch, Item, ItemIndex, Piece, clamp, is_spare
from raddle.kernels.attention.scores import Mods, Terms
from raddle.kernels.types import ArrayT, DType

OVERHEAD = 2  # steps that a unit is reckoned to take, beside one for each tile of keys
_LEAST_SHARE = 4  # steps, below which a cut does not pay
_AT_ONCE = 128  # sequences whose lengths are added up in one step


class Pieces(NamedTuple, Generic[ArrayT]):
    """What the shares leave of the units that are cut. The first index is 1 for a piece that starts its unit."""

    results: ArrayT  # [2, shares, groups, BM, dim]
    lses: ArrayT  # [2, shares, groups, BM]
    cuts: ArrayT  # [shares, groups, 3]: a `Cut` for each


class Cut(NamedTuple):
    """The unit that starts in a share and goes on past its end."""

    further: rd.Scalar  # how many more shares have a piece of it; 0 if there is no such unit
    b: rd.Scalar  # its sequence
    first: rd.Scalar  # and its first row there


class Work(NamedTuple):
    """What a sequence has to do. For a vector of sequences, the fields are vectors."""

    start: rd.Scalar
    Lq: rd.Scalar
    key_start: rd.Scalar
    Lk: rd.Scalar
    units: rd.Scalar
    steps: rd.Scalar  # of each unit


@rd.kernel
def attention_in_shares(
    q: rd.Array, k: rd.Array, v: rd.Array, out: rd.Array, lse: rd.Array | None, scale: rd.Scalar,
    batch: Batch[rd.Array], terms: Terms[rd.Array], pieces: Pieces[rd.Array],
    *, causal: bool, positive: bool = True, mods: Mods = Mods(), group: int, weights: DType | None = None,
    latent: bool = False, few: int | None = None, run: int | None = None, BM: int = 64, BN: int = 64,
) -> None:  # fmt: skip
    """Does what `attention` does, but for the units that are cut. Sequences of more than `few` queries are left out.

    Each `group` of heads has the same shares, so the items that run together read the same tokens.
    """
    shares, groups, _ = pieces.cuts.shape
    sequences = q.shape[0] if batch.offsets is None else batch.offsets.shape[0]  # with the spare rows
    window = batch._replace(right=0) if causal else batch

    def work_of(b: rd.Scalar) -> Work:
        start, Lq = queries_of(b, q, batch)
        key_start, Lk = keys_of(b, k, batch)
        if batch.offsets is not None:
            Lk = rd.where(is_spare(batch.offsets, b), 0, Lk)
        is_ours = b < sequences if few is None else (b < sequences) & (Lq <= few)
        behind = 0 if batch.left is None else rd.maximum(Lk - Lq - batch.left, 0) // BN  # tiles that no window reaches
        units = rd.where(is_ours, rd.cdiv(Lq * group, BM), 0)
        return Work(start, Lq, key_start, Lk, units, steps=rd.cdiv(Lk, BN) - behind + OVERHEAD)

    def lengths_from(b: rd.Scalar) -> rd.Tile:
        work = work_of(b + rd.arange(_AT_ONCE))
        return work.units * work.steps

    for share, g in rd.parallel(shares, groups):
        # Where the share lies on the line.
        line = rd.zeros(_AT_ONCE, rd.int32)
        for b in range(0, sequences, _AT_ONCE):
            line += lengths_from(b)
        size = max(rd.cdiv(line.sum(), shares), _LEAST_SHARE)
        low = share * size

        # The sequences that reach into it, and where the first of them starts.
        begin, end, at, passed = [rd.zeros((), rd.int32)] * 4
        for b in range(0, sequences, _AT_ONCE):
            lengths = lengths_from(b)
            ends = passed + lengths.cumsum()
            begin += (ends <= low).sum()
            end += (ends - lengths < low + size).sum()
            at += rd.where(ends <= low, lengths, 0).sum()
            passed += lengths.sum()

        head, key_head, _ = heads_at(g, q, k, out, group, split=False)
        further, cut_b, cut_first = [rd.zeros((), rd.int32)] * 3
        for b in range(begin, min(end, sequences)):
            start, Lq, key_start, Lk, units, steps = work_of(b)
            for unit in range(max(low - at, 0) // steps, clamp(rd.cdiv(low + size - at, steps), 0, units)):
                since = low - at - unit * steps  # the unit's steps before the share, or less than 0
                is_first, is_last = since <= 0, since + size >= steps
                item = Item(
                    batch=window, index=ItemIndex(b, g, unit), b=b, head=head, key_head=key_head, first=unit * BM,
                    start=start, key_start=key_start, Lq=Lq, Lk=Lk, group=group,
                    part=Piece(since - OVERHEAD, since + size - OVERHEAD, is_first), BM=BM, BN=BN, run=run,
                )  # fmt: skip
                result, log_total = attend(item, q, k, v, scale, terms, BlockMask(), positive, mods, weights, latent)
                if is_first and is_last:
                    item.store(out, result, lse, log_total)
                else:
                    slot = rd.where(is_first, 1, 0), share, g, rd.span(0, BM, stop=item.row_stop() - item.first)
                    pieces.results[*slot, : item.width(v)] = result
                    pieces.lses[*slot] = log_total
                further = rd.where(is_first & (since + size < steps), rd.cdiv(steps - since, size) - 1, 0)
                cut_b, cut_first = b, item.first
            at += units * steps
        for field, value in enumerate(Cut(further, cut_b, cut_first)):
            pieces.cuts[share, g, field] = value


@rd.kernel
def join_pieces(
    pieces: Pieces[rd.Array], out: rd.Array, lse: rd.Array | None, offsets: rd.Array | None, lanes: rd.Scalar,
    *, group: int, BP: int,
) -> None:  # fmt: skip
    """Sets the rows of `out` and `lse` whose units were cut. So many `lanes` share a unit's rows.

    A row is the mean of its pieces' results, weighted by their sums of weights. It takes BP pieces at a time.
    """
    _, shares, groups, BM, width = pieces.results.shape
    for share, g, lane in rd.parallel(shares, groups, lanes):
        further, b, first = Cut(*[pieces.cuts[share, g, field] for field in (0, 1, 2)])
        start, Lq = queries_of(b, out, Batch(offsets))
        outer = [b] if offsets is None else []
        for row in range(lane, rd.where(further > 0, min(Lq * group - first, BM), 0), lanes):
            top, total, acc = rd.full(1, -inf), rd.zeros(1), rd.zeros(int(width))
            for done in range(0, further + 1, BP):
                numbers = done + rd.arange(BP)
                starts, owners = rd.where(numbers == 0, 1, 0), rd.where(numbers <= further, share + numbers, -1)
                each = rd.where(numbers <= further, pieces.lses[starts, owners, g, row], -inf)
                results = pieces.results[starts[:, None], owners[:, None], g, row, rd.arange(int(width))]

                new = rd.maximum(top, each.max(keepdims=True))
                base = rd.where(new == -inf, 0.0, new)
                weights, shrink = rd.exp(each - base), rd.exp(top - base)
                top, total = new, total * shrink + weights.sum(keepdims=True)
                acc = acc * shrink + (results * weights[:, None]).sum(axis=0)

            token, head = start + (first + row) // group, g * group + (first + row) % group
            out[*outer, token, head, :] = acc * rd.where(total > 0, 1 / total, 0.0)
            if lse is not None:
                lse[*outer, head, rd.span(token, 1)] = top + rd.log(total)
