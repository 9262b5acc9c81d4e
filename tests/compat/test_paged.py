"""`generate_batch`, which is continuous batching on a paged cache, gives the logits of SDPA."""

import pytest
import torch
from support import error

from raddle.compat.transformers import _paged

hf = pytest.importorskip("transformers")
if not _paged.is_supported():
    pytest.skip(f"transformers {hf.__version__} has an older design of continuous batching", allow_module_level=True)
PROMPTS, NEW_TOKENS = (5, 37, 15, 1, 20), 4
# Prompts are cut into chunks, requests wait their turn, and some decode across the end of a page.
BATCHING = {"page_size": 16, "num_blocks": 32, "max_batch_tokens": 24, "max_requests_per_batch": 4}


def small(tiny, architecture, implementation, **options):
    default = hf.AutoConfig.for_model(architecture)
    config = type(default)(**tiny.shrunk(default) | options)
    return tiny.build(hf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, implementation)


def generate(model, prompts, **batching):
    """Returns the results in the order of the prompts."""
    config = hf.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    batching = hf.ContinuousBatchingConfig(**BATCHING | {"return_logprobs": True} | batching)
    with torch.device("cpu"):  # as transformers expects, wherever the model is
        results = model.generate_batch(prompts, config, continuous_batching_config=batching, progress_bar=False)
    return list(results.values())


def some_prompts():
    return [torch.randint(3, 64, (length,)).tolist() for length in PROMPTS]


@torch.no_grad()
def logits_alone(model, results):
    """Returns the logits of each new token, from a model that is given one whole request at a time."""
    rows = [torch.tensor([x.prompt_ids + x.generated_tokens[:-1]], device=model.device) for x in results]
    return torch.cat([model(row).logits[0, -NEW_TOKENS:] for row in rows]).float().cpu()


def gap(results, logits):
    """Returns how far the log-probabilities of the tokens that were chosen are from the best of these logits."""
    assert [len(x.generated_tokens) for x in results] == [NEW_TOKENS] * len(PROMPTS), [x.error for x in results]
    found = torch.tensor([x.logprobs for x in results], device="cpu").flatten()
    return (found - logits.log_softmax(1).amax(1)).abs().max()


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss", "mistral", "deepseek_v3", "gemma4_text"])
@pytest.mark.sampled(6)
def test_each_request_gets_what_it_gets_alone(transformers, tiny, stand_ins, architecture):
    model = small(tiny, architecture, "raddle")
    results = generate(model, some_prompts())
    assert gap(results, logits_alone(small(tiny, architecture, "eager"), results)) < 1e-4
    assert model.config._attn_implementation == "raddle"
    steps = [x for x in stand_ins.options if x.get("check") is False]
    assert any("offsets" in x for x in steps) and any("pages" in x for x in steps) == (architecture == "llama")
    assert not any(x.get("mask") is not None or x.get("bias") is not None for x in stand_ins.options)


@pytest.mark.long
def test_steps_that_are_padded_for_a_graph(transformers, tiny, monkeypatch):
    """Three requests are padded to four rows, of which the last must write no page."""
    runner = hf.generation.continuous_batching.model_runner.ModelRunner
    monkeypatch.setattr(runner, "pad_inputs", property(lambda self: True, lambda self, x: None), raising=False)
    model = small(tiny, "llama", "raddle").half()
    results = generate(model, some_prompts(), q_padding_interval_size=8, kv_padding_interval_size=64)
    assert gap(results, logits_alone(small(tiny, "llama", "eager"), results)) < 0.02


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.long
def test_the_real_op_with_the_default_settings(transformers, tiny, where, architecture):
    """On a GPU, the steps are then CUDA graphs, and overlap."""
    results = generate(small(tiny, architecture, "raddle").half(), some_prompts())
    assert gap(results, logits_alone(small(tiny, architecture, "eager"), results)) < 0.02


@pytest.mark.long
def test_the_logits_are_those_of_sdpa_within_bfloat16_error(transformers, tiny, where, monkeypatch):
    """Both generate the same tokens, since those are forced. Each is compared with float32."""
    prompts = some_prompts()[:3]

    def logits(implementation, dtype):
        model, found = small(tiny, "llama", implementation).to(dtype), {}

        def note_and_force(module, arguments, keywords, results):
            if "logits_indices" not in keywords:
                return
            for row, place in enumerate(keywords["logits_indices"].tolist()):
                token = keywords["input_ids"][0, place].item(), keywords["position_ids"][0, place].item()
                found[token] = results.logits[0, row].float().cpu().clone()
                results.logits[0, row, (token[0] + 1) % 64] = 1000

        model.register_forward_hook(note_and_force, with_kwargs=True)
        results = generate(model, prompts, use_cuda_graph=False, auto_switch_to_flash=False)
        rows = [x.prompt_ids + x.generated_tokens[:-1] for x in results]
        return torch.stack([found[row[i], i] for row in rows for i in range(len(row) - NEW_TOKENS, len(row))])

    sdpa, exact = logits("sdpa", torch.bfloat16), logits("sdpa", torch.float32)
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")  # so that it cannot stand in for ours
    ours = logits("raddle", torch.bfloat16)
    assert error(ours, sdpa) < 0.02
    assert error(ours, exact) < 1.5 * error(sdpa, exact)


def test_small_pages(transformers, tiny, stand_ins):
    results = generate(small(tiny, "llama", "raddle"), some_prompts(), page_size=8)
    assert gap(results, logits_alone(small(tiny, "llama", "eager"), results)) < 1e-4


def test_a_model_that_needs_dense_masks_is_refused(transformers, tiny):
    with pytest.raises(NotImplementedError, match="whose layers need dense masks"):
        generate(small(tiny, "llama", "raddle_additive"), some_prompts())


def test_a_head_that_is_too_large_is_refused(transformers, tiny, stand_ins):
    with pytest.warns(match="a size of up to 576"):  # from a trial call, with which transformers sizes the cache
        results = generate(small(tiny, "llama", "raddle", head_dim=592), some_prompts())
    assert all("heads have a size of up to 576" in x.error for x in results) and results


def test_a_layer_that_keeps_the_boundaries_from_its_attention_is_refused(transformers, tiny, stand_ins, monkeypatch):
    model, attend = small(tiny, "llama", "raddle"), hf.AttentionInterface()["raddle"]
    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "raddle", lambda *given, **keywords: attend(*given))
    results = generate(model, [[3, 4, 5], [6, 7]])
    assert all("hand **kwargs to the attention function" in x.error for x in results) and results
