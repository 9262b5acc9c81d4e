"""Tiles and arrays: indexing, arithmetic and the rules for element types."""

import numpy as np
import pytest
from support import blank, kernel_from, normal, refused, small

import raddle as rd


def computed(device, expression, a, b, shape, dtype=rd.float32):
    index = ", ".join(":" * len(shape))
    kernel = kernel_from(f"def f(x, y, out):\n    a, b = x[:, :], y[:, :]\n    out[{index}] = {expression}\n")
    out = blank(*shape, dtype=dtype)
    device.run(kernel, a, b, out)
    return out


def numpy_meaning(expression, a, b):
    return eval(expression.replace("rd.", "np."), {"np": np, "a": a, "b": b})


@pytest.mark.parametrize(
    "expression",
    [
        "a // 3 + a % 3 * 10 + a // (b | 1) + a % (b | 1)",
        "(a & b) + (a | 3) + (a ^ b) + ~a + (a << 2) + (a >> 1) + abs(a) - -b",
        "rd.where((a < b) | (a == 3) & ~(b >= 2), rd.maximum(a, b), rd.minimum(a, 1))",
        "a.sum(axis=0) + b.max(axis=1, keepdims=True) - a.min() + b.sum(axis=1)[:, None]",
        "rd.where(rd.arange(21) <= a[:, :].max(axis=1)[:, None], 1, 0) + rd.where(b < rd.arange(37)[:, None], 2, 0)",
    ],
)
def test_integer_tiles_follow_numpy(device, expression):
    a, b = (small(37, 21, dtype=rd.int32, seed=seed, most=20) for seed in (0, 1))
    np.testing.assert_array_equal(
        computed(device, expression, a, b, a.shape, rd.int32), numpy_meaning(expression, a, b)
    )


FUNCTIONS = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: x**-0.5,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_have_fp32_accuracy(device, name):
    a = np.abs(normal(16, 40, dtype=rd.float32)) + np.float32(0.01)
    got = computed(device, f"rd.{name}(a)", a, a, a.shape)
    np.testing.assert_allclose(got, FUNCTIONS[name](a.astype(np.float64)), rtol=2e-6, atol=1e-6)


def test_maximum_passes_nan_on(device):
    a = small(4, 40, dtype=rd.float32)
    a[1, 7] = np.nan
    np.testing.assert_array_equal(computed(device, "a.max(axis=1)", a, a, (4,)), a.max(axis=1))


@pytest.mark.parametrize("target", [rd.float32, rd.bfloat16, rd.float16, rd.int32, rd.int8, rd.uint8])
@pytest.mark.parametrize("source", [rd.float32, rd.bfloat16, rd.int8])
def test_a_store_converts(device, source, target):
    a = np.abs(normal(9, 32, dtype=rd.float32) * 20).astype(source)
    np.testing.assert_array_equal(computed(device, "a", a, a, a.shape, target), a.astype(np.float32).astype(target))


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("half * 2.5", rd.bfloat16),
        ("half + half.astype(rd.float16)", rd.float32),
        ("half * rd.arange(4)", rd.float32),
        ("half.sum()", rd.float32),
        ("rd.exp(half)", rd.float32),
        ("rd.arange(4) / 2", rd.float32),
        ("rd.arange(4).astype(rd.int8) + 1", rd.int8),
        ("half[:, None] @ half[None, :]", rd.float32),
        ("half > 0", np.dtype(bool)),
    ],
)
def test_result_types(expression, dtype):
    seen = []
    kernel = kernel_from(f"def f(x, *, tell):\n    half = x[:]\n    tell(({expression}).dtype)\n")
    kernel.reference(small(4), tell=lambda found: seen.append(found))
    assert seen == [dtype]


@rd.kernel
def window(x, out, row, column, stop):
    out[rd.span(row, 4), rd.span(0, 16, stop=stop)] = x[rd.span(row, 4), rd.span(column, 16, stop=stop + 1)]


@pytest.mark.parametrize(("row", "column", "stop"), [(0, 0, 16), (-2, -3, 9), (4, 8, 99), (9, 0, 16), (0, 0, -5)])
def test_reads_outside_give_zero_and_writes_there_are_dropped(device, row, column, stop):
    x, out, want = normal(6, 16), blank(6, 16), blank(6, 16)
    device.run(window, x, out, row, column, stop)
    for i in range(max(row, 0), min(row + 4, 6)):
        for j in range(min(16, stop)):
            want[i, j] = x[i, column + j] if 0 <= column + j < min(16, stop + 1) else 0
    np.testing.assert_array_equal(out, want)


