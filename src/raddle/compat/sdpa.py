"""Attention as `torch.nn.functional` spells it."""

from typing import Any

import torch

from raddle import ops
from raddle.compat._arguments import FLASH_ORDERS, check_flag, check_scale, check_tensor

__all__ = ["scaled_dot_product_attention"]


def attend(
    query: Any, key: Any, value: Any, mask: Any, dropout: float, causal: bool, scale: float | None, bias: Any = None,
    **options: Any,
) -> Any:  # fmt: skip
    """From [batch, heads, length, dim] to [batch, length, heads, dim]. `causal` aligns the first query and key."""
    if dropout:
        raise NotImplementedError("Raddle does not support dropout")
    if mask is not None and mask.dtype != torch.bool:
        mask, bias = None, mask if bias is None else mask + bias
    if causal and key.shape[2] > (length := query.shape[2]):
        key, value, bias = key[:, :, :length], value[:, :, :length], None if bias is None else bias[..., :length]
    elif causal and key.shape[2] < length:
        causal, options = False, options | {"window": (None, length - key.shape[2])}
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return ops.attention(q, k, v, causal, scale, mask=mask, bias=bias, **options)


def scaled_dot_product_attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False,
    scale: float | None = None, enable_gqa: bool = False,
) -> Any:  # fmt: skip
    """Attends over tensors of [..., heads, length, dim], as torch's function of this name does."""
    check_tensor("attn_mask", attn_mask)
    if dropout_p is True:
        raise TypeError(f"dropout_p must be a number, not bool. {FLASH_ORDERS}")
    check_flag("is_causal", is_causal, advice=FLASH_ORDERS if isinstance(is_causal, float) else "")  # a scale
    check_scale("scale", scale, advice="")
    rank = max(query.ndim, key.ndim, value.ndim)
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError("query, key and value need at least two axes, [length, dim]")
    if attn_mask is not None and is_causal:
        raise ValueError("attn_mask and is_causal cannot both be given")
    if hasattr(attn_mask, "variant"):  # its elements mean nothing
        raise NotImplementedError("Raddle does not support a CausalBias; use is_causal, or rd.ops.attention's causal")
    arrays = [x[(None,) * (max(rank, 4) - x.ndim)] for x in (query, key, value)]
    heads = [x.shape[-3] for x in arrays]
    if not enable_gqa and any(count not in (1, max(heads)) for count in heads):
        raise ValueError(f"query, key and value have {heads[0]}, {heads[1]} and {heads[2]} heads; set enable_gqa")
    if key.shape[-2] != value.shape[-2]:
        raise ValueError(f"there are {key.shape[-2]} keys and {value.shape[-2]} values")
    if heads[1] != heads[2] and 1 not in heads[1:]:
        raise NotImplementedError(f"Raddle does not support {heads[1]} key heads with {heads[2]} value heads")
    batch, heads = torch.broadcast_shapes(*[x.shape[:-3] for x in arrays]), [max(heads), *[max(heads[1:])] * 2]
    q, k, v = [x.expand(*batch, count, -1, -1).flatten(0, -4) for x, count in zip(arrays, heads)]
    if attn_mask is not None and attn_mask.ndim > 3 and rank > 4:
        attn_mask = attn_mask.expand(*batch, -1, -1, -1).flatten(0, -4)
    out = attend(q, k, v, attn_mask, dropout_p, is_causal, scale).transpose(1, 2)
    return out.view(*batch, *out.shape[1:])[(0,) * (4 - rank)]
