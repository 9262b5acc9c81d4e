"""A plan for a machine whose matrix unit works in the scratchpad: its C, its object file, and runs through a port."""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from raddle.api.arguments import Described
from raddle.api.plan import Plan
from raddle.errors import DeviceError, PerformanceWarning
from raddle.locks import cached_property
from raddle.simulate.sequential import count_items
from raddle.targets.chips import clang
from raddle.targets.chips.costs import best_residents
from raddle.targets.chips.emit.kernel import Source, emit
from raddle.targets.chips.timing import estimate
from raddle.timing.model import Estimate


class CPlan(Plan):
    @cached_property
    def _source(self) -> Source:
        for message in dict.fromkeys(self._program.slow_paths):
            warnings.warn(message, PerformanceWarning, stacklevel=1)
        return emit(self._program, self._machine)

    @property
    def source(self) -> str:
        """C that needs only a port."""
        return self._source.text

    @property
    def header(self) -> str:
        """What a host includes: the port's interface, the offsets, the launch record and the functions to call."""
        return self._source.header

    @property
    def binary(self) -> bytes:
        """An ELF object for the chip."""
        return clang.build_object(self._source, self._machine)

    @property
    def items(self) -> int:
        """The work items, for the compiled sizes."""
        return count_items(self._program, self._model_arguments)

    def run(self, *arguments: Any, port: str | None = None, items: range | None = None) -> None:
        """Builds the C and runs it on arrays on the CPU, through this port or the machine's. It may do some `items`."""
        values = self._accept(arguments).on_cpu(self._traced)
        every, port = range(count_items(self._program, values)), port or self._machine.port
        if items is not None and not (
            isinstance(items, range) and items.step == 1 and 0 <= items.start <= items.stop <= every.stop
        ):
            raise ValueError(f"items must be a part of {every}, not {items!r}")
        runner = clang.build_runner(self._program, self._source, port, len(values))
        clang.run(self._program, runner, port, values, every if items is None else items)

    def _best_residents(self) -> int:
        """For the compiled sizes."""
        program = self._program
        return best_residents(program, self._machine, program.most_residents, max(1, self.items))

    def _model(self) -> Estimate:
        return estimate(self._program, self._machine, self._model_arguments, bool(self._schedule.dynamic))

    def _built(self) -> dict[str, Any]:
        return {}

    def profile(self, *arguments: Any) -> NoReturn:
        raise DeviceError(f"only Hopper can be profiled; for {self._machine.name} there is the modelled timeline")

    def _launcher(self, described: Sequence[Described], gpu: int) -> NoReturn:
        raise ValueError(f"a plan for {self._machine.name} takes arrays on the CPU, not on a GPU")
