"""The two recurrences of the backward pass, which leave the state at each chunk's start and its gradient at the end.

With those and each token's u and dv, every chunk's gradients can be found alone. All is in bfloat16, and q and k are
normalised already. The workspaces are:

    states, d_states    [chunks, heads, values, keys]
    u                   [chunks, heads, values, C]
    solvers             [chunks, heads, C, C]           what turns V less its prediction into u
"""

import raddle as rd
from raddle.kernels.delta.arrays import KEYS, QUERIES, UPDATES, Gating, Sequences
from raddle.kernels.delta.chunk import decays, decays_between, solver
from raddle.kernels.delta.head import Form, Head
from raddle.kernels.delta.segments import segments


@rd.kernel
def forwards(
    k: rd.Array, v: rd.Array, g: rd.Array, beta: rd.Array,
    offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    decayed: rd.Array | None, totals: rd.Array | None,
    initial: rd.Array | None, table: rd.Array | None, starts: rd.Array | None,
    solvers: rd.Array, states: rd.Array, u: rd.Array,
    *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Runs the rule again, without its outputs, and fills `states` and `u`.

    It reads the `solvers` if the chunks are prepared, and otherwise it writes them.

    `S` is the state, and `N` the same in `half`, the type of the products' operands. `U` is what a chunk's tokens write
    to it. `G` has the running sums of the gates. The state decays by `faded` up to each token, by `to_end` from there
    to the chunk's end, and by `keep` over the whole chunk.
    """
    half = form.half
    for segment in segments(form, Sequences(v, offsets), Gating(g, a_log, dt_bias), table, BV):
        head, h, part, values = segment.head, segment.head.h, segment.part, segment.values

        S = segment.first_state(k.shape[3], initial, head.n, starts)
        for t in range(segment.start, segment.end, C):
            at, chunk = (head.chunk(t, C), h), head.span(t, C)
            N = S.astype(half)
            V = v[head.batch, chunk, h, values].T
            states[*at, values, :] = N
            if decayed is not None and totals is not None:
                residuals = (V - N @ decayed[*at, KEYS].T).astype(half)
                U = residuals @ solvers[at].T
                S = S * rd.exp2(totals[at]) + residuals @ decayed[*at, UPDATES]
            else:
                # Solve the chunk.
                K = head.keys(k, chunk).rows
                weight = head.weight(beta, chunk)
                G, faded, to_end, keep = decays(head, t, C)
                keys = K @ K.T * decays_between(G, strictly=True)
                inverse = rd.inverse_lower(keys * weight[:, None]).astype(rd.float16)
                solving = solver(keys.astype(rd.float16), inverse, weight).astype(half)
                # Only the head's first part stores the solver: the others' index is out of range.
                solvers[at[0] + part * solvers.shape[0], h] = solving

                U = (V - N @ K.T * faded).astype(half) @ solving.T
                S = S * keep + (U * to_end).astype(half) @ K
            u[*at, values, :] = U


@rd.kernel
def backwards(
    q: rd.Array, k: rd.Array, d_out: rd.Array, g: rd.Array,
    offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    decayed: rd.Array | None, mixing: rd.Array | None, totals: rd.Array | None, solvers: rd.Array,
    d_final: rd.Array | None, d_states: rd.Array, dv: rd.Array, d_initial: rd.Array | None, scale: rd.Scalar,
    *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Takes the state's gradient from `d_final` back to `d_initial`, last chunk first, and fills `d_states` and `dv`.

    In each chunk, dV is what its u gave to the next state and to the outputs. The state's gradient then decays, gains
    what the queries read from the state, and loses what the keys predicted from it.
    """
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(d_out, offsets)
    half = form.half
    for n, h, part in rd.parallel(sequences.number(), form.value_heads, rd.cdiv(form.values, BV)):
        head = Head(form, sequences, gating, n, h)
        values = rd.span(part * BV, BV)

        dS = form.load_state(d_final, (n, h), values, k.shape[3])
        for step in range(rd.cdiv(head.end - head.start, C) - 1, -1, -1):
            t = head.start + step * C
            at, chunk = (head.chunk(t, C), h), head.span(t, C)
            N = dS.astype(half)
            dO = d_out[head.batch, chunk, h, values].T
            d_states[*at, values, :] = N
            if decayed is not None and mixing is not None and totals is not None:
                Q, K, updates = decayed[*at, QUERIES], decayed[*at, KEYS], decayed[*at, UPDATES]
                dV = N @ updates.T + dO @ mixing[at]
                dS = dS * rd.exp2(totals[at]) + dO @ Q + (-dV).astype(half) @ K
            else:
                Q, K = head.queries(q, chunk).rows, head.keys(k, chunk).rows
                G, faded, to_end, keep = decays(head, t, C)
                scores = (Q @ K.T * decays_between(G) * scale).astype(half)
                dV = (N @ K.T * to_end + dO @ scores).astype(half) @ solvers[at]
                dS = dS * keep + (dO * (faded * scale)).astype(half) @ Q + (dV * -faded).astype(half) @ K
            dv[head.batch, chunk, h, values] = dV.T
        if d_initial is not None:
            form.store_state(d_initial, (n, h), values, dS)
