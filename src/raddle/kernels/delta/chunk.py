"""One chunk of tokens, as products of tiles.

Each token's u depends on those of the tokens before it. Within a chunk that is a triangular system,

    (I + L) U = beta (V - the first state's prediction),    where L[i, j] = beta[i] k[i].k[j] decay[i, j] for j < i.

Its matrix does not depend on the state, so it can be inverted while the chunk before is still at work. An output is
then what its query reads from the first state, plus what it reads from the u of the tokens up to its own.
"""

from math import inf
from typing import NamedTuple

import raddle as rd
from raddle.kernels.delta.arrays import KEYS, QUERIES, UPDATES, Prepared, Tokens
from raddle.kernels.delta.head import Head, as_column, inverse_norm_from
from raddle.kernels.types import Span


class Advanced(NamedTuple):
    """What a chunk gives."""

    outputs: rd.Tile  # [C, values]
    state: rd.Tile  # after its last token


def advance(
    head: Head,
    tokens: Tokens,
    prepared: Prepared[rd.Array] | None,
    t: rd.Scalar,
    C: int,
    values: Span,
    S: rd.Tile,
    scale: rd.Scalar,
) -> Advanced:
    """Takes the state S through the chunk that starts at token t. Those of KDA must be `prepared`."""
    V = tokens.v[head.batch, head.span(t, C), head.h, values].T
    if prepared is None:
        return _with_a_gate_per_head(head, tokens, t, C, V, S, scale)
    return _as_prepared(prepared, (head.chunk(t, C), head.h), V, S, scale)


def _with_a_gate_per_head(
    head: Head, tokens: Tokens, t: rd.Scalar, C: int, V: rd.Tile, S: rd.Tile, scale: rd.Scalar
) -> Advanced:
    """Solves a chunk and applies it.

    Queries and keys stay as they are, and their inverse norms multiply the results of their products. The norms come
    from products too, since the matrix unit has time to spare here and the threads have none.
    """
    half, chunk, normalize = head.form.half, head.span(t, C), head.form.normalize
    i = rd.arange(C)
    g = head.gates(t, C)
    Q = head.queries(tokens.q, chunk).rows.astype(half)
    K = head.keys(tokens.k, chunk).rows.astype(half)
    beta = head.weight(tokens.beta, chunk)

    # The decays, from the running sums of the gates.
    G = g.cumsum()
    total = g.sum(keepdims=True)
    faded = rd.exp2(G)  # from the chunk's start to a token
    to_end = rd.exp2(total - G)
    keep = rd.exp2(total)  # over the whole chunk

    # The system, which does not need the state.
    q_norm = inverse_norm_from(Q @ Q.T) if normalize else 1.0
    products = K @ K.T
    k_norm = inverse_norm_from(products) if normalize else 1.0
    source = G - rd.log2(k_norm) if normalize else G  # for a key that writes
    decay = rd.exp2(rd.where(i[:, None] >= i, G[:, None] - source, -inf))  # to token i from token j
    keys = products * decay * (beta * k_norm)[:, None]

    def scored() -> rd.Tile:
        return (Q @ K.T * decay * as_column(q_norm)).astype(rd.float16)

    # The inverse is faster first, but beside the norms it is slower so.
    if normalize:
        solution = solve(keys, scored())
        mixing, inverse = solution.mixing.astype(half), solution.inverse
    else:
        inverse = rd.inverse_lower(keys)
        mixing = (scored() @ inverse.astype(rd.float16)).astype(half)  # as `solve` has it
    updating = (inverse * as_column(k_norm * to_end)).astype(half)  # from the residuals to the state

    N = S.astype(half)
    residuals = ((V + N @ K.T * (faded * -k_norm)) * beta).astype(half)

    def outputs() -> rd.Tile:
        return (N @ Q.T * (faded * q_norm) + residuals @ mixing.T) * scale

    def next_state() -> rd.Tile:
        return S * keep + (residuals @ updating.T).astype(half) @ K

    # The outputs are faster first, but beside the norms that order would spill registers.
    if normalize:
        state, out = next_state(), outputs()
    else:
        out, state = outputs(), next_state()
    return Advanced(out.T, state)


def _as_prepared(
    prepared: Prepared[rd.Array], at: tuple[rd.Scalar, rd.Scalar], V: rd.Tile, S: rd.Tile, scale: rd.Scalar
) -> Advanced:
    """Applies a chunk that `prepare` has solved. `at` is its number and its head."""
    decayed, mixing, totals = prepared
    N = S.astype(decayed.dtype)
    Q, K, updates = decayed[*at, QUERIES], decayed[*at, KEYS], decayed[*at, UPDATES]
    residuals = (V - N @ K.T).astype(decayed.dtype)
    out = (N @ Q.T + residuals @ mixing[at].T) * scale
    return Advanced(out.T, S * rd.exp2(totals[at]) + residuals @ updates)


class Solution(NamedTuple):
    """Two C x C tiles that act on a chunk's residuals, once those are multiplied by beta."""

    inverse: rd.Tile  # of I + L; it turns them into u
    mixing: rd.Tile  # it turns them into their share of the outputs


def solve(keys: rd.Tile, scores: rd.Tile) -> Solution:
    """Solves a chunk, from L, which lies below the diagonal of `keys`, and the queries' decayed products with the keys.

    The inverse stays in float16, since similar keys nearly cancel. That is also why the outputs have a tile of their
    own: taking them from u in bfloat16 would save a product, but triple their error.
    """
    inverse = rd.inverse_lower(keys).astype(rd.float16)
    return Solution(inverse, scores @ inverse)


def solver(keys: rd.Tile, inverse: rd.Tile, beta: rd.Tile) -> rd.Tile:
    """The tile that turns V less its prediction into u. `keys` is L without its beta.

    That is the inverse times beta. Here both factors of beta come last, so that a tiny one keeps its digits.
    """
    i = rd.arange(beta.shape[0])
    return (rd.where(i[:, None] == i, 1.0, 0.0) - keys @ inverse * beta) * beta[:, None]


class Decays(NamedTuple):
    """Of a chunk with a gate per head."""

    G: rd.Tile  # the running sums of the gates
    faded: rd.Tile  # the decay from the chunk's start to each token
    to_end: rd.Tile  # and from each token to its end
    keep: rd.Tile  # and over all of it


def decays(head: Head, t: rd.Scalar, C: int) -> Decays:
    """The decays of the chunk that starts at token t."""
    g = head.gates(t, C)
    G = g.cumsum()
    total = g.sum(keepdims=True)
    return Decays(G, rd.exp2(G), rd.exp2(total - G), rd.exp2(total))


def decays_between(G: rd.Tile, strictly: bool = False) -> rd.Tile:
    """A tile whose row i has the decays to token i from each token up to it, and then zeros.

    `G` has the running sums of the gates. If `strictly`, the diagonal is 0 too.
    """
    i = rd.arange(G.shape[0])
    return rd.exp2(rd.where(i[:, None] > i if strictly else i[:, None] >= i, G[:, None] - G, -inf))
