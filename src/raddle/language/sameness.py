"""Tells whether two traces of the same code compute the same thing.

Each value gets a number. Two values have the same number if they are made by the same kind of op from operands with
the same numbers. So it does not matter how often, or in what order, a trace repeats pure arithmetic, as it may if a
helper caches a tile. Loads, stores, loops and branches must come in the same order.
"""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

from raddle.ir.core import Array, Block, Note, Op, Program, Value, Window
from raddle.ir.ops import KINDS


def same_blocks(first: Block, second: Block, unwritten: Collection[Array]) -> bool:
    """Compares two blocks of one program, which does not write to these arrays."""
    numbers: dict[Hashable, int] = {}
    return _Numbering(numbers, unwritten).steps(first) == _Numbering(numbers, unwritten).steps(second)


def same_programs(first: Program, second: Program) -> bool:
    numbers: dict[Hashable, int] = {}

    def steps(program: Program) -> list[Any]:
        numbering = _Numbering(numbers, set(program.arrays) - program.written)
        numbering.origins |= {x: ("scalar", index) for index, x in program.scalars.items()}
        for array in program.arrays:
            numbering.origins |= {x: ("size", array.index, axis) for axis, x in enumerate(array.sizes)}
        return numbering.steps(program.body)

    return steps(first) == steps(second)


class _Numbering:
    """`numbers` has a number for each way of making a value, and is shared by the traces that are compared."""

    def __init__(self, numbers: dict[Hashable, int], unwritten: Collection[Array]) -> None:
        self.numbers, self.unwritten = numbers, unwritten
        self.origins: dict[Value, Hashable] = {}  # how each value is made

    def of(self, values: Iterable[Value]) -> tuple[int, ...]:
        """A value from outside the block that is being numbered stands for itself."""
        origins = [self.origins.get(x, x) if x.literal is None else x.identity for x in values]
        return tuple([self.numbers.setdefault(origin, len(self.numbers)) for origin in origins])

    def steps(self, block: Block, path: tuple[int, ...] = ()) -> list[Any]:
        """What the block does, in order, and then what it yields. `path` tells it from the other blocks."""
        self.origins |= {x: ("parameter", path, index, x.dtype, x.shape) for index, x in enumerate(block.params)}
        steps: list[Any] = []
        for op in block.ops:
            making: Hashable = (op.kind, self.of(op.args), _attributes(op))
            if op.blocks or KINDS[op.kind].effect:
                here = (*path, len(steps))
                steps.append((making, [self.steps(inner, (*here, side)) for side, inner in enumerate(op.blocks)]))
                making = here
            elif op.kind == "load" and op.attrs["window"].array not in self.unwritten:
                making = (making, path, len(steps))  # it gives the same value until the next step
            self.origins |= {x: (making, index, x.dtype, x.shape) for index, x in enumerate(op.results)}
        return [*steps, self.of(block.yields)]


def _attributes(op: Op) -> Hashable:
    def plain(x: Any) -> Hashable:
        if isinstance(x, Window):
            return x.array.index, x.extents, x.clipped
        if isinstance(x, Note):
            return x.purpose
        return x.index if isinstance(x, Array) else x

    return tuple([(key, plain(x)) for key, x in op.attrs.items()])
