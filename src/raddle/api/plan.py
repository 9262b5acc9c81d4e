"""A kernel, scheduled for a machine and for the kind of arguments that it was shown."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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
from raddle.targets.nvidia.runtime.copies import Copies
from raddle.targets.nvidia.runtime.device import Device
from raddle.targets.nvidia.runtime.launch import Launcher
from raddle.targets.nvidia.runtime.log import RecordingLauncher
from raddle.targets.target import Target
from raddle.timing.model import Estimate
from raddle.timing.timeline import Timeline
from raddle.verifier import check
from raddle.view.report import report
from raddle.view.timeline import write_timeline


class Plan(ABC):
    """Made by `kernel.compile`. The binary is built when it is first needed."""

    _digest: str  # of its code

    def __init__(
        self,
        traced: Program,
        names: Sequence[str],
        examples: Sequence[Example],
        wanted: Schedule,
        target: Target,
        watchdog: bool,
    ) -> None:
        self._traced, self._names, self._examples = traced, names, examples
        self._target, self._machine, self._watchdog = target, target.machine, watchdog
        self._program, self._schedule = lower(traced, wanted, target)
        check(self._program)
        self._model_arguments: Sequence[Any] = ()

    @property
    @abstractmethod
    def source(self) -> str:
        """The text of the binary."""

    @property
    @abstractmethod
    def binary(self) -> bytes: ...

    @abstractmethod
    def _model(self) -> Estimate: ...

    @abstractmethod
    def _built(self) -> dict[str, Any]:
        """What the report says of the binary."""

    @abstractmethod
    def profile(self, *arguments: Any) -> Timeline: ...

    @abstractmethod
    def _launcher(self, described: Sequence[Described], gpu: int) -> Launcher: ...

    def _for(self, call: Arguments) -> "Plan":
        """The same plan and binary, modelled for the sizes of this call."""
        plan = copy.copy(self)
        plan._model_arguments = call.for_model()
        return plan

    @property
    def schedule(self) -> dict[str, Any]:
        """The compiler's choices, as plain data that `schedule=` takes."""
        return self._schedule.to_data()

    @cached_property
    def _estimate(self) -> Estimate:
        return self._model()

    def report(self) -> dict[str, Any]:
        """Roles, stages, channels, memory, and the modelled time for the compiled sizes, ready for JSON."""
        built = self._built() | {"schedule": self.schedule}
        return report(self._program, self._machine, self._estimate) | built

    def ir(self, after: str | None = None) -> str:
        """The program as text: in the end, as traced (`"trace"`), or after the pass of this name."""
        if after is None:
            return show(self._program)
        history = {"trace": show(self._traced)}
        lower(self._traced, self._schedule, self._target, history)
        if after not in history:
            raise ValueError(f"there is no pass {after!r}; the passes are {', '.join(history)}")
        return history[after]

    def timeline(self, path: str | os.PathLike[str], profile: Timeline | None = None) -> None:
        """Writes the modelled timeline, or this profile, as a page; or as a Chrome trace if the path ends in .json."""
        self._built()
        timeline = profile or self._estimate.timeline
        write_timeline(Path(path), timeline, self._estimate.limit if timeline.program is self._program else None)

    def simulate(self, *arguments: Any, seed: int = 0) -> None:
        """Runs the roles concurrently on arrays on the CPU, in an interleaving drawn from the seed."""
        announce(run_concurrently(self._program, self._accept(arguments).on_cpu(self._traced), seed))

    def __str__(self) -> str:
        return self.ir()

    def _repr_html_(self) -> str:
        from raddle.view.tables import as_html, explanation  # here, to keep rich out of `import raddle`

        return as_html(explanation(self.report()))

    def _accept(self, arguments: Sequence[Any]) -> Arguments:
        call = Arguments(self._program.name, self._names, arguments)
        if reason := self._mismatch(call.examples(self._traced)):
            raise ValueError(f"this plan was compiled for other arguments: {reason}")
        return call

    def _run_on_copies(self, copies: Copies, gpu: Device | None) -> tuple[list[Any], list[Record]]:
        """The arguments after a run, and its records. The copies are on the GPU already, if there is one."""
        written, records = [array.index for array in self._program.written], list[Record]()
        if gpu is None:
            arrays = copies.on_host(written)
            return arrays, run_concurrently(self._program, self._accept(arrays).on_cpu(self._traced), seed=0)
        launcher = self._launcher(copies.described, 0)
        if isinstance(launcher, RecordingLauncher):
            launcher.receive = records.extend
        copies.upload(written)
        launcher(copies.pointers, copies.arguments)
        return copies.download(gpu, written), records

    def _mismatch(self, examples: Sequence[Example]) -> str | None:
        for name, mine, theirs in zip(self._names, self._examples, examples):
            if mine.kind != theirs.kind:
                return f"{name} was {mine}, not {theirs}"
        reasons = (a.mismatch(examples[a.index].shape or (), examples[a.index].storage) for a in self._traced.arrays)
        return next(filter(None, reasons), None)
