"""FlashAttention 3's functions, and calls that have another function's order of arguments."""

import inspect

import numpy as np
import pytest
import torch
from softmax import exact
from support import error

from raddle.api.arguments import on_host
from raddle.compat import fla, flash_attn, flash_attn_3
from raddle.compat.sdpa import scaled_dot_product_attention

BOTH_MODULES = r"raddle\.compat\.flash_attn, .* raddle\.compat\.flash_attn_3"
REFUSALS = (TypeError, ValueError, NotImplementedError)


def normal(*shape):
    return torch.randn(shape).half()


def integers(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def agrees(out, lse, *arrays, **options):
    want, want_lse = exact(*map(on_host, arrays), **{name: on_host(x) for name, x in options.items()})
    assert error(on_host(out), want) < 1e-3
    np.testing.assert_allclose(on_host(lse), want_lse, atol=5e-3)


def test_version_3_takes_the_scale_and_then_causal(where):
    q, k, v = normal(3, 1, 40, 2, 32)
    out, lse = flash_attn_3.flash_attn_func(q, k, v, None, True, return_attn_probs=True)
    agrees(out, lse, q, k, v, causal=True)
    results = flash_attn_3.flash_attn_func(q, k, v, 0.3, False, *[None] * 4, (9, 2), 0, 5.0, 1, None, True, 0, True)
    agrees(*results, q, k, v, scale=0.3, window=(9, 2), softcap=5.0)


def test_version_3_with_packed_sequences(where):
    (q, k, v), ends = normal(3, 50, 2, 32), integers(0, 20, 50)
    results = flash_attn_3.flash_attn_varlen_func(
        q, k, v, ends, ends, 30, 30, None, None, 0.3, True, return_attn_probs=True
    )
    agrees(*results, q, k, v, scale=0.3, causal=True, offsets=ends, key_offsets=ends)


def test_version_3_with_a_cache(where):
    (q, k, v), caches, lengths = normal(3, 2, 1, 2, 32), normal(2, 2, 16, 2, 32), integers(7, 3)
    out, lse, *rest = flash_attn_3.flash_attn_with_kvcache(
        q, *caches, k, v, None, None, None, lengths, None, None, integers([1], [0]), return_softmax_lse=True
    )
    assert torch.equal(caches[0, 1, 7], k[0, 0])
    agrees(out, lse, q, *caches.flip(1), lengths=lengths + 1)
    assert len(rest) == 2


def test_both_versions_compile_with_positional_arguments():
    def both(q):
        return flash_attn_3.flash_attn_func(q, q, q, 0.3, True), flash_attn.flash_attn_func(q, q, q, 0.0, 0.3, True)

    assert torch.equal(*torch.compile(both, fullgraph=True, backend="eager")(normal(1, 8, 1, 32)))


SHARED = {
    "flash_attn_func": [*normal(3, 2, 4, 1, 8)],
    "flash_attn_varlen_func": [*normal(3, 8, 1, 8), integers(0, 8), integers(0, 8), 8, 8],
    "flash_attn_with_kvcache": [*normal(3, 2, 4, 1, 8), None, None],
}
CALLS = [
    {"softmax_scale": 1.5},  # alone, one of up to 1 would be a good dropout_p for version 2
    {"softmax_scale": 0.5, "causal": False},
    {"softmax_scale": 1.0, "causal": True},
    {"causal": True},
    {"causal": 1},
    {"causal": np.True_},
    {"causal": False},
    {"window_size": (2, 0)},
    {"softcap": 5.0},
    {"cache_seqlens": 3},
    {"cache_seqlens": integers(3, 2)},
    {"cache_seqlens": integers(1, 1), "cache_batch_idx": integers(1, 0)},
    {"seqused_k": integers(5)},
]


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize(("meant", "called"), [(flash_attn, flash_attn_3), (flash_attn_3, flash_attn)])
def test_a_call_in_the_other_versions_order_is_refused(name, meant, called):
    signature, refused = inspect.signature(getattr(meant, name)), 0
    for options in CALLS:
        if options.keys() <= signature.parameters.keys():
            bound = signature.bind(*SHARED[name], **options)
            bound.apply_defaults()
            last = max(map(list(signature.parameters).index, options))
            with pytest.raises(REFUSALS, match=BOTH_MODULES):
                getattr(called, name)(*bound.args[: last + 1])
            refused += 1
    assert refused >= 8


@pytest.mark.parametrize(("module", "rest"), [(flash_attn_3, [0.0]), (flash_attn_3, [0.0, None])])
def test_the_other_order_is_refused_with_causal_as_a_keyword(module, rest):
    with pytest.raises(REFUSALS, match=BOTH_MODULES):
        module.flash_attn_func(*SHARED["flash_attn_func"], *rest, causal=True)


@pytest.mark.parametrize("rest", [(0.0, None, True), (None, True), (0.125, True), (None, 0.0, 0.125)])
def test_sdpa_refuses_flash_attentions_orders(rest):
    with pytest.raises(TypeError, match=BOTH_MODULES):
        scaled_dot_product_attention(*SHARED["flash_attn_func"], *rest)


@pytest.mark.parametrize("option", [{"is_causal": None}, {"scale": torch.tensor(0.5)}])
def test_sdpa_blames_no_order_for_a_mistake_of_its_own(option):
    with pytest.raises(TypeError, match=r"must be .*, not (this NoneType|Tensor)\.$"):
        scaled_dot_product_attention(*SHARED["flash_attn_func"], **option)


@pytest.mark.parametrize("flag", [True, False, np.True_])
def test_a_bool_is_no_scale(flag):
    q, gate = normal(1, 4, 1, 16), -torch.ones(1, 4, 1)
    for module in flash_attn, flash_attn_3:
        for name, arrays in SHARED.items():
            with pytest.raises(TypeError, match="softmax_scale must be a number or None, not bool"):
                getattr(module, name)(*arrays, softmax_scale=flag)
    with pytest.raises(TypeError, match="scale must be a number or None, not bool"):
        scaled_dot_product_attention(q, q, q, scale=flag)
    for name in fla.__all__:
        with pytest.raises(TypeError, match="scale must be a number or None, not bool"):
            getattr(fla, name)(q, q, q, g=gate, beta=-gate, scale=flag)


@pytest.mark.parametrize(
    ("function", "rest"),
    [
        (fla.fused_recurrent_gated_delta_rule, []),
        (fla.fused_recurrent_kda, [0.5]),
        (fla.fused_recurrent_kda, [None, torch.zeros(1, 1, 16, 16)]),
        (fla.fused_recurrent_kda, [None, None, True]),
        (fla.chunk_kda, [None, None, None, torch.zeros(1, 1, 16, 16)]),
        (fla.chunk_gated_delta_rule, [None, None, False, integers(0, 4)]),
    ],
)
def test_fla_refuses_another_functions_order(function, rest):
    q, gate = normal(1, 4, 1, 16), -torch.ones(1, 4, 1)
    with pytest.raises(REFUSALS, match="order their arguments differently"):
        function(q, q, q, gate, -gate, *rest)
