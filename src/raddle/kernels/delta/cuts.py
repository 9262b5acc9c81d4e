"""Decides where sequences are cut into segments, and in which order those run. It reads the lengths on the GPU.

The machine can run so many segments side by side, with all their heads: call those lanes. The chunks of all sequences
are laid end to end, and each lane gets an equal share. A sequence is cut where a share ends, unless that is near one of
its own ends. So long sequences are cut often, and short ones never. There are always fewer cuts than lanes.

    sequences   |------------------ 0 ------------------|- 1 -|-- 2 --|--- 3 ---|- 4 -|
    shares      |----------------|----------------|----------------|------------------|
    cuts                         0                1                2 (unused)

The result is a table. It has a row for the segment that starts at each cut, and then one for the first segment of each
sequence, the longest first. Blocks take the rows in that order, so no long segment is left for the end.
"""

from typing import NamedTuple

import raddle as rd
from raddle.kernels.clear import first_spare
from raddle.kernels.delta.arrays import Gating, Sequences
from raddle.kernels.delta.head import Form, Head
from raddle.kernels.indices import narrowed

# The table's columns. The last two are only for the rows of cuts.
COLUMNS = 6
SEQUENCE = 0
START = 1  # the segment's first token
END = 2  # the token after its last; -1 for a cut that is unused
STATE = 3  # where `chain` leaves its first state; -1 if the sequence is not cut
PREVIOUS = 4  # the first token of the segment before the cut
RUN = 5  # for the first cut of a sequence, how many that sequence has; otherwise 0

LEAST_SEGMENT = 512  # tokens, below which a segment does not pay for its summary
_LEAST_PART = 4  # a cut that would leave less than one part in so many of a share is unused
_COMPARED = 128  # sequences whose lengths are compared at a time
_CLEARERS, _CLEARED_ROWS = (
    256,
    16,
)  # work items that clear spare rows, and the rows of a head in each step

_ERASED = -40.0  # in base 2, a decay that leaves nothing above fp32's rounding
_REACH = 2048  # tokens beside a cut in which such a decay is sought
_STRIDE = 128  # tokens that the search takes at a time


class _Cuts(NamedTuple):
    """The cuts in a sequence, which are those from `first` to `last`. There may be none."""

    first: rd.Scalar
    last: rd.Scalar
    lead: rd.Scalar  # tokens before the first, or all of them


