"""Attention is right, and about as fast, in the other ways that people write it."""

import functools
import textwrap
import warnings

import numpy as np
import pytest
from support import blank, error, kernel_from, normal

import raddle as rd

LOOP = """
def f(q, k, v, tokens, out, scale):
    inf, dt, (B, L, _), BM, BN, DV = float("inf"), q.dtype, q.shape, {tile}, {tile}, {values}
    for b, i in rd.parallel(B, L // BM):
        rows, r = rd.span(i * BM, BM), i * BM + rd.arange(BM)[:, None]
        Q = q[b, rows, :]
        m, l, acc = rd.full(BM, -inf), rd.zeros(BM), rd.zeros({sum})
        for n in range(0, {stop}, BN):
            keys, c = rd.span(n, BN), n + rd.arange(BN)
            seen, t = {seen}, tokens[b, keys]
{loads}
{step}
            m = new
        out[b, rows, :] = {result}
"""

USUAL = """
s = rd.where(seen, Q @ K.T * scale, -inf)
new = rd.maximum(m, s.max(axis=1))
p, alpha = rd.exp(s - new[:, None]), rd.exp(m - new)
l = l * alpha + p.sum(axis=1)
acc = acc * alpha[:, None] + p.astype(dt) @ V
"""
OWN_MAXIMUM = """
s = rd.where(seen, Q @ K.T * scale, -inf)
high = s.max(axis=1)
p, new = rd.exp(s - high[:, None]), rd.maximum(m, high)
alpha, beta = rd.exp(m - new), rd.exp(high - new)
old, l = alpha * l, alpha * l + beta * p.sum(axis=1)
"""
BY_KEYS = """
s = rd.where(seen.T, K @ Q.T * scale, -inf)
new = rd.maximum(m, s.max(axis=0))
p, alpha = rd.exp(s - new), rd.exp(m - new)
l = l * alpha + p.sum(axis=0)
"""
STEPS = {
    "usual": {},
    "additive mask": {"step": USUAL.replace("seen, Q @ K.T * scale, -inf)", "seen, 0.0, -1e6) + Q @ K.T * scale")},
    "negated": {"step": USUAL.replace("s - new[:, None]", "s + (-new)[:, None]").replace("m - new", "-(new - m)")},
    "own maximum": {"step": OWN_MAXIMUM + "acc = alpha[:, None] * acc + beta[:, None] * (p.astype(dt) @ V)"},
    "own maximum, transposed": {
        "step": OWN_MAXIMUM + "acc = acc * alpha + V.T @ p.astype(dt).T * beta",
        "sum": "(DV, BM)",
        "result": "(acc / l).T",
    },
    "normalised": {
        "step": OWN_MAXIMUM + "acc = (old[:, None] * acc + beta[:, None] * (p.astype(dt) @ V)) / l[:, None]",
        "result": "acc",
    },
    "scores by keys": {"step": BY_KEYS + "acc = acc * alpha[:, None] + p.T.astype(dt) @ V"},
    "all by keys": {
        "step": BY_KEYS + "acc = acc * alpha + V.T @ p.astype(dt)",
        "sum": "(DV, BM)",
        "result": "(acc / l).T",
    },
}
LOADS = {
    "apart": "K, V = k[b, keys, :], v[b, keys, :]",
    "sliced": "K = k[b, keys, :]\nV = K[:, :DV]",
    "twice": "K, V = k[b, keys, :], k[b, keys, :DV]",
    "gathered both ways": "K = k[b, t[None, :], rd.arange(576)[:, None]].T\nV = k[b, t[:, None], rd.arange(DV)]",
    "masked twice": "V = rd.where(t[:, None] >= 0, k[b, t, :DV], 0)\nK = rd.where(t[:, None] >= 0, k[b, t, :], 0)",
}
CAUSAL = {"tile": 128, "values": 128, "stop": "(i + 1) * BM", "seen": "r >= c"}
LATENT = {"tile": 64, "values": 512, "stop": "tokens.shape[1]", "seen": "c[None, :] < tokens.shape[1]"}

each_draft = pytest.mark.parametrize(
    ("step", "loads"),
    [
        ("additive mask", "apart"),
        ("negated", "apart"),
        ("own maximum", "apart"),
        ("normalised", "apart"),
        ("scores by keys", "apart"),
        ("usual", "gathered both ways"),
        ("usual", "masked twice"),
        ("all by keys", "twice"),
        ("own maximum, transposed", "sliced"),
    ],
)


@functools.cache
def draft(step, loads):
    """Causal attention if the values are apart from the keys, and otherwise latent attention."""
    parts = {"step": USUAL, "loads": LOADS[loads], "sum": "(BM, DV)", "result": "acc / l[:, None]", **STEPS[step]}
    for name in "step", "loads":
        parts[name] = textwrap.indent(parts[name], " " * 12)
    return kernel_from(LOOP.format(**parts, **(CAUSAL if loads == "apart" else LATENT)))


