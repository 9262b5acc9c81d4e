"""Runs the segments of a sequence side by side. cuts.py decides where they start.

The state after a stretch of tokens is linear in the state before it. So `summarise` finds that function for the segment
before each cut, in pieces, and `chain` applies them in turn to find the state at each cut. `chunked` goes on from
there. Where the gates erase all trace of earlier tokens, a summary needs only the tokens after that erasure.

The workspaces are:

    summaries   [cuts * PIECES, heads, 2, values + keys, keys]      each is the sum of a high and a low part
    starts      [2 * cuts, heads, values, keys]

The first half of `starts` has the states at the cuts. The second has the initial state of each sequence that is cut,
under the number of its first cut. That is a copy, since the last segment may update a pool before the first reads it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import raddle as rd
from raddle.kernels.delta.arrays import Gating, Sequences, Tokens, prepared_if_given
from raddle.kernels.delta.chunk import advance
from raddle.kernels.delta.cuts import END, PREVIOUS, RUN, SEQUENCE, START, STATE
from raddle.kernels.delta.head import Form, Head
from raddle.kernels.slots import Slots, slot_of
from raddle.kernels.types import Span

PIECES = 2  # in a summary; smaller work items share the multiprocessors more evenly
_HIGH, _LOW = range(2)


class Segment(NamedTuple):
    """A work item: some value channels of one head, for the tokens from `start` up to `end`."""

    head: Head
    part: rd.Scalar  # the number of those channels among the head's
    values: Span
    start: rd.Scalar
    end: rd.Scalar
    stored: rd.Scalar = -1  # where `starts` has its first state, if its sequence is cut

    def first_state(self, keys: int, initial: rd.Array | None, slot: rd.Scalar, starts: rd.Array | None) -> rd.Tile:
        """The state before its tokens. `slot` is where `initial` has that of its sequence."""
        head = self.head
        if starts is not None and self.stored >= 0:
            S = starts[self.stored, head.h, self.values, :]
        else:
            S = head.form.load_state(initial, (slot, head.h), self.values, keys)
        return S


def segments(form: Form, sequences: Sequences, gating: Gating, table: rd.Array | None, BV: int) -> Iterator[Segment]:
    """Yields a kernel's work items, with BV value channels each. With no table of cuts, a sequence is one segment."""
    heads, parts = form.value_heads, rd.cdiv(form.values, BV)
    if table is None:
        for n, h, part in rd.parallel(sequences.number(), heads, parts):
            head = Head(form, sequences, gating, n, h)
            yield Segment(head, part, rd.span(part * BV, BV), head.start, head.end)
    else:
        for item in rd.parallel(table.shape[0] * heads * parts):  # with one axis, they start in the table's order
            row, h, part = item // (heads * parts), item // parts % heads, item % parts
            head = Head(form, sequences, gating, table[row, SEQUENCE], h)
            start = max(table[row, START], 0)  # the copy engine clips only spans that cannot start below 0
            if table[row, END] >= 0:
                yield Segment(head, part, rd.span(part * BV, BV), start, table[row, END], table[row, STATE])


