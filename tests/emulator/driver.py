"""The CUDA driver's calls, with the limits that its manual gives, for the GPUs in `CARDS`. A launch runs at once."""

import ctypes
import re
import struct
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from cuda.bindings import driver

from emulator import build, cupy
from raddle.machines.cards import Card
from raddle.targets.nvidia.plan import CudaPlan
from raddle.targets.nvidia.runtime import launch, nvrtc, tensor_maps

# The GPUs, by numbers that no real one has. The first two are small, so that their blocks take many work items.
A100, RTX4090, RTX4070, RTX5090, H100, T4 = range(102, 108)
CARDS = {
    100: Card("emulated", 90, 4, 227 << 10, 50 << 20),
    101: Card("emulated", 90, 6, 227 << 10, 50 << 20),
    A100: Card("NVIDIA A100-SXM4-80GB", 80, 108, 163 << 10, 40 << 20),
    RTX4090: Card("NVIDIA GeForce RTX 4090", 89, 128, 99 << 10, 72 << 20),
    RTX4070: Card("NVIDIA GeForce RTX 4070", 89, 46, 99 << 10, 36 << 20),
    RTX5090: Card("NVIDIA GeForce RTX 5090", 120, 170, 99 << 10, 96 << 20),
    H100: Card("NVIDIA H100 80GB HBM3", 90, 132, 227 << 10, 50 << 20),
    T4: Card("Tesla T4", 75, 40, 64 << 10, 4 << 20),
}
OK = driver.CUresult.CUDA_SUCCESS

MOST_THREADS = 1024  # of a block
MOST_AXES = 5  # of a tensor map
MAP_BYTES = 128
LARGE_BYTES = 1 << 24  # an allocation as large as this is not filled with NaN, which would be slow
COUNTERS_BYTES = 1 << 20  # at the start of an allocation, in which the runtime may keep counters of work items


class Fault(AssertionError):
    """What a GPU would answer with an error, a hang or rubbish."""


class Contexts(threading.local):
    """A thread's stack of contexts. A primary one has the number of its GPU, and any other some thousands more."""

    stack = (100,)


def number_in(text, pattern=r"(\d+)", otherwise=None):
    """The number that a pattern first finds in a text."""
    found = re.search(pattern, text)
    return int(found[1]) if found else otherwise


def padded(numbers):
    """A number for each of the most axes that a tensor map can have. Those that it lacks get 1."""
    return [*numbers, *[1] * (MOST_AXES - len(numbers))]


class Driver:
    """Has a method for each call of `cuda.bindings.driver` that is emulated, with the same name and meaning."""

    def __init__(self):
        self.contexts = Contexts()
        self.identities = {}  # of the contexts whose numbers have been used again
        self.memories = {}  # by address
        self.functions = []  # their handles are their places here
        self.lock = threading.Lock()  # the machine runs one launch at a time
        self.seed = 0  # of the machine's random choices
        self.launched = []  # the names of kernels
        self.last_context = None  # the identity of that of the latest launch
        self.last_blocks = None  # the size of its grid

    def identity(self):
        """The identity of the current context."""
        return self.cuCtxGetId(self.contexts.stack[-1])[1]

    def card(self):
        """The GPU of the current context."""
        return CARDS[self.cuCtxGetDevice()[1]]

    def echo(self, x=None):
        """Stands for every call that has nothing to do here. A handle is the number that it was asked for with."""
        return OK, x

    cuInit = cuDevicePrimaryCtxRetain = cuThreadExchangeStreamCaptureMode = cuCtxSynchronize = echo
    cuStreamCreate = cuStreamDestroy = cuStreamSynchronize = cuStreamGetId = echo

    def cuStreamIsCapturing(self, stream):
        return OK, 0

    # Devices and contexts.

    def cuDeviceGet(self, gpu):
        return (OK, gpu) if gpu in CARDS else (driver.CUresult.CUDA_ERROR_INVALID_DEVICE, None)

    def cuDeviceGetAttribute(self, attribute, gpu):
        card = CARDS[gpu]
        figures = {
            "COMPUTE_CAPABILITY_MAJOR": card.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": card.capability % 10,
            "MULTIPROCESSOR_COUNT": card.multiprocessors,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": card.scratchpad_bytes,
            "L2_CACHE_SIZE": card.l2_bytes,
        }
        return OK, figures[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDeviceGetName(self, length, gpu):
        return OK, CARDS[gpu].name.encode()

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

    # Kernels.

    def cuModuleLoadData(self, cubin):
        """Builds a kernel. `installed` has put its CUDA text in place of the cubin."""
        source = cubin.decode()
        cluster = number_in(source, r"__cluster_dims__\((\d+)", otherwise=1)
        return OK, SimpleNamespace(entry=build.entry(source), cluster=cluster, context=self.identity())

    def cuModuleGetFunction(self, module, name):
        module.name = name.decode()
        self.functions.append(module)
        return OK, len(self.functions) - 1

    def cuFuncSetAttribute(self, function, attribute, size):
        """The one attribute that Raddle sets is the most shared memory that a launch may ask for."""
        assert size <= self.card().scratchpad_bytes
        self.functions[function].most_bytes = size
        return (OK,)

    def cuLaunchKernel(self, function, blocks, _y, _z, threads, _ty, _tz, size, stream, table, extra):
        function = self.functions[function]
        assert function.context == self.identity()
        assert 0 < blocks < 2**31 and blocks % function.cluster == 0
        assert threads <= MOST_THREADS and size <= function.most_bytes
        with self.lock:
            self.launched.append(function.name)
            self.last_context, self.last_blocks = function.context, blocks
            run = build.machine()
            if fault := run(function.entry, table, blocks, function.cluster, threads, size, self.seed):
                for memory in self.memories.values():  # so that the tests that follow find the counters at 0
                    memory[:COUNTERS_BYTES] = 0
                raise Fault(f"{function.name}, {fault.decode()}")
        return (OK,)

    def tensor_map(self, kind, rank, address, sizes, strides, box, swizzle):
        """Packs the `TensorMap` of machine/tma.cpp. The innermost axis is given no stride."""
        sizes, strides, box = sizes[:rank], strides[: rank - 1], box[:rank]
        kind, swizzle = driver.CUtensorMapDataType(kind), driver.CUtensorMapSwizzle(swizzle)
        itemsize = number_in(kind.name) // 8
        swizzled_bytes = number_in(swizzle.name, otherwise=0)
        row_bytes = box[0] * itemsize

        assert self.card().capability >= 90
        assert 1 <= rank <= MOST_AXES and address % 16 == 0
        assert all(1 <= size <= 2**32 for size in sizes)
        assert all(stride % 16 == 0 and stride < 2**40 for stride in strides)
        assert all(1 <= extent <= 256 for extent in box)
        assert row_bytes % 16 == 0 and swizzled_bytes in (0, row_bytes)

        axes = [*padded(sizes), *padded([itemsize, *strides]), *padded(box)]
        fields = struct.pack("11Q8H", address, *axes, rank, swizzled_bytes, "FLOAT" in kind.name)
        return fields.ljust(MAP_BYTES, b"\0")

    # Memory.

    def cuMemAlloc(self, size, flags=0):
        memory = cupy.alloc(size) if size < LARGE_BYTES else cupy.alloc(size, fill=None)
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


DRIVER = Driver()
cupy.current.gpu = lambda: DRIVER.cuCtxGetDevice()[1]
_ADDRESS, _NUMBER = ctypes.c_void_p, ctypes.c_int
_WIDE, _NARROW = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)


