"""What is known of integer scalars: their factors, their signs, and how they grow in a loop.

Each answer errs on the safe side: what cannot be shown from the ops that make a scalar is taken not to hold.
"""

import math
from collections import Counter

from raddle.ir.carrying import carried
from raddle.ir.chains import memoised
from raddle.ir.core import Op, Program, Value
from raddle.ir.types import INT32_MAX, MAX_SIZE, int32, int64

_WRAP = 1 << 32  # int32 arithmetic is modulo this, so only a factor that divides it survives an overflow


def _is_loop_index(value: Value) -> bool:
    """Whether it is the index of a `for`."""
    return value.kind == "for" and value is value.source.body.params[0]


def _is_item_index(value: Value) -> bool:
    """Whether it is one of the indices of a work item."""
    return value.kind == "parallel" and value in value.source.body.params


def _numeric_operands(value: Value) -> list[Value]:
    """The operands of the elementwise op that makes this value, without the condition of a `where`."""
    args = value.source.args
    return args[1:] if value.kind == "where" else args


def _is_resized(value: Value) -> bool:
    """Whether it is an int64 that is made from an int32, or the reverse."""
    return value.kind == "convert" and {value.dtype, value.source.args[0].dtype} == {int32, int64}


def factor(value: Value) -> int:
    """A number that divides this integer scalar; 0 if the scalar is 0."""
    return Factors().of(value)


class Factors:
    """Gives the `factor` of many scalars, and shares the work among them. Their ops must not change meanwhile.

    The factor of each carried value is first assumed to be 0, which every number divides. It is then lowered until it
    holds for all that flows into the value.
    """

    def __init__(self) -> None:
        self._assumed: dict[Value, int] = {}
        self._checked: dict[Value, int] = {}  # the same, as it was when it was last checked
        self._following = _FactorsGiven(self._assumed)

    def of(self, value: Value) -> int:
        """The scalar's factor."""
        assumed = self._assumed
        result: int = self._following.of(value)
        while assumed != self._checked:
            self._checked = dict(assumed)
            for each in self._checked:
                assumed[each] = math.gcd(assumed[each], *map(self._following.of, _sources(each)), _WRAP)
            if assumed != self._checked:
                self._following = _FactorsGiven(assumed)
                result = self._following.of(value)
        return result


def _sources(value: Value) -> list[Value]:
    """What flows into a value that a loop or branch carries."""
    return next(sources for same, sources in carried(value.source) if value in same)


class _FactorsGiven:
    """The factors of scalars, given those that are assumed of carried values. It adds any more that it meets."""

    def __init__(self, assumed: dict[Value, int]) -> None:
        self.assumed = assumed
        self.of = memoised(self._derive)

    def _derive(self, value: Value) -> int:
        """The value's factor, from those of the values that it is made from."""
        if value.literal is not None:
            return abs(int(value.literal))
        if _is_loop_index(value):
            loop = value.source
            return math.gcd(self.of(loop.args[0]), loop.attrs["step"], _WRAP)
        if value.kind in ("for", "if"):
            return self.assumed.setdefault(value, 0)
        if value.kind == "mul" or _is_resized(value):
            return math.gcd(math.prod(map(self.of, value.source.args)), _WRAP)
        if value.kind == "sub" and (divisor := _rounded_down_to(value)):
            return math.gcd(math.lcm(self.of(divisor), math.gcd(*map(self.of, value.source.args))), _WRAP)
        if value.kind in ("add", "sub", "neg", "maximum", "minimum", "mod", "where"):
            return math.gcd(*map(self.of, _numeric_operands(value)))
        return 1


def _rounded_down_to(difference: Value) -> Value | None:
    """The `n` of `x - x % n`, if the difference is that, and `n` is a literal other than 0."""
    whole, part = difference.source.args
    if part.kind == "mod" and part.source.args[0] is whole and part.source.args[1].literal:
        return part.source.args[1]
    return None


