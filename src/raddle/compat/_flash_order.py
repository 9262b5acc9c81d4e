"""Catches a call that has the other version of FlashAttention's order of arguments.

The versions agree on the first few arguments, and then part:

    version 2:  flash_attn_func(q, k, v, dropout_p, softmax_scale, causal, ...)
    version 3:  flash_attn_func(q, k, v, softmax_scale, causal, qv, ...)
"""

import numbers
from typing import Any

import torch

from raddle.compat._arguments import FLASH_ORDERS, check_flag, check_scale, check_tensor, is_used
from raddle.compat._flash_keywords import UNSUPPORTED
from raddle.compat._signatures import Given, OrderCheck

_TENSORS = (
    *("seqused_q", "seqused_k", "cu_seqlens_q", "cu_seqlens_k_new", "rotary_cos", "rotary_sin", "rotary_seqlens"),
    *("cache_batch_idx", "cache_leftpad", "block_table", "page_table"),
)


def order_after(last_shared: str) -> OrderCheck:
    """Returns the check for a function whose parameters are the same in both versions up to this one."""

    def check(by_position: Given, count: int, keywords: Given) -> None:
        if count > len(by_position):
            raise TypeError(f"there are {count} arguments for {len(by_position)} parameters. {FLASH_ORDERS}")
        doubtful = _after(last_shared, by_position)
        if doubtful:
            _check_kinds(doubtful, keywords)
            _check_values(doubtful, by_position | keywords)

    return check


def _after(last_shared: str, by_position: Given) -> Given:
    """Returns the positional arguments that follow the one of this name. The other version reads those otherwise."""
    doubtful, is_past = {}, False
    for name, x in by_position.items():
        if is_past:
            doubtful[name] = x
        elif name == last_shared:
            is_past = True
    return doubtful


def _check_kinds(doubtful: Given, keywords: Given) -> None:
    """Refuses an argument that cannot be what its place says."""
    for name, x in doubtful.items():
        if name in keywords:
            raise TypeError(f"{name} is given both by position and by keyword. {FLASH_ORDERS}")
        if name == "softmax_scale":
            check_scale(name, x)
        elif name == "dropout_p" and (x is True or (isinstance(x, numbers.Real) and not 0 <= float(x) <= 1)):
            raise TypeError(f"dropout_p must be a number from 0 to 1, not {x}. {FLASH_ORDERS}")
        elif name == "causal":
            check_flag(name, x)
        elif name in _TENSORS:
            check_tensor(name, x)
        elif name == "window_size" and (x is None or isinstance(x, numbers.Real)):
            raise TypeError(f"window_size must be a pair, not {x!r}. {FLASH_ORDERS}")
    for name, x in doubtful.items():
        if name in UNSUPPORTED and is_used(x):
            raise NotImplementedError(f"Raddle does not support {name}. {FLASH_ORDERS}")


def _check_values(doubtful: Given, given: Given) -> None:
    """Refuses arguments that are of the right kinds, but make sense only in the other version's order."""
    scale = doubtful.get("softmax_scale")
    if next(iter(doubtful)) == "softmax_scale" and scale == 0:
        raise TypeError(f"softmax_scale is 0, as a dropout_p would be; to mean it, use the keyword. {FLASH_ORDERS}")
    if doubtful.get("dropout_p", 0) is None and isinstance(scale, int) and scale in (0, 1):
        raise TypeError(f"dropout_p is None and softmax_scale is {scale}, as causal would be. {FLASH_ORDERS}")
    if doubtful.get("rotary_sin") is not None and given.get("rotary_cos") is None:
        raise ValueError(f"rotary_sin is given without rotary_cos. {FLASH_ORDERS}")
    if doubtful.get("cache_leftpad") is not None and given.get("cache_seqlens") is None:
        raise ValueError(f"cache_leftpad is given by position, without cache_seqlens. {FLASH_ORDERS}")
    rows = doubtful.get("cache_batch_idx")
    if rows is not None and given.get("cache_seqlens") is None:  # version 3's lengths are in version 2's place for rows
        if given.get("k") is not None:
            raise ValueError(f"to append, give k, v and cache_seqlens. {FLASH_ORDERS}")
        if _is_readable(rows) and (rows >= len(given["k_cache"])).any():
            raise ValueError(f"cache_batch_idx points past the end of the cache. {FLASH_ORDERS}")


def _is_readable(x: Any) -> bool:
    """Whether a tensor's contents can be read now: not while a graph is traced or captured."""
    return not torch.compiler.is_compiling() and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
