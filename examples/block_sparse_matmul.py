"""a @ b, skipping the blocks of `a` that a mask leaves out. One pipeline runs through the blocks that remain."""

import raddle as rd


@rd.kernel
def block_sparse_matmul(
    a: rd.Array, b: rd.Array, mask: rd.Array, out: rd.Array, *, BM: int = 128, BN: int = 256, BK: int = 64
) -> None:
    """`mask` has a flag for each BM x BK block of `a`."""
    for i, j in rd.parallel(rd.cdiv(a.shape[0], BM), rd.cdiv(b.shape[1], BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        acc = rd.zeros((BM, BN))
        for k in range(mask.shape[1]):
            if mask[i, k]:
                acc += a[rows, rd.span(k * BK, BK)] @ b[rd.span(k * BK, BK), columns]
        out[rows, columns] = acc


if __name__ == "__main__":
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = torch.randn(384, 640, device=device).bfloat16(), torch.randn(640, 320, device=device).bfloat16()
    mask = torch.rand(3, 10, device=device) < 0.4
    block_sparse_matmul(a, b, mask, out := a.new_empty(384, 320))
    exact = (a.double() * mask.repeat_interleave(128, 0).repeat_interleave(64, 1)) @ b.double()
    print(f"relative error on {device}: {(out - exact).norm() / exact.norm():.1e}")
