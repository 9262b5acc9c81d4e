"""Packed batches whose offsets end before the last token. The spare rows of the inputs hold NaN here."""

import itertools
import shutil

import numpy as np
import pytest
import torch
from delta_rule import inputs, recurrence
from softmax import exact
from support import error, normal

import raddle as rd
from raddle.compat import fla, flash_attn
from raddle.ops._attention import attention_backward
from raddle.ops._delta import gated_delta_rule_backward

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
NEEDS_CLANG = pytest.mark.skipif(not shutil.which("clang-19"), reason="needs clang-19")


def padded(x, tokens, axis=0, value=np.nan):
    """The array with spare rows of this value, up to so many tokens along the axis."""
    widths = [(0, tokens - size if each == axis else 0) for each, size in enumerate(x.shape)]
    return np.pad(np.float32(x), widths, constant_values=value).astype(x.dtype)


def agrees(got, want, axis=0, limit=1e-6):
    """Checks that `got` starts with `want`, which has only the sequences' rows, and has zeros after those."""
    real, spare = np.split(got, [want.shape[axis]], axis)
    assert error(real, want) <= limit
    assert not np.float32(spare).any()


# Attention.


def qkv(queries, keys, dim=64, dtype=rd.bfloat16):
    """Random packed q, k and v, with 4 query heads and 2 key heads."""
    shapes = (queries, 4, dim), (keys, 2, dim), (keys, 2, dim)
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def check_attention(device, q, k, v, limit=4e-3, **options):
    """Checks the output and the log-sum-exp: as the exact ones for the sequences, and 0 for the spare rows."""
    out, lse = device.call(rd.ops.attention, q, k, v, return_lse=True, **options)
    want, want_lse = exact(q, k, v, **options)
    end = options["offsets"][-1]
    agrees(out, want[:end], limit=limit)
    np.testing.assert_allclose(lse, want_lse, atol=2e-3)
    assert not lse[:, end:].any()


def every_other(b, h, i, j):
    """A mask like a chessboard."""
    return (i + j) % 2 == 0


