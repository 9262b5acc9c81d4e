"""A step of `split_by_masks`: a branch that skips a loop's first or last steps becomes part of the loop's range.

It guarantees that exactly the same steps do their work. So it applies only where no arguments can make the sums wrap.

    for n in range(0, L, 128):                  for n in range(0, min(L, end), 128):
        if n < end:                     =>          acc = dot ..
            acc = dot ..
"""

from raddle.analysis.masks import requirements
from raddle.analysis.ranges import Ranges
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import remove_dead
from raddle.ir.ops import has_effect
from raddle.ir.types import INT32_MAX, INT32_MIN, int32
from raddle.passes.masks.fold import fold, folded_copy
from raddle.passes.masks.invariants import Invariants

_MOST_OPS = 8  # between the index and the comparison


def trim(block: Block, loop: Op, program: Program, computed: set[Value]) -> bool:
    """Narrows the range of a loop of `block` that has products, if it can. Returns whether it did."""
    branches = [op for op in loop.body.ops if op.kind == "if" and any(inner.kind == "dot" for inner in op.walk())]
    if len(branches) != 1:
        return False
    (condition,) = branches[0].args
    trimmer = _Trimmer(loop, program, computed)
    known = {}
    for working in True, False:  # the side of the branch that has the work
        if _does_nothing(folded_copy(loop, {condition: not working})):
            required = requirements(condition, working, loop)
            known = {part: truth for part, truth in required if trimmer.require(part, truth)}
    if not known:
        return False
    at = block.ops.index(loop)
    block.ops[at:at] = trimmer.build.ops
    loop.args[:2] = trimmer.start, trimmer.stop
    fold(loop.body, known)
    remove_dead(loop.body)
    return True


def _does_nothing(loop: Op) -> bool:
    """Whether each step only hands on what it was given."""
    return loop.body.yields == loop.body.params[1:] and not has_effect(loop)


class _Trimmer:
    """Builds narrower bounds for one loop."""

    def __init__(self, loop: Op, program: Program, computed: set[Value]) -> None:
        self.build = Builder([], loop.position)
        self.start, self.stop = loop.args[:2]
        self._loop = loop
        self._invariants = Invariants(loop, computed, self.build)
        self._ranges = Ranges(program)
        self._wraps = False  # some op that the requirement at hand rests on might

    def require(self, comparison: Value, truth: bool) -> bool:
        """Narrows the bounds to the steps in which a comparison is `truth`, if it can. Returns whether it did."""
        if comparison.kind not in ("lt", "le") or comparison.source.args[0].dtype != int32:
            return False
        moving, bound = comparison.source.args
        is_strict = comparison.kind == "lt"
        if self._invariants.has(moving):  # `bound < moving` is `not moving <= bound`
            moving, bound, is_strict, truth = bound, moving, not is_strict, not truth
        if self._invariants.has(moving) or not self._invariants.has(bound):
            return False

        self._wraps = False
        bound = self._within_reach(self._invariants.before_loop(bound), moving)
        edge = self._edge(moving, bound if is_strict else self._exactly("add", bound, 1))
        if edge is None:
            return False
        bounds = self._narrowed(edge, keeps_lower=truth)
        if not self._wraps:
            self.start, self.stop = bounds
        return not self._wraps

    def _exactly(self, kind: str, *operands: Value | int) -> Value:
        """Builds some arithmetic, and notes if it might wrap."""
        args = [each if isinstance(each, Value) else literal(each) for each in operands]
        result = self.build.op(kind, args, [Value(int32)]).result
        self._wraps |= not self._ranges.never_wraps(result.source)
        return result

    def _within_reach(self, bound: Value, moving: Value) -> Value:
        """Builds a bound that compares alike with the moving value, and that is at most 1 beyond its range."""
        least, most = self._ranges.of(moving)
        bound = self.build("maximum", bound, max(least - 1, INT32_MIN))
        return self.build("minimum", bound, min(most + 1, INT32_MAX))

    def _edge(self, moving: Value, bound: Value) -> Value | None:
        """Builds the number below which the loop's index is, exactly when the moving value is below the bound."""
        for _ in range(_MOST_OPS):
            if moving is self._loop.body.params[0]:
                return self._within_reach(bound, moving)
            if moving.kind not in ("add", "sub", "mul") or not self._ranges.never_wraps(moving.source):
                return None
            kind, (moving, other) = moving.kind, moving.source.args
            if kind != "sub" and self._invariants.has(moving):
                moving, other = other, moving
            if not self._invariants.has(other):
                return None
            other = self._invariants.before_loop(other)
            if kind != "mul":
                bound = self._exactly("sub" if kind == "add" else "add", bound, other)
            elif other.literal is not None and other.literal > 0:
                bound = self._rounded_up(bound, int(other.literal))
            else:
                return None
        return None

    def _rounded_up(self, dividend: Value, divisor: int) -> Value:
        """Builds a quotient that is rounded up."""
        return self._exactly("add", self._exactly("floordiv", self._exactly("sub", dividend, 1), divisor), 1)

    def _narrowed(self, edge: Value, keeps_lower: bool) -> tuple[Value, Value]:
        """Builds the start and the stop for the indices below the edge, or else for the others."""
        exactly, step = self._exactly, self._loop.attrs["step"]
        if step > 0 and keeps_lower:
            return self.start, exactly("minimum", self.stop, edge)
        if step < 0 and not keeps_lower:
            return self.start, exactly("maximum", self.stop, exactly("sub", edge, 1))
        distance = exactly("sub", edge, self.start) if step > 0 else exactly("sub", self.start, exactly("sub", edge, 1))
        skipped = exactly("maximum", self._rounded_up(distance, abs(step)), 0)
        return exactly("add", self.start, exactly("mul", skipped, step)), self.stop
