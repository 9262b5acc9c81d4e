"""Means, positions of extremes, sorts, the top k, and scans."""

import numpy as np
import pytest
from numpy_words import check_words
from support import Simulator, blank, kernel_from, refused, small

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
each_shape = pytest.mark.parametrize("shape", [(5, 13), (16, 64), (2, 300)], ids=str)


def awkward(*shape):
    """Floats with many ties, and with infinities and NaN in some rows. The last row is all -inf."""
    x = small(*shape, dtype=rd.float32, most=9)
    x[0, [3, 7]], x[0, 5], x[0, 9], x[-1] = np.nan, np.inf, -np.inf, -np.inf
    return x


@each_shape
@pytest.mark.sampled(4)
def test_positions_of_extremes(device, shape):
    texts = [
        "x.argmax(1)",
        "x.argmin(1, keepdims=True)",
        "x.argmax(0)",
        "x.argmax()",
        "n.argmin()",
        "(n > 0).argmax(1)",
    ]
    check_words(device, texts, x=awkward(*shape), n=small(*shape, dtype=rd.int8, most=100))


def test_any_all_and_mean(device):
    texts = ["(n > 1).any(0)", "n.all(1, keepdims=True)", "n.any()", "(n < 9).all()", "n.mean(0)", "n[:, :4].mean()"]
    check_words(device, texts, n=small(4, 13, dtype=rd.int32))


@each_shape
@pytest.mark.parametrize(
    "texts", [["rd.sort(x)"], ["rd.sort(x, 0, descending=True)", "rd.sort(n[1])"]], ids=["rows", "others"]
)
@pytest.mark.sampled(7)
def test_sorts(device, shape, texts):
    check_words(device, texts, x=awkward(*shape), n=small(*shape, dtype=rd.int8, most=100))


@each_shape
@pytest.mark.parametrize("k", [1, 4, "x.shape[1] - 1"])
@pytest.mark.sampled(10)
def test_the_top_k_has_distinct_positions_and_breaks_ties_by_them(device, shape, k):
    check_words(device, ["values", "positions"], f"values, positions = rd.topk(x, {k})", x=awkward(*shape))


def test_the_top_k_of_a_long_row_is_a_loop(device):
    plan = check_words(device, ["values", "positions"], "values, positions = rd.topk(x, 20)", x=awkward(2, 3000))
    assert len(plan._program.find("max")) <= 2


def test_the_top_k_of_the_least_integers():
    n = np.int32([[-(2**31)] * 5 + [7]])
    check_words(Simulator(), ["values", "positions"], "values, positions = rd.topk(n, 3)", n=n)


LINEAR = "lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1])"  # which is not commutative


@pytest.mark.parametrize(("shape", "axis"), [((5, 13), 1), ((37, 8), 0), ((64, 64), 1), ((1, 3000), 1)], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.sampled(9)
def test_a_scan_solves_a_linear_recurrence(device, shape, axis, reverse):
    signs = np.where(small(*shape, dtype=rd.int32) < 0, -1, 1).astype(np.float32)
    setup = f"_, h = rd.scan({LINEAR}, (a, b), {axis}, reverse={reverse})"
    check_words(device, "h", setup, a=signs, b=small(*shape, dtype=rd.float32, seed=1))


@pytest.mark.parametrize("extent", [1, 2, 3, 6, 7, 8, 9, 17])
def test_scans_and_sorts_of_any_extent(extent):
    texts = ["rd.scan(lambda a, b: a + b, x, 1)", "rd.scan(lambda a, b: a + b, x, -1, True)", "rd.sort(x)"]
    check_words(Simulator(), texts, x=small(2, extent, dtype=rd.float32, most=99))


def test_every_warp_scans_its_own_part_of_a_long_row():
    plan = check_words(Simulator(), "rd.scan(rd.maximum, x, 0)", x=small(4096, dtype=rd.float32, most=999))
    combining = [op for op in plan._program.find("maximum") if op.result.size == 4096]
    assert len(combining) == 12
    assert all(op.result.registers.innermost.warps == op.role.warps > 1 for op in combining)


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ("rd.topk(t, 9)[0]", "a constant k from 1 to 8, not 9"),
        ("rd.sort(t > 0)", "takes a tile of numbers"),
        ("rd.sort(t, 2)", "has no axis 2"),
        ("rd.scan(lambda a, b: a[0], (t, t), 0)[0]", "must give 2 tiles"),
        ("rd.scan(lambda a, b: a < b, t, 0)", "convert it before the scan"),
        ("rd.scan(max, 3, 0)", "a tile or a tuple of tiles"),
        ("t.argmax((0, 1))", "has no axis"),
    ],
)
def test_refusals(text, saying):
    kernel = kernel_from(f"def f(x):\n    t = x[:, :]\n    x[0, 0] = ({text}).sum()")
    refused(kernel, blank(4, 8), saying=saying, at=text)


@pytest.mark.parametrize("shape", [(8192,), (3, 2500)], ids=str)
@pytest.mark.sampled(3)
def test_the_warps_share_the_running_sum_of_a_long_row(device, shape):
    x = small(*shape, dtype=rd.float32, most=9)
    x[..., -300] = np.inf
    plan = check_words(device, "x.cumsum(-1)", x=x)
    largest = max((op.result for op in plan._program.find("cumsum")), key=lambda tile: tile.size)
    assert largest.registers.outermost.warps == largest.role.warps > 1
