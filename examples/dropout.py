"""Dropout. The same seed drops the same elements, so the backward pass is this kernel on the gradient."""

import raddle as rd


@rd.kernel
def dropout(x: rd.Array, out: rd.Array, rate: rd.Scalar, seed: rd.Scalar, *, BLOCK: int = 4096) -> None:
    for i in rd.parallel(rd.cdiv(x.shape[0], BLOCK)):
        is_kept = rd.random(seed, i * BLOCK + rd.arange(BLOCK)) >= rate
        block = rd.span(i * BLOCK, BLOCK)
        out[block] = rd.where(is_kept, x[block] * (1 / (1 - rate)), 0.0)


if __name__ == "__main__":
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.rand(100_000, device=device).bfloat16() + 1
    dropout(x, out := torch.empty_like(x), 0.25, 2**40 + 7)
    assert abs((out == 0).double().mean() - 0.25) < 0.01
    exact = x.double() * (out != 0) / 0.75
    print(f"relative error on {device}: {(out - exact).norm() / exact.norm():.1e}")
