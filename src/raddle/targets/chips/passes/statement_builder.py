"""Builds statements for `fuse`: loops that read tiles from the scratchpad, compute, and end in one write or store.

`fuse` decides which tiles are *stored*, that is, have bytes in the scratchpad. Any other tile is fused: the statement
that needs it makes it again from stored ones, a vector at a time.
"""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.layouts import BY_COLUMNS, BY_ROWS, Blocks, Fused, Scratch
from raddle.ir.roles import Role
from raddle.ir.types import as_dtype, round_up
from raddle.machines.figures import ChipFigures
from raddle.targets.chips.instructions import chip_of


class _Operand(NamedTuple):
    """A product's operand, as the matrix unit finds it in the scratchpad."""

    stored: Value
    is_transposed: bool  # the operand is the transpose of what is stored


class StatementBuilder:
    """Appends statements to a block, and knows where in the scratchpad each of the old program's tiles is stored."""

    def __init__(self, program: Program, machine: ChipFigures) -> None:
        self.machine = machine
        self.chip = chip_of(machine)
        self.math = program.computing_roles[0]  # it does what no other role is given
        self.build = Builder([], program.position)
        self.stored: dict[Value, Value] = {}  # for a tile of the old program, the tile in the scratchpad that holds it
        self.updated_in_place: set[Value] = set()  # stored tiles that change, and that only their own role may read
        self._multiplied: dict[Value, int | None] = {}  # stored tiles that the matrix unit uses, each with its half
        self._sides: dict[Value, int] = {}  # of the first product that each operand goes into
        # Further copies of tiles, by the tile and the half that they are for. Each serves its block and those in it.
        self._copies: ChainMap[tuple[Value, int | None], Value] = ChainMap()

    @contextmanager
    def appending_to(self, block: Block) -> Iterator[None]:
        """Within this, new ops go to the end of the block."""
        outer = self.build
        self.build = Builder(block.ops, outer.position)
        self._copies = self._copies.new_child()
        yield
        self._copies = self._copies.parents
        self.build = outer

    # The fused part of a statement.

    def compute(self, root: Value, role: Role) -> Value:
        """Builds the fused ops that make a tile of the old program from stored ones, for the op that is to follow."""
        # Whatever takes a statement of its own comes first, since one statement's ops must stand together.
        sources: dict[Value, Value] = {}
        self._find_sources(root, role, sources, visited=set())
        operands = []
        if root.kind == "dot" and root not in self.stored:
            operands = self._read_operands(root.source, role)
        made: dict[Value, Value] = {}

        def make(value: Value) -> Value:
            if not value.shape:
                return value
            if value not in made:
                if value in self.stored:
                    tile = self.read(sources[value], role)
                    made[value] = tile if tile.dtype == value.dtype else self._fused("convert", [tile], value, role)
                else:
                    op = value.source
                    args = [make(arg) for arg in _fused_args(op)]
                    made[value] = self._fused(op.kind, operands + args if op.kind == "dot" else args, value, role, op)
            return made[value]

        return make(root)

    def read(self, stored: Value, role: Role) -> Value:
        """Builds the fused op that reads a tile from the scratchpad."""
        self._note_use(stored, role)
        return self._fused("read", [stored], stored, role)

    def zeros(self, like: Value, role: Role) -> Value:
        """Builds a fused tile of zeros."""
        return self._fused("broadcast", [literal(0, like.dtype)], like, role)

    def _fused(self, kind: str, args: list[Value], like: Value, role: Role, original: Op | None = None) -> Value:
        """Appends an op that makes a fused tile like this one. It has the position and attributes of any `original`."""
        result = Value(like.dtype, like.shape, like.name, Fused())
        if original:
            op = Op(kind, args, [result], original.position, original.attrs.copy(), role=role)
        else:
            op = Op(kind, args, [result], self.build.position, role=role)
        self.build.ops.append(op)
        return result

    def _find_sources(self, value: Value, role: Role, sources: dict[Value, Value], visited: set[Value]) -> None:
        """Adds to `sources`, for each stored tile that goes into the value, the tile that this role is to read."""
        if not value.shape or value in visited:
            return
        visited.add(value)
        if value not in self.stored:
            for arg in _fused_args(value.source):
                self._find_sources(arg, role, sources, visited)
        elif self.stored[value] in self.updated_in_place and self.stored[value].role is not role:
            sources[value] = self._copy(value, half=None)
        else:
            sources[value] = self.stored[value]

    def _read_operands(self, product: Op, role: Role) -> list[Value]:
        """Builds the reads of a product's two operands, after any statements that have to store them first."""
        operands = [self.operand(arg, side) for side, arg in enumerate(product.args[:2])]
        if self.chip and all(stored.scratch.is_transposed != is_transposed for stored, is_transposed in operands):
            operands[0] = self.operand(product.args[0], side=0, may_transpose=False)  # the unit transposes only one
        tiles = [self.read(operand.stored, role) for operand in operands]
        for side, (stored, is_transposed) in enumerate(operands):
            if is_transposed:
                tiles[side] = self._fused("transpose", [tiles[side]], Value(stored.dtype, stored.shape[::-1]), role)
        return tiles

    def operand(self, value: Value, side: int, may_transpose: bool = True) -> _Operand:
        """Finds a product's left (0) or right (1) operand in the scratchpad.

        It is copied if it is not stored, if it changes, if it is bound to the wrong half, or if the unit can't read it.
        """
        half = side if self.machine.opposite_halves else None
        is_transposed = False
        while value.kind == "transpose" and may_transpose and (self.chip is None or self.chip.transposes):
            value = value.source.args[0]
            is_transposed = not is_transposed
        stored = self.stored.get(value)
        if (
            stored is None
            or not self._can_multiply(stored, half)
            or (stored.scratch.is_transposed and not may_transpose)
        ):
            stored = self._copy(value, half)
        self._multiplied[stored] = half
        self._sides.setdefault(stored, side)
        return _Operand(stored, is_transposed)

    def _can_multiply(self, stored: Value, half: int | None) -> bool:
        """Whether the matrix unit can take a stored tile where it is, as an operand in this half."""
        if stored in self.updated_in_place or self._multiplied.get(stored) not in (None, half):
            return False
        if self.chip and stored.role and stored.role.commands_units:  # only workers pad a block with zeros
            return self.chip.copies_blocks and not any(extent % self.machine.matrix_tile for extent in stored.shape)
        return True

    def note_fetched(self, tile: Value) -> None:
        """Records that the DMA stores this tile of the old program."""
        self.stored[tile] = tile
        if self.chip and self.chip.copies_blocks:
            self._multiplied[tile] = None

    def _copy(self, value: Value, half: int | None) -> Value:
        """A stored copy of the tile that never changes. It is built unless one for this half is at hand."""
        if (value, half) not in self._copies:
            stored = self.stored.get(value)
            owner = stored.role if stored in self.updated_in_place else None
            self._copies[value, half] = self.stash(self.compute(value, owner or self.math))
        return self._copies[value, half]

    # The op that ends a statement.

    def stash(self, fused: Value) -> Value:
        """Ends a statement by storing its tile in new bytes, and returns the stored tile."""
        if fused.kind == "dot" and fused.role and self.chip and self.chip.rounds_products:
            rounded = Value(as_dtype(self.machine.operand_types[0]), fused.shape, fused.name)
            fused = self._fused("convert", [fused], rounded, fused.role)
        is_column = len(fused.shape) == 2 and fused.shape[1] == 1
        stored = Value(fused.dtype, fused.shape, fused.name, self.layout(fused, by_columns=is_column))
        self._note_use(stored, fused.role)
        self.build.role = fused.role
        self.build.op("stash", [fused], [stored])
        return stored

    def write(self, stored: Value, fused: Value) -> None:
        """Ends a statement by writing its tile over one that is stored already."""
        self._note_use(stored, fused.role)
        self.build.role = fused.role
        self.build.op("write", [stored, fused])

    # Layouts.

    def layout(self, tile: Value, by_columns: bool) -> Scratch:
        """The layout of a stored tile. Its rows, or its columns, are padded to whole vectors."""
        rows, columns = (1, *tile.shape)[-2:]
        if by_columns:
            rows, columns = columns, rows
        return Scratch(
            rows=rows,
            width=round_up(columns, self.machine.lanes),
            panels=1,
            itemsize=tile.dtype.itemsize,
            swizzled=False,
            order=BY_COLUMNS if by_columns else BY_ROWS,
            aligned=self.machine.vector_bytes,
        )

    def _note_use(self, stored: Value, role: Role | None) -> None:
        """Remembers that the matrix unit uses this tile, if the role that reads or writes it commands that unit."""
        if role and role.commands_units:
            self._multiplied.setdefault(stored, None)

    def pad_for_matrix_unit(self) -> None:
        """Pads and aligns every stored tile that the matrix unit uses, and binds it to its half. Call this last."""
        machine = self.machine
        for stored, half in self._multiplied.items():
            layout = stored.scratch
            stored.place = replace(
                layout,
                rows=round_up(layout.rows, machine.matrix_tile),
                width=round_up(round_up(layout.width, machine.matrix_tile), machine.lanes),
                aligned=max(layout.aligned, machine.tile_alignment),
                half=half,
                blocks=self._blocks(stored),
            )

    def _blocks(self, stored: Value) -> Blocks | None:
        """The blocks of a tile that a unit uses. HMX is fastest if both operands' blocks run along the depth."""
        if self.chip is None:
            return None
        by_columns = not self.chip.transposes and self._sides.get(stored) == 1
        return Blocks(
            self.machine.matrix_tile, by_columns, saturates=self.chip.rounds_products and stored not in self._sides
        )


def _fused_args(op: Op) -> list[Value]:
    """The arguments that can be made in the op's own statement. A product's two operands cannot: they are stored."""
    return op.args[2:] if op.kind == "dot" else op.args
