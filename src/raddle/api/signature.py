"""The arguments of one call, checked against what the kernel does with them."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raddle.api.arguments import Described, View, as_numpy, as_stored, describe, device_of, spec
from raddle.ir.core import Program
from raddle.ir.types import CODES, FLOATS
from raddle.language.trace import Example

_LARGEST_TABLE = 1 << 16  # elements of an array of integers that the timed model is given
_REMEMBERED_DISTANCES = 256  # between two arrays that were found not to overlap

Guard = Callable[[Sequence[int]], None]  # takes each argument's address, and refuses arrays that overlap


def flattened(names: Sequence[str], values: Sequence[Any]) -> list[tuple[str, Any]]:
    """The named values, with each tuple replaced by what it holds, less any None.

    The parts of a tuple `x` are named `x_0`, `x_1` and so on, or after the fields of a named tuple.
    """
    found: list[tuple[str, Any]] = []
    for name, value in zip(names, values):
        if isinstance(value, tuple):
            fields = getattr(value, "_fields", range(len(value)))
            parts = flattened([f"{name}_{field}" for field in fields], value)
            found += [(part_name, part) for part_name, part in parts if part is not None]
        else:
            found.append((name, value))
    return found


def flat(values: Sequence[Any]) -> tuple[Any, ...]:
    """The values, with each tuple replaced by what it holds, less any None."""
    return tuple(value for _, value in flattened([""] * len(values), values))


class Separation:
    """Finds out quickly that pairs of arrays do not overlap, although their sizes vary."""

    def __init__(self, views: Mapping[int, View], pairs: list[tuple[int, int]]) -> None:
        self._views, self._pairs = views, pairs
        # What `is_plain` needs to know of a call's sizes: when each pair may overlap, and how each array lies.
        bounds = tuple(_overlapping_distances(views[a], views[b]) for a, b in pairs)
        self._involved = sorted({index for pair in pairs for index in pair})
        self.numbers = bounds, tuple((views[index].shape, views[index].strides) for index in self._involved)
        self._overlap = functools.lru_cache(maxsize=_REMEMBERED_DISTANCES)(self._overlap_exactly)

    def is_plain(self, numbers: Any, pointers: Sequence[int]) -> bool:
        """Whether the arrays at these addresses lie apart, given what `numbers` come to for their sizes."""
        bounds, layouts = numbers
        for (a, b), (least, most) in zip(self._pairs, bounds):
            distance = pointers[b] - pointers[a]
            if least < distance < most:  # they may still only interleave, as the keys and values of one cache do
                first, second = (layouts[self._involved.index(index)] for index in (a, b))
                if self._overlap(a, first, b, second, distance):
                    return False
        return True

    def _overlap_exactly(self, a: int, a_layout: Any, b: int, b_layout: Any, distance: int) -> bool:
        """Whether two of the arrays share an element, if they have these shapes and strides."""
        first = replace(self._views[a], shape=a_layout[0], strides=a_layout[1])
        return _overlap_at(first, replace(self._views[b], shape=b_layout[0], strides=b_layout[1]), distance)


def _overlap_at(a: View, b: View, distance: int) -> bool:
    """Whether two arrays overlap, if the second starts so many bytes after the first."""
    return a.overlaps(replace(b, pointer=a.pointer + distance))


class Arguments:
    """The positional arguments of one call: their names, their values, and a description of each."""

    def __init__(self, kernel: str, names: Sequence[str], values: Sequence[Any]) -> None:
        values = flat(values)
        if len(values) != len(names):
            raise TypeError(f"{kernel} takes {len(names)} positional arguments ({', '.join(names)}), not {len(values)}")
        self.names = names
        self.values = values
        self.described = [describe(name, value) for name, value in zip(names, values)]
        self.views = {index: view for index, view in enumerate(self.described) if isinstance(view, View)}

    @property
    def repeats_an_array(self) -> bool:
        """Whether some array is passed twice."""
        return any(a.is_same(b) for a, b in itertools.combinations(self.views.values(), 2))

    def examples(self, program: Program | None = None) -> list[Example]:
        """What the tracer needs to know of each argument.

        An array may be passed twice. If `program` writes it or tests it with `is`, the second counts as the first.
        """
        sensitive = self._sensitive_views(program) if program else []
        found = []
        for index, x in enumerate(self.described):
            if not isinstance(x, View):
                found.append(Example(x))
                continue
            first = next((i for i, other in self.views.items() if x.is_same(other)), index)
            is_repeat = first < index and 0 not in x.shape and any(map(x.is_same, sensitive))
            found.append(Example(x.dtype, x.shape, x.storage, first if is_repeat else None))
        return found

    def _sensitive_views(self, program: Program) -> list[View]:
        """The arrays for which it matters to the program whether two arguments are one."""
        arrays = [*program.written, *(array for array in program.arrays if array.told_apart)]
        return [self.views[array.index] for array in arrays if array.index in self.views]

    def for_model(self) -> list[Any]:
        """What the timed model needs, and keeps no large array alive: scalars, shapes, and small tables on the CPU."""
        return list(map(_for_model, self.values, self.described))

    def guard(self, written: Collection[int], arrays: Collection[int]) -> Guard:
        """Refuses the arrays at the positions `written` if they overlap themselves or any of `arrays`.

        It gives that check as a function, for later calls whose arrays differ only in their addresses.
        """
        views, names = self.views, self.names
        self._refuse_overlaps_within(written)
        pairs = [(a, b, *_overlapping_distances(views[a], views[b])) for a in sorted(written) for b in arrays if a != b]

        @functools.lru_cache(maxsize=_REMEMBERED_DISTANCES)  # interleaved arrays come here in every call
        def check_exactly(a: int, b: int, distance: int) -> None:
            if _overlap_at(views[a], views[b], distance):
                raise ValueError(f"{names[a]} is written, so it must not overlap {names[b]}")

        def guard(pointers: Sequence[int]) -> None:
            for a, b, least, most in pairs:
                if least < pointers[b] - pointers[a] < most:
                    check_exactly(a, b, pointers[b] - pointers[a])

        guard([x.pointer if isinstance(x, View) else 0 for x in self.described])
        return guard

    def _refuse_overlaps_within(self, written: Collection[int]) -> None:
        """Refuses the arrays at these positions if they overlap themselves."""
        for index in written:
            if self.views[index].overlaps_itself:
                raise ValueError(f"{self.names[index]} is written, so its elements must not share memory")

    def separation(self, written: Collection[int], arrays: Collection[int]) -> Separation:
        """The same check as `guard` makes, for later calls whose arrays may have other sizes too."""
        self._refuse_overlaps_within(written)  # which leaves guards on those sizes
        return Separation(self.views, [(a, b) for a in sorted(written) for b in arrays if a != b])

    def guard_for(self, program: Program) -> Guard:
        """As `guard`, for the arrays that this program writes and uses."""
        return self.guard([array.index for array in program.written], [array.index for array in program.arrays])

    def on_cpu(self, program: Program) -> list[Any]:
        """The arguments as numpy arrays and scalars, once it is checked that the program may run on them."""
        if device_of(self.names, self.described) is not None:
            raise ValueError("the simulator and the reference take arrays on the CPU")
        self.guard_for(program)
        values = [as_stored(as_numpy(x)) for x in self.values]
        for array in program.written:
            if not values[array.index].flags.writeable:
                raise ValueError(f"{array.name} is written, but it is read-only")
        return values


def _overlapping_distances(a: View, b: View) -> tuple[int, int]:
    """The bounds between which `b.pointer - a.pointer` must lie for the two arrays to have a chance to overlap."""
    (a_start, a_end), (b_start, b_end) = a.reach, b.reach
    return a_start - b_end, a_end - b_start


def _for_model(value: Any, view: Described) -> Any:
    """A scalar as it is, a copy of a table, or else only the array's shape and strides."""
    if not isinstance(view, View):
        return value
    if _is_table(value, view):
        return as_numpy(value).copy()
    return replace(view, library=None, gpu=None)


def _is_table(value: Any, view: View) -> bool:
    """Whether this is a small array of integers on the CPU, such as lengths, and a copy would lie as it does."""
    on_cpu = view.library is not None and view.gpu is None and not isinstance(value, View)
    small_integers = view.dtype not in (*FLOATS, *CODES) and math.prod(view.shape) <= _LARGEST_TABLE
    if not (on_cpu and small_integers):
        return False
    return view.strides == spec(view.shape, view.dtype).strides and view.pointer % 16 == 0
