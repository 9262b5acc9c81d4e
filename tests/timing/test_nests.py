"""The model runs a bounded part of any nest of loops, and still gets its time right."""

import itertools
import math

import pytest
from support import kernel_from

import raddle as rd
from raddle.timing.tracks import TimedTrack

TILE = "x[rd.span({} * 64, 64), 0:64]"
ADD, PRODUCT = f"total += {TILE}", f"total += {TILE} @ x[0:64, 0:64]"


def nest(depth, body, bound="n", condition=None):
    """Loops over i1, i2 and so on. In `bound` and `condition`, {0} is a loop's number, and {1} the one before."""
    heads = []
    for level in range(1, depth + 1):
        heads.append(f"for i{level} in range({bound.format(level, level - 1)}):")
        if condition:
            heads.append(f"if {condition.format(level)}:")
    lines = ["    " * (1 + at) + line for at, line in enumerate([*heads, body.format(f"i{depth}")])]
    start = ["def f(x, out, n):", "    total, i0, count = rd.zeros((64, 64)), n - 1, 0"]
    ending = ["    for j in range(count):", f"        {ADD.format('j')}", "    out[:, :] = total\n"]
    return kernel_from("\n".join([*start, *lines, *ending]))


def compiled(kernel, n, machine="h100"):
    return kernel.compile(rd.spec((4096, 64), rd.float16), rd.spec((64, 64), rd.float32), n, machine=machine)


@pytest.fixture
def budget(monkeypatch):
    """Fails the test as soon as the model has assigned scalars 200,000 times. Each step of a loop does so."""
    count, set_values = itertools.count(), TimedTrack.set

    def counted(track, targets, values):
        assert next(count) < 200_000
        set_values(track, targets, values)

    monkeypatch.setattr(TimedTrack, "set", counted)


@pytest.mark.parametrize(
    ("shape", "n", "steps"),
    [
        pytest.param({"depth": 6, "body": ADD}, 16, 16**6, id="box"),
        pytest.param({"depth": 15, "body": ADD}, 100, 100**15, id="deep box"),
        pytest.param({"depth": 8, "body": ADD, "bound": "i{1} + 1"}, 16, math.comb(16 + 7, 8), id="triangles"),
        pytest.param({"depth": 6, "body": ADD, "condition": "i{0} % 2 == 0"}, 32, 16**6, id="branches"),
        pytest.param({"depth": 9, "body": "count += 1"}, 8, 8**9, id="scalars"),
    ],
)
def test_a_deep_nest_costs_its_steps_and_little_to_model(shape, n, steps, budget):
    step = compiled(nest(1, ADD), 1000)._estimate.cycles / 1000
    slack = 0.3 if "condition" in shape else 0.03  # the conditions themselves take time
    assert compiled(nest(**shape), n)._estimate.cycles == pytest.approx(steps * step, rel=slack)


@pytest.mark.parametrize("machine", ["h100", "virgo"])
def test_the_roles_of_a_deep_nest_stay_in_step(machine, budget, tmp_path):
    shallow, deep = (compiled(nest(depth, PRODUCT), 16, machine) for depth in (2, 6))
    assert deep.report()["modelled_cycles"] == pytest.approx(16**4 * shallow._estimate.cycles, rel=0.04)
    assert deep.report()["utilization"] == pytest.approx(shallow._estimate.utilization, abs=0.03)
    deep.timeline(tmp_path / "page.html")
    assert "waits for a full slot" in (tmp_path / "page.html").read_text()
