"""`while` statements. Python runs the steps for as long as it can decide the condition, and the kernel runs the rest.

The kernel's part is a `for` op that can end early; see `ir/carrying.py`. Its range is endless, unless the loop only
counts up or down to a bound; see `counting.py`. Then it is the loop that a `range` would have given. Python's
part may become a loop too; see `rolling.py`.

    while test():                   going = test()
        step()              =>      for _ in range(endless), while going:
                                        step()
                                        going = test()
"""

from collections.abc import Callable, Iterator
from typing import Any

from raddle.ir.carrying import ENDLESS, end_early
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.types import boolean
from raddle.language.branches import choose, truth
from raddle.language.context import current
from raddle.language.counting import count_if_possible
from raddle.language.loops import RunTimeLoop
from raddle.language.operands import as_value
from raddle.language.regions import Statement
from raddle.language.rolling import FEWEST_STEPS
from raddle.language.tiles import Tile


class While:
    """What a rewritten `while` statement iterates over."""

    def __init__(self, test: Callable[[], Any], statement: Statement) -> None:
        self.test = test
        self.statement = statement
        self.is_run_time = False  # so far

    def __iter__(self) -> Iterator[Any]:
        trace = current()
        ops = trace.open[-1].ops
        steps: list[list[Op]] = []
        condition = _has_next_step(self.test, self.statement)
        while condition is True:
            trace.count_unrolled_step()
            start = len(ops)
            yield None
            condition = _has_next_step(self.test, self.statement)
            steps.append(ops[start:])
        if len(steps) >= FEWEST_STEPS and not trace.repeating and not self.statement.yields:
            trace.unrolled_whiles.append(steps)
        if condition is not False:
            self.is_run_time = True
            yield from _RunTimeWhile(self.test, condition, self.statement).trace_body()


def _has_next_step(test: Callable[[], Any], statement: Statement) -> Tile | bool:
    """Whether no step has broken off, and the condition holds. After a `break`, the condition is not evaluated."""
    going = statement.going_variable()
    return truth(choose(going.get() if going else True, lambda: truth(test()), lambda: False))


class _RunTimeWhile(RunTimeLoop):
    """The steps of a `while` from the first whose condition is a run-time value."""

    def __init__(self, test: Callable[[], Any], condition: Tile | bool, statement: Statement) -> None:
        super().__init__(range(ENDLESS), statement)
        self.test = test
        self.first_condition = as_value(condition)
        self.tests: dict[Block, Block] = {}  # for each body: the condition, as a function of what a step starts with

    def _open(self) -> Any:
        """Starts a body, and traces the condition into a block apart, which is only looked at."""
        index = super()._open()
        self.tests[self.block] = test = Block()
        self.trace.enter(test)
        test.yields = [as_value(truth(self.test()))]
        self.trace.close()
        return index

    def _goes_on(self) -> Tile | bool:
        """Whether another step follows the one that has just been traced."""
        return _has_next_step(self.test, self.statement)

    def _limit_steps(self, loop: Op, goes_on: Value, going: int | None) -> None:
        """Gives the loop the range of its counter if it has one, and otherwise has it end with its condition."""
        always = literal(True, boolean)
        at_first = always if going is None else loop.args[2 + going]
        after_step = always if going is None else loop.body.yields[going]
        if count_if_possible(self.build, loop, self.tests[loop.body], after_step):
            end_early(loop, at_first, after_step)
        else:
            end_early(loop, self.first_condition, goes_on)
