"""The attention function that transformers calls, under two names that differ in the masks that they ask for.

COMPACT masks are boolean and lazy, and are left out where they would be plainly causal or all true. They are fast, but
are right only if all of a model's code expects them. ADDITIVE masks are those of eager attention, which any model
expects.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from raddle.compat.sdpa import attend
from raddle.compat.transformers import _masks, _packing, _paged
from raddle.compat.transformers._devices import is_served, warn_of_torch
from raddle.compat.transformers._layout import Layout, attend_in_layout, dense
from raddle.ops.limits import ATTENTION_HEAD_SIZES, ATTENTION_TRAINED_SIZE

COMPACT, ADDITIVE = "raddle", "raddle_additive"
OURS = (COMPACT, ADDITIVE)
SPARSE = ("indices", "block_indices")  # the keywords with which a layer picks keys in place of a mask
UNSUPPORTED = ("output_attentions", "head_mask")
_HEAD_MULTIPLE, _LARGEST_HEAD = ATTENTION_HEAD_SIZES.step, ATTENTION_HEAD_SIZES[-1]


def never_left_out(eager_mask: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a mask function that also makes a mask that hides nothing, so that no layer's `is_causal` counts."""

    def additive_mask(*arguments: Any, **keywords: Any) -> Any:
        return eager_mask(*arguments, **{**keywords, "allow_is_bidirectional_skip": False})

    return additive_mask


def with_compact_mask(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Any, None]:
    """Attends from [batch, heads, length, dim] to [batch, length, heads, dim]. With no mask, `is_causal` decides."""
    if used := [x for x in (*UNSUPPORTED, *SPARSE) if keywords.get(x) is not None and keywords[x] is not False]:
        raise NotImplementedError(f"Raddle does not support {', '.join(used)}")
    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    terms = {
        "bias": keywords.get("position_bias"),
        "softcap": keywords.get("softcap") or None,
        "sinks": keywords.get("s_aux", keywords.get("sinks")),
    }
    if _paged.STEP in keywords:
        return _in_step(module, query, key, value, attention_mask, dropout, scale, keywords, **terms), None

    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    mask = _masks.unwrapped(attention_mask, query, key)
    causal = bool(is_causal and mask is None and query.shape[2] > 1)  # a lone query sees every key
    if mask is None:
        mask = _packing.layout_from_keywords(query, key, causal, keywords)
        if mask is None and causal and getattr(module, "_raddle_has_last_queries", False):
            mask = Layout(causal=True)
        causal = causal and mask is None
    if reason := _why_not_in_raddle(query, key, value):
        warn_of_torch("attention", reason, query)
        if isinstance(mask, Layout):
            mask = dense(mask, (query.shape[0], 1, query.shape[2], key.shape[2]), query.device)
        return in_torch(query, key, value, mask, dropout, causal, scale, **terms), None
    return _in_raddle(query, key, value, mask, dropout, causal, scale, **terms), None


def with_additive_mask(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Any, None]:
    """Attends for a model with eager's masks. These hold any sparse selection, and no layer is causal unasked."""
    if attention_mask is not None:
        keywords = {name: x for name, x in keywords.items() if name not in SPARSE}
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    return with_compact_mask(module, query, key, value, attention_mask, dropout, scaling, causal, **keywords)


def _why_not_in_raddle(query: Any, key: Any, value: Any) -> str | None:
    """Returns what keeps the op from these tensors, if anything does."""
    if not is_served(query.device, simulate=True):
        return f"Raddle cannot run on {query.device}"
    size = max(query.shape[3], value.shape[3])
    if size > _LARGEST_HEAD:
        return f"Raddle's heads have a size of up to {_LARGEST_HEAD}"
    if size > ATTENTION_TRAINED_SIZE and torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
        return f"Raddle has gradients for heads of up to {ATTENTION_TRAINED_SIZE}"
    return None


