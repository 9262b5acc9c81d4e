"""Gives tiles their places, where no worker's registers hold one.

Tile ops are gathered into statements, each of which is one loop from the scratchpad back to it, or to an array. Between
its reads and its sink, tiles exist only a vector at a time. A tile that a loop or branch carries is updated in place.

    for .. (acc):                           home = stash zeros
        p = exp2 (sub s, top)       =>      for ..:
        yield add acc, (dot p, v)               p = stash (exp2 (sub (read s), (read top)))
                                                y = stash@control (dot (read p), (read v))
                                                write home, (add (read home), (read y))
"""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import replace

from raddle.analysis.values import index_tiles
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Role, Value, literal
from raddle.ir.edit import carried, remove_dead, select_carried, users
from raddle.ir.facts import Fact
from raddle.ir.layouts import Fused, Scratch
from raddle.ir.ops import REDUCTIONS, VIEWS
from raddle.ir.types import round_up
from raddle.machines import Machine
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_ROOTS = (*REDUCTIONS, "cumsum", "dot")  # they can only end a statement
_DEEPEST = 64  # ops in a chain, in one statement


@compiler_pass(needs=[Fact.ROLES], gives=[Fact.PLACES])
def fuse(program: Program, schedule: Schedule, target: Target) -> None:
    machine = target.machine
    fuser = _Fuser(program, machine)
    fuser.block(program.items.body)
    remove_dead(program.body)
    for home, side in fuser.multiplied.items():
        layout, tile = home.scratch, machine.matrix_tile
        rows, width = round_up(layout.rows, tile), round_up(round_up(layout.width, tile), machine.lanes)
        aligned = max(layout.aligned, machine.tile_alignment)
        home.place = replace(layout, rows=rows, width=width, aligned=aligned, half=side)


def _is_view(op: Op) -> bool:
    """Whether it is redone for each use."""
    widens = op.kind == "convert" and op.result.dtype.itemsize > op.args[0].dtype.itemsize
    return bool(op.results and op.result.shape) and (widens or op.kind in (*VIEWS, "slice"))


