"""Times the ops beside cuBLAS and cuDNN. It needs a Hopper GPU and a CUDA build of torch."""

import functools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from raddle import ops
from raddle.runtime.timer import race

MATMUL_SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 8192, 1024), (8192, 14336, 4096)]  # M, N, K
ATTENTION_SHAPES = [(128, 1024), (128, 4096), (128, 16384), (64, 4096), (64, 16384), (256, 4096), (256, 16384)]
TOKENS, CHANNELS = 16384, 2048  # of attention, over the whole batch and all heads


@dataclass
class Case:
    name: str
    flops: float
    ours: Callable[[], Any]
    peer: Callable[[], Any]


def normal(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def cudnn_attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    """Takes and returns [batch, heads, length, dim]."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def _matmul_cases() -> Iterator[Case]:
    for m, n, k in MATMUL_SHAPES:
        a, b = normal(m, k), normal(k, n)
        calls = (functools.partial(function, a, b) for function in (ops.matmul, torch.matmul))
        yield Case(f"{m} x {n} x {k}", 2 * m * n * k, *calls)


def _attention_cases() -> Iterator[Case]:
    for dim, length in ATTENTION_SHAPES:
        inputs = [normal(TOKENS // length, length, CHANNELS // dim, dim) for _ in range(3)]
        q, k, v = (x.transpose(1, 2) for x in inputs)
        for causal in False, True:
            yield Case(
                f"dim {dim}, length {length}, {'causal' if causal else 'full'}",
                4 * TOKENS * CHANNELS * length / (1 + causal),
                functools.partial(ops.attention, *inputs, causal),
                functools.partial(cudnn_attention, q, k, v, causal),
            )


SUITES = {"matmul": ("cuBLAS", _matmul_cases), "attention": ("cuDNN", _attention_cases)}


def environment() -> dict[str, Any]:
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}


def measure(suite: str) -> dict[str, Any]:
    """`speedup` is the peer's time over ours, and `difference` the relative RMS difference of the two results."""
    peer, cases = SUITES[suite]
    rows: list[dict[str, Any]] = []
    for case in cases():
        ours, theirs = case.ours().float(), case.peer().float()
        theirs = theirs.transpose(1, 2) if theirs.ndim == 4 else theirs
        difference = float((ours - theirs).norm() / theirs.norm())
        times = race({"raddle": case.ours, "peer": case.peer})
        rates = {f"{name}_tflops": case.flops / ms / 1e9 for name, ms in times.items()}
        rows.append({"case": case.name, **rates, "speedup": times["peer"] / times["raddle"], "difference": difference})
    return {"peer": peer, "cases": rows, "speedup": statistics.geometric_mean(row["speedup"] for row in rows)}
