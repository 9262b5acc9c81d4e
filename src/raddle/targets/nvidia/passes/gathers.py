"""Turns a gather of whole rows into a load, so that it is fetched ahead as any other operand is.

It assumes only that `expand` has run.
It guarantees that each load with `Rows` is one that `ASYNC_COPIES` can do, and that the user hears of each operand that
has to stay a gather.

A gather is one of rows if, along one of its axes, only the index of the array's contiguous axis changes, and that by 1.
Failing that, it is enough if this holds in each chunk of 16 bytes, as in a convolution with one loop for its taps.
The ops that make the rows' indices go into the load's window, as its `Rows`. The load then takes only scalars, so the
passes that follow need not tell it from any other. `row_indices.py` takes those ops out again.

    t = load tokens[128] i              a = load 128 rows of x[., 64] i, 0, k
    c = add k, arange           =>      with i
    a = gather t[:, None], c                yield load tokens[128] i

A `where` that makes zeros of whole rows, or of the columns from some index on, becomes a part of the load. An operand
whose rows are aligned, and which TMA cannot address all the same, is loaded as rows too. Before all that,
`offsets.py` takes indices out of what loops carry, and `windows.py` makes ordinary loads of the gathers that only
repeat the elements of a window.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from raddle.analysis.fields import Integers
from raddle.analysis.flow import matrix_operands, operand_chains
from raddle.analysis.nesting import in_loops
from raddle.analysis.runs import pattern_of, repeats
from raddle.analysis.values import is_matrix, literal_of
from raddle.ir.arrays import Array, Rows, Window
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import clone, rebuild, remove_dead, substitute, users
from raddle.ir.facts import Fact
from raddle.ir.types import int32
from raddle.passes.manager import compiler_pass
from raddle.passes.prepare.addresses import carry_addresses
from raddle.passes.prepare.redundancy import remove_redundant
from raddle.passes.roles.parts import WORTH_STREAMING
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.copying import CHUNK_BYTES, chunk_obstacle, copy_engine_obstacle
from raddle.targets.nvidia.passes.lines import Chunks, Line, Lines, NoLine, Unreachable
from raddle.targets.nvidia.passes.offsets import carry_offsets
from raddle.targets.nvidia.passes.tables import WIDEST_CODE
from raddle.targets.nvidia.passes.windows import load_windows, name_chunks, show_alignment
from raddle.targets.target import Target

_OUTSIDE = -1  # an index that is in no array
_LARGEST_KEPT = 128 * 128  # elements of an operand that a role keeps in its registers throughout a loop


@compiler_pass(needs=[Fact.EXPANDED], before=[Fact.SIMPLE], gives=[Fact.ROWS_FOUND], decides=["gather"])
def find_rows(program: Program, schedule: Schedule, target: Target) -> None:
    """Makes a load of each gather of rows that is worth fetching ahead, unless the schedule forbids that."""
    if schedule.gather is False:
        return
    has_changed = bool(matrix_operands(program)) and show_alignment(program)
    if program.find("gather"):
        has_changed |= carry_offsets(program.body)
        has_changed |= load_windows(program, _among_products(program))
    if _worth_fetching(program) or _beyond_copy_engine(program):
        # Rows that are gathered twice are then fetched once, and indices that a loop loads early are found.
        remove_redundant(program)
        carry_addresses(program)
        _replace_with_rows(program)
        has_changed = True
    schedule.gather = has_changed or any(op.attrs["window"].is_joined for op in program.find("load"))


def _replace_with_rows(program: Program) -> None:
    """Replaces the gathers and the loads that are to be fetched as rows, with the masks that can be a part of that."""
    gathers, loads = _worth_fetching(program), _beyond_copy_engine(program)
    uses, written = users(program.body), program.written
    masks = {mask: op for op in gathers if (mask := _sole_mask(op.result, uses))}
    loaded: dict[Value, Value] = {}
    for op, build in rebuild(program.body):
        build.ops.append(op)
        try:
            if op in loads:
                loaded[op.result] = _window_as_rows(build, op, program)
            elif op in gathers:
                loaded[op.result] = _gather_as_rows(build, op, program, written)
            elif op in masks and masks[op].result in loaded:
                loaded[op.result] = _gather_as_rows(build, masks[op], program, written, kept=op.args[0])
        except _NoRows as obstacle:
            if gathers.get(op):
                program.slow_paths.append(f"{op.position}: an operand is fetched by ordinary loads: {obstacle}")
    substitute(program.body, loaded)
    remove_dead(program.body)


# Which tiles are to be fetched.


def _among_products(program: Program) -> set[Op]:
    """The ops that run about as often as the products: those in loops, or all if no loop has a product."""
    looped = set(in_loops(program.body))
    if any(op.kind == "dot" for op in looped):
        return looped
    return set(program.body.walk()) if matrix_operands(program) else set()


def _worth_fetching(program: Program) -> dict[Op, bool]:
    """The gathers of matrices that products would wait for, each with whether it is an operand or becomes one.

    Among the products, those are their operands, and other large tiles that do not repeat their elements. An operand
    that is gathered once for a whole loop of products is better off in registers, unless it is very large.
    """
    written = program.written
    gathers = [op for op in program.find("gather") if is_matrix(op.result) and op.attrs["array"] not in written]
    gathers = [op for op in gathers if not _looks_up_codes(op)]
    operands = matrix_operands(program) if gathers else set()
    if not operands:
        return {}
    become_operands = operands | operand_chains(program.body)
    uses = users(program.body)
    among_products = _among_products(program)

    wanted = {}
    for op in gathers:
        mask = _sole_mask(op.result, uses)
        is_operand = (mask or op).result in operands
        distinct = op.result.size // (repeats(op, -1) * repeats(op, -2))
        if op in among_products:
            is_wanted = is_operand or distinct >= WORTH_STREAMING
        else:
            is_wanted = is_operand and op.result.size > _LARGEST_KEPT
        if is_wanted:
            wanted[op] = op.result in become_operands
    return wanted


def _looks_up_codes(gather: Op) -> bool:
    """Whether it has one index, of a few bits that come from data. `tables.py` then makes it a shuffle."""
    index, *others = gather.args
    bounds = None if others else Integers().bounds(index)
    return bounds is not None and bounds.low >= 0 and bounds.high < 1 << WIDEST_CODE


def _sole_mask(tile: Value, uses: Mapping[Value, list[Op]]) -> Op | None:
    """The op that replaces some of the tile's elements with 0, if nothing else uses the tile."""
    if len(uses[tile]) != 1:
        return None
    (user,) = uses[tile]
    if user.kind != "where" or user.args[1] is not tile or user.result.shape != tile.shape:
        return None
    filling = literal_of(user.args[2])
    return user if filling is not None and not any(filling.tobytes()) else None  # -0.0 would not do


