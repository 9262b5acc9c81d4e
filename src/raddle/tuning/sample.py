"""What the reference stores for a few work items: enough to check a candidate at any size."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raddle.api.arguments import as_stored
from raddle.api.capture import difference
from raddle.ir.arrays import Array
from raddle.ir.core import Op, Program
from raddle.simulate.sequential import Interpreter, Steps

TOLERANCE = 0.02  # floats may be off by this fraction of the largest that is wanted
_RANDOM_ITEMS = 4  # beside the first and the last


class Sample(Interpreter):
    """A run of the reference that leaves out most work items, and notes where the others store."""

    def __init__(self, program: Program, arguments: Sequence[Any]) -> None:
        """Runs the program on these arguments, which then hold what the sampled items store."""
        super().__init__(program, [as_stored(x) for x in arguments])
        self.stored: list[tuple[Array, Any]] = []  # each array that was stored to, with the index of that region
        with np.errstate(all="ignore"):
            list(self.block(program.body))

    def op(self, op: Op) -> Steps:
        """Runs an op. Of a `parallel` loop, it runs only the sampled items."""
        if op.kind != "parallel":
            yield from super().op(op)
            return
        for item in _sampled_items(self.all(op.args)):
            yield from self.block(op.body, [np.int32(index) for index in item])

    def store(self, op: Op, tile: Any) -> Callable[[], None]:
        """Notes the region of a store, unless it is an atomic add, to which other items add too."""
        if "atomic" not in op.attrs:
            self.stored.append((op.attrs["window"].array, self.common_part(op).in_array))
        return super().store(op, tile)

    def fault(self, arrays: Sequence[Any]) -> str | None:
        """Returns how these arguments, after a whole run, differ from the reference's in those regions, if they do."""
        for array, region in self.stored:
            if detail := difference(arrays[array.index][region], self.arguments[array.index][region], TOLERANCE):
                return f"a tile of {array.name} differs from the reference: {detail}"
        return None


def _sampled_items(extents: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Returns the indices of a loop's first work item, of a few others from a fixed seed, and of its last."""
    if min(extents) <= 0:
        return []
    chance = random.Random(0)
    first = (0,) * len(extents)
    others = [tuple(chance.randrange(extent) for extent in extents) for _ in range(_RANDOM_ITEMS)]
    last = tuple(extent - 1 for extent in extents)
    return list(dict.fromkeys([first, *others, last]))
