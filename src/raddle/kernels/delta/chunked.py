"""The kernel for long inputs, which goes a chunk at a time."""

import raddle as rd
from raddle.kernels.delta.arrays import Gating, Sequences, Tokens, prepared_if_given, slot_of
from raddle.kernels.delta.chunk import advance
from raddle.kernels.delta.head import Form, Head
from raddle.kernels.delta.segments import segment, segment_count


@rd.kernel
def chunked(
    q: rd.Array, k: rd.Array, v: rd.Array, g: rd.Array, beta: rd.Array,
    offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    q_norms: rd.Array | None, k_norms: rd.Array | None,
    decayed: rd.Array | None, mixing: rd.Array | None, totals: rd.Array | None,
    initial: rd.Array | None, slots: rd.Array | None, starts: rd.Array | None,
    out: rd.Array, final: rd.Array, scale: rd.Scalar,
    *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Takes each sequence's state from `initial` to `final`, and sets `out`.

    If the sequences are cut into segments, `starts` has the state at which each starts, and `initial` is not read.
    """
    tokens = Tokens(q, k, v, beta, q_norms, k_norms)
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(v, offsets)
    prepared = prepared_if_given(decayed, mixing, totals)
    segments = segment_count(starts)
    for n, h, part, s in rd.parallel(sequences.number(), form.value_heads, rd.cdiv(form.values, BV), segments):
        head = Head(form, sequences, gating, n, h)
        slot = slot_of(slots, n)
        values = rd.span(part * BV, BV)

        S, start, end = segment(head, s, C, values, k.shape[3], initial, slot, starts)
        for t in range(start, end, C):
            outputs, S = advance(head, tokens, prepared, t, C, values, S, scale)
            out[head.batch, head.span(t, C), h, values] = outputs
        if starts is None or s == segments - 1:
            form.store_state(final, (slot, h), values, S)