class _Shares:
    """The sequences' chunks, in one equal share for each lane. Cut c is at the end of share c."""

    def __init__(self, sequences: Sequences, cuts: rd.Scalar, C: int) -> None:
        self.sequences, self.cuts, self.C = sequences, cuts, C
        lanes = cuts + 1
        if sequences.offsets is None:  # each sequence has the same whole number of shares
            self.each = lanes // sequences.number()
            self.size = rd.cdiv(sequences.length, self.each * C)  # of a share, in chunks
            self.margin: rd.Scalar = 1  # the fewest chunks between a cut and an end of its sequence
        else:  # the chunks are numbered as `Head.chunk` does, which counts about one more for each sequence
            chunks = rd.cdiv(first_spare(sequences.offsets, sequences.length), C) + sequences.number() - 1
            self.size = rd.maximum(rd.cdiv(chunks, lanes), LEAST_SEGMENT // C)
            self.margin = rd.maximum(self.size // _LEAST_PART, LEAST_SEGMENT // C)

    def owner_of(self, cut: rd.Scalar) -> rd.Scalar:
        """The sequence in which a cut falls."""
        if self.sequences.offsets is None:
            return (cut + 1) // self.each
        return self.sequences.owner_of((cut + 1) * self.size, self.C)

    def within(self, n: rd.Scalar, start: rd.Scalar, end: rd.Scalar) -> _Cuts:
        """The cuts in sequence n, which has these tokens. For tiles of sequences it gives tiles."""
        C, size = self.C, self.size
        first_chunk = n * self.each * size if self.sequences.offsets is None else start // C + n
        first = rd.cdiv(first_chunk + self.margin, size) - 1
        last = rd.minimum((first_chunk + rd.cdiv(end - start, C) - self.margin) // size, self.cuts) - 1
        return _Cuts(first, last, rd.where(first <= last, ((first + 1) * size - first_chunk) * C, end - start))

    def rank(self, n: rd.Scalar, lead: rd.Scalar) -> rd.Scalar:
        """How many sequences come before sequence n, whose first segment has `lead` tokens."""
        offsets, count = self.sequences.offsets, self.sequences.number()
        if offsets is None:
            return n
        before = rd.zeros(_COMPARED, rd.int32)
        for first in range(0, count, _COMPARED):
            others = first + rd.arange(_COMPARED)
            starts = rd.clip(narrowed(offsets[rd.span(first, _COMPARED)]), 0, self.sequences.length)
            ends = rd.clip(narrowed(offsets[rd.span(first + 1, _COMPARED)]), 0, self.sequences.length)
            leads = self.within(others, starts, ends).lead
            before += (others < count) & ((leads > lead) | ((leads == lead) & (others < n)))
        return before.sum()


@rd.kernel
def plan_cuts(
    v: rd.Array, g: rd.Array, offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    table: rd.Array, erasures: rd.Array, out: rd.Array | None, *, form: Form, C: int = 64,
) -> None:  # fmt: skip
    """Fills the table, of [cuts + sequences, COLUMNS], and `erasures`, of [cuts, heads].

    An erasure is the start of a chunk before a cut, from which on the gates erase all that came before; or else -1.
    The first work items have one head of one cut. Each of the next has a sequence. If the `out` of a packed batch is
    given, some more set its spare rows to 0, which saves a launch.
    """
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(v, offsets)
    cuts, heads = erasures.shape[0], form.value_heads
    planners = cuts * heads + sequences.number()
    for item in rd.parallel(planners + (0 if out is None else _CLEARERS)):
        shares = _Shares(sequences, cuts, C)
        if item < cuts * heads:
            cut = item // heads
            _plan_cut(shares, Head(form, sequences, gating, shares.owner_of(cut), item % heads), cut, table, erasures)
        elif item < planners:
            _plan_first_segment(shares, Head(form, sequences, gating, item - cuts * heads, 0), table)
        elif out is not None and offsets is not None:
            _clear_share(out, first_spare(offsets, sequences.length), heads, item - planners)


def _clear_share(out: rd.Array, first: rd.Scalar, heads: int, number: rd.Scalar) -> None:
    """Sets to 0 those tiles of the rows from `first` on that fall to the clearer with this number."""
    for tile in range(number, rd.cdiv(out.shape[1] - first, _CLEARED_ROWS) * heads, _CLEARERS):
        out[0, rd.span(first + tile // heads * _CLEARED_ROWS, _CLEARED_ROWS), tile % heads, :] = 0.0


def _plan_first_segment(shares: _Shares, head: Head, table: rd.Array) -> None:
    """Writes the row of a sequence's first segment."""
    first, last, lead = shares.within(head.n, head.start, head.end)
    row = shares.cuts + shares.rank(head.n, lead)
    table[row, SEQUENCE] = head.n
    table[row, START] = head.start
    table[row, END] = head.start + lead
    table[row, STATE] = shares.cuts + first if first <= last else -1


def _plan_cut(shares: _Shares, head: Head, cut: rd.Scalar, table: rd.Array, erasures: rd.Array) -> None:
    """Writes one head's erasure before a cut in its sequence. The first head writes the cut's row too."""
    first, last, lead = shares.within(head.n, head.start, head.end)
    tokens = shares.size * shares.C  # of a share
    start, end, previous = 0, -1, 0
    if first <= cut and cut <= last:
        start = head.start + lead + (cut - first) * tokens
        end = head.end if cut == last else start + tokens
        previous = head.start if cut == first else start - tokens

    erasures[cut, head.h] = erasure(head, previous, start)
    if head.h == 0:
        table[cut, SEQUENCE] = head.n
        table[cut, START] = start
        table[cut, END] = end
        table[cut, STATE] = cut if start < end else -1
        table[cut, PREVIOUS] = previous
        table[cut, RUN] = last - first + 1 if start < end and cut == first else 0


def erasure(head: Head, start: rd.Scalar, end: rd.Scalar, from_start: bool = False) -> rd.Scalar:
    """Sums each channel's gates backwards from `end`, and gives the token at which all have forgotten; or else -1.

    With `from_start`, it sums forwards from there instead.
    """
    found = -1
    total = rd.zeros(head.gating.g.shape[3] if head.gating.per_channel else 1)
    for back in range(_STRIDE, min(end - start, _REACH) + 1, _STRIDE):
        if found < 0:
            total += head.gates(start + back - _STRIDE if from_start else end - back, _STRIDE).sum(axis=0)
            found = (start + back if from_start else end - back) if total.max() < _ERASED else -1
    return found
