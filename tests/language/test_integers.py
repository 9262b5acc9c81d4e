"""Integers of 16 and 64 bits, and unsigned ones of 32: arithmetic, conversions, indices and arguments."""

import numpy as np
import pytest
from support import blank, kernel_from, refused, small

import raddle as rd

TYPES = [rd.int64, rd.uint32, rd.int16, rd.uint16]
EXPRESSIONS = [
    *("a + b", "a - b", "a * b", "a // b", "a % b", "a // 7 + a % 7", "a // 8 + a % 8", "-a", "abs(a)", "~a ^ (a & b)"),
    *("a << (b & 127)", "a >> (b & 127)", "a >> 5", "rd.maximum(a, b)", "rd.minimum(a, 3)", "rd.where(a < b, a, 9)"),
    *("a.max(axis=0) + 0 * a", "a.min(axis=1, keepdims=True) + 0 * a", "a.sum() + 0 * a", "a.cumsum(1)", "a[3] + b"),
]


def integers(*shape, dtype, seed=0):
    """Numbers of every size, with the type's extremes among them."""
    chance, limits = np.random.default_rng(seed), np.iinfo(dtype)
    numbers = chance.integers(limits.min, limits.max, shape, dtype) >> chance.integers(0, limits.bits, shape, dtype)
    edges = np.array([limits.min, limits.max, 0, 1, -1 if limits.min else 2], dtype)
    return np.where(chance.random(shape) < 0.3, chance.choice(edges, shape), numbers)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_arithmetic_follows_numpy(device, dtype):
    a, b = (integers(7, 22, dtype=dtype, seed=seed) for seed in (0, 1))
    stores = "".join(f"    out[{number}, :, :] = {text}\n" for number, text in enumerate(EXPRESSIONS))
    kernel = kernel_from(f"def f(x, y, out):\n    a, b = x[:, :], y[:, :]\n{stores}")
    device.run(kernel, a, b, out := blank(len(EXPRESSIONS), 7, 22, dtype=dtype))
    for text, got in zip(EXPRESSIONS, out):
        with np.errstate(all="ignore"):
            want = eval(text, {"rd": np, "a": a, "b": b}).astype(dtype)
        np.testing.assert_array_equal(got, want, err_msg=text)


@rd.kernel
def convert(floats, longs, to_long, to_unsigned, to_short, to_float):
    to_long[0, :], to_long[1, :] = floats[:], longs[:].astype(rd.uint32)
    to_unsigned[0, :], to_unsigned[1, :] = floats[:], longs[:].astype(rd.int16)
    to_short[:] = longs[:]
    to_float[0, :], to_float[1, :] = longs[:], longs[:].astype(rd.uint32)


def test_floats_saturate_and_integers_wrap(device):
    floats = np.float32([np.nan, np.inf, -np.inf, 2.0**63, 2.0**40, -1.5, 3e9, 0.9])
    longs = integers(8, dtype=rd.int64, seed=3)
    outs = blank(2, 8, dtype=rd.int64), blank(2, 8, dtype=rd.uint32), blank(8, dtype=rd.uint16), blank(2, 8)
    device.run(convert, floats, longs, *outs)
    most, top, unsigned = 2**63 - 1, 2**32 - 1, longs.astype(np.uint32)
    assert outs[0].tolist() == [[0, most, -most - 1, most, 2**40, -1, 3 * 10**9, 0], unsigned.tolist()]
    assert outs[1].tolist() == [[0, top, 0, top, top, 0, 3 * 10**9, 0], np.int16(longs).astype(np.uint32).tolist()]
    np.testing.assert_array_equal(outs[2], longs.astype(np.uint16))
    np.testing.assert_array_equal(outs[3], [np.float32(longs), np.float32(unsigned)])


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("t.astype(rd.uint32) * 0x9E3779B9", rd.uint32),
        ("t.astype(rd.uint32) + t.astype(rd.uint16)", rd.uint32),
        ("t.astype(rd.uint32) + t", rd.int64),
        ("t.astype(rd.int16) + t.astype(rd.uint16)", rd.int32),
        ("t.astype(rd.int64).sum()", rd.int64),
        ("t.astype(rd.uint16).sum()", rd.int32),
        ("n & 0xFFFFFFFF", rd.int64),
        ("rd.where(t < n, 2**40, 0)", rd.int64),
    ],
)
def test_result_types(expression, dtype):
    seen = []
    kernel = kernel_from(f"def f(x, n, *, tell):\n    t = x[:]\n    tell(({expression}).dtype)\n")
    kernel.reference(small(4, dtype=rd.int32), 1, tell=lambda found: seen.append(found))
    assert seen == [dtype]


