"""Beyond a limit a kernel is refused at its line. Within them, length and depth change no result."""

import functools
import itertools

import pytest
from support import Simulator, blank, kernel_from, refused, small

import raddle as rd
from raddle.ir import limits
from raddle.ir.chains import memoised

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
HEAD = "import itertools\ndef f(x, out, n):\n"
LONG = "for j in tuple(range(520)):"  # Python allows 1,000 frames


def kernel(*lines):
    return kernel_from(HEAD + "".join(f"    {line}\n" for line in lines))


def arguments(dtype=rd.float16):
    return small(128, 64, dtype=dtype, most=1), blank(64, 64), 3


@pytest.mark.parametrize(
    ("lines", "saying"),
    [
        (["for j in itertools.count():", "    n = -n"], "limited to 20,000 operations"),
        (["for j in itertools.count(): pass"], "limited to 100,000 unrolled steps"),
        (["def again(t): return again(t)", "again(n)"], "recursion"),
        (["def deeper(): return n > 0 and deeper()", "deeper()"], "limited to 32 levels"),
        (["out[0, :] = rd.arange(65537)"], "from 1 to 65536"),
        (["out[:65536, :65536] = 0"], "limited to 4,194,304 elements"),
        (["t = rd.arange(4096)[:, None] + rd.arange(4096)"], "limited to 4,194,304 elements"),
        (["out[:2048, :2048] = rd.arange(2048)"], "limited to 2,048 elements of a tile"),
    ],
    ids=["ops", "unrolling", "recursion", "depth", "extent", "store", "broadcast", "thread"],
)
def test_what_is_too_large_is_refused(lines, saying):
    refused(kernel(*lines), *arguments(), saying=saying, at=lines[-1 if "for" in lines[0] else 0].strip())


def test_the_reference_refuses_a_huge_tile_before_it_allocates():
    with pytest.raises(rd.CompileError, match=r"shape \(65536, 65536\)"):
        kernel("out[0, 0] = x[:65536, :65536].sum()").reference(*arguments())


def test_the_limit_counts_the_ops_that_the_program_has(monkeypatch):
    monkeypatch.setattr("raddle.language.context.MAX_OPS", 100)
    lines = "t = x[0, :]", "for j in tuple(range({})): t = t + t", "out[0, :] = t"
    kernel(lines[0], lines[1].format(97), lines[2]).compile(*arguments())
    refused(kernel(lines[0], lines[1].format(98), lines[2]), *arguments(), saying="100 operations", at="out[")


@pytest.mark.parametrize("how", ["reference", "__call__"])
def test_too_many_work_items(how):
    many = kernel("for i, j in rd.parallel(n, n):", "    out[i, j] = 1")
    with pytest.raises(ValueError, match=r">:3: this call would have 1,073,741,824 work items"):
        getattr(many, how)(*arguments()[:2], 1 << 15)


def test_too_many_roles():
    lines = "t = x[0, :]", "for j in tuple(range(9)):", "    with rd.role(f'r{j}'): t = -t", "out[0, :] = t"
    refused(kernel(*lines), *arguments(), saying="at most 32 warps", at="def f")


def test_parameters_beyond_cudas_limit_are_refused_before_nvrtc_runs():
    summed = kernel("out[0, 0] = sum(each[(1,) * 60] for each in x)")
    few, many = (tuple(rd.spec((1,) * 60, rd.float32) for _ in range(count)) for count in (8, 48))
    assert summed.compile(few, *arguments()[1:]).binary  # over the 4,096 bytes of older toolkits
    refused(summed, many, *arguments()[1:], saying="bytes of parameters and CUDA allows 32,764", at="def f")


def test_an_error_inside_a_library_is_put_at_the_users_line():
    refused(kernel("import statistics", "statistics.mean([])"), *arguments(), saying="one data point", at="mean([])")
    refused(kernel(f"out[0, 0] = n{' + n' * 500}"), *arguments(), saying="recursion", at="def f")


CHAINS = {
    "address": ["at = 0 * n", LONG, "    at = max(at, j % 2 * 8)", "out[:, :] = x[:64, :] @ x[:64, rd.span(at, 64)]"],
    "bound": [
        "for i in rd.parallel(2):",
        "    at = i",
        f"    {LONG} at = min(at, j + 1)",
        "    for k in range(0, at, 2): out[i, k] = 1",
    ],
    "step": ["for k in range(n):", "    at = k", f"    {LONG} at = at + 1", "    out[at - 500, :] = 1"],
    "extent": ["size = x.shape[1]", LONG, "    size = -size", "out[0, :] = rd.arange(abs(size))"],
    "run": ["at = rd.arange(64) - 500", LONG, "    at = at + 1", "out[0, :] = x[0, at]"],
    "coordinates": ["at = rd.arange(64)", LONG, "    at = at ^ j % 64", "out[0, :] = x[0, at]"],
    "squares": ["at = rd.arange(64)", "for j in tuple(range(60)): at = at * at", "out[0, :] = at"],
    "views": ["t = x[0, :]", LONG, "    t = t[None].T[:, 0]", "out[0, :] = t"],
}


@pytest.mark.parametrize(
    ("name", "machine"), [*itertools.product(CHAINS, ["h100"]), ("squares", "virgo"), ("views", "virgo")]
)
def test_a_long_chain_means_what_its_plain_loop_means(name, machine):
    Simulator().check(kernel(*CHAINS[name]), *arguments(), machine=machine)


def test_a_loop_that_is_ordered_in_stretches(device, monkeypatch):
    monkeypatch.setattr("raddle.targets.nvidia.passes.order._STRETCH", 7)
    lines = [
        "acc, total = rd.zeros((64, 64)), rd.zeros((64, 1))",
        "for k in range(n):",
        "    for j in (0, 1, 2):",
        "        p = abs(x[:64, :] @ x[rd.span(k + j, 64), :].T) > 4",
        "        total = -1 * total + p.astype(rd.float32).sum(axis=1, keepdims=True)",
        "        acc = acc * -1 + p.astype(x.dtype) @ x[rd.span(k - j, 64), :]",
        "out[:, :] = acc + total",
    ]
    assert device.check(kernel(*lines), *arguments()).schedule["overlap"]


def test_many_loops_in_a_row(device):
    lines = [
        "acc = rd.zeros((64, 64))",
        "for j in tuple(range(26)):",
        "    for k in range(j % 3, n): acc += x[rd.span(j, 64), :] @ x[rd.span(k, 64), :]",
        "out[:, :] = acc",
    ]
    device.check(kernel(*lines), *arguments())


def test_the_deepest_nest():
    @rd.kernel
    def nest(x, out, n):
        def within(t, depth):
            if depth:
                for _ in range(n):
                    t = within(t, depth - 1) + 1
            return t

        out[:, :] = within(x[:64, :] @ x[:64, :], limits.MAX_DEPTH)

    Simulator().check(nest, *arguments()[:2], 1)


def test_stores_to_one_array_are_ordered_only_if_they_may_meet():
    def barriers(step):
        stores = kernel(f"for j in tuple(range(8)): out[:8, rd.span({step} * (j * 3 % 8), 8)] = j")
        return Simulator().check(stores, *arguments()).ir().count("barrier")

    assert barriers(8) == 0 < barriers(7)


def test_memoised_agrees_with_a_cache_at_any_depth():
    def fibonacci(cache):
        of = cache(lambda n: n if n < 2 else of(n - 1) + of(n - 2))
        return of

    assert fibonacci(memoised)(5000) == list(map(fibonacci(functools.cache), range(5001)))[-1]
