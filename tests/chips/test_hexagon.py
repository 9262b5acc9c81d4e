"""Kernels with Hexagon's own instructions, rebuilt for QEMU."""

import random
import re
import subprocess

import numpy as np
import pytest
from chips_in_c import Port, needs_tools, plant
from delta_rule import inputs, recurrence
from generator import draw
from softmax import exact
from support import Simulator, blank, copies, error, kernel_from, normal, small

import raddle as rd
from raddle.kernels.matmul import matmul
from raddle.targets.chips import clang
from raddle.targets.chips.hexagon import port, rewriting

pytestmark = [needs_tools, pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")]
V73, V75 = "hexagon-v73", "hexagon-v75"
TILES = {"BM": 64, "BN": 32, "BK": 64}


def halves(*shape, seed=0):
    return small(*shape, dtype=rd.float16, seed=seed)


@pytest.mark.parametrize("machine", [V73, V75])
def test_gemm(machine):
    a, b = halves(100, 330), halves(70, 330, seed=1).T
    np.testing.assert_array_equal(rd.ops.matmul.run(a, b, machine=machine), np.float32(a) @ np.float32(b))


@pytest.mark.parametrize("tiles", [(20, 12, 36), (32, 32, 1100), (96, 64, 32)], ids=str)
@pytest.mark.parametrize("machine", [V75, "hexagon"])
@pytest.mark.sampled(6)
def test_tiles_that_are_ragged_or_deep(machine, tiles):
    a, b = halves(75, 100).T, halves(75, 45, seed=1)
    Port().check(matmul, a, b, blank(100, 45), machine=machine, **dict(zip(TILES, tiles)))


@pytest.mark.parametrize("machine", [V73, V75])
@pytest.mark.sampled(2)
def test_strides_that_a_descriptor_may_not_hold(machine):
    wide, backwards = halves(70, 40_000)[:, :64], halves(64, 32, seed=1)[::-1]
    Port().check(matmul, wide, backwards, blank(70, 32), machine=machine, **TILES)


@pytest.mark.parametrize(
    ("machine", "length", "kda", "size"),
    [
        *((V73, 5, True, 20), (V75, 5, False, 128), (V73, 70, False, 32), (V75, 70, False, 128)),
        *((V75, 70, True, 32), (V73, 70, True, 64), (V75, 3, True, 128), (V73, 5, False, 64)),
    ],
)
@pytest.mark.sampled(2)
def test_the_delta_rule(machine, length, kda, size):
    given = inputs(
        length, rd.float32, batch=1, heads=(1, 1, 2 if size < 64 else 1), dims=(size, size), kda=kda, steepest=-1
    )
    out, final = rd.ops.gated_delta_rule.run(*given, machine=machine)
    want, states = recurrence(*given)
    assert max(error(out, want), error(final, states[-1])) < (8e-4 if length > 16 else 1e-6)


@pytest.mark.long
def test_attention_on_packed_sequences():
    """Its loader finds each item's sequence with a logarithm, which must not take the vector unit."""
    q, k, v = (normal(90, 1, 32, dtype=rd.float16, seed=seed) for seed in range(3))
    ends = np.int32([0, 20, 90])
    out = rd.ops.attention.run(q, k, v, True, offsets=ends, key_offsets=ends, machine=V75)
    assert error(out[20:], exact(q[None, 20:], k[None, 20:], v[None, 20:], True)[0][0]) < 1e-3


def test_a_product_is_rounded_to_float16_and_overflows_to_infinity():
    kernel = kernel_from("def f(a, b, out):\n    out[:, :] = a[:, :] @ b[:, :] + 0.25\n")
    a, b = np.float16([[2048, 1], [300, 0], [-300, 0]]), np.float16([[1, 300], [1, 0]])
    for device in Port(), Simulator():
        out = blank(3, 2)
        with np.errstate(over="ignore"):
            device.run(kernel, a, b, out, machine=V75)
        assert out.tolist() == [[2048.25, np.inf], [300.25, np.inf], [-299.75, -np.inf]]

    Port("host").run(kernel, a, b, out, machine=V75)  # port.h promises fp32
    assert out[0].tolist() == [2049.25, 614400.25]


@pytest.mark.parametrize("types", [(rd.int8, rd.int8), (rd.int8, rd.uint8), (rd.uint8, rd.uint8)], ids=str)
@pytest.mark.sampled(3)
def test_products_of_integers_stay_exact(types):
    kernel, chance = kernel_from("def f(a, b, out):\n    out[:, :] = a[:, :] @ b[:, :]\n"), np.random.default_rng(0)
    a, b = (chance.integers(0, 256, (12, 33), np.uint8).view(dtype) for dtype in types)
    for x, dtype in zip((a, b), types):
        x[:4] = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 119, 120])[:, None]
    for device in Simulator(), Port():
        device.check(kernel, a, b.T, blank(12, 12, dtype=rd.int32), machine=V75)


