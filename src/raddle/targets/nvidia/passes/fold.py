"""The step of `economise` that folds a softmax's scales through its maximum and into `exp2`.

It assumes that `steady_maxima` has marked the subtractions of a maximum. It guarantees the very same maxima, and
exponents that differ only in their rounding, by under 1e-4.

    s = mul x, c                        e = extreme x, c        (min if c is negative, or else max)
    h = max s                   =>      h = mul e, c            (a vector)
    m = maximum old, h                  m = maximum old, h
    p = exp (sub s, m)                  p = exp2 (exponent x, m, c)

Rounding keeps the order of numbers, so scaling the extreme gives exactly the maximum of the scaled scores.

An `exponent` is one multiply-add, `x * (c * log2(e)) - m * log2(e)`. Its two products are rounded differently, so it is
not quite 0 at the maximum, and for m = -1e30 it is far from 0. So a row whose maximum is not near 0 is worked out as
the kernel spells it, in a branch that is seldom taken.

A mask after a scale moves before it. The hidden scores then hold a *marker*, which the scales take to about the mask's
fill. Wherever the exact value matters, the fill itself is put back.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from raddle.analysis.powers import LARGEST, Power, Scaling, as_power, rate, saturated, scaled, unscaled
from raddle.analysis.values import literal_of
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.edit import rebuild, remove_dead, users
from raddle.ir.types import float32
from raddle.targets.nvidia.registers import elements_per_thread

_NEAR = 256.0  # the largest maximum, as a power of 2, that a multiply-add takes away accurately enough
_LEAST_SLOPE = 2.0**-100  # with which a marker of -LARGEST still gives a weight of 0
_HIGHEST_FILL = -1000.0  # of a mask that may move
_MARKER_ERROR = 2.0**-20  # relative: more than the scales' rounding can move a marker by

# The instructions that a fold adds for each of a thread's maxima, and once.
_PER_MAXIMUM = 4
_PER_FOLD = 6

_Users = Mapping[Value, list[Op]]


class _Scores(NamedTuple):
    """A tile, as it is made from a raw one: by some scalings, then any masks with one fill, then more scalings."""

    raw: Value
    before: list[Scaling]
    masks: list[Op]  # in the order in which they are applied
    after: list[Scaling]

    @property
    def scalings(self) -> list[Scaling]:
        """All of them, in order."""
        return self.before + self.after


class _Fold(NamedTuple):
    """A power to fold, with the reductions that take the maximum of its scores."""

    power: Power
    scores: _Scores
    maxima: list[Op]


def fold_scales(body: Block) -> None:
    """Folds each power of scores less their maximum, if that saves instructions."""
    uses = users(body)
    folds = [fold for op in body.walk() if (fold := _as_fold(op, uses)) and _pays(fold)]
    by_scores = {fold.power.difference.args[0].op: fold for fold in folds if fold.scores.scalings}
    folded: dict[Op, _Folded] = {}  # by each maximum and each difference that is yet to be rewritten
    fold_of = {fold.power.function: fold for fold in folds}
    for op, build in rebuild(body):
        if op in by_scores:
            fold = by_scores[op]
            folded.update(dict.fromkeys([*fold.maxima, fold.power.function], _Folded(build, fold.scores)))
        build.ops.append(op)

    for op, build in rebuild(body):
        if op in fold_of:
            fold = fold_of[op]
            scores = folded.get(op) or _Folded(build, fold.scores)
            op.kind, op.args = "exp2", [scores.exponent(build, fold.power)]
        elif op in folded:
            high = folded[op].maximum(build, op)
            op.kind, op.args, op.attrs = high.kind, high.source.args, high.source.attrs
            build.ops.pop()  # `op` takes the place of the one that made `high`
        build.ops.append(op)
    if folds:
        remove_dead(body)


# What can be folded.


def _as_fold(op: Op, uses: _Users) -> _Fold | None:
    """Describes the op if it is a power of scores less a maximum, and nothing else needs those scores afterwards."""
    power = as_power(op)
    if power is None or "from_top" not in power.difference.attrs:
        return None
    tile = power.difference.args[0]
    if tile.shape != op.result.shape or any(len(uses[each]) > 1 for each in power.between):
        return None
    maxima = [user for user in uses[tile] if user.kind == "max"]
    if len(uses[tile]) > len(maxima) + 1:
        return None
    if any(map(_has_warps_of_padding, maxima)):
        return _Fold(power, _Scores(tile, [], [], []), [])
    scores = _scores(tile, uses)
    return _Fold(power, scores, maxima if scores.scalings else [])


def _has_warps_of_padding(reduction: Op) -> bool:
    """Whether some warp's part may have no element. Its extreme is then infinite, and a scale of 0 makes that NaN."""
    tile, axis = reduction.args[0], reduction.attrs["axis"]
    layout = tile.registers.along(tile.shape, axis)
    return layout.warps > 1 and layout.is_padded(tile.shape[axis])


