"""The step of `place` that finds which tiles in registers must have the same layout.

Tiles that meet in an op form a *family*. They all have one layout, or its transpose. A role's products are all in one
family, whose layout is the accumulator's. An op may ask for a tile one way round when its family has it the other way,
as `x + x.T` does. It then gets a copy by way of shared memory. Matrices are related first, so that where a vector is
wanted both ways, it is the vector that is copied.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Value
from raddle.ir.ops import KINDS
from raddle.ir.roles import Role
from raddle.ir.types import float32
from raddle.targets.nvidia.passes.place.stashes import by_way_of_shared_memory, is_shared, stash


class Relation(NamedTuple):
    """Says that a tile has the layout of `head`, or the transpose of that."""

    head: Value
    transposed: bool


class Families:
    """The families of a program's tiles, as a union-find forest. One tile of each family is its *head*."""

    def __init__(self) -> None:
        self._parents: dict[Value, Relation] = {}
        # For each role, a tile that is in no op and stands for an accumulator. It is always the head of its family.
        self._accumulators: defaultdict[Role | None, Value] = defaultdict(lambda: Value(float32, (2, 2)))

    def find(self, tile: Value) -> Relation:
        """Returns how the tile is related to the head of its family."""
        head, transposed = tile, False
        while head in self._parents:
            head, step = self._parents[head]
            transposed ^= step
        relation = Relation(head, transposed)
        if head is not tile:
            self._parents[tile] = relation
        return relation

    def has_products(self, head: Value) -> bool:
        """Whether this tile's family must have the accumulator's layout. The tile is its head."""
        return head in self._accumulators.values()

    def join_accumulators(self, role: Role | None, tile: Value, transposed: bool) -> None:
        """Gives the tile the layout of this role's accumulators, or its transpose, unless it has the other already."""
        self._join(self._accumulators[role], tile, transposed)

    def connect(self, body: Block) -> None:
        """Relates the tiles of each op, and adds copies of those that cannot be related."""
        self._join_matrices(body)
        self._connect_block(body)

    def _join_matrices(self, block: Block) -> None:
        """Relates the matrices of each op in the block, as far as that needs no copies."""
        for op in block.ops:
            if op.kind == "dot":
                self._join(self._accumulators[op.role], op.result, transposed=op.left == 1)
                pairs = [(tile, op.result) for tile in (*op.args[2:], op.args[op.left])]
            elif op.blocks:
                pairs = list(zip(op.args[2:], op.body.params[1:])) + list(zip(op.body.params[1:], op.results))
            elif KINDS[op.kind].meaning:
                if op.kind == "invert_blocks":  # it is made of small products
                    self._join(self._accumulators[op.role], op.result)
                pairs = [(arg, op.result) for arg in op.args]
            else:
                continue
            self._join_if_matrices(pairs, transposed=op.kind == "transpose")
            for inner in op.blocks:
                self._join_matrices(inner)
                self._join_if_matrices(zip(inner.yields, op.results))

    def _join_if_matrices(self, pairs: Iterable[tuple[Value, Value]], transposed: bool = False) -> None:
        """Joins those pairs that are both matrices in registers."""
        for pair in pairs:
            if all(tile.size > max(tile.shape, default=1) and not is_shared(tile) for tile in pair):
                self._join(*pair, transposed)

    def _connect_block(self, block: Block) -> None:
        """Relates all the tiles of each op in the block, and adds the copies."""
        old, block.ops = block.ops, []
        for op in old:
            build = Builder(block.ops, op.position, op.role)
            if op.blocks:
                self._connect_carried(op)
            elif op.kind == "dot":
                self._connect_product(build, op)
            elif KINDS[op.kind].meaning and not is_shared(op.result):
                op.args = [self._fitted(build, arg, op.result, transposes(op)) for arg in op.args]
            elif op.kind == "store":  # a scatter's indices lie as its tile does
                op.args[1:] = [self._fitted(build, index, op.args[0]) for index in op.args[1:]]
            block.ops.append(op)

    def _connect_carried(self, op: Op) -> None:
        """Connects the blocks of a loop or a branch, and gives each tile that it carries one layout throughout."""
        for initial, param, result in zip(op.args[2:], op.body.params[1:], op.results):
            self._join(initial, param)
            self._join(param, result)
        for block in op.blocks:
            self._connect_block(block)
            block.yields = [
                self._fitted(Builder(block.ops, op.position, result.role), value, result)
                for value, result in zip(block.yields, op.results)
            ]

    def _connect_product(self, build: Builder, product: Op) -> None:
        """Gives the accumulator's layout to a product, to what it adds to, and to a left operand in registers."""
        result, left = product.result, product.args[product.left]
        product.args[2:] = [self._fitted(build, onto, result) for onto in product.args[2:]]
        if is_shared(left) or self._join(left, result):
            return
        # It is the wrong way round. wgmma can read it so from shared memory, unless it has 8 bits.
        if left.dtype.itemsize == 1:
            product.args[product.left] = self._fitted(build, left, result)
        else:
            product.args[product.left] = stash(build, left)

    def _join(self, a: Value, b: Value, transposed: bool = False) -> bool:
        """Gives two tiles the same layout, or transposed ones. Returns False if they are related the other way already.

        A single element suits every layout, and joins no family.
        """
        if a.size == 1 or b.size == 1:
            return True
        (head, a_transposed), (other, b_transposed) = self.find(a), self.find(b)
        heads_transposed = transposed ^ a_transposed ^ b_transposed
        if head is other:
            return not heads_transposed
        if self.has_products(other):
            head, other = other, head
        self._parents[other] = Relation(head, heads_transposed)
        return True

    def _fitted(self, build: Builder, tile: Value, to: Value, transposed: bool = False) -> Value:
        """Joins the tile to another and returns it. If that cannot be done, it does so with a copy."""
        if not self._join(tile, to, transposed):
            tile = by_way_of_shared_memory(build, tile)
            self._join(tile, to, transposed)
        return tile


def transposes(op: Op) -> bool:
    """Whether the op moves the last axis of its operand to another position, as one that makes a column does."""
    if op.kind == "reshape" and op.result.size > 1:
        was_last, is_last = op.args[0].shape[-1] > 1, op.result.shape[-1] > 1
        return was_last != is_last
    return op.kind == "transpose"
