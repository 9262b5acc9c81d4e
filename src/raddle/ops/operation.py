"""What every op shares: it works out once per geometry which arrays to allocate and which kernels to launch."""

import functools
import inspect
import itertools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, cast, get_args

import numpy as np

from raddle import machines
from raddle.api.arguments import View, as_numpy, describe, device_of, fingerprint, is_capturing
from raddle.api.kernel import Kernel, remember
from raddle.api.plan import Plan
from raddle.api.signature import Arguments, Guard
from raddle.language.constants import strict_function
from raddle.language.reads import Reads
from raddle.ops.allocation import Maker, makers
from raddle.ops.checks import refuse_bool_scales, strict_scale
from raddle.ops.recipe import Recipe
from raddle.targets.chips.plan import CPlan
from raddle.targets.nvidia.runtime.device import in_each_context

Run = Callable[[Sequence[Any], list[int]], Any]  # takes the input arrays and their addresses
Addresses = Callable[[Sequence[Any]], list[int] | None]  # of tensors, if they have a call's shapes, strides and types
Guess = tuple[Addresses, Any, Run]  # with that call's options and launches
Prepared = tuple[Run, list[Guess]]
_GUESSES = 4


class Operation:
    """Wraps a function of a recipe, views of the input arrays, and options, which returns views of the results.

    Its first parameters are arrays. So may be those keyword-only ones whose annotation has `View`.
    """

    def __init__(self, function: Callable[..., Any], arrays: int) -> None:
        functools.update_wrapper(self, function)
        self._function, self._name, self._arrays = function, function.__name__, arrays
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self.__signature__ = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        self._names = [parameter.name for parameter in parameters[:arrays]]
        self._keywords = {p.name for p in parameters[arrays:] if View in get_args(p.annotation)}
        self._prepared: dict[Any, list[tuple[Reads, Prepared]]] = {}
        self._recent: list[Guess] = []

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        torch = sys.modules.get("torch")
        watched = torch and (
            torch.compiler.is_compiling()
            or torch._C._is_any_autocast_enabled()
            or torch.autograd.forward_ad._current_level >= 0  # tensors may have tangents
        )
        if not watched and (results := self._eagerly(arguments, options)) is not NotImplemented:
            return results
        from raddle.ops import library  # here, since it needs torch

        return library.call(self._name, arguments, options)

    def _eagerly(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Torch checks its tensors against a guess in a fraction of the time that their fingerprint takes.

        If autograd or a transform such as `torch.vmap` has to see the call, nothing runs, and the result is
        NotImplemented. No guess fits under a transform, since torch's check covers the thread's dispatch state too.
        """
        if len(arguments) < self._arrays and not options:
            arguments += (None,) * (self._arrays - len(arguments))
        elif len(arguments) < self._arrays:
            options = options.copy()
            arguments += tuple([options.pop(name, None) for name in self._names[len(arguments) :]])
        inputs, rest = arguments[: self._arrays], arguments[self._arrays :]
        if options and self._keywords.isdisjoint(options):
            rest += (*options.items(),)
        elif options:
            arrays, others = self._arrays_among(options, lambda name, x: ...)
            inputs, rest = (*inputs, *arrays), (*rest, *others.items())
        for addresses, expected, run in self._recent:
            try:
                found = addresses(inputs) if expected == rest else None
            except (RuntimeError, ValueError):  # an array in place of an option, which is refused below
                break
            if found and math.gcd(16, *found) == 16:
                return run(inputs, found)
        if _is_transformed(inputs[0]):
            return NotImplemented
        key, pointers = fingerprint(inputs)
        try:
            known = self._prepared.get((*key, rest), [])
        except TypeError:
            known = []
        prepared = next((x for reads, x in known if reads.unchanged()), None)
        run, guess = prepared or self._prepare(key, rest, arguments, options)
        self._recent = [*guess, *self._recent][:_GUESSES]
        return run(inputs, pointers)

    def _arrays_among(
        self, options: dict[str, Any], stand_in: Callable[[str, Any], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Those arrays, and the options with a stand-in for each."""
        arrays, others = list[Any](), dict(options)
        for name, x in options.items():
            if name in self._keywords and isinstance(x, tuple):
                arrays += x
                others[name] = tuple([stand_in(name, each) for each in x])
            elif name in self._keywords and not isinstance(x, numbers.Real | None):
                arrays.append(x)
                others[name] = stand_in(name, x)
        return arrays, others

    def _prepare(self, key: list[Any], rest: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Prepared:
        recipe, results, inputs, names = self._recipe(arguments, options)
        gpu, reads = device_of(names, recipe.views), Reads()
        guard = self._guard(recipe, names)
        run = _checked(recipe, _runner(recipe, len(inputs), results, gpu, reads))
        if recipe.updated and gpu is not None:
            run = functools.partial(_guarded, guard, run)
        if any(getattr(x, "requires_grad", False) for x in inputs):
            run = functools.partial(_without_gradients, run)
        if gpu is None:
            return run, []
        guess: list[Guess] = []
        rest = self._strict(rest)
        if all(view.library == "torch" and view.pointer % 16 == 0 for view in recipe.views[: len(inputs)] if view):
            guess.append((_addresses_if_alike(inputs, reads), rest, run))
        remember(self._prepared, (*key, rest), reads, (run, guess))
        return run, guess

    def _strict(self, rest: tuple[Any, ...]) -> tuple[Any, ...]:
        """A call's options, as later calls are compared with them.

        A scale of 1 must not let one of True through, nor an epilogue another that merely equals it.
        """
        names = list(self.__signature__.parameters)[self._arrays :]
        strict = []
        for name, option in zip(names, rest):
            if type(option) is tuple:  # it was given by keyword
                strict.append((option[0], strict_function(strict_scale(*option))))
            else:
                strict.append(strict_function(strict_scale(name, option)))
        return tuple(strict)

    def _guard(self, recipe: Recipe, names: list[str]) -> Guard:
        """Refuses an updated array that overlaps another input; and returns that check, for other addresses."""
        call = Arguments(self._name, names, recipe.views[: len(names)])
        return call.guard([*map(recipe.views.index, recipe.updated)], call.views)

    def plan(self, *arguments: Any, machine: Any = "h100", schedule: Any = None, **options: Any) -> Plan:
        """The plan of the op's main kernel for these arguments, which may be `rd.spec`s."""
        kernel, given, constants = self._recipe(arguments, options, machine)[0].main
        return kernel.compile(*given, **constants | {"machine": machine} | ({"schedule": schedule} if schedule else {}))

    def run(self, *arguments: Any, machine: Any, port: str | None = None, schedule: Any = None, **options: Any) -> Any:
        """The op's results for arrays on the CPU, from its C for a machine such as "virgo", through a port."""
        recipe, results, inputs, names = self._recipe(arguments, options, machine)
        if not recipe.machine.works_in_scratchpad or device_of(names, recipe.views) is not None:
            raise ValueError("run takes arrays on the CPU, and a machine that compiles to C; for Hopper, call the op")
        self._guard(recipe, names)
        if schedule:
            recipe.main[2]["schedule"] = schedule

        def through_port(kernel: Kernel, *given: Any, **constants: Any) -> None:
            cast(CPlan, kernel.compile(*given, machine=recipe.machine, **constants)).run(*given, port=port)

        return _checked(recipe, _on_cpu(recipe, len(inputs), results, through_port))(inputs, [])

    def _recipe(
        self, arguments: Sequence[Any], options: dict[str, Any], machine: Any = "h100"
    ) -> tuple[Recipe, Any, list[Any], list[str]]:
        """With the views of its results, and the input arrays and their names."""
        bound, views, names = self.__signature__.bind(*arguments, **options), list[Any](), list[str]()

        def viewed(name: str, x: Any) -> View | None:
            absent = x is None and self.__signature__.parameters[name].default is None
            if not isinstance(view := describe(name, x), View) and not absent:
                raise TypeError(f"{name} must be an array, not {type(x).__name__}")
            names.append(name if name not in names else f"{name}[{len(names) - names.index(name)}]")
            views.append(replace(view) if isinstance(view, View) else None)
            return cast(View, views[-1])

        bound.apply_defaults()
        refuse_bool_scales(bound.arguments)
        given = list(map(viewed, self._names, bound.args))
        arrays, keywords = self._arrays_among({name: options[name] for name in options if name in bound.kwargs}, viewed)
        for name in self._keywords & keywords.keys():
            _check_kind(name, keywords[name], get_args(self._function.__annotations__[name]))
        recipe = Recipe(views, machines.machine(machine))
        results = self._function(recipe, *given, *bound.args[self._arrays :], **keywords)
        return recipe, results, [*bound.args[: self._arrays], *arrays], names


def _is_transformed(x: Any) -> bool:
    """Whether it is a tensor, and `torch.vmap` or a transform of `torch.func` is active."""
    torch = sys.modules.get("torch")
    return bool(torch and torch._C._are_functorch_transforms_active() and isinstance(x, torch.Tensor))


def _check_kind(name: str, x: Any, kinds: tuple[Any, ...]) -> None:
    """Of an option that may have arrays, which are views by now."""
    if ... in kinds and not isinstance(x, tuple):
        raise TypeError(f"{name} must be a tuple of arrays")
    if ... not in kinds and not (isinstance(x, View | None) or (float in kinds and isinstance(x, numbers.Real))):
        raise TypeError(f"{name} must be an array{' or a number' * (float in kinds)}, not {type(x).__name__}")


def _addresses_if_alike(inputs: Sequence[Any], reads: Reads) -> Addresses:
    """A function that gives the addresses of other inputs, if they are like these and `reads` are unchanged."""
    torch, is_given = sys.modules["torch"], [x is not None for x in inputs]
    tensors = itertools.compress(inputs, is_given)
    fit = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    absent, address = [place for place, x in enumerate(inputs) if x is None], torch.Tensor.data_ptr

    def addresses(others: Sequence[Any]) -> list[int] | None:
        for place in absent:
            if others[place] is not None:
                return None
        tensors = [*itertools.compress(others, is_given)] if absent else others
        if not fit(*tensors) or (reads and not reads.unchanged()):
            return None
        found = [*map(address, tensors)]
        for place in absent:
            found.insert(place, 0)
        return found

    return addresses


def _checked(recipe: Recipe, run: Run) -> Run:
    """Contents differ from call to call, so each call reads them; but nothing can be read while a graph is captured."""

    def checking(inputs: Sequence[Any], pointers: list[int]) -> Any:
        for check, places in () if is_capturing(inputs[0]) else recipe.checks:
            check(*[None if place is None else inputs[place] for place in places])
        return run(inputs, pointers)

    return checking if recipe.checks else run


def _guarded(guard: Guard, run: Run, inputs: Sequence[Any], pointers: list[int]) -> Any:
    guard(pointers)
    return run(inputs, pointers)


def _without_gradients(run: Run, inputs: Sequence[Any], pointers: list[int]) -> Any:
    return NotImplemented if sys.modules["torch"].is_grad_enabled() else run(inputs, pointers)


def _results_of(recipe: Recipe, count: int, results: Any) -> tuple[Callable[[], list[Maker]], Callable[..., Any]]:
    """The first `count` of the recipe's views are the inputs. How to make the others, and to pick the results."""
    return makers(recipe.views[count:], recipe.views[0]), operator.itemgetter(
        *map(recipe.views.index, results if isinstance(results, tuple) else [results])
    )


def _on_cpu(recipe: Recipe, count: int, results: Any, call: Callable[..., None]) -> Run:
    allocators, returned = _results_of(recipe, count, results)

    def run(inputs: Sequence[Any], pointers: list[int]) -> Any:
        made = [*inputs, *(allocate() for allocate in allocators())]
        arrays = dict(zip(recipe.views, made))
        for view, base in recipe.bases.items():
            bits = as_numpy(arrays[base]).view(f"u{view.dtype.itemsize}")  # as_strided loses numpy's added types
            strides = [step * bits.itemsize for step in view.strides]
            arrays[view] = np.lib.stride_tricks.as_strided(bits, view.shape, strides).view(view.dtype)
        for kernel, given, constants in recipe.launches:
            call(kernel, *(arrays[x] if isinstance(x, View) else x for x in given), **constants)
        return returned(made)

    return run


def _runner(recipe: Recipe, count: int, results: Any, gpu: int | None, reads: Reads) -> Run:
    """It adds to `reads` what the launches depend on."""
    if gpu is None:
        return _on_cpu(recipe, count, results, operator.call)
    return in_each_context(gpu, functools.partial(_on_gpu, recipe, count, results, gpu, reads))


def _on_gpu(recipe: Recipe, count: int, results: Any, gpu: int, reads: Reads) -> Run:
    views, like, (allocators, returned) = recipe.views, recipe.views[0], _results_of(recipe, count, results)
    launches = []
    for kernel, given, constants in recipe.launches:
        described = [
            replace(x, library=like.library, gpu=gpu) if isinstance(x, View) else describe("", x) for x in given
        ]
        own, plan = kernel._compile(*given, **constants)
        reads.update(own)
        launcher = plan._launcher(described, gpu)
        launcher.set_scalars(given)
        launcher.take_pointers_from([views.index(recipe.bases.get(x, x)) if isinstance(x, View) else -1 for x in given])
        launches.append(launcher.launch)
    address = sys.modules["torch"].Tensor.data_ptr if like.library == "torch" else operator.attrgetter("data.ptr")

    def run(inputs: Sequence[Any], pointers: list[int]) -> Any:
        made = [*inputs]
        for allocate in allocators():
            made.append(array := allocate())
            pointers.append(address(array))
        for launch in launches:
            launch(pointers)
        return returned(made)

    return run


def operation(arrays: int) -> Callable[[Callable[..., Any]], Operation]:
    return lambda function: Operation(function, arrays)


def backward_of(forward: Operation) -> Callable[[Callable[..., Any]], Operation]:
    """Decorates a function of a recipe, that op's arguments as a namespace, and more arrays by keyword."""
    return functools.partial(_backward, forward)


def _backward(forward: Operation, function: Callable[..., Any]) -> Operation:
    inherited, added = inspect.signature(forward._function), [*inspect.signature(function).parameters.values()][2:]

    def whole(recipe: Recipe, *arguments: Any, **options: Any) -> Any:
        own = {parameter.name: options.pop(parameter.name, None) for parameter in added}
        (bound := inherited.bind(recipe, *arguments, **options)).apply_defaults()
        return function(recipe, SimpleNamespace(**bound.arguments), **own)

    whole.__name__ = function.__name__
    whole.__annotations__ = forward._function.__annotations__ | function.__annotations__
    vars(whole)["__signature__"] = inspect.Signature([*inherited.parameters.values(), *added])
    return Operation(whole, forward._arrays)
