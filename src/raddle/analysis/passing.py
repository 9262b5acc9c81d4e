"""Finds the large tiles that only pass through registers, on their way from memory into the scratchpad.

Each element of such a tile is made from the same element of others. So none of them need ever exist as a whole.

    x = read a;  y = mul x, scale;  z = convert y;  stash z         x, y and z only pass through
"""

import math
from collections.abc import Iterator, Mapping

from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import users
from raddle.ir.layouts import Registers
from raddle.ir.ops import KINDS

LARGE = 128  # elements of a tile in one thread, beyond which even its 16-bit form takes much of the registers


def passing_through(body: Block) -> Iterator[tuple[Op, list[Op]]]:
    """Each `stash` or `write` of such a tile, with the ops that make the tile and serve nothing else, in order."""
    uses = None
    for block in body.blocks():
        for op in _moves_to_scratchpad(block):
            if _is_large(op.args[-1]):
                uses = uses or users(body)
                if makers := _makers(op, block, uses):
                    yield op, makers


def _moves_to_scratchpad(block: Block) -> Iterator[Op]:
    """The block's stashes, and the writes of its transfers."""
    for op in block.ops:
        if op.kind == "stash":
            yield op
        elif op.kind == "transfer":
            yield from (inner for inner in op.body.ops if inner.kind == "write")


def _is_large(tile: Value) -> bool:
    """Whether it is a matrix of which each thread has a great many elements."""
    is_matrix = len(tile.shape) == 2 and min(tile.shape) > 1
    return is_matrix and isinstance(tile.place, Registers) and math.prod(tile.place.counts(tile.shape)) > LARGE


def _makers(move: Op, block: Block, uses: Mapping[Value, list[Op]]) -> list[Op]:
    """The block's ops that make the moved tile and others of its shape, or none if one of those must exist whole."""
    whole = move.args[-1]
    makers: set[Op] = set()
    work = [whole]
    while work:
        op = work.pop().op
        if op in makers:
            continue
        if op is None or op not in block.ops or not _works_in_slices(op):
            return []
        makers.add(op)
        work += [arg for arg in op.args if arg.shape == whole.shape and not arg.in_scratchpad]
    if any(user is not move and user not in makers for op in makers for user in uses[op.result]):
        return []
    return [op for op in block.ops if op in makers]


def _works_in_slices(op: Op) -> bool:
    """Whether the op can make any slice of its result, from the same slice of its operands or its array."""
    if op.kind == "load":
        return op.attrs["window"].is_one_box and "ordered" not in op.attrs
    if op.kind == "read":
        return op.attrs.keys().isdisjoint(("repeat", "offsets"))
    return KINDS[op.kind].elementwise or op.kind in ("convert", "unpack", "broadcast")
