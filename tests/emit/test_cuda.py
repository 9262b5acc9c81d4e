"""The generated CUDA: its names, its loads and stores, and the ways round ptxas's weak spots."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from support import blank, kernel_from, loops, normal, opcodes, sass, small

import raddle as rd
from raddle.errors import Position
from raddle.ir.build import Builder
from raddle.ir.core import Block, Program, Value
from raddle.ir.layouts import AxisLayout, Digit, Registers, Scratch
from raddle.ir.roles import Role
from raddle.targets.nvidia.emit import shared, vector, writer
from raddle.targets.nvidia.emit.recompute import Recompute
from raddle.targets.nvidia.runtime import nvrtc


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


def test_each_tensor_map_is_prefetched_before_the_roles_start():
    plan = segment.compile(small(100, 64), small(64, 64), blank(100, 64, dtype=rd.bfloat16), 0, 64, machine="h100")
    before_roles, _, _ = sass(plan).partition("BAR.SYNC")
    assert opcodes(before_roles)["UTMACCTL"] == plan.source.count("__grid_constant__ TensorMap") == 3


@rd.kernel
def summed_pages(cache, pages, b, out, length):
    acc = rd.zeros((64, 64))
    for n in range(pages.shape[0]):
        acc += cache[pages[n], rd.span(0, 64, stop=length - 64 * n), n % 2, :] @ b[:, :]
    out[:, :] = acc


def test_a_copy_is_clipped_before_the_wait_for_its_slot(device):
    """ptxas lifts that arithmetic over the wait by itself only in some loops."""
    pages = np.int32([2, 0, 7, 1, 2])
    plan = device.check(summed_pages, small(3, 64, 2, 64), pages, small(64, 64), blank(64, 64), 270)
    between, operands = re.search(r"mbar_wait\(cache\w+_empty.*;((?s:.*?))tma_load_5d\((.*)\);", plan.source).groups()
    assert ";" not in between and "(" not in operands


def test_loads_can_be_the_first_to_leave_l2(device):
    arguments = small(3, 64, 2, 64), np.int32([2, 0, 7, 1, 2]), small(64, 64), blank(64, 64), 270
    plan = device.check(summed_pages, *arguments, schedule={"evict_first": True})
    assert "tma_load_once_5d(" in plan.source and "tma_load_5d(" not in plan.source
    assert not summed_pages.compile(*arguments).schedule["evict_first"]


def test_a_kernel_of_one_role_finds_its_indices_before_it_waits_for_the_last_launch(device):
    @rd.kernel
    def regroup(x, out, width):
        for item in rd.parallel(out.shape[0]):
            if item > 0:
                out[item, :] = x[item // width, item % width, :]

    @rd.kernel
    def look_up(x, out, width):
        for item in rd.parallel(out.shape[0]):
            out[item, :] = x[item // width, item % width, :]

    for kernel, divides_first in (regroup, False), (look_up, True):
        source = device.check(kernel, small(3, 4, 128), blank(12, 128), 4, machine="h100").source
        before, _, at_the_end = source[source.index("__global__") :].split("griddepcontrol.wait")
        assert "origin" not in before + at_the_end and ("(item_1, width_1)" in before) == divides_first


@rd.kernel
def products_where_divisions_hold(a, b, cases, out):
    for n in range(cases.shape[0]):
        dividend, divisor, quotient, rest = (cases[n, field] for field in range(4))
        out[n, :, :] = a[dividend // divisor - quotient, :, :] @ b[dividend % divisor - rest, :, :]


def test_a_loader_divides_as_numpy_does_and_once_for_a_quotient_with_its_remainder(device):
    """A wrong result would be an index outside its array, and so give zeros."""
    numbers = np.int32([-(2**31), -7, -1, 0, 1, 7, 2**24 + 1, 2**31 - 1])
    dividends, divisors = (x.ravel() for x in np.meshgrid(numbers, numbers))
    with np.errstate(all="ignore"):
        cases = np.stack([dividends, divisors, *np.divmod(dividends, divisors)], axis=1)
    arguments = small(1, 64, 16), small(1, 16, 16), cases, blank(len(cases), 64, 16)
    plan = device.check(products_where_divisions_hold, *arguments)
    products_where_divisions_hold.reference(*arguments)
    assert arguments[-1].any(axis=(1, 2)).all()
    assert opcodes(sass(plan))["MUFU"] == plan.source.count("= straight_div(") > 0


@pytest.mark.gpu
def test_clipping_touches_nothing_before_the_array():
    import torch

    a = torch.ones(64, 1 << 24, device="cuda", dtype=torch.bfloat16)[:, :64]
    out = torch.zeros_like(a)
    segment(a, a.contiguous(), out, 0, 5, watchdog=True)
    assert out.sum(1).tolist() == [64 * 64] * 5 + [0] * 59


def test_tiles_of_three_axes_are_read_reduced_and_written():
    """The language has two axes, so the ops are made here. The innermost axis has digits that `Spread` has not."""
    planes = AxisLayout.of(Digit(3, "warp"))
    rows = AxisLayout.of(Digit(4, "lane", stride=2))
    columns = AxisLayout.of(Digit(2, "register"), Digit(2, "lane"), Digit(4, "lane", stride=8))
    layout = Registers((planes, rows, columns), order=(0, 1, 2))
    in_shared = Value(
        rd.float32, (6, 12, 32), "bytes", Scratch.holding((6, 12, 32), 4, order=(0, 1, 2), swizzled=False)
    )
    tile, top = Value(rd.float32, (6, 12, 32), "tile", layout), Value(rd.float32, (6, 12, 1), "top", layout)
    lowered = tile.like()

    position = Position(__file__, 1)
    build = Builder([], position)
    w = writer.Writer(Program("f", position, [], {}, Block(), roles=[Role("math", 3)]), False, Recompute.NOTHING, {})
    w.line(f"const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, {w.name(in_shared)} = scratchpad_base();")
    shared.read(w, build.op("read", [in_shared], [tile]))
    vector.reduce(w, build.op("max", [tile], [top], axis=2))
    vector.elementwise(w, build.op("sub", [tile, top], [lowered]))
    shared.write(w, build.op("write", [in_shared, lowered]))

    body = "\n".join(w.lines)
    assert "EACH(c, 4) EACH(r0, 2) EACH(r, 3) tile_2[(r0) * 3 + r][c] = " in body
    assert "tile_1[(r0) * 3 + r][c] - top_1[(r0) * 3 + r][0];" in body
    assert re.findall(r"__shfl_xor_sync\(~0u, part\[0\], (\d+)\)", body) == ["1", "8", "16"]
    assert body.count("at<Vector<float, 2>>") == 2
    prelude = Path(writer.__file__).with_name("prelude.cuh").read_text(encoding="utf-8")
    source = "\n".join([prelude, *w.helpers.values(), 'extern "C" __global__ void f() {', body, "}"])
    assert nvrtc.build(source).cubin.startswith(b"\x7fELF")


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


@rd.kernel
def counted_by_cdiv(q, k, v, out, c):
    B, L, H, _ = q.shape
    for b, h, i in rd.parallel(B, H, rd.cdiv(L, 128)):
        rows = rd.span(i * 128, 128)
        queries, top, total, acc = q[b, rows, h, :], rd.full((128, 1), -1e9), rd.zeros((128, 1)), rd.zeros((128, 128))
        for n in range(rd.cdiv(L, 128)):
            s = queries @ k[b, rd.span(n * 128, 128), h, :].T
            high = s.max(axis=1, keepdims=True)
            new = rd.where((high - top) * c > 2, high, top)
            p, shrink, top = rd.exp2(s * c - (new * c - 6)), rd.exp2((top - new) * c), new
            total = total * shrink + p.sum(axis=1, keepdims=True)
            acc = acc * shrink + p.astype(v.dtype) @ v[b, rd.span(n * 128, 128), h, :]
        out[b, rows, h, :] = acc * (1 / total)


def test_a_loop_to_a_negated_count_takes_all_its_steps(device):
    """Left to itself, ptxas compares the index with a register that it has yet to set."""
    shape = 1, 512, 1, 128
    q, k = (normal(*shape, dtype=rd.float8_e4m3, seed=seed) for seed in range(2))
    plan = device.check(counted_by_cdiv, q, k, normal(*shape), blank(*shape, dtype=rd.bfloat16), 0.1, tolerance=0.02)
    assert re.search(r"pin\((stop_\d+)\);.*?for \(int n_\d+ = 1; n_\d+ < \1;", plan.source, re.DOTALL)


@rd.kernel
def scaled_by_rows(a, b, factors, out):
    acc = rd.zeros((64, 64))
    for t in range(a.shape[0]):
        acc = acc * factors[t, :][:, None] + a[t, :, :] @ b[t, :, :].astype(a.dtype)
    out[:, :] = acc


@pytest.mark.parametrize("transposed", [False, True])
def test_a_scaling_is_skipped_only_if_every_factor_is_1(device, transposed):
    """In each step one row has a factor of 2. In a transposed product, a thread holds the factors of 16 rows."""
    factors = 1 + np.eye(64, dtype=np.float32)[[0, 1, 8, 9, 31, 63]]
    arguments = small(6, 64, 64), small(6, 64, 64, dtype=rd.int8), factors, blank(64, 64)
    plan = device.check(scaled_by_rows, *arguments, schedule={"transpose": transposed})
    assert plan.schedule["transpose"] == transposed
    assert "skip_ones" in plan.ir()
