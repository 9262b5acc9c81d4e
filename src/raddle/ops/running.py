"""Turns a recipe into a function that runs it: it allocates the arrays, launches the kernels and picks the results.

Such a function is made once, and a warm call on a GPU does little but call it. So whatever can be worked out in advance
is kept out of the inner functions here.
"""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from raddle.api.arguments import View, as_numpy, describe, is_capturing
from raddle.api.signature import Guard
from raddle.ir.types import Shape, round_up, uint8
from raddle.language.reads import Reads
from raddle.ops.allocation import Maker, makers
from raddle.ops.recipe import Launch, Recipe
from raddle.targets.nvidia.runtime.launch import Launcher

Run = Callable[[Sequence[Any], list[int]], Any]  # takes the input arrays and their addresses, and returns the results

_NO_ARRAY = -1  # in place of an array's index, for a kernel's argument that is a scalar or None
_WORKSPACE_STEP = 256  # bytes, to which arrays that share an allocation are aligned


class NewArrays(NamedTuple):
    """How a run makes its new arrays, and which arrays it returns."""

    allocators: Callable[[], list[Maker]]  # gives what makes an array for each of the recipe's views after the inputs
    layouts: tuple[tuple[Shape, Shape], ...]  # the shape and the strides of each of those
    pick_results: Callable[[list[Any]], Any]  # takes a list with an array for each of the recipe's views


class Call(NamedTuple):
    """One call of an op, with its recipe worked out."""

    recipe: Recipe
    results: View | tuple[View, ...]  # among the recipe's views
    inputs: list[Any]  # the arrays, or None for each that is absent. Their views are the recipe's first
    names: list[str]  # of the inputs, for messages

    def result_views(self) -> tuple[View, ...]:
        """Returns the results as a tuple, even if there is just one."""
        return self.results if isinstance(self.results, tuple) else (self.results,)

    def new_arrays(self) -> NewArrays:
        """Returns how to make and pick the results. It holds no array, since a run outlives the call."""
        views = self.recipe.views
        places = [views.index(result) for result in self.result_views()]
        new = views[len(self.inputs) :]
        layouts = tuple((view.shape, view.strides) for view in new)
        return NewArrays(makers(new, like=views[0]), layouts, operator.itemgetter(*places))


def on_cpu(recipe: Recipe, new_arrays: NewArrays, launch: Callable[..., None]) -> Run:
    """Returns a run for arrays on the CPU, in which `launch(kernel, *arguments, **keywords)` runs each kernel."""
    allocators, layouts, pick_results = new_arrays

    def run(inputs: Sequence[Any], pointers: list[int]) -> Any:
        made = [*inputs, *(allocate(*layout) for allocate, layout in zip(allocators(), layouts))]
        arrays = dict(zip(recipe.views, made))
        for view, base in recipe.bases.items():
            arrays[view] = _shown_as(view, arrays[base])
        for kernel, given, constants in recipe.launches:
            arguments = [arrays[x] if isinstance(x, View) else x for x in given]
            launch(kernel, *arguments, **constants, machine=recipe.machine)
        return pick_results(made)

    return run


def _shown_as(view: View, array: Any) -> Any:
    """Returns a numpy array with the view's shape and strides, in the memory of an array on the CPU."""
    bits = as_numpy(array).view(f"u{view.dtype.itemsize}")  # as_strided loses the types that are added to numpy
    strides = [step * bits.itemsize for step in view.strides]
    return np.lib.stride_tricks.as_strided(bits, view.shape, strides).view(view.dtype)


def on_gpu(recipe: Recipe, new_arrays: NewArrays, gpu: int, reads: Reads) -> Run:
    """Compiles the kernels for the current context of a GPU, and returns a run that launches them.

    It adds to `reads` the Python values that the kernels depend on.
    """
    launchers = launchers_of(recipe, gpu, reads)
    return functools.partial(launching(recipe, new_arrays, launchers), new_arrays.layouts)


def launching(recipe: Recipe, new_arrays: NewArrays, launchers: list[Launcher]) -> Callable[..., Any]:
    """Returns a run on a GPU that first takes the layouts of the new arrays."""
    allocators, _, pick_results = new_arrays
    launches, address_of = [launcher.launch for launcher in launchers], _address_reader(recipe)

    def run(layouts: Sequence[tuple[Shape, Shape]], inputs: Sequence[Any], pointers: list[int]) -> Any:
        made = [*inputs]
        for allocate, (shape, strides) in zip(allocators(), layouts):
            array = allocate(shape, strides)
            made.append(array)
            pointers.append(address_of(array))
        for launch in launches:
            launch(pointers)
        return pick_results(made)

    return run


