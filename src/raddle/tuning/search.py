"""The search: the model ranks the constants, the best few are timed, and then the winner's schedule is varied."""

import hashlib
import itertools
import math
import os
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from raddle.api.arguments import View, describe
from raddle.api.capture import difference
from raddle.api.kernel import OPTIONS, Kernel
from raddle.errors import CompileError, DeviceError, PerformanceWarning
from raddle.ir.records import in_order
from raddle.ir.types import FLOATS
from raddle.passes.roles.parts import PARTS
from raddle.targets.nvidia.plan import CudaPlan
from raddle.targets.nvidia.runtime import nvrtc
from raddle.targets.nvidia.runtime.copies import Copies
from raddle.targets.nvidia.runtime.device import hopper
from raddle.targets.nvidia.runtime.timer import race
from raddle.tuning.results import Results
from raddle.tuning.sample import TOLERANCE, Sample

Options = dict[str, Any]
MAX_CANDIDATES = 1000
MOST_SIMULATED = 1 << 22  # elements of all the arrays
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


class Candidate(NamedTuple):
    options: Options
    plan: CudaPlan


class Search:
    """`outcomes` has each candidate that was run, by its plan's digest: its times, or why it was rejected."""

    def __init__(self, kernel: Kernel, arguments: Sequence[Any], constants: Options, results: Path | None) -> None:
        from rich.console import Console  # here, to keep it out of `import raddle`
        from rich.progress import Progress

        self.kernel, self.arguments, constants = kernel._flat(arguments, constants)
        self.gpu = hopper()
        self.default = self._candidate(constants)
        self.written = [array.index for array in self.default.plan._traced.written]
        views = [describe("an argument", x) for x in self.arguments]
        size = sum(math.prod(view.shape) for view in views if isinstance(view, View))
        if self.gpu is None and size > MOST_SIMULATED:
            reason = f"the simulator checks candidates on up to {MOST_SIMULATED:,} elements, and these are {size:,}"
            raise DeviceError(f"there is no Hopper GPU to time them on; {reason}")
        self.copies = Copies(self.arguments)
        self.results = self._open(results)
        self.outcomes: dict[str, dict[str, Any]] = {}
        self.ranking: list[Candidate] = []  # the combinations of constants, by modelled time
        self.progress = Progress(console=Console(stderr=True), transient=True)

    def _candidate(self, options: Options) -> Candidate:
        if not isinstance(plan := self.kernel.compile(*self.arguments, **options), CudaPlan):
            raise ValueError(f"tuning is for Hopper; for {plan._machine.name}, compare the plans' modelled cycles")
        return Candidate(options, plan)

    def _open(self, results: Path | None) -> Results:
        views, memories = self.copies.views, self.copies.memories
        layouts = (
            f"{x.dtype}{list(x.shape)} by {list(x.strides)}" if (x := views.get(index)) else repr(given)
            for index, given in enumerate(self.arguments)
        )
        about = {"kernel": self.default.plan._program.name, "arguments": ", ".join(layouts)}
        about["device"] = self.gpu.name if self.gpu else "simulator"
        tables = [zlib.crc32(memories[index].data) for index in sorted(memories) if views[index].dtype not in FLOATS]
        code = self.default.plan._digest, self.default.plan._machine, nvrtc.version()
        return Results(results, hashlib.sha256(repr([about, tables, code]).encode()).hexdigest()[:16], about)

    def run(self, space: Mapping[str, Sequence[Any]] | None, keep: int) -> Candidate:
        every, copied = self._combinations(space), self.copies.on(self.gpu)
        with warnings.catch_warnings(action="ignore", category=PerformanceWarning), self.progress, copied:
            self.sample = Sample(self.default.plan._traced, self.copies.on_host(self.written))
            self.expected = self.default.plan._run_on_copies(self.copies, self.gpu)[0]
            compiled = self._compiled("Compiling", every, strict=space is not None)
            times = {x.plan: _modelled_ms(x.plan) for x in self.progress.track(compiled, description="Modelling")}
            self.ranking = sorted(compiled, key=lambda candidate: times[candidate.plan])
            return self._vary(self._fastest("Trying constants", [self.default, *self.ranking[:keep]]))

    def _combinations(self, space: Mapping[str, Sequence[Any]] | None) -> list[Options]:
        constants = self.default.options
        space = _sizes_near(constants) if space is None else space
        for name, values in space.items():
            if name not in constants or name in OPTIONS:
                raise TypeError(f"{self.default.plan._program.name} has no constant {name}")
            if not isinstance(values, Collection) or isinstance(values, str):
                raise TypeError(f"the space needs a list of values for {name}, not {values!r}")
        if (count := math.prod(map(len, space.values()))) > MAX_CANDIDATES:
            raise ValueError(f"the space has {count:,} combinations and the limit is {MAX_CANDIDATES:,}; narrow it")
        return [constants | dict(zip(space, values)) for values in itertools.product(*space.values())]

    def _vary(self, best: Candidate) -> Candidate:
        pinned = best.options.get("schedule") or {}
        changes = [{**pinned, **change} for change in _changes(best.plan.schedule) if pinned.keys().isdisjoint(change)]
        varied = self._compiled("Varying", [best.options | {"schedule": change} for change in changes])
        winner = self._fastest("Trying schedules", [best, *varied])
        gains = [x.options["schedule"] for x in varied if self.time(x) < _GAIN * self.time(best)]
        together = best.options | {"schedule": {name: x for schedule in gains for name, x in schedule.items()}}
        return self._fastest("Combining", [winner, *self._compiled("Combining", [together] * (len(gains) > 1))])

    def _compiled(self, doing: str, every: list[Options], strict: bool = False) -> list[Candidate]:
        """Those that the compiler accepts. If it is `strict`, that must be some."""
        found, errors = [], []
        for options in self.progress.track(every, description=doing):
            try:
                found.append(self._candidate(options))
            except CompileError as error:
                errors.append(CompileError(f"nothing in the space compiles; with {described(options)}, {error}"))
        if strict and errors and not found:
            raise errors[0]
        return found

    def _fastest(self, doing: str, candidates: list[Candidate]) -> Candidate:
        """The first, unless another gains enough."""
        unique = {candidate.plan._digest: candidate for candidate in reversed(candidates)}
        new = [x for x in candidates if x.plan._digest not in self.results.outcomes and unique[x.plan._digest] is x]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # NVRTC runs outside Python's lock
            builds = [pool.submit(plan._build) for _, plan in new]
            errors = [build.exception() for build in self.progress.track(builds, description="Building")]
        for (options, plan), error in self.progress.track(list(zip(new, errors)), description=doing):
            outcome = {"rejected": str(error)} if error else self._try(plan)
            self.results.add(plan._digest, {"options": described(options), "modelled_ms": _modelled_ms(plan)} | outcome)
        self.outcomes |= {digest: self.results.outcomes[digest] for digest in unique}
        best = min(candidates, key=lambda x: self.time(x) * (_GAIN if x is candidates[0] else 1))
        if reason := self.outcomes[best.plan._digest].get("rejected"):
            raise CompileError(f"no candidate is usable: {reason}", best.plan._program.position)
        return best

    def _try(self, plan: CudaPlan) -> dict[str, Any]:
        arrays, records = plan._run_on_copies(self.copies, self.gpu)
        failed = (x for x in in_order(records) if x.op.attrs["note"].purpose == "check")
        changed = (difference(arrays[index], self.expected[index], TOLERANCE) for index in self.written)
        faults = itertools.chain(
            (f"{record.where}: a check fails" for record in failed),
            filter(None, [self.sample.fault(arrays)]),
            (f"its result differs from that of the given constants: {detail}" for detail in changed if detail),
        )
        if fault := next(faults, None):
            return {"rejected": fault}
        if self.gpu is None:
            return {}
        launcher, pointers = plan._launcher(self.copies.described, 0, quiet=True), self.copies.pointers
        return race({"measured_ms": lambda: launcher(pointers, self.copies.arguments)})

    def time(self, candidate: Candidate) -> float:
        outcome = self.outcomes[candidate.plan._digest]
        return math.inf if "rejected" in outcome else float(outcome.get("measured_ms", outcome["modelled_ms"]))


def _modelled_ms(plan: CudaPlan) -> float:
    return 1e3 * plan._estimate.timeline.seconds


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
    return Search(kernel, arguments, constants, None if results is None else Path(results)).run(space, keep).options
