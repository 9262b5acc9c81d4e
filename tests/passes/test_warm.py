"""A loader whose ring has no spare slot asks L2 for each tile before it waits."""

import pytest
from support import blank, kernel_from, sass, small

import raddle as rd

PRODUCT = """
def f(a, b, c, length):
    for i in rd.parallel(rd.cdiv(a.shape[0], 64)):
        rows, acc = rd.span(i * 64, 64), rd.zeros((64, 128))
        for k in range(0, length, 64):
            acc += a[rows, rd.span(k, 64)] @ b[rd.span(k, 64, stop=length), :]
        c[rows, :] = acc
"""
ARGUMENTS = small(100, 256), small(256, 128), blank(100, 128), 200


def test_a_warmed_loop_means_what_its_plain_loop_means(device):
    plan = device.check(kernel_from(PRODUCT), *ARGUMENTS, schedule={"warm": True, "cluster": 1})
    assert plan.schedule["warm"]


def test_each_piece_is_asked_for_once_and_only_if_the_schedule_says_so():
    kernel = kernel_from(PRODUCT)
    plain, warmed = (kernel.compile(*ARGUMENTS, schedule={"cluster": 1} | more) for more in ({}, {"warm": True}))
    assert not plain.schedule["warm"] and "UTMAPF" not in sass(plain)
    assert sass(warmed).count("UTMAPF") == sass(warmed).count("UTMALDG") > 0


def test_other_gpus_have_no_such_choice():
    with pytest.raises(rd.CompileError, match="no such choice as warm"):
        kernel_from(PRODUCT).compile(*ARGUMENTS, schedule={"warm": True}, machine="a100")
