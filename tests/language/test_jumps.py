"""`while`, `break`, `continue` and run-time steps give what plain Python gives, or are refused at their lines."""

import functools
import textwrap

import numpy as np
import plain
import pytest
from random_control import random_source
from support import Simulator, blank, copies, kernel_from, refused, small

import raddle as rd
from raddle.ir.carrying import condition_place

DIGITS = np.int32([3, 1, 4, 1, 5, 9, 2, 6])

SCALAR_PROGRAMS = {
    "a count up": """
        k = 1
        while k < n:
            out[k] = a[k]
            k += 2
        out[0] = k""",
    "a count down to a loaded bound": """
        while n - 1 >= a[1] - 2:
            n -= 1
            out[n + 1] = n
        else:
            out[7] = n""",
    "a count by a run-time step": """
        k = 0
        while k <= 6:
            out[k] = k
            k += n + 1
        out[7] = k""",
    "a count by a step that goes the wrong way": """
        k, steps = 0, 0
        while k < n:
            k += n - 3
            steps += 1
            if steps == 5:
                break
        out[0], out[1] = k, steps""",
    "a bound that the loop stores to": """
        k, out[0] = 0, n
        while k < out[0]:
            out[0] = out[0] - 1
            k += 1
        out[1] = k""",
    "a bound that changes after the first step": """
        k, end = 0, a[0]
        while k < end:
            k, end = k + 1, n
        out[0] = k""",
    "collatz": """
        x, steps = n + 1, 0
        while x != 1:
            x = 3 * x + 1 if x % 2 else x // 2
            steps += 1
        out[0] = steps""",
    "a loop that counts the work items": """
        items = 1
        while items < n:
            items *= 2
        for i in rd.parallel(items):
            out[i] = items""",
    "a test in the middle": """
        while True:
            last = a[n]
            if last > 4:
                break
            n += 1
        out[0], out[1] = last, n""",
    "a condition that stores, and is not evaluated after a break": """
        def goes_on(k):
            out[0] = out[0] + 1
            return k < 4
        k = n - n
        while goes_on(k):
            if k == n:
                break
            k += 1
        else:
            out[1] = 1""",
    "a search": """
        i = -1
        for i in range(n):
            if a[i] > 3:
                break
        else:
            out[1] = 5
        for j in range(8):
            if a[j] > n:
                break
        out[0], out[2] = i, j""",
    "jumps deep in branches": """
        for i in range(8):
            if a[i] > 2:
                if i == n:
                    break
                if i > n:
                    continue
                out[i] = 1
            elif n == 2:
                continue
            out[i] = out[i] + 10""",
    "leaving two loops": """
        total = 0
        for i in range(4):
            for j in range(i):
                total += j + 1
                if total > n:
                    break
            else:
                continue
            break
        out[0] = total""",
    "an unrolled loop": """
        for size in (1, 2, 3, 4):
            if size == n:
                continue
            out[rd.span(0, size)] = rd.arange(size) + size
            if a[size] > n:
                break
        else:
            out[6] = 1
        out[7] = size""",
    "a generator that stores": """
        def items():
            for k in (0, 1, 2):
                out[k] = k
                yield k
            out[3] = 3
        for k in items():
            if k == n:
                break""",
    "jumps in a generator, and a continue in its consumer": """
        def odd():
            k = 0
            while k < 8:
                k += 1
                if k > n + 2:
                    break
                if k % 2:
                    yield k
        for k in odd():
            if k == 3:
                continue
            out[k] = k""",
    "compile-time loops": """
        sizes, size = [], 8
        while size:
            size //= 2
            if size == 2:
                continue
            if size == 0:
                break
            sizes.append(size)
        def first_over(least):
            power = 1
            while True:
                if power > least:
                    return power
                power *= 2
        while sizes:
            size = sizes.pop(0)
            out[rd.span(0, size)] = rd.arange(size) + n + first_over(size)""",
    "compile-time steps that are alike": """
        k, j, total, last = 7, 0, n, n
        while k > 1:
            inner = 0
            while inner < 5:
                total = total * 2 % 101 + a[inner] * k
                inner += 1
            total, last = total + last, total
            if total % 2:
                out[k] = total + j
            k, j = k - 1, j + 3
        out[0], out[1] = total, rd.arange(j).sum()""",
    "compile-time steps whose values are kept": """
        k, kept = 0, []
        while k < 8:
            kept.append(a[k] + n)
            k += 1
        k = 1
        while k < 40:
            out[k % 7] = kept[2] + kept[7] + k
            k *= 2""",
    "a compile-time break in a run-time loop": """
        for i in range(n):
            for size in (1, 2, 4):
                if size > 2:
                    break
            out[i] = rd.arange(size).sum()
        for i in range(n):
            out[7] = i
            break""",
    "skipping a work item": """
        for i in rd.parallel(8):
            if a[i] > n:
                continue
            out[i] = i""",
    "run-time steps": """
        total, step = 0, n - 3 or 5
        for i in range(a[1], 3 * step + n, step):
            total = total * 3 + i
        for i in reversed(range(n, a[2], step)):
            total = total * 2 + i
        out[0], out[1] = total, 1 if range(2, n, step) else 0""",
    "a range whose length does not fit 32 bits": """
        steps = 0
        for i in range(-(2**31), 2**31 - 1, 2**30 + n):
            steps += 1
            out[steps] = i""",
}


