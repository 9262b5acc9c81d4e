"""Trains a small hybrid model on this repository's text, a byte at a time, with Raddle's ops and with torch's."""

import statistics
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import raddle as rd

HEAD, CHUNK = 128, 64


def torch_attention(q, k, v):
    return functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(
        1, 2
    )


def raddle_attention(q, k, v):
    return rd.ops.attention(q, k, v, causal=True)


def torch_delta_rule(q, k, v, g, beta, a_log, dt_bias):
    """In chunks, and in fp32."""
    with torch.autocast(q.device.type, enabled=False):
        g, beta = -a_log.exp() * functional.softplus(g + dt_bias), beta.float().sigmoid()
        q, k = (functional.normalize(x.float(), dim=3) for x in (q, k))
        q, k, v, g, beta = (
            x.transpose(1, 2).unflatten(2, (-1, CHUNK)) for x in (q, k, v.float(), g[..., None], beta[..., None])
        )
        sums, later = g.cumsum(3), torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=q.device).triu(1)
        decay = (sums - sums.mT).masked_fill(later, -torch.inf).exp()
        both = torch.cat([v, k * sums.exp()], 4) * beta
        solved = torch.linalg.solve_triangular(k @ k.mT * decay * beta, both, upper=False, unitriangular=True)
        each = (
            *solved.chunk(2, 4),
            q * sums.exp(),
            q @ k.mT * decay,
            k * (sums[..., -1:, :] - sums).exp(),
            sums[..., -1:, :].exp(),
        )
        state, outs = q.new_zeros(*q.shape[:2], HEAD, HEAD), []
        for values, keys, queries, scores, writers, keep in zip(*(x.unbind(2) for x in each)):
            u = values - keys @ state
            outs.append(queries @ state + scores @ u)
            state = state * keep + writers.mT @ u
        return torch.cat(outs, 2).transpose(1, 2) * HEAD**-0.5


def raddle_delta_rule(q, k, v, g, beta, a_log, dt_bias):
    return rd.ops.gated_delta_rule(q, k, v, g, beta, a_log=a_log, dt_bias=dt_bias, normalize_qk=True, beta_sigmoid=1)[0]


class Layer(nn.Module):
    def __init__(self, heads, mix, gated):
        super().__init__()
        width, self.mix = heads * HEAD, mix
        self.qkv, self.out = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.gates = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 2 * heads)) if gated else None
        self.a_log, self.dt_bias = nn.Parameter(torch.linspace(-2, 1, heads)), nn.Parameter(torch.zeros(heads))

    def forward(self, x):
        gates = (*self.gates(x).chunk(2, 2), self.a_log, self.dt_bias) if self.gates else ()
        x = x + self.out(self.mix(*self.qkv(x).unflatten(2, (3, -1, HEAD)).unbind(2), *gates).flatten(2))
        return x + self.mlp(x)


def train(attention, delta_rule, steps=200, batch=8, length=2048, heads=4, kinds="DDDA", device="cuda"):
    """Each step's loss, and the median milliseconds of a step."""
    root = Path(__file__).parents[1]
    paths = sorted([*root.glob("docs/*.md"), *root.glob("src/**/*.py")])
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, paths))), dtype=torch.uint8).long().to(device)
    torch.manual_seed(0)
    layers = [Layer(heads, delta_rule if kind == "D" else attention, kind == "D") for kind in kinds]
    width, losses, times = heads * HEAD, [], []
    model = nn.Sequential(nn.Embedding(256, width), *layers, nn.RMSNorm(width), nn.Linear(width, 256)).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for step, starts in enumerate(torch.randint(len(text) - length, (steps, batch, 1)).to(device)):
        began, tokens = time.perf_counter(), text[starts + torch.arange(length + 1, device=device)]
        optimiser.param_groups[0]["lr"] = 1e-3 * min(1, 10 * (step + 1) / steps)
        with torch.autocast(device, torch.bfloat16):
            loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        times.append(1e3 * (time.perf_counter() - began))
    return losses, statistics.median(times)


if __name__ == "__main__":
    runs = {"raddle": train(raddle_attention, raddle_delta_rule), "torch": train(torch_attention, torch_delta_rule)}
    for name, (losses, ms) in runs.items():
        print(f"{name}: {ms:.1f} ms a step; loss", *(f"{losses[step]:.3f}" for step in (0, 24, 49, 99, 149, 199)))
    gap = max(abs(a / b - 1) for a, b in zip(*(losses for losses, _ in runs.values())))
    print(f"no step's losses differ by more than {gap:.2%}")
