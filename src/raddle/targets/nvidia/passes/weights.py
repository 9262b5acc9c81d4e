"""Finds the tiles of an online softmax that depend on its running maximum only through a common factor.

A *top* is the running maximum at some point. A tile is *weighted* by a top if it would be multiplied by `exp(-d)`, were
`d` added to that top. These are the rules, with `x` for a tile that is not weighted:

| Tile                                                       | Is weighted by             |
| ---------------------------------------------------------- | -------------------------- |
| `exp(x - top)`                                             | `top`                      |
| `w * exp(old - top)`, if `w` is weighted by `old`          | `top`                      |
| `w + w`, `w * x`, `w @ x`, `w.sum()`, `where(x, w, 0)`     | What `w` is                |
| One that a loop or a branch carries beside a top           | That top                   |
| `w / w`                                                    | Nothing: the factors cancel |

Any other use of a weighted tile is an *exit*, which needs its true value. If there is no exit within the loops, they
may use another number in place of the top.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from raddle.analysis.flow import ancestors, dependents
from raddle.analysis.powers import Scaling, as_power, unscaled
from raddle.analysis.values import is_zero, literal_of
from raddle.ir.carrying import Carried, carried
from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import users
from raddle.ir.types import bfloat16, float16, float32
from raddle.targets.nvidia.passes.tops import Tops, as_unset_test, find_tops

# The matrix unit's columns for each top, or its rows if it has the tops the other way, from which a base pays.
_LEAST_COLUMNS = 32
_LEAST_ROWS = 256


class Weight(NamedTuple):
    """How a tile depends on a top."""

    top: Value  # as a `maximum`, a loop or a branch defines it, and not a view
    axis: int  # of the tile, along which the top's elements lie
    since: Value | None = None  # for a factor such as `exp(old - top)`: the old top


class PowerParts(NamedTuple):
    """The operand of an `exp` or an `exp2`, as a scaled difference."""

    minuend: Value
    subtrahend: Value
    scalings: list[Scaling]


@dataclass
class Softmax:
    """All that depends on one running maximum."""

    tops: Tops
    powers: dict[Op, PowerParts]  # those that take away a top
    function: str  # "exp" or "exp2", which all the powers share
    scalings: list[Scaling]  # they share these too
    weights: dict[Value, Weight] = field(default_factory=dict)
    exits: set[Op] = field(default_factory=set)
    must_lag: bool = False  # some weights become float16
    # Usually a top that is NaN has made every sum NaN, for good. Not so if a sum may start afresh, or have no step.
    sums_show_nan: bool = True


class _Unsound(Exception):
    """The tops cannot be replaced."""


def power_parts(op: Op) -> PowerParts | None:
    """Describes a power of a difference from a maximum. `s * c - top * c` counts as `(s - top) * c`."""
    power = as_power(op)
    if power is None or "from_top" not in power.difference.attrs:
        return None
    minuend, subtrahend = power.difference.args
    shared: list[Scaling] = []
    while (left := unscaled(minuend)) and (right := unscaled(subtrahend)) and _key([left[1]]) == _key([right[1]]):
        (minuend, scaling), (subtrahend, _) = left, right
        shared.insert(0, scaling)
    return PowerParts(minuend, subtrahend, shared + power.scalings)


def _key(scalings: list[Scaling]) -> list[object]:
    """What is equal for equal scalings."""
    return [(kind, by.identity) for kind, by in scalings]


def online_softmax(body: Block, top: Value) -> Softmax | None:
    """Describes the softmax whose top a loop has as this parameter, if another number can replace it, and that pays."""
    tops = find_tops(body, top)
    powers = {op: parts for op in body.walk() if (parts := power_parts(op)) and parts.subtrahend in tops.roots}
    if not powers or any(move.high in tops.roots for move in tops.moves.values()):
        return None
    first, parts = next(iter(powers.items()))
    if any((op.kind, _key(each.scalings)) != (first.kind, _key(parts.scalings)) for op, each in powers.items()):
        return None
    if not _are_at_hand(body, [by for _, by in parts.scalings], top.source):
        return None

    for axis in 0, 1:  # along which the tops lie in the matrices that loops carry
        softmax = Softmax(tops, powers, first.kind, parts.scalings)
        try:
            _Tracker(body, softmax, axis).follow(body, in_loop=False)
        except _Unsound:
            continue
        return softmax if any(_is_wide_sum(*each) for each in softmax.weights.items()) else None
    return None


def _is_wide_sum(tile: Value, weight: Weight) -> bool:
    """Whether a weighted tile is a product, of which each thread would rescale many elements for each top."""
    if tile.kind != "dot":
        return False
    has_tops_by_rows = weight.axis == tile.source.left  # as the matrix unit sees it
    return tile.shape[1 - weight.axis] >= (_LEAST_COLUMNS if has_tops_by_rows else _LEAST_ROWS)


def _are_at_hand(body: Block, scalars: list[Value], loop: Op) -> bool:
    """Whether these scalars are defined before the loop, and outside all loops and branches."""
    start = next(index for index, op in enumerate(body.ops) if loop in op.walk())
    too_late = {inner for op in body.ops[start:] for inner in op.walk()}
    return too_late.isdisjoint(scalar.op for scalar in scalars)


def _long_axis(vector: Value) -> int:
    """The axis along which a vector's elements lie."""
    return vector.shape.index(vector.size)


