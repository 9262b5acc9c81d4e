"""The state of the trace in progress, and `refuse`, which ends it with an error at the user's line."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from raddle.errors import CompileError, Position
from raddle.ir.arrays import Array
from raddle.ir.attributes import Note
from raddle.ir.build import Builder
from raddle.ir.chains import memoised
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.limits import MAX_DEPTH, MAX_ELEMENTS, MAX_OPS, MAX_UNROLLED
from raddle.ir.ops import KINDS, evaluate
from raddle.ir.roles import Role
from raddle.language.positions import user_position
from raddle.language.snapshot import Change, Snapshot


def refuse(reason: str) -> NoReturn:
    """Raises an error at the user's line. The trace remembers it, in case the user's code catches it."""
    error = CompileError(reason, user_position())
    if trace := active.get(None):
        trace.refusal = error
    raise error


class OpenLoop(NamedTuple):
    """One index of a run-time loop that is being traced."""

    value: Value
    number: int  # the loop's place in the order of the source
    direction: int  # 1 if the index rises, and -1 if it falls


class Progress(NamedTuple):
    """How far a trace had come at some moment, so that it can go over the same code again."""

    steps: int
    ops: int
    unrolled: int
    specialised: int  # how many values had been given their numbers


class Fill(NamedTuple):
    """A loop or branch that added to some Python state, as a helper does that fills a cache."""

    region: int  # its number among the trace's run-time loops and sides of branches
    name: str  # of the variable that reaches the state
    position: Position
    is_unread: bool = False  # it only changed state that no code mentions, which a library's might still read


class Excused(NamedTuple):
    """A change, by the loop or branch at this position, that is allowed only so long as no code reads it."""

    change: Change
    position: Position


class FixedList(NamedTuple):
    """A list that must stay as it is, because a loop or branch carries it as a copy and something else holds it too."""

    name: str
    position: Position
    held: list[Any]  # the list itself
    items: list[Any]  # what it must still have in it when the kernel ends


class _LimitedBuilder(Builder):
    """A builder that refuses too many ops, and too large a tile."""

    def op(self, *args: Any, **attrs: Any) -> Op:
        op = super().op(*args, **attrs)
        trace = current()
        trace.ops += 1
        if trace.ops > MAX_OPS:
            refuse(f"a kernel is limited to {MAX_OPS:,} operations; loop over a range instead of unrolling")
        if op.results and op.result.size > MAX_ELEMENTS:
            refuse(f"a tile is limited to {MAX_ELEMENTS:,} elements, and this one has shape {op.result.shape}")
        return op


class Trace:
    """All that is noted during one run of a kernel's function.

    A kernel's first trace gives its program. Any later one only checks the first, and is given `undoes`.
    """

    def __init__(
        self,
        captures: Callable[[str, Value], bool],
        kernel: Snapshot,
        undoes: Callable[[int], bool] | None = None,
        imitated: Collection[CodeType] = (),
    ) -> None:
        # The program so far
        self.open = [Block()]  # the kernel's body, then those of the loops and branches around this point
        self.loops: list[OpenLoop] = []
        self.closed: set[Value] = set()  # defined in a loop or branch that has ended
        self.role: Role | None = None  # that statements are pinned to
        self.captures = captures  # whether to record an assignment of this value to this name
        self.steps = 0  # grows with every use of `build`, so it numbers things in the order of the source
        self.ops = 0
        self.unrolled = 0  # steps of loops that Python ran
        self.unrolled_whiles: list[list[list[Op]]] = []  # the ops of each step of each, for `rolling.py`

        # What the program assumes about its arguments
        self.sizes: dict[Value, int] = {}  # of the example arguments
        self.specialised: list[Value] = []  # that have been given their numbers, in order
        self.told_apart: set[Array] = set()  # by `is`

        # What is checked when the function has returned
        self.refusal: CompileError | None = None
        self.reloaded: dict[Array, Position] = {}  # arrays from which a cached tile was loaded again
        self.excused: list[Excused] = []
        self.fixed_lists: list[FixedList] = []

        # The Python code that is running
        self.root: FrameType | None = None  # the frame that calls the kernel
        self.consumers: dict[FrameType, Any] = {}  # for each generator's frame, its `regions.Consumer`
        self.descriptions: set[str] = set()  # that run-time values have given of themselves
        self.repeating = False  # a loop's body is being traced for the second time

        # Changes to Python's state; see `regions.py`
        self.kernel = kernel  # of all that the kernel could reach when its first trace began
        self.snapshots: list[Snapshot] = []  # of the open loops and branches
        self.regions = 0  # run-time loops and sides of branches that have ended
        self.fills: list[Fill] = []
        self.undoes = undoes  # whether to undo the fills of the region with this number

        # Functions under `functools.cache`; see `caches.py`
        self.memos: dict[Any, dict[Any, Any]] = {}  # for each, what it has added
        self.missed: set[CodeType] = set()  # those that added something inside a loop or branch
        self.imitated = imitated  # those whose memos stand in for their caches, so as to be undone

    @property
    def build(self) -> Builder:
        """A builder that adds ops to the innermost open block, at the user's present line. It counts as a step."""
        self.steps += 1
        return _LimitedBuilder(self.open[-1].ops, user_position(), self.role)

    def enter(self, block: Block) -> None:
        """Opens the body of a loop or a side of a branch."""
        if len(self.open) > MAX_DEPTH:
            refuse(f"run-time loops and branches are limited to {MAX_DEPTH} levels; each `elif`, `and` or `or` is one")
        self.open.append(block)

    def close(self) -> Block:
        """Ends the innermost open block, whose values go out of scope, and returns it."""
        block = self.open.pop()
        self.loops = [loop for loop in self.loops if loop.value not in block.params]
        self.closed.update(block.params, *(op.results for op in block.ops))
        return block

    def count_unrolled_step(self) -> None:
        """Counts one step of a loop that Python runs, and refuses too many."""
        self.unrolled += 1
        if self.unrolled > MAX_UNROLLED:
            refuse(f"a kernel's loops are limited to {MAX_UNROLLED:,} unrolled steps; loop over a range instead")

    @property
    def progress(self) -> Progress:
        """How far the trace has come."""
        return Progress(self.steps, self.ops, self.unrolled, len(self.specialised))

    @contextmanager
    def repeat(self, start: Progress) -> Iterator[None]:
        """Lets the code since `start` be traced again, as if for the first time, and then returns to the present."""
        end = self.progress
        numbers = {value: value.literal for value in self.specialised[start.specialised :]}
        for value in numbers:
            value.literal = None
        self.steps, self.ops, self.unrolled = start.steps, start.ops, start.unrolled
        self.repeating = True
        yield
        self.repeating = False
        self.steps, self.ops, self.unrolled = end.steps, end.ops, end.unrolled
        for value, number in numbers.items():
            value.literal = number

    @property
    def is_kept(self) -> bool:
        """Whether what is being traced goes into the program, rather than only checks it."""
        return not self.repeating and self.undoes is None

    def record(self, purpose: Literal["print", "check", "capture"], text: str, value: Value) -> None:
        """Adds an op that hands a value to the caller, with the indices of the loops around it."""
        build = self.build
        loops = tuple((loop.value.name or "_", loop.number, loop.direction) for loop in self.loops)
        indices = [loop.value for loop in self.loops]
        build.op("record", [value, *indices], note=Note(purpose, text, loops, self.steps))

    def release(self) -> None:
        """Lets go of the user's objects, since a cached tile keeps its trace alive."""
        self.root = None
        self.kernel = Snapshot()
        self.snapshots.clear()
        self.memos.clear()
        self.excused.clear()
        self.consumers.clear()

    def specialise(self, value: Value) -> Any:
        """The number that a scalar has for the example arguments. The plan then serves only the sizes that it uses.

        Refuses a scalar that depends on anything but constants and array sizes.
        """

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
        """Computes again, here, a value that Python has kept from a loop or branch that is over, or from another trace.

        That works if it comes from constants and from values that are still in scope. `is_own` says that it is from
        this trace.
        """
        build = self.build

        @memoised
        def again(old: Value) -> Value:
            if old.literal is not None:
                return literal(old.literal, old.dtype)
            if is_own and old not in self.closed:
                return old
            _check_recomputable(old, is_own)
            op = old.source
            if op.kind == "load":
                self.reloaded[op.attrs["window"].array] = build.position
            return build.value(op.kind, [again(arg) for arg in op.args], old.dtype, old.shape, **op.attrs)

        return again(value)


def _check_recomputable(value: Value, is_own: bool) -> None:
    """Refuses a value that is out of scope, unless repeating the op that made it gives the same value."""
    has_plain_op = value.op is not None and not value.op.blocks  # it is no argument, index, or carried variable
    if not is_own and (not has_plain_op or value.kind in ("load", "gather")):
        refuse(
            "this uses a run-time value that Python has kept from an earlier call or another kernel; "
            "a cache may hold only tiles that are computed from constants"
        )
    if not has_plain_op:
        refuse(
            f"this uses `{value.name or 'a value'}` from inside a run-time loop or branch, or from an earlier "
            "step; carry it in a variable that exists before the loop, or that both sides of the branch assign"
        )


active: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    """The trace in progress. Refuses if there is none."""
    trace = active.get(None)
    if trace is None:
        refuse("tile operations work only inside a function decorated with @rd.kernel")
    return trace
