"""A kernel bound to the shapes and strides of its arguments, so that a call only fills in addresses and scalars."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from raddle.api.arguments import View, describe
from raddle.errors import DeviceError
from raddle.ir.core import Program
from raddle.ir.types import MAX_SIZE, DType, boolean, float32, int32, round_up
from raddle.locks import new_lock
from raddle.targets.nvidia.emit.parameters import FAR, Box, Source
from raddle.targets.nvidia.runtime.device import Device, checked

_SCALARS: dict[DType, Any] = {float32: ctypes.c_float, int32: ctypes.c_int32, boolean: ctypes.c_bool}
_launch = driver.cuLaunchKernel


class Launcher:
    """`blocks` gives the size of the grid for a call's arguments."""

    def __init__(
        self,
        program: Program,
        source: Source,
        cubin: bytes,
        device: Device,
        described: Sequence[Any],
        blocks: Callable[[Sequence[Any]], int],
    ) -> None:
        self.program, self.source, self.device, self.count_blocks = program, source, device, blocks
        self.function = device.function(cubin, source.entry, program.scratchpad_bytes)
        self.threads, self.shared = 32 * program.warps, program.scratchpad_bytes
        view = next(view for view in described if isinstance(view, View))
        self.stream: Callable[[], int] = lambda: 0
        if view.library == "torch":
            self.stream = functools.partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, view.gpu)
        elif view.library == "cupy":
            self.stream = lambda: sys.modules["cupy"].cuda.get_current_stream(view.gpu).ptr
        self.lock = new_lock()  # the driver reads the parameters while other threads may run
        self.memory = ctypes.create_string_buffer(128 * (len(source.parameters) + 1))
        start = round_up(ctypes.addressof(self.memory), 128)
        addresses = [start + 128 * i for i in range(len(source.parameters))]
        self.table = (ctypes.c_void_p * len(addresses))(*addresses)
        self.table_address = ctypes.addressof(self.table)
        self.moves: list[tuple[int, ctypes.c_int64]] = []  # an argument, and a word for its address
        self.scalars: list[tuple[int, Any]] = []
        self.probes: dict[str, ctypes.c_int64] = {}  # the words for buffers that the host reads afterwards
        self.blocks, self.counter, self.stuck = 0, None, None
        with device.current():
            for parameter, address in zip(source.parameters, addresses):
                argument, word = described[parameter.argument], ctypes.c_int64.from_address(address)
                if parameter.box and parameter.kind == "units":
                    word.value = _folding(parameter.box, argument)[0][parameter.axis]
                elif parameter.box:
                    _encode(address, parameter.box, argument, device)
                    if 0 not in argument.shape:
                        self.moves.append((parameter.argument, word))
                elif parameter.kind == "pointer":
                    self.moves.append((parameter.argument, word))
                elif parameter.kind == "scalar":
                    self.scalars.append((parameter.argument, _SCALARS[argument].from_address(address)))
                elif parameter.kind == "counter":
                    self.counter = word
                elif parameter.kind in ("log", "stamps"):
                    self.probes[parameter.kind] = word
                elif parameter.kind == "stuck":
                    word.value = _host_flags(device, source)
                    self.stuck = (ctypes.c_uint8 * len(source.watched)).from_address(word.value)
                else:
                    word.value = (argument.shape if parameter.kind == "size" else argument.strides)[parameter.axis]

    def __call__(self, pointers: Sequence[int], arguments: Sequence[Any]) -> None:
        with self.device.current():
            self.call(pointers, arguments)

    def call(self, pointers: Sequence[int], arguments: Sequence[Any]) -> None:
        """Launches with these scalars. The device's context must be current."""
        with self.lock:
            self.set_scalars(arguments)
            return self.launch(pointers)

    def set_scalars(self, arguments: Sequence[Any]) -> None:
        self.blocks = self.count_blocks(arguments)
        for index, word in self.scalars:
            word.value = number = arguments[index]
            if type(word) is ctypes.c_int32 and word.value != number:
                describe(self.program.scalars[index].name, number)  # says why

    def take_pointers_from(self, places: Sequence[int]) -> None:
        """From now on, argument i's address is `pointers[places[i]]`."""
        self.moves = [(places[index], word) for index, word in self.moves]

    def launch(self, pointers: Sequence[int]) -> None:
        """With the scalars that were last set, on the current device. Every microsecond here counts."""
        if not self.blocks:
            return None
        stream = self.stream()
        with self.lock:
            for index, word in self.moves:
                word.value = pointers[index]
            if self.counter is not None:
                self.counter.value = self.device.counter(stream)
            outcome = _launch(
                self.function, self.blocks, 1, 1, self.threads, 1, 1, self.shared, stream or None, self.table_address, 0
            )
        if outcome[0]:
            checked(outcome)
        return None if self.stuck is None else self._watch(stream)

    def _watch(self, stream: int) -> None:
        if checked(driver.cuStreamIsCapturing(stream)):
            return
        outcome = driver.cuStreamSynchronize(stream)
        stuck = [role.waiting(op) for (role, op), flag in zip(self.source.watched, self.stuck or ()) if flag]
        if stuck and outcome[0]:
            head = f"{self.program.name} hung, and the watchdog ended it; this process can no longer use the GPU"
            raise DeviceError("\n  ".join([head, *dict.fromkeys(stuck)]))
        checked(outcome)
        if stuck and self.stuck:  # the waits ended between their flags and the trap, so a later fault is not theirs
            ctypes.memset(self.stuck, 0, len(self.stuck))


