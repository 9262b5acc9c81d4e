"""A role that starts its own loads, some steps before it needs them."""

import warnings

import pytest
import real_sizes
from support import Emulator, blank, kernel_from, small

import raddle as rd
from raddle.kernels.matmul import matmul
from raddle.verifier import findings

CHAINED = """
def f(q, k, v, out, start, stop, *, step):
    for i in rd.parallel(q.shape[0]):
        held, acc = q[i, :, :], rd.zeros((64, 32))
        for n in range(start, stop, step):
            scores = held @ k[rd.span(n, 32), :].T
            acc += scores.astype(q.dtype) @ v[rd.span(n, 32), :]
        for n in range(2):
            acc += (held @ k[rd.span(n * 8, 32), :].T).astype(q.dtype) @ v[rd.span(n, 32), :]
        out[i, :, :] = acc
"""


def chained(start, stop):
    return small(2, 64, 16, most=1), small(150, 16, most=1), small(150, 32), blank(2, 64, 32), start, stop


def own(**depths):
    return {"machine": "a100", "schedule": {"own_loads": True, "depths": depths}}


@pytest.mark.parametrize(("start", "stop", "step"), [(0, 150, 32), (64, 65, 32), (5, 0, 32), (128, -40, -32)])
@pytest.mark.parametrize(("k", "v"), [(1, 1), (2, 1), (1, 3), (4, 2)])
@pytest.mark.sampled(15)
def test_rings_of_any_depth_through_loops_of_any_length(device, start, stop, step, k, v):
    plan = device.check(kernel_from(CHAINED), *chained(start, stop), step=step, **own(k=k, v=v))
    assert [role["name"] for role in plan.report()["roles"]] == ["math"]


@pytest.mark.sampled(2)
def test_a_step_beyond_the_largest_index_is_not_loaded(device):
    device.check(kernel_from(CHAINED), *chained(2**31 - 80, 2**31 - 40), step=32, **own(k=4, v=4))


def waits_in_loop(plan):
    loop, *_ = plan._program.find("for")
    return [op.attrs["pending"] for op in loop.body.ops if op.kind == "wait"]


@pytest.mark.parametrize(("depth", "pending"), [(1, 0), (2, 0), (3, 1), (5, 3)])
def test_a_wait_leaves_the_later_fills_in_flight(depth, pending):
    square = rd.spec((1024, 1024), rd.bfloat16)
    plan = matmul.compile(square, square, square, BM=128, BN=128, BK=32, **own(**{"a+b": depth}))
    assert waits_in_loop(plan) == [pending]


def test_a_wait_that_leaves_too_much_in_flight_shows_in_the_emulator():
    def leaving_more(text):
        return text.replace("wait_for_older<1>()", "wait_for_older<2>()")

    given = small(64, 512), small(512, 64), blank(64, 64)
    with pytest.raises(AssertionError):
        Emulator(recompute=0, edit=leaving_more).check(matmul, *given, BM=64, BN=64, BK=32, **own(**{"a+b": 3}))


def test_the_verifier_sees_a_fill_that_does_not_wait_for_its_slot():
    program = kernel_from(CHAINED).compile(*chained(0, 150), step=32, **own(k=2, v=2))._program
    loop, *_ = program.find("for")
    loop.body.ops = [op for op in loop.body.ops if op.kind != "acquire"]
    assert findings(program)


CHASING = """
def f(a, b, links, out):
    acc, at = rd.zeros((64, 64)), 0
    for _ in range(links.shape[0]):
        acc += a[:, rd.span(at * 16, 16)] @ b[rd.span(at * 16, 16), :]
        at = links[at]
    out[:, :] = acc
"""


def test_a_tile_whose_place_comes_from_the_step_before_needs_a_loader():
    given = small(64, 64), small(64, 64), small(4, dtype=rd.int32), blank(64, 64)
    assert not kernel_from(CHASING).compile(*given, machine="a100").schedule["own_loads"]
    with pytest.raises(rd.CompileError, match="own_loads cannot fetch this tile ahead"):
        kernel_from(CHASING).compile(*given, **own())


def test_the_model_does_without_a_loader_where_registers_are_short():
    square = rd.spec((4096, 4096), rd.bfloat16)
    schedule = matmul.compile(square, square, square, BM=128, BN=128, machine="a100").schedule
    assert schedule["own_loads"] and schedule["residents"] == 2


def test_hopper_always_has_a_loader():
    with pytest.raises(rd.CompileError, match="h100 has no such choice as own_loads"):
        kernel_from(CHAINED).compile(*chained(0, 150), step=32, machine="h100", schedule={"own_loads": True})


@pytest.mark.long
def test_a_runner_up_stands_in_for_a_plan_that_spills():
    """The model expects both plans to fit, and likes the one with a loader a little better. But that one spills."""
    op, arguments, options = real_sizes.CALLS["delta-normalising"]
    with warnings.catch_warnings(action="error"):
        plan = op.plan(*arguments, **options, machine="rtx5090")
        assert plan.schedule["own_loads"] and plan.report()["spilled_bytes"] == 0
        kernel, given, constants = op._recipe(arguments, options, "rtx5090").recipe.main
        chosen = kernel.compile(*given, **constants | {"BV": rd.choose(constants["BV"])}, machine="rtx5090")
        assert chosen.schedule == plan.schedule
    asked = op.plan(*arguments, **options, machine="rtx5090", schedule={"own_loads": False, "tighten": True})
    with pytest.warns(rd.PerformanceWarning, match="spill"):
        assert asked.report()["spilled_bytes"] > 0
