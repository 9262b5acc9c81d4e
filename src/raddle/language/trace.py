"""Runs a kernel's function on stand-ins for its arguments, to get its program."""

import functools
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from raddle.errors import CompileError, Position
from raddle.ir.arrays import Array as ProgramArray
from raddle.ir.arrays import Storage
from raddle.ir.core import Program, Value
from raddle.ir.types import CODES, DType, Shape, int32, uint8
from raddle.ir.verify import verify
from raddle.language.arrays import Array
from raddle.language.coded_arrays import CodedArray
from raddle.language.context import Trace, active, current
from raddle.language.hooks import called, rewritten_kernel
from raddle.language.names import is_library
from raddle.language.positions import is_internal
from raddle.language.reads import Reads, reads_of
from raddle.language.regions import check_excused, refuse_change_in_place
from raddle.language.rolling import roll_up
from raddle.language.sameness import same_programs
from raddle.language.snapshot import Snapshot
from raddle.language.tiles import Tile
from raddle.language.unread import changes_to_read_state
from raddle.language.variables import mapped
from raddle.locks import new_lock

_TRACING = new_lock()  # a trace may undo changes to Python state, which another must not see
_MOST_TO_MIX = 5  # loops and branches that fill caches; each mixture of them costs a trace


@dataclass(frozen=True)
class Example:
    """What the tracer knows of one argument. A scalar has no shape, and None has no type either."""

    dtype: DType | None
    shape: Shape | None = None
    storage: Storage = Storage(None, False)  # noqa: RUF009
    same_as: int | None = None  # an earlier argument that is this very array

    @property
    def kind(self) -> tuple[object, ...]:
        """What every plan depends on: the type, the number of axes, and whether the array is passed twice.

        A plan depends on sizes and storage only if the compiler asks for them.
        """
        rank = None if self.shape is None else len(self.shape)
        return None if self.dtype is None else self.dtype.type, rank, self.same_as

    def __str__(self) -> str:
        if self.shape is None:
            return "None" if self.dtype is None else f"a {self.dtype} scalar"
        text = f"a {self.dtype} array of {len(self.shape)} axes"
        return text if self.same_as is None else f"{text}, passed twice"


@dataclass(frozen=True)
class Outline:
    """A kernel's function, with the arguments that it is given as a flat list."""

    function: Any
    names: Sequence[str]  # of the flat list's items
    nesting: tuple[Any, ...]  # the function's positional arguments, with `...` for each of the list's


def trace_with_reads(
    outline: Outline, examples: Sequence[Example], constants: Mapping[str, Any]
) -> tuple[Program, Reads]:
    """The kernel's program, and the Python values that it was made from.

    Those are taken after the trace, so that what the kernel itself changes, such as a memo, counts as no change.
    """
    functions: set[Any] = set()
    token = called.set(functions)
    try:
        program = trace(outline, examples, constants)
        return program, reads_of([*functions, *constants.values()])
    finally:
        called.reset(token)


def trace(
    outline: Outline,
    examples: Sequence[Example],
    constants: Mapping[str, Any],
    captures: Callable[[str, Value], bool] = lambda name, value: False,
) -> Program:
    """The kernel's program. `captures` says whether to record an assignment of a value to a name.

    If tracing the kernel changes any Python state, it is traced again to see that this is harmless.
    """
    with _TRACING:
        before = Snapshot()
        before.add([("", outline.function), *constants.items()])
        first = Trace(captures, before)
        program = _run(outline, examples, constants, first)

        def comes_out_the_same(undoes: Callable[[int], bool], imitated: Collection[CodeType]) -> bool:
            try:
                again = _run(outline, examples, constants, Trace(captures, before, undoes, imitated))
                return same_programs(program, again)
            except CompileError:
                return False

        _check_changes(first, before, comes_out_the_same, program.position)
        if first.unrolled_whiles:
            roll_up(program.body, first.unrolled_whiles)
            verify(program)
        return program


def _check_changes(first: Trace, before: Snapshot, comes_out_the_same: Callable[..., bool], kernel: Position) -> None:
    """Refuses a kernel whose program depends on what its first trace did to Python's state.

    `before` is the state before that trace. At the end, the state is put back as that trace left it.
    """
    changes = before.changes()
    after = before.retaken() if changes or first.fills else Snapshot()
    try:
        # The kernel's next call would start from the changed state.
        if changes and not comes_out_the_same(undoes=lambda region: False, imitated=()):
            name = (changes_to_read_state(changes, before) or changes)[0].name
            raise CompileError(
                f"this kernel changes `{name}`, or something that it holds, so that its next call would "
                "not be the same code; pass a value that varies as an argument",
                kernel,
            )
        # A loop or branch that filled a cache might not run.
        filling = [fill.region for fill in first.fills if not fill.is_unread]
        for undoes in _ways_to_skip(first.regions, filling):
            undone = [fill for fill in first.fills if undoes(fill.region)]
            if undone:
                before.restore()
                if not comes_out_the_same(undoes=undoes, imitated=first.missed):
                    refuse_change_in_place(undone[0].name, undone[0].position)
    finally:
        after.restore()


