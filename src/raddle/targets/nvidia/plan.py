"""A plan for an NVIDIA GPU: its CUDA, its cubin and its launches."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raddle.api.arguments import Described, View, holder_of
from raddle.api.plan import Plan
from raddle.errors import CompileError, DeviceError, PerformanceWarning
from raddle.ir.core import Program
from raddle.ir.records import Record
from raddle.ir.roles import Role
from raddle.language.trace import Example
from raddle.machines.capabilities import HOPPER
from raddle.machines.cards import Card, machine_of, multiprocessors_to_fill, why_not
from raddle.passes.schedule import Schedule
from raddle.simulate.counting import count_items, scalars_that_count_items
from raddle.targets.nvidia.complaints import explain_complaint
from raddle.targets.nvidia.crowding import explain_spill
from raddle.targets.nvidia.emit.cuda import emit
from raddle.targets.nvidia.emit.parameters import Source
from raddle.targets.nvidia.emit.recompute import Recompute
from raddle.targets.nvidia.occupancy import with_another_block
from raddle.targets.nvidia.register_shares import register_splits
from raddle.targets.nvidia.runtime import nvrtc
from raddle.targets.nvidia.runtime.copies import Copies
from raddle.targets.nvidia.runtime.device import Device, device
from raddle.targets.nvidia.runtime.launch import Launcher
from raddle.targets.nvidia.runtime.log import RecordingLauncher
from raddle.targets.nvidia.runtime.profile import measure
from raddle.targets.nvidia.sizes import for_sizes
from raddle.targets.nvidia.spills import HOPELESS_BYTES, least_spilling
from raddle.targets.nvidia.timing import estimate
from raddle.targets.target import Target
from raddle.timing.model import Estimate
from raddle.timing.stamps import stamping
from raddle.timing.timeline import Timeline
from raddle.varying import Size

_REMEMBERED_GRIDS = 256  # for each launcher
_SURELY_FITS = 0.75  # of its registers. A role that is thought to need no more does not spill


class CudaPlan(Plan):
    """A plan that compiles to CUDA. `Plan` documents its public members."""

    _runs_on_gpu = True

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
        # Emitting asks how the arrays are stored. That narrows which calls the plan serves, so it cannot wait.
        draft = self._emit(next(register_splits(self._program, wanted.registers)))
        self._digest = hashlib.sha256(f"{draft.text}{self.schedule}".encode(errors="replace")).hexdigest()[:16]
        self._builds: dict[bool, tuple[Source, nvrtc.Binary]] = {}  # without clock stamps, and with them
        self._unsaid: list[str] = []  # the warnings of a build that has not been used yet

    @property
    def source(self) -> str:
        source, _ = self._build()
        return source.text

    @property
    def binary(self) -> bytes:
        _, binary = self._build()
        return binary.cubin

    @property
    def log(self) -> str:
        _, binary = self._build()
        return binary.log

    def profile(self, *arguments: Any) -> Timeline:
        given = self._accept(arguments or self._model_arguments).values
        copies = Copies(given)
        gpu = device(holder_of(copies.described) or 0)
        plain = self._launcher(copies.described, gpu.index, quiet=True)
        stamped = self._launcher(copies.described, gpu.index, stamped=True, quiet=True)
        return measure(plain, stamped, copies, gpu)

    def _emit(
        self,
        registers: Mapping[Role, int],
        recompute: Recompute = Recompute.NOTHING,
        is_less_optimised: bool = False,
        stamped: bool = False,
    ) -> Source:
        """Gives these roles these registers, which they then keep, and writes the CUDA."""
        for role, count in registers.items():
            role.registers = count
        limited = self._schedule.register_limit is not None
        stamps = stamping(self._program) if stamped else {}
        source = emit(self._program, self._watchdog, limited, recompute, stamps)
        return replace(source, text=nvrtc.LESS_OPTIMISED + source.text) if is_less_optimised else source

    def _build(self, stamped: bool = False) -> tuple[Source, nvrtc.Binary]:
        """The CUDA and its binary. A `stamped` one records clocks for a profile. It warns once of every slow path."""
        built = self._build_quietly(stamped)
        for message in [*self._unsaid]:
            warnings.warn(message, PerformanceWarning, stacklevel=1)
        self._unsaid.clear()
        return built

    def _build_quietly(self, stamped: bool = False) -> tuple[Source, nvrtc.Binary]:
        """The same, for a plan that may never be used. Each is built once."""
        if stamped not in self._builds:
            self._builds[stamped] = self._build_stamped() if stamped else self._build_plain()
        return self._builds[stamped]

    def _build_plain(self) -> tuple[Source, nvrtc.Binary]:
        """Builds the form that spills least, and notes its slow paths."""
        program = self._program
        with nvrtc.building_for(self._machine.capability):
            form, binary = least_spilling(program, self._schedule, lambda form: self._emit(*form))
            binary = with_another_block(program, self._schedule, self._machine, binary, lambda: self._emit(*form))
        source = self._emit(*form)  # so that the roles keep the registers of this form
        launched_with_too_few = binary.registers < program.registers
        if launched_with_too_few and max(form.registers.values()) > program.registers:
            reason = "the roles ask for more registers than the launch has, so it would hang"
            raise CompileError(reason, program.position)
        if binary.spilled_bytes:
            program.slow_paths.append(explain_spill(program, self._schedule, self._machine, binary.spilled_bytes))
        program.slow_paths += [explain_complaint(program, complaint) for complaint in binary.complaints]
        self._unsaid[:] = dict.fromkeys(program.slow_paths)
        return source, binary

    def _build_stamped(self) -> tuple[Source, nvrtc.Binary]:
        """Builds the same form as `_build_plain`, with clock stamps."""
        plain, _ = self._build()
        source = self._emit({}, plain.recompute, plain.text.startswith(nvrtc.LESS_OPTIMISED), stamped=True)
        with nvrtc.building_for(self._machine.capability):
            return source, nvrtc.build(source.text)

    def _build_for(self, card: Card, stamped: bool) -> tuple[Source, nvrtc.Binary]:
        """As `_build`, but the binary is for this card. One of another architecture gets the same text built again."""
        source, binary = self._build(stamped)
        if card.capability == self._machine.capability:
            return source, binary
        with nvrtc.building_for(card.capability):
            return source, nvrtc.build(source.text)

    def _fault_of_build(self) -> str | None:
        _, binary = self._build_quietly()
        if binary.spilled_bytes:
            return f"it spills {binary.spilled_bytes:,} bytes"
        return "ptxas serialises its products" if binary.is_serialised else None

    def _better_for_sizes(self, wanted: Schedule) -> Schedule | None:
        return for_sizes(self._program, wanted, self._schedule, self._model_arguments, self._machine)

    def _stand_in(self) -> Schedule | None:
        """It is the same without `lead`; or else, where roles cannot trade registers, the search's runner-up."""
        program = self._program
        if self._schedule.lead and self._asked.lead is None and self._fault_of_build():
            return self._asked.but(lead=False)
        is_at_risk = any(role.need > _SURELY_FITS * role.registers for role in program.computing_roles)
        if program.capability == HOPPER or not is_at_risk or program.runner_up is None:
            return None
        _, binary = self._build_quietly()
        return Schedule.from_data(program.runner_up) if 0 < binary.spilled_bytes <= HOPELESS_BYTES else None

    def _model(self, arguments: Sequence[Any]) -> Estimate:
        _, binary = self._builds.get(False, (None, None))
        return estimate(self._program, self._schedule, self._machine, arguments, binary)

    def _built(self) -> dict[str, Any]:
        _, binary = self._build()
        return {"spilled_bytes": binary.spilled_bytes}

    def _launcher(
        self, described: Sequence[Described], gpu: int, stamped: bool = False, quiet: bool = False
    ) -> Launcher:
        context = device(gpu)
        self._check_runs_on(context)
        count_blocks = self._grid(described, context.card)
        source, binary = self._build_for(context.card, stamped)
        kind = RecordingLauncher if source.recorded else Launcher
        launcher = kind(self._program, source, binary.cubin, context, described, count_blocks)
        if quiet and isinstance(launcher, RecordingLauncher):
            launcher.receive = lambda records: None
        return launcher

    def _check_runs_on(self, gpu: Device) -> None:
        """Refuses a GPU that lacks this plan's instructions, or the shared memory that it takes."""
        card, needed = gpu.card, self._program.scratchpad_bytes
        reason = why_not(card, self._machine)
        if reason is None and needed > card.scratchpad_bytes:
            reason = f"a block may have {card.scratchpad_bytes:,} bytes of shared memory, and it takes {needed:,}"
        if reason:
            raise DeviceError(
                f"GPU {gpu.index} ({card.name}) cannot run {self._program.name} as compiled for {self._machine.name}: "
                f"{reason}. With neither machine= nor RADDLE_MACHINE, arrays on this GPU get the code for its own "
                f"machine, {machine_of(card).name}"
            )

    def _grid(self, described: Sequence[Described], card: Card) -> Callable[[Sequence[Any]], int]:
        """A function that gives the number of blocks to launch for a call's arguments, whose arrays are like these."""
        program, persistent = self._program, self._schedule.persistent
        blocks_at_once = multiprocessors_to_fill(card, self._machine) * program.residents
        clusters_at_once = max(1, blocks_at_once // program.cluster)
        deciding = scalars_that_count_items(program)

        @functools.lru_cache(maxsize=_REMEMBERED_GRIDS)
        def blocks_for(*scalars: Any) -> int:
            given = dict(zip(deciding, scalars))
            arguments = [x if isinstance(x, View) else given.get(index, 0) for index, x in enumerate(described)]
            items = count_items(program, arguments)
            clusters = min(items, clusters_at_once) if persistent else items
            return clusters * program.cluster

        def count_blocks(arguments: Sequence[Any]) -> int:
            if not deciding:
                return blocks_for()
            scalars = [arguments[index] for index in deciding]
            return blocks_for.__wrapped__(*scalars) if Size in map(type, scalars) else blocks_for(*scalars)

        return count_blocks

    def _run_on_copies(self, copies: Copies, gpu: Device | None) -> tuple[list[Any], list[Record]]:
        if gpu is None:
            return super()._run_on_copies(copies, None)
        written = [array.index for array in self._program.written]
        records: list[Record] = []
        launcher = self._launcher(copies.described, gpu.index)
        if isinstance(launcher, RecordingLauncher):
            launcher.receive = records.extend
        copies.upload(written)
        launcher(copies.pointers, copies.arguments)
        return copies.download(gpu, written), records
