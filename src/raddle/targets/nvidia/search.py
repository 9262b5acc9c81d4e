"""The search over the choices that reshape a whole kernel, such as which products are transposed.

Each such choice is a field of the schedule, and some pass obeys it. Trying every combination would take too long, so
the search changes one thing at a time:

1. It compiles the kernel with the user's choices, and each pass's own default for the rest.
2. Each *suggester* in turn looks at the best candidate so far, and names a few other choices that might be better.
3. Each suggestion is compiled on top of those that have won so far, and priced. It wins if it is clearly cheaper.

A candidate that loses narrowly is noted too, in case ptxas finds that the winner spills.

For each candidate, the arranging passes rewrite a copy of the program, and `passes/candidates.py` finds its roles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from raddle.errors import CompileError
from raddle.ir.core import Program
from raddle.ir.edit import copy_program
from raddle.passes.lower import Candidate, with_defaults
from raddle.passes.manager import run
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.costs import price
from raddle.targets.nvidia.passes.candidates import best_partition

if TYPE_CHECKING:
    from raddle.targets.nvidia.target import HopperTarget

_CLEARLY_CHEAPER = 0.97  # of the best price so far; the model cannot tell closer ones apart
_NEARLY_AS_CHEAP = 1.1  # times the winner's price


class Situation(NamedTuple):
    """What a suggester may look at. It changes none of it."""

    prepared: Program  # before the arranging passes
    wanted: Schedule  # the user's choices, and the suggestions that have won
    best: Candidate | None  # scheduled, but not yet split into roles; None if nothing has compiled so far
    target: HopperTarget


Choices = Mapping[str, Any]  # values for fields of the schedule
Suggester = Callable[[Situation], Iterable[Choices]]


def best_candidate(prepared: Program, wanted: Schedule, target: HopperTarget) -> Candidate:
    """The cheapest candidate that agrees with `wanted`. If none compiles, it raises the error of the first."""
    search = _Search(prepared, target)
    search.consider(wanted)
    for suggest in target.suggesting:
        base = search.winning or wanted
        for choices in suggest(Situation(prepared, base, search.best, target)):
            if _leaves_open(wanted, choices):
                search.consider(base.but(**choices))
    if search.best is None:
        raise search.errors[0]
    program, _ = search.best
    if runner_up := search.runner_up():
        program.runner_up = runner_up.to_data()
    return search.best


def _leaves_open(wanted: Schedule, choices: Choices) -> bool:
    """Whether these choices contradict none that the user has made."""
    return all(getattr(wanted, name) in (None, {}, choice) for name, choice in choices.items())


class _Search:
    """Compiles candidates, and remembers the cheapest."""

    def __init__(self, prepared: Program, target: HopperTarget) -> None:
        self._prepared = prepared
        self._target = target
        self.best: Candidate | None = None
        self.winning: Schedule | None = None  # what was asked for to get the best
        self.errors: list[CompileError] = []
        self._best_price: float | None = None  # it is worked out only once there is a rival
        self._losers: list[tuple[float, Schedule]] = []  # each with its price

    def consider(self, asked: Schedule) -> None:
        """Compiles the kernel with these choices, and keeps the result if it is the best so far."""
        try:
            candidate = self._compile(asked)
        except CompileError as error:
            self.errors.append(error)
            return
        if self.best is not None:
            if self._best_price is None:
                self._best_price = self._price(self.best)
            its_price = self._price(candidate)
            if its_price > _CLEARLY_CHEAPER * self._best_price:
                self._losers.append((its_price, candidate[1]))
                return
            self._losers.append((self._best_price, self.best[1]))
            self._best_price = its_price
        self.best, self.winning = candidate, asked

    def runner_up(self) -> Schedule | None:
        """The choices of the cheapest loser, if it is nearly as cheap as the best."""
        if self.best is None or self._best_price is None:
            return None
        others = [(its_price, schedule) for its_price, schedule in self._losers if schedule != self.best[1]]
        its_price, schedule = min(others, key=lambda loser: loser[0], default=(math.inf, None))
        return schedule if its_price <= _NEARLY_AS_CHEAP * self._best_price else None

    def _price(self, candidate: Candidate) -> float:
        """The cycles of one of the user's work items, in however many pieces."""
        program, schedule = candidate
        return price(program, schedule, self._target.machine) * (schedule.pieces or 1)

    def _compile(self, asked: Schedule) -> Candidate:
        """Arranges a copy of the program as asked, and finds its best roles."""
        target = self._target
        arranged, schedule = copy_program(self._prepared), with_defaults(asked)
        run(target.arranging, arranged, schedule, target)
        placing = partial(run, target.placing, target=target)
        scheduling = partial(run, target.scheduling, target=target)
        program, schedule = best_partition(arranged, schedule, target.machine, placing, scheduling)
        program.slow_paths = arranged.slow_paths + program.slow_paths
        return program, schedule
