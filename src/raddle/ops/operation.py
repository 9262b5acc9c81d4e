"""What every op shares: the way from a call to its kernels.

An op is a function that fills in a `Recipe`: which arrays to allocate, and which kernels to launch. It sees only views
of the arrays, so one recipe serves every call with the same geometry, that is the same shapes, strides and types.

    op(...) -> `library`, if torch has to see the call, as for autograd or torch.compile. That comes back to `_eagerly`
            -> `_eagerly` -> a recent call's run, if torch finds the tensors alike
                          -> any earlier call's run, by the arrays' geometry
                          -> a template, if an earlier call differed only in its sizes (`api/resizing.py`)
                          -> `_prepare`, which works out the recipe and makes a run of it
"""

import functools
import inspect
import math
import numbers
import operator
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast, get_args

from raddle.api.arguments import ALIGNMENT, View, describe, device_of, fingerprint, holder_of, is_wrapper
from raddle.api.hardware import machine_for
from raddle.api.kernel import Kernel, remember
from raddle.api.plan import Plan
from raddle.api.resizing import UNSERVED, Resizer, Traced
from raddle.api.signature import Arguments, Guard
from raddle.language.constants import strict_function
from raddle.language.reads import Reads
from raddle.ops import likeness, running, versions
from raddle.ops.checks import refuse_bool_scales, strict_scale
from raddle.ops.interfaces import AnyMachine, Choices
from raddle.ops.likeness import Addresses
from raddle.ops.recipe import Recipe
from raddle.ops.registry import OPERATIONS
from raddle.ops.running import Call, Run
from raddle.targets.nvidia.runtime.device import in_each_context

# A recent call: the test of the tensors, its other arguments, and its run. A plain tuple is the fastest to unpack.
Guess = tuple[Addresses, Any, Run]
Pair = tuple[int, int]
Interface = TypeVar("Interface")

_GUESSES = 4  # recent calls that are tried before the fingerprint is taken
_HELP_WIDTH = 116  # columns of the signature in a docstring, which `help` indents
_METHODS = "`.plan(...)` gives its main kernel's plan, and `.run(...)` runs it for a chip. Both take `schedule=`."
# Every op takes this after its own parameters. Its function sees it as the recipe's machine.
_MACHINE = inspect.Parameter("machine", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=AnyMachine | None)


class Prepared(NamedTuple):
    """How to run the calls of one geometry."""

    run: Run
    guess: Guess | None  # if the inputs are aligned tensors on a GPU
    reads: Reads


def _still_good(known: list[tuple[Reads, Prepared]]) -> Prepared | None:
    """The one for which the Python values that the kernels read are what they were."""
    for reads, prepared in known:
        if reads.unchanged():
            return prepared
    return None


def _is_torch_imported() -> bool:
    """Whether the program uses torch. Raddle never imports it first."""
    return sys.modules.get("torch") is not None


# torch.compile is to call that, and not trace it. It would go through `sys.modules`, and fail if anything were imported
# meanwhile. This is the mark that `torch.compiler.assume_constant_result` leaves.
vars(_is_torch_imported)["_dynamo_marked_constant"] = True


