"""Runs a kernel on traced values to get its program."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from raddle.errors import CompileError, Position
from raddle.ir.core import Array, Program, Storage, Value
from raddle.ir.types import DType, Shape, int32
from raddle.ir.verify import verify
from raddle.language.arrays import ArrayArgument
from raddle.language.context import Trace, active
from raddle.language.positions import is_internal
from raddle.language.reads import Reads, reads_of
from raddle.language.rewrite import called, rewritten_kernel
from raddle.language.tiles import Tile
from raddle.language.variables import is_library, mapped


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
    function, code, state = outline.function, outline.function.__code__, Trace(captures)
    program = Program(function.__name__, Position(code.co_filename, code.co_firstlineno), [], {}, state.open[0])
    arguments: list[ArrayArgument | Tile | None] = []
    for index, (name, example) in enumerate(zip(outline.names, examples)):
        if example.dtype is None:
            arguments.append(None)
        elif example.shape is None:
            program.scalars[index] = Value(example.dtype, name=name)
            arguments.append(Tile(program.scalars[index]))
        elif example.same_as is not None:
            arguments.append(arguments[example.same_as])
        else:
            sizes = [Value(int32, name=f"{name}_size{axis}") for axis in range(len(example.shape))]
            state.sizes.update(zip(sizes, example.shape))
            program.arrays.append(Array(name, index, example.dtype, sizes, example.storage))
            arguments.append(ArrayArgument(program.arrays[-1]))
    given, token = iter(arguments), active.set(state)
    try:
        returned = rewritten_kernel(function)(*mapped(outline.nesting, lambda x: x and next(given)), **constants)
    except CompileError:
        raise
    except Exception as error:
        frames = [(x, line) for x, line in traceback.walk_tb(error.__traceback__) if not _in_library(x)]
        position = Position(frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else program.position
        raise CompileError(f"{type(error).__name__}: {error}", position) from error
    finally:
        active.reset(token)
    if returned is not None:
        raise CompileError("a kernel returns nothing; store its results into an array argument", program.position)
    if len(state.open) > 1:
        raise CompileError("a run-time loop or branch was left unfinished, by a generator perhaps", program.position)
    verify(program)
    return program


def trace_with_reads(
    outline: Outline, examples: Sequence[Example], constants: Mapping[str, Any]
) -> tuple[Program, Reads]:
    """The reads are taken afterwards, so that what the kernel itself changes, such as a memo, is no change."""
    token = called.set(functions := set[Any]())
    try:
        return trace(outline, examples, constants), reads_of([*functions, *constants.values()])
    finally:
        called.reset(token)
