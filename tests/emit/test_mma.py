"""The code for GPUs that multiply by mma.sync, and what stands in for the instructions that the older ones lack."""

import itertools

import numpy as np
import pytest
from support import blank, kernel_from, normal, small

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
each_machine = pytest.mark.parametrize("machine", ["a100", "rtx4090"])

PRODUCT = """
def f(a, b, out, *, BK):
    acc = rd.zeros((int(out.shape[0]), int(out.shape[1])), out.dtype)
    for k in range(0, a.shape[1], BK):
        acc += {}
    out[:, :] = acc
"""
PLAIN = "a[:, rd.span(k, BK)] @ b[rd.span(k, BK), :]"


@pytest.mark.parametrize("orders", list(itertools.product("CF", repeat=2)), ids="".join)
@pytest.mark.parametrize(("m", "n", "depth"), [(128, 72, 64), (192, 8, 32), (40, 136, 16), (256, 64, 48)])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.sampled(31)
def test_operands_may_lie_either_way(device, orders, m, n, depth, transpose):
    a, b = (np.asarray(small(*shape), order=order) for shape, order in zip([(m, 104), (104, n)], orders))
    schedule = {"transposed": [0] if transpose else []}
    device.check(kernel_from(PRODUCT.format(PLAIN)), a, b, blank(m, n), BK=depth, machine="a100", schedule=schedule)


@each_machine
@pytest.mark.parametrize(
    ("left", "right"),
    [
        (rd.float16, rd.float16),
        (rd.float8_e4m3, rd.float8_e4m3),
        (rd.float8_e4m3, rd.float8_e5m2),
        (rd.int8, rd.int8),
        (rd.float32, rd.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.sampled(19)
def test_each_type_of_operand(device, machine, left, right, in_registers):
    first, second = "a[:, rd.span(k, BK)]", "b[rd.span(k, BK), :]"
    if in_registers:
        first = f"(-{first}).astype(a.dtype)"
    if left == rd.float32:
        first, second = (f"{each}.astype(rd.tfloat32)" for each in (first, second))
    a, b = small(64, 192, dtype=left), small(40, 192, dtype=right, seed=1).T
    out = blank(64, 40, dtype=rd.int32 if left == rd.int8 else rd.float32)
    device.check(kernel_from(PRODUCT.format(f"{first} @ {second}")), a, b, out, BK=64, machine=machine)


def test_only_a_card_that_has_them_multiplies_8_bit_floats_as_they_are():
    a, b = small(64, 64, dtype=rd.float8_e4m3), small(64, 64, dtype=rd.float8_e4m3).T
    kernel = kernel_from(PRODUCT.format(PLAIN))
    older, newer = (kernel.compile(a, b, blank(64, 64), BK=64, machine=name).source for name in ("a100", "rtx4090"))
    assert "f32.e4m3.e4m3.f32" in newer and "f32.e4m3.e4m3.f32" not in older


COPY = "def f(x, out):\n    for i in rd.parallel(x.shape[0]):\n        out[i, :] = x[i, :]"
QUARTERS = pytest.mark.parametrize(("dtype", "largest"), [(rd.float8_e4m3, 448), (rd.float8_e5m2, 57344)], ids=str)


@QUARTERS
@pytest.mark.sampled(3)
def test_every_8_bit_float_is_widened_without_its_instruction(device, dtype, largest):
    codes, out = np.arange(256, dtype=np.uint8).view(dtype).reshape(1, -1), blank(1, 256)
    device.run(kernel_from(COPY), codes, out, machine="a100")
    want = codes.astype(np.float32)
    np.testing.assert_array_equal(out, want)
    np.testing.assert_array_equal(np.signbit(out[want == 0]), np.signbit(want[want == 0]))


@QUARTERS
@pytest.mark.sampled(3)
def test_floats_are_rounded_to_8_bits_without_their_instruction(device, dtype, largest):
    """Each number of the type, each tie between two, and the floats on both sides of those."""
    exact = np.arange(128, dtype=np.uint8).view(dtype).astype(np.float32)
    exact = exact[np.isfinite(exact)]
    marks = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, np.float32([1e-40, 2 * largest, np.inf])])
    near = np.concatenate([marks, np.nextafter(marks, np.float32(0)), np.nextafter(marks, np.float32(np.inf))])
    x = np.resize(np.concatenate([near, -near, np.float32([np.nan])]), (2, 1024))
    out = blank(2, 1024, dtype=dtype)
    device.run(kernel_from(COPY), x, out, machine="a100")
    want = x.clip(-largest, largest).astype(dtype)
    assert np.isnan(out[np.isnan(x)].astype(np.float32)).all()
    np.testing.assert_array_equal(out.view(np.uint8)[~np.isnan(x)], want.view(np.uint8)[~np.isnan(x)])


@pytest.mark.parametrize("operator", "+-*")
@pytest.mark.sampled(4)
def test_arithmetic_on_bfloat16_keeps_the_signs_of_zeros(device, operator):
    numbers = np.concatenate([np.float32([0, -0.0, 1, -1]), normal(12, dtype=rd.float32)]).astype(rd.bfloat16)
    a, b = (np.ascontiguousarray(each) for each in np.meshgrid(numbers, numbers))
    kernel = kernel_from(f"def f(a, b, out):\n    out[:, :] = a[:, :] {operator} b[:, :]")
    got, want = blank(16, 16, dtype=rd.bfloat16), blank(16, 16, dtype=rd.bfloat16)
    device.run(kernel, a, b, got, machine="a100")
    kernel.reference(a, b, want)
    np.testing.assert_array_equal(got.view(np.uint16), want.view(np.uint16))


ADDING = """
def f(x, out):
    for i in rd.parallel(x.shape[0]):
        rd.atomic_add(out, (rd.span(0, 16), rd.span(0, int(out.shape[1]))), x[i, :, :])
"""


@pytest.mark.parametrize("columns", [64, 21])
@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float16, rd.float32], ids=str)
@pytest.mark.sampled(11)
def test_atomic_adds_without_their_vectors(device, dtype, columns):
    given = small(9, 16, columns, dtype=dtype), small(16, columns, dtype=dtype)
    device.check(kernel_from(ADDING), *given, machine="a100")