@pytest.mark.parametrize("dtype", [rd.float8_e4m3, rd.float8_e5m2])
def test_fp8_rounds_saturates_and_computes_in_fp32(device, dtype):
    @rd.kernel
    def narrow(x, every, narrowed, widened):
        narrowed[:] = x[:]
        widened[:] = every[:] * every[3] + x[:].astype(narrowed.dtype)

    x = np.float32(np.resize([0.3, -1.06, 17.0, 1e9, -np.inf, 1e-9, np.nan], 2048))
    given = x, np.arange(2048).astype(np.uint8).view(dtype), np.zeros(2048, dtype), blank(2048)
    device.check(narrow, *given)
    narrow.reference(*given)
    assert float(given[2][3]) == -float(given[2][4]) == {rd.float8_e4m3: 448, rd.float8_e5m2: 57344}[dtype]


@pytest.mark.parametrize("index", ["3", "-1, 5", ":, 7", "8:24, 3:35", "1:, None, -2", ":, 32:", "5, 2:3"])
@pytest.mark.parametrize("tile", ["x[:, :]", "x[:, :].T * 2", "x[:, :] @ x[:, :]"])
def test_constant_indices_and_slices_follow_numpy(device, tile, index):
    x = small(64, 64)
    exact = x.astype(np.float32)
    want = eval(f"({tile})[{index}]", {"x": exact})
    kernel = kernel_from(f"def f(x, out):\n    out[0] = ({tile})[{index}]\n")
    device.run(kernel, x, out := blank(1, *want.shape))
    np.testing.assert_array_equal(out[0], want)


def test_slices_in_a_pipelined_loop(device):
    @rd.kernel
    def halves(a, b, out, n):
        acc = rd.zeros((64, 32))
        for k in range(n):
            x, y = a[k, :, :], b[k, :, :]
            acc += (x @ y)[:, 32:] + x[:, 16:48] @ y[8:40, :32] + y[5, 1:33]
        out[:, :] = acc

    device.check(halves, small(5, 64, 64), small(5, 64, 64, seed=1), blank(64, 32), 5)


@pytest.mark.parametrize(
    ("shape", "axis"), [((64,), 0), ((100, 1), 0), ((1, 256), -1), ((5, 1), 1), ((70, 96), 0), ((9, 600), 1)]
)
@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.int8])
def test_cumsum(device, shape, axis, dtype):
    x = small(*shape, dtype=dtype, most=100)
    device.run(kernel_from(f"def f(x, out):\n    out[...] = x[...].cumsum({axis})\n"), x, out := blank(*shape))
    np.testing.assert_array_equal(out, x.astype(np.float32).cumsum(axis))


@pytest.mark.parametrize("size", [1, 2, 16, 40, 48, 64, 128])
@pytest.mark.parametrize("noise", [100, 1, 0.1, 0])
def test_inverse_lower_stays_accurate_for_correlated_keys(device, size, noise):
    keys = 1 + noise * np.random.default_rng(0).standard_normal((size, 128))
    keys /= np.linalg.norm(keys, axis=1, keepdims=True)
    lower = np.float32(np.tril(0.99 * keys @ keys.T, -1))
    exact, given = np.linalg.inv(np.eye(size) + lower), lower + np.triu(np.full_like(lower, np.nan))
    kernel = kernel_from("def f(x, out):\n    out[:, :] = rd.inverse_lower(x[:, :])\n")
    device.run(kernel, given, out := blank(size, size))
    np.testing.assert_allclose(out, exact, atol=2e-3)
    kernel.reference(given, out)
    np.testing.assert_allclose(out, exact, atol=1e-7)


@pytest.mark.parametrize(
    ("expression", "saying"),
    [
        ("t[n]", "indexed by constants"),
        ("t[8]", "8 does not index a tile's axis of extent 8"),
        ("t[4:4]", "not empty"),
        ("rd.inverse_lower(t)", "square tile"),
    ],
)
def test_refused_parts_of_tiles(expression, saying):
    kernel = kernel_from(f"def f(x, n):\n    t = x[:, :]\n    x[0, 0] = {expression}.sum()\n")
    refused(kernel, blank(8, 16), 1, saying=saying, at=expression)
