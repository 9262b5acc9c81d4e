"""Attention as FlashAttention 3 (`flash_attn_interface`) spells it. The functions take torch tensors.

As keywords, those that attend also take `out`, `sinks`, and what else version 2, vLLM and SGLang pass to the function
of their name. On a cache, `num_splits=1` gives results that do not depend on the rest of the batch. Otherwise it only
tunes FlashAttention's own kernels, and has no effect. Nor have `pack_gqa`, `sm_margin`, `scheduler_metadata` and the
longest lengths. What Raddle lacks, such as `attention_chunk`, raises an error. docs/compat.md lists them all.
"""

from typing import Any

import torch
from torch import Tensor

from raddle.compat import _flash, _flash_cache
from raddle.compat._flash import Window
from raddle.compat._flash_order import order_after
from raddle.compat._signatures import Given, implemented_by
from raddle.ops._combine import combine

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _stacked(given: Given) -> Any:
    """Runs the function that has q, k and v in one tensor."""
    qkv, heads = given["qkv"], given["num_heads_q"]
    if qkv.ndim != 4:
        return _flash.batched(given | _flash.unstacked("qkv", qkv, axes=5))
    if heads is None or not 0 < heads < qkv.shape[2] or (qkv.shape[2] - heads) % 2:
        raise ValueError(f"num_heads_q must leave k and v equal shares of qkv's {qkv.shape[2]} heads, but is {heads}")
    key_heads = (qkv.shape[2] - heads) // 2
    q, k, v = qkv.split([heads, key_heads, key_heads], dim=2)
    return _flash.batched(given | {"q": q, "k": k, "v": v})


def _cached(given: Given) -> Any:
    """Runs the function that has a cache, and pads its results to FlashAttention's four."""
    results = _flash_cache.cached(given)
    if not given["return_softmax_lse"]:
        return results
    out, lse = results
    return out, lse, lse.new_empty(0), lse.new_empty(0)


@implemented_by(_flash.batched, check_order=order_after("v"))
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | float | None = None,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **kwargs: Any,
) -> Any:
    """Attends within sequences of one length, and returns the output.

    Args:
        q: [batch, queries, heads, dim].
        k: [batch, keys, key heads, dim]. The heads are a multiple of the key heads.
        v: Like `k`, but its head size may differ.
        softmax_scale: Multiplies the scores. By default it is dim ** -0.5.
        causal: Each query sees no key after its own. The last query's own key is the last key.
        qv: [batch, queries, heads, dim of v]. A score is then q k' + qv v', and the default scale is that of both head
            sizes together. It is fastest if each key directly follows its value in memory.
        q_descale: Multiplies `q`, as fp8 needs: a number, or float32 that broadcasts to [batch, key heads].
        k_descale: The same for `k`.
        v_descale: The same for `v`.
        window_size: How many keys a query sees before its own, and after. -1 or None is no limit. It may be
            None, or a tensor on the CPU.
        softcap: Unless it is 0, a scaled score s becomes softcap * tanh(s / softcap).
        deterministic: The gradients repeat every bit.
        return_attn_probs: Return `(out, lse)`, with the log-sum-exp as [batch, heads, queries].

    `attention_chunk` must keep its default. `num_splits`, `pack_gqa` and `sm_margin` have no effect.
    """


@implemented_by(_flash.packed, check_order=order_after("max_seqlen_k"))
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | float | None = None,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **kwargs: Any,
) -> Any:
    """Attends within packed sequences, and returns the output.

    Args:
        q: [all queries, heads, dim].
        k: [all keys, key heads, dim]; or a cache, as [batch, capacity, key heads, dim].
        v: Like `k`, but its head size may differ.
        cu_seqlens_q: int32 or int64. Sequence b has the queries from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: Has no effect, and neither has `max_seqlen_k`.
        seqused_q: int32 or int64: how many of each sequence's queries count. The others see no key.
        seqused_k: The same for the keys. A cache then needs no `cu_seqlens_k`.
        return_attn_probs: Return `(out, lse)`, with the log-sum-exp as [heads, all queries].

    The rest are as in `flash_attn_func`.
    """


