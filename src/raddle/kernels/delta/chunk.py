"""One chunk of tokens. Its u solve a triangular system whose matrix does not depend on the state."""

from math import inf
from typing import Any

import raddle as rd
from raddle.kernels.delta.head import Head, down


def advance(head: Head, t: Any, C: int, values: Any, S: Any, scale: Any, prepared: tuple[Any, ...]) -> tuple[Any, Any]:
    """The chunk's output and the state after it."""
    V = head.v[head.batch, head.span(t, C), head.h, values].T
    if prepared[0] is None:
        return _with_a_gate_per_head(head, t, C, V, S, scale)
    return _as_prepared((head.chunk(t, C), head.h), V, S, scale, *prepared)


def inverse_and_mixing(keys: Any, scores: Any) -> tuple[Any, Any]:
    """What turns the residuals into u, and into outputs. They stay in float16, since similar keys nearly cancel."""
    inverse = rd.inverse_lower(keys).astype(rd.float16)
    return inverse, scores @ inverse


def solver(keys: Any, inverse: Any, beta: Any) -> Any:
    """What turns V less its prediction into u. Both factors of beta come last, so that a tiny one keeps its digits."""
    i = rd.arange(beta.shape[0])
    return (rd.where(i[:, None] == i, 1.0, 0.0) - keys @ inverse * beta) * beta[:, None]


def _with_a_gate_per_head(head: Head, t: Any, C: int, V: Any, S: Any, scale: Any) -> tuple[Any, Any]:
    i, r, g, half = rd.arange(C), head.span(t, C), head.gates(t, C), head.form.half
    (Q, q_norm), (K, k_norm), beta = head.queries(r), head.keys(r), head.weight(r)
    Q, K = Q.astype(half), K.astype(half)
    G, total = g.cumsum(), g.sum(keepdims=True)
    source = G - rd.log2(k_norm) if head.form.normalize else G
    to_query, to_key, to_end, keep = rd.exp2(G) * q_norm, rd.exp2(G) * k_norm, rd.exp2(total - source), rd.exp2(total)
    decay = rd.exp2(rd.where(i[:, None] >= i, G[:, None] - source, -inf))
    keys, scores = K @ K.T * decay * (beta * k_norm)[:, None], (Q @ K.T * decay * down(q_norm)).astype(rd.float16)
    inverse, mixing, N = (x.astype(half) for x in (*inverse_and_mixing(keys, scores), S))
    residuals = ((V - N @ K.T * to_key) * beta).astype(half)
    out = (N @ Q.T * to_query + residuals @ mixing.T) * scale
    return out.T, S * keep + (residuals @ inverse.T * to_end).astype(half) @ K


def _as_prepared(at: Any, V: Any, S: Any, scale: Any, decayed: Any, mixing: Any, totals: Any) -> tuple[Any, Any]:
    (Q, K, updates), N = (decayed[*at, index] for index in range(3)), S.astype(decayed.dtype)
    residuals = (V - N @ K.T).astype(decayed.dtype)
    out = (N @ Q.T + residuals @ mixing[at].T) * scale
    return out.T, S * rd.exp2(totals[at]) + residuals @ updates
