"""How the kernels read their arguments: the options that are fixed at compile time, and one head of one sequence."""

from dataclasses import dataclass
from math import e, log2
from typing import NamedTuple, TypeAlias

import raddle as rd
from raddle.kernels.delta.arrays import Gating, Sequences
from raddle.kernels.indices import narrowed
from raddle.kernels.slots import Slots, slot_in
from raddle.kernels.types import DType, Span

_STEEPEST = -128.0  # exp gives 0 already, and a steeper gate would swallow the others in a running sum
_NORM_EPSILON = 1e-6  # added to a squared length, so that a vector of zeros has a finite inverse norm
_OF_Q, _OF_K, _OF_V = range(3)  # in `Form.heads` and `Form.sharers`

Where: TypeAlias = rd.Scalar | Span  # one token, or several
ALL_CHANNELS = slice(None)


@dataclass(frozen=True)
class Form:
    """The sizes and options that a kernel is compiled for."""

    heads: tuple[int, int, int]  # of q, k and v
    values: int  # the size of v's heads
    sharers: tuple[int, int]  # batches of v for each of q, and of k
    half: DType  # the type of the products' operands
    tiled: bool  # value head h has key head h % heads, rather than its group's
    v_first: bool  # states are [values, keys]
    normalize: bool  # queries and keys are divided by their lengths
    beta_sigmoid: int  # the multiple of beta's sigmoid to use; 0 for beta itself
    lower_bound: float | None  # of the gate's activation
    least_beta: float = 0  # in size; this takes the place of any smaller one
    checkpoint_every: int = 0  # tokens, if there are slots for checkpoints
    splits: bool = False  # some operands of the backward pass have two parts; see splits.py

    @property
    def value_heads(self) -> int:
        """The heads of v, which are those of the state, the gates and the output too."""
        return self.heads[_OF_V]

    def load_state(self, states: rd.Array | None, index: tuple[rd.Scalar, ...], values: Span, keys: int) -> rd.Tile:
        """These value channels of the state at this index, as [values, keys] in fp32. With no states it is 0."""
        if states is None:
            return rd.zeros((values.size, keys))
        if self.v_first:
            return states[*index, values, :].astype(rd.float32)
        return states[*index, :, values].T.astype(rd.float32)

    def store_state(self, states: rd.Array, index: tuple[rd.Scalar, ...], values: Span, S: rd.Tile) -> None:
        """Stores S, of [values, keys], as these value channels of the state at this index."""
        if self.v_first:
            states[*index, values, :] = S
        else:
            states[*index, :, values] = S.T


class Normed(NamedTuple):
    """Queries or keys as they were given, and what each must be multiplied by: its inverse norm, or else 1."""

    rows: rd.Tile
    norms: rd.Tile | float


def inverse_norm(x: rd.Tile) -> rd.Tile:
    """1 / the length of each row. A single vector gives a tile of one element."""
    return rd.rsqrt((x * x).sum(axis=-1, keepdims=len(x.shape) == 1) + _NORM_EPSILON)


def inverse_norm_from(products: rd.Tile) -> rd.Tile:
    """The same for the rows of some x, from the diagonal of x @ x.T."""
    i = rd.arange(products.shape[0])
    return rd.rsqrt(rd.where(i[:, None] == i, products, 0.0).sum(axis=1) + _NORM_EPSILON)


def as_column(norms: rd.Tile | float) -> rd.Tile | float:
    """A number for each row, as a column. One number for all stays as it is."""
    return norms[:, None] if isinstance(norms, rd.Tile) and norms.shape else norms


