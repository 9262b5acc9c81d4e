"""The gradients of q and k, and most of those of the gates and beta, a chunk at a time, from what the sweeps leave.

A token's query and key read the chunk's first state and the earlier tokens' u, and its key writes its own u. So dq has
one term, which is `asked` here, and dk has two: `read` and `written`.

The gradient of the gates' running sum is q dq + k dk for the reading, less k dk for the writing. Both take each pair of
tokens rounded alike, so what should cancel does. The gradient of beta is dv u / beta^2, so beta is kept away from 0.

The kernel here is for a gate per head. channel_gradients.py has KDA's.
"""

from typing import Generic, NamedTuple

import raddle as rd
from raddle.kernels.delta.arrays import Gating, Sequences
from raddle.kernels.delta.chunk import decays, decays_between
from raddle.kernels.delta.head import Form, Head
from raddle.kernels.types import ArrayT

LEAST_BETA = 2.0**-30

# With a gate per head, `Notes.sums` has three shares in the gradient of the gates' running sums.
BY_QUERIES = 0  # q dq
BY_KEYS = 1  # k dk for the reading, less k dk for the writing
TO_STATE = 2  # k dk for just the writing to the next state, which every gate of the chunk decays
SHARES = 3


class Swept(NamedTuple, Generic[ArrayT]):
    """What the sweeps leave."""

    states: ArrayT  # at each chunk's start
    d_states: ArrayT  # at its end
    u: ArrayT
    dv: ArrayT


class Notes(NamedTuple, Generic[ArrayT]):
    """What `finish_heads` needs. The key channels are cut into parts, and each part notes its own share."""

    products: ArrayT  # [chunks, heads, parts, C]: dv u for each token, which is the same in all parts
    # [chunks, heads, parts, SHARES, C]. For KDA it is the gradient of the activated gates, and shaped as they are.
    sums: ArrayT | None = None
    totals: ArrayT | None = None  # [chunks, heads, parts, 1]: what the state's decay adds to every gate's gradient


class _Chunk(NamedTuple):
    """One chunk of one value head, with some of the key channels."""

    head: Head
    t: rd.Scalar  # its first token
    at: tuple[rd.Scalar, rd.Scalar, rd.Scalar]  # in the notes: its number, its head and its part of the keys
    Q: rd.Tile  # [C, keys]
    K: rd.Tile
    dO: rd.Tile  # [C, values]
    dV: rd.Tile
    U: rd.Tile
    S: rd.Tile  # [values, keys]: the state at its start
    dS: rd.Tile  # and the gradient of that at its end


def row_dots(a: rd.Tile, b: rd.Tile) -> rd.Tile:
    """The dot product of each row of `a` with the same row of `b`, in fp32."""
    return (a.astype(rd.float32) * b).sum(axis=1)


def diagonal(x: rd.Tile) -> rd.Tile:
    """The diagonal of a square tile, as a vector."""
    i = rd.arange(x.shape[0])
    return rd.where(i[:, None] == i, x, 0.0).sum(axis=1)


@rd.kernel
def chunk_gradients(
    q: rd.Array, k: rd.Array, d_out: rd.Array, g: rd.Array,
    offsets: rd.Array | None, a_log: rd.Array | None, dt_bias: rd.Array | None,
    swept: Swept[rd.Array], dq: rd.Array, dk: rd.Array, notes: Notes[rd.Array], scale: rd.Scalar,
    *, form: Form, BK: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Sets `dq` and `dk`, which are [batch, length, heads, keys], and fills the notes.

    A work item has one chunk, and BK key channels of one head of `dq` and `dk`. That head sums over a group of value
    heads that share their q and k.
    """
    states, d_states, u, dv = swept
    gating = Gating(g, a_log, dt_bias)
    sequences = Sequences(d_out, offsets)
    group = form.value_heads // int(dq.shape[2])
    for c, shared, part in rd.parallel(states.shape[0], dq.shape[2], rd.cdiv(k.shape[3], BK)):
        n = sequences.owner_of(c, C)
        channels = rd.span(part * BK, BK)
        first_head = Head(form, sequences, gating, n, shared * group)
        t = first_head.first_of(c, C)
        rows = first_head.span(t, C)

        dQ, dK = rd.zeros((C, BK)), rd.zeros((C, BK))
        Q, K = first_head.queries(q, rows, channels).rows, first_head.keys(k, rows, channels).rows
        for h in range(shared * group, (shared + 1) * group):
            head = Head(form, sequences, gating, n, h)
            chunk = _Chunk(
                head,
                t,
                at=(c, h, part),
                Q=Q,
                K=K,
                dO=d_out[head.batch, rows, h],
                dV=dv[head.batch, rows, h],
                U=u[c, h].T,
                S=states[c, h, :, channels],
                dS=d_states[c, h, :, channels],
            )
            dQ, dK = _add_head(chunk, dQ, dK, notes, scale)

        dq[first_head.batch, rows, shared, channels] = dQ
        dk[first_head.batch, rows, shared, channels] = dK


def _add_head(
    chunk: _Chunk, dQ: rd.Tile, dK: rd.Tile, notes: Notes[rd.Array], scale: rd.Scalar
) -> tuple[rd.Tile, rd.Tile]:
    """Adds a value head's share to dQ and dK, and stores its notes."""
    assert notes.sums is not None and notes.totals is not None
    at, Q, K = chunk.at, chunk.Q, chunk.K
    G, faded, to_end, keep = decays(chunk.head, chunk.t, Q.shape[0])

    notes.totals[*at, 0:1] = keep * (chunk.S.astype(rd.float32) * chunk.dS).sum()

    # The queries read the first state, and the u of the tokens up to their own.
    scores = (chunk.dO @ chunk.U.T * decays_between(G) * scale).astype(Q.dtype)
    asked = chunk.dO @ chunk.S * (faded * scale)[:, None] + scores @ K
    notes.sums[*at, BY_QUERIES], dQ = row_dots(Q, asked), dQ + asked

    # So do the keys, to predict their values.
    pairs = chunk.dV @ chunk.U.T
    notes.products[*at], keys = diagonal(pairs), (pairs * -decays_between(G, strictly=True)).astype(Q.dtype)
    read = chunk.dV @ chunk.S * -faded[:, None] + keys @ K
    reading = row_dots(K, read)
    dK = dK + read

    # The keys write to the next state, and for the later keys and queries of this chunk.
    written = chunk.U @ chunk.dS * to_end[:, None]
    notes.sums[*at, TO_STATE] = row_dots(K, written)
    written = written + keys.T @ K + scores.T @ Q
    notes.sums[*at, BY_KEYS] = reading - row_dots(K, written)
    return dQ, dK + written