def source_of(body, parameters="a, out, n"):
    return f"def f({parameters}):\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"


def assert_as_plain_python(source, run, *arguments):
    """Running the kernel leaves the arrays as its text does in plain Python."""
    want, got = copies(arguments), copies(arguments)
    plain.run(source, *want)
    run(*got)
    for mine, theirs in zip(got, want):
        np.testing.assert_array_equal(mine, theirs, err_msg=source)


@pytest.mark.parametrize("name", SCALAR_PROGRAMS)
def test_scalar_loops_give_what_plain_python_gives(name):
    kernel = kernel_from(source := source_of(SCALAR_PROGRAMS[name]))
    for n in range(7):
        assert_as_plain_python(source, kernel, DIGITS, blank(8, dtype=rd.int32), n)
    assert_as_plain_python(source, kernel.reference, DIGITS, blank(8, dtype=rd.int32), 3)


@pytest.mark.long
@pytest.mark.parametrize("name", SCALAR_PROGRAMS)
def test_scalar_loops_run_on_each_device(device, name):
    kernel = kernel_from(source_of(SCALAR_PROGRAMS[name]))
    for n in (0, 2, 5):
        device.check(kernel, DIGITS, blank(8, dtype=rd.int32), n)


START = """
for i in rd.parallel(2):
    rows = rd.span(i * 64, 64)
    acc = rd.zeros((64, 64))
"""
PRODUCT = "a[rows, rd.span(k, 64)] @ b[rd.span(k, 64), :]"
TILE_LOOPS = {
    "counted": """
        k = 0
        while k < a.shape[1]:
            acc += PRODUCT
            k += 64""",
    "counted at compile time": """
        k = 0
        while k < 512:
            acc += PRODUCT
            k += 64""",
    "counted by a run-time step": """
        k = 0
        while k + 64 <= a.shape[1]:
            acc += PRODUCT
            k += 64 * n""",
    "a run-time step": """
        for k in range(0, a.shape[1], 64 * n):
            acc += PRODUCT""",
    "continue": """
        for k in range(0, a.shape[1], 64):
            if k // 64 % n == i:
                continue
            acc += PRODUCT""",
    "a break on an index": """
        for k in range(0, a.shape[1], 64):
            if k > (i + n) * 64:
                break
            acc += PRODUCT""",
    "a break on a product": """
        for k in range(0, a.shape[1], 64):
            acc += PRODUCT
            out[rows, :] = acc
            if acc.max() > 40 * n:
                break
        else:
            acc = -acc""",
    "a while on a product": """
        k = 0
        while acc.max() < 60 * n:
            acc += abs(PRODUCT)
            k = (k + 64) % 512""",
    "a counted loop in a while": """
        while True:
            for k in range(0, a.shape[1], 64):
                acc += PRODUCT
            if acc.max() > 150 * n:
                break""",
    "an unrolled break": """
        for k in (0, 64, 128):
            acc += PRODUCT
            if acc.max() > 35 * n:
                break""",
}
FAST = ("counted", "counted at compile time", "counted by a run-time step", "a run-time step", "continue")


def tile_source(loop):
    body = textwrap.indent(textwrap.dedent(loop).replace("PRODUCT", PRODUCT), "    ")
    return source_of(f"{START}{body}\n    out[rows, :] = acc", "a, b, out, n")


def operands(dtype=rd.bfloat16):
    return small(128, 512, dtype=dtype), small(512, 64, dtype=dtype), blank(128, 64)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", TILE_LOOPS)
def test_loops_of_products_give_what_plain_python_gives(device, name):
    kernel = kernel_from(source := tile_source(TILE_LOOPS[name]))
    for n in (1, 2, 3):
        plain.run(source, *operands(rd.float32)[:2], want := blank(128, 64), n)
        device.run(kernel, *operands()[:2], got := blank(128, 64), n)
        np.testing.assert_array_equal(got, want)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", TILE_LOOPS)
def test_loops_of_products_are_built_and_timed(name):
    plan = kernel_from(tile_source(TILE_LOOPS[name])).compile(*operands(), 2)
    assert plan.binary
    assert "math" in str(plan.report())


