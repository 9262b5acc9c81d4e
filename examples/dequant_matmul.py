"""x @ w' for int8 or fp8 weights with a scale per group of 128.

The compiler transposes the product, so that the weights are widened in registers, one slice under another's product.
"""

import raddle as rd


@rd.kernel
def dequant_matmul(
    x: rd.Array,
    w: rd.Array,
    scales: rd.Array,
    out: rd.Array,
    *,
    GROUP: int = 128,
    BM: int = 256,
    BN: int = 128,
    BK: int = 64,
) -> None:
    """`x` is [M, K], `w` is [N, K] and `scales` is [K / GROUP, N]."""
    (M, K), N = x.shape, w.shape[0]
    for i, j in rd.parallel(rd.cdiv(M, BM), rd.cdiv(N, BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        acc = rd.zeros((BM, BN))
        for k in range(0, K, BK):
            weights = w[columns, rd.span(k, BK)].T * scales[k // GROUP, columns]
            acc += x[rows, rd.span(k, BK)] @ weights.astype(x.dtype)
        out[rows, columns] = acc


if __name__ == "__main__":
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(300, 512, device=device).bfloat16()
    w, scales = torch.randint(-127, 128, (200, 512), device=device).char(), torch.rand(4, 200, device=device) / 127
    dequant_matmul(x, w, scales, out := x.new_empty(300, 200))
    exact = x.double() @ (w.T * scales.double().repeat_interleave(128, 0))
    print(f"relative error on {device}: {(out - exact).norm() / exact.norm():.1e}")
