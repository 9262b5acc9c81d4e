"""A router for a mixture of experts: each token's best k experts, and a softmax of their scores."""

import raddle as rd


@rd.kernel
def router(scores: rd.Array, chosen: rd.Array, weights: rd.Array, *, k: int, BM: int = 32) -> None:
    for i in rd.parallel(rd.cdiv(scores.shape[0], BM)):
        rows = rd.span(i * BM, BM)
        best, experts = rd.topk(scores[rows, :].astype(rd.float32), k)
        shares = rd.exp(best - best.max(axis=1, keepdims=True))
        chosen[rows, :], weights[rows, :] = experts, shares / shares.sum(axis=1, keepdims=True)


if __name__ == "__main__":
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    scores = torch.randn(100, 64, device=device)
    chosen, weights = scores.new_empty(100, 8, dtype=torch.int64), scores.new_empty(100, 8)
    router(scores, chosen, weights, k=8)
    best, experts = scores.double().topk(8)
    assert torch.equal(chosen, experts)
    print(f"relative error on {device}: {(weights - best.softmax(1)).norm() / best.softmax(1).norm():.1e}")
