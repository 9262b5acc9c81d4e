"""How many registers a role's threads need."""

import math

from raddle.analysis.values import index_tiles, is_read
from raddle.ir.core import Block, Op, Role, Value
from raddle.ir.layouts import Registers
from raddle.ir.types import HALVES, boolean, cdiv

_ADDRESS_REGISTERS = 16  # what a math role needs beside its tiles
_PER_MOVE = 5  # more, for each tile past the first few that it moves by itself, up to twice that in all


def registers_of(value: Value) -> int:
    if not isinstance(value.place, Registers):
        return 0
    per_register = 32 if value.dtype == boolean else 4 if value.place.packed else 2 if value.dtype in HALVES else 1
    return cdiv(math.prod(value.place.counts(value.shape)), per_register)


class Pressure:
    """Counts the registers of one of a role's threads, for any order of a block's ops.

    Index tiles take none. Nor does what is read from the scratchpad as it is consumed, unless it is held over a wait.
    """

    def __init__(self, block: Block, role: Role) -> None:
        values = {x for op in block.walk() for x in op.args + op.defined()}
        values.update(x for inner in block.blocks() for x in inner.yields)
        self.role = role
        own = (x for x in values - index_tiles(block) if x.shape and x.role is role)
        self.held = {x: size for x in own if (size := registers_of(x))}
        self.reads: dict[Op, set[Value]] = {}  # of those
        self.passing = {x: 0 if is_read(x) else size for x, size in self.held.items()}
        moves = [op for op in block.walk() if op.role is role and op.kind in ("stash", "write", "load", "read")]
        busy = 0 if role.minor else max(0, len(moves) - 2)
        self.addresses = _ADDRESS_REGISTERS + min(_ADDRESS_REGISTERS, _PER_MOVE * busy)

    def concerns(self, op: Op) -> bool:
        return op.role is self.role or not self.held.keys().isdisjoint((*op.reads(), *op.results))

    def need(self, block: Block) -> int:
        """The most at once."""
        return self._peak(block, set()) + self.addresses

    def _peak(self, block: Block, after: set[Value]) -> int:
        live, most, passing = after | (self.held.keys() & block.yields), 0, self.passing
        total = sum(map(passing.__getitem__, live))
        for op in reversed(block.ops):
            if op.kind == "await" and op.role is self.role:
                most = max(most, sum(map(self.held.__getitem__, live)))
            elif total > most:
                most = total
            for x in op.results:
                if x in live:
                    live.remove(x)
                    total -= passing[x]
            if (reads := self.reads.get(op)) is None:
                reads = self.reads[op] = self.held.keys() & op.reads()
            if op.blocks:
                through = live | reads.difference(op.args) if op.kind == "for" else live
                most = max([most, *(self._peak(inner, through) for inner in op.blocks)])
            for x in reads:
                if x not in live:
                    live.add(x)
                    total += passing[x]
        return most


def register_need(block: Block, role: Role) -> int:
    return Pressure(block, role).need(block)
