"""The warning about a spill names the tiles that fill the registers, and its remedy ends the spill."""

import re
import warnings

import pytest

import raddle as rd


@rd.kernel
def centred(x, out, *, ROWS):
    for i in rd.parallel(x.shape[0] // ROWS):
        rows = rd.span(i * ROWS, ROWS)
        wide = x[rows, :] * 2
        out[rows, :] = wide - wide.sum()


@rd.kernel
def two_sums(a, b, c, out, *, COLUMNS):
    """Its roles are pinned, so that the compiler cannot share the sums out."""
    for i in rd.parallel(a.shape[0] // 64):
        with rd.role("math"):
            rows, columns = rd.span(i * 64, 64), rd.span(0, COLUMNS)
            gate, up = rd.zeros((64, COLUMNS)), rd.zeros((64, COLUMNS))
            for k in range(0, a.shape[1], 64):
                gate += a[rows, rd.span(k, 64)] @ b[rd.span(k, 64), columns]
                up += a[rows, rd.span(k, 64)] @ c[rd.span(k, 64), columns]
            out[rows, columns] = gate * up


def warning(kernel, *arguments, **keywords):
    """The warning about the kernel's spill, or None."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rd.PerformanceWarning)
        report = kernel.compile(*arguments, **keywords).report()
    return next((message for message in report["slow_paths"] if "registers spill" in message), None)


MATRICES = [rd.spec((1024, 1024), rd.bfloat16)] * 4
ONE_GROUP = {"roles": {"math": 1}, "transpose": False}


@pytest.mark.long
def test_it_names_the_sums_with_their_lines_and_asks_for_fewer_columns():
    message = warning(two_sums, *MATRICES, COLUMNS=256, schedule=ONE_GROUP)
    first_line = two_sums.__wrapped__.__code__.co_firstlineno
    assert f"`gate` (test_crowding.py:{first_line + 8}, 64 x 256 of float32) in 128" in message
    assert f"`up` (test_crowding.py:{first_line + 9}, 64 x 256 of float32) in 128" in message
    assert message.index("`gate`") < message.index("`up`")  # tiles of one size come in the order of the program
    columns = int(re.search(r"at most (\d+) columns", message)[1])
    assert warning(two_sums, *MATRICES, COLUMNS=columns, schedule=ONE_GROUP) is None


@pytest.mark.long
def test_it_asks_for_fewer_rows_where_those_take_the_registers():
    arrays = [rd.spec((4096, 128), rd.float32)] * 2
    message = warning(centred, *arrays, ROWS=512, schedule={"roles": {"math": 1}})
    rows = int(re.search(r"Give `wide` at most (\d+) rows", message)[1])
    assert warning(centred, *arrays, ROWS=rows, schedule={"roles": {"math": 1}}) is None


def test_it_blames_a_schedule_that_limits_the_registers():
    arrays = [rd.spec((4096, 128), rd.float32)] * 2
    message = warning(centred, *arrays, ROWS=32, schedule={"roles": {"math": 1}, "register_limit": 24})
    assert "`wide`" in message
    assert "a schedule with no `register_limit`" in message
    assert warning(centred, *arrays, ROWS=32, schedule={"roles": {"math": 1}}) is None
