"""`@rd.kernel`: from a call to a plan, and on to the GPU or the simulator."""

import contextlib
import copy
import functools
import inspect
import numbers
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from raddle.api.arguments import device_of, fingerprint, holder_of
from raddle.api.capture import Departure, first_departure
from raddle.api.choosing import Chooser, Decision, Request, combinations_to_try, without_warnings
from raddle.api.fitting import with_advice
from raddle.api.hardware import machine_for, where_to_try
from raddle.api.plan import Plan
from raddle.api.resizing import UNSERVED, Resizer, Traced
from raddle.api.signature import Arguments, flat, flattened
from raddle.api.size_classes import class_of_arrays, class_of_scalars
from raddle.errors import CompileError, PerformanceWarning, Position
from raddle.ir.core import Program, Value
from raddle.ir.records import announce
from raddle.ir.types import Shape, boolean, float32
from raddle.language.choices import open_choices
from raddle.language.constants import frozen
from raddle.language.reads import Reads
from raddle.language.source import remember_source
from raddle.language.trace import Example, Outline, trace, trace_with_reads
from raddle.locks import new_lock
from raddle.machines import Machine, MachineLike
from raddle.passes.memory.scratchpad import OverBudget
from raddle.passes.schedule import Schedule
from raddle.simulate.counting import scalars_that_count_items
from raddle.simulate.sequential import run_in_sequence
from raddle.targets.nvidia.runtime.copies import Copies
from raddle.targets.nvidia.runtime.device import in_each_context
from raddle.targets.registry import target_for

OPTIONS = ("machine", "schedule", "watchdog")  # keywords that every kernel takes
MAX_REMEMBERED = 1024  # entries of any one table of plans or prepared calls
MAX_OUTDATED = 8  # plans or calls that are kept in case the Python values that they read come back
_INTEGERS = (numbers.Integral, np.bool_)  # all that `describe` takes for an integer or a bool

Launch = Callable[[Sequence[int], Sequence[Any]], None]  # takes the arguments' addresses, and the arguments
Axes = tuple[tuple[int, int], ...]  # each is an argument's position, and one of its axes
T = TypeVar("T")


def remember(table: dict[Any, list[tuple[Reads, T]]], key: Any, reads: Reads, entry: T) -> None:
    """Files an entry that holds for as long as the Python values in `reads` are unchanged.

    Under one key, the entries that still hold come before the outdated ones. A table that is full is emptied.
    """
    standing: list[tuple[Reads, T]] = []
    outdated: list[tuple[Reads, T]] = []
    for old_reads, old_entry in table.get(key, ()):
        if old_reads.unchanged():
            standing.append((old_reads, old_entry))
        else:
            outdated.append((old_reads, old_entry))
    if len(table) >= MAX_REMEMBERED:
        table.clear()
    table[key] = [*standing, (reads, entry), *outdated[:MAX_OUTDATED]]


class _Plans:
    """The plans of one kernel.

    Most sizes are run-time values, but a plan may have some compiled in. Plans are filed by those sizes too, so that a
    search stays quick however many there are.
    """

    def __init__(self) -> None:
        self._table: dict[Any, list[tuple[Reads, Plan]]] = {}
        self._fixed_axes: set[Axes] = set()  # each set of axes whose sizes some plan has compiled in

    def serving(self, key: Hashable, examples: Sequence[Example]) -> list[tuple[Reads, Plan]]:
        """The plans under this key that serve such arguments, whether or not the Python values that they read hold."""
        found: list[tuple[Reads, Plan]] = []
        for axes in self._fixed_axes:
            found += self._table.get((key, axes, _sizes(examples, axes)), ())
        return [(reads, plan) for reads, plan in found if plan._mismatch(examples) is None]

    def add(self, key: Hashable, examples: Sequence[Example], reads: Reads, plan: Plan) -> None:
        """Files a plan that was compiled for these examples."""
        axes = _fixed_axes(plan._traced)
        self._fixed_axes.add(axes)
        remember(self._table, (key, axes, _sizes(examples, axes)), reads, plan)


