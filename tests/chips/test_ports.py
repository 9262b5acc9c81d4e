"""The portable C, run natively and under QEMU; and the arithmetic that the chips' own instructions share with it."""

import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from chips_in_c import Port, needs_tools
from delta_rule import inputs, recurrence, unit
from generator import draw
from samples import GATHERED, gathering, stepping
from softmax import exact
from support import blank, error, kernel_from, normal, small

import raddle as rd
from raddle.kernels.matmul import matmul
from raddle.machines import PORTS
from raddle.targets.chips import clang
from raddle.targets.chips.instructions import CHIPS

pytestmark = needs_tools
HEXAGON, VIRGO = rd.machine("hexagon"), rd.machine("virgo")
SMALL = VIRGO.replace(workers=3)
TILES = {"BM": 32, "BN": 32, "BK": 32}
# An ELF file names its architecture in one byte.
ELF_MACHINE, ELF_RISCV, ELF_HEXAGON = 18, 243, 164


# Machines and ports for arithmetic, whose C differs between them.
everywhere = pytest.mark.parametrize(
    ("machine", "port"), [(SMALL, "host"), (VIRGO, "virgo"), (HEXAGON, "hmx")], ids=["host", "virgo", "hmx"]
)


def test_the_folder_has_the_two_files_of_each_port():
    folder = Path(clang.__file__).with_name("ports")
    assert {path.stem for path in folder.glob("*.toml")} == set(PORTS) - set(CHIPS)
    assert {path.stem for path in folder.glob("*.c")} >= set(PORTS) - set(CHIPS)


# The shipped ops.


@pytest.mark.parametrize(
    ("machine", "port", "dtype"), [("virgo", "rv32", rd.float32), ("hexagon", "hexagon", rd.float16)]
)
def test_gemm_under_qemu(machine, port, dtype):
    a, b = small(100, 330, dtype=dtype), small(70, 330, dtype=dtype, seed=1).T
    np.testing.assert_array_equal(rd.ops.matmul.run(a, b, machine=machine, port=port), np.float32(a) @ np.float32(b))


@pytest.mark.parametrize(("queries", "keys", "causal"), [(64, 1024, False), (200, 330, True)])
@pytest.mark.sampled(2)
def test_attention_on_rv32(queries, keys, causal):
    q, k, v = (normal(1, n, 1, 64, dtype=rd.float32, seed=seed) for seed, n in enumerate([queries, keys, keys]))
    assert error(rd.ops.attention.run(q, k, v, causal, machine="virgo", port="rv32"), exact(q, k, v, causal)[0]) < 1e-5


@pytest.mark.parametrize(("length", "kda", "size"), [(5, True, 20), (70, True, 32), (70, False, 128), (5, False, 128)])
@pytest.mark.sampled(3)
def test_the_delta_rule_on_hexagon(length, kda, size):
    value_heads = 2 if size < 128 else 1
    given = inputs(length, rd.float32, batch=1, heads=(1, 1, value_heads), dims=(size, size), kda=kda, steepest=-1)
    kernel, tolerance = ("chunked", 1e-3) if length > 16 else ("recurrent", 1e-5)
    assert rd.ops.gated_delta_rule.plan(*given, machine="hexagon").report()["kernel"] == kernel

    out, final = rd.ops.gated_delta_rule.run(*given, machine="hexagon", port="hexagon")
    want, states = recurrence(*given)
    assert max(error(out, want), error(final, states[-1])) < tolerance


@pytest.mark.parametrize("kda", [False, True])
@pytest.mark.long
def test_packed_sequences_with_steep_gates_and_normalising(kda):
    q, k, v, g, beta, _ = inputs(150, rd.float32, batch=1, dims=(32, 40), kda=kda, steepest=-30)
    state = inputs(1, batch=3, dims=(32, 40))[5]
    given = 9 * q, 9 * k, v, g, beta, state, np.int32([0, 67, 67, 150])
    out, final = rd.ops.gated_delta_rule.run(*given, machine="hexagon", port="host", normalize_qk=True)
    want, states = recurrence(*(x[:, 67:] for x in (unit(q), unit(k), v, g, beta)), state[2:])
    assert max(error(out[:, 67:], want), error(final[2], states[-1][0]), error(final[1], state[1])) < 2e-3


