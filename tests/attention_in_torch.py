"""Attention's plain formula in torch, whose autograd the op's gradients are compared with, and inputs for both."""

import itertools
import math

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import raddle as rd
from raddle.kernels.attention.dropout import draw

SEED = np.int64([0x123456789ABCDEF])


def mask_of(queries, keys, rate, seed=SEED, batch=2, heads=2):
    """Dropout's mask as [batch, heads, queries, keys], from the words that the kernel draws."""
    words = [np.zeros((batch, heads, rd.cdiv(count, 128) * 128), np.int32) for count in (queries, keys)]
    for array, for_keys in zip(words, (False, True)):
        draw.reference(seed, array, None, 0, for_keys=for_keys)
    products = words[0][..., :queries, None] * words[1][..., None, :keys]
    return products > rate * 2**32 - 2**31


def plain(q, k, v, b, scale=None, sinks=None, kept=None, **options):
    """The output and the log-sum-exp of sequence b, by the plain formula in the inputs' type.

    q, k and v are [length, heads, dim]. `kept` is dropout's mask for the whole batch, and may be larger than is needed.
    """
    (Lq, H, D), Lk = q.shape, len(k)
    q, k, v = (x.repeat_interleave(H // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    h, i, j = torch.arange(H)[:, None, None], torch.arange(Lq)[:, None], torch.arange(Lk)
    ahead = j - (i + Lk - Lq)  # of the query's own key

    products = q * (D**-0.5 if scale is None else scale) @ k.mT
    s = plain_scores(products, (b, h, i, j), ahead, **options)
    s = s.masked_fill(~plain_mask((b, h, i, j), ahead, **options), -math.inf)
    if sinks is None:
        sinks = torch.full((H,), -1e4)  # they take nothing from a query that sees some key
    s = torch.cat([s, sinks.to(s.dtype)[h].expand(H, Lq, 1)], 2)
    p = s.softmax(2)[..., :-1]
    if kept is not None:
        p = p * kept[b, :, :Lq, :Lk] / (1 - options["dropout"])
    return (p @ v).transpose(0, 1), s.logsumexp(2)


def plain_scores(s, indices, ahead, softcap=None, alibi=None, bias=None, score_mod=None, tables=(), **_):
    """The scores, from the scaled products."""
    b, h, _, _ = indices
    if softcap:
        s = softcap * torch.tanh(s / softcap)
    if alibi is not None:
        s = s - ((alibi[b, h] if alibi.ndim == 2 else alibi[h]) * ahead.abs()).to(s.dtype)
    if bias is not None:
        s = s + (bias[b % len(bias)] if bias.ndim == 4 else bias).to(s.dtype)
    if score_mod is not None:
        s = IN_TORCH[score_mod](s, *indices, *tables).to(s.dtype)
    return s


def plain_mask(indices, ahead, causal=False, window=(None, None), mask=True, mask_mod=None, tables=(), **_):
    """Whether each query sees each key."""
    left, right = (math.inf if x is None else x for x in window)
    seen = (ahead <= (0 if causal else right)) & (-ahead <= left) & mask
    if mask_mod is not None:
        seen = seen & mask_mod(*indices, *tables)
    return seen


def split(x, offsets):
    """The sequences of an array, which is packed if it has offsets."""
    return x if offsets is None else x.split(offsets.diff().tolist())


def whole(q, k, v, offsets=None, key_offsets=None, **options):
    """The output and the log-sum-exp of a batch, by the plain formula."""
    sequences = zip(split(q, offsets), split(k, key_offsets), split(v, key_offsets))
    outs, lses = zip(*[plain(*arrays, b, **options) for b, arrays in enumerate(sequences)])
    if offsets is None:
        return torch.stack(outs), torch.stack(lses)
    return torch.cat(outs), torch.cat(lses, 1)


def gradients(function, inputs, weights, dtype, **options):
    """The gradients of q, k, v and any sinks, which are the `inputs`, when the function works in this type.

    `weights` are the gradients of its output and its log-sum-exp. With just one, only the output counts.
    """
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs[:3]]
    if len(inputs) > 3:
        sinks = inputs[3]
        options["sinks"] = sinks.detach().to(torch.promote_types(dtype, sinks.dtype)).requires_grad_()
        leaves.append(options["sinks"])
    results = function(*leaves[:3], **options)[: len(weights)]
    return torch.autograd.grad(results, leaves, [weight.to(x.dtype) for weight, x in zip(weights, results)])


def ours(*inputs, **options):
    """The op's output and log-sum-exp."""
    return rd.ops.attention(*inputs, return_lse=True, **options)


def agrees(inputs, with_lse=False, deterministic=False, kept=None, **options):
    """Returns the op's gradients. Their error must be within twice that of the plain formula in the same type."""
    shape = (*inputs[0].shape[:-1], inputs[2].shape[-1])
    d_out, d_lse = torch.randn(shape).to(inputs[0].dtype), torch.randn(shape[:-1]).mT
    weights = [d_out, d_lse] if with_lse else [d_out]
    got = gradients(ours, inputs, weights, inputs[0].dtype, deterministic=deterministic, **options)
    with torch.device("cpu"):
        options["kept"] = kept
        inputs, weights, options = tree_map_only(torch.Tensor, torch.Tensor.cpu, (inputs, weights, options))
        want = gradients(whole, inputs, weights, torch.float64, **options)
        rough = gradients(whole, inputs, weights, inputs[0].dtype, **options)
    for name, mine, exact, theirs in zip(["q", "k", "v", "sinks"], got, want, rough):
        slack = 1e-2 * exact.norm() if name == "sinks" else 1e-4  # a few numbers, which plain code may get by luck
        assert (mine.cpu() - exact).norm() <= 2 * (theirs - exact).norm() + slack, name
    return got


def dense(queries, keys, heads=(4, 2), dims=(64, 64), batch=2, dtype=torch.bfloat16):
    """Random q, k and v. `heads` are those of q and of k, and `dims` the head sizes of k and of v."""
    shapes = (queries, heads[0], dims[0]), (keys, heads[1], dims[0]), (keys, heads[1], dims[1])
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def packed(queries, keys, **options):
    """Random q, k and v for packed sequences of these lengths, and the options that give their offsets."""
    ends = [torch.tensor([0, *itertools.accumulate(x)], dtype=torch.int32) for x in (queries, keys)]
    arrays = [x[0] for x in dense(sum(queries), sum(keys), batch=1, **options)]
    return arrays, {"offsets": ends[0], "key_offsets": ends[1]}


def bent(s, b, h, i, j, gains):
    """A score function with a run-time branch and a table."""
    if b == 0:
        s = rd.tanh(s) * gains[h]
    return s + rd.log1p(abs(s)) / (i - j + 400)


def same_document(b, h, i, j, documents):
    """A mask that keeps each query within its own document."""
    return documents[b, i] == documents[b, j]


def striped(b, h, i, j):
    """A mask that hides whole tiles of keys, and differs from head to head."""
    return (j // 128 + h) % 2 <= i // 100


def bent_in_torch(s, b, h, i, j, gains):
    """The same as `bent`, for tensors."""
    if b == 0:
        s = s.tanh() * gains[h]
    return s + s.abs().log1p() / (i - j + 400)


IN_TORCH = {bent: bent_in_torch}
VARIANTS = {
    "window": lambda: {"window": (150, 20)},
    "softcap": lambda: {"softcap": 2.0, "causal": True},
    "alibi": lambda: {"alibi": torch.rand(4) / 20, "scale": -0.1},
    "bias": lambda: {"bias": torch.randn(4, 300, 300), "causal": True},
    "mask": lambda: {"mask": torch.rand(300, 300) < 0.5},
    "score_mod": lambda: {"score_mod": bent, "tables": (torch.rand(4) + 1,)},
    "documents": lambda: {"mask_mod": same_document, "tables": ((torch.arange(600).view(2, -1) // 170).int(),)},
    "striped": lambda: {"mask_mod": striped, "causal": True},
}
