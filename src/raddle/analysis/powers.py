"""Powers of a difference, such as `exp((s - top) * c)`, which is how a softmax keeps its weights in range."""

import math
from typing import NamedTuple

import numpy as np

from raddle.ir.build import Builder
from raddle.ir.core import Op, Value, literal
from raddle.ir.types import float32

LARGEST = float(np.finfo(float32).max)


class Scaling(NamedTuple):
    """A multiplication or a division of a tile by a scalar."""

    kind: str  # "mul" or "div"
    by: Value


class Power(NamedTuple):
    """An `exp` or an `exp2` of a difference of tiles, which may be scaled first."""

    function: Op
    difference: Op
    scalings: list[Scaling]
    between: list[Value]  # the difference, and each scaled tile that is made of it


def unscaled(tile: Value) -> tuple[Value, Scaling] | None:
    """If this is a tile of float32 that is another one scaled, returns that one and the scaling."""
    if not tile.shape or tile.dtype != float32 or tile.kind not in ("mul", "div", "neg"):
        return None
    if tile.kind == "neg":
        return tile.source.args[0], Scaling("mul", literal(-1, float32))
    left, right = tile.source.args
    if not right.shape:
        return left, Scaling(tile.kind, right)
    if not left.shape and tile.kind == "mul":
        return right, Scaling("mul", left)
    return None


def as_power(op: Op) -> Power | None:
    """Describes the op if it is a power of a difference."""
    if op.kind not in ("exp", "exp2") or not op.result.shape:
        return None
    scalings: list[Scaling] = []
    between = [op.args[0]]
    while step := unscaled(between[0]):
        inner, scaling = step
        between.insert(0, inner)
        scalings.insert(0, scaling)
    if between[0].kind != "sub":
        return None
    return Power(op, between[0].source, scalings, between)


def scaled(build: Builder, value: Value, scalings: list[Scaling]) -> Value:
    """Builds a tile or a scalar with these scalings applied in turn. The result has the value's layout."""
    for kind, by in scalings:
        if kind == "mul" and value.literal == 1:
            value = by
            continue
        place, value = value.place, build(kind, value, by)
        value.place = place
    return value


def rate(build: Builder, function: str, scalings: list[Scaling]) -> Value:
    """Builds the finite scalar r for which `exp` or `exp2` of a difference d with these scalings is `exp2(d * r)`."""
    unit = literal(math.log2(math.e) if function == "exp" else 1, float32)
    return saturated(build, scaled(build, unit, scalings))


def saturated(build: Builder, scalar: Value) -> Value:
    """Builds the finite float32 that is nearest to this one."""
    at_most = build("minimum", scalar, literal(LARGEST, float32))
    return build("maximum", at_most, literal(-LARGEST, float32))
