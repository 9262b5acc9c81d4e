"""The kernel for decoding, short inputs and fp32, which goes token by token."""

import raddle as rd
from raddle.kernels.clear import first_spare
from raddle.kernels.delta.arrays import Gating, Sequences, Tokens
from raddle.kernels.delta.head import Form, Head
from raddle.kernels.slots import Slots, has_drafts, slot_of
from raddle.kernels.types import Span


@rd.kernel
def recurrent(
    q: rd.Array, k: rd.Array, v: rd.Array, g: rd.Array, beta: rd.Array,
    offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    initial: rd.Array | None, slots: Slots[rd.Array], snapshots: rd.Array | None,
    out: rd.Array, final: rd.Array, scale: rd.Scalar,
    *, form: Form, BV: int = 32,
) -> None:  # fmt: skip
    """Takes each sequence's state from `initial` to `final`, and sets `out`. It clears any spare rows there too.

    `snapshots` is [count, sequences, ...]. Snapshot s is the state s tokens before the end, or else the initial one.
    The states of draft tokens are checkpoints, with one after every token.
    """
    tokens = Tokens(q, k, v, beta)
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(v, offsets)
    for n, h, part in rd.parallel(sequences.number(), form.value_heads, rd.cdiv(form.values, BV)):
        head = Head(form, sequences, gating, n, h)
        slot = slot_of(slots, n)
        values = rd.span(part * BV, BV)

        S = form.load_state(initial, (slot, h), values, k.shape[3])
        if snapshots is not None:
            for s in range(head.end - head.start, snapshots.shape[0]):
                form.store_state(snapshots, (s, n, h), values, S)
        for t in range(head.start, head.end):
            S = step(head, tokens, t, values, S, out, scale)
            head.store_checkpoint(final, slots, t + 1, values, S)
            if snapshots is not None and head.end - 1 - t < snapshots.shape[0]:
                form.store_state(snapshots, (head.end - 1 - t, n, h), values, S)
        if not has_drafts(slots):
            form.store_state(final, (slot, h), values, S)

        if offsets is not None:
            for t in _share_of_spare_rows(offsets, n, sequences.length):
                out[0, t, h, values] = 0.0


def step(
    head: Head, tokens: Tokens, t: rd.Scalar, values: Span, S: rd.Tile, out: rd.Array, scale: rd.Scalar
) -> rd.Tile:
    """Stores the output of token t, and returns the state after it."""
    query, q_norm = head.queries(tokens.q, t)
    key, k_norm = head.keys(tokens.k, t)
    value = tokens.v[head.batch, t, head.h, values]
    weight = head.weight(tokens.beta, t)
    gate = head.gate(t)

    S = S * rd.exp2(gate)
    query = query.astype(rd.float32) * q_norm
    key = key.astype(rd.float32) * k_norm
    u = weight * (value - (S * key).sum(axis=1))
    S = S + u[:, None] * key
    out[head.batch, t, head.h, values] = (S * query).sum(axis=1) * scale
    return S


def _share_of_spare_rows(offsets: rd.Array, n: rd.Scalar, tokens: rd.Scalar) -> range:
    """The spare rows that sequence n clears, which saves a step of decoding the launch of `clear_spare`."""
    first = first_spare(offsets, tokens)
    share = rd.cdiv(tokens - first, offsets.shape[0] - 1)
    return range(first + n * share, min(first + (n + 1) * share, tokens))
