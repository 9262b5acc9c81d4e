"""As much of CuPy as Raddle uses, on the emulated GPUs' memory."""

import ctypes
import mmap
from types import SimpleNamespace

import numpy as np

from raddle.ir.types import round_up

GUARD_BYTES = 1 << 20  # on each side of an allocation
ALIGNMENT = 16
PROT_NONE = 0

# The calling thread's GPU and stream. `driver` replaces `gpu` with a function that asks the current context.
current = SimpleNamespace(gpu=lambda: 100, stream=SimpleNamespace(ptr=0, is_capturing=lambda: False))


def alloc(size, fill=0xFF):
    """Allocates bytes that are NaN in every type, or with no `fill`, that take no memory until they are touched.

    An access past their end, or a page before their start, is a fault.
    """
    room = round_up(size, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD_BYTES, mmap.MAP_PRIVATE), np.uint8)
    for guard in pages[:GUARD_BYTES], pages[-GUARD_BYTES:]:
        failed = ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), GUARD_BYTES, PROT_NONE)
        assert not failed
    if fill is not None:
        pages[GUARD_BYTES:-GUARD_BYTES] = fill
    start = GUARD_BYTES + room - round_up(size, ALIGNMENT)  # so that they end where the guard begins
    return np.frombuffer(pages.base, np.uint8, size, start)


class ndarray:
    """An array in memory from `alloc`. `host` is NumPy's view of the same bytes."""

    def __init__(self, shape, dtype, memory, strides, offset=0, gpu=None):
        self.host = np.ndarray(shape, dtype, memory, offset, strides)
        self.shape = self.host.shape
        self.dtype = self.host.dtype
        self.strides = self.host.strides
        self.data = SimpleNamespace(ptr=self.host.ctypes.data if self.host.size else 0)
        self.device = SimpleNamespace(id=gpu or current.gpu())

    def get(self):
        """A copy on the host."""
        return self.host.copy("K")

    def tolist(self):
        """The elements, as nested lists."""
        return self.host.tolist()


cuda = SimpleNamespace(alloc=alloc, get_current_stream=lambda gpu=None: current.stream)
