"""The suites at tiny sizes in the simulator, with stand-ins for the timer and the peers."""

import contextlib
import importlib.machinery
import json
import sys
import types

import pytest
import torch
from support import ROOT
from typer.testing import CliRunner

import raddle as rd
from raddle.cli import bench, measuring
from raddle.cli import commands as cli

MODULES = "flash_qla", "fla", "fla.ops.kda", "fla.ops.gated_delta_rule"


@pytest.fixture
def run(monkeypatch, tmp_path):
    stand_ins = {
        "DELTA_SHAPES": [(2, 3)],
        "KEY_HEADS": 1,
        "VALUE_HEADS": 1,
        "HEAD_SIZE": 16,
        "THIN_SIZE": 32,
        "ATTENTION_SHAPES": [(128, 128)],
        "TOKENS": 256,
        "CHANNELS": 256,
        "VARIANT_LENGTH": 256,
        "WINDOW": 40,
        "DOCUMENT": 60,
        "CACHE_SHAPE": (2, 256, 1, 32),
        "normal": lambda *shape: torch.randn(shape).bfloat16(),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(bench, name, value)
    stand_ins = {
        "race": lambda calls: {name: {"raddle": 1.0, "peer": 2.0}[name] for name in calls},
        "environment": lambda: dict.fromkeys(["gpu", "torch", "cudnn"]),
        "_graphed": lambda call, count: call,
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(measuring, name, value)
    monkeypatch.setattr(cli, "device", lambda number: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def invoke(*suites, peer):
        for name in MODULES:
            module = types.ModuleType(name)
            module.__spec__ = importlib.machinery.ModuleSpec(name, None)
            module.chunk_gated_delta_rule = module.chunk_kda = module.fused_recurrent_gated_delta_rule = peer
            monkeypatch.setitem(sys.modules, name, peer and module)
        words = ["bench", *suites, "--json", str(tmp_path / "out.json")]
        result = CliRunner().invoke(cli.app, words, env={"COLUMNS": "200"}, catch_exceptions=False)
        return result, json.loads((tmp_path / "out.json").read_text())["suites"]

    return invoke


def right(*, q, k, v, g, beta, initial_state=None, output_final_state, use_qk_l2norm_in_kernel):
    return rd.ops.gated_delta_rule(q, k, v, g, beta, initial_state, normalize_qk=use_qk_l2norm_in_kernel)


def test_the_command_offers_every_suite():
    assert list(cli.Suite) == list(measuring.SUITES)


def test_rows_give_the_peers_time_over_ours(run):
    result, suites = run("delta", "kda", "decode", peer=right)
    assert result.exit_code == 0, result.output
    rows = [row for suite in suites.values() for row in suite["cases"]]
    assert {row["speedup"] for row in rows} == {2}
    assert all(row["agrees"] for row in rows if row["peer"] != "copy")
    assert [row["raddle_ms"] for row in suites["decode"]["cases"]] == [0.02, 1, 0.02, 1]  # a graph holds 50 calls


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.long
def test_the_peers_of_the_variants_do_the_same_work(run, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    result, suites = run("thin", "variants", "serving", peer=None)
    assert result.exit_code == 0, result.output
    assert [sum(row.get("agrees", 0) for row in suite["cases"]) for suite in suites.values()] == [8, 4, 1]


@pytest.mark.long
def test_the_peers_of_the_products_do_the_same_work(run, monkeypatch):
    def scaled_mm(a, b, a_scale, b_scale, out_dtype):
        """It asks for the layouts that torch's does on a GPU."""
        assert a.stride(1) == b.stride(0) == 1
        if a_scale.ndim:
            assert a_scale.stride(0) == b_scale.stride(0) == 1
            a_scale = a_scale.repeat_interleave(128, 1)
            b_scale = b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return ((a.float() * a_scale) @ (b.float() * b_scale)).to(out_dtype)

    monkeypatch.setattr(bench, "PRODUCT_SIZE", 32)
    monkeypatch.setattr(bench, "BLOCK_SCALED_SHAPE", (16, 256, 384))
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    result, suites = run("products", peer=None)
    assert result.exit_code == 0, result.output
    assert [row["agrees"] for row in suites["products"]["cases"]] == [True] * 7
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.long
def test_the_backward_suites_compare_every_gradient(run, monkeypatch):
    monkeypatch.setattr(bench, "BACKWARD_SHAPES", [(64, 128, 2)])
    monkeypatch.setattr(bench, "FEW_KEY_HEADS_SHAPES", [(1, 70)])
    monkeypatch.setattr(bench, "FEW_KEY_HEADS", (2, 1))
    monkeypatch.setattr(bench, "DELTA_BACKWARD_SHAPES", bench.DELTA_SHAPES[:1])
    monkeypatch.setattr(bench, "sdpa_kernel", lambda backend: contextlib.nullcontext())
    result, suites = run("backward", "delta_backward", peer=right)
    assert result.exit_code == 0, result.output
    assert [[row["agrees"] for row in suite["cases"]] for suite in suites.values()] == [[True] * 3, [True] * 2]


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.long
def test_the_dropout_suite_times_both_passes_of_both_sides(run, monkeypatch):
    monkeypatch.setattr(bench, "DROPOUT_SHAPES", [(64, 128)])
    monkeypatch.setattr(bench, "sdpa_kernel", lambda backend: contextlib.nullcontext())
    result, suites = run("dropout", peer=None)
    assert result.exit_code == 0, result.output
    assert [("speedup" in row, "agrees" in row) for row in suites["dropout"]["cases"]] == [(True, False)] * 2


def test_a_row_without_its_peer_says_so_and_gives_our_time(run):
    result, suites = run("kda", "decode", peer=None)
    assert result.exit_code == 0, result.output
    assert "FLA is not installed" in result.output
    assert suites["kda"] == {"cases": [{"case": "2 x 3", "peer": "FLA", "raddle_ms": 1}]}
    assert [row["peer"] for row in suites["decode"]["cases"] if "speedup" in row] == ["copy"]


def test_a_peer_that_fails_on_this_gpu_is_skipped_with_its_reason(run, monkeypatch):
    def refusing(*arguments, **options):
        raise RuntimeError("needs compute capability 9.0\nand more")

    monkeypatch.setattr(bench, "MATMUL_SHAPES", [(8, 8, 8)])
    monkeypatch.setattr(torch, "matmul", refusing)
    result, suites = run("matmul", "kda", peer=refusing)
    assert result.exit_code == 0, result.output
    assert "cuBLAS is skipped: needs compute capability 9.0" in result.output
    row = {"case": "2 x 3", "peer": "FLA", "skipped": "needs compute capability 9.0", "raddle_ms": 1}
    assert suites["kda"] == {"cases": [row]}


def test_a_peer_whose_forward_pass_fails_is_skipped_backwards_too(run):
    x = torch.ones(2, requires_grad=True)
    case = bench.differentiated(bench.Case("doubling", lambda: 2 * x, "peer", lambda: 1 / 0), [x])
    assert (case.theirs, case.failure) == (None, "division by zero")


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_final_state_that_differs_fails_the_command(run, factor):
    def wrong(**arguments):
        out, state = right(**arguments)
        return out, state * factor

    result, _ = run("kda", peer=wrong)
    assert result.exit_code == 1
    assert "differ from the peer's by more than 2% in kda 2 x 3" in result.output


def test_version_1_of_the_json_is_shown_and_still_written(run, monkeypatch, tmp_path):
    stored = json.loads((ROOT / "tests" / "stored" / "bench.json").read_text())
    assert [measuring.as_table(*suite).row_count for suite in stored["suites"].items()] == [2, 1]  # one has a mean
    monkeypatch.setattr(bench, "MATMUL_SHAPES", [(8, 8, 8)])
    run("matmul", "kda", peer=None)
    assert outline(json.loads((tmp_path / "out.json").read_text())) == outline(stored)


def outline(x):
    if isinstance(x, dict):
        return {key: item if key == "version" else outline(item) for key, item in x.items()}
    return [*map(outline, x)] if isinstance(x, list) else None


def test_results_that_cannot_be_saved_are_printed(run, monkeypatch):
    monkeypatch.setattr(measuring, "SUITES", {"kda": lambda: [bench.Case("tiny", print, "FLA", None)]})
    result = CliRunner().invoke(cli.app, ["bench", "kda", "--json", "/dev/full"])
    assert result.exit_code == 1
    assert '"raddle_ms": 1.0' in result.output
    assert "No space left on device: '/dev/full'" in result.output


@pytest.mark.gpu
def test_decode_runs_in_and_out_of_a_graph():
    rows = measuring.measure("decode")["cases"]
    assert [row["raddle_ms"] > 0 and row.get("agrees", True) for row in rows] == [True] * 4