def test_an_updated_array_must_not_overlap_another():
    cache, new = blank(1, 64, 1, 32), small(1, 3, 1, 32, dtype=rd.float32)
    with pytest.raises(ValueError, match="k_cache is written, so it must not overlap v_cache"):
        rd.ops.append_to_cache.run(cache, cache, new, new, np.int32([0]), machine="virgo", port="host")


# Races, and waits that are missing.


def sanitising(monkeypatch):
    """Has every runner built with ThreadSanitizer."""
    build = clang.build_runner
    monkeypatch.setattr(clang, "build_runner", lambda *given: build(*given, ["-fsanitize=thread", "-O1", "-Werror"]))


@pytest.mark.long
def test_the_host_port_is_clean_under_thread_sanitizer(monkeypatch):
    sanitising(monkeypatch)
    q, k, v = (normal(1, n, 1, 64, dtype=rd.float32, seed=seed) for seed, n in enumerate([128, 420, 420]))
    assert error(rd.ops.attention.run(q, k, v, machine="virgo", port="host"), exact(q, k, v)[0]) < 1e-5
    a, machine = small(70, 200, dtype=rd.float16), HEXAGON.replace(most_residents=3)
    Port("host").check(matmul, a, a.T.copy(), blank(70, 70), machine=machine, **TILES)
    for length, kda in (3, True), (130, False), (70, True):
        given = inputs(length, rd.float32, batch=2, dims=(32, 32), kda=kda)
        out, _ = rd.ops.gated_delta_rule.run(*given, machine=machine, port="host")
        assert error(out, recurrence(*given)[0]) < 1e-3


def planted(monkeypatch, old, new):
    """Has every runner built from text in which the pattern `old` is replaced."""
    build = clang.build_runner

    def changed(program, source, *rest):
        assert re.search(old, source.text)
        return build(program, source._replace(text=re.sub(old, new, source.text)), *rest)

    monkeypatch.setattr(clang, "build_runner", changed)


def test_the_sanitizer_sees_a_missing_meeting(monkeypatch):
    sanitising(monkeypatch)
    planted(monkeypatch, r"if \(team > 1\) port_meet\(.*", "")
    centred = kernel_from("def f(x, out):\n    t = x[:, :]\n    out[:, :] = t - t.sum(axis=0, keepdims=True)\n")
    with pytest.raises(rd.DeviceError, match="ThreadSanitizer: data race"):
        Port("host").run(centred, blank(64, 16), blank(64, 16), machine=SMALL)


@pytest.mark.parametrize("unit", ["copies", "products"])
def test_a_missing_wait_for_a_unit_shows(monkeypatch, unit):
    planted(monkeypatch, rf"port_wait_{unit}\(queue->thread\);", ";")
    a, out = small(32, 32, dtype=rd.float32), blank(32, 32)
    Port("host").run(matmul, a, a, out, machine=SMALL, **TILES)
    assert np.isnan(out).all()


# What a host gets, and the code for the chips themselves.


@pytest.mark.parametrize("machine", [SMALL, HEXAGON], ids=lambda x: x.name)
def test_a_host_can_share_out_the_work_items(machine):
    a, out = small(96, 32, dtype=rd.float16), blank(96, 96)
    plan = matmul.compile(a, a.T, out, machine=machine, **TILES)
    assert plan.items == 9
    plan.run(a, a.T, out, port="host", items=range(3, 6))
    want = blank(96, 96)
    want[32:64] = np.float32(a[32:64]) @ np.float32(a.T)
    np.testing.assert_array_equal(out, want)
    with pytest.raises(ValueError, match=r"a part of range\(0, 9\)"):
        plan.run(a, a.T, out, items=range(5, 10))


