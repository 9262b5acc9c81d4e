"""Loads and stores that touch an element twice keep their order and their barriers when a loop is pipelined."""

import pytest
from support import blank, small

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
SHARED_OPERAND = {"roles": {"math": 2}, "transpose": False}  # both warp groups write the right operand


def test_a_store_that_runs_a_step_late_takes_its_barrier_along(device):
    """A depth of 72 is padded by both warp groups, so the product and its store lag."""

    @rd.kernel
    def overwriting(a, b, o, n):
        for item in rd.parallel(o.shape[0]):
            x = a[0:128, 0:72] * 2
            for i in range(n):
                o[item, :, :] = x @ b[rd.span(i * 72, 72), 0:64]

    for n in 0, 1, 4:
        plan = device.check(overwriting, small(128, 72), small(4 * 72, 64), blank(2, 128, 64), n)
    assert "lags=True" in str(plan)


def test_a_load_does_not_overtake_the_store_of_the_step_before(device):
    @rd.kernel
    def feeding(a, state, n):
        for i in range(n):
            y = a[i, :, :] @ rd.minimum(abs(state[0:64, :]), 1.0).astype(rd.bfloat16)
            state[:, :] = y

    device.check(feeding, small(3, 128, 64), small(128, 64, dtype=rd.float32), 3, schedule=SHARED_OPERAND)


def test_a_store_does_not_overtake_the_store_of_the_step_before(device):
    @rd.kernel
    def twice(a, b, o, n):
        for i in range(n):
            o[i, :, :] = rd.full((128, 64), 5.0)
            o[i + 1, :, :] = a[:, :] @ (b[i, :, :] * 2)

    device.check(twice, small(128, 64), small(3, 64, 64), blank(4, 128, 64), 3, schedule=SHARED_OPERAND)
