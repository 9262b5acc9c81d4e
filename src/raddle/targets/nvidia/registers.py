"""How many registers a role's threads need: the most that their tiles take at once, and some for addresses."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from operator import itemgetter

from raddle.analysis.passing import passing_through
from raddle.analysis.values import index_tiles, is_read
from raddle.ir.core import Block, Op, Value
from raddle.ir.layouts import Registers
from raddle.ir.ops import KINDS, REDUCTIONS
from raddle.ir.roles import Role
from raddle.ir.types import boolean, cdiv, int64

SLICE_ELEMENTS = 32  # that a thread has at a time, of a large tile that only passes through its registers
NOT_FOR_PRODUCTS = 26  # registers in which ptxas puts no accumulator: the first 24, and the last 2

_REGISTER_BITS = 32
_ADDRESS_REGISTERS = 16  # what a computing role needs beside its tiles
_FREE_MOVES = 2  # tiles that it can move by itself with those
_PER_MOVE = 5  # more, for each further one, up to twice `_ADDRESS_REGISTERS` in all
_TERMS_AHEAD = 64  # registers that ptxas may fill with the terms of a reduction before it combines them
_FOR_STREAMING = 64  # the least for a role that passes tiles from slot to slot, since ptxas keeps many reads in flight
_FEW = 32  # spare registers, which may be too few to overlap the steps of a loop
_MOVES = ("stash", "write", "load", "read")


def elements_per_thread(value: Value) -> int:
    """The elements that one thread has of a tile in registers. Of anything else it has one: a scalar or an address."""
    if not isinstance(value.place, Registers):
        return 1
    return math.prod(value.place.counts(value.shape))


def registers_of(value: Value) -> int:
    """The registers that one thread needs for a tile. Scalars, and tiles in shared memory, count none."""
    if not isinstance(value.place, Registers):
        return 0
    if value.dtype == int64:
        return 2 * elements_per_thread(value)
    per_register = _REGISTER_BITS if value.dtype == boolean else value.place.per_register(value.dtype)
    return cdiv(elements_per_thread(value), per_register)


def register_need(block: Block, role: Role) -> int:
    """The registers that a thread of the role needs to run the block as it stands."""
    return Pressure(block, role).need(block)


def product_need(block: Block, role: Role) -> int:
    """The registers without which the role's products cannot be in flight, as the block stands."""
    if not any(op.kind == "issue" and op.role is role for op in block.walk()):
        return 0
    return ProductPressure(block, role).need(block)


def spare_in_loops(block: Block, role: Role, share: int) -> int:
    """The registers that the role's loops may use beyond their need, if a thread has this share.

    If few are left at the block's peak, it asks whether that peak lies outside the loops, as a long prologue's does.
    """
    pressure = Pressure(block, role)
    spare = share - pressure.need(block)
    if spare >= _FEW:
        return spare
    return share - max(pressure.needs_of_loops(block).values(), default=_address_registers(block, role))


class Pressure:
    """Counts the registers of one of a role's threads, for any order of a block's ops.

    Index tiles take none. Nor does what is read from shared memory as it is consumed, unless it is held over a wait.
    The terms of a reduction are consumed as they are made too, so a large tile of them never exists whole. Nor
    does one that only passes through on its way to shared memory.
    """

    def __init__(self, block: Block, role: Role) -> None:
        self.role = role
        # The registers of each of the role's tiles: while it is held over a wait, and at any other time.
        self._held = _tiles_in_registers(block, role)
        self._passing = {tile: 0 if is_read(tile) else size for tile, size in self._held.items()}
        if large := {tile for tile, size in self._passing.items() if size > _TERMS_AHEAD}:
            self._passing.update(dict.fromkeys(large & _terms_of_reductions(block, role), _TERMS_AHEAD))
            sliced = [op.result for _, makers in passing_through(block) for op in makers if op.role is role]
            for counts in self._held, self._passing:
                counts.update({tile: min(counts[tile], SLICE_ELEMENTS) for tile in sliced if tile in counts})
        self._addresses = _address_registers(block, role)
        self._least = _FOR_STREAMING if _streams_between_slots(block, role) else 0
        self._for_products = _tiles_of_products(block, self._held)
        self._reads: dict[Op, set[Value]] = {}  # which of those tiles each op reads, once that has been asked
        self._crowds: dict[int, set[Value]] | None = None  # for `fullest`: the live tiles, by their registers
        self._loop_peaks: dict[Op, int] = {}  # the most that tiles take within each loop that `need` has counted

    def concerns(self, op: Op) -> bool:
        """Whether the op's place in the order can change the count."""
        return op.role is self.role or not self._held.keys().isdisjoint((*op.reads(), *op.results))

    def need(self, block: Block) -> int:
        """The most registers in use at once, if the ops run in this block's order."""
        return max(self._peak(block, set()) + self._addresses, self._least)

    def needs_of_loops(self, block: Block) -> dict[Op, int]:
        """The same as `need`, within each `for` of the block."""
        self._loop_peaks = {}
        self.need(block)
        return {loop: peak + self._addresses for loop, peak in self._loop_peaks.items()}

    def fullest(self, block: Block) -> tuple[int, set[Value]]:
        """The same as `need`, with the tiles that take registers at that point."""
        self._crowds = crowds = {0: set[Value]()}
        need = self.need(block)
        self._crowds = None
        return need, crowds[max(crowds)]

    def _peak(self, block: Block, live_after: set[Value]) -> int:
        """The most that tiles take at once within the block. It walks backwards, keeping the set of live tiles."""
        passing = self._passing
        live = live_after | (self._held.keys() & block.yields)
        in_use = sum(map(passing.__getitem__, live))
        most = 0
        for op in reversed(block.ops):
            waits = op.kind == "await" and op.role is self.role
            count = sum(map(self._held.__getitem__, live)) if waits else in_use
            if waits and self._addresses < NOT_FOR_PRODUCTS:
                in_products = sum(self._held[tile] for tile in live.union(op.args) & self._for_products)
                count = max(count, in_products + NOT_FOR_PRODUCTS - self._addresses)
            if count > most:
                most = count
                if self._crowds is not None:
                    self._crowds.setdefault(count, {tile for tile in live if waits or passing[tile]})

            for tile in op.results:
                if tile in live:
                    live.remove(tile)
                    in_use -= passing[tile]

            reads = self._reads.get(op)
            if reads is None:
                reads = self._reads[op] = self._held.keys() & op.reads()
            if op.blocks:
                # What a loop's body reads from outside stays live to its end, for the next step.
                live_throughout = live | reads.difference(op.args) if op.kind == "for" else live
                for inner in op.blocks:
                    peak = self._peak(inner, live_throughout)
                    most = max(most, peak)
                    if op.kind == "for":
                        self._loop_peaks[op] = peak

            for tile in reads:
                if tile not in live:
                    live.add(tile)
                    in_use += passing[tile]
        return most


