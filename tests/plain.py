"""Runs a kernel's text as plain Python, with numpy in place of `rd`. It shares no code with the tracer."""

import itertools
from types import SimpleNamespace

import numpy as np


class Tile(np.ndarray):
    """An array that `+=` replaces, since tiles are immutable."""

    __iadd__, __isub__, __imul__ = np.ndarray.__add__, np.ndarray.__sub__, np.ndarray.__mul__


def _tile(x):
    """A copy as a `Tile`, or numpy's scalar if it has no axes."""
    return np.array(x).view(Tile) if np.ndim(x) else np.asarray(x)[()]


class Array:
    """An array argument, whose loads are copies. Indices must be inside it."""

    def __init__(self, data):
        self.data, self.shape, self.ndim, self.dtype = data, data.shape, data.ndim, data.dtype

    def __getitem__(self, index):
        return _tile(self.data[index])

    def __setitem__(self, index, tile):
        self.data[index] = tile


def _parallel(*extents):
    """The work items, in order."""
    return itertools.product(*map(range, extents)) if len(extents) > 1 else range(*extents)


rd = SimpleNamespace(
    float32=np.dtype(np.float32),
    int32=np.dtype(np.int32),
    parallel=_parallel,
    span=lambda start, size: slice(start, start + size),
    cdiv=lambda a, b: -(-a // b),
    arange=lambda size: _tile(np.arange(size, dtype=np.int32)),
    zeros=lambda shape, dtype=np.float32: _tile(np.zeros(shape, dtype)),
    full=lambda shape, value, dtype=np.float32: _tile(np.full(shape, value, dtype)),
    where=lambda *operands: _tile(np.where(*operands)),
    maximum=lambda *operands: _tile(np.maximum(*operands)),
    print=lambda value, label=None: None,
)


def run(source, *arguments, **constants):
    """Runs the text as a fresh module, and then its function `f`."""
    scope = {"rd": rd, "__name__": "plain_kernel"}
    exec(source, scope)
    arrays = {id(x): Array(x) for x in arguments if isinstance(x, np.ndarray)}
    scope["f"](*(arrays.get(id(x), x) for x in arguments), **constants)
