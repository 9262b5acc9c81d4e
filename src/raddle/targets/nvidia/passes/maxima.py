"""Prepares the maxima that a softmax takes from its scores.

It assumes a simplified program. It guarantees the same results, but for the rounding of weights. It does two things.

1. It marks each subtraction of a maximum that leads to a power. That must give exactly 0 at the maximum, however large
   the scores, so no later pass or compiler may fuse it with a multiplication unless it checks their size.

2. An online softmax rescales its sums whenever its running maximum moves. Any *base* near the maximum would serve as
   well, so the weights get one that seldom moves. The factor is then mostly exactly 1, and `economise` skips it.

    for ..:                                 for ..:
        new = maximum top, high                 new = where(high > base, high + 8, base)
        p = exp2(s - new)           =>          p = exp2(s - new)
        acc = acc * exp2(top - new) + p @ v     acc = acc * exp2(base - new) + p @ v
    use acc                                 use acc * exp2(base - top)

`weights.py` shows that this is sound. The true maximum is kept too, for whatever else needs it.
A schedule can turn this off, by `rebase`.
"""

import math

from raddle.analysis.powers import rate
from raddle.ir.build import Builder
from raddle.ir.carrying import add_carried, carried, source_lists
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import rebuild, remove_dead
from raddle.ir.facts import Fact
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.types import FLOATS, float32
from raddle.passes.manager import compiler_pass
from raddle.passes.prepare.redundancy import remove_redundant
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.tops import Move, as_unset_test
from raddle.targets.nvidia.passes.weights import Softmax, Weight, online_softmax, power_parts
from raddle.targets.target import Target

_SCALES_OR_SHOWS = ("mul", "div", "neg", "where", *VIEWS)  # these keep a maximum equal to its score
_SLACK = 8.0  # as a power of 2: how far the base may be from the maximum
_LEAST_RATE = 2.0**-20  # for which the slack is worked out; below it, the base is the maximum itself


@compiler_pass(needs=[Fact.SIMPLE], before=[Fact.ROLES], gives=[Fact.STEADY_MAXIMA], decides=["rebase"])
def steady_maxima(program: Program, schedule: Schedule, target: Target) -> None:
    """Marks the subtractions of maxima, and gives each online softmax around a product a base that seldom moves."""
    may_rebase, schedule.rebase = schedule.rebase is not False, bool(schedule.rebase)
    if not _mark_subtractions(program.body):
        return
    remove_dead(program.body)
    body = program.items.body
    running = _running_maxima(body) if program.find("dot") else []
    if running and _hoist_rates(body):
        remove_redundant(program)
        running = _running_maxima(body)

    done: set[Value] = set()
    for top in running:
        softmax = online_softmax(body, top) if may_rebase and top not in done else None
        if softmax is not None:
            done.update(softmax.tops.roots)
            _Rebaser(softmax).rewrite(body)
    if done:
        schedule.rebase = True
        remove_dead(program.body)
        remove_redundant(program)


# Subtractions of maxima.


def _mark_subtractions(body: Block) -> bool:
    """Marks the subtractions of a maximum that lead to a power, and says whether there are any."""
    maxima = _maxima(body)
    exponents: set[Value] = set()
    found = False
    for op in reversed(list(body.walk())):
        if op.kind in ("exp", "exp2"):
            exponents.update(op.args)
        elif op.kind in ("add", "sub", *_SCALES_OR_SHOWS) and op.result in exponents:
            exponents.update(op.args)
            if op.result.dtype == float32 and _subtracts_a_maximum(op, maxima):
                op.attrs["from_top"] = found = True
    return found


def _subtracts_a_maximum(op: Op, maxima: set[Value]) -> bool:
    """Whether the op is `s - top` or `top - s`."""
    if op.kind != "sub":
        return False
    left, right = op.args
    return right in maxima or (left in maxima and left.size < right.size)


def _maxima(body: Block) -> set[Value]:
    """The values that may be the maximum of some scores, perhaps scaled."""
    greatest = [op.result for op in body.walk() if op.kind in ("max", "maximum")]
    found = {tile for tile in greatest if tile.shape and tile.dtype in FLOATS}
    count = 0
    while len(found) > count:  # a loop carries values back to earlier ops
        count = len(found)
        for op in body.walk():
            if op.kind in ("convert", "maximum", *_SCALES_OR_SHOWS):
                whole = [arg for arg in op.args if arg.size == op.result.size or op.kind == "broadcast"]
                if not found.isdisjoint(whole):
                    found.add(op.result)
            for same, sources in carried(op):
                if not found.isdisjoint(sources):
                    found.update(same)
    return found


def _running_maxima(body: Block) -> list[Value]:
    """For each vector that a loop carries and that may be a maximum, the parameter that stands for it."""
    maxima = _maxima(body)
    params = [param for op in body.walk() if op.kind == "for" for param in op.body.params[1:]]
    return [param for param in params if param in maxima and 1 < param.size == max(param.shape)]


def _hoist_rates(body: Block) -> bool:
    """Moves the scalars that scale exponents out of loops and branches that do not change them; says if any moved."""
    wanted = {by for op in body.walk() if (parts := power_parts(op)) for _, by in parts.scalings}
    for op in reversed(list(body.walk())):
        if not op.blocks and not wanted.isdisjoint(op.results):
            wanted.update(op.args)

    moved = False
    for op, build in rebuild(body):
        inside = {value for inner in op.walk() for value in inner.defined()} if op.blocks else set()
        for block in op.blocks:
            for inner in list(block.ops):
                is_scalar = KINDS[inner.kind].meaning is not None and not inner.result.shape
                if is_scalar and inner.result in wanted and inside.isdisjoint(inner.args):
                    block.ops.remove(inner)
                    build.ops.append(inner)
                    inside.remove(inner.result)
                    moved = True
        build.ops.append(op)
    return moved


