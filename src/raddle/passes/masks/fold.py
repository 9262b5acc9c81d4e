"""Simplifies a block, given that some of its masks are all true or all false.

It guarantees the same results wherever the masks are as given, with NaN and infinities too. So `x * 0` stays, and
`0 @ v` stays unless `v` is sure to be finite. Only the sign of a zero may differ: `x + 0` becomes `x`.

A tile that repeats a number, a row or a column is worked on in that small form.

    s = where mask, t, -inf                     with the mask false:
    new = maximum top, (max s)          =>          new = top
    p = exp2 (sub s, new)                           p = broadcast (exp2 (sub -inf, top))
"""

from collections.abc import Mapping, Sequence

import numpy as np

from raddle.analysis.values import literal_of
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.edit import clone, remove_dead
from raddle.ir.ops import KINDS, REDUCTIONS, VIEWS
from raddle.ir.types import FLOATS, INTEGERS, boolean

Truths = Mapping[Value, bool]  # masks, each with what all its elements are

# For each op, the operand with which it gives its other one. For `sub` and `div`, that must be the second.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0, "maximum": -np.inf, "minimum": np.inf}


def fold(block: Block, truths: Truths) -> None:
    """Rewrites the block in place, and leaves dead ops behind. The masks may be defined inside it or outside."""
    _Folder(truths).rewrite(block)


def folded_copy(loop: Op, truths: Truths) -> Op:
    """A copy of the loop, whose body is simplified for these masks."""
    renamed: dict[Value, Value] = {}
    (copy,) = clone([loop], renamed)
    fold(copy.body, {renamed.get(mask, mask): truth for mask, truth in truths.items()})
    remove_dead(copy.body)
    return copy


def unchanged_operand(op: Op, args: Sequence[Value]) -> Value | None:
    """The one of these operands that an elementwise op would give as it is, since the others are literals."""
    if op.kind == "where":
        condition = literal_of(args[0])
        if condition is None:
            return args[1] if args[1].identity == args[2].identity else None
        return args[1] if condition else args[2]
    if len(args) != 2:
        return None
    orders = [args] if op.kind in ("sub", "div") else [args, args[::-1]]
    for other, constant in orders:
        number = literal_of(constant)
        if number is None:
            continue
        if op.kind in ("and", "or") and constant.dtype == boolean:
            return other if bool(number) == (op.kind == "and") else constant
        if op.kind in _NEUTRAL and float(number) == _NEUTRAL[op.kind]:
            return other
        if op.kind == "mul" and constant.dtype in INTEGERS and number == 0:
            return constant
    return None


def _is_finite(tile: Value) -> bool:
    """Whether no element can be NaN or infinite: the tile is a finite literal, or 8-bit integers as floats."""
    if literal_of(tile) is not None:
        return bool(np.isfinite(float(literal_of(tile))))
    while tile.kind in (*VIEWS, "slice") or (tile.kind == "convert" and tile.source.args[0].dtype in FLOATS):
        tile = tile.source.args[0]
    return tile.kind == "convert" and tile.source.args[0].dtype.itemsize == 1


class _Folder:
    """Goes through the ops in order. Only those that a known mask reaches are changed."""

    def __init__(self, truths: Truths) -> None:
        self._replaced: dict[Value, Value] = {}
        # For each value that a mask has made uniform along some axis: the literal or the smaller tile that it repeats.
        self._repeats = {mask: literal(truth, boolean) for mask, truth in truths.items()}

    def rewrite(self, block: Block) -> None:
        """Simplifies a block, and those in it."""
        old_ops, block.ops = block.ops, []
        for op in old_ops:
            self._visit(op, Builder(block.ops, op.position, op.role))
        block.yields = self._current(block.yields)

    def _current(self, values: list[Value]) -> list[Value]:
        """The values, with the replacements that have been found so far."""
        values = [self._replaced.get(value, value) for value in values]
        return [value if value.shape else self._repeats.get(value, value) for value in values]

    def _visit(self, op: Op, build: Builder) -> None:
        """Builds the op, or what takes its place."""
        is_reached = any(map(self._is_known, op.args))
        op.args = self._current(op.args)
        if op.kind == "if" and op.args[0].literal is not None:
            side = op.blocks[0 if op.args[0].literal else 1]
            self.rewrite(side)
            build.ops += side.ops
            self._replaced.update(zip(op.results, side.yields))
            return
        for inner in op.blocks:
            self.rewrite(inner)

        simpler = self._simpler(op, build) if is_reached and self._repeats.keys().isdisjoint(op.results) else None
        if simpler is None:
            build.ops.append(op)
        elif simpler.shape == op.result.shape:
            self._replaced[op.result] = simpler
            if op.result.name and simpler.shape and simpler.op in build.ops:
                simpler.name = op.result.name  # a channel for it is named as if the mask were there
        else:
            build.op("broadcast", [simpler], op.results)
            self._repeats[op.result] = simpler

    def _is_known(self, value: Value) -> bool:
        """Whether a mask has made the value a literal, or has made it repeat a smaller one."""
        if value in self._replaced:
            value = self._replaced[value]
            return value in self._repeats or literal_of(value) is not None
        return value in self._repeats

    def _small(self, value: Value) -> Value:
        """The smallest form of a value that is known."""
        number = literal_of(value)
        return self._repeats.get(value, value) if number is None else literal(number, value.dtype)

    def _simpler(self, op: Op, build: Builder) -> Value | None:
        """Builds a value that broadcasts to the op's result, if that takes less work than the op."""
        args = [self._small(arg) for arg in op.args]
        if op.kind == "dot":
            return _simpler_product(op, args)
        if op.kind in (*VIEWS, "slice") and not args[0].shape:
            return args[0]
        if op.kind in REDUCTIONS:
            return _reduced(op, args[0])
        if op.kind == "transpose" and args[0] is not op.args[0]:
            return build.transpose(args[0])
        if op.kind == "convert" and args[0] is not op.args[0]:
            return build.convert(args[0], op.result.dtype)
        if not KINDS[op.kind].elementwise:
            return None
        unchanged = unchanged_operand(op, args)
        if unchanged is None and args != op.args:
            return build(op.kind, *args)
        return unchanged


def _simpler_product(op: Op, args: list[Value]) -> Value | None:
    """What a product adds to, if the product itself is 0. Otherwise, if it adds to 0, it stops doing that."""
    left, right, *onto = args
    for zero, other in (left, right), (right, left):
        if zero.literal == 0 and _is_finite(other):
            return onto[0] if onto else literal(0, op.result.dtype)
    if onto and onto[0].literal == 0:
        del op.args[2:]
    return None


def _reduced(op: Op, small: Value) -> Value | None:
    """The small form of a tile, if that is also its reduction."""
    if op.kind == "sum":
        return small if small.literal == 0 else None
    return None if small.shape and small.shape[op.attrs["axis"]] > 1 else small
