"""Gathered rows are fetched ahead by cp.async, however they are spelled. Other gathers load what they can at once."""

import numpy as np
import pytest
from support import Emulator, Simulator, blank, kernel_from, opcodes, refused, sass, small

import raddle as rd
from raddle.verifier import check

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


def row_numbers(*shape, size):
    """Mostly rows of an array of this size, but some that lie before it or after it."""
    return np.random.default_rng(size).integers(-3, size + 3, shape).astype(np.int32)


def roles(plan):
    return [role.name for role in plan._program.roles]


def slow_paths(plan):
    return plan._program.slow_paths


@rd.kernel
def experts(x, w, tokens, chosen, y, *, BM=128, BN=64, BK=64):
    for i, j in rd.parallel(chosen.shape[0], rd.cdiv(w.shape[1], BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        t, acc = tokens[rows], rd.zeros((BM, BN))
        for k in range(0, w.shape[2], BK):
            acc += x[t, rd.span(k, BK)] @ w[chosen[i], columns, rd.span(k, BK)].T
        y[rows, columns] = acc


def experts_arguments(x, BM=128):
    w = small(3, 72, x.shape[1], dtype=x.dtype)
    return x, w, row_numbers(2 * BM, size=len(x)), np.array([2, 0], np.int32), blank(2 * BM, 72)


def test_rows_come_by_the_gatherer_and_weights_by_the_loader(device):
    plan = device.check(experts, *experts_arguments(small(50, 328)))
    assert roles(plan) == ["loader", "gatherer", "math"]
    assert {channel.name: channel.producer.name for channel in plan._program.channels} == {
        "x": "gatherer",
        "w": "loader",
        "item": "loader",
    }
    assert plan.schedule["gather"] and not slow_paths(plan)


@pytest.mark.sampled(7)
@pytest.mark.parametrize(
    ("dtype", "BM", "BK"),
    [
        (rd.float16, 20, 16),
        (rd.bfloat16, 64, 96),
        (rd.bfloat16, 200, 32),
        (rd.bfloat16, 64, 40),
        (rd.float8_e4m3, 64, 128),
        (rd.float8_e5m2, 128, 32),
    ],
)
def test_any_shape_and_type(device, dtype, BM, BK):
    plan = device.check(experts, *experts_arguments(small(50, 272, dtype=dtype), BM), BM=BM, BK=BK)
    assert "gatherer" in roles(plan) and not slow_paths(plan)


@pytest.mark.sampled(2)
def test_a_row_that_ends_within_a_chunk_is_filled_with_zeros(device):
    memory = small(50, 80)
    memory[:, 75:] = np.nan
    x, _, *others = experts_arguments(memory[:, :75])
    assert "gatherer" in roles(device.check(experts, x, small(3, 72, 80), *others))


@pytest.mark.sampled(2)
def test_unaligned_rows_are_right_and_warn(device):
    x, _, *others = experts_arguments(small(50, 75))
    plan = device.check(experts, x, small(3, 72, 80), *others)
    assert "gatherer" not in roles(plan)
    (note,) = slow_paths(plan)
    assert "test_gathers.py" in note and "the rows of x do not all start on 16-byte boundaries" in note


@rd.kernel
def convolution(x, w, out, *, BM=128, BK=32):
    N, H, W, C = x.shape
    for i in rd.parallel(rd.cdiv(N * H * W, BM)):
        m, acc = i * BM + rd.arange(BM)[:, None], rd.zeros((BM, 64))
        for r in range(3):
            for s in range(3):
                for c in range(0, C, BK):
                    patch = x[m // (H * W), m // W % H + r - 1, m % W + s - 1, c + rd.arange(BK)]
                    acc += patch @ w[:, r, s, rd.span(c, BK)].T
        out[rd.span(i * BM, BM), :] = acc


@pytest.mark.sampled(2)
def test_a_cluster_shares_the_weights_beside_computed_rows(device):
    arguments = small(3, 9, 11, 64), small(64, 3, 3, 64), blank(297, 64)
    plan = device.check(convolution, *arguments, schedule={"cluster": 2})
    assert [channel.name for channel in plan._program.channels if channel.multicast] == ["w"]


@rd.kernel
def all_taps(x, w, out, *, BM=128, BK=64):
    N, H, W, C = x.shape
    for i in rd.parallel(rd.cdiv(N * H * W, BM)):
        m, acc = i * BM + rd.arange(BM)[:, None], rd.zeros((BM, 64))
        for start in range(0, 9 * C, BK):
            k = start + rd.arange(BK)
            patch = x[m // (H * W), m // W % H + k // (3 * C) - 1, m % W + k // C % 3 - 1, k % C]
            acc += rd.where(k < 9 * C, patch, 0) @ w[:, rd.span(start, BK)].T
        out[rd.span(i * BM, BM), :] = acc


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("BM", "BK"), [(128, 64), (72, 96), (40, 16)])
def test_a_row_may_be_gathered_in_chunks(device, BM, BK):
    plan = device.check(all_taps, small(2, 9, 11, 24), small(64, 216), blank(198, 64), BM=BM, BK=BK)
    assert "gatherer" in roles(plan) and not slow_paths(plan)


def test_chunks_are_only_for_arrays_whose_rows_are_whole_chunks():
    others = small(64, 216), blank(198, 64)
    assert "gatherer" in roles(all_taps.compile(small(2, 9, 11, 24), *others))
    assert "gatherer" not in roles(Simulator().check(all_taps, small(2, 9, 11, 24)[..., :20], *others))


@rd.kernel
def divided(x, t, divisors, y):
    for i in rd.parallel(divisors.shape[0]):
        rows = (t[:] // divisors[i] ^ t[:] % divisors[i] * 3) % 61
        y[i, :, :] = x[rows, :] @ x[:16, :]


@pytest.mark.sampled(2)
def test_the_gatherer_divides_as_python_does(device):
    edges = np.array([-(2**31), -(2**31) + 1, -65537, -7, -2, -1, 0, 1, 2, 3, 28, 65537, 2**30, 2**31 - 1], np.int32)
    t = np.concatenate([edges, np.random.default_rng(0).integers(-(2**31), 2**31, 50, np.int32)])
    assert "gatherer" in roles(device.check(divided, small(61, 16), t, edges, blank(len(edges), 64, 16)))


def test_no_step_divides_again():
    plan = convolution.compile(small(3, 9, 11, 64), small(64, 3, 3, 64), blank(297, 64))
    loops = [op for op in plan._program.find("for") if any(inner.kind == "copy" for inner in op.body.ops)]
    assert not [op for loop in loops for op in loop.walk() if op.kind in ("floordiv", "mod") and op.result.shape]


SPELLED = """
def f(x, flat, by_columns, wide, w, t, pages, y):
    for i in rd.parallel(2):
        acc, r, c = rd.zeros((64, 64)), rd.arange(64), rd.arange(64)
        for k in range(0, 192, 64):
            rows, b = t[i, rd.span(k, 64)], w[rd.span(k, 64), :]
            acc += {}
        y[i, :, :] = acc
"""
SPELLINGS = [
    "b @ x[rows[:, None], c + k].T",
    "b.T @ x[rows, rd.span(k, 64)]",
    "x[rows[None, :], (k + 8 + c)[:, None]] @ b",
    "by_columns[rd.span(k - 8, 64), rows] @ b",
    "flat[rows[:, None] * 64 + c - 16] @ b",
    "x[pages[(k + r) // 16] * 16 + r % 16, :64] @ b",
    "x[t[:, rd.span(k, 64)][1], 64:128] @ b",
    "x[t[i, 0:128][64:], rd.span(k, 64)] @ b",
    "x[rows[:, None] + 0 * c, 63 - (63 - c)] @ b",
    "x[2 * r + i, rd.span(k, 64)] @ x[rows, rd.span(k, 64)].T",
    "x[rows, :128][:, :64] @ x[rows, :128][:, 64:].T",
    "x[(b.max() + r).astype(rd.int32) * 0 + r * 3, :64] @ b",
    "x[rows, rd.span(k, 64, 150)] @ b",
    "rd.where((rows % 3 > 0)[:, None] & (k + c < 101), x[rows[:, None], k + c], 0) @ b",
    "rd.where(r[:, None] > c, x[rows[:, None], k + c], 0) @ b",
    "(x[rows, rd.span(k, 64)] * 2) @ b",
    "wide[rows, :64].astype(rd.bfloat16) @ b",
    "b @ b + wide[rows, :64]",
    "x[rd.span(k - 70, 64, 40), rd.span(k, 64, 131)] @ b",
    "by_columns[rd.span(k, 64, 131), 0:64] @ b",
    "x[rows[:, None] + (k + c) // 128, (k + c) % 128] @ b",
    "x[rows, rd.span(k % x.shape[1], 64)] @ b",
    "x[rows[:, None], (c + 24) % 64] @ b",
    "by_columns[(k + c[:, None]) % 40, r + (k + c[:, None]) // 40] @ b",
    "rd.where(r[:, None] > c // 8, x[rows[:, None], k + c], 0) @ x[rows[:, None] + c // 16, c]",
]


def spelled_arguments():
    x = small(60, 200)
    arrays = x, small(3000), small(60, 200, seed=1).T, small(60, 64, dtype=rd.float32), small(192, 64)
    return *arrays, row_numbers(2, 192, size=60), row_numbers(12, size=4), blank(2, 64, 64)


@pytest.mark.sampled(13)
@pytest.mark.parametrize("product", SPELLINGS)
def test_spellings(device, product):
    plan = device.check(kernel_from(SPELLED.format(product)), *spelled_arguments())
    assert "gatherer" in roles(plan) and not slow_paths(plan)
    assert not any(len(op.result.shape) == 2 for op in plan._program.find("gather"))


@pytest.mark.parametrize(
    ("product", "reason"),
    [
        (
            "x[rows[:, None], 2 * c] @ b",
            "its indices are not known to name 16 aligned bytes at a time along axis 1 of x",
        ),
        ("x[rows, rd.span(k + 4, 64)] @ b", "a row may start off a 16-byte boundary along axis 1 of x"),
        ("x[rows.cumsum(0) % 60, :64] @ b", "its indices must come from scalars"),
    ],
)
def test_an_operand_that_stays_a_gather_says_why(product, reason):
    plan = Simulator().check(kernel_from(SPELLED.format(product)), *spelled_arguments())
    (note,) = slow_paths(plan)
    assert reason in note and ":7: " in note


@rd.kernel
def advancing(x, w, t, y):
    rows, inner, acc = t[0, :64], rd.arange(32), rd.zeros((64, 64))
    for _ in range(2):
        for _ in range(t[0, 0] % 2 + 2):
            acc += x[rows[:, None], inner] @ w[inner[:, None], rd.arange(64)]
            inner += 32
        rows, inner = rows - 1, 8 + inner
    y[0, :, :] = acc + inner.sum() + rows


@pytest.mark.sampled(2)
def test_a_loop_may_move_its_indices_along(device):
    x, _, _, _, w, t, _, y = spelled_arguments()
    plan = device.check(advancing, x, w, t, y)
    assert roles(plan)[:2] == ["loader", "gatherer"] and not plan._program.find("gather") and not slow_paths(plan)


def test_a_mask_of_rows_and_columns_costs_no_vector_work():
    plan = kernel_from(SPELLED.format(SPELLINGS[13])).compile(*spelled_arguments())
    assert all(op.args[0].in_scratchpad for op in plan._program.find("issue"))


@pytest.mark.sampled(2)
def test_the_gatherer_and_the_copier_share_a_warp_group(device):
    *arrays, _, t, pages, y = spelled_arguments()
    plan = device.check(kernel_from(SPELLED.format(SPELLINGS[0])), *arrays, small(192, 65)[:, :64], t, pages, y)
    assert roles(plan) == ["loader", "gatherer", "copier", "math"]


def test_row_numbers_are_loaded_a_step_before_their_rows():
    plan = kernel_from(SPELLED.format(SPELLINGS[0])).compile(*spelled_arguments())
    (loop,) = [op for op in plan._program.bodies[plan._program.roles[1]].walk() if op.kind == "for"]
    (copy,) = [op for op in loop.body.ops if op.kind == "copy"]
    assert copy.args[2] in loop.body.params


def test_the_verifier_misses_the_fence_before_a_product():
    program = kernel_from(SPELLED.format(SPELLINGS[1])).compile(*spelled_arguments())._program
    for block in program.body.blocks():
        block.ops = [op for op in block.ops if op.kind != "fence"]
    with pytest.raises(rd.CompileError, match="missing proxy fence"):
        check(program)


def test_a_schedule_can_leave_gathers_to_the_math_role_and_need_not_say_so():
    arguments = experts_arguments(small(50, 128))
    schedule = Simulator().check(experts, *arguments, schedule={"gather": False}).schedule
    assert experts.compile(*arguments, schedule=schedule).schedule == schedule
    crowded = {"depths": {"w": 16}, "residents": 1}
    tight = rd.machine("h100").replace(scratchpad_bytes=140_000)
    assert not experts.compile(*arguments, schedule=crowded, machine=tight).schedule["gather"]


@pytest.mark.long
def test_the_gatherer_needs_few_instructions_and_no_element_is_loaded_alone():
    shapes = (8192, 4096), (64, 2048, 4096)
    arrays = [rd.spec(shape, rd.bfloat16) for shape in shapes]
    plan = experts.compile(*arrays, rd.spec((65536,), rd.int32), rd.spec((512,), rd.int32), arrays[0], BN=256)
    counts = opcodes(sass(plan))
    assert counts["LDGSTS"] and counts["LDG"] < 8 and not plan.report()["spilled_bytes"]


def test_an_array_too_large_for_32_bit_places_gets_a_plan_of_its_own():
    others = [rd.spec((3, 72, 64), rd.bfloat16), rd.spec((256,), rd.int32), rd.spec((2,), rd.int32), blank(256, 72)]
    near, far = [experts.compile(rd.spec((rows, 64), rd.bfloat16), *others) for rows in (1 << 20, 1 << 30)]
    assert near is not far
    assert "u64 places" in far._emit({}).text and "u32 places" in near._emit({}).text


# Gathers for vector work.

VECTOR_WORK = """
def f(x, t, y):
    for i in rd.parallel(2):
        rows, c = t[rd.span(i * 32, 32)][:, None], rd.arange(128)
        y[rd.span(i * 32, 32), :] = {}
"""


def vector_arguments(dtype):
    return small(40, 272, dtype=dtype, most=9), row_numbers(64, size=40), blank(64, 128)


@pytest.mark.sampled(7)
@pytest.mark.parametrize(
    ("tile", "dtype"),
    [
        ("x[rows, c + i * 192]", rd.bfloat16),
        ("x[rows, (i * 128 + c) // 2]", rd.int8),
        ("x[rows, c - 64]", rd.float32),
        ("x[rows, c ^ 1]", rd.float16),
        ("x[rows, (c + 64) % 128]", rd.float8_e4m3),
        ("x[rows, 127 - c]", rd.bfloat16),
        ("x[rows, 2 * c + 1]", rd.bfloat16),
        ("x[rows, c >> 1]", rd.bfloat16),
        ("x[rows, c // 8]", rd.bfloat16),
        ("x[rows, rd.where(c < 64, c + 64, c - 64)]", rd.bfloat16),
        ("x[rows.T, c[:, None]].T", rd.bfloat16),
    ],
)
def test_neighbours_share_a_load(device, tile, dtype):
    plan = device.check(kernel_from(VECTOR_WORK.format(tile)), *vector_arguments(dtype))
    assert "Vector" in plan._emit({}).text.partition("__global__")[2].partition("blocks")[0]
    assert not slow_paths(plan)


@rd.kernel
def two_columns(x, w, bias, y):
    y[:, :] = x[:, :] @ w[:, :].T + bias[rd.arange(64)[:, None] ^ 1, rd.arange(2) * 3]


def test_the_padding_of_a_narrow_tile_loads_no_misaligned_block(device):
    device.check(two_columns, small(64, 64), small(2, 64), small(64, 16, dtype=rd.float32), blank(64, 2))


OVERWRITTEN = """
def f(x, w, t, y):
    c = rd.arange(64)
    rows = {}
    t[:64] = c
    for k in range(0, x.shape[1], 64):
        y[:, :] += x[rows[:, None], k + c] @ w[:, :]
"""


@pytest.mark.parametrize("rows", ["t[63 - c]", "t[0 * c] + c"])
def test_row_numbers_cannot_be_gathered_from_an_array_that_is_written(rows):
    arguments = small(50, 128), small(64, 64), row_numbers(64, size=50), blank(64, 64)
    refused(kernel_from(OVERWRITTEN.format(rows)), *arguments, saying="cannot be indexed by a tile", at=rows)


FOLLOWING = """
def f(x, w, t, y):
    acc, c = rd.zeros((64, 64)), rd.arange(64)
    for k in range(0, x.shape[1], 64):
        rows = t[:64][:, None]
        acc += {} @ w[:, :]
        t[:64] = (rows[:, 0] + 7) % 50
    y[:, :] = acc
"""


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "tile", ["x[rows, k + c]", "x[rows + c // 8, k + c]", "x[rows[:1] + c[:, None], k + c]", "x[rows, k + 0 * c]"]
)
def test_a_step_may_write_the_row_numbers_of_the_next(device, tile):
    arguments = small(120, 256), small(64, 64), row_numbers(64, size=50), blank(64, 64)
    device.check(kernel_from(FOLLOWING.format(tile)), *arguments)


def test_a_gather_may_have_three_axes():
    cube = kernel_from(VECTOR_WORK.format("x[rows[None] + 0 * c[:2, None, None], c].sum(axis=0)"))
    Simulator().check(cube, *vector_arguments(rd.bfloat16))


def test_a_large_gather_of_single_elements_warns_and_a_small_one_does_not():
    large = kernel_from(VECTOR_WORK.format("x[rows, c * c % 200]"))
    with pytest.warns(rd.PerformanceWarning, match=":5: a tile is gathered an element at a time"):
        Emulator().check(large, *vector_arguments(rd.bfloat16))
    assert not slow_paths(kernel_from(VECTOR_WORK.format("x[rows, 3] + c")).compile(*vector_arguments(rd.bfloat16)))


def test_row_numbers_may_pass_from_one_stage_to_the_next():
    """A cut is priced on a body whose tiles from the step before come from no op."""
    kernel = kernel_from("""
def f(a, b, numbers, scales, out):
    acc = rd.zeros((33, 24))
    for k in range(3):
        rows = numbers[k, rd.span(3, 33)].astype(rd.int32) * 9 + rd.arange(33)
        acc += (a[rows, rd.span(16, 16)] * 2) @ b[rd.span(k * 24, 24), :].T * scales[:, :]
    out[:, :] = acc
""")
    given = small(40, 64), small(72, 16), small(3, 48, dtype=rd.int8), small(33, 1, dtype=rd.float32), blank(33, 24)
    Simulator().check(kernel, *given, schedule={"transposed": [0], "unroll": 2})
