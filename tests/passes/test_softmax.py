"""A softmax's scales are folded and its sums are seldom rescaled, however it is spelled, and it stays finite."""

import functools
import random
from math import inf

import numpy as np
import pytest
from support import Simulator, blank, copies, error, kernel_from, normal, opcodes, sass, small

import raddle as rd

LOWEST = float(np.finfo(np.float32).min)
ONE_ROLE = {"roles": {"math": 1}, "transpose": False}

TEMPLATE = """
def f(q, k, v, seen, out, top, total, c):
    inf, dt = float("inf"), v.dtype
    Q, m, l, acc = q[:, :], rd.full((64, 1), {first}), rd.zeros((64, 1)), rd.zeros((64, 64))
    for stop in {stops}:
        for n in range(stop - 128, stop, 64):
            keys = rd.span(n, 64)
            x, mask = Q @ k[keys, :].T, rd.arange(64) < seen[:][:, None] - n
            s = {scores}
            new = rd.maximum(m, s.max(axis=1, keepdims=True))
            base = {base}
            p, shrink = {power}
            l = l * shrink + p.sum(axis=1, keepdims=True)
            acc = acc * shrink + p.astype(dt) @ v[keys, :]
            m = new
    out[:, :], top[:, :], total[:, :] = {result}, m, l
"""

GUARDED = "rd.where(new == -inf, 0.0, new)"
POWERS = {
    "exp": "rd.exp(s - base), rd.exp(m - base)",
    "guarded": "rd.where(new > -inf, rd.exp(s - new), 0.0), rd.where(new == -inf, 1.0, rd.exp(m - new))",
    "added": "rd.exp(-base + s), rd.exp(m + -base)",
    "negated": "rd.exp(-(base - s)), rd.exp(-(base - m))",
    "negated by hand": "rd.exp2(s * 1.25 + base * -1.25), rd.exp2((base - m) * -1.25)",
    "exp2": "rd.exp2(s - base), rd.exp2(m - base)",
    "scaled": "rd.exp2((s - base) * 1.5), rd.exp2((m - base) * 1.5)",
    "tempered": "rd.exp((s - base) / (1 + abs(c))), rd.exp((m - base) / (1 + abs(c)))",
    "by hand": "rd.exp2(s * 1.25 - base * 1.25), rd.exp2(m * 1.25 - base * 1.25)",
}
SCORES = {
    "scaled": "x * c",
    "literal": "-0.3 * x",
    "divided": "x / (2 + c * c)",
    "two scales": "x * c * 1.44",
    "negated": "-x / 3 * c",
    "masked": "rd.where(mask, x * c, -inf)",
    "masked the other way": "rd.where(~mask, -inf, x * c)",
    "masked twice": "rd.where(mask, rd.where(rd.arange(64) != 1, x * c, -inf), -inf)",
    "masked between": "rd.where(mask, x * c, -inf) * 1.44",
    "masked first": "rd.where(mask, x, -1e30) * c",
    "filled": "rd.where(mask, x * c, -1e30)",
    "filled a little": "rd.where(mask, x * c, -1e4)",
    "filled fully": f"rd.where(mask, x * c, {LOWEST})",
    "filled twice": "rd.where(mask, rd.where(rd.arange(64) != 1, x * c, -inf), -1e30)",
    "biased": "x * c + rd.where(mask, 0.0, -1e30)",
}
RESULTS = ["acc / l", "acc * (1 / l)", "acc", "acc * rd.where(l > 0, 1 / l, 0.0)"]


@functools.cache
def softmax(scores, power="exp", base="new", first="-inf", stops=(128,), result="acc / l"):
    parts = {"base": base, "first": first, "stops": stops, "result": result}
    return kernel_from(TEMPLATE.format(scores=SCORES[scores], power=POWERS[power], **parts))


