"""What is given up, and in what order, when the scratchpad is short."""

import re

import pytest
from support import blank, kernel_from, refused, small

import raddle as rd
from raddle.kernels.attention import attention
from raddle.kernels.matmul import matmul


def within(scratchpad_bytes):
    """A small H100 with so much scratchpad."""
    return rd.machine("h100").replace(scratchpad_bytes=scratchpad_bytes, multiprocessors=2)


def offsets(plan):
    """Where each buffer starts, by its name."""
    return {buffer["name"]: buffer["offset"] for buffer in plan.report()["buffers"]}


@pytest.mark.parametrize(
    ("budget", "depth", "given_up"),
    [
        (220000, 4, "second staging slot"),
        (170000, 3, "slot 4"),
        (100000, 2, "slot 3"),
        (70000, 1, "between steps"),
    ],
)
def test_the_cheapest_thing_is_given_up_first(device, budget, depth, given_up):
    arguments = small(384, 320), small(320, 512), blank(384, 512, dtype=rd.bfloat16)
    report = device.check(matmul, *arguments, machine=within(budget), schedule={"cluster": 1}).report()
    assert report["scratchpad_bytes"] <= budget
    assert report["channels"][0]["depth"] == depth
    assert given_up in " ".join(report["given_up"])


def test_overlap_is_priced_against_the_spare_slot_that_it_takes():
    arguments = [rd.spec((4096, 4096), rd.bfloat16)] * 3
    assert matmul.compile(*arguments, machine=within(100000)).schedule["overlap"] is False
    plan = matmul.compile(*arguments, machine=within(100000), schedule={"overlap": True, "cluster": 2})
    assert "straight from" in " ".join(plan.report()["given_up"])


def test_in_the_end_it_refuses_with_a_bill():
    arguments = [rd.spec((512, 512), rd.bfloat16)] * 3
    bill = r"(?s)h100 has 40,000.*a: 1 x 16,384.*b: 1 x 32,768.*barriers"
    refused(matmul, *arguments, machine=within(40000), saying=bill, at="@rd.kernel")


def test_the_output_leaves_through_the_bytes_of_the_queries(device):
    q, k, v = small(3, 1, 500, 2, 128)
    arguments, machine = (q, k, v, blank(*q.shape, dtype=rd.bfloat16), None, 0.1), within(165000)
    plan = device.check(attention, *arguments, causal=True, machine=machine, tolerance=2e-2)
    assert offsets(plan)["staging"] == offsets(plan)["q"]
    assert plan.schedule["depths"]["k"] == plan.schedule["depths"]["v"] == 2


def test_consecutive_loops_in_different_roles_share_bytes(device):
    @rd.kernel
    def phases(a, b, w, out, n):
        for item in rd.parallel(5):
            acc = rd.zeros((64, 128))
            for k in range(n):
                acc += a[item + k, :, :] @ b[k, :, :]
            for k in range(n):
                with rd.role("scaler"):
                    t = w[k, :, rd.span(item % 2 * 8, 128)] * 2
                acc += acc.astype(rd.int32).astype(rd.int8).astype(a.dtype) @ t
            out[item, :, :] = acc

    arguments = small(9, 64, 128), small(4, 128, 128), small(4, 128, 136), blank(5, 64, 128), 4
    plan = device.check(phases, *arguments, machine=within(110000), schedule={"cluster": 1})
    assert sum(buffer["bytes"] for buffer in plan.report()["buffers"]) > 160000
    assert any("share bytes" in note for note in plan.report()["given_up"])


@pytest.mark.parametrize("budget", range(40000, 200001, 20000))
@pytest.mark.sampled(10)
def test_a_tight_plan_comes_back_from_its_schedule_or_its_depths(budget):
    q = rd.spec((1, 512, 2, 64), rd.bfloat16)
    options = {"causal": True, "BN": 64, "machine": within(budget)}
    plan = attention.compile(q, q, q, q, None, 0.1, **options)
    assert str(attention.compile(q, q, q, q, None, 0.1, **options, schedule=plan.schedule)) == str(plan)
    depths = plan.schedule["depths"]
    assert attention.compile(q, q, q, q, None, 0.1, **options, schedule={"depths": depths}).schedule["depths"] == depths


def test_only_what_was_given_up_is_listed():
    report = matmul.compile(*[rd.spec((512, 512), rd.bfloat16)] * 3, machine=within(85000)).report()
    assert "overlap between steps" in report["given_up"]
    assert not any("vector work" in note for note in report["given_up"])


def test_a_bill_blames_a_pinned_depth():
    arguments = [rd.spec((512, 512), rd.bfloat16)] * 3
    refused(matmul, *arguments, schedule={"depths": {"a+b": 16}}, saying="leave the depths", at="@rd.kernel")


def test_a_ring_is_deep_enough_for_the_second_side_of_a_branch(device):
    """The pipeline holds a slot into the next step, whose `else` takes one more."""

    @rd.kernel
    def either(a, b, out, n):
        def tile(x, row, column, rows):
            return x[rd.span(row, rows), rd.span(column, 24)]

        acc, y, row = rd.zeros((16, 24)), rd.zeros((16, 24)), rd.zeros((16, 1))
        for k in range(n):
            if k % 2 == 0:
                y = rd.minimum(acc, y)
            elif k > 1:
                y = -y
            else:
                row = row + 1
                y = rd.minimum((tile(b, k, 1, 16) * row.astype(a.dtype)) @ -tile(b, k, 2, 24).T, 1.0)
            left = a[rd.span(k, 24), 8:24].T * 2
            acc = y + (tile(b, 1, 8, 16) * 2) @ tile(a, k, 0, 24) + left @ -tile(b, k, 8, 24)
        out[0, :, :], out[1, :, :] = acc, y

    device.check(either, small(64, 64), small(72, 64).T, blank(2, 16, 24), 4)


TILED = """
def f(a, b, out, *, BM=128, BN=128, BK=64, fast=True):
    assert BN >= 128
    for i, j in rd.parallel(rd.cdiv(a.shape[0], BM), rd.cdiv(b.shape[1], BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        acc = rd.zeros((BM, BN), rd.float32)
        for k in range(0, a.shape[1], BK):
            acc += a[rows, rd.span(k, BK)] @ b[rd.span(k, BK), columns]
        out[rows, columns] = acc
"""


@pytest.mark.parametrize(("depth", "advice"), [(256, ["BM=64", "BK=128"]), (1024, ["BK=256, BM=64", "BK=128"])])
def test_the_bill_names_constants_that_would_fit(depth, advice):
    kernel = kernel_from(TILED)
    arrays = [rd.spec((4096, 4096), dtype) for dtype in (rd.bfloat16, rd.bfloat16, rd.float32)]
    with pytest.raises(rd.CompileError, match=r"(?s)rtx4090 has 101,376.*b: 1 x") as caught:
        kernel.compile(*arrays, machine="rtx4090", BK=depth)
    assert caught.value.reason.partition("It would fit with ")[2].split(", or with ") == advice
    for way in advice:
        constants = {"BK": depth} | {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", way)}
        assert kernel.compile(*arrays, machine="rtx4090", **constants).report()["scratchpad_bytes"] <= 101_376
