"""Makes the arrays that an op returns or works in, of the library of its inputs and on their device."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raddle.api.arguments import View
from raddle.ir.types import DType, Shape

Maker = Callable[[Shape, Shape], Any]  # makes one new array, of this shape and these strides


def makers(views: Sequence[View], like: View) -> Callable[[], list[Maker]]:
    """Returns a function that gives a maker for each of these views' types, with the library and device of `like`.

    Each call of an op must ask that function again, since the best makers depend on the thread's current GPU.
    """
    if like.library == "torch":
        return _tensor_makers(views, like.gpu)
    chosen: list[Maker] = [functools.partial(_new_array, like.library, view.dtype) for view in views]
    return lambda: chosen


def _new_array(library: str | None, dtype: DType, shape: Shape, strides: Shape) -> Any:
    """Returns an array of numpy or CuPy."""
    in_bytes = tuple(step * dtype.itemsize for step in strides)
    _, size = View(shape, dtype, strides).reach
    if library == "numpy":
        return np.ndarray(shape, dtype, np.empty(size, np.uint8), 0, in_bytes)
    cupy = sys.modules["cupy"]  # it allocates on the GPU of the current context
    return cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), in_bytes)


def _tensor_makers(views: Sequence[View], gpu: int | None) -> Callable[[], list[Maker]]:
    """Does the work of `makers` for torch.

    It prefers what torch's own compiled code allocates with, which takes half the time of torch.empty_strided.
    That takes no device, and torch's current one need not be that of the inputs, or of the current context.
    """
    torch = sys.modules["torch"]
    guards = torch._C._dynamo.guards
    dtypes = [getattr(torch, view.dtype.name) for view in views]
    allocate = guards._empty_strided_cpu if gpu is None else guards._empty_strided_cuda

    def quick_maker(dtype: Any) -> Maker:
        return lambda shape, strides: allocate(shape, strides, dtype)

    quick = [quick_maker(dtype) for dtype in dtypes]
    if gpu is None:
        return lambda: quick
    device, current_gpu = torch.device("cuda", gpu), torch._C._cuda_getDevice
    anywhere: list[Maker] = [functools.partial(torch.empty_strided, dtype=dtype, device=device) for dtype in dtypes]
    return lambda: quick if current_gpu() == gpu else anywhere
