"""What FlashAttention's two versions share. Each function takes all of a call's arguments, by name."""

from typing import Any

import torch

from raddle import ops
from raddle.compat._arguments import check_scale, is_used

UNSUPPORTED = (
    "dropout_p", "rotary_cos", "rotary_sin", "rotary_seqlens", "cache_leftpad", "qv", "attention_chunk", "seqused_q",
    "cu_seqlens_k_new",
)  # fmt: skip
DESCALES = ("q_descale", "k_descale", "v_descale")


def _options(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the op's options that all three functions have."""
    check_scale("softmax_scale", given["softmax_scale"])
    if used := [name for name in UNSUPPORTED if is_used(given.get(name))]:
        raise NotImplementedError(f"Raddle does not support {', '.join(used)}")
    options = {
        "window": tuple([None if size < 0 else size for size in given["window_size"]]),
        "softcap": given["softcap"] or None,
        "alibi": given.get("alibi_slopes"),
    }
    for name in DESCALES:
        if isinstance(given.get(name), bool):
            raise TypeError(f"{name} must be a tensor, a number or None, not bool")
        if given.get(name) is not None:
            options[f"{name[0]}_scale"] = given[name]
    return options


def batched(given: dict[str, Any]) -> Any:
    """Attends within sequences of one length. Returns the output, with the log-sum-exp if that is asked for."""
    options = _options(given) | {"return_lse": given["return_attn_probs"], "deterministic": given["deterministic"]}
    return ops.attention(given["q"], given["k"], given["v"], given["causal"], given["softmax_scale"], **options)


def packed(given: dict[str, Any]) -> Any:
    """Attends within packed sequences, and returns what `batched` does."""
    q, k, v = given["q"], given["k"], given["v"]
    options = _options(given) | {"return_lse": given["return_attn_probs"], "deterministic": given["deterministic"]}
    pages, lengths = given.get("block_table"), given["seqused_k"]
    if pages is not None or k.ndim == 4:
        options |= {"pages": pages, "lengths": given["cu_seqlens_k"].diff() if lengths is None else lengths}
    elif lengths is None:
        options["key_offsets"] = given["cu_seqlens_k"]
    else:
        raise NotImplementedError("Raddle does not support seqused_k for packed keys")
    options |= {"offsets": given["cu_seqlens_q"], "check": not q.is_cuda}
    return ops.attention(q, k, v, given["causal"], given["softmax_scale"], **options)


def cached(given: dict[str, Any]) -> Any:
    """Appends any new keys and values to the caches, attends to those, and returns what `batched` does."""
    q, k_cache, v_cache, k, v = given["q"], given["k_cache"], given["v_cache"], given["k"], given["v"]
    options, pages, check = _options(given), _pages(given), not q.is_cuda
    if (k is None) != (v is None) or (k is not None and given["cache_seqlens"] is None):
        raise ValueError("to append, give k, v and cache_seqlens")
    lengths = _lengths(given, pages)
    if k is not None:
        scales = {name: options.get(name) for name in ("k_scale", "v_scale") if k.dtype != k_cache.dtype}
        lengths = ops.append_to_cache(k_cache, v_cache, k, v, lengths, pages, check=check, **scales)
    options |= {"offsets": given.get("cu_seqlens_q"), "lengths": lengths, "pages": pages}
    options |= {"return_lse": given["return_softmax_lse"], "check": check}
    return ops.attention(q, k_cache, v_cache, given["causal"], given["softmax_scale"], **options)


def _pages(given: dict[str, Any]) -> Any:
    """Returns the page table, if any. A row of the cache that `cache_batch_idx` picks is one long page."""
    rows = given["cache_batch_idx"]
    tables = [given.get("block_table"), given.get("page_table"), None if rows is None else rows[:, None]]
    tables = [table for table in tables if table is not None]
    if len(tables) > 1:
        raise ValueError("only one of block_table, page_table and cache_batch_idx can be given")
    return tables[0] if tables else None


def _lengths(given: dict[str, Any], pages: Any) -> Any:
    """Returns each sequence's count of cached keys as a tensor, or None if the whole cache counts."""
    q, k_cache, lengths = given["q"], given["k_cache"], given["cache_seqlens"]
    if lengths is None and pages is not None:
        lengths = pages.shape[1] * k_cache.shape[1]
    if lengths is None or torch.is_tensor(lengths):
        return lengths
    sequences = len(q) if q.ndim == 4 else len(k_cache if pages is None else pages)
    return torch.full((sequences,), lengths, dtype=torch.int32, device=q.device)
