"""The gradients of attention's bias, slopes and tables, against float64 autograd of the plain formula."""

import math

import pytest
import torch
from attention_in_torch import IN_TORCH, SEED, bent, dense, mask_of, ours, packed, same_document, striped, whole
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

import raddle as rd
from raddle.compat import flash_attn
from raddle.compat.sdpa import scaled_dot_product_attention
from raddle.ops._attention import attention_term_backward

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


def learned(*shape, dtype=torch.float32, size=1.0):
    return (torch.randn(shape) * size).to(dtype).requires_grad_()


def is_learned(x):
    return torch.is_tensor(x) and x.requires_grad


def agrees(inputs, kept=None, limit=1e-2, **options):
    """Returns the op's gradients of the options that require one, from both the output and the log-sum-exp."""
    results = ours(*inputs, **options)
    weights = [torch.randn_like(x) for x in results]
    got = torch.autograd.grad(results, [*filter(is_learned, tree_leaves(options))], weights)

    def widened(x):
        return x.detach().cpu().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x.cpu()

    with torch.device("cpu"):
        inputs, weights, options, kept = tree_map_only(torch.Tensor, widened, (inputs, weights, options, kept))
        leaves = [*filter(is_learned, tree_leaves(options))]
        want = torch.autograd.grad(whole(*inputs, kept=kept, **options), leaves, weights)
    for mine, exact in zip(got, want, strict=True):
        assert mine.shape == exact.shape
        assert (mine.cpu() - exact).norm() <= limit * exact.norm()
    return got


def test_a_bias_that_a_batch_shares(where):
    """The case of attention-gym's report 20."""
    agrees(dense(150, 90, heads=(2, 2), batch=3), bias=learned(2, 150, 90))


@pytest.mark.parametrize(
    "shape",
    [(2, 1, 1, 200), (2, 4, 140, 200), (140, 200), (200,), (4, 140, 1), (2, 1, 140, 200), (1, 4, 1, 1), ()],
    ids=str,
)
@pytest.mark.long
def test_a_bias_of_any_broadcast(where, shape):
    agrees(dense(140, 200, dtype=torch.float16), bias=learned(*shape, dtype=torch.float16), causal=True)


@pytest.mark.parametrize("shape", [(2, 1100, 1000), (1500, 1400)], ids=str)
@pytest.mark.long
def test_a_bias_so_large_that_each_work_item_sums_the_batch(where, shape):
    agrees(dense(*shape[-2:], heads=(2, 1), dims=(32, 32)), bias=learned(*shape), window=(300, 100))


def relative(s, b, h, i, j, by_distance, by_key):
    """A score function that reads one table at a tile of indices, and another twice."""
    return s * (1 + by_key[b, j] / 8) + by_distance[h, (i - j) % 37] * by_key[0, 3]


IN_TORCH[relative] = relative
CASES = {
    "tables": lambda: {"score_mod": relative, "tables": (learned(4, 37, dtype=torch.float16), learned(2, 200))},
    "slopes": lambda: {"alibi": learned(4, size=0.02), "causal": True},
    "slopes of each sequence": lambda: {"alibi": learned(2, 4, size=0.02), "mask_mod": striped, "scale": -0.1},
    "a table in a branch": lambda: {"score_mod": bent, "tables": (learned(4),), "window": (90, 9)},
    "one of two tables": lambda: {"score_mod": relative, "tables": (torch.randn(4, 37), learned(2, 200))},
    "all": lambda: {
        "bias": learned(140, 200),
        "alibi": learned(4, size=0.02),
        "score_mod": bent,
        "tables": (learned(4),),
        "softcap": 3.0,
        "mask": torch.rand(140, 200) < 0.7,
        "sinks": learned(4),
    },
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.long
def test_slopes_and_tables(where, name):
    agrees(dense(140, 200, dtype=torch.float16), **CASES[name]())


@pytest.mark.parametrize("name", ["tables", "slopes", "slopes of each sequence"])
@pytest.mark.long
def test_packed_sequences(where, name):
    arrays, offsets = packed([130, 70], [150, 200], dtype=torch.float16, dims=(128, 128))
    agrees(arrays, **CASES[name](), **offsets)


@pytest.mark.long
def test_with_dropout(where):
    kept = torch.tensor(mask_of(140, 200, 0.3, heads=4))
    agrees(dense(140, 200, dtype=torch.float16), kept, dropout=0.3, seed=torch.tensor(SEED), **CASES["all"]())


@pytest.mark.parametrize("dims", [(256, 256), (512, 512), (20, 44)], ids=str)
@pytest.mark.long
def test_other_head_sizes(where, dims):
    agrees(dense(70, 90, dims=dims, dtype=torch.float16), bias=learned(4, 70, 90), alibi=learned(4, size=0.02))


@pytest.mark.long
def test_wide_heads_in_a_small_scratchpad():
    agrees(dense(70, 40, dims=(512, 512), batch=1, dtype=torch.float16), bias=learned(70, 40), machine="rtx4090")


@pytest.mark.long
def test_hidden_scores_have_a_gradient_of_zero(where):
    bias = torch.randn(40, 50)
    bias[7], bias[:, 9] = -math.inf, -math.inf
    out = rd.ops.attention(*dense(40, 50), True, bias=bias.requires_grad_())
    (gradient,) = torch.autograd.grad(out.sum(), bias)
    assert gradient.isfinite().all() and gradient[8].any()
    assert not (gradient[7].any() or gradient[:, 9].any() or gradient.triu(11).any())


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 9, 2), (9, 0, 2), (9, 9, 0)])
@pytest.mark.long
def test_with_no_scores_the_gradients_are_zero(where, queries, keys, batch):
    bias, slopes = learned(4, 1, 1), learned(4)
    out = rd.ops.attention(*dense(queries, keys, batch=batch), bias=bias, alibi=slopes)
    assert not any(x.any() for x in torch.autograd.grad(out.sum(), (bias, slopes)))


