"""The CUDA driver's calls, with the limits that its manual gives, for two small GPUs. A launch runs at once."""

import ctypes
import re
import struct
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from cuda.bindings import driver

from emulator import cupy, ptx
from raddle.targets.nvidia.plan import CudaPlan
from raddle.targets.nvidia.runtime import launch, nvrtc

MULTIPROCESSORS = {100: 4, 101: 6}  # by GPU; no real one has such a number
OK = driver.CUresult.CUDA_SUCCESS


class Fault(AssertionError):
    """What a GPU would answer with an error, a hang or rubbish."""


class Contexts(threading.local):
    """A primary context has the number of its GPU, and any other has some thousands more."""

    stack = (100,)


class Driver:
    def __init__(self):
        self.contexts, self.lock, self.memories = Contexts(), threading.Lock(), {}
        self.seed, self.launched = 0, []
        self.identities = {}  # of the contexts whose numbers have been used again

    def cuDeviceGetAttribute(self, attribute, gpu):
        return OK, {"MAJOR": 9, "MINOR": 0, "COUNT": MULTIPROCESSORS[gpu]}[attribute.name.split("_")[-1]]

    def cuDeviceGetName(self, length, gpu):
        return OK, b"emulated"

    def cuCtxGetCurrent(self):
        return OK, self.contexts.stack[-1]

    def cuCtxGetDevice(self):
        return OK, self.contexts.stack[-1] % 1000

    def cuCtxGetId(self, context):
        return OK, self.identities.get(context, context)

    def cuCtxPushCurrent(self, context):
        self.contexts.stack += (context,)
        return (OK,)

    def cuCtxPopCurrent(self):
        self.contexts.stack = self.contexts.stack[:-1]

    def cuModuleLoadData(self, cubin):
        source = cubin.decode()
        cluster = int([*re.findall(r"__cluster_dims__\((\d+)", source), 1][0])
        return OK, SimpleNamespace(entry=ptx.entry(source), cluster=cluster, context=self.identity())

    def cuModuleGetFunction(self, module, name):
        module.name = name.decode()
        return OK, module

    def cuFuncSetAttribute(self, function, attribute, size):
        assert size <= 227 << 10
        function.most_bytes = size
        return (OK,)

    def cuLaunchKernel(self, function, blocks, _y, _z, threads, _ty, _tz, size, stream, table, extra):
        assert function.context == self.identity()
        assert 0 < blocks < 2**31 and blocks % function.cluster == 0 and threads <= 1024 and size <= function.most_bytes
        with self.lock:
            self.launched.append(function.name)
            self.last_context = function.context
            if fault := ptx.machine()(function.entry, table, blocks, function.cluster, threads, size, self.seed):
                for memory in self.memories.values():  # the work counters, for the tests that follow
                    memory[: 1 << 20] = 0
                raise Fault(f"{function.name}, {fault.decode()}")
        return (OK,)

    def cuTensorMapEncodeTiled(self, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, *_):
        sizes, strides, box = ([*map(int, x)] for x in (sizes, strides[: rank - 1], box))
        size, span = int(re.search(r"\d+", kind.name)[0]) // 8, int([*re.findall(r"\d+", swizzle.name), 0][0])
        assert 1 <= rank <= 5 and address % 16 == 0 and all(1 <= n <= 2**32 for n in sizes)
        assert all(n % 16 == 0 and n < 2**40 for n in strides) and all(1 <= n <= 256 for n in box)
        assert box[0] * size % 16 == 0 and span in (0, box[0] * size)
        fields = [n for x in (sizes, [size, *strides], box) for n in [*x, 1, 1, 1, 1][:5]]
        packed = ctypes.create_string_buffer(
            struct.pack("11Q8H", address, *fields, rank, span, "FLOAT" in kind.name), 128
        )
        return OK, SimpleNamespace(getPtr=lambda: packed)

    def cuMemAlloc(self, size, flags=0):
        memory = cupy.alloc(size, 0xFF if size < 1 << 24 else None)
        self.memories[memory.ctypes.data] = memory
        return OK, memory.ctypes.data

    cuMemHostAlloc = cuMemAlloc

    def cuMemFree(self, address):
        del self.memories[address]

    def cuMemsetD8Async(self, address, byte, count, stream):
        return OK, ctypes.memset(address, byte, count)

    def cuMemsetD32Async(self, address, word, count, stream):
        return OK, ctypes.memmove(address, struct.pack("I", word) * count, 4 * count)

    def cuMemsetD8(self, address, byte, count):
        return OK, ctypes.memset(address, byte, count)

    def cuMemcpyHtoD(self, target, source, size):
        return OK, ctypes.memmove(target, source.ctypes.data, size)

    def cuMemcpyDtoH(self, target, source, size):
        return OK, ctypes.memmove(target, source, size)

    def cuStreamIsCapturing(self, stream):
        return OK, 0

    def identity(self):
        return self.cuCtxGetId(self.contexts.stack[-1])[1]

    def same(self, x=None):
        return OK, x

    cuInit = cuDeviceGet = cuDevicePrimaryCtxRetain = cuThreadExchangeStreamCaptureMode = cuCtxSynchronize = same
    cuStreamCreate = cuStreamDestroy = cuStreamSynchronize = cuStreamGetId = same


DRIVER = Driver()
cupy.current.gpu = lambda: DRIVER.cuCtxGetDevice()[1]


@contextmanager
def installed(seed=0, recompute=None, edit=str):
    """Yields the names of the kernels that get launched. They are the text that ptxas built, after `edit`.

    Or, to save ptxas's time, they are the text that it would get at this level of `recompute`.
    """
    build = CudaPlan._build

    def built(plan, stamped=False):
        source = build(plan, stamped)[0] if recompute is None else plan._emit({}, recompute)
        return source, nvrtc.Binary(edit(source.text).encode(), "")

    DRIVER.seed, DRIVER.launched = seed, []
    with pytest.MonkeyPatch.context() as patch:
        for name in filter(lambda name: name.startswith("cu"), dir(DRIVER)):
            patch.setattr(driver, name, getattr(DRIVER, name))
        patch.setattr(launch, "_launch", DRIVER.cuLaunchKernel)
        patch.setattr(CudaPlan, "_build", built)
        patch.setitem(sys.modules, "cupy", cupy)
        yield DRIVER.launched
