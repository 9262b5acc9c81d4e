"""Gives each part of a model that asks for Raddle the fastest implementation that is right for it.

    COMPACT    all of its layers expect boolean masks, and to be causal where there is none
    ADDITIVE   some layer reads the mask itself, or is written for eager attention's masks alone
    "eager"    no layer would call Raddle, or Raddle would compute something else; the user is warned

A part is all that shares one config, since that is where transformers keeps the implementation's name.
"""

import functools
import importlib
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from raddle.compat.transformers import _delta
from raddle.compat.transformers._attention import ADDITIVE, OURS
from raddle.compat.transformers._layers import Layer, forward_of, is_model, layer_of, only_hands_on_mask
from raddle.compat.transformers._mixing import leaking_layer
from raddle.compat.transformers._positions import counting_of
from raddle.errors import PerformanceWarning

_settled: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # the name that each model was called under


class _Member(NamedTuple):
    """A module of a model."""

    module: Any
    layer: Layer
    model: Any  # the nearest `PreTrainedModel` that holds it
    configs: tuple[Any, ...]  # those of all that hold it, and last its own


def before_building(get_implementation: Callable[..., str]) -> Callable[..., str]:
    """Wraps the check of a name that a model makes before it has layers. Some then look their classes up by it."""

    @functools.wraps(get_implementation)
    def checked(model: Any, *arguments: Any, **keywords: Any) -> str:
        name = get_implementation(model, *arguments, **keywords)
        if name in OURS and _has_table_without(name, type(model)):
            _warn(model, "it picks its attention layers from a table of its own")
            model.config._attn_implementation = "eager"  # for its sub-configs too
            return "eager"
        return name

    return checked


def _has_table_without(name: str, kind: type) -> bool:
    """Whether the file of a class or of a base has a dict of classes by implementation, which lacks this one."""
    for base in kind.__mro__:
        for table in vars(sys.modules.get(base.__module__, object)).values():
            if isinstance(table, dict) and isinstance(table.get("eager"), type) and name not in table:
                return True
    return False


