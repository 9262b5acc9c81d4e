"""Work items of unequal lengths go longest first, however the kernel numbers them."""

import re

import numpy as np
import pytest
from support import Simulator, blank, kernel_from, small

import raddle as rd
from raddle.timing.model import _steps_of_items


@pytest.mark.parametrize(
    "extents, place, stop, masked, order",
    [
        ("4, tiles", "b, item", "min(lengths[b], item * 64 + 64)", False, "axis=1 step=-1"),
        ("tiles, 4", "item, b", "min(lengths[b], item * 64 + 64)", False, "axis=0 step=-1"),
        ("tiles, 4", "item, b", "a.shape[0] - item * 64", False, "axis=0 step=1"),
        ("4, tiles", "b, item", "a.shape[0]", True, "axis=1 step=-1"),  # its hidden steps are skipped
    ],
)
def test_the_longest_items_go_first(extents, place, stop, masked, order):
    kernel = kernel_from(f"""
def f(a, out, lengths):
    tiles = a.shape[0] // 64
    for {place} in rd.parallel({extents}):
        total = rd.zeros((64, 64))
        for n in range(0, {stop}, 64):
            s = a[rd.span(item * 64, 64), :] @ a[rd.span(n, 64), :].T
            total += rd.where(n + rd.arange(64) <= item * 64 + rd.arange(64)[:, None], s, 0.0) if {masked} else s
        out[b, rd.span(item * 64, 64), :] = total
""")
    plan = kernel.compile(small(256, 16), blank(4, 256, 64), np.zeros(4, np.int32), schedule={"cluster": 1})
    assert f"parallel {order}" in plan.ir("order_work")
    assert plan.schedule["dynamic"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "place, order",
    [
        ("p // tiles // H, p // tiles % H, p % tiles", "axis=1 step=-1"),
        ("p // (H * tiles), p // tiles % H, tiles - 1 - p % tiles", "axis=1 step=1"),
        ("p // H % B, p % H, p // (B * H)", "axis=0 step=-1"),
        ("p // (H * tiles), p // tiles % H, p - p // tiles * tiles", "axis=0 step=-1"),  # it stays one axis
    ],
)
def test_items_that_are_numbered_by_hand_are_ordered_as_a_grid(device, place, order):
    kernel = kernel_from(f"""
def f(a, out):
    B, H, L, _ = a.shape
    tiles = rd.cdiv(L, 64)
    for p in rd.parallel(B * H * tiles):
        b, h, i = {place}
        total = rd.zeros((64, 64))
        for n in range(i + 1):
            total += a[b, h, rd.span(i * 64, 64), :] @ a[b, h, rd.span(n * 64, 64), :].T
        out[b, h, rd.span(i * 64, 64), :] = total
""")
    plan = device.check(kernel, small(2, 3, 150, 16), blank(2, 3, 150, 64))
    assert f"parallel {order}" in plan.ir("order_work")


SLOPING = """
def f(a, sums, out):
    for row, i in rd.parallel(out.shape[0], out.shape[1]):
        own, total = a[row, rd.span(i * 64, 64), :], rd.zeros((64, 64))
        for n in range(i + 1):
            s = own @ a[row, rd.span(n * 64, 64), :].T
            rd.atomic_add(sums, (row, n), s)
            total += s
        out[row, i] = total
"""


@pytest.mark.parametrize(
    ("rows", "band", "adds", "last"),
    [(10, 3, False, 4), (8, 3, False, 5), (9, 2, False, 5), (2, 3, False, 2), (9, 2, True, 3), (8, 2, True, 2)],
)
def test_the_last_band_of_a_sloping_grid_is_larger(rows, band, adds, last):
    """It takes 4 rows of 3 items to fill 6 multiprocessors twice. Rows that add to sums only fill up a band."""
    kernel = kernel_from(SLOPING if adds else SLOPING.replace("rd.atomic_add(sums, (row, n), s)", "sums[row, i] = s"))
    given = small(rows, 192, 16), blank(rows, 3, 64, 64), blank(rows, 3, 64, 64)
    machine = rd.machine("h100").replace(multiprocessors=6)
    plan = Simulator().check(kernel, *given, machine=machine, schedule={"band": band, "cluster": 1})
    steps = _steps_of_items(plan._program, given, np.arange(3 * rows, dtype=np.int32))
    heights = [band] * ((rows - last) // band) + [last]
    assert steps.tolist() == [count for height in heights for count in (3, 2, 1) for _ in range(height)]


def test_an_items_own_tiles_leave_l2_before_the_sums_that_it_shares(device):
    given = small(2, 192, 64), blank(2, 3, 64, 64), blank(2, 3, 64, 64, dtype=rd.bfloat16)
    plan = device.check(kernel_from(SLOPING), *given, schedule={"cluster": 1})
    calls = set(re.findall(r"(tma_[a-z_]+)_\dd\([^,]*, (\w+)_map", plan.source))
    assert calls == {("tma_load_once", "a"), ("tma_load", "a"), ("tma_add", "sums"), ("tma_store_once", "out")}
