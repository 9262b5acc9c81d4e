"""Prefill and decoding of a random Llama-shaped model, through Raddle and through torch's SDPA."""

import inspect
import statistics
import time

import torch
import transformers

from raddle.compat.transformers import enable

BATCH, PROMPT, STEPS, ROUNDS = 4, 8192, 16, 3
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def timed(function, *arguments, **options):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = function(*arguments, **options)
    torch.cuda.synchronize()
    return result, 1e3 * (time.perf_counter() - start)


@torch.no_grad()
def run(model, tokens, implementation):
    """Milliseconds for the prompt and for a step, and the last logits."""
    model.set_attn_implementation(implementation)
    result, prefill = timed(model, tokens[:, :-STEPS], use_cache=True, logits_to_keep=1)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    steps = []
    for t in range(-STEPS, 0):
        result, step = timed(model, tokens[:, t, None], use_cache=True, **{name: result[name]})
        steps.append(step)
    return prefill, statistics.median(steps), result.logits.float()


def compare_steps(model):
    """Prints the times of a prompt and of a decoding step."""
    tokens = torch.randint(model.config.vocab_size, (BATCH, PROMPT + STEPS * ROUNDS), device=model.device)
    runs = {"raddle": [], "sdpa": []}
    for lap in range(ROUNDS + 1):  # the first compiles, and each has lengths of its own, as real decoding does
        for name, results in runs.items():
            results.append(run(model, tokens[:, : PROMPT + STEPS * lap], name))
    for name, results in runs.items():
        prefill, step = (statistics.median(result[i] for result in results[1:]) for i in range(2))
        print(f"{name}: prefill {prefill:.1f} ms, a step {step:.2f} ms")
    ours, theirs = (results[-1][2] for results in runs.values())
    print(f"the logits differ by {(ours - theirs).norm() / theirs.norm():.1e}")


if __name__ == "__main__":
    enable()
    torch.set_default_dtype(torch.bfloat16)
    config = transformers.LlamaConfig(num_hidden_layers=8, max_position_embeddings=2 * PROMPT, **SIZES)
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).eval()
    compare_steps(model)
