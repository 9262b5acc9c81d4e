"""How compile time and memory grow with a kernel's size. It needs no GPU.

    python benchmarks/scaling.py [kernel ...]

Each line is from a process of its own, with no cache. Seconds are its CPU time, and megabytes are what its peak memory
had grown by at the end of that step. NVRTC builds a kernel again, in other ways, for as long as registers spill.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings
from math import inf

import raddle as rd

TILE = 64
PATIENCE = 600  # seconds for each line


def start():
    return rd.full((TILE, 1), -inf), rd.zeros((TILE, 1)), rd.zeros((TILE, TILE))


def step(state, queries, x, head, at, last=None):
    """One tile of keys, for an online softmax."""
    (top, total, acc), keys = state, rd.span(at, TILE)
    s = queries @ x[head + 1, keys, :].T * 0.125
    if last is not None:
        s = rd.where(at + rd.arange(TILE) <= last + rd.arange(TILE)[:, None], s, -inf)
    new = rd.maximum(top, s.max(axis=1, keepdims=True))
    p, shrink = rd.exp2(s - new), rd.exp2(top - new)
    acc = acc * shrink + p.astype(x.dtype) @ x[head + 2, keys, :]
    return new, total * shrink + p.sum(axis=1, keepdims=True), acc


@rd.kernel
def attentions(x, out, *, n):
    """Causal attention, for n heads in turn."""
    for i in rd.parallel(rd.cdiv(x.shape[1], TILE)):
        first = i * TILE
        for head in tuple(range(n)):
            queries, state = x[head, rd.span(first, TILE), :], start()
            for at in range(0, first, TILE):
                state = step(state, queries, x, head, at)
            for at in range(first, min(first + TILE, x.shape[1]), TILE):
                state = step(state, queries, x, head, at, first)
            out[head, rd.span(first, TILE), :] = state[2] / state[1]


@rd.kernel
def unrolled(x, out, *, n):
    """Attention with n tiles of keys in each step, which are all scheduled together."""
    for i in rd.parallel(rd.cdiv(x.shape[1], TILE)):
        queries, state = x[0, rd.span(i * TILE, TILE), :], start()
        for at in range(0, x.shape[1], n * TILE):
            for j in tuple(range(n)):
                state = step(state, queries, x, 0, at + j * TILE, i * TILE)
        out[0, rd.span(i * TILE, TILE), :] = state[2] / state[1]


@rd.kernel
def chain(x, out, *, n):
    """Elementwise ops between a loop's two products."""
    queries, acc = x[0, :64, :], rd.zeros((64, TILE))
    for at in range(0, x.shape[1], 64):
        s = queries @ x[1, rd.span(at, 64), :].T
        for j in tuple(range(n)):
            s = abs(s - j)
        acc += s.astype(x.dtype) @ x[2, rd.span(at, 64), :]
    out[0, :64, :] = acc


@rd.kernel
def products(x, out, *, n):
    y = x[0, :64, :]
    for j in tuple(range(n)):
        y = (y @ x[j + 1, :TILE, :]).astype(x.dtype)
    out[0, :64, :] = y


@rd.kernel
def loops(x, out, *, n):
    acc = rd.zeros((64, TILE))
    for j in tuple(range(n)):
        for at in range(0, x.shape[1], TILE):
            acc += x[j, rd.span(at, 64), :] @ x[j + 1, rd.span(at, TILE), :]
    out[0, :64, :] = acc


@rd.kernel
def copies(x, out, *, n):
    for j in tuple(range(n)):
        out[j, :8, :] = x[j, :8, :]


SIZES = {  # values of n for about as many ops as the shipped attention has, and for ten times that
    "attention": [1],
    "attentions": [2, 24],
    "unrolled": [4, 47],
    "chain": [60, 654],
    "products": [43, 440],
    "loops": [26, 264],
    "copies": [66, 660],
}


def usage():
    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def compiled(name, n):
    if name == "attention":
        return rd.ops.attention.plan(*[rd.spec((4, 4096, 16, 128), rd.bfloat16)] * 3, causal=True)
    return globals()[name].compile(*(rd.spec((1024, 4096, TILE), rd.bfloat16) for _ in range(2)), n=n)


def measure(name, n):
    warnings.simplefilter("ignore", rd.PerformanceWarning)
    before, plan, planned = usage(), compiled(name, n), usage()
    ops = sum(1 for _ in plan._traced.body.walk())
    print(f"{name:12}{n:5}{ops:7}{planned[0] - before[0]:10.2f}{planned[1] - before[1]:6.0f}", end="", flush=True)
    assert plan.binary
    built, builds = usage(), len(os.listdir(os.environ["RADDLE_CACHE"]))
    print(f"{built[0] - planned[0]:10.2f}{built[1] - before[1]:6.0f}{builds:8}", flush=True)


if __name__ == "__main__":
    print(f"{'kernel':12}{'n':>5}{'ops':>7}{'Raddle s':>10}{'MB':>6}{'NVRTC s':>10}{'MB':>6}{'builds':>8}", flush=True)
    for name, n in [(x, n) for x in sys.argv[1:] or SIZES for n in SIZES[x]]:
        with tempfile.TemporaryDirectory() as os.environ["RADDLE_CACHE"]:
            (process := multiprocessing.Process(target=measure, args=(name, n))).start()
            process.join(PATIENCE)
            if process.is_alive():
                process.kill()
                print(f"   stopped after {PATIENCE} s", flush=True)
