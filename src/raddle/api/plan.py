"""A kernel, scheduled for a machine and for the kind of arguments that it was shown."""

from __future__ import annotations

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from raddle.api.arguments import Described
from raddle.api.signature import Arguments
from raddle.ir.core import Program
from raddle.ir.printer import show
from raddle.ir.records import Record, announce
from raddle.language.trace import Example
from raddle.locks import cached_property
from raddle.passes.lower import lower
from raddle.passes.schedule import Schedule
from raddle.simulate.concurrent import run_concurrently
from raddle.targets.target import Target
from raddle.timing.assuming import assume
from raddle.timing.model import Estimate
from raddle.timing.timeline import Timeline
from raddle.verifier import check
from raddle.view.choices import Contender, choices_report
from raddle.view.report import report
from raddle.view.timeline import write_timeline

if TYPE_CHECKING:
    from raddle.targets.nvidia.runtime.copies import Copies
    from raddle.targets.nvidia.runtime.device import Device
    from raddle.targets.nvidia.runtime.launch import Launcher


class Plan(ABC):
    """A kernel as the compiler has scheduled it for one machine. `kernel.compile` and an op's `plan` give one.

    Do not construct one yourself. Making a plan needs no GPU. Its binary is built when it is first needed, or
    at once for a GPU other than Hopper if its registers look tight.
    """

    # Each target has a subclass, which sets these.
    _runs_on_gpu: ClassVar[bool]  # it takes arrays on a GPU, where it can be timed; or else `run` takes them on the CPU
    _skipped_passes: ClassVar[Mapping[str, str]] = {}  # passes that `ir` knows, each with the one that runs before it
    _digest: str  # of its code and schedule, if it runs on a GPU

    def __init__(
        self,
        traced: Program,
        names: Sequence[str],
        examples: Sequence[Example],
        wanted: Schedule,
        target: Target,
        watchdog: bool,
    ) -> None:
        """Schedules and verifies a program that was traced for these examples of the arguments with these names."""
        self._traced = traced
        self._names = names
        self._examples = examples
        self._target = target
        self._machine = target.machine
        self._watchdog = watchdog
        self._asked = wanted
        self._model_arguments: Sequence[Any] = ()  # see `_for`
        self._contenders: Sequence[Contender] = ()  # for `rd.choose`, the winner first
        self._program, self._schedule = lower(traced, wanted, target)
        check(self._program)

    @property
    def schedule(self) -> dict[str, Any]:
        """The compiler's choices, as plain data that `schedule=` takes."""
        return self._schedule.to_data()

    @property
    def chosen(self) -> dict[str, Any]:
        """The value that was picked for each constant that was left to `rd.choose`, as keywords that a call takes."""
        return dict(self._contenders[0].values) if self._contenders else {}

    @property
    @abstractmethod
    def source(self) -> str:
        """The generated code: CUDA for a GPU, and portable C for Virgo and Hexagon."""

    @property
    @abstractmethod
    def binary(self) -> bytes:
        """The built code: a cubin for a GPU, and an ELF object of that C for Virgo and Hexagon."""

    @property
    def log(self) -> str:
        """What ptxas said of the binary, such as its registers and spills. Only a plan for a GPU has one."""
        raise AttributeError(f"a plan for {self._machine.name} has no log, since ptxas does not build it")

    @property
    def header(self) -> str:
        """The C header that a host includes to call the kernel. Only a plan that compiles to C has one."""
        raise AttributeError(f"a plan for {self._machine.name} has no header, since it does not compile to C")

    @property
    def image(self) -> bytes:
        """The linked ELF program that `run` runs by default. Only a plan that compiles to C has one."""
        raise AttributeError(f"a plan for {self._machine.name} has no image, since it does not compile to C")

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Writes the kernel's C, its header and its port to a folder, in which `make` builds them with no Python.

        Only a plan that compiles to C can.
        """
        raise ValueError(f"export takes a plan that compiles to C, and one for {self._machine.name} does not")

    @property
    def items(self) -> int:
        """The number of work items for the compiled sizes, for `run`. Only a plan that compiles to C has it."""
        raise AttributeError(f"a plan for {self._machine.name} has no items to share out; its launch does that")

    def run(self, *arguments: Any, port: str | None = None, items: range | None = None) -> None:
        """Builds the C and runs it on arrays on the CPU. Only a plan that compiles to C can.

        `port` stands in for the machine's own port. With `items`, only those work items are done.
        """
        raise ValueError(f"run takes a plan that compiles to C; for {self._machine.name}, call the kernel")

    def simulate(self, *arguments: Any, seed: int = 0) -> None:
        """Runs the roles concurrently on arrays on the CPU, in an interleaving drawn from the seed."""
        announce(self._simulate(arguments, seed))

    @abstractmethod
    def profile(self, *arguments: Any) -> Timeline:
        """Measures one block on the GPU, on copies of these arguments or on random arrays of the compiled sizes.

        Pass the result to `timeline` to see it.
        """

    def report(self) -> dict[str, Any]:
        """Roles, stages, channels, memory, and the modelled time for the compiled sizes, ready for JSON."""
        built = self._built()  # first, since building settles the registers and may find slow paths
        choices = {"schedule": self.schedule} | choices_report(self._contenders)
        return report(self._program, self._machine, self._estimate) | built | choices

    def timeline(self, path: str | os.PathLike[str], profile: Timeline | None = None) -> None:
        """Writes the modelled timeline, or this profile, as a page; or as a Chrome trace if the path ends in .json."""
        self._built()
        timeline = profile or self._estimate.timeline
        is_ours = timeline.program is self._program
        write_timeline(Path(path), timeline, self._estimate.limit if is_ours else None)

    def ir(self, after: str | None = None) -> str:
        """The program as text: in the end, as traced (`after="trace"`), or after the pass of this name.

        docs/architecture.md lists the passes, and docs/walk.md shows how to read the text.
        """
        if after is None:
            return show(self._program)
        history = {"trace": show(self._traced)}
        lower(self._traced, self._schedule, self._target, history)
        after = self._skipped_passes.get(after, after)
        if after not in history:
            raise ValueError(f"there is no pass {after!r}; the passes are {', '.join(history)}")
        return history[after]

    def __str__(self) -> str:
        return self.ir()

    def _repr_html_(self) -> str:
        """What a notebook shows: the tables of `raddle explain`."""
        from raddle.view.tables import as_html, explanation  # here, to keep rich out of `import raddle`

        return as_html(explanation(self.report()))

    @abstractmethod
    def _model(self, arguments: Sequence[Any]) -> Estimate:
        """Runs the timed model on these arguments."""

    @abstractmethod
    def _built(self) -> dict[str, Any]:
        """Builds whatever the report depends on, and gives what the report says of the binary."""

    @abstractmethod
    def _launcher(
        self, described: Sequence[Described], gpu: int, stamped: bool = False, quiet: bool = False
    ) -> Launcher:
        """What launches the binary on this GPU, for arguments of these shapes and strides.

        A `stamped` one records clocks for a profile. A `quiet` one drops what the kernel prints and checks.
        """

    @cached_property
    def _estimate(self) -> Estimate:
        """The timed model's result for the compiled sizes."""
        arguments, assumptions = assume(self._traced, self._model_arguments)
        return self._model(arguments).assuming(assumptions)

    def _for(self, arguments: Sequence[Any]) -> Plan:
        """The same plan and binary, modelled for these arguments, whose arrays need only have a shape."""
        plan = copy.copy(self)
        plan._model_arguments = arguments
        return plan

    def _fault_of_build(self) -> str | None:
        """Says what makes the binary slower than the schedule promises, if anything may. It warns of nothing."""
        return None

    def _better_for_sizes(self, wanted: Schedule) -> Schedule | None:
        """What to ask for in place of `wanted`, if the sizes of this call make other choices better."""
        return None

    def _stand_in(self) -> Schedule | None:
        """What to try in place of this plan, if its binary spills. Finding that out may build it, with no warning."""
        return None

    def _mismatch(self, examples: Sequence[Example]) -> str | None:
        """Why this plan cannot serve such arguments, or None if it can."""
        for name, mine, theirs in zip(self._names, self._examples, examples):
            if mine.kind != theirs.kind:
                return f"{name} was {mine}, not {theirs}"
        for array in self._traced.arrays:
            given = examples[array.index]
            if reason := array.mismatch(given.shape or (), given.storage):
                return reason
        return None

    def _accept(self, arguments: Sequence[Any]) -> Arguments:
        """The arguments as a call, if this plan serves them."""
        call = Arguments(self._program.name, self._names, arguments)
        if reason := self._mismatch(call.examples(self._traced)):
            raise ValueError(f"this plan was compiled for other arguments: {reason}")
        return call

    def _simulate(self, arguments: Sequence[Any], seed: int) -> list[Record]:
        """Runs the roles in the simulator, and gives what they recorded."""
        return run_concurrently(self._program, self._accept(arguments).on_cpu(self._traced), seed)

    def _run_on_copies(self, copies: Copies, gpu: Device | None) -> tuple[list[Any], list[Record]]:
        """Runs on copies of some arguments, and gives them as they are afterwards, with what the kernel recorded.

        With a `gpu`, the copies must be on it already. Without one, this runs in the simulator.
        """
        arrays = copies.on_host([array.index for array in self._program.written])
        return arrays, self._simulate(arrays, seed=0)
