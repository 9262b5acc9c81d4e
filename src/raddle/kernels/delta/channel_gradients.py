"""What gradients.py does, for KDA, where each key channel has a gate of its own.

The pairs of tokens within a chunk are taken level by level, as in gate_sums.py. Tiles are [key channels, tokens], so
that the decayed queries and keys are left operands, which stay in registers. The gradients of the pairs' products are
right operands, of [writer j, reader i], which all channels share.

The three sums fill the registers. So the work is cut into branches, though those are nearly always taken: ptxas would
otherwise put off the additions to the sums, and spill their terms.
"""

from typing import NamedTuple

import raddle as rd
from raddle.kernels.delta.arrays import Gating, Sequences
from raddle.kernels.delta.gate_sums import GAIN, MOST_NEAR, block_sizes, signs_between, signs_within
from raddle.kernels.delta.gradients import Notes, Swept, diagonal
from raddle.kernels.delta.head import Form, Head
from raddle.kernels.types import DType

# The matrices in `signs`. Those of the levels come last, the smallest blocks' first.
_TO_END, _FADED, _WITHIN, _LEVELS = range(4)


def count_signs(C: int) -> int:
    """How many matrices `list_signs` makes."""
    return _LEVELS + len(block_sizes(C, MOST_NEAR))


@rd.kernel
def list_signs(signs: rd.Array, *, C: int = 64) -> None:
    """Fills `signs`, of [matrices, C, C]. A product of the gates with one of those gives a sum for each token."""
    j, i = rd.arange(C)[:, None], rd.arange(C)
    levels = [signs_between(i, j, size) for size in block_sizes(C, MOST_NEAR)]
    for number, matrix in enumerate([j > i, j <= i, signs_within(i, j, MOST_NEAR), *levels]):
        signs[number] = matrix * (1 / GAIN)


@rd.kernel
def list_owners(v: rd.Array, offsets: rd.Array, owners: rd.Array, *, C: int = 64) -> None:
    """Fills `owners` with the packed sequence of each chunk. The main kernel has no registers to search with."""
    for c in rd.parallel(owners.shape[0]):
        owners[c] = Sequences(v, offsets).owner_of(c, C)


class _Sums(NamedTuple):
    """The gradients so far, each as [channels, C]."""

    dQ: rd.Tile
    dK: rd.Tile
    dG: rd.Tile  # of the gates' running sums


class _Chunk(NamedTuple):
    """Some key channels of one chunk of one head."""

    Q: rd.Tile  # [channels, C]
    K: rd.Tile
    gates: rd.Tile  # as `prepare` has left them
    signs: rd.Array
    tokens: rd.Scalar  # from its start to the sequence's end
    scale: rd.Scalar
    half: DType  # of the products' operands. Q and K may have another type
    helper: str  # the role that works on the pairs

    def decays(self, number: int) -> rd.Tile:
        """The logarithm of a decay for each token and channel. `number` says which matrix of signs sums the gates."""
        return self.gates @ self.signs[number]

    def chosen(self, pairs: rd.Tile, gradients: rd.Tile) -> rd.Tile:
        """The gradients of these pairs, and 0 for the others."""
        with rd.role(self.helper):
            kept = rd.where(pairs, gradients, 0.0)
        return kept


