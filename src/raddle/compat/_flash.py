"""What FlashAttention's two versions share. Each function takes all of a call's arguments, by name.

As in FlashAttention, offsets, lengths and page tables on the GPU are not checked, since that would wait for it.
"""

from typing import Any

import torch

from raddle import ops
from raddle.compat._arguments import check_scale, is_used
from raddle.compat._signatures import Given

UNSUPPORTED = (
    "dropout_p",
    "rotary_cos",
    "rotary_sin",
    "rotary_seqlens",
    "cache_leftpad",
    "qv",
    "attention_chunk",
    "seqused_q",
    "cu_seqlens_k_new",
)
DESCALES = {"q_descale": "q_scale", "k_descale": "k_scale", "v_descale": "v_scale"}  # each with the op's name for it


def batched(given: Given) -> Any:
    """Attends within sequences of one length. Returns the output, with the log-sum-exp if that is asked for."""
    options = _common_options(given) | _training_options(given)
    return ops.attention(given["q"], given["k"], given["v"], given["causal"], given["softmax_scale"], **options)


def packed(given: Given) -> Any:
    """Attends within packed sequences, and returns what `batched` does. The keys are packed too, or are a cache."""
    q, k, v = given["q"], given["k"], given["v"]
    options = _common_options(given) | _training_options(given)
    pages, lengths = given.get("block_table"), given["seqused_k"]
    if pages is not None or k.ndim == 4:
        options["pages"] = pages
        options["lengths"] = given["cu_seqlens_k"].diff() if lengths is None else lengths
    elif lengths is None:
        options["key_offsets"] = given["cu_seqlens_k"]
    else:
        raise NotImplementedError("Raddle does not support seqused_k for packed keys")
    options |= {"offsets": given["cu_seqlens_q"], "check": not q.is_cuda}
    return ops.attention(q, k, v, given["causal"], given["softmax_scale"], **options)


def cached(given: Given) -> Any:
    """Appends any new keys and values to the caches, attends to those, and returns what `batched` does."""
    q, k, v = given["q"], given["k"], given["v"]
    k_cache, v_cache = given["k_cache"], given["v_cache"]
    options = _common_options(given)
    pages = _pages(given)
    check = not q.is_cuda
    appends = k is not None
    if appends != (v is not None) or (appends and given["cache_seqlens"] is None):
        raise ValueError("to append, give k, v and cache_seqlens")
    lengths = _lengths(given, pages)
    if appends:
        scales: dict[str, Any] = {}
        if k.dtype != k_cache.dtype:  # keys that have the cache's type are scaled already
            scales = {"k_scale": options.get("k_scale"), "v_scale": options.get("v_scale")}
        lengths = ops.append_to_cache(k_cache, v_cache, k, v, lengths, pages, check=check, **scales)
    options |= {"offsets": given.get("cu_seqlens_q"), "lengths": lengths, "pages": pages}
    options |= {"return_lse": given["return_softmax_lse"], "check": check}
    return ops.attention(q, k_cache, v_cache, given["causal"], given["softmax_scale"], **options)


def _common_options(given: Given) -> dict[str, Any]:
    """Refuses what Raddle lacks, and returns the op's options that all three functions have."""
    check_scale("softmax_scale", given["softmax_scale"])
    if used := [name for name in UNSUPPORTED if is_used(given.get(name))]:
        raise NotImplementedError(f"Raddle does not support {', '.join(used)}")
    options = {
        "window": tuple([None if size < 0 else size for size in given["window_size"]]),
        "softcap": given["softcap"] or None,
        "alibi": given.get("alibi_slopes"),
    }
    for name, option in DESCALES.items():
        descale = given.get(name)
        if isinstance(descale, bool):
            raise TypeError(f"{name} must be a tensor, a number or None, not bool")
        if descale is not None:
            options[option] = descale
    return options


def _training_options(given: Given) -> dict[str, Any]:
    """Returns the op's options for the two functions that have gradients."""
    return {"return_lse": given["return_attn_probs"], "deterministic": given["deterministic"]}


def _pages(given: Given) -> Any:
    """Returns the page table, if any. A row of the cache that `cache_batch_idx` picks is one long page."""
    rows = given["cache_batch_idx"]
    tables = [given.get("block_table"), given.get("page_table"), None if rows is None else rows[:, None]]
    tables = [table for table in tables if table is not None]
    if len(tables) > 1:
        raise ValueError("only one of block_table, page_table and cache_batch_idx can be given")
    return tables[0] if tables else None


def _lengths(given: Given, pages: Any) -> Any:
    """Returns each sequence's count of cached keys as a tensor, or None if the whole cache counts."""
    q, k_cache, lengths = given["q"], given["k_cache"], given["cache_seqlens"]
    if lengths is None and pages is not None:  # every page is full
        lengths = pages.shape[1] * k_cache.shape[1]
    if lengths is None or torch.is_tensor(lengths):
        return lengths
    if q.ndim == 4:
        sequences = len(q)
    elif pages is not None:  # the queries are packed
        sequences = len(pages)
    else:
        sequences = len(k_cache)
    return torch.full((sequences,), lengths, dtype=torch.int32, device=q.device)