def arguments(c, size=1.0, least_seen=1, dtype=rd.bfloat16):
    """Its scores are exact. They rise from key to key, and each row sees some more of them than the last."""
    rising = (np.arange(256)[:, None] // 40 + 1) * size
    k = (small(256, 64).astype(np.float32) * rising).astype(dtype)
    seen = np.maximum(np.arange(64, dtype=np.int32) * 5 - 20, least_seen)
    results = blank(64, 64), blank(64, 1), blank(64, 1)
    return [small(64, 64, dtype=dtype), k, normal(256, 64, dtype=dtype), seen, *results, c]


def check(device, kernel, given, schedule=ONE_ROLE):
    """What the plain loop leaves finite is close to that, and its maxima are the very same."""
    want = copies(given)
    kernel.reference(*want)
    device.run(kernel, *given, schedule=schedule)
    (out, top, total), (true_out, true_top, true_total) = given[4:7], want[4:7]
    is_finite = np.isfinite(true_total[:, 0])
    np.testing.assert_allclose(top[is_finite], true_top[is_finite], rtol=3e-7)
    np.testing.assert_allclose(total[is_finite], true_total[is_finite], rtol=2e-4)
    is_finite = np.isfinite(true_out).all(axis=1)
    largest = np.abs(true_out[is_finite]).max(axis=1, keepdims=True, initial=0)
    assert (np.abs(out[is_finite] - true_out[is_finite]) <= 0.02 * largest).all()
    return is_finite


@pytest.mark.sampled(3)
@pytest.mark.parametrize("scores", ["masked", "filled", "filled fully", "masked first", "filled a little", "biased"])
def test_a_mask_hides_scores_under_a_scale_of_either_sign_or_zero(device, scores):
    kernel = softmax(scores)
    for c in 0.1, -0.1, 0.0, -0.0, 1e-42:
        assert check(device, kernel, arguments(c)).all()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("first", ["-inf", "-1e30"])
def test_a_row_that_is_wholly_filled_with_a_low_number_stays_finite(device, first):
    for c in 0.3, -0.3, 1e-12:
        assert check(device, softmax("filled", first=first), arguments(c, least_seen=0)).all()


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("scores", "power"), [("scaled", "exp"), ("masked", "exp2"), ("masked", "by hand")])
def test_huge_scores_stay_finite(device, scores, power):
    for size in 2.0**6, 2.0**20, 2.0**26, 2.0**60, 2.0**110:
        assert check(device, softmax(scores, power), arguments(0.3, size)).all()


@pytest.mark.sampled(3)
def test_huge_values_stay_finite(device):
    given = arguments(0.02)
    given[2][:] = 2.0**120
    assert check(device, softmax("masked"), given).all()


@pytest.mark.sampled(3)
def test_weights_of_float16_neither_overflow_nor_vanish(device):
    kernel = softmax("masked", "exp2", GUARDED, stops=(128, 256))
    for c in 0.05, 1.0, 2.0**19:
        check(device, kernel, arguments(c, least_seen=0, dtype=rd.float16))
    assert kernel.compile(*arguments(1.0, dtype=rd.float16), schedule=ONE_ROLE).schedule["rebase"]


@pytest.mark.sampled(3)
def test_another_role_may_scale_the_scores(device):
    schedule = {"roles": {"math": 1, "ahead": 1}}
    assert check(device, softmax("filled"), arguments(-0.3, least_seen=0), schedule).all()


def test_a_schedule_can_keep_the_true_maximum():
    kernel, given, schedule = softmax("scaled"), arguments(0.1), {**ONE_ROLE, "rebase": False}
    want = copies(given)
    kernel.reference(*want)
    kernel(*given, schedule=schedule)
    assert error(given[4], want[4]) < 1e-4
    assert not kernel.compile(*given, schedule=schedule).schedule["rebase"]


@pytest.mark.sampled(12)
@pytest.mark.parametrize("seed", range(45))
def test_any_spelling_is_folded_and_gives_what_the_plain_loop_gives(seed):
    chance = random.Random(seed)
    kernel = softmax(
        list(SCORES)[seed % len(SCORES)],
        chance.choice(list(POWERS)),
        chance.choice(["new", GUARDED, "rd.maximum(new, -1e30)"]),
        chance.choice(["-inf", "-1e30", "0.5"]),
        chance.choice([(128,), (256, 128)]),
        chance.choice(RESULTS),
    )
    for c in 0.1, -0.25, 0.0:
        given = arguments(c, chance.choice([1, 1, 2.0**30]), least_seen=chance.choice([0, 1]))
        check(Simulator(), kernel, given)
    plan = kernel.compile(*given, schedule=ONE_ROLE)
    assert plan.schedule["rebase"]
    assert "= exp@" not in "".join(line for line in plan.ir("economise").splitlines() if "[64, 64]" in line)


@pytest.mark.parametrize("scores", ["masked", "filled", "two scales", "negated"])
def test_no_tile_of_scores_is_scaled_or_has_its_maximum_subtracted(scores):
    text = softmax(scores).compile(*arguments(1.0), schedule=ONE_ROLE).ir("economise")
    on_tiles = [line.split(" = ")[1] for line in text.splitlines() if "float32[64, 64] accumulator = " in line]
    in_loop = on_tiles[: next(index for index, op in enumerate(on_tiles) if op.startswith("exp2"))]
    assert not [op for op in in_loop if op.startswith(("mul", "div", "sub", "neg"))]


@pytest.mark.long
def test_each_score_takes_one_multiply_add():
    plan = softmax("scaled").compile(*arguments(1.0), schedule=ONE_ROLE)
    counts = opcodes(sass(plan))
    assert counts["FFMA"] / counts["MUFU"] == pytest.approx(1, abs=0.1)


@rd.kernel
def by_columns(q, k, v, out, lse, c):
    """The transpose of attention, with vectors of one axis, a step that may be skipped, and a log-sum-exp."""
    m, total, acc = rd.full(64, -inf), rd.zeros(64), rd.zeros((64, 64))
    for n in range(0, k.shape[0], 64):
        if n != 64:
            s = k[rd.span(n, 64), :] @ q[:, :].T * c
            new = rd.where(s.max(axis=0) > m, s.max(axis=0), m)
            p, shrink = rd.exp(s - new), rd.exp(m - new)
            total = shrink * total + p.sum(axis=0)
            acc = shrink * acc + v[rd.span(n, 64), :].T @ p.astype(rd.bfloat16)
            m = new
    out[:, :], lse[:] = acc / total, m + rd.log(total)


