"""Mends what overflowed in the chunks' float16 products.

Those take the state as an operand, and each value less its prediction. Either may pass 65,504 where the results do not.
Scaling them in every chunk would slow all calls by a third. Instead `redo` runs afterwards, and goes token by token, in
fp32, through just the heads that overflowed.

They are cheap to find. An infinite operand spoils its value channel in all of that chunk's outputs, or in all of the
state that follows, and so in every later output of the segment.
"""

from math import inf

import raddle as rd
from raddle.kernels.delta.arrays import Gating, Inputs, Sequences, Tokens
from raddle.kernels.delta.cuts import END, SEQUENCE, START
from raddle.kernels.delta.head import Form, Head
from raddle.kernels.delta.recurrent import step
from raddle.kernels.slots import Slots, slot_of


@rd.kernel
def save_states(pool: rd.Array, slots: Slots[rd.Array], saved: rd.Array, *, BM: int = 32) -> None:
    """Copies each sequence's state out of a pool that is about to be updated. A padding slot gives zeros."""
    count, heads, rows, _ = saved.shape
    for n, h, i in rd.parallel(count, heads, rd.cdiv(rows, BM)):
        saved[n, h, rd.span(i * BM, BM), :] = pool[slot_of(slots, n), h, rd.span(i * BM, BM), :]


@rd.kernel
def redo(
    inputs: Inputs[rd.Array], initial: rd.Array | None, slots: Slots[rd.Array], table: rd.Array | None,
    out: rd.Array, final: rd.Array, scale: rd.Scalar,
    *, form: Form, BV: int,
) -> None:  # fmt: skip
    """Replaces what `chunked` left in `out` and `final`, where it is not finite.

    `table` is the one that `chunked` had. `slots` index only `final`, since `initial` has a state for each sequence.
    """
    tokens = Tokens(inputs.q, inputs.k, inputs.v, inputs.beta)
    gating = Gating(inputs.g, inputs.a_log, inputs.dt_bias)
    sequences = Sequences(inputs.v, inputs.offsets)
    for n, h, part in rd.parallel(sequences.number(), form.value_heads, rd.cdiv(form.values, BV)):
        head = Head(form, sequences, gating, n, h)
        slot = slot_of(slots, n)
        values = rd.span(part * BV, BV)

        # An overflow shows in any one key channel of the final state, or in the last output of a segment.
        of_first_key = final[slot, h, values, 0] if form.v_first else final[slot, h, 0, values]
        spoilt = _count_not_finite(of_first_key)
        if head.start < head.end:
            spoilt += _count_not_finite(out[head.batch, head.end - 1, h, values])
        if table is not None:
            for cut in range(table.shape[0] - sequences.number()):
                if table[cut, SEQUENCE] == n and table[cut, START] < table[cut, END]:
                    spoilt += _count_not_finite(out[head.batch, table[cut, START] - 1, h, values])

        if spoilt > 0:
            S = form.load_state(initial, (n, h), values, inputs.k.shape[3])
            for t in range(head.start, head.end):
                S = step(head, tokens, t, values, S, out, scale)
                head.store_checkpoint(final, slots, t + 1, values, S)
            form.store_state(final, (slot, h), values, S)


def _count_not_finite(x: rd.Tile) -> rd.Scalar:
    """How many of the elements are infinite or NaN."""
    return rd.where(abs(x.astype(rd.float32)) < inf, 0, 1).sum()
