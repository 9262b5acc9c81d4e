"""Making ops."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Unpack

import numpy as np

from raddle.errors import Position
from raddle.ir.attributes import Attributes
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.ops import KINDS, elementwise_type, evaluate
from raddle.ir.roles import Role
from raddle.ir.types import DType, Shape


def folded(op: Op) -> Value | None:
    """The literal that a scalar op of literals comes to, or None for any other op."""
    if KINDS[op.kind].meaning is None or op.result.shape or any(arg.literal is None for arg in op.args):
        return None
    with np.errstate(all="ignore"):
        return literal(evaluate(op, [arg.literal for arg in op.args]), op.result.dtype)


class Builder:
    """Appends ops, which it attributes to `position` and `role`, to a list.

    `build("add", x, 1)` makes an elementwise op, `build.value` any op with one result, and `build.op` any op at all.
    """

    def __init__(self, ops: list[Op], position: Position, role: Role | None = None) -> None:
        self.ops = ops
        self.position = position
        self.role = role

    def op(
        self,
        kind: str,
        args: Sequence[Value] = (),
        results: Sequence[Value] = (),
        blocks: Sequence[Block] = (),
        **attrs: Unpack[Attributes],
    ) -> Op:
        """Appends an op that defines these results, and returns it."""
        op = Op(kind, list(args), list(results), self.position, attrs, list(blocks), self.role)
        self.ops.append(op)
        return op

    def value(
        self, kind: str, args: Sequence[Value], dtype: DType, shape: Shape = (), **attrs: Unpack[Attributes]
    ) -> Value:
        """Appends an op with one result of this type, and returns the result. If that is a literal, it adds no op."""
        op = self.op(kind, args, [Value(dtype, shape)], **attrs)
        constant = folded(op)
        if constant is None:
            return op.result
        self.ops.pop()
        return constant

    def __call__(self, kind: str, *operands: Value | int) -> Value:
        """The result of an elementwise op. A Python number among the operands is an int32."""
        args = [operand if isinstance(operand, Value) else literal(operand) for operand in operands]
        dtype, shape = elementwise_type(kind, args)
        return self.value(kind, args, dtype, shape)

    def convert(self, value: Value, dtype: DType) -> Value:
        """The value in this element type, which is the value itself if it has that type."""
        if value.dtype == dtype:
            return value
        return self.value("convert", [value], dtype, value.shape)

    def reshape(self, value: Value, shape: Shape) -> Value:
        """A tile with axes of extent 1 added or dropped, or a scalar broadcast, so that it has this shape."""
        if value.shape == shape:
            return value
        return self.value("reshape" if value.shape else "broadcast", [value], value.dtype, shape)

    def transpose(self, value: Value) -> Value:
        """The tile with its axes in reverse."""
        return self.value("transpose", [value], value.dtype, value.shape[::-1])

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Appends to this block instead, until the `with` statement ends."""
        outer = self.ops
        self.ops = block.ops
        yield block
        self.ops = outer
