"""Attention for the short chunks of prompts in a packed batch, whose earlier keys may be many.

Such chunks have too few tiles of queries to fill the machine, so their keys are split. The equal shares of shares.py
would have each unit of a sequence at a different key, and so each would read all the keys from memory. Here all units
of a sequence are cut at the same places, into *slices*. Those that have the same keys run together, and share L2:

    sequence 0, unit 0    |   0   |   1   |   2   |
                unit 1    |   3   |   4   |   5   |
    sequence 1, unit 0    | 6 |

Three kernels run in turn. `plan_slices` reads the lengths, `attention_in_slices` leaves a result for each slice, and
`join_slices` puts together those of each unit.
"""

from math import inf
from typing import NamedTuple

import raddle as rd
from raddle.kernels.attention.block_mask import BlockMask
from raddle.kernels.attention.forward import attend
from raddle.kernels.attention.grid import heads_at, queries_of
from raddle.kernels.attention.item import Batch, Item, ItemIndex, Piece, padded_width
from raddle.kernels.attention.scores import Mods, Terms, reciprocal_or_zero
from raddle.kernels.attention.shares import AT_ONCE, OVERHEAD, Work, count_sequences, row_at, work_of
from raddle.kernels.types import DType

_LEAST_SLICE = 8  # steps, below which a cut does not pay


class Slice(NamedTuple):
    """A row of the plan. The slices of a unit have neighbouring rows."""

    b: rd.Scalar  # the sequence
    unit: rd.Scalar
    place: rd.Scalar  # among the unit's slices
    of: rd.Scalar  # how many those are; 0 if the row is left over
    low: rd.Scalar  # its first tile of keys, counted from the unit's first
    high: rd.Scalar  # and the one after its last


def most_slices(units: int, wanted: int) -> int:
    """The rows that a plan needs for so many units in all.

    The size of a slice is rounded down, which may give a few more than are `wanted`. A short unit has one all the same.
    """
    return wanted + rd.cdiv(wanted, _LEAST_SLICE) + units


@rd.kernel
def plan_slices(
    q: rd.Array, k: rd.Array, batch: Batch[rd.Array], plan: rd.Array, wanted: rd.Scalar,
    *, group: int, few: int, BM: int, BN: int,
) -> None:  # fmt: skip
    """Fills the `plan` with about so many slices, of the sequences that have more than `few` queries."""
    sequences = count_sequences(q, batch)

    def work_at(b: rd.Scalar) -> Work:
        work = work_of(b, q, k, batch, group, None, BM, BN)
        return work._replace(units=rd.where(work.Lq > few, work.units, 0))

    for number in rd.parallel(plan.shape[0]):
        line = rd.zeros(AT_ONCE, rd.int32)
        for b in range(0, sequences, AT_ONCE):
            work = work_at(b + rd.arange(AT_ONCE))
            line += work.units * work.steps
        size = max(line.sum() // wanted, _LEAST_SLICE)

        # Count the sequences whose slices all come before this one, and those slices.
        owner, before, passed = [rd.zeros((), rd.int32)] * 3
        for b in range(0, sequences, AT_ONCE):
            work = work_at(b + rd.arange(AT_ONCE))
            counts = work.units * rd.maximum(work.steps // size, 1)
            is_before = passed + counts.cumsum() <= number
            owner += is_before.sum()
            before += rd.where(is_before, counts, 0).sum()
            passed += counts.sum()

        # The tiles are dealt out evenly, and the first slices get one each of those that remain.
        steps = work_at(owner).steps
        count = max(steps // size, 1)
        unit, place = (number - before) // count, (number - before) % count
        each, remaining = (steps - OVERHEAD) // count, (steps - OVERHEAD) % count
        low, high = [n * each + min(n, remaining) for n in (place, place + 1)]
        for field, value in enumerate(Slice(owner, unit, place, rd.where(owner < sequences, count, 0), low, high)):
            plan[number, field] = value


@rd.kernel
def attention_in_slices(
    q: rd.Array, k: rd.Array, v: rd.Array, results: rd.Array, lses: rd.Array, scale: rd.Scalar,
    batch: Batch[rd.Array], terms: Terms[rd.Array], plan: rd.Array,
    *, causal: bool, positive: bool = True, mods: Mods = Mods(), group: int, weights: DType | None = None,
    latent: bool = False, run: int | None = None, BM: int = 128, BN: int = 128,
) -> None:  # fmt: skip
    """Does what `attention` does, for each slice of each `group` of heads.

    `results` is [slices, groups, BM, dim], and `lses` is [slices, groups, BM].
    """
    for number, g in rd.parallel(*lses.shape[:2]):
        b, unit, place, count, low, high = row_at(plan, number, Slice._fields)
        if count > 0:
            start, Lq, key_start, Lk, _, _ = work_of(b, q, k, batch, group, None, BM, BN)
            head, key_head, _ = heads_at(g, q, k, q, group, split=False)
            item = Item(
                batch=batch._replace(right=0) if causal else batch, index=ItemIndex(b, g, unit), b=b, head=head,
                key_head=key_head, first=unit * BM, start=start, key_start=key_start, Lq=Lq, Lk=Lk, group=group,
                part=Piece(low, high, is_first=place == 0), BM=BM, BN=BN, run=run,
            )  # fmt: skip
            result, log_total = attend(item, q, k, v, scale, terms, BlockMask(), positive, mods, weights, latent)
            slot = number, g, rd.span(0, BM, stop=item.row_stop() - item.first)
            results[*slot, : padded_width(v)] = result
            lses[*slot] = log_total


@rd.kernel
def join_slices(
    plan: rd.Array, results: rd.Array, lses: rd.Array, out: rd.Array, lse: rd.Array | None, offsets: rd.Array,
    *, group: int, BR: int = 32,
) -> None:  # fmt: skip
    """Sets the rows of `out` and `lse` that have slices, BR at a time.

    A row is the mean of its slices' results, weighted by their sums of weights.
    """
    slices, groups, BM, width = results.shape
    for number, g, j in rd.parallel(slices, groups, rd.cdiv(BM, BR)):
        b, unit, place, count, _, _ = row_at(plan, number, Slice._fields)
        start, Lq = queries_of(b, out, Batch(offsets))
        stop = min(Lq * group - unit * BM, BM)  # of the unit's rows
        if place == 0 and count > 0 and j * BR < stop:
            top, total, acc = rd.full(BR, -inf), rd.zeros(BR), rd.zeros((BR, width))
            for other in range(number, number + count):
                slot = other, g, rd.span(j * BR, BR, stop)
                each = lses[*slot]
                new = rd.maximum(top, each)
                base = rd.where(new == -inf, 0.0, new)
                weights, shrink = rd.exp(each - base), rd.exp(top - base)
                top, total = new, total * shrink + weights
                acc = acc * shrink[:, None] + results[*slot, :] * weights[:, None]

            rows = unit * BM + j * BR + rd.arange(BR)
            tokens = rd.where(rows < unit * BM + stop, start + rows // group, -1)
            heads = g * group + rows % group
            factor = reciprocal_or_zero(total)
            out[tokens[:, None], heads[:, None], rd.arange(width)] = acc * factor[:, None]
            if lse is not None:
                lse[heads, tokens] = top + rd.log(total)
