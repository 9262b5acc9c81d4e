"""Batches from `DataCollatorWithFlattening` give what their sequences give alone."""

import pytest
import torch
from support import error

import raddle as rd
from raddle.compat.transformers import _calling, disable

hf = pytest.importorskip("transformers")
CUTS = [9, 1, 2, 11]
FORMS = {
    "positions": {},
    "offsets": {"return_position_ids": False, "return_flash_attn_kwargs": True},
    "numbers": {"return_position_ids": False, "return_seq_idx": True},
    "all": {"return_flash_attn_kwargs": True, "return_seq_idx": True},
}


def small(tiny, architecture, implementation, **options):
    default = hf.AutoConfig.for_model(architecture)
    config = type(default)(**tiny.shrunk(default) | options)
    return tiny.build(hf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, implementation)


def flattened(form):
    """Returns the sequences, and the batch that packs them."""
    pieces = torch.randint(3, 64, (1, sum(CUTS))).split(CUTS, 1)
    batch = hf.DataCollatorWithFlattening(**FORMS[form])([{"input_ids": piece[0]} for piece in pieces])
    return pieces, batch


def alone(model, pieces):
    return torch.cat([model(piece).logits for piece in pieces], 1).float().cpu()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("architecture", "implementation"),
    [("mistral", "raddle"), ("qwen3_5_moe_text", "raddle"), ("kimi_linear", "raddle"), ("qwen3_next", "sdpa")],
)
@torch.no_grad()
def test_every_form_of_boundaries(transformers, tiny, stand_ins, monkeypatch, architecture, implementation, form):
    monkeypatch.setattr(_calling, "is_served", lambda device, simulate: True)  # as on a GPU, where "sdpa" is served too
    pieces, batch = flattened(form)
    want, model = alone(small(tiny, architecture, "eager"), pieces), small(tiny, architecture, implementation)
    for use_cache in None, False:
        assert error(model(**batch, use_cache=use_cache).logits, want) < 1e-4
    assert bool(stand_ins.attention) == (implementation == "raddle")


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize("architecture", ["qwen3_5_text", "kimi_linear"])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.sampled(4)
@torch.no_grad()
def test_on_the_real_ops(transformers, tiny, where, architecture, rows):
    """One row goes to the op as offsets, and more as gates that forget."""
    dense = {"mlp_layer_types": ["dense"] * 2} if architecture == "kimi_linear" else {}
    model, (pieces, batch) = small(tiny, architecture, "raddle", **dense).half(), flattened("positions")
    got = model(**{name: x.expand(rows, -1) for name, x in batch.items()}).logits[-1:].float().cpu()
    assert error(got, alone(model, pieces)) < 0.02


@torch.no_grad()
def test_only_the_first_delta_layer_reads_the_boundaries(transformers, tiny, stand_ins, monkeypatch):
    reads, nonzero = [], torch.Tensor.nonzero
    monkeypatch.setattr(torch.Tensor, "nonzero", lambda x: reads.append(x.shape) or nonzero(x))
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    small(tiny, "qwen3_5_text", "raddle", layer_types=kinds, num_hidden_layers=4)(**flattened("positions")[1])
    assert len(reads) == 2  # the other is for attention


def test_gradients_when_layers_are_recomputed(transformers, tiny, stand_ins):
    pieces, batch = flattened("positions")
    ours, eager = (small(tiny, "qwen3_5_text", name).train() for name in ("raddle", "eager"))
    ours.gradient_checkpointing_enable()
    ours(**batch).logits.square().sum().backward()
    alone(eager, pieces).square().sum().backward()
    for got, want in zip(ours.parameters(), eager.parameters()):
        assert error(got.grad, want.grad) < 1e-3


@pytest.mark.parametrize(
    ("architecture", "is_packed", "use_cache"),
    [("qwen3_5_text", True, True), ("qwen3_5_text", False, True), ("kimi_linear", True, False)],
)
@pytest.mark.sampled(3)
def test_training_convolves_with_the_op(transformers, tiny, stand_ins, monkeypatch, architecture, is_packed, use_cache):
    calls, op = [], rd.ops.causal_conv
    monkeypatch.setattr(rd.ops, "causal_conv", lambda *given, **options: calls.append(0) or op(*given, **options))
    pieces, batch = flattened("positions")
    if not is_packed:
        pieces, batch = [batch["input_ids"]], {"input_ids": batch["input_ids"]}
    ours, eager = (small(tiny, architecture, name).train() for name in ("raddle", "eager"))
    rows = {name: x.expand(2, -1) for name, x in batch.items()}
    ours(**rows, use_cache=use_cache).logits.square().sum().backward()
    assert calls
    alone(eager, pieces).square().sum().backward()
    for got, want in zip(ours.parameters(), eager.parameters()):
        assert error(got.grad, 2 * want.grad) < 1e-3


@torch.no_grad()
def test_tokens_after_the_last_offset_are_padding(transformers, tiny, stand_ins):
    model, (pieces, batch) = small(tiny, "qwen3_5_text", "raddle"), flattened("offsets")
    ends = batch["cu_seq_lens_q"][:-1]
    got = model(batch["input_ids"], cu_seq_lens_q=ends, cu_seq_lens_k=ends).logits
    assert error(got[:, : ends[-1]], alone(model, pieces[:-1])) < 1e-4


