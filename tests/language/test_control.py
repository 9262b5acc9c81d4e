"""Run-time loops and branches: what they carry, and what they refuse."""

import numpy as np
import pytest
from samples import stepping
from support import blank, kernel_from, refused

import raddle as rd

PROGRAMS = {
    "variables that start as one value": """
a = b = 0
for i in range(n):
    a += i
    b -= 2
result = a * 100 + b""",
    "a swap": """
a, b = 0, 1
for i in range(n):
    a, b = b, a + b
result = a""",
    "nested loops with a falling step": """
result = 0
for i in range(n, -2, -2):
    for j in range(i):
        result += i * j""",
    "branches": """
if n > 3 and n % 2:
    result = 1
elif not n or n == 4:
    result = 2
else:
    result = max(n, 2) if 0 < n < 3 else min(-n, 0)""",
    "floors": "result = (n - 4) // 3 * 100 + (n - 4) % 3 * 10 + 7 // (n - 9) + 7 % (n - 9)",
    "helpers with loops, closures and unrolling": """
def power(base):
    value = 1
    for _ in range(n):
        value = value * base % 1009
    return value
result = sum(power(base) for base in (2, 3))
for extra in [1, 2]:
    result += extra""",
    "a carried tuple": """
state = (0, (1, 2))
for i in range(n):
    state = (state[0] + state[1][0], (state[1][1], i))
result = state[0]""",
}


def indented(body):
    return "".join(f"    {line}\n" for line in body.strip().splitlines())


@pytest.mark.parametrize("name", PROGRAMS)
def test_control_flow_means_what_it_means_in_python(device, name):
    kernel = kernel_from(f"def f(out, n):\n{indented(PROGRAMS[name])}    out[0] = result\n")
    for n in range(7):
        scope, out = {"n": n}, blank(1, dtype=rd.int32)
        exec(PROGRAMS[name], scope)
        device.run(kernel, out, n)
        assert out[0] == scope["result"]


def test_a_function_is_a_compile_time_constant(device):
    @rd.kernel
    def mapped(out, *, function):
        out[:] = function(rd.arange(out.shape[0]))

    for function in (lambda x: x * x), (lambda x: -x):
        out = blank(5)
        device.run(mapped, out, function=function)
        np.testing.assert_array_equal(out, function(np.arange(5)))


@pytest.mark.parametrize(
    ("body", "saying", "at"),
    [
        ("if n:\n    return", "`return` inside a run-time", "return"),
        ("t = 0\nfor i in range(n):\n    t = t + x[0, :]\nx[0, :] = t", "keeps its shape and type", "for"),
        ("for i in range(n):\n    t = i\nx[0, 0] = t", "`t` has no value after the loop", "= t"),
        ("if n:\n    t = 1\nx[0, 0] = t", "both sides", "= t"),
        ("ts = []\nfor i in range(n):\n    ts.append(i)", "changed in place", "for"),
        ("t = 0\nfor i in rd.parallel(4):\n    t = t + 1", "work items are independent", "t + 1"),
        ("for i in range(n):\n    for j in rd.parallel(4):\n        x[i, j] = 0", "outermost", "parallel"),
        (
            "for i in rd.parallel(4):\n    x[i, 0] = 0\nfor j in rd.parallel(4):\n    x[j, 1] = 0",
            "one rd.parallel",
            "j in",
        ),
        ("x[0, :] = rd.zeros(n)", "known at compile time", "zeros"),
        ("if x[0, :] > 0:\n    pass", "must be a scalar", "if"),
        ("x[0, :] = x[0, :] + rd.zeros(5)", r"\(8,\) and \(5,\) do not broadcast", "zeros"),
        ("x[:, :] = x[:, :] @ x[:, :].astype(rd.float16)", "one float type", "@"),
        ("x[0, 0, 0] = 1", "has 2 axes", "0, 0, 0"),
        ("x[0, 0] = x[0.5, 0]", "must be an integer scalar", "0.5"),
        ("x[0, ::2] = 0", "cannot have a step", "::2"),
        ("x[0, 0] = missing", "NameError", "missing"),
        ("t = x[0, :]\nt[0] = 1", "immutable", "t[0]"),
        ("t = x[0, :]", "stores nothing", "def f"),
        ("x[rd.span(0, 2048), rd.span(0, 2048)] = x[rd.span(1, 2048), rd.span(0, 2048)]", "smaller tiles", "2048"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_its_line(body, saying, at):
    refused(kernel_from(f"def f(x, n):\n{indented(body)}"), blank(8, 8), 3, saying=saying, at=at)


def test_tile_functions_are_refused_outside_a_kernel():
    with pytest.raises(rd.CompileError, match="only inside a function decorated"):
        rd.zeros((4, 4))


def test_a_loop_ends_where_its_index_would_wrap(device):
    device.check(stepping, blank(3, dtype=rd.int32), 2**31 - 1)
