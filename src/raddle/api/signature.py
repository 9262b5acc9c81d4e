"""The arguments of one call, checked against what the kernel does with them."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from raddle.api.arguments import Described, View, as_numpy, describe, device_of, spec
from raddle.ir.core import Program
from raddle.ir.types import FLOATS
from raddle.language.trace import Example

_TABLE = 1 << 16  # elements
Guard = Callable[[Sequence[int]], None]  # takes each argument's address


def flattened(names: Sequence[str], values: Sequence[Any]) -> list[tuple[str, Any]]:
    """Each tuple gives way to what it holds, less any None."""
    found: list[tuple[str, Any]] = []
    for name, value in zip(names, values):
        if isinstance(value, tuple):
            inner = flattened([f"{name}_{field}" for field in getattr(value, "_fields", range(len(value)))], value)
            found += [pair for pair in inner if pair[1] is not None]
        else:
            found.append((name, value))
    return found


def flat(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(value for _, value in flattened([""] * len(values), values))


class Arguments:
    def __init__(self, kernel: str, names: Sequence[str], values: Sequence[Any]) -> None:
        values = flat(values)
        if len(values) != len(names):
            raise TypeError(f"{kernel} takes {len(names)} positional arguments ({', '.join(names)}), not {len(values)}")
        self.names, self.values = names, values
        self.described = [describe(name, value) for name, value in zip(names, values)]
        self.views = {index: view for index, view in enumerate(self.described) if isinstance(view, View)}

    def examples(self, program: Program | None = None) -> list[Example]:
        """Given the program, an array that it writes or tests with `is` is one array however often it is passed."""
        arrays = [*program.written, *(array for array in program.arrays if array.told_apart)] if program else []
        single = [self.views[array.index] for array in arrays if array.index in self.views]
        found = []
        for index, x in enumerate(self.described):
            if not isinstance(x, View):
                found.append(Example(x))
                continue
            first = next((i for i, other in self.views.items() if x.is_same(other)), index)
            merged = first < index and 0 not in x.shape and any(map(x.is_same, single))
            found.append(Example(x.dtype, x.shape, x.storage, first if merged else None))
        return found

    def for_model(self) -> list[Any]:
        """What the timed model needs, and keeps no large array alive: scalars, shapes, and small tables on the CPU."""

        def kept(value: Any, view: Described) -> Any:
            if not isinstance(view, View):
                return value
            on_cpu = view.library and view.gpu is None and not isinstance(value, View)
            table = on_cpu and view.dtype not in FLOATS and math.prod(view.shape) <= _TABLE
            whole = view.strides == spec(view.shape, view.dtype).strides and view.pointer % 16 == 0
            return as_numpy(value).copy() if table and whole else replace(view, library=None, gpu=None)

        return list(map(kept, self.values, self.described))

    def guard(self, written: Collection[int], arrays: Collection[int]) -> Guard:
        """Refuses written arrays that overlap any of these; and returns that check, for calls with other addresses."""
        views, names = self.views, self.names
        for index in written:
            if views[index].overlaps_itself:
                raise ValueError(f"{names[index]} is written, so its elements must not share memory")
        # Two arrays can overlap only while the distance between their pointers is inside these bounds.
        pairs = [(a, b, views[a].reach, views[b].reach) for a in sorted(written) for b in arrays if a != b]
        bounds = [(a, b, mine[0] - theirs[1], mine[1] - theirs[0]) for a, b, mine, theirs in pairs]

        @functools.lru_cache(maxsize=256)  # interleaved arrays come here in every call
        def check(a: int, b: int, distance: int) -> None:
            if views[a].overlaps(replace(views[b], pointer=views[a].pointer + distance)):
                raise ValueError(f"{names[a]} is written, so it must not overlap {names[b]}")

        def guard(pointers: Sequence[int]) -> None:
            for a, b, least, most in bounds:
                if least < pointers[b] - pointers[a] < most:
                    check(a, b, pointers[b] - pointers[a])

        guard([x.pointer if isinstance(x, View) else 0 for x in self.described])
        return guard

    def guard_for(self, program: Program) -> Guard:
        return self.guard([array.index for array in program.written], [array.index for array in program.arrays])

    def on_cpu(self, program: Program) -> list[Any]:
        """The arguments for numpy."""
        if device_of(self.names, self.described) is not None:
            raise ValueError("the simulator and the reference take arrays on the CPU")
        self.guard_for(program)
        values = list(map(as_numpy, self.values))
        for array in program.written:
            if not values[array.index].flags.writeable:
                raise ValueError(f"{array.name} is written, but it is read-only")
        return values
