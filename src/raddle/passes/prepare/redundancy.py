"""A step of `simplify`: removes the ops whose results are at hand already.

Those are ops that repeat an earlier one, ops that change nothing, scalar ops of literals, and values that a loop or
branch carries unchanged.

    a = mul x, y                        a = mul x, y
    b = mul x, y                =>      store z, a, a
    c = add b, 0
    store z, a, c
"""

from collections import ChainMap
from collections.abc import Hashable

from raddle.ir.build import folded
from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import remove_dead, substitute
from raddle.ir.ops import KINDS
from raddle.ir.types import HALVES, float32, int32

_NEUTRAL = {"add": 0, "sub": 0, "floordiv": 1}  # the second operand with which an op on int32 gives its first


def remove_redundant(program: Program) -> None:
    """Replaces each redundant value with the one that equals it, and drops the ops that are then dead."""
    finder = _EqualValues(program)
    finder.visit(program.body, ChainMap())
    substitute(program.body, finder.replaced)
    remove_dead(program.body)


class _EqualValues:
    """Walks a program in order, and finds for each redundant value an earlier one or a literal that equals it."""

    def __init__(self, program: Program) -> None:
        self.written = program.written
        self.replaced: dict[Value, Value] = {}

    def visit(self, block: Block, at_hand: ChainMap[Hashable, Value]) -> None:
        """Goes through a block. `at_hand` has the results that are in scope there, by what their ops compute."""
        for op in block.ops:
            op.args = self._current(op.args)
            for inner in op.blocks:
                self.visit(inner, at_hand.new_child())
            for same, (first, second) in carried(op):
                # Both sources are one value, or a loop's body passes on what it was given.
                if second is first or second is same[-1]:
                    self.replaced.update(dict.fromkeys(same, first))
            if self._depends_only_on_operands(op):
                equal = _shortcut(op) or at_hand.setdefault(_computation(op), op.result)
                if equal is not op.result:
                    self.replaced[op.result] = equal
        block.yields = self._current(block.yields)

    def _current(self, values: list[Value]) -> list[Value]:
        """The values, with the replacements that have been found so far."""
        return [self.replaced.get(value, value) for value in values]

    def _depends_only_on_operands(self, op: Op) -> bool:
        """Whether the op gives the same result wherever it runs."""
        if op.kind == "load":
            return op.attrs["window"].array not in self.written
        return KINDS[op.kind].meaning is not None


def _computation(op: Op) -> Hashable:
    """A key that is equal for two ops if either can stand for both.

    Tiles that the user has pinned to different roles stay apart, unless they are loaded.
    """
    is_pinned_tile = op.result.shape and op.kind != "load"
    role = op.role.name if op.role and is_pinned_tile else None
    operands = [arg.identity for arg in op.args]
    return (op.kind, op.result.dtype, op.result.shape, op.result.place, role, *op.attrs.values(), *operands)


def _shortcut(op: Op) -> Value | None:
    """A value that equals the op's result, and that the op is made from or that is a literal; or else None."""
    if op.kind in _NEUTRAL and op.result.dtype == int32 and op.args[1].literal == _NEUTRAL[op.kind]:
        return op.args[0]
    if op.kind == "mul":
        left, right = op.args
        if right.literal == 1:
            return left
        if left.literal == 1:
            return right
    if op.kind == "convert":
        (source,) = op.args
        if source.dtype == op.result.dtype:
            return source
        if source.kind == "convert" and source.dtype == float32:
            return _before_round_trip(op)
    if op.kind in ("transpose", "reshape"):
        return _before_views(op) or folded(op)
    return folded(op)


def _before_round_trip(narrowing: Op) -> Value | None:
    """The original of a 16-bit float that was converted to float32, if this op only converts it back."""
    original = narrowing.args[0].source.args[0]
    return original if original.dtype == narrowing.result.dtype and original.dtype in HALVES else None


def _before_views(view: Op) -> Value | None:
    """The tile that this transpose or reshape comes back to, if it undoes those before it.

    A vector's elements keep their order through any chain of the two. Otherwise a view undoes only one of its kind.
    """
    result, (tile,) = view.result, view.args
    is_vector = result.size in result.shape
    if is_vector:
        while tile.kind in ("transpose", "reshape"):
            tile = tile.source.args[0]
            if tile.shape == result.shape:
                return tile
    elif tile.kind == view.kind and tile.source.args[0].shape == result.shape:
        return tile.source.args[0]
    return None
