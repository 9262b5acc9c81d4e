"""The kernel for long inputs, which goes a chunk at a time."""

import raddle as rd
from raddle.kernels.delta.arrays import Gating, Sequences, Tokens, prepared_if_given
from raddle.kernels.delta.chunk import advance
from raddle.kernels.delta.head import Form
from raddle.kernels.delta.segments import segments
from raddle.kernels.slots import Slots, slot_of


@rd.kernel
def chunked(
    q: rd.Array, k: rd.Array, v: rd.Array, g: rd.Array, beta: rd.Array,
    offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    decayed: rd.Array | None, mixing: rd.Array | None, totals: rd.Array | None,
    initial: rd.Array | None, slots: Slots[rd.Array], table: rd.Array | None, starts: rd.Array | None,
    out: rd.Array, final: rd.Array, scale: rd.Scalar,
    *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Takes each sequence's state from `initial` to `final`, and sets `out`. Any checkpoints go to `final` too.

    If sequences may be cut, `table` has their segments, and `starts` the first states of those that are.
    """
    tokens = Tokens(q, k, v, beta)
    prepared = prepared_if_given(decayed, mixing, totals)
    for segment in segments(form, Sequences(v, offsets), Gating(g, a_log, dt_bias), table, BV):
        head, values = segment.head, segment.values
        slot = slot_of(slots, head.n)

        S = segment.first_state(k.shape[3], initial, slot, starts)
        for t in range(segment.start, segment.end, C):
            outputs, S = advance(head, tokens, prepared, t, C, values, S, scale)
            out[head.batch, head.span(t, C), head.h, values] = outputs
            head.store_checkpoint(final, slots, t + C, values, S)
        if table is None or segment.end == head.end:
            form.store_state(final, (slot, head.h), values, S)
