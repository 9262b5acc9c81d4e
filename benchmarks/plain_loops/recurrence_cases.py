"""The inputs, right results and peers of the loops in examples/plain_loops/recurrences.py."""

from functools import partial

import torch
from loop_inputs import Case, loops

import raddle as rd


def delta(make):
    batch, length, heads = make.sizes((4, 4096, 16), (1, 128, 1))
    q, k = (make.normal(batch, length, heads, 128, spread=128**-0.5) for _ in range(2))
    gates = batch, length, 2 * heads
    inputs = q, k, make.normal(*gates, 128), make.uniform(-0.15, 0, *gates), make.uniform(0, 1, *gates)
    out, shipped = make.blank(*gates, 128), partial(rd.ops.gated_delta_rule, *inputs)
    return Case([(loops.delta, (*inputs, out, 128**-0.5), {})], lambda: [(out, shipped()[0])], lambda: shipped)


def ssd(make):
    batch, length, heads, groups = make.sizes((8, 4096, 64, 8), (1, 256, 2, 1))
    x, out = make.normal(batch, length, heads, 64), make.blank(batch, length, heads, 64)
    dt, rates = make.uniform(0.001, 0.1, batch, length, heads), make.uniform(-4, -0.1, heads)
    b, c = (make.normal(batch, length, groups, 128) for _ in range(2))
    final = make.blank(batch, heads, 128, 64, dtype=torch.float32)

    def pairs():
        """For the last head of the last sequence."""
        logs = (dt[-1, :, -1].double() * rates[-1]).cumsum(0)
        values = (x[-1, :, -1] * dt[-1, :, -1, None]).double()
        queries, keys = c[-1, :, -1].double(), b[-1, :, -1].double()
        decays = (logs[:, None] - logs).clamp(max=0).exp()
        yield out[-1, :, -1], (queries @ keys.T * decays).tril() @ values
        yield final[-1, -1], keys.T @ (values * (logs[-1] - logs).exp()[:, None])

    moved = sum(array.nbytes for array in (x, dt, b, c, out))
    return Case([(loops.ssd, (x, dt, rates, b, c, out, final), {})], pairs, lambda: make.copying(moved))


def gla(make):
    shape = make.sizes((8, 4096, 33, 128), (1, 128, 1, 128))
    q, k, v, out = (make.normal(*shape) for _ in range(4))
    g = make.uniform(-0.05, 0, *shape)

    def pairs():
        """For the last head of the last sequence."""
        logs = g[-1, :, -1].double().cumsum(0)
        scores = (q[-1, :, -1] * logs.exp()) @ (k[-1, :, -1] * (-logs).exp()).T
        yield out[-1, :, -1], scores.tril() @ v[-1, :, -1].double()

    moved = sum(array.nbytes for array in (q, k, v, g, out))
    return Case([(loops.gla, (q, k, v, g, out), {})], pairs, lambda: make.copying(moved))
