import json

import pytest
from support import has_hopper
from typer.testing import CliRunner

from raddle.cli import app


def test_demo_shows_the_plan_and_checks_the_result():
    result = CliRunner().invoke(app, ["demo"], env={"COLUMNS": "200"})
    assert result.exit_code == 0, result.output
    for words in "Roles", "loader", "Stages", "Channels", "Scratchpad", "Right.":
        assert words in result.output
    assert ("in the simulator" in result.output) != has_hopper()


@pytest.mark.skipif(has_hopper(), reason="needs a machine without a Hopper GPU")
def test_bench_says_what_it_needs():
    result = CliRunner().invoke(app, ["bench"])
    assert result.exit_code == 1
    assert "needs a Hopper GPU" in result.output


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
