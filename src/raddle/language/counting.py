"""Works out how many steps a loop has before it starts, so that it is an ordinary `for` and can be pipelined.

while k < n:                    for k in range(k, n, 64):
    ..                  =>          ..
    k += 64

for k in range(a, b, s):        for step in range(the length of that range):
    ..                  =>          k = a + step * s;  ..
"""

from collections import Counter
from typing import NamedTuple, TypeAlias

from raddle.ir.arrays import Array
from raddle.ir.build import Builder
from raddle.ir.carrying import ENDLESS
from raddle.ir.chains import memoised
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.edit import substitute
from raddle.ir.ops import KINDS
from raddle.ir.types import INT32_MAX, INT32_MIN, int32

# A sum of scalars that no step changes, each with its factor. The factor of None is the sum's constant term.
_Terms: TypeAlias = Counter[Value | None]


def length_of_range(build: Builder, start: Value, stop: Value, step: Value) -> Value:
    """Builds `len(range(start, stop, step))`, which is 0 for a step of 0.

    The ends are divided one by one, since their distance may not fit their type, which is int32 or int64.
    """
    zero, one, minus_one = (literal(number, step.dtype) for number in (0, 1, -1))
    rises = build("lt", zero, step)
    falls = build("lt", step, zero)
    has_items = build("where", rises, build("lt", start, stop), build("and", falls, build("lt", stop, start)))
    last = build("sub", stop, build("where", rises, one, minus_one))
    quotients = build("sub", build("floordiv", last, step), build("floordiv", start, step))
    remainders = build("sub", build("mod", last, step), build("mod", start, step))
    later_items = build("add", quotients, build("floordiv", remainders, step))
    return build("where", has_items, build("add", later_items, one), zero)


class _Counter(NamedTuple):
    """A carried integer that goes in equal steps towards `bound + shift`, and ends the loop on reaching that."""

    param: Value
    start: Value
    step: _Terms
    bound: Value
    shift: int
    rises: bool


def count_if_possible(build: Builder, loop: Op, test: Block, going: Value) -> bool:
    """Gives an endless loop, the builder's last op, the range of its counter if it has one. Says whether it did.

    `test` yields the loop's condition, from the body's parameters. `going` is false after a step that breaks off.
    """
    steps = _Steps(build, loop, test)
    counter = _find_counter(loop, test.yields[0], going, steps)
    if counter is None:
        return False
    build.ops.pop()
    stop = _shifted(build, steps.hoisted(counter.bound), counter.shift)
    step = literal(counter.step[None])
    for term, factor in counter.step.items():
        if term is not None:
            step = build("add", build("mul", steps.hoisted(term), factor), step)
    if step.literal is None:
        _count_steps(build, loop, counter, stop, step)
    else:
        _make_index(loop, counter, stop, int(step.literal))
    build.ops.append(loop)
    return True


def _find_counter(loop: Op, condition: Value, going: Value, steps: "_Steps") -> _Counter | None:
    """The counter that the condition compares with a bound, if it does only that."""
    if condition.kind not in ("lt", "le") or condition.source.args[0].dtype != int32:
        return None
    low, high = condition.source.args
    beyond = 1 if condition.kind == "le" else 0
    for param, start, passed in zip(loop.body.params[1:], loop.args[2:], loop.body.yields):
        for moving, bound, direction in (low, high, 1), (high, low, -1):
            offset = steps.gain(param, moving, going)
            if offset is None or not _is_constant(offset) or not steps.is_invariant(bound):
                continue
            step = steps.gain(param, passed, going)
            if step is None or (_is_constant(step) and step[None] * direction <= 0):
                continue
            shift = beyond * direction - offset[None]
            if max(abs(shift), abs(step[None])) <= INT32_MAX:
                return _Counter(param, start, step, bound, shift, rises=direction > 0)
    return None


def _is_constant(terms: _Terms) -> bool:
    """Whether the sum is known at compile time."""
    return all(term is None for term in terms)


def _array_of(op: Op) -> Array | None:
    """The array that the op reads or writes, if any."""
    return op.attrs["window"].array if "window" in op.attrs else op.attrs.get("array")


