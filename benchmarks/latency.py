"""The time of a first call with an empty cache, of a call at a new length, and the host's time for a warm call."""

import os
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


def report(name, function, arguments):
    cold, new = seconds(function, *arguments(128)), seconds(function, *arguments(120))
    warm = warm_microseconds(function, [arguments(128), arguments(128)])
    print(f"{name}: cold {cold:.2f} s, new length {new * 1e3:.1f} ms, warm {warm:.1f} us")


with tempfile.TemporaryDirectory() as os.environ["RADDLE_CACHE"]:
    report("matmul", rd.ops.matmul, lambda n: (normal(n, 64), normal(64, 64)))
    for dim in 128, 64, 256:
        for causal in False, True:
            report(
                f"attention, dim {dim}, {'causal' if causal else 'full'}",
                rd.ops.attention,
                lambda n, dim=dim, causal=causal: (*(normal(1, n, 2, dim) for _ in range(3)), causal),
            )
    print(f"torch.add: warm {warm_microseconds(torch.add, [(normal(128, 64), normal(128, 64))] * 2):.1f} us")
    report("the matmul kernel itself", matmul, lambda n: (normal(n, 64), normal(64, 64), normal(n, 64)))
