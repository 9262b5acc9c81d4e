"""The search for a kernel's fastest constants and schedule.

1. Each combination of constants is compiled, and the timed model ranks them.
2. The best few are checked and timed, beside the constants that were given.
3. The winner's schedule is varied, one choice at a time.
4. The changes that gained are tried together.

Without a GPU, candidates are checked in the simulator, and their modelled times stand in for measured ones.
"""

import contextlib
import hashlib
import math
import os
import warnings
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from raddle.api.arguments import View, describe, holder_of
from raddle.api.capture import difference
from raddle.api.choosing import MAX_COMBINATIONS
from raddle.api.hardware import where_to_try
from raddle.api.kernel import Kernel
from raddle.api.plan import Plan
from raddle.errors import CompileError, DeviceError, PerformanceWarning
from raddle.ir.records import Record, in_order
from raddle.ir.types import FLOATS
from raddle.language.choices import open_choices
from raddle.machines.capabilities import HOPPER
from raddle.targets.nvidia.runtime import nvrtc
from raddle.targets.nvidia.runtime.copies import Copies
from raddle.targets.nvidia.runtime.timer import race
from raddle.tuning.results import Outcome, Results
from raddle.tuning.sample import TOLERANCE, Sample
from raddle.tuning.variations import Options, Space, changes, combinations

MOST_SIMULATED = 1 << 22  # elements of all the arrays
_GAIN = 0.995  # a change must take at most this share of the time to count
_KEY_LENGTH = 16  # hexadecimal digits, of the key under which a search is kept


def tune(
    kernel: Kernel,
    /,
    *arguments: Any,
    space: Mapping[str, Sequence[Any]] | None = None,
    keep: int = 8,
    results: str | os.PathLike[str] | None = None,
    **constants: Any,
) -> dict[str, Any]:
    """Returns the keywords with which a kernel is fastest on such arguments: its constants, and perhaps a schedule.

    Each candidate that is run is checked against the kernel's reference too. Without a GPU the candidates run in the
    simulator, and the timed model alone chooses.

    Args:
        kernel: A function that is decorated with `@rd.kernel`.
        arguments: The kernel's arguments, which are not changed. Any array may be an `rd.spec`.
        space: A list of values for each of some constants. Those that are left to `rd.choose` are searched too.
            With neither, it has sizes near each constant that is a multiple of 16.
        keep: How many combinations of constants to run. They are those that the model likes best.
        results: A JSON file that keeps each outcome, so that an interrupted search goes on where it stopped. By
            default it is in Raddle's cache.
        constants: The keywords to start from. The choices in a `schedule` among them are not varied.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"tune takes a function decorated with @rd.kernel, not {type(kernel).__name__}")
    search = Search(kernel, arguments, constants, None if results is None else Path(results))
    return search.run(space, keep).options


def described(options: Options) -> str:
    """Returns a kernel's keywords as the words that the command line takes. A function is shown by its name."""
    words = []
    for name, value in options.items():
        if name != "schedule":
            words.append(f"{name}={getattr(value, '__name__', None) or repr(value)}")
    choices = options.get("schedule", {})
    words += [f"schedule.{name}={choices[name]!r}" for name in sorted(choices)]
    return " ".join(words)


class Candidate(NamedTuple):
    """Keywords that the compiler accepts, and their plan."""

    options: Options
    plan: Plan

    @property
    def digest(self) -> str:
        """What it is known by. Candidates with the same code and schedule share it."""
        return self.plan._digest

    @property
    def modelled_ms(self) -> float:
        """Its time by the model."""
        return 1e3 * self.plan._estimate.timeline.seconds


