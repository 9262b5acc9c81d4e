"""The backward pass's last kernels, which take the gradients through the activations, the norms and shared heads."""

from functools import partial
from math import log

import raddle as rd
from raddle.kernels.delta.arrays import Gating, Sequences
from raddle.kernels.delta.gradients import BY_KEYS, BY_QUERIES, TO_STATE, Notes, row_dots
from raddle.kernels.delta.head import Form, Head, inverse_norm
from raddle.kernels.types import Span


@rd.kernel
def finish_gates(
    v: rd.Array, g: rd.Array, beta: rd.Array,
    offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None, notes: Notes[rd.Array],
    dg: rd.Array | None, d_beta: rd.Array, d_a_log: rd.Array | None, d_dt_bias: rd.Array | None,
    *, form: Form, C: int = 64,
) -> None:  # fmt: skip
    """Sets `d_beta` and `dg` from the notes of `chunk_gradients`. `dg` is None if it is finished already.

    `d_a_log` and `d_dt_bias` get each chunk's share, as [heads, 1, chunks], for `total` to sum. A bias of KDA has an
    axis for the channels after those. A work item has one chunk of one head.
    """
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(v, offsets)
    for c, h in rd.parallel(*notes.products.shape[:2]):
        head = Head(form, sequences, gating, sequences.owner_of(c, C), h)
        t = head.first_of(c, C)
        chunk = head.span(t, C)
        at = head.batch, chunk, h

        slope = rd.derivative(head.activated_beta, beta[at].astype(rd.float32))[1]
        weight = head.weight(beta, chunk)
        d_beta[at] = notes.products[c, h, 0] / (weight * weight) * slope

        if dg is not None and notes.sums is not None:
            if notes.totals is None:  # KDA's notes have the gradient itself
                d_log = notes.sums[at]
            else:
                d_log = rd.where(rd.arange(C) < head.end - t, _from_shares(notes.sums, notes.totals, c, h), 0.0)
            _through_activation(head, chunk, c, d_log * log(2), dg, d_a_log, d_dt_bias)


def _from_shares(shares: rd.Array, totals: rd.Array, c: rd.Scalar, h: rd.Scalar) -> rd.Tile:
    """The gradient of the activated gates of chunk c, with a gate per head, from the notes of all parts of the keys."""
    parts = tuple(range(shares.shape[2]))
    sums: rd.Scalar = sum(shares[c, h, part, BY_QUERIES] + shares[c, h, part, BY_KEYS] for part in parts)
    total = sum(shares[c, h, part, TO_STATE].sum(keepdims=True) + totals[c, h, part, :] for part in parts)
    # A gate counts in the running sums from its token on, and in the decay of what earlier tokens write.
    return total + sums.sum(keepdims=True) - sums.cumsum() + sums


def _through_activation(
    head: Head,
    chunk: Span,
    c: rd.Scalar,
    d_gate: rd.Tile,
    dg: rd.Array,
    d_a_log: rd.Array | None,
    d_dt_bias: rd.Array | None,
) -> None:
    """Takes `d_gate`, the gradient of what `head.gate` gives for chunk c, back to the gates and their parameters."""
    g, a_log, dt_bias = head.gating
    h = head.h
    raw = g[head.batch, chunk, h].astype(rd.float32)
    if dt_bias is not None:
        raw = raw + dt_bias[h]
    rate = None if a_log is None else a_log[h].astype(rd.float32)

    d_raw = d_gate * rd.derivative(partial(head.activated_gate, a_log=rate), raw)[1]
    dg[head.batch, chunk, h] = d_raw
    if d_a_log is not None and rate is not None:
        d_a_log[h, 0, c] = (d_gate * rd.derivative(partial(head.activated_gate, raw), rate)[1]).sum()
    if d_dt_bias is not None:
        d_dt_bias[h, 0, c] = d_raw.sum(axis=0)


@rd.kernel
def pool(parts: rd.Array, x: rd.Array, dx: rd.Array, *, form: Form, BT: int = 32) -> None:
    """Sums the gradients of a q or k over the batches and heads that share it, and takes them through its norm.

    `x` is that q or k, and `parts` has a gradient for each that shares it. A work item has BT tokens of one head.
    """
    sharers = parts.shape[0] // x.shape[0]
    group = int(parts.shape[2] // x.shape[2])
    for b, block, h in rd.parallel(x.shape[0], rd.cdiv(x.shape[1], BT), x.shape[2]):
        tokens = rd.span(block * BT, BT)
        total = rd.zeros((BT, x.shape[3]))
        for i in range(sharers * group):
            total += parts[b * sharers + i // group, tokens, _sharing_head(h, i, group, x.shape[2], form)]
        if form.normalize:
            # A change along the vector itself leaves the normalised one as it is.
            rows = x[b, tokens, h].astype(rd.float32)
            norm = inverse_norm(rows)[:, None]
            total = (total - rows * (norm * norm * row_dots(rows, total)[:, None])) * norm
        dx[b, tokens, h] = total


def _sharing_head(h: rd.Scalar, i: rd.Scalar, group: int, heads: rd.Scalar, form: Form) -> rd.Scalar:
    """Member `i % group` of the group of value heads that share head h of a q or k that has so many `heads`."""
    if form.tiled:
        return h + i % group * heads
    return h * group + i % group
