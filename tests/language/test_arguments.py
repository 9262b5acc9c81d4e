"""Tuples of arguments, and arrays that are indexed by tiles."""

from typing import Any, NamedTuple

import numpy as np
import pytest
from samples import GATHERED, gathering
from support import blank, copies, kernel_from, refused, small

import raddle as rd


class Extras(NamedTuple):
    shift: Any = None
    terms: tuple = ()


@rd.kernel
def total(x, out, extras, *, N=16):
    out[:N] = sum((term[:N] for term in extras.terms), x[:N]) + (0 if extras.shift is None else extras.shift)


@pytest.mark.parametrize("shift", [None, 2.0])
@pytest.mark.parametrize("count", [0, 2])
def test_tuples_hold_arrays_scalars_and_none(device, shift, count):
    def call(x, out, terms):
        total(x, out, Extras(shift, terms))
        total(x, out, Extras(shift, terms[::-1]))
        return out

    x, terms = small(16), tuple(small(16, seed=seed + 1) for seed in range(count))
    np.testing.assert_array_equal(
        device.call(call, x, blank(16), terms=terms), np.float32(sum(terms, x)) + (shift or 0)
    )


def test_every_tool_takes_tuples(tmp_path):
    given = small(16), blank(16), Extras(1.0, (small(16, seed=1),))
    plan = total.compile(*given)
    assert "extras_terms_0: bfloat16" in plan.ir()
    plan.simulate(*given)
    np.testing.assert_array_equal(given[1], np.float32(given[0] + given[2].terms[0]) + 1)
    assert total.compare(*given) is None
    assert rd.tune(total, *given, space={"N": [16]}, results=tmp_path / "tuned.json")["N"] == 16
    with pytest.raises(ValueError, match="out is written, so it must not overlap extras_terms_0"):
        total(given[0], given[1][:12], Extras(None, (given[1][4:],)))


def test_tiles_index_an_array_as_in_numpy_and_read_0_outside(device):
    x, picks, out = copies(GATHERED)
    device.run(gathering, x, picks, out)
    i, j = np.ix_(range(24), range(40))
    rows, padded = np.append(picks, 0)[1 + i], np.pad(x, (0, 100))
    rows = np.where((rows < 0) | (rows > 99), 99, rows)
    for got, at in zip(out[1], [(rows, j), (j - 3, i + 1), (i - j, i), (rows, 2), (j, j), (i, j + 30)]):
        np.testing.assert_array_equal(got, np.broadcast_to(np.float32(padded[at]), got.shape))


def test_indices_that_count_make_an_ordinary_load():
    assert gathering.compile(*GATHERED).ir("trace").count("= gather") == 4


def test_a_gathered_operand(device):
    body = (
        "out[:, :] = x[picks[rd.arange(64)[:, None]], rd.arange(32)] @ x[picks[rd.arange(32)][:, None], rd.arange(32)]"
    )
    picks = np.int32(small(64, dtype=np.int32, most=9) + 8)
    device.check(kernel_from(f"def f(x, picks, out):\n    {body}\n"), small(16, 32), picks, blank(64, 32))


@pytest.mark.parametrize(
    ("line", "saying"),
    [
        ("out[:] = x[rd.arange(8)[:, None], :]", "does not fit shape"),
        (
            "out[:] = x[rd.arange(8) * 0.5, 0]",
            "an index of x must be an integer, a tile of integers, a span or a slice",
        ),
        ("out[:] = x[rd.arange(8), rd.arange(4)]", "do not broadcast"),
        ("out[:] = out[7 - rd.arange(8)]", "that the kernel writes cannot be indexed by a tile"),
    ],
)
def test_refusals(line, saying):
    refused(kernel_from(f"def f(x, out):\n    {line}\n"), blank(8, 8), blank(8), saying=saying, at=line)
