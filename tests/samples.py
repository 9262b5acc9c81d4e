"""Kernels that the tests of both back ends use."""

import numpy as np
from support import blank, small

import raddle as rd


@rd.kernel
def stepping(out, n):
    for place, steps in enumerate([range(-n, n, 2**30), range(n - 5, n, 4), range(9 - n, -n, -7)]):
        count = 0
        for i in steps:
            count += 1 + i % 2 * 10
        out[place] = count


@rd.kernel
def gathering(x, picks, out):
    i, j = rd.arange(24)[:, None], rd.arange(40)
    for item in rd.parallel(2):
        rows = picks[item + i]
        for place, tile in enumerate([x[rows, j], x[j - 3, i + item], x[i - j, i], x[rows, 2], x[j, j], x[i, j + 30]]):
            out[item, place, :, :] = tile


GATHERED = small(30, 50, most=100), np.int32([3, -1, 29, 30, 2**31 - 1, -(2**31)] * 4), blank(2, 6, 24, 40)