class Operation:
    """An op. Call it to run it on the arrays' GPU, or in the simulator if they are on the CPU."""

    def __init__(
        self, function: Callable[[Recipe, Any], Any], arguments_class: type, arrays: int, may_share: Pair | None = None
    ) -> None:
        """Wraps a function that fills in a recipe. `operation` explains the parameters."""
        functools.update_wrapper(self, function)
        self._function, self._name = function, function.__name__
        self._arguments_class = arguments_class
        self._parameters = {**inspect.signature(arguments_class).parameters, "machine": _MACHINE}
        parameters = list(self._parameters.values())
        # The annotations speak of views, which a caller never has.
        self.__signature__ = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])

        self._arrays, self._may_share = arrays, may_share
        self._array_names = [each.name for each in parameters[:arrays]]
        self._array_options = {each.name for each in parameters[arrays:] if View in get_args(each.annotation)}
        self._tuple_options = [
            name for name in self._array_options if ... in get_args(self._parameters[name].annotation)
        ]

        self._prepared: dict[Any, list[tuple[Reads, Prepared]]] = {}  # by fingerprint and other arguments
        self._recent: list[Guess] = []  # the latest first
        self._resizer = Resizer()

    # A warm call takes about 9 microseconds on the host, and is a row of the benchmarks. `__call__`, `_eagerly` and the
    # run are all of it, so keep them lean: they bind no signature, and are not split into more functions.
    # torch.compile traces `__call__` too, and torch 2.11 cannot trace `locals()`.

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Runs the op, and returns its results."""
        torch_must_see_it = False
        if _is_torch_imported():
            import torch

            torch_must_see_it = (
                torch.compiler.is_compiling()
                or torch._C._is_any_autocast_enabled()
                or torch.autograd.forward_ad._current_level >= 0  # tensors may have tangents
                or options.get("dropout", False)  # its seed comes from torch's generator
            )
        if not torch_must_see_it:
            results = self._eagerly(arguments, options)
            if results is not NotImplemented:
                return results
        from raddle.ops import library  # here, since it needs torch

        return library.call(self._name, arguments, options)

    def _eagerly(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Runs the op at once, without torch's dispatcher, and returns its results.

        If autograd, a transform such as `torch.vmap` or a class such as DTensor has to see the call, nothing runs, and
        the result is NotImplemented.
        """
        # Give each of the first arrays by position.
        if len(arguments) < self._arrays and not options:
            arguments += (None,) * (self._arrays - len(arguments))
        elif len(arguments) < self._arrays:
            options = options.copy()
            arguments += tuple([options.pop(name, None) for name in self._array_names[len(arguments) :]])

        # Part all the arrays from the rest. There, a keyword is a pair of its name and its value.
        inputs, rest = arguments[: self._arrays], arguments[self._arrays :]
        if options and self._array_options.isdisjoint(options):
            rest += (*options.items(),)
        elif options:
            arrays, others = self._arrays_among(options, _placeholder)
            for name in self._tuple_options:
                if isinstance(given := options.get(name), tuple) and len(given) > 1:
                    others[name] = _aliases(given)
            inputs, rest = (*inputs, *arrays), (*rest, *others.items())

        # Torch checks its tensors against a guess in a fraction of the time that their fingerprint takes.
        # No guess fits under a transform, since torch's check covers the thread's dispatch state too.
        for addresses, expected, run in self._recent:
            try:
                found = addresses(inputs) if expected == rest else None
            except (RuntimeError, ValueError):  # an array in place of an option, which is refused below
                break
            if found and math.gcd(ALIGNMENT, *found) == ALIGNMENT:
                return run(inputs, found)
        return self._by_geometry(inputs, rest, arguments, options)

    def _by_geometry(
        self, inputs: tuple[Any, ...], rest: tuple[Any, ...], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """Does the rest of the work of `_eagerly`, for a call that is like none of the recent ones."""
        given = inputs, arguments, options
        try:
            read = self._resizer.read(rest, inputs)
        except TypeError:  # an option cannot be hashed
            read = None

        # If a reader knows the tensors, they need no fingerprint.
        if read:
            key, pointers = read
            known = self._prepared.get(key)
            if known and (prepared := _still_good(known)):
                return self._run_and_guess(prepared, inputs, pointers)
            if not known and (results := self._resizer.serve_read(key, given, pointers)) is not UNSERVED:
                self._recent = self._recent[:1]  # sizes are changing, and each guess that fails takes time
                return results

        if _is_transformed(inputs[0]):
            return NotImplemented
        geometry, pointers = fingerprint(inputs)
        pair = self._may_share
        kind = rest, pair and pointers[pair[0]] == pointers[pair[1]]
        try:
            known = self._prepared.get((*geometry, kind), [])
        except TypeError:
            known = None
        prepared = _still_good(known or [])
        if prepared is None and known is not None and not read:  # with a reader, the templates have been tried
            results = self._resizer.serve(geometry, [], kind, given, pointers)
            if results is not UNSERVED:
                return results
        if prepared is None and _has_wrapper(inputs):
            return NotImplemented
        prepared = prepared or self._prepare(geometry, kind, arguments, options)
        if read:
            remember(self._prepared, key, prepared.reads, prepared)
        return self._run_and_guess(prepared, inputs, pointers)

    def _run_and_guess(self, prepared: Prepared, inputs: tuple[Any, ...], pointers: list[int]) -> Any:
        """Runs a prepared call, and makes it the first guess for the next."""
        if prepared.guess:
            self._recent = [prepared.guess, *self._recent][:_GUESSES]
        return prepared.run(inputs, pointers)

    def plan(
        self,
        *arguments: Any,
        machine: AnyMachine | None = None,
        schedule: Choices | None = None,
        **options: Any,
    ) -> Plan:
        """Returns the plan of the op's main kernel. It needs no GPU.

        Args:
            arguments: The op's arguments. Any array may be an `rd.spec`.
            machine: The name of a machine, the path of its TOML file, or what `rd.machine` returns. By default it
                is the one that a call would get.
            schedule: Choices for the main kernel. The compiler makes those that it leaves out.
            options: The op's keywords.
        """
        recipe = self._recipe(arguments, options, machine).recipe
        kernel, given, constants = recipe.main
        return kernel.compile(*given, **with_choices(constants, schedule), machine=recipe.machine)

    def run(
        self,
        *arguments: Any,
        machine: AnyMachine,
        port: str | None = None,
        schedule: Choices | None = None,
        **options: Any,
    ) -> Any:
        """Runs the op's C for another chip, on arrays on the CPU, and returns its results.

        Args:
            arguments: The op's arguments.
            machine: A machine that compiles to C, such as "virgo", given as for `plan`.
            port: What the C runs on, such as "host". By default it is the machine's own port. docs/chips.md lists them.
            schedule: Choices for the main kernel. The compiler makes those that it leaves out.
            options: The op's keywords.
        """
        call = self._recipe(arguments, options, machine)
        recipe = call.recipe
        if recipe.target.plan_class._runs_on_gpu or device_of(call.names, recipe.views) is not None:
            raise ValueError("run takes arrays on the CPU, and a machine that compiles to C; for a GPU, call the op")
        self._refuse_overlaps(call)
        recipe.main.constants.update(with_choices(recipe.main.constants, schedule))

        def through_port(kernel: Kernel, *given: Any, **constants: Any) -> None:
            kernel.compile(*given, **constants).run(*given, port=port)

        run = running.checking_contents(recipe, running.on_cpu(recipe, call.new_arrays(), through_port))
        return run(call.inputs, [])

    def _check(self, *arguments: Any, **options: Any) -> None:
        """Refuses what a call would, and runs nothing."""
        call = self._recipe(arguments, options)
        self._refuse_overlaps(call)
        running.check_contents(call.recipe, call.inputs)

    def _prepare(self, geometry: list[Any], kind: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Prepared:
        """Works out how to run a call. If that is on a GPU, it is remembered under the geometry and the kind.

        The kind is a pair: the arguments that are no arrays, and whether the two that may share their memory do.
        """
        call = self._recipe(arguments, options)
        gpu = device_of(call.names, call.recipe.views)
        guard = self._refuse_overlaps(call)
        reads = Reads()

        run = running.checking_contents(call.recipe, _runner(call, gpu, reads))
        if call.recipe.updated and gpu is not None:
            run = running.checking_overlaps(guard, run)
        run = versions.counting_writes(call, run)
        if _has_gradients(call):
            run = running.unless_recorded(run)
        if gpu is None:
            return Prepared(run, None, reads)

        rest, is_shared = kind
        rest = self._strict(rest)
        kind, guess = (rest, is_shared), None
        if _has_aligned_tensors(call):
            addresses = likeness.addresses_if_alike(call.inputs, reads)
            if self._may_share and call.recipe.minds_sharing:
                addresses = likeness.if_shared_alike(addresses, *self._may_share, is_shared)
            guess = addresses, rest, run
        prepared = Prepared(run, guess, reads)
        remember(self._prepared, (*geometry, kind), reads, prepared)
        tracing = functools.partial(self._trace, call, arguments, options, gpu)
        views = call.recipe.views[: len(call.inputs)]
        family = self._resizer.learn(geometry, [], kind, views, tracing)
        if guess and family.templates and all(view.pointer for view in views if view):  # a reader takes no empty tensor
            addresses = likeness.addresses_if_alike(call.inputs, Reads(), family.varying)
            if self._may_share:
                addresses = likeness.if_shared_alike(addresses, *self._may_share, is_shared)
            self._resizer.add_reader(rest, family, likeness.reader(call.inputs, addresses, family.varying))
        return prepared

    def _trace(
        self, plain: Call, arguments: Sequence[Any], options: dict[str, Any], gpu: int, views: list[Any], _: Any
    ) -> Traced:
        """Prepares a call again, with these views, whose sizes vary, in place of its arrays."""
        among_options = iter(views[self._arrays :])
        _, options = self._arrays_among(options, lambda name, array: next(among_options))
        call, reads = self._recipe([*views[: self._arrays], *arguments[self._arrays :]], options), Reads()
        recipe = call.recipe
        launchers = running.launchers_of(recipe, gpu, reads)
        of_new_arrays, launch = running.launching_in_one_workspace(call, launchers)
        launch = versions.counting_writes(plain, launch)
        has_checks, has_gradients = bool(recipe.checks), _has_gradients(plain)

        def run(layouts: Any, given: Sequence[Any], pointers: list[int]) -> Any:
            inputs, arguments, options = given
            if has_gradients and sys.modules["torch"].is_grad_enabled():
                return NotImplemented
            if has_checks:  # they hold sizes, so they are made afresh. They wait for the GPU anyway
                running.check_contents(self._recipe(arguments, options).recipe, inputs)
            return launch(layouts, inputs, pointers)

        described, updated = self._inputs_of(call)
        return Traced(gpu, reads, launchers, described.separation(updated, described.views), of_new_arrays, run)

    def _recipe(self, arguments: Sequence[Any], options: dict[str, Any], machine: AnyMachine | None = None) -> Call:
        """Checks a call's arguments, and has the op's function work out its recipe.

        The machine may be among the options too.
        """
        try:
            bound = self.__signature__.bind(*arguments, **options)
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        refuse_bool_scales(bound.arguments)
        first_arrays, positional_options = bound.args[: self._arrays], bound.args[self._arrays :]
        keyword_only = bound.kwargs
        keywords = {name: x for name, x in options.items() if name in keyword_only}  # in the order of the call
        machine = keywords.pop("machine", machine)

        inputs = _Inputs(self._parameters)
        first_views = [inputs.add(name, x) for name, x in zip(self._array_names, first_arrays)]
        more_arrays, keywords = self._arrays_among(keywords, inputs.add)
        for name, x in keywords.items():
            if name in self._array_options:
                _check_kind(self._parameters[name], x)

        recipe = Recipe(cast(list[View], inputs.views), machine_for(machine, holder_of(inputs.views)))
        results = self._function(recipe, self._arguments_class(*first_views, *positional_options, **keywords))
        return Call(recipe, results, [*first_arrays, *more_arrays], inputs.names)

    def _arrays_among(
        self, options: dict[str, Any], stand_in: Callable[[str, Any], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Returns the arrays among the options, and the options with `stand_in(name, array)` in place of each."""
        arrays: list[Any] = []
        others = dict(options)
        for name, x in options.items():
            if name not in self._array_options:
                continue
            if isinstance(x, tuple):
                arrays += x
                others[name] = tuple([stand_in(name, each) for each in x])
            elif x is not None and not _is_number(type(x)):
                arrays.append(x)
                others[name] = stand_in(name, x)
        return arrays, others

    def _strict(self, rest: tuple[Any, ...]) -> tuple[Any, ...]:
        """Returns a call's arguments that are no arrays, in the form that later calls are compared with.

        A scale of 1 must not let one of True through, nor an epilogue another that merely equals it.
        """
        names = list(self._parameters)[self._arrays :]
        strict = []
        for name, option in zip(names, rest):
            if type(option) is tuple:  # it was given by keyword
                keyword, value = option
                strict.append((keyword, strict_function(strict_scale(keyword, value))))
            else:
                strict.append(strict_function(strict_scale(name, option)))
        return tuple(strict)

    def _refuse_overlaps(self, call: Call) -> Guard:
        """Refuses an updated array that overlaps another input. Returns that check, for other addresses."""
        inputs, updated = self._inputs_of(call)
        return inputs.guard(updated, inputs.views)

    def _inputs_of(self, call: Call) -> tuple[Arguments, list[int]]:
        """Returns a call's inputs, and the places of those that it updates."""
        views = call.recipe.views
        inputs = Arguments(self._name, call.names, views[: len(call.names)])
        return inputs, [views.index(view) for view in call.recipe.updated]


def operation(
    arguments_class: type, arrays: int, may_share: Pair | None = None
) -> Callable[[Callable[[Recipe, Any], Any]], Operation]:
    """Makes an op of a function that fills in a recipe, and returns the views of the results.

    The function takes the recipe and the op's arguments, with a `View` for each array. They come as an instance of
    `arguments_class`, a dataclass whose fields are the op's parameters. So many of the first are `arrays`. So may be
    those keyword-only ones whose annotation has `View`. The function may ask whether the two arrays at the places
    `may_share` start together.
    """

    def decorate(function: Callable[[Recipe, Any], Any]) -> Operation:
        op = Operation(function, arguments_class, arrays, may_share)
        OPERATIONS[function.__name__] = op
        return op

    return decorate


def seen_as(interface: Callable[..., Interface]) -> Callable[[Operation], Interface]:
    """Decorates a public op with one of the protocols in `interfaces`.

    Type checkers then take the op for that. `help` shows its signature, and the docstring of the protocol's `__call__`.
    """

    def decorate(op: Operation) -> Interface:
        indent = " " * len(f"{op._name}(")
        signature = textwrap.fill(f"{op._name}{op.__signature__}", _HELP_WIDTH, subsequent_indent=indent)
        op.__doc__ = f"{signature}\n\n{inspect.getdoc(vars(interface)['__call__'])}\n\n{_METHODS}"
        return cast(Interface, op)

    return decorate


def with_choices(constants: Mapping[str, Any], choices: Choices | None) -> dict[str, Any]:
    """Returns a launch's constants, with these choices as its schedule if there are any."""
    return {**constants, "schedule": choices} if choices else dict(constants)


class _Inputs:
    """The views of a call's arrays, and their names, in the order in which they are met."""

    def __init__(self, parameters: Mapping[str, inspect.Parameter]) -> None:
        self._parameters = parameters
        self.views: list[View | None] = []
        self.names: list[str] = []

    def add(self, name: str, x: Any) -> View | None:
        """Notes an argument that must be an array, or may be None if that is its default. Returns its view."""
        view = describe(name, x)
        if isinstance(view, View):
            view = replace(view)  # a recipe tells views apart by identity, and one `rd.spec` may be given twice
        elif x is None and self._parameters[name].default is None:
            view = None
        else:
            raise TypeError(f"{name} must be an array, not {type(x).__name__}")
        if name in self.names:  # a later array of a tuple
            name = f"{name}[{len(self.names) - self.names.index(name)}]"
        self.names.append(name)
        self.views.append(view)
        return view


def _find_is_number(kind: type) -> bool:
    """Whether the class is one of real numbers."""
    return issubclass(kind, numbers.Real)


_is_number: Callable[[type], bool] = functools.cache(_find_is_number)  # `isinstance` would take a microsecond


def _placeholder(name: str, array: Any) -> Any:
    """Returns what marks an array's place among the options by which a call is remembered."""
    return ...


def _aliases(arrays: tuple[Any, ...]) -> tuple[int, ...]:
    """Returns, for each array, the first that has its address. A user's function may ask if two tables are one."""
    _, pointers = fingerprint(arrays)
    return tuple(map(pointers.index, pointers))


def _is_transformed(x: Any) -> bool:
    """Whether it is a tensor, and `torch.vmap` or a transform of `torch.func` is active."""
    torch = sys.modules.get("torch")
    return bool(torch and torch._C._are_functorch_transforms_active() and isinstance(x, torch.Tensor))


def _has_wrapper(inputs: Sequence[Any]) -> bool:
    """Whether this is a call on tensors, of which one holds others, as a DTensor or a collective's result does."""
    return any(is_wrapper(type(x)) for x in inputs) and isinstance(inputs[0], sys.modules["torch"].Tensor)


def _has_gradients(call: Call) -> bool:
    """Whether some input requires a gradient."""
    return any(getattr(x, "requires_grad", False) for x in call.inputs)


def _has_aligned_tensors(call: Call) -> bool:
    """Whether each input that is given is a tensor at an aligned address."""
    views = call.recipe.views[: len(call.inputs)]
    return all(view.library == "torch" and view.pointer % ALIGNMENT == 0 for view in views if view)


def _check_kind(parameter: inspect.Parameter, x: Any) -> None:
    """Refuses what the annotation of an option that may have arrays does not allow. The arrays are views already."""
    kinds = get_args(parameter.annotation)
    takes_tuple, takes_number = ... in kinds, float in kinds
    if takes_tuple:
        if not isinstance(x, tuple):
            raise TypeError(f"{parameter.name} must be a tuple of arrays")
    elif not (isinstance(x, View | None) or (takes_number and isinstance(x, numbers.Real))):
        allowed = "an array or a number" if takes_number else "an array"
        raise TypeError(f"{parameter.name} must be {allowed}, not {type(x).__name__}")


def _runner(call: Call, gpu: int | None, reads: Reads) -> Run:
    """Returns a run of the call's recipe on that GPU, or in the simulator. It adds to `reads` what that depends on."""
    if gpu is None:
        return running.on_cpu(call.recipe, call.new_arrays(), operator.call)
    return in_each_context(gpu, functools.partial(running.on_gpu, call.recipe, call.new_arrays(), gpu, reads))
