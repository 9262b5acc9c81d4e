"""Encodes the tensor maps through which TMA sees an array. `Box` explains their axes."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from cuda.bindings import driver

from raddle.api.arguments import View
from raddle.errors import DeviceError
from raddle.ir.types import MAX_SIZE
from raddle.targets.nvidia.emit.parameters import FAR, Box
from raddle.targets.nvidia.runtime.device import Device, checked
from raddle.targets.nvidia.runtime.toolkit import DRIVER_LIBRARY
from raddle.varying import Size, gcd

MAP_BYTES = 128  # a map's size, and its alignment too
_ANY_STRIDE = 16  # bytes, for an axis whose stride means nothing; the driver wants a multiple of 16 even so


class Folding(NamedTuple):
    """How several axes of an array become one axis of a map."""

    strides: dict[int, int]  # of each folded axis, in units
    unit_bytes: int
    units: int  # that the folded axes span


class _Axis(NamedTuple):
    """One axis of a map."""

    size: int
    stride: int  # in bytes
    extent: int  # that TMA moves at a time


def folding(box: Box, view: View) -> Folding:
    """Folds the axes that the box names, in units of their strides' greatest common divisor."""
    strides = {axis: view.steps().get(axis, 0) * view.dtype.itemsize for axis in box.folded}
    unit = gcd(*strides.values()) or _ANY_STRIDE
    units = 1 + sum((view.shape[axis] - 1) * stride // unit for axis, stride in strides.items())
    if units > MAX_SIZE:
        raise ValueError(
            f"to be clipped at a `stop`, an array with strides {view.strides} may span {MAX_SIZE * unit:,} bytes"
        )
    return Folding({axis: stride // unit for axis, stride in strides.items()}, unit, units)


def _axes(box: Box, view: View) -> list[_Axis]:
    """The map's axes, innermost first."""
    steps, is_empty = view.steps(), 0 in view.shape
    axes = []
    for axis, extent in zip(box.axes, box.extents, strict=True):
        stride = steps[axis] * view.dtype.itemsize if axis in steps else _ANY_STRIDE
        axes.append(_Axis(1 if is_empty else view.shape[axis], stride, extent))
    if box.folded:
        folded = folding(box, view)
        axes.append(_Axis(folded.units, folded.unit_bytes, 1))
    if box.clipped is not None:
        at = box.axes.index(box.clipped)
        size, stride, _ = axes[at]
        axes[at] = axes[at]._replace(size=1 if is_empty else FAR)
        axes.append(_Axis(FAR + 1, -stride % (2**64 // FAR), 1))  # FAR steps of this wrap round to FAR steps back
        axes.append(_Axis(size + 1, stride, 1))  # this slides the end to the `stop`
    return axes


class TensorMap:
    """The map for an array, at an address on the host.

    The map is of a stand-in. Each launch overwrites its first word with the array's address, which costs far less than
    another call of the driver. `numbers` has each size and stride, with the word in which the driver is to find it.
    Maps with equal `key`s have equal `bytes` whatever their sizes come to, but for that address.
    """

    def __init__(self, address: int, box: Box, view: View, device: Device) -> None:
        axes = _axes(box, view)
        rank = len(axes)
        sizes, strides = (ctypes.c_uint64 * rank)(), (ctypes.c_uint64 * rank)()
        self.numbers = [(_word(sizes, at), axis.size) for at, axis in enumerate(axes)]
        self.numbers += [(_word(strides, at), axis.stride) for at, axis in enumerate(axes[1:])]
        self._stand_in = device.written_stand_in if box.written else device.read_stand_in
        self._first_word = ctypes.c_int64.from_address(address)

        kind = "FLOAT" if box.summed else "UINT"
        swizzle = f"{box.swizzle}B" if box.swizzle else "NONE"
        self.bytes = memoryview((ctypes.c_uint8 * MAP_BYTES).from_address(address)).cast("B")
        formulas = [number.name if isinstance(number, Size) else number for _, number in self.numbers]
        self.key = kind, view.dtype.itemsize, swizzle, self._stand_in, *formulas, *(axis.extent for axis in axes)
        self._call = functools.partial(
            _encoder(),
            ctypes.c_void_p(address),
            int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}{8 * view.dtype.itemsize}")),
            rank,
            ctypes.c_void_p(self._stand_in),
            sizes,
            strides,
            (ctypes.c_uint32 * rank)(*(axis.extent for axis in axes)),
            (ctypes.c_uint32 * rank)(*[1] * rank),  # it skips no elements
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )

    def encode(self) -> None:
        """Has the driver write the map, from what the words hold now."""
        if status := self._call():
            checked((driver.CUresult(status),))
        if self._first_word.value != self._stand_in:
            raise DeviceError("this driver's tensor maps do not start with the array's address, as Raddle needs")


def _word(array: Any, at: int) -> ctypes.c_uint64:
    """One entry of an array of ctypes, as a variable."""
    return ctypes.c_uint64.from_buffer(array, at * ctypes.sizeof(ctypes.c_uint64))


@functools.cache
def _encoder() -> Callable[..., int]:
    """The driver's own function. Through cuda-bindings, a call takes several times as long."""
    return ctypes.PyDLL(DRIVER_LIBRARY).cuTensorMapEncodeTiled
