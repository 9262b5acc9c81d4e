"""With a gate per key channel, solving a chunk takes far longer than using it, so all are solved side by side first."""

import raddle as rd
from raddle.kernels.delta.arrays import KEYS, QUERIES, UPDATES, Gating, Prepared, Sequences, Tokens
from raddle.kernels.delta.chunk import solve, solver
from raddle.kernels.delta.gate_sums import MOST_NEAR, GateSums, block_sizes
from raddle.kernels.delta.head import Form, Head, Normed, as_column
from raddle.kernels.delta.splits import split, store_split
from raddle.kernels.types import DType


@rd.kernel
def prepare(
    q: rd.Array, k: rd.Array, v: rd.Array, g: rd.Array, beta: rd.Array,
    offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    decayed: rd.Array, mixing: rd.Array, totals: rd.Array,
    solvers: rd.Array | None = None, gates: rd.Array | None = None, scale: rd.Scalar = 1,
    *, form: Form, C: int = 64, near: int = MOST_NEAR,
) -> None:  # fmt: skip
    """Fills `decayed`, `mixing` and `totals`, which `Prepared` describes. A work item has one chunk of one head.

    The gradients need each chunk's `solver` too, in `solvers`, of [chunks, heads, C, C], and its gates as
    `GateSums` sums them, in `gates`, of [chunks, heads, C, keys]. With those, the outputs' `scale` goes into the
    queries and the mixing. `near` is the size of the smallest blocks in `GateSums`.
    """
    tokens = Tokens(q, k, v, beta)
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(v, offsets)
    prepared = Prepared(decayed, mixing, totals)
    for c, h in rd.parallel(totals.shape[0], form.value_heads):
        head = Head(form, sequences, gating, sequences.owner_of(c, C), h)
        t = head.first_of(c, C)
        if t < head.end:
            _prepare_chunk(head, tokens, c, t, C, near, prepared, solvers, gates, scale)


def _prepare_chunk(
    head: Head,
    tokens: Tokens,
    c: rd.Scalar,
    t: rd.Scalar,
    C: int,
    near: int,
    prepared: Prepared[rd.Array],
    solvers: rd.Array | None,
    gates: rd.Array | None,
    scale: rd.Scalar,
) -> None:
    """Solves chunk c, which starts at token t, and stores the results."""
    decayed, mixing, totals = prepared
    at, chunk = (c, head.h), head.span(t, C)
    i, j = rd.arange(C)[:, None], rd.arange(C)
    sums = GateSums(head, t, C)
    totals[at] = sums.gates.sum(axis=0)
    if gates is not None:
        gates[at] = sums.narrow
    q, k = head.queries(tokens.q, chunk), head.keys(tokens.k, chunk)

    # The queries and the keys that read the chunk's first state.
    G = sums.of(j <= i)
    scaled_q = q if solvers is None else Normed(q.rows, q.norms * scale)
    decayed[*at, QUERIES] = _faded(scaled_q, G, decayed.dtype)
    decayed[*at, KEYS] = _faded(k, G, decayed.dtype)

    # What each key and each query read from the earlier keys: first within the smallest blocks, then level by level.
    G = sums.within(near)
    wide = rd.bfloat16 if near > 1 else rd.float16  # a factor above 1 needs bfloat16's range
    sources, keys, queries = _faded(k, -G, wide), _faded(k, G, wide), _faded(q, G, wide)
    lower = rd.where(j <= i, (keys @ sources.T).astype(rd.float16), 0.0)
    scores = rd.where(j <= i, (queries @ sources.T).astype(rd.float16), 0.0)
    for size in block_sizes(C, near):
        G, apart = sums.between(size)
        keys, queries = _faded(k, G), _faded(q, G)
        lower = rd.where(apart, (keys @ keys.T).astype(rd.float16), lower)
        scores = rd.where(apart, (queries @ keys.T).astype(rd.float16), scores)

    # What each residual adds to the outputs, and to the state at the chunk's end.
    weight = head.weight(tokens.beta, chunk)
    updates = _faded(k, sums.of(j > i))
    inverse, mixed = solve(lower * weight[:, None], scores)
    if solvers is None:
        mixing[at], decayed[*at, UPDATES] = mixed * weight, inverse.T @ updates * weight[:, None]
    else:
        form = head.form
        store_split(form, mixing, *at, split(form, mixed * (weight * scale)))
        decayed[*at, UPDATES] = inverse.T @ updates * weight[:, None]
        store_split(form, solvers, *at, split(form, solver(rd.where(j < i, lower, 0.0), inverse, weight)))


def _faded(x: Normed, G: rd.Tile, dtype: DType = rd.float16) -> rd.Tile:
    """The queries or the keys, normalised, and decayed by 2 to the power of G."""
    return (x.rows * (rd.exp2(G) * as_column(x.norms))).astype(dtype)
