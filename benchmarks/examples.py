"""The examples beside the same work in torch. `ratio` is the fastest peer's time over ours.

python benchmarks/examples.py [NAME ...]
"""

import runpy
import sys
from functools import partial
from pathlib import Path

import torch

from raddle.cli.bench import normal
from raddle.targets.nvidia.runtime.timer import race


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))[name]


def dequantising():
    kernel, n = example("dequant_matmul"), 4096
    x, dense, out = normal(n, n), normal(n, n), normal(n, n)
    scales, ours = torch.rand(n // 128, n, device="cuda") / 64, {}
    for kind, w in ("int8", (dense * 32).clamp(-127, 127).char()), ("fp8", dense.to(torch.float8_e4m3fn)):
        for prefetch in True, False:
            name = f"{kind}, prefetch {'on' if prefetch else 'off'}"
            ours[name] = partial(kernel, x, w, scales, out, schedule={"prefetch": prefetch})
    return ours, {"cuBLAS in bf16": partial(torch.matmul, x, dense.T)}


def gated_mlp():
    x, gate, up, out = normal(8192, 4096), normal(4096, 14336) / 64, normal(4096, 14336) / 64, normal(8192, 14336)
    peer = {"torch": lambda: torch.nn.functional.silu(x @ gate) * (x @ up)}
    return {"raddle": partial(example("gated_mlp"), x, gate, up, out)}, peer


def grouped():
    sizes = [61, 2250, 700, 1333, 187, 1024, 3001, 515, 940, 77, 1800, 1290, 333, 1456, 808, 609]
    x, w, out = normal(sum(sizes), 4096), normal(len(sizes), 4096, 4096), normal(sum(sizes), 4096)
    counts, pieces = torch.tensor(sizes, device="cuda").int(), list(zip(x.split(sizes), w, out.split(sizes)))
    peers = {
        "torch.mm for each": lambda: [torch.mm(a, b, out=c) for a, b, c in pieces],
        "torch._grouped_mm": partial(torch._grouped_mm, x, w, counts.cumsum(0).int()),
    }
    return {"raddle": partial(example("grouped_matmul"), x, w, counts, out)}, peers


def block_sparse():
    a, b, out = (normal(8192, 8192) for _ in range(3))
    mask = torch.rand(64, 128, device="cuda") < 0.25
    ours = {"a quarter of the blocks": partial(example("block_sparse_matmul"), a, b, mask, out)}
    return ours, {"dense cuBLAS": partial(torch.matmul, a, b)}


def chained():
    x, first, second, out = normal(65536, 128), normal(128, 4096), normal(4096, 128), normal(65536, 128)
    ours = {"raddle": partial(example("chained_products"), x, first, second, out)}
    return ours, {"torch": lambda: (x @ first).relu_() @ second}


def rms_norm():
    x, weight, out = normal(16384, 8192), normal(8192), normal(16384, 8192)
    return {"raddle": partial(example("rms_norm"), x, weight, out, 1e-6)}, {"copy": partial(out.copy_, x)}


def experts():
    """Each expert gets as many tokens, so that `bmm` can be a peer too."""
    count, k, groups, wide, narrow = 8192, 8, 64, 4096, 1024
    x, weights = normal(count, wide), torch.rand(count, k, device="cuda")
    gate, up, down = (normal(groups, *shape) / 64 for shape in [(wide, narrow), (wide, narrow), (narrow, wide)])
    chosen = (torch.randperm(count, device="cuda")[:, None] + groups // k * torch.arange(k, device="cuda")) % groups
    both = torch.cat([gate, up], 2)
    ends = torch.arange(1, groups + 1, device="cuda", dtype=torch.int32) * (count * k // groups)

    @torch.compile
    def gated(h):
        return torch.nn.functional.silu(h[:, :narrow]) * h[:, narrow:]

    @torch.compile
    def summed(y, order):
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cuda"))
        return (y[places].view(count, k, wide) * weights[..., None]).sum(1).to(y.dtype)

    def in_torch(product):
        order = chosen.flatten().argsort()
        return summed(product(gated(product(x.index_select(0, order // k), both)), down), order)

    peers = {
        "bmm": partial(in_torch, lambda rows, w: torch.bmm(rows.view(groups, -1, rows.shape[1]), w).flatten(0, 1)),
        "torch._grouped_mm": partial(in_torch, lambda rows, w: torch._grouped_mm(rows, w, ends)),
    }
    return {"raddle": partial(example("experts"), x, chosen, weights, gate, up, down)}, peers


def four_bits():
    m, n, k = 16, 28672, 8192
    x, dense, out = normal(m, k), normal(n, k), normal(m, n)

    def bits(*shape):
        return torch.randint(256, shape, device="cuda", dtype=torch.uint8)

    words, zeros = bits(k // 8, 4 * n).view(torch.int32), bits(k // 128, n // 2).view(torch.int32)
    ours = {
        "int4": partial(example("int4_matmul"), x, words, zeros, normal(k // 128, n), out),
        "mxfp4": partial(example("mxfp4_matmul"), x, bits(n, k // 32, 16), bits(n, k // 32) % 8 + 120, out),
    }
    return ours, {"cuBLAS in bf16": partial(torch.matmul, x, dense.T)}


def quantising():
    a, b = normal(4096, 4096), normal(4096, 4096)
    out, scales = torch.empty_like(a, dtype=torch.float8_e4m3fn), torch.empty(4096, 32, device="cuda")
    ours = {"raddle": partial(example("quantising_matmul"), a, b, out, scales)}
    return ours, {"cuBLAS, unquantised": partial(torch.matmul, a, b)}


def router():
    scores = normal(65536, 64).float()
    chosen, weights = scores.new_empty(65536, 8, dtype=torch.int64), scores.new_empty(65536, 8)
    ours = {"raddle": partial(example("router"), scores, chosen, weights, k=8)}
    return ours, {"torch": lambda: scores.topk(8).values.softmax(1)}


def dropout():
    x, out = normal(2**27), normal(2**27)
    peer = {"torch": partial(torch.nn.functional.dropout, x, 0.1)}
    return {"raddle": partial(example("dropout"), x, out, 0.1, 1234)}, peer


def selective_scan():
    u, dt, y = normal(8, 2048, 4096), normal(8, 2048, 4096).abs() / 10, normal(8, 2048, 4096)
    rates, B, C = -torch.rand(2048, 16, device="cuda"), normal(8, 16, 4096), normal(8, 16, 4096)
    ours = {"raddle": partial(example("selective_scan"), u, dt, rates, B, C, y)}
    return ours, {"torch.add, for its bytes": partial(torch.add, u, dt, out=y)}


CASES = [
    *(dequantising, gated_mlp, grouped, block_sparse, chained, rms_norm),
    *(experts, four_bits, quantising, router, dropout, selective_scan),
]

if __name__ == "__main__":
    torch.manual_seed(0)
    for case in [case for case in CASES if case.__name__ in sys.argv[1:]] or CASES:
        ours, peers = case()
        times = race(ours | peers)
        best = min(times[name] for name in peers)
        for name, time in times.items():
            print(f"{case.__name__:16}{name:26}{time:8.4f} ms   ratio {best / time:.3f}")