@rd.kernel
def channel_gradients(
    q: rd.Array, k: rd.Array, d_out: rd.Array, gates: rd.Array, signs: rd.Array,
    offsets: rd.Array | None, owners: rd.Array | None,
    swept: Swept[rd.Array], dq: rd.Array, dk: rd.Array, notes: Notes[rd.Array], scale: rd.Scalar,
    *, form: Form, helper: str, BK: int = 128, C: int = 64,
) -> None:  # fmt: skip
    """Sets `dq` and `dk`, which are [batch, length, value heads, keys], and fills the notes.

    A work item has one chunk, and BK key channels of one head. `helper` names the role that works on the pairs.
    """
    assert notes.sums is not None
    sequences, half = Sequences(d_out, offsets), form.half
    for c, h, part in rd.parallel(gates.shape[0], form.value_heads, rd.cdiv(k.shape[3], BK)):
        n = sequences.owner_of(c, C) if owners is None else owners[c]
        head = Head(form, sequences, Gating(gates, None, None), n, h)
        t = head.first_of(c, C)
        rows, channels = head.span(t, C), rd.span(part * BK, BK)
        at = head.batch, rows, h
        j, i = rd.arange(C)[:, None], rd.arange(C)

        Q, K = head.queries(q, rows, channels).rows.T, head.keys(k, rows, channels).rows.T
        dO, dV, U = d_out[at].T, swept.dv[at].T, swept.u[c, h]
        S, dS = swept.states[c, h, :, channels].T, swept.d_states[c, h, :, channels].T
        chunk = _Chunk(Q, K, gates[c, h, :, channels].T, signs, head.end - t, scale, half, helper)

        # The gradient of each pair's product, for token i's key or query with token j's key.
        with rd.role(helper):
            keys = U.T @ dV
            notes.products[c, h, part] = diagonal(keys)
            keys = (-keys).astype(half)
        sums = _through_the_states(chunk, dO, dV, U, S, dS)  # here, so that dO can take dV's bytes of the scratchpad
        with rd.role(helper):
            scores = U.T @ dO * scale
            own = diagonal(scores)
            scores = scores.astype(half)
        if scale != 0:  # a query reads its own token's key, with no decay
            sums = _Sums(sums.dQ + K * own, sums.dK + Q * own, sums.dG)
        for level, size in enumerate(block_sizes(C, MOST_NEAR)):
            if sequences.length > size:
                sums = _between_blocks(chunk, _LEVELS + level, size, scores, keys, sums)
        dQ, dK, dG = sums

        # The pairs within the smallest blocks.
        G = chunk.decays(_WITHIN)
        near = (j // MOST_NEAR == i // MOST_NEAR) & (j % MOST_NEAR < i % MOST_NEAR)
        to = rd.exp2(G).astype(half)
        writers = (K * rd.exp2(-G)).astype(half)
        by_keys = chunk.chosen(near, keys)
        if sequences.length > 1:
            read = writers @ by_keys
            dK = dK + read * to
            dG = dG + read * _anew(K, to)
        by_queries = chunk.chosen(near, scores)
        if scale != 0:
            asked = writers @ by_queries
            dQ = dQ + asked * to
            dG = dG + asked * _anew(Q, to)
        dq[*at, channels] = dQ.T
        if sequences.length > 1:
            written = _decayed(Q, to) @ by_queries.T + _decayed(K, to) @ by_keys.T
            dK = dK + written / to
            dG = dG - written * writers
        dk[*at, channels] = dK.T

        # A gate counts in the running sums from its token on.
        high = dG.astype(half)  # with what it leaves over, that keeps enough digits for what cancels
        onwards = (j >= i).astype(half)
        notes.sums[*at, channels] = (high @ onwards + (dG - high).astype(half) @ onwards).T


def _through_the_states(chunk: _Chunk, dO: rd.Tile, dV: rd.Tile, U: rd.Tile, S: rd.Tile, dS: rd.Tile) -> _Sums:
    """The gradients from writing the next state, and from reading the first. The states are [channels, values]."""
    Q, K, C = chunk.Q, chunk.K, chunk.Q.shape[1]
    i = rd.arange(C)
    kept = (S.astype(rd.float32) * dS).sum(axis=1)
    dK = dS @ U * rd.exp2(chunk.decays(_TO_END))

    # A write is decayed by the last running sum less its own, so the last token's is not. The state is by all of it.
    dG = rd.where(i < min(C, chunk.tokens) - 1, -(K * dK), 0.0)
    G = chunk.decays(_FADED)
    dG = rd.where(i == C - 1, (kept * rd.exp2(G[:, -1]) - dG.sum(axis=1))[:, None], dG)

    faded = rd.exp2(G).astype(chunk.half)
    if chunk.tokens > 0:
        read = S @ dV * faded
        dG = dG - K * read
        dK = dK - read
    dQ = rd.zeros(Q.shape)
    if chunk.scale != 0:
        dQ = S @ dO * faded * chunk.scale
        dG = dG + Q * dQ
    return _Sums(dQ, dK, dG)


def _between_blocks(chunk: _Chunk, number: int, size: int, scores: rd.Tile, keys: rd.Tile, sums: _Sums) -> _Sums:
    """Adds the pairs whose decay is split between two blocks of this size.

    Here the first block's keys only write, and the second's only read, so one tile holds the gradients of both.
    """
    Q, K, (dQ, dK, dG) = chunk.Q, chunk.K, sums
    j, i = rd.arange(Q.shape[1])[:, None], rd.arange(Q.shape[1])
    is_second = i // size % 2 == 1
    pairs = j // size == rd.where(is_second, i // size - 1, -1)

    to = rd.exp2(chunk.decays(number)).astype(chunk.half)
    by_queries = chunk.chosen(pairs, scores)
    decayed = _decayed(K, to)
    if chunk.scale != 0:
        asked = decayed @ by_queries
        dQ = dQ + asked * to
        dG = dG + asked * _anew(Q, to)
    by_keys = chunk.chosen(pairs, keys)
    both = decayed @ by_keys + decayed @ by_keys.T + _decayed(Q, to) @ by_queries.T
    return _Sums(dQ, dK + both * to, dG + rd.where(is_second, both, -both) * _anew(K, to))


def _decayed(x: rd.Tile, decay: rd.Tile) -> rd.Tile:
    """Queries or keys times their decays, in the type of those."""
    return (x * decay).astype(decay.dtype)


def _anew(x: rd.Tile, decay: rd.Tile) -> rd.Tile:
    """The same as `_decayed`, but worked out where it is needed, so that it takes no registers until then."""
    return (x.astype(rd.float32) * decay).astype(decay.dtype)
