"""Attention's dropout: its mask, its gradients, and how it follows torch's generator."""

import itertools
import math

import numpy as np
import pytest
import torch
from attention_in_torch import SEED, VARIANTS, agrees, dense, mask_of, packed, whole
from support import error, normal, sass
from torch.utils.checkpoint import checkpoint

import raddle as rd
from raddle.compat import flash_attn, flash_attn_3
from raddle.compat.sdpa import scaled_dot_product_attention
from raddle.ops._attention import attention_backward

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


def shown(call, queries, keys, rate, seed=SEED, batch=2, heads=2):
    """The mask as [batch, heads, queries, keys], from a call whose weights are equal and whose values are one-hot."""
    q, k = (np.zeros((batch, length, heads, 32), rd.bfloat16) for length in (queries, keys))
    v = np.broadcast_to(np.eye(keys, dtype=rd.bfloat16)[:, None], (batch, keys, heads, keys)).copy()
    out = np.float32(call(rd.ops.attention, q, k, v, dropout=rate, seed=seed)).swapaxes(1, 2)
    np.testing.assert_allclose(out[out != 0], 1 / keys / (1 - rate), rtol=2**-7)
    return out != 0


def test_the_mask_is_the_same_for_any_tiles_and_sizes(device):
    want = mask_of(300, 200, 0.3, batch=3, heads=4)
    assert (shown(device.call, 200, 136, 0.3) == want[:2, :2, :200, :136]).all()
    assert (shown(device.call, 3, 40, 0.3, batch=3, heads=4) == want[:, :, :3, :40]).all()


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.001])
@pytest.mark.sampled(3)
def test_the_mask_is_like_independent_draws(rate):
    """Each statistic is scaled to be a standard normal variable if the draws are independent."""
    n = 512
    masks = np.stack([mask_of(n, n, rate, np.int64([seed])) for seed in (0, 1)])
    x = np.float32((masks - (1 - rate)) / math.sqrt(rate * (1 - rate)))  # [seeds, batch, heads, queries, keys]

    def is_usual(products):
        return abs(products.mean(dtype=np.float64)) * math.sqrt(products.size) < 4.5

    assert is_usual(x)
    for axis in range(5):  # neighbouring seeds, sequences, heads, queries and keys
        along = x.swapaxes(0, axis)
        assert is_usual(along[1:] * along[:-1]), axis
    assert is_usual(x[0, 1] * x[1, 0])  # a later sequence of one seed, and an earlier one of the next
    assert is_usual(np.triu(x * x.swapaxes(3, 4), 1))
    if rate < 0.1:  # too few are dropped for the rest to be near to normal
        return
    assert is_usual(x[..., ::2, ::2] * x[..., 1::2, ::2] * x[..., ::2, 1::2] * x[..., 1::2, 1::2])
    for matrix in x[0, 0, 0], x[0, 0, 0].T:
        assert abs((matrix.sum(1) / math.sqrt(n)).std() - 1) < 0.15
        pairs = (matrix @ matrix.T / math.sqrt(n))[np.triu_indices(n, 1)]  # its spread is the sum over all rectangles
        assert abs(pairs.std() - 1) < 0.03 and abs(pairs).max() < 7
        assert np.linalg.norm(matrix, 2) < 2.1 * math.sqrt(n)


def agrees_with_dropout(inputs, rate=0.25, **options):
    """Compares the output and the gradients with those of the plain formula under the same mask."""
    q, k = inputs[:2]
    sequences = len(q) if options.get("offsets") is None else len(options["offsets"]) - 1
    kept = mask_of(q.shape[-3], k.shape[-3], rate, batch=sequences, heads=q.shape[-2])
    kept, options = torch.tensor(kept), options | {"dropout": rate, "seed": torch.tensor(SEED)}
    agrees(inputs, with_lse=True, kept=kept, **options)

    options |= {"sinks": inputs[3]} if len(inputs) > 3 else {}
    out = rd.ops.attention(*inputs[:3], **options)
    want, _ = whole(*[x.double() for x in inputs[:3]], kept=kept, **options)
    assert (out - want).norm() < 5e-3 * want.norm()


@pytest.mark.parametrize(
    ("dims", "causal", "deterministic"),
    [((128, 128), True, False), ((64, 64), False, False), ((128, 128), False, True), ((256, 192), True, False)],
)
@pytest.mark.long
def test_gradients(where, dims, causal, deterministic):
    inputs = [*dense(140, 200, dims=dims), torch.randn(4)]
    agrees_with_dropout(inputs, causal=causal, deterministic=deterministic)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.long
