"""Gives tiles their places, where no worker's registers hold one.

It assumes that ops have roles.
It guarantees that each tile is either fused or in the scratchpad, and that loops and branches carry only scalars.

Tile ops are gathered into statements, each of which is one loop from the scratchpad back to it, or to an array. Between
its reads and its end, tiles exist only a vector at a time. A tile that a loop or branch carries is updated in place.

    for .. (acc):                           acc = stash zeros
        p = exp2 (sub s, top)       =>      for ..:
        yield add acc, (dot p, v)               p = stash (exp2 (sub (read s), (read top)))
                                                y = stash@control (dot (read p), (read v))
                                                write acc, (add (read acc), (read y))

This file decides which tiles are stored in the scratchpad. `statement_builder.py` builds the statements between them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raddle.analysis.values import index_tiles
from raddle.ir.carrying import carried, carried_in, select_carried
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import remove_dead, users
from raddle.ir.facts import Fact
from raddle.ir.ops import REDUCTIONS, VIEWS
from raddle.ir.roles import Role
from raddle.machines.figures import ChipFigures
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.chips.passes.statement_builder import StatementBuilder
from raddle.targets.target import Target

_ENDS_A_STATEMENT = (*REDUCTIONS, "cumsum", "dot")  # nothing can be fused after these
_MOVES_ELEMENTS = (*VIEWS, "slice")
_DEEPEST = 64  # ops in a chain, in one statement


@compiler_pass(needs=[Fact.ROLES], gives=[Fact.PLACES])
def fuse(program: Program, schedule: Schedule, target: Target) -> None:
    """Rewrites all the work on tiles as statements."""
    _choose_keepers(program.items.body, program.computing_roles[0])
    fuser = _Fuser(program, target.machine)
    fuser.rewrite(program.items.body, results=[])
    remove_dead(program.body)
    fuser.statements.pad_for_matrix_unit()


def _choose_keepers(body: Block, math: Role) -> None:
    """Gives each tile that a loop or branch carries the role that is to update it."""
    for same, sources in carried_in(body):
        if same[0].shape:
            keeper = _keeper(old=same[-1], new=sources[-1]) or math
            for value in same:
                value.keeper = keeper


def _keeper(old: Value, new: Value) -> Role | None:
    """The role that makes a carried tile's `new` value, if it can write that over the `old` one.

    A team always can. The control role can only have products accumulate onto it.
    """
    if new.op is None or new.op.blocks or new.role is None:
        return None
    accumulates = new.kind == "dot" and _first_term(new) is old
    return new.role if accumulates or not new.role.commands_units else None


def _first_term(product: Value) -> Value:
    """What a chain of products accumulates onto."""
    while product.kind == "dot" and product.source.args[2:]:
        product = product.source.args[2]
    return product


def _is_redone_for_each_use(op: Op) -> bool:
    """Whether it only views or widens a tile, which costs less than to store the result."""
    if not op.results or not op.result.shape:
        return False
    widens = op.kind == "convert" and op.result.dtype.itemsize > op.args[0].dtype.itemsize
    return widens or op.kind in _MOVES_ELEMENTS


class _Reader(NamedTuple):
    """An op that uses a tile."""

    op: Op
    view: Value  # what it takes: the tile itself, or something that is redone from it for each use


class _Input(NamedTuple):
    """A stored tile that goes into another tile."""

    stored: Value
    element_for_element: bool  # each of its elements goes only into the one at the same place


class _Fuser:
    """Goes through the old program in order, and ends a statement at each tile that has to be stored."""

    def __init__(self, program: Program, machine: ChipFigures) -> None:
        body = program.items.body
        self.statements = StatementBuilder(program, machine)
        self.stored = self.statements.stored
        self.math = self.statements.math
        # Facts about the old program.
        self.written_arrays = program.written
        self.uses = users(body)
        self.index_tiles = index_tiles(body)
        self.block_of = {op: block for block in body.blocks() for op in block.ops}
        self.depths: dict[Value, int] = {}  # the longest chain of fused ops that ends in each tile

    def rewrite(self, block: Block, results: Sequence[Value]) -> None:
        """Rewrites a block. The tiles that it yields are written over those of `results`, its loop's or branch's."""
        updates = {result: value for result, value in zip(results, block.yields) if result.shape}
        old_ops, block.ops = block.ops, []
        with self.statements.appending_to(block):
            for op in old_ops:
                self.statements.build.position = op.position
                if op.blocks:
                    carried_tiles = [result for result in op.results if result.shape]
                    self._rewrite_region(op)
                    block.ops.append(op)
                    self._empty_accumulator(carried_tiles)
                elif op.results and op.result.shape:
                    self._rewrite_tile_op(op, block, updates)
                else:
                    self._fuse_argument(op)
                    block.ops.append(op)
            self._update_carried(updates)

    def _rewrite_region(self, region: Op) -> None:
        """Stores each tile that a loop or branch carries, before it, and has its blocks update those in place."""
        statements = self.statements
        for same, sources in carried(region):
            result, keeper = same[0], same[0].role
            if result.shape and keeper:
                if region.kind == "for":
                    stored = statements.stash(statements.compute(sources[0], keeper))
                else:
                    stored = statements.stash(statements.zeros(result, keeper))
                stored.name = result.name
                statements.updated_in_place.add(stored)
                self.stored.update(dict.fromkeys(same, stored))
        for block in region.blocks:
            self.rewrite(block, region.results)
        select_carried(region, [number for number, result in enumerate(region.results) if not result.shape])

    def _empty_accumulator(self, results: list[Value]) -> None:
        """Stores any of a loop's results that a chip has in its accumulator, before another product can come."""
        statements = self.statements
        for result in results:
            if statements.chip and result.role and result.role.commands_units:
                self.stored[result] = statements.stash(statements.read(self.stored[result], result.role))

    def _rewrite_tile_op(self, op: Op, block: Block, updates: dict[Value, Value]) -> None:
        """Stores the op's tile if that is needed. If not, nothing is built yet: its user's statement will make it."""
        statements = self.statements
        tile, role = op.result, op.role or self.math
        if role.commands_units:
            if op.kind == "load":  # a DMA stores it, in the array's own order
                tile.place = statements.layout(tile, by_columns=_loads_by_columns(op))
                block.ops.append(op)
                statements.note_fetched(tile)
                self._prepare_operands(tile, block)
                return
            for result, value in updates.items():
                if value is tile and result.role is role:  # the matrix unit accumulates onto a carried tile
                    statements.write(self.stored[result], statements.compute(tile, role))
                    del updates[result]
                    return
        self.depths[tile] = 1 + max((self.depths.get(arg, 0) for arg in op.args if arg not in self.stored), default=0)
        if self._must_be_stored(op):
            self.stored[tile] = statements.stash(statements.compute(tile, role))
            self._prepare_operands(tile, block)

    def _prepare_operands(self, tile: Value, block: Block) -> None:
        """Makes any copies of a stored tile that a chip's products in inner loops need, so that no step makes them."""
        for user, view in self._readers(tile) if self.statements.chip else ():
            if user.kind == "dot" and self.block_of[user] is not block and view in user.args[:2]:
                self.statements.operand(view, side=user.args.index(view))

    def _fuse_argument(self, op: Op) -> None:
        """Makes an op that takes a tile and gives none, such as a store, the end of a statement."""
        tiles = [arg for arg in op.args if arg.shape]
        if tiles:
            op.role = op.role or self.math
            op.args[0] = self.statements.compute(tiles[0], op.role)

    # Which tiles are stored.

    def _must_be_stored(self, op: Op) -> bool:
        """Whether the op's tile needs bytes of its own, because no one statement can both make it and use it."""
        if self.depths[op.result] > _DEEPEST:
            return True
        if _is_redone_for_each_use(op) or op.result in self.index_tiles:
            return False
        if op.kind in _ENDS_A_STATEMENT:
            return True
        if op.kind == "load" and op.attrs["window"].array in self.written_arrays:  # it must keep its place
            return True
        readers = self._readers(op.result)
        return len(readers) != 1 or not self._can_fuse_into(op, readers[0])

    def _readers(self, tile: Value) -> list[_Reader]:
        """The ops that use the tile, directly or through what is redone for each use."""
        readers = []
        views = [tile]
        while views:
            view = views.pop()
            for user in self.uses[view]:
                if _is_redone_for_each_use(user):
                    views.append(user.result)
                else:
                    readers.append(_Reader(user, view))
        return readers

    def _can_fuse_into(self, op: Op, reader: _Reader) -> bool:
        """Whether its one reader's statement would do the op in the same role, and no more often than it is written."""
        block, role = self.block_of[op], op.role or self.math
        if reader.op.blocks:  # a loop or branch carries the tile
            is_yielded = block in reader.op.blocks
            is_initial = reader.view in reader.op.args and block is self.block_of[reader.op]
            keepers = [same[0].role for same, sources in carried(reader.op) if reader.view in sources]
            return (is_yielded or is_initial) and all(keeper is role for keeper in keepers)
        is_broadcast = any(value.size > op.result.size for value in (reader.view, *reader.op.results))
        return not is_broadcast and self.block_of[reader.op] is block and (reader.op.role or self.math) is role

    # The end of a block.

    def _update_carried(self, updates: dict[Value, Value]) -> None:
        """Writes each carried tile's new value over its old one, as if all at once.

        So a new value that reads another of the old ones, or other elements of its own, is set aside first.
        """
        statements = self.statements
        updates = {result: new for result, new in updates.items() if self.stored.get(new) is not self.stored[result]}
        overwritten = {self.stored[result] for result in updates}
        set_aside = {}
        for result, new in updates.items():
            safe = _Input(self.stored[result], element_for_element=True)
            if any(each.stored in overwritten and each != safe for each in self._inputs(new)):
                set_aside[result] = statements.stash(statements.compute(new, result.role or self.math))
        for result, new in updates.items():
            role = result.role or self.math
            fused = statements.read(set_aside[result], role) if result in set_aside else statements.compute(new, role)
            statements.write(self.stored[result], fused)

    def _inputs(self, value: Value, element_for_element: bool = True) -> Iterator[_Input]:
        """The stored tiles that the value is made from."""
        if value in self.stored:
            yield _Input(self.stored[value], element_for_element)
        elif value.shape and value not in self.index_tiles:
            for arg in value.source.args:
                keeps_places = value.kind not in _MOVES_ELEMENTS and arg.shape == value.shape
                yield from self._inputs(arg, element_for_element and keeps_places)


def _loads_by_columns(load: Op) -> bool:
    """Whether the loaded tile is a matrix whose columns are contiguous in the array."""
    window = load.attrs["window"]
    return len(load.result.shape) == 2 and window.array.storage().inner == window.axes[0]
