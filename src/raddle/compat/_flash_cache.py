"""`flash_attn_with_kvcache`, for both versions: it rotates, appends and attends."""

from typing import Any

import torch

from raddle import ops
from raddle.compat._flash import common_options, invariance, page_table
from raddle.compat._flash_keywords import CACHED, with_keywords
from raddle.compat._flash_latent import check_qv, with_qv
from raddle.compat._flash_spans import Options, attend_after_padding, check_counts, is_checked
from raddle.compat._signatures import Given
from raddle.ops._rotary import rotate
from raddle.ops.registry import OPERATIONS


def cached(given: Given) -> Any:
    """Appends any new keys and values to the caches, and attends to those.

    Returns the output, with the log-sum-exp if that is asked for.
    """
    given = with_keywords(given, CACHED)
    q, k_cache, v_cache = given["q"], given["k_cache"], given["v_cache"]
    offsets, pads = given.get("cu_seqlens_q"), given["cache_leftpad"]
    sequences = len(q) if offsets is None else len(offsets) - 1
    appends = _appends(given)
    options = common_options(given)
    pages = _pages(given, sequences)
    lengths = _lengths(given, pages, sequences)
    if pads is not None:
        check_counts("cache_leftpad", pads, sequences, lengths, "cache_seqlens")
    if given.get("out") is not None and (appends or pads is not None):
        _check_out(given["out"], q, v_cache)

    if appends:
        check_qv(given, q, k_cache, v_cache)  # before the caches are written
        rotary = _rotary(given, lengths)
        if rotary:  # as in FlashAttention, queries that all see every key share one position
            advances = bool(given["causal"]) or options["window"] != (None, None)
            q = rotate(q, offsets=offsets, advances=advances, **rotary)
        arguments = k_cache, v_cache, given["k"], given["v"], lengths, pages
        keywords = _append_options(given, options) | rotary
        if is_checked(q) and not torch._C._is_any_autocast_enabled():  # which would first change the types
            OPERATIONS["append_to_cache"]._check(*arguments, **keywords)
            _check_attending(given, q, lengths, options | {"offsets": offsets, "pages": pages})
        lengths = ops.append_to_cache(*arguments, **keywords)
    q, k_cache, v_cache = with_qv(given, q, k_cache, v_cache, is_cache=True)
    options |= {"offsets": offsets, "lengths": lengths, "pages": pages, "check": not q.is_cuda, **invariance(given)}
    if pads is None:
        return ops.attention(q, k_cache, v_cache, given["causal"], given["softmax_scale"], **options)
    options |= {"causal": given["causal"], "scale": given["softmax_scale"]}
    return attend_after_padding(q, k_cache, v_cache, pads, options)


def _appends(given: Given) -> bool:
    """Whether there are new keys and values. It refuses a call that has only some of what they need, or of a table."""
    appends = given["k"] is not None
    if appends != (given["v"] is not None) or (appends and given["cache_seqlens"] is None):
        raise ValueError("to append, give k, v and cache_seqlens")
    rotates = given["rotary_cos"] is not None
    if rotates != (given["rotary_sin"] is not None):
        raise ValueError("a rotation needs both rotary_cos and rotary_sin")
    if rotates and not appends:
        raise ValueError("rotary_cos and rotary_sin are for new keys, so they need k and v")
    return appends


def _rotary(given: Given, lengths: Any) -> dict[str, Any]:
    """Returns the keywords with which the queries and the new keys are rotated. With no tables there are none."""
    if given["rotary_cos"] is None:
        return {}
    positions = given.get("rotary_seqlens")
    return {
        "cos": given["rotary_cos"],
        "sin": given["rotary_sin"],
        "positions": lengths if positions is None else positions,
        "interleaved": bool(given["rotary_interleaved"]),
    }


def _append_options(given: Given, options: Options) -> Options:
    """Returns the keywords with which the new keys and values are written, but for the rotation's."""
    k = given["k"]
    keywords: Options = {"check": not k.is_cuda}
    if k.dtype != given["k_cache"].dtype:  # keys that have the cache's type are scaled already
        keywords |= {"k_scale": options.get("k_scale"), "v_scale": options.get("v_scale")}
    if given.get("cu_seqlens_k_new") is not None:
        keywords["offsets"] = given["cu_seqlens_k_new"]
    return keywords


def _check_attending(given: Given, q: Any, lengths: Any, options: Options) -> None:
    """Raises any error that attention would, once the new keys were in the caches."""
    new_offsets = given.get("cu_seqlens_k_new")
    added = given["k"].shape[1] if new_offsets is None else new_offsets.diff()
    arguments = q, given["k_cache"], given["v_cache"], given["causal"], given["softmax_scale"]
    OPERATIONS["attention"]._check(*arguments, **options, lengths=lengths + added)


def _check_out(out: Any, q: Any, v_cache: Any) -> None:
    """Refuses an `out` that does not suit the output. The op would do so only once the caches are written."""
    shape = (*q.shape[:-1], v_cache.shape[-1])
    dtype = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
    if not torch.is_tensor(out) or (tuple(out.shape), out.dtype, out.device) != (shape, dtype, q.device):
        raise ValueError(f"out must be a tensor of shape {shape} and type {dtype}, on {q.device}")


def _pages(given: Given, sequences: int) -> Any:
    """Returns each sequence's pages, if any. With no table, a row that `cache_batch_idx` picks is one long page."""
    table, rows = page_table(given), given["cache_batch_idx"]
    if rows is None:
        return table
    if table is None:
        return rows[:, None]
    check_counts("cache_batch_idx", rows, sequences, len(table) - 1, "the page table's last row")
    inside = rows.clamp(0, len(table) - 1)
    return torch.where((rows == inside)[:, None], table[inside], -1)  # a row outside the table has no real page


def _lengths(given: Given, pages: Any, sequences: int) -> Any:
    """Returns each sequence's count of cached keys as a tensor, or None if the op can tell that the cache is full."""
    lengths, page_size = given["cache_seqlens"], given["k_cache"].shape[1]
    if lengths is None and pages is not None:
        lengths = pages.shape[1] * page_size
    elif lengths is None and given["cache_leftpad"] is not None:
        lengths = page_size
    if lengths is None or torch.is_tensor(lengths):
        return lengths
    return torch.full((sequences,), lengths, dtype=torch.int32, device=given["q"].device)
