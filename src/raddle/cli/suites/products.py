"""The suite of products with a model's weights and a few hundred or thousand tokens."""

import functools
from collections.abc import Iterator

import torch

from raddle import ops
from raddle.cli import bench
from raddle.cli.bench import Case
from raddle.cli.suites.cold import Cold, cold_case

SHAPES = [(512, 6144, 4096), (256, 4096, 14336), (2048, 1536, 8960), (1000, 2880, 2880)]  # M, N, K


def middling_cases() -> Iterator[Case]:
    """Yields each product with its weights stored either way."""
    for m, n, k in SHAPES:
        a = bench.normal(m, k)
        for layout, b in bench.both_layouts(bench.normal(k, n)):
            ours, theirs = (Cold(functools.partial(multiply, a), b) for multiply in (ops.matmul, torch.matmul))
            yield cold_case(f"{m} x {n} x {k}, {layout}", ours, "cuBLAS", theirs, flops=2 * m * n * k)
