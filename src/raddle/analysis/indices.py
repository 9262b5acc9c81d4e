"""Reads the arithmetic on indices as sums of terms, so that `masks.py` can reason about comparisons of them.

    i * 128 + rd.arange(128)[:, None] - (n + rd.arange(64))     =>      (i * 128) + row - n - column

A sum is of mathematical integers. It agrees with the tile only where no int32 wraps, and `Sum.weights` tells how large
its scalars may be for that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from raddle.analysis.values import literal_of
from raddle.ir.carrying import carried
from raddle.ir.core import Op, Value
from raddle.ir.ops import VIEWS
from raddle.ir.types import INT32_MAX, boolean, int32

_MOST_OPS = 100  # that one reader goes through, and so the deepest that it recurses
_ARITHMETIC = ("add", "sub", "neg", "mul", "shl", "floordiv", "shr", "abs", "maximum", "minimum", "where")
_SHIFTS = range(31)  # that are multiplications or divisions by a positive int32

Axes: TypeAlias = tuple[int, ...]  # for each of a tile's axes of more than one element: which of the mask's it becomes


@dataclass(frozen=True)
class Step:
    """How many steps of the loop have gone before this one."""


@dataclass(frozen=True)
class Counter:
    """A number from 0 up to `extent` that differs between elements: a coordinate, or a remainder."""

    identity: Hashable  # that of a coordinate is its axis
    extent: int


@dataclass(frozen=True)
class Quotient:
    """A sum divided by a positive constant, rounded down."""

    dividend: Sum
    divisor: int


@dataclass(frozen=True)
class Choice:
    """One of two sums: the greater, the lesser, or whichever some condition picks."""

    kind: Literal["maximum", "minimum", "where"]
    options: tuple[Sum, Sum]
    picker: Hashable = None  # tells the condition of a `where` from others


@dataclass(frozen=True)
class Capped:
    """The lesser of a scalar and a constant."""

    scalar: Value
    cap: int


Unknown: TypeAlias = Value | Capped | Step  # one number, which is known at run time
Term: TypeAlias = Unknown | Counter | Quotient | Choice


@dataclass(frozen=True)
class Sum:
    """A constant, plus terms that each have a factor other than 0."""

    terms: tuple[tuple[Term, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(term: Term) -> Sum:
        """The sum that is just this term."""
        return Sum(((term, 1),))

    def __add__(self, other: Sum | int) -> Sum:
        if isinstance(other, int):
            return Sum(self.terms, self.constant + other)
        factors = dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + factor
        terms = tuple((term, factor) for term, factor in factors.items() if factor)
        return Sum(terms, self.constant + other.constant)

    def __mul__(self, number: int) -> Sum:
        terms = tuple((term, factor * number) for term, factor in self.terms if number)
        return Sum(terms, self.constant * number)

    def __sub__(self, other: Sum | int) -> Sum:
        return self + other * -1

    def factor(self, term: Term) -> int:
        """How many times the sum has this term."""
        return dict(self.terms).get(term, 0)

    def without(self, term: Term) -> Sum:
        """The sum of the constant and the other terms."""
        return self - Sum.of(term) * self.factor(term)

    def weights(self) -> dict[Unknown | None, int]:
        """Bounds the size of the sum, and of every sum within it.

        The bound is each unknown's size times its weight, plus the weight of None.
        """
        found: dict[Unknown | None, int] = {None: abs(self.constant)}
        for term, factor in self.terms:
            for inner in _weights_within(term):
                for unknown, weight in inner.items():
                    found[unknown] = found.get(unknown, 0) + abs(factor) * weight
        return found


def _weights_within(term: Term) -> list[Mapping[Unknown | None, int]]:
    """The weights that together bound the size of one term."""
    if isinstance(term, Counter):
        return [{None: term.extent}]
    if isinstance(term, Quotient):
        return [term.dividend.weights()]
    if isinstance(term, Choice):
        return [option.weights() for option in term.options]
    return [{term: 1}]


def own_axes(mask: Value) -> Axes:
    """The axes with which to start reading a mask."""
    return tuple(axis for axis, extent in enumerate(mask.shape) if extent > 1)


def operand_axes(op: Op, operand: Value, axes: Axes) -> Axes:
    """The axes of an operand of a view or of an elementwise op, given those of the result."""
    if op.kind == "reshape":
        return axes
    if op.kind == "transpose":
        return axes[::-1]
    shape = op.result.shape
    becomes = dict(zip(own_axes(op.result), axes))
    return tuple(becomes[axis + len(shape) - len(operand.shape)] for axis in own_axes(operand))


class IndexReader:
    """Reads int32 tiles and scalars as sums.

    A scalar for which `is_given` holds is a term, whatever made it. If there is a `loop`, its index is read in steps,
    and so is whatever it carries and moves on by a constant.
    """

    def __init__(self, is_given: Callable[[Value], bool], loop: Op | None = None) -> None:
        self.is_given = is_given
        self.loop = loop
        self._known: dict[tuple[Value, Axes], Sum | None] = {}

    def read(self, value: Value, axes: Axes) -> Sum | None:
        """The value as a sum, or None if it is made in a way that sums cannot express."""
        if (value, axes) not in self._known:
            if len(self._known) > _MOST_OPS:
                return None
            self._known[value, axes] = None
            self._known[value, axes] = self._derive(value, axes)
        return self._known[value, axes]

    def _derive(self, value: Value, axes: Axes) -> Sum | None:
        """Reads a value from the op that makes it."""
        if value.dtype != int32:
            return None
        if value.literal is not None:
            return Sum(constant=int(value.literal))
        if not value.shape and self.is_given(value):
            return Sum.of(value)
        op = value.op
        if op is None:
            return None
        if op is self.loop and value in op.body.params:
            return self._in_steps(op, value, axes)
        if op.kind == "arange":
            return Sum.of(Counter(axes[0], value.size)) if axes else Sum()
        if extent := _extent_of_remainder(op):
            return self._place_in_block(op, extent, axes) or Sum.of(Counter((value, axes), extent))
        if op.kind not in (*VIEWS, *_ARITHMETIC):
            return None

        operands = []
        for arg in op.args[1:] if op.kind == "where" else op.args:
            operand = self.read(arg, operand_axes(op, arg, axes))
            if operand is None:
                return None
            operands.append(operand)
        if op.kind == "where":
            return Sum.of(Choice("where", (operands[0], operands[1]), (value, axes)))
        return _combined(op.kind, operands)

    def _place_in_block(self, op: Op, extent: int, axes: Axes) -> Sum | None:
        """Reads `x % extent` as `x` less the start of its block, if `x` is a position that spans less than a block."""
        if op.kind != "mod":
            return None
        position = self.read(op.args[0], operand_axes(op, op.args[0], axes))
        if position is None or not any(isinstance(term, Value) for term, _ in position.terms):
            return None
        span = sum(abs(factor) * term.extent for term, factor in position.terms if isinstance(term, Counter))
        return position - Sum.of(Quotient(position, extent)) * extent if span < extent else None

    def _in_steps(self, loop: Op, param: Value, axes: Axes) -> Sum | None:
        """Reads the loop's index, or a value that it carries, as its first value and its growth in each step."""
        first, growth = loop.args[0], loop.attrs["step"]
        if param is not loop.body.params[0]:
            first, passed = next(sources for same, sources in carried(loop) if param in same)
            if passed.kind not in ("add", "sub") or passed.source.args[0] is not param:
                return None
            added = literal_of(passed.source.args[1])
            if added is None:
                return None
            growth = int(added) if passed.kind == "add" else -int(added)
        start = self.read(first, axes)
        return None if start is None else start + Sum.of(Step()) * growth