@implemented_by(_cached, check_order=order_after("v"))
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | float | None = None,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """Appends any `k` and `v` to the caches, in place. Then attends to the caches, and returns the output.

    Args:
        q: [batch, queries, heads, dim], or with `cu_seqlens_q` [all queries, heads, dim].
        k_cache: [batch, capacity, key heads, dim], or with a table [pages, page size, key heads, dim].
        v_cache: Like `k_cache`, but its head size may differ.
        k: New keys, as [batch, tokens, key heads, dim]. They need `v` and `cache_seqlens` too. They are divided by
            `k_descale`, unless they have the cache's type.
        v: New values, likewise.
        rotary_cos: A rotary table, as [positions, pairs], only with `k` and `v`. It rotates the new keys from position
            `cache_seqlens` on. So it does the queries, but with neither `causal` nor a window all have that position.
        rotary_sin: The table's other half.
        cache_seqlens: How many keys each sequence has before the new ones: int32 or int64, or one number for all.
            By default the caches are full. It is not changed.
        cache_batch_idx: int32 or int64, with the row of the caches, or of the table, that each sequence has.
        cache_leftpad: int32 or int64: the place of each sequence's first key. `cache_seqlens` counts the padding too.
        page_table: int32 or int64, with the pages of each sequence.
        cu_seqlens_q: int32 or int64. Sequence b has the queries from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`.
        cu_seqlens_k_new: The same for `k` and `v`, which then have no batch axis. Without them it has no effect.
        rotary_seqlens: int32 or int64: the positions for the rotary table, in place of `cache_seqlens`.
        rotary_interleaved: A pair is channels 2 i and 2 i + 1. Otherwise it is i and i + pairs.
        return_softmax_lse: Return the output, the log-sum-exp and two empty tensors. FlashAttention has the partial
            sums of its splits in their place.

    `max_seqlen_q` and `scheduler_metadata` have no effect. The rest are as in `flash_attn_func`.
    """


@implemented_by(_stacked, check_order=order_after("qkv"))
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | float | None = None,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **kwargs: Any,
) -> Any:
    """Does what `flash_attn_func` does, with q, k and v in one tensor.

    Args:
        qkv: [batch, length, 3, heads, dim]. Or [batch, length, heads + 2 * key heads, dim], with the heads of q, k and
            v in that order.
        num_heads_q: The heads of q, which the second form needs.
    """


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Any:
    """Joins attention's results over separate parts of the keys. Returns `(out, lse)`, and has no gradients.

    Args:
        out_partial: Each part's output, as [parts, batch, queries, heads, dim].
        lse_partial: Each part's log-sum-exp, as float32 of [parts, batch, queries, heads]. Where it is -inf, the
            part's output may be anything. The result has its last three axes.
        out: A tensor of the output's shape and type, which is filled and returned in place of a new one.
        out_dtype: The output's type. By default it is that of `out_partial`.
    """
    return combine(out_partial, lse_partial, out_dtype=out_dtype, out=out)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int | None = None,
    num_heads_kv: int | None = None,
    headdim: int | None = None,
    cache_seqlens: Tensor | None = None,
    *arguments: Any,
    **kwargs: Any,
) -> Tensor:
    """Returns a value for `scheduler_metadata`: an empty int32 tensor, on the device of `cache_seqlens`.

    FlashAttention plans its work here, ahead of the call. Raddle needs no such plan, so the other arguments have no
    effect, however they are spelled.
    """
    if not isinstance(cache_seqlens, Tensor):
        raise TypeError(f"cache_seqlens must be a tensor, not {type(cache_seqlens).__name__}")
    return torch.empty(0, dtype=torch.int32, device=cache_seqlens.device)