def assembly(plan, machine):
    """The plan's kernel as clang builds it for the chip."""
    return clang.build_object(plan._source, machine, assembly=True).decode()


def test_the_header_stands_alone_and_no_role_divides():
    q = rd.spec((2, 1024, 4, 64), rd.float32)
    plan = rd.ops.attention.plan(q, q, q, machine="virgo")
    fits = "sizeof(attention_kernel_launch) <= 128 && ATTENTION_KERNEL_SCRATCHPAD_BYTES <= 1 << 18"
    host = f'{plan.header}_Static_assert({fits}, "");'
    subprocess.run(["clang-19", "-fsyntax-only", "-Werror", "-xc", "-"], input=host.encode(), check=True)
    offsets = re.findall(r"_OFFSET_\w+ (\d+)", plan.header)
    assert list(map(int, offsets)) == [buffer["offset"] for buffer in plan.report()["buffers"]]

    roles = plan.source[plan.source.index("static void control_role") : plan.source.index("static void start_thread")]
    assert roles.count("floor_div(") == roles.count("launch->multipliers[") > 0
    assert not re.search(r"\n\s+(div|rem)u?\s", assembly(plan, VIRGO))
    binary = plan.binary
    assert (binary[:4], binary[ELF_MACHINE]) == (b"\x7fELF", ELF_RISCV)


@pytest.mark.parametrize("length", [1, 512], ids=["recurrent", "chunked"])
@pytest.mark.sampled(2)
def test_for_v73_the_workers_use_hvx_floats(length):
    q, g = rd.spec((1, length, 8, 128), rd.float32), rd.spec((1, length, 8), rd.float32)
    plan = rd.ops.gated_delta_rule.plan(q, q, q, g, g, machine="hexagon-v73")
    text = assembly(plan, rd.machine("hexagon-v73"))
    assert re.search(r"v\d+\.(qf32|sf) = vmpy\(v\d+\.(qf32|sf),", text)
    assert re.search(r"v\d+\.(qf32|sf) = vadd\(v\d+\.(qf32|sf),", text)


def test_comparisons_build_for_hvx():
    tests = ["t != t", "t == t", "abs(t) <= 1e999", "(t < 1) | (t >= 1)", "rd.maximum(t, 2 * t).astype(rd.int32)"]
    body = "".join(f"    out[{i}, :] = {text}\n" for i, text in enumerate(tests))
    kernel = kernel_from(f"def f(x, out):\n    t = x[:]\n{body}")
    assert kernel.compile(blank(64), blank(5, 64), machine=HEXAGON).binary[ELF_MACHINE] == ELF_HEXAGON


# Arithmetic.

POSITIVE = [1, 2, 3, 7, 641, 65535, 65536, 2**30, 2**31 - 1]
EDGES = np.int32([0, *POSITIVE, *(-x for x in POSITIVE), -(2**31)])


@rd.kernel
def divided(x, out, first, second, third):
    """Divides by scalars that the host inverts, by literals, and by numbers that only the run knows."""
    t, n = x[:], x.shape[0]
    for place, divisor in enumerate([first, second, third, 7, -8, 16]):
        out[place, :], out[6 + place, :] = t // divisor, t % divisor
    for i in range(n):
        out[12 + i, :], out[12 + n + i, :] = t // x[i], x[i] % t


@pytest.mark.parametrize("divisors", [(0, 1, -1), (641, -(2**31), 2**31 - 1)], ids=str)
@everywhere
def test_division_floors_by_multiplier_and_by_hand(divisors, machine, port):
    plan = Port(port).check(divided, EDGES, blank(52, 20, dtype=rd.int32), *divisors, machine=machine)
    assert "multipliers[3]" in plan.header


