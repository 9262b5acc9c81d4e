"""The suites for servers at tiny sizes in the simulator: each case and its peer must do the same work."""

import contextlib
import importlib.machinery
import itertools
import sys
import types

import pytest
import torch
from rich.console import Console

import raddle as rd
from raddle.cli import bench, measuring
from raddle.cli.suites import attention, cold, delta, models, products, sizes
from raddle.cli.suites.attention import Heads, Shape

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
HEADS = Heads(4, 2, 64)
TINY = {
    bench: {"KEY_HEADS": 1, "VALUE_HEADS": 2, "HEAD_SIZE": 16, "TOKENS": 128, "CHANNELS": 64},
    cold: {"ROTATED_BYTES": 1 << 17},
    products: {"SHAPES": [(130, 72, 64)]},
    attention: {
        "PREFILL": Shape(1, 40, 128, HEADS),
        "MIXED": [(Shape(3, 1, 64, HEADS), Shape(1, 20, 128, HEADS))],
        "ROOMY": Shape(2, 1, 128, HEADS),
        "CAPACITY": 512,
        "SMALL_DECODES": [Shape(1, 1, 100, HEADS)],
        "IMAGES": [Shape(2, 17, 17, Heads(2, 2, 72))],
        "FEW_QUERIES": Shape(1, 20, 200, HEADS),
        "LATENT": [Shape(2, 1, 128, Heads(16, 1, 96))],
        "LATENT_VALUES": 64,
        "FLASH4_SHAPES": [(64, 128)],
    },
    delta: {"PACKINGS": [[(1, 5), (2, 3)]]},
    models: {
        "STATIC_CACHE": Shape(2, 1, 256, HEADS),
        "USED": 70,
        "PACKED": Shape(1, 100, 100, HEADS),
        "DOCUMENTS": 3,
        "LLAMA": {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 64, "vocab_size": 64}
        | {"num_attention_heads": 2, "num_key_value_heads": 1},
        "BATCHING": models.BATCHING | {"page_size": 16, "num_blocks": 32, "max_batch_tokens": 32},
        "REQUESTS": 2,
        "PROMPT_LENGTHS": range(5, 20),
        "NEW_TOKENS": 3,
        "ROUNDS": 1,
    },
    sizes: {"LENGTHS": range(34, 48), "WARMING": 1, "TIMED": 1, "WIDTH": 64, "DIM": 16},
}


@pytest.fixture
def measure(monkeypatch, where):
    """Gives the rows of a suite. On a GPU they are really timed, in real graphs."""
    for module, constants in TINY.items():
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)
    if where == "cpu":
        monkeypatch.setattr(bench, "normal", lambda *shape: torch.randn(shape).bfloat16())
        monkeypatch.setattr(attention, "sdpa_kernel", lambda backend: contextlib.nullcontext())
        monkeypatch.setattr(measuring, "race", lambda calls: dict.fromkeys(calls, 1.0))
        monkeypatch.setattr(measuring, "_graphed", lambda call, count: call)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return lambda suite: measuring.measure(suite)["cases"]


def install(monkeypatch, module, **functions):
    """Puts a stand-in for a peer's module in its place. With no functions, the peer counts as not installed."""
    for name in itertools.accumulate(module.split("."), "{}.{}".format):
        stand_in = types.ModuleType(name)
        vars(stand_in).update(functions, __spec__=importlib.machinery.ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, stand_in if functions else None)


def shown(rows):
    console = Console(width=200, markup=False)
    with console.capture() as capture:
        console.print(measuring.as_table("suite", {"cases": rows}))
    return capture.get()


@pytest.mark.parametrize(("suite", "count"), [("middling", 2), ("caches", 3), ("encoders", 2), ("layers", 2)])
@pytest.mark.sampled(4)
def test_each_case_agrees_with_its_peer(measure, suite, count):
    assert [row.get("agrees", row) for row in measure(suite)] == [True] * count


@pytest.mark.long
def test_pages_hold_the_keys_that_the_peer_has_unpaged(measure):
    *beside_cudnn, of_one = measure("prefill")
    assert [row.get("agrees", row) for row in beside_cudnn] == [True] * 3
    assert of_one.get("agrees") or "page" in of_one["refused"]


@pytest.mark.long
def test_latent_decoding_has_a_rate_and_a_bound(measure):
    rate, bound = measure("latent")
    assert rate["agrees"] and bound["peer"] == "copy" and "speedup" in bound
    assert rate["raddle_tflops"] * rate["raddle_ms"] * 1e9 == pytest.approx(2 * 2 * 16 * 128 * (96 + 64))
    assert "TFLOP/s" in shown([rate, bound])


