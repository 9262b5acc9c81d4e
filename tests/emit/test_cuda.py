import runpy

import numpy as np
import pytest
from support import blank, kernel_from, loops, opcodes, sass, small

import raddle as rd


def test_names_and_paths_stay_text(tmp_path, device):
    folder = tmp_path / 'odd "name" \\ */ é??'.replace("/", "")
    folder.mkdir()
    (folder / "k.py").write_text(
        "import raddle as rd\n"
        "@rd.kernel\n"
        "def größe(float, λ):\n"
        "    lane = warp = float[:] * 2\n"
        "    λ[:] = lane + warp\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    plan = device.check(runpy.run_path(str(folder / "k.py"))["größe"], small(40), blank(40))
    assert plan.binary.startswith(b"\x7fELF")
    assert "#line 4" in plan.source
    assert "lane_1" in plan.source


@rd.kernel
def segment(a, b, out, start, stop):
    rows = rd.span(max(start, 0), 64, stop)
    out[rows, :] = (a[rows, :] @ b[:, :]).astype(out.dtype)


@pytest.mark.parametrize(("start", "stop"), [(0, 64), (3, 40), (90, 500), (20, 20), (50, -7), (200, 300)])
def test_the_copy_engine_clips_at_a_stop(device, start, stop):
    a = small(100, 64)
    a[max(stop, 0) :] = np.nan
    plan = device.check(segment, a, small(64, 64), blank(100, 64, dtype=rd.bfloat16), start, stop)
    found = opcodes(sass(plan))
    assert (found["UTMALDG"], found["UTMASTG"], found["LDG"], found["STG"]) == (2, 1, 0, 0)


@pytest.mark.gpu
def test_clipping_touches_nothing_before_the_array():
    import torch

    a = torch.ones(64, 1 << 24, device="cuda", dtype=torch.bfloat16)[:, :64]
    out = torch.zeros_like(a)
    segment(a, a.contiguous(), out, 0, 5, watchdog=True)
    assert out.sum(1).tolist() == [64 * 64] * 5 + [0] * 59


def test_a_run_is_stored_whole_beside_the_code_for_ragged_edges():
    kernel = kernel_from("def f(x, out, at):\n    out[:, rd.span(at, 32)] = x[:, rd.span(at, 32)] * 2\n")
    assert sass(kernel.compile(blank(128, 64), blank(128, 64), 32)).count("STG.E.128") == 8


@rd.kernel
def fading(keys, values, keep, state):
    S = state[:, :]
    for t in range(keys.shape[0]):
        residuals = values[t, :, :] - S.astype(keys.dtype) @ keys[t, :, :].T
        S = S * keep[t] + residuals.astype(keys.dtype) @ keys[t, :, :]
    state[:, :] = S


def test_a_carried_accumulator_stays_in_its_registers(device):
    arguments = (
        small(2, 64, 128, most=1),
        small(2, 64, 64),
        small(2, dtype=rd.float32),
        small(64, 128, dtype=rd.float32),
    )
    plan = device.check(fading, *arguments)
    step = next(loop for loop in loops(sass(plan).replace("IMAD.MOV", "MOV")) if loop["HGMMA"])
    assert step["MOV"] < 16
    assert plan.report()["slow_paths"] == []


@rd.kernel
def twins(x, y, b, out):
    first, second = x[:, :], y[:, :]
    for t in range(b.shape[0]):
        first = first * 2 + second.astype(b.dtype) @ b[t, :, :]
        second = first
    out[:, :] = first + second


def test_two_carried_tiles_do_not_share_one_accumulator(device):
    x, y = (small(64, 64, dtype=rd.float32, seed=seed) for seed in range(2))
    source = device.check(twins, x, y, small(2, 64, 64, most=1), blank(64, 64)).source
    assert source.count('SET_SUMS_32("') == 2  # on the way into the loop, and for the product
