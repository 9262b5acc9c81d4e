"""Encodes the tensor maps through which TMA sees an array. `Box` explains their axes."""

import ctypes
import math
from typing import NamedTuple

from cuda.bindings import driver

from raddle.api.arguments import View
from raddle.errors import DeviceError
from raddle.ir.types import MAX_SIZE
from raddle.targets.nvidia.emit.parameters import FAR, Box
from raddle.targets.nvidia.runtime.device import Device, checked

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
    unit = math.gcd(*strides.values()) or _ANY_STRIDE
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


def encode(address: int, box: Box, view: View, device: Device) -> None:
    """Writes the map for such an array at this address on the host.

    The map is of a stand-in. Each launch overwrites its first word with the array's address, which costs far less than
    another call of the driver.
    """
    axes = _axes(box, view)
    stand_in = device.written_stand_in if box.written else device.read_stand_in
    kind = "FLOAT" if box.summed else "UINT"
    swizzle = f"{box.swizzle}B" if box.swizzle else "NONE"
    strides = [axis.stride for axis in axes[1:]] or [_ANY_STRIDE]  # it refuses an empty list, though it reads none
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}{8 * view.dtype.itemsize}"),
            len(axes),
            stand_in,
            [driver.cuuint64_t(axis.size) for axis in axes],
            [driver.cuuint64_t(stride) for stride in strides],
            [driver.cuuint32_t(axis.extent) for axis in axes],
            [driver.cuuint32_t(1)] * len(axes),  # it skips no elements
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    ctypes.memmove(address, encoded.getPtr(), MAP_BYTES)
    if ctypes.c_int64.from_address(address).value != stand_in:
        raise DeviceError("this driver's tensor maps do not start with the array's address, as Raddle needs")