def _beyond_copy_engine(program: Program) -> set[Op]:
    """The loads of operands, from aligned arrays that are only read, that TMA cannot do. Joined ones stay so."""
    written = program.written
    loads = [tile.source for tile in matrix_operands(program) if tile.kind == "load"]
    loads = [op for op in loads if not op.attrs["window"].is_joined]
    read_only = [op for op in loads if op.attrs["window"].array not in written]
    aligned = [op for op in read_only if not chunk_obstacle(op.attrs["window"].array)]
    return {op for op in aligned if copy_engine_obstacle(op, program)}


# Making the loads.


class _NoRows(Exception):
    """Says why a tile cannot be fetched as rows."""


def _contiguous_axis(array: Array) -> int:
    """The array's axis along which rows can be fetched."""
    if obstacle := chunk_obstacle(array):
        raise _NoRows(obstacle)
    inner = array.storage().inner
    assert inner is not None
    return inner


def _window_as_rows(build: Builder, load: Op, program: Program) -> Value:
    """Builds a load of rows that gives the same tile as this ordinary load, and returns that tile."""
    window = load.attrs["window"]
    inner = _contiguous_axis(window.array)
    if inner not in window.axes:
        raise _NoRows(f"no axis of the tile is contiguous in {window.array.name}")
    row_axis = 1 - window.axes.index(inner)
    lines = Lines(load.result, row_axis, set(), load.position)
    indices = list(window.starts(load))
    numbers = lines.build.value("arange", [], int32, (lines.count,))
    indices[window.axes[row_axis]] = lines.build("add", numbers, indices[window.axes[row_axis]])
    _check_alignment(indices[inner], window.array, program)
    return _load_rows(build, load.result, window.array, lines, indices, window.stops(load))


def _gather_as_rows(
    build: Builder, gather: Op, program: Program, written: set[Array], kept: Value | None = None
) -> Value:
    """Builds a load of rows that gives the same tile as the gather, but 0 where `kept` is false. Returns that tile."""
    array = gather.attrs["array"]
    inner = _contiguous_axis(array)
    for attempt, row_axis in itertools.product((_in_whole_rows, _in_chunks), (0, 1)):
        try:
            lines, indices, stops = attempt(gather, row_axis, program, written, kept)
        except Unreachable:
            reason = "its indices must come from scalars, `rd.arange` and arrays that are only read, by arithmetic"
            raise _NoRows(reason) from None
        except NoLine:
            continue
        return _load_rows(build, gather.result, array, lines, indices, stops)
    chunks = f"{CHUNK_BYTES} aligned bytes at a time"
    raise _NoRows(f"its indices are not known to name {chunks} along axis {inner} of {array.name}")


class _Found(NamedTuple):
    """Where a tile's rows, or their chunks, start."""

    lines: Lines  # with the ops that say so
    indices: list[Value]  # along each of the array's axes
    stops: dict[int, Value]


def _in_whole_rows(gather: Op, row_axis: int, program: Program, written: set[Array], kept: Value | None) -> _Found:
    """Finds the gather's rows, which are numbered along this axis of its tile, if each lies in one piece."""
    array = gather.attrs["array"]
    inner = _contiguous_axis(array)
    lines = Lines(gather.result, row_axis, written, gather.position)
    found = [lines.of(index) for index in gather.args]
    if [line.slope for line in found] != [int(axis == inner) for axis in range(len(found))]:
        raise NoLine
    indices = [line.first for line in found]
    _check_alignment(indices[inner], array, program)
    return _Found(lines, indices, {} if kept is None else _fold_mask(lines, kept, indices, inner))


