"""Kernels with Virgo's own instructions, run in the emulator."""

import random
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
from chips_in_c import Port, needs_tools, plant
from delta_rule import inputs, recurrence
from generator import draw
from samples import GATHERED, gathering
from softmax import exact
from support import blank, error, kernel_from, normal, small

import raddle as rd
from raddle.kernels.matmul import matmul
from raddle.passes.memory.scratchpad import OverBudget
from raddle.targets.chips.virgo import port

pytestmark = [needs_tools, pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")]
BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "chips.py"))
VIRGO = rd.machine("virgo")
LAYOUTS = {"rows": lambda x: x, "columns": lambda x: x.T.copy().T, "backwards": lambda x: x[::-1].copy()[::-1]}


def floats(*shape, seed=0):
    return small(*shape, dtype=rd.float32, seed=seed)


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", ["columns", "rows"])
@pytest.mark.parametrize("tiles", [(64, 64, 64), (128, 72, 32), (20, 12, 36), (16, 520, 16)], ids=str)
@pytest.mark.sampled(7)
def test_gemm(left, right, tiles):
    a, b = LAYOUTS[left](floats(150, 75)), LAYOUTS[right](floats(75, 530 if tiles[1] > 512 else 77, seed=1))
    constants = dict(zip(["BM", "BN", "BK"], tiles))
    Port().check(matmul, a, b, blank(150, b.shape[1]), machine="virgo", **constants)


@pytest.mark.parametrize(("dtype", "causal", "bound"), [(rd.float32, True, 1e-6), (rd.float16, False, 1e-3)], ids=str)
@pytest.mark.sampled(2)
def test_attention(dtype, causal, bound):
    q, k, v = (normal(1, n, 2, 64, dtype=dtype, seed=seed) for seed, n in enumerate([100, 420, 420]))
    assert error(rd.ops.attention.run(q, k, v, causal, machine="virgo"), exact(q, k, v, causal)[0]) < bound


@pytest.mark.parametrize("length", [5, 70])
@pytest.mark.sampled(2)
def test_the_delta_rule(length):
    given = inputs(length, rd.float32, batch=1, dims=(32, 32), steepest=-1)
    assert error(rd.ops.gated_delta_rule.run(*given, machine="virgo")[0], recurrence(*given)[0]) < 1e-3


SUMS = """
def f(a, b, out, n):
    first, second = rd.zeros((SIDE, SIDE)), rd.zeros((SIDE, SIDE))
    for i in range(n):
        first += a[i, :, :] @ b[i, :, :]
        BETWEEN
    for i in range(1, n):
        second += b[i, :, :] @ a[i, :, :]
    out[:, :] = first - second
"""


@pytest.mark.parametrize(
    ("side", "between", "held"),
    [(16, "pass", 2), (12, "pass", 2), (72, "pass", 0), (16, "second += a[i, :, :] @ a[i, :, :]", 0)],
)
@pytest.mark.parametrize("steps", [3, 1, 0])
@pytest.mark.sampled(5)
def test_a_sum_stays_in_the_accumulator_only_if_it_fits_and_is_alone(side, between, held, steps):
    kernel = kernel_from(SUMS.replace("SIDE", str(side)).replace("BETWEEN", between))
    plan = Port().check(
        kernel, floats(3, side, side), floats(3, side, side, seed=1), blank(side, side), steps, machine="virgo"
    )
    accumulating = {op.position for op in plan._program.find("dot") if op.args[2:]}
    assert len(accumulating) == held


def test_a_window_that_starts_before_its_array():
    kernel = kernel_from("def f(x, out, at):\n    t = x[rd.span(at, 32), rd.span(at, 24)]\n    out[:, :] = t @ t.T\n")
    for at in -11, -8, 17, 99:
        Port().check(kernel, floats(40, 35), blank(32, 32), at, machine="virgo")


def test_teams_have_equally_many_warps_on_each_core():
    stages = "".join(f"    with rd.role('r{i}'):\n        t = t * 2 + t.max(axis=1, keepdims=True)\n" for i in range(3))
    kernel = kernel_from(f"def f(x, out):\n    t = x[:, :]\n{stages}    out[:, :] = t\n")
    plan = Port().check(kernel, floats(40, 20), blank(40, 20), machine="virgo")
    assert {role["warps"] % 4 for role in plan.report()["roles"] if role["name"] != "control"} == {0}


