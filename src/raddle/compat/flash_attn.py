"""Attention as FlashAttention 2 (`flash_attn`) spells it. The functions take torch tensors.

As keywords, each also takes `out`, `sinks`, and what else version 3, vLLM and SGLang pass to the function of its name.
Those that only tune FlashAttention's own kernels, such as `sm_margin`, have no effect. What Raddle lacks, such as
`attention_chunk`, raises an error. docs/compat.md lists them all.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from raddle.compat import _flash, _flash_cache
from raddle.compat._flash import Window
from raddle.compat._flash_order import order_after
from raddle.compat._signatures import Given, implemented_by

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _attend(given: Given, run: Callable[[Given], Any]) -> Any:
    """Runs a function that has no cache. Where FlashAttention returns its weights as a third result, this has None."""
    results = run(given)
    return (*results, None) if given["return_attn_probs"] else results


def _attend_stacked(given: Given, run: Callable[[Given], Any], name: str, axes: int) -> Any:
    """Runs a function whose argument of this name, with so many axes, has several of q, k and v."""
    given = given | _flash.unstacked(name, given[name], axes)
    if "cu_seqlens" in given:
        given |= {"cu_seqlens_q": given["cu_seqlens"], "cu_seqlens_k": given["cu_seqlens"]}
    return _attend(given, run)


@implemented_by(_attend, _flash.batched, check_order=order_after("v"))
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **kwargs: Any,
) -> Any:
    """Attends within sequences of one length, and returns the output.

    Args:
        q: [batch, queries, heads, dim].
        k: [batch, keys, key heads, dim]. The heads are a multiple of the key heads.
        v: Like `k`, but its head size may differ.
        dropout_p: The chance that each of the softmax's weights is dropped. Pass 0 for evaluation.
        softmax_scale: Multiplies the scores. By default it is dim ** -0.5.
        causal: Each query sees no key after its own. The last query's own key is the last key.
        window_size: How many keys a query sees before its own, and after. -1 or None is no limit. It may be
            None, or a tensor on the CPU.
        softcap: Unless it is 0, a scaled score s becomes softcap * tanh(s / softcap).
        alibi_slopes: [heads] or [batch, heads].
        deterministic: The gradients repeat every bit.
        return_attn_probs: Return `(out, lse, None)`, with the log-sum-exp as [batch, heads, queries].
    """


@implemented_by(_attend, _flash.packed, check_order=order_after("max_seqlen_k"))
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Attends within packed sequences, and returns the output.

    Args:
        q: [all queries, heads, dim].
        k: [all keys, key heads, dim]; or a cache, with four axes.
        v: Like `k`, but its head size may differ.
        cu_seqlens_q: int32 or int64. Sequence b has the queries from `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: Has no effect, and neither has `max_seqlen_k`.
        return_attn_probs: Return `(out, lse, None)`, with the log-sum-exp as [heads, all queries].
        block_table: int32 or int64, with the pages of each sequence. `k` and `v` are then
            [pages, page size, key heads, dim].
        seqused_k: int32 or int64: how many of each sequence's keys count. A cache then needs no `cu_seqlens_k`.

    The rest are as in `flash_attn_func`.
    """


@implemented_by(_flash_cache.cached, check_order=order_after("v"))
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """Appends any `k` and `v` to the caches, in place. Then attends to the caches, and returns the output.

    Args:
        q: [batch, queries, heads, dim]. With version 3's keyword `cu_seqlens_q`, the queries are packed.
        k_cache: [batch, capacity, key heads, dim], or with a table [pages, page size, key heads, dim].
        v_cache: Like `k_cache`, but its head size may differ.
        k: New keys, as [batch, tokens, key heads, dim]. They need `v` and `cache_seqlens` too.
        v: New values.
        rotary_cos: A rotary table, as [positions, pairs], only with `k` and `v`. It rotates the new keys from position
            `cache_seqlens` on. So it does the queries, but with neither `causal` nor a window all have that position.
        rotary_sin: The table's other half.
        cache_seqlens: How many keys each sequence has before the new ones: int32 or int64, or one number for all.
            By default the caches are full. It is not changed.
        cache_batch_idx: int32 or int64, with the row of the caches, or of the table, that each sequence has.
        cache_leftpad: int32 or int64: the place of each sequence's first key. `cache_seqlens` counts the padding too.
        block_table: int32 or int64, with the pages of each sequence. Version 3's `page_table` means the same.
        rotary_interleaved: A pair is channels 2 i and 2 i + 1. Otherwise it is i and i + pairs.
        return_softmax_lse: Return `(out, lse)`.

    `num_splits=1` gives results that do not depend on the rest of the batch, and other values have no effect. The rest
    are as in `flash_attn_func`.
    """


@implemented_by(_attend_stacked, _flash.batched, "qkv", 5, check_order=order_after("qkv"))
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **kwargs: Any,
) -> Any:
    """Does what `flash_attn_func` does, with q, k and v in one tensor of [batch, length, 3, heads, dim]."""


@implemented_by(_attend_stacked, _flash.batched, "kv", 5, check_order=order_after("kv"))
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **kwargs: Any,
) -> Any:
    """Does what `flash_attn_func` does, with k and v in one tensor of [batch, keys, 2, key heads, dim]."""


@implemented_by(_attend_stacked, _flash.packed, "qkv", 4, check_order=order_after("max_seqlen"))
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **kwargs: Any,
) -> Any:
    """Does what `flash_attn_varlen_func` does, with q, k and v in one tensor of [all tokens, 3, heads, dim].

    `cu_seqlens` is for both the queries and the keys.
    """


@implemented_by(_attend_stacked, _flash.packed, "kv", 4, check_order=order_after("max_seqlen_k"))
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **kwargs: Any,
) -> Any:
    """Does what `flash_attn_varlen_func` does, with k and v in one tensor of [all keys, 2, key heads, dim]."""
