"""Attention as FlashAttention 3 (`flash_attn_interface`) spells it. The functions take torch tensors.

`num_splits`, `pack_gqa`, `sm_margin`, `scheduler_metadata` and the longest lengths only tune FlashAttention's own
kernels, and have no effect. What Raddle lacks, such as `qv` and `attention_chunk`, raises an error. docs/compat.md
lists it.
"""

from typing import Any

from torch import Tensor

from raddle.compat import _flash
from raddle.compat._flash_order import order_after
from raddle.compat._signatures import Given, implemented_by

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def _cached(given: Given) -> Any:
    """Runs the function that has a cache, and pads its results to FlashAttention's four."""
    results = _flash.cached(given)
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
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attends within sequences of one length, and returns the output.

    Args:
        q: [batch, queries, heads, dim].
        k: [batch, keys, key heads, dim]. The heads are a multiple of the key heads.
        v: Like `k`, but its head size may differ.
        softmax_scale: Multiplies the scores. By default it is dim ** -0.5.
        causal: Each query sees no key after its own. The last query's own key is the last key.
        q_descale: Multiplies `q`, as fp8 needs: a number, or float32 that broadcasts to [batch, key heads].
        k_descale: The same for `k`.
        v_descale: The same for `v`.
        window_size: How many keys a query sees before its own, and after. -1 is no limit.
        softcap: Unless it is 0, a scaled score s becomes softcap * tanh(s / softcap).
        deterministic: The gradients repeat every bit.
        return_attn_probs: Return `(out, lse)`, with the log-sum-exp as [batch, heads, queries].

    `qv` and `attention_chunk` must keep their defaults. `num_splits`, `pack_gqa` and `sm_margin` have no effect.
    """


@implemented_by(_flash.packed, check_order=order_after("max_seqlen_k"))
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | float | None = None,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attends within packed sequences, and returns the output.

    Args:
        q: [all queries, heads, dim].
        k: [all keys, key heads, dim]; or a cache, as [batch, capacity, key heads, dim].
        v: Like `k`, but its head size may differ.
        cu_seqlens_q: int32 or int64. Sequence b has the queries from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: Has no effect, and neither has `max_seqlen_k`.
        seqused_q: Must be None.
        seqused_k: int32 or int64, only for a cache: how many keys each sequence has, in place of `cu_seqlens_k`.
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
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends any `k` and `v` to the caches, in place. Then attends to the caches, and returns the output.

    Args:
        q: [batch, queries, heads, dim], or with `cu_seqlens_q` [all queries, heads, dim].
        k_cache: [batch, capacity, key heads, dim], or with a table [pages, page size, key heads, dim].
        v_cache: Like `k_cache`, but its head size may differ.
        k: New keys, as [batch, tokens, key heads, dim]. They need `v` and `cache_seqlens` too. They are divided by
            `k_descale`, unless they have the cache's type.
        v: New values, likewise.
        cache_seqlens: How many keys each sequence has before the new ones: int32 or int64, or one number for all.
            By default the caches are full. It is not changed.
        cache_batch_idx: int32 or int64, with the row of the caches that each sequence has.
        page_table: int32 or int64, with the pages of each sequence.
        cu_seqlens_q: int32 or int64. Sequence b has the queries from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`.
        return_softmax_lse: Return the output, the log-sum-exp and two empty tensors. FlashAttention has the partial
            sums of its splits in their place.

    `rotary_cos`, `rotary_sin`, `rotary_seqlens`, `cache_leftpad` and `cu_seqlens_k_new` must be None.
    `rotary_interleaved`, `max_seqlen_q` and `scheduler_metadata` have no effect. The rest are as in `flash_attn_func`.
    """
