"""Finds the state's gradient at each cut, so that the segments of the backward sweep can run side by side too.

This is segments.py with time reversed. The gradient before a stretch of tokens is linear in the gradient after it. So
`summarise_backwards` finds that function for the segment after each cut, and `chain_backwards` applies them, last cut
first. The cuts are those of the forward sweep. `ends` is numbered as `starts` is, and has the gradient at the end of
each segment.
"""

import raddle as rd
from raddle.kernels.delta.arrays import Gating, Sequences, prepared_if_given
from raddle.kernels.delta.cuts import END, RUN, SEQUENCE, START, STATE, erasure
from raddle.kernels.delta.head import Form, Head
from raddle.kernels.delta.segments import PIECES, blank_summary, piece_bounds, store_summary, through_summary
from raddle.kernels.delta.sweeps import Reads, last_first, retreat


@rd.kernel
def find_erasures(
    v: rd.Array, g: rd.Array, offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    table: rd.Array, erasures: rd.Array, *, form: Form,
) -> None:  # fmt: skip
    """Fills `erasures`, of [cuts, heads], with the token by which the gates have erased the state at a cut, or -1."""
    for cut, h in rd.parallel(*erasures.shape):
        head = Head(form, Sequences(v, offsets), Gating(g, a_log, dt_bias), table[cut, SEQUENCE], h)
        erasures[cut, h] = erasure(head, table[cut, START], table[cut, END], from_start=True)


@rd.kernel
def summarise_backwards(
    reads: Reads[rd.Array], g: rd.Array, offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    decayed: rd.Array | None, mixing: rd.Array | None, totals: rd.Array | None,
    table: rd.Array, erasures: rd.Array, summaries: rd.Array, scale: rd.Scalar,
    *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Fills `summaries` as `summarise` does. A segment's first piece is the one with its last tokens.

    No gradient reaches a cut from beyond an erasure. Then only the first rows of the first piece are filled.
    """
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(reads.d_out, offsets)
    prepared = prepared_if_given(decayed, mixing, totals)
    DV, DK, heads = form.values, reads.k.shape[3], form.value_heads
    cuts, parts = erasures.shape[0], rd.cdiv(DV + DK, BV)
    for item in rd.parallel(PIECES * parts * cuts * heads):  # those that an erasure leaves come first
        piece, part = item // (parts * cuts * heads), item // (cuts * heads) % parts
        cut, h = item // heads % cuts, item % heads
        head = Head(form, sequences, gating, table[cut, SEQUENCE], h)
        values = rd.span(part * BV, BV)

        kept = erasures[cut, h]
        start, end = piece_bounds(table[cut, START], table[cut, END], PIECES - 1 - piece, C)
        if kept >= 0:
            start, end = table[cut, START], kept

        if table[cut, STATE] >= 0 and (kept < 0 or (piece == 0 and part * BV < DV)):
            dS = blank_summary(part, BV, DV, DK)
            for t in last_first(max(start, 0), end, C):  # the copy engine clips only spans that cannot start below 0
                _, dS = retreat(head, reads, prepared, t, C, values, dS, scale)
            store_summary(summaries, cut, piece, h, values, dS)


@rd.kernel
def chain_backwards(
    d_final: rd.Array | None, table: rd.Array, erasures: rd.Array, summaries: rd.Array, ends: rd.Array,
    *, form: Form, BV: int = 32,
) -> None:  # fmt: skip
    """Fills `ends`, by taking each final state's gradient through the summaries. A sequence's first cut does all."""
    cuts, DV, DK = erasures.shape[0], form.values, ends.shape[3]
    for first, h, part in rd.parallel(cuts, form.value_heads, rd.cdiv(DV, BV)):
        values, keys = rd.span(part * BV, BV), rd.span(DV, DK)
        if table[first, RUN] > 0:
            dS = form.load_state(d_final, (table[first, SEQUENCE], h), values, DK).T
            for cut in range(first + table[first, RUN] - 1, first - 1, -1):
                ends[cut, h, values, :] = dS.T
                dS = through_summary(summaries, erasures, cut, h, values, keys, dS)
            ends[cuts + first, h, values, :] = dS.T
