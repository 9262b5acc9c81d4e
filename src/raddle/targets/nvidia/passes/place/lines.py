"""The steps of `place` that keep work along one axis of a tile within a warp, where lanes can shuffle elements.

That is for running sums, and for a *pick*, which is a slice of one row, one column or one element. Warps share an
accumulator's rows, and each has all its columns. So a tile that is summed down its rows gets the transposed layout.

    a = cumsum axis=0 g                 a = cumsum axis=0 g         (accumulator.T)
    last = slice axis=0 a       =>      last = pick axis=0 a        (accumulator.T)
"""

import math

from raddle.ir.core import Block, Op, Program
from raddle.ir.edit import rebuild
from raddle.targets.matrix import MatrixInstruction
from raddle.targets.nvidia.passes.place.families import Families
from raddle.targets.nvidia.passes.place.stashes import is_shared, stash

_MOST_PADDED = 64  # elements that a thread may get of a tile which leaves some warps without lines


def find_picks(body: Block) -> None:
    """Makes a `pick` of each slice that has an extent of 1 and is taken from a tile in registers."""
    for op in body.walk():
        if op.kind == "slice" and op.result.shape[op.attrs["axis"]] == 1 and not is_shared(op.args[0]):
            op.kind = "pick"


def face_running_sums(program: Program, families: Families, matrix: MatrixInstruction) -> None:
    """Has each running sum of a matrix run along an accumulator's columns, in a kernel that has products.

    Its tiles reach products through shared memory if those need them the other way round. That costs less than the sum
    would across warps, since they have only 16 bits by then.
    """
    if not program.find("dot"):
        return  # its tiles come straight from arrays, and their layout has to suit those
    for op in program.find("cumsum"):
        if _has_lines_for_a_warp(op, matrix):
            families.join_accumulators(op.role, op.result, transposed=op.attrs["axis"] == 0)


def _has_lines_for_a_warp(running_sum: Op, matrix: MatrixInstruction) -> bool:
    """Whether it sums along a matrix whose lines fill some warp's rows of an accumulator, and are not too long."""
    shape, axis, role = running_sum.result.shape, running_sum.attrs["axis"], running_sum.role
    if len(shape) != 2 or shape[axis] == 1:
        return False
    assert role is not None and matrix.rows_per_warp is not None
    lines, length = shape[1 - axis], shape[axis]
    layout = matrix.result_layout(role.warps)
    is_padded = layout.outermost.is_padded(lines)
    return lines >= matrix.rows_per_warp and (
        not is_padded or math.prod(layout.counts((lines, length))) <= _MOST_PADDED
    )


def pick_across_warps(body: Block) -> None:
    """Turns each pick along an axis that warps share into the read of a slice of shared memory."""
    for op, build in rebuild(body):
        if op.kind == "pick":
            (tile,), part = op.args, op.result
            if tile.registers.along(tile.shape, op.attrs["axis"]).warps > 1:
                shared = build.value("slice", [stash(build, tile)], part.dtype, part.shape, **op.attrs)
                op.kind, op.args, op.attrs = "read", [shared], {}
        build.ops.append(op)
