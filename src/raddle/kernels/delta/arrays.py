"""The arrays that travel together. The package's docstring has their shapes."""

from typing import Generic, NamedTuple

import raddle as rd
from raddle.kernels.indices import narrowed
from raddle.kernels.types import ArrayT


class Inputs(NamedTuple, Generic[ArrayT]):
    """All that the rule reads, but for the state. The kernels take these first, in this order."""

    q: ArrayT
    k: ArrayT
    v: ArrayT
    g: ArrayT
    beta: ArrayT
    offsets: ArrayT | None
    a_log: ArrayT | None
    dt_bias: ArrayT | None


class Tokens(NamedTuple):
    """What each token reads from the state, and writes to it."""

    q: rd.Array
    k: rd.Array
    v: rd.Array
    beta: rd.Array


class Gating(NamedTuple):
    """The gates, and the parameters of their activation."""

    g: rd.Array
    a_log: rd.Array | None
    dt_bias: rd.Array | None

    @property
    def per_channel(self) -> bool:
        """Whether each key channel has a gate of its own, as in KDA."""
        return self.g.ndim == 4


class Sequences(NamedTuple):
    """How the tokens are cut into sequences."""

    like: rd.Array  # any array of [batch, length, ...]; only its shape is read
    offsets: rd.Array | None

    @property
    def length(self) -> rd.Scalar:
        """The tokens of each sequence, or of all together if they are packed."""
        return self.like.shape[1]

    def number(self) -> rd.Scalar:
        """How many there are."""
        return self.like.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    def owner_of(self, chunk: rd.Scalar, C: int) -> rd.Scalar:
        """The sequence that has the chunk of this number: the last that starts no later. See `Head.chunk`."""
        offsets = self.offsets
        if offsets is None:
            return chunk // rd.cdiv(self.length, C)
        n = 0
        for bit in range(30, -1, -1):  # those of an int32 that is not negative
            later = n + (1 << bit)
            if later < offsets.shape[0] - 1 and narrowed(offsets[later]) // C + later <= chunk:
                n = later
        return n


# Along the third axis of `Prepared.decayed`.
QUERIES, KEYS, UPDATES = range(3)


class Prepared(NamedTuple, Generic[ArrayT]):
    """What `prepare` leaves for each of KDA's chunks."""

    # [chunks, heads, 3, C, keys]: the queries and the keys, decayed since the chunk's start, and the updates, which
    # are what each residual adds to the state.
    decayed: ArrayT
    mixing: ArrayT  # [chunks, heads, C, C]: what each residual adds to each output
    totals: ArrayT  # [chunks, heads, keys]: the sums of the gates


def prepared_if_given(
    decayed: rd.Array | None, mixing: rd.Array | None, totals: rd.Array | None
) -> Prepared[rd.Array] | None:
    """The three arrays together, or None if the chunks are not prepared."""
    if decayed is None or mixing is None or totals is None:
        return None
    return Prepared(decayed, mixing, totals)