@pytest.mark.sampled(3)
def test_a_softmax_down_the_columns(device):
    q, k, v, *_ = arguments(0)
    schedule = {"roles": {"math": 1}, "transposed": [0, 1]}
    plan = device.check(by_columns, q, k, v, blank(64, 64), blank(64), -0.1, tolerance=1e-2, schedule=schedule)
    assert plan.schedule["rebase"]
    assert "skip_ones=True %acc" in plan.ir("economise").partition("yield")[0]


@rd.kernel
def shows_its_weights(q, k, v, out, weights):
    m, acc = rd.full((64, 1), -inf), rd.zeros((64, 64))
    for n in range(0, k.shape[0], 64):
        s = q[:, :] @ k[rd.span(n, 64), :].T * 0.1
        new = rd.maximum(m, s.max(axis=1, keepdims=True))
        p = rd.exp(s - new)
        weights[:, rd.span(n, 64)] = p
        acc, m = acc * rd.exp(m - new) + p.astype(rd.bfloat16) @ v[rd.span(n, 64), :], new
    out[:, :] = acc


def test_weights_that_the_loop_also_stores_are_taken_from_the_true_maximum():
    q, k, v, *_ = arguments(0)
    plan = Simulator().check(shows_its_weights, q, k, v, blank(64, 64), blank(64, 256), tolerance=1e-2)
    assert not plan.schedule["rebase"]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("exponent", ["s * c - top * c + 8", "-(top * c - s * c)", "s * c + -(top * c)"])
def test_no_multiplication_is_fused_with_the_subtraction_of_a_maximum(device, exponent):
    lines = [
        "def f(x, out, c):",
        "s = x[:, :]",
        "top = s.max(axis=1, keepdims=True)",
        f"out[:, :] = rd.exp2({exponent})",
    ]
    x = normal(8, 64, dtype=rd.float32) * np.float32(1e30)
    device.check(kernel_from("\n    ".join(lines)), x, blank(8, 64), 0.3, tolerance=1e-6)


@rd.kernel
def two_passes(x, out, a, b):
    """It scales its scores twice, and the second time they must not exceed the first time's maximum."""
    m = rd.full((8, 1), -inf)
    for n in range(0, x.shape[1], 2048):
        m = rd.maximum(m, (x[:, rd.span(n, 2048)] * a / b).max(axis=1, keepdims=True))
    for n in range(0, x.shape[1], 2048):
        out[:, rd.span(n, 2048)] = rd.exp(x[:, rd.span(n, 2048)] * a / b - m)


@pytest.mark.sampled(3)
def test_a_maximum_from_another_loop_gives_a_weight_of_one(device):
    x, out = normal(8, 4096, dtype=rd.float32) * np.float32(1e20), blank(8, 4096)
    device.run(two_passes, x, out, 0.3, -0.7)
    assert (out.max(axis=1) == 1).all()


@rd.kernel
def divided(a, b, divisors, out):
    out[:, :] = a[:, :] @ b[:, :] / divisors[:][:, None]


@pytest.mark.sampled(3)
def test_division_by_a_row_takes_divisors_whose_reciprocals_are_out_of_range(device):
    sizes = np.resize([3, -7, 3e38, -2e38, 1e-39, -1e-44, inf, 0], 64).astype(np.float32)
    a = (np.eye(64) * np.where(abs(sizes) < 1, 2.0**-100, np.where(abs(sizes) > 9, 2.0**100, 1))).astype(rd.bfloat16)
    b, out = small(64, 64), blank(64, 64)
    device.run(divided, a, b, sizes, out)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(out, a.astype(np.float32) @ b.astype(np.float32) / sizes[:, None], rtol=1e-6)
    assert "float32[64, 64] accumulator = div" not in divided.compile(a, b, sizes, out).ir()


@rd.kernel
def plain_softmax(x, scales, out, *, axis, scale):
    tile = x[...].astype(rd.float32)
    s = tile * (scales[0] if scale == "loaded" else scales[:].min())
    s = rd.where(tile != 2, s, -inf)
    out[...] = rd.exp(s - s.max(axis=axis, keepdims=axis is not None))


@pytest.mark.long
@pytest.mark.parametrize("scale", ["loaded", "reduced"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((8192,), None), ((8000,), 0), ((3, 5000), 1), ((96, 100), None), ((1000, 12), 0)]
)
def test_a_softmax_without_products_in_any_layout(device, shape, axis, scale):
    for c in 0.7, -0.7, 0.0, -3e20:
        arguments = small(*shape, most=9), np.full(2, c, np.float32), blank(*shape)
        device.check(plain_softmax, *arguments, axis=axis, scale=scale, tolerance=1e-5)
