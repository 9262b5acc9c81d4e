"""The kernels for long inputs, which go a chunk at a time.

Few long sequences are cut into segments that run side by side. The state after a piece of a sequence is linear in the
state before it, so `summarise` finds that function for each piece, `chain` applies them in turn to find the state at
which each segment starts, and `chunked` goes on from there.
"""

from typing import Any

import raddle as rd
from raddle.kernels.delta.chunk import advance
from raddle.kernels.delta.head import Form, Head, inverse_norm, sequences

PIECES = 2  # in a segment; smaller work items share the multiprocessors more evenly
_ERASED = -40.0  # in base 2, a decay that leaves nothing above fp32's rounding
_LOOK_BACK, _STRIDE = 2048, 128  # tokens at a piece's end in which such a decay is sought, and how many at a time


def _piece(head: Head, index: Any, size: int, pieces: Any, C: int) -> tuple[Any, Any]:
    """The start and the end of `size` pieces, of a sequence that has so many."""
    length = rd.maximum(rd.cdiv(head.end - head.start, pieces * C), 0) * C
    return head.start + index * length, rd.minimum(head.start + (index + size) * length, head.end)


def segment_bounds(head: Head, s: Any, segments: Any, C: int) -> tuple[Any, Any]:
    """The start and the end of segment s, of a sequence that has so many."""
    return _piece(head, s * PIECES, PIECES, segments * PIECES, C)


def segment(head: Head, s: Any, C: int, values: Any, initial: Any, slot: Any, starts: Any) -> tuple[Any, Any, Any]:
    """The state at its start, its start and its end."""
    if starts is None:
        return head.form.load(initial, (slot, head.h), values, head.k.shape[3]), head.start, head.end
    return starts[head.n, s, head.h, values, :], *segment_bounds(head, s, starts.shape[1], C)


@rd.kernel
def chunked(
    q: Any, k: Any, v: Any, g: Any, beta: Any, offsets: Any, a_log: Any, dt_bias: Any, q_norms: Any, k_norms: Any,
    decayed: Any, mixing: Any, totals: Any, initial: Any, slots: Any, starts: Any, out: Any, final: Any, scale: Any,
    *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """`starts` is [sequences, segments, heads, values, keys], if they are cut."""
    segments = 1 if starts is None else starts.shape[1]
    for n, h, part, s in rd.parallel(sequences(v, offsets), form.heads[2], rd.cdiv(form.values, BV), segments):
        head = Head(form, n, h, q, k, v, g, beta, offsets, a_log, dt_bias, q_norms, k_norms)
        slot, values = n if slots is None else slots[n], rd.span(part * BV, BV)
        S, start, end = segment(head, s, C, values, initial, slot, starts)
        for t in range(start, end, C):
            outputs, S = advance(head, t, C, values, S, scale, (decayed, mixing, totals))
            out[head.batch, head.span(t, C), h, values] = outputs
        if starts is None or s == segments - 1:
            form.store(final, (slot, h), values, S)


@rd.kernel
def find_erasures(
    v: Any, g: Any, offsets: Any, a_log: Any, dt_bias: Any, erasures: Any, *, form: Form, C: int = 64
) -> None:
    """For each piece, the start of a chunk from which on the gates erase all that came before, or else -1."""
    for n, p, h in rd.parallel(*erasures.shape):
        head = Head(form, n, h, None, None, v, g, None, offsets, a_log, dt_bias)
        start, end = _piece(head, p, 1, erasures.shape[1] + PIECES, C)
        found, total, whole = -1, rd.zeros(g.shape[3:] or 1), (end - start) // C * C
        for back in range(_STRIDE, min(whole, _LOOK_BACK) + 1, _STRIDE):
            if found < 0:
                total += head.gates(start + whole - back, _STRIDE).sum(axis=0)
                found = start + whole - back if total.max() < _ERASED else -1
        erasures[n, p, h] = found


@rd.kernel
def summarise(
    k: Any, v: Any, g: Any, beta: Any, offsets: Any, a_log: Any, dt_bias: Any, k_norms: Any,
    decayed: Any, mixing: Any, totals: Any, erasures: Any, high: Any, low: Any,
    *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Writes [sequences, pieces, heads, values + keys, keys], as the sum of two arrays, for all but the last segment.

    The first rows are what a zero state becomes. The others are what the identity becomes where v is 0, as it is there.
    """
    N, pieces, _, rows, _ = high.shape
    for n, p, h, part in rd.parallel(N, pieces, form.heads[2], rd.cdiv(rows, BV)):
        head = Head(form, n, h, k, k, v, g, beta, offsets, a_log, dt_bias, k_norms, k_norms)
        (start, end), values, kept = _piece(head, p, 1, pieces + PIECES, C), rd.span(part * BV, BV), erasures[n, p, h]
        identity = (rd.arange(BV)[:, None] + part * BV - v.shape[3] == rd.arange(k.shape[3])) & (kept < 0)
        S, first = identity.astype(rd.float32), start if kept < 0 else kept if part * BV < v.shape[3] else end
        for t in range(max(first, 0), end, C):  # the copy engine clips only spans that cannot start below 0
            S = advance(head, t, C, values, S, 1.0, (decayed, mixing, totals))[1]
        rounded = S.astype(high.dtype)
        high[n, p, h, values, :], low[n, p, h, values, :] = rounded, S - rounded


@rd.kernel
def chain(initial: Any, slots: Any, high: Any, low: Any, starts: Any, *, form: Form, BV: int = 32) -> None:
    """Products of the high and low parts of two tiles keep 16 bits of each."""
    N, segments, H, DV, DK = starts.shape
    for n, h, part in rd.parallel(N, H, rd.cdiv(DV, BV)):
        values, keys = rd.span(part * BV, BV), rd.span(DV, DK)
        S = form.load(initial, (n if slots is None else slots[n], h), values, DK).T
        starts[n, 0, h, values, :] = S.T
        for p in range((segments - 1) * PIECES):
            rounded, step = S.astype(high.dtype), high[n, p, h, keys, :].T
            rest = (S - rounded).astype(high.dtype)
            S = (high[n, p, h, values, :].astype(rd.float32) + low[n, p, h, values, :]).T
            S = S + step @ rest + step @ rounded + low[n, p, h, keys, :].T @ rounded
            if (p + 1) % PIECES == 0:
                starts[n, (p + 1) // PIECES, h, values, :] = S.T


@rd.kernel
def normalise(x: Any, out: Any, *, BT: int = 64) -> None:
    """If `out` has no axis for the channels, it takes just the inverse norms."""
    for b, block, h in rd.parallel(x.shape[0], rd.cdiv(x.shape[1], BT), x.shape[2]):
        at = b, rd.span(block * BT, BT), h
        rows = x[at].astype(rd.float32)
        out[at] = inverse_norm(rows) if out.ndim == 3 else rows * inverse_norm(rows)[:, None]