def _in_chunks(gather: Op, row_axis: int, program: Program, written: set[Array], kept: Value | None) -> _Found:
    """Finds the chunks of the gather's rows, if each lies in one piece and is kept or not as a whole."""
    array = gather.attrs["array"]
    inner = _contiguous_axis(array)
    chunk, length = CHUNK_BYTES // array.dtype.itemsize, gather.result.shape[1 - row_axis]
    if length % chunk != 0 or length == chunk:
        raise NoLine
    if not name_chunks(gather.args if kept is None else [*gather.args, kept], array, -1 - row_axis, program):
        raise NoLine
    lines = Chunks(gather.result, row_axis, written, gather.position, chunk)
    indices = [lines.of(index).first for index in gather.args]
    if kept is not None:
        indices[inner] = lines.build("where", lines.of(kept).first, indices[inner], _OUTSIDE * chunk)
    return _Found(lines, indices, {})


def _check_alignment(first: Value, array: Array, program: Program) -> None:
    """Raises `_NoRows` unless each row starts with a whole chunk, given its first index along the contiguous axis."""
    pattern = pattern_of(first, -1, 1, program.arrays)
    if pattern is None or not pattern.is_aligned(CHUNK_BYTES // array.dtype.itemsize):
        inner = _contiguous_axis(array)
        raise _NoRows(f"a row may start off a {CHUNK_BYTES}-byte boundary along axis {inner} of {array.name}")


def _fold_mask(lines: Lines, kept: Value, indices: list[Value], inner: int) -> dict[int, Value]:
    """Moves the indices of the rows that are not kept outside the array, and returns any stop for the columns."""
    outer = [axis for axis in range(len(indices)) if axis != inner]
    columns = Line(indices[inner], slope=1)
    stops: dict[int, Value] = {}
    conditions = [kept]
    while conditions:
        condition = conditions.pop()
        while _only_broadcasts(condition):
            condition = condition.source.args[0]
        if condition.kind == "and":
            conditions += condition.source.args
        elif (stop := _bound_of(lines, condition, columns)) is not None:
            stops[inner] = lines.build("minimum", stops[inner], stop) if stops else stop
        elif outer:
            indices[outer[0]] = lines.build("where", lines.of(condition).first, indices[outer[0]], _OUTSIDE)
        else:
            raise NoLine
    return stops


def _only_broadcasts(view: Value) -> bool:
    """Whether the tile is another one, with axes added or stretched as broadcasting would."""
    if view.kind == "reshape":
        return bool(view.shape) and view.shape[1:] == view.source.args[0].shape
    return view.kind == "broadcast"


def _bound_of(lines: Lines, condition: Value, columns: Line) -> Value | None:
    """The scalar that the condition says these columns are less than, or None if it says anything else."""
    if condition.kind != "lt" or not condition.shape:
        return None
    left, right = [lines.of(arg) for arg in condition.source.args]
    is_same = left.slope == columns.slope and left.first.identity == columns.first.identity
    return right.first if is_same and not right.slope and not right.first.shape else None


def _load_rows(
    build: Builder, like: Value, array: Array, lines: Lines, indices: list[Value], stops: dict[int, Value]
) -> Value:
    """Builds the load of the rows that start at these indices, and returns its tile in the shape of `like`."""
    inner = _contiguous_axis(array)
    array.storage("ends_aligned", "is_near")  # the text of the copy depends on these, and so the plan must
    build.ops += [op for op in lines.ops if not op.result.shape]
    rows, inputs = _closed_over(lines, indices)
    starts = [literal(0) if index.shape else index for index in indices]
    extents = tuple(like.size // lines.count if axis == inner else None for axis in range(len(indices)))
    window = Window(array, extents, tuple(stops), rows)
    loaded = build.value("load", [*inputs, *starts, *stops.values()], like.dtype, window.shape, window=window)
    loaded.name = like.name
    return loaded if lines.row_axis == 0 else build.transpose(loaded)


def _closed_over(lines: Lines, indices: list[Value]) -> tuple[Rows, list[Value]]:
    """`Rows` that make the tiles among the indices by the ops of these lines, and the scalars that they take."""
    axes = tuple(axis for axis, index in enumerate(indices) if index.shape)
    needed = Block(ops=[op for op in lines.ops if op.result.shape], yields=[indices[axis] for axis in axes])
    remove_dead(needed)
    used = dict.fromkeys(arg for op in needed.ops for arg in op.args)
    inputs = [value for value in used if not value.shape and value.literal is None]
    renamed = {value: Value(value.dtype, name=value.name) for value in inputs}
    block = Block(list(renamed.values()))
    block.ops = clone(needed.ops, renamed)
    block.yields = [renamed[vector] for vector in needed.yields]
    return Rows(lines.count, axes, block, lines.chunk), inputs
