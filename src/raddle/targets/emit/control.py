"""Loops, branches and the values that they carry, in C or C++.

In the IR, a loop passes values from each step to the next, and a branch yields them. In C each is a variable. It is
declared before the loop or the branch, and assigned at the end of each block:

    total = for i in range(0, n), from sum = 0:        float sum_1;
        more = add(sum, x)                             sum_1 = 0.f;
        yield more                                     for (int i_1 = 0; i_1 < n_1; i_1 += 1) {
                                                         float const more_1 = sum_1 + x_1;
                                                         sum_1 = more_1;
                                                       }

A loop's results need no variables: after it, `total` is another name for `sum_1`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from raddle.analysis.integers import may_wrap
from raddle.ir.carrying import condition_place
from raddle.ir.core import Block, Op, Program, Value
from raddle.targets.emit.text import Text


class Move(NamedTuple):
    """One variable takes the value of another."""

    target: Value
    source: Value


def carried_params(loop: Op) -> list[Value]:
    """The parameters of a loop's body that each step passes to the next: all but the index of a `for`.

    The first of a `while` is its condition.
    """
    return loop.body.params[1:] if loop.kind == "for" else loop.body.params


class ControlFlow(ABC):
    """Writes blocks of ops, with the loops and branches in them.

    A target says how it writes every other op, and how it declares and assigns variables: those hooks are abstract.
    With `before_loop`, `index_declaration`, `copy_bounds` and `loop_body` it may change a loop.
    """

    def __init__(self, w: Text, program: Program) -> None:
        self.w = w
        self.program = program

    # What a target supplies.

    @abstractmethod
    def plain_op(self, op: Op) -> None:
        """Writes an op that is neither a loop nor a branch."""

    @abstractmethod
    def declarations(self, variables: list[Value], examples: list[Value]) -> list[str]:
        """Statements that declare these variables. Each example is one of the values that its variable will take."""

    @abstractmethod
    def assignments(self, targets: list[Value], sources: list[Value]) -> list[str]:
        """Statements that make the `moves` from the sources to the targets, as if all at once.

        A source may be another of the targets. It must then be saved before it changes, in a line that this writes.
        """

    def before_loop(self, loop: Op) -> None:
        """Writes what comes before anything else of a loop."""
        return

    def index_declaration(self, index: Value) -> str:
        """What the head of a `for` assigns its start to."""
        return f"int {self.w.name(index)}"

    def copy_bounds(self, loop: Op) -> dict[Value, str]:
        """Writes any copies of a `for`'s start and stop that its head should use instead, and returns their names."""
        return {}

    @contextmanager
    def loop_body(self, loop: Op, head: str) -> Iterator[list[Value]]:
        """Writes what surrounds the ops of a step. It yields the values that the step is to pass to the next."""
        with self.w.block(head):
            yield loop.body.yields

    # What all targets share.

    def block(self, block: Block) -> None:
        """Writes a block's ops, each under its position in the user's source."""
        for op in block.ops:
            self.w.position = op.position
            self.op(op)

    def op(self, op: Op) -> None:
        """Writes one op, and all that is nested in it."""
        if op.kind in ("for", "while"):
            self._loop(op)
        elif op.kind == "if":
            self._branch(op)
        else:
            self.plain_op(op)

    def moves(self, targets: list[Value], sources: list[Value]) -> list[Move]:
        """The pairs of a target and its source that are not already one variable."""
        name = self.w.name
        return [Move(target, source) for target, source in zip(targets, sources) if name(target) != name(source)]

    def _assign(self, targets: list[Value], sources: list[Value]) -> None:
        """Gives each target the value that its source has now."""
        self.w.statements(self.assignments(targets, sources))

    def _loop(self, loop: Op) -> None:
        """Writes a `for` or a `while`, and the variables that it carries."""
        w = self.w
        self.before_loop(loop)

        carried = carried_params(loop)
        initial = loop.args[len(loop.args) - len(carried) :]
        w.statements(self.declarations(carried, initial))
        self._assign(carried, initial)

        head = self._for_head(loop) if loop.kind == "for" else f"while ({w.name(carried[0])})"
        with self.loop_body(loop, head) as passed_on:
            self.block(loop.body)
            self._assign(carried, passed_on)

        for result, param in zip(loop.results, carried):
            w.names[result] = w.name(param)

    def _for_head(self, loop: Op) -> str:
        """The `for (...)` of a loop over a range.

        If the index may wrap past 32 bits as it steps beyond the end, the distance to go decides whether it steps.
        """
        copies = self.copy_bounds(loop)
        declared = self.index_declaration(loop.body.params[0])
        index = self.w.name(loop.body.params[0])
        start, stop = (copies.get(bound) or self.w.name(bound) for bound in loop.args[:2])
        step = loop.attrs["step"]
        place = condition_place(loop)
        going = "" if place is None else f"{self.w.name(carried_params(loop)[place])} && "

        if not may_wrap(loop, self.program):
            short_of = "<" if step > 0 else ">"
            return f"for ({declared} = {start}; {going}{index} {short_of} {stop}; {index} += {step})"

        low, high = (index, stop) if step > 0 else (stop, index)
        has_more = f"(unsigned){high} - (unsigned){low} > {abs(step)}u"
        return f"for ({declared} = {start}; {going}{low} < {high}; {index} = {has_more} ? {index} + {step} : {stop})"

    def _branch(self, branch: Op) -> None:
        """Writes an `if`, and its `else` unless that is empty."""
        w = self.w
        then, otherwise = branch.blocks
        w.statements(self.declarations(branch.results, otherwise.yields))
        self._side(f"if ({w.name(branch.args[0])})", then, branch.results)
        if otherwise.ops or otherwise.yields:
            self._side("else", otherwise, branch.results)

    def _side(self, head: str, side: Block, results: list[Value]) -> None:
        """Writes one side of a branch, which ends by assigning the branch's results."""
        with self.w.block(head):
            self.block(side)
            self._assign(results, side.yields)
