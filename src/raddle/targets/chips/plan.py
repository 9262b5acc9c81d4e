"""A plan for a chip whose matrix unit works in the scratchpad: its C, its object file, and runs through a port."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

from raddle.api.arguments import Described
from raddle.api.plan import Plan
from raddle.errors import DeviceError, PerformanceWarning
from raddle.locks import cached_property
from raddle.passes.schedule import Schedule
from raddle.simulate.counting import count_items
from raddle.targets.chips import clang
from raddle.targets.chips.costs import best_residents
from raddle.targets.chips.emit.kernel import Source, emit
from raddle.targets.chips.timing import estimate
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
    def _source(self) -> Source:
        """The C and its header. Making them warns of the plan's slow paths."""
        for message in dict.fromkeys(self._program.slow_paths):
            warnings.warn(message, PerformanceWarning, stacklevel=1)
        return emit(self._program, self._machine)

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
    def items(self) -> int:
        return count_items(self._program, self._model_arguments)

    def run(self, *arguments: Any, port: str | None = None, items: range | None = None) -> None:
        values = self._accept(arguments).on_cpu(self._traced)
        every = range(count_items(self._program, values))
        if items is None:
            items = every
        elif not _is_part(items, every):
            raise ValueError(f"items must be a part of {every}, not {items!r}")
        port = port or self._machine.port
        runner = clang.build_runner(self._program, self._source, port, len(values))
        clang.run(self._program, runner, port, values, items)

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
