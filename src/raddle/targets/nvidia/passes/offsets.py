"""A step of `find_rows`: a loop that only moves a tile of indices along carries the distance instead.

What the tile holds is then known in each step.

for (c = arange):                   for (moved = 0):
    a = gather x, t, c      =>          a = gather x, t, (add arange, moved)
    yield add c, 64                     yield add moved, 64
"""

from raddle.analysis.flow import ancestors
from raddle.ir.build import Builder
from raddle.ir.carrying import add_carried, carried
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.edit import remove_dead, substitute
from raddle.ir.types import int32

_Move = tuple[str, Value]  # "add" or "sub", and a scalar


def carry_offsets(body: Block) -> bool:
    """Rewrites the tiles that lead to gathers, the innermost loops' first, and says whether there were any."""
    indices = ancestors(body, (index for op in body.walk() if op.kind == "gather" for index in op.args))
    found = False
    for block in list(body.blocks()):
        for loop in [op for op in block.ops if op.kind == "for"]:
            for number in range(len(loop.results)):
                (result, param), (_, passed) = carried(loop)[number]
                moves = _moves_between(param, passed)
                if param.shape and param.dtype == int32 and moves and not indices.isdisjoint((result, param)):
                    _carry_distance(body, block, loop, number, moves)
                    found = True
    if found:
        remove_dead(body)
    return found


def _moves_between(start: Value, end: Value) -> list[_Move] | None:
    """The scalars that are added to or taken from one tile to give the other, or None if that is not all."""
    moves: list[_Move] = []
    while end is not start:
        if end.kind not in ("add", "sub"):
            return None
        tile, scalar = end.source.args
        if end.kind == "add" and not tile.shape:
            tile, scalar = scalar, tile
        if scalar.shape:
            return None
        moves.append((end.kind, scalar))
        end = tile
    return moves


def _carry_distance(body: Block, block: Block, loop: Op, number: int, moves: list[_Move]) -> None:
    """Has a loop of `block` carry how far this one of its tiles has moved, and makes the tile from that."""
    (result, param), (initial, _) = carried(loop)[number]
    in_all, so_far = add_carried(loop, Value(int32, name="moved"), [literal(0), literal(0)])
    at_end, following = Builder(loop.body.ops, loop.position), so_far
    for kind, scalar in moves:
        following = at_end(kind, following, scalar)
    loop.body.yields[-1] = following

    at_start, after = Builder([], loop.position), Builder([], loop.position)
    substitute(body, {param: at_start("add", initial, so_far), result: after("add", initial, in_all)})
    loop.body.ops[:0] = at_start.ops
    at = block.ops.index(loop) + 1
    block.ops[at:at] = after.ops
