"""Products of 8-bit integers, of mixed 8-bit floats, of tfloat32 and of float32."""

import numpy as np
import pytest
from support import Simulator, blank, error, kernel_from, normal, opcodes, random_bits, refused, sass, small

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")

LEFT, RIGHT = "a[:M, k]", "b[k, :N]"


def summing(term, depth=64, start="0"):
    """A kernel that adds up a term over spans `k` of the depth, in the type of `out`."""
    return kernel_from(f"""def f(a, b, out, *, K={depth}):
    M, N = map(int, out.shape)
    acc, held = rd.zeros((M, N), out.dtype) + {start}, -a[:M, :K]
    for start in range(0, a.shape[1], K):
        k = rd.span(start, K)
        acc += {term}
    out[:, :] = acc
""")


@rd.kernel
def whole(a, b, out):
    out[:, :] = a[:, :] @ b[:, :]


def slow_paths(plan):
    """All that the plan warns of, as one text."""
    return " ".join(plan.report()["slow_paths"])


def by_columns(x):
    """The same matrix, with contiguous columns."""
    return np.asfortranarray(x)


# 8-bit integers.


def random_bytes(*shape, dtype, seed=0):
    """Integers from all of the type's range."""
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize(
    ("left", "types", "shape"),
    [
        (LEFT, (rd.int8, rd.uint8), (50, 40)),  # no instruction on integers has 40 columns
        ("(a[:M, k] + 1)", (rd.int8, rd.int8), (128, 72)),
        (LEFT, (rd.int8, rd.int8), (128, 256)),
        ("held", (rd.uint8, rd.uint8), (64, 13)),
        ("(a[:M, k] * 0.5).astype(a.dtype)", (rd.uint8, rd.int8), (64, 64)),
    ],
    ids=str,
)
@pytest.mark.sampled(5)
def test_bytes_are_summed_exactly_in_the_matrix_unit(device, left, types, shape):
    a, b = random_bytes(128, 400, dtype=types[0]), by_columns(random_bytes(400, 256, dtype=types[1], seed=1))
    kernel = summing(f"{left} @ {RIGHT}", start="2147400000")  # some sums wrap
    plan = device.check(kernel, a, b, blank(*shape, dtype=rd.int32))
    assert not slow_paths(plan)
    assert opcodes(sass(plan))["IGMMA"] > 0


def test_the_reference_multiplies_bytes_as_numpy_does_wide_integers():
    a, b, out = random_bits(16, 48, dtype=rd.int8), random_bits(48, 16, dtype=rd.uint8), blank(16, 16, dtype=rd.int32)
    whole.reference(a, b, out)
    np.testing.assert_array_equal(out, a.astype(np.int64) @ b.astype(np.int64))


@pytest.mark.parametrize(("depth", "saying"), [(320, "not the contiguous one of b"), (257, "no multiple of 32")])
@pytest.mark.sampled(2)
def test_bytes_that_must_be_widened_stay_exact_past_the_integers_of_float32(device, depth, saying):
    a, b = random_bytes(16, depth, dtype=rd.uint8) | 248, random_bytes(depth, 16, dtype=rd.uint8, seed=1) | 248
    plan = device.check(whole, a, b, blank(16, 16, dtype=rd.int32))
    assert "8-bit integers is done in 16 bits" in slow_paths(plan)
    assert saying in slow_paths(plan)


@pytest.mark.parametrize(
    "term",
    [
        f"{LEFT} @ {RIGHT} - ({LEFT} * 1.0).astype(a.dtype) @ b[k, 64:128]",  # -128 has no negative
        f"{LEFT} @ {RIGHT} * start + {LEFT} @ b[k, 64:128] * start",
        f"rd.where(rd.arange(M)[:, None] > start, {LEFT}, 0) @ {RIGHT}",
        f"a[:1, k] @ {RIGHT} + {LEFT} @ b[k, :1]",
    ],
)
@pytest.mark.sampled(4)
def test_rewrites_of_sums_keep_integers_exact(term):
    a, b = random_bytes(64, 256, dtype=rd.int8), by_columns(random_bytes(256, 128, dtype=rd.int8, seed=1))
    Simulator().check(summing(term), a, b, blank(64, 64, dtype=rd.int32))


@pytest.mark.long
def test_a_loop_that_scales_products_of_bytes_can_be_unrolled(device):
    a, b = small(64, 384, dtype=rd.int8), by_columns(small(384, 64, dtype=rd.int8))
    kernel = summing(f"{LEFT} @ {RIGHT} * (start * 0.5)")
    assert device.check(kernel, a, b, blank(64, 64), schedule={"unroll": 4}).schedule["unroll"] == 4


# Mixed 8-bit floats.


