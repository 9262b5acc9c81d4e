"""Turns the tests that `analysis/masks.py` gives into ops: whether they hold, or in which steps of a loop."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from raddle.analysis.indices import Capped, Quotient, Step, Sum
from raddle.analysis.masks import AtMostZero, Case, Cases, Is, Small, Test
from raddle.ir.build import Builder
from raddle.ir.core import Op, Value, literal
from raddle.ir.types import boolean

FARTHEST = 1 << 29  # from 0, for the bounds of a loop that is split


def step_factors(case: Case) -> list[int]:
    """The step's factor in each test that has it. With one above 0 a test holds early, and otherwise late."""
    factors = [test.total.factor(Step()) for test in case if isinstance(test, AtMostZero)]
    return [factor for factor in factors if factor]


def holds_early(case: Case) -> bool:
    """Whether the steps in which the case holds, if any, start with the first."""
    return all(factor > 0 for factor in step_factors(case))


def holds_late(case: Case) -> bool:
    """Whether the steps in which the case holds, if any, end with the last."""
    return all(factor < 0 for factor in step_factors(case))


class Tester:
    """Builds tests. `at_hand` gives a value that equals a scalar, and that may be used where the ops go."""

    def __init__(self, build: Builder, at_hand: Callable[[Value], Value] = lambda scalar: scalar) -> None:
        self.build = build
        self.at_hand = at_hand

    def any_holds(self, cases: Cases) -> Value:
        """Builds whether any of these cases holds. None may depend on the step."""
        return self.reduced("or", map(self.all_hold, cases), literal(False, boolean))

    def all_hold(self, tests: Iterable[Test]) -> Value:
        """Builds whether all of these tests hold. None may depend on the step."""
        return self.reduced("and", map(self._holds, tests), literal(True, boolean))

    def reduced(self, kind: str, values: Iterable[Value], if_none: Value) -> Value:
        """Builds the result of combining the values by this op."""
        result, *others = list(values) or [if_none]
        for other in others:
            result = self.build(kind, result, other)
        return result

    def total(self, total: Sum) -> Value:
        """Builds the value of a sum of scalars."""
        result = literal(total.constant)
        for term, factor in total.terms:
            if isinstance(term, Capped):
                value = self.build("minimum", self.at_hand(term.scalar), term.cap)
            elif isinstance(term, Quotient):
                value = self.build("floordiv", self.total(term.dividend), term.divisor)
            else:
                assert isinstance(term, Value)
                value = self.at_hand(term)
            if abs(factor) > 1:
                value = self.build("mul", value, abs(factor))
            result = self.build("add" if factor > 0 else "sub", result, value)
        return result

    def is_small(self, scalar: Value, limit: int) -> Value:
        """Builds whether the scalar lies from `-limit` to `limit`."""
        return self.build("and", self.build("le", -limit, scalar), self.build("le", scalar, limit))

    def _holds(self, test: Test) -> Value:
        """Builds one test."""
        if isinstance(test, Is):
            flag = self.at_hand(test.flag)
            return flag if test.truth else self.build("not", flag)
        if isinstance(test, Small):
            return self.is_small(self.total(Sum.of(test.unknown)), test.limit)
        return self.build("le", self.total(test.total), 0)


class Steps(NamedTuple):
    """Some steps of a loop, counted from 0: those from `first` up to `end`."""

    first: Value
    end: Value


class StepSolver:
    """Builds, before a loop, the steps of it in which some cases hold.

    If the loop's bounds are so large that something might wrap, `fits` is false, and it counts as having no steps.
    """

    def __init__(self, tester: Tester, loop: Op, cases: Cases) -> None:
        self._tester = tester
        self._build = build = tester.build
        (start, stop), step = loop.args[:2], loop.attrs["step"]
        limits = [test for case in cases for test in case if isinstance(test, Small)]
        most_steps = [test.limit for test in limits if _limits_the_step(test)]
        farthest = min([FARTHEST, *(count * abs(step) // 2 for count in most_steps)])
        self.fits = build("and", tester.is_small(start, farthest), tester.is_small(stop, farthest))

        distance = build("sub", stop, start) if step > 0 else build("sub", start, stop)
        last = build("floordiv", build("sub", distance, 1), abs(step))
        self.count = build("where", self.fits, build("maximum", build("add", last, 1), 0), 0)

    def longest(self, cases: Cases, *, late: bool = False) -> Steps:
        """Builds the longest run of steps in which one case holds. If it is empty, it lies at 0, or else `late`."""
        build = self._build
        best, *others = [self._steps(case, late) for case in cases]
        for other in others:
            is_longer = build("lt", build("sub", best.end, best.first), build("sub", other.end, other.first))
            best = Steps(*(build("where", is_longer, new, old) for new, old in zip(other, best)))
        return best

    def _steps(self, case: Case, late: bool) -> Steps:
        """Builds the steps in which all the tests of one case hold."""
        build, tester = self._build, self._tester
        first, end = literal(0), self.count
        steady = []
        for test in case:
            factor = test.total.factor(Step()) if isinstance(test, AtMostZero) else 0
            if isinstance(test, AtMostZero) and factor > 0:  # factor * step + rest <= 0
                room = tester.total(test.total.without(Step()) * -1)
                end = build("minimum", end, build("add", build("floordiv", room, factor), 1))
            elif isinstance(test, AtMostZero) and factor < 0:
                last_short = tester.total(test.total.without(Step()) - 1)
                first = build("maximum", first, build("add", build("floordiv", last_short, -factor), 1))
            elif not _limits_the_step(test):
                steady.append(test)

        holds = tester.all_hold(steady)
        end = build("maximum", end, 0)
        if late:
            return Steps(build("where", holds, build("minimum", first, end), end), end)
        end = build("where", holds, end, 0)
        return Steps(build("minimum", first, end), end)


def _limits_the_step(test: Test) -> bool:
    """Whether it tests that the number of steps so far is small."""
    return isinstance(test, Small) and test.unknown == Step()
