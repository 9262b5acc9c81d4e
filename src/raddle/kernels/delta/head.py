"""How the kernels read their arguments."""

from dataclasses import dataclass
from math import e, log2
from typing import Any

import raddle as rd

_STEEPEST = -128.0  # exp gives 0 already, and a steeper gate would swallow the others in a running sum


@dataclass(frozen=True)
class Form:
    heads: tuple[int, int, int]  # of q, k and v
    values: int  # the size of its heads
    sharers: tuple[int, int]  # batches of v for each of q, and of k
    half: Any  # the type of the products' operands
    tiled: bool  # value head h has key head h % heads, rather than its group's
    v_first: bool  # states are [values, keys]
    normalize: bool
    beta_sigmoid: int  # the multiple of beta's sigmoid to use; 0 for beta itself
    lower_bound: float | None  # of the gate's activation
    least_beta: float = 0  # in size

    def load(self, state: Any, index: Any, values: Any, keys: int) -> Any:
        if state is None:
            return rd.zeros((values.size, keys))
        return (state[*index, values, :] if self.v_first else state[*index, :, values].T).astype(rd.float32)

    def store(self, state: Any, index: Any, values: Any, S: Any) -> None:
        if self.v_first:
            state[*index, values, :] = S
        else:
            state[*index, :, values] = S.T


def sequences(v: Any, offsets: Any) -> Any:
    return v.shape[0] if offsets is None else offsets.shape[0] - 1


def sequence_of(chunk: Any, v: Any, offsets: Any, C: int) -> Any:
    if offsets is None:
        return chunk // rd.cdiv(v.shape[1], C)
    n = 0
    for bit in range(30, -1, -1):
        later = n + (1 << bit)
        if later < offsets.shape[0] - 1 and offsets[later] // C + later <= chunk:
            n = later
    return n


def inverse_norm(x: Any) -> Any:
    return rd.rsqrt((x * x).sum(axis=-1, keepdims=len(x.shape) == 1) + 1e-6)


def down(norms: Any) -> Any:
    """As a factor for each row."""
    return norms if not getattr(norms, "shape", ()) else norms[:, None]


@dataclass
class Head:
    """Value head h of sequence n. Tokens are given by an index or a span."""

    form: Form
    n: Any
    h: Any
    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any
    offsets: Any
    a_log: Any
    dt_bias: Any
    q_norms: Any = None  # the inverse norms, where they were worked out beforehand
    k_norms: Any = None

    def __post_init__(self) -> None:
        self.start: Any
        if self.offsets is None:
            self.batch, self.start, self.end = self.n, 0, self.v.shape[1]
        else:  # unchecked offsets must not make a long loop
            ends = (rd.minimum(rd.maximum(self.offsets[self.n + i], 0), self.v.shape[1]) for i in range(2))
            self.batch, self.start, self.end = 0, *ends

    def span(self, t: Any, size: int) -> Any:
        return rd.span(t, size, None if self.offsets is None else self.end)

    def chunk(self, t: Any, C: int) -> Any:
        """A number for the chunk that starts there. Packed sequences may leave one unused between them."""
        return t // C + self.n * (rd.cdiv(self.v.shape[1], C) if self.offsets is None else 1)

    def first_of(self, chunk: Any, C: int) -> Any:
        """Its first token, which is past the end if the number is unused."""
        return self.start + rd.maximum(chunk - self.chunk(self.start, C), 0) * C

    def queries(self, tokens: Any, *channels: Any) -> tuple[Any, Any]:
        """With their inverse norms, or else 1."""
        return self._keyed(0, self.q, self.q_norms, tokens, *channels)

    def keys(self, tokens: Any, *channels: Any) -> tuple[Any, Any]:
        return self._keyed(1, self.k, self.k_norms, tokens, *channels)

    def _keyed(self, which: int, x: Any, norms: Any, tokens: Any, *channels: Any) -> tuple[Any, Any]:
        heads = self.form.heads
        head = self.h % heads[which] if self.form.tiled else self.h // (heads[2] // heads[which])
        at = self.batch // self.form.sharers[which], tokens, head
        if not self.form.normalize:
            return x[*at, *channels], 1.0
        return x[at], inverse_norm(x[at].astype(rd.float32)) if norms is None else norms[at]

    def weight(self, tokens: Any) -> Any:
        beta, least = (
            self.activated_beta(self.beta[self.batch, tokens, self.h].astype(rd.float32)),
            self.form.least_beta,
        )
        return rd.where(abs(beta) < least, least, beta) if least else beta

    def activated_beta(self, beta: Any) -> Any:
        return self.form.beta_sigmoid * rd.sigmoid(beta) if self.form.beta_sigmoid else beta

    def gate(self, tokens: Any, channels: Any = slice(None)) -> Any:
        """The logarithm of the decay, in base 2."""
        which = (self.h, channels)[: self.g.ndim - 2]
        g = self.g[self.batch, tokens, *which].astype(rd.float32)
        g = g if self.dt_bias is None else g + self.dt_bias[which]
        return self.activated_gate(g, None if self.a_log is None else self.a_log[self.h])

    def activated_gate(self, g: Any, a_log: Any) -> Any:
        rate = 1.0 if a_log is None else rd.exp(a_log)
        if self.form.lower_bound is not None:
            g = self.form.lower_bound * rd.sigmoid(rate * g)
        elif self.a_log is not None:
            g = -rate * (rd.maximum(g, 0.0) + rd.log1p(rd.exp(-abs(g))))
        return rd.maximum(g, _STEEPEST) * log2(e)

    def gates(self, t: Any, size: int, channels: Any = slice(None)) -> Any:
        """Of these tokens, and 0 past the sequence's end."""
        g, real = self.gate(self.span(t, size), channels), rd.arange(size) < self.end - t
        if self.a_log is None and self.form.lower_bound is None:
            return g
        return rd.where(real if self.g.ndim == 3 else real[:, None], g, 0.0)
