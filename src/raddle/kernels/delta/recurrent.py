"""The kernel for decoding, short inputs and fp32, which goes token by token."""

from typing import Any

import raddle as rd
from raddle.kernels.clear import first_spare
from raddle.kernels.delta.head import Form, Head, sequences


@rd.kernel
def recurrent(
    q: Any, k: Any, v: Any, g: Any, beta: Any, offsets: Any, a_log: Any, dt_bias: Any,
    initial: Any, slots: Any, snapshots: Any, out: Any, final: Any, scale: Any, *, form: Form, BV: int = 32,
) -> None:  # fmt: skip
    """Snapshot s is the state s tokens before the end, or else the initial one."""
    for n, h, part in rd.parallel(sequences(v, offsets), form.heads[2], rd.cdiv(form.values, BV)):
        head = Head(form, n, h, q, k, v, g, beta, offsets, a_log, dt_bias)
        slot, values = n if slots is None else slots[n], rd.span(part * BV, BV)
        S = form.load(initial, (slot, h), values, k.shape[3])
        if snapshots is not None:
            for s in range(head.end - head.start, snapshots.shape[0]):
                form.store(snapshots, (s, n, h), values, S)
        for t in range(head.start, head.end):
            S = step(head, t, values, S, out, scale)
            if snapshots is not None and head.end - 1 - t < snapshots.shape[0]:
                form.store(snapshots, (head.end - 1 - t, n, h), values, S)
        form.store(final, (slot, h), values, S)
        if offsets is not None:
            for t in _share_of_spare_rows(offsets, n, v.shape[1]):
                out[0, t, h, values] = 0.0


def step(head: Head, t: Any, values: Any, S: Any, out: Any, scale: Any) -> Any:
    """Stores the output of token t, and returns the state after it."""
    (query, q_norm), (key, k_norm) = head.queries(t), head.keys(t)
    value, weight, gate = head.v[head.batch, t, head.h, values], head.weight(t), head.gate(t)
    S, query, key = S * rd.exp2(gate), query.astype(rd.float32) * q_norm, key.astype(rd.float32) * k_norm
    u = weight * (value - (S * key).sum(axis=1))
    S = S + u[:, None] * key
    out[head.batch, t, head.h, values] = (S * query).sum(axis=1) * scale
    return S


def _share_of_spare_rows(offsets: Any, n: Any, tokens: Any) -> Any:
    """The spare rows that sequence n clears, which saves a step of decoding the launch of `clear_spare`."""
    first = first_spare(offsets, tokens)
    share = rd.cdiv(tokens - first, offsets.shape[0] - 1)
    return range(first + n * share, min(first + (n + 1) * share, tokens))