@rd.kernel
def by_wide_indices(x, places, out, start):
    at = places[:]
    out[0, :] = x[at]
    out[1, :] = x[at.astype(rd.uint32)]
    out[2, :] = x[start + rd.arange(6)]
    out[3, :] = x[rd.span(start, 6)]
    out[4, :] = x[rd.span(places[1] - 2**32, 6, stop=start)]
    out[start, :] = 5


def test_an_index_beyond_int32_is_outside(device):
    x, places = np.arange(1, 9, dtype=np.float32), np.array([2, 2**32 + 1, -(2**32) + 3, 2**31, -1, 2**63 - 1])
    device.run(by_wide_indices, x, places, out := blank(5, 6), 2**32)
    assert out.tolist() == [[3, 0, 0, 0, 0, 0], [3, 2, 4, 0, 0, 0], [0] * 6, [0] * 6, [2, 3, 4, 5, 6, 7]]


def test_a_run_from_a_wide_start_is_an_ordinary_load():
    kernel = kernel_from("def f(x, at, out):\n    out[:] = x[at[0] + rd.arange(64)]\n")
    assert "gather" not in kernel.compile(blank(99), blank(1, dtype=rd.int64), blank(64)).ir()


def test_only_a_scalar_that_needs_64_bits_gets_them(device):
    kernel = kernel_from("def f(out, n):\n    out[0] = n + 1\n")
    out = blank(1, dtype=rd.int64)
    for number, want in (np.int64(2**31 - 1), -(2**31)), (2**31, 2**31 + 1), (5, 6), (-(2**63), 1 - 2**63):
        device.run(kernel, out, number)
        assert out[0] == want
    with pytest.raises(ValueError, match="does not fit in int64"):
        device.run(kernel, out, 2**63)


@rd.kernel
def gathered_product(x, tokens, w, out):
    acc = rd.zeros((64, 64))
    for k in range(0, x.shape[1], 64):
        acc += x[tokens[:], rd.span(k, 64)] @ w[rd.span(k, 64), :]
    out[:, :] = acc


@pytest.mark.sampled(2)
def test_rows_named_by_int64_are_fetched_ahead(device):
    tokens = np.random.default_rng(0).integers(0, 50, 64)
    tokens[:3] = 2**32 + 1, -(2**32), 50
    plan = device.check(gathered_product, small(50, 128), tokens, small(128, 64), blank(64, 64))
    assert "copy_chunk(to" in plan.source


def test_print_shows_all_the_bits(device, capsys):
    kernel = kernel_from("def f(x):\n    rd.print(x[:])\n    rd.print(x[1].astype(rd.uint32))\n")
    device.run(kernel, np.array([2**40, -2, 3]))
    shown = capsys.readouterr().out
    assert str(np.array([2**40, -2, 3])) in shown and str(2**32 - 2) in shown


@pytest.mark.parametrize("machine", ["virgo", "hexagon"])
def test_other_chips_refuse_wide_integers(machine):
    kernel = kernel_from("def f(x):\n    x[:] = x[:] + 1\n")
    refused(kernel, blank(8, dtype=rd.int64), saying="has no int64", at="x[:] + 1", machine=machine)
