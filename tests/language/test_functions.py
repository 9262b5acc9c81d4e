"""Roots, angles, roundings, powers, high products and bit casts, against numpy."""

import math
import shutil

import ml_dtypes
import numpy as np
import pytest
from support import blank, kernel_from, normal, opcodes, random_bits, refused, sass, small

import raddle as rd

NUMPY = type("numpy", (), {"__getattr__": lambda self, name: getattr(np, name), "erf": np.vectorize(math.erf)})()
needs_clang = pytest.mark.skipif(not shutil.which("clang-19"), reason="needs clang-19")


def kernel_of(expressions):
    """A kernel that stores each of these expressions of `a` and `b`."""
    stores = "".join(f"    out[{number}, :, :] = {text}\n" for number, text in enumerate(expressions))
    return kernel_from(f"def f(x, y, out):\n    a, b = x[:, :], y[:, :]\n{stores}")


def computed(run, expressions, a, b, dtype=rd.float32):
    run(kernel_of(expressions), a, b.copy(), out := blank(len(expressions), *a.shape, dtype=dtype))
    return out


def by_numpy(text, a, b):
    with np.errstate(all="ignore"):
        return eval(text, {"rd": NUMPY, "a": a, "b": b})


def on_virgo(kernel, *arguments):
    kernel.compile(*arguments, machine="virgo").run(*arguments, port="host")


def floats():
    """Two tiles of fp32, with halves, whole numbers and special values among them."""
    a, b = normal(7, 21, dtype=rd.float32) * 3, normal(7, 21, dtype=rd.float32, seed=1) * 2
    a[0, :14] = 0.5, 1.5, 2.5, -0.5, -2.5, 0, -0.0, np.inf, -np.inf, np.nan, 2**23 + 1, 1e-20, 1, -1
    b[:3] = np.round(b[:3])
    return a, b


ON_ALL_MACHINES = [
    *("rd.sqrt(a)", "a ** 0.5", "a ** -0.5", "rd.floor(a)", "rd.ceil(a)", "rd.round(a)", "rd.floor(a[2, 3]) + b"),
    *("rd.clip(a, -1, b)", "rd.clip(a, None, 1)", "rd.clip(a, 0, None)", "a ** 0", "a ** 1", "a ** 3", "b ** -5.0"),
    *("b ** 16", "2 ** b"),
]
ON_HOPPER = ["rd.sin(a)", "rd.cos(a)", "rd.erf(a)", "a ** b", "a ** 1.7", "b ** 21", "10000.0 ** b", "(-2) ** b"]


def check_floats(run, expressions):
    a, b = floats()
    for text, got in zip(expressions, computed(run, expressions, a, b)):
        with np.errstate(over="ignore"):
            want = np.float32(by_numpy(text.replace("a ** -0.5", "1 / rd.sqrt(a)"), np.float64(a), np.float64(b)))
        np.testing.assert_allclose(got, want, rtol=2e-6, atol=1e-37, err_msg=text)


def test_functions_of_floats_follow_numpy(device):
    check_floats(device.run, ON_ALL_MACHINES + ON_HOPPER)


def test_sine_and_cosine_are_accurate_at_any_size(device):
    chance = np.random.default_rng(0)
    angles = np.float32(chance.uniform(-2, 2, (127, 33)) * 2.0 ** np.arange(127)[:, None])
    angles[0, :4] = 0, 1e5, 2**20, np.nextafter(np.float32(2**20), 0)
    sines, cosines = computed(device.run, ["rd.sin(a)", "rd.cos(a)"], angles, angles)
    np.testing.assert_allclose(sines, np.sin(np.float64(angles)), rtol=4e-7, atol=1e-11)
    np.testing.assert_allclose(cosines, np.cos(np.float64(angles)), rtol=4e-7, atol=1e-11)
    assert (sines[0, 0], cosines[0, 0]) == (0, 1)


def check_integers(run, dtype):
    a, b = random_bits(5, 27, dtype=dtype), random_bits(27, 5, dtype=dtype).T[::-1]
    expressions = ["a ** (b & 63)", "a ** 37", "3 ** (b & 7)", "rd.floor(a)", "rd.clip(a, 5, 99)"]
    *others, high = computed(run, [*expressions, "rd.mulhi(a, b)"], a, b, dtype)
    for text, got in zip(expressions, others):
        np.testing.assert_array_equal(got, by_numpy(text.replace("rd.floor", ""), a, b), err_msg=text)
    assert high.tolist() == (a.astype(object) * b.astype(object) >> 8 * dtype.itemsize).tolist()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [rd.int32, rd.uint32, rd.int64, rd.uint16, rd.int8], ids=str)
def test_powers_and_high_products_of_integers(device, dtype):
    check_integers(device.run, dtype)