def _host_flags(device: Device, source: Source) -> int:
    """Memory that the host can still read after a kernel has trapped."""
    with device.lock:
        if source.text not in device.flags:
            device.flags[source.text] = checked(
                driver.cuMemHostAlloc(len(source.watched), driver.CU_MEMHOSTALLOC_DEVICEMAP)
            )
            ctypes.memset(device.flags[source.text], 0, len(source.watched))
        return device.flags[source.text]


def _folding(box: Box, view: View) -> tuple[dict[int, int], int, int]:
    """The folded axes' strides in units, a unit's bytes, and the number of units."""
    strides = {axis: view.steps().get(axis, 0) * view.dtype.itemsize for axis in box.folded}
    unit = math.gcd(*strides.values()) or 16
    count = 1 + sum((view.shape[axis] - 1) * stride // unit for axis, stride in strides.items())
    if count > MAX_SIZE:
        raise ValueError(
            f"to be clipped at a `stop`, an array with strides {view.strides} may span {MAX_SIZE * unit:,} bytes"
        )
    return {axis: stride // unit for axis, stride in strides.items()}, unit, count


def _encode(address: int, box: Box, view: View, device: Device) -> None:
    """Writes a tensor map of a stand-in. A launch sets its first word, the address: a call of the driver costs more."""
    size, steps, empty = view.dtype.itemsize, view.steps(), 0 in view.shape
    sizes = [1 if empty else view.shape[axis] for axis in box.axes]
    strides = [steps[axis] * size if axis in steps else 16 for axis in box.axes]
    extents = list(box.extents)
    if box.folded:
        _, unit, count = _folding(box, view)
        sizes, strides, extents = [*sizes, count], [*strides, unit], [*extents, 1]
    if box.clipped is not None:
        at = box.axes.index(box.clipped)
        sizes, extents = [*sizes, FAR + 1, sizes[at] + 1], [*extents, 1, 1]
        strides += [-strides[at] % (2**64 // FAR), strides[at]]
        sizes[at] = 1 if empty else FAR
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(
                driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{'FLOAT' if box.summed else 'UINT'}{8 * size}"
            ),
            len(sizes),
            device.stand_ins[box.written],
            list(map(driver.cuuint64_t, sizes)),
            list(map(driver.cuuint64_t, strides[1:] or [16])),  # it refuses an empty list, though it reads none
            list(map(driver.cuuint32_t, extents)),
            [driver.cuuint32_t(1)] * len(sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{box.swizzle}B' if box.swizzle else 'NONE'}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    ctypes.memmove(address, encoded.getPtr(), 128)
    if ctypes.c_int64.from_address(address).value != device.stand_ins[box.written]:
        raise DeviceError("this driver's tensor maps do not start with the array's address, as Raddle needs")