def test_gathers():
    Port().check(gathering, *GATHERED, machine="virgo")


@pytest.mark.parametrize("batch", range(16))
@pytest.mark.sampled(8)
def test_a_random_kernel_means_what_its_plain_loop_means(batch):
    fitted = 0
    for seed in range(6 * batch, 6 * batch + 6):
        source, arguments, _ = draw(random.Random(3000 + seed), wide=seed % 2 == 1)
        try:
            Port().check(kernel_from(source), *arguments, machine="virgo")
            fitted += 1
        except OverBudget:
            pass
    assert fitted


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"LOAD_A = 0x2f0", "LOAD_A = 0x2e8"),  # the wrong command
        (r"b_turned << 9 \| ", ""),
        (r"\(\(row\) & 7\) \* 32", "((row) & 7) * 32 * 7 % 256"),  # the wrong layout
        (r"queue->started - \*\(volatile uint32_t\*\)UNFINISHED", "queue->started"),  # no waits
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, old, new):
    planted = plant(monkeypatch, old, new)
    with pytest.raises((AssertionError, rd.DeviceError)):
        Port().check(
            matmul, floats(32, 64), floats(32, 64, seed=1).T, blank(32, 32), machine="virgo", BM=32, BN=32, BK=32
        )
    assert planted


def test_the_image_is_a_whole_program_that_the_exported_folder_builds_too(tmp_path):
    a = floats(16, 16)
    plan = matmul.compile(a, a, blank(16, 16), machine="virgo", BM=16, BN=16, BK=16)
    plan.export(tmp_path / "a folder")
    subprocess.run(["make", "-s", "-C", tmp_path / "a folder"], check=True)
    for image in plan.image, (tmp_path / "a folder" / "program.elf").read_bytes():
        assert (image[:4], image[16], image[24:28]) == (b"\x7fELF", 2, (0x80000000).to_bytes(4, "little"))
        no_items = port.emulate(image, {0x9FFF0000: bytes(8192)})
        assert no_items.returncode == 0


# The model.


@pytest.mark.parametrize("step", ["rd.exp2(t)", "t / (t + 1)", "t - t.max(axis=1, keepdims=True)", "t.cumsum(axis=1)"])
@pytest.mark.sampled(2)
def test_the_model_counts_about_as_many_instructions_as_the_emulator_runs(monkeypatch, step):
    kernel = kernel_from(
        f"def f(x, n):\n    t = x[:, :]\n    for i in range(n):\n        t = {step}\n    x[:, :] = t\n"
    )
    emulate, counts, modelled = port.emulate, [], []

    def counted(*given):
        done = emulate(*given)
        counts.append(sum(map(int, done.stderr.split()[:28])) / 4)  # for each core
        return done

    monkeypatch.setattr(port, "emulate", counted)
    for steps in 2, 6:
        plan = kernel.compile(floats(64, 64), steps, machine="virgo")
        plan.run(floats(64, 64), steps)
        modelled.append(plan.report()["utilization"]["workers"] * plan.report()["modelled_cycles"])
    assert 0.95 < np.diff(modelled) / np.diff(counts) < 1.45


@pytest.mark.parametrize("latency", [100, 20, 400])
@pytest.mark.sampled(3)
def test_the_model_puts_attention_above_both_revisions_of_the_hand_written_kernel(latency):
    machine = VIRGO.replace(command_latency=latency)
    waiting, not_waiting = (BENCHMARK["by_hand"](machine, waits) for waits in (True, False))
    assert waiting < not_waiting < BENCHMARK["compiled"](machine)


def test_the_last_team_takes_over_the_roles_that_there_are_no_teams_for():
    pins = "".join(f"    with rd.role('r{n}'):\n        x = x * 2\n" for n in range(8))
    kernel = kernel_from(f"def f(a, out):\n    x = a[:, :]\n{pins}    out[:, :] = x\n")
    a, out = np.float32(np.arange(64).reshape(8, 8)), blank(8, 8)
    plan = kernel.compile(a, out, machine="virgo")
    plan.run(a, out)
    assert out.tolist() == (a * 256).tolist() and "a team of its own for the role r7" in plan.report()["given_up"]