def _in_step(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout: float,
    scale: float,
    keywords: dict[str, Any],
    bias: Any,
    softcap: float | None,
    sinks: Any,
) -> Any:
    """Attends in a step of continuous batching. That has no masks with which plain torch could take over."""
    reason = _why_not_in_raddle(query, key, value)
    if mask is not None or bias is not None or dropout or (sinks is not None and sinks.ndim > 1):
        reason = "it has a mask, a bias, dropout or a sink for each query"
    if query.shape[3] % _HEAD_MULTIPLE or value.shape[3] % _HEAD_MULTIPLE:
        reason = f"a head's size must be a multiple of {_HEAD_MULTIPLE}"
    if reason:
        layer = type(module).__name__
        raise NotImplementedError(f'{layer} cannot use Raddle in continuous batching, because {reason}; use "sdpa"')
    return _paged.attend_in_step(module, query, key, value, scale, keywords, softcap=softcap, sinks=sinks)


def _in_raddle(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: float,
    bias: Any,
    softcap: float | None,
    sinks: Any,
) -> Any:
    """Fits what eager attention accepts to the op, and calls that. `mask` is None, a tensor or a `Layout`."""
    if bias is not None and bias.requires_grad and bias.stride(-1) > 1:  # as T5's, which four kernels would gather
        bias = bias.contiguous()
    additive = mask if torch.is_tensor(mask) and mask.is_floating_point() else None
    if additive is not None:
        # The lowest finite number stands for a hidden key. As a mere bias, it would swamp a padded query's gradients.
        bias = mask if bias is None else mask + bias
        mask = mask > _hiding_limit(mask)
    batch = max(len(query), len(key))
    size = value.shape[3]  # before it is padded
    query, key, value = [_padded(x).expand(batch, -1, -1, -1) for x in (query, key, value)]

    def call_op(**options: Any) -> Any:
        if not isinstance(mask, Layout):
            return attend(query, key, value, mask, dropout, causal, scale, bias, softcap=softcap, **options)
        if dropout:
            options["dropout"] = dropout
        return attend_in_layout(query, key, value, mask, scale, bias, softcap=softcap, **options)

    if sinks is None or sinks.ndim == 1:
        out = call_op(sinks=sinks)
    else:  # each query has its own sink, which takes its share from the keys
        out, lse = call_op(return_lse=True)
        share = torch.sigmoid(lse[..., None] - sinks)
        out = (out * share.transpose(1, 2)).to(out.dtype)
    if additive is not None and sinks is None:
        out = _with_eager_padding(out, value, additive)
    return out if out.shape[3] == size else out[..., :size].contiguous()


def _hiding_limit(additive_mask: Any) -> Any:
    """Returns the number at or below which an entry of an additive mask hides its key."""
    return torch.finfo(additive_mask.dtype).min / 2


def _with_eager_padding(out: Any, value: Any, mask: Any) -> Any:
    """Gives a query whose keys all have the lowest finite number the mean of the values, as a softmax does.

    The op gives it 0. Such a query is padding, but a convolution after the attention may still read it.
    """
    with_four_axes = mask[(None,) * (4 - mask.ndim)]
    highest = with_four_axes.amax(3, keepdim=True).transpose(1, 2)  # of each query, laid out as `out` is
    sees_no_key = highest.isfinite() & (highest <= _hiding_limit(mask))
    group = out.shape[2] // value.shape[1]  # query heads for each key head
    mean = value.mean(2).repeat_interleave(group, 1)
    return torch.where(sees_no_key, mean[:, None].to(out.dtype), out)


def _padded(x: Any) -> Any:
    """Adds zeros to each head, up to a size that the op takes."""
    missing = -x.shape[3] % _HEAD_MULTIPLE
    return torch.nn.functional.pad(x, (0, missing)) if missing else x


def in_torch(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: float,
    bias: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
) -> Any:
    """Computes what `_in_raddle` does in plain torch, on any device."""
    group = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if bias is None and softcap is None and sinks is None:
        if mask is not None and mask.is_floating_point():
            mask = mask.to(query.dtype)
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale)
        return out.transpose(1, 2).contiguous()
    scores = (query @ key.transpose(2, 3)).float() * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
    scores = scores.clamp(min=torch.finfo(scores.dtype).min)  # a query that sees no key must give no NaN
    if sinks is not None:
        sinks = sinks[:, None, None] if sinks.ndim == 1 else sinks
        scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], 3)
    weights = scores.softmax(3)[..., : key.shape[2]]  # without the sink's
    weights = torch.nn.functional.dropout(weights, dropout)
    return (weights.to(value.dtype) @ value).transpose(1, 2).contiguous()