FUNCTIONS = ["rd.exp(t)", "rd.exp2(t)", "rd.log(t)", "rd.log2(t)", "rd.log1p(t)", "rd.tanh(t)", "rd.sigmoid(t)"]
FUNCTIONS += ["rd.rsqrt(t)", "1 / t", "t / 3", "t / t", "t / y[:]", "rd.maximum(t, y[:])", "abs(t)"]
FUNCTIONS += ["rd.sqrt(t)", "rd.round(t)", "rd.floor(t)", "rd.ceil(t)"]
STEEP = ["rd.exp(t)", "rd.sigmoid(t)"]  # their relative error grows with the argument


@everywhere
def test_functions_are_within_their_stated_error(machine, port):
    sizes = np.concatenate([np.logspace(-37, 37, 300), np.linspace(0, 9, 500), [1e-40, np.inf, np.nan]])
    x = np.float32([*sizes, *-sizes])
    body = "".join(f"    out[{i}, :] = {text}\n" for i, text in enumerate(FUNCTIONS))
    kernel = kernel_from(f"def f(x, y, out):\n    t = x[:]\n{body}")
    y = np.roll(x, 803) * 0.3
    got, want = blank(len(FUNCTIONS), len(x)), blank(len(FUNCTIONS), len(x))
    kernel.reference(x, y, want)
    Port(port).run(kernel, x, y, got, machine=machine)

    growth = np.maximum(1, np.nan_to_num(abs(x)).clip(0, 99) / 16)
    tolerance = 2e-6 * np.where(np.isin(FUNCTIONS, STEEP)[:, None], growth, 1)
    with np.errstate(all="ignore"):
        close = abs(got - want) <= tolerance * abs(want) + 2e-38
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    assert np.argwhere(~(close | same)).tolist() == []


@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float16, rd.float8_e4m3, rd.float8_e5m2, rd.int8], ids=str)
@everywhere
@pytest.mark.sampled(2)
def test_conversions_are_exact(dtype, machine, port):
    every = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        wide = np.sort(np.float32(every))
        ties = wide[1:] / 2 + wide[:-1] / 2
        x = np.concatenate([wide, ties, wide * np.float32(1.001), np.float32([3e9, -3e38, 1e-9])])
    source = """def f(x, y, narrow, wide):
    for i in rd.parallel(rd.cdiv(x.shape[0], 999)):
        at = rd.span(i * 999, 999)
        narrow[at], wide[at] = x[at], y[at]
"""
    with np.errstate(all="ignore"):
        Port(port).check(kernel_from(source), x, every, np.zeros(len(x), dtype), blank(len(every)), machine=machine)


@everywhere
def test_floats_compare_as_ieee_says(machine, port):
    results = ["t < u", "t <= u", "t == u", "t != u", "t > u", "t >= u", "(t * u).astype(bool)"]
    body = "".join(f"    out[{i}, :, :] = {text}\n" for i, text in enumerate(results))
    kernel = kernel_from(f"def f(x, out):\n    t, u = x[:][:, None], x[:]\n{body}")
    x = np.float32([0, -0.0, 1, -1, 2.5, -2.5, np.inf, -np.inf, np.nan, -np.nan])
    with np.errstate(all="ignore"):
        Port(port).check(kernel, x, blank(len(results), 10, 10), machine=machine)


@everywhere
def test_shifts_and_powers_of_integers(machine, port):
    results = ["t << u", "t >> u", "t ** (u & 63)", "rd.maximum(t, u)", "abs(t)", "rd.where(t < u, t, -u)"]
    body = "".join(f"    out[{i}, :, :] = {text}\n" for i, text in enumerate(results))
    kernel = kernel_from(f"def f(x, out):\n    t, u = x[:][:, None], x[:]\n{body}")
    Port(port).check(kernel, EDGES, blank(len(results), 20, 20, dtype=rd.int32), machine=machine)


