"""Loops over a range whose start or stop an int32 may not hold.

A loop's own index is an int32. So such a loop counts its steps, and each step works out its int64 item.

    for k in range(start, stop, 4):     =>      for number in range(cdiv(stop - start, 4)):
                                                    k = start + number * 4
"""

from typing import Any

from raddle.ir.core import Value, literal
from raddle.ir.types import INT32_MAX, INTEGERS, WIDE_INTEGERS, int32, int64
from raddle.language.context import current
from raddle.language.operands import as_value, natural_type, shape_of


def is_wide_range(start: Any, stop: Any) -> bool:
    """Whether these are integer scalars, of which one has a type that is wider than int32."""
    types = {natural_type(start), natural_type(stop)}
    are_integers = types <= set(INTEGERS) and not shape_of(start) and not shape_of(stop)
    return are_integers and not types.isdisjoint(WIDE_INTEGERS)


class WideRange:
    """Such a range. `bounds` are those of the loop that counts its steps, of which there are at most 2^31 - 1."""

    def __init__(self, start: Any, stop: Any, step: int) -> None:
        build = current().build
        self._start, self._step = as_value(start, int64), as_value(step, int64)
        low, high = self._start, as_value(stop, int64)
        if step < 0:
            low, high = high, low
        one = literal(1, int64)
        last = build("floordiv", build("sub", build("sub", high, low), one), as_value(abs(step), int64))
        count = build("minimum", build("add", last, one), literal(INT32_MAX, int64))
        self.bounds = [literal(0), build("where", build("lt", low, high), build.convert(count, int32), 0)]

    def item(self, number: Value) -> Value:
        """The range's item for the step with this number."""
        build = current().build
        return build("add", self._start, build("mul", build.convert(number, int64), self._step))