VARIANTS = {
    "causal": {"causal": True},
    "unchecked, with sinks": {"check": False, "sinks": np.float32([0, 1, -np.inf, 9]), "window": (30, 5)},
    "mask_mod": {"mask_mod": every_other, "alibi": np.float32([0.1, 0, 0, 0.2])},
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.sampled(3)
def test_attention(device, name):
    for ends, tokens in ([0, 60, 160], 192), ([0, 192, 192], 193), ([0, 1, 70], 700), ([0, 0, 0], 40):
        given = [padded(x, tokens) for x in qkv(ends[-1], ends[-1])]
        check_attention(device, *given, offsets=np.int32(ends), key_offsets=np.int32(ends), **VARIANTS[name])


@pytest.mark.parametrize(("ends", "tokens"), [([0, 1, 3], 8), ([0, 1, 100], 300)], ids=["decoding", "prefill"])
@pytest.mark.parametrize("keys", ["dense", "packed", "paged"])
@pytest.mark.sampled(16)
def test_packed_queries_on_any_keys(device, keys, ends, tokens):
    q, k, v = qkv(ends[-1], 1280)
    shape, options = {
        "dense": ((2, 640), {}),
        "packed": ((1280,), {"key_offsets": np.int32([0, 700, 1111])}),
        "paged": ((10, 128), {"lengths": np.int32([600, 77]), "pages": np.int32(np.arange(10).reshape(2, 5))}),
    }[keys]
    k, v = (x.reshape(*shape, 2, 64) for x in (k, v))
    check_attention(device, padded(q, tokens), k, v, offsets=np.int32(ends), sinks=np.float32([0, 1, 2, 3]), **options)


@pytest.mark.long
def test_attention_in_fp8(device):
    ends = np.int32([0, 60, 160])
    scales = {"k_scale": np.float32([[1], [2]]), "v_scale": np.float32([3])}
    given = [padded(x, 192) for x in qkv(160, 160, dtype=rd.float8_e4m3)]
    check_attention(device, *given, limit=0.04, offsets=ends, key_offsets=ends, **scales)


def attention_and_gradients(q, k, v, d_out, d_lse, **options):
    """The output, the log-sum-exp, and the gradients of q, k, v and the sinks."""
    out, lse = rd.ops.attention(q, k, v, return_lse=True, **options)
    return out, lse, *attention_backward(q, k, v, out=out, d_out=d_out, lse=lse, d_lse=d_lse, **options)


@pytest.mark.parametrize("dim", [128, 64, 256])
@pytest.mark.long
def test_attentions_gradients_are_as_without_the_spare_rows(device, dim):
    options = {"offsets": np.int32([0, 60, 160]), "key_offsets": np.int32([0, 128, 150]), "sinks": normal(4)}
    given = [*qkv(160, 150, dim), normal(160, 4, dim, seed=3), normal(4, 160, dtype=rd.float32)]
    want = device.call(attention_and_gradients, *given, **options)
    q, k, v, d_out, d_lse = given
    longer = padded(q, 300), padded(k, 420), padded(v, 420), padded(d_out, 300), padded(d_lse, 300, axis=1)
    got = device.call(attention_and_gradients, *longer, **options)
    for mine, theirs, axis in zip(got, want, [0, 1, 0, 0, 0, 0], strict=True):
        agrees(mine, theirs, axis, limit=1e-3)


@pytest.mark.long
def test_spare_keys_of_queries_that_are_not_packed(device):
    q, k, v = qkv(140, 150)
    q = q.reshape(2, 70, 4, 64)
    d_lse = normal(2, 4, 70, dtype=rd.float32)
    ends = np.int32([0, 128, 150])
    want = device.call(attention_and_gradients, q, k, v, -q, d_lse, key_offsets=ends)
    got = device.call(attention_and_gradients, q, padded(k, 300), padded(v, 300), -q, d_lse, key_offsets=ends)
    for mine, theirs in zip(got, want, strict=True):
        agrees(mine, theirs)


def test_attention_with_no_sequences(device):
    given = [*qkv(0, 0, 128), normal(0, 4, 128)]
    none = np.int32([0])
    longer = [*(padded(x, 70) for x in given), np.full((4, 70), np.nan, np.float32)]
    results = device.call(attention_and_gradients, *longer, offsets=none, key_offsets=none, sinks=normal(4))
    assert [np.count_nonzero(np.float32(x)) for x in results] == [0] * 6


@pytest.mark.long
def test_a_cache_with_no_sequences(device):
    q, k, v = qkv(70, 32)
    cache = {"lengths": np.zeros(0, np.int32), "pages": np.zeros((0, 2), np.int32), "alibi": np.ones(4, np.float32)}
    k, v = (x.reshape(2, 16, 2, 64) for x in (k, v))
    agrees(device.call(rd.ops.attention, q, k, v, offsets=np.int32([0]), **cache), q[:0])


# The delta rule.


def check_delta_rule(call, ends, tokens, limit=6e-3, **sizes):
    """Checks each sequence's results, and the zeros after them. `call` runs the op."""
    *given, _ = inputs(ends[-1], batch=1, **sizes)
    state = inputs(1, batch=len(ends) - 1)[5]
    out, final = call(*(padded(x, tokens, 1) for x in given), state, np.int32(ends))
    assert final.shape == state.shape and not np.float32(out[:, ends[-1] :]).any()
    for n, (start, end) in enumerate(itertools.pairwise(ends)):
        want, states = recurrence(*(x[:, start:end] for x in given), state[n : n + 1])
        assert error(out[:, start:end], want) < limit and error(final[n], states[-1][0]) < limit


@pytest.mark.parametrize("kda", [False, True])
def test_the_delta_rule(device, kda):
    """Token by token, by chunks, with empty sequences and with none."""
    steps = [([0, 1, 1, 3], 8), ([0, 1, 2, 3], 4)]
    chunks = [([0, 60, 160], 192), ([0, 64], 333), ([0, 0], 70)]
    for ends, tokens in *steps, *chunks, ([0], 40):
        check_delta_rule(lambda *given: device.call(rd.ops.gated_delta_rule, *given), ends, tokens, kda=kda)


@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float16, rd.float32], ids=str)
@pytest.mark.long
def test_the_delta_rule_in_segments_and_other_types(device, dtype):
    def call(*given):
        return device.call(rd.ops.gated_delta_rule, *given, normalize_qk=True, check=False)

    check_delta_rule(call, [0, 1100], 1600, dtype=dtype, steepest=-1e-2)


