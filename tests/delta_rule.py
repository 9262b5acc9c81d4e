"""Inputs for the gated delta rule, and its recurrence in float64."""

import numpy as np

import raddle as rd


def unit(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def inputs(length, dtype=rd.bfloat16, *, batch=2, heads=(1, 1, 2), dims=(64, 64), kda=False, steepest=-0.2, alike=0):
    chance = np.random.default_rng(length)
    q, k = (unit(chance.standard_normal((batch, length, n, dims[0])) + alike).astype(dtype) for n in heads[:2])
    v = chance.standard_normal((batch, length, heads[2], dims[1])).astype(dtype)
    g = np.float32(steepest * chance.uniform(1e-6, 1, (*v.shape[:3], dims[0]) if kda else v.shape[:3]))
    return [
        q,
        k,
        v,
        g,
        np.float32(chance.random(v.shape[:3])),
        np.float32(chance.standard_normal((batch, heads[2], *dims))),
    ]


def recurrence(q, k, v, g, beta, state, tiled=False):
    """The output, and the state before each token and after the last, in float64."""
    q, k, v, g, beta, state = (np.asarray(x, np.float64) for x in (q, k, v, g, beta, state))
    each = np.arange(v.shape[2])
    q, k = (x[:, :, each % x.shape[2] if tiled else each // (v.shape[2] // x.shape[2])] for x in (q, k))
    out, states = np.empty_like(v), [state]
    for t in range(v.shape[1]):
        S, key = states[-1] * np.exp(g[:, t]).reshape(*state.shape[:2], -1, 1), k[:, t, :, :, None]
        states.append(S + key * (beta[:, t, :, None] * (v[:, t] - (key * S).sum(2)))[:, :, None])
        out[:, t] = (q[:, t, :, :, None] * states[-1]).sum(2) * q.shape[3] ** -0.5
    return out, states
