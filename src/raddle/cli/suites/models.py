"""The suites that go through transformers: one layer's attention with its mask, and a whole model's generation."""

import functools
import importlib
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from raddle import ops
from raddle.cli import bench
from raddle.cli.bench import Call, Case
from raddle.cli.suites.attention import Shape
from raddle.cli.suites.cold import Cold, cold_case
from raddle.compat.transformers import _paged, disable, enable

STATIC_CACHE, USED = Shape(8, 1, 32768), 1024  # a batch, and the keys of each sequence that are in use
PACKED, DOCUMENTS = Shape(1, 16384, 16384), 33

LLAMA = {
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
}
BATCHING = {"page_size": 256, "max_batch_tokens": 2048, "num_blocks": 640, "auto_switch_to_flash": False}
REQUESTS, PROMPT_LENGTHS, NEW_TOKENS = 64, range(128, 2049), 128
ROUNDS = 3


@contextmanager
def _transformers() -> Iterator[Any]:
    """Gives transformers with Raddle enabled in it; or the error, if it is not installed or is too old for that."""
    try:
        enable()
    except (ImportError, AttributeError) as error:
        yield error
        return
    try:
        yield importlib.import_module("transformers")
    finally:
        disable()


def _impossible(name: str, peer: str, reason: str) -> Case:
    """Returns a case that shows as refused."""

    def refuse() -> None:
        raise NotImplementedError(reason)

    return Case(name, refuse, peer, None)


# One layer.


def layer_cases() -> Iterator[Case]:
    """Yields the attention function that a layer calls, beside the op when it is told the same directly."""
    with _transformers() as transformers:
        if isinstance(transformers, Exception):
            yield _impossible("a layer's attention", "Raddle", f"this needs transformers 5: {transformers}")
        else:
            yield _static_cache_case(transformers)
            yield _documents_case(transformers)


def _layer(transformers: Any, mask: Any) -> Callable[[Any, Any, Any], Any]:
    """Returns a layer's attention with this mask, which a model makes once for all its layers."""
    attend = transformers.AttentionInterface()["raddle"]
    return lambda *arrays: attend(None, *(x.transpose(1, 2) for x in arrays), mask)[0]


def _static_cache_case(transformers: Any) -> Case:
    """Returns a decoding step on a static cache that is mostly empty."""
    batch, _, capacity, _ = STATIC_CACHE
    q, k, v = STATIC_CACHE.inputs()
    k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))  # such a cache has each head in one piece
    make_mask = transformers.AttentionMaskInterface()["raddle"]
    before = torch.tensor(USED - 1, device=q.device)  # it counts its tokens on the GPU
    sizes = {"batch_size": batch, "q_length": 1, "kv_length": capacity, "q_offset": before}
    mask = make_mask(**sizes, allow_is_causal_skip=False, device=q.device)
    lengths = torch.full((batch,), USED, dtype=torch.int32, device=q.device)

    read_bytes = 2 * k[:, :USED].nbytes
    ours = Cold(_layer(transformers, mask), q, k, v, read_bytes=read_bytes)
    theirs = Cold(functools.partial(ops.attention, lengths=lengths, check=False), q, k, v, read_bytes=read_bytes)
    name = f"a static cache with {USED} of {capacity} used, batch {batch}"
    return cold_case(name, ours, "Raddle, given lengths", theirs)


def _documents_case(transformers: Any) -> Case:
    """Returns causal attention on documents of random lengths, which `position_ids` part."""
    q, _, _ = inputs = PACKED.inputs()
    ends = [0, *sorted(random.Random(0).sample(range(1, PACKED.keys), DOCUMENTS - 1)), PACKED.keys]
    positions = torch.cat([torch.arange(end - start, device=q.device) for start, end in itertools.pairwise(ends)])
    config = transformers.LlamaConfig(attn_implementation="raddle")
    mask = transformers.masking_utils.create_causal_mask(config, q.flatten(2), None, None, position_ids=positions[None])
    offsets = torch.tensor(ends, dtype=torch.int32, device=q.device)

    def direct(q: Any, k: Any, v: Any) -> Any:
        return ops.attention(q[0], k[0], v[0], True, offsets=offsets, key_offsets=offsets, check=False)

    name = f"{DOCUMENTS} packed documents of {PACKED.keys} tokens in all"
    return cold_case(name, Cold(_layer(transformers, mask), *inputs), "Raddle, given offsets", Cold(direct, *inputs))


# A whole model.


def generation_cases() -> Iterator[Case]:
    """Yields `generate_batch` on a Llama-shaped model with random weights, beside the same on SDPA."""
    name = f"{REQUESTS} prompts that each get {NEW_TOKENS} tokens"
    with _transformers() as transformers, ExitStack() as stack:
        if isinstance(transformers, Exception):
            yield _impossible(name, "SDPA", f"this needs transformers 5: {transformers}")
        elif not _paged.is_supported():
            yield _impossible(name, "SDPA", "this needs a version of transformers whose generate_batch Raddle knows")
        else:
            ours, theirs = (stack.enter_context(_generating(transformers, kind)) for kind in ("raddle", "sdpa"))
            yield Case(name, ours, "SDPA", theirs, compare=False, timer=wall_times, tokens=REQUESTS * NEW_TOKENS)


@contextmanager
def _generating(transformers: Any, implementation: str) -> Iterator[Call]:
    """Gives a call that serves all the requests. Its model keeps its cache and its CUDA graphs from call to call."""
    like = bench.normal(1)
    with torch.device(like.device):
        config = transformers.LlamaConfig(**LLAMA)
        kind = transformers.AutoModelForCausalLM
        model = kind.from_config(config, dtype=like.dtype, attn_implementation=implementation).train(False)
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(**BATCHING)
    chance = random.Random(0)
    lengths = chance.choices(PROMPT_LENGTHS, k=REQUESTS)
    texts = [chance.choices(range(config.vocab_size), k=length) for length in lengths]
    first_tokens = itertools.count()

    def generate() -> None:
        first = next(first_tokens)  # differs from call to call, so that no prefix is found in the cache
        prompts = [[first, *text[1:]] for text in texts]
        results = model.generate_batch(
            prompts, generation, continuous_batching_config=batching, persistent_manager=True, progress_bar=False
        )
        made = sum(len(result.generated_tokens) for result in results.values())
        if made != REQUESTS * NEW_TOKENS:  # transformers catches a request's errors
            raise ValueError(f"only {made} tokens were made: { {result.error for result in results.values()} }")

    try:
        yield generate
    finally:
        model.destroy_cached_continuous_batching_manager()


def wall_times(calls: Mapping[str, Call]) -> dict[str, float]:
    """Returns the median milliseconds of each call on the host's clock. Each must wait for the GPU by itself."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - started)
    return {name: 1e3 * statistics.median(times) for name, times in seconds.items()}
