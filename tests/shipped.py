"""Calls of the ops that, between them, launch every shipped kernel. Each is made for a length, and a count of heads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from delta_rule import inputs
from support import normal

import raddle as rd
from raddle.ops._attention import attention_backward, attention_term_backward
from raddle.ops._combine import combine
from raddle.ops._convolution import causal_conv_backward
from raddle.ops._delta import gated_delta_rule_backward
from raddle.ops._rotary import rotate


class Call(NamedTuple):
    """An op, or a function that calls some, with what it is to be given."""

    op: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def call(op, *arguments, **options):
    """A call that is written as usual, but not made yet."""
    return Call(op, arguments, options)


def _qkv(n, heads, dim, dtype=rd.bfloat16):
    """Queries, keys and values for one sequence of n tokens. Two query heads share each key head."""
    q = normal(1, n, 2 * heads, dim, dtype=dtype, seed=0)
    k = normal(1, n, heads, dim, dtype=dtype, seed=1)
    v = normal(1, n, heads, dim, dtype=dtype, seed=2)
    return q, k, v


def _same_parity(b, h, i, j):
    """A mask like a chessboard, whose squares are whole tiles."""
    return (i // 128 + j // 128) % 2 == 0


def _cache(n, heads):
    """The two caches, the lengths and the pages of two sequences, whose pages are out of order."""
    count = rd.cdiv(4 * n + 3, 64)  # for each sequence, with room to append 3 tokens
    caches = [normal(2 * count, 64, heads, 128, seed=seed) for seed in range(2)]
    pages = np.int32(np.arange(2 * count)[::-1].reshape(2, -1))
    return caches, np.int32([4 * n, n]), pages


def _decoding(n, heads):
    """One query for each sequence of a cache."""
    caches, lengths, pages = _cache(n, heads)
    return call(rd.ops.attention, normal(2, 1, 4 * heads, 128), *caches, lengths=lengths, pages=pages, check=False)


def _uneven(n, heads):
    """Packed queries on a cache: one sequence decodes, and the other has many."""
    caches, lengths, pages = _cache(n, heads)
    tables = {"offsets": np.int32([0, 1, 1 + n]), "lengths": lengths, "pages": pages}
    return call(rd.ops.attention, normal(1 + n, 4 * heads, 128), *caches, True, **tables, check=False)


def _slicing(n, heads):
    """The same on a cache with so much room that the keys of up to some hundred queries are split."""
    op, arguments, options = _uneven(n, heads)
    return Call(op, arguments, options | {"pages": np.pad(options["pages"], [(0, 0), (0, 32)], constant_values=-1)})


def _copying(n, heads):
    """Queries on a roomy cache of 8 bits. If there are 128 or more, its keys are first copied."""
    caches = [normal(1, 1024 + n, heads, 64, dtype=FP8, seed=seed) for seed in range(2)]
    return call(rd.ops.attention, normal(1, n, 8 * heads, 64), *caches, True, lengths=np.int32([n + 9]), check=False)


def _chosen(n, heads):
    """Two queries, which each see a list of keys."""
    q, k, v = _qkv(n, heads, 64)
    return call(
        rd.ops.attention, q[:, :2], k, v, chosen=np.int32(np.arange(-1, 2 * n - 1).reshape(1, 2, n)[:, :n] // 2)
    )


def _appended(k_cache, v_cache, *rest, **options):
    """Appends to the caches, and returns them too, after the new lengths."""
    return rd.ops.append_to_cache(k_cache, v_cache, *rest, **options, check=False), k_cache, v_cache


def _appending(n, heads):
    """Adds 3 tokens to each sequence of a cache."""
    caches, lengths, pages = _cache(n, heads)
    new = [normal(2, 3, heads, 128, seed=seed) for seed in range(2)]
    return call(_appended, *caches, *new, lengths, pages)


def _rotary_tables(n):
    """Tables for 32 of a head's channels, with a row for each key that `_cache` has room for."""
    return {"cos": normal(4 * n + 3, 16, seed=0), "sin": normal(4 * n + 3, 16, seed=1)}


def _appending_packed(n, heads):
    """Adds packed tokens to a cache, with rotated keys. The last token is spare."""
    caches, lengths, pages = _cache(n, heads)
    new = [normal(5, heads, 128, seed=seed) for seed in range(2)]
    return call(_appended, *caches, *new, lengths, pages, offsets=np.int32([0, 3, 4]), **_rotary_tables(n))


