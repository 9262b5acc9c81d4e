"""Mends what overflowed in the chunks' float16 products.

Those take the state as an operand, and each value less its prediction. Either may pass 65,504 where the results do not.
Scaling them in every chunk would slow all calls by a third. Instead `redo` runs afterwards, and goes token by token, in
fp32, through just the heads that overflowed.

They are cheap to find. An infinite operand spoils its value channel in all of that chunk's outputs, or in all of the
state that follows, and so in every later output of the segment.
"""

from math import inf
from typing import Any

import raddle as rd
from raddle.kernels.delta.chunked import segment_bounds
from raddle.kernels.delta.head import Form, Head, sequences
from raddle.kernels.delta.recurrent import step


@rd.kernel
def save_states(pool: Any, slots: Any, saved: Any, *, BM: int = 32) -> None:
    """Copies each sequence's state out of a pool that is about to be updated. A padding slot gives zeros."""
    count, heads, rows, _ = saved.shape
    for n, h, i in rd.parallel(count, heads, rd.cdiv(rows, BM)):
        saved[n, h, rd.span(i * BM, BM), :] = pool[slots[n], h, rd.span(i * BM, BM), :]


@rd.kernel
def redo(
    inputs: Any, initial: Any, slots: Any, segments: Any, out: Any, final: Any, scale: Any,
    *, form: Form, C: int, BV: int,
) -> None:  # fmt: skip
    """Replaces what `chunked` left in `out` and `final`, where it is not finite. `slots` index only `final`."""
    for n, h, part in rd.parallel(sequences(inputs.v, inputs.offsets), form.heads[2], rd.cdiv(form.values, BV)):
        head = Head(form, n, h, *inputs)
        slot, values = n if slots is None else slots[n], rd.span(part * BV, BV)
        of_first_key = final[slot, h, values, 0] if form.v_first else final[slot, h, 0, values]
        spoilt = _count_not_finite(of_first_key)
        for s in range(segments):
            start, end = segment_bounds(head, s, segments, C)
            if start < end:
                spoilt += _count_not_finite(out[head.batch, end - 1, h, values])
        if spoilt > 0:
            S = form.load(initial, (n, h), values, inputs.k.shape[3])
            for t in range(head.start, head.end):
                S = step(head, t, values, S, out, scale)
            form.store(final, (slot, h), values, S)


def _count_not_finite(x: Any) -> Any:
    return rd.where(abs(x.astype(rd.float32)) < inf, 0, 1).sum()
