"""Mamba's selective scan: h[t] = exp(dt[t] A) h[t - 1] + dt[t] B[t] u[t], and y[t] = C[t] . h[t], for each channel."""

import raddle as rd

Step = tuple[rd.Tile, rd.Tile]  # it turns h into decay * h + added


def one_after_another(first: Step, second: Step) -> Step:
    return first[0] * second[0], first[1] * second[0] + second[1]


@rd.kernel
def selective_scan(
    u: rd.Array, dt: rd.Array, A: rd.Array, B: rd.Array, C: rd.Array, y: rd.Array, *, BT: int = 256
) -> None:
    """`u`, `dt` and `y` are [batch, channels, length]. `B` and `C` are [batch, states, length]."""
    for b, d in rd.parallel(u.shape[0], u.shape[1]):
        rates, last = A[d, :][:, None], rd.zeros((A.shape[1], 1))
        for t in range(0, u.shape[2], BT):
            tokens = rd.span(t, BT)
            step = dt[b, d, tokens].astype(rd.float32)
            steps = rd.exp(step * rates), step * u[b, d, tokens] * B[b, :, tokens]
            decay, added = rd.scan(one_after_another, steps, axis=1)
            h = decay * last + added
            y[b, d, tokens], last = (h * C[b, :, tokens]).sum(axis=0), h[:, -1:]


if __name__ == "__main__":
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    u, (B, C) = torch.randn(2, 3, 400, device=device), torch.randn(2, 2, 16, 400, device=device)
    dt, A = torch.rand_like(u) / 10, -torch.rand(3, 16, device=device)
    selective_scan(u, dt, A, B, C, y := torch.empty_like(u))
    h, exact = 0, torch.empty_like(u).double()
    for t in range(400):
        h = (dt[..., t, None] * A).double().exp() * h + (dt * u)[..., t, None] * B[:, None, :, t]
        exact[..., t] = (h * C[:, None, :, t]).sum(2)
    print(f"relative error on {device}: {(y - exact).norm() / exact.norm():.1e}")
