"""What the reference stores for a few work items: enough to check a candidate at any size."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raddle.api.capture import difference
from raddle.ir.core import Array, Op, Program
from raddle.simulate.sequential import Interpreter, Steps

_ITEMS = 4  # beside the first and the last
TOLERANCE = 0.02


class Sample(Interpreter):
    def __init__(self, program: Program, arguments: Sequence[Any]) -> None:
        super().__init__(program, arguments)
        self.stored: list[tuple[Array, Any]] = []
        with np.errstate(all="ignore"):
            list(self.block(program.body))

    def op(self, op: Op) -> Steps:
        if op.kind != "parallel":
            yield from super().op(op)
        elif min(extents := self.all(op.args)) > 0:
            chance = random.Random(0)
            items = [tuple(chance.randrange(n) for n in extents) for _ in range(_ITEMS)]
            for item in dict.fromkeys([(0,) * len(extents), *items, tuple(n - 1 for n in extents)]):
                yield from self.block(op.body, list(map(np.int32, item)))

    def store(self, op: Op, tile: Any) -> Callable[[], None]:
        if "adds" not in op.attrs:  # to which other items add too
            self.stored.append((op.attrs["window"].array, self._overlap(op)[1]))
        return super().store(op, tile)

    def fault(self, arrays: Sequence[Any]) -> str | None:
        """How these arguments, after a run, differ from the reference's."""
        for array, region in self.stored:
            if detail := difference(arrays[array.index][region], self.arguments[array.index][region], TOLERANCE):
                return f"a tile of {array.name} differs from the reference: {detail}"
        return None
