"""Chunked recurrences as papers give them: how roles divide their work, and what passes between those."""

import numpy as np
import pytest
from support import blank, kernel_from, normal, small

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


def sent(plan):
    """The type and the shape of each matrix that one role writes to the scratchpad for another."""
    found = set()
    for role, body in plan._program.bodies.items():
        channels = {op.result: op for op in body.walk() if op.kind == "reserve"}
        for reserve in channels.values():
            if not role.fetches and reserve.attrs["channel"].consumers != [role]:
                found.update((str(tile.dtype), tile.shape) for tile in reserve.results[1:] if len(tile.shape) == 2)
    return found


@rd.kernel
def retention(q, k, v, out, final):
    state = rd.zeros((64, 64))
    for t in range(0, q.shape[0], 64):
        Q, K, V = (x[rd.span(t, 64), :] for x in (q, k, v))
        scores = rd.where(rd.arange(64)[:, None] >= rd.arange(64), Q @ K.T, 0.0)
        out[rd.span(t, 64), :] = scores.astype(v.dtype) @ V + Q @ state.astype(v.dtype)
        state = state + K.T @ V
    final[:, :] = state


def retention_arguments():
    return *small(3, 130, 64, most=1), blank(130, 64), blank(64, 64)


def test_roles_send_each_other_only_narrow_matrices(device):
    plan = device.check(retention, *retention_arguments(), schedule={"roles": {"math": 1, "ahead": 1, "storer": 1}})
    assert sent(plan) == {("bfloat16", (64, 64))}


def test_a_schedule_can_have_wide_matrices_sent(device):
    schedule = {"roles": {"math": 1, "ahead": 1, "storer": 1}, "narrow": False}
    assert ("float32", (64, 64)) in sent(device.check(retention, *retention_arguments(), schedule=schedule))


def test_a_named_role_keeps_work_that_only_makes_wide_matrices():
    kernel = kernel_from(
        "def f(a, b, out):\n"
        "    total = rd.zeros((64, 64))\n"
        "    for k in range(a.shape[0]):\n"
        "        total += rd.tanh(a[k, :, :] @ b[k, :, :])\n"
        "    out[:, :] = total\n"
    )
    plan = kernel.compile(*small(2, 3, 64, 64), blank(64, 64), schedule={"roles": {"math": 1, "ahead": 1}})
    assert plan.schedule["narrow"] is False and sent(plan) == {("float32", (64, 64))}


@rd.kernel
def stabilised(k, v, gates, out):
    """The running maximum `top` is a recurrence of its own, which the state does not feed."""
    state, top = rd.zeros((64, 64)), rd.zeros(1)
    for t in range(0, k.shape[0], 64):
        K, V, g = k[rd.span(t, 64), :], v[rd.span(t, 64), :], gates[rd.span(t, 64)]
        new = rd.maximum(top, g.max(keepdims=True))
        state = state * rd.exp(top - new) + K.T @ (V * rd.exp(g - new)[:, None]).astype(v.dtype)
        top = new
    out[:, :] = state * rd.exp(top)


def test_a_recurrence_of_short_vectors_runs_ahead_of_the_state(device):
    arguments = *small(2, 200, 64), normal(200, dtype=np.float32), blank(64, 64)
    schedule = {"roles": {"math": 1, "vectors": 1, "ahead": 1}}
    assert sent(device.check(stabilised, *arguments, tolerance=5e-2, schedule=schedule)) == {("bfloat16", (64, 64))}


@rd.kernel
def two_sums(a, b, x, first, second):
    """Neither sum needs the other, but both need `spread`, and the second needs the first's operand."""
    one, two = rd.zeros((64, 64)), rd.zeros((64, 64))
    for k in range(a.shape[0]):
        A, B, X = a[k, :, :], b[k, :, :], x[k, :]
        spread = X[:, None] - X
        p = (A @ B.T + spread).astype(a.dtype)
        one += p @ B
        two += (B @ A.T * spread).astype(a.dtype) @ A + p.T @ A
    first[:, :], second[:, :] = one, two


def two_sums_arguments():
    return *small(2, 3, 64, 64, most=1), small(3, 64, dtype=np.float32), blank(64, 64), blank(64, 64)


def test_a_partner_takes_one_of_two_independent_sums(device):
    plan = device.check(two_sums, *two_sums_arguments(), schedule={"roles": {"math": 1, "partner": 1}})
    assert sent(plan) == {("bfloat16", (64, 64))}
    stores = {role.name: sum(op.kind == "store" for op in body.walk()) for role, body in plan._program.bodies.items()}
    assert stores == {"loader": 0, "partner": 1, "math": 1}


def test_sums_that_need_each_other_have_no_partner():
    with pytest.raises(rd.CompileError, match="role 'partner', but"):
        retention.compile(*retention_arguments(), schedule={"roles": {"math": 1, "partner": 1}})


def test_a_saved_schedule_outlives_the_pin_that_it_names():
    saved = two_sums.compile(*two_sums_arguments(), schedule={"roles": {"math": 1, "partner": 1}}).schedule
    saved |= {"roles": {"math": 1, "pinned": 1}, "depths": {"gone": 2}}
    assert two_sums.compile(*two_sums_arguments(), schedule=saved).schedule["roles"] == {"math": 1, "partner": 1}


def test_a_preparer_takes_what_no_product_feeds_in_a_kernel_without_a_loop(device):
    @rd.kernel
    def summed_keys(q, k, out):
        for n in rd.parallel(q.shape[0]):
            triangle = (rd.arange(64)[:, None] >= rd.arange(64)).astype(k.dtype)
            out[n, :, :] = q[n, :, :] @ (triangle @ k[n, :, :]).astype(k.dtype).T

    schedule = {"roles": {"math": 1, "preparer": 1}}
    plan = device.check(summed_keys, *small(2, 5, 64, 64), blank(5, 64, 64), schedule=schedule)
    assert sent(plan) == {("bfloat16", (64, 64))}
    assert {op.role.name for op in plan._program.find("issue")} == {"preparer", "math"}
