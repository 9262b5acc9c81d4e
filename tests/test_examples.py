import runpy

import pytest
from support import ROOT, blank, example, normal

import raddle as rd


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_each_example_runs_and_agrees_with_float64(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 6e-3


@pytest.mark.parametrize("keys", [1, 200, 333])
def test_a_changed_attention_kernel_is_right(device, keys):
    q, (k, v) = normal(2, 150, 2, 128), normal(2, 2, keys, 2, 128)
    arguments = q, k, v, normal(2, 150, 336)[:, :, :keys], blank(*q.shape, dtype=rd.bfloat16), 0.3, 5.0
    plan = device.check(example("capped_attention").capped_attention, *arguments, tolerance=2e-2)
    assert [role["name"] for role in plan.report()["roles"]] == ["loader", "math"]
