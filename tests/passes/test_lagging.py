"""The order of a step with a lagging product, and the way that its sums leave."""

import re

import pytest
from support import blank, small

import raddle as rd
from raddle.targets.nvidia.plan import CudaPlan

TWO_GROUPS = {"roles": {"math": 2}, "transpose": False, "staging": 1, "depths": {"k+v": 1}}


@rd.kernel
def backwards(k, v, q, tops, sums, dk, dv, *, BM=64):
    """The products of attention's backward pass, on numbers that stay exact."""
    K, V = k[:, :], v[:, :]
    dK, dV = rd.zeros((128, 128)), rd.zeros((128, 128))
    for i in range(q.shape[0]):
        Q = q[i, rd.span(0, BM), :]
        s, dp = K @ Q.T, V @ Q.T
        p = rd.where(s > tops[i, rd.span(0, BM)], 1.0, 0.0).astype(k.dtype)
        dV += p @ Q
        ds = p * rd.where(dp > 0, 1.0, -1.0).astype(k.dtype)
        dK += ds @ Q
        rd.atomic_add(sums, (i, rd.span(0, 128), rd.span(0, min(BM, int(sums.shape[2])))), K.T @ ds)
    dk[:, :], dv[:, :] = dK, dV


def arguments(steps, columns=64):
    inputs = small(128, 128), small(128, 128, seed=1), small(steps, 64, 128, seed=2), small(steps, 64, dtype=rd.float32)
    return *inputs, blank(steps, 128, columns), blank(128, 128), blank(128, 128)


@pytest.mark.parametrize("steps", [4, 0, 1, 2])
@pytest.mark.sampled(4)
def test_what_a_step_reads_and_writes_in_shared_memory_goes_under_its_products(device, steps):
    plan = device.check(backwards, *arguments(steps), schedule=TWO_GROUPS)
    *_, step = str(plan).split("for step")
    events = re.findall(r"(lags)=|(issue|read|write|store)@math(?! lags)|(wait)@math channel=ds", step)
    order = " ".join("".join(each) for each in events)
    assert order.startswith("read issue issue issue wait lags issue write store")


@pytest.mark.parametrize(("columns", "commands"), [(64, 1), (72, 2)])
@pytest.mark.sampled(2)
def test_rows_of_sums_go_whole_if_their_padding_lies_past_the_array(device, columns, commands):
    plan = device.check(backwards, *arguments(2, columns), schedule=TWO_GROUPS)
    sends = [line for line in plan.source.splitlines() if "if (lane == 0) { tma_add" in line]
    assert {line.count("tma_add") for line in sends} == {commands}


def test_that_padding_takes_only_bytes_that_are_left_over():
    def plan_within(room):
        return backwards.compile(
            *arguments(2), machine=rd.machine("h100").replace(scratchpad_bytes=room), schedule=TWO_GROUPS
        )

    roomy = plan_within(232_448)
    tight = plan_within(roomy.report()["scratchpad_bytes"] - 1)
    assert "padding=8" in str(roomy) and "padding" not in str(tight)
    assert tight.schedule == roomy.schedule


def test_a_plan_that_spills_gives_up_leading_unless_its_schedule_asks_for_that(monkeypatch):
    monkeypatch.setattr(CudaPlan, "_fault_of_build", lambda plan: "it spills" if plan.schedule["lead"] else None)
    fresh = rd.kernel(backwards.__wrapped__)
    assert not fresh.compile(*arguments(2), schedule=TWO_GROUPS).schedule["lead"]
    assert fresh.compile(*arguments(2), schedule={**TWO_GROUPS, "lead": True}).schedule["lead"]
