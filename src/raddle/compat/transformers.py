"""Makes Hugging Face transformers 5 run its delta-rule layers on Raddle."""

import importlib
from typing import Any

from raddle.compat.fla import chunk_gated_delta_rule

_GATED = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
_FUNCTIONS = {
    "qwen3_next": _GATED,
    "qwen3_5": _GATED,
    "kimi_linear": ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
}
_MEANT = ("initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens")


def _layer(query: Any, key: Any, value: Any, g: Any, beta: Any, **keywords: Any) -> tuple[Any, Any]:
    """A model passes every layer all of its own keywords, of which few are meant for this one."""
    return chunk_gated_delta_rule(query, key, value, g, beta, **{x: keywords[x] for x in _MEANT if x in keywords})


def enable() -> None:
    """For Qwen3-Next, Qwen3.5 and Kimi Linear, in models that are loaded already too."""
    modules = {model: importlib.import_module(f"transformers.models.{model}.modeling_{model}") for model in _FUNCTIONS}
    places = [(modules[model], name) for model, names in _FUNCTIONS.items() for name in names]
    if missing := [f"{module.__name__}.{name}" for module, name in places if not hasattr(module, name)]:
        raise ImportError(f"this version of transformers has no {missing[0]}")
    for module, name in places:
        setattr(module, name, _layer)
