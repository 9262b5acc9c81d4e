"""The examples beside the same work in torch. `ratio` is the peer's time over ours."""

import runpy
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


if __name__ == "__main__":
    torch.manual_seed(0)
    for case in dequantising, gated_mlp, grouped, block_sparse, chained, rms_norm:
        ours, peers = case()
        times = race(ours | peers)
        best = min(times[name] for name in peers)
        for name, time in times.items():
            print(f"{case.__name__:14}{name:26}{time:8.4f} ms   ratio {best / time:.3f}")