class _Steps:
    """What changes from one step of a loop to the next, and what does not."""

    def __init__(self, build: Builder, loop: Op, test: Block) -> None:
        self._build = build  # for ops before the loop
        self._inside = {*loop.walk(), *test.walk()}
        self._stored = {_array_of(op) for op in self._inside if KINDS[op.kind].effect} - {None}
        self.is_invariant = memoised(self._is_invariant)
        self.hoisted = memoised(self._hoist)
        self.gain = memoised(self._gain)

    def _is_invariant(self, value: Value) -> bool:
        """Whether the value is the same in every step, and could be computed before the loop."""
        op = value.op
        if op is None or op not in self._inside:
            return True
        is_pure = op.kind == "load" or KINDS[op.kind].meaning is not None
        return is_pure and _array_of(op) not in self._stored and all(map(self.is_invariant, op.args))

    def _hoist(self, value: Value) -> Value:
        """Builds an invariant value before the loop."""
        op = value.op
        if op is None or op not in self._inside:
            return value
        args = [self.hoisted(arg) for arg in op.args]
        return self._build.value(op.kind, args, value.dtype, value.shape, **op.attrs)

    def _gain(self, param: Value, value: Value, going: Value) -> _Terms | None:
        """By how much the value exceeds the parameter, if that is the same in every step that leaves `going` true."""
        if value is param:
            return Counter()
        if value.op not in self._inside:
            return None
        op = value.source
        if op.kind == "if":
            return self._gain_through(op, param, value, going)
        if op.kind not in ("add", "sub"):
            return None
        moving, term = op.args
        if op.kind == "add" and self.is_invariant(moving):
            moving, term = term, moving
        earlier = self.gain(param, moving, going)
        if earlier is None or not self.is_invariant(term):
            return None
        sign = 1 if op.kind == "add" else -1
        terms = earlier.copy()
        if term.literal is None:
            terms[term] += sign
        else:
            terms[None] += sign * int(term.literal)
        return terms

    def _gain_through(self, branch: Op, param: Value, result: Value, going: Value) -> _Terms | None:
        """The gain of a branch's result, if it is the same on the sides that do not break off."""
        gains = []
        for side in branch.blocks:
            yielded = dict(zip(branch.results, side.yields))
            going_there = yielded.get(going, going)
            if going_there.literal is None or going_there.literal:
                gains.append(self.gain(param, yielded[result], going_there))
        return gains[0] if gains and gains[0] == gains[-1] else None


def _shifted(build: Builder, bound: Value, shift: int) -> Value:
    """Builds `bound + shift`, which stops at the ends of 32 bits."""
    if shift > 0:
        return build("add", build("minimum", bound, INT32_MAX - shift), shift)
    if shift < 0:
        return build("add", build("maximum", bound, INT32_MIN - shift), shift)
    return bound


def _make_index(loop: Op, counter: _Counter, stop: Value, step: int) -> None:
    """Makes a counter with a constant step the loop's index. It is still carried, for its value after the loop."""
    body = loop.body
    index = counter.param.like()
    index.op = loop
    within = Builder([], loop.position, loop.role)
    number = within("floordiv", within("sub", index, counter.start), step)  # of the step, which `rd.print` shows
    substitute(body, {counter.param: index, body.params[0]: number})
    body.params[0] = index
    body.ops[:0] = within.ops
    loop.args[:2] = counter.start, stop
    loop.attrs["step"] = step


def _count_steps(build: Builder, loop: Op, counter: _Counter, stop: Value, step: Value) -> None:
    """Gives the loop as many steps as a counter with a run-time step takes. One that goes the wrong way never ends."""
    start = counter.start
    if counter.rises:
        starts, approaches = build("lt", start, stop), build("lt", 0, step)
    else:
        starts, approaches = build("lt", stop, start), build("lt", step, 0)
    steps = build("where", approaches, length_of_range(build, start, stop, step), ENDLESS)
    loop.args[1] = build("where", starts, steps, 0)

    body = loop.body
    within = Builder([], loop.position, loop.role)
    value = within("add", start, within("mul", body.params[0], step))
    value.name = counter.param.name
    substitute(body, {counter.param: value})
    body.ops[:0] = within.ops