@pytest.mark.parametrize("kda", [False, True])
@pytest.mark.long
def test_the_delta_rules_gradients_are_as_without_the_spare_rows(device, kda):
    def gradients(arrays, ends):
        *given, d_out = arrays
        state = inputs(1, batch=len(ends) - 1)[5]
        gates = {"a_log": np.float32([-2, -3]), "dt_bias": np.ones(given[3].shape[2:], np.float32)}
        options = {"d_out": d_out, "d_final": -state, "normalize_qk": True, "beta_sigmoid": 1, **gates}
        return device.call(gated_delta_rule_backward, *given, state, np.int32(ends), **options)

    arrays = [*inputs(160, batch=1, kda=kda)[:5], normal(1, 160, 2, 64)]
    got = gradients([padded(x, 333, 1) for x in arrays], [0, 60, 160])
    want = gradients(arrays, [0, 60, 160])
    for mine, theirs, axis in zip(got, want, [1] * 5 + [0] * 3, strict=True):
        agrees(mine, theirs, axis)
    none = gradients([padded(x[:, :0], 70, 1) for x in arrays], [0])
    assert [np.count_nonzero(np.float32(x)) for x in none] == [0] * 8


# Other chips.


@NEEDS_CLANG
@pytest.mark.long
def test_attention_on_virgo():
    given, ends = qkv(50, 50, dtype=rd.float32), np.int32([0, 20, 50])
    options = {"offsets": ends, "key_offsets": ends, "return_lse": True, "machine": "virgo", "port": "host"}
    got = rd.ops.attention.run(*(padded(x, 130) for x in given), **options)
    for axis, (mine, theirs) in enumerate(zip(got, exact(*given, offsets=ends, key_offsets=ends))):
        agrees(mine, theirs, axis, limit=1e-5)


@NEEDS_CLANG
@pytest.mark.parametrize("machine", ["hexagon", "virgo"])
@pytest.mark.long
def test_the_delta_rule_on_other_chips(machine):
    def call(*given):
        return rd.ops.gated_delta_rule.run(*given, machine=machine, port="host")

    for ends, tokens in ([0, 1, 3], 8), ([0, 20, 90], 150), ([0], 9):
        check_delta_rule(call, ends, tokens, dtype=rd.float32)


# The drop-ins.


def drop_in(name, ends):
    """One of the drop-ins, as a function of packed q, k and v, which are [tokens, heads, dim]."""

    def delta_rule(q, k, v):
        gates = -v[None, :, :, 0].abs(), v[None, :, :, 1].sigmoid()
        options = {"cu_seqlens": ends, "use_qk_l2norm_in_kernel": True}
        return fla.chunk_gated_delta_rule(q[None], k[None], v[None], *gates, **options)[0][0]

    def attention(q, k, v):
        return flash_attn.flash_attn_varlen_func(q, k, v, ends, ends, causal=True)

    return delta_rule if name == "delta rule" else attention


@pytest.mark.parametrize("name", ["attention", "delta rule"])
@pytest.mark.sampled(4)
def test_flash_attention_1228_offsets_that_end_at_160_of_192_tokens(where, name):
    def results(given):
        leaves = [x.clone().requires_grad_() for x in given]
        out = drop_in(name, torch.tensor([0, 60, 160], dtype=torch.int32))(*leaves)
        return out, *torch.autograd.grad(out, leaves, given[0])

    given = torch.randn(3, 192, 2, 64).bfloat16()
    given[:2, 160:] = torch.nan
    for got, want in zip(results(given), results(given[:, :160]), strict=True):
        assert torch.equal(got[:160], want) and not got[160:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attention", "delta rule"])
@pytest.mark.parametrize("tokens", [8, 192])
def test_a_cuda_graph_follows_offsets_that_change(name, tokens):
    given = torch.randn(3, tokens, 2, 64, device="cuda").bfloat16()
    ends = torch.tensor([0, 3, tokens], dtype=torch.int32, device="cuda")
    function = drop_in(name, ends)
    function(*given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(*given)
    for end in tokens, tokens // 2, 3, tokens - 1:
        ends[2] = end
        graph.replay()
        torch.testing.assert_close(out[:end], function(*given[:, :end]), rtol=2e-2, atol=2e-2)
        assert not out[end:].any()
