"""Writes each difference of floats as one subtraction, wherever the loop put its minus signs.

It assumes only that `expand` has run. It guarantees the same results, bit for bit. The passes that look for a
softmax's `s - top` then have only that form to know.

    n = mul top, -2.0                       n = mul top, 2.0
    p = exp (add s, (reshape n))     =>     p = exp (sub s, (reshape n))
    f = exp (neg (sub new, top))            f = exp (sub top, new)

`-(a - b)` and `b - a` differ in the sign of a zero. So only an exponent, where that has no effect, is turned round.
"""

from typing import NamedTuple

from raddle.ir.build import Builder
from raddle.ir.core import Op, Program, Value, literal
from raddle.ir.edit import rebuild, remove_dead
from raddle.ir.facts import Fact
from raddle.ir.types import FLOATS
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target


class _Signed(NamedTuple):
    """A value, as the steps that make it from another, with their minus signs taken out."""

    start: Value
    steps: list[tuple[Op, int]]  # each a view or a scaling, and which of its operands comes from the step before
    is_negated: bool


@compiler_pass(needs=[Fact.EXPANDED], before=[Fact.SIMPLE], gives=[])
def settle_signs(program: Program, schedule: Schedule, target: Target) -> None:
    """Turns each sum with a negated tile, and each exponent that is a negated difference, into a subtraction."""
    has_changed = False
    for op, build in rebuild(program.body):
        if op.kind == "add" and all(term.shape for term in op.args) and op.result.dtype in FLOATS:
            has_changed |= _subtract(build, op)
        elif op.kind in ("exp", "exp2") and op.result.shape:
            has_changed |= _turn_exponent(build, op)
        build.ops.append(op)
    if has_changed:
        remove_dead(program.body)


def _subtract(build: Builder, op: Op) -> bool:
    """Rewrites `a + -b` or `-b + a` as `a - b`, and says if it did. If both terms are negated, `b` is the smaller."""
    first, second = op.args
    for term, other in sorted([(second, first), (first, second)], key=lambda pair: pair[0].size):
        signed = _signed(term)
        if signed.is_negated and signed.start.kind != "dot":  # the matrix unit can add, but cannot subtract
            op.kind, op.args = "sub", [other, _without_signs(build, signed, signed.start)]
            return True
    return False


def _turn_exponent(build: Builder, power: Op) -> bool:
    """Rewrites an exponent `-(a - b)`, which may be scaled, as `b - a`, and says if it did."""
    exponent = _signed(power.args[0])
    if not exponent.is_negated or exponent.start.kind != "sub":
        return False
    left, right = exponent.start.source.args
    power.args = [_without_signs(build, exponent, build("sub", right, left))]
    return True


def _signed(value: Value) -> _Signed:
    """Follows a value back through negations, views, and scalings by a scalar."""
    steps: list[tuple[Op, int]] = []
    is_negated = False
    while value.shape and value.kind in ("neg", "reshape", "transpose", "mul", "div"):
        op, side = value.source, 0
        if op.kind in ("mul", "div"):
            side = 1 if op.kind == "mul" and not op.args[0].shape else 0
            factor = op.args[1 - side]
            if factor.shape:
                break
            is_negated ^= _is_negated(factor)
        if op.kind == "neg":
            is_negated = not is_negated
        else:
            steps.insert(0, (op, side))
        value = op.args[side]
    return _Signed(value, steps, is_negated)


def _is_negated(scalar: Value) -> bool:
    """Whether a scalar is a negative literal, or is written with a minus sign."""
    return scalar.kind == "neg" or (scalar.literal is not None and bool(scalar.literal < 0))


def _without_signs(build: Builder, signed: _Signed, value: Value) -> Value:
    """Builds the steps again from this value, with no minus signs."""
    for op, side in signed.steps:
        args = [_unsigned(arg) for arg in op.args]
        args[side] = value
        if len(args) == 1 or args[1 - side].literal != 1:
            value = build.value(op.kind, args, op.result.dtype, op.result.shape, **op.attrs)
    return value


def _unsigned(factor: Value) -> Value:
    """The factor without its minus sign, if it has one."""
    if not _is_negated(factor):
        return factor
    return factor.source.args[0] if factor.literal is None else literal(-factor.literal, factor.dtype)
