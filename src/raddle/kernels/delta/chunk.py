"""One chunk of tokens. Its u solve a triangular system whose matrix does not depend on the state."""

from math import inf
from typing import Any, NamedTuple

import raddle as rd
from raddle.kernels.delta.head import Head


class Solved(NamedTuple):
    """What the state meets in a chunk. Each of the three tiles of tokens comes with a factor for each."""

    inverse: Any
    mixing: Any  # from the residuals to the outputs
    weight: Any  # of each residual
    queries: tuple[Any, Any]  # decayed since the chunk's start
    keys: tuple[Any, Any]
    updates: tuple[Any, Any]  # the keys, decayed until its end
    keep: Any  # the decay over the whole of it


def advance(head: Head, t: Any, C: int, values: Any, S: Any, prepared: tuple[Any, ...]) -> tuple[Any, Any]:
    """The chunk's output, before the scale, and the state after it."""
    solved = _solve(head, t, C) if prepared[0] is None else _fetch((head.chunk(t, C), head.h), *prepared)
    inverse, mixing, weight, (Q, to_query), (K, to_key), (update, to_end), keep = solved
    N = S.astype(K.dtype)
    R = ((head.v[head.batch, head.span(t, C), head.h, values].T - (N @ K.T) * to_key) * weight).astype(K.dtype)
    out = (N @ Q.T) * to_query + R @ mixing.T
    return out.T, S * keep + ((R @ inverse.T) * to_end).astype(K.dtype) @ update


def inverse_and_mixing(lower: Any, scores: Any) -> tuple[Any, Any]:
    """With similar keys the scores and the inverse nearly cancel, so they meet in float16's extra bits."""
    inverse = rd.inverse_lower(lower)
    return inverse, scores @ inverse.astype(rd.float16)


def _solve(head: Head, t: Any, C: int) -> Solved:
    """For a gate per head."""
    i, r, g = rd.arange(C), head.span(t, C), head.gates(t, C)
    Q, K, weight, G, total = (
        head.keyed(head.q, r),
        head.keyed(head.k, r),
        head.weight(r),
        g.cumsum(),
        g.sum(keepdims=True),
    )
    source, to_query, to_key, q_norm, factor = G, rd.exp2(G), rd.exp2(G), 1.0, weight
    if head.k_norms is not None:
        q_norm, k_norm = head.keyed(head.q_norms, r), head.keyed(head.k_norms, r)
        source, to_query, to_key, factor = G - rd.log2(k_norm), to_query * q_norm, to_key * k_norm, weight * k_norm
        q_norm = q_norm[:, None]
    to_end, keep = rd.exp2(total - source), rd.exp2(total)
    keys, scores = K @ K.T, Q @ K.T
    decay = rd.exp2(rd.where(i[:, None] >= i, G[:, None] - source, -inf))
    inverse, mixing = inverse_and_mixing(keys * decay * factor[:, None], (scores * decay * q_norm).astype(rd.float16))
    return Solved(
        inverse.astype(K.dtype), mixing.astype(K.dtype), weight, (Q, to_query), (K, to_key), (K, to_end), keep
    )


def _fetch(at: tuple[Any, Any], decayed: Any, squares: Any, totals: Any) -> Solved:
    """For a gate per channel, as `prepare` left it."""
    queries, keys, updates = ((decayed[*at, index], 1.0) for index in range(3))
    return Solved(squares[*at, 0], squares[*at, 1], 1.0, queries, keys, updates, rd.exp2(totals[*at]))
