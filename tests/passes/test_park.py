"""A computed operand that a loop does not change can wait in the scratchpad, and does if that is clearly faster."""

from math import inf

import pytest
from support import blank, small

import raddle as rd


@rd.kernel
def scaled_queries(q, k, out, *, inside):
    for i in rd.parallel(q.shape[0] // 64):
        rows, acc = rd.span(i * 64, 64), rd.zeros((64, 64))
        queries = q[rows, :] * 2
        for n in range(0, k.shape[0], 64):
            if n != 64:
                acc += (q[rows, :] + 1 if inside else queries) @ k[rd.span(n, 64), :].T
        out[rows, :] = acc


@pytest.mark.sampled(3)
@pytest.mark.parametrize("inside", [False, True])
def test_a_parked_operand_is_written_once_before_the_loop(device, inside):
    arguments = small(128, 64), small(256, 64), blank(128, 64)
    schedule = {"park": True, "roles": {"math": 1}}
    plan = device.check(scaled_queries, *arguments, inside=inside, schedule=schedule)
    before, _, loop = plan.ir("place").partition(" = for ")
    assert "stash" in before and "stash" not in loop
    assert plan.schedule["park"]


@rd.kernel
def changing(q, k, out):
    acc = rd.zeros((64, 64))
    for n in range(0, k.shape[0], 64):
        acc += (q[rd.span(n, 64), :] * 2) @ k[rd.span(n, 64), :].T
    out[:, :] = acc


def test_an_operand_that_changes_is_not_parked():
    plan = changing.compile(small(128, 64), small(128, 64), blank(64, 64), schedule={"park": True})
    assert not plan.schedule["park"]


@rd.kernel
def attention(q, k, v, out, scale):
    for h, i in rd.parallel(q.shape[0], q.shape[1] // 128):
        rows = rd.span(i * 128, 128)
        queries = (q[h, rows, :] * scale).astype(q.dtype)
        m, total, acc = rd.full((128, 1), -inf), rd.zeros((128, 1)), rd.zeros(queries.shape)
        for n in range(0, k.shape[1], 64):
            s = queries @ k[h, rd.span(n, 64), :].T
            new = rd.maximum(m, s.max(axis=1, keepdims=True))
            p, shrink, m = rd.exp2(s - new), rd.exp2(m - new), new
            total = total * shrink + p.sum(axis=1, keepdims=True)
            acc = acc * shrink + p.astype(v.dtype) @ v[h, rd.span(n, 64), :]
        out[h, rows, :] = acc / total


@pytest.mark.long
def test_wide_queries_are_parked_so_that_nothing_spills():
    plan = attention.compile(*[rd.spec((32, 4096, 256), rd.bfloat16)] * 4, 0.1)
    assert plan.schedule["park"]
    assert plan.report()["spilled_bytes"] == 0
