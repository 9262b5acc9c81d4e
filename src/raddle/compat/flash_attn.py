"""Attention as FlashAttention 2 (`flash_attn`) spells it. The functions take torch tensors.

Each also takes version 3's `q_descale`, `k_descale` and `v_descale` as keywords. Keywords that only tune
FlashAttention's own kernels, such as `num_splits`, have no effect. What Raddle lacks, such as dropout, raises an error.
docs/compat.md lists both.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from raddle.compat import _flash
from raddle.compat._flash_order import order_after
from raddle.compat._signatures import Given, implemented_by

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

# These say how FlashAttention's own kernels are to work, and change no result.
_HINTS = ("num_splits", "pack_gqa", "sm_margin", "scheduler_metadata", "max_seqlen_q")
_KEYWORDS = (*_flash.UNSUPPORTED, *_flash.DESCALES, *_HINTS)  # that any function may have in its `kwargs`


def _with_kwargs(given: Given, *extras: str) -> Given:
    """Returns a call's arguments with its `kwargs` among them. `extras` are what else those may have."""
    if unknown := [name for name in given["kwargs"] if name not in _KEYWORDS and name not in extras]:
        raise TypeError(f"Raddle does not support {', '.join(unknown)}")
    return {**given, **given["kwargs"]}


def _attend(given: Given, run: Callable[[Given], Any]) -> Any:
    """Runs a function that has no cache. Where FlashAttention returns its weights as a third result, this has None."""
    results = run(_with_kwargs(given))
    return (*results, None) if given["return_attn_probs"] else results


def _cached(given: Given) -> Any:
    """Runs the function that has a cache."""
    return _flash.cached(_with_kwargs(given, "page_table", "cu_seqlens_q"))


@implemented_by(_attend, _flash.batched, check_order=order_after("v"))
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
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
        dropout_p: Must be 0.
        softmax_scale: Multiplies the scores. By default it is dim ** -0.5.
        causal: Each query sees no key after its own. The last query's own key is the last key.
        window_size: How many keys a query sees before its own, and after. -1 is no limit.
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
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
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
        seqused_k: int32 or int64, only for a cache: how many keys each sequence has, in place of `cu_seqlens_k`.

    The rest are as in `flash_attn_func`.
    """


@implemented_by(_cached, check_order=order_after("v"))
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
    window_size: tuple[int, int] = (-1, -1),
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
        cache_seqlens: How many keys each sequence has before the new ones: int32 or int64, or one number for all.
            By default the caches are full. It is not changed.
        cache_batch_idx: int32 or int64, with the row of the caches that each sequence has.
        block_table: int32 or int64, with the pages of each sequence. Version 3's `page_table` means the same.
        return_softmax_lse: Return `(out, lse)`.

    `rotary_cos`, `rotary_sin` and `cache_leftpad` must be None. `rotary_interleaved` and `num_splits` have no effect.
    The rest are as in `flash_attn_func`.
    """
