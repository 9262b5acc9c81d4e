"""Picks the values of the constants that a kernel leaves to `rd.choose`.

1. Each combination is scheduled. One that the compiler refuses has lost.
2. The timed model ranks the rest, on the sizes that stand for the call's class.
3. They are built in that order, until one does not spill. If all do, the model ranks them again with their spills.

Building a plan changes what the model says of it. So the plans that are ranked are never built, and the user never gets
them. That keeps a choice from depending on what was compiled before.
"""

import math
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from raddle.api.plan import Plan
from raddle.api.signature import Arguments
from raddle.api.size_classes import Dependence, repeats
from raddle.errors import CompileError
from raddle.ir.core import Program
from raddle.language.choices import each_combination, open_choices
from raddle.language.constants import frozen
from raddle.language.reads import Reads
from raddle.language.trace import Outline, trace_with_reads
from raddle.locks import new_lock
from raddle.machines import Machine
from raddle.passes.schedule import Schedule
from raddle.view.choices import Contender, as_keywords

MAX_COMBINATIONS = 64  # each is scheduled in the first call
_REMEMBERED_REFUSALS = 1024
_FILTERS = new_lock()  # the filters of warnings belong to the process, so only one thread at a time may swap them


class Request(NamedTuple):
    """What a plan is wanted for."""

    call: Arguments
    constants: Mapping[str, Any]
    wanted: Schedule
    machine: Machine
    watchdog: bool = False

    def given(self, values: Mapping[str, Any]) -> "Request":
        """The same request, with these values for some of the constants."""
        return self._replace(constants={**self.constants, **values})


class Planner(Protocol):
    """Gives a plan and the Python values that it read. With `sizes`, it is the plan that suits those arguments."""

    def __call__(self, request: Request, sizes: Sequence[Any] | None) -> tuple[Reads, Plan]: ...


class Decision(NamedTuple):
    """The values that were picked for one class of calls."""

    values: dict[str, Any]
    contenders: list[Contender]  # the winner first
    dependence: Dependence


@dataclass
class _Candidate:
    """One combination of values, and how it has fared."""

    values: dict[str, Any]
    reads: Reads
    programs: list[Program]  # as traced and as scheduled, if it got so far
    error: CompileError | None = None
    seconds: float = math.inf
    fault: str | None = None  # of its build


