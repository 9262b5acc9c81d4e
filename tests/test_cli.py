import json
import re
import subprocess
import sys

import pytest
from support import ROOT, has_gpu
from typer.testing import CliRunner

from raddle.cli.commands import app
from raddle.targets.nvidia.runtime import nvrtc


def test_demo_shows_the_plan_and_checks_the_result():
    result = CliRunner().invoke(app, ["demo"], env={"COLUMNS": "200"})
    assert result.exit_code == 0, result.output
    for words in "Roles", "loader", "Stages", "Channels", "Scratchpad", "Right.":
        assert words in result.output
    assert ("in the simulator" in result.output) != has_gpu()


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_bench_says_what_it_needs():
    result = CliRunner().invoke(app, ["bench"])
    assert result.exit_code == 1
    assert "needs a GPU that can run kernels" in result.output


def test_bench_refuses_a_missing_folder_before_it_measures(tmp_path):
    result = CliRunner().invoke(app, ["bench", "--json", str(tmp_path / "missing" / "out.json")])
    assert result.exit_code == 1
    assert "there is no folder" in result.output


@pytest.mark.gpu
def test_bench_writes_a_table_and_json(tmp_path):
    result = CliRunner().invoke(app, ["bench", "matmul", "--json", str(tmp_path / "out.json")])
    assert "cuBLAS" in result.output
    cases = json.loads((tmp_path / "out.json").read_text())["suites"]["matmul"]["cases"]
    assert [case["difference"] < 5e-3 for case in cases] == [True] * 4


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), env={"COLUMNS": "200"})


def test_the_version_is_the_package_s():
    version, *found = run("version").output.splitlines()
    assert f'version = "{version}"' in (ROOT / "pyproject.toml").read_text()
    assert found[1].startswith(f"NVRTC: {nvrtc.version()} (")


def test_explain_an_op(tmp_path):
    result = run("explain", "attention", "causal=True", "schedule.turns=false", "--timeline", tmp_path / "page.html")
    assert re.search(r"math 0\+1 +acc = acc \* shrink", result.output)
    for words in "Roles", "Channels", "Scratchpad", "matrix unit", "Speed is limited by":
        assert words in result.output
    assert "its turn" not in result.output
    assert "<canvas>" in (tmp_path / "page.html").read_text()


def test_export_writes_a_folder_for_a_chip_and_refuses_a_gpu(tmp_path):
    arrays, folder = ["fp32[64,64]"] * 2, tmp_path / "new" / "folder"
    for more, saying in ([], "needs a machine that compiles to C"), (["machine=h100"], "one for h100 does not"):
        result = run("export", "matmul", *arrays, *more, "--to", folder)
        assert (result.exit_code, saying in result.output, folder.exists()) == (1, True, False)
    assert run("export", "matmul", *arrays, "machine=virgo", "--to", folder).exit_code == 0
    names = {path.name for path in folder.iterdir()}
    assert names == {"Makefile", "kernel.c", "kernel.h", "start.c", "request.h", "freestanding.h", "link.ld"}


def test_explain_a_kernel_in_a_file():
    arrays = "bf16[512,512]", "int8[512, 512]", "fp32[4,512]", "bf16[512,512]"
    result = run("explain", f"{ROOT}/examples/dequant_matmul.py:dequant_matmul", *arrays, "BK=128")
    assert "Given up to fit" in result.output
    assert "issue 256 x 128 x 32 product" in result.output


@pytest.mark.parametrize(
    ("marked", "line", "saying"),
    [
        (True, "from .sizes import N", "Roles"),
        (False, "from .sizes import N", "Roles"),
        (False, "from ..inner import sizes; N = sizes.N", "Roles"),
        (True, "from .missing import N", "mine.py:2: ModuleNotFoundError"),
        (False, "N = 1 / 0", "mine.py:2: ZeroDivisionError"),
    ],
)
@pytest.mark.sampled(3)
def test_a_kernel_file_may_import_relatively_and_its_errors_are_plain(tmp_path, marked, line, saying):
    (folder := tmp_path / "project" / "inner").mkdir(parents=True)
    for package in (folder, folder.parent) * marked:
        (package / "__init__.py").touch()
    (folder / "sizes.py").write_text("N = 8\n")
    (folder / "mine.py").write_text(f"import raddle as rd\n{line}\n@rd.kernel\ndef f(x):\n    x[:N] = 1\n")
    command = [sys.executable, "-m", "raddle", "explain", "mine.py:f", "fp32[8]"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert saying in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(("name", "present", "absent"), [("trace", "dot", "@math"), ("pipeline", "stage=1", "acquire")])
def test_the_ir_after_a_pass(name, present, absent):
    output = run("explain", "matmul", "--ir", name).output
    assert present in output
    assert absent not in output


def test_tune_prints_what_it_tried(tmp_path):
    arrays, path = ["bf16[128,128]"] * 2, tmp_path / "results.json"
    result = run("tune", "matmul", *arrays, "BM=64,128", "BN=64", "--results", path, "--keep", 2)
    assert "BM=128 BN=64 BK=128" in result.output
    assert re.search(r"Best.*: BM=", result.output)
    assert json.loads(path.read_text())["version"] == 1


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        (["nothing"], "neither an op"),
        (["missing.py:f"], "there is no file missing.py"),
        ([f"{ROOT}/examples/rms_norm.py:norm"], "has no kernel norm; it has rms_norm"),
        ([f"{ROOT}/examples/rms_norm.py:rms_norm", "bf16[4,8]", "-0.5"], "missing a required argument"),
        (["matmul", "bf16[4,8]", "bf16[9,4]"], "must have shapes"),
        (["matmul", "bf17[4,8]"], "bf17 is not supported"),
        (["matmul", "bf16[1 024,64]", "bf16[64,64]"], "'1 024' in 'bf16[1 024,64]' is not a size"),
        (["matmul", "bf16[64,,64]", "bf16[64,64]"], "is not a size"),
        (["matmul", "bf16[1.024,64]", "bf16[64,64]"], "is not a size"),
        (["matmul", "4x8"], "neither an array"),
        (["matmul", "BX=4"], "BX"),
        (["matmul", "schedule.cluster=9"], "from 1 to 2"),
        (["matmul", "--ir", "fold"], "the passes are trace, "),
    ],
)
def test_explain_says_what_is_wrong(words, saying):
    result = run("explain", *words)
    assert (result.exit_code, saying in result.output) == (1, True), result.output
