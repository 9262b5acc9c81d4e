"""Runs a kernel on traced values to get its program."""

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
from raddle.ir import core
from raddle.ir.core import Program, Storage, Value
from raddle.ir.types import DType, Shape, int32
from raddle.ir.verify import verify
from raddle.language.arrays import Array
from raddle.language.context import Trace, active, current
from raddle.language.names import is_library
from raddle.language.positions import is_internal
from raddle.language.reads import Reads, reads_of
from raddle.language.regions import changed_in_place, check_excused
from raddle.language.rewrite import called, rewritten_kernel
from raddle.language.sameness import same_programs
from raddle.language.snapshot import Snapshot
from raddle.language.tiles import Tile
from raddle.language.unread import those_that_matter
from raddle.language.variables import mapped
from raddle.locks import new_lock

_TRACING = new_lock()  # a trace may undo changes to Python state, which another must not see
_FEW = 5  # loops and branches that fill caches: each mixture of them costs a trace


@dataclass(frozen=True)
class Example:
    """What the tracer knows of one argument. A scalar has no shape, and None has no type either."""

    dtype: DType | None
    shape: Shape | None = None
    storage: Storage = Storage(None, False)  # noqa: RUF009
    same_as: int | None = None  # an earlier argument that is this very array

    @property
    def kind(self) -> tuple[object, ...]:
        """What no plan can do without knowing. Sizes and storage count only if the compiler asks for them."""
        return str(self.dtype), None if self.shape is None else len(self.shape), self.same_as

    def __str__(self) -> str:
        if self.shape is None:
            return "None" if self.dtype is None else f"a {self.dtype} scalar"
        return f"a {self.dtype} array of {len(self.shape)} axes" + ", passed twice" * (self.same_as is not None)


@dataclass(frozen=True)
class Outline:
    """A kernel's function, with the arguments that it is given as a flat list."""

    function: Any
    names: Sequence[str]
    nesting: tuple[Any, ...]  # the function's positional arguments, with `...` for each of the list's


def _in_library(frame: FrameType) -> bool:
    return is_internal(frame.f_code.co_filename) or is_library(frame.f_globals.get("__name__"))


def trace(
    outline: Outline,
    examples: Sequence[Example],
    constants: Mapping[str, Any],
    captures: Callable[[str, Value], bool] = lambda name, value: False,
) -> Program:
    """The kernel's program. If tracing it changes any Python state, it is traced again to see that this is harmless."""
    with _TRACING:
        before = Snapshot()
        before.add([("", outline.function), *constants.items()])
        program = _run(outline, examples, constants, first := Trace(captures, before))

        def is_same(undoes: Callable[[int], bool], imitated: Collection[CodeType] = ()) -> bool:
            again = Trace(captures, before, undoes, imitated)
            try:
                return same_programs(program, _run(outline, examples, constants, again))
            except CompileError:
                return False

        changes = before.changes()
        after = before.retaken() if changes or first.fills else Snapshot()
        try:
            if changes and not is_same(lambda region: False):
                name = (those_that_matter(changes, before) or changes)[0].name
                raise CompileError(
                    f"this kernel changes `{name}`, or something that it holds, so that its next call would "
                    "not be the same code; pass a value that varies as an argument",
                    program.position,
                )
            filling = [fill.region for fill in first.fills if not fill.is_unread]
            for undoes in _ways_to_skip(first.regions, filling):
                if undone := [fill for fill in first.fills if undoes(fill.region)]:
                    before.restore()
                    if not is_same(undoes, first.missed):
                        changed_in_place(undone[0].name, undone[0].position)
        finally:
            after.restore()
        return program


def _ways_to_skip(regions: int, filling: list[int]) -> Iterator[Callable[[int], bool]]:
    """Sets of loops and sides of branches, by number, to treat as if they had not run, by undoing their fills.

    The first has them all. For any two of them, the next include a set with one and not the other, each way round.
    If a few of them are `filling`, every mixture of those follows.
    """
    yield lambda region: True
    for bit, value in itertools.product(range((regions - 1).bit_length()), (0, 1)):
        yield functools.partial(_has_bit, bit, value)
    if 2 < len(filling) <= _FEW:
        for count in range(1, len(filling)):
            yield from (chosen.__contains__ for chosen in itertools.combinations(filling, count))


def _has_bit(bit: int, value: int, number: int) -> bool:
    return number >> bit & 1 == value


def _run(outline: Outline, examples: Sequence[Example], constants: Mapping[str, Any], state: Trace) -> Program:
    """Runs the function once, recording into `state`, and gives its program."""
    function, code, state.root = outline.function, outline.function.__code__, sys._getframe()
    program = Program(function.__name__, Position(code.co_filename, code.co_firstlineno), [], {}, state.open[0])
    token = active.set(state)
    try:
        given = iter(_arguments(program, outline.names, examples))
        returned = rewritten_kernel(function)(*mapped(outline.nesting, lambda x: x and next(given)), **constants)
        check_excused()
    except CompileError as error:
        if error.position in _lines_of(error, _in_library):
            error.position = _last_users_line(error, program.position)
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}", _last_users_line(error, program.position)) from error
    finally:
        active.reset(token)
        state.release()
    if returned is not None:
        raise CompileError("a kernel returns nothing; store its results into an array argument", program.position)
    _check_ending(program, state)
    verify(program)
    for array in state.told_apart:
        array.told_apart = True
    return program


def _lines_of(error: Exception, counts: Callable[[FrameType], bool]) -> list[Position]:
    frames = traceback.walk_tb(error.__traceback__)
    return [Position(frame.f_code.co_filename, line) for frame, line in frames if counts(frame)]


def _last_users_line(error: Exception, otherwise: Position) -> Position:
    """Where the user's code called whatever raised the error."""
    return [otherwise, *_lines_of(error, lambda frame: not _in_library(frame))][-1]


def _arguments(program: Program, names: Sequence[str], examples: Sequence[Example]) -> list[Any]:
    """Adds the inputs to the program, and gives what the function gets for each."""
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
            program.arrays.append(core.Array(name, index, example.dtype, sizes, example.storage))
            arguments.append(Array(program.arrays[-1]))
    return arguments


def _check_ending(program: Program, state: Trace) -> None:
    """Refuses what is known to be wrong only once the function has returned."""
    if state.refusal:  # the user's code has caught it
        raise state.refusal
    if len(state.open) > 1:
        raise CompileError("a run-time loop or branch was left unfinished, by a generator perhaps", program.position)
    for array, position in state.reloaded.items():
        if array in program.written:
            reason = f"this uses a tile of {array.name} that Python has kept from inside a run-time loop or branch"
            raise CompileError(f"{reason}, though the kernel writes to {array.name}; load it again here", position)
    for name, position, held, items in state.fixed_lists:
        if len(held) != len(items) or not all(map(operator.is_, held, items)):
            reason = (
                f"this run-time loop or branch carries the list `{name}` as a copy, and something else holds it too"
            )
            raise CompileError(f"{reason}, so it must not be changed in place; use a tuple", position)


def trace_with_reads(
    outline: Outline, examples: Sequence[Example], constants: Mapping[str, Any]
) -> tuple[Program, Reads]:
    """The reads are taken afterwards, so that what the kernel itself changes, such as a memo, is no change."""
    token = called.set(functions := set[Any]())
    try:
        return trace(outline, examples, constants), reads_of([*functions, *constants.values()])
    finally:
        called.reset(token)