def never_negative(value: Value, program: Program) -> bool:
    """Whether this integer scalar is at least 0, unless its arithmetic overflows."""
    sizes = program.sizes

    @memoised
    def holds(value: Value) -> bool:
        if value.literal is not None:
            return bool(value.literal >= 0)
        if _is_loop_index(value):
            start, stop = value.source.args[:2]
            if value.source.attrs["step"] > 0:
                return holds(start)
            return is_at_least_minus_one(stop)  # the index stays above its stop
        if value.kind in ("add", "mul", "floordiv", "minimum", "where") or _is_resized(value):
            return all(map(holds, _numeric_operands(value)))
        if value.kind == "maximum":
            return any(map(holds, value.source.args))
        if value.kind == "mod":  # it has the sign of the divisor
            return holds(value.source.args[1])
        return value in sizes or _is_item_index(value)

    @memoised
    def is_at_least_minus_one(value: Value) -> bool:
        if value.kind in ("maximum", "where"):
            quantifier = any if value.kind == "maximum" else all
            return quantifier(map(is_at_least_minus_one, _numeric_operands(value)))
        return holds(value) or bool(value.literal == -1)

    return holds(value)


def constant_difference(value: Value, base: Value) -> int | None:
    """What to add to the int32 `base` to get `value`, if that is known to be a constant. Both may wrap round."""

    @memoised
    def terms(each: Value) -> Counter[Value | None]:
        """How many times it has each scalar that is no sum or multiple. None stands for the number 1."""
        if each.literal is not None:
            return Counter({None: int(each.literal)})
        weights = _weights_of_operands(each)
        if weights is None:
            return Counter({each: 1})
        total: Counter[Value | None] = Counter()
        for operand, weight in zip(each.source.args, weights):
            total.update({term: times * weight % _WRAP for term, times in terms(operand).items()})
        return total

    difference = terms(value).copy()
    difference.subtract(terms(base))
    constant = difference.pop(None, 0)
    if any(times % _WRAP for times in difference.values()):
        return None
    return (constant + _WRAP // 2) % _WRAP - _WRAP // 2


def _weights_of_operands(value: Value) -> tuple[int, ...] | None:
    """If the value is a sum of multiples of its op's operands: by what each is multiplied."""
    if value.kind == "mul":
        left, right = value.source.args
        if right.literal is not None:
            return int(right.literal), 0
        return None if left.literal is None else (0, int(left.literal))
    return {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(value.kind)


def may_wrap(loop: Op, program: Program) -> bool:
    """Whether the step that takes the loop's index beyond its stop might pass 32 bits."""
    step, sizes = loop.attrs["step"], program.sizes

    @memoised
    def leaves_room(stop: Value) -> bool:
        if stop.literal is not None:
            return abs(int(stop.literal) + step) <= INT32_MAX
        if stop.kind == "minimum" and step > 0:
            return any(map(leaves_room, stop.source.args))
        last_index = MAX_SIZE - 1
        return stop in sizes and last_index + step <= INT32_MAX

    return abs(step) > 1 and not leaves_room(loop.args[1])


def advance(value: Value, loop: Op) -> int | None:
    """How much this integer scalar grows with each step of the loop, or None if that is not known to be a constant."""
    inside = set(loop.walk())

    @memoised
    def growth(value: Value) -> int | None:
        if value.op not in inside:
            return 0
        if value is loop.body.params[0]:
            return loop.attrs["step"]
        if value.kind not in ("add", "sub", "mul", "floordiv", "neg"):
            return None
        growths = []
        for arg in value.source.args:
            each = growth(arg)
            if each is None:
                return None
            growths.append(each)
        return _growth_of_result(value.source, growths)

    return growth(value)


def _growth_of_result(op: Op, growths: list[int]) -> int | None:
    """How much the result of an arithmetic op grows when its operands grow by these amounts, if by a constant."""
    if not any(growths):
        return 0
    if op.kind == "neg":
        return -growths[0]
    (left, right), (left_growth, right_growth) = op.args, growths
    if op.kind == "add":
        return left_growth + right_growth
    if op.kind == "sub":
        return left_growth - right_growth
    if op.kind == "mul" and left.literal is not None:
        return right_growth * int(left.literal)
    if op.kind == "mul" and right.literal is not None:
        return left_growth * int(right.literal)
    if op.kind == "floordiv" and right.literal and left_growth % int(right.literal) == 0:
        return left_growth // int(right.literal)
    return None
