"""Where a loop puts its minus signs changes neither the code nor the results."""

import numpy as np
import pytest
from support import blank, kernel_from, normal

import raddle as rd

TEMPLATE = """
def f(x, y, out, c):
    s, m = x[:, :], y[:]
    out[:, :] = {}
"""
# Each spelling, and the plain one that it must become.
SPELLINGS = [
    ("s + -m[:, None]", "s - m[:, None]"),
    ("(-m)[:, None] + s", "s - m[:, None]"),
    ("-s + -m", "-s - m"),
    ("-m + -s", "-s - m"),
    ("s + m * -1", "s - m"),
    ("s + (-m * c)[:, None]", "s - (m * c)[:, None]"),
    ("s + -c * m", "s - c * m"),
    ("s + m / -3.0", "s - m / 3.0"),
    ("s + -s.T", "s - s.T"),
    ("rd.exp(-(m - s))", "rd.exp(s - m)"),
    ("rd.exp2((m - s) * -c)", "rd.exp2((s - m) * c)"),
    ("rd.exp(-(m + -s) / 2)", "rd.exp((s - m) / 2)"),
]
UNCHANGED = ["-(m - s)", "s + -m * -2", "s + -m * s", "rd.exp(-(m - s) * -2)", "rd.exp(-(m + s))", "s + -c"]


def arguments():
    """Some of the differences are 0."""
    x, y = normal(16, 16, dtype=rd.float32), normal(16, dtype=rd.float32, seed=1)
    x[0], x[1, :4], y[:2] = y, (0.0, -0.0, 0.0, -0.0), (0.0, -0.0)
    return x, y, blank(16, 16), 0.7


def kinds(text):
    """The kinds of the ops, once the signs are settled."""
    listing = kernel_from(TEMPLATE.format(text)).compile(*arguments()).ir("simplify")
    return [line.split(" = ")[1].split()[0] for line in listing.splitlines() if " = " in line]


@pytest.mark.parametrize(("text", "plain"), SPELLINGS)
def test_it_becomes_a_subtraction(text, plain):
    assert kinds(text) == kinds(plain)


@pytest.mark.parametrize("text", [text for text, _ in SPELLINGS] + UNCHANGED)
def test_the_bits_are_those_of_the_plain_loop(text):
    kernel, got, want = kernel_from(TEMPLATE.format(text)), arguments(), arguments()
    kernel(*got)
    kernel.reference(*want)
    if "exp" in text:  # which later passes turn into `exp2`
        np.testing.assert_allclose(got[2], want[2], rtol=2e-6)
    else:
        assert got[2].tobytes() == want[2].tobytes()
