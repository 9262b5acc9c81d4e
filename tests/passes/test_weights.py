"""Loops that only look like an online softmax, or that put its parts to other uses, keep their meaning."""

import random

import numpy as np
import pytest
from support import Simulator, blank, copies, error, kernel_from, normal

import raddle as rd

HEAD = """
def f(q, k, v, out, side, c):
    inf, dt = float("inf"), v.dtype
    Q, m, l, acc, other = q[:, :], rd.full((64, 1), {m}), rd.full((64, 1), {l}), {acc}, rd.zeros((64, 1))
"""
STEP = """s = Q @ k[rd.span(n, 64), :].T * c
new = rd.maximum(m, s.max(axis=1, keepdims=True))
p, shrink = rd.exp({scores} - new), {shrink}
l = {l}
acc = {acc}
{more}
m = {m}"""
PRODUCT = "p.astype(dt) @ v[rd.span(n, 64), :]"

# The first of each list is what a softmax has.
STEPS = {
    "scores": ["s", "s * 0.5", "s.T"],
    "shrink": ["rd.exp(m - new)", "rd.exp2(m - new)", "rd.exp(m - new).T", "rd.where(n == 64, 1.0, rd.exp(m - new))"],
    "l": [
        "l * shrink + p.sum(axis=1, keepdims=True)",
        "l + p.sum(axis=1, keepdims=True)",
        "l * shrink + p.sum(axis=0)[:, None]",
        "l * shrink + (p * p).sum(axis=1, keepdims=True)",
        "l * shrink + (p * abs(s)).sum(axis=1, keepdims=True)",
        "l * shrink * shrink + p.sum(axis=1, keepdims=True)",
        "l * shrink + p.sum(axis=1, keepdims=True) + 0.1",
        "l * shrink + p.max(axis=1, keepdims=True)",
    ],
    "acc": [
        f"acc * shrink + {PRODUCT}",
        f"acc + {PRODUCT}",
        f"(acc + {PRODUCT}) * shrink",
        f"acc * shrink.T + {PRODUCT}",
        f"acc * shrink * 0.5 - {PRODUCT}",
        "acc * shrink + p.T.astype(dt) @ v[rd.span(n, 64), :]",
        "acc * shrink + v[rd.span(n, 64), :] @ p.astype(dt)",
        "acc * shrink + rd.where(s > 0, p, 0).astype(dt) @ v[rd.span(n, 64), :]",
        "acc * shrink + rd.where(s > 0, p, 1).astype(dt) @ v[rd.span(n, 64), :]",
    ],
    "more": [
        "",
        "other += new",
        "other += l",
        "other = l",
        "other = shrink",
        "other += (acc / l).sum(axis=1)[:, None]",
    ],
    "m": ["new", "new + 1", "m", "rd.maximum(new, 3.0)"],
}
SHAPES = [
    "for n in range(0, 192, 64):\n{0}",
    "for n in range(0, 192, 64):\n    if n != 64:\n{1}",
    "for n in range(0, 192, 64):\n    if n != 64:\n{1}\n    else:\n        acc = acc * 0.5",
    "for n in range(0, 192, 64):\n    if n != 64:\n{1}\n    else:\n        m = m + 1",
    "for t in range(0, 256, 128):\n    for n in range(t, t + 128, 64):\n{1}",
    "for t in range(0, 256, 128):\n    for n in range(t, t + 128, 64):\n{1}\n    l = l + 1",
    "for n in range(0, 128, 64):\n{0}\nfor n in (128,):\n{0}",
    "for n in (128,):\n{0}\nfor n in range(0, 128, 64):\n{0}",
    "for n in range(0, 128, 64):\n{0}\nacc = acc / l\nfor n in range(128, 256, 64):\n{0}",
    "for n in range(0, 128, 64):\n{0}\nif c > 0:\n    n = 128\n{0}",
    "for n in range(0, 0 * k.shape[0], 64):\n{0}",
]
ENDS = ["acc / l", "acc", "acc / l.T", "acc * (1 / l) + 1 / l", "acc / (l + rd.exp(2 - m))", "acc * l", "acc.T / l"]


def indented(text, levels):
    return "\n".join("    " * levels + line for line in text.splitlines())


def draw(chance):
    """The text of a kernel whose step departs from a softmax's in at most one way."""
    parts = {name: forms[0] for name, forms in STEPS.items()}
    if chance.random() < 0.6:
        name = chance.choice(list(STEPS))
        parts[name] = chance.choice(STEPS[name][1:])
    if parts["shrink"].endswith(".T"):
        parts["l"] = "l + 1"
    step = STEP.format(**parts)
    loops = chance.choice(SHAPES).format(indented(step, 1), indented(step, 2))
    first = {"m": chance.choice(["-9.0", "1.0"]), "l": chance.choice(["1.0", "0.5"])}
    head = HEAD.format(**first, acc=chance.choice(["rd.zeros((64, 64))", "q[:, :].astype(rd.float32)"]))
    return head + indented(f"{loops}\nout[:, :], side[:, :] = {chance.choice(ENDS)}, m + rd.log(l) + other\n", 1)