@pytest.mark.parametrize(
    ("left", "types"),
    [(LEFT, (rd.float8_e4m3, rd.float8_e5m2)), ("held.astype(a.dtype)", (rd.float8_e5m2, rd.float8_e4m3))],
    ids=str,
)
@pytest.mark.sampled(2)
def test_the_two_kinds_of_8_bit_float_mix(device, left, types):
    a, b = small(40, 128, dtype=types[0]), by_columns(small(128, 24, dtype=types[1]))
    plan = device.check(summing(f"{left} @ {RIGHT}"), a, b, blank(40, 24))
    assert not slow_paths(plan)


# tfloat32.


def with_spare_bits(*shape, seed=0):
    """Small integers but for the bits that tfloat32 lacks, which would show in a sum if they counted."""
    x = small(*shape, dtype=rd.float32, seed=seed)
    return np.where(x == 0, x, (x.view(np.uint32) | np.uint32(0x1FFF)).view(np.float32))


def truncated(left, right):
    """The text of a product in tfloat32."""
    return f"{left}.astype(rd.tfloat32) @ {right}.astype(rd.tfloat32)"


@pytest.mark.parametrize(
    ("columns_of", "shape", "depth", "is_slow"),
    [
        ("", (128, 128), 32, False),
        ("b", (50, 44), 24, False),
        ("ab", (128, 72), 32, False),
        ("a", (64, 64), 32, True),
        ("", (12, 20), 12, False),
        ("", (64, 24), 64, True),
    ],
    ids=str,
)
@pytest.mark.sampled(6)
def test_tfloat32_may_lie_any_way(device, columns_of, shape, depth, is_slow):
    a, b = with_spare_bits(128, 100), with_spare_bits(100, 128, seed=1)
    a, b = (by_columns(x) if name in columns_of else x for name, x in zip("ab", (a, b)))
    plan = device.check(summing(truncated(LEFT, RIGHT), depth), a, b, blank(*shape))
    assert ("transposed in the scratchpad" in slow_paths(plan)) == is_slow
    assert "to_tfloat32" not in plan.ir()


@pytest.mark.parametrize(
    ("term", "transposed"),
    [
        (truncated(f"({LEFT} * 2)", f"({RIGHT} * 2)"), []),
        (truncated("held", RIGHT), []),
        (truncated(f"({LEFT} * 2)", f"({RIGHT} * 2)"), [0]),
        (f"{truncated('held', 'held')} + {truncated('held', 'held.T')} + {truncated('held.T', 'held')}", []),
        ("a[:, k].astype(rd.tfloat32)[8:48] @ a[:, k].astype(rd.tfloat32).T[:, :40]", []),
    ],
)
@pytest.mark.sampled(5)
def test_tfloat32_may_come_from_registers(device, term, transposed):
    a, b = with_spare_bits(64, 120), with_spare_bits(120, 64, seed=1)
    plan = device.check(summing(term, 40), a, b, blank(40, 40), schedule={"transposed": transposed})
    assert ".tf32.tf32" in plan.source


@pytest.mark.long
def test_a_tile_from_another_role_may_be_wanted_both_ways(device):
    kernel = kernel_from("""def f(a, out):
    with rd.role("maker"):
        t = (a[:, :] * 2).astype(rd.tfloat32)
    out[:, :] = t @ t + t.T @ t.T
""")
    device.check(kernel, with_spare_bits(64, 64), blank(64, 64))


# float32.


def product_on(device, a, b):
    """What the device makes of `a @ b`, as one tile."""
    out = blank(a.shape[0], b.shape[1])
    device.run(whole, a, b, out)
    return out


@pytest.mark.parametrize(
    ("m", "n", "k", "columns_of"), [(8, 8, 8, ""), (16, 16, 16, "a"), (70, 21, 37, "b"), (128, 128, 64, "ab")]
)
@pytest.mark.sampled(4)
def test_float32_is_as_accurate_as_float32_at_any_magnitude(device, m, n, k, columns_of):
    a, b = normal(m, k, dtype=rd.float32), normal(k, n, dtype=rd.float32, seed=1)
    a, b = (by_columns(x) if name in columns_of else x for name, x in zip("ab", (a, b)))
    for a_scale, b_scale in (1, 1), (1e-37, 1e37), (5e37, 1e-3), (1e-18, 1e-18):
        left, right = a * np.float32(a_scale), b * np.float32(b_scale)
        assert error(product_on(device, left, right), left.astype(np.float64) @ right.astype(np.float64)) < 3e-7


