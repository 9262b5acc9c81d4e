"""Attention as `torch.nn.functional` spells it."""

from typing import Any

import torch
from torch import Tensor

from raddle import ops
from raddle.compat._arguments import FLASH_ORDERS, check_flag, check_scale, check_tensor
from raddle.ops.checks import checked_rate

__all__ = ["scaled_dot_product_attention"]

_AXES = 4  # of the op's arrays: the batch, the heads, the length and the head size


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Returns softmax(scale * query key') value, as torch's function of this name does.

    Args:
        query: [..., heads, queries, dim], with the types and head sizes that `rd.ops.attention` takes.
        key: [..., key heads, keys, dim]. The axes before the last two broadcast.
        value: Like `key`, but its head size may differ.
        attn_mask: Booleans that are true where a key is seen, or floats to add to the scores. It broadcasts to
            [..., heads, queries, keys]. It cannot be one of the masks of `torch.nn.attention.bias`.
        dropout_p: The chance that each of the softmax's weights is dropped. As in torch, it applies in any mode.
        is_causal: Each query sees no key after its own. As in torch, the first query's own key is the first key.
        scale: By default it is dim ** -0.5.
        enable_gqa: Allow heads that are a multiple of the key heads.
    """
    _check_kinds(attn_mask, dropout_p, is_causal, scale)
    rank = max(query.ndim, key.ndim, value.ndim)
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError("query, key and value need at least two axes, [length, dim]")
    if attn_mask is not None and is_causal:
        raise ValueError("attn_mask and is_causal cannot both be given")
    if hasattr(attn_mask, "variant"):  # its elements mean nothing
        raise NotImplementedError("Raddle does not support a CausalBias; use is_causal, or rd.ops.attention's causal")

    query, key, value = [_with_axes(x, max(rank, _AXES)) for x in (query, key, value)]
    heads, key_heads = _checked_heads(query, key, value, enable_gqa)
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    q = _with_one_batch_axis(query, batch, heads)
    k = _with_one_batch_axis(key, batch, key_heads)
    v = _with_one_batch_axis(value, batch, key_heads)
    if attn_mask is not None and attn_mask.ndim > 3 and rank > _AXES:
        attn_mask = _with_one_batch_axis(attn_mask, batch, -1)

    out = attend(q, k, v, attn_mask, dropout_p, is_causal, scale).transpose(1, 2)
    added_axes = (0,) * (_AXES - rank)  # an index that takes them off again
    out = out.view(*batch, *out.shape[1:])
    return out[added_axes] if added_axes else out


def attend(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: float | None,
    bias: Any = None,
    **options: Any,
) -> Any:
    """Calls the op on tensors of [batch, heads, length, dim]. Its output is [batch, length, heads, dim].

    `mask` may be boolean or additive. `causal` aligns the first query with the first key, where the op aligns the last.
    """
    if dropout:
        options = options | {"dropout": dropout}
    if mask is not None and mask.dtype != torch.bool:
        bias = mask if bias is None else mask + bias
        mask = None
    queries, keys = query.shape[2], key.shape[2]
    if causal and keys > queries:  # no query sees the last keys
        key, value = key[:, :, :queries], value[:, :, :queries]
        bias = None if bias is None else bias[..., :queries]
    elif causal and keys < queries:  # each query sees so many keys after the one that the op aligns it with
        causal = False
        options = options | {"window": (None, queries - keys)}
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return ops.attention(q, k, v, causal, scale, mask=mask, bias=bias, **options)


def _check_kinds(attn_mask: Any, dropout_p: Any, is_causal: Any, scale: Any) -> None:
    """Refuses options that are not of their kinds. Where FlashAttention's order would explain it, the error says so."""
    check_tensor("attn_mask", attn_mask)
    if dropout_p is True:
        raise TypeError(f"dropout_p must be a number, not bool. {FLASH_ORDERS}")
    if dropout_p:
        checked_rate("dropout_p", dropout_p)
    may_be_a_scale = isinstance(is_causal, float)
    check_flag("is_causal", is_causal, advice=FLASH_ORDERS if may_be_a_scale else "")
    check_scale("scale", scale, advice="")


def _checked_heads(query: Any, key: Any, value: Any, enable_gqa: bool) -> tuple[int, int]:
    """Returns the number of heads, and of key heads, once an axis of 1 is broadcast. Refuses sizes that do not fit."""
    of_query, of_key, of_value = query.shape[-3], key.shape[-3], value.shape[-3]
    most = max(of_query, of_key, of_value)
    if not enable_gqa and any(count not in (1, most) for count in (of_query, of_key, of_value)):
        raise ValueError(f"query, key and value have {of_query}, {of_key} and {of_value} heads; set enable_gqa")
    if key.shape[-2] != value.shape[-2]:
        raise ValueError(f"there are {key.shape[-2]} keys and {value.shape[-2]} values")
    if of_key != of_value and 1 not in (of_key, of_value):
        raise NotImplementedError(f"Raddle does not support {of_key} key heads with {of_value} value heads")
    return most, max(of_key, of_value)


def _with_axes(x: Any, count: int) -> Any:
    """Returns a tensor with axes of size 1 in front, so that it has this many."""
    return x if x.ndim == count else x[(None,) * (count - x.ndim)]  # an older DTensor takes no empty index


def _with_one_batch_axis(x: Any, batch: Any, heads: int) -> Any:
    """Broadcasts a tensor to this batch and these heads, and joins the batch's axes. With -1 it keeps its own heads."""
    return x.expand(*batch, heads, -1, -1).flatten(0, -4)