@pytest.mark.sampled(25)
@pytest.mark.parametrize("seed", range(150))
def test_a_loop_that_is_nearly_a_softmax_keeps_its_meaning(seed):
    source = draw(random.Random(seed))
    kernel = kernel_from(source)
    got = [normal(64, 64), *normal(2, 256, 64), blank(64, 64), blank(64, 1), 0.2]
    want = copies(got)
    kernel.reference(*want)
    kernel.compile(*got, schedule={"roles": {"math": 1}, "transpose": False, "overlap": False}).simulate(*got)
    assert np.isfinite(want[3]).all(), source
    assert max(error(got[3], want[3]), error(got[4], want[4])) < 0.01, source


def results(given, end="acc / l", changes=()):
    """What a softmax leaves in `out` when compiled, and as a plain loop. Each change replaces some text of its step."""
    step = STEP.format(**{name: forms[0] for name, forms in STEPS.items()})
    for old, new in changes:
        step = step.replace(old, new)
    head = HEAD.format(m="-inf", l="0.0", acc="rd.zeros((64, 64))")
    kernel = kernel_from(head + indented(f"{SHAPES[0].format(indented(step, 1))}\nout[:, :] = {end}\n", 1))
    got = [*given, blank(64, 64), blank(64, 1), 1.0]
    want = copies(got)
    kernel.reference(*want)
    kernel.compile(*got, schedule={"roles": {"math": 1}, "transpose": False, "overlap": False}).simulate(*got)
    return got[3], want[3]


@pytest.mark.parametrize(
    ("maximum", "dtype", "is_nan"),
    [
        ("rd.maximum(m, HIGH)", rd.bfloat16, True),
        ("rd.where(m > HIGH, m, HIGH)", rd.float16, True),
        ("rd.where(m < HIGH, HIGH, m)", rd.bfloat16, False),
    ],
)
def test_a_nan_that_only_the_maximum_sees_reaches_the_result_if_that_passes_it_on(maximum, dtype, is_nan):
    q, k, v = normal(64, 64, dtype=dtype), *normal(2, 256, 64, dtype=dtype)
    k[70] = np.nan
    changes = [
        ("rd.maximum(m, s.max(axis=1, keepdims=True))", maximum.replace("HIGH", "s.max(axis=1, keepdims=True)")),
        ("rd.exp(s - new)", "rd.where(rd.arange(64) != 6, rd.exp(s - new), 0.0)"),
    ]
    got, want = results([q, k, v], changes=changes)
    assert (np.isnan(want) == is_nan).all() and (np.isnan(got) == is_nan).all()


@pytest.mark.parametrize("end", ["acc.astype(dt).astype(rd.float32)", "acc.astype(dt) @ q[:, :]"])
def test_a_sum_that_is_rounded_after_the_loop_is_rounded_at_its_true_size(end):
    got, _ = results([np.eye(64, dtype=rd.bfloat16), *normal(2, 256, 64)], end)
    np.testing.assert_array_equal(got, got.astype(rd.bfloat16).astype(np.float32))


def test_weights_above_1_stay_finite_in_float16_if_the_maximum_is_along_the_other_axis():
    k = np.zeros((256, 64), rd.float16)
    k[64:128], k[65, 0] = 5, 12
    given = [np.eye(64, dtype=rd.float16), k, normal(256, 64, dtype=rd.float16)]
    got, want = results(given, changes=[("s.max(axis=1, keepdims=True)", "s.max(axis=0)[:, None]")])
    assert error(got, want) < 0.01


@pytest.mark.parametrize(
    ("changes", "end"),
    [
        ([("m = new", "m, acc, l = new, rd.where(n == 64, 0.0, acc), rd.where(n == 64, 0.0, l)")], "acc / l"),
        ([("m = new", "m, acc = new, rd.where(n == 128, 0.0, acc)")], "acc"),
        ([("= l * shrink +", "="), ("= acc * shrink +", "=")], "acc / l"),
    ],
)
@pytest.mark.sampled(2)
def test_a_maximum_that_is_nan_outlasts_sums_that_start_afresh(changes, end):
    q, k, v = normal(64, 64), *normal(2, 256, 64)
    k[3] = np.nan
    got, want = results([q, k, v], end, changes)
    np.testing.assert_array_equal(got, want)


def test_a_loop_of_no_steps_leaves_its_sum_as_it_was_whatever_the_maximum():
    step = STEP.format(**{name: forms[0] for name, forms in STEPS.items()})
    head = HEAD.format(m="c", l="0.0", acc="q[:, :].astype(rd.float32)")
    kernel = kernel_from(head + indented(f"{SHAPES[-1].format(indented(step, 1))}\nout[:, :] = acc\n", 1))
    given = normal(64, 64), *normal(2, 256, 64), blank(64, 64), blank(64, 1), np.nan
    assert Simulator().check(kernel, *given).schedule["rebase"]
