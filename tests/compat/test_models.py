"""Models of transformers under `attn_implementation="raddle"`. test_architectures.py has them all."""

import contextlib
import sys
import warnings

import pytest
import torch
from support import error

import raddle as rd
from raddle.compat.transformers import _devices, disable, enable

hf = pytest.importorskip("transformers")
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.15}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Llama", {}),
        ("Gemma2", {"sliding_window": 9, "attn_logit_softcapping": 0.5}),
        ("GptOss", {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
)
@pytest.mark.parametrize("padding", [0, 11])
@pytest.mark.sampled(5)
def test_a_model_gives_the_logits_of_its_own_attention(transformers, tiny, where, name, sizes, padding):
    kind = getattr(transformers, f"{name}ForCausalLM")
    model = kind(kind.config_class(**SIZES, **sizes)).half().eval()
    tokens, real = torch.randint(1, 64, (2, 32)), torch.arange(32) >= torch.tensor([[0], [padding]])

    def logits(implementation):
        model.set_attn_implementation(implementation)
        return torch.cat(tiny.decode(model, tokens, 30, real), 1)[real].cpu()

    assert 0 < error(logits("raddle"), logits("eager")) < 0.005


@pytest.mark.long
def test_a_pretrained_model_gives_the_same_greedy_tokens(transformers):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float16, attn_implementation="raddle"
        )
    except OSError as reason:
        pytest.skip(f"{name} cannot be had: {reason}")
    prompts = [
        "The capital of France is",
        "A compiler reads a program, checks that it makes sense, finds out how it can run quickly, and then",
    ]

    def generated():
        batches = (tokenizer(some, padding=True, return_tensors="pt") for some in (prompts, prompts[1:]))
        return [model.generate(**batch, max_new_tokens=5, do_sample=False).tolist() for batch in batches]

    ours = generated()
    model.set_attn_implementation("sdpa")
    assert ours == generated()
    assert "Paris" in tokenizer.decode(ours[0][0])


def small(tiny, architecture, implementation, **options):
    default = hf.AutoConfig.for_model(architecture)
    config = type(default)(**tiny.shrunk(default) | options)
    return tiny.build(hf.MODEL_MAPPING[type(config)], config, implementation)


@torch.no_grad()
def states(model):
    """The last hidden states of real tokens, with no padding and with some on either side."""
    tokens = torch.randint(3, 64, (2, 10), generator=torch.Generator().manual_seed(0))
    left = torch.arange(10) >= torch.tensor([[0], [4]])
    found = [model(input_ids=tokens, attention_mask=real.long())[0][real] for real in (left, left.flip(1))]
    return torch.cat([model(input_ids=tokens)[0].flatten(0, 1), *found]).float()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize("architecture", ["bert", "t5", "deepseek_v3", "layoutlm"])
@torch.no_grad()
def test_other_kinds_of_mask_on_the_real_op(transformers, tiny, where, architecture):
    """Padding alone, a position bias, values of another size than the keys, and eager's masks."""
    tokens, real = torch.randint(3, 64, (2, 24)), torch.arange(24) < torch.tensor([[24], [13]])
    inputs = {"input_ids": tokens, "attention_mask": real.long()}
    inputs |= {"decoder_input_ids": tokens} if architecture == "t5" else {}
    dense = {"first_k_dense_replace": 2} if architecture == "deepseek_v3" else {}
    ours, eager = (small(tiny, architecture, name, **dense).half() for name in ("raddle", "eager"))
    assert ours.config._attn_implementation.startswith("raddle")
    assert error(*(model(**inputs)[0][real].float().cpu() for model in (ours, eager))) < 0.02


