"""Attention as FlashAttention 2 spells it, with the keywords that version 3 adds. They take torch tensors."""

from collections.abc import Callable
from typing import Any

from raddle.compat import _flash
from raddle.compat._flash_order import checks_order
from raddle.compat._signatures import implemented_by

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

# These say how FlashAttention's own kernels are to work, and change no result.
_HINTS = ("num_splits", "pack_gqa", "sm_margin", "scheduler_metadata", "max_seqlen_q")


def _by_name(given: dict[str, Any], *extras: str) -> dict[str, Any]:
    """Returns a call's arguments with its `kwargs` among them. `extras` are what else those may have."""
    known = (*_flash.UNSUPPORTED, *_flash.DESCALES, *_HINTS, *extras)
    if unknown := [name for name in given["kwargs"] if name not in known]:
        raise TypeError(f"Raddle does not support {', '.join(unknown)}")
    return {**given, **given["kwargs"]}


def _attend(given: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> Any:
    results = run(_by_name(given))
    return (*results, None) if given["return_attn_probs"] else results


def _cached(given: dict[str, Any]) -> Any:
    return _flash.cached(_by_name(given, "page_table", "cu_seqlens_q"))


@checks_order(shared=3)
@implemented_by(_attend, _flash.batched)
def flash_attn_func(
    q: Any, k: Any, v: Any, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None,
    deterministic: bool = False, return_attn_probs: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    """Attends within sequences of one length. With `return_attn_probs`, returns `(out, lse, None)`."""


@checks_order(shared=7)
@implemented_by(_attend, _flash.packed)
def flash_attn_varlen_func(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Any = None, seqused_k: Any = None,
    **kwargs: Any,
) -> Any:  # fmt: skip
    """Attends within packed sequences. With `return_attn_probs`, returns `(out, lse, None)`."""


@checks_order(shared=5)
@implemented_by(_cached)
def flash_attn_with_kvcache(
    q: Any, k_cache: Any, v_cache: Any, k: Any = None, v: Any = None, rotary_cos: Any = None, rotary_sin: Any = None,
    cache_seqlens: Any = None, cache_batch_idx: Any = None, cache_leftpad: Any = None, block_table: Any = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Any = None, num_splits: int = 0,
    return_softmax_lse: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    """Appends `k` and `v` to the caches, and attends to those. With `return_softmax_lse`, returns `(out, lse)`."""
