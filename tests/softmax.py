"""Attention's plain formula, for one sequence at a time."""

import itertools

import numpy as np

import raddle as rd


def _one(q, k, v, b, rounded, causal=False, scale=None, window=(None, None), softcap=None, tables=(), **given):
    """Arrays are [length, heads, dim]. Each tensor that plain torch would make is `rounded`."""
    (Lq, H, D), (Lk, HK, _) = q.shape, k.shape

    def each(name, *shape):
        x = np.asarray(given[name], np.float64)
        x = x.reshape((1,) * (len(shape) + 1 - x.ndim) + x.shape)
        return np.broadcast_to(x[min(b, len(x) - 1)], shape)

    def heads(x, name):
        scales = np.repeat(each(name, HK), H // HK) if name in given else np.ones(H)
        return (np.repeat(x.astype(np.float64), H // x.shape[1], 1) * scales[:, None]).swapaxes(0, 1)

    q, k, v = heads(q, "q_scale"), heads(k, "k_scale"), heads(v, "v_scale")
    h, i, j = np.ix_(range(H), range(Lq), range(Lk))
    ahead, seen = j - (i + Lk - Lq), np.ones((H, Lq, Lk), bool)
    s = rounded(rounded(q * (D**-0.5 if scale is None else scale)) @ k.swapaxes(1, 2))
    if softcap:
        s = rounded(rounded(np.tanh(rounded(s / softcap))) * softcap)
    if "alibi" in given:
        s = rounded(s - each("alibi", H)[h] * abs(ahead))
    if "bias" in given:
        s = rounded(s + each("bias", *s.shape))
    if "score_mod" in given:
        s = rounded(given["score_mod"](s, b, h, i, j, *tables))
    seen &= (ahead <= (0 if causal else np.inf if window[1] is None else window[1])) & (
        -ahead <= (np.inf if window[0] is None else window[0])
    )
    if "mask" in given:
        seen &= each("mask", *s.shape) != 0
    if "mask_mod" in given:
        seen &= given["mask_mod"](b, h, i, j, *tables)
    sinks = np.broadcast_to(np.float64(given.get("sinks", -np.inf)).reshape(-1, 1, 1), (H, Lq, 1))
    s = np.concatenate([np.where(seen, s, -np.inf), sinks], 2)
    top = np.nan_to_num(s.max(2, keepdims=True), neginf=0)
    total = np.exp(s - top).sum(2, keepdims=True)
    with np.errstate(divide="ignore"):
        lse = (top + np.log(total))[..., 0]
    return rounded(rounded(np.exp(s - top)[..., :-1] / np.maximum(total, 1e-300)) @ v).swapaxes(0, 1), lse


def exact(q, k, v, causal=False, offsets=None, key_offsets=None, lengths=None, pages=None, dtype=None, **options):
    """The output and the log-sum-exp, in float64; or as plain code would get them in `dtype`."""

    def keys(x, b):
        if key_offsets is not None:
            return x[key_offsets[b] : key_offsets[b + 1]]
        length = x.shape[1] if lengths is None else lengths[b]
        x = x[b] if pages is None else x[pages[b, : rd.cdiv(length, x.shape[1])]].reshape(-1, *x.shape[2:])
        return x[:length]

    def rounded(x):
        return x if dtype is None else x.astype(dtype).astype(np.float64)

    queries = q if offsets is None else [q[start:end] for start, end in itertools.pairwise(offsets)]
    outs, lses = zip(*(_one(x, keys(k, b), keys(v, b), b, rounded, causal, **options) for b, x in enumerate(queries)))
    if offsets is None:
        return np.stack(outs), np.stack(lses)
    spare = (0, len(q) - offsets[-1])
    return np.pad(np.concatenate(outs), [spare, (0, 0), (0, 0)]), np.pad(np.concatenate(lses, 1), [(0, 0), spare])