def _extent_of_remainder(op: Op) -> int | None:
    """How many values the result can have, if they run from 0 whatever the operand is."""
    if op.kind == "convert" and op.args[0].dtype == boolean:
        return 2
    if op.kind not in ("mod", "and"):
        return None
    number = literal_of(op.args[1])
    if number is None or number <= 0:
        return None
    return int(number) if op.kind == "mod" else int(number) + 1


def _combined(kind: str, operands: list[Sum]) -> Sum | None:
    """The result of a view or of arithmetic on these sums, if it is a sum."""
    left, right = operands[0], operands[-1]
    number = None if right.terms else right.constant
    match kind:
        case "add":
            return left + right
        case "sub":
            return left - right
        case "neg":
            return left * -1
        case "abs":
            return Sum.of(Choice("maximum", (left, left * -1)))
        case "maximum" | "minimum":
            return Sum.of(Choice(kind, (left, right)))
        case "mul" if not left.terms:
            return right * left.constant
        case "mul" if number is not None:
            return left * number
        case "floordiv" if number is not None and 0 < number <= INT32_MAX:
            return Sum.of(Quotient(left, number))
        case "shl" if number is not None and number in _SHIFTS:
            return left * (1 << number)
        case "shr" if number is not None and number in _SHIFTS:
            return Sum.of(Quotient(left, 1 << number))
    return left if kind in VIEWS else None
