"""A bool where a scale belongs is a flag in the wrong position."""

import numpy as np
import pytest
import torch

import raddle as rd
from raddle.ops import operation

CALLS = {
    "attention": lambda x, scale: rd.ops.attention(x, x, x, False, scale),
    "attention by keyword": lambda x, scale: rd.ops.attention(x, x, x, scale=scale),
    "v_scale": lambda x, scale: rd.ops.attention(x, x, x, v_scale=scale),
    "matmul": lambda x, scale: rd.ops.matmul(x, x.mT, a_scale=scale),
    "gated_delta_rule": lambda x, scale: rd.ops.gated_delta_rule(x, x, x, -x[..., 0], x[..., 0], scale=scale),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("trained", [False, True])
def test_a_bool_is_no_scale(where, name, trained):
    x = torch.ones(1, 2, 1, 16).bfloat16().requires_grad_(trained)
    for flag in True, False, np.True_:
        with pytest.raises(TypeError, match=f"scale must be a number, not {flag}"):
            CALLS[name](x, flag)


def test_nor_is_it_for_a_cache():
    cache, new = np.zeros((1, 16, 1, 8), rd.float16), np.ones((1, 1, 1, 8), rd.float16)
    with pytest.raises(TypeError, match="k_scale must be a number"):
        rd.ops.append_to_cache(cache, cache.copy(), new, new, np.int32([0]), k_scale=True)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("number", [1.0, 0])
def test_nor_after_a_call_with_the_number_that_it_equals(name, number, monkeypatch):
    """Only calls on a GPU are remembered, so these pass for such, and launch nothing."""
    prepared = []

    def runner(call, *_):
        prepared.append(call)
        return lambda inputs, pointers: None

    monkeypatch.setattr(operation, "device_of", lambda *_: 0)
    monkeypatch.setattr(operation, "_runner", runner)
    for op in rd.ops.attention, rd.ops.matmul, rd.ops.gated_delta_rule:
        monkeypatch.setattr(op, "_prepared", {})
        monkeypatch.setattr(op, "_recent", [])
    x = torch.ones(1, 2, 1, 16).bfloat16()
    CALLS[name](x, number), CALLS[name](x, number)
    assert len(prepared) == 1
    for flag in bool(number), np.bool_(number):
        with pytest.raises(TypeError, match="scale must be a number"):
            CALLS[name](x, flag)