# Kernels of every kind, and those that are refused.


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.sampled(3)
def test_a_random_kernel_means_what_its_plain_loop_means(seed):
    source, arguments, _ = draw(random.Random(1000 + seed), wide=seed >= 12)
    machines = (
        SMALL.replace(scratchpad_bytes=1 << 22, workers=5),
        HEXAGON.replace(operand_types=["bfloat16"], workers=7),
    )
    Port("host").check(kernel_from(source), *arguments, machine=machines[seed % 2])


def test_odd_arrays_and_names():
    kernel = kernel_from("def f(float, λ, team):\n    me = float[:, :] * team\n    λ[:, :] = me.cumsum(axis=1)\n")
    x = small(9, 40, dtype=rd.float32)
    for view in x[::-1, ::-2], np.broadcast_to(x[0, :20], (9, 20)):
        Port("host").check(kernel, view, blank(20, 18).T[::2], 3.0, machine=SMALL)
    Port("host").check(matmul, small(40, 0), small(0, 40), blank(40, 40), machine=SMALL, **TILES)


@pytest.mark.parametrize(
    ("missing", "saying"), [("clang-19", "install clang-19"), ("qemu-riscv32", "install qemu-user")]
)
def test_a_missing_tool_is_named_with_its_package(monkeypatch, missing, saying):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == missing else which(name))
    with pytest.raises(rd.DeviceError, match=f"{missing} is not installed; .* apt-get {saying}"):
        rd.ops.matmul.run(small(8, 8), small(8, 8), machine=SMALL)


def test_what_c_cannot_do_is_refused():
    printing = kernel_from("def f(x):\n    rd.print(x[:])\n    x[0] = 1\n").compile(blank(8), machine="virgo")
    with pytest.raises(rd.CompileError, match=r"do not compile to C.*\n.*rd.print"):
        printing.run(blank(8))

    names = ", ".join(f"s{i}" for i in range(31))
    many_scalars = kernel_from(f"def f(x, {names}):\n    x[0] = sum(({names}))\n")
    given = blank(8), *[1] * 31
    with pytest.raises(rd.CompileError, match="a launch record has 128 bytes, and 31 scalars and 0 divisors need 132"):
        many_scalars.compile(*given, machine="virgo").run(*given)


def test_a_port_of_a_chips_own_instructions_runs_only_that_chip():
    plan = matmul.compile(small(8, 8), small(8, 8), blank(8, 8), machine=SMALL, **TILES)
    for port, saying in ("virgo", "differs in workers"), ("hmx", "differs in vector_bytes"), ("x86", "the ports are"):
        with pytest.raises(ValueError, match=saying):
            plan.run(small(8, 8), small(8, 8), blank(8, 8), port=port)


def test_a_long_chain_of_ops():
    body = "    for _ in tuple(range(200)):\n        a, b = a * 3 + 1, b * 5 - 2\n    out[:] = a + b\n"
    kernel = kernel_from(f"def f(x, out):\n    a, b = x[:], rd.arange(20)\n{body}")
    Port("host").check(kernel, EDGES, blank(20, dtype=rd.int32), machine=SMALL)


def test_a_loop_ends_where_its_index_would_wrap():
    Port("host").check(stepping, blank(3, dtype=rd.int32), 2**31 - 1, machine=SMALL)


def test_gathers():
    Port("host").check(gathering, *GATHERED, machine=SMALL)


@pytest.mark.long
def test_attention_with_its_options_and_by_the_hand_schedule():
    q, k, v = (normal(1, 200, 2, 64, dtype=rd.float32, seed=seed) for seed in range(3))
    options = {"window": (70, 0), "alibi": np.float32([0.1, 0.2]), "mask_mod": lambda b, h, i, j: (i + j) % 3 > 0}
    out = rd.ops.attention.run(q, k, v, machine="virgo", port="host", schedule={"queue": 1}, **options)
    assert error(out, exact(q, k, v, **options)[0]) < 1e-5
