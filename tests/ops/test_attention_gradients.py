"""Attention's gradients, against float64 autograd of the plain formula."""

import itertools
import math

import pytest
import torch
from attention_in_torch import VARIANTS, agrees, dense, gradients, ours, packed, striped
from support import loops, sass

import raddle as rd
from raddle.ops._attention import attention_backward

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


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


@pytest.mark.parametrize(
    ("dims", "options"),
    [
        ((512, 512), {"causal": True}),
        ((264, 384), {"window": (50, 9), "softcap": 3.0}),
        ((512, 64), {}),
        ((512, 456), {"causal": True, "machine": "rtx4090"}),
    ],
    ids=str,
)
@pytest.mark.long
def test_wide_heads(where, dims, options):
    if where == "cuda":
        options = options | {"machine": None}
    agrees(dense(90, 130, heads=(2, 1), dims=dims, batch=1), **options)


@pytest.mark.long
def test_packed_wide_heads(where):
    arrays, offsets = packed([70, 0, 33], [70, 5, 100], heads=(2, 1), dims=(512, 512))
    agrees(arrays, causal=True, **offsets)


@pytest.mark.parametrize(("dim", "deterministic"), [(128, False), (64, True)])
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.sampled(11)
def test_variants(where, name, dim, deterministic):
    agrees(dense(300, 300, dims=(dim, dim), dtype=torch.float16), deterministic=deterministic, **VARIANTS[name]())


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.long
def test_variants_whose_score_gradients_are_made_in_bfloat16(where, name):
    agrees(dense(300, 300, dims=(128, 128)), **VARIANTS[name]())


def launched(arrays, **options):
    """The names of the kernels of a backward pass."""
    q, _, v = arrays
    out, lse = q.new_empty(*q.shape[:-1], v.shape[-1]), torch.empty(q.shape[:-1]).mT.contiguous()
    recipe = attention_backward._recipe(arrays, {**options, "out": out, "d_out": out, "lse": lse}, "h100").recipe
    return [launch.kernel.__name__ for launch in recipe.launches]


@pytest.mark.parametrize("options", [{"causal": True}, {}, {"window": (None, 3)}], ids=str)
@pytest.mark.sampled(3)
def test_small_heads_take_one_pass_only_if_any_order_will_do(where, options):
    arrays = dense(200, 290, batch=1)
    assert launched(arrays, any_order=True, **options) == ["weigh", "by_keys", "finish"]
    for more in {}, {"any_order": True, "deterministic": True}:
        assert launched(arrays, **more, **options) == ["weigh", "by_keys", "by_queries"]
    agrees(arrays, any_order=True, **options)


@pytest.mark.parametrize(
    ("dims", "dtype", "is_packed"),
    [((128, 128), torch.bfloat16, False), ((96, 40), torch.float16, True), ((64, 64), torch.bfloat16, True)],
    ids=str,
)
@pytest.mark.long
def test_the_heads_of_a_group_have_their_own_items_in_long_sequences(where, dims, dtype, is_packed):
    if is_packed:
        arrays, options = packed([4000, 0, 2200], [130, 7, 200], heads=(4, 2), dims=dims)
    else:
        arrays, options = dense(2100, 300, heads=(4, 1), dims=dims, batch=1), {}
    arrays = [x.to(dtype) for x in arrays]
    assert "clear_sums" in launched(arrays, any_order=True, **options)
    agrees(arrays, any_order=True, **options)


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
    with pytest.raises(NotImplementedError, match="no gradient for k_scale; detach it"):
        rd.ops.attention(q, k, v, k_scale=torch.ones(2, requires_grad=True)).sum().backward()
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


@pytest.mark.parametrize(
    ("dtype", "step"),
    [
        (rd.bfloat16, "take_turn issue issue pass_turn issue issue issue"),  # dQ leads
        (rd.float16, "take_turn issue issue issue pass_turn issue issue"),
    ],
    ids=["bfloat16", "float16"],
)
@pytest.mark.sampled(2)
def test_the_turns_among_a_steps_five_products(dtype, step):
    x = rd.spec((4, 4096, 16, 128), dtype)
    plan = attention_backward.plan(x, x, x, out=x, d_out=x, lse=rd.spec((4, 16, 4096), rd.float32))
    kinds = "take_turn", "issue", "pass_turn"
    steps = set()
    for loop in plan._program.find("for"):
        steps.add(tuple(op.kind for op in loop.body.ops if op.kind in kinds))
    assert steps - {()} == {tuple(step.split())}


@pytest.mark.parametrize("heads", [(2, 2), (4, 2)], ids=str)
@pytest.mark.long
def test_a_mask_mod_may_invert_a_condition_on_the_head(where, heads):
    agrees(dense(70, 70, heads), mask_mod=lambda b, h, i, j: ~(h == 1) | (j <= i))


AT_REAL_SIZES = {
    "plain": {},
    "deterministic": {"deterministic": True},
    "softcap": {"softcap": 30.0},
    "window": {"window": (1023, None)},
    "mask": {"mask": rd.spec((4096, 4096), bool)},
    "bias": {"bias": rd.spec((4096, 4096), rd.bfloat16)},
    "alibi": {"alibi": rd.spec(8, rd.float32)},
}


@pytest.mark.parametrize("variant", AT_REAL_SIZES)
@pytest.mark.parametrize("dim", [32, 64, 96, 128, 256])
@pytest.mark.long
def test_no_variant_spills_or_is_serialised(dim, variant):
    x = rd.spec((4, 4096, 8, dim), rd.bfloat16)
    options = {"out": x, "d_out": x, "lse": rd.spec((4, 8, 4096), rd.float32), **AT_REAL_SIZES[variant]}
    for kernel, given, constants in attention_backward._recipe((x, x, x, True), options, "h100").recipe.launches:
        assert not kernel.compile(*given, **constants, machine="h100").report()["slow_paths"]
