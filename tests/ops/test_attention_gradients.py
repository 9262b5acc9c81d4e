"""Attention's gradients, against float64 autograd of the plain formula."""

import itertools
import math

import pytest
import torch
from support import loops, sass
from torch.utils._pytree import tree_map_only

import raddle as rd
from raddle.ops._attention import attention_backward

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


def plain(q, k, v, b, scale=None, sinks=None, **options):
    """The output and the log-sum-exp of sequence b, by the plain formula in the inputs' type.

    q, k and v are [length, heads, dim].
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
    return (s.softmax(2)[..., :-1] @ v).transpose(0, 1), s.logsumexp(2)


def plain_scores(s, indices, ahead, softcap=None, alibi=None, bias=None, score_mod=None, tables=(), **_):
    """The scores, from the scaled products."""
    _, h, _, _ = indices
    if softcap:
        s = softcap * torch.tanh(s / softcap)
    if alibi is not None:
        s = s - (alibi[h] * ahead.abs()).to(s.dtype)
    if bias is not None:
        s = s + bias.to(s.dtype)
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


def agrees(inputs, with_lse=False, deterministic=False, **options):
    """Returns the op's gradients. Their error must be within twice that of the plain formula in the same type."""
    shape = (*inputs[0].shape[:-1], inputs[2].shape[-1])
    d_out, d_lse = torch.randn(shape).to(inputs[0].dtype), torch.randn(shape[:-1]).mT
    weights = [d_out, d_lse] if with_lse else [d_out]
    got = gradients(ours, inputs, weights, inputs[0].dtype, deterministic=deterministic, **options)
    with torch.device("cpu"):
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


@pytest.mark.parametrize(
    ("dims", "causal", "deterministic"),
    [
        *itertools.product([(128, 128)], (False, True), (False, True)),
        *itertools.product([(64, 64)], (False, True), [False]),
        *((dims, True, False) for dims in [(256, 256), (192, 128), (40, 96), (96, 8)]),
    ],
)
@pytest.mark.sampled(100)
def test_head_sizes(where, dims, causal, deterministic):
    for lengths in (300, 300), (70, 401), (290, 129):
        agrees(dense(*lengths, heads=(2, 2), dims=dims), causal=causal, deterministic=deterministic)


@pytest.mark.parametrize(("dim", "deterministic"), [(128, False), (64, True)])
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.sampled(11)
def test_variants(where, name, dim, deterministic):
    agrees(dense(300, 300, dims=(dim, dim), dtype=torch.float16), deterministic=deterministic, **VARIANTS[name]())


def test_sinks_and_the_log_sum_exp(where):
    agrees([*dense(200, 150, dims=(96, 96)), torch.randn(4) + 3], with_lse=True, causal=True)
    arrays, offsets = packed([70, 0, 130], [70, 5, 100])
    agrees([*arrays, torch.randn(4) + 3], with_lse=True, **offsets)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"mask_mod": striped, "window": (200, 9)}], ids=["causal", "masked"]
)
@pytest.mark.long
def test_packed_sequences(where, options, deterministic):
    arrays, offsets = packed([130, 1, 0, 260, 64], [130, 200, 7, 129, 0], dims=(128, 128))
    agrees(arrays, deterministic=deterministic, **offsets, **options)


@pytest.mark.long
def test_unused_keys_get_a_gradient_of_zero(where):
    """The case of flash-attention's report 1254."""
    arrays, offsets = packed([0, 0, 1023], [0, 1, 2045], heads=(1, 1), dims=(128, 128))
    _, dk, dv = agrees(arrays, causal=True, **offsets)
    assert not dk[0].any() and not dv[0].any()


def test_a_sequence_of_nan_does_not_reach_its_neighbours(where):
    arrays, offsets = packed([70, 50, 90], [70, 50, 90], dims=(128, 128))
    weights = [torch.randn(210, 4, 128).bfloat16()]
    want = gradients(ours, arrays, weights, torch.bfloat16, causal=True, **offsets)
    for x in *arrays, *weights:
        x[70:120] = math.nan
    for got, clean in zip(gradients(ours, arrays, weights, torch.bfloat16, causal=True, **offsets), want):
        torch.testing.assert_close([got[:70], got[120:]], [clean[:70], clean[120:]])


def test_keys_past_the_end_get_no_weight_however_low_the_scores(where):
    q, k, v = dense(20, 20, dims=(128, 128), dtype=torch.float16)
    agrees([q / 4 + 3, k / 4 - 3, v])


@pytest.mark.parametrize("lengths", [(0, 9), (9, 0), (1, 300)])
@pytest.mark.sampled(4)
def test_few_or_no_tokens(where, lengths):
    agrees(dense(*lengths, dims=(128, 128)))


def test_the_deterministic_mode_repeats_every_bit(where):
    length = 2048 if where == "cuda" else 300
    inputs = dense(length, length, dims=(128, 128))
    weights = [torch.randn_like(inputs[0])]
    first, second = (gradients(ours, inputs, weights, torch.bfloat16, deterministic=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_what_has_no_gradient_says_so():
    q, k, v = dense(20, 20)
    with pytest.raises(NotImplementedError, match="no gradient for bias; detach it"):
        rd.ops.attention(q, k, v, bias=torch.zeros(20, requires_grad=True)).sum().backward()
    with pytest.raises(NotImplementedError, match="no gradients with a cache"):
        rd.ops.attention(q.requires_grad_(), k, v, lengths=torch.full((2,), 9, dtype=torch.int32)).sum().backward()


@pytest.mark.parametrize(("dim", "key_heads"), [(128, 4), (128, 16), (64, 16)])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.sampled(16)
def test_the_main_loop_neither_spills_nor_is_serialised(dim, key_heads, causal):
    x, keys = (rd.spec((4, 4096, heads, dim), rd.bfloat16) for heads in (16, key_heads))
    plan = attention_backward.plan(x, keys, keys, causal, out=x, d_out=x, lse=rd.spec((4, 16, 4096), rd.float32))
    assert "WARPSYNC" not in sass(plan)  # ptxas needs it only where it thinks that the lanes have parted
    assert "0 bytes stack frame" in plan.log and "C75" not in plan.log
    assert any(loop["HGMMA"] and loop["UTMAREDG"] for loop in loops(sass(plan))) == (dim == 128)


def test_one_turn_holds_three_of_a_steps_five_products():
    x = rd.spec((4, 4096, 16, 128), rd.bfloat16)
    plan = attention_backward.plan(x, x, x, out=x, d_out=x, lse=rd.spec((4, 16, 4096), rd.float32))
    kinds = "take_turn", "issue", "pass_turn"
    steps = set()
    for loop in plan._program.find("for"):
        steps.add(tuple(op.kind for op in loop.body.ops if op.kind in kinds))
    assert steps - {()} == {("take_turn", *["issue"] * 3, "pass_turn", *["issue"] * 2)}


@pytest.mark.parametrize("heads", [(2, 2), (4, 2)], ids=str)
@pytest.mark.long
def test_a_mask_mod_may_invert_a_condition_on_the_head(where, heads):
    agrees(dense(70, 70, heads), mask_mod=lambda b, h, i, j: ~(h == 1) | (j <= i))
