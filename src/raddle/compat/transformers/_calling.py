"""Runs around each call of a model, where all of its inputs can be seen, and tells its layers what they cannot see."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch

from raddle.compat.transformers import _delta, _loading, _packing, _paged, _positions
from raddle.compat.transformers._attention import OURS
from raddle.compat.transformers._devices import is_readable, is_served, may_hold
from raddle.compat.transformers._layers import CACHES, is_model
from raddle.compat.transformers._layout import starts
from raddle.compat.transformers._mixing import leaking_layer


def around_call(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `PreTrainedModel.__call__`. A model with neither Raddle's attention nor a delta rule is left alone."""

    def call_model(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not hasattr(getattr(model, "config", None), "_attn_implementation"):
            return call(model, *arguments, **keywords)
        if _has_our_attention(model) and not torch.compiler.is_compiling():
            _loading.settle_once(model)  # which may take our attention away from it
        if not _has_our_attention(model) and not _delta.is_in(type(model)):
            return call(model, *arguments, **keywords)

        names = _positional_names(model, arguments)
        given = {**dict(zip(names, arguments)), **keywords}
        if _has_our_attention(model) and _paged.is_step(given):  # its attention keeps the requests apart
            return _paged.call_step(lambda **added: call(model, *arguments, **keywords, **added), model, given)
        tokens = _tokens(given)
        if tokens is None or not (_has_our_attention(model) or _is_on_served_gpu(model, tokens)):
            return call(model, *arguments, **keywords)

        sequences = _sequences(model, given, tokens)
        changes = _changes(model, given, tokens, sequences)
        if changes:  # each takes the place of a positional argument, or else is a keyword
            arguments = (*[changes.pop(name, x) for name, x in zip(names, arguments)], *arguments[len(names) :])
            keywords.update(changes)
        if sequences is None:
            return call(model, *arguments, **keywords)
        return _call_packed(lambda: call(model, *arguments, **keywords), model, given, sequences)

    return call_model


def _has_our_attention(model: Any) -> bool:
    """Whether a model's config names one of Raddle's attention functions."""
    return model.config._attn_implementation in OURS


def _tokens(given: dict[str, Any]) -> Any:
    """Returns a call's ids or embeddings, as [batch, length, ...], or None if it has no such tensor."""
    tokens: Any = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    return tokens if torch.is_tensor(tokens) and tokens.ndim >= 2 else None


def _changes(model: Any, given: dict[str, Any], tokens: Any, sequences: Any) -> dict[str, Any]:
    """Returns the arguments to add to a call, or to replace. Refuses a packed batch that the model would mix up."""
    changes = _without_padded_offsets(given, tokens)
    if sequences is not None:
        _check_layers(model, sequences)
        changes.update(_missing_positions(model, given, tokens, sequences))
    if _delta.is_in(type(model)):
        simulate = _has_our_attention(model) and tokens.is_cpu
        changes.update(_for_delta_rule(model, simulate, sequences))
    return changes


def _positional_names(model: Any, arguments: tuple[Any, ...]) -> list[str]:
    """Returns the parameters that a call's positional arguments stand for."""
    return list(inspect.signature(type(model).forward).parameters)[1:] if arguments else []


def _is_on_served_gpu(model: Any, tokens: Any) -> bool:
    """Whether a model runs on a GPU that Raddle serves. Its hooks may have yet to move the tokens there."""
    if is_served(tokens.device, simulate=False):
        return True
    return any(is_served(weight.device, simulate=False) for weight in itertools.islice(model.parameters(), 1))


def _real_tokens_for_offsets(given: dict[str, Any], tokens: Any) -> Any:
    """Returns whether each token is no padding, if a call has both `cu_seq_lens_q` and a mask; or else None."""
    return None if given.get("cu_seq_lens_q") is None else _packing.real_tokens(given, tokens)


def _without_padded_offsets(given: dict[str, Any], tokens: Any) -> dict[str, Any]:
    """Returns keywords that hide a padded batch's offsets from the layers, which cannot tell what those count."""
    real = _real_tokens_for_offsets(given, tokens)
    if real is None or not may_hold(~real):
        return {}
    return {name: None for name in ("cu_seq_lens_q", "cu_seq_lens_k") if name in given}


def _missing_positions(model: Any, given: dict[str, Any], tokens: Any, sequences: Any) -> dict[str, Any]:
    """Returns the keyword that restarts the positions with each sequence, unless the caller has given it."""
    counting = _positions.counting(model)
    if counting.own_table is not None:
        _packing.refuse(sequences, type(model).__name__, f"it takes no position_ids for its {counting.own_table}")
    if given.get("position_ids") is not None or not counting.takes_positions or not _has_no_past(given):
        return {}
    real = _packing.real_tokens(given, tokens)
    return {"position_ids": _positions.made(starts(sequences), real, given.get("input_ids"), counting.padding_id)}


def _for_delta_rule(model: Any, simulate: bool, sequences: Any) -> dict[str, Any]:
    """Returns the keywords that a model is to hand down to its delta rule, if its `forward` can take them."""
    told: dict[str, Any] = {_delta.SIMULATE: True} if simulate else {}
    if sequences is not None:
        told[_delta.SEQUENCES] = sequences
        told["seq_idx"] = sequences.int()  # for a convolution from another package
    if not told or not _is_innermost(model):
        return {}
    parameters = inspect.signature(type(model).forward).parameters.values()
    return told if any(x.kind == inspect.Parameter.VAR_KEYWORD for x in parameters) else {}


def _is_innermost(model: Any) -> bool:
    """Whether a model runs the layers itself, and has no other model to hand its inputs to."""
    return not any(is_model(child) for child in model.children())


def _sequences(model: Any, given: dict[str, Any], tokens: Any) -> Any:
    """Returns the number of each token's sequence, or None if the batch is not packed."""
    if tokens.shape[1] < 2:
        return None
    sequences = _packing.from_keywords(given, tokens, _real_tokens_for_offsets(given, tokens))
    if sequences is None:
        sequences = _from_outer_call(model, tokens)
    if sequences is None:
        sequences = _from_positions(model, given, tokens)
    if sequences is None or not may_hold(starts(sequences)):
        return None
    if not is_readable(sequences):  # the batch may turn out not to be packed, so nothing is refused
        return sequences
    if not _has_no_past(given):
        raise NotImplementedError("Raddle does not support packed sequences after cached tokens")
    if model.config.is_encoder_decoder or given.get("encoder_hidden_states") is not None:
        raise NotImplementedError("Raddle does not support packed sequences with cross-attention")
    return sequences


def _from_outer_call(model: Any, tokens: Any) -> Any:
    """Returns the `sequences` of the packed call that this one is part of, if these are its tokens; or else None."""
    outer = _packing.current.call
    if outer is None or outer.sequences.shape != tokens.shape[:2]:
        return None
    return outer.sequences if any(model.config is config for config in outer.configs) else None


def _from_positions(model: Any, given: dict[str, Any], tokens: Any) -> Any:
    """Returns the `sequences` that `position_ids` show, or None. They count only with no mask and no cached tokens."""
    if given.get("attention_mask") is not None or given.get("position_ids") is None or not _has_no_past(given):
        return None
    boundaries = _positions.boundaries(model, given, tokens)
    return None if boundaries is None else boundaries.cumsum(1)


def _has_no_past(given: dict[str, Any]) -> bool:
    """Whether the call is known to have no cached tokens."""
    for name in CACHES:
        if hasattr(given.get(name), "get_seq_length"):
            length = given[name].get_seq_length()
            is_known = not torch.is_tensor(length) or is_readable(length)
            return bool(is_known and length == 0)
    return True


def _check_layers(model: Any, sequences: Any) -> None:
    """Refuses a packed batch if the model has a layer that knows nothing of its boundaries."""
    found_at_loading = getattr(model, "_raddle_leaking_layer", None)  # torch.compile cannot follow the search
    layer = found_at_loading if torch.compiler.is_compiling() else leaking_layer(model)
    if layer:
        _packing.refuse(sequences, type(model).__name__, f"its {layer} would mix them")


def _call_packed(call: Callable[[], Any], model: Any, given: dict[str, Any], sequences: Any) -> Any:
    """Calls a model with the boundaries in its masks. Raises an error if they cannot have reached its attention."""
    outer = _packing.current.call
    configs = model.config, model.config.get_text_config()
    packed = _packing.Packed(sequences, configs, _packing.given_ends(given, sequences))
    _packing.current.call = packed
    try:
        results = call()
    finally:
        _packing.current.call = outer
    if outer is not None:
        outer.is_masked = outer.is_masked or packed.is_masked
    elif not packed.is_masked and not _needs_no_mask(model, given, sequences):
        _packing.refuse(sequences, type(model).__name__, "it makes its own masks")
    return results


def _needs_no_mask(model: Any, given: dict[str, Any], sequences: Any) -> bool:
    """Whether the caller made the mask, or FlashAttention is there to read the boundaries."""
    mask = given.get("attention_mask")
    if mask is not None and getattr(mask, "ndim", None) != 2:
        return True
    if mask is not None and is_readable(mask) and not mask.all():  # FlashAttention then reads the mask alone
        return False
    has_boundaries = given.get("position_ids") is not None or given.get("cu_seq_lens_q") is not None
    return "flash" in model.config._attn_implementation and has_boundaries and len(sequences) == 1