@pytest.mark.parametrize("architecture", ["bloom", "mpnet", "mpt"])
@pytest.mark.parametrize("way", ["when loaded", "by its method", "in its config"])
def test_a_model_with_attention_of_its_own_stays_as_it_is(transformers, tiny, architecture, way):
    model = small(tiny, architecture, "eager")
    want = states(model)
    if way == "by its method":
        model.set_attn_implementation("raddle")  # transformers itself declines, in its log
    elif way == "when loaded":
        with pytest.warns(rd.PerformanceWarning, match="do not use transformers' AttentionInterface"):
            model = small(tiny, architecture, "raddle")
    else:
        model.config._attn_implementation = "raddle"
        with pytest.warns(rd.PerformanceWarning, match="do not use transformers' AttentionInterface"):
            states(model)
    assert model.config._attn_implementation == "eager"
    assert torch.equal(states(model), want)


def test_a_model_that_looks_its_layers_up_by_name_loads(transformers, tiny):
    with pytest.warns(rd.PerformanceWarning, match="a table of its own"):
        model = small(tiny, "git", "raddle")
    assert torch.equal(states(model), states(small(tiny, "git", "eager")))


def test_each_part_of_a_saved_model_gets_what_it_needs(transformers, tiny, stand_ins, tmp_path):
    encoder, decoder = small(tiny, "mpnet", "eager").config, small(tiny, "gpt2", "eager").config
    config = hf.EncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    eager = tiny.build(hf.EncoderDecoderModel, config, "eager")
    eager.save_pretrained(tmp_path)
    with pytest.warns(rd.PerformanceWarning, match="MPNetModel runs its own eager attention"):
        ours = hf.EncoderDecoderModel.from_pretrained(tmp_path, attn_implementation="raddle")
    tokens = torch.randint(3, 64, (2, 10))
    real = torch.arange(10) < torch.tensor([[10], [6]])
    with torch.no_grad():
        logits = [model(tokens, real, decoder_input_ids=tokens).logits for model in (ours, eager)]
    assert error(*logits) < 1e-5
    assert stand_ins.attention == 4


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss", "gpt2", "bert", "opt", "t5", "qwen3_next"])
def test_a_common_model_gets_the_fast_masks(transformers, tiny, architecture):
    assert small(tiny, architecture, "raddle").config._attn_implementation == "raddle"


def test_a_decoder_whose_layers_do_not_say_that_they_are_causal(transformers, tiny, stand_ins):
    model = small(tiny, "llama", "raddle")
    for layer in model.layers:
        layer.self_attn.is_causal = False
    assert error(states(model), states(small(tiny, "llama", "eager"))) < 1e-5
    assert stand_ins.attention == 6


def plain(module, query, key, value, attention_mask, scaling, **keywords):
    scores = query @ key.transpose(2, 3) * scaling + attention_mask
    return (scores.softmax(3) @ value).transpose(1, 2), None


def capped(module, query, key, value, attention_mask, scaling, **keywords):
    scores = torch.tanh(query @ key.transpose(2, 3) * scaling) + attention_mask
    return (scores.softmax(3) @ value).transpose(1, 2), None


def by_attribute(module, query, key, value, attention_mask, scaling, **keywords):
    return plain(module, query * getattr(module, "heat", 1), key, value, attention_mask, scaling)


def by_keyword(module, query, key, value, attention_mask, scaling, heat=1, **keywords):
    return plain(module, query * heat, key, value, attention_mask, scaling)


def by_any_keyword(module, query, key, value, attention_mask, scaling, **keywords):
    return plain(module, query * keywords.get("heat", 1), key, value, attention_mask, scaling)


def users_layer():
    """Returns a new class of layer, whose eager attention is this file's `EAGER`."""

    class Layer(torch.nn.Module):
        is_causal, heat = True, 3

        def __init__(self, config):
            super().__init__()
            self.config = config

        def forward(self, hidden_states, attention_mask, **keywords):
            x = hidden_states.unflatten(2, (4, -1)).transpose(1, 2)
            attend = hf.modeling_utils.ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, EAGER)
            return attend(self, x, x, x, attention_mask, scaling=0.05, heat=self.heat)[0].flatten(2), None

    return Layer


