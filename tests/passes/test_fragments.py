"""How the warps of a GPU that multiplies by mma.sync share a product, and when they read its operands."""

import itertools
from collections import Counter

import numpy as np
import pytest
from support import blank, kernel_from, loops, opcodes, sass, small

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")

LOOP = """
def f(a, b, out, n, *, BK):
    M, N = int(out.shape[0]), int(out.shape[1])
    acc, other = rd.zeros((M, N)), rd.zeros((M, N))
    for k in range(n):
        A, B = a[:, rd.span(k * BK, BK)], b[rd.span(k * BK, BK), :]
        {step}
    out[:, :] = {result}
"""


def product(step="acc += A @ B", result="acc"):
    return kernel_from(LOOP.format(step=step, result=result))


def operands(m, n, orders="CC", depth=192):
    a, b = (np.asarray(small(*shape), order=order) for shape, order in zip([(m, depth), (depth, n)], orders))
    return a, b, blank(m, n)


def on_a100(groups=1, **choices):
    return {"machine": "a100", "schedule": {"roles": {"math": groups}, "transposed": [], **choices}}


@pytest.mark.parametrize("orders", list(itertools.product("CF", repeat=2)), ids="".join)
@pytest.mark.parametrize(("m", "n", "groups"), [(128, 128, 1), (128, 256, 2), (64, 192, 1), (40, 128, 2), (32, 256, 1)])
@pytest.mark.parametrize("own_loads", [False, True])
@pytest.mark.sampled(23)
def test_warps_share_the_columns_too(device, orders, m, n, groups, own_loads):
    plan = device.check(product(), *operands(m, n, orders), 3, BK=48, **on_a100(groups, own_loads=own_loads))
    assert plan.schedule["warp_grid"]


@pytest.mark.parametrize("orders", list(itertools.product("CF", repeat=2)), ids="".join)
@pytest.mark.parametrize("dtype", [rd.float32, rd.int8, rd.float8_e4m3], ids=str)
@pytest.mark.sampled(13)
def test_an_operand_that_lies_across_its_depth_may_pass_through_registers(device, orders, dtype):
    a, b, _ = (x.astype(dtype, order="K") for x in operands(128, 128, orders, depth=64))
    step = "acc += A.astype(rd.tfloat32) @ B.astype(rd.tfloat32)" if dtype == rd.float32 else "acc += A @ B"
    device.check(product(step), a, b, blank(128, 128), 2, BK=32, **on_a100())


def test_a_grid_of_warps_reads_less():
    def reads(warp_grid):
        plan = product().compile(*operands(128, 128), 3, BK=64, **on_a100(own_loads=True, warp_grid=warp_grid))
        return opcodes(sass(plan))["LDSM"]

    assert (reads(True), reads(False)) == (4 * (4 + 4), 4 * (2 + 8))


@pytest.mark.parametrize(
    ("result", "has_grid"),
    [
        ("rd.where(rd.arange(M)[:, None] < rd.arange(N), acc * a[:, 0:1] + b[0:1, :], 1.0)", True),
        ("acc - acc.max(axis=1, keepdims=True)", False),
        ("acc.astype(a.dtype) @ b[0:N, :]", False),
    ],
    ids=["elementwise", "reduced", "an operand"],
)
@pytest.mark.sampled(4)
def test_a_warp_keeps_whole_rows_if_it_needs_them(device, result, has_grid):
    plan = device.check(product(result=result), *operands(128, 128), 1, BK=16, **on_a100())
    assert plan.schedule["warp_grid"] == has_grid


@pytest.mark.parametrize(
    ("step", "defers"),
    [
        ("acc += A @ B", True),
        ("acc += A @ B; other += A @ b[rd.span(k * BK + 8, BK), :]", True),
        ("acc += A @ B; acc += a[:, rd.span(k * BK + 8, 16)] @ b[0:16, :]", True),
        ("acc += (A * 2) @ B", True),
        ("acc += A @ B\n        if a[0, k] > 1:\n            break", False),
        ("acc = acc * 2 + A @ B", False),
        ("acc += A @ B; other += acc", False),
        ("other = acc; acc += A @ B", False),
        ("if k != 1:\n            acc += A @ B", False),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("depth", [16, 64])
@pytest.mark.sampled(11)
def test_a_slice_is_owed_only_to_a_sum_that_nothing_else_uses(device, step, defers, depth):
    for steps in 0, 1, 3:
        plan = device.check(product(step, "acc - other"), *operands(64, 40), steps, BK=depth, **on_a100())
    assert ("defers" in str(plan)) == defers


@pytest.mark.parametrize("steps", [0, 1, 2, 7])
@pytest.mark.sampled(5)
def test_own_loads_stop_at_the_last_step(device, steps):
    plan = device.check(product(), *operands(64, 64), steps, BK=32, **on_a100(own_loads=True))
    assert plan.schedule["prefetch"]


def test_a_step_multiplies_before_it_has_read_anything():
    """Its first products are those that the step before has left. They hide the meeting, the reads and the copies."""

    def first_of_loop(prefetch):
        plan = product().compile(*operands(128, 128), 3, BK=64, **on_a100(own_loads=True, prefetch=prefetch))
        assert plan.schedule["prefetch"] == prefetch
        step = min((each for each in loops(sass(plan)) if each["HMMA"]), key=Counter.total)
        return step["HMMA"], opcodes(sass(plan))["HMMA"], step["BRA"]

    assert first_of_loop(prefetch=True) == (128, 128 + 32, 1)
    assert first_of_loop(prefetch=False)[:2] == (128, 128)


def test_no_slice_is_deferred_without_the_registers_for_it():
    plan = product().compile(*operands(256, 128), 3, BK=64, **on_a100(groups=2, own_loads=False, pieces=1))
    assert not plan.schedule["prefetch"]


def test_hopper_has_no_grids_of_warps():
    with pytest.raises(rd.CompileError, match="h100 has no such choice as warp_grid"):
        product().compile(*operands(64, 64), 3, BK=64, machine="h100", schedule={"warp_grid": True})
