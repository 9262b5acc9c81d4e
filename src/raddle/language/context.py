"""The state of the trace in progress."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from raddle.errors import CompileError, Position
from raddle.ir.build import Builder
from raddle.ir.chains import memoised
from raddle.ir.core import Array, Block, Note, Op, Role, Value, literal
from raddle.ir.limits import MAX_DEPTH, MAX_ELEMENTS, MAX_OPS, MAX_UNROLLED
from raddle.ir.ops import KINDS, evaluate
from raddle.language.positions import user_position
from raddle.language.snapshot import Change, Snapshot


def refuse(reason: str) -> NoReturn:
    """Raises an error at the user's line. The trace remembers it, in case the user's code catches it."""
    error = CompileError(reason, user_position())
    if trace := active.get(None):
        trace.refusal = error
    raise error


class Fill(NamedTuple):
    """A loop or branch that added to some Python state, as a helper does that fills a cache."""

    region: int  # its number among the trace's run-time loops and sides of branches
    name: str  # of the variable that reaches the state
    position: Position
    is_unread: bool = False  # it only changed state that no code mentions, which a library's might still read


class FixedList(NamedTuple):
    """A list that must stay as it is, because a loop or branch carries it as a copy and something else holds it too."""

    name: str
    position: Position
    held: list[Any]
    items: list[Any]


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
    """`undoes` is given if this trace only checks another. It picks, by number, the regions whose fills are undone."""

    def __init__(
        self,
        captures: Callable[[str, Value], bool],
        kernel: Snapshot,
        undoes: Callable[[int], bool] | None = None,
        imitated: Collection[CodeType] = (),
    ) -> None:
        self.captures = captures  # whether to record an assignment of this value to this name
        self.loops: list[tuple[Value, int, int]] = []  # the open ones' indices, numbers and directions
        self.open = [Block()]
        self.closed: set[Value] = set()  # defined in a loop or branch that has ended
        self.sizes: dict[Value, int] = {}  # of the example arguments
        self.steps = self.ops = self.unrolled = 0
        self.role: Role | None = None  # that statements are pinned to
        self.refusal: CompileError | None = None
        self.specialised: list[Value] = []  # that have been given their numbers, in order
        self.reloaded: dict[Array, Position] = {}  # arrays from which a cached tile was loaded again
        self.descriptions: set[str] = set()  # that run-time values have given of themselves
        self.told_apart: set[Array] = set()  # by `is`
        self.root: FrameType | None = None  # the frame that calls the kernel
        self.undoes = undoes
        self.repeating = False  # a loop's body is being traced for the second time
        self.regions = 0
        self.kernel = kernel  # of all that the kernel could reach when its first trace began
        self.snapshots: list[Snapshot] = []  # of the open loops and branches
        self.memos: dict[Any, dict[Any, Any]] = {}  # for each function under `functools.cache`, what it has added
        self.missed: set[CodeType] = set()  # those of them that added something inside a loop or branch
        self.imitated = imitated  # those whose memos stand in for their caches, so as to be undone
        self.fills: list[Fill] = []
        self.excused: list[tuple[Change, Position]] = []  # changes that are allowed only while nothing reads them
        self.fixed_lists: list[FixedList] = []
        self.consumers: dict[FrameType, Any] = {}  # for each generator's frame, who takes what it yields

    @property
    def build(self) -> Builder:
        self.steps += 1
        return _Limited(self.open[-1].ops, user_position(), self.role)

    def enter(self, block: Block) -> None:
        if len(self.open) > MAX_DEPTH:
            refuse(f"run-time loops and branches are limited to {MAX_DEPTH} levels; each `elif`, `and` or `or` is one")
        self.open.append(block)

    def count_unrolled_step(self) -> None:
        self.unrolled += 1
        if self.unrolled > MAX_UNROLLED:
            refuse(f"a kernel's loops are limited to {MAX_UNROLLED:,} unrolled steps; loop over a range instead")

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.steps, self.ops, self.unrolled

    @contextmanager
    def repeat(self, counts: tuple[int, int, int], specialised: int) -> Iterator[None]:
        """For tracing some code again, from when the trace had these counts and so many specialised values."""
        final, numbers = self.counts, {value: value.literal for value in self.specialised[specialised:]}
        for value in numbers:
            value.literal = None
        self.steps, self.ops, self.unrolled = counts
        self.repeating = True
        yield
        self.repeating = False
        self.steps, self.ops, self.unrolled = final
        for value, number in numbers.items():
            value.literal = number

    def record(self, purpose: Literal["print", "check", "capture"], text: str, value: Value) -> None:
        build, loops = self.build, tuple((index.name or "_", number, sign) for index, number, sign in self.loops)
        build.op("record", [value, *(index for index, _, _ in self.loops)], note=Note(purpose, text, loops, self.steps))

    def close(self) -> Block:
        block = self.open.pop()
        self.loops = [loop for loop in self.loops if loop[0] not in block.params]
        self.closed.update(block.params, *(op.results for op in block.ops))
        return block

    def hide(self) -> set[Value]:
        """Closes the first side of a branch, and gives the values that are out of scope until the sides are merged."""
        block = self.open[-1]
        self.close()
        return {value for op in block.ops for value in op.results}

    def release(self) -> None:
        """Lets go of the user's objects, since a cached tile keeps its trace alive."""
        self.root = None
        self.kernel = Snapshot()
        self.snapshots.clear()
        self.memos.clear()
        self.excused.clear()
        self.consumers.clear()

    def specialise(self, value: Value) -> Any:
        """The number that a scalar computed from array sizes has now; the plan then serves only those sizes."""

        @memoised
        def number(value: Value) -> Any:
            if value.literal is not None:
                return value.literal
            if value in self.sizes:
                value.literal = np.int32(self.sizes[value])
            elif value.op is None or value.shape or KINDS[value.kind].meaning is None:
                refuse(
                    "this needs a number that is known at compile time: a constant, or one computed from array sizes"
                )
            else:
                with np.errstate(all="ignore"):
                    value.literal = evaluate(value.op, [number(arg) for arg in value.op.args])
            self.specialised.append(value)
            return value.literal

        return number(value)

    def recomputed(self, value: Value, is_own: bool) -> Value:
        """Makes again, here, a value that Python has kept from a loop or branch that has ended, or from another trace.

        That works if it is computed from constants and from values that are still in scope.
        """
        build = self.build

        @memoised
        def again(old: Value) -> Value:
            if old.literal is not None:
                return literal(old.literal, old.dtype)
            if is_own and old not in self.closed:
                return old
            if not is_own and (old.op is None or old.op.blocks or old.kind in ("load", "gather")):
                refuse(
                    "this uses a run-time value that Python has kept from an earlier call or another kernel; "
                    "a cache may hold only tiles that are computed from constants"
                )
            if old.op is None or old.op.blocks:
                refuse(
                    f"this uses `{old.name or 'a value'}` from inside a run-time loop or branch, or from an earlier "
                    "step; carry it in a variable that exists before the loop, or that both sides of the branch assign"
                )
            if old.kind == "load":
                self.reloaded[old.source.attrs["window"].array] = build.position
            return build.value(
                old.kind, [again(arg) for arg in old.source.args], old.dtype, old.shape, **old.source.attrs
            )

        return again(value)


active: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    if (trace := active.get(None)) is None:
        refuse("tile operations work only inside a function decorated with @rd.kernel")
    return trace
