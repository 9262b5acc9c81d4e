"""Making ops."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Unpack

import numpy as np

from raddle.errors import Position
from raddle.ir.core import Attributes, Block, Op, Role, Value, literal
from raddle.ir.ops import KINDS, elementwise_type, evaluate
from raddle.ir.types import DType, Shape


def folded(op: Op) -> Value | None:
    """The literal that a scalar op of literals comes to."""
    if KINDS[op.kind].meaning is None or op.result.shape or any(arg.literal is None for arg in op.args):
        return None
    with np.errstate(all="ignore"):
        return literal(evaluate(op, [arg.literal for arg in op.args]), op.result.dtype)


class Builder:
    """Appends ops, which it attributes to `position` and `role`, to a list."""

    def __init__(self, ops: list[Op], position: Position, role: Role | None = None) -> None:
        self.ops, self.position, self.role = ops, position, role

    def op(
        self,
        kind: str,
        args: Sequence[Value] = (),
        results: Sequence[Value] = (),
        blocks: Sequence[Block] = (),
        **attrs: Unpack[Attributes],
    ) -> Op:
        self.ops.append(Op(kind, list(args), list(results), self.position, attrs, list(blocks), self.role))
        return self.ops[-1]

    def value(
        self, kind: str, args: Sequence[Value], dtype: DType, shape: Shape = (), **attrs: Unpack[Attributes]
    ) -> Value:
        op = self.op(kind, args, [Value(dtype, shape)], **attrs)
        if constant := folded(op):
            self.ops.pop()
        return constant or op.result

    def __call__(self, kind: str, *operands: Value | int) -> Value:
        """An elementwise op."""
        args = [x if isinstance(x, Value) else literal(x) for x in operands]
        return self.value(kind, args, *elementwise_type(kind, args))

    def convert(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype == dtype else self.value("convert", [value], dtype, value.shape)

    def reshape(self, value: Value, shape: Shape) -> Value:
        if value.shape == shape:
            return value
        return self.value("reshape" if value.shape else "broadcast", [value], value.dtype, shape)

    def transpose(self, value: Value) -> Value:
        return self.value("transpose", [value], value.dtype, value.shape[::-1])

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.ops = self.ops, block.ops
        yield block
        self.ops = outer
