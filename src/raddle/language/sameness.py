"""Tells whether two traces of the same code compute the same thing.

Each value gets a number. Two values have the same number if they are made by the same kind of op from operands with
the same numbers. So it does not matter how often, or in what order, a trace repeats pure arithmetic, as it may if a
helper caches a tile. Loads, stores, loops and branches must come in the same order.
"""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

from raddle.ir.arrays import Array, Window
from raddle.ir.attributes import Note
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.ops import KINDS


def same_blocks(first: Block, second: Block, unwritten: Collection[Array]) -> bool:
    """Whether two blocks of one program compute the same. The program does not write to the `unwritten` arrays."""
    numbers: dict[Hashable, int] = {}
    return _Numbering(numbers, unwritten).steps(first) == _Numbering(numbers, unwritten).steps(second)


def same_programs(first: Program, second: Program) -> bool:
    """Whether two programs compute the same, given the same arguments."""
    numbers: dict[Hashable, int] = {}
    return _steps_of_program(first, numbers) == _steps_of_program(second, numbers)


def _steps_of_program(program: Program, numbers: dict[Hashable, int]) -> list[Any]:
    """What a program does. Its inputs are known by their places among the arguments."""
    numbering = _Numbering(numbers, set(program.arrays) - program.written)
    for index, scalar in program.scalars.items():
        numbering.origins[scalar] = "scalar", index
    for array in program.arrays:
        for axis, size in enumerate(array.sizes):
            numbering.origins[size] = "size", array.index, axis
    return numbering.steps(program.body)


class _Numbering:
    """Numbers the values of one trace."""

    def __init__(self, numbers: dict[Hashable, int], unwritten: Collection[Array]) -> None:
        self.numbers = numbers  # one for each origin; the traces that are compared share them
        self.unwritten = unwritten
        self.origins: dict[Value, Hashable] = {}  # how each value is made

    def of(self, values: Iterable[Value]) -> tuple[int, ...]:
        """The numbers of these values. One from outside the block that is being numbered is its own origin."""
        origins = [self.origins.get(x, x) if x.literal is None else x.identity for x in values]
        return tuple([self.numbers.setdefault(origin, len(self.numbers)) for origin in origins])

    def steps(self, block: Block, path: tuple[int, ...] = ()) -> list[Any]:
        """The block's effects, loops and branches, in order, and then what it yields.

        `path` tells the block from the trace's others.
        """
        self._note_origins(block.params, ("parameters", path))
        steps: list[Any] = []
        for op in block.ops:
            origin: Hashable = (op.kind, self.of(op.args), _attributes(op))
            if op.blocks or KINDS[op.kind].effect:
                here = (*path, len(steps))
                inside = [self.steps(inner, (*here, side)) for side, inner in enumerate(op.blocks)]
                steps.append((origin, inside))
                origin = here
            elif op.kind == "load" and op.attrs["window"].array not in self.unwritten:
                origin = (origin, path, len(steps))  # it gives the same value only until the next step
            self._note_origins(op.results, origin)
        return [*steps, self.of(block.yields)]

    def _note_origins(self, values: Iterable[Value], source: Hashable) -> None:
        """Notes that these values come, in this order, from one source."""
        for index, value in enumerate(values):
            self.origins[value] = source, index, value.dtype, value.shape


def _attributes(op: Op) -> Hashable:
    """The op's attributes, in a form that is equal between two traces if they mean the same."""
    return tuple([(key, _comparable(attribute)) for key, attribute in op.attrs.items()])


def _comparable(attribute: Any) -> Any:
    """An attribute without what is particular to one trace: its array objects, and a note's text and numbers."""
    if isinstance(attribute, Window):
        return attribute.array.index, attribute.extents, attribute.clipped
    if isinstance(attribute, Note):
        return attribute.purpose
    if isinstance(attribute, Array):
        return attribute.index
    return attribute
