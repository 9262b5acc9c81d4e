"""The gated delta rule's forward pass, for Gated DeltaNet (a gate per head) and KDA (a gate per key channel).

For each token:  S = exp(g) S;  u = beta (v - S' k);  S = S + k u';  out = scale S' q.

Arrays are [batch, length, heads, ...], or one batch that `offsets` cuts into sequences. A work item has BV value
channels of one head, and holds its state transposed, so that each result is the next product's left operand.
"""

from dataclasses import dataclass
from math import e, inf, log2
from typing import Any

import raddle as rd

_STEEPEST = -128.0  # exp gives 0 already, and a steeper gate would swallow the others in a running sum


@dataclass(frozen=True)
class Form:
    """How the arguments are to be read."""

    tiled: bool  # value head h has key head h % heads, rather than its group's
    v_first: bool  # states are [values, keys]
    normalize: bool
    beta_sigmoid: int  # the multiple of beta's sigmoid to use; 0 for beta itself
    lower_bound: float | None  # of the gate's activation

    def vectors(self, x: Any, v: Any, b: Any, tokens: Any, h: Any) -> Any:
        """The queries or keys that go with these values."""
        head = h % x.shape[2] if self.tiled else h // (v.shape[2] // x.shape[2])
        tile = x[b // (v.shape[0] // x.shape[0]), tokens, head, :]
        if not self.normalize:
            return tile
        wide = tile.astype(rd.float32)
        return wide * rd.rsqrt((wide * wide).sum(axis=-1, keepdims=True) + 1e-6)

    def weight(self, beta: Any) -> Any:
        return self.beta_sigmoid * rd.sigmoid(beta) if self.beta_sigmoid else beta.astype(rd.float32)

    def gate(self, g: Any, a_log: Any, dt_bias: Any, h: Any) -> Any:
        """The logarithm of the decay, in base 2."""
        g = g.astype(rd.float32) if dt_bias is None else g.astype(rd.float32) + dt_bias[h]
        rate = 1.0 if a_log is None else rd.exp(a_log[h])
        if self.lower_bound is not None:
            g = self.lower_bound * rd.sigmoid(rate * g)
        elif a_log is not None:
            g = -rate * (rd.maximum(g, 0.0) + rd.log1p(rd.exp(-abs(g))))
        return rd.maximum(g, _STEEPEST) * log2(e)

    def load(self, state: Any, n: Any, h: Any, values: Any, shape: Any) -> Any:
        if state is None:
            return rd.zeros(shape)
        return (state[n, h, values, :] if self.v_first else state[n, h, :, values].T).astype(rd.float32)

    def store(self, state: Any, index: Any, values: Any, S: Any) -> None:
        if self.v_first:
            state[*index, values, :] = S
        else:
            state[*index, :, values] = S.T


def _tokens(offsets: Any, n: Any, length: Any) -> tuple[Any, Any, Any]:
    """Sequence n's batch, first token and end."""
    return (n, 0, length) if offsets is None else (0, offsets[n], offsets[n + 1])


@rd.kernel
def chunked(
    q: Any, k: Any, v: Any, g: Any, beta: Any, initial: Any, offsets: Any, a_log: Any, dt_bias: Any,
    out: Any, final: Any, scale: Any, *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Within a chunk the u solve a triangular system, whose matrix does not depend on the state. One gate per head."""
    (_, T, H, DV), half = v.shape, v.dtype
    for n, h, part in rd.parallel(final.shape[0], H, rd.cdiv(DV, BV)):
        (b, start, end), values = _tokens(offsets, n, T), rd.span(part * BV, BV)
        S, i, j = form.load(initial, n, h, values, (BV, k.shape[3])), rd.arange(C)[:, None], rd.arange(C)
        for t in range(start, end, C):
            r, real = rd.span(t, C, None if offsets is None else end), j < end - t
            Q, K = (form.vectors(x, v, b, r, h).astype(half) for x in (q, k))
            G = rd.where(real, form.gate(g[b, r, h], a_log, dt_bias, h), 0.0).cumsum()
            weight, last = form.weight(beta[b, r, h]), G[-1]
            decay = rd.exp2(rd.where(i >= j, G[:, None] - G, -inf))
            X = rd.inverse_lower(K @ K.T * decay * weight[:, None]) * weight
            # With similar keys these two nearly cancel, so they meet in float16's extra bits, before either meets v.
            mixing = (Q @ K.T * decay).astype(rd.float16) @ X.astype(rd.float16) * scale
            N, since_start = S.astype(half), rd.exp2(G)
            R = (v[b, r, h, values].T - (N @ K.T) * since_start).astype(half)
            out[b, r, h, values] = ((N @ Q.T) * (since_start * scale) + R @ mixing.astype(half).T).T
            U = R @ X.astype(half).T
            S = S * rd.exp2(last) + (U * rd.exp2(last - G)).astype(half) @ K
        form.store(final, (n, h), values, S)


@rd.kernel
def recurrent(
    q: Any, k: Any, v: Any, g: Any, beta: Any, initial: Any, offsets: Any, a_log: Any, dt_bias: Any,
    out: Any, final: Any, scale: Any, snapshots: Any, *, form: Form, BV: int = 32,
) -> None:  # fmt: skip
    """Token by token, in fp32. Snapshot s is the state s tokens before the end, or else the initial one."""
    _, T, H, DV = v.shape
    for n, h, part in rd.parallel(final.shape[0], H, rd.cdiv(DV, BV)):
        (b, start, end), values = _tokens(offsets, n, T), rd.span(part * BV, BV)
        S = form.load(initial, n, h, values, (BV, k.shape[3]))
        if snapshots is not None:
            for s in range(end - start, snapshots.shape[0]):
                form.store(snapshots, (s, n, h), values, S)
        for t in range(start, end):
            query, key = (form.vectors(x, v, b, t, h).astype(rd.float32) for x in (q, k))
            S = S * rd.exp2(form.gate(g[b, t, h], a_log, dt_bias, h))
            u = form.weight(beta[b, t, h]) * (v[b, t, h, values] - (S * key).sum(axis=1))
            S = S + u[:, None] * key
            out[b, t, h, values] = (S * query).sum(axis=1) * scale
            if snapshots is not None and end - 1 - t < snapshots.shape[0]:
                form.store(snapshots, (end - 1 - t, n, h), values, S)
        form.store(final, (n, h), values, S)