def test_with_each_variant(where, name):
    agrees_with_dropout(dense(300, 300, dtype=torch.float16), **VARIANTS[name]())


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.sampled(2)
def test_packed_sequences_have_the_masks_of_dense_ones(where, dim):
    arrays, offsets = packed([131, 0, 1, 140], [131, 5, 70, 203], heads=(2, 1), dims=(dim, dim))
    agrees_with_dropout(arrays, causal=True, **offsets)


@pytest.mark.long
def test_a_cache_has_the_masks_of_dense_keys(device):
    q, cache = normal(2, 1, 4, 64), normal(6, 64, 2, 64)
    options = {"dropout": 0.5, "seed": SEED}
    tables = {"lengths": np.int32([150, 150]), "pages": np.int32([[0, 1, 2], [3, 4, 5]])}
    keys = cache.reshape(2, 192, 2, 64)[:, :150]
    paged = device.call(rd.ops.attention, q, cache, cache, **tables, **options)
    assert error(paged, rd.ops.attention(q, keys, keys, **options)) < 5e-3


@pytest.mark.long
def test_spare_rows_and_empty_calls(where):
    (q, k, v), offsets = packed([30, 20, 9], [30, 20, 9])
    for x in q, k, v:
        x[50:] = math.nan
    slopes = torch.rand(2, 4, requires_grad=True)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out = rd.ops.attention(q, k, v, dropout=0.5, alibi=slopes, **{name: x[:3] for name, x in offsets.items()})
    *of_rows, of_slopes = torch.autograd.grad(out.sum(), [*leaves, slopes])
    assert all(x.isfinite().all() and not x[50:].any() for x in (out, *of_rows)) and of_slopes.isfinite().all()
    for lengths in (0, 9), (9, 0):
        assert not any(x.any() for x in step(dropped, [x.requires_grad_() for x in dense(*lengths)], seed=0))


@pytest.mark.long
def test_fp8_has_the_same_mask(device):
    q, k, v = (normal(1, 150, 2, 128, dtype=rd.float8_e4m3, seed=seed) for seed in range(3))
    want = rd.ops.attention(*[x.astype(rd.bfloat16) for x in (q, k, v)], dropout=0.5, seed=SEED)
    assert error(device.call(rd.ops.attention, q, k, v, dropout=0.5, seed=SEED), want) < 0.05


@pytest.mark.long
def test_rates_of_0_and_1_and_the_log_sum_exp(where):
    q, k, v = [x.requires_grad_() for x in dense(20, 30)]
    state = torch.get_rng_state()
    out, lse = rd.ops.attention(q, k, v, return_lse=True)
    assert torch.equal(rd.ops.attention(q, k, v, dropout=0.0), out) and torch.equal(state, torch.get_rng_state())
    assert rd.ops.attention.plan(q, k, v, dropout=0.0).source == rd.ops.attention.plan(q, k, v).source

    nothing, same = rd.ops.attention(q, k, v, dropout=1, return_lse=True)
    torch.testing.assert_close(same, lse)
    assert not any(x.any() for x in (nothing, *torch.autograd.grad(nothing.sum(), (q, k, v))))


def dropped(q, k, v):
    return rd.ops.attention(q, k, v, dropout=0.5)


def step(function, inputs, seed):
    """The output and the gradients, under this seed of torch's."""
    torch.manual_seed(seed)
    out = function(*inputs)
    return out, *torch.autograd.grad(out.float().square().sum(), inputs)


WAYS = {
    "eager": lambda: dropped,
    "checkpoint": lambda: lambda *inputs: checkpoint(dropped, *inputs, use_reentrant=False),
    "compiled": lambda: torch.compile(dropped, fullgraph=True, dynamic=True, backend="aot_eager"),
}


@pytest.mark.parametrize("way", ["eager", "checkpoint", pytest.param("compiled", marks=pytest.mark.long)])
def test_it_follows_torchs_generator(where, way):
    inputs, function = [x.requires_grad_() for x in dense(20, 30)], WAYS[way]()
    want = step(dropped, inputs, seed=1)
    assert all(map(torch.equal, step(function, inputs, seed=1), want))
    assert not torch.equal(function(*inputs), want[0])


