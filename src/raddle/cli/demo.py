"""Compiles attention, shows the plan, runs it and checks the result."""

import time

import numpy as np
from rich.console import Console

from raddle import ops
from raddle.ir.types import Data, bfloat16
from raddle.targets.nvidia.runtime.copies import Copies
from raddle.targets.nvidia.runtime.device import hopper
from raddle.view.tables import explanation

_SHAPE = (1, 1000, 2, 128)
_TOLERANCE = 5e-3  # rounding to bfloat16 alone gives about 2e-3


def _exact(q: Data, k: Data, v: Data) -> Data:
    q, k, v = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v))
    weights = np.tril(np.exp(q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5))
    out: Data = weights @ v / weights.sum(axis=-1, keepdims=True)
    return out.swapaxes(1, 2)


def demo(console: Console) -> bool:
    """Whether the result is right."""
    q, k, v = np.random.default_rng(0).standard_normal((3, *_SHAPE)).astype(bfloat16)
    started = time.perf_counter()
    plan = ops.attention.plan(q, k, v, causal=True)
    report = plan.report()
    console.print(
        f"Compiled causal attention to {len(plan.binary):,} bytes in {time.perf_counter() - started:.1f} s.\n"
    )
    console.print(*explanation(report))
    copies, gpu = Copies([q, k, v, np.full_like(q, np.nan), None, _SHAPE[-1] ** -0.5]), hopper()
    with copies.on(gpu):
        out = plan._run_on_copies(copies, gpu)[0][3]
    where = f"on {gpu.name}" if gpu else "in the simulator, for want of a Hopper GPU"
    exact = _exact(q, k, v)
    error_size = float(np.linalg.norm(out.astype(np.float64) - exact) / np.linalg.norm(exact))
    right = error_size < _TOLERANCE
    console.print(
        f"Ran {_SHAPE} {where}. Relative error against float64: {error_size:.1e}. {'Right' if right else 'WRONG'}."
    )
    return right
