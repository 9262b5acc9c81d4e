"""A call of a new size is served by a template, and launches just what a fresh preparation would."""

import ctypes
import operator
import random
from dataclasses import replace

import numpy as np
import pytest
from emulator import driver
from shipped import CALLS, call, listed
from support import Emulator, Gpu, blank, forget_calls, kernel_from, normal, small

import raddle as rd
from raddle import api
from raddle.api import resizing
from raddle.api.kernel import Kernel
from raddle.language.reads import Reads
from raddle.ops import likeness
from raddle.ops._attention import attention_backward
from raddle.ops._delta import gated_delta_rule_backward
from raddle.ops.operation import Operation
from raddle.targets.nvidia.runtime.device import Device
from raddle.targets.nvidia.runtime.launch import Launcher
from raddle.varying import Miss, Size, Trace, pinned

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
REPORT = resizing._report  # before `conftest.py` replaces it
on_each_gpu = pytest.mark.parametrize(
    "gpu", [pytest.param(Emulator(recompute=0), id="emulator"), pytest.param(Gpu(), id="gpu", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def prepared(monkeypatch):
    """Has the ops forget their calls. It lists the kernels and ops whose calls are then prepared in the usual way."""
    forget_calls(monkeypatch)
    found = []

    def noting(prepare):
        return lambda self, *given: found.append(self) or prepare(self, *given)

    monkeypatch.setattr(Operation, "_prepare", noting(Operation._prepare))
    monkeypatch.setattr(Kernel, "_prepare_launch", noting(Kernel._prepare_launch))
    return found


@pytest.fixture
def launches(monkeypatch):
    """Runs no kernels, and lists each launch: its text, its blocks, and its parameters other than addresses."""
    found = []

    def note(launcher, pointers):
        for _, word in launcher.pointers:
            word.value = 0
        parameters = ctypes.string_at(launcher.table[0], 128 * len(launcher.table))
        found.append((hash(launcher.source.text), launcher.blocks, parameters, [at for at, _ in launcher.pointers]))

    monkeypatch.setattr(Launcher, "launch", note)
    monkeypatch.setattr(Device, "function", lambda *given: 0)
    return found


# The tracing of sizes.

COMPARISONS = operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge
STEPS = [
    *[operator.add, operator.sub, operator.mul, min, max],
    lambda a, b: a // b if b else a,
    lambda a, b: a % b if b else -a,
    lambda a, b: abs(a).bit_length() + b,
    lambda a, b: len(range(a % 5)) + b,
    lambda a, b: a + 1 if a * 1.5 > b else b,
    lambda a, b: (a & 3) ** 2 + (1 << b % 3) + len(f"{b:,}") + a.bit_count(),
    lambda a, b: a if b < 2.5 else b,
    lambda a, b: a if b % 4 in {1, 2} else b,
    lambda a, b: a if np.int32(3) * b <= a else 7,
    *[lambda a, b, holds=holds: a + 2 if holds(a, b) else b - 1 for holds in COMPARISONS],
]


def test_a_traced_function_gives_what_the_code_gives_or_else_misses():
    served = 0
    for seed in range(300):

        def code(*numbers):
            chance, values = random.Random(seed), [*numbers, 0, 1, 4]  # noqa: B023
            for _ in range(4):
                values.append(chance.choice(STEPS)(chance.choice(values), chance.choice(values[:2] + values[4:])))
            return tuple(values[5:])

        trace, first = Trace(), [seed % 11 - 2, seed % 7]
        function = trace.function(code(*(trace.size(f"n[{at}]", number) for at, number in enumerate(first))))
        assert function(first) == code(*first)
        for numbers in ([a, b] for a in range(-3, 10) for b in range(-1, 8)):
            if not isinstance(got := function(numbers), Miss):
                assert got == code(*numbers)
                served += 1
    assert served > 300 * 30


def _on_a_line(seed):
    """A random function that scales, shifts and divides a number by constants, and then compares it."""

    def code(number):
        chance, value = random.Random(seed), number
        for _ in range(3):
            constant = chance.choice([-6, -3, -2, -1, 2, 3, 4, 6])
            step = chance.choice([operator.mul, operator.mul, operator.add, operator.floordiv, operator.mod])
            value = chance.choice([step(value, constant), step(value, constant), constant - value, value - number])
        limit = chance.choice([chance.randrange(-20, 20), chance.randrange(-40, 40) / 2, -np.inf, np.inf, 2 * number])
        return value, int(chance.choice(COMPARISONS)(value, limit))

    return code


def test_a_guard_on_a_multiple_of_a_size_admits_only_what_it_should():
    served = 0
    for seed in range(1000):
        code, trace, first = _on_a_line(seed), Trace(), seed % 13 - 6
        function = trace.function(code(trace.size("n[0]", first)))
        assert function([first]) == code(first)
        for number in range(-12, 13):
            if not isinstance(got := function([number]), Miss):
                assert got == code(number), (seed, number)
                served += 1
    assert served > 1000 * 15


def test_a_chain_of_multiples_is_one_step_with_one_guard():
    trace = Trace()
    rows = trace.size("n[0]", 10)
    total = (rows * 128 + 64) * 2 // 64 - rows
    assert total < 100 and 5 - total < 0 and rows * 256 % 16 == 0
    function = trace.function((total,))
    assert function.__code__.co_nlocals == 3  # the list, the rows and the total
    assert [rows for rows in range(-5, 50) if function([rows]) == (3 * rows + 2,)] == [*range(2, 33)]


def test_dividing_by_one_rounds_a_fraction_down_and_leaves_an_integer_as_it_is():
    trace = Trace()
    rows = trace.size("n[0]", 5)
    assert rows // 1 is rows
    function = trace.function((rows / 2 // 1,))
    assert [function([rows]) for rows in (-3, 4, 5)] == [(-2,), (2,), (2,)]


def test_the_sizes_in_a_schedule_are_pinned():
    trace = Trace()
    schedule = pinned({"roles": {"math": trace.size("n[0]", 128) // 64}})
    assert type(schedule["roles"]["math"]) is int
    assert isinstance(trace.function(())([192]), Miss)


# The ops.


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("card", [driver.H100, driver.RTX4090], ids=["h100", "rtx4090"])
@pytest.mark.sampled(len(CALLS) + 4)
def test_an_op_launches_what_it_would_have_prepared(name, card, launches, prepared):
    def launched(length):
        launches.clear()
        op, arguments, options = CALLS[name](length, 1)
        results = Emulator(card, recompute=0).call(op, *arguments, **options)
        return [*launches], [(x.shape, x.strides, x.dtype) for x in listed(results)]

    chance = random.Random(0)
    lengths = [*(chance.randrange(130, 250) for _ in range(24)), 1, 2, 17, 128, 600, 601, 602]
    for length in lengths:
        got = launched(length)
        with pytest.MonkeyPatch.context() as patch:
            forget_calls(patch)
            count = len(prepared)
            assert got == launched(length), length
            del prepared[count:]
    prepared.clear()
    for length in range(251, 256):
        launched(length)
    assert len(prepared) <= 2


def _attention_and_gradients(batch, length, heads, dim):
    q, k, lse = (
        normal(batch, length, 2 * heads, dim),
        normal(batch, length, heads, dim),
        blank(batch, 2 * heads, length),
    )
    return call(rd.ops.attention, q, k, k), call(attention_backward, q, k, k, out=q, d_out=q, lse=lse)


def _decoding(batch, length, heads, dim):
    cache, new = normal(batch * length, 16, heads, dim), normal(batch, 1, heads, dim)
    tables = {"lengths": np.ones(batch, np.int32), "pages": np.zeros((batch, length), np.int32), "check": False}
    appending = call(rd.ops.append_to_cache, cache, cache.copy(), new, new, **tables)
    return call(rd.ops.attention, new, cache, cache, alibi=blank(heads), **tables), appending


def _delta_rule(batch, length, heads, dim):
    x, gates = normal(batch, length, heads, dim), blank(batch, length, heads)
    given = x, x, x, gates, gates, blank(batch, heads, dim, dim)
    return call(rd.ops.gated_delta_rule, *given), call(gated_delta_rule_backward, *given, d_out=x)


def _products(batch, length, heads, dim):
    a, b = normal(batch, 1, length, dim), normal(heads, dim, 2 * dim)
    return call(rd.ops.matmul, a, b, a_scale=blank(length, 1)), call(rd.ops.matmul, a[0, 0], b[0])


@pytest.mark.parametrize("calls", [_products, _decoding, _attention_and_gradients, _delta_rule])
@pytest.mark.sampled(4)
def test_any_axis_may_vary(calls, launches):
    def launched(op, arguments, options):
        launches.clear()
        Emulator(driver.H100, recompute=0).call(op, *arguments, **options)
        return [*launches]

    for sizes in (2, 40, 2, 64), (3, 41, 3, 32), (2, 42, 3, 32), (3, 43, 3, 32), (1, 44, 2, 64), (4, 45, 3, 32):
        for each in calls(*sizes):
            got = launched(*each)
            with pytest.MonkeyPatch.context() as patch:
                forget_calls(patch)
                assert got == launched(*each), sizes


@pytest.fixture
def posing(monkeypatch):
    """Has torch's tensors on the CPU pass for tensors on the emulated H100, on which nothing is to run."""
    import torch

    view_of, guards = api.arguments._view_of_tensor, torch._C._dynamo.guards
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda x: driver.H100)
    monkeypatch.setattr(api.arguments, "_view_of_tensor", lambda x: replace(view_of(x), gpu=driver.H100))
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: driver.H100, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: 0, raising=False)
    monkeypatch.setattr(guards, "_empty_strided_cuda", guards._empty_strided_cpu)
    with driver.installed(recompute=0):
        yield torch


def test_tensors_of_a_new_size_need_no_fingerprint(posing, launches, monkeypatch):
    torch, chance, fingerprints = posing, random.Random(0), []
    fingerprint = api.arguments.fingerprint
    monkeypatch.setattr("raddle.ops.operation.fingerprint", lambda x: fingerprints.append(1) or fingerprint(x))

    def launched(a, b):
        launches.clear()
        return rd.ops.matmul(a, b).shape, [*launches]

    def operands(m, k=64, stride=64, start=0, dtype=torch.bfloat16, is_twice=False):
        a = torch.zeros(m * stride + 8, dtype=dtype)[start:].as_strided((m, k), (stride, 1))
        return a, a if is_twice else torch.zeros(k, 64, dtype=dtype)

    for m in 130, 131, 140, 150:
        launched(*operands(m))
    assert len(fingerprints) == 2
    changes = [{}, {}, {"k": 56}, {"stride": 72}, {"start": 1}, {"dtype": torch.float16}, {"m": 64, "is_twice": True}]
    for _ in range(60):
        given = operands(**{"m": chance.randrange(129, 140)} | chance.choice(changes))
        got = launched(*given)
        with pytest.MonkeyPatch.context() as patch:
            forget_calls(patch)
            assert got == launched(*given)


def test_a_size_of_tensors_that_keeps_coming_gets_a_launch_of_its_own(posing, launches, prepared, monkeypatch):
    monkeypatch.setattr(resizing, "_OFTEN", 3)
    for m in [*range(130, 138)] * 12:
        rd.ops.matmul(posing.zeros(m, 64, dtype=posing.bfloat16), posing.zeros(64, 64, dtype=posing.bfloat16))
    assert len(prepared) == 8
    monkeypatch.delattr("raddle.ops.operation.fingerprint")
    monkeypatch.delattr(resizing._Template, "run")
    for m in range(130, 138):
        rd.ops.matmul(posing.zeros(m, 64, dtype=posing.bfloat16), posing.zeros(64, 64, dtype=posing.bfloat16))


def test_a_warm_op_knows_whether_two_tables_are_one(posing, launches):
    def epilogue(x, i, j, s, t):
        return x * s[j] if s is t else x + t[j]

    b, s, t = posing.zeros(64, 64, dtype=posing.bfloat16), posing.zeros(64), posing.zeros(64)
    for m in 130, 131, 140:
        for tables in (s, s), (s, t):
            rd.ops.matmul(b.new_zeros(m, 64), b, epilogue=epilogue, tables=tables)
    texts = [text for text, *_ in launches]
    assert texts == texts[:2] * 3 and texts[0] != texts[1]


def test_a_warm_op_refuses_a_lazily_negated_tensor(posing, launches):
    b, scale = posing.zeros(64, 64, dtype=posing.bfloat16), posing.zeros(1, dtype=posing.complex64)
    for m in 130, 131:
        rd.ops.matmul(b.new_zeros(m, 64), b, a_scale=scale.imag)
    for m in 131, 132:
        with pytest.raises(TypeError, match="only plain dense tensors"):
            rd.ops.matmul(b.new_zeros(m, 64), b, a_scale=scale.conj().imag)


def test_empty_tensors_leave_later_sizes_cheap(posing, launches, prepared):
    b = posing.zeros(64, 64, dtype=posing.bfloat16)
    for shape in (0, 5), (2, 0), *((2, m) for m in range(130, 140)):
        rd.ops.matmul(b.new_zeros(*shape, 64), b)
    assert len(prepared) <= 4


def test_a_tensor_that_was_given_twice_may_differ_only_where_both_may():
    import torch

    inputs, varying = [x := torch.ones(2, 3), None, x], [0, 1, 4, 6]  # the rows of both, the columns of one
    read = likeness.reader(inputs, likeness.addresses_if_alike(inputs, Reads(), varying), varying)
    y = torch.ones(5, 3)
    assert read([y, None, y]) == ((5, 3, 5, 3), [y.data_ptr(), 0, y.data_ptr()])
    narrow, empty, shifted = y[:, :2], y[:0], y[1:]
    for others in [y, None, y.clone()], [y, y, y], *([each, None, each] for each in (narrow, empty, shifted)):
        assert read(others) is None


@on_each_gpu
@pytest.mark.sampled(2)
def test_keys_that_grow_by_one(gpu, prepared):
    q, k, v = normal(2, 1, 4, 64), normal(2, 600, 2, 64, seed=1), normal(2, 600, 2, 64, seed=2)
    for keys in range(520, 526):
        given = q, np.ascontiguousarray(k[:, :keys]), np.ascontiguousarray(v[:, :keys])
        count, want = len(prepared), rd.ops.attention(*given)
        del prepared[count:]
        np.testing.assert_allclose(np.float32(gpu.call(rd.ops.attention, *given)), np.float32(want), atol=4e-3)
    assert len(prepared) == 2


@on_each_gpu
def test_rows_that_are_new_each_call(gpu, prepared):
    b = small(64, 72)
    for m in 130, 131, 200, 141, 255, 200, 130:
        a = small(m, 64)
        np.testing.assert_array_equal(gpu.call(rd.ops.matmul, a, b), (np.float32(a) @ np.float32(b)).astype(a.dtype))
    assert len(prepared) <= 3


def test_a_new_size_is_checked_as_the_first_was(launches):
    def packed(tokens, last):
        x, ends = normal(tokens, 2, 64), np.int32([0, 40, last])
        return Emulator(recompute=0).call(rd.ops.attention, x, x, x, offsets=ends, key_offsets=ends)

    for tokens in 200, 201, 202, 210:
        packed(tokens, last=tokens)
    with pytest.raises(ValueError, match="to the 203 tokens or fewer"):
        packed(203, last=204)
    for m, k in (130, 64), (131, 72), (132, 80):
        Emulator(recompute=0).call(rd.ops.matmul, small(m, k), small(k, 64))
    with pytest.raises(ValueError, match=r"not \(133, 88\) and \(80, 64\)"):
        Emulator(recompute=0).call(rd.ops.matmul, small(133, 88), small(80, 64))


def test_a_size_that_keeps_coming_gets_a_launch_of_its_own(launches, prepared, monkeypatch):
    monkeypatch.setattr(resizing, "_OFTEN", 3)
    for m in 130, 131, *[132] * 3:
        Emulator(recompute=0).call(rd.ops.matmul, small(m, 64), small(64, 64))
    assert len(prepared) == 2
    for m in [132] * 5:
        Emulator(recompute=0).call(rd.ops.matmul, small(m, 64), small(64, 64))
    assert len(prepared) == 3


def test_only_a_few_sizes_get_launches_of_their_own(launches, prepared, monkeypatch):
    monkeypatch.setattr(resizing, "_OFTEN", 1)
    monkeypatch.setattr(resizing, "_MOST_PROMOTED", 2)
    for m in [*range(130, 140)] * 4:
        Emulator(recompute=0).call(rd.ops.matmul, small(m, 64), small(64, 64))
    assert len(prepared) == 2 + 2


def _with_lengths(n):
    cache = normal(2, n, 2, 64)
    return call(rd.ops.attention, normal(2, 1, 2, 64), cache, cache, lengths=np.int32([n, 3]), check=False)


def _into_the_other_half(n):
    both = small(n, 128)
    return call(lambda a, b, out: rd.ops.matmul(a, b, out=out), both[:, :64], small(64, 64), both[:, 64:])


@pytest.mark.parametrize(
    "make",
    [_into_the_other_half, _with_lengths, lambda n: call(rd.ops.matmul, small(8, 64), small(n - 120, 64, 64))],
    ids=["interleaved", "lengths", "a broadcast batch"],
)
@pytest.mark.sampled(2)
def test_nothing_pins_the_size_of(make, launches, prepared):
    for n in range(130, 138):
        op, arguments, options = make(n)
        Emulator(driver.H100, recompute=0).call(op, *arguments, **options)
    assert len(prepared) == 2


def test_a_call_that_cannot_be_traced_still_runs(monkeypatch):
    monkeypatch.setattr(resizing, "_report", REPORT)
    monkeypatch.delattr(Size, "__neg__")
    b = small(64, 72)
    Emulator(recompute=0).call(rd.ops.matmul, small(130, 64), b)
    with pytest.warns(rd.PerformanceWarning, match="prepared afresh"):
        got = Emulator(recompute=0).call(rd.ops.matmul, small(131, 64), b)
    np.testing.assert_array_equal(got, (np.float32(small(131, 64)) @ np.float32(b)).astype(b.dtype))


# A user's kernels.

SCALING = """
def f(x, out, rows, factor, flag, *, BM={}):
    for i in rd.parallel({}):
        at = rd.span(i * BM, BM), rd.span(0, 64)
        out[at] = x[at] * (factor if flag else 1.0) + rows
"""


@on_each_gpu
@pytest.mark.parametrize(
    ("tile", "items", "most"),
    [
        ("16", "rd.cdiv(x.shape[0], BM)", 3),
        ("16", "rd.cdiv(rows, BM)", 3),
        ("rd.choose(16, 32)", "rd.cdiv(rows, BM)", 4),
        ("16", "rows >> 4", 8),
        ("16", "rd.cdiv(int(x.shape[0]), BM)", 8),
        ("16", "(factor * 1.0).astype(rd.int32)", 8),
    ],
    ids=["a size", "an integer", "a choice", "not plain", "compiled in", "a float"],
)
@pytest.mark.sampled(3)
def test_a_kernel_on_new_sizes(gpu, tile, items, most, prepared):
    kernel = kernel_from(SCALING.format(tile, items))
    for step, rows in enumerate([35, 36, 37, 47, 38, 46, 44, 45]):
        given = small(rows, 64, dtype=rd.float32), blank(rows, 64), rows, float(step % 4), step < 6
        got, want = given[1].copy(), given[1].copy()
        gpu.run(kernel, given[0], got, *given[2:])
        kernel.reference(given[0], want, *given[2:])
        np.testing.assert_array_equal(got, want)
    assert len(prepared) <= most


def test_an_integer_of_any_library_may_change():
    import sympy

    kernel = kernel_from(SCALING.format(16, "rd.cdiv(x.shape[0], BM)"))
    for rows in range(33, 37):
        out = blank(rows, 64)
        Emulator(recompute=0).run(kernel, np.zeros_like(out), out, sympy.Integer(rows), 1.0, True)
        assert (out == rows).all()


def test_arrays_of_a_new_size_may_not_overlap(launches):
    kernel, memory = kernel_from(SCALING.format(16, "rd.cdiv(rows, BM)")), blank(100, 64)

    def run(rows):
        Emulator(recompute=0).run(kernel, memory[:rows], memory[40 : 40 + rows], rows, 1.0, True)

    for rows in 33, 34, 35, 40:
        run(rows)
    with pytest.raises(ValueError, match="out is written, so it must not overlap x"):
        run(41)


def test_a_template_follows_the_python_values_that_the_kernel_reads():
    factor = 2.0

    @rd.kernel
    def scaled(x, out):
        for i in rd.parallel(x.shape[0]):
            out[i, :] = x[i, :] * factor

    for rows, factor in (3, 2.0), (4, 2.0), (5, 2.0), (6, 3.0), (7, 3.0), (8, 2.0):
        x, out = small(rows, 32, dtype=rd.float32), blank(rows, 32)
        Emulator(recompute=0).run(scaled, x, out)
        np.testing.assert_array_equal(out, x * factor)
