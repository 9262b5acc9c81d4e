"""A step of `simplify`: a loop or branch that hands on a loaded tile hands on its indices instead.

The load then follows, so each tile is loaded in the block that uses it. That holds only for an array that the kernel
does not write, and only if every source of the tile is a load of the same window.

    t = if c                            k = if c
      yield load x[i]           =>        yield i
    else                                else
      yield load x[j]                     yield j
                                        t = load x[k]
"""

from typing import NamedTuple

from raddle.ir.arrays import Array
from raddle.ir.carrying import add_carried, carried
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import remove_dead, substitute
from raddle.ir.types import int32


class _CarriedLoad(NamedTuple):
    """A tile that a loop or branch carries, and that comes only from loads."""

    block: Block  # that holds the loop or branch
    carrier: Op
    same: list[Value]  # the values that stand for the tile
    loads: list[Op]  # its two sources


def carry_addresses(program: Program) -> None:
    """Rewrites one carried tile at a time, since the load that follows one may be the source of another."""
    written = program.written
    while found := _find_carried_load(program.body, written):
        _load_later(program.body, found)
        remove_dead(program.body)


def _find_carried_load(body: Block, written: set[Array]) -> _CarriedLoad | None:
    """The first carried tile that could be loaded where it is used, from the innermost block outwards."""
    for block in body.blocks():
        for op in block.ops:
            for same, sources in carried(op):
                if same[0].shape and _load_one_unwritten_window(sources, written):
                    return _CarriedLoad(block, op, same, [source.source for source in sources])
    return None


def _load_one_unwritten_window(tiles: list[Value], written: set[Array]) -> bool:
    """Whether the tiles are loads that differ only in their indices, from an array that is not among these."""
    if any(tile.kind != "load" for tile in tiles):
        return False
    first, *others = [tile.source.attrs["window"] for tile in tiles]
    return first.array not in written and all(window == first for window in others)


def _load_later(body: Block, found: _CarriedLoad) -> None:
    """Carries the tile's indices too, and replaces each value that stands for the tile with a load at those."""
    block, carrier, same, (first, second) = found
    # For each index, the values that stand for it, in the order of `same`.
    carried_indices = [add_carried(carrier, Value(int32), list(pair)) for pair in zip(first.args, second.args)]
    for number, tile in enumerate(same):
        indices = [index[number] for index in carried_indices]
        load = Op("load", indices, [tile.like()], second.position, second.attrs.copy())
        if tile in carrier.results:
            block.ops.insert(block.ops.index(carrier) + 1, load)
        else:
            carrier.body.ops.insert(0, load)
        substitute(body, {tile: load.result})
