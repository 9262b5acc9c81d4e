"""relu(x @ first) @ second, without storing the hidden layer: one product's result is the next one's operand."""

import raddle as rd


@rd.kernel
def chained_products(
    x: rd.Array, first: rd.Array, second: rd.Array, out: rd.Array, *, BM: int = 128, BH: int = 128
) -> None:
    """The input and the output have at most 256 features; the hidden layer has any number."""
    for i in rd.parallel(rd.cdiv(x.shape[0], BM)):
        rows = rd.span(i * BM, BM)
        inputs, acc = x[rows, :], rd.zeros((BM, out.shape[1]))
        for h in range(0, first.shape[1], BH):
            hidden = rd.maximum(inputs @ first[:, rd.span(h, BH)], 0.0)
            acc += hidden.astype(x.dtype) @ second[rd.span(h, BH), :]
        out[rows, :] = acc


if __name__ == "__main__":
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, first, second = (torch.randn(shape, device=device).bfloat16() for shape in ((300, 128), (128, 600), (600, 128)))
    chained_products(x, first, second, out := torch.empty_like(x))
    exact = (x.double() @ first.double()).relu() @ second.double()
    print(f"relative error on {device}: {(out - exact).norm() / exact.norm():.1e}")