@pytest.mark.parametrize(
    ("positions", "mask"), [([0, 1, 2, 0, 0, 3, 4], [1, 1, 1, 0, 0, 1, 1]), ([0, 1, 2, 7, 8, 9, 10], None)]
)
@torch.no_grad()
def test_positions_with_padding_or_gaps_are_no_boundaries(transformers, tiny, stand_ins, positions, mask):
    inputs = {"input_ids": torch.randint(3, 64, (1, 7)), "position_ids": torch.tensor([positions])}
    inputs["attention_mask"] = None if mask is None else torch.tensor([mask])
    assert error(*(small(tiny, "llama", name)(**inputs).logits for name in ("raddle", "eager"))) < 1e-5


@pytest.mark.parametrize("ends", [[0, 4, 7, 10], [0, 6, 9, 12], [0, 4, 10]])
@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_offsets_of_a_padded_batch(transformers, tiny, stand_ins, ends, side):
    """They may count the real tokens or all of them."""
    model, tokens = small(tiny, "qwen3_5_text", "raddle"), torch.randint(3, 64, (2, 6))
    real = torch.ones(2, 6, dtype=torch.bool)
    real[0, slice(0, 2) if side == "left" else slice(4, 6)] = False
    got = model(tokens, real.long(), None, cu_seq_lens_q=torch.tensor(ends)).logits[real]
    assert error(got[None], alone(model, tokens[real][None].split([4, 3, 3] if len(ends) == 4 else [4, 6], 1))) < 1e-4
    with pytest.raises(NotImplementedError, match="must end at the count of real tokens, or of all tokens"):
        model(tokens, real.long(), cu_seq_lens_q=torch.tensor([0, 4, 8]))


@pytest.mark.parametrize("architecture", ["gpt2", "opt", "bert", "roberta"])
@torch.no_grad()
def test_absolute_positions_restart_at_the_boundaries(transformers, tiny, stand_ins, architecture):
    model = small(tiny, architecture, "raddle")
    for form in "offsets", "numbers":
        pieces, batch = flattened(form)
        assert error(model(**batch).logits, alone(model, pieces)) < 1e-4


def test_absolute_positions_that_cannot_be_given_are_refused(transformers, tiny, stand_ins):
    with pytest.raises(NotImplementedError, match="it takes no position_ids for its embed_positions"):
        small(tiny, "bart", "raddle")(**flattened("offsets")[1])


@pytest.mark.parametrize("padding", [[0, 0], [1, 1], [-1, -1]])
@torch.no_grad()
def test_positions_that_end_in_padding(transformers, tiny, stand_ins, padding):
    model, tokens = small(tiny, "qwen3_5_text", "raddle"), torch.randint(3, 64, (1, 8))
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, *padding]])
    got = model(tokens, position_ids=positions, use_cache=False).logits
    assert error(got[:, :6], alone(model, tokens[:, :6].split(3, 1))) < 1e-4
    if padding != [0, 0]:
        with pytest.raises(NotImplementedError, match="start again, but are not those of packed sequences"):
            model(tokens, position_ids=positions, use_cache=True)


@pytest.mark.parametrize("positions", [[0, 0, 0, 0, 0, 0], [0, 0, 1, 2, 3, 4], [0, 1, 2, 1, 2, 3]])
@torch.no_grad()
def test_doubtful_positions_agree_with_eager(transformers, tiny, stand_ins, positions):
    ours, eager = (small(tiny, "llama", name) for name in ("raddle", "eager"))
    inputs = {"input_ids": torch.randint(3, 64, (1, 6)), "position_ids": torch.tensor([positions])}
    with pytest.warns(UserWarning, match="taken for one sequence"):
        assert error(ours(**inputs).logits, eager(**inputs).logits) < 1e-5
    for more in {"use_cache": False}, {"attention_mask": torch.ones(1, 6)}:
        assert error(ours(**inputs, **more).logits, eager(**inputs, **more).logits) < 1e-5


@pytest.mark.parametrize("cuts", [[1, 5], [1, 1, 1]])
@torch.no_grad()
def test_a_collated_batch_that_begins_with_single_tokens(transformers, tiny, stand_ins, cuts):
    model, pieces = small(tiny, "qwen3_5_text", "raddle"), torch.randint(3, 64, (1, sum(cuts))).split(cuts, 1)
    batch = hf.DataCollatorWithFlattening()([{"input_ids": piece[0]} for piece in pieces])
    assert error(model(**batch).logits, alone(model, pieces)) < 1e-4
    assert error(model(**batch | {"labels": None}, use_cache=False).logits, alone(model, pieces)) < 1e-4


@torch.no_grad()
def test_a_model_that_is_not_served_is_left_as_it_was(transformers, tiny):
    model, (_, batch) = small(tiny, "qwen3_5_text", "sdpa"), flattened("positions")
    enabled = model(**batch).logits
    disable()
    assert torch.equal(enabled, model(**batch).logits)


