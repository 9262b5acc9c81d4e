"""`@rd.kernel`: from a call to a plan, and on to the GPU or the simulator."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from types import FunctionType
from typing import Any, TypeVar

from raddle import machines
from raddle.api.arguments import device_of, fingerprint
from raddle.api.capture import Departure, first_departure
from raddle.api.plan import Plan
from raddle.api.signature import Arguments, flat, flattened
from raddle.errors import CompileError, PerformanceWarning, Position
from raddle.ir.core import Program
from raddle.ir.records import announce
from raddle.ir.types import Shape
from raddle.language.constants import frozen
from raddle.language.reads import Reads
from raddle.language.source import remember_source
from raddle.language.trace import Example, Outline, trace, trace_with_reads
from raddle.locks import new_lock
from raddle.passes.schedule import Schedule
from raddle.simulate.sequential import run_in_sequence
from raddle.targets.nvidia.runtime.copies import Copies
from raddle.targets.nvidia.runtime.device import in_each_context
from raddle.targets.registry import target_for

OPTIONS = ("machine", "schedule", "watchdog")
MAX_REMEMBERED = 1024  # entries of any one table of plans or prepared calls
MAX_OUTDATED = 8  # plans or calls that are kept in case the Python values that they read come back
Launch = Callable[[Sequence[int], Sequence[Any]], None]
Axes = tuple[tuple[int, int], ...]  # each is an argument's position, and one of its axes
T = TypeVar("T")


def remember(table: dict[Any, list[tuple[Reads, T]]], key: Any, reads: Reads, entry: T) -> None:
    """A full table is emptied. Under one key, the entries that still stand come before the outdated ones."""
    standing, outdated = list[tuple[Reads, T]](), list[tuple[Reads, T]]()
    for old in table.get(key, ()):
        (standing if old[0].unchanged() else outdated).append(old)
    if len(table) >= MAX_REMEMBERED:
        table.clear()
    table[key] = [*standing, (reads, entry), *outdated[:MAX_OUTDATED]]


def _fixed_axes(program: Program) -> Axes:
    """Those whose sizes are compiled into the program."""
    return tuple(
        (x.index, axis) for x in program.arrays for axis, size in enumerate(x.sizes) if size.literal is not None
    )


def _sizes(examples: Sequence[Example], axes: Axes) -> tuple[Shape, ...]:
    """The sizes along these axes, each as a tuple that is empty if the argument has no such axis."""
    return tuple((examples[index].shape or ())[axis : axis + 1] for index, axis in axes)


def _nesting(x: Any) -> Any:
    if not isinstance(x, tuple):
        return None if x is None else ...
    return getattr(x, "_make", tuple)(map(_nesting, x))


class Kernel:
    """Positional parameters are arrays, run-time scalars, None or tuples of those. Keyword-only ones are constants."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@rd.kernel decorates a Python function, not {type(function).__name__}")
        position = Position(function.__code__.co_filename, function.__code__.co_firstlineno)
        self._function, self._signature = function, inspect.signature(function, follow_wrapped=False)
        parameters = self._signature.parameters.values()
        for parameter in parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise CompileError(f"a kernel names each of its parameters, so it cannot take {parameter}", position)
            if parameter.name in OPTIONS:
                raise CompileError(f"`{parameter.name}` is an option of every kernel; rename this parameter", position)
        self._names = [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]
        self._outline = Outline(function, self._names, (...,) * len(self._names))
        self._twins: dict[Any, Kernel] = {}
        self._plans: dict[Any, list[tuple[Reads, Plan]]] = {}
        self._fixed_axes: set[Axes] = set()  # of each plan; plans are filed by their sizes along those
        self._launches: dict[Any, list[tuple[Reads, Launch]]] = {}
        self._lock = new_lock()
        functools.update_wrapper(self, function)
        remember_source(function)

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        """Runs on the arrays' GPU, on their library's current stream, or in the simulator if they are on the CPU."""
        if len(arguments) != len(self._names):
            arguments, keywords = self._bind(arguments, keywords)
        key, pointers = fingerprint(arguments)
        known = (*key, *map(pointers.index, pointers), *keywords, *map(frozen, keywords.values()))
        for reads, launch in self._launches.get(known, ()):
            if reads.unchanged():
                return launch(pointers, arguments)
        if any(isinstance(x, tuple) for x in arguments):
            twin, arguments, keywords = self._flat(arguments, keywords)
            return twin(*arguments, **keywords)
        call = Arguments(self._function.__name__, self._names, arguments)
        gpu = device_of(self._names, call.described)
        if gpu is None:
            return self.compile(*arguments, **keywords).simulate(*arguments)
        reads, launch = self._checked_launch(call, gpu, keywords)
        remember(self._launches, known, reads, launch)
        return launch(pointers, arguments)

    def compile(
        self,
        *arguments: Any,
        machine: Any = "h100",
        schedule: Mapping[str, Any] | None = None,
        watchdog: bool = False,
        **constants: Any,
    ) -> Plan:
        """The plan for such arguments, which may be `rd.spec`s. It needs no GPU."""
        return self._compile(*arguments, machine=machine, schedule=schedule, watchdog=watchdog, **constants)[1]

    def _compile(
        self, /, *arguments: Any, machine: Any = "h100", schedule: Any = None, watchdog: bool = False, **constants: Any
    ) -> tuple[Reads, Plan]:
        self, arguments, constants = self._flat(arguments, constants)
        call, target = Arguments(self._function.__name__, self._names, arguments), target_for(machines.machine(machine))
        wanted = Schedule.from_data({} if schedule is None else schedule)

        def plan_for(examples: list[Example]) -> tuple[Reads, Plan]:
            key = (
                *(example.kind for example in examples),
                frozen(constants),
                frozen(wanted.to_data()),
                target.machine,
                watchdog,
            )
            known = [
                entry for axes in self._fixed_axes for entry in self._plans.get((key, axes, _sizes(examples, axes)), ())
            ]
            fitting = [(reads, plan) for reads, plan in known if plan._mismatch(examples) is None]
            for reads, plan in fitting:
                if reads.unchanged():
                    return reads, plan
            if len(fitting) >= MAX_OUTDATED:
                reason = "reads Python values that keep changing, and is compiled for each; pass them as arguments"
                warnings.warn(f"{self._function.__name__} {reason}", PerformanceWarning, stacklevel=1)
            program, reads = trace_with_reads(self._outline, examples, constants)
            plan = target.plan_class(program, self._names, examples, wanted, target, watchdog)
            self._fixed_axes.add(axes := _fixed_axes(program))
            remember(self._plans, (key, axes, _sizes(examples, axes)), reads, plan)
            return reads, plan

        with self._lock:
            examples = call.examples(plan_for(call.examples())[1]._traced)
            reads, plan = plan_for(examples)
            plan = plan._for(call)
            if better := plan._better_for_sizes(wanted):
                wanted = better
                reads, plan = plan_for(examples)
                plan = plan._for(call)
            return reads, plan

    def reference(self, *arguments: Any, **constants: Any) -> None:
        """Runs the loop exactly as written, in numpy. This is what the kernel means."""
        call, program = self._trace(arguments, constants)
        announce(run_in_sequence(program, call.on_cpu(program)))

    def compare(
        self,
        *arguments: Any,
        names: Collection[str] | None = None,
        tolerance: float = 0.02,
        machine: Any = "h100",
        schedule: Mapping[str, Any] | None = None,
        watchdog: bool = True,
        **constants: Any,
    ) -> Departure | None:
        """The first tile assigned to one of these names, or to any, that is not what the reference has there.

        It runs on copies of the arguments: on the GPU if there is one, and otherwise in the simulator.
        """
        wanted = None if names is None else {names} if isinstance(names, str) else set(names)
        call, program = self._trace(arguments, constants, lambda name, x: name in wanted if wanted else bool(x.shape))
        if missing := (wanted or set()) - {op.attrs["note"].text for op in program.find("record")}:
            raise ValueError(f"{program.name} assigns no tile or run-time scalar to {', '.join(sorted(missing))}")
        choices, target = Schedule.from_data(schedule or {}), target_for(machines.machine(machine))
        plan = target.plan_class(program, call.names, call.examples(program), choices, target, watchdog)
        return first_departure(plan, Copies(call.values), tolerance)

    def _trace(
        self, arguments: Sequence[Any], constants: Mapping[str, Any], *captures: Any
    ) -> tuple[Arguments, Program]:
        self, arguments, constants = self._flat(arguments, constants)
        call = Arguments(self._function.__name__, self._names, arguments)
        program = trace(self._outline, call.examples(), constants, *captures)
        if call.examples(program) != call.examples():
            program = trace(self._outline, call.examples(program), constants, *captures)
        return call, program

    def _bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        options = {name: keywords[name] for name in OPTIONS if name in keywords}
        keywords = {**(self._function.__kwdefaults__ or {}), **keywords}  # they may have been changed
        try:
            bound = self._signature.bind(*arguments, **{k: v for k, v in keywords.items() if k not in options})
        except TypeError as error:
            raise TypeError(f"{self._function.__name__}({', '.join(self._names)}): {error}") from None
        bound.apply_defaults()
        return bound.args, bound.kwargs | options

    def _flat(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple["Kernel", tuple[Any, ...], dict[str, Any]]:
        """A twin that takes what the tuples among these arguments hold, with that and the constants."""
        arguments, constants = self._bind(arguments, keywords)
        if not any(isinstance(x, tuple) for x in arguments):
            return self, arguments, constants
        nesting = tuple(_nesting(x) if isinstance(x, tuple) else ... for x in arguments)
        if (key := frozen(nesting)) not in self._twins:
            twin, names = copy.copy(self), [name for name, _ in flattened(self._names, arguments)]
            places = [inspect.Parameter(f"_{i}", inspect.Parameter.POSITIONAL_ONLY) for i in range(len(names))]
            twin._signature = inspect.Signature([*places, *[*self._signature.parameters.values()][len(arguments) :]])
            twin._names, twin._outline = names, Outline(self._function, names, nesting)
            twin._plans, twin._fixed_axes, twin._launches = {}, set(), {}
            self._twins.setdefault(key, twin)
        return self._twins[key], flat(arguments), constants

    def _checked_launch(self, call: Arguments, gpu: int, keywords: Mapping[str, Any]) -> tuple[Reads, Launch]:
        reads, plan = self._compile(*call.values, **keywords)
        guard, described = call.guard_for(plan._traced), call.described
        launcher = in_each_context(gpu, lambda: plan._launcher(described, gpu).call)

        def launch(pointers: Sequence[int], arguments: Sequence[Any]) -> None:
            guard(pointers)
            launcher(pointers, arguments)

        return reads, launch


def kernel(function: Callable[..., Any]) -> Kernel:
    """Makes a tile kernel of a function."""
    return Kernel(function)