@pytest.mark.parametrize("size", [8, 16])
@pytest.mark.sampled(2)
def test_float32_keeps_all_its_bits_and_its_infinities(device, size):
    limits, identity = np.finfo(np.float32), np.eye(size, dtype=np.float32)
    x = normal(size, size, dtype=rd.float32)
    x[0, :6] = limits.max, limits.min, limits.tiny, 2**24 - 1, 1e-36, 0
    np.testing.assert_array_equal(product_on(device, x, identity), x)
    np.testing.assert_array_equal(product_on(device, identity, x), x)

    a, b = normal(size, size, dtype=rd.float32), normal(size, size, dtype=rd.float32, seed=1)
    a[0, 0], a[1, 0], a[2, 2], a[3, :2], a[4, 4] = np.inf, -np.inf, np.nan, np.inf, 1e30
    b[0, :4], b[4, 4], b[5, 5] = (1, 0, limits.smallest_subnormal, -1e-42), -1e30, np.inf
    with np.errstate(all="ignore"):
        want = (a.astype(np.float64)[:, :, None] * b).sum(axis=1).astype(np.float32)
    np.testing.assert_allclose(product_on(device, a, b), want, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("term", "products"),
    [
        (f"{LEFT} @ {RIGHT}.astype(rd.bfloat16).astype(rd.float32)", 3),
        (f"{LEFT}.astype(rd.tfloat32) @ {RIGHT}", 6),
        (f"{LEFT}.astype(rd.tfloat32) @ {RIGHT}.astype(rd.float16).astype(rd.float32)", 1),
    ],
)
@pytest.mark.sampled(3)
def test_operands_with_fewer_bits_need_fewer_products(term, products):
    given = normal(64, 32, dtype=rd.float32), normal(32, 64, dtype=rd.float32), blank(64, 64)
    kernel = kernel_from(f"def f(a, b, out):\n    M, N, k = 64, 64, rd.span(0, 32)\n    out[:, :] = {term}\n")
    plan = Simulator().check(kernel, *given, tolerance=1e-5)
    assert plan.ir().count(" issue") == products
    assert ("only one operand comes straight from rd.tfloat32" in slow_paths(plan)) == (products == 6)


def test_integers_of_16_bits_are_not_taken_for_tfloat32():
    kernel = summing(f"{LEFT}.astype(rd.float32) @ {RIGHT}.astype(rd.float32)", 16)
    Simulator().check(kernel, small(16, 16, dtype=rd.int16, most=30000), small(16, 16, dtype=rd.int8), blank(16, 16))


ATTENTION = """def f(q, k, v, out):
    acc, top, total = rd.zeros((64, 32)), rd.full((64, 1), -float("inf")), rd.zeros((64, 1))
    queries = (q[:, :] * 0.25).astype(TYPE)
    for start in range(0, k.shape[0], 32):
        keys = rd.span(start, 32)
        s = queries @ k[keys, :].astype(TYPE).T
        s = rd.where(start + rd.arange(32) <= rd.arange(64)[:, None] + 40, s, -float("inf"))
        new = rd.maximum(top, s.max(axis=1, keepdims=True))
        p, shrink = rd.exp(s - new), rd.exp(top - new)
        acc = acc * shrink + p.astype(TYPE) @ v[keys, :].astype(TYPE)
        top, total = new, total * shrink + p.sum(axis=1, keepdims=True)
    out[:, :] = acc / total
"""


@pytest.mark.parametrize(("dtype", "tolerance"), [("rd.float32", 5e-6), ("rd.tfloat32", 2e-3)])
@pytest.mark.long
def test_a_softmax_between_two_products(device, dtype, tolerance):
    q, k, v = (normal(rows, 32, dtype=rd.float32, seed=seed) for seed, rows in enumerate([64, 128, 128]))
    device.check(kernel_from(ATTENTION.replace("TYPE", dtype)), q, k, v, blank(64, 32), tolerance=tolerance)


# Other chips, and refusals.


@pytest.mark.parametrize("machine", ["virgo", "hexagon"])
@pytest.mark.parametrize("types", [(rd.int8, rd.uint8), (rd.float8_e4m3, rd.float8_e5m2)], ids=str)
def test_the_chips_widen_8_bit_operands(machine, types):
    a, b = small(20, 40, dtype=types[0]), abs(small(40, 24, dtype=types[1]))
    out = blank(20, 24, dtype=rd.int32 if types[0] == rd.int8 else rd.float32)
    assert not slow_paths(Simulator().check(whole, a, b, out, machine=machine))


def test_tfloat32_works_on_virgo_and_is_refused_on_hexagon():
    kernel = summing(truncated(LEFT, RIGHT), 16)
    given = with_spare_bits(16, 32), with_spare_bits(32, 16), blank(16, 16)
    Simulator().check(kernel, *given, machine="virgo")
    refused(kernel, *given, machine="hexagon", saying="@ compiles for float16", at="acc +=")


@pytest.mark.parametrize("types", [(rd.int32, rd.int32), (rd.int8, rd.float8_e4m3), (rd.float32, rd.float16)], ids=str)
def test_other_pairs_of_types_are_refused(types):
    a, b = (small(16, 16, dtype=dtype) for dtype in types)
    refused(whole, a, b, blank(16, 16), saying="@ needs operands of one float type", at="@")
