import numpy as np
import pytest
import torch
from softmax import exact
from support import error

from raddle.api.arguments import on_host
from raddle.compat import flash_attn
from raddle.compat.sdpa import scaled_dot_product_attention


def normal(*shape):
    return torch.randn(shape).half()


def integers(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def agrees(results, *arrays, **options):
    options = {name: on_host(x) for name, x in options.items()}
    out, lse = exact(*map(on_host, arrays), **options)
    assert error(on_host(results[0]), out) < 1e-3
    np.testing.assert_allclose(on_host(results[1]), lse, atol=5e-3)


def test_flash_attn_func(where):
    given, slopes = [normal(2, 70, 4, 64), *normal(2, 2, 200, 2, 64)], torch.rand(4) / 9
    results = flash_attn.flash_attn_func(*given, 0.0, 0.2, False, (50, 3), 9.0, slopes, True, True)
    agrees(results, *given, scale=0.2, window=(50, 3), softcap=9.0, alibi=slopes)
    assert torch.equal(results[0], flash_attn.flash_attn_func(*given, 0, 0.2, False, [50, 3], 9, slopes, num_splits=2))


@pytest.mark.long
def test_flash_attn_varlen_func(where):
    q, (k, v), ends = normal(90, 4, 64), normal(2, 256, 2, 64), (integers(0, 30, 90), integers(0, 128, 256))
    results = flash_attn.flash_attn_varlen_func(q, k, v, *ends, 60, 128, causal=True, return_attn_probs=True)
    agrees(results, q, k, v, causal=True, offsets=ends[0], key_offsets=ends[1])
    paged = [x.view(4, 64, 2, 64) for x in (k, v)]
    out = flash_attn.flash_attn_varlen_func(
        q, *paged, *ends, 60, 128, causal=True, block_table=integers([0, 1], [2, 3])
    )
    assert error(on_host(out), on_host(results[0])) < 1e-3


def test_keys_appended_to_an_fp8_cache_are_divided_by_their_descales(where):
    x, descale = torch.ones(1, 1, 1, 32).half(), torch.full((1, 1), 0.25)
    caches = torch.zeros(2, 1, 16, 1, 32).to(torch.float8_e4m3fn)
    out = flash_attn.flash_attn_with_kvcache(x, *caches, x, x, cache_seqlens=0, k_descale=descale, v_descale=descale)
    assert torch.equal(out, x)


def test_sdpa_refuses_keys_and_values_that_do_not_pair():
    with pytest.raises(ValueError, match="9 keys and 7 values"):
        scaled_dot_product_attention(normal(4, 8), normal(9, 8), normal(7, 8), is_causal=True)
    with pytest.raises(NotImplementedError, match="2 key heads with 4 value heads"):
        scaled_dot_product_attention(normal(4, 4, 8), normal(2, 4, 8), normal(4, 4, 8), enable_gqa=True)


@pytest.mark.parametrize("table", [None, "block_table", "page_table", "cache_batch_idx"])
def test_flash_attn_with_kvcache(where, table):
    q, new, caches, lengths = normal(2, 3, 4, 64), normal(2, 2, 3, 2, 64), normal(2, 2, 64, 2, 64), integers(31, 0)
    want = caches.clone()
    want[:, 0, 31:34], want[:, 1, :3] = new[:, 0], new[:, 1]
    pages, options = caches, {}
    if table:
        size = 64 if table == "cache_batch_idx" else 32
        pages, order = caches.view(2, -1, size, 2, 64).flip(1), torch.arange(128 // size, dtype=torch.int32).flip(0)
        options = {table: order.view(2, -1).squeeze(1)}
    results = flash_attn.flash_attn_with_kvcache(
        q, *pages, *new, cache_seqlens=lengths, causal=True, return_softmax_lse=True, **options
    )
    agrees(results, q, *want, causal=True, lengths=lengths + 3)
    assert torch.equal((pages.flip(1) if table else pages).view(want.shape), want)
    assert lengths.tolist() == [31, 0]
    results = flash_attn.flash_attn_with_kvcache(q, *pages, cache_seqlens=20, return_softmax_lse=True, **options)
    agrees(results, q, *want[:, :, :20])


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"rotary_cos": torch.ones(8, 4)}, "needs both rotary_cos and rotary_sin"),
        ({"rotary_cos": torch.ones(2, 4), "rotary_sin": torch.ones(2, 4)}, "position 2, but the rotary tables have 2"),
        ({"cache_leftpad": integers(0, 0)}, r"cache_leftpad must have an int32 or int64 for each of the 1 sequences"),
        ({"cache_leftpad": integers(3)}, "cache_leftpad must be from 0 to cache_seqlens"),
        ({"cache_batch_idx": integers(1), "page_table": integers([0])}, "cache_batch_idx must be from 0"),
        ({"out": torch.zeros(1, 1, 1, 8)}, "out must be a tensor of"),
        ({"seqused_q": integers(1)}, "does not support seqused_q"),
        ({"qv": torch.ones(1, 1, 1, 8)}, r"qv must be a tensor of shape \(1, 1, 1, 8\) and type torch.float16"),
        ({"attention_chunk": 8}, "does not support attention_chunk"),
        ({"dropout_p": 0.1}, "does not support dropout_p"),
        ({"mystery": None}, "does not support mystery"),
        ({"cache_seqlens": 8}, "has 8 keys and gets 1 more"),
        ({"cache_seqlens": None}, "to append, give k, v and cache_seqlens"),
    ],
)
def test_a_refused_call_leaves_the_cache(options, saying):
    q, caches = normal(1, 1, 1, 8), torch.zeros(2, 1, 8, 1, 8).half()
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=saying):
        flash_attn.flash_attn_with_kvcache(q, *caches, q, q, **{"cache_seqlens": 2} | options)
    assert not caches.any()


