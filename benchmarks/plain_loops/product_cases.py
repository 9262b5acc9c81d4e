"""The inputs, right results and peers of the loops in examples/plain_loops/products.py and training.py."""

from functools import partial

import torch
from loop_inputs import Case, loops
from torch.nn import functional

GROUP = 128  # elements along K that share a scale


def fp8_blockwise(make):
    M, N, K = make.sizes((4096, 7168, 7168), (130, 384, 256))
    a, b = make.normal(M, K, dtype=torch.float8_e4m3fn), make.normal(N, K, dtype=torch.float8_e4m3fn)
    a_scales, b_scales = make.uniform(0.5, 1.5, K // GROUP, M).T, make.uniform(0.5, 1.5, N // GROUP, K // GROUP)
    out = make.blank(M, N)

    def pairs():
        left = a.float() * a_scales.repeat_interleave(GROUP, 1)
        right = b.float() * b_scales.repeat_interleave(GROUP, 1).repeat_interleave(GROUP, 0)
        yield out, left @ right.T

    return Case(
        [(loops.fp8_blockwise, (a, b, a_scales, b_scales, out), {})],
        pairs,
        lambda: partial(torch._scaled_mm, a, b.T, a_scales, b_scales.T, out_dtype=torch.bfloat16),
    )


def w4a16(make, rows, columns, **constants):
    M, N, K = make.sizes((rows, columns, 8192), (min(rows, 70), 128, 256))
    x, w, out = make.normal(M, K), make.integers(0, 256, N, K // 2, dtype=torch.uint8), make.blank(M, N)
    scales = make.uniform(0.01, 0.02, K // GROUP, N, dtype=torch.bfloat16)
    zeros = make.integers(6, 10, K // GROUP, N, dtype=torch.bfloat16)

    def weights():
        halves = [half.view(N, -1, GROUP // 2) for half in (w & 15, w >> 4)]
        codes = torch.stack(halves, 2).view(N, K).bfloat16()
        return (codes - zeros.T.repeat_interleave(GROUP, 1)) * scales.T.repeat_interleave(GROUP, 1)

    return Case(
        [(loops.w4a16, (x, w, scales, zeros, out), constants)],
        lambda: [(out, x.float() @ weights().float().T)],
        lambda: partial(torch.mm, x, weights().T),
    )


def moe_gather(make):
    count, experts, chosen, K, N = make.sizes((8192, 64, 8, 4096, 2048), (256, 4, 2, 128, 256))
    tokens = torch.cat([torch.randperm(count) for _ in range(chosen)]).int().to(make.device)
    tiles_each = len(tokens) // experts // 128
    expert_of_tile = torch.arange(experts).repeat_interleave(tiles_each).int().to(make.device)
    x, w, out = make.normal(count, K), make.normal(experts, N, K), make.blank(len(tokens), N)

    def in_torch():
        return torch.bmm(x.index_select(0, tokens).view(experts, -1, K), w.mT).view(-1, N)

    launch = loops.moe_gather, (x, w, tokens, expert_of_tile, out), {}
    return Case([launch], lambda: [(out, in_torch())], lambda: in_torch)


def conv(make):
    (images, side, channels), filters = make.sizes((130, 28, 256), (2, 9, 64)), 256
    x, w = make.normal(images, side, side, channels), make.normal(filters, 3, 3, channels)
    out = make.blank(images, side, side, filters)

    def in_torch():
        return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)

    return Case([(loops.conv, (x, w, out.view(-1, filters)), {})], lambda: [(out, in_torch())], lambda: in_torch)


def _loss_and_argmax(logits, labels):
    return functional.cross_entropy(logits.float(), labels.long(), reduction="none"), logits.argmax(1)


def linear_ce(make):
    M, K, words, parts = make.sizes((4096, 4096, 128256, 32), (130, 128, 1000, 2))
    x, w, labels = make.normal(M, K), make.normal(words, K, spread=0.05), make.integers(0, words, M)
    partial_results = [make.blank(parts, M, dtype=dtype) for dtype in (*[torch.float32] * 3, torch.int32)]
    loss, best = make.blank(M, dtype=torch.float32), make.blank(M, dtype=torch.int32)

    def pairs():
        logits = x[-256:].float() @ w.float().T
        yield loss[-256:], _loss_and_argmax(logits, labels[-256:])[0]
        yield logits.gather(1, best[-256:, None].long())[:, 0], logits.amax(1)

    def peer():
        fused = torch.compile(_loss_and_argmax)
        return lambda: fused(x @ w.T, labels)

    first = loops.linear_ce, (x, w, labels, *partial_results), {}
    second = loops.linear_ce_join, (*partial_results, loss, best), {}
    return Case([first, second], pairs, peer)


def norm_backward(make):
    M, D = make.sizes((16384, 4096), (40, 512))
    x, dy, weight = make.normal(M, D), make.normal(M, D), make.normal(D)
    dx, sums = make.blank(M, D), make.blank(2, D, dtype=torch.float32)
    mean, rstd = x.float().mean(1), (x.float().var(1, correction=0) + 1e-5).rsqrt()

    def pairs():
        exact_x, exact_weight = x.float().requires_grad_(), weight.float().requires_grad_()
        functional.layer_norm(exact_x, [D], exact_weight, eps=1e-5).backward(dy.float())
        return (dx, exact_x.grad), (sums[0], exact_weight.grad), (sums[1], dy.float().sum(0))

    launch = loops.norm_backward, (x, dy, weight, mean, rstd, dx, *sums), {}
    return Case([launch], pairs, lambda: make.copying(x.nbytes + dy.nbytes + dx.nbytes), cleared=(sums,))
