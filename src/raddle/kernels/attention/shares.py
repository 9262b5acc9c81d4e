"""Attention for few queries, balanced by work: each work item takes an equal share of the whole batch's tiles of keys.

A *unit* is one tile of a sequence's queries, with all the keys that they see. Think of the units as laid end to end,
each as long as it has steps. That line is cut into equal shares, wherever the cuts fall:

    units     | 0 |         1         | 2 | 3 |
    shares    |    0    |    1    |    2      |

Three kernels run in turn. `plan_shares` reads the lengths, so the balance holds in a CUDA graph too. Then
`attention_in_shares` stores each unit that lies within one share, and leaves a result for each piece of the others.
`join_pieces` puts those together. A share has at most two such pieces: one that goes on from the share before, and one
that starts a unit and is cut at the share's end.
"""

from math import inf
from typing import Generic, NamedTuple

import raddle as rd
from raddle.kernels.attention.block_mask import BlockMask
from raddle.kernels.attention.forward import attend
from raddle.kernels.attention.grid import heads_at, keys_of, queries_of
from raddle.kernels.attention.item import Batch, Item, ItemIndex, Piece, clamp, is_spare, padded_width
from raddle.kernels.attention.scores import Mods, Terms, reciprocal_or_zero
from raddle.kernels.types import ArrayT, DType

OVERHEAD = 2  # steps that a unit is reckoned to take, beside one for each tile of keys
_LEAST_SHARE = 4  # steps, below which a cut does not pay
AT_ONCE = 128  # sequences whose lengths are added up in one step


class Share(NamedTuple):
    """A row of the plan."""

    size: rd.Scalar  # in steps
    begin: rd.Scalar  # the first sequence that reaches into it
    end: rd.Scalar  # and the first after it that does not
    since: rd.Scalar  # how many steps before the share that first sequence starts

    # The unit that starts in the share and goes on past its end. It is one of the last sequence.
    further: rd.Scalar  # how many more shares have a piece of it; 0 if there is no such unit
    unit: rd.Scalar


class Pieces(NamedTuple, Generic[ArrayT]):
    """What the shares leave of the units that are cut. The first index is 1 for a piece that starts its unit."""

    results: ArrayT  # [2, shares, groups, BM, dim]
    lses: ArrayT  # [2, shares, groups, BM]


class Work(NamedTuple):
    """What a sequence has to do. For a vector of sequences, the fields are vectors."""

    start: rd.Scalar
    Lq: rd.Scalar
    key_start: rd.Scalar
    Lk: rd.Scalar
    units: rd.Scalar
    steps: rd.Scalar  # of each unit


def count_sequences(q: rd.Array, batch: Batch[rd.Array]) -> rd.Scalar:
    """How many sequences there are, with the spare rows of a packed batch."""
    return q.shape[0] if batch.offsets is None else batch.offsets.shape[0]


def work_of(
    b: rd.Scalar, q: rd.Array, k: rd.Array, batch: Batch[rd.Array], group: int, few: int | None, BM: int, BN: int
) -> Work:
    """The work of sequence b, or of each of these. It has no units if it has more than `few` queries."""
    start, Lq = queries_of(b, q, batch)
    key_start, Lk = keys_of(b, k, batch)
    if batch.offsets is not None:
        Lk = rd.where(is_spare(batch.offsets, b), 0, Lk)
    is_real = b < count_sequences(q, batch)
    units = rd.where(is_real if few is None else is_real & (Lq <= few), rd.cdiv(Lq * group, BM), 0)
    behind = batch.keys_behind(Lq, Lk) // BN  # tiles that no window reaches
    return Work(start, Lq, key_start, Lk, units, steps=rd.cdiv(Lk, BN) - behind + OVERHEAD)


def row_at(plan: rd.Array, number: rd.Scalar, fields: tuple[str, ...]) -> list[rd.Scalar]:
    """Loads a row of a plan, which has these fields."""
    return [plan[number, field] for field, _ in enumerate(fields)]


@rd.kernel
def plan_shares(
    q: rd.Array, k: rd.Array, batch: Batch[rd.Array], plan: rd.Array, *, group: int, few: int | None, BM: int, BN: int
) -> None:
    """Fills the `plan`, which has a `Share` in each row. The constants are those of `attention_in_shares`."""
    sequences = count_sequences(q, batch)

    def lengths_from(b: rd.Scalar) -> rd.Tile:
        work = work_of(b + rd.arange(AT_ONCE), q, k, batch, group, few, BM, BN)
        return work.units * work.steps

    for number in rd.parallel(plan.shape[0]):
        line = rd.zeros(AT_ONCE, rd.int32)
        for b in range(0, sequences, AT_ONCE):
            line += lengths_from(b)
        size = max(rd.cdiv(line.sum(), plan.shape[0]), _LEAST_SHARE)
        low, high = number * size, (number + 1) * size

        # Count the sequences that end before the share, and those that start before its end.
        begin, end, first_start, last_start, passed = [rd.zeros((), rd.int32)] * 5
        for b in range(0, sequences, AT_ONCE):
            lengths = lengths_from(b)
            ends = passed + lengths.cumsum()
            has_started = (ends - lengths < high) & (b + rd.arange(AT_ONCE) < sequences)
            begin += (ends <= low).sum()
            end += has_started.sum()
            first_start += rd.where(ends <= low, lengths, 0).sum()
            last_start = max(last_start, rd.where(has_started, ends - lengths, 0).max())
            passed += lengths.sum()

        last = work_of(end - 1, q, k, batch, group, few, BM, BN)
        unit, done = (high - last_start) // last.steps, (high - last_start) % last.steps
        further = rd.where((unit < last.units) & (done > 0) & (done <= size), rd.cdiv(last.steps - done, size), 0)
        for field, value in enumerate(Share(size, begin, end, low - first_start, further, unit)):
            plan[number, field] = value


