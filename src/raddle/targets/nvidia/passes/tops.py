"""Finds the values that stand for one running maximum, which are its *tops*.

for .. with old:                                a loop or a branch carries it
    new = maximum old, high                     a *move* raises it
    safe = where(new == -inf, 0, new)           a *guard* changes it only before any score has counted
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from raddle.analysis.values import literal_of
from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Value

_HIGHEST_FLOOR = -1e18  # of a guard that clamps. Down there, rounding leaves no room for a base beside the top


class Move(NamedTuple):
    """The operands of a maximum: a top, and what may raise it."""

    top: Value
    high: Value
    passes_nan: bool  # the result is NaN where `high` is


@dataclass
class Tops:
    """The values that stand for one running maximum."""

    roots: dict[Value, Value]  # for each top, the one of which it is a view or a guarded copy; or else itself
    moves: dict[Value, Move] = field(default_factory=dict)  # by the top that each gives


def find_tops(body: Block, first: Value) -> Tops:
    """The tops of the running maximum that a loop has as this parameter."""
    tops = Tops({first: first})
    count = 0
    while len(tops.roots) > count:  # a loop carries values back to earlier ops
        count = len(tops.roots)
        for op in body.walk():
            for same, sources in carried(op):
                if any(value in tops.roots for value in (*same, *sources)):
                    tops.roots.update({value: value for value in same})
            top = next((arg for arg in op.args if arg in tops.roots), None)
            if top is None or op.blocks or not op.results or op.result.size != first.size:
                continue
            if op.kind in ("reshape", "transpose") or _is_guard(op, top):
                tops.roots[op.result] = tops.roots[top]
            elif operands := maximum_operands(op):
                high = operands[1] if operands[0] is top else operands[0]
                passes_nan = op.kind == "maximum" or op.args[-1] is high
                tops.roots[op.result], tops.moves[op.result] = op.result, Move(top, high, passes_nan)
    return tops


def maximum_operands(op: Op) -> list[Value]:
    """The two values of which the op gives the greater, as `where(a < b, b, a)` does too; or else none."""
    if op.kind == "maximum":
        return op.args
    if op.kind == "where" and op.args[0].kind in ("lt", "le"):
        condition, if_less, otherwise = op.args
        return [otherwise, if_less] if condition.source.args == [otherwise, if_less] else []
    return []


class Unset(NamedTuple):
    """A `where` that tests whether a value is -inf, as a top is before any score has counted."""

    tested: Value
    if_unset: Value
    otherwise: Value


def as_unset_test(op: Op) -> Unset | None:
    """Describes the op if it chooses by `x == -inf`, `x != -inf` or `x > -inf`."""
    if op.kind != "where" or op.args[0].kind not in ("eq", "ne", "lt"):
        return None
    condition, first, second = op.args
    left, right = condition.source.args
    if condition.kind != "lt" and literal_of(left) is None:
        left, right = right, left
    if literal_of(left) != -math.inf:
        return None
    return Unset(right, first, second) if condition.kind == "eq" else Unset(right, second, first)


def _is_guard(op: Op, top: Value) -> bool:
    """Whether the op gives the top, but for a literal in place of -inf or of a number that is nearly as low."""
    if op.kind == "maximum":
        floors = [literal_of(arg) for arg in op.args if arg is not top]
        return any(floor is not None and floor <= _HIGHEST_FLOOR for floor in floors)
    test = as_unset_test(op)
    return test is not None and test.tested is test.otherwise is top and literal_of(test.if_unset) is not None
