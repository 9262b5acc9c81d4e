"""The examples and the tutorial run, and give the right results."""

import re
import runpy

import pytest
from support import ROOT, blank, example, normal

import raddle as rd


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_each_example_runs_and_agrees_with_float64(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 6e-3


@pytest.mark.parametrize("keys", [1, 200, 333])
def test_the_attention_example_is_right(device, keys):
    q, (k, v) = normal(2, 150, 2, 128), normal(2, 2, keys, 2, 128)
    arguments = q, k, v, normal(2, 150, 336)[:, :, :keys], blank(*q.shape, dtype=rd.bfloat16), 0.3, 5.0
    plan = device.check(example("capped_attention").capped_attention, *arguments, tolerance=2e-2)
    assert [role["name"] for role in plan.report()["roles"]] == ["loader", "math"]


@pytest.mark.parametrize(
    ("name", "saying"),
    [
        ("1_first_kernel", "sums to 1.0"),
        ("2_reading_a_plan", "(?s)4 slots.*limited by the matrix unit.*2 slots.*a full slot of a.b"),
        (
            "3_debugging",
            r"(?s)reference: None.*\(step=1\): least total = -4.*positive totals, first at element \(17,\)",
        ),
        pytest.param("4_tuned_attention", "Right, and fastest with {'BM': ", marks=pytest.mark.long),
    ],
)
def test_the_tutorial(name, saying, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "tutorial" / f"{name}.py"), run_name="__main__")
    assert re.search(saying, capsys.readouterr().out)
