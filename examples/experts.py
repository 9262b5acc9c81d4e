"""A mixture-of-experts layer. One kernel gathers tokens into each expert's gated MLP, and one scatters the results.

The pairs of a token and one of its experts are sorted by expert, and cut into tiles. `tokens` and `weights` have each
pair's token and weight.
"""

import torch
from torch import Tensor

import raddle as rd

BM = 128  # pairs in a tile


@rd.kernel
def find_tiles(ends: rd.Array, tiles: rd.Array) -> None:
    """From where each expert's pairs end, finds each tile's expert, its first pair and that end."""
    for i in rd.parallel(tiles.shape[0]):
        counts = rd.cdiv(ends[:] - ends[rd.span(-1, ends.shape[0])], BM)
        is_earlier = counts.cumsum() <= i
        expert = is_earlier.sum()
        start = ends[expert - 1] + (i - rd.where(is_earlier, counts, 0).sum()) * BM
        tiles[i, :] = rd.stack([expert, start, ends[expert]])


@rd.kernel
def gate_and_up(
    x: rd.Array, tokens: rd.Array, tiles: rd.Array, gate: rd.Array, up: rd.Array, hidden: rd.Array,
    *, BN: int = 128, BK: int = 64,
) -> None:  # fmt: skip
    for i, j in rd.parallel(tiles.shape[0], rd.cdiv(gate.shape[2], BN)):
        expert, start, stop = tiles[i, 0], tiles[i, 1], tiles[i, 2]
        if start < stop:
            rows, columns = tokens[rd.span(start, BM)], rd.span(j * BN, BN)
            g, u = rd.zeros((BM, BN)), rd.zeros((BM, BN))
            for k in range(0, gate.shape[1], BK):
                inputs = x[rows, rd.span(k, BK)]
                g += inputs @ gate[expert, rd.span(k, BK), columns]
                u += inputs @ up[expert, rd.span(k, BK), columns]
            hidden[rd.span(start, BM, stop), columns] = g * rd.sigmoid(g) * u


@rd.kernel
def down_and_sum(
    hidden: rd.Array, tokens: rd.Array, weights: rd.Array, tiles: rd.Array, down: rd.Array, out: rd.Array,
    *, BN: int = 256, BK: int = 64,
) -> None:  # fmt: skip
    for i, j in rd.parallel(tiles.shape[0], rd.cdiv(down.shape[2], BN)):
        expert, start, stop = tiles[i, 0], tiles[i, 1], tiles[i, 2]
        if start < stop:
            pairs, columns, acc = rd.span(start, BM), rd.span(j * BN, BN), rd.zeros((BM, BN))
            for k in range(0, down.shape[1], BK):
                acc += hidden[pairs, rd.span(k, BK)] @ down[expert, rd.span(k, BK), columns]
            rows = rd.where(start + rd.arange(BM) < stop, tokens[pairs], -1)  # a row outside the array is dropped
            rd.atomic_add(out, (rows, columns), acc * weights[pairs][:, None])


def experts(x: Tensor, chosen: Tensor, weights: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The layer. `chosen` and `weights` are [tokens, k], as a router gives them."""
    by_expert, order = chosen.flatten().sort()
    ends = torch.searchsorted(by_expert, torch.arange(len(gate), device=x.device), right=True)
    tiles = ends.new_empty(len(order) // BM + len(gate), 3, dtype=torch.int32)  # each expert may end in a partial one
    tokens, hidden, out = order // chosen.shape[1], x.new_empty(len(order), gate.shape[2]), torch.zeros_like(x)
    find_tiles(ends, tiles)
    gate_and_up(x, tokens, tiles, gate, up, hidden)
    down_and_sum(hidden, tokens, weights.flatten()[order], tiles, down, out)
    return out


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(150, 256, device=device).bfloat16()
    gate, up, down = (
        torch.randn(5, *shape, device=device).bfloat16() / 16 for shape in [(256, 128)] * 2 + [(128, 256)]
    )
    weights, chosen = torch.randn(150, 5, device=device).softmax(1).topk(2)
    out = experts(x, chosen, weights, gate, up, down)
    of_each = torch.nn.functional.silu(x.double() @ gate.double()) * (x.double() @ up.double()) @ down.double()
    exact = (of_each[chosen, torch.arange(150, device=device)[:, None]] * weights[..., None]).sum(1)
    print(f"relative error on {device}: {(out - exact).norm() / exact.norm():.1e}")
