"""Makes Hugging Face transformers 5 run its attention and delta-rule layers on Raddle.

`enable` lists all that is changed in transformers. The parts are:

    _attention   the attention function that is registered
    _rules       what one of transformers' mask functions hides
    _layout      the same as the op's windows, lengths and offsets
    _masks       the masks that carry those through a model
    _paged       continuous batching on a paged cache
    _layers      what a layer's code does, with its mask above all
    _eager       whether Raddle computes what a layer's own attention function would
    _loading     which implementation each part of a model gets, from those facts
    _calling     what happens around each call of a model
    _packing     the boundaries in a packed batch
    _positions   which `position_ids` mean such boundaries, and which go with them
    _mixing      the layers that would cross those boundaries
    _delta       the delta rule and its short convolution
    _devices     which tensors Raddle can serve
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from raddle.compat.transformers import _attention, _calling, _delta, _loading, _masks, _packing, _paged, _rules

__all__ = ["disable", "enable"]

_undo: list[Callable[[], object]] = []  # for each change that `enable` has made, what takes it back


def enable() -> None:
    """Offers `attn_implementation="raddle"` to transformers' models, and takes over their delta rule.

    Call it before you load a model:

        raddle.compat.transformers.enable()
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="raddle")

    A model whose attention Raddle cannot compute keeps its own, with an `rd.PerformanceWarning` that says why. The
    delta rule runs on Raddle whatever the model's attention, if the model is on a GPU that Raddle serves. A second
    call changes nothing. docs/compat.md says more.
    """
    if _undo:
        return
    transformers = importlib.import_module("transformers")
    masking = importlib.import_module("transformers.masking_utils")
    model = transformers.PreTrainedModel
    functions = transformers.AttentionInterface._global_mapping
    masks = masking.AttentionMaskInterface._global_mapping
    try:
        _set_item(functions, _attention.COMPACT, _attention.with_compact_mask)
        _set_item(functions, _attention.ADDITIVE, _attention.with_additive_mask)
        _set_item(masks, _attention.COMPACT, _packing.separating(masking, _masks.compact_masks(masking)))
        additive_masks = _attention.never_left_out(masking.eager_mask)
        _set_item(masks, _attention.ADDITIVE, _packing.separating(masking, additive_masks))
        for name in ("eager", "sdpa", "flex_attention"):  # for the attention layers between delta-rule layers
            _set_item(masks, name, _packing.separating(masking, masks[name]))
        for name, wrapper in _rules.replacements(masking):
            _wrap(masking, name, wrapper)
        _wrap(model, "get_correct_attn_implementation", _loading.before_building)
        _wrap(model, "post_init", _loading.then_settle)
        _wrap(model, "set_attn_implementation", _loading.then_settle)
        _wrap(model, "__call__", _calling.around_call)
        for module, name, wrapper in *_delta.replacements(), *_paged.replacements(_attention.COMPACT, _attention.OURS):
            _wrap(module, name, wrapper)
    except BaseException:
        disable()
        raise


def disable() -> None:
    """Puts back all that `enable` changed. A model that is still set to "raddle" then needs another implementation."""
    while _undo:
        _undo.pop()()


def _set_item(table: dict[str, Any], name: str, value: Any) -> None:
    """Sets an entry until `disable`."""
    if name in table:
        _undo.append(functools.partial(table.__setitem__, name, table[name]))
    else:
        _undo.append(functools.partial(table.pop, name, None))
    table[name] = value


def _wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    """Replaces a function of a class or module by `wrapper(function)`, until `disable`."""
    original = getattr(owner, name)
    inherited = name not in vars(owner)
    setattr(owner, name, wrapper(original))
    if inherited:
        _undo.append(functools.partial(delattr, owner, name))
    else:
        _undo.append(functools.partial(setattr, owner, name, original))
