"""`rd.choose`: a constant whose value the compiler picks. `api/choosing.py` does the picking."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

from raddle.language.constants import Keyed, frozen
from raddle.language.context import active

T = TypeVar("T")

_WHERE_IT_GOES = "rd.choose must be the whole value of a keyword-only parameter, as its default or in a call"


class Choice(Keyed):
    """The values among which the compiler is to pick for one constant. A kernel's function sees only the one picked."""

    def __init__(self, values: Sequence[Any]) -> None:
        distinct: dict[Hashable, Any] = {}
        for value in values:
            distinct.setdefault(frozen(value), value)
        self.values = tuple(distinct.values())
        self.key = (Choice, *distinct)

    def __repr__(self) -> str:
        return f"rd.choose({', '.join(map(repr, self.values))})"

    def _refuse(self, *others: object) -> NoReturn:
        """Refuses to stand for one of its values."""
        raise TypeError(f"{self} has no value yet; {_WHERE_IT_GOES}")

    __bool__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _refuse


def choose(*values: T) -> T:
    """Leaves a constant to the compiler, which picks the value with which the kernel is modelled to be fastest.

    Give it as the default of a keyword-only parameter, as in `BM: int = rd.choose(64, 128)`, or as a keyword of a call.
    The choice is made once for each machine and class of sizes, and needs no GPU. `plan.chosen` has it. The kernel must
    be right with any of the values.
    """
    if active.get(None):
        raise TypeError(f"{_WHERE_IT_GOES}, and cannot be called inside a kernel")
    if not values:
        raise TypeError("rd.choose needs at least one value")
    if len(values) == 1 and isinstance(values[0], list | range):
        raise TypeError(f"rd.choose takes each value as an argument; write rd.choose(*{values[0]!r})")
    if any(isinstance(value, Choice) for value in values):
        raise TypeError(_WHERE_IT_GOES)
    return cast(T, Choice(values))


def open_choices(constants: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """The values of each of these constants that is left to the compiler."""
    return {name: x.values for name, x in constants.items() if type(x) is Choice}


def each_combination(space: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Each way to give every name one of its values. The first has the first value of each."""
    return [dict(zip(space, values)) for values in itertools.product(*space.values())]
