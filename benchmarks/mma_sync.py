"""The code for other GPUs than Hopper, beside peers that use the same instructions. `ratio` is their time over ours.

python benchmarks/mma_sync.py [matmul] [attention] [backward] [delta] [kda]

It runs the A100's code, unless $RADDLE_MACHINE names another. It needs Triton, and FLA for the last two.
"""

import itertools
import os
import statistics
import sys
from functools import partial

os.environ.setdefault("RADDLE_MACHINE", "a100")
os.environ["DISABLE_MMA_V3"] = "1"  # keeps Triton from wgmma
os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"  # keeps FLA to its Triton kernels

import torch
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel

import raddle as rd
from raddle.cli.bench import CHANNELS, TOKENS, delta_inputs, normal
from raddle.cli.measuring import difference
from raddle.kernels.matmul import matmul
from raddle.targets.nvidia.runtime.timer import race

SIZE = 4096  # M, N and K
# Rows, columns, depth, warps and stages.
TRITON_SETTINGS = [
    (128, 128, 64, 4, 3),
    (128, 128, 64, 4, 4),
    (128, 128, 32, 4, 4),
    (128, 256, 64, 8, 3),
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 3),
    (256, 128, 64, 8, 4),
]
CELLS = list(itertools.product((64, 128), (2048, 4096, 8192), (False, True)))  # head size, length, causal


@triton.jit
def triton_matmul(a, b, c, size, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """For square matrices whose size the tiles divide. Its blocks go in bands of 8 rows."""
    block, band = tl.program_id(0), 8 * (size // BN)
    i = (block // band * 8 + block % 8) * BM + tl.arange(0, BM)[:, None]
    j = block % band // 8 * BN + tl.arange(0, BN)[None, :]
    left, right = a + i * size + tl.arange(0, BK)[None, :], b + tl.arange(0, BK)[:, None] * size + j
    sums = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, size, BK):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left += BK
        right += BK * size
    tl.store(c + i * size + j, sums.to(tl.bfloat16))


def by_triton(a, b, rows, columns, depth, warps, stages):
    c, blocks = torch.empty_like(a), SIZE // rows * (SIZE // columns)
    triton_matmul[(blocks,)](a, b, c, SIZE, rows, columns, depth, num_warps=warps, num_stages=stages)
    return c


def by_kernel(a, b, **options):
    c = torch.empty_like(a)
    matmul(a, b, c, **options)
    return c


def matmul_cases():
    a, b = normal(SIZE, SIZE), normal(SIZE, SIZE)
    peers = [partial(by_triton, a, b, *settings) for settings in TRITON_SETTINGS]
    plan = rd.ops.matmul.plan(a, b)
    without = {name: plan.schedule[name] for name in ("roles", "residents", "own_loads")} | {"prefetch": False}
    yield "prefetch on", partial(rd.ops.matmul, a, b), peers
    yield "prefetch off", partial(by_kernel, a, b, schedule=without), peers


def flash_attention(q, k, v, causal):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        by_head = [x.transpose(1, 2) for x in (q, k, v)]
        return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)


def attention_cases(backward=False):
    for dim, length, causal in CELLS:
        inputs = [normal(TOKENS // length, length, CHANNELS // dim, dim).requires_grad_(backward) for _ in range(3)]
        calls = [partial(attention, *inputs, causal) for attention in (rd.ops.attention, flash_attention)]
        if backward:
            d_out = normal(*inputs[0].shape)
            calls = [partial(torch.autograd.grad, call(), inputs, d_out, retain_graph=True) for call in calls]
        yield f"dim {dim}, length {length}, {'causal' if causal else 'full'}", calls[0], calls[1:]


def delta_cases(kda=False):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    inputs = delta_inputs(4, 4096, kda=kda)
    peer = partial(chunk_kda if kda else chunk_gated_delta_rule, *inputs, output_final_state=True)
    yield "4 x 4096", partial(rd.ops.gated_delta_rule, *inputs), [peer]


SUITES = {
    "matmul": matmul_cases,
    "attention": attention_cases,
    "backward": partial(attention_cases, backward=True),
    "delta": delta_cases,
    "kda": partial(delta_cases, kda=True),
}


def main(suites):
    for suite in suites:
        ratios = []
        for name, ours, peers in SUITES[suite]():
            error = difference(ours(), peers[0]())
            mine, *theirs = (ms * 1e3 for ms in race(dict(enumerate([ours, *peers]))).values())
            ratios.append(min(theirs) / mine)
            print(f"{suite}, {name}: {mine:.0f} us, peer {min(theirs):.0f}, ratio {ratios[-1]:.3f}, error {error:.0e}")
        if suite in ("attention", "backward"):
            print(f"{suite}: geometric mean {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main(sys.argv[1:] or SUITES)
