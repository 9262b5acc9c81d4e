"""The two ops of a softmax whose scores have yet to be scaled.

An `extreme` gives the elements that a scale will make the greatest: the minimum along an axis if the scale's sign is
negative, and otherwise the maximum.

An `exponent` gives `(scores - top) * rate`. Where `top * rate` is near 0, that is one multiply-add. Elsewhere the
scores are scaled step by step, as the kernel spells it, so that a score which equals the top gives exactly 0.
"""

import copy
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from raddle.ir import meanings, rules
from raddle.ir.core import Op
from raddle.ir.types import Data, float32

T = TypeVar("T")
_FIXED = 5  # operands, before the scales
_OF_MASKS = 3  # operands, after them


class Operands(NamedTuple, Generic[T]):
    """The operands of an `exponent`, or what stands for them. All but the first two are scalars."""

    tile: T
    top: T  # it broadcasts to the tile
    slope: T  # all the scales together, times the rate
    rate: T
    near: T  # `abs(top * rate)` is near 0 if it is less than this
    scalings: list[tuple[str, T]]  # in order: "mul" or "div", and by what
    hidden: list[T]  # nothing; or the least and the greatest element that stand for a mask's fill, and that fill


def _scalings(op: Op) -> list[str]:
    """The kind of each of an `exponent`'s scalings."""
    return [kind for kind in op.attrs["scalings"].split(",") if kind]


def operands(op: Op, values: list[T]) -> Operands[T]:
    """Names a list that has something for each of the op's operands."""
    kinds = _scalings(op)
    tile, top, slope, rate, near, *rest = values
    return Operands(tile, top, slope, rate, near, list(zip(kinds, rest)), rest[len(kinds) :])


def exponent_rule(op: Op) -> bool:
    """A tile in registers, a top that broadcasts to it, and scalars give a tile like the first. All are float32."""
    (tile, top, *scalars), (result,) = op.args, op.results
    if len(op.args) - _FIXED - len(_scalings(op)) not in (0, _OF_MASKS):
        return False
    if any(value.dtype != float32 or value.in_scratchpad for value in (*op.args, result)):
        return False
    shapes_agree = result.shape == tile.shape == np.broadcast_shapes(tile.shape, top.shape)
    return shapes_agree and not any(scalar.shape for scalar in scalars)


def exponent(op: Op, *values: Data) -> Any:
    """The result of an `exponent`, on numpy."""
    given = operands(op, list(values))
    scores = given.tile
    for kind, by in given.scalings:
        scores = scores * by if kind == "mul" else scores / by
    if given.hidden:
        least, greatest, fill = given.hidden
        scores = np.where((least <= given.tile) & (given.tile <= greatest), fill, scores)
    offset = given.top * given.rate
    fused = meanings.fma(given.tile, given.slope, -offset)
    return np.where(abs(offset) < given.near, fused, (scores - given.top) * given.rate)


def extreme_rule(op: Op) -> bool:
    """The operand of a reduction and a scalar give that reduction's result. All are float32."""
    tile, scale = op.args
    reduction = copy.copy(op)
    reduction.args = [tile]
    return rules.reduction(reduction) and tile.dtype == scale.dtype == float32 and not scale.shape


def extreme(op: Op, tile: Data, scale: Data) -> Data:
    """The result of an `extreme`, on numpy."""
    kind, combine = ("min", np.minimum) if np.signbit(scale) else ("max", np.maximum)
    reduction = copy.copy(op)
    reduction.kind = kind
    return meanings.reduction(combine)(reduction, tile)
