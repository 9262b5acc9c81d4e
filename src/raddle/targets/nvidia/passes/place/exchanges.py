"""The steps of `place` for ops that need elements which other threads hold."""

from dataclasses import replace

from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import rebuild
from raddle.ir.layouts import AxisLayout
from raddle.ir.ops import REDUCTIONS
from raddle.ir.types import FLOATS, HALVES, QUARTERS
from raddle.targets.matrix import MatrixInstruction
from raddle.targets.nvidia.passes.place.stashes import is_shared, stash


def with_axis(like: Value, axis: int, extent: int, layout: AxisLayout) -> Value:
    """Returns a new tile like this one, but for the extent and the layout of one axis."""
    shape = (*like.shape[:axis], extent, *like.shape[axis + 1 :])
    return Value(like.dtype, shape, like.name, like.registers.with_axis(like.shape, axis, layout))


def _along_own_axis(op: Op) -> AxisLayout:
    """Returns the layout of the axis along which a reduction or a running sum works."""
    (tile,) = op.args
    return tile.registers.along(tile.shape, op.attrs["axis"])


def reduce_across_warps(body: Block) -> None:
    """Splits in two each reduction along an axis that warps share.

    Each warp reduces its part. The parts meet in shared memory, and every thread reads them all and reduces those.
    A reduction that leaves each thread its part stays as it is.
    """
    for op, build in rebuild(body):
        if op.kind in REDUCTIONS and _along_own_axis(op).warps > 1 and op.result.shape[op.attrs["axis"]] == 1:
            (tile,), axis, dealt = op.args, op.attrs["axis"], _along_own_axis(op)
            one_per_warp = with_axis(tile, axis, dealt.warps, AxisLayout.of(*dealt.digits_at("warp")))
            all_in_each_thread = with_axis(tile, axis, dealt.warps, AxisLayout())
            build.op(op.kind, [tile], [one_per_warp], axis=axis)
            build.op("read", [stash(build, one_per_warp)], [all_in_each_thread])
            op.args = [all_in_each_thread]
        build.ops.append(op)


def scan_within_warps(body: Block) -> None:
    """If warps share the axis of a running sum, has each take the whole of that axis, by way of shared memory."""
    for op, build in rebuild(body):
        if op.kind == "cumsum" and _along_own_axis(op).warps > 1:
            (tile,), axis = op.args, op.attrs["axis"]
            if tile.shape[axis] > 1:
                whole = Value(tile.dtype, tile.shape, tile.name, tile.registers.within_a_warp(tile.shape, axis))
                build.op("read", [stash(build, tile)], [whole])
                sums = build.op("cumsum", [whole], [whole.like()], axis=axis).result
                op.kind, op.args, op.attrs = "read", [stash(build, sums)], {}
        build.ops.append(op)


def make_operands(body: Block, matrix: MatrixInstruction) -> None:
    """Gives each left operand in registers the layout that wgmma wants. 16-bit ones have theirs already."""
    for op, build in rebuild(body):
        if op.kind == "dot" and op.args[0].dtype not in HALVES and not is_shared(op.args[op.left]):
            op.args[op.left] = _as_operand(build, op.args[op.left], matrix)
        build.ops.append(op)


def _as_operand(build: Builder, tile: Value, matrix: MatrixInstruction) -> Value:
    """Adds a `make_operand`, and returns its result. It rounds floats by itself, so it can replace their conversion."""
    layout = matrix.left_layout(tile.dtype, tile.registers.outermost.warps)
    operand = Value(tile.dtype, tile.shape, tile.name, replace(layout, order=tile.registers.order))
    if tile.dtype in QUARTERS and tile.kind == "convert" and tile.source.args[0].dtype in FLOATS:
        tile = tile.source.args[0]
    return build.op("make_operand", [tile], [operand]).result
