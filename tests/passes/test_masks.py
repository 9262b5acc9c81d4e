"""Loops get cheaper steps where a mask on indices hides nothing or everything, and their results stay the same."""

import random
import re
from math import inf

import numpy as np
import pytest
from support import blank, kernel_from, loops, normal, sass, small

import raddle as rd
from raddle.ir.printer import show
from raddle.passes.manager import run
from raddle.passes.masks.split import split_loops
from raddle.passes.schedule import Schedule
from raddle.simulate.sequential import run_in_sequence
from raddle.targets.nvidia.target import HopperTarget

INT_MAX = 2**31 - 1


def masked_sums(steps, masking, start="t", before="pass", after="pass"):
    """A loop that masks a product and adds it up. Row `i` meets column `j`, and `x` and `y` are arguments."""
    return kernel_from(f"""
def f(a, b, out, lengths, x, y):
    L = b.shape[0]
    for item in rd.parallel(rd.cdiv(a.shape[0], 64)):
        first = item * 64
        i, total = first + rd.arange(64)[:, None], rd.zeros((64, 64))
        left = a[rd.span(first, 64), :]
        {before}
        for t in {steps}:
            n = {start}
            j = n + rd.arange(64)
            s = left @ b[rd.span(n, 64), :].T
            {masking}
            total = total * 2 + s
            {after}
        out[rd.span(first, 64), :] = total
""")


def arguments(x=150, y=40):
    return small(320, 16), small(400, 16, seed=1), blank(320, 64), np.array([333, 70, 400, 0, 200], np.int32), x, y


def pieces(text):
    """A letter for each loop in this IR: m if it has a mask, or else c if it has a product, or else h."""
    bodies = text.split("= for ")[1:]
    return "".join("m" if "bool[" in body else "c" if "= dot" in body else "h" for body in bodies)