class _Fuser:
    def __init__(self, program: Program, machine: Machine) -> None:
        body = program.items.body
        self.machine, self.math, self.written = machine, program.math_roles[0], program.written
        self.uses, self.cheap = users(body), index_tiles(body)
        self.blocks = {op: block for block in body.blocks() for op in block.ops}
        self.homes: dict[Value, Value] = {}
        self.copies: ChainMap[tuple[Value, int | None], Value] = ChainMap()
        self.depths: dict[Value, int] = {}
        self.changing: set[Value] = set()  # homes that only their own role may read
        self.multiplied: dict[Value, int | None] = {}  # the homes that the matrix unit uses, each with its half
        self.build = Builder([], program.position)
        for op in body.walk():
            for same, sources in carried(op):
                owner = sources[-1].role if sources[-1].op and not sources[-1].source.blocks else None
                accumulated = sources[-1].kind == "dot" and _first_term(sources[-1]) is same[-1]
                for value in same if same[0].shape else ():
                    value.keeper = owner if owner and (accumulated or not owner.commands_units) else self.math

    def block(self, block: Block, targets: list[Value] | None = None) -> None:
        """The tiles that it yields go to the homes of `targets`."""
        old, block.ops = block.ops, []
        outer, self.build, self.copies = self.build, Builder(block.ops, self.build.position), self.copies.new_child()
        pending = {target: value for target, value in zip(targets or [], block.yields) if target.shape}
        for op in old:
            self.build.position = op.position
            if op.blocks:
                self.region(op)
            elif op.results and op.result.shape:
                self.tile(op, pending)
            else:
                if tiles := [arg for arg in op.args if arg.shape]:
                    op.role = op.role or self.math
                    op.args[0] = self.tree(tiles[0], op.role)
                block.ops.append(op)
        self.hand_on(pending)
        self.build, self.copies = outer, self.copies.parents

    def tile(self, op: Op, pending: dict[Value, Value]) -> None:
        value, role = op.result, op.role or self.math
        if op.kind == "load" and role.commands_units:
            window = op.attrs["window"]
            value.place = self.layout(
                value, flipped=len(value.shape) == 2 and window.array.storage().inner == window.axes[0]
            )
            self.build.ops.append(op)
            self.homes[value] = value
        elif target := next(
            (x for x, y in pending.items() if y is value and x.role is role and role.commands_units), None
        ):
            self.write(self.homes[target], self.tree(value, role))
            del pending[target]
        elif self.is_kept(op):
            self.homes[value] = self.stash(self.tree(value, role))

    def readers(self, value: Value) -> Iterator[tuple[Op, Value]]:
        """Each with the view of the value that it takes."""
        views = [value]
        for view in views:
            views += [user.result for user in self.uses[view] if _is_view(user)]
            yield from ((user, view) for user in self.uses[view] if not _is_view(user))

    def is_kept(self, op: Op) -> bool:
        """Or else the one statement that uses it makes it."""
        self.depths[op.result] = 1 + max((self.depths.get(x, 0) for x in op.args if x not in self.homes), default=0)
        if self.depths[op.result] > _DEEPEST:
            return True
        if _is_view(op) or op.result in self.cheap:
            return False
        readers, block, role = list(self.readers(op.result)), self.blocks[op], op.role or self.math
        if op.kind in _ROOTS or len(readers) != 1 or (op.kind == "load" and op.attrs["window"].array in self.written):
            return True
        ((reader, view),) = readers
        if reader.blocks:
            near = block in reader.blocks or (view in reader.args and block is self.blocks[reader])
            return not near or any(same[0].role is not role for same, sources in carried(reader) if view in sources)
        repeated = any(x.size > op.result.size for x in (view, *reader.results))
        return repeated or self.blocks[reader] is not block or (reader.role or self.math) is not role

    def region(self, op: Op) -> None:
        for same, sources in carried(op):
            if same[0].shape and (role := same[0].role):
                first = self.tree(sources[0], role) if op.kind == "for" else self.zeros(same[0], role)
                self.changing.add(home := self.stash(first))
                home.name = same[0].name
                self.homes.update(dict.fromkeys(same, home))
        for block in op.blocks:
            self.block(block, op.results)
        select_carried(op, [i for i, result in enumerate(op.results) if not result.shape])
        self.build.ops.append(op)

    def hand_on(self, pending: dict[Value, Value]) -> None:
        """All at once: what reads another of the homes, or other elements of its own, is set aside first."""
        pending = {
            target: value for target, value in pending.items() if self.homes.get(value) is not self.homes[target]
        }
        homes, aside = {self.homes[target] for target in pending}, {}
        for target, value in pending.items():
            own, role = self.homes[target], target.role or self.math
            reads = self.reads(value, in_place=True)
            if any(home in homes and (home is not own or not in_place) for home, in_place in reads):
                aside[target] = self.stash(self.tree(value, role))
        for target, value in pending.items():
            role = target.role or self.math
            self.write(
                self.homes[target], self.read(aside[target], role) if target in aside else self.tree(value, role)
            )

    def reads(self, value: Value, in_place: bool) -> Iterator[tuple[Value, bool]]:
        """The homes that the value is made from, each with whether only its own elements go into each."""
        if value in self.homes:
            yield self.homes[value], in_place
        elif value.shape and value not in self.cheap:
            for arg in value.source.args:
                yield from self.reads(
                    arg, in_place and value.kind not in (*VIEWS, "slice") and arg.shape == value.shape
                )

    def tree(self, root: Value, role: Role) -> Value:
        """The ops that make the value from what is in the scratchpad, for the sink that follows."""
        sources: dict[Value, Value] = {}
        made: dict[Value, Value] = {}

        def gather(value: Value) -> None:
            if value.shape and value not in sources:
                sources[value] = self.readable(value, role) if value in self.homes else value
                for arg in () if value in self.homes else value.source.args[2 * (value.kind == "dot") :]:
                    gather(arg)

        def make(value: Value) -> Value:
            if value.shape and value not in made:
                op = value.source
                if value in self.homes:
                    made[value] = self.read(sources[value], role)
                else:
                    args = [*operands, *map(make, op.args[2:])] if op.kind == "dot" else list(map(make, op.args))
                    made[value] = self.streamed(op.kind, args, value, role, op)
            return made.get(value, value)

        gather(root)
        product = root.kind == "dot" and root not in self.homes
        homes = [self.operand(arg, side) for side, arg in enumerate(root.source.args[:2])] if product else []
        operands = [self.read(home, role) for home, _ in homes]
        for side, (home, turned) in enumerate(homes):
            if turned:
                operands[side] = self.streamed("transpose", [operands[side]], Value(home.dtype, home.shape[::-1]), role)
        return make(root)

    def readable(self, value: Value, role: Role) -> Value:
        home = self.homes[value]
        return home if home not in self.changing or home.role is role else self.copy(value, None)

    def copy(self, value: Value, side: int | None) -> Value:
        if (value, side) not in self.copies:
            home = self.homes.get(value)
            role = home.role if home in self.changing and home.role else self.math
            self.copies[value, side] = self.stash(self.tree(value, role))
        return self.copies[value, side]

    def operand(self, value: Value, index: int) -> tuple[Value, bool]:
        """Its home, and whether that holds its transpose."""
        side, turned = index if self.machine.opposite_halves else None, False
        while value.kind == "transpose":
            value, turned = value.source.args[0], not turned
        home = self.homes.get(value)
        if home is None or home in self.changing or self.multiplied.get(home) not in (None, side):
            home = self.copy(value, side)
        self.multiplied[home] = side
        return home, turned

    def layout(self, tile: Value, flipped: bool) -> Scratch:
        rows, columns = (1, *tile.shape)[-2:][:: -1 if flipped else 1]
        width, size = round_up(columns, self.machine.lanes), tile.dtype.itemsize
        return Scratch(rows, width, 1, size, False, flipped, aligned=self.machine.vector_bytes)

    def streamed(self, kind: str, args: list[Value], like: Value, role: Role, source: Op | None = None) -> Value:
        result, position = Value(like.dtype, like.shape, like.name, Fused()), (source or self.build).position
        self.build.ops.append(Op(kind, args, [result], position, source.attrs.copy() if source else {}, role=role))
        return result

    def read(self, home: Value, role: Role) -> Value:
        return self.streamed("read", [self.used(home, role)], home, role)

    def used(self, home: Value, role: Role | None) -> Value:
        if role and role.commands_units:
            self.multiplied.setdefault(home, None)
        return home

    def zeros(self, like: Value, role: Role) -> Value:
        return self.streamed("broadcast", [literal(0, like.dtype)], like, role)

    def stash(self, tile: Value) -> Value:
        layout = self.layout(tile, flipped=len(tile.shape) == 2 and tile.shape[1] == 1)
        self.build.role = tile.role
        return self.build.op(
            "stash", [tile], [self.used(Value(tile.dtype, tile.shape, tile.name, layout), tile.role)]
        ).result

    def write(self, home: Value, tile: Value) -> None:
        self.build.role = tile.role
        self.build.op("write", [self.used(home, tile.role), tile])


def _first_term(product: Value) -> Value:
    """What a chain of products accumulates onto."""
    while product.kind == "dot" and product.source.args[2:]:
        product = product.source.args[2]
    return product