@pytest.mark.parametrize(
    ("first", "second", "mask", "options"),
    [
        ((2, 4, 40), (2, 4, 150), None, {"is_causal": True}),
        ((2, 4, 150), (2, 2, 40), None, {"is_causal": True, "enable_gqa": True, "scale": 0.3}),
        ((2, 4, 1), (1, 1, 90), (2, 1, 1, 90), {}),
        ((4, 50), (4, 72), (50, 72), {}),
        ((50,), (72,), None, {}),
        ((2, 3, 1, 20), (3, 2, 24), (2, 1, 1, 20, 24), {}),
    ],
)
def test_scaled_dot_product_attention(where, first, second, mask, options):
    given = normal(*first, 32), normal(*second, 32), normal(*second, 48)
    for kind in [lambda x: x, lambda x: x > -1] if mask else [lambda x: None]:
        attn_mask = kind(normal(*mask or ()))
        out = scaled_dot_product_attention(*given, attn_mask, **options)
        wide = [x if x is None or x.dtype == torch.bool else x.double() for x in (*given, attn_mask)]
        want = torch.nn.functional.scaled_dot_product_attention(*wide, **options)
        assert out.shape == want.shape
        assert error(out.cpu(), want.cpu()) < 1e-3


def test_what_scaled_dot_product_attention_refuses():
    from torch.nn.attention.bias import causal_lower_right

    q, k = normal(1, 4, 8, 8), normal(1, 2, 8, 8)
    for keys, options, saying in [
        (q, {"dropout_p": 1.5}, "dropout_p must be from 0 to 1"),
        (q, {"attn_mask": causal_lower_right(8, 8)}, "CausalBias"),
        (q, {"attn_mask": q, "is_causal": True}, "cannot both"),
        (k, {}, "set enable_gqa"),
        (q.float(), {}, "k is float32"),
    ]:
        with pytest.raises((NotImplementedError, TypeError, ValueError), match=saying):
            scaled_dot_product_attention(q, keys, keys, **options)


def test_the_drop_ins_compile_as_one_graph(where):
    def step(q, k, v, lengths):
        first = flash_attn.flash_attn_with_kvcache(q, k, v, q, -q, cache_seqlens=lengths, window_size=(9, -1))
        second = flash_attn.flash_attn_func(first, k, v, causal=True, softcap=5.0)
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (second, k, v)), is_causal=True)

    q, caches, lengths = normal(2, 2, 2, 32), normal(2, 2, 32, 2, 32), integers(3, 20)
    want = step(q, *(after := caches.clone()), lengths)
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(q, *caches, lengths), want)
    assert torch.equal(caches, after)
