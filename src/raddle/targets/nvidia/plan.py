"""A plan for Hopper: its CUDA, its cubin and its launches."""

import functools
import hashlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from raddle.analysis.nesting import in_loops
from raddle.api.arguments import Described, View
from raddle.api.plan import Plan
from raddle.errors import CompileError, PerformanceWarning
from raddle.ir.core import Program, Role
from raddle.language.trace import Example
from raddle.passes.schedule import Schedule
from raddle.simulate.sequential import count_items
from raddle.targets.nvidia.emit.cuda import emit
from raddle.targets.nvidia.emit.parameters import Source
from raddle.targets.nvidia.passes.warps import register_splits
from raddle.targets.nvidia.runtime import nvrtc
from raddle.targets.nvidia.runtime.copies import Copies
from raddle.targets.nvidia.runtime.device import device
from raddle.targets.nvidia.runtime.launch import Launcher
from raddle.targets.nvidia.runtime.log import RecordingLauncher
from raddle.targets.nvidia.runtime.profile import measure
from raddle.targets.target import Target
from raddle.timing.model import Estimate, estimate
from raddle.timing.stamps import stamping
from raddle.timing.timeline import Timeline


class CudaPlan(Plan):
    def __init__(
        self,
        traced: Program,
        names: Sequence[str],
        examples: Sequence[Example],
        wanted: Schedule,
        target: Target,
        watchdog: bool,
    ) -> None:
        super().__init__(traced, names, examples, wanted, target, watchdog)
        draft = self._emit(next(register_splits(self._program, wanted.registers)))  # it asks about storage too
        self._digest = hashlib.sha256(f"{draft.text}{self.schedule}".encode(errors="replace")).hexdigest()[:16]
        self._builds: dict[bool, tuple[Source, nvrtc.Binary]] = {}

    def _emit(self, registers: Mapping[Role, int], recompute: int = 0, stamped: bool = False) -> Source:
        for role, count in registers.items():
            role.registers = count
        limited = self._schedule.register_limit is not None
        return emit(self._program, self._watchdog, limited, recompute, stamping(self._program) if stamped else {})

    def _build(self, stamped: bool = False) -> tuple[Source, nvrtc.Binary]:
        if stamped not in self._builds and stamped:
            recompute = self._build()[0].recompute  # that settles the registers too
            self._builds[stamped] = (source := self._emit({}, recompute, stamped)), nvrtc.build(source.text)
        elif stamped not in self._builds:
            self._builds[stamped] = self._build_without_spills()
        return self._builds[stamped]

    def _build_without_spills(self) -> tuple[Source, nvrtc.Binary]:
        """If ptxas spills, it tries code that recomputes more, and other ways to split the registers."""
        program, tried = self._program, dict[str, tuple[nvrtc.Binary, Mapping[Role, int], int]]()
        splits, failures = list(register_splits(program, self._schedule.registers)), list[str]()
        attempts = [(registers, int(bool(self._schedule.persistent))) for registers in splits]
        if any(op.kind == "issue" for op in in_loops(program.body)) or not program.find("issue"):
            attempts.insert(0, (splits[0], 0))  # a long item without a loop always has too many constants to hold

        def best() -> tuple[nvrtc.Binary, Mapping[Role, int], int]:
            return min(tried.values(), key=lambda x: (len(x[0].complaints), x[0].spilled_bytes))

        def spills(registers: Mapping[Role, int], recompute: int) -> bool:
            if (text := self._emit(registers, recompute).text) not in tried:
                try:
                    tried[text] = nvrtc.build(text), registers, recompute
                except nvrtc.GaveUp as error:
                    failures.append(error.reason)
            return text not in tried or bool(tried[text][0].spilled_bytes)

        if all(spills(*attempt) for attempt in attempts):
            spills(best()[1] if tried else splits[0], 2)
        if not tried:
            raise CompileError(f"{failures[0]}; use smaller tiles", program.position)
        binary, registers, recompute = best()
        source = self._emit(registers, recompute)
        if max(registers.values()) > program.registers > binary.registers:
            reason = "the roles ask for more registers than the launch has, so it would hang"
            raise CompileError(reason, program.position)
        if binary.spilled_bytes:
            program.slow_paths.append(
                f"{program.position}: {binary.spilled_bytes} bytes of registers spill; use smaller tiles"
            )
        program.slow_paths += [f"{program.position}: ptxas: {complaint}" for complaint in binary.complaints]
        for message in dict.fromkeys(program.slow_paths):
            warnings.warn(message, PerformanceWarning, stacklevel=1)
        return source, binary

    @property
    def binary(self) -> bytes:
        """The cubin."""
        return self._build()[1].cubin

    @property
    def log(self) -> str:
        """What ptxas said."""
        return self._build()[1].log

    @property
    def source(self) -> str:
        """The CUDA text of the binary."""
        return self._build()[0].text

    def _model(self) -> Estimate:
        persistent, dynamic = bool(self._schedule.persistent), bool(self._schedule.dynamic)
        return estimate(self._program, self._machine, self._model_arguments, persistent, dynamic)

    def _built(self) -> dict[str, Any]:
        return {"spilled_bytes": self._build()[1].spilled_bytes}

    def profile(self, *arguments: Any) -> Timeline:
        """Measures one block on the GPU, on copies of these arguments or on random arrays of the compiled sizes."""
        given = self._accept(arguments or self._model_arguments).values
        gpu, copies = device(0), Copies(given)
        plain, stamped = (self._launcher(copies.described, 0, stamped, quiet=True) for stamped in (False, True))
        return measure(plain, stamped, copies, gpu)

    def _launcher(
        self, described: Sequence[Described], gpu: int, stamped: bool = False, quiet: bool = False
    ) -> Launcher:
        program, target = self._program, device(gpu)
        room = min(target.multiprocessors, self._machine.multiprocessors) * program.residents
        resident = max(1, room // program.cluster)
        setup = [op for op in program.body.ops if op.kind != "role"]
        read = {*program.body.yields, *(value for op in setup for value in op.reads())}
        deciding = [index for index, scalar in program.scalars.items() if scalar in read]

        @functools.lru_cache(maxsize=256)
        def blocks(*scalars: Any) -> int:
            given = dict(zip(deciding, scalars))
            items = count_items(
                program, [x if isinstance(x, View) else given.get(i, 0) for i, x in enumerate(described)]
            )
            return program.cluster * (min(items, resident) if self._schedule.persistent else items)

        def count(given: Sequence[Any]) -> int:
            return blocks(*(given[i] for i in deciding)) if deciding else blocks()

        source, binary = self._build(stamped)
        launcher = (RecordingLauncher if source.recorded else Launcher)(
            program, source, binary.cubin, target, described, count
        )
        if quiet and isinstance(launcher, RecordingLauncher):
            launcher.receive = lambda records: None
        return launcher