def _ways_to_skip(regions: int, filling: list[int]) -> Iterator[Callable[[int], bool]]:
    """Sets of loops and sides of branches to treat as if they had not run. Each is a test of a region's number.

    The first set has them all. The next go by each bit of the number, so for any two regions there is a set with one
    and not the other, each way round. If a few regions are `filling`, every mixture of those follows.
    """
    yield lambda region: True
    for bit in range((regions - 1).bit_length()):
        yield functools.partial(_has_bit, bit, 0)
        yield functools.partial(_has_bit, bit, 1)
    if 2 < len(filling) <= _MOST_TO_MIX:
        for count in range(1, len(filling)):
            for chosen in itertools.combinations(filling, count):
                yield chosen.__contains__


def _has_bit(bit: int, value: int, number: int) -> bool:
    """Whether this bit of the number has this value."""
    return (number >> bit) & 1 == value


def _run(outline: Outline, examples: Sequence[Example], constants: Mapping[str, Any], state: Trace) -> Program:
    """Runs the function once, recording into `state`, and returns its program.

    Any error comes out as a `CompileError` at one of the user's lines.
    """
    function = outline.function
    position = Position(function.__code__.co_filename, function.__code__.co_firstlineno)
    program = Program(function.__name__, position, [], {}, state.open[0])
    state.root = sys._getframe()
    token = active.set(state)
    try:
        flat = iter(_stand_ins(program, outline.names, examples))
        arguments = mapped(outline.nesting, lambda slot: None if slot is None else next(flat))
        returned = rewritten_kernel(function)(*arguments, **constants)
        check_excused()
    except CompileError as error:
        if error.position in _lines_of(error, _is_in_library):
            error.position = _last_users_line(error, position)
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}", _last_users_line(error, position)) from error
    finally:
        active.reset(token)
        state.release()
    if returned is not None:
        raise CompileError("a kernel returns nothing; store its results into an array argument", position)
    _check_ending(program, state)
    verify(program)
    for array in state.told_apart:
        array.told_apart = True
    return program


def _stand_ins(program: Program, names: Sequence[str], examples: Sequence[Example]) -> list[Any]:
    """Adds the inputs to the program, and returns what the function is given for each."""
    arguments: list[Array | Tile | None] = []
    for index, (name, example) in enumerate(zip(names, examples)):
        if example.dtype is None:
            arguments.append(None)
        elif example.shape is None:
            program.scalars[index] = Value(example.dtype, name=name)
            arguments.append(Tile(program.scalars[index], is_python=True))
        elif example.same_as is not None:
            arguments.append(arguments[example.same_as])
        else:
            sizes = [Value(int32, name=f"{name}_size{axis}") for axis in range(len(example.shape))]
            current().sizes.update(zip(sizes, example.shape))
            is_coded = example.dtype in CODES
            array = ProgramArray(name, index, uint8 if is_coded else example.dtype, sizes, example.storage)
            program.arrays.append(array)
            arguments.append(CodedArray(array, example.dtype) if is_coded else Array(array))
    return arguments


def _check_ending(program: Program, state: Trace) -> None:
    """Refuses what is known to be wrong only once the function has returned."""
    if state.refusal:  # the user's code has caught it
        raise state.refusal
    if len(state.open) > 1:
        raise CompileError("a run-time loop or branch was left unfinished, by a generator perhaps", program.position)
    for array, position in state.reloaded.items():
        if array in program.written:
            raise CompileError(
                f"this uses a tile of {array.name} that Python has kept from inside a run-time loop or branch, "
                f"though the kernel writes to {array.name}; load it again here",
                position,
            )
    for fixed in state.fixed_lists:
        if len(fixed.held) != len(fixed.items) or not all(map(operator.is_, fixed.held, fixed.items)):
            raise CompileError(
                f"this run-time loop or branch carries the list `{fixed.name}` as a copy, and something else holds it "
                "too, so it must not be changed in place; use a tuple",
                fixed.position,
            )


def _is_in_library(frame: FrameType) -> bool:
    """Whether this frame runs code that is not the user's."""
    return is_internal(frame.f_code.co_filename) or is_library(frame.f_globals.get("__name__"))


def _lines_of(error: Exception, counts: Callable[[FrameType], bool]) -> list[Position]:
    """The lines of the error's traceback whose frames count, outermost first."""
    frames = traceback.walk_tb(error.__traceback__)
    return [Position(frame.f_code.co_filename, line) for frame, line in frames if counts(frame)]


def _last_users_line(error: Exception, otherwise: Position) -> Position:
    """Where the user's code called whatever raised the error."""
    lines = _lines_of(error, lambda frame: not _is_in_library(frame))
    return lines[-1] if lines else otherwise
