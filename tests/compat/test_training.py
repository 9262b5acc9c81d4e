"""Small GPT-2, BERT and T5 models train on the real op, with their default configs' dropout."""

import copy

import pytest
import torch

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning", "ignore:.*gradient_checkpointing_enable")

VOCABULARY = 64
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 128, "n_head": 2, "n_layer": 2, "bos_token_id": 1, "eos_token_id": 1}),
    "bert": (
        "BertForMaskedLM",
        {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 256},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 128, "num_heads": 2, "num_layers": 2, "d_ff": 256, "decoder_start_token_id": 0},
    ),
}


def build(name, implementation, dropouts=None):
    """A model in training mode, whose weights are the same each time. Its dropouts are the defaults, unless given."""
    kind, sizes = MODELS[name]
    config = hf.AutoConfig.for_model(name, vocab_size=VOCABULARY, use_cache=False, **sizes)
    if dropouts is not None:
        config.update({key: dropouts for key in vars(config) if "dropout" in key or "pdrop" in key})
    torch.manual_seed(0)
    model = getattr(hf, kind)._from_config(copy.deepcopy(config), attn_implementation=implementation)
    assert model.config._attn_implementation == implementation
    return model.train()


def batch(name, size, length, seed, padding=0):
    """Rows that count up from a random token, with noise in a tenth of their places. The last may be padded."""
    chance, device = torch.Generator().manual_seed(seed), torch.get_default_device()
    with torch.device("cpu"):
        counting = torch.randint(VOCABULARY, (size, 1), generator=chance) + torch.arange(length)
        noise = torch.randint(VOCABULARY, (size, length), generator=chance)
        tokens = 2 + torch.where(torch.rand(size, length, generator=chance) < 0.1, noise, counting) % (VOCABULARY - 2)
        real = torch.ones(size, length, dtype=torch.bool)
        real[-1, length - padding :] = False
        labels = tokens.masked_fill(~real, -100)
        if name != "gpt2":  # these fill in hidden tokens
            tokens = tokens.masked_fill(torch.rand(size, length, generator=chance) < 0.3, 1)
    mask = real.long().to(device) if padding else None
    return {"input_ids": tokens.to(device), "attention_mask": mask, "labels": labels.to(device)}


def loss_of(model, inputs, dtype):
    with torch.autocast(model.device.type, dtype):
        return model(**inputs).loss


def gradients(model, name, seed=0):
    """Those of one step under this seed, by the names of the weights."""
    model.zero_grad()
    torch.manual_seed(seed)
    (64 * loss_of(model, batch(name, 2, 24, seed=0, padding=6), torch.float16)).backward()
    return {key: weight.grad.clone() for key, weight in model.named_parameters()}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(3)
def test_without_dropout_a_step_has_eagers_gradients(transformers, where, name):
    got, want = (gradients(build(name, implementation, dropouts=0.0), name) for implementation in ("raddle", "eager"))
    largest = max(x.norm() for x in want.values())
    for key, exact in want.items():  # some vanish, as that of the keys' bias does
        assert (got[key] - exact).norm() <= 0.05 * exact.norm() + 1e-5 * largest, key


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(3)
def test_with_dropout_a_step_repeats_under_a_seed_and_checkpointing(transformers, where, name):
    model = build(name, "raddle")
    for module in model.modules():  # so that only attention's is left, whose rate some layers keep in such a module
        if isinstance(module, torch.nn.Dropout):
            module.forward = lambda x: x
    first, again, other = (gradients(model, name, seed) for seed in (1, 1, 2))
    model.gradient_checkpointing_enable()
    for same in again, gradients(model, name, seed=1):
        torch.testing.assert_close(same, first, rtol=1e-3, atol=1e-4)  # torch sums an embedding's in any order
    assert max((other[key] - x).abs().max() for key, x in first.items()) > 0.01


def last_losses(name, implementation, batches, seed):
    """The mean loss of the last 50 steps of a run. The seed decides only what is dropped."""
    model = build(name, implementation).to(batches[0]["labels"].device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (len(batches) - step) / 100))
    torch.manual_seed(seed)
    losses = []
    for inputs in batches:
        loss = loss_of(model, inputs, torch.bfloat16)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        rates.step()  # a falling rate lets the runs settle
        losses.append(loss.detach())
    return torch.stack(losses[-50:]).mean().item()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.gpu
@pytest.mark.long
def test_training_ends_as_near_to_eager_as_another_seed_does(transformers, name):
    with torch.device("cuda"):
        batches = [batch(name, 64, 12, seed=step) for step in range(200)]
    eager = sorted(last_losses(name, "eager", batches, seed) for seed in range(3))
    ours = sorted(last_losses(name, "raddle", batches, seed) for seed in range(3, 6))
    spread = max(eager[2] - eager[0], 0.015 * eager[1])  # three runs may lie much closer than that by chance
    assert abs(ours[1] - eager[1]) <= spread, (ours, eager)
    assert ours[2] < 2  # guessing gives 4.1
