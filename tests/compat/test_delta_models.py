"""The delta-rule models of transformers after `enable`."""

import importlib
import re
from pathlib import Path

import pytest
import torch
from support import error

import raddle as rd
from raddle.compat.transformers import _delta, disable, enable

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
SHARED = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1, "pad_token_id": 0}
SHARED |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_attention_heads": 2}
QWEN = {"num_key_value_heads": 1, "head_dim": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
QWEN |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
KIMI = {"num_key_value_heads": 2, "linear_num_heads": 2, "linear_head_dim": 32, "mlp_layer_types": ["dense"] * 2}
KIMI |= {"kv_lora_rank": 32, "bos_token_id": 1, "eos_token_id": 2}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Qwen3_5Moe", QWEN | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
        ("Qwen3Next", QWEN | {"mlp_only_layers": [0, 1]}),
        ("Qwen3_5", QWEN),
        ("KimiLinear", KIMI),
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.sampled(6)
def test_a_model_gives_the_same_logits(monkeypatch, request, tiny, device, name, sizes):
    kind = getattr(hf, f"{name}ForCausalLM")
    torch.manual_seed(0)
    model = kind(kind.config_class(**SHARED, **sizes)).to(device, torch.bfloat16).eval()
    tokens = torch.randint(64, (2, 73), device=device)

    def logits():
        return [step.cpu() for step in tiny.decode(model, tokens, 70)]

    before, lengths, op = logits(), [], rd.ops.gated_delta_rule

    def counted(q, *arrays, **options):
        lengths.append(q.shape[1])
        return op(q, *arrays, **options)

    monkeypatch.setattr(rd.ops, "gated_delta_rule", counted)
    request.getfixturevalue("transformers")
    if device == "cpu":  # there, only a model that asks for Raddle runs in the simulator
        assert all(map(torch.equal, logits(), before))
        assert lengths == []
        model.set_attn_implementation("raddle")
    assert max(map(error, logits(), before)) < 0.03
    assert lengths == [70, 1, 1, 1]


def test_every_file_with_a_delta_rule_is_taken_over(stand_ins):
    by_name = {}
    for path in Path(hf.__file__).parent.glob("models/*/modeling_*.py"):
        if names := re.findall(r"\ndef (\w+_delta_(?:rule|attention))\(", path.read_text(encoding="utf-8")):
            by_name[f"transformers.models.{path.parent.name}.{path.stem}"] = names
    places = [(importlib.import_module(file), name) for file, names in by_name.items() for name in names]
    assert len(places) >= 2 * (11 if hf.__version__.startswith("5.27") else 7)
    for module, name in places:
        q, k, v, raw = torch.randn(4, 2, 70, 2, 16)
        options = {"g": -raw.abs() if "kimi" in name else -raw[..., 0].abs(), "beta": raw[..., 1].sigmoid()}
        options |= {"initial_state": torch.randn(2, 2, 16, 16), "output_final_state": True}
        want = getattr(module, name)(q, k, v, **options, use_qk_l2norm_in_kernel=True)
        enable()
        try:
            got = getattr(module, name)(q, k, v, **options, use_qk_l2norm_in_kernel=True, raddle_simulate=True)
        finally:
            disable()
        assert max(map(error, got, want)) < 1e-4
    assert stand_ins.delta_rule == len(places)


def test_a_function_that_computes_something_else_is_left(monkeypatch):
    module = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    original = _delta._as_written(module.torch_chunk_gated_delta_rule)

    def changed(query, key, value, g, beta, **kwargs):
        return original(query, key, value, g, 2 * beta, **kwargs)

    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", changed)
    try:
        with pytest.warns(rd.PerformanceWarning, match="is not the delta rule that Raddle knows"):
            enable()
        assert module.torch_chunk_gated_delta_rule is changed
    finally:
        disable()
