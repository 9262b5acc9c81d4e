"""With a gate per key channel, solving a chunk takes far longer than using it, so all are solved side by side first.

The decay between two tokens is taken as the product of theirs from and to a token between them, so neither factor
overflows. That is the middle of the smallest aligned block that holds both.
"""

from typing import Any

import raddle as rd
from raddle.kernels.delta.chunk import inverse_and_mixing
from raddle.kernels.delta.head import Form, Head, down

# Blocks of `near` tokens, up to 8, are not divided further. The floor keeps their factors within bfloat16's range, and
# what it lets through is below fp32's rounding. Gates are summed in float16, whose range `_GAIN` fills.
_FLOOR, _GAIN = -26.0, 1024.0


@rd.kernel
def prepare(
    q: Any, k: Any, v: Any, g: Any, beta: Any, offsets: Any, a_log: Any, dt_bias: Any,
    decayed: Any, mixing: Any, totals: Any, *, form: Form, C: int = 64, near: int = 8,
) -> None:  # fmt: skip
    """Fills three arrays of [chunks, heads, ...].

    `decayed` has the queries and the keys, decayed since the chunk's start, and what each residual adds to the state.
    `mixing` has what each adds to the outputs, and `totals` the sums of the gates.
    """
    for c, h in rd.parallel(totals.shape[0], form.heads[2]):
        head = Head(form, _sequence_of(c, v, offsets, C), h, q, k, v, g, beta, offsets, a_log, dt_bias)
        t = head.start + rd.maximum(c - head.chunk(head.start, C), 0) * C
        if t < head.end:
            _prepare(head, t, C, near, (c, h), decayed, mixing, totals)


def _sequence_of(chunk: Any, v: Any, offsets: Any, C: int) -> Any:
    if offsets is None:
        return chunk // rd.cdiv(v.shape[1], C)
    n = 0
    for bit in range(30, -1, -1):
        later = n + (1 << bit)
        if later < offsets.shape[0] - 1 and offsets[later] // C + later <= chunk:
            n = later
    return n


def _prepare(
    head: Head, t: Any, C: int, near: int, at: tuple[Any, Any], decayed: Any, mixing: Any, totals: Any
) -> None:
    i, j, r, gates = rd.arange(C)[:, None], rd.arange(C), head.span(t, C), rd.maximum(head.gates(t, C), _FLOOR)
    totals[*at] = gates.sum(axis=0)
    g = (gates * _GAIN).astype(rd.float16)
    q, k = head.queries(r), head.keys(r)

    def summed(signs: Any) -> Any:
        """Row i has the sum of the gates j, each with its sign."""
        return (signs * (1 / _GAIN)).astype(rd.float16) @ g

    def faded(x: tuple[Any, Any], G: Any, dtype: Any = rd.float16) -> Any:
        return (x[0] * (rd.exp2(G) * down(x[1]))).astype(dtype)

    G = summed(j <= i)
    for index, x in enumerate((q, k)):
        decayed[*at, index] = faded(x, G, decayed.dtype)
    G = summed((j <= i).astype(rd.float32) - (j < i // near * near + (near + 1) // 2))
    wide = rd.bfloat16 if near > 1 else rd.float16
    sources, keys, queries = faded(k, -G, wide), faded(k, G, wide), faded(q, G, wide)
    lower, scores = (rd.where(j <= i, (x @ sources.T).astype(rd.float16), 0.0) for x in (keys, queries))
    for size in (near << level for level in range((C // near).bit_length() - 1)):
        G = summed((j <= i) ^ (j // size < (i // size | 1)))
        keys, queries, apart = faded(k, G), faded(q, G), (j // size == i // size - 1) & (i // size % 2 == 1)
        lower = rd.where(apart, (keys @ keys.T).astype(rd.float16), lower)
        scores = rd.where(apart, (queries @ keys.T).astype(rd.float16), scores)
    weight, updates = head.weight(r), faded(k, summed(j > i))
    inverse, mixed = inverse_and_mixing(lower * weight[:, None], scores)
    mixing[at], decayed[*at, 2] = mixed * weight, inverse.T @ updates * weight[:, None]
