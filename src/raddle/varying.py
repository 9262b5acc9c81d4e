"""Sizes that note what is done with them, so that the same can be done quickly for other sizes.

Preparing a call takes a millisecond, and nearly all of that does not depend on its sizes. So the preparation is run
once with a `Size` in place of each number that varies. Arithmetic on one gives another. Anything that could steer the
code, such as a comparison, gives its true answer and leaves a *guard*. What remains is a short function:

    rounds = cdiv(m, 128)                   t1 = t0 * -1;  t2 = t1 // 128
    if rounds > 132: ..             =>      if not -132 <= t2: return Miss(..)
    blocks = 2 * rounds                     t3 = t2 * -2;  return (t3,)

Most sizes, such as an array's bytes, are a multiple of another plus a constant. They are kept in that form, so a chain
of them costs one step, and all their guards become one on that other size.

A `Size` is no `int`, so nothing can take its value unnoticed. Whatever asks for that, as `range`, numpy and `hash` do,
*pins* it: the function then serves only that value. So any code may be traced, and at worst serves few sizes.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
}
_NAME = re.compile(r"t\d+")  # of a size
_NEUTRAL = {"+": 0, "-": 0, "*": 1}  # right operands that change nothing


class Miss(NamedTuple):
    """What a traced function returns if a guard fails. Calls with equal misses would be traced alike up to there."""

    guard: int
    outcome: Hashable  # the value of a pinned size, or whether it is too large


class _Line(NamedTuple):
    """An integer, as `base * scale + offset`. A constant has no base, and a scale of 0."""

    base: Size | None
    scale: int
    offset: int


class Trace:
    """The arithmetic and the guards of one run."""

    def __init__(self) -> None:
        self._sizes: dict[str, Size] = {}  # by their formulas, in the order in which they were made
        self._names: dict[Callable[..., int], str] = {}  # of the functions that formulas call

    def size(self, formula: str, value: Any) -> Size:
        """The size that this Python expression gives, which has this value in the run that is being traced."""
        if formula not in self._sizes:
            self._sizes[formula] = Size(self, f"t{len(self._sizes)}", value)
        return self._sizes[formula]

    def on_line(self, line: _Line) -> Size | int:
        """The size or the constant that a line stands for."""
        base, scale, offset = line
        if base is None or scale == 0:
            return offset
        if (scale, offset) == (1, 0):
            return base
        scaled = base.name if scale == 1 else f"{base.name} * {scale}"
        size = self.size(f"{scaled} + {offset}" if offset else scaled, base.value * scale + offset)
        size.line = line
        return size

    def name_of(self, function: Callable[..., int]) -> str:
        """The name by which a formula may call this function."""
        return self._names.setdefault(function, f"f{len(self._names)}")

    def function(self, results: Any) -> Callable[[Sequence[int]], Any]:
        """A function of the list `n`, which the first sizes' formulas index. It gives the results, or a `Miss`.

        The results are sizes and plain integers, in tuples that may nest.
        """
        lines = [f"return {_spelled(results)}"]  # from the last to the first, so that unused sizes are left out
        used = set(_NAME.findall(lines[0]))
        for number, (formula, size) in reversed([*enumerate(self._sizes.items())]):
            guard = _guard(size, number)
            if guard or size.name in used:
                lines += [guard, f"{size.name} = {formula}"]
                used.update(_NAME.findall(formula))
        scope: dict[str, Any] = {"Miss": Miss, "inf": math.inf, "gcd": math.gcd}
        scope |= {name: function for function, name in self._names.items()}
        exec("\n    ".join(["def traced(n):", *reversed(lines)]), scope)  # the text has nothing but numbers in it
        function: Callable[[Sequence[int]], Any] = scope["traced"]
        return function


def _guard(size: Size, number: int) -> str:
    """The statement that tests a size, if it needs one."""
    if size.least == size.most:
        return f"if {size.name} != {size.least!r}: return Miss({number}, {size.name})"
    lower = [repr(size.least)] if size.least > -math.inf else []
    upper = [repr(size.most)] if size.most < math.inf else []
    bounds = " <= ".join([*lower, size.name, *upper])
    return f"if not {bounds}: return Miss({number}, {size.name} > {size.value!r})" if lower or upper else ""


def _spelled(x: Any) -> str:
    """The text of a size, a number, or a tuple of any of those."""
    if isinstance(x, tuple):
        return f"({''.join(f'{_spelled(each)}, ' for each in x)})"
    return x.name if isinstance(x, Size) else repr(_plain(x))


def _plain(x: Any) -> Any:
    """A number of any library as Python's own. A size stays as it is."""
    if isinstance(x, Size):
        return x
    return int(x) if isinstance(x, numbers.Integral) else float(x)


