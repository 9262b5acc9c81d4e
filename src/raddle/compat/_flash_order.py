"""Catches a call that has the other version of FlashAttention's order of arguments.

The versions agree on the first few arguments, and then part:

    version 2:  flash_attn_func(q, k, v, dropout_p, softmax_scale, causal, ...)
    version 3:  flash_attn_func(q, k, v, softmax_scale, causal, qv, ...)
"""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, ParamSpec

import torch

from raddle.compat._arguments import FLASH_ORDERS, check_flag, check_scale, check_tensor, is_used
from raddle.compat._flash import UNSUPPORTED

Parameters = ParamSpec("Parameters")
_TENSORS = ("seqused_q", "seqused_k", "cache_batch_idx", "block_table", "page_table", "cu_seqlens_q")


def checks_order(shared: int) -> Callable[[Callable[Parameters, Any]], Callable[Parameters, Any]]:
    """Decorates a function whose first `shared` parameters both versions have, and checks the positional rest."""

    def decorate(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
        parameters = inspect.signature(function).parameters.values()
        names = tuple(x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD)

        @functools.wraps(function)
        def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Any:
            if len(arguments) > len(names):
                raise TypeError(f"there are {len(arguments)} arguments for {len(names)} parameters. {FLASH_ORDERS}")
            if len(arguments) > shared:
                positional = dict(zip(names[shared:], arguments[shared:]))
                _check_kinds(positional, keywords)
                _check_values(positional, dict(zip(names, arguments)) | keywords)
            return function(*arguments, **keywords)

        return checked

    return decorate


def _check_kinds(positional: dict[str, Any], keywords: dict[str, Any]) -> None:
    """Refuses an argument that cannot be what its place says."""
    for name, x in positional.items():
        if name in keywords:
            raise TypeError(f"{name} is given both by position and by keyword. {FLASH_ORDERS}")
        if name == "softmax_scale":
            check_scale(name, x)
        elif name == "causal":
            check_flag(name, x)
        elif name in _TENSORS:
            check_tensor(name, x)
        elif name == "window_size" and (x is None or isinstance(x, numbers.Real)):
            raise TypeError(f"window_size must be a pair, not {x!r}. {FLASH_ORDERS}")
    for name, x in positional.items():
        if name in UNSUPPORTED and is_used(x):
            raise NotImplementedError(f"Raddle does not support {name}. {FLASH_ORDERS}")


def _check_values(positional: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuses arguments that are of the right kinds, but make sense only in the other version's order."""
    scale = positional.get("softmax_scale")
    if next(iter(positional)) == "softmax_scale" and scale == 0:
        raise TypeError(f"softmax_scale is 0, as a dropout_p would be; to mean it, use the keyword. {FLASH_ORDERS}")
    if positional.get("dropout_p", 0) is None and isinstance(scale, int) and scale in (0, 1):
        raise TypeError(f"dropout_p is None and softmax_scale is {scale}, as causal would be. {FLASH_ORDERS}")
    rows = positional.get("cache_batch_idx")
    if rows is not None and given.get("cache_seqlens") is None:  # version 3's lengths are in version 2's place for rows
        if given.get("k") is not None:
            raise ValueError(f"to append, give k, v and cache_seqlens. {FLASH_ORDERS}")
        if _is_readable(rows) and (rows >= len(given["k_cache"])).any():
            raise ValueError(f"cache_batch_idx points past the end of the cache. {FLASH_ORDERS}")


def _is_readable(x: Any) -> bool:
    """Whether a tensor's contents can be read now."""
    return not torch.compiler.is_compiling() and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
