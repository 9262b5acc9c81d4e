"""When a mask on indices is the same in all its elements, as tests on scalars.

    n + rd.arange(64) <= first + rd.arange(128)[:, None]        is all true if      n + 63 - first <= 0
                                                                is all false if     first + 128 - n <= 0

The tests are enough, and for a comparison of plain sums they are exact. Each comparison also tests that its scalars are
small enough for nothing to wrap, in the mask or in the tests.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from raddle.analysis.indices import (
    Axes,
    Capped,
    Choice,
    Counter,
    IndexReader,
    Quotient,
    Sum,
    Unknown,
    operand_axes,
    own_axes,
)
from raddle.analysis.values import literal_of
from raddle.ir.core import Op, Value
from raddle.ir.ops import VIEWS
from raddle.ir.types import INT32_MAX, boolean, float32

_FOR_UNKNOWNS = 1 << 30  # of an int32's range: what the unknowns of a sum may come to,
_FOR_CONSTANTS = 1 << 29  # and its constants. The rest is left for solving it
_CAP = 1 << 27  # on a bound that stands alone, since a huge one is the usual way to say that there is none
_EXACT_FLOATS = 1 << 24  # a float32 holds every integer up to this
_MOST_CASES = 8
_MOST_TESTS = 64  # in one case
_MOST_PARTS = 32  # comparisons and logical ops in one mask
_MOST_CHOICES = 6  # in one comparison, each of which doubles the work


@dataclass(frozen=True)
class AtMostZero:
    """Tests that a sum of unknowns, and of quotients of scalars, is not above 0."""

    total: Sum


@dataclass(frozen=True)
class Small:
    """Tests that an unknown lies from `-limit` to `limit`."""

    unknown: Unknown
    limit: int


@dataclass(frozen=True)
class Is:
    """Tests a scalar bool."""

    flag: Value
    truth: bool


Test: TypeAlias = AtMostZero | Small | Is
Case: TypeAlias = tuple[Test, ...]  # it holds if all its tests do
Cases: TypeAlias = list[Case]  # they hold if any does; so the empty list never does


def either(alternatives: Iterable[Cases]) -> Cases:
    """The cases in which any of these hold. If there are very many, some are left out."""
    return list(dict.fromkeys(itertools.chain(*alternatives)))[:_MOST_CASES]


def both(needs: Iterable[Cases]) -> Cases:
    """The cases in which all of these hold. If there are very many, some are left out."""
    found: Cases = [()]
    for cases in needs:
        joined = [tuple(dict.fromkeys(first + second)) for first in found for second in cases]
        found = either([[case for case in joined if len(case) <= _MOST_TESTS]])
    return found


def when_all(mask: Value, truth: bool, reader: IndexReader) -> Cases:
    """Cases in which every element of the mask is `truth`."""
    return _MaskReader(reader).when(mask, truth, own_axes(mask))


def requirements(mask: Value, truth: bool, loop: Op) -> list[tuple[Value, bool]]:
    """The masks that must each be all true, or all false, for one in this loop to be all `truth`.

    `a & b` has two, for True.
    """
    found: list[tuple[Value, bool]] = []
    work = [(mask, truth)]
    while work and len(found) + len(work) < _MOST_PARTS:
        mask, truth = work.pop()
        if mask.kind in (*VIEWS, "not"):
            work.append((mask.source.args[0], truth != (mask.kind == "not")))
        elif parts := _joined_by("and" if truth else "or", mask, loop):
            work += [(part, truth) for part in reversed(parts)]
        else:
            found.append((mask, truth))
    return found + work


def _joined_by(kind: str, mask: Value, loop: Op | None) -> list[Value]:
    """The two bools of which the mask is the `and`, or the `or`, if it is.

    Python's own two words make a branch. One outside the loop is left whole, since the loop cannot see into its sides.
    """
    if mask.kind == kind:
        return mask.source.args
    if mask.kind != "if" or mask.shape or loop is None or mask.source not in loop.walk():
        return []
    branch = mask.source
    (condition,), sides = branch.args, [side.yields[branch.results.index(mask)] for side in branch.blocks]
    second, shortcut = sides if kind == "and" else sides[::-1]
    return [condition, second] if shortcut is condition or shortcut.literal == (kind == "or") else []


class _MaskReader:
    """Goes through the logic of one mask, down to its comparisons."""

    def __init__(self, indices: IndexReader) -> None:
        self._indices = indices
        self._parts = 0

    def when(self, mask: Value, truth: bool, axes: Axes) -> Cases:
        """Cases in which every element is `truth`."""
        self._parts += 1
        if literal_of(mask) is not None:
            return [()] if bool(literal_of(mask)) == truth else []
        if not mask.shape and self._indices.is_given(mask):
            return [(Is(mask, truth),)]
        op = mask.op
        if op is None or self._parts > _MOST_PARTS:
            return []

        def operand(number: int, truth: bool) -> Cases:
            return self.when(op.args[number], truth, operand_axes(op, op.args[number], axes))

        if op.kind in (*VIEWS, "not"):
            return operand(0, truth != (op.kind == "not"))
        for kind in "and", "or":
            if parts := _joined_by(kind, mask, self._indices.loop):
                cases = [self.when(part, truth, operand_axes(op, part, axes) if axes else ()) for part in parts]
                return both(cases) if truth == (kind == "and") else either(cases)
        if op.kind == "where":
            chosen = [both([operand(0, True), operand(1, truth)]), both([operand(0, False), operand(2, truth)])]
            return either([*chosen, both([operand(1, truth), operand(2, truth)])])
        if op.kind not in ("lt", "le", "eq", "ne") or op.args[0].dtype == boolean:
            return []
        read = self._indices.read
        if op.args[0].dtype == float32 and any(map(_is_small_whole_number, op.args)):
            read = self._read_float
        left, right = (read(arg, operand_axes(op, arg, axes)) for arg in op.args)
        return [] if left is None or right is None else _when_compared(op.kind, left, right, truth)

    def _read_float(self, value: Value, axes: Axes) -> Sum | None:
        """Reads a float that is an index or a whole number. Rounding takes no index past a small whole number."""
        if _is_small_whole_number(value):
            return Sum(constant=int(literal_of(value)))
        while value.kind in (*VIEWS, "convert") and value.dtype == float32:
            op = value.source
            value, axes = op.args[0], operand_axes(op, op.args[0], axes)
        return self._indices.read(value, axes)


def _is_small_whole_number(value: Value) -> bool:
    """Whether it is a literal integer, whose neighbours a float32 can hold too."""
    number = literal_of(value)
    return number is not None and abs(number) < _EXACT_FLOATS and number == int(number)


def _when_compared(kind: str, left: Sum, right: Sum, truth: bool) -> Cases:
    """Cases in which this comparison is `truth` for every element."""
    if kind in ("lt", "le"):
        gap = 1 if kind == "lt" else 0
        return _when_below(left, right, gap) if truth else _when_below(right, left, 1 - gap)
    if truth == (kind == "eq"):
        return both([_when_below(left, right, 0), _when_below(right, left, 0)])
    return either([_when_below(left, right, 1), _when_below(right, left, 1)])


def _when_below(lesser: Sum, greater: Sum, gap: int) -> Cases:
    """Cases in which neither side wraps, and one is at least `gap` below the other in every element."""
    greater = _capped(greater)
    difference = lesser - greater + gap
    if _count_choices(difference) > _MOST_CHOICES:
        return []
    found = []
    for case in _when_at_most_zero(difference):
        sums = [lesser, greater, *(test.total for test in case if isinstance(test, AtMostZero))]
        found.append(both([_when_none_wraps(sums), [case]]))
    return either(found)


def _capped(bound: Sum) -> Sum:
    """A sum that is no greater than the bound, and that is not huge if the bound is a lone scalar or a constant."""
    if not bound.terms:
        return Sum(constant=min(bound.constant, _CAP)) if bound.constant <= INT32_MAX else bound
    scalar, _ = bound.terms[0]
    return Sum.of(Capped(scalar, _CAP)) if isinstance(scalar, Value) and bound == Sum.of(scalar) else bound


def _count_choices(total: Sum) -> int:
    """How many choices the sum has, at any depth."""
    count = 0
    for term, _ in total.terms:
        if isinstance(term, Choice):
            count += 1 + sum(map(_count_choices, term.options))
        elif isinstance(term, Quotient):
            count += _count_choices(term.dividend)
    return count


def _when_at_most_zero(total: Sum) -> Cases:
    """Cases in which no element of the sum is above 0. Each term that varies gives way to its worst."""
    for term, factor in total.terms:
        if isinstance(term, Quotient) and _is_plain(term.dividend) and not _is_scalar(term):
            greatest = _greatest(term.dividend) if factor > 0 else _greatest(term.dividend * -1) * -1
            return _when_at_most_zero(total.without(term) + _quotient(greatest, term.divisor) * factor)
    for term, factor in total.terms:
        rest = total.without(term)
        if isinstance(term, Choice):
            options = [_when_at_most_zero(rest + option * factor) for option in term.options]
            one_will_do = term.kind == ("minimum" if factor > 0 else "maximum")
            return either(options) if one_will_do else both(options)
        if isinstance(term, Quotient) and not _is_scalar(term):
            # The quotient times the divisor is below the dividend by at most `spare`. And the whole sum times the
            # divisor is at most 0 if it is at most `spare`.
            spare = term.divisor - 1
            worst = term.dividend if factor > 0 else term.dividend - spare
            return _when_at_most_zero(worst * factor + rest * term.divisor - spare)
    total = _greatest(total)
    if total.terms:
        return [(AtMostZero(total),)]
    return [()] if total.constant <= 0 else []


def _greatest(total: Sum) -> Sum:
    """The sum where each of its counters makes it greatest."""
    for term, factor in total.terms:
        if isinstance(term, Counter):
            total = total.without(term) + max(0, factor * (term.extent - 1))
    return total


def _is_plain(total: Sum) -> bool:
    """Whether the sum has only counters, and scalars that are the same in every step."""
    return all(isinstance(term, Value | Counter) for term, _ in total.terms)


def _is_scalar(quotient: Quotient) -> bool:
    """Whether it is the same for every element and in every step, so that a test can compute it."""
    return all(isinstance(term, Value) for term, _ in quotient.dividend.terms)


def _quotient(dividend: Sum, divisor: int) -> Sum:
    """A sum divided by a constant, rounded down."""
    return Sum.of(Quotient(dividend, divisor)) if dividend.terms else Sum(constant=dividend.constant // divisor)


def _when_none_wraps(sums: list[Sum]) -> Cases:
    """The case in which the unknowns are so small that these sums, and those within them, fit an int32 with room."""
    heaviest: dict[Unknown, int] = {}
    for total in sums:
        for unknown, weight in total.weights().items():
            if unknown is not None:
                heaviest[unknown] = max(weight, heaviest.get(unknown, 0))
            elif weight > _FOR_CONSTANTS:
                return []
    tests: list[Test] = []
    for unknown, weight in heaviest.items():
        share = _FOR_UNKNOWNS // (len(heaviest) * weight)
        if share < 2:
            return []
        tests.append(Small(unknown, 1 << (share.bit_length() - 1)))  # a power of 2, so that tests often coincide
    return [tuple(tests)]
