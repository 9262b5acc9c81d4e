"""Turns a loop's `break` and `continue` into assignments and plain `if` statements, in its syntax tree.

    for k in ks:                    for k in ks:
        if done(k):                     skipping = False
            break           =>          if not done(k):
        work(k)                             work(k)
                                        else:
                                            skipping, going = True, False

A step then always runs to its end, and the tracer treats these branches as it does any others. It is for the loop to
look at `going` between steps.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

_Node = TypeVar("_Node", bound=ast.stmt)


class Flags(NamedTuple):
    """The names of the two variables that stand for one loop's jumps."""

    going: str  # no step has come to a `break`
    skipping: str  # this step has come to a `break` or a `continue`


def jumps_in(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The `break` and `continue` statements that leave this block."""
    for statement in block:
        if isinstance(statement, ast.Break | ast.Continue):
            yield statement
        for inner in _blocks_of(statement):
            yield from jumps_in(inner)


def without_jumps(body: list[ast.stmt], flags: Flags) -> list[ast.stmt]:
    """A loop's body, with flags in place of its jumps. The statements are changed in place."""
    return [_assignment(flags.skipping, False, body[0]), *_lowered(body, flags)]


def if_set(flag: str, block: list[ast.stmt]) -> ast.If:
    """A statement that runs the block if the variable is true."""
    return _placed(ast.If(ast.Name(flag, ast.Load()), block, []), block[0])


def _blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    """The statement's blocks in which a jump belongs to the loop around it. That includes an inner loop's `else`."""
    match statement:
        case ast.If():
            return [statement.body, statement.orelse]
        case ast.With():
            return [statement.body]
        case ast.For() | ast.While():
            return [statement.orelse]
    return []


def _always_jumps(block: list[ast.stmt]) -> bool:
    """Whether every way through the block plainly ends in a jump."""
    match block:
        case [*_, ast.Break() | ast.Continue()]:
            return True
        case [*_, ast.If(body=first, orelse=second)]:
            return _always_jumps(first) and _always_jumps(second)
    return False


def _lowered(block: list[ast.stmt], flags: Flags) -> list[ast.stmt]:
    """The block without its jumps. What follows the first statement that has one goes under a branch."""
    at = next((at for at, statement in enumerate(block) if any(jumps_in([statement]))), None)
    if at is None:
        return block
    before, statement, rest = block[:at], block[at], block[at + 1 :]

    if isinstance(statement, ast.If) and _always_jumps(statement.body):
        # The side with the work comes first, which is where the passes look for it.
        statement.test = _negation(statement.test)
        statement.body, statement.orelse = statement.orelse, statement.body
    if isinstance(statement, ast.If) and _always_jumps(statement.orelse):
        statement.body = [*statement.body, *rest] or [_placed(ast.Pass(), statement)]
        rest = []

    lowered = [*before, *_lowered_statement(statement, flags)]
    if rest:
        guard = if_set(flags.skipping, _lowered(rest, flags))
        guard.test = _negation(guard.test)
        lowered.append(guard)
    return lowered


def _lowered_statement(statement: ast.stmt, flags: Flags) -> list[ast.stmt]:
    """What takes the place of a jump, or of a statement with jumps inside it."""
    if isinstance(statement, ast.Continue):
        return [_assignment(flags.skipping, True, statement)]
    if isinstance(statement, ast.Break):
        return [_assignment(flags.skipping, True, statement), _assignment(flags.going, False, statement)]
    for inner in _blocks_of(statement):
        inner[:] = _lowered(inner, flags)
    return [statement]


def _negation(test: ast.expr) -> ast.expr:
    """A condition that holds when this one does not."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return test.operand
    return ast.copy_location(ast.UnaryOp(ast.Not(), test), test)


def _assignment(flag: str, value: bool, at: ast.stmt) -> ast.stmt:
    """A statement that sets the variable, on the line of `at`."""
    return _placed(ast.Assign([ast.Name(flag, ast.Store())], ast.Constant(value)), at)


def _placed(node: _Node, at: ast.stmt) -> _Node:
    """The node, after it and its new parts have been put on the line of `at`."""
    return ast.fix_missing_locations(ast.copy_location(node, at))
