"""A product whose result leaves as 8-bit floats, with a scale for each group of 128 columns of each row."""

import raddle as rd

GROUP, LARGEST = 128, 448.0


@rd.kernel
def quantising_matmul(
    a: rd.Array, b: rd.Array, out: rd.Array, scales: rd.Array, *, BM: int = 128, BN: int = 256, BK: int = 64
) -> None:
    for i, j in rd.parallel(rd.cdiv(a.shape[0], BM), rd.cdiv(b.shape[1], BN)):
        rows, columns, acc = rd.span(i * BM, BM), rd.span(j * BN, BN), rd.zeros((BM, BN))
        for k in range(0, a.shape[1], BK):
            acc += a[rows, rd.span(k, BK)] @ b[rd.span(k, BK), columns]
        groups = acc.reshape(BM, BN // GROUP, GROUP)
        scale = rd.maximum(abs(groups).max(axis=2), 1e-10) / LARGEST
        out[rows, columns] = (groups * (1 / scale)[:, :, None]).reshape(BM, BN)
        scales[rows, rd.span(j * (BN // GROUP), BN // GROUP)] = scale


if __name__ == "__main__":
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = torch.randn(200, 192, device=device).bfloat16(), torch.randn(192, 384, device=device).bfloat16()
    out, scales = a.new_empty(200, 384, dtype=torch.float8_e4m3fn), a.new_empty(200, 3, dtype=torch.float32)
    quantising_matmul(a, b, out, scales)
    groups = (a.double() @ b.double()).view(200, 3, GROUP)
    largest = groups.abs().amax(2, keepdim=True)
    exact = (groups / largest * LARGEST).to(out.dtype).double() * largest / LARGEST
    restored = out.double().view_as(groups) * scales[..., None]
    print(f"relative error on {device}: {(restored - exact).norm() / exact.norm():.1e}")