class Search:
    """One search, for a kernel and its arguments."""

    def __init__(self, kernel: Kernel, arguments: Sequence[Any], constants: Options, results: Path | None) -> None:
        """Compiles the given constants, and opens the file of results, or by default the cache's."""
        from rich.console import Console  # here, to keep it out of `import raddle`
        from rich.progress import Progress

        self.kernel, self.arguments, self.constants = kernel._flat(arguments, constants)
        holder = holder_of(describe("an argument", x) for x in self.arguments)
        self.machine, self.gpu = where_to_try(self.constants.get("machine"), holder)
        self.default = self._starting_candidate()
        self.written = [array.index for array in self.default.plan._traced.written]
        if self.gpu is None:
            _refuse_too_large_to_simulate(self.arguments)
        self.copies = Copies(self.arguments)
        self.results = self._open(results)
        self.outcomes: dict[str, Outcome] = {}  # of each candidate that this search has considered running, by digest
        self.ranking: list[Candidate] = []  # the combinations of constants, by modelled time
        self.progress = Progress(console=Console(stderr=True), transient=True)

    def run(self, space: Space | None, keep: int) -> Candidate:
        """Returns the fastest candidate. Of the space's combinations, it runs the `keep` that the model likes best."""
        default = self.default
        every = combinations(default.plan._program.name, self.constants, space)
        quietly = warnings.catch_warnings(action="ignore", category=PerformanceWarning)
        with quietly, self.progress, self.copies.on(self.gpu):
            self.sample = Sample(default.plan._traced, self.copies.on_host(self.written))
            self.expected, _ = default.plan._run_on_copies(self.copies, self.gpu)
            compiled = self._compiled("Compiling", every, strict=space is not None, as_drafts=True)
            times = {each.plan: each.modelled_ms for each in self.progress.track(compiled, description="Modelling")}
            self.ranking = sorted(compiled, key=lambda candidate: times[candidate.plan])
            self.ranking[:keep] = [self._candidate(each.options) for each in self.ranking[:keep]]
            best = self._fastest("Trying constants", [default, *self.ranking[:keep]])
            return self._with_best_schedule(best)

    def time(self, candidate: Candidate) -> float:
        """Returns the milliseconds of a candidate that has been tried. A rejected one takes for ever."""
        outcome = self.outcomes[candidate.digest]
        if "rejected" in outcome:
            return math.inf
        return float(outcome["measured_ms"] if "measured_ms" in outcome else outcome["modelled_ms"])

    def _starting_candidate(self) -> Candidate:
        """Compiles the given constants, with the values that a call would choose.

        If there are too many combinations for a call, it takes the first that compiles.
        """
        space = open_choices(self.constants)
        if math.prod(map(len, space.values())) <= MAX_COMBINATIONS:
            chosen = self._plan(self.constants).chosen
            return self._candidate(self.constants | chosen)
        *others, last = combinations(self.kernel._function.__name__, self.constants, None)
        for options in others:
            with contextlib.suppress(CompileError):
                return self._candidate(options)
        return self._candidate(last)

    def _plan(self, options: Options, as_draft: bool = False) -> Plan:
        """Compiles the kernel with these keywords, for the search's machine unless they name one.

        A draft is never built to see whether it spills, so a call may get another plan in its place.
        """
        keywords: Options = options | {"machine": options.get("machine") or self.machine}
        if as_draft:
            return self.kernel._draft(*self.arguments, **keywords)
        return self.kernel._compile(*self.arguments, **keywords)[1]

    def _candidate(self, options: Options, as_draft: bool = False) -> Candidate:
        """Compiles the kernel with these keywords, which must be for a GPU."""
        plan = self._plan(options, as_draft)
        if not plan._runs_on_gpu:
            raise ValueError(f"tuning is for GPUs; for {plan._machine.name}, compare the plans' modelled cycles")
        return Candidate(options, plan)

    def _open(self, path: Path | None) -> Results:
        """Opens this search's part of a file of results. Its key covers all that an outcome depends on."""
        plan, views, memories = self.default.plan, self.copies.views, self.copies.memories
        arguments = [_summary(views.get(index), given) for index, given in enumerate(self.arguments)]
        about = {
            "kernel": plan._program.name,
            "arguments": ", ".join(arguments),
            "device": self.gpu.card.name if self.gpu else "simulator",
        }
        # Arrays of integers and booleans may decide how much work there is, so their contents count.
        tables = [zlib.crc32(memories[index].data) for index in sorted(memories) if views[index].dtype not in FLOATS]
        code = plan._digest, plan._machine, nvrtc.version()
        text = repr([about, tables, code]).replace(f" capability={HOPPER},", "")  # stored keys predate that field
        key = hashlib.sha256(text.encode()).hexdigest()[:_KEY_LENGTH]
        return Results(path, key, about)

    def _with_best_schedule(self, best: Candidate) -> Candidate:
        """Varies each choice of a candidate's schedule that the user has not pinned, and returns the fastest."""
        pinned = best.options.get("schedule") or {}
        allowed = [change for change in changes(best.plan.schedule) if pinned.keys().isdisjoint(change)]
        varied = self._compiled("Varying", [best.options | {"schedule": {**pinned, **change}} for change in allowed])
        winner = self._fastest("Trying schedules", [best, *varied])

        gainers = [candidate for candidate in varied if self.time(candidate) < _GAIN * self.time(best)]
        all_gains: dict[str, Any] = {}
        for candidate in gainers:
            all_gains.update(candidate.options["schedule"])
        together = [best.options | {"schedule": all_gains}] if len(gainers) > 1 else []
        return self._fastest("Combining", [winner, *self._compiled("Combining", together)])

    def _compiled(
        self, doing: str, every: list[Options], strict: bool = False, as_drafts: bool = False
    ) -> list[Candidate]:
        """Returns a candidate for each set of keywords that the compiler accepts. If `strict`, it must accept one.

        `doing` labels the bar of progress.
        """
        found, errors = [], []
        for options in self.progress.track(every, description=doing):
            try:
                found.append(self._candidate(options, as_drafts))
            except CompileError as error:
                errors.append(CompileError(f"nothing in the space compiles; with {described(options)}, {error}"))
        if strict and errors and not found:
            raise errors[0]
        return found

    def _fastest(self, doing: str, candidates: list[Candidate]) -> Candidate:
        """Tries those candidates that have no outcome yet. Returns the first, unless another gains enough."""
        untried = self._untried(candidates)
        errors = self._build(untried)
        for candidate, error in self.progress.track(list(zip(untried, errors)), description=doing):
            found = {"rejected": str(error)} if error else self._try(candidate.plan)
            outcome = {"options": described(candidate.options), "modelled_ms": candidate.modelled_ms}
            self.results.add(candidate.digest, outcome | found)
        for candidate in reversed(candidates):
            self.outcomes[candidate.digest] = self.results.outcomes[candidate.digest]

        def favouring_the_first(candidate: Candidate) -> float:
            return self.time(candidate) * _GAIN if candidate is candidates[0] else self.time(candidate)

        best = min(candidates, key=favouring_the_first)
        if reason := self.outcomes[best.digest].get("rejected"):
            raise CompileError(f"no candidate is usable: {reason}", best.plan._program.position)
        return best

    def _untried(self, candidates: list[Candidate]) -> list[Candidate]:
        """Returns the first candidate of each digest that the results lack."""
        untried: dict[str, Candidate] = {}
        for candidate in candidates:
            if candidate.digest not in self.results.outcomes:
                untried.setdefault(candidate.digest, candidate)
        return list(untried.values())

    def _build(self, candidates: list[Candidate]) -> list[BaseException | None]:
        """Builds the candidates' binaries side by side. Returns each one's error, or None."""
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # NVRTC runs outside Python's lock
            builds = [pool.submit(lambda plan: plan.binary, candidate.plan) for candidate in candidates]
            return [build.exception() for build in self.progress.track(builds, description="Building")]

    def _try(self, plan: Plan) -> Outcome:
        """Runs a plan. Returns why it is rejected, or else its measured time if there is a GPU."""
        arrays, records = plan._run_on_copies(self.copies, self.gpu)
        if fault := self._fault(arrays, records):
            return {"rejected": fault}
        if self.gpu is None:
            return {}
        launcher = plan._launcher(self.copies.described, self.gpu.index, quiet=True)
        pointers = self.copies.pointers
        return race({"measured_ms": lambda: launcher(pointers, self.copies.arguments)}, self.gpu.index)

    def _fault(self, arrays: list[Any], records: list[Record]) -> str | None:
        """Returns what is wrong with a run that left these arguments and records, if anything is."""
        for record in in_order(records):
            if record.op.attrs["note"].purpose == "check":
                return f"{record.where}: a check fails"
        if fault := self.sample.fault(arrays):
            return fault
        for index in self.written:  # the sample has only a few work items
            if detail := difference(arrays[index], self.expected[index], TOLERANCE):
                return f"its result differs from that of the given constants: {detail}"
        return None


def _refuse_too_large_to_simulate(arguments: Sequence[Any]) -> None:
    """Raises an error if the simulator would take too long over arrays of these sizes."""
    views = [describe("an argument", x) for x in arguments]
    size = sum(math.prod(view.shape) for view in views if isinstance(view, View))
    if size > MOST_SIMULATED:
        reason = f"the simulator checks candidates on up to {MOST_SIMULATED:,} elements, and these are {size:,}"
        raise DeviceError(f"there is no GPU that can time them; {reason}")


def _summary(view: View | None, argument: Any) -> str:
    """Returns an array's type, shape and strides as text; or for an argument that has no view, its value."""
    return f"{view.dtype}{list(view.shape)} by {list(view.strides)}" if view else repr(argument)
