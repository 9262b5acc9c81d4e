"""silu(x @ gate) * (x @ up): two products that share an operand."""

import raddle as rd


@rd.kernel
def gated_mlp(
    x: rd.Array, gate: rd.Array, up: rd.Array, out: rd.Array, *, BM: int = 128, BN: int = 128, BK: int = 64
) -> None:
    (M, K), N = x.shape, gate.shape[1]
    for i, j in rd.parallel(rd.cdiv(M, BM), rd.cdiv(N, BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        g, u = rd.zeros((BM, BN)), rd.zeros((BM, BN))
        for k in range(0, K, BK):
            inner = rd.span(k, BK)
            g += x[rows, inner] @ gate[inner, columns]
            u += x[rows, inner] @ up[inner, columns]
        out[rows, columns] = g * rd.sigmoid(g) * u


if __name__ == "__main__":
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, (gate, up) = torch.randn(300, 256, device=device).bfloat16(), torch.randn(2, 256, 200, device=device).bfloat16()
    gated_mlp(x, gate, up, out := x.new_empty(300, 200))
    exact = torch.nn.functional.silu(x.double() @ gate.double()) * (x.double() @ up.double())
    print(f"relative error on {device}: {(out - exact).norm() / exact.norm():.1e}")
