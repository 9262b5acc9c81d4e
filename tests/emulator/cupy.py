"""As much of CuPy as Raddle uses, on the emulated GPUs' memory."""

import ctypes
import mmap
from types import SimpleNamespace

import numpy as np

from raddle.ir.types import round_up

GUARD = 1 << 20
current = SimpleNamespace(gpu=lambda: 100, stream=SimpleNamespace(ptr=0, is_capturing=lambda: False))


def alloc(size, fill=0xFF):
    """Bytes that are NaN in every type. An access past their end, or a page before their start, is a fault."""
    room = round_up(size, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD, mmap.MAP_PRIVATE), np.uint8)
    for guard in pages[:GUARD], pages[-GUARD:]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), GUARD, 0) == 0
    if fill is not None:
        pages[GUARD:-GUARD] = fill
    return np.frombuffer(pages.base, np.uint8, size, GUARD + room - round_up(size, 16))


class ndarray:
    def __init__(self, shape, dtype, memory, strides, offset=0, gpu=None):
        self.host = np.ndarray(shape, dtype, memory, offset, strides)
        self.shape, self.dtype, self.strides = self.host.shape, self.host.dtype, self.host.strides
        self.data = SimpleNamespace(ptr=self.host.ctypes.data if self.host.size else 0)
        self.device = SimpleNamespace(id=gpu or current.gpu())

    def get(self):
        return self.host.copy("K")

    def tolist(self):
        return self.host.tolist()


cuda = SimpleNamespace(alloc=alloc, get_current_stream=lambda gpu=None: current.stream)