@rd.kernel
def summarise(
    k: rd.Array, v: rd.Array, g: rd.Array, beta: rd.Array,
    offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    decayed: rd.Array | None, mixing: rd.Array | None, totals: rd.Array | None,
    table: rd.Array, erasures: rd.Array, summaries: rd.Array,
    *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Fills `summaries`, by running the rule on a state with more rows.

    The first rows start as 0, and end as what the piece adds to a state. The others start as the identity, and end as
    what it multiplies a state by. That works because they lie past the last value channel, where v reads as 0.

    After an erasure, the state before counts for nothing. Then only the first rows of the first piece are filled.
    """
    tokens = Tokens(k, k, v, beta)  # the outputs are dropped, so any queries will do
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(v, offsets)
    prepared = prepared_if_given(decayed, mixing, totals)
    DV, heads = form.values, form.value_heads
    cuts, parts = erasures.shape[0], rd.cdiv(DV + k.shape[3], BV)
    for item in rd.parallel(PIECES * parts * cuts * heads):  # those that an erasure leaves come first
        piece, part = item // (parts * cuts * heads), item // (cuts * heads) % parts
        cut, h = item // heads % cuts, item % heads
        head = Head(form, sequences, gating, table[cut, SEQUENCE], h)
        values = rd.span(part * BV, BV)

        kept = erasures[cut, h]
        start, end = piece_bounds(table[cut, PREVIOUS], table[cut, START], piece, C)
        if kept >= 0:
            start, end = kept, table[cut, START]

        if table[cut, STATE] >= 0 and (kept < 0 or (piece == 0 and part * BV < DV)):
            S = blank_summary(part, BV, DV, k.shape[3])
            for t in range(max(start, 0), end, C):  # the copy engine clips only spans that cannot start below 0
                S = advance(head, tokens, prepared, t, C, values, S, 1.0).state
            store_summary(summaries, cut, piece, h, values, S)


def blank_summary(part: rd.Scalar, BV: int, DV: int, DK: rd.Scalar) -> rd.Tile:
    """BV rows of the summary of no tokens, which is DV rows of zeros and then the identity."""
    return (rd.arange(BV)[:, None] + part * BV - DV == rd.arange(DK)).astype(rd.float32)


def store_summary(summaries: rd.Array, cut: rd.Scalar, piece: rd.Scalar, h: rd.Scalar, rows: Span, S: rd.Tile) -> None:
    """Stores these rows of a piece's summary, as a high and a low part."""
    rounded = S.astype(summaries.dtype)
    summaries[cut * PIECES + piece, h, _HIGH, rows, :] = rounded
    summaries[cut * PIECES + piece, h, _LOW, rows, :] = S - rounded


def piece_bounds(start: rd.Scalar, end: rd.Scalar, piece: rd.Scalar, C: int) -> tuple[rd.Scalar, rd.Scalar]:
    """The start and the end of one of the pieces of a segment."""
    length = rd.cdiv(end - start, PIECES * C) * C  # in whole chunks
    return start + piece * length, rd.minimum(start + (piece + 1) * length, end)


@rd.kernel
def chain(
    initial: rd.Array | None, slots: Slots[rd.Array],
    table: rd.Array, erasures: rd.Array, summaries: rd.Array, starts: rd.Array,
    *, form: Form, BV: int = 32,
) -> None:  # fmt: skip
    """Fills `starts`, by taking each initial state through the summaries. A sequence's first cut does them all."""
    cuts, DV, DK = erasures.shape[0], form.values, starts.shape[3]
    for first, h, part in rd.parallel(cuts, form.value_heads, rd.cdiv(DV, BV)):
        values = rd.span(part * BV, BV)  # the rows of a summary that are added to the state
        keys = rd.span(DV, DK)  # and those that multiply it
        if table[first, RUN] > 0:
            S = form.load_state(initial, (slot_of(slots, table[first, SEQUENCE]), h), values, DK).T
            starts[cuts + first, h, values, :] = S.T
            for cut in range(first, first + table[first, RUN]):
                S = through_summary(summaries, erasures, cut, h, values, keys, S)
                starts[cut, h, values, :] = S.T


def through_summary(
    summaries: rd.Array, erasures: rd.Array, cut: rd.Scalar, h: rd.Scalar, values: Span, keys: Span, S: rd.Tile
) -> rd.Tile:
    """Takes S, of [keys, values], through the pieces of a cut's summary.

    The state is split into a high and a low part too. Three products of those parts keep 16 bits of each operand.
    """
    if erasures[cut, h] >= 0:
        S = S * 0.0 + _added(summaries, cut * PIECES, h, values)  # which does not hide a NaN
    else:
        for p in range(cut * PIECES, (cut + 1) * PIECES):
            rounded = S.astype(summaries.dtype)
            rest = (S - rounded).astype(summaries.dtype)
            high, low = summaries[p, h, _HIGH, keys, :].T, summaries[p, h, _LOW, keys, :].T
            S = _added(summaries, p, h, values) + high @ rest + high @ rounded + low @ rounded
    return S


def _added(summaries: rd.Array, piece: rd.Scalar, h: rd.Scalar, values: Span) -> rd.Tile:
    """What a piece adds to these value channels of a state, as [keys, values]."""
    return (summaries[piece, h, _HIGH, values, :].astype(rd.float32) + summaries[piece, h, _LOW, values, :]).T
