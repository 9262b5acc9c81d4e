"""RMSNorm: a kernel with no product at all."""

import raddle as rd


@rd.kernel
def rms_norm(x: rd.Array, weight: rd.Array, out: rd.Array, epsilon: rd.Scalar) -> None:
    for i in rd.parallel(x.shape[0]):
        row = x[i, :].astype(rd.float32)
        out[i, :] = row * rd.rsqrt((row * row).sum() / x.shape[1] + epsilon) * weight[:]


if __name__ == "__main__":
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, weight = torch.randn(20, 8192, device=device).bfloat16(), torch.randn(8192, device=device).bfloat16()
    rms_norm(x, weight, out := torch.empty_like(x), 1e-6)
    exact = torch.nn.functional.rms_norm(x.double(), [8192], weight.double(), 1e-6)
    print(f"relative error on {device}: {(out - exact).norm() / exact.norm():.1e}")
