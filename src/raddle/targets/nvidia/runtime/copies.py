"""Private copies of a call's arguments, so that a tool can run a kernel again and again and change nothing."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from cuda.bindings import driver

from raddle.api.arguments import View, describe
from raddle.ir.types import FLOATS, Data
from raddle.targets.nvidia.runtime.device import Device, checked, device

_PATTERN = 100_003  # random numbers, which repeat; a prime, so that no two rows are alike


class Copies:
    """They keep their strides and alignment. An `rd.spec` gets normal random floats, or integers that are all 1."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arguments = list(arguments)
        described = (describe("an argument", x) for x in arguments)
        self.views = views = {index: view for index, view in enumerate(described) if isinstance(view, View)}
        self.owners = {i: next(j for j in views if j == i or views[j].is_same(view)) for i, view in views.items()}
        self.memories = {i: _contents(views[i], seed=i) for i in set(self.owners.values())}
        self.addresses: dict[int, int] = {}

    def _start(self, index: int) -> int:
        """Where the array's first element is in its memory, which starts on a 16-byte boundary."""
        view = self.views[index]
        return (view.pointer + view.reach[0]) % 16 - view.reach[0]

    def _over(self, memories: dict[int, Data]) -> list[Any]:
        arrays = list(self.arguments)
        for index, view in self.views.items():
            strides = [step * view.dtype.itemsize for step in view.strides]
            arrays[index] = np.ndarray(
                view.shape, view.dtype, memories[self.owners[index]], self._start(index), strides
            )
        return arrays

    def on_host(self, written: Sequence[int]) -> list[Any]:
        """Numpy arguments; those at these positions are fresh."""
        return self._over(self.memories | {self.owners[i]: self.memories[self.owners[i]].copy() for i in written})

    @contextmanager
    def on(self, gpu: Device | None) -> Iterator[None]:
        """Keeps them on the GPU too, if there is one."""
        with ExitStack() as stack:
            if gpu:
                stack.enter_context(gpu.current())
                self.addresses = {i: stack.enter_context(gpu.allocated(x.size)) for i, x in self.memories.items()}
                self.upload(list(self.memories))
            yield

    @property
    def described(self) -> list[Any]:
        """For a launcher, which then uses the default stream."""
        views = {index: replace(view, library=None) for index, view in self.views.items()}
        return [views.get(index) or describe("an argument", x) for index, x in enumerate(self.arguments)]

    @property
    def pointers(self) -> list[int]:
        places = range(len(self.arguments))
        return [self.addresses[self.owners[i]] + self._start(i) if i in self.views else 0 for i in places]

    def upload(self, indices: Sequence[int]) -> None:
        for owner in (self.owners[index] for index in indices):
            checked(driver.cuMemcpyHtoD(self.addresses[owner], self.memories[owner], self.memories[owner].size))

    def download(self, gpu: Device, written: Sequence[int]) -> list[Any]:
        owners = {self.owners[index] for index in written}
        return self._over(self.memories | {i: gpu.read(self.addresses[i], self.memories[i].size) for i in owners})


def _contents(view: View, seed: int) -> Data:
    first, size = view.pointer + view.reach[0], view.reach[1] - view.reach[0]
    if view.library is None:
        numbers = np.random.default_rng(seed).standard_normal(_PATTERN) if view.dtype in FLOATS else np.ones(1 << 10)
        data = np.resize(numbers.astype(view.dtype), size // view.dtype.itemsize).view(np.uint8)
    elif view.gpu is None:
        data = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(first))
    else:
        data = device(view.gpu).read(first, size)
    return np.concatenate([np.zeros(first % 16, np.uint8), data])
