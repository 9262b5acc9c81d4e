"""A scalar of 64 bits keeps them all, wherever it goes."""

import numpy as np
from support import blank, small

import raddle as rd


@rd.kernel
def from_a_sum(a, b, parts, out, total):
    whole = int(parts[:].sum())
    acc = rd.zeros((64, 64))
    for k in range((whole >> 32).astype(rd.int32)):
        acc += a[k + (whole & 1), :, :] @ b[k, :, :]
    out[:, :] = acc
    total[0] = whole


def test_it_passes_between_roles(device):
    arguments = small(4, 64, 64), small(4, 64, 64, seed=1), np.array([2**33, 2**32, 1]), blank(64, 64)
    plan = device.check(from_a_sum, *arguments, total := blank(1, dtype=rd.int64))
    from_a_sum.reference(*arguments, total)
    assert total[0] == 3 * 2**32 + 1
    assert "at<i64>" in plan.source


@rd.kernel
def ranges(bounds, out):
    start, stop, step = bounds[0], bounds[1], bounds[2]
    first = second = third = rd.zeros((), rd.int64)
    for k in range(start, stop, 2**20):
        first += k
    for k in range(stop, start, step):
        second += k
    for k in range(2**40, 0, -(2**38)):
        third += k
    out[0], out[1], out[2] = first, second, third


def test_a_range_may_go_beyond_int32(device):
    start, stop, step = 2**33 - 5, 2**33 + 2**22, -(2**21) - 1
    device.run(ranges, np.array([start, stop, step]), out := blank(3, dtype=rd.int64))
    assert out.tolist() == [sum(range(start, stop, 2**20)), sum(range(stop, start, step)), 10 * 2**38]
