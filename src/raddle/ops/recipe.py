"""What an op does for one geometry of its inputs: the arrays that it allocates and the kernels that it launches."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from raddle.api.arguments import View
from raddle.api.kernel import Kernel
from raddle.errors import PerformanceWarning
from raddle.ir.layouts import dense_strides
from raddle.ir.types import HALVES, DType, Shape, as_dtype, float32, round_up
from raddle.kernels.clear import clear_spare
from raddle.kernels.clear_heads import clear_spare_heads
from raddle.kernels.copy import copy
from raddle.machines import Machine
from raddle.passes.memory.scratchpad import OverBudget
from raddle.targets.registry import target_for
from raddle.varying import pinned

_PADDING = 64  # elements, to a multiple of which a copy's contiguous axis is padded

# The tile that makes such a copy: its extent along the copy's contiguous axis, and across that.
_STRAIGHT_TILE = 256, 16
_TURNING_TILE = 64, 128  # if the original is contiguous along the other axis


class Launch(NamedTuple):
    """One call of a kernel. Its arguments are views, numbers and None, with no tuples among them."""

    kernel: Kernel
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


class Check(NamedTuple):
    """A function that refuses what some of the inputs hold, and their places among the inputs."""

    function: Callable[..., None]
    places: list[int | None]  # None for an array that was not given


class Recipe:
    """An op's function fills one of these in. Nothing is allocated or launched until a call follows it."""

    main: Launch  # the one that `op.plan` shows, and that a user's schedule is for

    def __init__(self, inputs: Sequence[View], machine: Machine) -> None:
        self.machine = machine
        self.target = target_for(machine)
        self.views = list(inputs)  # and then the arrays to allocate
        self.bases: dict[View, View] = {}  # for each view that only shows another's memory in a new way, that other
        self.updated: list[View] = []  # the inputs that are written
        self.launches: list[Launch] = []
        self.followers: set[int] = set()  # the places among those of the ones that may start early
        self.checks: list[Check] = []
        self.minds_sharing = False  # whether it depends on the answer of `start_together`

    # Arrays to allocate.

    def empty(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> View:
        """Adds an array that each call allocates. It is contiguous, unless it has `strides`."""
        view = View(tuple(shape), as_dtype(dtype), dense_strides(shape) if strides is None else strides)
        self.views.append(view)
        return view

    def part_of_empty(self, shape: Shape, dtype: DType, strides: Shape, inner: int) -> View:
        """The same, as a view of an array that has its last row's padding too. `cp.async` reads 16 bytes whole."""
        whole = (*shape[:inner], round_up(shape[inner], _PADDING), *shape[inner + 1 :])
        return self._shown(self.empty(whole, dtype, strides), shape, strides)

    def result(self, out: View | None, shape: Shape, dtype: DType) -> View:
        """Returns the array for the op's main result: the caller's `out`, if that suits it, or else a new one."""
        if out is None:
            return self.empty(shape, dtype)
        if out.shape != shape:
            raise ValueError(f"out must have the result's shape {shape}, not {out.shape}")
        if out.dtype != dtype:
            raise TypeError(f"out must have the result's type {dtype}, not {out.dtype}")
        self.updated.append(out)
        return out

    def like(self, x: View | None) -> View:
        """Adds an array of the same shape and type as x, for its gradient. If x is None, the array is empty."""
        if x is None:
            return self.empty((0,), float32)
        return self.empty(x.shape, x.dtype)

    # New views of the same memory.

    def _shown(self, x: View, shape: Shape, strides: Shape) -> View:
        """A view of x's memory with another shape and other strides."""
        view = replace(x, shape=shape, strides=strides)
        self.bases[view] = self.bases.get(x, x)
        return view

    def permuted(self, x: View, *axes: int) -> View:
        """A view of x with its axes in this order."""
        shape = tuple(x.shape[axis] for axis in axes)
        strides = tuple(x.strides[axis] for axis in axes)
        return self._shown(x, shape, strides)

    def with_axis(self, x: View, axis: int) -> View:
        """A view of x with one more axis, of size 1, in this place."""
        return self._shown(x, (*x.shape[:axis], 1, *x.shape[axis:]), (*x.strides[:axis], 0, *x.strides[axis:]))

    def as_row(self, x: View) -> View:
        """A view of a contiguous x as a matrix of one row."""
        count = math.prod(x.shape)
        return self._shown(x, (1, count), (0, 1))

    def broadcast(
        self, name: str, x: View | None, shape: Shape, dtypes: tuple[DType, ...] = (float32, *HALVES)
    ) -> View | None:
        """A view of x with this shape, by numpy's rules. It refuses an x that does not fit, or has another type."""
        if x is None:
            return None
        if x.dtype not in dtypes:
            raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
        added = len(shape) - len(x.shape)
        if added < 0 or any(size not in (1, wanted) for size, wanted in zip(x.shape, shape[added:])):
            raise ValueError(f"{name} has shape {x.shape}, which does not broadcast to {shape}")
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides))
        return self._shown(x, shape, (0,) * added + strides)

    def start_together(self, first: View, second: View) -> bool:
        """Whether two inputs start at one address. They must be the pair that the op says `may_share` its memory."""
        self.minds_sharing = True
        return first.pointer == second.pointer

    # What each call does.

    def launch(
        self, kernel: Kernel, *arguments: Any, main: bool = True, follows: bool = False, **constants: Any
    ) -> None:
        """Adds a launch of the kernel. The op's main kernel is the last for which `main` is true.

        One that `follows` sets itself up while the launch before it still runs, which saves a microsecond or two.
        """
        if follows:
            self.followers.add(len(self.launches))
        launch = Launch(*kernel._flat(arguments, {name: pinned(x) for name, x in constants.items()}))
        self.launches.append(launch)
        if main:
            self.main = launch

    def clear_spare(self, offsets: View, *arrays: View) -> None:
        """Adds a launch that sets the rows after the last sequence to 0, in arrays of [1, tokens, ...].

        An array whose tokens are not contiguous within themselves must be [1, tokens, heads, dim].
        """
        matrices = []
        for array in arrays:
            tokens, width = array.shape[1], math.prod(array.shape[2:])
            if _has_contiguous_tokens(array):
                matrices.append(self._shown(array, (tokens, width), (array.strides[1], 1)))
            else:
                self.launch(clear_spare_heads, array, offsets, main=False)
        if matrices:
            self.launch(clear_spare, tuple(matrices), offsets, main=False, follows=True)

    def check(self, function: Callable[..., None], *inputs: View | None) -> None:
        """Has each call pass these arrays to the function before it writes anything, unless the first is None."""
        if inputs[0] is not None:
            places = [None if x is None else self.views.index(x) for x in inputs]
            self.checks.append(Check(function, places))

    def fits(self, otherwise: str) -> bool:
        """Whether the launches so far fit the scratchpad. If they do not, they are dropped, with this warning.

        Where registers hold the tiles, the shipped kernels always fit, so nothing is compiled to find out.
        """
        if not self.target.holds_tiles_in_registers:
            try:
                for kernel, arguments, constants in self.launches:
                    kernel._compile(*arguments, machine=self.machine, **constants)
            except OverBudget as error:
                reason = str(error).splitlines()[0]
                warnings.warn(f"{otherwise}: {reason}", PerformanceWarning, stacklevel=1)
                self.launches.clear()
                self.followers.clear()
        return bool(self.launches)