def _scores(tile: Value, uses: _Users) -> _Scores:
    """Goes back from a tile through as many scalings and masks as can be folded."""
    masked, after = _before_scalings(tile, uses)
    unmasked, masks = masked, list[Op]()
    while _is_movable_mask(unmasked, masks) and (unmasked is tile or len(uses[unmasked]) == 1):
        masks.insert(0, unmasked.source)
        unmasked = _shown(unmasked.source)

    keeps_fill_low = all(by.literal is not None and 0 < by.literal < math.inf for _, by in after)
    if masks and keeps_fill_low and len(uses[unmasked]) == 1:
        raw, before = _before_scalings(unmasked, uses)
        # A finite marker is told from a score by its value, and only an array could hold that very value.
        if before and (_fill(masks[0]) == -math.inf or raw.kind == "dot"):
            return _Scores(raw, before, masks, after)
    return _Scores(masked, after, [], [])


def _before_scalings(tile: Value, uses: _Users) -> tuple[Value, list[Scaling]]:
    """The tile from which this one is scaled, and how. Only maxima may share it, and nothing the tiles between."""
    scalings: list[Scaling] = []
    while step := unscaled(tile):
        inner, scaling = step
        others = [user for user in uses[inner] if user is not tile.source]
        if any(user.kind != "max" for user in others):
            break
        tile = inner
        scalings.insert(0, scaling)
        if others:
            break
    return tile, scalings


def _is_movable_mask(tile: Value, later: list[Op]) -> bool:
    """Whether it is a `where` that hides some scores behind a very low literal, which is that of any later masks."""
    if tile.kind != "where":
        return False
    fill = _fill(tile.source)
    if not fill <= _HIGHEST_FILL or _shown(tile.source).shape != tile.shape:
        return False
    return not later or fill == _fill(later[0])


def _shown(mask: Op) -> Value:
    """The side of a `where` that has the scores."""
    _, first, second = mask.args
    return first if literal_of(first) is None else second


def _fill(mask: Op) -> float:
    """The number on the other side of a `where`, or NaN if that is no literal."""
    _, first, second = mask.args
    number = literal_of(second if _shown(mask) is first else first)
    return math.nan if number is None else float(number)


def _pays(fold: _Fold) -> bool:
    """Whether the multiplications that a thread saves outnumber the instructions that it gains."""
    power = fold.power
    tile, top = power.difference.args
    multiplications = len(fold.scores.scalings) + len(power.scalings) + (1 if power.function.kind == "exp" else 0)
    return multiplications * elements_per_thread(tile) > _PER_MAXIMUM * elements_per_thread(top) + _PER_FOLD


# The new ops.


def _number(value: float) -> Value:
    """A literal of float32."""
    return literal(value, float32)


def _like(tile: Value, new: Value) -> Value:
    """Gives a new tile the layout of another, and returns it."""
    new.place = tile.place
    return new


