"""Makes the arrays that an op returns or works in, of the library of its inputs and on their device."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raddle.api.arguments import View

Maker = Callable[[], Any]  # makes one new array


def makers(views: Sequence[View], like: View) -> Callable[[], list[Maker]]:
    """Returns a function that gives a maker for each of these views, of arrays of the library and device of `like`.

    Each call of an op must ask that function again, since the best makers depend on the thread's current GPU.
    """
    if like.library == "torch":
        return _tensor_makers(views, like.gpu)
    chosen = [_array_maker(view, like.library) for view in views]
    return lambda: chosen


def _array_maker(view: View, library: str | None) -> Maker:
    """Returns what makes an array of numpy or CuPy with the view's shape, type and strides."""
    strides = tuple(step * view.dtype.itemsize for step in view.strides)
    _, size = view.reach  # in bytes
    if library == "numpy":
        return lambda: np.ndarray(view.shape, view.dtype, np.empty(size, np.uint8), 0, strides)
    cupy = sys.modules["cupy"]  # it allocates on the GPU of the current context
    return lambda: cupy.ndarray(view.shape, view.dtype, cupy.cuda.alloc(size), strides)


def _tensor_makers(views: Sequence[View], gpu: int | None) -> Callable[[], list[Maker]]:
    """Does the work of `makers` for torch.

    It prefers what torch's own compiled code allocates with, which takes half the time of torch.empty_strided.
    That takes no device, and torch's current one need not be that of the inputs, or of the current context.
    """
    torch = sys.modules["torch"]
    guards = torch._C._dynamo.guards
    layouts = [(view.shape, view.strides, getattr(torch, view.dtype.name)) for view in views]
    allocate = guards._empty_strided_cpu if gpu is None else guards._empty_strided_cuda
    quick: list[Maker] = [functools.partial(allocate, *layout) for layout in layouts]
    if gpu is None:
        return lambda: quick
    device, current_gpu = torch.device("cuda", gpu), torch._C._cuda_getDevice
    anywhere: list[Maker] = [
        functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
        for shape, strides, dtype in layouts
    ]
    return lambda: quick if current_gpu() == gpu else anywhere
