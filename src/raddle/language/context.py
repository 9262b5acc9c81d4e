"""The state of the trace in progress."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, NoReturn

import numpy as np

from raddle.errors import CompileError
from raddle.ir.build import Builder
from raddle.ir.chains import memoised
from raddle.ir.core import Block, Note, Op, Role, Value
from raddle.ir.limits import MAX_DEPTH, MAX_ELEMENTS, MAX_OPS, MAX_UNROLLED
from raddle.ir.ops import KINDS, evaluate
from raddle.language.positions import user_position


def refuse(reason: str) -> NoReturn:
    raise CompileError(reason, user_position())


class _Limited(Builder):
    def op(self, *args: Any, **attrs: Any) -> Op:
        op, trace = super().op(*args, **attrs), current()
        trace.ops += 1
        if trace.ops > MAX_OPS:
            refuse(f"a kernel is limited to {MAX_OPS:,} operations; loop over a range instead of unrolling")
        if op.results and op.result.size > MAX_ELEMENTS:
            refuse(f"a tile is limited to {MAX_ELEMENTS:,} elements, and this one has shape {op.result.shape}")
        return op


class Trace:
    def __init__(self, captures: Callable[[str, Value], bool]) -> None:
        self.captures = captures  # whether to record an assignment of this value to this name
        self.loops: list[tuple[Value, int, int]] = []  # the open ones' indices, numbers and directions
        self.open = [Block()]
        self.closed: set[Value] = set()  # defined in a loop or branch that has ended
        self.sizes: dict[Value, int] = {}  # of the example arguments
        self.steps = self.ops = self.unrolled = 0
        self.role: Role | None = None  # that statements are pinned to

    @property
    def build(self) -> Builder:
        self.steps += 1
        return _Limited(self.open[-1].ops, user_position(), self.role)

    def enter(self, block: Block) -> None:
        if len(self.open) > MAX_DEPTH:
            refuse(f"run-time loops and branches are limited to {MAX_DEPTH} levels; each `elif`, `and` or `or` is one")
        self.open.append(block)

    def unroll(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.unrolled += 1
            if self.unrolled > MAX_UNROLLED:
                refuse(f"a kernel's loops are limited to {MAX_UNROLLED:,} unrolled steps; loop over a range instead")
            yield item

    def record(self, purpose: Literal["print", "check", "capture"], text: str, value: Value) -> None:
        build, loops = self.build, tuple((index.name or "_", number, sign) for index, number, sign in self.loops)
        build.op("record", [value, *(index for index, _, _ in self.loops)], note=Note(purpose, text, loops, self.steps))

    def close(self) -> Block:
        block = self.open.pop()
        self.loops = [loop for loop in self.loops if loop[0] not in block.params]
        self.closed.update(block.params, *(op.results for op in block.ops))
        return block

    def specialise(self, value: Value) -> Any:
        """The number that a scalar computed from array sizes has now; the plan then serves only those sizes."""

        @memoised
        def number(value: Value) -> Any:
            if value in self.sizes:
                value.literal = np.int32(self.sizes[value])
            if value.literal is not None:
                return value.literal
            if value.op is None or value.shape or KINDS[value.kind].meaning is None:
                refuse(
                    "this needs a number that is known at compile time: a constant, or one computed from array sizes"
                )
            with np.errstate(all="ignore"):
                value.literal = evaluate(value.op, [number(arg) for arg in value.op.args])
            return value.literal

        return number(value)


active: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    if (trace := active.get(None)) is None:
        refuse("tile operations work only inside a function decorated with @rd.kernel")
    return trace
