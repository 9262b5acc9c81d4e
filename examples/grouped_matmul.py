"""Each group of rows times its own matrix, as in a mixture of experts. The groups' sizes are read on the GPU."""

import raddle as rd


@rd.kernel
def grouped_matmul(
    x: rd.Array, w: rd.Array, sizes: rd.Array, out: rd.Array, *, BM: int = 128, BN: int = 256, BK: int = 64
) -> None:
    """`x` is [rows, K], sorted by group; `w` is [groups, K, N]; `sizes` is [groups]."""
    groups, K, N = w.shape
    for i, j in rd.parallel(x.shape[0] // BM + groups, rd.cdiv(N, BN)):  # each group may end in a partial tile
        group, start, stop, row, tile = 0, 0, 0, 0, 0
        for g in range(groups):
            if tile <= i:
                group, start, stop = g, row + (i - tile) * BM, row + sizes[g]
            row, tile = row + sizes[g], tile + rd.cdiv(sizes[g], BM)
        if start < stop:
            columns, acc = rd.span(j * BN, BN), rd.zeros((BM, BN))
            for k in range(0, K, BK):
                acc += x[rd.span(start, BM), rd.span(k, BK)] @ w[group, rd.span(k, BK), columns]
            out[rd.span(start, BM, stop=stop), columns] = acc


if __name__ == "__main__":
    import torch

    device, sizes = "cuda" if torch.cuda.is_available() else "cpu", [130, 0, 17, 256, 1]
    x, w = torch.randn(sum(sizes), 192, device=device).bfloat16(), torch.randn(5, 192, 320, device=device).bfloat16()
    grouped_matmul(x, w, torch.tensor(sizes, device=device).int(), out := x.new_empty(sum(sizes), 320))
    exact = torch.cat([rows @ matrix for rows, matrix in zip(x.double().split(sizes), w.double())])
    print(f"relative error on {device}: {(out - exact).norm() / exact.norm():.1e}")