def _has_contiguous_tokens(x: View) -> bool:
    """Whether each token of an array of [batch, tokens, ...] lies in one piece, with its axes in order."""
    contiguous = dense_strides(x.shape)
    return all(step == contiguous[axis] for axis, step in x.steps().items() if axis >= 2)


def addressable(recipe: Recipe, x: View, by_columns: bool | None = None) -> View:
    """The matrices x, or a padded copy of them if the target's fastest copy method cannot address them.

    `by_columns` asks for contiguous columns, or if it is false for contiguous rows. By default either will do.
    """
    if by_columns is None and recipe.target.copy_alignment == 1:
        return x
    down, along = len(x.shape) - 2, len(x.shape) - 1  # the axes that run down a column, and along a row
    storage = x.storage
    if by_columns is None:
        by_columns = storage.inner == down
    inner, outer = (down, along) if by_columns else (along, down)
    if storage.aligned and storage.inner == inner:
        return x

    padded = recipe.part_of_empty(x.shape, x.dtype, _padded_strides(x.shape, inner, outer), inner)
    tile = dict(zip((inner, outer), _TURNING_TILE if storage.inner == outer else _STRAIGHT_TILE))
    recipe.launch(copy, x, padded, BM=tile[down], BN=tile[along])
    return padded


def _padded_strides(shape: Shape, inner: int, outer: int) -> Shape:
    """The strides of matrices that lie one after another, with the `inner` of their two axes contiguous and padded."""
    strides = [1] * len(shape)
    stride = round_up(shape[inner], _PADDING)
    for axis in outer, *reversed(range(len(shape) - 2)):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)
