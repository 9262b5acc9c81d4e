"""The time of a first call with an empty cache, and the host's time for a warm call and for a kernel's new size."""

import os
import random
import statistics
import tempfile
import time

import torch

import raddle as rd
from raddle.cli.bench import normal
from raddle.kernels.matmul import matmul


def seconds(function, *arguments):
    torch.cuda.synchronize()
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def warm_microseconds(function, sets):
    """The calls only fill the GPU's queue. Each has other addresses than the one before it."""

    def calls():
        for arguments in sets * 100:
            function(*arguments)

    return statistics.median(seconds(calls) for _ in range(21)) / (100 * len(sets)) * 1e6


def new_size_microseconds(function, arguments):
    """The median over calls that each have a length of their own, after the first hundred."""
    lengths = random.Random(0).sample(range(130, 1000), 400)
    sets = [arguments(length) for length in lengths]
    for given in sets[:100]:
        function(*given)
    torch.cuda.synchronize()
    times = []
    for given in sets[100:]:
        started = time.perf_counter()
        function(*given)
        times.append((time.perf_counter() - started) * 1e6)
    return statistics.median(times)


def report(name, function, arguments):
    cold = seconds(function, *arguments(128))
    warm = warm_microseconds(function, [arguments(128), arguments(128)])
    print(f"{name}: cold {cold:.2f} s, warm {warm:.1f} us", flush=True)


def ends_of(tokens):
    return torch.tensor([0, 50, tokens], dtype=torch.int32, device="cuda")


def packed_attention(q, k, v, ends):
    return rd.ops.attention(q, k, v, True, offsets=ends, key_offsets=ends, check=False)


def packed_delta(q, k, v, g, beta, ends):
    return rd.ops.gated_delta_rule(q, k, v, g, beta, offsets=ends, check=False)


def delta_arguments(tokens, gate_shape):
    q, k, v = (normal(1, tokens, 2, 128) / 16 for _ in range(3))
    return q, k, v, -normal(1, tokens, *gate_shape).float().abs(), normal(1, tokens, 2).float(), ends_of(tokens)


CASES = {
    "matmul": (rd.ops.matmul, lambda n: (normal(n, 64), normal(64, 64))),
    "the matmul kernel itself": (matmul, lambda n: (normal(n, 64), normal(64, 64), normal(n, 64))),
    "causal attention": (rd.ops.attention, lambda n: (*(normal(1, n, 2, 128) for _ in range(3)), True)),
    "packed attention": (packed_attention, lambda n: (*(normal(n, 2, 128) for _ in range(3)), ends_of(n))),
    "decoding": (rd.ops.attention, lambda n: (normal(1, 1, 8, 128), normal(1, n, 2, 128), normal(1, n, 2, 128))),
    "packed Gated DeltaNet": (packed_delta, lambda n: delta_arguments(n, [2])),
    "packed KDA": (packed_delta, lambda n: delta_arguments(n, [2, 128])),
}

with tempfile.TemporaryDirectory() as os.environ["RADDLE_CACHE"]:
    print(f"torch.add: warm {warm_microseconds(torch.add, [(normal(128, 64), normal(128, 64))] * 2):.1f} us")
    for name, case in CASES.items():
        report(name, *case)
    print(f"the matmul kernel on a new size: {new_size_microseconds(*CASES['the matmul kernel itself']):.1f} us")