@pytest.mark.sampled(9)
@pytest.mark.parametrize("name", TILE_LOOPS)
@pytest.mark.parametrize("machine", ["virgo", "hexagon"])
@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
def test_loops_of_products_run_on_the_chips(machine, name):
    kernel = kernel_from(tile_source(TILE_LOOPS[name]))
    plan = Simulator().check(kernel, *operands(rd.float16), 2, machine=machine)
    assert plan.source
    assert plan.report()


@pytest.mark.parametrize("name", FAST)
def test_loops_that_only_count_or_skip_are_pipelined(name):
    program = kernel_from(tile_source(TILE_LOOPS[name])).compile(*operands(), 2)._program
    assert all(condition_place(loop) is None for loop in program.find("for"))
    assert any(op.attrs.get("stage") for op in program.find("await"))
    assert not program.slow_paths


def test_the_model_leaves_out_the_steps_after_a_break():
    kernel = kernel_from(tile_source(TILE_LOOPS["a break on an index"]))
    arrays = rd.spec((128, 4096), rd.bfloat16), rd.spec((4096, 64), rd.bfloat16), blank(128, 64)
    early, half, never = (kernel.compile(*arrays, n)._estimate.cycles for n in (1, 31, 64))
    assert early < half < never
    assert (half - early) / (never - early) == pytest.approx(0.5, abs=0.15)


def test_the_model_says_where_it_stopped_a_loop_that_it_cannot_count():
    plan = kernel_from(tile_source(TILE_LOOPS["a while on a product"])).compile(*operands(), 2)
    assert any("ends after 16 steps" in sentence for sentence in plan._estimate.assumed)


def test_prints_come_in_the_order_of_the_steps(capsys):
    body = "k = n\nwhile k > 0:\n    rd.print(k)\n    k -= 2\nfor j in range(3, 0, 1 - n):\n    rd.print(j * 10)"
    kernel_from(source_of(f"{body}\nout[0] = k"))(DIGITS, blank(8), 3)
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["3", "1", "30", "10"]


@pytest.mark.parametrize(
    ("body", "saying", "at"),
    [
        ("for i in rd.parallel(4):\n    if i > n:\n        break", "cannot leave rd.parallel", "for"),
        ("while a[:] > 0:\n    pass", "must be a scalar", "while"),
        ("ks = []\nwhile n:\n    ks.append(n)\n    n -= 1", "changed in place", "while"),
        ("while n:\n    return", "`return` inside a run-time", "return"),
        ("for k in (1, 2):\n    if k == 2:\n        return\n    if n:\n        break", "`return` inside", "return"),
        ("size = 1\nwhile size < n:\n    size *= 2\nout[0] = rd.arange(size).sum()", "compile time", "arange"),
        ("for i in range(n):\n    if a[i]:\n        break\nout[0] = i", "`i` has no value after", "= i"),
        ("ks = iter((1, 2, 3))\nfor k in ks:\n    if n == k:\n        break", "changed in place", "for"),
        ("def ks():\n    for k in range(n):\n        yield k\nfor k in ks():\n    break", "in the generator", "range"),
        ("for i in range(0, 8, n / 2):\n    pass", "must be an integer", "for"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_its_line(body, saying, at):
    refused(kernel_from(source_of(body)), DIGITS, blank(8), 3, saying=saying, at=at)


def assert_random_kernel_is_right(run, seed, products, dtype=rd.bfloat16):
    kernel = kernel_from(source := random_source(seed, products))
    for n in (0, 3, 4):
        a, b = small(128, 256, dtype=rd.float32), small(256, 64, dtype=rd.float32)
        want, got = ([blank(128, 64), blank(2, 8, dtype=rd.int32)] for _ in range(2))
        plain.run(source, a, b, DIGITS, *want, n)
        run(kernel, a.astype(dtype), b.astype(dtype), DIGITS, *got, n)
        for mine, theirs in zip(got, want):
            np.testing.assert_array_equal(mine, theirs, err_msg=f"n = {n}\n{source}")
    return kernel, (a.astype(dtype), b.astype(dtype), DIGITS, *got, n)


@pytest.mark.sampled(25)
@pytest.mark.parametrize("seed", range(100))
def test_random_control_flow_gives_what_plain_python_gives(seed):
    assert_random_kernel_is_right(Simulator().run, seed, products=seed % 2)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(10))
def test_random_control_flow_is_built_and_timed(seed):
    kernel, arguments = assert_random_kernel_is_right(Simulator().run, seed, products=True)
    assert kernel.compile(*arguments).report()["roles"]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 106))
def test_random_control_flow_runs_on_each_device(device, seed):
    assert_random_kernel_is_right(device.run, seed, products=True)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(200, 210))
def test_random_control_flow_runs_on_a_chip(seed):
    run = functools.partial(Simulator().run, machine="hexagon")
    assert_random_kernel_is_right(run, seed, products=True, dtype=rd.float16)
