"""Work items of unequal lengths go longest first, however the kernel numbers them."""

import numpy as np
import pytest
from support import blank, kernel_from, small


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
