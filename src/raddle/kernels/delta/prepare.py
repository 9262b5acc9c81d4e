"""With a gate per key channel, solving a chunk takes far longer than using it, so all are solved side by side first.

The decay between two tokens is taken as the product of theirs from and to a token between them, so neither factor
overflows. That is the middle of the smallest aligned block that holds both.
"""

from typing import Any

import raddle as rd
from raddle.kernels.delta.chunk import inverse_and_mixing, solver
from raddle.kernels.delta.head import Form, Head, down, sequence_of

# Blocks of `near` tokens, up to 8, are not divided further. The floor keeps their factors within bfloat16's range, and
# what it lets through is below fp32's rounding. Gates are summed in float16, whose range `_GAIN` fills.
_FLOOR, _GAIN = -26.0, 1024.0


class Sums:
    """Of a chunk's gates, for each token and channel."""

    def __init__(self, head: Head, t: Any, C: int, channels: Any = slice(None)) -> None:
        self.i, self.j, self.gates = rd.arange(C)[:, None], rd.arange(C), rd.maximum(head.gates(t, C, channels), _FLOOR)
        self.narrow = (self.gates * _GAIN).astype(rd.float16)

    def of(self, signs: Any) -> Any:
        """Row i has the sum of the gates j, each with its sign."""
        return (signs * (1 / _GAIN)).astype(rd.float16) @ self.narrow

    def within(self, near: int) -> Any:
        """From the middle of each token's block."""
        return self.of((self.j <= self.i).astype(rd.float32) - (self.j < self.i // near * near + (near + 1) // 2))

    def sizes(self, near: int) -> list[int]:
        return [near << level for level in range((self.j.shape[0] // near).bit_length() - 1)]

    def between(self, size: int) -> tuple[Any, Any]:
        """To or from the border in each pair of blocks of this size, and the pairs of tokens that it parts."""
        i, j = self.i, self.j
        return self.of((j <= i) ^ (j // size < (i // size | 1))), (j // size == i // size - 1) & (i // size % 2 == 1)


@rd.kernel
def prepare(
    q: Any, k: Any, v: Any, g: Any, beta: Any, offsets: Any, a_log: Any, dt_bias: Any,
    decayed: Any, mixing: Any, totals: Any, solvers: Any = None, scale: Any = 1,
    *, form: Form, C: int = 64, near: int = 8,
) -> None:  # fmt: skip
    """Fills three arrays of [chunks, heads, ...].

    `decayed` has the queries and the keys, decayed since the chunk's start, and what each residual adds to the state.
    `mixing` has what each adds to the outputs, and `totals` the sums of the gates. The gradients need `solvers`
    too, and the outputs' `scale` in the queries and the mixing.
    """
    for c, h in rd.parallel(totals.shape[0], form.heads[2]):
        head = Head(form, sequence_of(c, v, offsets, C), h, q, k, v, g, beta, offsets, a_log, dt_bias)
        t = head.first_of(c, C)
        if t < head.end:
            _prepare(head, t, C, near, (c, h), decayed, mixing, totals, solvers, scale)


def _prepare(
    head: Head,
    t: Any,
    C: int,
    near: int,
    at: tuple[Any, Any],
    decayed: Any,
    mixing: Any,
    totals: Any,
    solvers: Any,
    scale: Any,
) -> None:
    i, j, r, sums = rd.arange(C)[:, None], rd.arange(C), head.span(t, C), Sums(head, t, C)
    totals[*at] = sums.gates.sum(axis=0)
    q, k = head.queries(r), head.keys(r)

    def faded(x: tuple[Any, Any], G: Any, dtype: Any = rd.float16) -> Any:
        return (x[0] * (rd.exp2(G) * down(x[1]))).astype(dtype)

    G = sums.of(j <= i)
    for index, x in enumerate(((q[0], q[1] * scale) if solvers is not None else q, k)):
        decayed[*at, index] = faded(x, G, decayed.dtype)
    G = sums.within(near)
    wide = rd.bfloat16 if near > 1 else rd.float16
    sources, keys, queries = faded(k, -G, wide), faded(k, G, wide), faded(q, G, wide)
    lower, scores = (rd.where(j <= i, (x @ sources.T).astype(rd.float16), 0.0) for x in (keys, queries))
    for size in sums.sizes(near):
        G, apart = sums.between(size)
        keys, queries = faded(k, G), faded(q, G)
        lower = rd.where(apart, (keys @ keys.T).astype(rd.float16), lower)
        scores = rd.where(apart, (queries @ keys.T).astype(rd.float16), scores)
    weight, updates = head.weight(r), faded(k, sums.of(j > i))
    inverse, mixed = inverse_and_mixing(lower * weight[:, None], scores)
    mixing[at], decayed[*at, 2] = (
        mixed * (weight if solvers is None else weight * scale),
        inverse.T @ updates * weight[:, None],
    )
    if solvers is not None:
        solvers[at] = solver(rd.where(j < i, lower, 0.0), inverse, weight)
