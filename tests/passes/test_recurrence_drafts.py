"""Chunked recurrences in other spellings than those of examples/plain_loops: each is right, and builds cleanly."""

import warnings
from math import inf

import numpy as np
import pytest
from support import blank, error, kernel_from, small

import raddle as rd

bf16, C = rd.bfloat16, 64


def chunk(t, b, h, q, k, v, g, beta):
    """The tiles of one chunk. The gates are summed, and beta is a column."""
    r = rd.span(t, C)
    return r, q[b, r, h, :], k[b, r, h, :], v[b, r, h, :], g[b, r, h].cumsum(), beta[b, r, h][:, None]


def causal(x, otherwise=0.0):
    return rd.where(rd.arange(C)[:, None] >= rd.arange(C), x, otherwise)


@rd.kernel
def w_and_u(q, k, v, g, beta, first, out, last, scale):
    """The gated delta rule, with the W and U of FLA's kernels."""
    for b, h in rd.parallel(q.shape[0], q.shape[2]):
        S = first[b, h, :, :]
        for t in range(0, q.shape[1], C):
            r, Q, K, V, G, bt = chunk(t, b, h, q, k, v, g, beta)
            decay, e = rd.exp(causal(G[:, None] - G, -inf)), rd.exp(G)[:, None]
            T = rd.inverse_lower(K @ K.T * decay * bt).astype(bf16)
            W, U = T @ (K * bt * e).astype(bf16), T @ (V * bt).astype(bf16)
            new = U - W.astype(bf16) @ S.astype(bf16)
            out[b, r, h, :] = (Q @ S.astype(bf16) * e + (Q @ K.T * decay).astype(bf16) @ new.astype(bf16)) * scale
            S = S * rd.exp(G[-1]) + K.T @ (new * rd.exp(G[-1] - G)[:, None]).astype(bf16)
        last[b, h, :, :] = S


@rd.kernel
def scaled_operands(q, k, v, g, beta, first, out, last, scale):
    """The same, with every factor on an operand."""
    for b, h in rd.parallel(q.shape[0], q.shape[2]):
        S = first[b, h, :, :]
        for t in range(0, q.shape[1], C):
            r, Q, K, V, G, bt = chunk(t, b, h, q, k, v, g, beta)
            Q, kb, e = (Q * scale).astype(bf16), K * bt, rd.exp(G)[:, None]
            decay = causal(rd.exp(G[:, None] - G))
            T = rd.inverse_lower(kb.astype(bf16) @ K.T * decay).astype(bf16)
            U, W = T @ (V * bt).astype(bf16), T @ (kb * e).astype(bf16)
            scores = Q @ K.T * decay
            new = (U - W.astype(bf16) @ S.astype(bf16)).astype(bf16)
            out[b, r, h, :] = (Q * e).astype(bf16) @ S.astype(bf16) + scores.astype(bf16) @ new
            S = S * rd.exp(G[-1]) + (K * rd.exp(G[-1] - G)[:, None]).astype(bf16).T @ new
        last[b, h, :, :] = S


@rd.kernel
def scaled_terms(q, k, v, g, beta, first, out, last, scale):
    """The same, with W and U rounded, and each term of the output scaled."""
    for b, h in rd.parallel(q.shape[0], q.shape[2]):
        S = first[b, h, :, :]
        for t in range(0, q.shape[1], C):
            r, Q, K, V, G, bt = chunk(t, b, h, q, k, v, g, beta)
            decay, e = causal(rd.exp(G[:, None] - G)), rd.exp(G)[:, None]
            T = rd.inverse_lower(K @ K.T * decay * bt).astype(bf16)
            U, W = (T @ (V * bt).astype(bf16)).astype(bf16), (T @ (K * (bt * e)).astype(bf16)).astype(bf16)
            new, scores = U - W @ S.astype(bf16), (Q @ K.T * decay).astype(bf16)
            out[b, r, h, :] = Q @ S.astype(bf16) * e * scale + scores @ new.astype(bf16) * scale
            S = S * rd.exp(G[-1]) + K.T @ (new * rd.exp(G[-1] - G)[:, None]).astype(bf16)
        last[b, h, :, :] = S


