"""A plan for a chip whose matrix unit works in the scratchpad: its C, its object file, and runs through a port."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn, cast

from raddle.api.arguments import Described
from raddle.api.plan import Plan
from raddle.errors import CompileError, DeviceError, PerformanceWarning
from raddle.locks import cached_property
from raddle.machines import PORTS
from raddle.passes.schedule import Schedule
from raddle.simulate.counting import count_items
from raddle.targets.chips import clang
from raddle.targets.chips.costs import best_residents
from raddle.targets.chips.emit.kernel import Source, emit
from raddle.targets.chips.export import write_folder
from raddle.targets.chips.hexagon import port as hexagon_port
from raddle.targets.chips.instructions import CHIPS, VIRGO, Chip, chip_of, default_port, in_software, unlike
from raddle.targets.chips.request import Request
from raddle.targets.chips.timing import estimate
from raddle.targets.chips.virgo import port as virgo_port
from raddle.timing.model import Estimate


class CPlan(Plan):
    """A plan that compiles to C. `Plan` documents its public members."""

    _runs_on_gpu = False
    _skipped_passes: ClassVar[Mapping[str, str]] = {
        "orient": "simplify",
        "steer": "distribute",
        "count_pending": "distribute",
    }

    @cached_property
    def _portable(self) -> "CPlan":
        """The plan whose C calls the functions of port.h. Those keep products in fp32, so HMX's plan will not do."""
        chip = chip_of(self._machine)
        if chip is None or not (chip.rounds_products and self._program.find("dot")):
            return self
        target = type(self._target)(in_software(self._machine))

        def planned(wanted: Schedule) -> Plan:
            return CPlan(self._traced, self._names, self._examples, wanted, target, False)._for(self._model_arguments)

        wanted = self._asked
        try:
            plan = planned(wanted)
        except CompileError:  # the depths and the residents may be those that suit the chip's own instructions
            wanted = wanted.but(depths={}, residents=None)
            plan = planned(wanted)
        better = plan._better_for_sizes(wanted)
        return cast(CPlan, planned(better) if better else plan)

    @cached_property
    def _source(self) -> Source:
        """The portable C and its header."""
        return self._portable._emitted(chip=None)

    @cached_property
    def _own_source(self) -> Source:
        """The C with the chip's own instructions; or if the machine is no such chip, the portable C."""
        return self._emitted(chip_of(self._machine))

    def _emitted(self, chip: Chip | None) -> Source:
        """The C of this plan's program. Making it warns of the plan's slow paths."""
        for message in dict.fromkeys(self._program.slow_paths):
            warnings.warn(message, PerformanceWarning, stacklevel=1)
        return emit(self._program, self._machine, chip)

    @property
    def source(self) -> str:
        return self._source.text

    @property
    def header(self) -> str:
        return self._source.header

    @property
    def binary(self) -> bytes:
        return clang.build_object(self._source, self._machine)

    @property
    def image(self) -> bytes:
        return self._image(default_port(self._machine))

    def _image(self, port: str) -> bytes:
        """The linked program that runs a launch through this port."""
        if port not in PORTS:
            raise ValueError(f"the ports are {', '.join(PORTS)}, not {port!r}")
        if port not in CHIPS:
            return clang.build_runner(self._portable._program, self._source, port, len(self._names))
        if chip_of(self._machine) is not CHIPS[port]:
            fields = ", ".join(unlike(self._machine, CHIPS[port]) or ["port"])
            raise ValueError(f"the {port} port runs its own chip's plans, and {self._machine.name} differs in {fields}")
        build = virgo_port.build if port == VIRGO.port else hexagon_port.build
        return build(self._program, self._own_source, self._machine, len(self._names))

    @property
    def items(self) -> int:
        return count_items(self._program, self._model_arguments)

    def run(self, *arguments: Any, port: str | None = None, items: range | None = None) -> None:
        values = self._accept(arguments).on_cpu(self._traced)
        every = range(count_items(self._program, values))
        if items is None:
            items = every
        elif not _is_part(items, every):
            raise ValueError(f"items must be a part of {every}, not {items!r}")
        port = port or default_port(self._machine)
        image = self._image(port)
        if port in CHIPS:
            run = virgo_port.run if port == VIRGO.port else hexagon_port.run
            run(Request(self._program, values, items), image)
        else:
            clang.run(self._portable._program, image, port, values, items)

    def export(self, folder: str | os.PathLike[str]) -> None:
        write_folder(Path(folder), self._program, self._own_source, self._machine, len(self._names))

    def profile(self, *arguments: Any) -> NoReturn:
        raise DeviceError(f"only a GPU can be profiled; for {self._machine.name} there is the modelled timeline")

    def _better_for_sizes(self, wanted: Schedule) -> Schedule | None:
        """Asks for the number of residents that shares out this call's work items best, if the user named none."""
        if wanted.residents:
            return None
        best = best_residents(self._program, self._machine, self._program.most_residents, max(1, self.items))
        return None if best == self._schedule.residents else wanted.but(residents=best)

    def _model(self, arguments: Sequence[Any]) -> Estimate:
        return estimate(self._program, self._machine, arguments, bool(self._schedule.dynamic))

    def _built(self) -> dict[str, Any]:
        return {}

    def _launcher(
        self, described: Sequence[Described], gpu: int, stamped: bool = False, quiet: bool = False
    ) -> NoReturn:
        raise ValueError(f"a plan for {self._machine.name} takes arrays on the CPU, not on a GPU")


def _is_part(items: object, every: range) -> bool:
    """Whether `items` is a range of consecutive items among `every`."""
    return isinstance(items, range) and items.step == 1 and 0 <= items.start <= items.stop <= every.stop
