"""What a pass is, and how a list of passes is run and checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raddle.ir.core import Program
from raddle.ir.facts import Fact
from raddle.ir.printer import show
from raddle.ir.verify import verify
from raddle.passes.schedule import Schedule

if TYPE_CHECKING:
    from raddle.targets.target import Target

PassFunction = Callable[[Program, Schedule, "Target"], None]


class MisplacedPass(AssertionError):
    """A pass ran out of order, or did more than it declares. That is a fault in Raddle, not in the kernel."""


@dataclass(frozen=True)
class Pass:
    """A function that changes a program in place, with what it needs and what it gives."""

    function: PassFunction
    needs: tuple[Fact, ...] = ()  # these must hold already
    before: tuple[Fact, ...] = ()  # these must not hold yet
    gives: tuple[Fact, ...] = ()
    decides: tuple[str, ...] = ()  # the choices of the schedule that it may fill in

    @property
    def name(self) -> str:
        """What `plan.ir(after=...)` calls it."""
        return self.function.__name__


def compiler_pass(
    *, needs: Iterable[Fact] = (), before: Iterable[Fact] = (), gives: Iterable[Fact], decides: Iterable[str] = ()
) -> Callable[[PassFunction], Pass]:
    """Makes a `Pass` of the function that it decorates."""
    return lambda function: Pass(function, tuple(needs), tuple(before), tuple(gives), tuple(decides))


def run(passes: Sequence[Pass], program: Program, schedule: Schedule, target: Target) -> None:
    """Runs each pass in turn. It checks the pass's place in the order first, and the program and schedule after."""
    for each in passes:
        _check_order(each, program.facts)
        earlier = schedule.but()
        each.function(program, schedule, target)
        program.facts.update(each.gives)
        _check_choices(each, earlier, schedule)
        verify(program)
        if program.history is not None:
            program.history[each.name] = show(program)


def _check_order(each: Pass, known: set[Fact]) -> None:
    """Refuses a pass that comes too early, too late or twice."""
    for fact in each.needs:
        if fact not in known:
            raise MisplacedPass(f"{each.name} comes too early: it needs a program in which {fact.value}")
    for fact in (*each.before, *each.gives):
        if fact in known:
            raise MisplacedPass(f"{each.name} comes too late: it cannot take a program in which {fact.value}")


def _check_choices(each: Pass, earlier: Schedule, later: Schedule) -> None:
    """Refuses a pass that has changed a choice which it does not declare."""
    for choice, value in vars(later).items():
        if choice not in each.decides and value != getattr(earlier, choice):
            raise MisplacedPass(f"{each.name} changed the schedule's {choice}, which it does not declare")
