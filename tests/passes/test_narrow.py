"""Products of 8-bit floats."""

import pytest
from support import blank, kernel_from, opcodes, sass, small

import raddle as rd

LOADED = "a[:M, k]"
LEFT_OPERANDS = [
    LOADED,
    "(a[:M, k] * 2).astype(a.dtype)",  # made in registers
    "b[k, :M].T",  # loaded, and transposed
    "(b[k, :M] * 1.0).astype(a.dtype).T",  # made in registers, and transposed
    "held",  # made before the loop
]


def product(left, right, depth=64):
    """A kernel that sums `left @ right` over spans `k` of the depth."""
    return kernel_from(f"""def f(a, b, out, *, K={depth}):
    M, N = map(int, out.shape)
    acc, held = rd.zeros((M, N)), (-a[:M, :K]).astype(a.dtype)
    for start in range(0, a.shape[1], K):
        k = rd.span(start, K)
        acc += {left} @ {right}
    out[:, :] = acc
""")


@pytest.mark.parametrize("left", LEFT_OPERANDS)
@pytest.mark.parametrize(("dtype", "rows", "depth"), [(rd.float8_e4m3, 128, 128), (rd.float8_e5m2, 40, 96)], ids=str)
@pytest.mark.sampled(3)
def test_the_left_operand_may_come_from_anywhere(device, left, dtype, rows, depth):
    given = small(128, 400, dtype=dtype), small(128, 400, dtype=dtype, seed=1).T, blank(rows, 72)
    plan = device.check(product(left, "b[k, :N]", depth), *given)
    assert not [x for x in plan.report()["slow_paths"] if "16 bits" in x]
    assert opcodes(sass(plan))["QGMMA"] > 0


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize(
    ("right", "depth", "saying"),
    [
        ("b[k, :N]", 64, "not the contiguous one of b"),
        ("(a[:N, k] * 2).astype(a.dtype).T", 64, "does not come straight from an array"),
        ("a[:N, k].T", 48, "no multiple of 32"),
    ],
)
def test_what_the_matrix_unit_cannot_take_is_widened_with_a_warning(device, right, depth, saying):
    given = small(64, 192, dtype=rd.float8_e4m3), small(192, 64, dtype=rd.float8_e4m3), blank(64, 64)
    assert saying in device.check(product(LOADED, right, depth), *given).report()["slow_paths"][0]


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
def test_a_right_operand_whose_array_is_written_afterwards_is_widened(device):
    kernel = kernel_from("""def f(a, b, out):
    t = b[:, :].T
    out[:, :] = a[:, :] @ t + t.astype(rd.float32)
    b[:, :] = a[:, :]
""")
    given = small(64, 64, dtype=rd.float8_e4m3), small(64, 64, dtype=rd.float8_e4m3, seed=1), blank(64, 64)
    assert "an array that is only read" in device.check(kernel, *given).report()["slow_paths"][0]


def test_an_operand_from_another_role(device):
    kernel = kernel_from("""def f(a, out):
    with rd.role("maker"):
        t = (a[:, :] * 2).astype(a.dtype)
    out[:, :] = t @ a[:, :].T + t.T @ a[:, :].T
""")
    device.check(kernel, small(64, 64, dtype=rd.float8_e4m3), blank(64, 64))


CHOSEN_BY_A_BRANCH = """def f(a, b, out, n):
    if n > 1:
        left = a[0, :, :]
    else:
        left = a[1, :, :]
    out[:, :] = left @ b[:, :].T
"""
CARRIED_BY_A_LOOP = """def f(a, b, out, n):
    left, acc = a[0, :, :], rd.zeros((64, 64))
    for step in range(n):
        acc += left @ b[:, :].T
        left = a[step + 1, :, :]
    out[:, :] = acc
"""


@pytest.mark.parametrize("source", [CHOSEN_BY_A_BRANCH, CARRIED_BY_A_LOOP], ids=["branch", "loop"])
@pytest.mark.parametrize("by_columns", [False, True])
def test_a_left_operand_that_turns_out_to_be_a_load_may_lie_either_way(device, source, by_columns):
    """The product's type is settled before the load is moved to where it is used."""
    a, b = small(3, 64, 64, dtype=rd.float8_e4m3), small(64, 64, dtype=rd.float8_e4m3)
    if by_columns:
        a = a.swapaxes(1, 2)
    plan = device.check(kernel_from(source), a, b, blank(64, 64), 2)
    assert ("make_operand" in plan.ir()) == by_columns
