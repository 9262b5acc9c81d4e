"""Calls of the ops at the sizes that `raddle bench` times. Their arrays are `rd.spec`s, so they can only be built."""

from shipped import call

import raddle as rd
from raddle.ops._attention import attention_backward
from raddle.ops._delta import gated_delta_rule_backward


def _bf16(*shape):
    """A spec of bfloat16."""
    return rd.spec(shape, rd.bfloat16)


def _fp32(*shape):
    """A spec of float32."""
    return rd.spec(shape, rd.float32)


def _int32(*shape):
    """A spec of int32."""
    return rd.spec(shape, rd.int32)


def _attention(dim, causal, dtype=rd.bfloat16, **options):
    """Attention on 4 sequences of 4,096 tokens, with 2,048 channels in all the heads together."""
    x = rd.spec((4, 4096, 2048 // dim, dim), dtype)
    return call(rd.ops.attention, x, x, x, causal, **options)


def _same_document(b, h, i, j, documents):
    """A mask that keeps each query within its own document."""
    return documents[b, i] == documents[b, j]


def _packed():
    """Causal attention on 4 packed sequences."""
    x, ends = _bf16(16384, 16, 128), _int32(5)
    return call(rd.ops.attention, x, x, x, True, offsets=ends, key_offsets=ends, check=False)


def _decoding(page):
    """One query for each of 32 sequences, whose 8,192 keys lie in pages of this size."""
    q, cache, pages = _bf16(32, 1, 32, 128), _bf16(32 * 8192 // page, page, 8, 128), _int32(32, 8192 // page)
    return call(rd.ops.attention, q, cache, cache, lengths=_int32(32), pages=pages, check=False)


def _attention_gradients(dim, causal, group=1):
    """The gradients at the sizes of `_attention`, where a `group` of query heads shares each key head."""
    heads = 2048 // dim
    x, keys = _bf16(4, 4096, heads, dim), _bf16(4, 4096, heads // group, dim)
    return call(attention_backward, x, keys, keys, causal, out=x, d_out=x, lse=_fp32(4, heads, 4096))


def _delta(batch, length, kda=False, op=rd.ops.gated_delta_rule, **options):
    """The delta rule with 32 value heads of size 128."""
    keys, v = _bf16(batch, length, 32 if kda else 16, 128), _bf16(batch, length, 32, 128)
    g = _fp32(*v.shape) if kda else _fp32(batch, length, 32)
    return call(op, keys, keys, v, g, _fp32(batch, length, 32), **options)


def _delta_gradients(kda):
    """The delta rule's gradients, on 4 sequences of 4,096 tokens."""
    return _delta(4, 4096, kda, gated_delta_rule_backward, d_out=_bf16(4, 4096, 32, 128))


CALLS = {
    "matmul": call(rd.ops.matmul, _bf16(8192, 8192), _bf16(8192, 8192)),
    "thin-1": call(rd.ops.matmul, _bf16(1, 8192), _bf16(8192, 8192)),
    "thin-128": call(rd.ops.matmul, _bf16(128, 8192), _bf16(8192, 8192)),
    **{f"attention-{dim}": _attention(dim, causal=False) for dim in (64, 128, 256)},
    **{f"causal-{dim}": _attention(dim, causal=True) for dim in (64, 128, 256)},
    "window": _attention(128, True, window=(1023, None)),
    "soft-cap": _attention(128, True, softcap=30.0),
    "alibi": _attention(128, True, alibi=_fp32(16)),
    "documents": _attention(128, True, mask_mod=_same_document, tables=(_int32(4, 4096),)),
    "fp8-attention": _attention(128, False, rd.float8_e4m3),
    "fp8-causal": _attention(128, True, rd.float8_e4m3),
    "packed": _packed(),
    "pages-of-16": _decoding(16),
    "pages-of-256": _decoding(256),
    **{f"gradients-{dim}": _attention_gradients(dim, causal=False) for dim in (64, 96, 128)},
    **{f"causal-gradients-{dim}": _attention_gradients(dim, causal=True) for dim in (64, 96, 128)},
    "grouped-gradients": _attention_gradients(128, causal=True, group=4),
    "delta": _delta(4, 4096),
    "delta-normalising": _delta(4, 4096, normalize_qk=True),
    "delta-segments": _delta(1, 32768),
    "delta-steps": _delta(64, 1, state=_fp32(64, 32, 128, 128)),
    "kda": _delta(4, 4096, kda=True),
    "kda-segments": _delta(1, 32768, kda=True),
    "delta-gradients": _delta_gradients(kda=False),
    "kda-gradients": _delta_gradients(kda=True),
}


def launches(name):
    """The call's kernels, each with its arguments and constants."""
    op, arguments, options = CALLS[name]
    return op._recipe(arguments, options).recipe.launches
