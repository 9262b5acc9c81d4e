"""Stores and atomic stores at tiles of indices, and atomic stores of each type."""

import numpy as np
import pytest
from support import blank, kernel_from, opcodes, refused, sass, small

import raddle as rd

STORES = {
    "store": "out[{}] = t",
    "add": "rd.atomic_add(out, ({}), t)",
    "max": "rd.atomic_max(out, ({}), t)",
}
NUMPY = {"store": np.ndarray.__setitem__, "add": np.add.at, "max": np.maximum.at}


def test_values_are_stored_at_a_tile_of_columns(device):
    @rd.kernel
    def kernel(values, columns, out):
        out[rd.arange(2)[:, None], columns[:, :]] = values[:, :]

    values, out, want = small(2, 8, dtype=rd.float32, most=50), blank(2, 20), blank(2, 20)
    columns = np.int32([[19, 0, 3, 4, 5, 6, 11, 2], [8, 9, 10, 11, 1, 0, 18, 7]])
    device.run(kernel, values, columns, out)
    np.put_along_axis(want, columns, values, 1)
    np.testing.assert_array_equal(out, want)


def rows_kernel(how, made):
    return kernel_from(
        f"""
def f(a, b, x, places, out, start, stop, *, ROWS):
    for i in rd.parallel(rd.cdiv(x.shape[0], ROWS)):
        rows = rd.span(i * ROWS, ROWS)
        t, at = {made}, rd.where(i * ROWS + rd.arange(ROWS) < x.shape[0], places[rows], -1)
        {STORES[how].format("at, rd.span(start, t.shape[1], stop)")}
"""
    )


@pytest.mark.parametrize(
    ("how", "dtype"),
    [
        *(("store", dtype) for dtype in (rd.bfloat16, rd.float32, rd.int8)),
        *(("add", dtype) for dtype in (rd.float32, rd.bfloat16, rd.float16, rd.int32)),
        *(("max", dtype) for dtype in (rd.float32, rd.int32)),
    ],
    ids=str,
)
@pytest.mark.parametrize("made", ["x[rows, :]", "a[rows, :] @ b[:, :]"], ids=["loaded", "product"])
@pytest.mark.sampled(11)
def test_rows(device, how, dtype, made):
    """Some rows lie outside the array. The columns are aligned, unaligned, cut by a stop, and cut by the end."""
    chance = np.random.default_rng(0)
    a, b = small(100, 16, most=1), small(16, 64, most=1)
    x = (a.astype(np.float32) @ b.astype(np.float32)).astype(dtype)
    places = (chance.permutation(100) if how == "store" else chance.integers(0, 100, 100)).astype(np.int32) - 5
    inside = (places >= 0) & (places < 90)
    kernel = rows_kernel(how, made)
    for start, stop in (16, 999), (3, 999), (0, 37), (48, 999):
        out, want = (small(90, 96, dtype=dtype)[:, :91] for _ in range(2))
        device.run(kernel, a, b, x, places, out, start, stop, ROWS=64)
        columns = np.arange(start, min(start + 64, stop, 91))
        NUMPY[how](want, (places[inside, None], columns), x[inside, : len(columns)])
        np.testing.assert_array_equal(out.base, want.base)


@pytest.mark.parametrize(("how", "dtype"), [("add", rd.bfloat16), ("add", rd.int32), ("max", rd.float32)], ids=str)
@pytest.mark.sampled(4)
def test_items_combine_in_one_window(device, how, dtype):
    store = STORES[how].format("rd.span(0, 64), rd.span(shift, 64)")
    body = f"t = a[i] @ b[:, :]\n        {store}\n        t = t[0, 0]\n        {STORES[how].format('64, 1')}"
    kernel = kernel_from(f"def f(a, b, out, shift):\n    for i in rd.parallel(5):\n        {body}")
    a, b = small(5, 64, 16, most=1), small(16, 64, most=1)
    for shift in 0, 1:
        out, want = (np.full((65, 72), -3, dtype) for _ in range(2))
        device.run(kernel, a, b, out, shift)
        for t in (a.astype(np.float32) @ b.astype(np.float32)).astype(dtype):
            NUMPY[how](want, np.s_[:64, shift : shift + 64], t)
            NUMPY[how](want, (64, 1), t[0, 0])
        np.testing.assert_array_equal(out, want)