def _is_number(x: Any) -> bool:
    """Whether a size can be added to it."""
    return isinstance(x, numbers.Real)


def _line_of(x: Any) -> _Line | None:
    """A size or a plain number as a line, if it is an integer."""
    if type(now(x)) is not int:
        return None
    return (x.line or _Line(x, 1, 0)) if isinstance(x, Size) else _Line(None, 0, x)


def _joined(symbol: str, left: _Line | None, right: _Line | None) -> _Line | None:
    """The line that an operator makes of two, if the result is one whatever the value of its base."""
    if left is None or right is None:
        return None
    if left.base is not None and right.base is not None and left.base is not right.base:
        return None
    base, apply = right.base if left.base is None else left.base, _OPERATORS[symbol]
    if symbol in ("+", "-"):
        return _Line(base, apply(left.scale, right.scale), apply(left.offset, right.offset))
    if symbol == "*" and 0 in (left.scale, right.scale):
        return _Line(base, left.scale * right.offset + right.scale * left.offset, left.offset * right.offset)
    if symbol in ("//", "%") and right.scale == 0 and left.scale % right.offset == 0:
        return _Line(base, apply(left.scale, right.offset), apply(left.offset, right.offset))
    return None


def _arithmetic(symbol: str) -> tuple[Callable[[Size, Any], Any], Callable[[Size, Any], Any]]:
    """The two methods for an operator: with a size on its left, and on its right."""

    def apply(trace: Trace, left: Any, right: Any) -> Any:
        if not (_is_number(left) and _is_number(right)):
            return NotImplemented
        left, right = _plain(left), _plain(right)
        if type(right) is int and right == _NEUTRAL.get(symbol):
            return left
        if type(left) is int and symbol in "+*" and left == _NEUTRAL[symbol]:
            return right
        if symbol in ("/", "//", "%") and not right:  # which guards a divisor before it is used
            raise ZeroDivisionError
        if line := _joined(symbol, _line_of(left), _line_of(right)):
            return trace.on_line(line)
        return trace.size(f"{_spelled(left)} {symbol} {_spelled(right)}", _OPERATORS[symbol](now(left), now(right)))

    return lambda size, other: apply(size.trace, size, other), lambda size, other: apply(size.trace, other, size)


def _pinning(function: Callable[[Any, Any], Any]) -> tuple[Callable[[Size, Any], Any], Callable[[Size, Any], Any]]:
    """The two methods for an operator that lengths seldom meet. They pin the size."""
    return lambda size, other: function(size.pinned(), other), lambda size, other: function(other, size.pinned())


def _comparison(holds: Callable[[int, int], bool]) -> Callable[[Size, Any], Any]:
    """The method for a comparison, which is given as one of numbers."""
    return lambda size, other: size.compare(other, holds) if _is_number(other) else NotImplemented


