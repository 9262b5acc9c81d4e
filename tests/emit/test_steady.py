"""ptxas 13.0 would put a later product's operand in the registers of one that no step changes."""

import re
from collections import defaultdict

import pytest
from support import blank, kernel_from, sass, small

import raddle as rd
from raddle.targets.nvidia.emit import matrix

# Pieces of the kernel in `case`. There `x` is the same in every step, and `acc` is new in each.
COLUMNS = "rd.arange(x.shape[1])"
FRESH = "acc[:, : x.shape[1]]"
PEAK = "acc.max(axis=1, keepdims=True)"
INF = "float('inf')"
# Operands of which NVRTC can tell that some or all of the elements never change.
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
IN_REGISTERS = {"park": False}
IN_ORDER = {**IN_REGISTERS, "roles": {"math": 1}, "overlap": False, "prefetch": False}


def case(operand, size):
    """A kernel and its arguments. Each step multiplies this operand in bfloat16, and then another in float16."""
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


def predecessors(instructions):
    """For the index of each SASS instruction, those of the instructions that can run just before it."""
    before = defaultdict(list)
    for index, instruction in enumerate(instructions):
        if branch := re.search(r"BRA.*`\((\S+)\)", instruction):
            before[instructions.index(f"{branch[1]}:")].append(index)
        if not instruction.startswith(("BRA `", "EXIT")):
            before[index + 1].append(index)
    return before


def last_writes(instructions, before, use, register):
    """The instructions that write a register last, on each path that leads to this use of it."""
    writes, seen = [], set()
    to_visit = [use]
    while to_visit:
        for index in set(before[to_visit.pop()]) - seen:
            seen.add(index)
            # The first operand is the one that is written, unless the instruction is NANOSLEEP.
            if re.match(rf"(?!NANOSLEEP)[A-Z]\S* R{register},", instructions[index]):
                writes.append(instructions[index])
            else:
                to_visit.append(index)
    return writes


def clobbered(plan):
    """Whether, along any path, what was packed as float16 reaches a product in bfloat16."""
    instructions = [line.split("*/")[-1].strip() for line in sass(plan).splitlines()]
    before = predecessors(instructions)
    writes = []
    for index, instruction in enumerate(instructions):
        if product := re.match(r"HGMMA\S*BF16 R\d+, R(\d+)", instruction):
            writes += last_writes(instructions, before, index, register=product[1])
    assert writes
    return any(write.startswith("F2FP.F16") for write in writes)


@pytest.mark.parametrize("schedule", [IN_ORDER, IN_REGISTERS], ids=["in-order", "default"])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("operand", OPERANDS)
@pytest.mark.sampled(23)
def test_an_operand_keeps_its_registers(operand, size, schedule):
    kernel, *given = case(operand, size)
    assert not clobbered(kernel.compile(*given, schedule=schedule))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("operand", OPERANDS)
@pytest.mark.sampled(7)
def test_it_means_what_its_plain_loop_means(device, operand, size):
    device.check(*case(operand, size), schedule=IN_ORDER)


def test_without_a_second_use_it_loses_them(monkeypatch):
    monkeypatch.setattr(matrix, "keep_operands", lambda *_: None)
    kernel, *given = case("decided", 64)
    assert clobbered(kernel.compile(*given, schedule=IN_ORDER))