def _is_vector(tile: Value) -> bool:
    """Whether at most one of the tile's axes is longer than 1."""
    return tile.size in tile.shape


class _Tracker:
    """Goes through a program in order, and fills in a softmax's weights and exits. It raises `_Unsound` to give up."""

    def __init__(self, body: Block, softmax: Softmax, matrix_axis: int) -> None:
        self.softmax, self.weights, self.tops = softmax, softmax.weights, softmax.tops.roots
        self.body, self.matrix_axis = body, matrix_axis
        self.uses: Mapping[Value, list[Op]] = users(body)
        self.from_powers = dependents(body, [op.result for op in softmax.powers])
        self.may_be_large = False  # some weight within the loops may be above 1
        self.reciprocals: dict[Value, Weight] = {}  # of weighted tiles; each is only multiplied with another

    def follow(self, block: Block, in_loop: bool) -> None:
        """Follows a block's ops. `in_loop` says whether it is in a loop that carries a top."""
        for op in block.ops:
            if op.blocks:
                self._follow_control(op, in_loop)
            elif op in self.softmax.powers:
                self._follow_power(op)
            elif any(arg in self.weights for arg in op.args):
                self._follow_use(op, in_loop)
        if self.softmax.must_lag and self.may_be_large:
            raise _Unsound

    def _follow_power(self, op: Op) -> None:
        """Notes the weight of a power that takes away a top."""
        minuend, top, _ = self.softmax.powers[op]
        if minuend in self.weights:
            raise _Unsound
        since = self.tops.get(minuend)
        if since is not None and minuend.shape != top.shape:
            raise _Unsound
        if since is None and not self._is_below(minuend, top):
            self.may_be_large = True
        self.weights[op.result] = Weight(self.tops[top], _long_axis(top), since)

    def _is_below(self, scores: Value, top: Value) -> bool:
        """Whether the top is the maximum of these scores and of something else, along the axis that it spans."""
        move = self.softmax.tops.moves.get(self.tops[top])
        if move is None:
            return False
        high = move.high
        axis = _long_axis(high) if high.size > 1 else None  # of `high`, along which the top's elements lie
        while high is not scores and high.kind in ("reshape", "transpose", "max"):
            op, high = high.source, high.source.args[0]
            if axis is not None and op.kind != "max":
                axis = _long_axis(high) if _is_vector(high) else 1 - axis
        return high is scores and axis in (None, _long_axis(top))

    def _follow_use(self, op: Op, in_loop: bool) -> None:
        """Follows an op that takes a weighted tile."""
        if op.results and op.result in self.tops:
            raise _Unsound
        if self._cancels(op):
            self.softmax.sums_show_nan &= not in_loop
            return
        weight = self._weight_of_result(op, in_loop) if op.results else None
        if weight is not None:
            self.weights[op.result] = weight
            self.softmax.sums_show_nan &= op.kind != "where" or self._is_a_power(op.result)
        elif in_loop or not all(self._is_correctable(arg) for arg in op.args if arg in self.weights):
            raise _Unsound
        else:
            self.softmax.exits.add(op)

    def _is_correctable(self, tile: Value) -> bool:
        """Whether a multiplication gives the true value of this weighted tile."""
        return self.weights[tile].since is None and tile.dtype == float32

    def _cancels(self, op: Op) -> bool:
        """Whether the op is `w / w`, or a part of `w * (1 / w)`."""
        if op.kind == "mul":
            return any(arg in self.reciprocals for arg in op.args)
        if op.kind != "div" or op.args[1] not in self.weights:
            return False
        dividend, divisor = op.args
        weight = self.weights[divisor]
        if weight.since is not None:
            return False
        if literal_of(dividend) == 1 and all(self._is_product_with(user, weight) for user in self.uses[op.result]):
            self.reciprocals[op.result] = weight
            return True
        return self.weights.get(dividend) == weight

    def _is_product_with(self, op: Op, weight: Weight) -> bool:
        """Whether the op is a multiplication of which one operand is known to have this weight."""
        return op.kind == "mul" and any(self.weights.get(arg) == weight for arg in op.args)

    def _weight_of_result(self, op: Op, in_loop: bool) -> Weight | None:
        """The weight of the result of an op that takes a weighted tile, or None if the op is an exit."""
        weights = [self.weights.get(arg) for arg in op.args]
        weight = next(each for each in weights if each is not None)
        match op.kind:
            case "transpose":
                return weight._replace(axis=len(op.result.shape) - 1 - weight.axis)
            case "reshape":
                return weight._replace(axis=_long_axis(op.result)) if _is_vector(op.result) else None
            case "broadcast":  # as when a step's scores are all hidden
                return weight if op.args[0].shape[weight.axis] > 1 else None
            case "add" | "sub":
                return self._common(op.args)
            case "where":
                return self._common(op.args[1:]) or self._weight_if_set(op)
            case "sum":
                return weight if op.attrs["axis"] != weight.axis else None
            case "mul":
                return self._weight_of_product(weights, in_loop)
            case "convert":
                return weight if self._makes_operand(op, in_loop) else None
            case "dot":
                return self._weight_of_dot(op)
        return None

    def _common(self, tiles: list[Value]) -> Weight | None:
        """The weight that all these tiles have, if there is one. A tile of zeros has every weight."""
        weights = {self.weights.get(tile) for tile in tiles if not is_zero(tile)}
        return weights.pop() if len(weights) == 1 else None

    def _weight_if_set(self, where: Op) -> Weight | None:
        """The weight of `where(top == -inf, x, w)`. Such a top is its own base, so `x` needs no factor."""
        test = as_unset_test(where)
        if test is None or test.if_unset in self.weights or test.otherwise not in self.weights:
            return None
        weight, move = self.weights[test.otherwise], self.softmax.tops.moves.get(test.tested)
        if move is None or test.tested is not weight.top or _long_axis(test.tested) != weight.axis:
            return None
        self.may_be_large |= literal_of(test.if_unset) not in (0, 1)
        return weight if weight.since in (None, self.tops[move.top]) else None

    def _weight_of_product(self, weights: list[Weight | None], in_loop: bool) -> Weight | None:
        """The weight of an elementwise product, given those of its operands."""
        first, second = weights
        if first is None or second is None:
            self.may_be_large |= in_loop
            return (first or second) if in_loop else None
        for weight, factor in (first, second), (second, first):
            if weight.since is None and factor.since is weight.top and factor.axis == weight.axis:
                return Weight(factor.top, factor.axis)
        return None

    def _makes_operand(self, conversion: Op, in_loop: bool) -> bool:
        """Whether it rounds weights to 16 bits for a product, and perhaps for sums too; or widens them again."""
        uses, dtype = list(self.uses[conversion.result]), conversion.result.dtype
        if dtype == float32:
            return True
        has_product = False
        while uses:
            user = uses.pop()
            has_product |= user.kind == "dot"
            if user.kind in ("transpose", "broadcast"):
                uses += self.uses[user.result]
            elif user.kind != "dot" and (user.kind != "convert" or user.result.dtype != float32):
                return False
        if not has_product or not (in_loop or self._is_a_power(conversion.args[0])):
            return False
        if dtype == float16:
            self.softmax.must_lag = True
            self.may_be_large |= not self._is_a_power(conversion.args[0])
        return dtype in (bfloat16, float16)

    def _is_a_power(self, tile: Value) -> bool:
        """Whether the elements of a weighted tile are those of one of the powers, or 0."""
        while tile.kind in ("where", "transpose"):
            weighted = [arg for arg in tile.source.args if arg in self.weights]
            if len(weighted) > 1:
                return False
            (tile,) = weighted
        return tile.op in self.softmax.powers

    def _weight_of_dot(self, op: Op) -> Weight | None:
        """The weight of a product that sums over another axis than the top's, and adds to a tile of the same weight."""
        left, right = (self.weights.get(arg) for arg in op.args[:2])
        weight = left or right
        kept_axis = 0 if right is None else 1
        if weight is None or (left and right) or weight.axis != kept_axis or weight.since is not None:
            if any(arg in self.weights for arg in op.args[:2]):
                raise _Unsound  # its operands are rounded already, so they cannot be corrected
            return None
        if len(op.args) > 2 and not is_zero(op.args[2]) and self.weights.get(op.args[2]) != weight:
            raise _Unsound
        return weight

    # Loops and branches.

    def _follow_control(self, op: Op, in_loop: bool) -> None:
        """Follows a loop or a branch. What it carries beside a top must come with that top from both sides."""
        tops = [each for each in carried(op) if each.same[0] in self.tops]
        if len(tops) > 1:
            raise _Unsound
        others = [each for each in carried(op) if each not in tops]
        if op.kind == "for":
            for each in others:
                self._assume(each, tops)
        for block in op.blocks:
            self.follow(block, in_loop or (op.kind == "for" and bool(tops)))
        for each in others:
            if op.kind == "if" and any(source in self.weights for source in each.sources):
                self._assume(each, tops)
            self._check(each, tops)
            if tops and each.same[0] in self.weights:
                self.softmax.sums_show_nan &= self._goes_on(each, tops[0])

    def _goes_on(self, value: Carried, top: Carried) -> bool:
        """Whether a carried sum starts only beside a first maximum that is a literal, and always keeps what it had."""
        for source, its_top in zip(value.sources, top.sources):
            if its_top in self.tops:
                if is_zero(source):  # the sum starts afresh, while the maximum runs on
                    return False
            elif literal_of(its_top) is None:  # the first maximum may be NaN already
                return False
        return value.same[-1].kind == "if" or value.same[-1] in ancestors(self.body, value.sources[-1:])

    def _assume(self, value: Carried, tops: list[Carried]) -> None:
        """Gives a carried value the weight that it must have, if any."""
        given = [self.weights[source] for source in value.sources if source in self.weights]
        tile = value.same[0]
        if not tops:
            self.weights.update({same: weight for same in value.same for weight in given})
        elif tile.shape and (given or value.sources[-1] in self.from_powers):
            axis = _long_axis(tile) if _is_vector(tile) else self.matrix_axis
            self.weights.update({same: Weight(top, axis) for same, top in zip(value.same, tops[0].same)})

    def _check(self, value: Carried, tops: list[Carried]) -> None:
        """Gives up unless what flows into a carried value has the weight that was assumed."""
        tile = value.same[0]
        assumed = self.weights.get(tile)
        for side, source in enumerate(value.sources):
            expected = assumed
            if assumed is not None and tops:
                # A first maximum is its own base, so what goes with it has its true value.
                top = self.tops.get(tops[0].sources[side])
                expected = None if top is None else Weight(top, assumed.axis)
            if self.weights.get(source) != expected and not is_zero(source):
                raise _Unsound
        if assumed is not None and tops and tile.shape[assumed.axis] != tops[0].same[0].size:
            raise _Unsound
        if assumed is not None and not tops and not self._is_outside(assumed, tile.source):
            raise _Unsound

    def _is_outside(self, weight: Weight, op: Op) -> bool:
        """Whether a weight's tops are defined outside a loop or a branch."""
        return weight.since is None and weight.top.op not in set(op.walk())