class Size:
    """A number that may differ in later calls. Its guard keeps it from `least` to `most`.

    It is an integer, unless it was made with a float.
    """

    __array_ufunc__ = None  # so that numpy's numbers leave arithmetic to this class

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value
        self.least: Any = -math.inf
        self.most: Any = math.inf
        self.line: _Line | None = None  # if it follows from another size, which then has the guard

    __add__, __radd__ = _arithmetic("+")
    __sub__, __rsub__ = _arithmetic("-")
    __mul__, __rmul__ = _arithmetic("*")
    __truediv__, __rtruediv__ = _arithmetic("/")
    __floordiv__, __rfloordiv__ = _arithmetic("//")
    __mod__, __rmod__ = _arithmetic("%")
    __pow__, __rpow__ = _pinning(operator.pow)
    __divmod__, __rdivmod__ = _pinning(divmod)
    __lshift__, __rlshift__ = _pinning(operator.lshift)
    __rshift__, __rrshift__ = _pinning(operator.rshift)
    __and__, __rand__ = _pinning(operator.and_)
    __or__, __ror__ = _pinning(operator.or_)
    __xor__, __rxor__ = _pinning(operator.xor)
    __lt__, __le__, __eq__ = _comparison(operator.lt), _comparison(operator.le), _comparison(operator.eq)
    __gt__, __ge__, __ne__ = _comparison(operator.gt), _comparison(operator.ge), _comparison(operator.ne)

    def __neg__(self) -> Size:
        negated: Size = self * -1
        return negated

    def __abs__(self) -> Size:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def bit_length(self) -> int:
        """As for an `int`."""
        size = abs(self)
        length: int = size.value.bit_length()
        size._keep_from((1 << length) >> 1, -1)
        size._keep_from((1 << length) - 1, 1)
        return length

    def compare(self, other: Any, holds: Callable[[int, int], bool]) -> bool:
        """Whether the comparison holds, which the guard then ensures for later calls too.

        For a size of 5, `size < 8` keeps it up to 7, `size <= 8` up to 8, and `size != 2` from 3 on.
        """
        if other is self:
            return holds(0, 0)
        if isinstance(other, Size):
            difference = self - other
            return difference.compare(0, holds) if isinstance(difference, Size) else holds(difference, 0)
        other = _plain(other)
        side = (self.value > other) - (self.value < other)
        answer = holds(side, 0)
        for direction in -1, 1:  # towards the other number, the guard ends where the answer would change
            if side == direction:
                continue
            if holds(0, 0) != answer:
                self._keep_from(self._next_to(other, -direction), direction)
            elif holds(direction, 0) != answer:
                self._keep_from(other, direction)
        return answer

    def _next_to(self, number: Any, direction: int) -> Any:
        """The nearest number above this one, or below it, that the size could be."""
        if type(self.value) is int and type(number) is int:
            return number + direction
        return math.nextafter(number, direction * math.inf)

    def _keep_from(self, limit: Any, direction: int) -> None:
        """Narrows the guard, so that the size goes no further than the limit, downwards or upwards."""
        if self.line and (base := self.line.base) is not None and math.isfinite(limit):
            _, scale, offset = self.line
            distance = (math.ceil(limit) if direction < 0 else math.floor(limit)) - offset
            way = direction if scale > 0 else -direction
            base._keep_from(distance // scale if way > 0 else -(-distance // scale), way)
        elif direction < 0:
            self.least = max(self.least, limit)
        else:
            self.most = min(self.most, limit)

    def pinned(self) -> Any:
        """Its value, which later calls must then have too."""
        if self.line and self.line.base is not None:
            self.line.base.pinned()
        else:
            self.least = self.most = self.value
        return self.value

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __repr__(self) -> str:
        return repr(self.pinned())

    def __format__(self, style: str) -> str:
        return format(self.pinned(), style)

    def __getattr__(self, name: str) -> Any:
        """Any other of an integer's public methods, such as `bit_count`."""
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(name)
        return getattr(self.pinned(), name)


numbers.Integral.register(Size)


def now(x: Any) -> Any:
    """A number's value in the run that is being traced. It leaves no guard, so it must steer nothing."""
    return x.value if isinstance(x, Size) else x


def gcd(*integers: Any) -> Any:
    """As `math.gcd`, which would pin the sizes."""
    value = math.gcd(*map(now, integers))
    traces = [each.trace for each in integers if isinstance(each, Size)]
    return traces[0].size(f"gcd{_spelled(integers)}", value) if traces else value


def chosen_by(choose: Callable[..., int], *integers: Any) -> int:
    """Returns `choose(*integers)`. The one guard that it leaves is that later calls get the same answer.

    That suits a choice among many, whose comparisons would each leave a guard. Every later call calls the function, on
    plain integers. So it must be quick, and depend on nothing else.
    """
    choice = choose(*map(now, integers))
    traces = [each.trace for each in integers if isinstance(each, Size)]
    if traces:
        traces[0].size(f"{traces[0].name_of(choose)}{_spelled(integers)}", choice).pinned()
    return choice


def pinned(x: Any) -> Any:
    """The same thing with a plain number for each size, through tuples, dicts and dataclasses. It pins those sizes."""
    if isinstance(x, Size):
        return x.pinned()
    if isinstance(x, dict):
        entries = {key: pinned(entry) for key, entry in x.items()}
        return x if all(map(operator.is_, entries.values(), x.values())) else entries
    if isinstance(x, tuple):
        parts = [pinned(part) for part in x]
        return x if all(map(operator.is_, parts, x)) else getattr(x, "_make", tuple)(parts)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        fields = {field.name: getattr(x, field.name, None) for field in dataclasses.fields(x)}
        changes = {name: plain for name, old in fields.items() if (plain := pinned(old)) is not old}
        return dataclasses.replace(x, **changes) if changes else x
    return x