def test_a_histogram_counts_every_repeat(device):
    @rd.kernel
    def histogram(x, counts):
        for i in rd.parallel(x.shape[0]):
            rd.atomic_add(counts, x[i, :], 1)

    x, counts = small(7, 45, dtype=rd.int32, most=6), np.zeros(5, np.int32)
    device.run(histogram, x, counts)
    assert counts.tolist() == [(x == value).sum() for value in range(5)]


def test_a_float_maximum_takes_infinities_and_passes_nan_on(device):
    @rd.kernel
    def kernel(x, out):
        for i in rd.parallel(x.shape[0]):
            rd.atomic_max(out, slice(None), x[i, :])

    inf, nan = np.inf, np.nan
    x = np.float32([[-inf, -2, -nan, 1, -0.0, -5], [-inf, -1, 3, nan, -1, inf], [-inf, -3, -4, 2, -2, 0]])
    out = np.full(6, -inf, np.float32)
    device.run(kernel, x, out)
    np.testing.assert_array_equal(out, x.max(axis=0))


def test_a_later_store_wins_and_a_load_sees_it(device):
    @rd.kernel
    def kernel(places, out, copy):
        for step in range(places.shape[0]):
            out[places[step, :]] = step
        copy[:] = out[:]

    places = np.stack([np.random.default_rng(seed).permutation(300)[:200] for seed in range(4)]).astype(np.int32)
    out, copy, want = blank(300), blank(300), blank(300)
    device.run(kernel, places, out, copy)
    for step, row in enumerate(places):
        want[row] = step
    np.testing.assert_array_equal(copy, want)


def test_of_repeats_in_one_store_one_wins(device):
    @rd.kernel
    def kernel(out):
        out[rd.arange(300) % 3] = rd.arange(300)

    out = blank(3, dtype=rd.int32)
    device.run(kernel, out)
    assert (out % 3).tolist() == [0, 1, 2]


@pytest.mark.long
@pytest.mark.parametrize(("how", "instruction"), [("store", "STG.E.128"), ("add", "REDG.E.ADD.BF16x8")])
def test_whole_rows_leave_as_vectors(how, instruction):
    x, places = rd.spec((4096, 256), rd.bfloat16), rd.spec((4096,), rd.int32)
    kernel = kernel_from(
        f"def f(x, places, out):\n    for i in rd.parallel(128):\n        t = x[rd.span(i * 32, 32), :]\n"
        f"        {STORES[how].format('places[rd.span(i * 32, 32)], slice(None)')}"
    )
    listing = sass(kernel.compile(x, places, x))
    assert opcodes(listing)[instruction.partition(".")[0]] and instruction in str(listing)


@pytest.mark.parametrize(
    ("text", "machine", "saying"),
    [
        ("out[at] += 1", "h100", "an array that the kernel writes cannot be indexed by a tile"),
        ("out[at] = rd.zeros(3)", "h100", "does not fit shape"),
        ("out[at * 0.5] = 1", "h100", "must be an integer, a tile of integers"),
        ("rd.atomic_max(halves, at, 1)", "h100", "takes arrays of float32 or int32, and halves is float16"),
        ("rd.atomic_max(out, at, 1); rd.atomic_add(out, at, 1)", "h100", "cannot take both"),
        ("rd.atomic_max(out, at, out[0])", "h100", "cannot be read or assigned to"),
        ("out[at] = 1", "virgo", "cannot store at a tile of indices"),
        ("rd.atomic_max(out, 0, 1)", "hexagon", "has no rd.atomic_max"),
    ],
)
def test_refusals(text, machine, saying):
    kernel = kernel_from(f"def f(out, halves):\n    at = rd.arange(4) * 2\n    {text}")
    refused(kernel, blank(8), blank(8, dtype=rd.float16), machine=machine, saying=saying, at=text)
