"""What is known of integer scalars: their factors, their signs, and how they grow in a loop."""

import math

from raddle.ir.chains import memoised
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import carried
from raddle.ir.types import MAX_SIZE


def _is_index(value: Value, kind: str) -> bool:
    return value.kind == kind and value in (value.source.body.params[:1] if kind == "for" else value.source.body.params)


def factor(value: Value) -> int:
    """A number that divides this integer scalar; 0 if the scalar is 0."""
    assumed: dict[Value, int] = {}  # of carried values, lowered until it holds for all that flows into them

    def rule(value: Value) -> int:
        if value.literal is not None:
            return abs(int(value.literal))
        if _is_index(value, "for"):
            return math.gcd(of(value.source.args[0]), value.source.attrs["step"], 1 << 32)
        if value.kind in ("for", "if"):
            return assumed.setdefault(value, 0)
        if value.kind == "mul":
            return math.gcd(math.prod(map(of, value.source.args)), 1 << 32)
        if value.kind in ("add", "sub", "neg", "maximum", "minimum", "mod", "where"):
            return math.gcd(*map(of, value.source.args[-2:]))
        return 1

    while True:
        of = memoised(rule)
        before, result = dict(assumed), of(value)
        for each in list(assumed):
            sources = next(sources for same, sources in carried(each.source) if each in same)
            assumed[each] = math.gcd(assumed[each], *map(of, sources), 1 << 32)
        if assumed == before:
            return result


def never_negative(value: Value, program: Program) -> bool:
    """Whether this integer scalar is at least 0, unless its arithmetic overflows."""
    sizes = {size for array in program.arrays for size in array.sizes}

    @memoised
    def holds(value: Value) -> bool:
        if value.literal is not None:
            return bool(value.literal >= 0)
        if _is_index(value, "for"):
            (start, stop), rising = value.source.args[:2], value.source.attrs["step"] > 0
            return holds(start) if rising else holds(stop) or bool(stop.literal == -1)
        if value.kind in ("add", "mul", "floordiv", "minimum", "where"):
            return all(map(holds, value.source.args[-2:]))
        if value.kind in ("maximum", "mod"):
            return any(map(holds, value.source.args[value.kind == "mod" :]))
        return value in sizes or _is_index(value, "parallel")

    return holds(value)


def may_wrap(loop: Op, program: Program) -> bool:
    """Whether the step that takes its index beyond the end might pass 32 bits."""
    step, sizes = loop.attrs["step"], {size for array in program.arrays for size in array.sizes}

    @memoised
    def is_safe(stop: Value) -> bool:
        if stop.literal is not None:
            return abs(int(stop.literal) + step) < 2**31
        if stop.kind == "minimum" and step > 0:
            return any(map(is_safe, stop.source.args))
        return stop in sizes and step <= 2**31 - MAX_SIZE

    return abs(step) > 1 and not is_safe(loop.args[1])


def advance(value: Value, loop: Op) -> int | None:
    """How much this integer scalar grows with each step of the loop, if by a constant."""
    inside = set(loop.walk())

    @memoised
    def of(value: Value) -> int | None:
        if value.op not in inside:
            return 0
        if value is loop.body.params[0]:
            return loop.attrs["step"]
        if value.kind not in ("add", "sub", "mul", "floordiv", "neg"):
            return None
        a, b = value.source.args[0], value.source.args[-1]
        if (da := of(a)) is None or (db := of(b)) is None:
            return None
        if value.kind == "neg":
            return -da
        if value.kind == "floordiv":
            return 0 if da == db == 0 else da // int(b.literal) if b.literal and da % int(b.literal) == 0 else None
        if value.kind != "mul":
            return da + db if value.kind == "add" else da - db
        if a.literal is not None or b.literal is not None:
            return da * int(b.literal) if a.literal is None else db * int(a.literal)
        return 0 if da == db == 0 else None

    return of(value)
