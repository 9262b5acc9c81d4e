"""Attention as FlashAttention 2 spells it, with the keywords that version 3 adds. They take torch tensors."""

from typing import Any

import torch

from raddle import ops

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

_UNSUPPORTED = ("dropout_p", "rotary_cos", "rotary_sin", "rotary_seqlens", "cache_leftpad", "qv", "attention_chunk")
_UNSUPPORTED_PACKED = ("seqused_q", "cu_seqlens_k_new")
# These say how FlashAttention's own kernels are to work, and change no result.
_HINTS = ("num_splits", "pack_gqa", "sm_margin", "scheduler_metadata", "max_seqlen_q")
_SCALES = ("q_descale", "k_descale", "v_descale")


def _options(kwargs: dict[str, Any], *extras: str, **named: Any) -> dict[str, Any]:
    """The op's. `extras` are what else the function may take in its `kwargs`."""
    unsupported, given = (*_UNSUPPORTED, *_UNSUPPORTED_PACKED), kwargs | named
    if unknown := [name for name in kwargs if name not in (*unsupported, *_HINTS, *_SCALES, *extras)]:
        raise TypeError(f"Raddle does not support {', '.join(unknown)}")
    if used := [name for name in unsupported if torch.is_tensor(given.get(name)) or given.get(name)]:
        raise NotImplementedError(f"Raddle does not support {', '.join(used)}")
    options = {f"{name[0]}_scale": given[name] for name in _SCALES if name in given}
    window = tuple([None if size < 0 else size for size in given["window_size"]])
    return options | {"window": window, "softcap": given["softcap"] or None, "alibi": given["alibi_slopes"]}


def _results(results: Any, with_lse: bool) -> Any:
    return (*results, None) if with_lse else results


def flash_attn_func(
    q: Any, k: Any, v: Any, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None,
    deterministic: bool = False, return_attn_probs: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    options = _options(kwargs, dropout_p=dropout_p, window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes)
    options |= {"return_lse": return_attn_probs, "deterministic": deterministic}
    return _results(ops.attention(q, k, v, causal, softmax_scale, **options), return_attn_probs)


def flash_attn_varlen_func(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Any = None, seqused_k: Any = None,
    **kwargs: Any,
) -> Any:  # fmt: skip
    options = _options(kwargs, dropout_p=dropout_p, window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes)
    if block_table is not None or k.ndim == 4:
        options |= {"pages": block_table, "lengths": cu_seqlens_k.diff() if seqused_k is None else seqused_k}
    elif seqused_k is None:
        options["key_offsets"] = cu_seqlens_k
    else:
        raise NotImplementedError("Raddle does not support seqused_k for packed keys")
    options |= {"offsets": cu_seqlens_q, "return_lse": return_attn_probs, "check": not q.is_cuda}
    options["deterministic"] = deterministic
    return _results(ops.attention(q, k, v, causal, softmax_scale, **options), return_attn_probs)


def flash_attn_with_kvcache(
    q: Any, k_cache: Any, v_cache: Any, k: Any = None, v: Any = None, rotary_cos: Any = None, rotary_sin: Any = None,
    cache_seqlens: Any = None, cache_batch_idx: Any = None, cache_leftpad: Any = None, block_table: Any = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Any = None, num_splits: int = 0,
    return_softmax_lse: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    named = {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "cache_leftpad": cache_leftpad, "softcap": softcap}
    options = _options(
        kwargs, "page_table", "cu_seqlens_q", window_size=window_size, alibi_slopes=alibi_slopes, **named
    )
    tables = [block_table, kwargs.get("page_table"), None if cache_batch_idx is None else cache_batch_idx[:, None]]
    pages, *others = [table for table in tables if table is not None] or [None]
    if others:
        raise ValueError("only one of block_table, page_table and cache_batch_idx can be given")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("to append, give k, v and cache_seqlens")
    lengths, check = cache_seqlens, not q.is_cuda
    if lengths is None and pages is not None:
        lengths = pages.shape[1] * k_cache.shape[1]
    if lengths is not None and not torch.is_tensor(lengths):
        lengths = torch.full(
            (len(q) if q.ndim == 4 else len(k_cache if pages is None else pages),),
            lengths,
            dtype=torch.int32,
            device=q.device,
        )
    options |= {"offsets": kwargs.get("cu_seqlens_q"), "pages": pages, "return_lse": return_softmax_lse, "check": check}
    if k is not None:
        scales = {name: options.get(name) for name in ("k_scale", "v_scale") if k.dtype != k_cache.dtype}
        lengths = ops.append_to_cache(k_cache, v_cache, k, v, lengths, pages, check=check, **scales)
    return ops.attention(q, k_cache, v_cache, causal, softmax_scale, lengths=lengths, **options)
