"""The search: the model ranks the constants, the best few are timed, and then the winner's schedule is varied."""

import hashlib
import itertools
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from raddle.compiled import Kernel
from raddle.errors import CompileError, PerformanceWarning
from raddle.ir.printer import show
from raddle.passes.partition import PARTS
from raddle.plan import Plan
from raddle.runtime.copies import Copies
from raddle.runtime.device import hopper
from raddle.runtime.nvrtc import cache_directory
from raddle.runtime.timer import race
from raddle.tuning.results import Results
from raddle.tuning.sample import Sample

Options = dict[str, Any]
MAX_CANDIDATES = 1000
_TILE_STEP = 16
_GAIN = 0.995  # a change must take at most this share of the time to count


def described(options: Options) -> str:
    choices = options.get("schedule", {})
    words = [f"{name}={getattr(x, '__name__', None) or repr(x)}" for name, x in options.items() if name != "schedule"]
    return " ".join([*words, *(f"schedule.{name}={choices[name]!r}" for name in sorted(choices))])


def _sizes_near(constants: Mapping[str, Any]) -> dict[str, list[int]]:
    sizes = {name: x for name, x in constants.items() if type(x) is int and x > 0 and x % _TILE_STEP == 0}
    return {name: [n for n in (x, x // 2, x * 3 // 2, x * 2) if n % _TILE_STEP == 0] for name, x in sizes.items()}


def _changes(schedule: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Of one choice each."""
    yield from ({name: not schedule[name]} for name in ("turns", "hold", "overlap", "persistent", "dynamic"))
    yield from ({name: False} for name in ("prefetch", "transpose") if schedule[name])
    yield {"cluster": 3 - schedule["cluster"]}
    yield from ({"staging": slots} for slots in range(schedule["staging"]))
    yield from (
        {"band": band} for band in sorted({1, schedule["band"] // 2, schedule["band"] * 2 or 8} - {schedule["band"]})
    )
    for part in PARTS:
        roles = {name: groups for name, groups in schedule["roles"].items() if name != part}
        yield {"roles": roles if part in schedule["roles"] else roles | {part: 1}}


class Search:
    """`outcomes` has each candidate that was run: its modelled and measured times, or why it was rejected."""

    def __init__(self, kernel: Kernel, arguments: Sequence[Any], constants: Options, results: Path | None) -> None:
        self.kernel, self.gpu = kernel, hopper()
        self.arguments, self.constants = kernel._bind(arguments, constants)
        self.default, self.copies = kernel.compile(*self.arguments, **self.constants), Copies(self.arguments)
        about = {
            "kernel": self.default._program.name,
            "arguments": ", ".join(
                f"{x.dtype}{list(x.shape)} by {list(x.strides)}" if (x := self.copies.views.get(i)) else repr(given)
                for i, given in enumerate(self.arguments)
            ),
            "device": self.gpu.name if self.gpu else "simulator",
        }
        key = hashlib.sha256("\n".join([*about.values(), show(self.default._traced)]).encode()).hexdigest()[:16]
        if results is None:
            cache_directory().mkdir(parents=True, exist_ok=True)
        self.results = Results(results or cache_directory() / "tuning.json", key, about)
        self.outcomes: dict[str, dict[str, Any]] = {}
        self.ranking: list[Options] = []  # the combinations of constants, by modelled time
        self.progress = Progress(console=Console(stderr=True), transient=True)

    def run(self, space: Mapping[str, Sequence[Any]] | None, keep: int) -> Options:
        space = {
            name: list(values) for name, values in (_sizes_near(self.constants) if space is None else space).items()
        }
        if unknown := [name for name in space if name not in self.constants or name == "schedule"]:
            raise TypeError(f"{self.default._program.name} has no constant {unknown[0]}")
        if (count := math.prod(map(len, space.values()))) > MAX_CANDIDATES:
            raise ValueError(f"the space has {count:,} combinations and the limit is {MAX_CANDIDATES:,}; narrow it")
        every = [self.constants | dict(zip(space, values)) for values in itertools.product(*space.values())]
        copied = self.copies.on(self.gpu) if self.gpu else nullcontext()
        with warnings.catch_warnings(action="ignore", category=PerformanceWarning), self.progress, copied:
            traced = self.default._traced
            self.sample = Sample(traced, self.copies.on_host([array.index for array in traced.written]))
            ranked = self._compiled("Compiling", every)
            times = [
                plan._estimate.timeline.seconds for _, plan in self.progress.track(ranked, description="Modelling")
            ]
            ranked = [ranked[index] for index in sorted(range(len(ranked)), key=times.__getitem__)]
            self.ranking = [options for options, _ in ranked]
            best, plan = self._fastest("Trying constants", [(self.constants, self.default), *ranked[:keep]])
            pinned = best.get("schedule") or {}
            changes = [change for change in _changes(plan.schedule) if pinned.keys().isdisjoint(change)]
            varied = self._compiled("Varying", [best | {"schedule": {**pinned, **change}} for change in changes])
            varied = [pair for pair in varied if pair[1].schedule != plan.schedule]
            winner = self._fastest("Trying schedules", [(best, plan), *varied])
            gains = [options["schedule"] for options, _ in varied if self._time(options) < _GAIN * self._time(best)]
            together = best | {"schedule": {name: x for schedule in gains for name, x in schedule.items()}}
            return self._fastest("Combining", [winner, *self._compiled("Combining", [together] * (len(gains) > 1))])[0]

    def _compiled(self, doing: str, candidates: list[Options]) -> list[tuple[Options, Plan]]:
        """Those that the compiler accepts."""
        found = []
        for options in self.progress.track(candidates, description=doing):
            try:
                plan = self.kernel.compile(*self.arguments, **options)
            except CompileError:
                continue
            found.append((options, plan))
        return found

    def _fastest(self, doing: str, candidates: list[tuple[Options, Plan]]) -> tuple[Options, Plan]:
        """The first, unless another gains enough."""
        new = {described(x): plan for x, plan in candidates if described(x) not in self.results.outcomes}
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # NVRTC runs outside Python's lock
            builds = [pool.submit(plan._build) for plan in new.values()]
            errors = [build.exception() for build in self.progress.track(builds, description="Building")]
        for (name, plan), error in self.progress.track(list(zip(new.items(), errors)), description=doing):
            outcome = {"rejected": str(error)} if error else self._try(plan)
            self.results.add(name, {"modelled_ms": 1e3 * plan._estimate.timeline.seconds} | outcome)
        self.outcomes |= {described(x): self.results.outcomes[described(x)] for x, _ in candidates}
        best = min(candidates, key=lambda pair: self._time(pair[0]) * (_GAIN if pair is candidates[0] else 1))
        if reason := self.outcomes[described(best[0])].get("rejected"):
            raise CompileError(f"no candidate is usable: {reason}", self.default._program.position)
        return best

    def _try(self, plan: Plan) -> dict[str, Any]:
        if fault := self.sample.fault(plan._run_on_copies(self.copies, self.gpu)[0]):
            return {"rejected": fault}
        if self.gpu is None:
            return {}
        launcher, pointers = plan._launcher(self.copies.described, 0, quiet=True), self.copies.pointers
        return race({"measured_ms": lambda: launcher(pointers, self.copies.arguments)})

    def _time(self, options: Options) -> float:
        outcome = self.outcomes[described(options)]
        return math.inf if "rejected" in outcome else float(outcome.get("measured_ms", outcome["modelled_ms"]))


def tune(
    kernel: Kernel,
    /,
    *arguments: Any,
    space: Mapping[str, Sequence[Any]] | None = None,
    keep: int = 8,
    results: str | os.PathLike[str] | None = None,
    **constants: Any,
) -> Options:
    """The keywords with which the kernel is fastest on such arguments, which it does not change.

    `space` lists values for some constants; by default it has sizes near each that is a multiple of 16. The `keep` that
    the model likes best are run. Without a GPU they run in the simulator, and the model alone chooses.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"tune takes a function decorated with @rd.kernel, not {type(kernel).__name__}")
    return Search(kernel, arguments, constants, None if results is None else Path(results)).run(space, keep)
