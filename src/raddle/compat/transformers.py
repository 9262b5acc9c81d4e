"""Makes Hugging Face transformers 5 run its attention and delta-rule layers on Raddle."""

import importlib
from typing import Any

from raddle.compat.fla import chunk_gated_delta_rule
from raddle.compat.sdpa import attend

__all__ = ["enable"]

_GATED = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
_FUNCTIONS = {
    "qwen3_next": _GATED,
    "qwen3_5": _GATED,
    "kimi_linear": ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
}
_MEANT = ("initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens")
_UNSUPPORTED = ("output_attentions", "head_mask", "indices", "block_indices")


def _layer(query: Any, key: Any, value: Any, g: Any, beta: Any, **keywords: Any) -> tuple[Any, Any]:
    """A model passes every layer all of its own keywords, of which few are meant for this one."""
    return chunk_gated_delta_rule(query, key, value, g, beta, **{x: keywords[x] for x in _MEANT if x in keywords})


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, dropout: float = 0.0,
    scaling: float | None = None, is_causal: bool | None = None, **keywords: Any,
) -> tuple[Any, None]:  # fmt: skip
    """The mask has any window and packing in it. It is left out only where it would be plainly causal, or all true."""
    if used := [name for name in _UNSUPPORTED if keywords.get(name) is not None and keywords[name] is not False]:
        raise NotImplementedError(f"Raddle does not support {', '.join(used)}")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal and attention_mask is None and query.shape[2] > 1)
    options = {"softcap": keywords.get("softcap") or None, "sinks": keywords.get("s_aux", keywords.get("sinks"))}
    return attend(
        query, key, value, attention_mask, dropout, causal, scaling, keywords.get("position_bias"), **options
    ), None


def enable() -> None:
    """Offers `attn_implementation="raddle"`, and takes over the delta rule of Qwen3-Next, Qwen3.5 and Kimi Linear."""
    masks = importlib.import_module("transformers.masking_utils")
    masks.AttentionMaskInterface.register("raddle", masks.sdpa_mask)
    importlib.import_module("transformers").AttentionInterface.register("raddle", _attention)
    modules = {model: importlib.import_module(f"transformers.models.{model}.modeling_{model}") for model in _FUNCTIONS}
    places = [(modules[model], name) for model, names in _FUNCTIONS.items() for name in names]
    if missing := [f"{module.__name__}.{name}" for module, name in places if not hasattr(module, name)]:
        raise ImportError(f"this version of transformers has no {missing[0]}")
    for module, name in places:
        setattr(module, name, _layer)