def _fixed_axes(program: Program) -> Axes:
    """The axes whose sizes are compiled into the program."""
    return tuple(
        (array.index, axis)
        for array in program.arrays
        for axis, size in enumerate(array.sizes)
        if size.literal is not None
    )


def _sizes(examples: Sequence[Example], axes: Axes) -> tuple[Shape, ...]:
    """The sizes along these axes, each as a tuple that is empty if the argument has no such axis."""
    return tuple((examples[index].shape or ())[axis : axis + 1] for index, axis in axes)


class Kernel:
    """A function that `@rd.kernel` has decorated. Call it to run it.

    Its positional parameters are arrays, run-time scalars, None, or tuples of those. Its keyword-only parameters are
    constants, and each set of their values is compiled apart. `rd.choose` leaves a constant's value to the compiler.
    Every kernel also takes these keywords:

    - `machine`: a name such as "a100", the path of a machine file, or an `rd.machine`. By default it is the one that
      `$RADDLE_MACHINE` names, or else that of the arrays' GPU, or else "h100".
    - `schedule`: a dict of choices, like `plan.schedule`. The compiler makes those that it leaves out.
    - `watchdog`: whether a wait that never ends on the GPU becomes an error that names its line.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@rd.kernel decorates a Python function, not {type(function).__name__}")
        self._function = function
        self._signature = inspect.signature(function, follow_wrapped=False)
        parameters = self._signature.parameters.values()
        _check_parameters(parameters, Position(function.__code__.co_filename, function.__code__.co_firstlineno))
        self._names = [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]
        self._outline = Outline(function, self._names, (...,) * len(self._names))
        self._flat_kernels: dict[Any, Kernel] = {}  # see `_flat`
        self._is_quiet = False
        self._forget()
        self._lock = new_lock()
        functools.update_wrapper(self, function)
        remember_source(function)

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        """Runs on the arrays' GPU, on their library's current stream, or in the simulator if they are on the CPU."""
        if len(arguments) != len(self._names):
            arguments, keywords = self._bind(arguments, keywords)

        # A call like an earlier one goes no further than this, and its time on the host counts.
        layouts, pointers = fingerprint(arguments)
        aliases = map(pointers.index, pointers)  # for each argument, the first that has its address
        rest = (*aliases, *keywords, *map(frozen, keywords.values()))
        key = (*layouts, rest)
        for reads, launch in self._launches.get(self._with_scalars(key, arguments) if self._counting else key, ()):
            if reads.unchanged():
                return launch(pointers, arguments)

        integers = [int(x) for x in arguments if isinstance(x, _INTEGERS)]
        if self._resizer.serve(layouts, integers, rest, arguments, pointers) is not UNSERVED:
            return None

        if any(isinstance(x, tuple) for x in arguments):
            flat_kernel, arguments, keywords = self._flat(arguments, keywords)
            return flat_kernel(*arguments, **keywords)
        call = self._call(arguments)
        gpu = device_of(self._names, call.described)
        if gpu is None:
            return self.compile(*arguments, **keywords).simulate(*arguments)
        reads, launch = self._prepare_launch(call, gpu, keywords)
        remember(self._launches, self._with_scalars(key, arguments) if self._counting else key, reads, launch)
        tracing = functools.partial(self._trace_launch, call, gpu, keywords)
        self._resizer.learn(layouts, integers, rest, call.described, tracing)
        return launch(pointers, arguments)

    def compile(
        self,
        *arguments: Any,
        machine: MachineLike | None = None,
        schedule: Mapping[str, Any] | None = None,
        watchdog: bool = False,
        **constants: Any,
    ) -> Plan:
        """The plan for such arguments, which may be `rd.spec`s. It needs no GPU."""
        options = {"machine": machine, "schedule": schedule, "watchdog": watchdog}
        _, plan = self._compile_or_advise(arguments, options | constants)
        return plan

    def reference(self, *arguments: Any, **constants: Any) -> None:
        """Runs the loop exactly as written, in numpy, on arrays on the CPU. This is what the kernel means.

        A constant that is left to `rd.choose` gets the value that a call would give it on the default machine.
        """
        try:
            constants = self._settled(arguments, constants)
        except CompileError:  # the loop has a meaning even if it fits no machine
            constants, _ = self._traceable(arguments, constants)[0]
        call, program = self._trace(arguments, constants)
        announce(run_in_sequence(program, call.on_cpu(program)))

    def compare(
        self,
        *arguments: Any,
        names: Collection[str] | None = None,
        tolerance: float = 0.02,
        machine: MachineLike | None = None,
        schedule: Mapping[str, Any] | None = None,
        watchdog: bool = True,
        **constants: Any,
    ) -> Departure | None:
        """Finds the first tile that is not what the reference has there, or gives None if all are.

        It looks at the tiles and scalars that are assigned to `names`, or else at every tile that is given a name.
        Floats may be off by `tolerance` times the tile's largest. It runs on copies of the arguments: on the GPU if
        there is one that runs the machine's code, and otherwise in the simulator.
        """
        wanted = {names} if isinstance(names, str) else set(names or ())

        def is_captured(name: str, value: Value) -> bool:
            return name in wanted if wanted else bool(value.shape)

        flat_kernel, flat_arguments, _ = self._flat(arguments, constants)
        machine, gpu = where_to_try(machine, holder_of(flat_kernel._call(flat_arguments).described))
        constants = self._settled(arguments, constants, machine, schedule)
        call, program = self._trace(arguments, constants, is_captured)
        if missing := wanted - {op.attrs["note"].text for op in program.find("record")}:
            raise ValueError(f"{program.name} assigns no tile or run-time scalar to {', '.join(sorted(missing))}")
        choices = Schedule.from_data(schedule or {})
        target = target_for(machine)
        plan = target.plan_class(program, call.names, call.examples(program), choices, target, watchdog)
        return first_departure(plan, Copies(call.values), gpu, tolerance)

    def _forget(self) -> None:
        """Starts with no plans, no prepared launches and no choices made."""
        self._plans = _Plans()
        self._launches: dict[Any, list[tuple[Reads, Launch]]] = {}
        self._resizer = Resizer()
        self._decisions: dict[Any, list[tuple[Reads, Decision]]] = {}
        self._chooser: Chooser | None = None
        self._counting: list[int] = []  # the positions of the scalar arguments that some choice depends on

    def _with_scalars(self, key: Hashable, arguments: Sequence[Any]) -> Hashable:
        """The key of a launch, extended by the classes of the scalar arguments that some choice depends on."""
        return key, class_of_scalars(arguments, self._counting)

    def _blank_copy(self) -> "Kernel":
        """The same kernel, which shares no plans with this one."""
        kernel = copy.copy(self)
        kernel._forget()
        return kernel

    def _quiet_copy(self) -> "Kernel":
        """A blank copy that gives no warnings as it traces, for combinations of choices that may lose."""
        kernel = self._blank_copy()
        kernel._is_quiet = True
        return kernel

    def _call(self, arguments: Sequence[Any]) -> Arguments:
        """These positional arguments, checked and described."""
        return Arguments(self._function.__name__, self._names, arguments)

    def _compile_or_advise(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Reads, Plan]:
        """As `_compile`, but the error for a kernel that overflows the scratchpad names constants that would fit."""
        try:
            return self._compile(*arguments, **keywords)
        except OverBudget as error:
            kernel, arguments, constants = self._flat(arguments, keywords)
            trials = kernel._quiet_copy()
            raise with_advice(
                error, constants, lambda changes: trials._compile(*arguments, **constants | changes)
            ) from None

    def _compile(self, /, *arguments: Any, **keywords: Any) -> tuple[Reads, Plan]:
        """Returns the Python values that the plan depends on, and the plan."""
        kernel, request = self._request(*arguments, **keywords)
        sizes = request.call.for_model()
        with kernel._lock:
            if not open_choices(request.constants):
                return kernel._plan_that_builds_well(request, sizes)
            choice_reads, decision = kernel._decide(request)
            reads, plan = kernel._plan_that_builds_well(request.given(decision.values), sizes)
            plan._contenders = decision.contenders
            return Reads(choice_reads | reads), plan

    def _draft(self, /, *arguments: Any, **keywords: Any) -> Plan:
        """The plan that the model likes best, whatever ptxas would make of it. No choice may be open."""
        kernel, request = self._request(*arguments, **keywords)
        with kernel._lock:
            return kernel._plan(request, request.call.for_model())[1]

    def _request(
        self, /, *arguments: Any, machine: Any = None, schedule: Any = None, watchdog: bool = False, **constants: Any
    ) -> tuple["Kernel", Request]:
        """What a call asks for, and of which kernel: this one, or its copy that takes no tuples."""
        kernel, arguments, constants = self._flat(arguments, constants)
        call = kernel._call(arguments)
        wanted = Schedule.from_data({} if schedule is None else schedule)
        return kernel, Request(call, constants, wanted, machine_for(machine, holder_of(call.described)), watchdog)

    def _plan_that_builds_well(self, request: Request, sizes: Sequence[Any] | None) -> tuple[Reads, Plan]:
        """As `_plan`; but if that plan spills, it gives one nearly as cheap that does not."""
        reads, plan = self._plan(request, sizes)
        with contextlib.suppress(CompileError):  # a plan that cannot be built can still be simulated
            if choices := plan._stand_in():
                other_reads, other = self._plan(request._replace(wanted=choices), sizes)
                if other._fault_of_build() is None:
                    return other_reads, other
        return reads, plan

    def _plan(self, request: Request, sizes: Sequence[Any] | None) -> tuple[Reads, Plan]:
        """The plan for a request that has no open choices, which suits and is modelled for the arguments `sizes`.

        Without those, it is the plan for no sizes in particular.
        """
        call, constants, wanted, machine, watchdog = request
        # Only a trace shows which arrays must count as one when they are passed twice, so that takes two looks.
        all_apart = call.examples()
        reads, plan = self._plan_for(all_apart, constants, wanted, machine, watchdog)
        examples = call.examples(plan._traced) if call.repeats_an_array else all_apart
        if examples is not all_apart:
            reads, plan = self._plan_for(examples, constants, wanted, machine, watchdog)
        if sizes is None:
            return reads, plan
        plan = plan._for(sizes)
        if better := plan._better_for_sizes(wanted):
            reads, plan = self._plan_for(examples, constants, better, machine, watchdog)
            plan = plan._for(sizes)
        return reads, plan

    def _decide(self, request: Request) -> tuple[Reads, Decision]:
        """The values for a request's open choices, which are picked once for each class of sizes."""
        call, constants, wanted, machine, _ = request
        key = class_of_arrays(call), frozen(constants), repr(wanted), machine
        with self._lock:
            for reads, decision in self._decisions.get(key, ()):
                if decision.dependence.holds_for(call) and reads.unchanged():
                    return reads, decision
            if self._chooser is None:
                drafts, trials = self._quiet_copy()._plan, self._quiet_copy()._plan_that_builds_well
                self._chooser = Chooser(self._outline, drafts, trials)
            reads, decision = self._chooser.decide(request._replace(watchdog=False))  # it must not sway the choice
            self._counting = sorted({*self._counting, *decision.dependence.scalars})
            remember(self._decisions, key, reads, decision)
            return reads, decision

    def _settled(
        self, arguments: Sequence[Any], constants: Mapping[str, Any], machine: Any = None, schedule: Any = None
    ) -> dict[str, Any]:
        """All the constants of a call, with a value in place of each open choice."""
        kernel, arguments, constants = self._flat(arguments, constants)
        if not open_choices(constants):
            return constants
        wanted = Schedule.from_data(schedule or {})
        call = kernel._call(arguments)
        _, decision = kernel._decide(Request(call, constants, wanted, machine_for(machine, holder_of(call.described))))
        return constants | decision.values

    def _traceable(
        self, arguments: Sequence[Any], constants: Mapping[str, Any]
    ) -> list[tuple[dict[str, Any], Program]]:
        """The constants and the program of each combination of open choices that can be traced. There must be one."""
        _, constants = self._bind(arguments, constants)
        found, errors = [], []
        for values in combinations_to_try(self._function.__name__, constants):
            try:
                with without_warnings():
                    _, program = self._trace(arguments, constants | values)
                found.append((constants | values, program))
            except CompileError as error:
                errors.append(error)
        if not found:
            raise errors[0]
        return found

    def _plan_for(
        self, examples: list[Example], constants: Mapping[str, Any], wanted: Schedule, machine: Machine, watchdog: bool
    ) -> tuple[Reads, Plan]:
        """A plan that is known to serve these, or else a new one."""
        kinds = [example.kind for example in examples]
        key = (*kinds, frozen(constants), repr(wanted), machine, watchdog)
        known = self._plans.serving(key, examples)
        for reads, plan in known:
            if reads.unchanged():
                return reads, plan
        if len(known) >= MAX_OUTDATED and not self._is_quiet:
            reason = "reads Python values that keep changing, and is compiled for each; pass them as arguments"
            warnings.warn(f"{self._function.__name__} {reason}", PerformanceWarning, stacklevel=1)
        with without_warnings() if self._is_quiet else contextlib.nullcontext():
            program, reads = trace_with_reads(self._outline, examples, constants)
        target = target_for(machine)
        plan = target.plan_class(program, self._names, examples, wanted, target, watchdog)
        self._plans.add(key, examples, reads, plan)
        return reads, plan

    def _trace(
        self, arguments: Sequence[Any], constants: Mapping[str, Any], *is_captured: Callable[[str, Value], bool]
    ) -> tuple[Arguments, Program]:
        """The call and its program, traced afresh. `is_captured`, if it is given, picks the assignments to record."""
        kernel, arguments, constants = self._flat(arguments, constants)
        call = kernel._call(arguments)
        program = trace(kernel._outline, call.examples(), constants, *is_captured)
        if call.examples(program) != call.examples():  # an array is passed twice, and must count as one
            program = trace(kernel._outline, call.examples(program), constants, *is_captured)
        return call, program

    def _bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Every positional argument in its place, and every constant and option by name, with defaults filled in."""
        options = {name: keywords[name] for name in OPTIONS if name in keywords}
        defaults = self._function.__kwdefaults__ or {}  # they may have changed since the signature was read
        named = {name: value for name, value in {**defaults, **keywords}.items() if name not in options}
        try:
            bound = self._signature.bind(*arguments, **named)
        except TypeError as error:
            raise TypeError(f"{self._function.__name__}({', '.join(self._names)}): {error}") from None
        bound.apply_defaults()
        return bound.args, bound.kwargs | options

    def _flat(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple["Kernel", tuple[Any, ...], dict[str, Any]]:
        """The same call without tuples: a kernel, its positional arguments and its keywords.

        If some arguments are tuples, that kernel is a copy of this one with a parameter for each thing that they hold.
        """
        arguments, constants = self._bind(arguments, keywords)
        if not any(isinstance(x, tuple) for x in arguments):
            return self, arguments, constants
        nesting = tuple(_nesting(x) if isinstance(x, tuple) else ... for x in arguments)
        key = frozen(nesting)
        if key not in self._flat_kernels:
            self._flat_kernels.setdefault(key, self._flat_copy(arguments, nesting))  # another thread may have won
        return self._flat_kernels[key], flat(arguments), constants

    def _flat_copy(self, arguments: Sequence[Any], nesting: tuple[Any, ...]) -> "Kernel":
        """A kernel that takes what these arguments' tuples hold, and nests them again for the function."""
        names = [name for name, _ in flattened(self._names, arguments)]
        positional = [inspect.Parameter(f"_{i}", inspect.Parameter.POSITIONAL_ONLY) for i in range(len(names))]
        keyword_only = list(self._signature.parameters.values())[len(arguments) :]
        kernel = self._blank_copy()
        kernel._signature = inspect.Signature([*positional, *keyword_only])
        kernel._names = names
        kernel._outline = Outline(self._function, names, nesting)
        return kernel

    def _prepare_launch(self, call: Arguments, gpu: int, keywords: Mapping[str, Any]) -> tuple[Reads, Launch]:
        """A function that launches calls like this one, once it has checked that their arrays do not overlap."""
        reads, plan = self._compile_or_advise(call.values, keywords)
        guard = call.guard_for(plan._traced)
        described = call.described  # and not the call, which would keep its arrays alive
        launcher = in_each_context(gpu, lambda: plan._launcher(described, gpu).call)

        def launch(pointers: Sequence[int], arguments: Sequence[Any]) -> None:
            guard(pointers)
            launcher(pointers, arguments)

        return reads, launch

    def _trace_launch(
        self, plain: Arguments, gpu: int, keywords: Mapping[str, Any], described: list[Any], integers: list[Any]
    ) -> Traced | None:
        """Prepares a launch again, on these descriptions and integers, whose sizes vary.

        Only integers can vary within a template. So there is none if a float may decide the number of work items.
        """
        remaining, arguments = iter(integers), list(plain.values)
        for index, x in enumerate(arguments):
            if index in plain.views:
                arguments[index] = described[index]
            elif isinstance(x, _INTEGERS):
                number = next(remaining)
                arguments[index] = bool(number) if plain.described[index] == boolean else number
        reads, plan = self._compile(*arguments, **keywords)
        program, call = plan._traced, self._call(arguments)
        if any(plain.described[index] == float32 for index in scalars_that_count_items(plan._program)):
            return None
        launcher = plan._launcher(call.described, gpu)
        launcher.set_varying_scalars(arguments)
        floats = [(index, word) for index, word in launcher.scalars if plain.described[index] == float32]

        def run(layouts: Any, arguments: Sequence[Any], pointers: list[int]) -> None:
            for index, word in floats:
                word.value = arguments[index]
            launcher.launch(pointers)

        written, used = ([array.index for array in arrays] for arrays in (program.written, program.arrays))
        return Traced(gpu, reads, [launcher], call.separation(written, used), (), run)


def _check_parameters(parameters: Collection[inspect.Parameter], position: Position) -> None:
    """Refuses `*args`, `**kwargs`, and a parameter that has the name of an option."""
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise CompileError(f"a kernel names each of its parameters, so it cannot take {parameter}", position)
        if parameter.name in OPTIONS:
            raise CompileError(f"`{parameter.name}` is an option of every kernel; rename this parameter", position)


def _nesting(x: Any) -> Any:
    """The shape of a tuple: the same tuples and Nones, with `...` for everything else."""
    if x is None:
        return None
    if not isinstance(x, tuple):
        return ...
    make = getattr(x, "_make", tuple)  # a named tuple keeps its class
    return make(map(_nesting, x))


def kernel(function: Callable[..., Any]) -> Kernel:
    """Makes a tile kernel of a function. Use it as a decorator.

    The function is a plain sequential loop over tiles of its arrays. The kernel means what that loop means.
    """
    return Kernel(function)