class ProductPressure:
    """Counts the fewest registers with which a role's products can be in flight, for any order of a block's ops.

    Other tiles can spill, but not those that products read or write. With fewer registers, ptxas serialises them all.
    """

    def __init__(self, block: Block, role: Role) -> None:
        self._role = role
        tiles = _tiles_in_registers(block, role)
        collected = [op.result for op in block.walk() if op.kind == "collect"]  # each stays where it was summed
        ours = _tiles_of_products(block, tiles).union(tiles.keys() & collected)
        self._sizes = {tile: tiles[tile] for tile in ours}

    def need(self, block: Block) -> int:
        """The most that are needed at once, if the ops run in this block's order; or 0 if there is no product."""
        need, _ = self.fullest(block)
        return need

    def fullest(self, block: Block) -> tuple[int, Op | None]:
        """The same, with the op at which they are."""
        count, op = max(self._counts(block, set()), key=itemgetter(0), default=(0, None))
        return count + NOT_FOR_PRODUCTS if op else 0, op

    def _counts(self, block: Block, live_after: set[Value]) -> Iterator[tuple[int, Op | None]]:
        """Yields what the tiles take as each product is issued or narrowed to an operand, from the last back."""
        tiles = self._sizes.keys()
        live = live_after | (tiles & block.yields)
        for op in reversed(block.ops):
            reads = tiles & op.reads()
            if op.kind == "issue" and op.role is self._role:
                yield sum(map(self._sizes.__getitem__, live)), op
            elif op.kind == "convert" and reads and op.result in tiles:  # ptxas does not do that in place
                yield sum(map(self._sizes.__getitem__, live | reads)), op
            live.difference_update(op.results)
            for inner in op.blocks:
                yield from self._counts(inner, live | reads.difference(op.args) if op.kind == "for" else live)
            live |= reads


def _tiles_of_products(block: Block, tiles: Collection[Value]) -> set[Value]:
    """Those of the tiles that products in flight read or write, and the accumulators that are carried between them."""
    found = {tile for op in block.walk() if op.kind == "issue" for tile in (*op.args, *op.results)}
    carried = [tile for tile in tiles if tile.kind == "for" or tile in block.params]
    return found.intersection(tiles).union(tile for tile in carried if tile.size > max(tile.shape))


def _tiles_in_registers(block: Block, role: Role) -> dict[Value, int]:
    """The role's tiles that the block uses or makes, index tiles aside, each with the registers that it takes."""
    values = {value for op in block.walk() for value in op.args + op.defined()}
    for inner in block.blocks():
        values.update(inner.yields)
    own = [value for value in values - index_tiles(block) if value.shape and value.role is role]
    return {tile: size for tile in own if (size := registers_of(tile))}


def _terms_of_reductions(block: Block, role: Role) -> set[Value]:
    """The role's tiles that elementwise ops make only for one reduction, directly or by way of other such tiles."""
    work = [op.args[0] for op in block.walk() if op.kind in REDUCTIONS and op.role is role]
    if not work:
        return set()
    uses = Counter(value for op in block.walk() for value in op.args)
    uses.update(value for inner in block.blocks() for value in inner.yields)
    terms = set()
    while work:
        tile = work.pop()
        if tile.shape and uses[tile] == 1 and tile.op and KINDS[tile.kind].elementwise:
            terms.add(tile)
            work += tile.op.args
    return terms


def _streams_between_slots(block: Block, role: Role) -> bool:
    """Whether the role's warp groups make operands for others out of tiles in shared memory, and multiply none."""
    if role.is_less_than_a_group:
        return False
    multiplying, kinds = set(), set()
    for op in block.walk():
        if KINDS[op.kind].unit == "matrix":
            multiplying.add(op.role)
        elif op.role is role:
            kinds.add(op.kind)
    return bool(multiplying) and role not in multiplying and "read" in kinds and "store" not in kinds


def _address_registers(block: Block, role: Role) -> int:
    """The registers that the role needs beside its tiles. Each tile that it moves by itself has an address to keep."""
    if role.is_less_than_a_group:
        return _ADDRESS_REGISTERS
    moves = sum(1 for op in block.walk() if op.role is role and op.kind in _MOVES)
    further = _PER_MOVE * max(0, moves - _FREE_MOVES)
    return _ADDRESS_REGISTERS + min(_ADDRESS_REGISTERS, further)