EAGER = plain


class ByHand(torch.nn.Module):
    def __init__(self, config):
        super().__init__()

    def forward(self, hidden_states, attention_mask, **keywords):
        x = hidden_states[:, None]
        return plain(self, x, x, x, attention_mask, 0.02)[0].flatten(2), None


class WithBias(hf.models.llama.modeling_llama.LlamaAttention):
    def __init__(self, config):
        super().__init__(config, 0)

    def forward(self, attention_mask, **keywords):
        return super().forward(attention_mask=attention_mask + torch.arange(10.0), **keywords)


def with_layer(tiny, implementation, kind):
    """A Llama whose first attention layer is replaced after it was built."""
    model = small(tiny, "llama", implementation)
    model.layers[0].self_attn = kind(model.config)
    return model


@pytest.mark.parametrize("kind", [ByHand, WithBias])
def test_a_users_layer_that_reads_its_mask_gets_that_of_eager(transformers, tiny, stand_ins, kind):
    assert error(states(with_layer(tiny, "raddle", kind)), states(with_layer(tiny, "eager", kind))) < 1e-5
    assert stand_ins.attention >= 3


@pytest.mark.parametrize(
    ("function", "saying"),
    [
        (plain, None),
        (capped, "computes something else"),
        (by_attribute, "reads the layer's heat"),
        (by_keyword, "takes heat"),
        (by_any_keyword, "reads keywords"),
    ],
)
def test_what_a_users_eager_function_does_is_not_dropped(transformers, tiny, stand_ins, monkeypatch, function, saying):
    monkeypatch.setitem(globals(), "EAGER", function)
    kind = users_layer()
    with pytest.warns(rd.PerformanceWarning, match=saying) if saying else warnings.catch_warnings(action="error"):
        got = states(with_layer(tiny, "raddle", kind))
    assert error(got, states(with_layer(tiny, "eager", kind))) < 1e-5
    assert stand_ins.attention == (0 if saying else 6)


@pytest.mark.parametrize(("size", "calls"), [(12, 6), (592, 0)])
def test_a_head_size_that_the_op_refuses(transformers, tiny, stand_ins, size, calls):
    with contextlib.nullcontext() if calls else pytest.warns(rd.PerformanceWarning, match="a size of up to 576"):
        got, want = (states(small(tiny, "gpt_oss", name, head_dim=size)) for name in ("raddle", "eager"))
    assert error(got, want) < 1e-5
    assert stand_ins.attention == calls


def test_a_float_mask_gives_padded_queries_finite_gradients(transformers, where):
    q, k, v = torch.randn(3, 1, 2, 20, 32).bfloat16().requires_grad_()
    seen = torch.ones(20, 20).tril().bool() & (torch.arange(20) >= 5)
    mask = torch.where(seen, 0, torch.finfo(q.dtype).min).to(q.dtype)[None, None]
    out, _ = hf.AttentionInterface()["raddle"](None, q, k, v, mask)
    want = torch.nn.functional.scaled_dot_product_attention(*(x[:, :, 5:].float() for x in (q, k, v)), is_causal=True)
    gradients = [torch.autograd.grad(x.square().sum(), k)[0].float().cpu() for x in (out[:, 5:], want)]
    assert error(*gradients) < 0.02


@pytest.mark.parametrize("architecture", ["gemma2", "qwen3_next"])
def test_a_model_on_another_device_runs_in_torch(transformers, tiny, stand_ins, architecture):
    model = small(tiny, architecture, "raddle", **{"mlp_only_layers": [0, 1]}).to("meta")
    assert model(input_ids=torch.zeros(2, 10, dtype=torch.long, device="meta"))[0].shape == (2, 10, 64)
    assert (stand_ins.attention, stand_ins.delta_rule) == (0, 0)


