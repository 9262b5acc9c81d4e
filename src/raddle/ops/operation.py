"""What every op shares: it works out once per geometry which arrays to allocate and which kernels to launch."""

import functools
import inspect
import math
import numbers
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from raddle import machines
from raddle.c_plan import CPlan
from raddle.compiled import MAX_REMEMBERED, Kernel
from raddle.errors import PerformanceWarning
from raddle.ir.types import DType, Shape
from raddle.machines import Machine
from raddle.passes.allocate import OverBudget
from raddle.plan import Plan
from raddle.runtime.arguments import View, describe, device_of, fingerprint, spec
from raddle.runtime.device import device

Run = Callable[[Sequence[Any], list[int]], Any]  # takes the input arrays and their addresses
# Whether tensors have a call's shapes, strides and types; how to get their addresses; its options; its launches.
Guess = tuple[Callable[..., bool], Callable[[Any], int], Any, Run]
Prepared = tuple[Run, list[Guess]]
_GUESSES = 4
_LARGEST_SCALE = 1e30
Check = Callable[[Sequence[Any]], None]  # of the input arrays' contents


class Recipe:
    """An op's launches, on views of its inputs and of the arrays that it allocates. The last is the main one."""

    def __init__(self, inputs: Sequence[View], machine: Machine) -> None:
        self.views, self.machine = list(inputs), machine
        self.launches: list[tuple[Kernel, tuple[Any, ...], dict[str, Any]]] = []

    def empty(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> View:
        view = spec(shape, dtype)
        self.views.append(view if strides is None else replace(view, strides=strides))
        return self.views[-1]

    def launch(self, kernel: Kernel, *arguments: Any, **constants: Any) -> None:
        self.launches.append((kernel, arguments, constants))

    def fits(self, otherwise: str) -> bool:
        """If the launches so far do not, they are dropped, with this warning. Those for Hopper always do."""
        try:
            for kernel, arguments, constants in self.launches if self.machine.works_in_scratchpad else ():
                kernel.compile(*arguments, machine=self.machine, **constants)
        except OverBudget as error:
            warnings.warn(f"{otherwise}: {str(error).splitlines()[0]}", PerformanceWarning, stacklevel=1)
            self.launches.clear()
        return bool(self.launches)


def check_operands(machine: Machine, **views: View) -> None:
    allowed = ("float32", "bfloat16", "float16") if "float32" in machine.operand_types else machine.operand_types
    if {view.dtype.name for view in views.values()} not in ({name} for name in allowed):
        found = ", ".join(f"{name} is {view.dtype}" for name, view in views.items())
        raise TypeError(f"the inputs must all be {' or all '.join(allowed)}, but {found}")


def square_tile(machine: Machine) -> int:
    """For products in the scratchpad: the largest extent of which that holds 16 squares, to 256."""
    return max(
        (n for n in (32, 64, 128, 256) if 16 * 4 * n * n * machine.most_residents <= machine.scratchpad_bytes),
        default=16,
    )


def checked_scale(scale: Any, dim: int) -> float:
    if not isinstance(scale, numbers.Real | None):
        raise TypeError(f"scale must be a number or None, not {type(scale).__name__}")
    if not abs(number := dim**-0.5 if scale is None else float(scale)) <= _LARGEST_SCALE:
        raise ValueError(f"scale must be finite, and at most {_LARGEST_SCALE:g} in size, not {scale}")
    return float(number)


def _allocator(view: View, like: View) -> Callable[[], Any]:
    """On a GPU, it allocates on the current one."""
    if like.library == "torch":
        torch = sys.modules["torch"]
        # What torch's own compiled code allocates with, in half the time of torch.empty_strided.
        make = getattr(torch._C._dynamo.guards, f"_empty_strided_{'cpu' if like.gpu is None else 'cuda'}")
        return functools.partial(make, view.shape, view.strides, getattr(torch, view.dtype.name))
    strides = tuple(step * view.dtype.itemsize for step in view.strides)
    if like.library == "numpy":
        return lambda: np.ndarray(view.shape, view.dtype, np.empty(view.reach[1], np.uint8), 0, strides)
    cupy = sys.modules["cupy"]
    return lambda: cupy.ndarray(view.shape, view.dtype, cupy.cuda.alloc(view.reach[1]), strides)


class Operation:
    """Wraps a function of a recipe, views of the input arrays, and options, which returns views of the results."""

    def __init__(self, function: Callable[..., Any], arrays: int, check: Check | None) -> None:
        functools.update_wrapper(self, function)
        self._function, self._arrays, self._check = function, arrays, check
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self.__signature__ = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        self._names = [parameter.name for parameter in parameters[:arrays]]
        self._prepared: dict[Any, Prepared] = {}
        self._recent: list[Guess] = []

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Torch checks its tensors against a guess in a fraction of the time that their fingerprint takes."""
        if len(arguments) < self._arrays:
            arguments += tuple([options.pop(name, None) for name in self._names[len(arguments) :]])
        inputs, rest = arguments[: self._arrays], (*arguments[self._arrays :], *options.items())
        for fits, address, expected, run in self._recent:
            try:
                same = fits(*inputs) and rest == expected
            except (RuntimeError, ValueError):  # an array in place of an option, which is refused below
                break
            if same and math.gcd(16, *(pointers := [*map(address, inputs)])) == 16:
                return run(inputs, pointers)
        key, pointers = fingerprint(inputs)
        try:
            prepared = self._prepared[*key, rest]
        except (KeyError, TypeError):
            prepared = None
        run, guess = prepared or self._prepare(key, rest, arguments, options)
        self._recent = [*guess, *self._recent][:_GUESSES]
        return run(inputs, pointers)

    def _prepare(self, key: list[Any], rest: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Prepared:
        recipe, results = self._recipe(arguments, options)
        gpu, inputs = device_of(self._names, recipe.views), arguments[: self._arrays]
        run = _runner(recipe, self._arrays, results, gpu)
        if self._check:
            run = functools.partial(_checking, self._check, run)
        if any(getattr(x, "requires_grad", False) for x in inputs):
            run = functools.partial(_without_gradients, run)
        if gpu is None:
            return run, []
        guess: list[Guess] = []
        if all(view.library == "torch" and view.pointer % 16 == 0 for view in recipe.views[: self._arrays] if view):
            guess.append((*_guards(inputs), rest, run))
        if len(self._prepared) >= MAX_REMEMBERED:
            self._prepared.clear()
        return self._prepared.setdefault((*key, rest), (run, guess))

    def plan(self, *arguments: Any, machine: Any = "h100", schedule: Any = None, **options: Any) -> Plan:
        """The plan of the op's main kernel for these arguments, which may be `rd.spec`s."""
        kernel, given, constants = self._recipe(arguments, options, machine)[0].launches[-1]
        return kernel.compile(*given, **constants | {"machine": machine} | ({"schedule": schedule} if schedule else {}))

    def run(self, *arguments: Any, machine: Any, port: str | None = None, **options: Any) -> Any:
        """The op's results for arrays on the CPU, from its C for a machine such as "virgo", through a port."""
        recipe, results = self._recipe(arguments, options, machine)
        if not recipe.machine.works_in_scratchpad or device_of(self._names, recipe.views) is not None:
            raise ValueError("run takes arrays on the CPU, and a machine that compiles to C; for Hopper, call the op")
        inputs = self.__signature__.bind(*arguments, **options)
        inputs.apply_defaults()

        def through_port(kernel: Kernel, *given: Any, **constants: Any) -> None:
            cast(CPlan, kernel.compile(*given, machine=recipe.machine, **constants)).run(*given, port=port)

        if self._check:
            self._check(inputs.args[: self._arrays])
        return _on_cpu(recipe, self._arrays, results, through_port)(inputs.args[: self._arrays], [])

    def _recipe(self, arguments: Sequence[Any], options: dict[str, Any], machine: Any = "h100") -> tuple[Recipe, Any]:
        bound, views = self.__signature__.bind(*arguments, **options), list[Any]()
        bound.apply_defaults()
        for name, x in zip(self._names, bound.args):
            if isinstance(view := describe(name, x), View):
                views.append(replace(view))
            elif x is self.__signature__.parameters[name].default:
                views.append(None)
            else:
                raise TypeError(f"{name} must be an array, not {type(x).__name__}")
        recipe = Recipe(views, machines.machine(machine))
        return recipe, self._function(recipe, *views, *bound.args[self._arrays :], **bound.kwargs)


def _guards(inputs: Sequence[Any]) -> tuple[Callable[..., bool], Callable[[Any], int]]:
    torch, absent = sys.modules["torch"], [x is None for x in inputs]
    present = [x for x in inputs if x is not None]
    check = torch._C._dynamo.guards.TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    if not any(absent):
        return check, torch.Tensor.data_ptr
    return (
        lambda *given: [x is None for x in given] == absent and check(*[x for x in given if x is not None]),
        lambda x: 0 if x is None else x.data_ptr(),
    )


def _checking(check: Check, run: Run, inputs: Sequence[Any], pointers: list[int]) -> Any:
    check(inputs)
    return run(inputs, pointers)


def _without_gradients(run: Run, inputs: Sequence[Any], pointers: list[int]) -> Any:
    if sys.modules["torch"].is_grad_enabled():
        raise NotImplementedError("this op has no backward pass; call it under torch.no_grad()")
    return run(inputs, pointers)


def _results_of(recipe: Recipe, count: int, results: Any) -> tuple[list[Callable[[], Any]], Callable[[list[Any]], Any]]:
    """The first `count` of the recipe's views are the inputs. How to make the others, and to pick the results."""
    allocators = [_allocator(view, recipe.views[0]) for view in recipe.views[count:]]
    return allocators, operator.itemgetter(
        *map(recipe.views.index, results if isinstance(results, tuple) else [results])
    )


def _on_cpu(recipe: Recipe, count: int, results: Any, call: Callable[..., None]) -> Run:
    allocators, returned = _results_of(recipe, count, results)

    def run(inputs: Sequence[Any], pointers: list[int]) -> Any:
        made = [*inputs, *(allocate() for allocate in allocators)]
        arrays = dict(zip(recipe.views, made))
        for kernel, given, constants in recipe.launches:
            call(kernel, *(arrays[x] if isinstance(x, View) else x for x in given), **constants)
        return returned(made)

    return run


def _runner(recipe: Recipe, count: int, results: Any, gpu: int | None) -> Run:
    if gpu is None:
        return _on_cpu(recipe, count, results, operator.call)
    views, like, (allocators, returned) = recipe.views, recipe.views[0], _results_of(recipe, count, results)
    target, launches = device(gpu), []
    for kernel, given, constants in recipe.launches:
        described = [
            replace(x, library=like.library, gpu=gpu) if isinstance(x, View) else describe("", x) for x in given
        ]
        launcher = kernel.compile(*given, **constants)._launcher(described, gpu)
        launcher.set_scalars(given)
        launcher.take_pointers_from([views.index(x) if isinstance(x, View) else -1 for x in given])
        launches.append(launcher.launch)
    address = sys.modules["torch"].Tensor.data_ptr if like.library == "torch" else operator.attrgetter("data.ptr")

    def run(inputs: Sequence[Any], pointers: list[int]) -> Any:
        if not target.is_current():
            with target.current():
                return run(inputs, pointers)
        made = [*inputs]
        for allocate in allocators:
            made.append(array := allocate())
            pointers.append(address(array))
        for launch in launches:
            launch(pointers)
        return returned(made)

    return run


def operation(arrays: int, check: Check | None = None) -> Callable[[Callable[..., Any]], Operation]:
    return lambda function: Operation(function, arrays, check)
