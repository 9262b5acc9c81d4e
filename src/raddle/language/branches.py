"""`if` statements, conditional expressions, `and`, `or` and `not`. On a run-time scalar, both sides are traced."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from raddle.ir.core import Block, Value
from raddle.ir.types import boolean
from raddle.language.context import refuse
from raddle.language.loops import Loop, Range
from raddle.language.regions import Region, Statement
from raddle.language.tiles import Tile, as_value, common_type, either_of, operate
from raddle.language.variables import Unavailable, Variable, available, can_carry, leaves, refilled


def truth(condition: Any) -> Tile | bool:
    """What `bool` gives: a run-time bool, unless it is known now."""
    if isinstance(condition, Range):
        condition = condition.has_items()
    if not isinstance(condition, Tile):
        return bool(condition)
    if condition.shape:
        refuse(f"a condition must be a scalar, not {condition!r}; use rd.where, or & | ~, on tiles")
    if as_value(condition).literal is not None:
        return bool(condition)
    return Tile(as_value(condition, boolean), is_python=True)


class Branch:
    """Rewritten code runs each side for which `runs` is true, calls `switch` between them, and `merge` after."""

    def __init__(self, condition: Any, statement: Statement, result: Variable | None = None) -> None:
        self.condition = truth(condition)
        self.region = _RunTimeBranch(self.condition, statement, result) if isinstance(self.condition, Tile) else None
        self.dynamic = self.region is not None

    def runs(self, side: bool) -> bool:
        return self.dynamic or self.condition is side

    def switch(self) -> None:
        if self.region:
            self.region.switch()

    def merge(self) -> None:
        if self.region:
            self.region.merge()


class _RunTimeBranch(Region):
    """`result` is one more variable, for the value of a conditional expression."""

    def __init__(self, condition: Tile, statement: Statement, result: Variable | None) -> None:
        super().__init__(statement)
        if result:
            self.variables.append(result)
        self.condition, self.sides = as_value(condition), [Block(), Block()]
        self.before = [variable.get() for variable in self.variables]
        self.begin_body()
        self.enter(self.sides[0])

    def switch(self) -> None:
        self.end_body()
        self.note_lists()
        self.first = [variable.get() for variable in self.variables]
        for variable, x in zip(self.variables, self.before):
            variable.set(x)
        self.hidden = self.trace.hide()
        self.begin_body()
        self.enter(self.sides[1])

    def merge(self) -> None:
        self.end_body()
        self.note_lists()
        self.trace.open.pop()
        self.trace.closed -= self.hidden
        results: list[Value] = []
        copied = [(variable, x) for variable, x in zip(self.variables, self.first) if x is not variable.get()]
        for variable, first in copied:
            variable.set(self._merged(variable.name, first, variable.get(), results))
        for side in self.sides:
            self.trace.open.append(side)
            self.trace.close()
        self.build.op("if", [self.condition], results, self.sides)
        self.fix_shared_lists([variable for variable, _ in copied])

    def _merged(self, name: str, first: Any, second: Any, results: list[Value]) -> Any:
        """What a variable is after the branch. Its values are added to what the sides yield, and to the results."""
        pairs = list(zip(leaves(first), leaves(second)))
        if not can_carry(first, second) or not all(_alike(a, b) for a, b in pairs):
            return Unavailable(
                f"`{name}` must have one shape and type on both sides of the run-time branch at {self.build.position}"
            )
        tiles = []
        for pair in pairs:
            for side, x in zip(self.sides, pair):
                self.trace.open.append(side)
                side.yields.append(as_value(x, common_type(*pair)))
                self.trace.open.pop()
            results.append(Value(common_type(*pair), self.sides[0].yields[-1].shape, name))
            tiles.append(either_of(results[-1], *pair))
        return refilled(first, tiles)


def _alike(a: Any, b: Any) -> bool:
    """Whether one value can stand for both. Scalars of any types can."""
    shape = getattr(a, "shape", ())
    return shape == getattr(b, "shape", ()) and (not shape or a.dtype == b.dtype)


def choose(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """A conditional expression."""
    if not isinstance(condition := truth(condition), Tile):
        return first() if condition else second()
    result = Variable("the result")
    branch = Branch(condition, Statement([x for x in (first, second) if isinstance(x, FunctionType)]), result)
    result.set(first())
    branch.switch()
    result.set(second())
    branch.merge()
    return available(result.get())


def both(left: Any, right: Callable[[], Any]) -> Any:
    """`and`."""
    return choose(left, right, lambda: left)


def either(left: Any, right: Callable[[], Any]) -> Any:
    """`or`."""
    return choose(left, lambda: left, right)


def negate(x: Any) -> Any:
    """`not`."""
    condition = truth(x)
    return operate("not", condition) if isinstance(condition, Tile) else not condition


def leaving(enclosing: Sequence[Loop | Branch], statement: str) -> None:
    """Refuses a `return` or a `raise` if any of the loops and branches around it is a run-time one."""
    if any(region.dynamic for region in enclosing):
        advice = "assign to a variable and return it after" if statement == "return" else "check before the call"
        refuse(f"`{statement}` inside a run-time loop or branch is not supported; {advice}")
