"""Loops that scale their products before adding them fetch the scales early, and may do several steps at a time."""

import pytest
from support import Simulator, blank, kernel_from, small

import raddle as rd

LOOP = """
def f(a, b, w, rows, columns, out, n):
    acc = rd.zeros((128, 64))
    for k in range({}):
        {}
    out[:, :] = acc
"""
SCALED = "acc += a[k, :, :] @ b[k, :, :] * (rows[k, :][:, None] * columns[0, k])"
BODIES = [
    SCALED,
    "acc = acc * columns[1, k] - a[k, :, :] @ b[k, :, :] * columns[:, k]",
    "acc += w[k, :, :].astype(b.dtype) @ b[k, :, :] * rows[k, :][:, None]",
]
TWO_GROUPS = {"roles": {"math": 2}}


def arguments(steps):
    """Those of the kernel in `LOOP`."""
    tiles = small(12, 128, 64), small(12, 64, 64), small(12, 128, 64, dtype=rd.int8)
    return *tiles, small(12, 128, dtype=rd.float32), small(64, 13, dtype=rd.float32, most=1), blank(128, 64), steps


@pytest.mark.parametrize("body", BODIES, ids=range(len(BODIES)))
@pytest.mark.parametrize(("steps", "unroll"), [("n", 4), ("1, n, 2", 2), ("n", 1), ("n", 8)])
@pytest.mark.sampled(7)
def test_any_number_of_steps(device, body, steps, unroll):
    kernel = kernel_from(LOOP.format(steps, body))
    for n in -3, 0, 3, 4, 10, 13:
        plan = device.check(kernel, *arguments(n), schedule={**TWO_GROUPS, "unroll": unroll})
    assert plan.schedule["unroll"] == unroll


def test_a_loop_whose_steps_together_would_wrap_is_not_unrolled():
    plan = kernel_from(LOOP.format("0, n, 2**30", SCALED)).compile(*arguments(8), schedule={**TWO_GROUPS, "unroll": 4})
    assert plan.schedule["unroll"] == 1


@pytest.mark.parametrize(("within", "after"), [("c if k == 2 else 1.0", "1.0"), ("1.0", "c")])
@pytest.mark.sampled(2)
def test_an_infinite_factor_gives_an_infinite_sum(within, after):
    """The threads' parts of the sum differ in sign, so they must be added before they are scaled."""
    kernel = kernel_from(f"""
def f(a, b, out, c):
    total = rd.zeros((64, 1))
    for k in range(3):
        total = total * ({within}) + (a[k, :, :] @ b[k, :, :]).sum(axis=1, keepdims=True)
    out[:, :] = total * {after}
""")
    Simulator().check(kernel, small(3, 64, 16), small(3, 16, 64), blank(64, 1), float("inf"))


def test_an_unrolled_loop_sums_each_product_while_the_next_runs():
    plan = kernel_from(LOOP.format("n", SCALED)).compile(*arguments(8), schedule={**TWO_GROUPS, "unroll": 4})
    assert "pending=1" in str(plan)
    assert "C75" not in plan.log


@pytest.mark.sampled(2)
def test_no_scale_is_loaded_early_from_an_array_that_is_written_after_the_loop(device):
    body = "acc += (w[k, :, :] * columns[2, k]).astype(b.dtype) @ b[k, :, :]\n    columns[2, 0] = 5.0"
    plan = device.check(kernel_from(LOOP.format("n", body)), *arguments(3), schedule=TWO_GROUPS)
    assert not plan.schedule["early_scales"]


def test_a_loop_that_stores_keeps_its_steps():
    kernel = kernel_from(LOOP.format("n", f"{SCALED}; rows[k + 1, :] = rd.zeros((128,))"))
    assert kernel.compile(*arguments(8), schedule={"unroll": 4}).schedule["unroll"] == 1


@pytest.mark.parametrize(("early", "channels"), [(None, {"a+b+rows"}), (False, {"a+b", "rows"})])
def test_a_vector_of_scales_travels_with_the_operands(early, channels):
    schedule = {**TWO_GROUPS, "unroll": 1, "early_scales": early}
    plan = kernel_from(LOOP.format("n", SCALED)).compile(*arguments(8), schedule=schedule)
    assert set(plan.schedule["depths"]) - {"item"} == channels


@pytest.mark.sampled(2)
def test_the_scale_of_a_prepared_operand_is_loaded_a_step_early(device):
    kernel = kernel_from(LOOP.format("n", "acc += (w[k, :, :] * columns[2, k]).astype(b.dtype) @ b[k, :, :]"))
    for n in 0, 1, 5:
        plan = device.check(kernel, *arguments(n), schedule=TWO_GROUPS)
    assert plan.schedule["early_scales"]
