"""A step of `find_rows`: does the work on an element before it is repeated, and not on each of its copies.

`windows.py` turns a gather whose elements repeat into a `broadcast` of a vector, or into `stripes` of a few. What the
kernel then does to that tile alone, such as decoding a scale, is done to the vectors. The results are the same.

    s = stripes a, b times=32           =>      t = stripes (exp2 a), (exp2 b) times=32
    t = exp2 s

Packed weights also come with a shift that repeats, such as `(k + arange) % 8 * 4`. That loses a `k` which makes no
difference to it, so it is seen to be the same in every step.
"""

from collections.abc import Iterable

import numpy as np

from raddle.analysis.integers import factor
from raddle.analysis.values import literal_of
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import rebuild
from raddle.ir.ops import KINDS
from raddle.ir.types import int32


def work_before_repeating(body: Block, tiles: Iterable[Value]) -> None:
    """Moves the ops that use those of the tiles that repeat others, as far as they go. It leaves dead ops behind."""
    repeating = {tile for tile in tiles if tile.kind in ("broadcast", "stripes")}
    _move_in(body, repeating)


def _move_in(block: Block, repeating: set[Value]) -> None:
    """Does that in a block, in program order, and adds each result that now repeats others to `repeating`."""
    old, block.ops = block.ops, []
    for op in old:
        for inner in op.blocks:
            _move_in(inner, repeating)
        build = Builder(block.ops, op.position, op.role)
        if not repeating.isdisjoint(op.args):
            if KINDS[op.kind].elementwise or op.kind == "convert":
                is_moved = _work_first(op, build, repeating)
            else:
                is_moved = _view_first(op, build)
            if is_moved:
                repeating.add(op.result)
        block.ops.append(op)


def _work_first(op: Op, build: Builder, repeating: set[Value]) -> bool:
    """Has an elementwise op take what its operands repeat. Returns whether its own result now only repeats a tile."""
    op.args = [arg.source.args[0] if arg in repeating and arg.kind == "broadcast" else arg for arg in op.args]

    def applied_to(args: list[Value]) -> Value:
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
        return build.value(op.kind, args, op.result.dtype, shape, **op.attrs)

    striped = [arg for arg in op.args if arg in repeating and arg.kind == "stripes"]
    has_moved = False
    if striped:
        repeat, count = striped[0].source.attrs["repeat"], len(striped[0].source.args)
        others = [arg for arg in op.args if arg not in striped]
        are_alike = all(tile.source.attrs["repeat"] == repeat and tile.shape == op.result.shape for tile in striped)
        if are_alike and all(not arg.shape or arg.shape[repeat.axis] == 1 for arg in others):
            each = [[arg.source.args[at] if arg in striped else arg for arg in op.args] for at in range(count)]
            op.kind, op.args, op.attrs = "stripes", [applied_to(args) for args in each], {"repeat": repeat}
            has_moved = True
    elif np.broadcast_shapes(*(arg.shape for arg in op.args)) != op.result.shape:
        op.kind, op.args, op.attrs = "broadcast", [applied_to(op.args)], {}
        has_moved = True
    return has_moved


def _view_first(op: Op, build: Builder) -> bool:
    """Turns a view of a tile that repeats others into a repeat of their views. Returns whether it could."""
    source = op.args[0].source if op.kind in ("reshape", "transpose") else None
    if source is None or not op.result.shape:
        return False
    if not source.args[0].shape:
        op.kind, op.args = "broadcast", source.args[:]
        return True
    if op.kind == "reshape" or len(op.result.shape) != 2:
        return False
    op.kind, op.args = source.kind, [build.transpose(arg) for arg in source.args]
    if repeat := source.attrs.get("repeat"):
        op.attrs = {"repeat": repeat._replace(axis=1 - repeat.axis)}
    return True


def drop_whole_periods(body: Block) -> None:
    """Takes out of each tile's `% 8` or `& 7`, or the like, a scalar term that is a multiple of that period."""
    for op, build in rebuild(body):
        if op.kind in ("mod", "and") and op.result.dtype == int32 and op.args[0].shape == op.result.shape:
            number = literal_of(op.args[1])
            if number is not None and number > 0 and (op.kind == "and" or int(number).bit_count() == 1):
                period = int(number) if op.kind == "mod" else 1 << int(number).bit_length()
                op.args[0] = _without_multiple(build, op.args[0], period)
        build.ops.append(op)


def _without_multiple(build: Builder, tile: Value, period: int) -> Value:
    """The tile less a multiple of the period, if one was added to it. Otherwise it is the tile itself."""
    if tile.kind == "reshape" and tile.shape:
        inner = _without_multiple(build, tile.source.args[0], period)
        return tile if inner is tile.source.args[0] else build.reshape(inner, tile.shape)
    if tile.kind == "add" and tile.shape:
        for term, other in tile.source.args, reversed(tile.source.args):
            if not term.shape and factor(term) % period == 0:
                return other
    return tile
