"""The scalars that a loop does not change, and from which its bounds may be computed."""

from raddle.ir.build import Builder
from raddle.ir.core import Op, Value
from raddle.ir.edit import clone
from raddle.ir.ops import KINDS


class Invariants:
    """Knows those scalars of one loop, and builds copies of the ones that its body makes.

    None is `computed` by the math, since the loader would have to wait for it.
    """

    def __init__(self, loop: Op, computed: set[Value], build: Builder) -> None:
        self._computed = computed
        self._build = build
        self._inside = set(loop.walk())
        self._movable: dict[Op, None] = {}  # in program order
        self._moved: dict[Value, Value] = {}
        for op in loop.body.walk():
            is_pure = op.kind == "load" or KINDS[op.kind].meaning is not None
            if is_pure and not op.result.shape and op.result not in computed and all(map(self.has, op.args)):
                self._movable[op] = None

    def has(self, value: Value) -> bool:
        """Whether it is a scalar that every role can have before the loop starts."""
        if value.shape or value in self._computed:
            return False
        return value.op not in self._inside or value.op in self._movable

    def before_loop(self, scalar: Value) -> Value:
        """The scalar if it comes from outside the loop, or else a copy of it that is built before the loop."""
        if scalar.op in self._movable and not self._moved:
            self._build.ops += clone(self._movable, self._moved)
        return self._moved.get(scalar, scalar)