def shapes(loads, batch, length):
    """Those of q, k, v, the tokens and the output."""
    queries, width, values = (length, 128, 128) if loads == "apart" else (length // 4, 576, 512)
    rows = [(queries, width), (length, width), (length, values), (length,), (queries, values)]
    return [(batch, *shape) for shape in rows]


def real_plan(step, loads):
    types = rd.bfloat16, rd.bfloat16, rd.bfloat16, rd.int32, rd.bfloat16
    sizes = (64, 4096) if loads == "apart" else (132, 1024)
    return draft(step, loads).compile(*map(rd.spec, shapes(loads, *sizes), types), 0.1)


@each_draft
@pytest.mark.sampled(17)
def test_it_gives_what_the_formula_gives(device, step, loads):
    *inputs, _, out_shape = shapes(loads, 1, 256)
    q, k, v = (normal(*shape, seed=seed) for seed, shape in enumerate(inputs))
    out, tokens = blank(*out_shape), np.random.default_rng(0).permutation(256).astype(np.int32)[None]
    device.run(draft(step, loads), q, k, v, tokens, out, 0.1)

    q, k, v = (x[0].astype(np.float64) for x in (q, k, v))
    weights = np.exp(q @ k.T * 0.1)
    weights, v = (np.tril(weights), v) if loads == "apart" else (weights, k[:, :512])
    assert error(out[0], weights @ v / weights.sum(axis=1, keepdims=True)) < 4e-3


@each_draft
@pytest.mark.long
def test_it_builds_cleanly_and_is_modelled_near_the_usual_draft(step, loads):
    with warnings.catch_warnings(action="error", category=rd.PerformanceWarning):
        plan = real_plan(step, loads)
        report = plan.report()
    assert report["spilled_bytes"] == 0 and "(C75" not in plan.log
    assert plan.schedule["rebase"]
    usual = real_plan("usual", "apart" if loads == "apart" else "sliced").report()
    assert report["modelled_seconds"] < (1.15 if step == "normalised" else 1.05) * usual["modelled_seconds"]


@pytest.mark.long
@pytest.mark.parametrize("rebase", [None, False])
def test_a_factor_moves_to_the_weights_unless_the_schedule_forbids_it(rebase):
    kernel, specs = draft("own maximum", "apart"), [rd.spec(shape, rd.bfloat16) for shape in shapes("apart", 1, 256)]
    plan = kernel.compile(*specs, 0.1, schedule={"rebase": rebase})
    assert (plan.ir("scale_weights") == plan.ir("expand")) == (rebase is False)
    assert kernel.compile(*specs, 0.1, schedule=plan.schedule).ir() == plan.ir()


@pytest.mark.long
def test_scores_of_eight_bits_get_no_role_that_would_make_the_softmax_spill():
    parts = {"step": USUAL.replace("dt) @ V", "rd.bfloat16) @ V.astype(rd.bfloat16)"), "loads": LOADS["apart"]}
    parts = {name: textwrap.indent(text, " " * 12) for name, text in parts.items()}
    kernel = kernel_from(LOOP.format(**parts, **CAUSAL, sum="(BM, DV)", result="acc / l[:, None]"))
    types = *[rd.float8_e4m3] * 3, rd.int32, rd.bfloat16
    assert kernel.compile(*map(rd.spec, shapes("apart", 64, 4096), types), 0.1).report()["spilled_bytes"] == 0


@rd.kernel
def backward(q, k, v, d_out, lse, delta, dq, dk, dv, scale, *, BM=64, BN=128):
    """The gradients of causal attention, in the order of the second FlashAttention paper."""
    B, L, D = q.shape
    for b, j in rd.parallel(B, L // BN):
        keys = rd.span(j * BN, BN)
        K, V = k[b, keys, :], v[b, keys, :]
        dK, dV = rd.zeros((BN, D)), rd.zeros((BN, D))
        for i in range(j * BN, L, BM):
            rows = rd.span(i, BM)
            Q, dO = q[b, rows, :], d_out[b, rows, :]
            s = rd.where(i + rd.arange(BM)[:, None] >= j * BN + rd.arange(BN), Q @ K.T * scale, -np.inf)
            p = rd.exp(s - lse[b, rows][:, None])
            dV += p.astype(q.dtype).T @ dO
            ds = (p * (dO @ V.T - delta[b, rows][:, None]) * scale).astype(q.dtype)
            rd.atomic_add(dq, (b, rows, slice(None)), ds @ K)
            dK += ds.T @ Q
        dk[b, keys, :], dv[b, keys, :] = dK, dV


@pytest.mark.long
def test_a_backward_pass_gives_what_the_formula_gives(device):
    inputs = [normal(1, 256, 128, seed=seed) for seed in range(4)]
    q, k, v, d_out = (x[0].astype(np.float64) for x in inputs)
    weights = np.tril(np.exp(q @ k.T * 0.1))
    p = weights / weights.sum(axis=1, keepdims=True)
    lse, delta = np.log(weights.sum(axis=1)), (p @ v * d_out).sum(axis=1)
    ds = p * (d_out @ v.T - delta[:, None]) * 0.1

    gradients = [np.zeros((1, 256, 128), dtype) for dtype in (rd.float32, rd.bfloat16, rd.bfloat16)]
    device.run(backward, *inputs, *(x[None].astype(np.float32) for x in (lse, delta)), *gradients, 0.1)
    for got, want in zip(gradients, (ds @ k, ds.T @ q, p.T @ d_out)):
        assert error(got[0], want) < 4e-3


@pytest.mark.long
def test_a_backward_pass_keeps_the_matrix_unit_busy():
    halves, rows = rd.spec((64, 4096, 128), rd.bfloat16), rd.spec((64, 4096), rd.float32)
    sums = rd.spec((64, 4096, 128), rd.float32)
    plan = backward.compile(*[halves] * 4, rows, rows, sums, halves, halves, 0.1)
    report = plan.report()
    assert report["spilled_bytes"] == 0 and "(C75" not in plan.log
    assert "stage_turned_sums" in plan.source
    assert report["modelled_seconds"] < 1.2e-3