@rd.kernel
def ungated(q, k, v, g, beta, first, out, last, scale):
    """DeltaNet."""
    for b, h in rd.parallel(q.shape[0], q.shape[2]):
        S = first[b, h, :, :]
        for t in range(0, q.shape[1], C):
            r, Q, K, V, _, bt = chunk(t, b, h, q, k, v, g, beta)
            kb, vb = (K * bt).astype(bf16), (V * bt).astype(bf16)
            T = rd.inverse_lower(kb @ K.T).astype(bf16)
            W, U = T @ kb, T @ vb
            new = (U - W.astype(bf16) @ S.astype(bf16)).astype(bf16)
            out[b, r, h, :] = (Q @ S.astype(bf16) + causal(Q @ K.T).astype(bf16) @ new) * scale
            S += K.T @ new
        last[b, h, :, :] = S


@rd.kernel
def ratios(q, k, v, g, beta, first, out, last, scale):
    """The gated delta rule, with decays as ratios, and a row of the state for each of a value's elements."""
    for b, h in rd.parallel(q.shape[0], q.shape[2]):
        S = first[b, h, :, :].T
        for t in range(0, q.shape[1], C):
            r, Q, K, V, G, bt = chunk(t, b, h, q, k, v, g, beta)
            gamma = rd.exp(G)
            decay, e = causal(gamma[:, None] / gamma), gamma[:, None]
            T = rd.inverse_lower(bt * decay * (K @ K.T)).astype(bf16)
            U = T @ (bt * (V - e * (K @ S.astype(bf16).T))).astype(bf16)
            out[b, r, h, :] = scale * (e * (Q @ S.astype(bf16).T) + (Q @ K.T * decay).astype(bf16) @ U.astype(bf16))
            S = gamma[-1] * S + (U * (gamma[-1] / e)).astype(bf16).T @ K
        last[b, h, :, :] = S.T


@rd.kernel
def gated_linear(q, k, v, g, beta, first, out, last, scale):
    """Linear attention with one gate for each token. The state changes before the output is finished."""
    for b, h in rd.parallel(q.shape[0], q.shape[2]):
        S = first[b, h, :, :]
        for t in range(0, q.shape[1], C):
            r, Q, K, V, G, _ = chunk(t, b, h, q, k, v, g, beta)
            scores = causal(Q @ K.T * rd.exp(G[:, None] - G))
            earlier = (Q * rd.exp(G)[:, None]).astype(bf16) @ S.astype(bf16)
            S = S * rd.exp(G[-1]) + (K * rd.exp(G[-1] - G)[:, None]).astype(bf16).T @ V
            out[b, r, h, :] = (earlier + scores.astype(bf16) @ V) * scale
        last[b, h, :, :] = S


@rd.kernel
def retention(q, k, v, g, beta, first, out, last, scale):
    """RetNet. A head's first gate serves all its tokens."""
    for b, h in rd.parallel(q.shape[0], q.shape[2]):
        S, rate, i = first[b, h, :, :], g[b, 0, h], rd.arange(C)
        decay = causal(rd.exp((i[:, None] - i) * rate))
        since_start, until_end = rd.exp((i + 1) * rate)[:, None], rd.exp((C - 1 - i) * rate)[:, None]
        for t in range(0, q.shape[1], C):
            r, Q, K, V, _, _ = chunk(t, b, h, q, k, v, g, beta)
            out[b, r, h, :] = ((Q @ K.T * decay).astype(bf16) @ V + Q @ S.astype(bf16) * since_start) * scale
            S = S * rd.exp(C * rate) + K.T @ (V * until_end).astype(bf16)
        last[b, h, :, :] = S