class Head:
    """Value head h of sequence n, whose tokens lie in `batch` from `start` up to `end`.

    For its betas, and for gates that are per head, h may also be a span of heads.
    """

    def __init__(self, form: Form, sequences: Sequences, gating: Gating, n: rd.Scalar, h: rd.Scalar) -> None:
        self.form, self.sequences, self.gating = form, sequences, gating
        self.n, self.h = n, h
        self.batch: rd.Scalar = n
        self.start: rd.Scalar = 0
        self.end: rd.Scalar = sequences.length
        if sequences.offsets is not None:
            # The ends are kept within the tokens, since unchecked offsets must not make a long loop.
            ends = [rd.minimum(rd.maximum(narrowed(sequences.offsets[n + i]), 0), sequences.length) for i in range(2)]
            self.batch = 0
            self.start, self.end = ends

    # Its tokens and chunks.

    def span(self, t: rd.Scalar, size: int) -> Span:
        """So many tokens from t on. Those past the sequence's end read as 0, and are not written."""
        return rd.span(t, size, stop=None if self.sequences.offsets is None else self.end)

    def chunk(self, t: rd.Scalar, C: int) -> rd.Scalar:
        """A number for the chunk that starts at token t. Packed sequences may leave one unused between them."""
        return t // C + self.n * (rd.cdiv(self.sequences.length, C) if self.sequences.offsets is None else 1)

    def first_of(self, chunk: rd.Scalar, C: int) -> rd.Scalar:
        """The first token of the chunk with this number. It is past the sequence's end if the number is unused."""
        return self.start + rd.maximum(chunk - self.chunk(self.start, C), 0) * C

    def store_checkpoint(self, pool: rd.Array, slots: Slots[rd.Array], t: rd.Scalar, values: Span, S: rd.Tile) -> None:
        """Stores S, which is the state before token t, if that is due and has a slot."""
        every = self.form.checkpoint_every
        if slots.checkpoints is not None and (t - self.start) % every == 0 and t <= self.end:
            slot = slot_in(slots, slots.checkpoints, self.n, (t - self.start) // every - 1)
            if slot >= 0:
                self.form.store_state(pool, (slot, self.h), values, S)

    # Its queries, keys and betas.

    def queries(self, q: rd.Array, tokens: Where, channels: Span | slice = ALL_CHANNELS) -> Normed:
        """Loads the queries of these tokens."""
        return self._normed(_OF_Q, q, tokens, channels)

    def keys(self, k: rd.Array, tokens: Where, channels: Span | slice = ALL_CHANNELS) -> Normed:
        """Loads the keys of these tokens."""
        return self._normed(_OF_K, k, tokens, channels)

    def _normed(self, which: int, x: rd.Array, tokens: Where, channels: Span | slice) -> Normed:
        """Loads from the head and the batch of q or k that this head shares. To be normalised, rows must be whole."""
        form = self.form
        heads = form.heads[which]
        head = self.h % heads if form.tiled else self.h // (form.value_heads // heads)
        at = self.batch // form.sharers[which], tokens, head
        if not form.normalize:
            return Normed(x[*at, channels], 1.0)
        return Normed(x[at], inverse_norm(x[at].astype(rd.float32)))

    def weight(self, betas: rd.Array, tokens: Where) -> rd.Tile:
        """Loads the beta of these tokens, and activates it."""
        beta = self.activated_beta(betas[self.batch, tokens, self.h].astype(rd.float32))
        least = self.form.least_beta
        return rd.where(abs(beta) < least, least, beta) if least else beta

    def activated_beta(self, beta: rd.Tile) -> rd.Tile:
        """The beta that the rule uses, from the one that was given."""
        return self.form.beta_sigmoid * rd.sigmoid(beta) if self.form.beta_sigmoid else beta

    # Its gates.

    def gate(self, tokens: Where, channels: Span | slice = ALL_CHANNELS) -> rd.Tile:
        """Loads the gates of these tokens, and activates them. Each is the logarithm of a decay, in base 2."""
        gates, a_log, dt_bias = self.gating
        which = (self.h, channels) if self.gating.per_channel else (self.h,)
        g = gates[self.batch, tokens, *which].astype(rd.float32)
        if dt_bias is not None:
            g = g + dt_bias[which]
        return self.activated_gate(g, None if a_log is None else a_log[self.h])

    def activated_gate(self, g: rd.Tile, a_log: rd.Scalar | None) -> rd.Tile:
        """The logarithm of the decay, in base 2, from a gate that has its bias already, and the head's `a_log`."""
        rate = 1.0 if a_log is None else rd.exp(a_log)
        if self.form.lower_bound is not None:
            g = self.form.lower_bound * rd.sigmoid(rate * g)
        elif a_log is not None:
            g = -rate * _softplus(g)
        return rd.maximum(g, _STEEPEST) * log2(e)

    def gates(self, t: rd.Scalar, size: int, channels: Span | slice = ALL_CHANNELS) -> rd.Tile:
        """The `gate` of so many tokens from t on, and 0 past the sequence's end."""
        g = self.gate(self.span(t, size), channels)
        real = rd.arange(size) < self.end - t
        if self.gating.a_log is None and self.form.lower_bound is None:  # with no activation, what read as 0 stays 0
            return g
        return rd.where(real[:, None] if self.gating.per_channel else real, g, 0.0)


def _softplus(x: rd.Tile) -> rd.Tile:
    """log(1 + exp(x)), in a form that cannot overflow."""
    return rd.maximum(x, 0.0) + rd.log1p(rd.exp(-abs(x)))
