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