def test_a_table_that_only_a_mask_reads_has_a_gradient_of_zero(where):
    documents = (torch.arange(40).view(2, 20) // 7).float().requires_grad_()
    out = rd.ops.attention(*dense(20, 20), mask_mod=same_document, tables=(documents,))
    assert torch.equal(torch.autograd.grad(out.sum(), documents)[0], torch.zeros(2, 20))


def test_the_deterministic_mode_refuses_a_table():
    out = rd.ops.attention(*dense(20, 20), score_mod=bent, tables=(learned(4),), deterministic=True)
    with pytest.raises(NotImplementedError, match="the gradient of a table is summed in any order"):
        out.sum().backward()


@pytest.mark.long
def test_a_bias_and_slopes_repeat_every_bit(where):
    length = 2048 if where == "cuda" else 150
    terms = {"bias": learned(length), "alibi": learned(4, size=0.01)}
    out = rd.ops.attention(*dense(length, length), **terms, deterministic=True)
    first, second = (torch.autograd.grad(out.sum(), [*terms.values()], retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.long
def test_under_torch_compile_and_the_transforms(where):
    q, k, v = dense(20, 30)
    terms = learned(4, 20, 30), learned(4, 37), learned(2, 30)

    def loss(bias, *tables):
        return rd.ops.attention(q, k, v, bias=bias, score_mod=relative, tables=tables).float().square().sum()

    want = torch.autograd.grad(loss(*terms), terms)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(*terms), terms), want, rtol=1e-3, atol=1e-3)
    mapped = torch.vmap(torch.func.grad(loss, (0, 2)))(*[x.detach()[None] for x in terms])
    torch.testing.assert_close([x[0] for x in mapped], [want[0], want[2]], rtol=1e-3, atol=1e-3)


@pytest.mark.long
def test_the_drop_ins_pass_them_on(where):
    q, k, v = dense(20, 30, heads=(4, 4), dtype=torch.float16)
    by_head, mask, slopes = [x.transpose(1, 2) for x in (q, k, v)], learned(2, 1, 20, 30), learned(4, size=0.1)

    def gradient(out, of):
        return torch.autograd.grad(out.float().square().sum(), of)[0]

    with sdpa_kernel(SDPBackend.MATH):  # the efficient one fails if only the mask has a gradient
        want = torch.nn.functional.scaled_dot_product_attention(*[x.float() for x in by_head], mask)
    got = scaled_dot_product_attention(*by_head, mask)
    torch.testing.assert_close(gradient(got, mask), gradient(want, mask), rtol=0, atol=2e-2)
    got, want = flash_attn.flash_attn_func(q, k, v, alibi_slopes=slopes), rd.ops.attention(q, k, v, alibi=slopes)
    assert torch.equal(gradient(got, slopes), gradient(want, slopes))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("term", ["bias", "alibi"])
@pytest.mark.long
def test_their_kernels_do_not_spill(dim, term):
    x = rd.spec((4, 2048, 16, dim), rd.bfloat16)
    options = {term: rd.spec((16, 2048, 2048) if term == "bias" else (16,), rd.bfloat16), "term": term}
    plan = attention_term_backward.plan(
        x, x, x, True, out=x, d_out=x, lse=rd.spec((4, 16, 2048), rd.float32), **options
    )
    assert " 0 bytes spill stores" in plan.log and "C75" not in plan.log