@pytest.mark.long
def test_compiled_code_takes_a_rate_that_changes_and_a_checkpoint(where):
    def checkpointed(q, k, v, rate):
        return checkpoint(lambda v: rd.ops.attention(q, k, v, dropout=rate).square(), v, use_reentrant=False)

    compiled = torch.compile(checkpointed, fullgraph=True, dynamic=True)
    q, k, v = dense(20, 30)
    for rate in 0.5, 0.25, 0.0:  # the result is of degree 2 in v, if both passes have one mask
        out = compiled(q, k, v.requires_grad_(), rate).float().sum()
        (dv,) = torch.autograd.grad(out, v)
        torch.testing.assert_close((dv.float() * v).sum(), 2 * out, rtol=0.01, atol=0)


@pytest.mark.long
def test_two_calls_in_one_compiled_graph_differ(where):
    backend = "inductor" if where == "cuda" else "aot_eager"
    twice = torch.compile(lambda *x: torch.stack([dropped(*x), dropped(*x)]), fullgraph=True, backend=backend)
    inputs = [x.requires_grad_() for x in dense(20, 30)]
    first, second = step(twice, inputs, seed=1), step(twice, inputs, seed=1)
    assert all(map(torch.equal, first, second)) and not torch.equal(*first[0])


def test_vmap_has_torchs_modes_of_randomness(where):
    samples = [x.expand(2, *x.shape) for x in dense(20, 30)]
    assert torch.equal(*torch.vmap(dropped, randomness="same")(*samples))
    assert not torch.equal(*torch.vmap(dropped, randomness="different")(*samples))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(dropped)(*samples)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew():
    with torch.device("cuda"):
        q, k, v = dense(200, 200)

    def both():
        values = v.detach().requires_grad_()
        out = dropped(q, k, values)
        return out.detach(), *torch.autograd.grad(out, values, q)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        results = both()
    outs = []
    for seed in 1, 2:
        torch.manual_seed(seed)
        graph.replay()
        outs.append(results[0].clone())
        torch.manual_seed(seed)
        assert all(map(torch.equal, results, both()))
    graph.replay()
    assert not torch.equal(*outs) and not torch.equal(outs[1], results[0])


@pytest.mark.long
def test_the_drop_ins_pass_it_on(where):
    q, k, v = dense(20, 20, heads=(2, 2), batch=1)
    ends = torch.tensor([0, 20], dtype=torch.int32)
    drop_ins = [
        lambda: flash_attn.flash_attn_func(q, k, v, 0.5),
        lambda: flash_attn.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), 0.5),
        lambda: flash_attn.flash_attn_varlen_func(q[0], k[0], v[0], ends, ends, 20, 20, 0.5)[None],
        lambda: flash_attn_3.flash_attn_func(q, k, v, dropout_p=0.5),
        lambda: scaled_dot_product_attention(*[x.transpose(1, 2) for x in (q, k, v)], None, 0.5).transpose(1, 2),
    ]
    torch.manual_seed(3)
    want = dropped(q, k, v)
    for drop_in in drop_ins:
        torch.manual_seed(3)
        torch.testing.assert_close(drop_in(), want)


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"dropout": 0.1}, "dropout needs a seed here"),
        ({"dropout": 1.5, "seed": SEED}, "from 0 to 1"),
        ({"dropout": math.nan, "seed": SEED}, "from 0 to 1"),
        ({"dropout": True, "seed": SEED}, "must be a number, not bool"),
        ({"dropout": 0.1, "seed": 5}, "seed must be an array"),
        ({"dropout": 0.1, "seed": np.int32([5])}, "seed must be int64"),
        ({"dropout": 0.1, "seed": SEED, "batch_invariant": True}, "no dropout with chosen or batch_invariant"),
    ],
)
def test_what_is_refused(options, saying):
    q = normal(1, 8, 1, 32)
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=saying):
        rd.ops.attention(q, q, q, **options)


@pytest.mark.parametrize(("dim", "causal"), list(itertools.product([64, 128], [False, True])))
@pytest.mark.parametrize("key_heads", [16, 4])
@pytest.mark.long
def test_no_kernel_spills_or_is_serialised(dim, causal, key_heads):
    x, keys = (rd.spec((4, 4096, heads, dim), rd.bfloat16) for heads in (16, key_heads))
    results = {"out": x, "d_out": x, "lse": rd.spec((4, 16, 4096), rd.float32)}
    for op, options in (rd.ops.attention, {}), (attention_backward, results):
        recipe = op._recipe((x, keys, keys, causal), options | {"dropout": 0.1}, "h100").recipe
        for kernel, given, constants in recipe.launches:
            plan = kernel.compile(*given, **constants, machine="h100")
            assert " 0 bytes spill stores" in plan.log and "C75" not in plan.log, kernel.__name__
            assert "WARPSYNC" not in sass(plan)