@pytest.mark.parametrize("machine", [V73, "hexagon"])
@pytest.mark.parametrize("dtype", [rd.int32, rd.float32], ids=str)
@pytest.mark.sampled(4)
def test_choices_that_clang_could_find_in_integers(machine, dtype):
    lines = [
        "(x % 2) * y",
        "(x & 1) * 1000",
        "(rd.arange(32) % 2) * y",
        "(x.astype(rd.int8) & 1) * y",
        "(x | -x) >> 31",
    ]
    lines += ["rd.where((x & 1) == 1, y, -y)", "-(x & 1) & y", "y ** (x % 3)", "y << (x & 1)", "(x != 0) * y"]
    body = "".join(f"    out[{row}, :] = {line}\n" for row, line in enumerate(lines))
    kernel = kernel_from(f"def f(a, b, out):\n    x, y = a[:], b[:]\n{body}")
    given = np.arange(32, dtype=np.int32) * 257, np.full(32, 1000, np.int32)
    found, want = (blank(len(lines), 32, dtype=dtype) for _ in range(2))
    Port("hmx" if machine == V73 else "hexagon").run(kernel, *given, found, machine=machine)
    Simulator().run(kernel, *given, want, machine=machine)
    assert found[0, :2].tolist() == [0, 1000] and found.tolist() == want.tolist()


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(12)
def test_a_random_kernel_gives_what_the_simulator_gives(seed):
    source, arguments, _ = draw(random.Random(4000 + seed), wide=seed % 2 == 1)
    arguments = [np.float16(x) if getattr(x, "dtype", None) == rd.bfloat16 else x for x in arguments]
    plan = kernel_from(source.replace("bfloat16", "float16")).compile(*arguments, machine=[V73, V75][seed // 2 % 2])
    got, want = copies(arguments), copies(arguments)
    plan.run(*got)
    plan.simulate(*want)
    for mine, theirs in zip(got, want):
        np.testing.assert_array_equal(mine, theirs)


@pytest.mark.parametrize(
    ("machine", "old", "new"),
    [
        (V73, "0x920041e2", "0x920041e3"),  # the wrong command
        (V73, r"hmx_clear\(\);", ";"),
        (V73, r"from_row \| to_row << 16", "to_row | from_row << 16"),  # the wrong descriptor
        (V75, r"copy->to, 9,", "copy->to, 0,"),
        (V75, r"\(\(row\) & 30\) \* 64 \+ \(\(row\) & 1\) \* 2", "((row) & 15) * 128 + ((row) >> 4 & 1) * 2"),  # layout
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, machine, old, new):
    planted = plant(monkeypatch, old, new)
    monkeypatch.setattr(port, "_dma", port._dma.__wrapped__)
    with pytest.raises((AssertionError, rd.DeviceError)):
        Port().check(matmul, halves(64, 128), halves(128, 64, seed=1), blank(64, 64), machine=machine, **TILES)
    assert planted


@pytest.mark.parametrize("port_name", ["hmx", "hexagon"])
def test_no_packet_for_qemu_has_a_store_and_then_a_load(port_name):
    """QEMU 7.2 can let that load miss the store, which once gave KDA a wrong result with 32 lanes."""
    given = halves(64, 64), halves(64, 64), blank(64, 64)
    image = matmul.compile(*given, machine=V75, **TILES)._image(port_name)
    segments = np.frombuffer(image, "<u4", count=8 * image[44], offset=52).reshape(-1, 8)
    ((_, offset, _, _, size, _, _, _),) = (segment for segment in segments if segment[6] & 1)  # the executable one
    words = np.frombuffer(image, "<u4", count=size // 4, offset=offset)
    is_store, is_load, goes_on = words >> 28 == 0xA, words >> 28 == 0x9, words >> 14 & 3 == 1
    assert is_store.any() and not (is_store[:-1] & goes_on[:-1] & is_load[1:]).any()


def chunked(machine):
    q, g = rd.spec((1, 512, 8, 32), rd.float32), rd.spec((1, 512, 8), rd.float32)
    return rd.ops.gated_delta_rule.plan(q, q, q, g, g, machine=machine)


def test_it_has_qfloats_and_no_ieee_vectors_and_every_missing_instruction_is_rewritten():
    plan = chunked(V73)
    arguments = [*port.TARGET, "-ffreestanding", *rewriting.OPTIONS, "kernel.c"]
    own = clang.clang(arguments, clang.kernel_files(plan._own_source)).decode()
    for text in own, clang.build_object(plan._source, rd.machine("hexagon-v79"), assembly=True).decode():
        assert re.search(r"\.qf32 = vmpy", text) and not re.search(r"\.sf = v(add|sub|mpy)", text)
    lines = [line.strip() for line in rewriting.rewritten(own).splitlines() if line.strip() not in ("", "{")]
    before = [lines[at - 1] for at, line in enumerate(lines) if re.search(r"\.(sf|qf32)\b", line)]
    assert len(before) > 100 and set(before) == {"call missing_instruction"}


@pytest.mark.parametrize(
    "expression",
    [
        *(f"rd.{name}(x)" for name in ("exp", "log1p", "sqrt", "sigmoid", "tanh", "rsqrt", "log2", "floor")),
        *("rd.maximum(x, 2.5) / -x", "rd.where(x == 1, x, 0.5)", "abs(x).astype(rd.float16)", "x.astype(rd.int32) * 3"),
    ],
)
@pytest.mark.sampled(12)
def test_clang_builds_no_vector_lane_by_lane(expression):
    kernel = kernel_from(f"def f(a, out):\n    x = a[:, :]\n    out[:, :] = {expression}\n")
    plan = kernel.compile(blank(8, 64), blank(8, 64), machine=V75)
    text = clang.build_object(plan._own_source, rd.machine("hexagon-v79"), assembly=True).decode()
    assert "vmem(" in text and text.count("vinsert(") == 0


@pytest.mark.parametrize(("machine", "workers"), [(V73, 4), ("hexagon-v79", 6), ("hexagon-v81", 8)])
def test_it_asks_for_the_chips_vector_threads_and_one_more(machine, workers):
    source = chunked(machine)._own_source
    assert f"WORKERS = {workers}," in source.text and f"_THREADS {workers + 1}\n" in source.header


def test_the_exported_folder_builds_for_the_chip(tmp_path):
    matmul.compile(halves(64, 64), halves(64, 64), blank(64, 64), machine=V75, **TILES).export(tmp_path)
    subprocess.run(["make", "-s", "-C", tmp_path], check=True)
    assert (0x920041E2).to_bytes(4, "little") in (tmp_path / "kernel.o").read_bytes()
    assert "-DWIDE_DESCRIPTORS" in (tmp_path / "Makefile").read_text() and (tmp_path / "dma.o").exists()


@pytest.mark.parametrize(("machine", "port_name"), [(V75, "hmx"), ("virgo", "virgo"), (V75, "host")])
def test_an_answer_that_is_cut_short_is_an_error_and_changes_nothing(monkeypatch, machine, port_name):
    a, out = np.ones(32, np.float32), np.zeros(32, np.float32)
    plan = kernel_from("def f(a, out):\n    out[:] = a[:]\n").compile(a, out, machine=machine)
    monkeypatch.setattr(clang, "execute", lambda *_, **__: subprocess.CompletedProcess([], 0, b"\x01", b""))
    with pytest.raises(rd.DeviceError, match=f"failed in the {port_name} port"):
        plan.run(a, out, port=port_name)
    assert not out.any()