@torch.no_grad()
def test_a_subclass_that_takes_no_other_keywords(transformers, tiny, stand_ins):
    class Narrow(hf.Qwen3_5TextModel):
        def forward(self, input_ids, position_ids=None):
            return super().forward(input_ids=input_ids, position_ids=position_ids)

    config, (pieces, batch) = small(tiny, "qwen3_5_text", "eager").config, flattened("positions")
    ours, eager = (tiny.build(Narrow, config, name) for name in ("raddle", "eager"))
    assert error(ours(pieces[0])[0], eager(pieces[0])[0]) < 1e-4
    with pytest.raises(NotImplementedError, match=r"does not hand \*\*kwargs to its layers"):
        ours(batch["input_ids"], batch["position_ids"])


def test_a_model_with_no_config_is_left_alone(transformers):
    class Bare(hf.PreTrainedModel):
        def __init__(self):
            torch.nn.Module.__init__(self)

        def forward(self, x):
            return x + 1

    assert Bare()(1) == 2


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize("second", [[0, 1, 2, 3], [0, 1, 0, 1]])
def test_gradients_of_each_sample_with_its_own_positions(transformers, tiny, second):
    model = small(tiny, "llama", "raddle", num_hidden_layers=1).half()
    tokens, positions = torch.randint(3, 64, (2, 1, 4)), torch.tensor([[[0, 1, 2, 3]], [second]])

    @torch.func.grad
    def gradient(weight, tokens, positions):
        results = torch.func.functional_call(model, {"lm_head.weight": weight}, tokens, {"position_ids": positions})
        return results.logits.float().square().sum()

    weight = model.lm_head.weight
    got = torch.vmap(gradient, (None, 0, 0))(weight, tokens, positions)[1]
    assert error(got.detach(), gradient(weight, tokens[1], positions[1]).detach()) < 0.01


@pytest.mark.parametrize("form", ["offsets", "numbers"])
def test_an_attention_layer_that_gets_boundaries_and_no_mask(transformers, stand_ins, form):
    q, (_, batch) = torch.randn(1, 2, sum(CUTS), 16), flattened(form)
    out, _ = hf.AttentionInterface()["raddle"](None, q, q, q, None, **batch)
    want = [torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True) for x in q.split(CUTS, 2)]
    assert error(out, torch.cat(want, 2).transpose(1, 2)) < 1e-5


@torch.no_grad()
def test_what_cannot_be_kept_apart_is_refused(transformers, tiny, stand_ins):
    model, (_, batch) = small(tiny, "llama", "raddle"), flattened("offsets")
    tokens, ends = batch["input_ids"], batch["cu_seq_lens_q"]
    with pytest.raises(ValueError, match="cu_seq_lens_q must rise from 0 to at most the 23 tokens"):
        model(tokens, cu_seq_lens_q=2 * ends)
    with pytest.raises(ValueError, match="seq_idx must have the tokens' shape"):
        model(tokens, seq_idx=ends)
    cache = {tiny.cache_name(model): hf.DynamicCache(config=model.config)}
    model(tokens, **cache)
    with pytest.raises(NotImplementedError, match="packed sequences after cached tokens"):
        model(**batch, **cache)
    with pytest.raises(NotImplementedError, match="packed sequences under chunked attention"):
        small(tiny, "llama4_text", "raddle", moe_layers=[], no_rope_layers=[1, 1])(**batch)


@pytest.mark.parametrize(
    ("architecture", "layer"), [("lfm2", "Conv"), ("minimax", "LightningAttention"), ("bamba", "Mixer")]
)
@torch.no_grad()
def test_a_layer_that_knows_no_boundaries_is_named(transformers, tiny, stand_ins, architecture, layer):
    model, (pieces, batch) = small(tiny, architecture, "raddle"), flattened("positions")
    with pytest.raises(NotImplementedError, match=f"cannot keep packed sequences apart, since its .*{layer}"):
        model(**batch)
    assert error(alone(model, pieces[:1]), alone(small(tiny, architecture, "eager"), pieces[:1])) < 1e-4


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize("architecture", ["roberta", "qwen3_5_text"])
@torch.no_grad()
def test_a_compiled_model_finds_the_boundaries(transformers, tiny, architecture):
    model = small(tiny, architecture, "raddle").half()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for form in "positions", "offsets":
        batch = flattened(form)[1]
        if form == "offsets":
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        assert error(compiled(**batch).logits, model(**batch).logits) < 0.01


@pytest.mark.long
@torch.no_grad()
def test_a_compiled_model_refuses_too(transformers, tiny):
    model, (_, batch) = small(tiny, "lfm2", "raddle").half(), flattened("positions")
    compiled, tokens = torch.compile(model, fullgraph=True, backend="eager"), batch["input_ids"]
    unpacked = {"position_ids": torch.arange(tokens.shape[1])[None], "use_cache": False}
    assert error(compiled(tokens, **unpacked).logits, model(tokens, **unpacked).logits) < 0.005
    with pytest.raises(RuntimeError, match="cannot keep packed sequences apart"):
        compiled(tokens, position_ids=batch["position_ids"], use_cache=False)
