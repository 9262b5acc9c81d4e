"""The least and the greatest that an int32 can be, for any arguments, and whether a tile counts up without wrapping."""

from typing import NamedTuple

from raddle.analysis.indices import Axes, operand_axes, own_axes
from raddle.analysis.integers import factor
from raddle.analysis.values import literal_of
from raddle.ir.chains import memoised
from raddle.ir.core import Op, Program, Value
from raddle.ir.ops import VIEWS
from raddle.ir.types import INT32_MAX, INT32_MIN, MAX_SIZE, boolean, int32


class Range(NamedTuple):
    """The integers from `least` to `most`, both included."""

    least: int
    most: int

    @property
    def fits(self) -> bool:
        """Whether an int32 can hold them all."""
        return self.least >= INT32_MIN and self.most <= INT32_MAX


_ANY = Range(INT32_MIN, INT32_MAX)


def _of_multiples(known: Range, scalar: Value) -> Range:
    """A scalar's range, less the numbers at its top that the scalar's factor rules out."""
    multiple = max(1, factor(scalar))
    return Range(known.least, max(known.least, known.most - known.most % multiple))


class Ranges:
    """What is sure of the int32 scalars and tiles of a program whose roles have not been split."""

    def __init__(self, program: Program) -> None:
        self._sizes = program.sizes
        self.of = memoised(self._range)
        self._slope_along = memoised(self._slope)

    def never_wraps(self, op: Op) -> bool:
        """Whether some arithmetic on int32 is sure to give what it would in true integers."""
        return self._unwrapped(op).fits

    def slope(self, op: Op, operand: Value, axis: int) -> int | None:
        """By how much an operand of an elementwise op grows from each element to the next, along an axis of the result.

        It is None unless that is sure to be one constant, in true integers.
        """
        return self._slope_along(operand, operand_axes(op, operand, own_axes(op.result)), axis)

    def _slope(self, value: Value, axes: Axes, axis: int) -> int | None:
        """The slope of a value that has these of the result's axes."""
        if axis not in axes:
            return 0
        if value.kind == "arange":
            return 1
        op = value.source
        if op.kind not in (*VIEWS, "add", "sub", "neg", "mul") or value.dtype != int32 or not self.never_wraps(op):
            return None
        slopes = [self._slope_along(arg, operand_axes(op, arg, axes), axis) for arg in op.args]
        left, right = slopes[0], slopes[-1]
        if left is None or right is None:
            return None
        if op.kind == "mul":
            for slope, other in (left, op.args[1]), (right, op.args[0]):
                if literal_of(other) is not None:
                    return slope * int(literal_of(other))
            return None
        return {"add": left + right, "sub": left - right, "neg": -left}.get(op.kind, left)

    def _range(self, value: Value) -> Range:
        """A range that holds every element of the value."""
        if value.literal is not None:
            return Range(int(value.literal), int(value.literal))
        if value in self._sizes:
            return Range(0, MAX_SIZE)
        op = value.op
        if op is None or value.dtype != int32:
            return _ANY
        if op.kind == "parallel":
            return Range(0, max(0, self.of(op.args[op.body.params.index(value)]).most - 1))
        if op.kind == "for" and value is op.body.params[0]:
            return self._of_index(op)
        unwrapped = self._unwrapped(op)
        if unwrapped.fits:
            return unwrapped
        is_scaled_scalar = op.kind == "mul" and not value.shape  # as the start of a block is
        return _of_multiples(_ANY, value) if is_scaled_scalar else _ANY

    def _of_index(self, loop: Op) -> Range:
        """The range of a loop's index."""
        start, stop = self.of(loop.args[0]), self.of(loop.args[1])
        if loop.attrs["step"] > 0:
            least, most = start.least, stop.most - 1
        else:
            least, most = stop.least + 1, start.most
        return _of_multiples(Range(least, most), loop.body.params[0])

    def _unwrapped(self, op: Op) -> Range:
        """The range that the result of an op on int32 would have in true integers."""
        if op.kind == "arange":
            return Range(0, op.result.size - 1)
        if op.kind == "convert" and op.args[0].dtype == boolean:
            return Range(0, 1)
        if op.kind not in (*VIEWS, "add", "sub", "neg", "mul", "floordiv", "mod", "minimum", "maximum", "where"):
            return _ANY
        operands = op.args[1:] if op.kind == "where" else op.args
        left, right = self.of(operands[0]), self.of(operands[-1])
        match op.kind:
            case "add":
                return Range(left.least + right.least, left.most + right.most)
            case "sub":
                return Range(left.least - right.most, left.most - right.least)
            case "neg":
                return Range(-left.most, -left.least)
            case "mul":
                corners = [a * b for a in left for b in right]
                return Range(min(corners), max(corners))
            case "floordiv" if right.least > 0:
                corners = [a // b for a in left for b in right]
                return Range(min(corners), max(corners))
            case "mod" if right.least >= 0:  # a divisor of 0 gives 0
                return Range(0, max(0, right.most - 1))
            case "floordiv" | "mod":
                return _ANY
            case "minimum":
                return Range(min(left.least, right.least), min(left.most, right.most))
            case "maximum":
                return Range(max(left.least, right.least), max(left.most, right.most))
        return Range(min(left.least, right.least), max(left.most, right.most))
