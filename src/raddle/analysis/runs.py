"""What is known of the neighbouring elements of a tile of integers, which decides how a gather by it can load.

A *run* is some neighbours along one axis, starting at a multiple of their number. In an index, all the runs often
follow one pattern. With runs of 4, and a scalar `k` that is a multiple of 64:

    k + arange(64)              a multiple of 4, plus 0 1 2 3
    (k + arange(64)) // 2       a multiple of 2, plus 0 0 1 1
    arange(64) ^ 1              a multiple of 4, plus 1 0 3 2
    tokens[:, None]             a multiple of 1, plus 0 0 0 0

Each answer errs on the safe side. It holds even where the arithmetic overflows, but for a product of arrays' sizes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from raddle.analysis.integers import Factors
from raddle.analysis.values import literal_of
from raddle.ir.arrays import Array
from raddle.ir.chains import memoised
from raddle.ir.core import Op, Value
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.types import int32

_LARGEST_FACTOR = 1 << 16  # it divides 2**31, so what lies between two of its multiples does not wrap
_BITS = 32
_ALIGNED_BYTES = 16  # as `Storage` has them


class Pattern(NamedTuple):
    """In each run, the elements are one multiple of `factor`, plus these `offsets`."""

    factor: int  # a power of two
    offsets: tuple[int, ...]  # the least is from 0 up to `factor`

    @staticmethod
    def of(multiple_of: int, offsets: Iterable[int]) -> "Pattern":
        """The pattern of a multiple of any number, plus any offsets."""
        power = math.gcd(multiple_of, _LARGEST_FACTOR)
        given = list(offsets)
        surplus = min(given) // power * power
        return Pattern(power, tuple(offset - surplus for offset in given))

    @property
    def is_uniform(self) -> bool:
        """Whether a run's elements are all equal."""
        return len(set(self.offsets)) == 1

    @property
    def divisor(self) -> int:
        """A number that divides each run's first element."""
        return math.gcd(self.factor, self.offsets[0])

    @property
    def counts_up(self) -> bool:
        """Whether each of a run's elements is 1 more than the one before."""
        return self.offsets == tuple(range(self.offsets[0], self.offsets[0] + len(self.offsets)))

    def is_aligned(self, step: int) -> bool:
        """Whether each run's first element is a multiple of `step`."""
        return self.divisor % step == 0

    @property
    def block(self) -> int | None:
        """The least power of two such that each run lies between two neighbouring multiples of it, if one is known."""
        size = 1 << (min(self.offsets) ^ max(self.offsets)).bit_length()
        return size if size <= self.factor else None


def pattern_of(value: Value, axis: int, width: int, arrays: Sequence[Array] = ()) -> Pattern | None:
    """The pattern of the runs of `width` along an axis of a tile or a scalar, or None if none is known.

    The axis counts from the end, as -1 or -2, so that it is the same for values that broadcast against each other.
    It may use what is known of the sizes of these `arrays`, and the plan then depends on that.
    """
    return _Patterns(width, arrays).of(value, axis)


def index_patterns(gather: Op, axis: int, width: int, arrays: Sequence[Array] = ()) -> list[Pattern | None]:
    """The `pattern_of` each index of a gather. They often have much in common, which is worked out once."""
    patterns = _Patterns(width, arrays)
    return [patterns.of(index, axis) for index in gather.args]


def repeats(gather: Op, axis: int) -> int:
    """How many neighbours along an axis, which counts from the end, are sure to be one element of the array."""
    width, extent = 1, gather.result.shape[axis]
    while extent % (2 * width) == 0 and _are_uniform(index_patterns(gather, axis, 2 * width)):
        width *= 2
    return width


def _are_uniform(patterns: Iterable[Pattern | None]) -> bool:
    """Whether each of these is known, and has runs of equal elements."""
    return all(pattern is not None and pattern.is_uniform for pattern in patterns)


