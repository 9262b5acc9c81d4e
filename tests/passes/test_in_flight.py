"""Products stay in flight in ways that ptxas can follow, so it serialises none, and fetches are hidden under them."""

import pytest
from support import Simulator, blank, kernel_from, small

import raddle as rd
from raddle.ir.verify import InvalidProgram

LOOP = """
def f(a, b, w, s, t, out, n):
    half, acc, other, kept = a.dtype, rd.zeros((128, 64)), rd.zeros((128, 64)), a[0, :, :]
    for i in range(n):
        A, B, W = a[i, :, :], b[i, :, :], w[i, :, :].astype(half)
        {}
    out[:, :] = acc + other
"""
BODIES = {
    "slices that feed a product": "acc += (W @ B).astype(half) @ b[i + 1, :, :]",
    "an operand from the step before": "acc += kept @ B; kept = (A * s[i, 0]).astype(half)",
    "that, beside slices": "acc += kept @ B; other += W @ B; kept = -W",
    "two sums of slices": "acc += W @ B; other += -W @ B",
    "slices beside a branch": "acc += W @ B\n        if t[i] > 0: other += A @ B",
    "a scaled product": "acc += A @ B * s[i, :][:, None] * s[0, i]",
}
TWO_GROUPS = {"roles": {"math": 2}}


def arguments(steps):
    """Those of the kernel in `LOOP`."""
    tiles = small(8, 128, 64), small(8, 64, 64), small(8, 128, 64, dtype=rd.int8)
    return *tiles, small(8, 128, dtype=rd.float32), small(8, dtype=rd.int32), blank(128, 64), steps


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.sampled(5)
def test_each_loop_is_right(device, name):
    kernel = kernel_from(LOOP.format(BODIES[name]))
    for steps in 0, 1, 5:
        device.check(kernel, *arguments(steps), schedule=TWO_GROUPS)


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.sampled(3)
def test_no_loop_is_serialised_or_needs_stricter_waits(name):
    plan = kernel_from(LOOP.format(BODIES[name])).compile(*arguments(5), schedule=TWO_GROUPS)
    assert "C75" not in plan.log
    assert not any("ptxas" in note for note in plan.report()["given_up"])


def test_waits_are_made_stricter_if_ptxas_would_serialise_the_products(device):
    # CUDA's log1p has a branch, which no pass can see.
    kernel = kernel_from(LOOP.format("acc += rd.log1p(abs(A.astype(rd.float32))).astype(half) @ B"))
    plan = device.check(kernel, *arguments(3), schedule=TWO_GROUPS, tolerance=1e-2)
    assert "C75" not in plan.log


@pytest.mark.parametrize(("unroll", "count"), [(1, 1), (2, 2)])
def test_scales_are_fetched_while_the_product_that_they_scale_runs(unroll, count):
    schedule = {**TWO_GROUPS, "unroll": unroll}
    plan = kernel_from(LOOP.format(BODIES["a scaled product"])).compile(*arguments(5), schedule=schedule)
    loops = [op for op in plan._program.bodies[plan._program.computing_roles[0]].walk() if op.kind == "for"]
    assert len(loops) == count  # the steps that unrolling leaves over have a loop of their own
    for loop in loops:
        kinds = [op.kind for op in loop.body.ops]
        assert {"load", "read"} <= set(kinds[kinds.index("issue") : kinds.index("await")])


@pytest.mark.parametrize("lag", [None, False])
@pytest.mark.sampled(3)
def test_a_product_that_needs_all_rows_lags_unless_the_schedule_forbids_it(device, lag):
    @rd.kernel
    def pooling(a, b, out):
        for i in range(b.shape[0]):
            out[i, :, :] = a[:, :] @ (b[i, :, :] * 2)

    schedule = {**TWO_GROUPS, "transpose": False, "lag": lag}
    plan = device.check(pooling, small(128, 128), small(3, 128, 64), blank(3, 128, 64), schedule=schedule)
    assert plan.schedule["lag"] == ("lags=True" in str(plan)) == (lag is None)


def summing_onto_an_earlier_product(device):
    @rd.kernel
    def pooling(a, b, c, out):
        for i in range(b.shape[0]):
            out[i, :, :] = a[:, :] @ c[i, :, :] + a[:, :] @ (b[i, :, :] * 2)

    arguments = small(128, 128), small(3, 128, 64), small(3, 128, 64, seed=1), blank(3, 128, 64)
    return device.check(pooling, *arguments, schedule={**TWO_GROUPS, "transpose": False, "lag": True})


@pytest.mark.sampled(2)
def test_a_product_lags_with_the_one_that_adds_to_it(device):
    assert "lags=True" in str(summing_onto_an_earlier_product(device))


def test_an_accumulator_that_the_next_step_would_overwrite_is_caught(monkeypatch):
    monkeypatch.setattr("raddle.targets.nvidia.passes.cuts._stranded_products", lambda *_: [])
    with pytest.raises(InvalidProgram, match="uses an accumulator that has been overwritten"):
        summing_onto_an_earlier_product(Simulator())


def test_a_late_product_wins_a_tie_with_a_cut_that_only_puts_off_waits():
    @rd.kernel
    def query_gradients(q, k, v, d_out, dq):
        Q, dO, dQ = q[:, :], d_out[:, :], rd.zeros(q.shape)
        for n in range(k.shape[0]):
            K = k[n, :, :]
            ds = rd.exp2(Q @ K.T * 0.1 - 3) * (dO @ v[n, :, :].T - 1)
            dQ += ds.astype(q.dtype) @ K
        dq[:, :] = dQ

    queries, keys = rd.spec((128, 256), rd.bfloat16), rd.spec((128, 32, 256), rd.bfloat16)
    program = query_gradients.compile(queries, keys, keys, queries, queries, schedule=TWO_GROUPS)._program
    (loop,) = [op for op in program.bodies[program.computing_roles[0]].walk() if op.kind == "for"]
    assert [op.kind for op in loop.body.ops if op.kind in ("issue", "await")][-1] == "await"
