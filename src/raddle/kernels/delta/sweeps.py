"""The two recurrences of the backward pass, which leave the state at each chunk's start and its gradient at the end.

With those and each token's u and dv, every chunk's gradients can be found alone. The operands are in bfloat16, and
splits.py says why some may have two parts. q and k are normalised already. The workspaces are:

    states, d_states    [chunks, heads, values, keys]
    u                   [chunks, heads, values, C]
    solvers             [chunks, heads, C, C]           what turns V less its prediction into u
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import raddle as rd
from raddle.kernels.delta.arrays import KEYS, QUERIES, UPDATES, Gating, Prepared, Sequences, prepared_if_given
from raddle.kernels.delta.chunk import decays, decays_between, solver
from raddle.kernels.delta.head import Form, Head
from raddle.kernels.delta.segments import segments
from raddle.kernels.delta.splits import Split, load_split, split, store_split, times
from raddle.kernels.types import ArrayT, Span


@rd.kernel
def forwards(
    k: rd.Array, k_low: rd.Array | None, v: rd.Array, g: rd.Array, beta: rd.Array,
    offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    decayed: rd.Array | None, totals: rd.Array | None,
    initial: rd.Array | None, table: rd.Array | None, starts: rd.Array | None,
    solvers: rd.Array | None, states: rd.Array, u: rd.Array,
    *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Runs the rule again, without its outputs, and fills `states` and `u`.

    It reads the `solvers` if the chunks are prepared, and otherwise it writes them, if it is given any.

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
            if decayed is not None and totals is not None and solvers is not None:
                residuals = split(form, V - N @ decayed[*at, KEYS].T)
                U = times(residuals, load_split(form, solvers, *at).T)
                S = S * rd.exp2(totals[at]) + residuals.high @ decayed[*at, UPDATES]
            else:
                K = _keys(head, k, k_low, chunk)
                weight = head.weight(beta, chunk)
                G, faded, to_end, keep = decays(head, t, C)
                solving = _solver_of(form, K, G, weight)
                if solvers is not None:  # only the head's first part stores it: the others' index is out of range
                    store_split(form, solvers, at[0] + part * solvers.shape[0], h, solving)

                U = times((V - times(N, K.T) * faded).astype(half), solving.T)
                S = S * keep + (U * to_end).astype(half) @ K.high
            u[*at, values, :] = U


def _keys(head: Head, k: rd.Array, k_low: rd.Array | None, chunk: Span) -> Split:
    """Loads a chunk's keys."""
    return Split(head.keys(k, chunk).rows, None if k_low is None else head.keys(k_low, chunk).rows)


def _solver_of(form: Form, K: Split, G: rd.Tile, weight: rd.Tile) -> Split:
    """Solves a chunk, from its keys, the running sums of its gates, and its betas."""
    keys = times(K, K.T) * decays_between(G, strictly=True)
    inverse = rd.inverse_lower(keys * weight[:, None]).astype(rd.float16)
    return split(form, solver(keys.astype(rd.float16), inverse, weight))


class Reads(NamedTuple, Generic[ArrayT]):
    """What a step of the backward sweep reads, but for the gates and the prepared chunks."""

    q: ArrayT
    k: ArrayT
    k_low: ArrayT | None
    d_out: ArrayT
    beta: ArrayT
    solvers: ArrayT | None  # without them, each chunk is solved again


@rd.kernel
def backwards(
    reads: Reads[rd.Array], g: rd.Array, offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    decayed: rd.Array | None, mixing: rd.Array | None, totals: rd.Array | None,
    d_final: rd.Array | None, table: rd.Array | None, ends: rd.Array | None,
    d_states: rd.Array, dv: rd.Array, d_initial: rd.Array | None, scale: rd.Scalar,
    *, form: Form, BV: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Takes the state's gradient from `d_final` back to `d_initial`, last chunk first, and fills `d_states` and `dv`.

    If sequences may be cut, `table` has their segments, and `ends` the gradients at the ends of those that are.
    """
    prepared = prepared_if_given(decayed, mixing, totals)
    for segment in segments(form, Sequences(reads.d_out, offsets), Gating(g, a_log, dt_bias), table, BV):
        head, h, values = segment.head, segment.head.h, segment.values

        dS = segment.first_state(reads.k.shape[3], d_final, head.n, ends)
        for t in last_first(segment.start, segment.end, C):
            d_states[head.chunk(t, C), h, values, :] = dS.astype(form.half)
            dV, dS = retreat(head, reads, prepared, t, C, values, dS, scale)
            dv[head.batch, head.span(t, C), h, values] = dV.T
        if d_initial is not None and (table is None or segment.start == head.start):
            form.store_state(d_initial, (head.n, h), values, dS)


def last_first(start: rd.Scalar, end: rd.Scalar, C: int) -> Iterator[rd.Scalar]:
    """Yields the first token of each chunk from `start` up to `end`, in reverse."""
    for step in range(rd.cdiv(end - start, C) - 1, -1, -1):
        yield start + step * C


def retreat(
    head: Head,
    reads: Reads[rd.Array],
    prepared: Prepared[rd.Array] | None,
    t: rd.Scalar,
    C: int,
    values: Span,
    dS: rd.Tile,
    scale: rd.Scalar,
) -> tuple[rd.Tile, rd.Tile]:
    """Takes the state's gradient back through the chunk that starts at token t. Returns dV, as [values, C], and that.

    dV is what the chunk's u gave to the next state and to the outputs. The state's gradient then decays, gains what the
    queries read from the state, and loses what the keys predicted from it.
    """
    form, half = head.form, head.form.half
    at, chunk = (head.chunk(t, C), head.h), head.span(t, C)
    N = dS.astype(half)
    dO = reads.d_out[head.batch, chunk, head.h, values].T
    if prepared is not None:
        decayed, mixing, totals = prepared
        Q, K, updates = decayed[*at, QUERIES], decayed[*at, KEYS], decayed[*at, UPDATES]
        dV = N @ updates.T + times(dO, load_split(form, mixing, *at))
        return dV, dS * rd.exp2(totals[at]) + dO @ Q + (-dV).astype(half) @ K

    Q, K = head.queries(reads.q, chunk).rows, _keys(head, reads.k, reads.k_low, chunk)
    G, faded, to_end, keep = decays(head, t, C)
    if reads.solvers is None:
        solving = _solver_of(form, K, G, head.weight(reads.beta, chunk))
    scores = split(form, times(Q, K.T) * decays_between(G) * scale)
    dU = split(form, times(N, K.T) * to_end + times(dO, scores))
    if reads.solvers is not None:  # loaded late, so that its slot is held briefly
        solving = load_split(form, reads.solvers, *at)
    dV = times(dU, solving)
    return dV, times(split(form, dV * -faded), K, dS * keep + (dO * (faded * scale)).astype(half) @ Q)
