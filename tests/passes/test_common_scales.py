"""A scalar that scales both a product and what that is added to is applied once, to their sum."""

import pytest
from support import blank, kernel_from, small

import raddle as rd

KERNEL = """
def f(a, b, x, out, other, s, t):
    A, B, X = a[:, :], b[:, :], x[:, :]
    {}
"""
SHARED = [
    "out[:, :] = X * s + A @ B * s",
    "out[:, :] = s * (A @ B) + X * s",
    "out[:, :] = A @ B * 0.5 + B @ A * 0.5",
]
APART = [
    "out[:, :] = X * s + A @ B * t",
    "out[:, :] = X * 0.5 + A @ B * -0.5",
    "out[:, :] = x[0, :] * s + A @ B * s",
    "out[:, :] = X * x[0, :] + A @ B * x[0, :]",
    "P = A @ B; out[:, :] = X * s + P * s; other[:, :] = P",
    "P = A @ B * s; out[:, :] = X * s + P; other[:, :] = P",
]


@pytest.mark.parametrize("statement", SHARED + APART)
@pytest.mark.sampled(4)
def test_only_a_scalar_that_both_terms_share_is_taken_out(device, statement):
    arrays = small(64, 64), small(64, 64, seed=1), small(64, 64, dtype=rd.float32), blank(64, 64), blank(64, 64)
    plan = device.check(kernel_from(KERNEL.format(statement)), *arrays, -2.0, 3.0)
    assert plan.ir(after="simplify").count("= mul") == (1 if statement in SHARED else 2)