@pytest.mark.parametrize(
    ("schedule", "saying"),
    [
        ({"cluster": 2}, "a100 has no clusters"),
        ({"registers": {"math": 200}}, "a100 has no such choice as registers"),
        ({"turns": True}, "a100 has no such choice as turns"),
    ],
)
def test_what_only_hopper_has_is_refused(schedule, saying):
    given = small(128, 64), small(64, 64), blank(128, 64)
    with pytest.raises(rd.CompileError, match=saying):
        kernel_from(PRODUCT.format(PLAIN)).compile(*given, BK=64, machine="a100", schedule=schedule)


def test_a_single_row_may_have_any_stride(device):
    a = np.ndarray((1, 64), rd.bfloat16, small(64).view(np.uint16), strides=(6, 2))
    kernel = kernel_from("def f(a, b, out):\n    out[:, :] = a[rd.span(0, 64), :] @ b[:, :]")
    device.check(kernel, a, small(64, 64), blank(64, 64), machine="a100")


SUMMING = """
def f(a, b, out):
    for i in rd.parallel(3):
        rd.atomic_add(out, (rd.span(i * 24 - 8, 64), rd.span(i * 4, 64)), {})
"""


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("product", ["a[:, :] @ b[:, :]", "(b[:, :].T @ a[:, :].T).T"], ids=["plain", "turned"])
@pytest.mark.sampled(5)
def test_sums_are_added_inside_an_array_and_across_its_edges(device, product, order):
    given = small(64, 32), small(32, 64), np.asarray(small(96, 80, dtype=rd.float32), order=order)
    device.check(kernel_from(SUMMING.format(product)), *given, machine="a100")


@pytest.mark.parametrize(("first", "columns"), [(0, 128), (8, 136), (2, 136), (0, 104), (-8, 136)])
@pytest.mark.sampled(6)
def test_sums_leave_in_16_bytes_where_they_are_aligned(device, first, columns):
    kernel = kernel_from("def f(a, b, out, j):\n    out[rd.span(0, 128), rd.span(j, 128)] = a[:, :] @ b[:, :]")
    given = small(128, 32), small(32, 128), blank(100, columns, dtype=rd.bfloat16), first
    assert "trade_words" in device.check(kernel, *given, machine="a100").source
