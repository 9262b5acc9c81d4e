"""Attention as FlashAttention 3 (`flash_attn_interface`) spells it. The functions take torch tensors."""

from typing import Any

from raddle.compat import _flash
from raddle.compat._flash_order import checks_order
from raddle.compat._signatures import implemented_by

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def _cached(given: dict[str, Any]) -> Any:
    results = _flash.cached(given)
    if not given["return_softmax_lse"]:
        return results
    out, lse = results
    return out, lse, lse.new_empty(0), lse.new_empty(0)


@checks_order(shared=3)
@implemented_by(_flash.batched)
def flash_attn_func(
    q: Any, k: Any, v: Any, softmax_scale: float | None = None, causal: bool = False, qv: Any = None,
    q_descale: Any = None, k_descale: Any = None, v_descale: Any = None, window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Attends within sequences of one length. With `return_attn_probs`, returns `(out, lse)`."""


@checks_order(shared=7)
@implemented_by(_flash.packed)
def flash_attn_varlen_func(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: int, max_seqlen_k: int,
    seqused_q: Any = None, seqused_k: Any = None, softmax_scale: float | None = None, causal: bool = False,
    qv: Any = None, q_descale: Any = None, k_descale: Any = None, v_descale: Any = None,
    window_size: tuple[int, int] = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Attends within packed sequences. With `return_attn_probs`, returns `(out, lse)`."""


@checks_order(shared=5)
@implemented_by(_cached)
def flash_attn_with_kvcache(
    q: Any, k_cache: Any, v_cache: Any, k: Any = None, v: Any = None, qv: Any = None, rotary_cos: Any = None,
    rotary_sin: Any = None, cache_seqlens: Any = None, cache_batch_idx: Any = None, cache_leftpad: Any = None,
    page_table: Any = None, cu_seqlens_q: Any = None, cu_seqlens_k_new: Any = None, max_seqlen_q: int | None = None,
    rotary_seqlens: Any = None, q_descale: Any = None, k_descale: Any = None, v_descale: Any = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Any = None,
    num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Appends `k` and `v` to the caches, and attends to those.

    With `return_softmax_lse`, returns the output, the log-sum-exp and two empty tensors. FlashAttention has the partial
    sums of its splits in their place.
    """
