"""Python's own features keep their meaning inside a kernel, or are refused."""

import dataclasses
import importlib
import itertools
import os
import time
from collections import deque

import numpy as np
import pytest
from support import blank, kernel_from, refused

import raddle as rd

COUNTS = {"n": 0}


class Tally:
    n = 0


def bump():
    COUNTS["n"] += 1
    return float(COUNTS["n"] > 99)


@pytest.mark.parametrize(
    ("state", "change"),
    [
        (lambda: iter([1.0, 2.0]), next),
        (itertools.count, next),
        (lambda: (float(i) for i in itertools.count()), next),
        (lambda: deque([1.0, 2.0]), deque.popleft),
        (lambda: np.zeros(1), lambda x: np.add(x, 1, out=x)[0]),
        (lambda: None, lambda _: bump()),
        (lambda: None, lambda _: setattr(Tally, "n", Tally.n + 1) or 1.0),
    ],
)
def test_a_change_in_place_that_would_happen_once_is_refused(state, change):
    @rd.kernel
    def looped(out, n):
        held = state()
        for k in range(n):
            out[k] = change(held)

    @rd.kernel
    def chosen(out, n):
        held = state()
        out[0] = change(held) if n > 5 else 0.0

    refused(looped, blank(4), 3, saying="changed in place", at="for k")
    refused(chosen, blank(4), 3, saying="changed in place", at="out[0]")


def test_an_edit_after_the_import_is_never_compiled(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    kernels, helpers = tmp_path / "edited_kernels.py", tmp_path / "edited_helpers.py"
    helpers.write_text("def one():\n    return 1\n")
    kernels.write_text(
        "import raddle as rd\nfrom edited_helpers import one\n"
        "@rd.kernel\ndef own(o):\n    o[0] = 1\n@rd.kernel\ndef helped(o):\n    o[0] = one()\n"
    )
    module = importlib.import_module("edited_kernels")
    for path in kernels, helpers:
        path.write_text(path.read_text().replace(" 1\n", " 222\n"))
        os.utime(path, (time.time() + 5,) * 2)
    module.own(out := blank(1))
    assert out[0] == 1
    refused(module.helped, out, saying="has changed since one was imported", at="def one")


def test_dataclass_constants_that_only_compare_equal_compile_apart():
    factor = dataclasses.make_dataclass("Factor", ["by"], frozen=True)
    kernel = kernel_from("def f(x, out, *, factor):\n    out[:] = x[:] * factor.by\n")
    for by, want in (2, -56), (2.0, 200):
        kernel(np.array([100], np.int8), out := blank(1), factor=factor(by))
        assert out[0] == want


def test_private_attributes_of_a_helper():
    class Scaled:
        __by = 3.0

        def __call__(self, x):
            return x * self.__by

    kernel_from("def f(out, *, g):\n    out[...] = g(out[...])\n")(out := blank(2), g=Scaled())
    assert list(out) == [231, 231]


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("out[:] = rd.cdiv(x[:], 3)", [1, 2, 3, 85]),
        ("d = x.shape[0] // 2; out[0:2] = x[1 * d : 2 * d]", [9, 255, 77, 77]),
        ("for k in reversed(range(0, n, 2)): out[k] = out[k + 2] + 1", [2, 77, 1, 77]),
        ("out[0] = rd.arange(1)[0] < n", [1, 77, 77, 77]),
    ],
)
def test_small_cases_against_python(device, body, want):
    kernel = kernel_from(f"def f(x, out, n):\n    {body}\n")
    device.run(kernel, *(arguments := (np.array([1, 4, 9, 255], np.uint8), blank(4), 3)))
    assert list(arguments[1]) == want
    assert kernel.compile(*arguments).binary


def test_cdiv_rounds_up_at_both_ends_of_32_bits(device):
    kernel = kernel_from(
        "def f(x, out, n):\n"
        "    out[0, :], out[1, :], out[2, :] = rd.cdiv(x[:], 2), rd.cdiv(x[:], -3), rd.cdiv(x[:], n)\n"
        "    for i in range(x.shape[0]):\n"
        "        out[3, i], out[4, i] = rd.cdiv(x[i], 2), rd.cdiv(max(x[i], x[0]) * 1, n)\n"
    )
    numbers = [-(2**31), -(2**31) + 1, -7, -1, 0, 1, 7, 2**31 - 1]
    device.run(kernel, np.int32(numbers), out := blank(5, 8, dtype=rd.int32), 7)
    assert out.tolist() == [[-(-x // divisor) for x in numbers] for divisor in (2, -3, 7, 2, 7)]


@pytest.mark.parametrize(
    ("body", "saying"),
    [
        ("if n > 5: raise ValueError", "`raise` inside a run-time loop or branch"),
        ("assert out.shape[0] == 4", "check sizes before the call"),
        ("rd.ops.matmul(out, out)", "cannot launch a kernel or an op"),
        ("out[0] = len(out)", "out is an array"),
    ],
)
def test_refusals_say_what_to_do(body, saying):
    refused(kernel_from(f"def f(out, n):\n    {body}\n"), blank(4), 3, saying=saying, at=body)