def _appending_at_slots(n, heads):
    """Writes tokens at a list of slots, of which two are padding."""

    def written(k_cache, v_cache, k, v, slots):
        rd.ops.append_to_cache(k_cache, v_cache, k, v, slots=slots, padding_slot=0, check=False)
        return k_cache, v_cache

    new = [normal(4, heads, 128, seed=seed) for seed in range(2)]
    return call(written, *_cache(n, heads)[0], *new, np.int64([70, -1, 0, 3]))


def _rotating(n, heads):
    """Rotates the neighbouring channels of packed queries."""
    positions, offsets = np.int32([n, 0]), np.int32([0, n // 3, n])
    return call(rotate, normal(n, heads, 64), *_rotary_tables(n).values(), positions, offsets, interleaved=True)


def _delta_into_out(n, heads):
    """The delta rule on spare rows alone, into an array whose heads lie apart."""
    q, k, v, g, beta, _ = _delta(n, heads)
    out = np.ones((1, 2 * heads, n, 64), rd.bfloat16).swapaxes(1, 2)
    return call(rd.ops.gated_delta_rule, q, k, v, g, beta, offsets=np.int32([0]), out=out, check=False)


def _packed(n, heads):
    """Attention on packed sequences. One is empty, and the last rows are spare."""
    ends = np.int32([0, 1, 1, max(1, n // 3), n - n // 8])
    arrays = [x[0] for x in _qkv(n, heads, 64)]
    return call(rd.ops.attention, *arrays, offsets=ends, key_offsets=ends, window=(40, 0), softcap=9.0, check=False)


def _attention_gradients(n, heads, dim, **options):
    """Causal attention with sinks, and then its gradients."""

    def gradients(q, k, v, d_out, sinks, **options):
        out, lse = rd.ops.attention(q, k, v, True, sinks=sinks, return_lse=True, **options)
        return attention_backward(q, k, v, True, sinks=sinks, **options, out=out, d_out=d_out, lse=lse)

    return call(gradients, *_qkv(n, heads, dim), normal(1, n, 2 * heads, dim, seed=3), normal(2 * heads), **options)


def _heads_apart(n, heads):
    """The gradients of a head of 64 in one pass, with enough queries for each head of a group to have its own items."""

    def gradients(q, k, v, d_out):
        out, lse = rd.ops.attention(q, k, v, return_lse=True)
        return attention_backward(q, k, v, any_order=True, out=out, d_out=d_out, lse=lse)

    q, d_out = (normal(1, 2048, 2, 64, seed=seed) for seed in (0, 3))
    return call(gradients, q, *(normal(1, 2 + n % 150, 1, 64, seed=seed) for seed in (1, 2)), d_out)


def _by_distance(s, b, h, i, j, table):
    """A score function that adds a table's entry for each distance."""
    return s + table[(i - j) % 16]


def _term_gradient(term, arrays, **options):
    """Attention, and then the gradient of its bias, its slopes or its first table."""

    def gradient(q, k, v, d_out, **options):
        out, lse = rd.ops.attention(q, k, v, True, **options, return_lse=True)
        return attention_term_backward(q, k, v, True, **options, out=out, d_out=d_out, lse=lse, term=term)

    sinks = normal(arrays[0].shape[-2])  # without them, the gradient for a lone key would be mere rounding noise
    return call(gradient, *arrays, normal(*arrays[0].shape, seed=3), sinks=sinks, **options)


def _slopes_gradient(n, heads):
    """That of the slopes of two packed sequences."""
    ends, slopes = np.int32([0, n // 3, n]), np.full((2, 2 * heads), 0.01, np.float32)
    arrays = [x[0] for x in _qkv(n, heads, 64)]
    return _term_gradient("alibi", arrays, alibi=slopes, offsets=ends, key_offsets=ends, check=False)


def _delta(n, heads, kda=False, dtype=rd.bfloat16):
    """The delta rule's arrays for one sequence, with gates that forget little."""
    return inputs(n, dtype, batch=1, heads=(heads, heads, 2 * heads), kda=kda, steepest=-0.01)


def _packed_delta(n, heads):
    """The delta rule on packed sequences, with spare rows. Its slots are padding, so the pool stays as it is."""
    tables = {"offsets": np.int32([0, n // 3, n - n // 8]), "slots": np.int32([-1, -1])}
    return call(rd.ops.gated_delta_rule, *_delta(n, heads, dtype=rd.float16), **tables, check=False)


def _delta_checkpoints(n, heads):
    """The delta rule on a long packed sequence and a short one. Only the checkpoints' slots are no padding."""
    *given, state = _delta(1024 + n, heads)
    tables = {"offsets": np.int32([0, 9, 1024 + n]), "slots": np.int32([0, 0]), "padding_slot": 0}
    checkpoints = {"checkpoint_slots": np.int32([[-1, -1], [2, 1]]), "checkpoint_every": 448}
    return call(rd.ops.gated_delta_rule, *given, state.repeat(3, axis=0), **tables, **checkpoints, check=False)


def _convolving(n, heads):
    """The convolution on packed sequences, with spare rows."""
    channels = 300 * heads
    given = normal(1, n, channels), normal(channels, 4), normal(channels), normal(2, 3, channels)
    return call(rd.ops.causal_conv, *given, np.int32([0, n // 3, n - n // 8]), silu=True, check=False)


def _convolution_gradients(n, heads):
    """Its gradients, from those of the output and of the final state."""
    x, weight, bias, state, offsets = _convolving(n, heads).arguments
    return call(causal_conv_backward, x, weight, bias, state, offsets, silu=True, d_out=x * x, d_final=-state)


def _delta_gradients(n, heads, kda, dtype=rd.bfloat16):
    """The delta rule's gradients, through its norms and its gates' activation."""
    given = _delta(n, heads, kda, dtype)
    options = {"normalize_qk": True, "a_log": np.full(2 * heads, -4, np.float32)}
    if kda:  # packed, since that takes one more kernel
        options |= {"offsets": np.int32([0, n]), "check": False}
    return call(gated_delta_rule_backward, *given, d_out=normal(*given[2].shape, dtype=dtype), **options)


FP8 = rd.float8_e4m3

# Each takes a length n and a count of heads h. The matrix products use h to grow their sizes.
CALLS = {
    "matmul": lambda n, h: call(rd.ops.matmul, normal(n * h, 136), normal(136, 264 * h)),
    "misaligned-batch": lambda n, h: call(rd.ops.matmul, normal(2 * h, n, 75), normal(75, 64), a_scale=0.5),
    "thin": lambda n, h: call(rd.ops.matmul, normal(3, 2048 * h), normal(n, 2048 * h).T),
    "fp8-matmul": lambda n, h: call(rd.ops.matmul, normal(n, 256 * h, dtype=FP8), normal(80, 256 * h, dtype=FP8).T),
    "attention": lambda n, h: call(rd.ops.attention, *_qkv(n, h, 128), True),
    "masked": lambda n, h: call(rd.ops.attention, *_qkv(n, h, 64), mask_mod=_same_parity),
    "fp8-attention": lambda n, h: call(rd.ops.attention, *_qkv(n, h, 128, FP8)),
    "packed": _packed,
    "decoding": _decoding,
    "uneven": _uneven,
    "slicing": _slicing,
    "copying": _copying,
    "chosen": _chosen,
    "appending": _appending,
    "appending-packed": _appending_packed,
    "appending-at-slots": _appending_at_slots,
    "rotating": _rotating,
    "combining": lambda n, h: call(
        combine, *[normal(3, 1, 1 + n % 7, h, *dim, dtype=rd.float32) for dim in ([64], [])]
    ),
    "gradients-64": lambda n, h: _attention_gradients(n, h, 64),
    "gradients-128": lambda n, h: _attention_gradients(n, h, 128),
    "gradients-512": lambda n, h: _attention_gradients(n, h, 512),
    "dropout-gradients": lambda n, h: _attention_gradients(n, h, 64, dropout=0.2, seed=np.int64([1 << 40])),
    "bias-gradient": lambda n, h: _term_gradient("bias", _qkv(n, h, 64), bias=normal(n, n)),
    "slopes-gradient": _slopes_gradient,
    "table-gradient": lambda n, h: _term_gradient(
        "tables", _qkv(n, h, 64), score_mod=_by_distance, tables=(normal(16),)
    ),
    "gradients-in-any-order": _heads_apart,
    "delta-steps": lambda n, h: call(rd.ops.gated_delta_rule, *_delta(1 + n % 16, h)),
    "delta-segments": lambda n, h: call(rd.ops.gated_delta_rule, *_delta(1024 + n, h), normalize_qk=True),
    "packed-delta": _packed_delta,
    "delta-checkpoints": _delta_checkpoints,
    "convolving": _convolving,
    "convolution-gradients": _convolution_gradients,
    "delta-into-out": _delta_into_out,
    "kda": lambda n, h: call(rd.ops.gated_delta_rule, *_delta(n, h, kda=True)),
    "delta-gradients": lambda n, h: _delta_gradients(n, h, kda=False),
    "delta-segments-gradients": lambda n, h: _delta_gradients(1024 + n, h, kda=False),
    "half-delta-gradients": lambda n, h: _delta_gradients(n, h, kda=False, dtype=rd.float16),
    "kda-gradients": lambda n, h: _delta_gradients(n, h, kda=True),
}


def listed(results):
    """An op's results as a list, even if there is only one."""
    return list(results) if isinstance(results, tuple) else [results]
