"""ptxas 13.0 would put a later product's operand in the registers of one that no step changes."""

import re
from collections import defaultdict

import pytest
from support import blank, kernel_from, sass, small

import raddle as rd
from raddle.targets.nvidia.emit import cuda

COLUMNS, FRESH = "rd.arange(x.shape[1])", "acc[:, : x.shape[1]]"
PEAK, INF = "acc.max(axis=1, keepdims=True)", "float('inf')"
OPERANDS = {
    "fixed": "x",
    "made-inside": f"rd.arange(64)[:, None] < {COLUMNS}",
    "decided": "rd.where(k < -5, x * 3, x)",
    "carried": "same",
    "partly-scaled": f"x * ({COLUMNS} // 16 * k + 1)",
    "partly-chosen": f"rd.where({COLUMNS} < 16, x * 1.5, {FRESH})",
    "partly-literal": f"rd.where({COLUMNS} < 16, 1.0, {FRESH})",
    "partly-added": f"rd.where({COLUMNS} < 16, 0.0, {FRESH}) + x",
    "read-again": "d[min(k, 0), :, :] * 3",
    "both-sides-alike": f"rd.where({PEAK} > 8, x * 1.0, x)",
    "switched-off": f"rd.where(({PEAK} > 0) & False, 0.0, x)",
    "never-passed": f"rd.where({PEAK} > {INF}, x * 3, x)",
    "never-negative": f"rd.where(abs({PEAK}) < 0, {FRESH}.astype(x.dtype), x)",
    "squared": f"rd.where({PEAK} * {PEAK} < 0, {FRESH}.astype(x.dtype), x)",
    "below-infinity": f"rd.where({PEAK} > {INF}, {FRESH}.astype(x.dtype), x)",
    "always-kept": f"x * (({PEAK} > 0) | True)",
    "no-bits": f"x + ({PEAK}.astype(rd.int32) & 0)",
    "clamped": f"x * (rd.minimum({PEAK}, -{INF}) < 0)",
    "function-of-a-literal": f"rd.exp2(rd.where({COLUMNS} < 16, 1.0, {FRESH} * 0))",
}
SIZES = [16, 24, 32, 64]
IN_ORDER = {"roles": {"math": 1}, "overlap": False, "prefetch": False}


def case(operand, size):
    kernel = kernel_from(f"""def f(a, b, c, d, out, n):
    for i in rd.parallel(a.shape[0]):
        x = same = a[i, :, :] * 2
        acc = rd.zeros((64, 64))
        for k in range(n):
            acc += ({OPERANDS[operand]}).astype(a.dtype) @ b[k, :, :]
            acc += (c[k, :, :] * (acc > 0) + 1.0).astype(c.dtype) @ c[k + 1, :, :]
            same = same if k >= 0 else same * 3
        out[i, :, :] = acc
""")
    c = small(4, 64, 64, dtype=rd.float16)
    return kernel, small(2, 64, size), small(3, size, 64), c, small(3, 64, size), blank(2, 64, 64), 3


def clobbered(plan):
    """Whether, along any path, what was packed as float16 reaches a product in bfloat16."""
    lines = [line.split("*/")[-1].strip() for line in sass(plan).splitlines()]
    before = defaultdict(list)
    for i, line in enumerate(lines):
        if target := re.search(r"BRA.*`\((\S+)\)", line):
            before[lines.index(f"{target[1]}:")].append(i)
        if not line.startswith(("BRA `", "EXIT")):
            before[i + 1].append(i)
    uses = [(i, int(m[1])) for i, line in enumerate(lines) if (m := re.match(r"HGMMA\S*BF16 R\d+, R(\d+)", line))]
    assert uses
    for start, register in uses:
        todo, seen = [start], set()
        while todo:
            for i in set(before[todo.pop()]) - seen:
                seen.add(i)
                if re.match(rf"F2FP\.F16\S* R{register},", lines[i]):
                    return True
                if not re.match(rf"(?!NANOSLEEP)[A-Z]\S* R{register},", lines[i]):
                    todo.append(i)
    return False


@pytest.mark.parametrize("schedule", [IN_ORDER, None], ids=["in-order", "default"])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("operand", OPERANDS)
@pytest.mark.sampled(5)
def test_an_operand_keeps_its_registers(operand, size, schedule):
    kernel, *given = case(operand, size)
    assert not clobbered(kernel.compile(*given, schedule=schedule))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("operand", OPERANDS)
@pytest.mark.sampled(7)
def test_it_means_what_its_plain_loop_means(device, operand, size):
    device.check(*case(operand, size), schedule=IN_ORDER)


def test_without_a_second_use_it_loses_them(monkeypatch):
    monkeypatch.setattr(cuda, "keep_operands", lambda *_: None)
    kernel, *given = case("decided", 64)
    assert clobbered(kernel.compile(*given, schedule=IN_ORDER))