def test_a_negative_power_of_an_integer(device):
    a = np.int32([[-2, -1, 1, 2]])
    results = computed(device.run, ["a ** b", "a ** (b - 1)", "a ** -1"], a, np.full_like(a, -1))
    assert results[:, 0].tolist() == [[0, -1, 1, 0], [0, 1, 1, 0], [-0.5, -1, 1, 0.5]]


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("half ** 3", rd.bfloat16),
        ("half ** -1", rd.float32),
        ("half ** half", rd.float32),
        ("rd.round(half)", rd.bfloat16),
        ("rd.arange(4) ** 3", rd.int32),
        ("rd.arange(4) ** 3.0", rd.float32),
        ("2 ** rd.arange(4)", rd.int32),
        ("2.0 ** rd.arange(4)", rd.float32),
    ],
)
def test_result_types(expression, dtype):
    seen = []
    kernel = kernel_from(f"def f(x, *, tell):\n    half = x[:]\n    tell(({expression}).dtype)\n")
    kernel.reference(small(4), tell=lambda found: seen.append(found))
    assert seen == [dtype]


def test_derivatives():
    slopes = {
        "rd.sqrt(t)": "0.5 / rd.sqrt(a)",
        "rd.sin(t) + 2 * rd.cos(t)": "rd.cos(a) - 2 * rd.sin(a)",
        "rd.erf(t)": "2 / rd.pi ** 0.5 * rd.exp(-a * a)",
        "t ** 2.5 + t ** -3": "2.5 * a ** 1.5 - 3 * a ** -4",
        "t ** t + 3.0 ** t": "a ** a * (rd.log(a) + 1) + 3 ** a * rd.log(3)",
        "t * rd.floor(t) + rd.round(t)": "rd.floor(a)",
        "rd.clip(t, 1, 2)": "1.0 * ((1 < a) & (a < 2))",
        "(0 * t) ** t + (0 * t) ** (0 * b)": "0 * a",
    }
    a = np.abs(normal(4, 9, dtype=rd.float32)) + np.float32(0.3)
    expressions = [f"rd.derivative(lambda t: {text}, a)[1]" for text in slopes]
    results = computed(lambda kernel, *arguments: kernel.reference(*arguments), expressions, a, a)
    for (text, slope), got in zip(slopes.items(), results):
        np.testing.assert_allclose(got, by_numpy(slope, np.float64(a), a), rtol=1e-5, atol=1e-5, err_msg=text)


# Exact quotients.


@rd.kernel
def quotients(x, y, whole, steps):
    a, b = x[:], y[:]
    whole[0, :] = a * b / b
    whole[1, :] = rd.floor((a * a) ** 0.5) + rd.ceil(b * rd.rsqrt(b * b / 4))
    carried = a
    for _ in range(steps):
        whole[2, :] = carried + 0.0
        carried = carried * 255 / 255


def test_an_exact_quotient_or_root_stays_exact(device):
    x, y = np.arange(1, 1001, dtype=np.float32), np.full(1000, 255, np.float32)
    plan = device.check(quotients, x, y, whole := blank(3, 1000, dtype=rd.int32), 3)
    quotients.reference(x, y, whole, 3)
    assert whole[0].tolist() == whole[2].tolist() == x.tolist()
    assert not any(word in plan.source.partition('extern "C"')[2] for word in ("divide(", "rsqrtf(", "fast_sqrt("))


def test_other_quotients_stay_fast():
    text = """def f(x, out):
        tile = (x[:, :] / 3).astype(rd.bfloat16)
        out[:, :] = rd.floor(tile @ tile) + (rd.sqrt(x[:, :]) / 5).astype(rd.float8_e4m3)
    """
    assert "exact_" not in kernel_from(text).compile(blank(64, 64), blank(64, 64)).ir()


@pytest.mark.long
def test_an_exact_quotient_is_corrected_in_the_binary():
    kernel = kernel_from("def f(x, y, out):\n    out[:] = x[:] / y[:]\n")
    whole, plain = (kernel.compile(blank(128), blank(128), blank(128, dtype=dtype)) for dtype in (rd.int32, rd.float32))
    assert opcodes(sass(whole))["FCHK"] and not opcodes(sass(plain))["FCHK"]


# Bit casts.

SAME_SIZE = [
    (rd.float32, rd.uint32),
    (rd.bfloat16, rd.int16),
    (rd.float16, rd.uint16),
    (rd.float8_e4m3, rd.uint8),
    (rd.float8_e5m2, rd.int8),
]


@rd.kernel
def cast(floats, integers, bits, round_trip, values):
    bits[:, :] = floats[:, :].view(integers.dtype)
    made = integers[:, :].view(floats.dtype)
    round_trip[:, :] = (made.T).view(integers.dtype).T
    values[0, :, :] = made
    values[1, :, :] = integers[1, 2].view(floats.dtype) + 0 * floats[1, 2].view(integers.dtype)


