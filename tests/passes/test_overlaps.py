"""An operand that another one holds is not fetched again, and one that only looks so is."""

import random

import numpy as np
import pytest
from support import Simulator, blank, kernel_from, small

TEMPLATE = """
def f(a, x, y, tokens, first, second, end):
    one, other = rd.zeros(first.shape), rd.zeros(second.shape)
    for n in range(0, 128, 64):
        rows, t = rd.span(n, 64), tokens[rd.span(n, 64)]
        one += a[:, :] @ ({0})
        {between}
        other += a[:, :] @ ({1})
    first[:, :], second[:, :] = one, other
"""


def check(device, operands, widths=(128, 64), between="pass", schedule=None):
    """Runs two products with these right operands, and returns whether one was taken from the other."""
    kernel = kernel_from(TEMPLATE.format(*operands, between=between))
    tokens = np.random.default_rng(0).integers(-9, 140, 129, np.int32)
    inputs = small(64, 64), small(130, 200), small(130, 200, seed=1), tokens
    plan = device.check(kernel, *inputs, *(blank(64, width) for width in widths), 100, schedule=schedule)
    return plan.ir("share_loads") != plan.ir("expand")


@pytest.mark.sampled(7)
@pytest.mark.parametrize(
    "operands",
    [
        ("x[rows, :128]", "x[rows, 64:128]"),
        ("x[t, 128:256]", "x[t[None, :], 192 + rd.arange(64)[:, None]].T"),
        ("x[t + 1, :128] * y[rows, 0][:, None]", "x[t + 1, :64] * y[rows, 0][:, None]"),
        ("x[rd.span(n, 64, stop=end), :128]", "x[rd.span(n, 64, stop=end), :64]"),
    ],
)
def test_a_part_is_sliced_from_the_whole(device, operands):
    assert check(device, operands)


@pytest.mark.long
def test_a_part_may_come_first():
    assert check(Simulator(), ("x[t + 1, 64:128]", "x[t + 1, :128]"), widths=(64, 128))


@pytest.mark.long
def test_a_whole_that_comes_late_may_be_made_from_a_part_of_another():
    between = "part = x[rows, :128]; other += a[:, :] @ part + (a[:, :] @ x[rows, :192])[:, :128]"
    assert check(Simulator(), ("x[rows, :64] * 2", "part * 2"), (64, 128), between)


@pytest.mark.long
def test_an_array_that_is_written_is_loaded_again():
    assert not check(Simulator(), ("x[rows, :128]", "x[rows, :64]"), between="x[rows, :64] = y[rows, :64]")


@pytest.mark.long
def test_a_schedule_can_keep_both_loads():
    assert not check(Simulator(), ("x[rows, :128]", "x[rows, :64]"), schedule={"compact": False})


ROWS = ["rows", "rd.span(n + 1, 64)", "rd.span(n, 64, stop=end)", "t", "t + 1", "t - 1", "tokens[rd.span(n + 1, 64)]"]
FORMS = ["{}", "-{}", "{} * 2", "{} * 3", "2 - {}", "{} - 2", "{} * y[rows, 0][:, None]", "{} * y[rows, 1][:, None]"]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize("seed", range(24))
def test_operands_that_differ_in_one_way_keep_their_own_elements(seed):
    chance = random.Random(seed)
    choices = [["x", "y"], ROWS, [-64, 0, 8, 64, 128], FORMS]
    whole = [chance.choice(options) for options in choices]
    part, changed = list(whole), seed % len(choices)
    part[changed] = chance.choice([option for option in choices[changed] if option != whole[changed]])
    operands = [
        form.format(f"{array}[{rows}, rd.span({start}, {width})]")
        for (array, rows, start, form), width in ((whole, 128), (part, 64))
    ]
    assert check(Simulator(), operands) == (part[2] == whole[2] + 64)
