"""Makes one load of windows that are joined along their rows, so that they are fetched ahead into one slot.

It takes any traced program. It guarantees the same results, and that the user hears of each such join of an operand
that has to stay as it is.

The tracer writes `rd.concatenate` as a `take` that puts each tile at its rows, and a `where` that chooses between
those. The load that replaces them has a *segment* for each tile. It takes only scalars, so most passes that follow
need not tell it from any other load. That is how a tile of keys comes from several pages of a cache.

    a = load x[., 64, 128] p, 0, 0
    b = load x[., 64, 128] q, 0, 0                  =>      k = load 2 segments of x[., 64, 128] p, 0, 0, q, 0, 0
    k = where row < 64, (take a), (take b)
"""

from typing import NamedTuple

import numpy as np

from raddle.analysis.flow import matrix_operands, operand_chains
from raddle.analysis.values import constant_tile, is_matrix
from raddle.ir.arrays import Window
from raddle.ir.build import Builder
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import rebuild, remove_dead, substitute
from raddle.ir.facts import Fact
from raddle.ir.offsets import ANY
from raddle.ir.takes import along
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.copying import BAND_ROWS
from raddle.targets.target import Target


class _Stack(NamedTuple):
    """Says that these rows of a matrix are the tiles of these loads, one below another."""

    rows: range
    loads: list[Op]


@compiler_pass(before=[Fact.EXPANDED], gives=[])
def find_joins(program: Program, schedule: Schedule, target: Target) -> None:
    """Makes a load of each such join that is an operand of a product or becomes one, unless the schedule forbids it."""
    joins = _joins(program)
    if schedule.gather is False or not joins:
        return
    remove_dead(program.body)  # so that only the products that count are seen
    operands = matrix_operands(program)
    wanted = operands | operand_chains(program.body) if operands else set()
    loaded: dict[Value, Value] = {}
    for op, build in rebuild(program.body):
        build.ops.append(op)
        if op not in joins or op.result not in wanted:
            continue
        if obstacle := _obstacle(joins[op]):
            program.slow_paths.append(f"{op.position}: an operand is joined in registers: {obstacle}")
        else:
            loaded[op.result] = _load_together(build, joins[op], op.result)
    substitute(program.body, loaded)
    remove_dead(program.body)


def _joins(program: Program) -> dict[Op, list[Op]]:
    """The ops whose results are nothing but several loads from one array that is only read, each with those loads."""
    written = program.written
    stacks: dict[Value, _Stack] = {}
    joins = {}
    for op in program.find("load", "take", "where"):
        if not is_matrix(op.result) or (stack := _stack_of(op, stacks)) is None:
            continue
        stacks[op.result] = stack
        array, *others = {load.attrs["window"].array for load in stack.loads}
        is_whole = len(stack.rows) == op.result.shape[0]
        if op.kind == "where" and is_whole and not others and array not in written:
            joins[op] = stack.loads
    return joins


def _stack_of(op: Op, stacks: dict[Value, _Stack]) -> _Stack | None:
    """The loads that the op's matrix is known to hold, given the same of earlier matrices."""
    if op.kind == "load":
        return _Stack(range(op.result.shape[0]), [op])
    if op.kind == "take":
        return _moved_down(op, stacks[op.args[0]]) if op.args[0] in stacks else None
    _, upper, lower = op.args
    return _one_below_another(op, stacks[upper], stacks[lower]) if upper in stacks and lower in stacks else None


def _moved_down(take: Op, stack: _Stack) -> _Stack | None:
    """Where the stack lies in the result, if it fills the operand and the take only adds rows around it."""
    (tile,), offsets, height = take.args, take.attrs["offsets"], take.result.shape[0]
    top = next((row for row, offset in enumerate(offsets[0]) if offset != ANY), 0)
    rows = range(top, top + tile.shape[0])
    if len(stack.rows) != len(rows):
        return None
    only_adds_rows = offsets == along(tile.shape, 0, [ANY] * top + list(stack.rows) + [ANY] * (height - rows.stop))
    return _Stack(rows, stack.loads) if only_adds_rows else None


def _one_below_another(where: Op, upper: _Stack, lower: _Stack) -> _Stack | None:
    """The two stacks as one, if they meet at a row, and the `where` changes from one to the other just there."""
    if upper.rows.stop != lower.rows.start:
        return None
    chooses_upper = constant_tile(where.args[0])
    is_above = np.arange(where.result.shape[0])[:, None] < lower.rows.start
    if chooses_upper is None or not np.array_equal(chooses_upper, is_above):
        return None
    return _Stack(range(upper.rows.start, lower.rows.stop), upper.loads + lower.loads)


def _obstacle(loads: list[Op]) -> str | None:
    """Why these loads cannot be the segments of one, or None if they can."""
    first, *others = [load.attrs["window"] for load in loads]
    if any(window.extents != first.extents for window in others):
        return "the windows differ in their rows or their axes"
    if first.shape[0] % BAND_ROWS != 0:  # each must start where the swizzle does
        return f"each window has {first.shape[0]} rows, which is no multiple of {BAND_ROWS}"
    if first.array.storage().inner == first.axes[0]:
        return f"the windows are joined along the contiguous axis of {first.array.name}"
    return None


def _load_together(build: Builder, loads: list[Op], like: Value) -> Value:
    """Builds the load that has these for its segments. One that lacks another's `stop` stops at the array's end."""
    first = loads[0].attrs["window"]
    clipped = tuple(sorted({axis for load in loads for axis in load.attrs["window"].clipped}))
    indices = []
    for load in loads:
        window = load.attrs["window"]
        stops = window.stops(load)
        indices += [*window.starts(load), *(stops.get(axis, window.array.sizes[axis]) for axis in clipped)]
    joined = Window(first.array, first.extents, clipped, segments=len(loads))
    tile = build.value("load", indices, like.dtype, like.shape, window=joined)
    tile.name = like.name
    return tile