@rd.kernel
def attention_in_shares(
    q: rd.Array, k: rd.Array, v: rd.Array, out: rd.Array, lse: rd.Array | None, scale: rd.Scalar,
    batch: Batch[rd.Array], terms: Terms[rd.Array], plan: rd.Array, pieces: Pieces[rd.Array],
    *, causal: bool, positive: bool = True, mods: Mods = Mods(), group: int, weights: DType | None = None,
    latent: bool = False, few: int | None = None, run: int | None = None, BM: int = 64, BN: int = 64,
) -> None:  # fmt: skip
    """Does what `attention` does, but for the units that are cut. Sequences of more than `few` queries are left out.

    Each `group` of heads has the same shares, so the items that run together read the same tokens.
    """
    for number, g in rd.parallel(*pieces.lses.shape[1:3]):
        size, begin, end, since, _, _ = row_at(plan, number, Share._fields)
        head, key_head, _ = heads_at(g, q, k, out, group, split=False)
        for b in range(begin, end):
            start, Lq, key_start, Lk, units, steps = work_of(b, q, k, batch, group, few, BM, BN)
            for unit in range(max(since, 0) // steps, clamp(rd.cdiv(since + size, steps), 0, units)):
                low = since - unit * steps  # where the share starts, counted from the unit's start
                item = Item(
                    batch=batch._replace(right=0) if causal else batch, index=ItemIndex(b, g, unit), b=b, head=head,
                    key_head=key_head, first=unit * BM, start=start, key_start=key_start, Lq=Lq, Lk=Lk, group=group,
                    part=Piece(low - OVERHEAD, low + size - OVERHEAD, is_first=low <= 0), BM=BM, BN=BN, run=run,
                )  # fmt: skip
                result, log_total = attend(item, q, k, v, scale, terms, BlockMask(), positive, mods, weights, latent)
                if low <= 0 and low + size >= steps:
                    item.store(out, result, lse, log_total)
                else:
                    slot = rd.where(low <= 0, 1, 0), number, g, rd.span(0, BM, stop=item.row_stop() - item.first)
                    pieces.results[*slot, : padded_width(v)] = result
                    pieces.lses[*slot] = log_total
            since -= units * steps


@rd.kernel
def join_pieces(
    plan: rd.Array, pieces: Pieces[rd.Array], out: rd.Array, lse: rd.Array | None, offsets: rd.Array | None,
    lanes: rd.Scalar, *, group: int, BP: int,
) -> None:  # fmt: skip
    """Sets the rows of `out` and `lse` whose units were cut. So many `lanes` share a unit's rows.

    A row is the mean of its pieces' results, weighted by their sums of weights. It takes BP pieces at a time.
    """
    _, shares, groups, BM, width = pieces.results.shape
    for number, g, lane in rd.parallel(shares, groups, lanes):
        share = Share(*row_at(plan, number, Share._fields))
        b, first = share.end - 1, share.unit * BM
        start, Lq = queries_of(b, out, Batch(offsets))
        outer = [b] if offsets is None else []
        for row in range(lane, rd.where(share.further > 0, min(Lq * group - first, BM), 0), lanes):
            top, total, acc = rd.full(1, -inf), rd.zeros(1), rd.zeros(width)
            for done in range(0, share.further + 1, BP):
                steps = done + rd.arange(BP)
                starts, owners = rd.where(steps == 0, 1, 0), rd.where(steps <= share.further, number + steps, -1)
                each = rd.where(owners >= 0, pieces.lses[starts, owners, g, row], -inf)
                results = pieces.results[starts[:, None], owners[:, None], g, row, rd.arange(width)]

                new = rd.maximum(top, each.max(keepdims=True))
                base = rd.where(new == -inf, 0.0, new)
                weights, shrink = rd.exp(each - base), rd.exp(top - base)
                top, total = new, total * shrink + weights.sum(keepdims=True)
                acc = acc * shrink + (results * weights[:, None]).sum(axis=0)

            token, head = start + (first + row) // group, g * group + (first + row) % group
            out[*outer, token, head, :] = acc * reciprocal_or_zero(total)
            if lse is not None:
                lse[*outer, head, rd.span(token, 1)] = top + rd.log(total)
