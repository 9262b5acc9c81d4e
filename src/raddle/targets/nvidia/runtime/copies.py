"""Private copies of a call's arguments, so that a tool can run a kernel again and again and change nothing."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from cuda.bindings import driver

from raddle.api.arguments import ALIGNMENT, View, describe
from raddle.ir.types import FLOATS, Data
from raddle.targets.nvidia.runtime.device import Device, checked, device

_RANDOM_NUMBERS = 100_003  # after which they repeat; a prime, so that no two rows are alike


class Copies:
    """Copies of some arguments, on the host and on a GPU. They keep their strides and alignment.

    An `rd.spec` gets normal random floats, or integers that are all 1. An array that is passed twice is copied once.
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arguments = list(arguments)
        described = [describe("an argument", x) for x in arguments]
        # All of these go by an argument's position.
        self.views = {index: view for index, view in enumerate(described) if isinstance(view, View)}
        self.owners = {index: self._first_like(index) for index in self.views}
        self.memories = {owner: _contents(self.views[owner], seed=owner) for owner in set(self.owners.values())}
        self.addresses: dict[int, int] = {}  # of those memories on the GPU

    def _first_like(self, index: int) -> int:
        """The position of the first argument that is the same array as this one."""
        return next(other for other, view in self.views.items() if other == index or view.is_same(self.views[index]))

    def _start(self, index: int) -> int:
        """Where the array's first element is in its memory, which starts on a 16-byte boundary."""
        view = self.views[index]
        lowest, _ = view.reach  # below 0 if a stride is negative
        return (view.pointer + lowest) % ALIGNMENT - lowest

    def _over(self, memories: dict[int, Data]) -> list[Any]:
        """The arguments, with numpy arrays over these memories in place of their arrays."""
        arguments = list(self.arguments)
        for index, view in self.views.items():
            memory = memories[self.owners[index]]
            strides = [step * view.dtype.itemsize for step in view.strides]
            arguments[index] = np.ndarray(view.shape, view.dtype, memory, self._start(index), strides)
        return arguments

    def on_host(self, written: Sequence[int]) -> list[Any]:
        """The arguments for numpy. Those at the positions `written` are fresh copies, which may be changed."""
        owners = {self.owners[index] for index in written}
        return self._over(self.memories | {owner: self.memories[owner].copy() for owner in owners})

    @contextmanager
    def on(self, gpu: Device | None) -> Iterator[None]:
        """Keeps them on the GPU too, if there is one, for the length of a `with`."""
        with ExitStack() as stack:
            if gpu:
                stack.enter_context(gpu.current())
                for owner, memory in self.memories.items():
                    self.addresses[owner] = stack.enter_context(gpu.allocated(memory.size))
                self.upload(list(self.memories))
            yield

    @property
    def described(self) -> list[Any]:
        """The arguments' descriptions for a launcher. They name no library, so it uses the default stream."""
        views = {index: replace(view, library=None) for index, view in self.views.items()}
        return [views.get(index) or describe("an argument", x) for index, x in enumerate(self.arguments)]

    @property
    def pointers(self) -> list[int]:
        """Each argument's address on the GPU, or 0 if it is no array."""
        pointers = [0] * len(self.arguments)
        for index, owner in self.owners.items():
            pointers[index] = self.addresses[owner] + self._start(index)
        return pointers

    def upload(self, indices: Sequence[int]) -> None:
        """Gives the arrays at these positions their first contents again, on the GPU."""
        for index in indices:
            owner = self.owners[index]
            checked(driver.cuMemcpyHtoD(self.addresses[owner], self.memories[owner], self.memories[owner].size))

    def download(self, gpu: Device, written: Sequence[int]) -> list[Any]:
        """The arguments for numpy. Those at the positions `written` are as they now are on the GPU."""
        owners = {self.owners[index] for index in written}
        changed = {owner: gpu.read(self.addresses[owner], self.memories[owner].size) for owner in owners}
        return self._over(self.memories | changed)


def _contents(view: View, seed: int) -> Data:
    """The bytes that an array spans, after as many zeros as give them the array's alignment."""
    lowest, end = view.reach
    first, size = view.pointer + lowest, end - lowest
    if view.library is None:
        data = _made_up(view, size, seed)
    elif view.gpu is None:
        data = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(first))
    else:
        data = device(view.gpu).read(first, size)
    return np.concatenate([np.zeros(first % ALIGNMENT, np.uint8), data])


def _made_up(view: View, size: int, seed: int) -> Data:
    """This many bytes of contents for an `rd.spec`."""
    count = size // view.dtype.itemsize
    if view.dtype not in FLOATS:
        return np.ones(count, view.dtype).view(np.uint8)
    numbers = np.random.default_rng(seed).standard_normal(_RANDOM_NUMBERS)
    return np.resize(numbers.astype(view.dtype), count).view(np.uint8)
