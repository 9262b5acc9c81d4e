"""FlashAttention 3's `qv`, with which a score is q k' + qv v'. Servers run latent attention that way.

That is plain attention with the queries [qv, q] and the keys [v, k]. A server's keys follow its values in one cache,
so a view of that serves, and the op reads each token once.
"""

import warnings
from typing import Any

import torch

from raddle.compat._signatures import Given
from raddle.errors import PerformanceWarning
from raddle.ops.limits import ATTENTION_HEAD_SIZES


def check_qv(given: Given, q: Any, k: Any, v: Any) -> None:
    """Refuses a `qv` that does not suit the other arguments."""
    qv = given.get("qv")
    if qv is None:
        return
    if any(given.get(name) is not None for name in ("q_descale", "k_descale", "v_descale")):
        raise NotImplementedError("Raddle does not support qv together with descales")
    shape = (*q.shape[:-1], v.shape[-1])
    if not torch.is_tensor(qv) or (tuple(qv.shape), qv.dtype, qv.device) != (shape, q.dtype, q.device):
        raise ValueError(f"qv must be a tensor of shape {shape} and type {q.dtype}, on {q.device}")
    if k.shape[:-1] != v.shape[:-1] or k.dtype != v.dtype:
        raise ValueError("with qv, the keys and the values may differ only in their head size")
    if k.shape[-1] + v.shape[-1] > ATTENTION_HEAD_SIZES[-1]:
        raise ValueError(f"with qv, the two head sizes may add up to {ATTENTION_HEAD_SIZES[-1]} at most")


def with_qv(given: Given, q: Any, k: Any, v: Any, is_cache: bool = False) -> tuple[Any, Any, Any]:
    """Returns the op's queries, keys and values, for a call that may have a `qv`."""
    if given.get("qv") is None:
        return q, k, v
    check_qv(given, q, k, v)
    width = v.shape[-1]
    if _follow(k, v):
        keys = v.as_strided((*v.shape[:-1], width + k.shape[-1]), v.stride())
    else:
        if is_cache and not torch.compiler.is_compiling():
            message = "with qv, each call copies the whole cache, unless each key directly follows its value in memory"
            warnings.warn(message, PerformanceWarning, stacklevel=1)
        keys = torch.cat([v, k], -1)
    return torch.cat([given["qv"], q], -1), keys, keys[..., :width]


def _follow(k: Any, v: Any) -> bool:
    """Whether each key directly follows its value in memory. Where torch traces the tensors, that goes unused."""
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)):
        return False
    if torch._C._are_functorch_transforms_active() or k.stride(-1) != 1 or v.stride(-1) != 1:
        return False
    if any(size > 1 and a != b for size, a, b in zip(v.shape, k.stride(), v.stride())):
        return False
    is_one_storage = k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
    return bool(is_one_storage and k.storage_offset() == v.storage_offset() + v.shape[-1])
