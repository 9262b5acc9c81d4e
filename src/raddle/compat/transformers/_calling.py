"""Runs around each call of a model, where all of its inputs can be seen, and tells its layers what they cannot see."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from raddle.compat.transformers import _delta, _loading, _packing
from raddle.compat.transformers._attention import OURS
from raddle.compat.transformers._devices import is_readable, is_served
from raddle.compat.transformers._layers import CACHES, is_model
from raddle.compat.transformers._mixing import leaking_layer


def around_call(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `PreTrainedModel.__call__`. A model with neither Raddle's attention nor a delta rule is left alone."""

    def call_model(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if model.config._attn_implementation in OURS and not torch.compiler.is_compiling():
            _loading.settle_once(model)
        is_ours, has_delta = model.config._attn_implementation in OURS, _delta.is_in(type(model))
        if not is_ours and not has_delta:
            return call(model, *arguments, **keywords)
        given = _by_name(model, arguments, keywords)
        tokens: Any = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if not torch.is_tensor(tokens) or tokens.ndim < 2 or not (is_ours or is_served(tokens.device, simulate=True)):
            return call(model, *arguments, **keywords)
        if has_delta and is_ours and tokens.is_cpu and _is_innermost(model):
            keywords[_delta.SIMULATE] = True
        sequences = _sequences(model, given, tokens)
        if sequences is None:
            return call(model, *arguments, **keywords)
        _check_layers(model, sequences)
        if has_delta and _is_innermost(model):
            keywords[_delta.SEQUENCES] = sequences
            keywords["seq_idx"] = sequences.int()  # for a convolution from another package
        return _call_packed(lambda: call(model, *arguments, **keywords), model, given, sequences)

    return call_model


def _by_name(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns all of a call's arguments by name."""
    names = list(inspect.signature(type(model).forward).parameters)[1:] if arguments else []
    return {**dict(zip(names, arguments)), **keywords}


def _is_innermost(model: Any) -> bool:
    """Whether a model runs the layers itself, and has no other model to hand its inputs to."""
    return not any(is_model(child) for child in model.children())


def _sequences(model: Any, given: dict[str, Any], tokens: Any) -> Any:
    """Returns the number of each token's sequence, or None if the batch is not packed."""
    mask, outer = given.get("attention_mask"), _packing.current.call
    if tokens.shape[1] < 2:
        return None
    sequences = _packing.from_keywords(given, tokens)
    if sequences is None and outer is not None and outer.sequences.shape == tokens.shape[:2]:
        sequences = outer.sequences if any(model.config is config for config in outer.configs) else None
    if sequences is None and mask is None and given.get("position_ids") is not None and _has_no_past(given):
        sequences = _packing.from_positions(given["position_ids"], tokens)
    if sequences is None or not is_readable(sequences):
        return sequences
    if not _packing.starts(sequences).any():
        return None
    if not _has_no_past(given):
        raise NotImplementedError("Raddle does not support packed sequences after cached tokens")
    if model.config.is_encoder_decoder or given.get("encoder_hidden_states") is not None:
        raise NotImplementedError("Raddle does not support packed sequences with cross-attention")
    return sequences


def _has_no_past(given: dict[str, Any]) -> bool:
    """Whether the call is known to have no cached tokens."""
    for name in CACHES:
        if hasattr(given.get(name), "get_seq_length"):
            length = given[name].get_seq_length()
            return bool((not torch.is_tensor(length) or is_readable(length)) and length == 0)
    return True


def _check_layers(model: Any, sequences: Any) -> None:
    """Refuses a packed batch if the model has a layer that knows nothing of its boundaries."""
    is_compiling = torch.compiler.is_compiling()
    if layer := getattr(model, "_raddle_leaking_layer", None) if is_compiling else leaking_layer(model):
        _refuse_packing(model, sequences, f"its {layer} would mix them")


def _refuse_packing(model: Any, sequences: Any, reason: str) -> None:
    """Raises an error. In a graph, where it is not yet known whether the batch is packed, the graph will."""
    message = f"{type(model).__name__} cannot keep packed sequences apart, since {reason}; pad them instead"
    if is_readable(sequences):
        raise NotImplementedError(message)
    torch._assert_async(~_packing.starts(sequences).any(), message)


def _call_packed(call: Callable[[], Any], model: Any, given: dict[str, Any], sequences: Any) -> Any:
    """Calls a model with the boundaries in its masks. Raises an error if they cannot have reached its attention."""
    outer = _packing.current.call
    packed = _packing.Packed(sequences, (model.config, model.config.get_text_config()))
    _packing.current.call = packed
    try:
        results = call()
    finally:
        _packing.current.call = outer
    if outer is not None:
        outer.is_masked = outer.is_masked or packed.is_masked
    elif not packed.is_masked and not _needs_no_mask(model, given, sequences):
        _refuse_packing(model, sequences, "it makes its own masks")
    return results


def _needs_no_mask(model: Any, given: dict[str, Any], sequences: Any) -> bool:
    """Whether the caller made the mask, or FlashAttention is there to read the boundaries."""
    mask = given.get("attention_mask")
    if mask is not None and getattr(mask, "ndim", None) != 2:
        return True
    has_boundaries = given.get("position_ids") is not None or given.get("cu_seq_lens_q") is not None
    return "flash" in model.config._attn_implementation and has_boundaries and len(sequences) == 1