def check_bit_casts(run, dtype, integer_type, keeps_nans):
    integers = random_bits(9, 35, dtype=integer_type)
    numbers = integers.view(dtype)
    numbers[0, :3] = -0.0, np.inf, np.nan
    integers[0, 3] = np.iinfo(integer_type).max - 1
    bits, round_trip, values = np.zeros_like(integers), np.zeros_like(integers), blank(2, 9, 35)
    run(cast, numbers.copy(), integers, bits, round_trip, values)
    with np.errstate(invalid="ignore"):
        wide = numbers.astype(np.float32)
    counts = ~np.isnan(wide) | keeps_nans
    assert bits[counts].tolist() == round_trip[counts].tolist() == integers[counts].tolist()
    np.testing.assert_array_equal(values, [wide, np.full_like(wide, wide[1, 2])])


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("dtype", "integer_type"), SAME_SIZE, ids=str)
def test_bit_casts(device, dtype, integer_type):
    check_bit_casts(device.run, dtype, integer_type, keeps_nans=dtype.itemsize > 1)


# Codes.


@rd.kernel
def decode(packed, scales, out):
    w = packed[:, :]
    out[0, :, :] = w.view(rd.uint4)
    out[1, :, :] = (w >> 4).view(rd.int4)
    out[2, :, :] = (w.astype(rd.int32) & 15).view(rd.float4_e2m1).astype(rd.bfloat16)
    out[3, :, :] = w.view(rd.float8_e8m0)
    out[4, :, :] = scales[:, :]


def check_codes(run):
    w = random_bits(9, 35, dtype=rd.uint8)
    scales = w.view(ml_dtypes.float8_e8m0fnu)
    run(decode, w, scales.copy(), out := blank(5, 9, 35))
    views = (w & 15).view(rd.uint4), (w >> 4).view(rd.int4), (w & 15).view(rd.float4_e2m1), scales, scales
    np.testing.assert_array_equal(out, [view.astype(np.float32) for view in views])


def test_codes_follow_ml_dtypes(device):
    check_codes(device.run)


def test_a_kernel_with_an_array_of_codes_can_be_compared():
    w = random_bits(4, 8, dtype=rd.uint8)
    assert decode.compare(w, w.copy().view(rd.float8_e8m0), blank(5, 4, 8)) is None


@pytest.mark.long
def test_scales_may_be_a_tensor_of_e8m0():
    import torch

    scales, out = torch.tensor([0.25, 1, 64]).to(torch.float8_e8m0fnu), torch.zeros(3)
    kernel_from("def f(scales, out):\n    out[:] = scales[:]\n")(scales, out)
    assert out.tolist() == [0.25, 1, 64]


@rd.kernel
def quantised_product(x, w, scales, out, *, codes):
    n, acc = rd.arange(128)[:, None], rd.zeros((16, 128))
    for start in range(0, x.shape[1], 128):
        k = start + rd.arange(128)
        weights = (w[n, k // 2].astype(rd.int32) >> k % 2 * 4).view(codes) * scales[n, k // 32]
        acc += x[:, rd.span(start, 128)] @ weights.astype(x.dtype).T
    out[:, :] = acc


@pytest.mark.long
@pytest.mark.parametrize(("codes", "field"), [(rd.float4_e2m1, "->(0,0.5,1"), (rd.int4, "signed[")], ids=str)
def test_codes_are_unpacked_in_16_bits(device, codes, field):
    scales = (small(128, 8, dtype=rd.int32) + 127).astype(rd.uint8).view(rd.float8_e8m0)
    arguments = small(16, 256), random_bits(128, 128, dtype=rd.uint8), scales, blank(16, 128)
    plan = device.check(quantised_product, *arguments, codes=codes)
    assert field in str(plan) and "bfloat16::multiply(" in plan.source.partition('extern "C"')[2]


# Other chips, and refusals.


@needs_clang
@pytest.mark.long
def test_other_chips():
    check_floats(on_virgo, ON_ALL_MACHINES)
    check_codes(on_virgo)
    for dtype in rd.int32, rd.int16, rd.uint16:
        check_integers(on_virgo, dtype)
    for dtype, integer_type in [(rd.float32, rd.int32), *SAME_SIZE[1:4]]:
        check_bit_casts(on_virgo, dtype, integer_type, keeps_nans=dtype == rd.float32)
    a = np.arange(1, 4001, dtype=np.float32).reshape(40, 100)
    exact = computed(on_virgo, ["rd.sqrt(a * a)", "a * 255 / 255", "a * b / b"], a, a.T.reshape(a.shape), rd.int32)
    assert (exact == a).all()


@pytest.mark.parametrize(
    ("expression", "saying"),
    [
        ("a.view(rd.int16)", "another size"),
        ("a.astype(rd.uint8).view(bool)", "compare it with 0"),
        ("a.view(rd.int4)", "only integers"),
        ("a.astype(rd.float4_e2m1)", "use .view"),
        ("rd.mulhi(a, b)", "defined on integers"),
        ("rd.random(1, a)", "integers for its counters"),
        ("a ** 'b'", "expected a tile or a number"),
    ],
)
def test_refusals(expression, saying):
    refused(kernel_of([expression]), blank(4, 8), blank(4, 8), blank(1, 4, 8), saying=saying, at=expression)


def test_an_array_of_codes_cannot_be_written():
    kernel = kernel_from("def f(x):\n    x[:] = 1\n")
    refused(kernel, rd.spec((4,), rd.float8_e8m0), saying="can only be read", at="x[:] = 1")