class _Patterns:
    """The patterns of runs of one width."""

    def __init__(self, width: int, arrays: Sequence[Array]) -> None:
        self.width = width
        self.arrays = arrays
        self.factors = Factors()
        self.of = memoised(self._derive)

    def _uniform(self, multiple_of: int = 1, plus: int = 0) -> Pattern:
        """The pattern of runs of equal elements."""
        return Pattern.of(multiple_of, [plus] * self.width)

    def _derive(self, value: Value, axis: int | None) -> Pattern | None:
        """A value's pattern, from those of what it is made from. With no axis, a run repeats any one element."""
        if not value.shape:
            return self._of_scalar(value)
        if axis is not None and (len(value.shape) < -axis or 1 in (value.shape[axis], self.width)):
            axis = None

        op = value.op
        if op is None:  # a trial body takes it from the step before
            return self._uniform() if axis is None else None
        if op.kind == "arange" and axis is not None:
            is_one_run = self.width == value.size
            return Pattern.of(0 if is_one_run else self.width, range(self.width))
        if op.kind in VIEWS:
            return self._of_view(op, axis)
        if KINDS[op.kind].elementwise or op.kind in ("convert", "gather"):
            operands: list[Pattern | None] = [self.of(arg, axis) for arg in op.args]
            known = [pattern for pattern in operands if pattern is not None]
            if len(known) == len(operands) and (found := self._of_arithmetic(op, known)):
                return found
            if _are_uniform(operands):
                return self._uniform()
        return self._uniform() if axis is None else None

    def _of_scalar(self, scalar: Value) -> Pattern:
        """The pattern of a scalar. `factor` sees through loops, and the rules here see through a division."""
        if scalar.dtype != int32:
            return self._uniform()
        if scalar.literal is not None:
            return self._uniform(0, int(scalar.literal))
        plain = self._uniform(self.factors.of(scalar) * self._factor_of_size(scalar))
        if scalar.op is None or not KINDS[scalar.kind].elementwise:
            return plain
        operands = [self.of(arg, None) or self._uniform() for arg in scalar.op.args]
        derived = self._of_arithmetic(scalar.op, operands)
        return derived if derived and derived.factor > plain.factor else plain

    def _factor_of_size(self, scalar: Value) -> int:
        """A number that divides the scalar, if that is the length of some array's aligned rows; or else 1."""
        for array in self.arrays:
            inner = array.example.inner
            if inner is not None and array.sizes[inner] is scalar and array.storage("ends_aligned").ends_aligned:
                return _ALIGNED_BYTES // array.dtype.itemsize
        return 1

    def _is_positive(self, value: Value) -> bool:
        """Whether it is a product of positive constants, and of the sizes of arrays that are not empty."""
        factors = [value]
        while factors:
            each = factors.pop()
            if each.kind in ("mul", *VIEWS):
                factors += each.source.args
            elif each.literal is not None:
                if each.literal <= 0:
                    return False
            elif not any(each in array.sizes and array.storage("has_elements").has_elements for array in self.arrays):
                return False
        return True

    def _of_view(self, view: Op, axis: int | None) -> Pattern | None:
        """The pattern of a broadcast, a reshape or a transpose."""
        (source,), shape = view.args, view.result.shape
        if axis is not None and view.kind == "transpose":
            axis = -1 - len(shape) - axis
        elif axis is not None and view.kind == "reshape":  # it only adds or drops axes of extent 1
            long_axes_before = sum(1 for extent in shape[:axis] if extent > 1)
            long_axes = [each for each in range(-len(source.shape), 0) if source.shape[each] > 1]
            axis = long_axes[long_axes_before]
        found: Pattern | None = self.of(source, axis)
        return found

    def _of_arithmetic(self, op: Op, operands: list[Pattern]) -> Pattern | None:
        """The pattern of the result of an elementwise op on int32, where a rule gives one."""
        if op.kind == "where":
            condition, first, second = operands
            common = math.gcd(first.factor, second.factor)
            either = Pattern.of(common, first.offsets)
            is_alike = op.result.dtype == int32 and either == Pattern.of(common, second.offsets)
            return either if condition.is_uniform and is_alike else None
        if op.kind == "gather" or any(arg.dtype != int32 for arg in op.args):
            return None
        if op.kind == "neg":
            return Pattern.of(operands[0].factor, (-offset for offset in operands[0].offsets))
        if len(operands) != 2:
            return None
        if op.kind in ("add", "sub"):
            left, right = operands
            sign = 1 if op.kind == "add" else -1
            offsets = (a + sign * b for a, b in zip(left.offsets, right.offsets))
            return Pattern.of(math.gcd(left.factor, right.factor), offsets)
        if op.kind in ("lt", "le"):
            return self._uniform() if _compares_alike(op.kind, *operands) else None

        first_number, second_number = map(literal_of, op.args)
        if second_number is not None:
            return self._with_number(op.kind, operands[0], int(second_number))
        if first_number is not None and op.kind in ("mul", "and", "xor"):
            return self._with_number(op.kind, operands[1], int(first_number))
        if op.kind == "mul" and _are_uniform(operands):
            return self._uniform(math.prod(each.divisor for each in operands))
        if op.kind in ("floordiv", "mod") and operands[1].is_uniform:
            dividend, step = operands[0], operands[1].divisor
            if dividend.is_uniform or self._is_positive(op.args[1]):
                return self._divided(op.kind, dividend, step)
        return None

    def _divided(self, kind: str, pattern: Pattern, step: int) -> Pattern | None:
        """The pattern of a quotient or a remainder by a positive multiple of `step`, if no such number cuts a run."""
        if kind == "mod" and pattern.is_uniform:  # which holds for any divisor, even 0
            return self._uniform(math.gcd(pattern.divisor, step))
        if pattern.block is None or step % pattern.block != 0:
            return None
        return Pattern.of(math.gcd(pattern.factor, step), pattern.offsets) if kind == "mod" else self._uniform()

    def _with_number(self, kind: str, pattern: Pattern, number: int) -> Pattern | None:
        """The pattern of the result of an op whose second operand is a constant."""
        if kind in ("shl", "shr") and 0 <= number < _BITS - 1:
            kind, number = "mul" if kind == "shl" else "floordiv", 1 << number
        if kind == "mul":
            return Pattern.of(pattern.factor * number, (offset * number for offset in pattern.offsets))
        if pattern.block is None:
            return None

        # The multiple and the offsets have no bit in common.
        low_bits = number % pattern.factor
        if kind == "xor":
            return Pattern.of(pattern.factor, (offset ^ low_bits for offset in pattern.offsets))
        if kind == "and":
            keeps_high_bits = number != low_bits
            masked = (offset & low_bits for offset in pattern.offsets)
            return Pattern.of(pattern.factor if keeps_high_bits else 0, masked)
        if kind not in ("floordiv", "mod") or number <= 0:
            return None
        if pattern.factor % number == 0:
            if kind == "mod":
                return Pattern.of(0, (offset % number for offset in pattern.offsets))
            return Pattern.of(pattern.factor // number, (offset // number for offset in pattern.offsets))
        return self._divided(kind, pattern, number)


def _compares_alike(kind: str, left: Pattern, right: Pattern) -> bool:
    """Whether `lt` or `le` gives one answer for all of a run, since the bound lies at an edge of the run's block."""
    if right.is_uniform:
        run, bound = left, right
        edge = bound.offsets[0] if kind == "lt" else bound.offsets[0] + 1
    elif left.is_uniform:
        run, bound = right, left
        edge = bound.offsets[0] + 1 if kind == "lt" else bound.offsets[0]
    else:
        return False
    return run.block is not None and math.gcd(bound.factor, edge) % run.block == 0
