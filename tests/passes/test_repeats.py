"""A gather that only repeats the elements of a window, as quantised weights and their scales do, is loaded as that."""

import numpy as np
import pytest
from support import Simulator, blank, kernel_from, small

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")

SOURCE = """
def f(x, bytes_, words, scales, groups, y, *, BN=128):
    for j in rd.parallel(2):
        n, acc = j * BN + rd.arange(BN), rd.zeros((64, BN))
        for start in range(0, x.shape[1], 128):
            k = (start + rd.arange(128))[:, None]
            acc += x[:, rd.span(start, 128)] @ ({}).astype(rd.bfloat16)
        y[:, rd.span(j * BN, BN)] = acc
"""
NIBBLES = "(bytes_[n, k // 2] >> (k % 2 * 4) & 15)"
WEIGHTS = [
    f"({NIBBLES} - 8) * scales[k // 128, n]",
    "(words[k >> 3, n] >> (k & 7) * 4 & 15) * scales[k // 32, n]",
    "(words[k, n // 8] >> n % 8 * 4 & 3) * scales[k // 64, n]",
    "bytes_[n, k // 4] % 4 - (words[k // 128, n // 8] & 3)",
    f"{NIBBLES} * scales[k // 128, groups[n]]",
    f"{NIBBLES} * scales[k // 256, n // 128]",
    "scales[k // 16, n]",
]


def arguments():
    chance = np.random.default_rng(0)
    bytes_ = chance.integers(0, 256, (250, 176), np.uint8)
    words = chance.integers(-(2**31), 2**31, (300, 256), np.int32)
    return small(64, 384), bytes_, words, small(20, 248), chance.integers(-1, 250, 256, np.int32), blank(64, 256)


def gathered_matrices(plan):
    return [op for op in plan._program.find("gather") if op.result.size > max(op.result.shape)]


@pytest.mark.sampled(7)
@pytest.mark.parametrize("weights", WEIGHTS)
def test_the_loader_fetches_each_element_once(device, weights):
    plan = device.check(kernel_from(SOURCE.format(weights)), *arguments())
    assert not gathered_matrices(plan) and not plan._program.slow_paths
    assert "gatherer" not in [role.name for role in plan._program.roles]


@pytest.mark.long
@pytest.mark.parametrize("schedule", [{"stream": False}, {"prefetch": False}, {"transpose": False}, {"gather": False}])
def test_under_any_schedule(device, schedule):
    device.check(kernel_from(SOURCE.format(WEIGHTS[1])), *arguments(), schedule=schedule)


@pytest.mark.long
def test_with_padding(device):
    device.check(kernel_from(SOURCE.format(WEIGHTS[2])), *arguments(), BN=96)


def test_the_slices_of_a_short_product_read_their_own_elements():
    x, *others, _ = arguments()
    few_rows = kernel_from(SOURCE.format(WEIGHTS[0]).replace("(64, BN)", "(8, BN)"))
    assert Simulator().check(few_rows, x[:8], *others, blank(8, 256)).schedule["prefetch"]


def test_a_window_that_tma_cannot_address_is_a_few_stripes_or_else_a_gather():
    plan = Simulator().check(kernel_from(SOURCE.format("bytes_[n, k // 16] % 4")), *arguments())
    assert plan._program.find("stripes") and not gathered_matrices(plan)
    plan = Simulator().check(kernel_from(SOURCE.format("bytes_[n, k // 8 + 1] % 4")), *arguments())
    assert gathered_matrices(plan)


def test_a_start_that_is_a_quotient_is_known_to_be_aligned():
    plan = Simulator().check(kernel_from(SOURCE.format("bytes_[n, start // 2 + k - start] % 4")), *arguments())
    assert not plan._program.slow_paths
    spanned = "bytes_[rd.span(j * BN, BN), rd.span(start // 2, 128)].T % 4"
    plan = Simulator().check(kernel_from(SOURCE.format(spanned)), *arguments())
    assert not plan._program.slow_paths and any("bytes_" in name for name in plan.schedule["depths"])
