"""The backward pass's last kernels, which take the gradients through the activations, the norms and shared heads."""

from functools import partial
from math import log
from typing import Generic, NamedTuple

import raddle as rd
from raddle.kernels.delta.arrays import Gating, Sequences
from raddle.kernels.delta.gradients import BY_KEYS, BY_QUERIES, TO_STATE, Notes, row_dots
from raddle.kernels.delta.head import Form, Head, inverse_norm
from raddle.kernels.types import ArrayT, Span


class GateGradients(NamedTuple, Generic[ArrayT]):
    """The gradient of the gates, and each chunk's share in those of their parameters, for `total` to sum."""

    g: ArrayT
    a_log: ArrayT | None  # [heads, 1, chunks]
    dt_bias: ArrayT | None  # the same, and for KDA an axis for the channels after those


@rd.kernel
def finish_heads(
    v: rd.Array, g: rd.Array, beta: rd.Array,
    offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None, notes: Notes[rd.Array],
    d_beta: rd.Array, d_gating: GateGradients[rd.Array] | None,
    *, form: Form, C: int = 64, BH: int = 16,
) -> None:  # fmt: skip
    """Sets `d_beta` from the notes of the main kernel, and the gates' gradients too if there is one gate per head.

    A work item has one chunk of BH heads, since a token's heads lie side by side.
    """
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(v, offsets)
    for c, block in rd.parallel(notes.products.shape[0], rd.cdiv(form.value_heads, BH)):
        h = rd.span(block * BH, BH)
        heads = Head(form, sequences, gating, sequences.owner_of(c, C), h)
        t = heads.first_of(c, C)
        chunk = heads.span(t, C)
        at = heads.batch, chunk, h

        slope = rd.derivative(heads.activated_beta, beta[at].astype(rd.float32))[1]
        weight = heads.weight(beta, chunk)
        d_beta[at] = notes.products[c, h, 0].T / (weight * weight) * slope

        if d_gating is not None and notes.sums is not None and notes.totals is not None:
            d_log = rd.where(rd.arange(C) < heads.end - t, _from_shares(notes.sums, notes.totals, c, h), 0.0)
            _through_activation(heads, chunk, c, d_log.T * log(2), d_gating)


@rd.kernel
def finish_channels(
    v: rd.Array, g: rd.Array, offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    d_activated: rd.Array, d_gating: GateGradients[rd.Array], count: rd.Scalar, *, form: Form, C: int = 64,
) -> None:  # fmt: skip
    """Takes the gradient of KDA's gates through their activation. A work item has one of `count` chunks of one head."""
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(v, offsets)
    for c, h in rd.parallel(count, form.value_heads):
        head = Head(form, sequences, gating, sequences.owner_of(c, C), h)
        chunk = head.span(head.first_of(c, C), C)
        _through_activation(head, chunk, c, d_activated[head.batch, chunk, h] * log(2), d_gating)


def _from_shares(shares: rd.Array, totals: rd.Array, c: rd.Scalar, h: Span) -> rd.Tile:
    """The gradient of the activated gates of chunk c, as [heads, tokens], from the notes of all parts of the keys."""
    parts = tuple(range(shares.shape[2]))
    sums: rd.Scalar = sum(shares[c, h, part, BY_QUERIES] + shares[c, h, part, BY_KEYS] for part in parts)
    total = sum(shares[c, h, part, TO_STATE].sum(axis=1, keepdims=True) + totals[c, h, part, :] for part in parts)
    # A gate counts in the running sums from its token on, and in the decay of what earlier tokens write.
    return total + sums.sum(axis=1, keepdims=True) - sums.cumsum(axis=1) + sums


def _through_activation(
    head: Head, chunk: Span, c: rd.Scalar, d_gate: rd.Tile, d_gating: GateGradients[rd.Array]
) -> None:
    """Takes `d_gate`, the gradient of what `head.gate` gives for chunk c, back to the gates and their parameters.

    Its rows are tokens. Its columns are several heads, or for KDA the channels of one.
    """
    g, a_log, dt_bias = head.gating
    dg, d_a_log, d_dt_bias = d_gating
    h = head.h
    raw = g[head.batch, chunk, h].astype(rd.float32)
    if dt_bias is not None:
        raw = raw + dt_bias[h]
    rate = None if a_log is None else a_log[h].astype(rd.float32)
    if rate is not None and not head.gating.per_channel:
        rate = rate[None, :]

    d_raw = d_gate * rd.derivative(partial(head.activated_gate, a_log=rate), raw)[1]
    dg[head.batch, chunk, h] = d_raw
    if d_a_log is not None and rate is not None:
        d_rate = d_gate * rd.derivative(partial(head.activated_gate, raw), rate)[1]
        d_a_log[h, 0, c] = d_rate.sum() if head.gating.per_channel else d_rate.sum(axis=0)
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