class Chooser:
    """Picks values for one kernel, and keeps the plans that it has tried for the next class of sizes."""

    def __init__(self, outline: Outline, drafts: Planner, trials: Planner) -> None:
        """Takes two quiet planners that nothing else uses: one for plans to rank, and one for plans to build."""
        self._outline = outline
        self._drafts = drafts
        self._trials = trials
        self._refusals: dict[Hashable, tuple[Dependence, _Candidate]] = {}

    def decide(self, request: Request) -> tuple[Reads, Decision]:
        """Picks a value for each open choice. It also gives the Python values that any of the combinations read."""
        every = combinations_to_try(self._outline.function.__name__, request.constants)
        candidates = [self._scheduled(request, values) for values in every]
        dependence = Dependence([program for each in candidates for program in each.programs], request.call)
        sizes = dependence.typical_arguments(request.call)
        for candidate in candidates:
            if candidate.error is None:
                self._model(candidate, request, sizes)
        ranking = sorted((each for each in candidates if each.error is None), key=lambda each: each.seconds)
        if not ranking:
            raise _users_error(candidates)
        winner = self._first_that_builds_well(ranking, request, sizes)

        reads = Reads()
        for candidate in candidates:
            reads.update(candidate.reads)
        losers = [each for each in ranking if each is not winner] + [each for each in candidates if each.error]
        return reads, Decision(winner.values, [_contender(each) for each in (winner, *losers)], dependence)

    def _scheduled(self, request: Request, values: dict[str, Any]) -> _Candidate:
        """Schedules one combination, for no particular sizes, unless it is known to be refused."""
        request = request.given(values)
        call = request.call
        layouts = [(example.kind, example.storage) for example in call.examples()]
        key = (*layouts, repeats(call), *values, frozen(request.constants), repr(request.wanted), request.machine)
        if key in self._refusals:
            dependence, refused = self._refusals[key]
            if refused.reads.unchanged() and dependence.holds_for(call):
                return refused
        try:
            reads, plan = self._drafts(request, None)
            return _Candidate(values, reads, [plan._traced, plan._program])
        except CompileError as error:
            refused = _Candidate(values, Reads(), [], _detached(error))

        # If it can be traced, that shows which sizes and Python values the refusal depends on.
        with suppress(CompileError), without_warnings():
            program, refused.reads = trace_with_reads(self._outline, call.examples(), request.constants)
            refused.programs = [program]
            if len(self._refusals) >= _REMEMBERED_REFUSALS:
                self._refusals.clear()
            self._refusals[key] = Dependence([program], call), refused
        return refused

    def _model(self, candidate: _Candidate, request: Request, sizes: Sequence[Any]) -> None:
        """Sets the candidate's modelled time for these arguments."""
        try:
            _, plan = self._drafts(request.given(candidate.values), sizes)
            candidate.seconds = plan._estimate.timeline.seconds
        except CompileError as error:
            candidate.error = _detached(error)
        except ValueError:  # it has too many work items
            candidate.seconds = math.inf

    def _first_that_builds_well(self, ranking: list[_Candidate], request: Request, sizes: Sequence[Any]) -> _Candidate:
        """The first candidate whose binary has no fault; or else the one that is modelled fastest with its faults.

        If none can be built, as without NVRTC, it is the first. That can still be simulated.
        """
        built = []
        for candidate in ranking:
            if candidate.seconds == math.inf:
                break
            try:
                _, plan = self._trials(request.given(candidate.values), sizes)
                candidate.fault = plan._fault_of_build()
            except CompileError as error:
                candidate.fault = _first_line(error)
                continue
            if candidate.fault is None:
                return candidate
            candidate.seconds = plan._estimate.timeline.seconds
            built.append(candidate)
        return min(built, key=lambda each: each.seconds, default=ranking[0])


def combinations_to_try(kernel_name: str, constants: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each combination of values for the open choices among these constants. It refuses too many."""
    space = open_choices(constants)
    count = math.prod(map(len, space.values()))
    if count > MAX_COMBINATIONS:
        raise ValueError(
            f"{kernel_name} leaves {count:,} combinations of {', '.join(space)} to rd.choose, and the limit is "
            f"{MAX_COMBINATIONS}; list fewer values, give some in the call, or search them with rd.tune"
        )
    return each_combination(space)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Hides the warnings of a combination that may lose, such as those that the kernel's own code gives."""
    with _FILTERS, warnings.catch_warnings(action="ignore"):
        yield


def _detached(error: CompileError) -> CompileError:
    """The same error without its traceback, which would keep the call's arrays alive."""
    return CompileError(error.reason, error.position)


def _first_line(error: CompileError) -> str:
    """The start of an error's reason."""
    return error.reason.partition("\n")[0]


def _contender(candidate: _Candidate) -> Contender:
    """What a report says of a candidate."""
    seconds = None if candidate.seconds == math.inf else candidate.seconds
    return Contender(candidate.values, seconds, _first_line(candidate.error) if candidate.error else candidate.fault)


def _users_error(refused: list[_Candidate]) -> CompileError:
    """The error to raise when every combination is refused: the commonest, with the first values that gave it."""
    errors = [each.error for each in refused if each.error]
    texts = list(map(str, errors))
    commonest, _ = Counter(texts).most_common(1)[0]
    first = texts.index(commonest)
    error, keywords = errors[first], as_keywords(refused[first].values)
    return CompileError(f"every combination for rd.choose is refused; with {keywords}: {error.reason}", error.position)
