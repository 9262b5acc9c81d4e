"""The two recurrences of the backward pass, which leave the state at each chunk's start and its gradient at the end.

Workspaces are [chunks, heads, ...]. With them and each token's u and dv, every chunk's gradients can be found alone.
All is in bfloat16, and q and k are normalised already.
"""

from math import inf
from typing import Any

import raddle as rd
from raddle.kernels.delta.chunk import solver
from raddle.kernels.delta.chunked import segment
from raddle.kernels.delta.head import Form, Head, sequences


def decays(head: Head, t: Any, C: int) -> tuple[Any, Any, Any, Any]:
    """With a gate per head: their running sums; and the decays since the start, to the end, and over the chunk."""
    g = head.gates(t, C)
    G, total = g.cumsum(), g.sum(keepdims=True)
    return G, rd.exp2(G), rd.exp2(total - G), rd.exp2(total)


def between(G: Any, strictly: bool = False) -> Any:
    """Row i has the decays to token i from each one before it."""
    i = rd.arange(G.shape[0])
    return rd.exp2(rd.where(i[:, None] > i if strictly else i[:, None] >= i, G[:, None] - G, -inf))


@rd.kernel
def forwards(
    k: Any, v: Any, g: Any, beta: Any, offsets: Any, a_log: Any, dt_bias: Any, decayed: Any, totals: Any,
    initial: Any, starts: Any, solvers: Any, states: Any, u: Any, *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """It reads the `solvers` if the chunks are prepared, and otherwise writes them, in those items that come first."""
    segments = 1 if starts is None else starts.shape[1]
    for n, h, part, s in rd.parallel(sequences(v, offsets), form.heads[2], rd.cdiv(form.values, BV), segments):
        head, values = Head(form, n, h, None, k, v, g, beta, offsets, a_log, dt_bias), rd.span(part * BV, BV)
        S, start, end = segment(head, s, C, values, initial, n, starts)
        for t in range(start, end, C):
            at, N, V = (head.chunk(t, C), h), S.astype(form.half), v[head.batch, head.span(t, C), h, values].T
            states[*at, values, :] = N
            if decayed is not None:
                residuals = (V - N @ decayed[*at, 1].T).astype(form.half)
                U, S = residuals @ solvers[at].T, S * rd.exp2(totals[at]) + residuals @ decayed[*at, 2]
            else:
                K, weight = head.keys(head.span(t, C))[0], head.weight(head.span(t, C))
                G, faded, to_end, keep = decays(head, t, C)
                keys = K @ K.T * between(G, strictly=True)
                inverse = rd.inverse_lower(keys * weight[:, None]).astype(rd.float16)
                solving = solver(keys.astype(rd.float16), inverse, weight).astype(form.half)
                solvers[at[0] + part * solvers.shape[0], h] = solving  # later parts fall outside, and are dropped
                U = (V - N @ K.T * faded).astype(form.half) @ solving.T
                S = S * keep + (U * to_end).astype(form.half) @ K
            u[*at, values, :] = U


@rd.kernel
def backwards(
    q: Any, k: Any, d_out: Any, g: Any, offsets: Any, a_log: Any, dt_bias: Any, decayed: Any, mixing: Any, totals: Any,
    solvers: Any, d_final: Any, d_states: Any, dv: Any, d_initial: Any, scale: Any, *, form: Form, BV: int = 128,
    C: int = 64,
) -> None:  # fmt: skip
    for n, h, part in rd.parallel(sequences(d_out, offsets), form.heads[2], rd.cdiv(form.values, BV)):
        head, values = Head(form, n, h, q, k, d_out, g, None, offsets, a_log, dt_bias), rd.span(part * BV, BV)
        dS, half = form.load(d_final, (n, h), values, k.shape[3]), form.half
        for step in range(rd.cdiv(head.end - head.start, C) - 1, -1, -1):
            t = head.start + step * C
            at, r, N = (head.chunk(t, C), h), head.span(t, C), dS.astype(half)
            dO, d_states[*at, values, :] = d_out[head.batch, r, h, values].T, N
            if decayed is not None:
                Q, K, updates = (decayed[*at, index] for index in range(3))
                dV = N @ updates.T + dO @ mixing[at]
                dS = dS * rd.exp2(totals[at]) + dO @ Q + (-dV).astype(half) @ K
            else:
                Q, K, (G, faded, to_end, keep) = head.queries(r)[0], head.keys(r)[0], decays(head, t, C)
                scores = (Q @ K.T * between(G) * scale).astype(half)
                dV = (N @ K.T * to_end + dO @ scores).astype(half) @ solvers[at]
                dS = dS * keep + (dO * (faded * scale)).astype(half) @ Q + (dV * -faded).astype(half) @ K
            dv[head.batch, r, h, values] = dV.T
        if d_initial is not None:
            form.store(d_initial, (n, h), values, dS)