def test_a_device_that_is_not_served_is_right_and_is_named(transformers, tiny, stand_ins, monkeypatch):
    monkeypatch.setattr("raddle.compat.transformers._attention.is_served", lambda device, simulate: False)
    with pytest.warns(rd.PerformanceWarning, match="attention runs in plain torch, because Raddle cannot run on cpu"):
        got = states(small(tiny, "gemma2", "raddle"))
    assert error(got, states(small(tiny, "gemma2", "eager"))) < 1e-5
    assert stand_ins.attention == 0


def test_a_float_mask_that_hides_every_key_gives_what_eager_does(transformers, stand_ins):
    q, k, v = torch.randn(3, 2, 2, 6, 16)
    mask = torch.where(torch.rand(2, 1, 6, 1) < 0.5, torch.finfo(q.dtype).min, torch.randn(6))
    out, _ = hf.AttentionInterface()["raddle"](None, q, k, v, mask, scaling=0.25)
    assert error(out, plain(None, q, k, v, mask, 0.25)[0]) < 1e-5


def test_only_a_gpu_that_can_run_kernels_is_served(monkeypatch):
    monkeypatch.setattr(_devices, "_available", {})
    monkeypatch.setattr(_devices, "is_available", lambda gpu: gpu == 0)
    names = ["cuda:0", "cuda:1", "mps", "xpu", "meta", "cpu"]
    assert [name for name in names if _devices.is_served(torch.device(name), simulate=False)] == ["cuda:0"]


def test_disable_puts_everything_back(tiny):
    def snapshot():
        files = [vars(module) for name, module in list(sys.modules.items()) if ".modeling_qwen3" in name]
        registries = hf.AttentionInterface._global_mapping, hf.AttentionMaskInterface._global_mapping
        return [dict(table) for table in (vars(hf.PreTrainedModel), *registries, *files)]

    enable()  # which imports the model files
    disable()
    before = snapshot()
    enable()
    enabled = snapshot()
    enable()
    assert snapshot() == enabled != before
    disable()
    disable()
    assert snapshot() == before
    with pytest.raises(ValueError, match="is not supported"):
        small(tiny, "llama", "raddle")


@pytest.mark.long
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_model_compiles_as_one_graph(transformers, tiny, where, architecture):
    model = small(tiny, architecture, "raddle").half()
    tokens, positions = torch.randint(3, 64, (1, 10)), torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 5]])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.no_grad():
        for inputs in {}, {"position_ids": positions}:
            got, want = (each(tokens, **inputs, use_cache=False)[0].float().cpu() for each in (compiled, model))
            assert error(got, want) < 0.005


@pytest.mark.parametrize("architecture", ["gemma4_text", "deepseek_v32"])
def test_the_real_head_sizes_of_gemma_4_and_of_sparse_deepseek(transformers, tiny, stand_ins, architecture):
    """Every layer runs on the op. DeepSeek's chosen keys are a dense mask."""
    if architecture not in hf.CONFIG_MAPPING:
        pytest.skip(f"transformers {hf.__version__} has no {architecture}")
    is_gemma = architecture == "gemma4_text"
    if not is_gemma and not hasattr(hf.masking_utils, "build_attention_mask_from_topk"):
        pytest.skip(f"transformers {hf.__version__} makes a mask of the chosen keys only for its own implementations")
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "index_head_dim": 128, "index_topk": 4}
    sizes = {"head_dim": 256, "global_head_dim": 512} if is_gemma else sizes
    got, want = (states(small(tiny, architecture, name, **sizes)) for name in ("raddle", "eager"))
    assert error(got, want) < 1e-4
    assert stand_ins.attention == 6


def test_a_head_that_is_too_wide_for_gradients_is_trained_in_torch(transformers, tiny, stand_ins):
    model = small(tiny, "llama", "raddle", head_dim=528)
    with pytest.warns(rd.PerformanceWarning, match="gradients for heads of up to 512"):
        model(torch.ones(1, 5, dtype=torch.int64))[0].sum().backward()
    assert stand_ins.attention == 0