ALL = "range(0, L, 64)"
CAUSAL = "range(0, first + 64, 64)"
CHUNK = "range(first // 256 * 256, first + 64, 64)"
SPELLINGS = {  # the pieces are clear, masked as written, or hidden
    "causal": ("cm", CAUSAL, "s = rd.where(i >= j, s, 0.0)"),
    "other way round": ("cm", CAUSAL, "s = rd.where(j > i, 0.0, s)"),
    "difference": ("cm", CAUSAL, "s = rd.where(~(i - j < 0), s, 0.0)"),
    "factor": ("cm", CAUSAL, "s = s * (j <= i)"),
    "added": ("cm", CAUSAL, "s = s + rd.where(j <= i, 0.0, -64.0)"),
    "penalty": ("cm", CAUSAL, "s = s - (1.0 - (j <= i).astype(rd.float32)) * 64"),
    "filled at run time": ("cm", CAUSAL, "s = rd.where(j > i, y * 1.0, s)"),
    "distance": ("cm", CAUSAL, "d = (i - j).astype(rd.float32); s = rd.where(d >= 0, s - d, 0.0)"),
    "transposed": ("cm", CAUSAL, "s = rd.where((j[:, None] <= i.T).T, s, 0.0)"),
    "twice": ("cm", CAUSAL, "s = rd.where(j < L, rd.where(j <= i, s, 1.0), 2.0)"),
    "with rows": ("cmh", CAUSAL, "s = rd.where((j <= i) & (i < y * 6), s, 0.0)"),
    "prefix": ("cm", ALL, "s = s * ((j <= i) | (j < x))"),
    "grouped": ("cm", ALL, "s = s * (j <= i // 3 + x)"),
    "blocks": ("cm", ALL, "s = s * (j // 32 <= i >> 5)"),
    "chunks": ("mcm", CHUNK, "s = s * ((j <= i) & (j // 256 == i // 256))"),
    "start of a chunk": ("mcm", CHUNK, "s = s * ((j <= i) & (j >= i - i % 256))"),
    "loaded length": ("cm", "range(0, lengths[item], 64)", "s = rd.where(rd.arange(64) < lengths[item] - n, s, 0.0)"),
    "clipped length": ("cm", ALL, "s = rd.where(rd.arange(64) < min(64, L - n), s, 0.0)"),
    "in blocks": ("cm", "range(item + 1)", "s = rd.where(i >= j, s, 0.0)", "t * 64"),
    "downwards": ("mc", "range(item, -1, -1)", "s = rd.where(i >= j, s, 0.0)", "t * 64"),
    "down by hand": ("mc", "range(item + 1)", "s = rd.where(i >= j, s, 0.0)", "(item - t) * 64"),
    "carried": ("cm", CAUSAL, "s = rd.where(i >= k, s, 0.0)", "t", "k = rd.arange(64)", "k += 64"),
    "window": ("mcm", "range(max(first - x, 0), first + 64, 64)", "s = rd.where((i >= j) & (i - j < x), s, 0.0)"),
    "window after a cache": ("hmcmh", ALL, "d = lengths[0] + i - j; s = rd.where((d >= 0) & (d < x), s, 0.0)"),
    "both sides": ("mcm", ALL, "s = s * (abs(i - j) <= x)"),
    "whole range": ("cmh", ALL, "s = rd.where(i >= j, s, 0.0)"),
    "whole window": ("hmcmh", ALL, "s = rd.where((j > i) | (j <= i - x), 0.0, s)"),
    "by a branch": ("cm", CAUSAL, "if n + 63 > first: s = rd.where(i >= j, s, 0.0)"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_loop_is_split_however_its_mask_is_spelled(spelling):
    expected, *text = SPELLINGS[spelling]
    kernel = masked_sums(*text)
    program = once_split(kernel, arguments())
    assert pieces(show(program)) == expected
    assert_same_meaning(kernel, program, [(150, 40), (INT_MAX, -INT_MAX)])


@pytest.mark.sampled(24)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_split_loops_give_what_the_plain_loop_gives(device, spelling):
    device.check(masked_sums(*SPELLINGS[spelling][1:]), *arguments())


def once_split(kernel, given, eager=False):
    """The kernel's program, with only the passes up to the splitting of its loops."""
    _, program = kernel._trace(given, {})
    target = HopperTarget(rd.machine("h100"))
    run(target.preparing, program, Schedule(), target)
    split_loops(program, target, eager=eager)
    return program


def assert_same_meaning(kernel, program, pairs):
    """The program gives what the kernel's plain loop gives, for each of these `x` and `y`."""
    _, plain = kernel._trace(arguments(), {})
    for x, y in pairs:
        want, got = arguments(x, y), arguments(x, y)
        run_in_sequence(plain, want)
        run_in_sequence(program, got)
        np.testing.assert_array_equal(got[2], want[2], err_msg=f"{x=}, {y=}")


def random_index(draw, depth):
    if depth == 0:
        return draw.choice(["i", "j", "j", "n", "x", "y", "first", "lengths[item]", "100", "-3"])
    a, b = random_index(draw, depth - 1), random_index(draw, draw.randrange(depth))
    forms = [f"{a} + {b}", f"{a} - {b}", f"{a} * 3", f"-{a}", f"{a} // 48", f"{a} << 1", f"abs({a})", f"{a} + {b} % 7"]
    forms += [
        f"{a} // 100 * 100",
        f"{a} % 200",
        f"rd.minimum({a}, {b})",
        f"rd.maximum({a}, {b})",
        f"rd.where(i % 2 == 0, {a}, {b})",
    ]
    return f"({draw.choice(forms)})"


def random_mask(draw, depth):
    if depth == 0:
        left = draw.choice(["j", "j - i", "x - j", "j + y", f"j + {random_index(draw, 1)}"])
        return f"({left} {draw.choice(['<', '<=', '>', '>=', '!='])} {random_index(draw, draw.randrange(3))})"
    a, b = random_mask(draw, depth - 1), random_mask(draw, draw.randrange(depth))
    return draw.choice([f"({a} & {b})", f"({a} | {b})", f"(~{a})"])


def random_case(seed):
    """A kernel, and some numbers for `x` and `y`, of which some make the mask or the range wrap."""
    draw = random.Random(seed)
    steps = draw.choice([ALL, CAUSAL, "range(L, -70, -64)", "range(y, y + 500, 80)", "range(y + 300, y, -48)"])
    kernel = masked_sums(steps, f"s = rd.where({random_mask(draw, draw.randrange(3))}, s, 1.0)")
    huge = [INT_MAX, INT_MAX - 200, INT_MAX - 530, -INT_MAX - 1, -INT_MAX + 100, 2**30, 2**28 - 100, -(2**29), 2**27]
    ordinary = [0, 64, 127, 150, -65, 300]
    pairs = [(draw.choice(first), draw.choice(second)) for first in (ordinary, huge) for second in (ordinary, huge)]
    return kernel, pairs


@pytest.mark.sampled(20)
@pytest.mark.parametrize("seed", range(200))
def test_splitting_keeps_the_meaning_of_random_masks_that_may_wrap(seed):
    kernel, pairs = random_case(seed)
    assert_same_meaning(kernel, once_split(kernel, arguments(), eager=True), pairs)


@pytest.mark.long
@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_random_masks_give_what_the_plain_loop_gives(device, seed, split):
    kernel, pairs = random_case(seed)
    for x, y in pairs:
        device.check(kernel, *arguments(x, y), schedule={"split_masks": split})


MASKS = ["j <= i", "(j <= i) & (i - j < x)", "j[None, :] < lengths[item]", "j[None, :] >= x", "abs(i - j) < x", "n < x"]
USES = [
    "s = rd.where(m, 1.0, s)",
    "s = rd.where(m, s, s * 2)",
    "s = rd.minimum(s, rd.where(m, 99.0, 0.0))",
    "s = rd.where(m, s.astype(rd.bfloat16), 0.0).astype(rd.float32)",
    "s = rd.where(m, s, -9.0); s = s - s.max(axis=1, keepdims=True)",
    "s = rd.where(m, s, 0.0); s = s + s.sum(axis=0)",
    "s = rd.where(m, s, 0.0); s = s + s[:, 3][:, None]",
    "s = rd.where(m, s, 0.0); s = s.astype(rd.bfloat16) @ rd.where(i == j - n, 1.0, 0.0).astype(rd.bfloat16)",
]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(16))
def test_whatever_follows_a_mask_is_simplified_rightly(device, seed):
    draw = random.Random(seed)
    masking = f"m = {draw.choice(MASKS)}; {USES[seed % len(USES)]}"
    if draw.random() < 0.3:
        masking = f"with rd.role('side'): {masking}"
    steps, start = draw.choice([(ALL, "t"), (CAUSAL, "t"), ("range(6, -1, -1)", "t * 64"), ("range(5)", "lengths[t]")])
    device.check(masked_sums(steps, masking, start), *arguments(), schedule={"split_masks": True})


@pytest.mark.parametrize(
    ("flag", "masking"),
    [
        ("x > 0 and y > 0", "s = rd.where((i >= j) & on, s, 0.0)"),
        ("x < 0 or y < 0", "s = rd.where((i < j) | on, 0.0, s)"),
        ("left.sum() != 0 and y > 0", "s = rd.where((i >= j) & on, s, 0.0)"),
    ],
)
def test_a_mask_may_have_a_flag_that_python_joins_before_the_loop(flag, masking):
    kernel = masked_sums(CAUSAL, masking, before=f"on = {flag}")
    assert_same_meaning(kernel, once_split(kernel, arguments()), [(150, 40), (150, -1)])


def test_a_window_too_wide_to_hide_anything_leaves_the_steps_clear():
    """The usual way to say that there is no window. A print counts the steps that run in each piece."""
    kernel = masked_sums(CAUSAL, "s = rd.where((i >= j) & (i - j < x), s, 0.0)", after="rd.print(n)")
    given = arguments(x=INT_MAX)
    program = once_split(kernel, given)
    _, _, clear, _ = program.find("for")
    for loop in program.find("for"):
        if loop is not clear:
            loop.body.ops = [op for op in loop.body.ops if op.kind != "record"]
    assert len(run_in_sequence(program, given)) == 0 + 0 + 1 + 2 + 3  # each item's steps but its first and its last


@pytest.mark.parametrize(
    "text",
    [
        (CAUSAL, "s = rd.where(rd.arange(64)[:, None] >= rd.arange(64), s, 0.0)"),  # it is the same in every step
        (ALL, "s = rd.where(s > 0, s, 0.0)"),  # it is on data
        ("range(first, first + 64, 64)", "s = rd.where(i >= j, s, 0.0)"),  # the user has split it
    ],
)
def test_a_mask_that_is_never_clear_is_left_alone(text):
    schedule = masked_sums(*text).compile(*arguments()).schedule
    assert (schedule["split_masks"], schedule["bypass_masks"]) == (False, False)


@pytest.mark.parametrize(
    "steps, condition, start, is_trimmed",
    [
        (ALL, "n < first + 64", "t", True),
        ("range(L // 64)", "n <= x and item > t - 3", "t * 64", True),
        (ALL, "not (n + 63 < x)", "t", True),
        ("range(L // 64, -1, -1)", "y >= n", "t * 64", True),
        ("range(L // 64, -1, -1)", "t > y", "t * 64", True),
        (ALL, "n + x < y", "t", False),  # the sum may wrap
    ],
)
def test_a_branch_that_skips_the_first_or_last_steps_becomes_the_range(steps, condition, start, is_trimmed):
    kernel = kernel_from(f"""
def f(a, b, out, lengths, x, y):
    L = b.shape[0]
    for item in rd.parallel(5):
        first, total = item * 64, rd.zeros((64, 64))
        for t in {steps}:
            n = {start}
            if {condition}:
                total = total * 2 + a[rd.span(first, 64), :] @ b[rd.span(n, 64), :].T
        out[rd.span(first, 64), :] = total
""")
    program = once_split(kernel, arguments())
    assert (not program.find("if")) == is_trimmed
    pairs = [(128, 2), (127, 191), (-1, 192), (INT_MAX, -INT_MAX - 1), (-INT_MAX - 1, INT_MAX)]
    assert_same_meaning(kernel, program, pairs)


# Steps that are wholly hidden.


@rd.kernel
def attend(q, k, v, out, window, *, first_top=-inf, fill=-inf, whole=True, BM=64, BN=64):
    for i in rd.parallel(rd.cdiv(q.shape[0], BM)):
        queries = q[rd.span(i * BM, BM), :]
        top, total, acc = rd.full((BM, 1), first_top), rd.zeros((BM, 1)), rd.zeros((BM, v.shape[1]))
        for n in range(0, k.shape[0] if whole else (i + 1) * BM, BN):
            age = i * BM + rd.arange(BM)[:, None] - (n + rd.arange(BN))
            seen = age >= 0 if window is None else (age >= 0) & (age < window)
            s = rd.where(seen, queries @ k[rd.span(n, BN), :].T, fill)
            new = rd.maximum(top, s.max(axis=1, keepdims=True))
            p, shrink, top = rd.exp2(s - new), rd.exp2(top - new), new
            total = total * shrink + p.sum(axis=1, keepdims=True)
            acc = acc * shrink + p.astype(v.dtype) @ v[rd.span(n, BN), :]
        out[rd.span(i * BM, BM), :] = acc / total


@pytest.mark.sampled(2)
def test_hidden_keys_are_not_read_but_a_hidden_nan_among_the_values_still_counts(device):
    q, k, v = normal(3, 256, 32)
    k[250], v[255, 3] = np.nan, inf
    out = blank(256, 32)
    assert (
        pieces(device.check(attend, q, k, v, out, None, tolerance=2e-2).ir("split_by_masks")) == "cmc"
    )  # the last has only `p @ v`
    device.run(attend, q, k, v, out, None)
    assert np.isnan(out[:250]).tolist() == [[column == 3 for column in range(32)]] * 250


@pytest.mark.sampled(6)
@pytest.mark.parametrize("first_top, fill", [(-inf, -inf), (-1e30, -inf), (-inf, -1e30)])
def test_rows_that_have_seen_nothing_get_what_the_plain_loop_gives_them(device, first_top, fill):
    for window in 0, 100:
        device.check(
            attend, *normal(3, 320, 32), blank(320, 32), window, first_top=first_top, fill=fill, tolerance=2e-2
        )


@pytest.mark.sampled(2)
def test_hidden_steps_are_skipped_if_they_would_change_nothing(device):
    @rd.kernel
    def highest(q, k, v, out, sums):
        for i in rd.parallel(q.shape[0] // 64):
            rows = rd.span(i * 64, 64)
            top, acc = rd.full((64,), -inf), rd.zeros((64, 32))
            for n in range(0, k.shape[0], 64):
                s, seen = q[rows, :] @ k[rd.span(n, 64), :].T, n + rd.arange(64) <= i * 64 + rd.arange(64)[:, None]
                top = rd.maximum(top, rd.where(seen, s, -inf).max(axis=1))
                acc += rd.where(seen, s, 0.0).astype(q.dtype) @ v[rd.span(n, 64), :].astype(q.dtype)
            out[rows], sums[rows, :] = top, acc

    given = small(192, 16), small(192, 16, seed=1), small(192, 32, dtype=rd.int8), blank(192), blank(192, 32)
    assert (
        pieces(device.check(highest, *given).ir("split_by_masks")) == "cm"
    )  # 8-bit integers are finite, so 0 times them is 0


def test_hidden_tiles_are_not_loaded_in_a_loop_without_products(device):
    @rd.kernel
    def sums(x, lengths, out):
        for b in rd.parallel(x.shape[0]):
            total = rd.zeros(128)
            for n in range(0, x.shape[1], 128):
                total += rd.where(n + rd.arange(128) < lengths[b], x[b, rd.span(n, 128)], 0.0)
            out[b] = total.sum()

    x, lengths = small(4, 700, dtype=rd.float32), np.array([0, 129, 700, INT_MAX], np.int32)
    x[1, 129:] = np.nan
    plan = device.check(sums, x, lengths, blank(4))
    assert (plan.schedule["split_masks"], pieces(plan.ir("split_by_masks"))) == (True, "m")


@pytest.mark.sampled(2)
def test_operands_that_are_masked_at_their_ends_go_straight_to_the_product_elsewhere(device):
    @rd.kernel
    def matmul(a, b, c, depth):
        acc = rd.zeros((64, 64))
        for k in range(0, depth, 64):
            inner, real = rd.span(k, 64), k + rd.arange(64) < depth
            acc += rd.where(real, a[:, inner], 0.0) @ rd.where(real[:, None], b[inner, :], 0.0)
        c[:, :] = acc

    a, b = small(64, 256), small(256, 64)
    a[:, 200:], b[200:] = np.nan, np.nan
    for depth in 0, 30, 128, 200:
        plan = device.check(matmul, a, b, blank(64, 64), depth)
    assert pieces(plan.ir("split_by_masks")) == "cm"


# What the later passes make of the pieces.


def full_size(window=None, **constants):
    return attend.compile(*[rd.spec((4096, 128), rd.bfloat16)] * 4, window, BM=128, BN=128, **constants)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("window, starts", [(None, 2), (1000, 1)])
def test_the_pieces_share_one_pipeline_and_their_channels(window, starts):
    schedules = [{"split_masks": choice, "park": False} for choice in (None, False)]  # parking adds a channel
    split, whole = (full_size(window, whole=False, schedule=schedule) for schedule in schedules)
    assert split.schedule["depths"].keys() == whole.schedule["depths"].keys()
    late_products = re.findall(r"issue\S* stage=1", split.ir("pipeline"))
    assert (
        len(late_products) == 1 + pieces(split.ir("split_by_masks")).count("m") + 1
    )  # in the clear loop, the masked ones, and one drain
    assert len(re.findall(r"issue\S* %queries", split.ir("pipeline"))) == starts + len(late_products) - 1
    assert full_size(window, whole=False, schedule=split.schedule).ir() == split.ir()


@pytest.mark.long
def test_a_clear_step_compares_nothing_and_a_masked_one_compares_each_element_once():
    clear, masked, _ = [loop for loop in loops(sass(full_size(whole=False))) if loop["HGMMA"]]
    assert clear["ISETP"] + clear["FSEL"] < 16
    assert 64 <= masked["ISETP"] < 64 + 16
    assert masked["IADD3"] + masked["VIADD"] < 16


def test_hidden_steps_leave_the_softmax_its_steady_base():
    assert attend.compile(*normal(3, 256, 32), blank(256, 32), None).schedule["rebase"]


@pytest.mark.long
def test_hidden_steps_before_the_pipeline_leave_its_sum_in_place():
    plan = full_size(1000, first_top=-1e30)
    steps = [loop for loop in loops(sass(plan)) if loop["HGMMA"] == 16]
    assert len(steps) == 3
    assert all(step["MOV"] + step["IMAD"] < 64 for step in steps)
    assert plan.report()["spilled_bytes"] == 0


def test_a_branch_goes_round_the_mask_of_a_loaded_block(device):
    kernel = masked_sums("range(5)", "s = rd.where(j <= i, s, 0.0)", start="lengths[t]")
    plan = device.check(kernel, *arguments())
    assert (plan.schedule["split_masks"], plan.schedule["bypass_masks"]) == (False, True)
    assert not kernel.compile(*arguments(), schedule={"bypass_masks": False}).schedule["bypass_masks"]