def then_settle(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method after which a model may have new layers, or a new implementation."""

    @functools.wraps(method)
    def settling(model: Any, *arguments: Any, **keywords: Any) -> Any:
        results = method(model, *arguments, **keywords)
        _settle(model)
        return results

    return settling


def settle_once(model: Any) -> None:
    """Settles a model at its first call, since its layers or its config may have been changed by hand."""
    if _settled.get(model) != model.config._attn_implementation:
        _settle(model)
        for part in _parts(model):
            _settled[part] = part.config._attn_implementation


def _settle(model: Any) -> None:
    """Moves each config that asks for Raddle down to the implementation that its layers need."""
    configs = {id(config): config for config in map(_config_of, model.modules()) if config is not None}
    asking = [config for config in configs.values() if config._attn_implementation in OURS]
    everyone = list(_members(model, model, ())) if asking else []
    for config in asking:
        members = [member for member in everyone if any(config is x for x in member.configs)]
        if reason := _obstacle(members, config):
            _warn(members[0].module, reason)
            config._attn_implementation_internal = "eager"
        elif any(map(_needs_additive_masks, members)) or _is_causal_only_by_mask(members, config):
            config._attn_implementation_internal = ADDITIVE
        elif dropping := [member.module for member in members if _may_drop_queries(member)]:
            if any(_gives_bidirectional_masks(member, dropping) for member in everyone):
                config._attn_implementation_internal = ADDITIVE  # no mask would then not mean a causal one
            for member in members:
                if member.layer.calls_interface:
                    member.module._raddle_has_last_queries = True
    if asking or _delta.is_in(type(model)):
        for part in _parts(model):  # for torch.compile, which cannot follow these searches
            part._raddle_leaking_layer = leaking_layer(part)
            part._raddle_counting = tuple(counting_of(part))


def _parts(model: Any) -> list[Any]:
    """Returns a model and those inside it, if they have configs."""
    return [part for part in model.modules() if is_model(part) and _config_of(part) is not None]


def _config_of(module: Any) -> Any:
    """Returns the config that a module holds itself, or None."""
    config = vars(module).get("config")
    return config if isinstance(config, importlib.import_module("transformers").PreTrainedConfig) else None


def _members(module: Any, model: Any, configs: tuple[Any, ...]) -> Iterator[_Member]:
    """Yields a module and all that it holds. `model` and `configs` are those of the module around it."""
    model = module if is_model(module) else model
    config = _config_of(module)
    if config is not None:
        configs = (*configs, config)
    yield _Member(module, layer_of(module), model, configs)
    for child in module.children():
        yield from _members(child, model, configs)


def _directly_under(config: Any, members: list[_Member]) -> list[_Member]:
    """Returns the members whose nearest config is this one."""
    return [member for member in members if member.configs[-1] is config]


def _obstacle(members: list[_Member], config: Any) -> str | None:
    """Returns why a config must stay with eager attention, if it must."""
    if not any(x.layer.calls_interface for x in members) and any(map(_is_attention, members)):
        return "its attention layers do not use transformers' AttentionInterface"
    layers = [member.layer for member in _directly_under(config, members)]
    if any(x.is_sparse for x in layers) and any(x.asks_for("eager") for x in layers):
        return "it gives sparse indices in place of a mask"
    return next((layer.obstacle for layer in layers if layer.obstacle), None)


def _is_attention(member: _Member) -> bool:
    """Whether a module computes attention, to judge by its code or its name."""
    return member.layer.attends_itself or type(member.module).__name__.endswith("Attention")


def _needs_additive_masks(member: _Member) -> bool:
    """Whether a module may go wrong with a boolean mask, or with none in place of a causal one."""
    module, layer, model, _ = member
    if layer.is_sparse or layer.obstacle or (layer.asks_for("sdpa") and not _may_drop_queries(member)):
        return True
    if layer.calls_interface and not _can_do_without_mask(member):
        return True
    # Transformers tests its own code with sdpa, which has such masks. Other code may only have inherited the flag.
    is_of_transformers = str(getattr(forward_of(module), "__module__", "")).startswith("transformers.")
    if is_of_transformers and (model._supports_sdpa or _is_head(module, layer)):
        return False
    return layer.attends_itself or _may_read_its_mask(module, layer)


def _may_drop_queries(member: _Member) -> bool:
    """Whether a module is a model that may give its later layers only the last queries, as Gemma 4 does.

    Such a model refrains from that where SDPA has no mask, since SDPA would then align them with the first keys.
    """
    is_of_transformers = type(member.module).__module__.startswith("transformers.")
    return is_model(member.module) and is_of_transformers and member.layer.fears_no_mask


def _gives_bidirectional_masks(member: _Member, models: list[Any]) -> bool:
    """Whether a module makes such masks and holds one of these models, as Gemma 4's draft model does."""
    makes_them = any(word.startswith("create_bidirectional") for word in member.layer.words)
    return makes_them and any(part in models for part in member.module.modules())


def _is_head(module: Any, layer: Layer) -> bool:
    """Whether a module is a model that leaves the masks to one inside it. A softmax in it is then for its loss."""
    makes_masks = any(word.startswith("create_") and "mask" in word for word in layer.words)
    return is_model(module) and not makes_masks and "loss_function" in layer.words and module.base_model is not module


def _can_do_without_mask(member: _Member) -> bool:
    """Whether an attention layer says if it is causal, and its model supports an implementation that goes by that."""
    knows_causality = hasattr(member.module, "is_causal") or "is_causal" in member.layer.words
    return knows_causality and bool(member.model._supports_sdpa or member.model._supports_flash_attn)


def _may_read_its_mask(module: Any, layer: Layer) -> bool:
    """Whether a module takes a mask, and may do more with it than hand it on."""
    if not layer.takes_mask:
        return False
    has_part_that_takes_it = any(layer_of(part).takes_mask for part in module.modules() if part is not module)
    if not layer.calls_interface and not has_part_that_takes_it:  # there is nothing to hand it to
        return True
    if is_model(module):  # it has the padding mask, and makes the others from that
        return False
    return not only_hands_on_mask(forward_of(module))


def _is_causal_only_by_mask(members: list[_Member], config: Any) -> bool:
    """Whether a decoder asks for a causal mask, but has no layer that would be causal if that were left out."""
    own = _directly_under(config, members)
    if not getattr(config, "is_decoder", True) or not any("create_causal_mask" in x.layer.words for x in own):
        return False
    if not any(x.layer.calls_interface for x in own):
        return False
    return not any(getattr(x.module, "is_causal", False) or "is_causal" in x.layer.words for x in own)


def _warn(module: Any, reason: str) -> None:
    """Tells the user why a module stays with eager attention."""
    message = f"{type(module).__name__} runs its own eager attention, and not Raddle's, because {reason}"
    warnings.warn(message, PerformanceWarning, stacklevel=1)
