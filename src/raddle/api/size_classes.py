"""Classes of sizes. Calls of one class share the values that are picked for `rd.choose`.

A size is rounded up to a power of two, or to one and a half times one: 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on. The
model is shown the rounded sizes, so what it picks does not depend on which call of a class came first.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from raddle.analysis.flow import ancestors
from raddle.analysis.nesting import controls
from raddle.api.arguments import View, spec
from raddle.api.signature import Arguments
from raddle.ir.arrays import Array
from raddle.ir.core import Program
from raddle.ir.types import FLOATS, MAX_SIZE, round_up
from raddle.varying import Size

_WHOLE_NUMBERS = (int, np.integer, np.bool_, Size)


def rounded(size: int) -> int:
    """The size that stands for this one's class. A negative number is rounded as its magnitude is."""
    if size < 0:
        return -rounded(-size)
    step = 1 << max(0, size.bit_length() - 2)
    return min(round_up(size, step), MAX_SIZE)


def class_of_arrays(call: Arguments) -> Hashable:
    """The types of a call's arguments, the rounded sizes of its arrays, and which of those are one."""
    kinds = [(x.dtype, *map(rounded, x.shape)) if isinstance(x, View) else (None, x) for x in call.described]
    return *kinds, repeats(call)


def repeats(call: Arguments) -> tuple[tuple[int, int], ...]:
    """The pairs of positions at which a call has the same array."""
    views = call.views
    return tuple((a, b) for a in views for b in views if a < b and views[a].is_same(views[b]))


def class_of_scalars(arguments: Sequence[Any], positions: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Each of these positions at which the argument is an integer or a bool, with that rounded."""
    return tuple(
        (at, rounded(_as_integer(arguments[at]))) for at in positions if isinstance(arguments[at], _WHOLE_NUMBERS)
    )


def _as_integer(x: Any) -> Any:
    """A whole number as an `int`, unless it is a size that varies."""
    return x if isinstance(x, Size) else int(x)


class Dependence:
    """What some programs take from a call, beyond the class of its arrays."""

    def __init__(self, programs: Iterable[Program], call: Arguments) -> None:
        """Takes the programs that were made for this call."""
        arrays: dict[Hashable, Array] = {}
        counting: set[int] = set()
        for program in programs:
            counting |= _counting_scalars(program)
            for array in program.arrays:
                literals = tuple(size.literal for size in array.sizes)
                arrays.setdefault((array.index, literals, frozenset(array.asked)), array)
        self._arrays = list(arrays.values())  # with the sizes that are compiled in, and the storage that matters
        self.scalars = sorted(counting)  # the positions of the arguments that decide how much work there is
        self._rounded_scalars = class_of_scalars(call.values, self.scalars)

    def holds_for(self, call: Arguments) -> bool:
        """Whether a call whose arrays are of the same class gives the programs the same."""
        if class_of_scalars(call.values, self.scalars) != self._rounded_scalars:
            return False
        storages = {index: view.storage for index, view in call.views.items()}
        return not any(array.mismatch(call.views[array.index].shape, storages[array.index]) for array in self._arrays)

    def typical_arguments(self, call: Arguments) -> list[Any]:
        """What the model is shown for all such calls. Sizes are rounded, unless they are compiled in.

        Arrays have no contents, and a scalar that decides nothing is 1.
        """
        shapes = {index: list(map(rounded, view.shape)) for index, view in call.views.items()}
        for array in self._arrays:
            for axis, size in enumerate(array.sizes):
                if size.literal is not None:
                    shapes[array.index][axis] = int(size.literal)
        scalars = dict(self._rounded_scalars)
        typical: list[Any] = []
        for index, x in enumerate(call.described):
            if isinstance(x, View):
                typical.append(spec(shapes[index], x.dtype))
            else:
                typical.append(None if x is None else x.type(scalars.get(index, 1)).item())
        return typical


def _counting_scalars(program: Program) -> set[int]:
    """The positions of the integer and boolean arguments that decide the program's work items, loops or branches."""
    bounds = [value for op in program.find("for", "if") for value in controls(op)]
    extents = [value for op in program.find("parallel") for value in op.args]
    deciding = ancestors(program.body, bounds + extents)
    return {index for index, scalar in program.scalars.items() if scalar in deciding and scalar.dtype not in FLOATS}
