"""What an op does for one geometry of its inputs: the arrays that it allocates and the kernels that it launches."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from raddle.api.arguments import View, spec
from raddle.api.kernel import Kernel
from raddle.errors import PerformanceWarning
from raddle.ir.types import HALVES, DType, Shape, float32, round_up
from raddle.kernels.clear import clear_spare
from raddle.kernels.copy import copy
from raddle.machines import Machine
from raddle.passes.memory.allocate import OverBudget
from raddle.targets.registry import target_for

Launch = tuple[Kernel, tuple[Any, ...], dict[str, Any]]


class Recipe:
    """`views` has the inputs, and then the arrays to allocate."""

    main: Launch

    def __init__(self, inputs: Sequence[View], machine: Machine) -> None:
        self.views, self.machine = list(inputs), machine
        self.target = target_for(machine)
        self.bases: dict[View, View] = {}  # for each view that only shows another's memory in a new way, that other
        self.updated: list[View] = []  # the inputs that are written
        self.launches: list[Launch] = []
        self.checks: list[tuple[Callable[..., None], list[int | None]]] = []

    def empty(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> View:
        view = spec(shape, dtype)
        self.views.append(view if strides is None else replace(view, strides=strides))
        return self.views[-1]

    def like(self, x: View | None) -> View:
        """For its gradient. That of None is empty."""
        return self.empty((0,), float32) if x is None else self.empty(x.shape, x.dtype)

    def _shown(self, x: View, shape: Shape, strides: Shape) -> View:
        self.bases[view := replace(x, shape=shape, strides=strides)] = self.bases.get(x, x)
        return view

    def permuted(self, x: View, *axes: int) -> View:
        return self._shown(x, *(tuple(each[axis] for axis in axes) for each in (x.shape, x.strides)))

    def clear_spare(self, offsets: View, *arrays: View) -> None:
        """Sets the rows after the last sequence to 0, in contiguous arrays of [1, tokens, ...]."""
        widths = [math.prod(x.shape[2:]) for x in arrays]
        matrices = [self._shown(x, (x.shape[1], width), (width, 1)) for x, width in zip(arrays, widths)]
        self.launch(clear_spare, tuple(matrices), offsets, main=False)

    def broadcast(
        self, name: str, x: View | None, shape: Shape, dtypes: tuple[DType, ...] = (float32, *HALVES)
    ) -> View | None:
        if x is None:
            return None
        if x.dtype not in dtypes:
            raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
        if (added := len(shape) - len(x.shape)) < 0 or any(n not in (1, m) for n, m in zip(x.shape, shape[added:])):
            raise ValueError(f"{name} has shape {x.shape}, which does not broadcast to {shape}")
        return self._shown(x, shape, (*[0] * added, *(step * (n > 1) for n, step in zip(x.shape, x.strides))))

    def launch(self, kernel: Kernel, *arguments: Any, main: bool = True, **constants: Any) -> None:
        """The last that may be the `main` one is."""
        self.launches.append(kernel._flat(arguments, constants))
        if main:
            self.main = self.launches[-1]

    def check(self, function: Callable[..., None], *inputs: View | None) -> None:
        """Has each call pass these arrays to the function before it writes anything, unless the first is None."""
        if inputs[0] is not None:
            self.checks.append((function, [None if x is None else self.views.index(x) for x in inputs]))

    def fits(self, otherwise: str) -> bool:
        """If the launches so far do not, they are dropped, with this warning. Those for Hopper always do."""
        try:
            for kernel, arguments, constants in self.launches if self.machine.works_in_scratchpad else ():
                kernel.compile(*arguments, machine=self.machine, **constants)
        except OverBudget as error:
            warnings.warn(f"{otherwise}: {str(error).splitlines()[0]}", PerformanceWarning, stacklevel=1)
            self.launches.clear()
        return bool(self.launches)


def addressable(recipe: Recipe, x: View, by_columns: bool | None = None) -> View:
    """The matrices, or a padded copy if the copy engine cannot address them, or they do not lie as is asked."""
    if recipe.target.copy_alignment == 1 and by_columns is None:
        return x
    rank, storage = len(x.shape), x.storage
    by_columns = storage.inner == rank - 2 if by_columns is None else by_columns
    if storage.aligned and storage.inner == rank - 1 - by_columns:
        return x
    order = [*range(rank - 2), *(rank - 2, rank - 1)[:: -1 if by_columns else 1]]
    sizes = [*(x.shape[axis] for axis in order[:-1]), round_up(x.shape[order[-1]], 64)]
    padded = recipe.empty(x.shape, x.dtype, tuple(math.prod(sizes[order.index(axis) + 1 :]) for axis in range(rank)))
    turned = storage.inner == rank - 2 + by_columns
    rows, columns = ((64, 128) if turned else (256, 16))[:: 1 if by_columns else -1]
    recipe.launch(copy, x, padded, BM=rows, BN=columns)
    return padded


def square_tile(machine: Machine) -> int:  # TEMPORARY: use recipe.target.square_tile
    """For products in the scratchpad: the largest extent of which that holds 16 squares, to 256."""
    return max(
        (n for n in (32, 64, 128, 256) if 16 * 4 * n * n * machine.most_residents <= machine.scratchpad_bytes),
        default=16,
    )
