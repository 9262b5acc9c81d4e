"""The inputs, right results and peers of the loops in examples/plain_loops/attention.py."""

from functools import partial

import torch
from loop_inputs import Case, loops
from torch.nn.functional import scaled_dot_product_attention

import raddle as rd

LATENT, VALUES = 576, 512  # the width of a token in a latent cache, and of the part that is also its value
PAGE = 64


def _sdpa(q, k, v, **options):
    """Torch's attention, for arrays of [batch, length, heads, dim]."""
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


def _triton(name, ours, *arguments):
    """The call of a peer in Triton, which must agree with our result."""
    import triton_peers

    theirs = torch.empty_like(ours)
    call = partial(getattr(triton_peers, name), theirs, *arguments)
    call()
    assert (theirs.float() - ours.float()).norm() < 2e-2 * ours.float().norm()
    return call


def attention(make, dim, causal, **constants):
    shape = *make.sizes((4, 4096, 2048 // dim), (1, 256, 1)), dim
    q, k, v, out = (make.normal(*shape) for _ in range(4))
    return Case(
        [(loops.attention, (q, k, v, out, dim**-0.5), {"causal": causal, **constants})],
        lambda: [(out, _sdpa(q, k, v, is_causal=causal))],
        lambda: partial(rd.ops.attention, q, k, v, causal=causal),
    )


def _rotated(x, cos, sin):
    """x with the two halves of each head rotated into each other."""
    first, second = x.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def rope_attention(make):
    batch, length, heads, dim = make.sizes((4, 4096, 16, 128), (1, 256, 1, 128))
    q, k, v, out = (make.normal(batch, length, heads, dim) for _ in range(4))
    cos, sin = make.uniform(-1, 1, 2, length, dim // 2)
    wide_cos, signed_sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def in_torch(rotate):
        return _sdpa(rotate(q, cos, sin), k, v)

    return Case(
        [(loops.rope_attention, (q, k, v, wide_cos, signed_sin, out, dim**-0.5), {})],
        lambda: [(out, in_torch(_rotated))],
        lambda: partial(in_torch, torch.compile(_rotated)),
    )


def _latent_attention(q, tokens, seen=None):
    """Attention in float32, for tokens that are both the keys and the values."""
    scores = q.float() @ tokens.float().mT * LATENT**-0.5
    if seen is not None:
        scores = scores.where(seen, -torch.inf)
    return scores.softmax(-1) @ tokens[..., :VALUES].float()


def mla(make):
    batch, length, heads = make.sizes((132, 4096, 128), (2, 192, 64))
    page_count = batch * length // PAGE
    q, cache = make.normal(batch, heads, LATENT), make.normal(page_count, PAGE, LATENT)
    out = make.blank(batch, heads, VALUES)
    pages = torch.randperm(page_count).int().view(batch, -1).to(make.device)
    lengths = (length - torch.arange(batch) % 2 * 17).int().to(make.device)

    def pairs():
        seen = torch.arange(length, device=make.device) < lengths[-4:, None, None]
        yield out[-4:], _latent_attention(q[-4:], cache[pages[-4:].long()].flatten(1, 2), seen)

    return Case(
        [(loops.mla, (q, cache, pages, lengths, out, LATENT**-0.5), {})],
        pairs,
        lambda: _triton("mla", out, q, cache, pages, lengths, LATENT**-0.5),
    )


def sparse_mla(make):
    queries, heads, tokens, count = make.sizes((528, 128, 32768, 2048), (2, 64, 300, 128))
    q, kv, out = make.normal(queries, heads, LATENT), make.normal(tokens, LATENT), make.blank(queries, heads, VALUES)
    chosen = make.integers(0, tokens, queries, count)
    return Case(
        [(loops.sparse_mla, (q, kv, chosen, out, LATENT**-0.5), {})],
        lambda: [(out[-4:], _latent_attention(q[-4:], kv[chosen[-4:]]))],
        lambda: _triton("mla", out, q, kv, chosen, None, LATENT**-0.5),
    )


def nsa(make):
    length, heads, group, dim, count = make.sizes((16384, 4, 16, 128, 16), (140, 1, 16, 128, 2))
    q, out = make.normal(length, heads, group, dim), make.blank(length, heads, group, dim)
    k, v = make.normal(length, heads, dim), make.normal(length, heads, dim)

    # Each query takes some blocks at random, among those that do not start after it.
    tokens = torch.arange(length, device=make.device)
    starts = tokens[::PAGE]
    chances = torch.rand(length, heads, len(starts), device=make.device)
    top = chances.masked_fill(starts > tokens[:, None, None], -1).topk(count)
    blocks = torch.where(top.values >= 0, top.indices, -1).int()

    def pairs():
        for t in 0, 70, length // 2, length - 1:
            seen = torch.isin(tokens[: t + 1] // PAGE, blocks[t, -1])
            keys, values = k[: t + 1, -1][seen].float(), v[: t + 1, -1][seen].float()
            yield out[t, -1], (q[t, -1].float() @ keys.T * dim**-0.5).softmax(-1) @ values

    return Case(
        [(loops.nsa, (q, k, v, blocks, out, dim**-0.5), {})],
        pairs,
        lambda: _triton("nsa", out, q, k, v, blocks, dim**-0.5),
    )
