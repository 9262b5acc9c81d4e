"""`if` statements, conditional expressions, `and`, `or` and `not`.

On a Python value, Python decides, and only one side is traced. On a run-time scalar, both sides are traced, one after
the other, into an `if` op. A variable that either side assigns becomes a result of that op.
"""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from raddle.ir.core import Block, Value
from raddle.ir.types import boolean
from raddle.language.context import refuse
from raddle.language.loops import Loop, Range
from raddle.language.operands import as_value, common_type, shape_of
from raddle.language.regions import Region, Statement
from raddle.language.tiles import Tile, either_of, operate
from raddle.language.variables import Unavailable, Variable, available, can_carry, leaves, refilled


def truth(condition: Any) -> Tile | bool:
    """What `bool` gives in a kernel: Python's bool if it is known at compile time, and otherwise a run-time one."""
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
    """What a rewritten `if` statement is steered by.

    The statement runs each side for which `runs` is true. It calls `switch` between the sides, and `merge` after.
    """

    def __init__(self, condition: Any, statement: Statement, result: Variable | None = None) -> None:
        """`result` is one more variable for the sides to assign: the value of a conditional expression."""
        self.condition = truth(condition)
        self.region: _RunTimeBranch | None = None
        if isinstance(self.condition, Tile):
            self.region = _RunTimeBranch(self.condition, statement, result)
        self.is_run_time = self.region is not None

    def runs(self, side: bool) -> bool:
        """Whether Python is to run the side for this outcome of the condition."""
        return self.is_run_time or self.condition is side

    def switch(self) -> None:
        """Ends the first side, and starts the second."""
        if self.region:
            self.region.switch()

    def merge(self) -> None:
        """Ends the second side."""
        if self.region:
            self.region.merge()


class _RunTimeBranch(Region):
    """A branch that becomes an `if` op. Making it starts its first side."""

    def __init__(self, condition: Tile, statement: Statement, result: Variable | None) -> None:
        super().__init__(statement)
        if result:
            self.variables.append(result)
        self.condition = as_value(condition)
        self.sides = [Block(), Block()]
        self.results: list[Value] = []  # of the op
        self.before = [variable.get() for variable in self.variables]
        self.after_first: list[Any] = []  # what the variables held at the end of the first side
        self.hidden: set[Value] = set()  # the first side's values, which the second must not use
        self.begin_body()
        self.enter(self.sides[0])

    def switch(self) -> None:
        """Ends the first side, and starts the second with the variables as they were before the branch."""
        self.end_body()
        self.note_lists()
        self.after_first = [variable.get() for variable in self.variables]
        for variable, tree in zip(self.variables, self.before):
            variable.set(tree)
        first_side = self.trace.close()
        self.hidden = {value for op in first_side.ops for value in op.results}
        self.begin_body()
        self.enter(self.sides[1])

    def merge(self) -> None:
        """Ends the second side, adds the branch's op, and gives the variables what they hold after it."""
        trace = self.trace
        self.end_body()
        self.note_lists()
        # Each side has yet to yield its values, so those of both are in scope for now.
        trace.open.pop()
        trace.closed -= self.hidden
        differing = [
            (variable, first)
            for variable, first in zip(self.variables, self.after_first)
            if first is not variable.get()
        ]
        for variable, first in differing:
            variable.set(self._merged(variable.name, first, variable.get()))
        for side in self.sides:
            trace.open.append(side)
            trace.close()
        self.build.op("if", [self.condition], self.results, self.sides)
        self.fix_shared_lists([variable for variable, _ in differing])

    def _merged(self, name: str, first: Any, second: Any) -> Any:
        """What a variable holds after the branch, given what it holds at the end of each side."""
        pairs = list(zip(leaves(first), leaves(second)))
        if not can_carry(first, second) or not all(_can_merge(a, b) for a, b in pairs):
            return Unavailable(
                f"`{name}` must have one shape and type on both sides of the run-time branch at {self.build.position}"
            )
        return refilled(first, [self._add_result(name, pair) for pair in pairs])

    def _add_result(self, name: str, pair: tuple[Any, Any]) -> Tile:
        """Has each side yield its one of the pair, and returns the branch's new result."""
        dtype = common_type(*pair)
        for side, leaf in zip(self.sides, pair):
            self.trace.open.append(side)  # any conversion belongs inside the side
            side.yields.append(as_value(leaf, dtype))
            self.trace.open.pop()
        result = Value(dtype, self.sides[0].yields[-1].shape, name)
        self.results.append(result)
        return either_of(result, *pair)


def _can_merge(a: Any, b: Any) -> bool:
    """Whether one value can stand for both: they are scalars of any types, or tiles of one shape and type."""
    shape = shape_of(a)
    return shape == shape_of(b) and (not shape or a.dtype == b.dtype)


def choose(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """The value of `first() if condition else second()`."""
    condition = truth(condition)
    if not isinstance(condition, Tile):
        return first() if condition else second()
    result = Variable("the result")
    mentions = [side for side in (first, second) if isinstance(side, FunctionType)]
    branch = Branch(condition, Statement(mentions), result)
    result.set(first())
    branch.switch()
    result.set(second())
    branch.merge()
    return available(result.get())


def both(left: Any, right: Callable[[], Any]) -> Any:
    """The value of `left and right()`."""
    return choose(left, right, lambda: left)


def either(left: Any, right: Callable[[], Any]) -> Any:
    """The value of `left or right()`."""
    return choose(left, lambda: left, right)


def negate(x: Any) -> Any:
    """The value of `not x`."""
    condition = truth(x)
    return operate("not", condition) if isinstance(condition, Tile) else not condition


def leaving(enclosing: Sequence[Loop | Branch], statement: str) -> None:
    """Refuses a `return` or a `raise` if any of the loops and branches around it is a run-time one."""
    if any(region.is_run_time for region in enclosing):
        advice = "assign to a variable and return it after" if statement == "return" else "check before the call"
        refuse(f"`{statement}` inside a run-time loop or branch is not supported; {advice}")
