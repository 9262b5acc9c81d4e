"""Runs `generate_batch`, which is transformers' continuous batching on a paged cache, on Raddle.

Each step is one row of packed tokens, with no mask. It reaches the keys in one of two ways:

    by a block table   Each request has one new token. It is written to its page, and the op reads the pages in place.
    packed             transformers gathers each request's keys from the cache, and the op gets their offsets.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from raddle import ops

STEP = "raddle_step"  # the keyword under which a model hands the `Step` down to its attention
_PACKAGE = "transformers.generation.continuous_batching"


@dataclass
class Step:
    """What all layers of one step share. The tensors are None unless the step has a block table."""

    windows: dict[int, int]  # for each sliding layer, how many keys a query sees before its own
    lengths: Any = None  # [requests]: the keys of each, with the new one. A row that pads the batch has none
    slots: Any = None  # [requests]: where the new key goes, among the tokens of all pages
    layers: int = 0  # that have attended so far


def replacements(name: str, others: tuple[str, ...]) -> list[tuple[Any, str, Callable[[Any], Any]]]:
    """Returns what to wrap so that continuous batching takes the implementation `name`, and refuses Raddle's `others`.

    Each entry has a class or module, the name of its function, and the wrapper. There are none for a version of
    transformers whose cache is of another design.
    """
    if not is_supported():
        return []
    manager = importlib.import_module(_PACKAGE).ContinuousBatchingManager
    setup = importlib.import_module(f"{_PACKAGE}.initialization")
    return [
        (manager, "switch_to_cb_friendly_attn", functools.partial(_keeping, name, others)),
        (setup, "is_flash_attention_requested", functools.partial(_needing_no_mask, name)),
        (setup, "ensure_block_table_is_available", functools.partial(_with_block_table, name, setup)),
    ]


def is_supported() -> bool:
    """Whether this version of transformers has the continuous batching that Raddle knows."""
    if importlib.util.find_spec(f"{_PACKAGE}.cache_allocators") is None:
        return False
    manager = importlib.import_module(_PACKAGE).ContinuousBatchingManager
    setup = importlib.import_module(f"{_PACKAGE}.initialization")
    return hasattr(manager, "switch_to_cb_friendly_attn") and hasattr(setup, "ensure_block_table_is_available")


def _keeping(name: str, others: tuple[str, ...], switch: Callable[..., None]) -> Callable[..., None]:
    """Wraps the method that would move a model to FlashAttention, or refuse its implementation."""

    @functools.wraps(switch)
    def switch_unless_ours(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        implementation = model.config.get_text_config()._attn_implementation
        if implementation == name:
            return
        if implementation in others:
            raise NotImplementedError(
                f"Raddle does not support continuous batching for {type(model).__name__}, whose layers need dense "
                'masks; call model.set_attn_implementation("sdpa") first'
            )
        switch(manager, model, *arguments, **keywords)

    return switch_unless_ours


def _needing_no_mask(name: str, is_flash: Callable[..., bool]) -> Callable[..., bool]:
    """Wraps the test by which an implementation that needs no mask gets CUDA graphs and overlapped batches."""

    def is_flash_or_ours(config: Any = None, *arguments: Any, **keywords: Any) -> bool:
        return getattr(config, "_attn_implementation", None) == name or is_flash(config, *arguments, **keywords)

    return is_flash_or_ours


def _with_block_table(name: str, setup: Any, ensure: Callable[..., None]) -> Callable[..., None]:
    """Wraps the function that turns the block table off for all but FlashAttention."""

    def ensure_for_ours(config: Any, batching: Any, *arguments: Any, **keywords: Any) -> None:
        if config._attn_implementation != name:
            ensure(config, batching, *arguments, **keywords)
            return
        allocators = [setup.ATTN_TYPE_TO_ALLOCATOR[kind] for kind in setup.group_layers_by_attn_type(config)]
        if not all(allocator.supports_block_table for allocator in allocators):
            batching.max_blocks_per_request = 0

    return ensure_for_ours


def is_step(given: dict[str, Any]) -> bool:
    """Whether a model's call has a paged cache."""
    return hasattr(given.get("cache"), "layer_to_allocator")


def call_step(call: Callable[..., Any], model: Any, given: dict[str, Any]) -> Any:
    """Calls a model for a step, with the keyword that its attention needs. Raises an error if a layer drops that."""
    if STEP in given:  # the call of a model around this one has made it
        return call()
    step = _step_of(given)
    results = call(**{STEP: step})
    if step.layers < len(given["cache"].layer_to_allocator):
        raise NotImplementedError(
            f"Raddle does not support continuous batching for {type(model).__name__}, since not all of its layers "
            'hand **kwargs to the attention function; use "sdpa"'
        )
    return results


def _step_of(given: dict[str, Any]) -> Step:
    """Works out from a model's arguments what its layers share, without waiting for the GPU."""
    allocators = given["cache"].layer_to_allocator
    windows = {layer: x.sliding_window - 1 for layer, x in allocators.items() if hasattr(x, "sliding_window")}
    if given.get("block_table") is None:
        return Step(windows)
    (allocator,) = given["cache"].cache_allocators.values()  # only full attention has a block table
    lengths = given["cu_seq_lens_k"][allocator.layer_type].diff()
    newest = (lengths - 1).clamp(min=0).long()
    page_size = allocator.tokens_per_page
    pages = given["block_table"][allocator.index].gather(1, newest[:, None] // page_size)[:, 0]
    slots = pages.long() * page_size + newest % page_size
    return Step(windows, lengths, slots.masked_fill(lengths == 0, allocator.write_trash_index))


def attend_in_step(
    module: Any, query: Any, key: Any, value: Any, scale: float, keywords: dict[str, Any], **options: Any
) -> Any:
    """Attends from [1, heads, tokens, dim] to [1, tokens, heads, dim]. The cache has put its part in the `keywords`."""
    if isinstance(keywords["cu_seq_lens_k"], dict):  # the cache would have picked this layer's entry
        raise NotImplementedError(
            f"Raddle does not support continuous batching with a {type(module).__name__} that has no cache of its own"
        )
    step = keywords[STEP]
    step.layers += 1
    q, k, v = [x[0].transpose(0, 1) for x in (query, key, value)]
    if step.slots is not None:
        caches = keywords["k_cache"], keywords["v_cache"]
        return _attend_in_pages(q, k, v, caches, keywords["block_table"], step, scale, options).transpose(0, 1)
    window = step.windows.get(module.layer_idx) if step.windows else None, None
    offsets = {"offsets": keywords["cu_seq_lens_q"], "key_offsets": keywords["cu_seq_lens_k"]}
    return ops.attention(q, k, v, True, scale, window=window, check=False, **offsets, **options)[None]


def _attend_in_pages(
    q: Any, k: Any, v: Any, caches: tuple[Any, Any], pages: Any, step: Step, scale: float, options: dict[str, Any]
) -> Any:
    """Writes each request's new key and value to its page, and returns attention as [requests, 1, heads, dim]."""
    for cache, new in zip(caches, (k, v)):  # `append_to_cache` refuses caches that overlap, as these do
        cache.flatten(0, 1).index_copy_(0, step.slots, new)
    return ops.attention(q[:, None], *caches, True, scale, lengths=step.lengths, pages=pages, check=False, **options)


# Compiled code would copy the whole cache, since all layers' pages are views of one tensor.
_attend_in_pages = torch.compiler.disable(_attend_in_pages)