# The base.


def _number(value: float) -> Value:
    """A literal of float32."""
    return literal(value, float32)


def _difference(build: Builder, minuend: Value, subtrahend: Value) -> Value:
    """Builds a subtraction that is never fused. For huge scores, a base must come out as exactly their maximum."""
    difference = build("sub", minuend, subtrahend)
    difference.source.attrs["from_top"] = True
    return difference


class _Rebaser:
    """Makes the weights of one softmax relative to a base, and corrects them where they are put to another use.

    The base is above the maximum, so that no weight and no sum grows. Weights that become float16 would lose bits that
    way, and are too small to overflow, so for them the base lags below the maximum instead.
    """

    def __init__(self, softmax: Softmax) -> None:
        self.softmax = softmax
        self.bases: dict[Value, Value] = {}  # for each top

    def rewrite(self, block: Block) -> None:
        """Rewrites the ops of a block, in order."""
        softmax = self.softmax
        old, block.ops = block.ops, []
        for op in old:
            build = Builder(block.ops, op.position, op.role)
            if op.blocks:
                self._rewrite_control(op)
            elif op in softmax.powers:
                self._rebase_power(build, op)
            elif op in softmax.exits:
                self._correct_operands(build, op)
            block.ops.append(op)
            if not op.blocks and op.results and op.result in softmax.tops.roots:
                self.bases[op.result] = self._base(build, op)

    def _base_of(self, value: Value) -> Value:
        """The base that goes with a top. Any other value, such as the first maximum, is its own."""
        return self.bases.get(value, value)

    def _rewrite_control(self, op: Op) -> None:
        """Rewrites the blocks of a loop or a branch, and has it carry the base of any top that it carries."""
        tops = [each for each in carried(op) if each.same[0] in self.softmax.tops.roots]
        for same, sources in tops:
            self.bases.update(zip(same, add_carried(op, same[0], sources)))
        for block in op.blocks:
            self.rewrite(block)
        if tops:  # there is only one, so its base comes last
            for sources in source_lists(op):
                sources[-1] = self._base_of(sources[-1])

    def _base(self, build: Builder, op: Op) -> Value:
        """Builds the base of the top that this op makes."""
        tops = self.softmax.tops
        if op.result in tops.moves:
            base = self._moved(build, tops.moves[op.result])
            if not self.softmax.sums_show_nan:  # so the base must
                base = build("where", build("ne", op.result, op.result), op.result, base)
        elif test := as_unset_test(op):
            unguarded = self.bases[test.tested]
            base = build("where", build("eq", unguarded, _number(-math.inf)), test.if_unset, unguarded)
        else:
            base = build.value(op.kind, [self._base_of(arg) for arg in op.args], float32, op.result.shape)
        base.name = op.result.name
        return base

    def _moved(self, build: Builder, move: Move) -> Value:
        """Builds the base of the top that a move gives. A NaN among the scores reaches it if it reaches that top."""
        base, high = self.bases[move.top], move.high
        its_rate = self._rate(build)
        is_usable = build("lt", _number(_LEAST_RATE), its_rate)
        slack = build("where", is_usable, build("div", _number(_SLACK), its_rate), _number(0))
        rise = _difference(build, high, base)
        allowed = slack if self.softmax.must_lag else _number(0)
        test = build("le", rise, allowed) if move.passes_nan else build("lt", allowed, rise)

        def choose(if_moved: Value, otherwise: Value) -> Value:
            return build("where", test, *((otherwise, if_moved) if move.passes_nan else (if_moved, otherwise)))

        if self.softmax.must_lag:
            return choose(high, base)
        # Each op needs the old base, so that a role which runs ahead has only `high` to send.
        return build("add", choose(high, base), choose(slack, _number(0)))

    def _rate(self, build: Builder) -> Value:
        """Builds the factor that turns a difference of scores into a power of 2."""
        return rate(build, self.softmax.function, self.softmax.scalings)

    def _power(self, build: Builder, minuend: Value, subtrahend: Value) -> Value:
        """Builds the operand of the softmax's `exp` or `exp2`, for a difference."""
        exponent = _difference(build, minuend, subtrahend)
        for kind, by in self.softmax.scalings:
            exponent = build(kind, exponent, by)
        return exponent

    def _rebase_power(self, build: Builder, op: Op) -> None:
        """Makes a power take bases in place of tops."""
        parts = self.softmax.powers[op]
        op.args = [self._power(build, self._base_of(parts.minuend), self._base_of(parts.subtrahend))]

    def _correct_operands(self, build: Builder, op: Op) -> None:
        """Gives an op the true values of its weighted operands."""
        for index, arg in enumerate(op.args):
            if arg in self.softmax.weights:
                op.args[index] = build("mul", arg, self._correction(build, arg, self.softmax.weights[arg]))

    def _correction(self, build: Builder, tile: Value, weight: Weight) -> Value:
        """Builds the factors that make a weighted tile relative to its top. Before any score, both are infinite."""
        top, base = weight.top, self.bases[weight.top]
        factors = build(self.softmax.function, self._power(build, base, top))
        is_same = build("eq", base, top)
        if not self.softmax.sums_show_nan:
            is_same = build("or", is_same, build("ne", top, top))
        factors = build("where", is_same, _number(1), factors)
        shape = tuple(extent if axis == weight.axis else 1 for axis, extent in enumerate(tile.shape))
        return build.reshape(factors, shape)
