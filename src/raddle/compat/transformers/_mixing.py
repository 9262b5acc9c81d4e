"""Finds layers that would carry one packed sequence into the next, such as Mamba's and short convolutions.

Attention and the delta rule are told the boundaries. Any other layer that looks at other tokens gives itself away:

    it takes the cache, to keep them while decoding      Mamba, lightning attention
    it takes the attention mask, to choose among them    a sparse indexer
    it is a convolution
    it shifts the tokens as it embeds them               MobileBERT's trigrams
"""

from typing import Any

import torch

from raddle.compat.transformers import _delta
from raddle.compat.transformers._layers import is_model, layer_of

_SHIFTS = ("pad", "roll", "unfold")  # torch's functions that can move a token beside another


def leaking_layer(model: Any) -> str | None:
    """Returns the class name of a model's first layer that would mix packed sequences, if it has one.

    The models inside it answer for themselves.
    """
    return _search_children(model, in_block=False)


def _search_children(module: Any, in_block: bool) -> str | None:
    """Returns the class name of the first layer that would mix sequences, among a module's children and theirs."""
    for child in module.children():
        if name := _search(child, in_block):
            return name
    return None


def _search(module: Any, in_block: bool) -> str | None:
    """Returns the class name of a layer that would mix sequences, if a module is one or holds one.

    `in_block` says that the module is in a block of the text, and not in an audio projector, say.
    """
    layer = layer_of(module)
    if is_model(module) or _delta.keeps_apart(layer.words):
        return None
    if _leaks(module, in_block):
        return type(module).__name__
    return _search_children(module, in_block or layer.takes_cache or layer.takes_mask)


def _leaks(module: Any, in_block: bool) -> bool:
    """Whether a module's own code looks at other tokens."""
    layer = layer_of(module)
    if isinstance(module, torch.nn.Conv1d):
        return in_block and module.kernel_size != (1,)
    if "input_ids" in layer.parameters and not layer.words.isdisjoint(_SHIFTS):
        return True
    if layer.takes_cache or (in_block and "attention_mask" in layer.parameters):
        return not layer.calls_interface and not _hands_on(module)
    return False


def _hands_on(module: Any) -> bool:
    """Whether a module has a part for which it may be taking the cache and the mask."""
    parts = (layer_of(part) for part in module.modules() if part is not module)
    return any(part.takes_cache or part.calls_interface for part in parts)