DELTA_RULES = w_and_u, scaled_operands, scaled_terms, ungated, ratios
each_draft = pytest.mark.parametrize("kernel", [*DELTA_RULES, gated_linear, retention], ids=lambda f: f.__name__)


def arguments(kernel, batch, length, heads, make):
    depth = 256 if kernel is retention else 128
    keys, values = (batch, length, heads, depth), (batch, length, heads, 128)
    gates, state = (batch, length, heads), (batch, heads, depth, 128)
    shapes = keys, keys, values, gates, gates, state, values, state
    return [make(shape, rd.float32 if shape in (gates, state) else bf16) for shape in shapes]


def token_by_token(q, k, v, g, beta, state, erases):
    """One head's outputs and last state."""
    outputs = []
    for query, key, value, gate, strength in zip(*(x.astype(np.float64) for x in (q, k, v, g, beta))):
        state = state * np.exp(gate)
        state = state + np.outer(key, strength * (value - key @ state) if erases else value)
        outputs.append(query @ state)
    return np.array(outputs), state


@each_draft
@pytest.mark.long
def test_it_is_right(device, kernel):
    chance = np.random.default_rng(0)
    length = 192 if kernel is retention else 150  # its decay does not stop at the end of the array
    arrays = arguments(kernel, 1, length, 2, lambda shape, dtype: chance.standard_normal(shape).astype(dtype))
    q, k, v, g, beta, first, out, last = arrays
    k[...] = k / np.sqrt(k.shape[-1])
    g[...], beta[...] = chance.uniform(-0.05, 0, g.shape), chance.uniform(0, 1, g.shape)
    device.run(kernel, *arrays, 0.5)
    for h in range(2):
        gates = np.full(length, g[0, 0, h]) if kernel is retention else g[0, :, h]
        gates = np.zeros(length) if kernel is ungated else gates
        head = q[0, :, h], k[0, :, h], v[0, :, h], gates, beta[0, :, h], first[0, h]
        outputs, state = token_by_token(*head, erases=kernel in DELTA_RULES)
        assert error(out[0, :, h], 0.5 * outputs) < 1e-2 and error(last[0, h], state) < 1e-2


@each_draft
@pytest.mark.long
def test_it_builds_with_no_spill_and_no_serialised_product(kernel):
    with warnings.catch_warnings(action="error", category=rd.PerformanceWarning):
        plan = kernel.compile(*arguments(kernel, 4, 4096, 32, rd.spec), 0.5)
        assert plan.report()["spilled_bytes"] == 0 and "(C75" not in plan.log
    if kernel in DELTA_RULES:
        assert plan.schedule["roles"]["ahead"] == 1


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
def test_warnings_say_that_tiles_are_pieces_and_name_the_product_that_lacks_registers():
    schedule = {"pieces": 2, "transposed": [1, 2, 3], "roles": {"math": 1, "ahead": 1}, "registers": {"math": 232}}
    plan = retention.compile(*arguments(retention, 4, 4096, 32, rd.spec), 0.5, schedule=schedule | {"tighten": False})
    spill, serialised = plan.report()["slow_paths"]
    assert "already cut into 2 pieces" in spill
    first_line = retention.__wrapped__.__code__.co_firstlineno
    assert int(serialised.split(":")[1]) - first_line in (9, 10) and "products of the math role" in serialised


def test_a_scaled_load_is_scaled_anew_for_each_use(device):
    kernel = kernel_from(
        "def f(a, s, out):\n"
        "    for n in range(a.shape[0]):\n"
        "        A = a[n, :, :]\n"
        "        scaled = A * s[n, :][:, None]\n"
        "        out[n, :, :] = scaled.astype(a.dtype) @ A + A @ (scaled * scaled).astype(a.dtype) + scaled\n"
    )
    given = small(2, 64, 64), small(2, 64, dtype=np.float32), blank(2, 64, 64)
    plan = device.check(kernel, *given, schedule={"roles": {"math": 1}})
    assert plan.ir(after="rescale").count("= mul") == plan.ir(after="simplify").count("= mul") + 2
