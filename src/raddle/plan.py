"""A kernel, scheduled for a machine and for the kind of arguments that it was shown."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from raddle.emit.cuda import emit
from raddle.emit.parameters import Source
from raddle.errors import CompileError, PerformanceWarning
from raddle.ir.core import Program, Role
from raddle.ir.printer import show
from raddle.language.trace import Example
from raddle.machines import Machine
from raddle.passes import lower
from raddle.passes.schedule import Schedule
from raddle.passes.warps import register_splits
from raddle.runtime import nvrtc
from raddle.runtime.arguments import Described, View
from raddle.runtime.device import device
from raddle.runtime.launch import Launcher
from raddle.signature import Arguments
from raddle.simulate.concurrent import run_concurrently
from raddle.simulate.sequential import count_items
from raddle.verifier import check
from raddle.view.report import report


class Plan:
    """Made by `kernel.compile`. The binary is built when it is first needed."""

    def __init__(
        self,
        traced: Program,
        names: Sequence[str],
        examples: Sequence[Example],
        wanted: Schedule,
        machine: Machine,
        watchdog: bool,
    ) -> None:
        self._traced, self._names, self._examples = traced, names, examples
        self._machine, self._watchdog = machine, watchdog
        self._program, self._schedule = lower(traced, wanted, machine)
        check(self._program)
        self._emit(next(register_splits(self._program, wanted.registers)))  # it asks about the arrays' storage too

    def _emit(self, registers: Mapping[Role, int]) -> Source:
        for role, count in registers.items():
            role.registers = count
        return emit(self._program, self._watchdog, limited=self._schedule.register_limit is not None)

    @functools.cached_property
    def _built(self) -> tuple[Source, nvrtc.Binary]:
        """If ptxas spills, the other ways to split the registers are tried."""
        program, tried = self._program, {}
        for registers in register_splits(program, self._schedule.registers):
            if (text := self._emit(registers).text) not in tried:
                tried[text] = nvrtc.build(text), registers
            if not tried[text][0].spilled_bytes:
                break
        binary, registers = min(tried.values(), key=lambda attempt: attempt[0].spilled_bytes)
        source = self._emit(registers)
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
        return self._built[1].cubin

    @property
    def log(self) -> str:
        """What ptxas said."""
        return self._built[1].log

    @property
    def source(self) -> str:
        """The CUDA text of the binary."""
        return self._built[0].text

    @property
    def schedule(self) -> dict[str, Any]:
        """The compiler's choices, as plain data that `schedule=` takes."""
        return self._schedule.to_data()

    def report(self) -> dict[str, Any]:
        """Roles, stages, channels and memory, ready for JSON."""
        spilled = self._built[1].spilled_bytes
        return report(self._program, self._machine) | {"spilled_bytes": spilled, "schedule": self.schedule}

    def simulate(self, *arguments: Any, seed: int = 0) -> None:
        """Runs the roles concurrently on arrays on the CPU, in an interleaving drawn from the seed."""
        call = Arguments(self._program.name, self._names, arguments)
        if reason := self._mismatch(call.examples(self._traced)):
            raise ValueError(f"this plan was compiled for other arguments: {reason}")
        run_concurrently(self._program, call.on_cpu(self._traced), seed)

    def __str__(self) -> str:
        return show(self._program)

    def _mismatch(self, examples: Sequence[Example]) -> str | None:
        for name, mine, theirs in zip(self._names, self._examples, examples):
            if mine.kind != theirs.kind:
                return f"{name} was {mine}, not {theirs}"
        reasons = (a.mismatch(examples[a.index].shape or (), examples[a.index].storage) for a in self._traced.arrays)
        return next(filter(None, reasons), None)

    def _launcher(self, described: Sequence[Described], gpu: int) -> Launcher:
        program, target = self._program, device(gpu)
        resident = max(1, min(target.multiprocessors, self._machine.multiprocessors) // program.cluster)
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

        source, cubin = self._built[0], self.binary
        if deciding:
            return Launcher(
                program, source, cubin, target, described, lambda given: blocks(*(given[i] for i in deciding))
            )
        return Launcher(program, source, cubin, target, described, lambda _: blocks())
