"""Offsets, lengths, pages and slots of int64 mean what those of int32 do, and never wrap."""

import numpy as np
import pytest
from support import Emulator, normal

import raddle as rd
from raddle.kernels.attention.cache import append

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")

WRAPS = 1 << 32  # added to an index, it leaves the low 32 bits as they were


def same(got, want):
    got, want = ([x] if isinstance(x, np.ndarray) else x for x in (got, want))
    for mine, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(np.float32(mine), np.float32(theirs))


def packed_qkv():
    return [normal(40, heads, 64, seed=seed) for seed, heads in enumerate((4, 2, 2))]


def paged_qkv():
    return normal(2, 1, 4, 64), normal(4, 16, 2, 64, seed=1), normal(4, 16, 2, 64, seed=2)


def delta_inputs(tokens):
    q, k, v = (normal(1, tokens, 2, 64, seed=seed) / 8 for seed in range(3))
    gates = np.full((1, tokens, 2), -0.1, np.float32)
    return q.astype(rd.bfloat16), k.astype(rd.bfloat16), v.astype(rd.bfloat16), gates, -5 * gates


@pytest.mark.long
def test_packed_attention(device):
    def run(dtype, last):
        ends = np.array([0, 7, last], dtype)
        return device.call(rd.ops.attention, *packed_qkv(), True, offsets=ends, key_offsets=ends, check=False)

    same(run(np.int64, 30), run(np.int32, 30))
    same(run(np.int64, WRAPS + 30), run(np.int32, 40))


@pytest.mark.long
def test_decoding_from_pages_with_packed_queries(device):
    q, k, v = paged_qkv()

    def run(dtype, last, length, page):
        tables = {"offsets": [0, 1, last], "lengths": [20, length], "pages": [[3, 1], [page, 2]]}
        options = {name: np.array(x, dtype) for name, x in tables.items()}
        return device.call(rd.ops.attention, q[:, 0], k, v, check=False, **options)

    same(run(np.int64, 2, 9, 0), run(np.int32, 2, 9, 0))
    same(run(np.int64, WRAPS + 1, WRAPS + 9, WRAPS), run(np.int32, 2, 32, 4))
    same(run(np.int64, 2, 9 - WRAPS, 0), run(np.int32, 2, 0, 0))


def test_appending(device):
    def run(dtype, lengths, pages):
        cache, other, new = np.zeros((4, 16, 2, 64), rd.bfloat16), normal(4, 16, 2, 64), normal(3, 2, 2, 64)
        grown = np.zeros(3, dtype)
        tables = np.array(lengths, dtype), np.array(pages, dtype), grown
        kernel, arguments, _ = append._flat(((cache, other), (new, new), (None, None), *tables), {})
        device.run(kernel, *arguments)
        return cache, grown

    cache, grown = run(np.int64, [3, WRAPS + 3, 3], [[1], [2], [WRAPS + 3]])
    same(cache, run(np.int32, [3, 16, 3], [[1], [2], [4]])[0])
    assert cache[1].any() and not cache[2:].any()
    assert grown.tolist() == [5, WRAPS + 5, 5]


def test_new_lengths_have_the_type_of_the_old():
    _, k, v = paged_qkv()
    new = normal(2, 1, 2, 64)
    for dtype in np.int32, np.int64:
        grown = rd.ops.append_to_cache(k, v, new, new, np.array([3, 5], dtype), np.int64([[0], [1]]))
        assert grown.dtype == dtype and grown.tolist() == [4, 6]


@pytest.mark.parametrize("tokens", [3, pytest.param(150, marks=pytest.mark.long)])
def test_the_delta_rule_with_a_pool(device, tokens):
    def run(dtype, last, slot):
        pool = normal(3, 2, 64, 64, dtype=rd.float32)
        tables = {"offsets": np.array([0, 1, last], dtype), "slots": np.array([2, slot], dtype)}
        return device.call(rd.ops.gated_delta_rule, *delta_inputs(tokens), pool, check=False, **tables)

    same(run(np.int64, tokens - 1, 0), run(np.int32, tokens - 1, 0))
    same(run(np.int64, WRAPS + 1, WRAPS), run(np.int32, tokens, -1))
    same(run(np.int64, tokens, -WRAPS), run(np.int32, tokens, -1))


def test_the_checks_see_all_64_bits():
    q, k, v = paged_qkv()
    lengths, pages, new = np.int64([3, 5]), np.int64([[0], [1]]), normal(2, 1, 2, 64)
    with pytest.raises(ValueError, match=f"has {WRAPS + 3} keys"):
        rd.ops.attention(q, k, v, lengths=lengths + WRAPS, pages=pages)
    with pytest.raises(ValueError, match=f"is {WRAPS}, but the cache has 4 pages"):
        rd.ops.attention(q, k, v, lengths=lengths, pages=pages + WRAPS)
    with pytest.raises(ValueError, match="gets 1 more"):
        rd.ops.append_to_cache(k, v, new, new, np.int64([0, 2**63 - 1]), pages)
    with pytest.raises(ValueError, match="offsets must rise"):
        rd.ops.gated_delta_rule(*delta_inputs(3), offsets=np.int64([0, WRAPS + 3]))
    with pytest.raises(ValueError, match=f"slots has {WRAPS}"):
        rd.ops.gated_delta_rule(*delta_inputs(3), np.zeros((1, 2, 64, 64), np.float32), slots=np.int64([WRAPS]))


@pytest.mark.long
def test_no_launch_is_added():
    emulator, launched = Emulator(recompute=0), []
    for dtype in np.int32, np.int64:
        emulator.call(rd.ops.gated_delta_rule, *delta_inputs(3), offsets=np.array([0, 1, 3], dtype))
        launched.append(emulator.launched)
    assert launched[0] == launched[1] != []


@pytest.mark.long
@pytest.mark.parametrize("name", ["attention", "delta", "kda"])
def test_gradients_through_the_drop_in_functions(where, name):
    import torch

    from raddle.compat import fla, flash_attn

    q, k, v = (torch.randn(90, 2, 64).div(8).bfloat16().requires_grad_() for _ in range(3))
    g, beta = torch.full((1, 90, 2, 64), -0.1), torch.full((1, 90, 2), 0.5)

    def gradients(dtype):
        ends = torch.tensor([0, 7, 80], dtype=dtype)
        if name == "attention":
            out = flash_attn.flash_attn_varlen_func(q, k, v, ends, ends, 73, 73, causal=True)
        elif name == "delta":
            out, _ = fla.chunk_gated_delta_rule(q[None], k[None], v[None], g[..., 0], beta, cu_seqlens=ends)
        else:
            out, _ = fla.chunk_kda(q[None], k[None], v[None], g, beta, cu_seqlens=ends)
        return torch.autograd.grad(out.float().square().sum(), (q, k, v))

    torch.testing.assert_close(gradients(torch.int64), gradients(torch.int32))
