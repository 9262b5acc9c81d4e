"""Cuts long sequences into segments that run side by side, where there are too few to keep the machine busy.

A segment is made of pieces. The state after a piece is linear in the state before it. So `summarise` finds that
function for each piece, `chain` applies them in turn to find the state at which each segment starts, and `chunked` goes
on from there. First, `find_erasures` looks for tokens that a summary can skip, since the gates erase all trace of them.

No segment follows the last, so that one needs no summary. For the pieces of the others, the workspaces are:

    erasures    [sequences, pieces, heads]
    high, low   [sequences, pieces, heads, values + keys, keys]     the summaries, as the sum of these two
    starts      [sequences, segments, heads, values, keys]
"""

from typing import NamedTuple

import raddle as rd
from raddle.kernels.delta.arrays import Gating, Sequences, Tokens, prepared_if_given, slot_of
from raddle.kernels.delta.chunk import advance
from raddle.kernels.delta.head import Form, Head
from raddle.kernels.types import Span

PIECES = 2  # in a segment; smaller work items share the multiprocessors more evenly
_ERASED = -40.0  # in base 2, a decay that leaves nothing above fp32's rounding
_LOOK_BACK = 2048  # tokens at a piece's end in which such a decay is sought
_STRIDE = 128  # tokens that the search takes at a time


class Segment(NamedTuple):
    """The tokens from `start` up to `end`, and the state before them."""

    state: rd.Tile
    start: rd.Scalar
    end: rd.Scalar


def segment_count(starts: rd.Array | None) -> rd.Scalar:
    """The segments of each sequence. One that is not cut is one segment."""
    return 1 if starts is None else starts.shape[1]


def segment(
    head: Head,
    s: rd.Scalar,
    C: int,
    values: Span,
    keys: int,
    initial: rd.Array | None,
    slot: rd.Scalar,
    starts: rd.Array | None,
) -> Segment:
    """Segment s of the head's sequence. Its state comes from `starts`, or without those from a slot of `initial`."""
    if starts is None:
        return Segment(head.form.load_state(initial, (slot, head.h), values, keys), head.start, head.end)
    return Segment(starts[head.n, s, head.h, values, :], *segment_bounds(head, s, starts.shape[1], C))


def segment_bounds(head: Head, s: rd.Scalar, segments: rd.Scalar, C: int) -> tuple[rd.Scalar, rd.Scalar]:
    """The start and the end of segment s, of a sequence that has so many."""
    return _piece_bounds(head, s * PIECES, segments * PIECES, C, count=PIECES)


def _piece_bounds(head: Head, p: rd.Scalar, pieces: rd.Scalar, C: int, count: int = 1) -> tuple[rd.Scalar, rd.Scalar]:
    """The start and the end of `count` pieces from piece p on, of a sequence that has so many."""
    length = rd.maximum(rd.cdiv(head.end - head.start, pieces * C), 0) * C  # of a piece, in whole chunks
    return head.start + p * length, rd.minimum(head.start + (p + count) * length, head.end)


@rd.kernel
def find_erasures(
    v: rd.Array, g: rd.Array, offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    erasures: rd.Array, *, form: Form, C: int = 64,
) -> None:  # fmt: skip
    """Finds, for each piece, the start of a chunk from which on the gates erase all that came before; or else -1."""
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(v, offsets)
    for n, p, h in rd.parallel(*erasures.shape):
        head = Head(form, sequences, gating, n, h)
        start, end = _piece_bounds(head, p, erasures.shape[1] + PIECES, C)

        # Sum each channel's gates backwards from the end of the last whole chunk, until all have forgotten.
        found = -1
        total = rd.zeros(g.shape[3] if gating.per_channel else 1)
        whole = (end - start) // C * C
        for back in range(_STRIDE, min(whole, _LOOK_BACK) + 1, _STRIDE):
            if found < 0:
                total += head.gates(start + whole - back, _STRIDE).sum(axis=0)
                found = start + whole - back if total.max() < _ERASED else -1
        erasures[n, p, h] = found


@rd.kernel
def summarise(
    k: rd.Array, v: rd.Array, g: rd.Array, beta: rd.Array,
    offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None, k_norms: rd.Array | None,
    decayed: rd.Array | None, mixing: rd.Array | None, totals: rd.Array | None,
    erasures: rd.Array, high: rd.Array, low: rd.Array,
    *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Fills `high` and `low` with each piece's summary, by running the rule on a state with more rows.

    The first rows start as 0, and end as what the piece adds to a state. The others start as the identity, and end as
    what it multiplies a state by. That works because they lie past the last value channel, where v reads as 0.
    """
    tokens = Tokens(k, k, v, beta, k_norms, k_norms)  # the outputs are dropped, so any queries will do
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(v, offsets)
    prepared = prepared_if_given(decayed, mixing, totals)
    N, pieces, _, rows, _ = high.shape
    DV = v.shape[3]
    for n, p, h, part in rd.parallel(N, pieces, form.value_heads, rd.cdiv(rows, BV)):
        head = Head(form, sequences, gating, n, h)
        start, end = _piece_bounds(head, p, pieces + PIECES, C)
        values = rd.span(part * BV, BV)

        # After an erasure, the state before the piece counts for nothing, and neither do the tokens before `kept`.
        kept = erasures[n, p, h]
        identity = (rd.arange(BV)[:, None] + part * BV - DV == rd.arange(k.shape[3])) & (kept < 0)
        S = identity.astype(rd.float32)
        first = start if kept < 0 else _first_after_erasure(kept, end, part * BV, DV)
        for t in range(max(first, 0), end, C):  # the copy engine clips only spans that cannot start below 0
            S = advance(head, tokens, prepared, t, C, values, S, 1.0).state

        rounded = S.astype(high.dtype)
        high[n, p, h, values, :], low[n, p, h, values, :] = rounded, S - rounded


def _first_after_erasure(kept: rd.Scalar, end: rd.Scalar, first_row: rd.Scalar, DV: rd.Scalar) -> rd.Scalar:
    """The token from which a summary's rows must be worked out. Those past the value channels stay 0, and need none."""
    return kept if first_row < DV else end


@rd.kernel
def chain(
    initial: rd.Array | None, slots: rd.Array | None, high: rd.Array, low: rd.Array, starts: rd.Array,
    *, form: Form, BV: int = 32,
) -> None:  # fmt: skip
    """Fills `starts`, by taking each initial state through the summaries of the pieces.

    The state is split into a high and a low part too. Three products of those parts keep 16 bits of each operand.
    """
    N, segments, H, DV, DK = starts.shape
    for n, h, part in rd.parallel(N, H, rd.cdiv(DV, BV)):
        values = rd.span(part * BV, BV)  # the rows of a summary that are added to the state
        keys = rd.span(DV, DK)  # and those that multiply it
        S = form.load_state(initial, (slot_of(slots, n), h), values, DK).T
        starts[n, 0, h, values, :] = S.T
        for p in range((segments - 1) * PIECES):
            rounded = S.astype(high.dtype)
            step = high[n, p, h, keys, :].T
            rest = (S - rounded).astype(high.dtype)
            S = (high[n, p, h, values, :].astype(rd.float32) + low[n, p, h, values, :]).T
            S = S + step @ rest + step @ rounded + low[n, p, h, keys, :].T @ rounded
            if (p + 1) % PIECES == 0:
                starts[n, (p + 1) // PIECES, h, values, :] = S.T
