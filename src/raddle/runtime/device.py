"""A GPU: its context, its loaded kernels, and the little memory that launches need."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver

from raddle.errors import DeviceError
from raddle.ir.types import Data

_COUNTER_BYTES, _COUNTERS_AT_A_TIME = 32, 2048


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"the CUDA driver reported {result[0].name}")
    return result[1] if len(result) > 1 else None


class Device:
    def __init__(self, index: int) -> None:
        try:
            checked(driver.cuInit(0))
        except RuntimeError as error:  # cuda-bindings raises this if there is no driver to load
            raise DeviceError("no NVIDIA driver with a GPU was found") from error
        handle = checked(driver.cuDeviceGet(index))
        self.name = checked(driver.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
        major, minor, self.multiprocessors = (
            checked(
                driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{key}"), handle)
            )
            for key in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        if (major, minor) != (9, 0):
            raise DeviceError(
                f"GPU {index} ({self.name}) has compute capability {major}.{minor}, and Raddle's kernels need Hopper "
                "(9.0, such as an H100 or H200); arrays on the CPU run in the simulator"
            )
        self.context = checked(driver.cuDevicePrimaryCtxRetain(handle))
        self.lock = threading.RLock()
        self.functions: dict[bytes, Any] = {}
        self.flags: dict[str, int] = {}  # the watchdog's, for each source
        self.spare: list[int] = []
        self.counters: dict[int, int] = {}

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the thread's GPU, and lets it allocate while a graph is being captured."""
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(driver.cuCtxPushCurrent(self.context))
        mode = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
        try:
            yield
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)
            driver.cuCtxPopCurrent()

    def is_current(self) -> bool:
        return bool(driver.cuCtxGetCurrent()[1] == self.context)

    def function(self, cubin: bytes, entry: str, scratchpad_bytes: int) -> Any:
        """Loaded for good, since a captured graph may outlive the plan."""
        with self.lock, self.current():
            if cubin not in self.functions:
                function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), entry.encode()))
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                checked(driver.cuFuncSetAttribute(function, limit, scratchpad_bytes))
                self.functions[cubin] = function
            return self.functions[cubin]

    @contextmanager
    def allocated(self, size: int) -> Iterator[int]:
        """Memory for the length of a `with`, during which this is the thread's GPU."""
        with self.current():
            address = checked(driver.cuMemAlloc(max(size, 1)))
            try:
                yield int(address)
            finally:
                driver.cuMemFree(address)

    def read(self, address: int, size: int) -> Data:
        """Bytes, once all the work so far is done."""
        data = np.empty(size, np.uint8)
        with self.current():
            checked(driver.cuCtxSynchronize())
            checked(driver.cuMemcpyDtoH(data.ctypes.data, address, size))
        return data

    def zeroed(self) -> int:
        """The address of 32 zero bytes that nothing else uses."""
        with self.lock:
            if not self.spare:
                with self.current():
                    size = _COUNTER_BYTES * _COUNTERS_AT_A_TIME
                    start = checked(driver.cuMemAlloc(size))
                    stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
                    checked(driver.cuMemsetD8Async(start, 0, size, stream))
                    checked(driver.cuStreamSynchronize(stream))
                    checked(driver.cuStreamDestroy(stream))
                self.spare += range(int(start), int(start) + size, _COUNTER_BYTES)
            return self.spare.pop()

    def counter(self, stream: int) -> int:
        """A work counter that no concurrent launch has: the stream's, or for a captured launch a new one."""
        if stream and driver.cuStreamIsCapturing(stream)[1]:  # the default stream cannot be captured
            return self.zeroed()
        identity = int(driver.cuStreamGetId(stream)[1] or 0) if stream else -1  # the launch reports a bad stream
        return self.counters.get(identity) or self.counters.setdefault(identity, self.zeroed())

    @functools.cached_property
    def stand_ins(self) -> tuple[int, int]:
        """The copy engine cannot describe an empty array, so it reads the first of these and writes the second."""
        return self.zeroed(), self.zeroed()


device = functools.cache(Device)


def hopper() -> Device | None:
    """The first GPU, if it is one that can run kernels."""
    try:
        return device(0)
    except DeviceError:
        return None