@ctypes.CFUNCTYPE(_NUMBER, _ADDRESS, _NUMBER, _NUMBER, _ADDRESS, _WIDE, _WIDE, _NARROW, _NARROW, *[_NUMBER] * 4)
def encode_tiled(target, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill):
    """The C function `cuTensorMapEncodeTiled`."""
    try:
        ctypes.memmove(target, DRIVER.tensor_map(kind, rank, address, sizes, strides, box, swizzle), MAP_BYTES)
    except AssertionError:
        return int(driver.CUresult.CUDA_ERROR_INVALID_VALUE)
    return int(OK)


def start(configuration, function, table, extra):
    """The C function `cuLaunchKernelEx`. It reads the configuration as cuda-bindings lays it out."""
    given = driver.CUlaunchConfig(_ptr=ctypes.addressof(configuration._obj))
    grid, block = (given.gridDimX, given.gridDimY, given.gridDimZ), (given.blockDimX, given.blockDimY, given.blockDimZ)
    assert grid[1:] == block[1:] == (1, 1) and given.numAttrs <= 1
    rest = given.sharedMemBytes, int(given.hStream), ctypes.addressof(table), extra
    (status,) = DRIVER.cuLaunchKernel(function.value or 0, *grid, *block, *rest)
    return int(status)


@contextmanager
def installed(seed=0, recompute=None, edit=str):
    """Has Raddle's runtime use the emulator meanwhile. It yields a list of the names of the kernels that get launched.

    The emulator runs the text that ptxas built, after `edit` has changed it. With a level of `recompute`, it saves
    ptxas's time, and runs the text that ptxas would get at that level.
    """
    build_with_nvrtc = CudaPlan._build

    def build_as_text(plan, stamped=False):
        source = build_with_nvrtc(plan, stamped)[0] if recompute is None else plan._emit({}, recompute)
        return source, nvrtc.Binary(edit(source.text).encode(), "")

    DRIVER.seed = seed
    DRIVER.launched = []
    with pytest.MonkeyPatch.context() as patch:
        for name in dir(DRIVER):
            if name.startswith("cu"):
                patch.setattr(driver, name, getattr(DRIVER, name))
        patch.setattr(launch, "_starter", lambda: start)
        patch.setattr(tensor_maps, "_encoder", lambda: encode_tiled)
        patch.setattr(CudaPlan, "_build", build_as_text)
        patch.setattr(CudaPlan, "_build_for", lambda plan, card, stamped: plan._build(stamped))  # a text suits any card
        patch.setitem(sys.modules, "cupy", cupy)
        yield DRIVER.launched
