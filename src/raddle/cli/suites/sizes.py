"""The suite of the host's time for a call whose size has not come before."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from raddle import ops
from raddle.cli import bench
from raddle.cli.bench import Call, Case

LENGTHS = range(130, 4096)  # of which each call gets one that no other had
WARMING, TIMED = 300, 200  # calls. The first build the binaries; the others are too few to fill the GPU's queue
WIDTH = 4096  # N and K of the product
HEADS, DIM = 2, 128
_PAGE_SIZE = 16

Caller = Callable[[int], Call]  # makes the arguments for a length, and returns a call with them


def host_times(calls: Mapping[str, Call]) -> dict[str, float]:
    """Returns the median milliseconds until each call returns. It does not wait for the GPU."""
    medians = {}
    for name, call in calls.items():
        for _ in range(WARMING):
            call()
        torch.cuda.synchronize()
        seconds = []
        for _ in range(TIMED):
            started = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - started)
        medians[name] = 1e3 * statistics.median(seconds)
    return medians


def new_size_cases() -> Iterator[Case]:
    """Yields each op beside `torch.add`, which shows how fast the host is."""
    x = bench.normal(HEADS, DIM)
    for name, caller in (_matmul() | _attention() | _appending() | _convolution() | _delta_rule()).items():
        lengths = random.Random(0).sample(LENGTHS, 1 + WARMING + TIMED)  # one is for the trial that every case gets
        ours = _one_after_another([caller(length) for length in lengths])
        yield Case(name, ours, "torch.add", functools.partial(torch.add, x, x), compare=False, timer=host_times)


def _one_after_another(calls: list[Call]) -> Call:
    """Returns a function that makes the next of these calls."""
    remaining = iter(calls)
    return lambda: next(remaining)()


def _offsets(tokens: int, like: Any) -> Any:
    """Returns offsets that cut so many tokens into a decoding step and a prompt."""
    return torch.tensor([0, 1, tokens], dtype=torch.int32, device=like.device)


def _matmul() -> dict[str, Caller]:
    """Returns the ways to call `matmul`."""
    a, weights = bench.normal(LENGTHS.stop, WIDTH), bench.normal(WIDTH, WIDTH)
    return {"matmul": lambda m: functools.partial(ops.matmul, a[:m], weights.T)}


def _attention() -> dict[str, Caller]:
    """Returns the ways to call `attention`."""
    q, k, v = (bench.normal(1, LENGTHS.stop, HEADS, DIM) for _ in range(3))
    caches = [x.view(-1, _PAGE_SIZE, HEADS, DIM) for x in (k, v)]
    pages = torch.arange(len(caches[0]), dtype=torch.int32, device=q.device).repeat(2, 1)
    lengths = pages.new_full((2,), LENGTHS.stop)
    attend: Callable[..., Any] = functools.partial(ops.attention, causal=True, check=False)

    def packed(tokens: int) -> Call:
        ends = _offsets(tokens, q)
        return functools.partial(attend, q[0, :tokens], k[0, :tokens], v[0, :tokens], offsets=ends, key_offsets=ends)

    def paged(tokens: int) -> Call:
        ends = _offsets(tokens, q)
        return functools.partial(attend, q[0, :tokens], *caches, offsets=ends, lengths=lengths, pages=pages)

    return {
        "attention, causal": lambda tokens: functools.partial(attend, q[:, :tokens], k[:, :tokens], v[:, :tokens]),
        "attention, decoding": lambda keys: functools.partial(attend, q[:, :1], k[:, :keys], v[:, :keys]),
        "attention, packed": packed,
        "attention, packed on pages": paged,
    }


def _appending() -> dict[str, Caller]:
    """Returns the ways to call `append_to_cache`."""
    k, v = (bench.normal(LENGTHS.stop, HEADS, DIM) for _ in range(2))
    caches = [torch.empty_like(x).view(-1, _PAGE_SIZE, HEADS, DIM) for x in (k, v)]
    slots = torch.arange(LENGTHS.stop, device=k.device)
    append: Callable[..., Any] = functools.partial(ops.append_to_cache, *caches, check=False)
    return {"append_to_cache": lambda tokens: functools.partial(append, k[:tokens], v[:tokens], slots=slots[:tokens])}


def _convolution() -> dict[str, Caller]:
    """Returns the ways to call `causal_conv`."""
    x, weights = bench.normal(1, LENGTHS.stop, WIDTH), bench.normal(WIDTH, 4)

    def packed(tokens: int) -> Call:
        return functools.partial(ops.causal_conv, x[:, :tokens], weights, offsets=_offsets(tokens, x), check=False)

    return {"causal_conv, packed": packed}


def _delta_rule() -> dict[str, Caller]:
    """Returns the ways to call `gated_delta_rule`."""

    def packed(inputs: list[Any], tokens: int) -> Call:
        q, k, v, g, beta = (x[:, :tokens, :HEADS] for x in inputs)
        return functools.partial(ops.gated_delta_rule, q, k, v, g, beta, offsets=_offsets(tokens, q), check=False)

    return {
        "Gated DeltaNet, packed": functools.partial(packed, bench.delta_inputs(1, LENGTHS.stop)),
        "KDA, packed": functools.partial(packed, bench.delta_inputs(1, LENGTHS.stop, kda=True)),
    }