def launching_in_one_workspace(call: Call, launchers: list[Launcher]) -> tuple[Any, Callable[..., Any]]:
    """Returns layouts, and a run that first takes them, as `launching` does. But it allocates fewer arrays.

    Those that are no results lie one after another in a single array, since each allocation takes the host's time.
    """
    new, results = call.recipe.views[len(call.inputs) :], call.result_views()
    own, shared = [view for view in new if view in results], [view for view in new if view not in results]
    if len(shared) < 2:
        new_arrays = call.new_arrays()
        return new_arrays.layouts, launching(call.recipe, new_arrays, launchers)

    *starts, size = itertools.accumulate((round_up(view.reach[1], _WORKSPACE_STEP) for view in shared), initial=0)
    allocated = [*own, View((size,), uint8, (1,))]
    owners = [own.index(view) if view in own else -1 for view in new]
    offsets = tuple(0 if view in own else starts[shared.index(view)] for view in new)
    allocators, address_of = makers(allocated, like=call.recipe.views[0]), _address_reader(call.recipe)
    pick_results = operator.itemgetter(*map([*call.recipe.views[: len(call.inputs)], *own].index, results))
    launches = [launcher.launch for launcher in launchers]

    def run(layouts: Any, inputs: Sequence[Any], pointers: list[int]) -> Any:
        of_arrays, offsets = layouts
        made = [allocate(shape, strides) for allocate, (shape, strides) in zip(allocators(), of_arrays)]
        addresses = [*map(address_of, made)]
        pointers += [addresses[owner] + offset for owner, offset in zip(owners, offsets)]
        for launch in launches:
            launch(pointers)
        return pick_results([*inputs, *made])

    return (tuple((view.shape, view.strides) for view in allocated), offsets), run


def _address_reader(recipe: Recipe) -> Callable[[Any], int]:
    """Returns a function that gives the address of an array of the call's library."""
    if recipe.views[0].library == "torch":
        return cast(Callable[[Any], int], sys.modules["torch"].Tensor.data_ptr)
    return operator.attrgetter("data.ptr")


def launchers_of(recipe: Recipe, gpu: int, reads: Reads) -> list[Launcher]:
    """Returns what launches each of the recipe's kernels."""
    launchers = [_launcher_of(recipe, launch, gpu, reads) for launch in recipe.launches]
    for place, launcher in enumerate(launchers):
        launcher.chain(leads=place + 1 in recipe.followers)
    return launchers


def _launcher_of(recipe: Recipe, launch: Launch, gpu: int, reads: Reads) -> Launcher:
    """Returns what launches one kernel, given an address for each of the recipe's views."""
    kernel, given, constants = launch
    library = recipe.views[0].library
    described = [replace(x, library=library, gpu=gpu) if isinstance(x, View) else describe("", x) for x in given]
    kernel_reads, plan = kernel._compile(*given, **constants, machine=recipe.machine)
    reads.update(kernel_reads)
    launcher = plan._launcher(described, gpu)
    launcher.set_varying_scalars(given)
    launcher.take_pointers_from([_index_of_memory(recipe, x) for x in given])
    return launcher


def _index_of_memory(recipe: Recipe, argument: Any) -> int:
    """Returns which of the recipe's views has the memory of a kernel's argument."""
    if not isinstance(argument, View):
        return _NO_ARRAY
    return recipe.views.index(recipe.bases.get(argument, argument))


def checking_contents(recipe: Recipe, run: Run) -> Run:
    """Returns a run that first makes the recipe's checks of what the inputs hold.

    Contents differ from call to call, so each call reads them. But nothing can be read while a graph is captured.
    """
    if not recipe.checks:
        return run

    def checking(inputs: Sequence[Any], pointers: list[int]) -> Any:
        check_contents(recipe, inputs)
        return run(inputs, pointers)

    return checking


def check_contents(recipe: Recipe, inputs: Sequence[Any]) -> None:
    """Makes those checks."""
    if not is_capturing(inputs[0]):
        for check, places in recipe.checks:
            check(*[None if place is None else inputs[place] for place in places])


def checking_overlaps(guard: Guard, run: Run) -> Run:
    """Returns a run that first shows the inputs' addresses to the guard."""

    def guarded(inputs: Sequence[Any], pointers: list[int]) -> Any:
        guard(pointers)
        return run(inputs, pointers)

    return guarded


def unless_recorded(run: Run) -> Run:
    """Returns a run for inputs that require gradients. While autograd records, it only returns NotImplemented."""

    def without_gradients(inputs: Sequence[Any], pointers: list[int]) -> Any:
        if sys.modules["torch"].is_grad_enabled():
            return NotImplemented
        return run(inputs, pointers)

    return without_gradients