def _for_scalars(build: Builder, scalings: list[Scaling]) -> Builder:
    """A builder for scalars that come from these scales. They belong to no role, unless one of the scales does."""
    is_owned = any(by.role for _, by in scalings)
    return Builder(build.ops, build.position, build.role if is_owned else None)


class _Folded:
    """Scores that are left unscaled. Making one builds their masks and scalars, in place of the scaled tile."""

    def __init__(self, build: Builder, scores: _Scores) -> None:
        self.scalings = scores.scalings
        self.tile = scores.raw
        self.hidden: list[Value] = []  # if there are masks: the least and the greatest marker, and the scaled fill
        scalar = _for_scalars(build, self.scalings)
        self.scale = scaled(scalar, _number(1), self.scalings)
        if scores.masks:
            self._mask(build, scalar, scores)

    def _mask(self, build: Builder, scalar: Builder, scores: _Scores) -> None:
        """Applies the masks to the raw scores, with a marker for their fill."""
        fill = _number(_fill(scores.masks[0]))
        if fill.literal == -math.inf:
            # A scale of 0 has a sign too, and its reciprocal shows that.
            marker = scalar("mul", fill, scalar("add", self.scale, scalar("div", _number(1), self.scale)))
            least = greatest = marker
        else:
            undoing = [Scaling("div" if kind == "mul" else "mul", by) for kind, by in reversed(scores.before)]
            marker = saturated(scalar, scaled(scalar, fill, undoing))
            error = scalar("mul", scalar("abs", marker), _number(_MARKER_ERROR))
            least, greatest = scalar("sub", marker, error), scalar("add", marker, error)
            least, greatest = saturated(scalar, least), saturated(scalar, greatest)
        self.hidden = [least, greatest, scaled(scalar, fill, scores.after)]
        for mask in scores.masks:
            condition, first, _ = mask.args
            sides = [self.tile, marker] if first is _shown(mask) else [marker, self.tile]
            at_mask = Builder(build.ops, mask.position, mask.role)
            self.tile = at_mask.op("where", [condition, *sides], [mask.result.like()]).result

    def maximum(self, build: Builder, reduction: Op) -> Value:
        """Builds what a reduction of the scaled scores gives."""
        extreme, axis = reduction.result.like(), reduction.attrs["axis"]
        if self.scale.literal is None:
            build.op("extreme", [self.tile, self.scale], [extreme], axis=axis)
        else:
            build.op("min" if math.copysign(1, self.scale.literal) < 0 else "max", [self.tile], [extreme], axis=axis)
        high = scaled(build, extreme, self.scalings)
        if high.kind == "mul":
            high.source.attrs["unfused"] = True
        if not self.hidden:
            return high
        least, greatest, fill = self.hidden
        if least is greatest:
            is_hidden = _like(extreme, build("eq", extreme, least))
        else:
            bounds = [_like(extreme, build("le", *pair)) for pair in ((least, extreme), (extreme, greatest))]
            is_hidden = _like(extreme, build("and", *bounds))
        return _like(extreme, build("where", is_hidden, fill, high))

    def exponent(self, build: Builder, power: Power) -> Value:
        """Builds the exponent of a power of the scaled scores, in base 2."""
        scalar = _for_scalars(build, self.scalings + power.scalings)
        its_rate = rate(scalar, power.function.kind, power.scalings)
        slope = scaled(scalar, its_rate, [Scaling("mul", self.scale)]) if self.scalings else its_rate

        # With a slope that has overflowed, or that is too small to hide a marker, no row counts as near.
        size = scalar("abs", slope)
        is_usable = scalar("le", size, _number(LARGEST))
        is_usable = scalar("and", is_usable, scalar("le", _number(_LEAST_SLOPE), size))
        near = scalar("where", is_usable, _number(_NEAR), _number(0))

        top = power.difference.args[1]
        args = [self.tile, top, slope, its_rate, near, *(by for _, by in self.scalings), *self.hidden]
        kinds = ",".join(kind for kind, _ in self.scalings)
        return build.op("exponent", args, [power.function.args[0].like()], scalings=kinds).result
