"""Finds layers that would carry one packed sequence into the next, such as Mamba's and short convolutions.

Attention and the delta rule are told the boundaries. Any other layer that looks at earlier tokens gives itself away:
it takes the cache to keep them while decoding, or it is a convolution, or it shifts the tokens as it embeds them.
"""

from typing import Any

import torch

from raddle.compat.transformers import _delta
from raddle.compat.transformers._layers import is_model, layer_of

_SHIFTS = ("pad", "roll", "unfold")


def leaking_layer(model: Any) -> str | None:
    """Returns the name of such a layer's class, if a model has one. The models inside it answer for themselves."""
    return next(filter(None, (_leak(child, False) for child in model.children())), None)


def _leak(module: Any, sees_tokens: bool) -> str | None:
    """Searches a module. `sees_tokens` says that it is in a layer of the text, and not in a projector of sound."""
    layer = layer_of(module)
    if is_model(module) or _delta.keeps_apart(layer.words):
        return None
    if isinstance(module, torch.nn.Conv1d) and sees_tokens and module.kernel_size != (1,):
        return type(module).__name__
    if "input_ids" in layer.parameters and not layer.words.isdisjoint(_SHIFTS):
        return type(module).__name__
    if layer.takes_cache and not _explains_cache(module):
        return type(module).__name__
    sees_tokens = sees_tokens or layer.takes_cache or layer.takes_mask
    return next(filter(None, (_leak(child, sees_tokens) for child in module.children())), None)


def _explains_cache(module: Any) -> bool:
    """Whether a module takes the cache for its attention, or only to hand it on."""
    parts = [layer_of(part) for part in module.modules() if part is not module]
    return layer_of(module).calls_interface or any(part.takes_cache or part.calls_interface for part in parts)