@pytest.mark.long
def test_flash_attention_4_is_a_peer_if_it_is_installed(measure, monkeypatch):
    def flash_attn_func(q, k, v, causal):
        by_head = [x.transpose(1, 2) for x in (q, k, v)]
        return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2), None

    install(monkeypatch, "flash_attn.cute", flash_attn_func=flash_attn_func)
    for suite, rows in ("flash4", 2), ("flash4_backward", 4):
        assert [(row["peer"], row["agrees"]) for row in measure(suite)] == [("FlashAttention-4", True)] * rows
    install(monkeypatch, "flash_attn.cute")
    assert "FlashAttention-4 is not installed" in shown(measure("flash4"))


def test_the_packed_delta_rule_prefers_flashinfer_to_fla(measure, monkeypatch):
    def fla(*, q, k, v, g, beta, cu_seqlens, output_final_state):
        return rd.ops.gated_delta_rule(q, k, v, g, beta, offsets=cu_seqlens)

    def flashinfer(*, q, k, v, g, beta, cu_seqlens, output_final_state):
        batched = [x[None] for x in (q, k, v, g.log(), beta)]
        out, states = rd.ops.gated_delta_rule(*batched, offsets=cu_seqlens)
        return out[0], states.transpose(2, 3).contiguous()

    install(monkeypatch, "fla.ops.gated_delta_rule", chunk_gated_delta_rule=fla)
    for peer, functions in ("FLA", {}), ("FlashInfer", {"chunk_gated_delta_rule": flashinfer}):
        install(monkeypatch, "flashinfer.gdn_prefill", **functions)
        assert [(row["peer"], row["agrees"]) for row in measure("packed_delta")] == [(peer, True)]


@pytest.mark.long
def test_generation_gives_tokens_a_second(measure):
    with torch.device("cpu"):  # as in the command, wherever the model is
        (row,) = measure("generate")
    for side in "raddle", "peer":
        assert row[f"{side}_tokens_a_second"] * row[f"{side}_ms"] == pytest.approx(2 * 3 * 1e3)
    assert "tokens/s" in shown([row])


@pytest.mark.parametrize("suite", ["layers", "generate"])
def test_a_suite_that_lacks_transformers_says_so(measure, monkeypatch, suite):
    install(monkeypatch, "transformers")
    assert ["transformers" in row["refused"] for row in measure(suite)] == [True]


def test_every_op_gets_a_new_size_in_each_call_and_checks_nothing(measure, monkeypatch):
    seen = {name: [] for name in rd.ops.__all__}

    def note(name, *arrays, **options):
        assert name == "matmul" or options["check"] is False
        seen[name].append((*(x.shape for x in arrays), *options))

    for name in seen:
        monkeypatch.setattr(rd.ops, name, lambda *arrays, name=name, **options: note(name, *arrays, **options))
    rows = measure("new_sizes")
    calls = [call for of_op in seen.values() for call in of_op]
    assert all(seen.values())
    assert len(set(calls)) == len(calls) == 3 * len(rows)


@pytest.mark.long
def test_the_ops_take_the_calls_with_new_sizes(measure):
    assert [row for row in measure("new_sizes") if "speedup" not in row] == []


def test_copies_are_equal_and_take_whole_turns(monkeypatch):
    monkeypatch.setattr(cold, "ROTATED_BYTES", 3 * 16)
    x = torch.arange(4.0)
    case = cold.cold_case("same", cold.Cold(lambda x: x, x), "peer", cold.Cold(lambda x: x, x.double()))
    given = [case.ours() for _ in range(case.graph_calls)]
    addresses = [each.data_ptr() for each in given]
    assert len(set(addresses)) == 3 and addresses == addresses[:3] * 4
    assert all(torch.equal(each, x) for each in given)


def test_a_case_that_raddle_refuses_does_not_end_its_suite(measure, monkeypatch):
    x = bench.normal(8, 16)
    cases = [bench.Case(name, lambda b=b: rd.ops.matmul(x, b), "peer", None) for name, b in [("bad", x), ("good", x.T)]]
    monkeypatch.setattr(measuring, "SUITES", {"two": lambda: cases})
    bad, good = rows = measure("two")
    assert bad.keys() == {"case", "peer", "refused"} and "raddle_ms" in good
    assert "refused: a and b must have shapes" in shown(rows)
