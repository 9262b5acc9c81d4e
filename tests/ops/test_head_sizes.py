"""Attention with head sizes that are no multiple of 8, and with e5m2 keys and values."""

import numpy as np
import pytest
import torch
from softmax import exact
from support import error, normal

import raddle as rd

AT_FULL_SPEED = pytest.mark.filterwarnings("error::raddle.PerformanceWarning")


def inputs(queries, keys, dim, value_dim, dtype=rd.float16):
    shapes = (queries, 4, dim), (keys, 2, dim), (keys, 2, value_dim)
    return [normal(2, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def check(device, *arrays, limit=1e-3, **options):
    out, lse = device.call(rd.ops.attention, *arrays, return_lse=True, **options)
    want, want_lse = exact(*arrays, **options)
    assert out.shape == want.shape and error(out, want) < limit
    np.testing.assert_allclose(lse, want_lse, atol=2e-3)


@pytest.mark.parametrize(("dim", "value_dim"), [(59, 59), (111, 111), (1, 3), (64, 20), (255, 250)])
@pytest.mark.sampled(5)
@AT_FULL_SPEED
def test_odd_head_sizes(device, dim, value_dim):
    check(device, *inputs(40, 150, dim, value_dim), causal=True)


@pytest.mark.parametrize(("dim", "value_dim"), [(59, 59), (111, 20)])
@pytest.mark.long
@AT_FULL_SPEED
def test_packed_sequences_with_odd_head_sizes(device, dim, value_dim):
    ends = np.int32([0, 17, 70])
    check(device, *(x[0] for x in inputs(80, 80, dim, value_dim)), offsets=ends, key_offsets=ends)


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.long
def test_a_cache_with_an_odd_head_size(device):
    q, k, v = inputs(1, 64, 59, 59)
    k[1, 9:], v[1, 9:] = np.nan, np.nan
    check(device, q, k, v, lengths=np.int32([64, 9]))


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("machine", [None, "a100"])
@pytest.mark.long
@AT_FULL_SPEED
def test_heads_with_room_after_them_need_no_copy(device, queries, machine):
    padded, lengths = [*inputs(queries, 64, 64, 64), np.empty((2, queries, 4, 64), rd.float16)], np.int32([64, 50])
    for x in padded:
        x[..., 59:] = np.nan
    q, k, v, out = (x[..., :59] for x in padded)
    recipe = rd.ops.attention._recipe((q, k, v), {"lengths": lengths}).recipe
    assert recipe.launches[0] is recipe.main

    def into(whole, out, *given):
        rd.ops.attention(*given[:3], lengths=given[3], out=out, machine=machine)
        return whole

    got = device.call(into, padded[3], out, q, k, v, lengths)
    assert error(got[..., :59], exact(q, k, v, lengths=lengths)[0]) < 1e-3
    assert np.isnan(got[..., 59:]).all()


@pytest.mark.long
def test_a_cache_with_no_such_room_is_slow_and_says_so():
    q, k, v = inputs(1, 64, 61, 61)
    with pytest.warns(rd.PerformanceWarning):
        assert rd.ops.attention.plan(q, k, v, lengths=np.int32([64, 9])).binary


@pytest.mark.parametrize("dim", [59, 111])
@pytest.mark.long
@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
def test_gradients_with_odd_head_sizes(where, dim):
    leaves = [torch.randn(1, 40, 2, dim).half().requires_grad_() for _ in range(3)]
    d_out = torch.randn(1, 40, 2, dim).half()
    got = torch.autograd.grad(rd.ops.attention(*leaves, True), leaves, d_out)
    wide = [x.double().transpose(1, 2) for x in leaves]
    plain = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True).transpose(1, 2)
    for mine, theirs in zip(got, torch.autograd.grad(plain, leaves, d_out.double())):
        assert error(mine.cpu(), theirs.cpu()) < 2e-3


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float16, rd.float8_e5m2], ids=str)
@pytest.mark.sampled(6)
def test_e5m2_keys_and_values(device, queries, dtype):
    q, k, v = inputs(queries, 300, 64, 64, rd.float8_e5m2)
    v = (np.float32(v) * 4096).astype(v.dtype)  # far beyond the range of e4m3
    options = {"k_scale": 0.5, "v_scale": 2**-12, "causal": True, "limit": 5e-3}
    if queries > 1:
        check(device, q.astype(dtype), k, v, **options)
    k[1, 77:], v[1, 77:] = np.nan, np.inf
    check(device, q.astype(dtype), k, v, lengths=np.int32([300, 77]), **options)


def test_the_two_8_bit_floats_do_not_mix():
    q, k, v = inputs(1, 16, 32, 32, rd.float8_e5m2)
    for given in (q.astype(rd.float8_e4m3), k, v), (q.astype(rd.float16), k, v.astype(rd.float8_e4m3)):
        with pytest.raises(TypeError, match="or k and v float8_e4m3fn or float8_e5m2"):
            rd.ops.attention(*given)
