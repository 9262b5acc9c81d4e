"""Finds the groups of tiles that can only be transposed together.

Tiles that meet in vector work must lie the same way in the registers, and so must a product and what it adds to. A
product's operands need not lie as its result does, since they can reach it through shared memory. So a group ends at
the operands. These two lines have three groups, of the state, of `scores` and of `out`:

    out = q @ state.astype(bf16) + scores.astype(bf16) @ v
    state = state * decay + k.T @ v

What is cheap to have both ways links no groups: a loaded tile, an index tile, and a vector that no product feeds.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from raddle.analysis.flow import dependents
from raddle.analysis.values import index_tiles, viewed
from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Value
from raddle.ir.ops import KINDS, VIEWS
from raddle.targets.nvidia.passes.place.families import transposes


@dataclass(eq=False)
class Group:
    """Tiles whose layouts are tied to each other."""

    tiles: dict[Value, bool] = field(default_factory=dict)  # whether each lies the other way from the first
    products: list[Op] = field(default_factory=list)  # those that make some of them, in program order

    @property
    def can_swap(self) -> bool:
        """Whether the group may be transposed. Blocks are inverted only as they lie in an accumulator."""
        return all(map(can_swap, self.products)) and all(tile.kind != "invert_blocks" for tile in self.tiles)


def can_swap(product: Op) -> bool:
    """Whether the matrix unit can compute the product's transpose. It cannot turn operands of 8 bits round."""
    return product.args[0].dtype.itemsize > 1


def find_groups(body: Block) -> list[Group]:
    """The groups of the block's computed tiles. Those with products come first, in program order."""
    products = [op for op in body.walk() if op.kind == "dot"]
    tied = _tied_tiles(body, products)
    neighbours: defaultdict[Value, list[tuple[Value, bool]]] = defaultdict(list)
    for op in body.walk():
        for first, second, opposite in _links(op):
            if first in tied and second in tied:
                neighbours[first].append((second, opposite))
                neighbours[second].append((first, opposite))

    groups = []
    seen: set[Value] = set()
    for first in [*(op.result for op in products), *tied]:
        if first in seen:
            continue
        tiles, work = {first: False}, [first]
        while work:
            tile = work.pop()
            for other, opposite in neighbours[tile]:
                if other not in tiles:
                    tiles[other] = tiles[tile] != opposite
                    work.append(other)
        seen.update(tiles)
        groups.append(Group(tiles, [op for op in products if op.result in tiles]))
    return groups


def _tied_tiles(body: Block, products: list[Op]) -> dict[Value, None]:
    """The tiles that are not cheap to have both ways, as the keys of a dict, in program order."""
    fed = dependents(body, [op.result for op in products])
    cheap = index_tiles(body)
    tied: dict[Value, None] = {}
    for op in body.walk():
        for tile in op.defined():
            is_matrix = tile.size > max(tile.shape, default=1)
            if tile.size > 1 and tile not in cheap and (is_matrix or tile in fed) and not _is_loaded(tile):
                tied[tile] = None
    return tied


def _is_loaded(tile: Value) -> bool:
    """Whether it comes from an array or a slice, with at most a change of shape or a widening to float32."""
    while tile.kind in VIEWS or (tile.kind == "convert" and tile.dtype.itemsize == 4):
        tile = tile.source.args[0]
    return tile.kind == "slice" or viewed(tile).kind == "load"


def _links(op: Op) -> Iterator[tuple[Value, Value, bool]]:
    """The pairs of values that the op ties, each with whether they lie opposite ways."""
    if op.blocks:
        for (first, *others), sources in carried(op):
            for other in *others, *sources:
                yield first, other, False
    elif op.kind == "dot":
        for onto in op.args[2:]:
            yield op.result, onto, False
    elif KINDS[op.kind].meaning:
        for arg in op.args:
            yield op.result, arg, bool(arg.shape) and transposes(op)
