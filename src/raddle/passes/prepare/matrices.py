"""A step of `expand`: holds each tile of three or four axes as a matrix, which is all that the later passes know.

The axes before a *split* number the matrix's rows, and the others its columns. So the elements keep their order. Each
tile gets the split with which the fewest elements have to move:

    x of shape (64, 256)                    x
    y = x.reshape(64, 2, 128)       =>      y is x, split after its first axis
    z = y * s[:, :, None]                   z = mul x, (take s, each column 128 times)

A load of such a tile becomes a gather, and a store a scatter. Every `take` that is left is from a matrix to a matrix.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from raddle.analysis.tables import composed
from raddle.analysis.values import index_tiles
from raddle.errors import CompileError
from raddle.ir import takes
from raddle.ir.arrays import Window
from raddle.ir.attributes import Offsets
from raddle.ir.build import Builder
from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import users
from raddle.ir.limits import MAX_AXES
from raddle.ir.ops import REDUCTIONS
from raddle.ir.types import Shape

_MOST_GROUPS = 8  # that are reduced one by one; with more, all are halved at once
_SHORTEST_ROW = 16  # elements; a shorter one is padded, in registers and in the scratchpad
_MOST_MATRICES = 64  # that are loaded one by one


def hold_as_matrices(program: Program) -> None:
    """Rewrites every op that has a tile of more than two axes. It assumes that no op is dead."""
    for op in program.body.walk():
        if any(len(value.shape) > MAX_AXES for value in op.results):
            raise CompileError(f"a tile has at most {MAX_AXES} axes; index the others with integers", op.position)
    _Rewriter(program).block(program.body)


class _Held(NamedTuple):
    """A matrix that stands for a tile."""

    matrix: Value
    split: int


def _matrix_shape(shape: Shape, split: int) -> Shape:
    """The shape of the matrix that holds a tile with this split."""
    return math.prod(shape[:split]), math.prod(shape[split:])


def _in_two(offsets: Offsets, split: int) -> Offsets:
    """The tables for a matrix's rows and columns, from those for the axes of the tile that it holds."""
    return takes.joined(offsets[:split]), takes.joined(offsets[split:])


def _splits(shape: Shape) -> range:
    """The splits that a tile may have, the usual one first."""
    return range(len(shape) - 1, 0, -1)


class _Rewriter:
    """Goes through a program in order, and keeps what stands for each of its values."""

    def __init__(self, program: Program) -> None:
        self._written = program.written
        self._cheap = index_tiles(program.body)  # these are computed anew in any shape
        self._uses = users(program.body)
        self._only_taken: set[Value] = set()  # results of takes that serve one op, which may take from further back
        self._held: dict[Value, _Held] = {}  # for the tiles of many axes
        self._renamed: dict[Value, Value] = {}  # for other values that new ops make

    def block(self, block: Block) -> None:
        """Rewrites a block's ops. The op that owns it sees to what it yields."""
        old, block.ops = block.ops, []
        self._all(old, block.ops)

    def _all(self, ops: list[Op], into: list[Op]) -> None:
        """Adds the ops that do the work of these."""
        for op in ops:
            self._op(Builder(into, op.position, op.role), op)

    def _op(self, build: Builder, op: Op) -> None:
        """Adds the ops that do the work of one."""
        op.args = [self._renamed.get(arg, arg) for arg in op.args]
        if op.blocks:
            self._region(build, op)
        elif op.kind == "take":
            self._take(build, op.result, op.args[0], op.attrs["offsets"])
        elif all(len(value.shape) <= 2 for value in (*op.args, *op.results)):
            build.ops.append(op)
        elif op.kind == "reshape" and op.result.shape:
            self._take(build, op.result, op.args[0], takes.in_order(op.result.shape))
        elif op.kind in ("reshape", "record"):  # to a scalar, or for the host
            op.args[0] = self._as_matrix(build, op.args[0], op.args[0].shape, len(op.args[0].shape) - 1)
            build.ops.append(op)
        elif op.kind in REDUCTIONS:
            self._reduce(build, op)
        elif op.kind in ("load", "store") and not op.attrs["window"].scattered:
            self._access(build, op)
        else:
            self._pointwise(build, op)

    def _matrix_of(self, build: Builder, tile: Value) -> Value:
        """The matrix that holds a tile of any number of axes."""
        if tile in self._held:
            return self._held[tile].matrix
        return build.reshape(tile, (1, *tile.shape)[-2:])

    def _set(self, build: Builder, tile: Value, matrix: Value, split: int) -> None:
        """Lets the matrix stand for the tile."""
        matrix.name = matrix.name or tile.name
        if len(tile.shape) > 2:
            self._held[tile] = _Held(matrix, split)
        else:
            self._renamed[tile] = build.reshape(matrix, tile.shape)

    def _take(self, build: Builder, result: Value, source: Value, offsets: Offsets) -> None:
        """Makes the result, with a split that leaves the rows or the columns as they are, if one does."""
        matrix = self._matrix_of(build, source)
        rows, columns = takes.in_order(matrix.shape)

        def sides_kept(split: int) -> int:
            down, across = _in_two(((0,), *offsets, (0,)), split + 1)
            return (down == rows and len(rows) > 1) + (across == columns and len(columns) > 1)

        def merit(split: int) -> tuple[int, int]:
            return sides_kept(split), min(math.prod(result.shape[split:]), _SHORTEST_ROW)

        split = max(_splits(result.shape) or (0, 1), key=merit)  # a vector may be a row or a column
        tables = _in_two(((0,), *offsets, (0,)), split + 1)
        if matrix in self._only_taken and (both := composed(matrix.source.attrs["offsets"], tables)):
            matrix, tables = matrix.source.args[0], both
        taken = takes.take(build, matrix, tables)
        if len(self._uses[result]) != 1:
            self._only_taken.discard(taken)
        elif taken.kind == "take" and taken is not matrix:
            self._only_taken.add(taken)
        self._set(build, result, taken, split)

    # Ops that treat each element alone.

    def _broadcasting(self, tile: Value, shape: Shape, split: int) -> Offsets:
        """The offsets of a matrix of the tile that broadcasts to the matrix of this shape and split."""
        tables = [table * (extent // len(table)) for table, extent in zip(takes.in_order(tile.shape), shape)]
        return tuple(table if any(table) else (0,) for table in _in_two(tuple(tables), split))

    def _as_matrix(self, build: Builder, value: Value, shape: Shape, split: int) -> Value:
        """The operand, as a scalar or a matrix that broadcasts to the matrix of this shape and split."""
        if not value.shape:
            return value
        return takes.take(build, self._matrix_of(build, value), self._broadcasting(value, shape, split))

    def _best_split(self, operands: Sequence[Value], shape: Shape) -> int:
        """The split for a tile of this shape that takes the least moving of these operands."""

        def moves(split: int) -> tuple[int, int]:
            across_both = along_one = 0
            for tile in operands:
                if tile.shape and tile not in self._cheap:
                    offsets, own = self._broadcasting(tile, shape, split), takes.in_order(self._held[tile].matrix.shape)
                    kept = sum(table == old for table, old in zip(offsets, own))
                    is_vector = min(map(len, offsets)) == 1 == min(map(len, own))
                    across_both += tile.size if kept == 0 and not is_vector else 0
                    along_one += tile.size if kept == 1 else 0
            return across_both, along_one

        return min(_splits(shape), key=moves)

    def _pointwise(self, build: Builder, op: Op) -> None:
        """Rewrites an op whose operands broadcast to its result, or to the tile that it stores."""
        shape = op.args[0].shape if op.kind == "store" else op.result.shape
        split = self._best_split(op.args, shape)
        args = [self._as_matrix(build, arg, shape, split) for arg in op.args]
        flat = _matrix_shape(shape, split)
        if op.kind == "store":
            if args[0].shape != flat:
                args[0] = build.value("broadcast", [args[0]], args[0].dtype, flat)
            op.attrs["window"] = replace(op.attrs["window"], scattered=flat)
            build.op("store", args, **op.attrs)
        else:
            self._set(build, op.result, build.value(op.kind, args, op.result.dtype, flat, **op.attrs), split)

    def _instead(self, build: Builder, op: Op, others: Builder, result: Value | None) -> None:
        """Rewrites some other ops, which may have many axes too, in place of this one."""
        self._cheap |= index_tiles(Block(ops=others.ops))
        self._all(others.ops, build.ops)
        if result in self._held:
            self._held[op.result] = self._held[result]

    # Reductions.

    def _reduce(self, build: Builder, op: Op) -> None:
        """Rewrites a reduction. Its axis may share a side of the matrix with others, which then number some groups."""
        (tile,), axis = op.args, op.attrs["axis"]
        matrix, split = self._held[tile]
        side = 0 if axis < split else 1
        groups = matrix.shape[side] // tile.shape[axis]
        if groups > _MOST_GROUPS:
            others = Builder([], op.position, op.role)
            self._instead(build, op, others, _by_halves(others, op))
            return

        tables = list(takes.in_order(tile.shape))
        along, tables[axis] = tables[axis], (0,)
        firsts = _in_two(tuple(tables), split)
        parts = []
        for first in firsts[side]:
            line = tuple(first + offset for offset in along)
            group = takes.take(build, matrix, (line, firsts[1]) if side == 0 else (firsts[0], line))
            parts.append(build.value(op.kind, [group], tile.dtype, takes.with_extent(group.shape, side, 1), axis=side))
        self._set(build, op.result, takes.concatenated(build, parts, side), split)

    # Arrays.

    def _access(self, build: Builder, op: Op) -> None:
        """Rewrites a load or a store of a window."""
        window, others = op.attrs["window"], Builder([], op.position, op.role)
        long_axes = [axis for axis in window.axes if window.extents[axis] != 1] or window.axes[:1]
        if len(long_axes) <= 2:
            extents = tuple(extent if axis in long_axes else None for axis, extent in enumerate(window.extents))
            result = _in_window(others, op, replace(window, extents=extents))
        elif op.kind == "load" and window.array in self._written:
            result = _in_layers(others, op)  # since such an array cannot be gathered from
        else:
            result = _by_indices(others, op)
        self._instead(build, op, others, result)

    # Loops and branches.

    def _region(self, build: Builder, op: Op) -> None:
        """Rewrites a loop or a branch. A tile that it carries keeps the split with which it first comes."""
        shapes = {result: result.shape for result in op.results if len(result.shape) > 2}
        if op.kind != "if":
            for (result, param), (initial, _) in carried(op):
                if result in shapes:
                    self._carry([result, param], self._held[initial].split)
            op.args = [self._held[arg].matrix if arg in self._held else arg for arg in op.args]
        for block in op.blocks:
            self.block(block)
            ending = Builder(block.ops, op.position, op.role)
            for place, value in enumerate(block.yields):
                result = op.results[place]
                if result in shapes and result not in self._held:
                    self._carry([result], self._held[value].split)
                if result in shapes:
                    value = self._as_matrix(ending, value, shapes[result], self._held[result].split)
                block.yields[place] = self._renamed.get(value, value)
        op.results = [self._held[value].matrix if value in shapes else value for value in op.results]
        for block in op.blocks:
            block.params = [self._held[value].matrix if value in self._held else value for value in block.params]
        for value in op.defined():
            value.op = op
        build.ops.append(op)

    def _carry(self, tiles: list[Value], split: int) -> None:
        """Makes the matrices that a loop or a branch defines in place of these tiles."""
        for tile in tiles:
            self._held[tile] = _Held(Value(tile.dtype, _matrix_shape(tile.shape, split), tile.name), split)


def _by_halves(build: Builder, reduction: Op) -> Value:
    """Builds a reduction that combines the two halves of its axis, again and again."""
    (tile,), axis, combine = reduction.args, reduction.attrs["axis"], REDUCTIONS[reduction.kind]

    def part(start: int, stop: int) -> Value:
        return takes.take(build, tile, takes.along(tile.shape, axis, range(start, stop)))

    left_over = []
    while (extent := tile.shape[axis]) > 1:
        if extent % 2:
            left_over.append(part(extent - 1, extent))
        half = extent // 2
        tile = build(combine, part(0, half), part(half, 2 * half))
    for line in left_over:
        tile = build(combine, tile, line)
    return tile


def _in_window(build: Builder, op: Op, window: Window) -> Value | None:
    """Builds the same load or store, of a window that lacks some axes of extent 1."""
    if op.kind == "store":
        op.attrs["window"] = window
        build.op("store", [build.reshape(op.args[0], window.shape), *op.args[1:]], **op.attrs)
        return None
    return build.reshape(build.value("load", op.args, op.result.dtype, window.shape, window=window), op.result.shape)


def _in_layers(build: Builder, load: Op) -> Value:
    """Builds a load for each position along the shortest of the window's long axes, and joins them."""
    window, shape = load.attrs["window"], load.result.shape
    if math.prod(sorted(shape)[:-2]) > _MOST_MATRICES:
        reason = (
            f"a tile from an array that the kernel writes has at most {_MOST_MATRICES} matrices; load fewer at a time"
        )
        raise CompileError(reason, load.position)
    count, along = min((extent, axis) for axis, extent in enumerate(shape) if extent > 1)
    axis = window.axes[along]
    layer = replace(window, extents=(*window.extents[:axis], 1, *window.extents[axis + 1 :]))
    layers = []
    for position in range(count):
        indices = list(load.args)
        indices[axis] = build("add", indices[axis], position)
        layers.append(build.value("load", indices, load.result.dtype, layer.shape, window=layer))
    return takes.concatenated(build, layers, along)


def _window_indices(build: Builder, access: Op, coordinates: Sequence[Value]) -> tuple[list[Value], Value | None]:
    """Builds the indices of the elements at these coordinates of a window, and where they are before its stops."""
    window = access.attrs["window"]
    indices = window.starts(access)
    for axis, coordinate in zip(window.axes, coordinates):
        indices[axis] = build("add", coordinate, indices[axis])
    counts = None
    for axis, stop in window.stops(access).items():
        is_before = build("lt", indices[axis], stop)
        counts = is_before if counts is None else build("and", counts, is_before)
    return indices, counts


def gathered(build: Builder, load: Op, coordinates: Sequence[Value], shape: Shape) -> Value:
    """Builds a gather of the elements at these coordinates of a load's window."""
    indices, counts = _window_indices(build, load, coordinates)
    dtype = load.result.dtype
    tile = build.value("gather", indices, dtype, shape, array=load.attrs["window"].array)
    return tile if counts is None else build("where", counts, tile, literal(0, dtype))


def _by_indices(build: Builder, op: Op) -> Value | None:
    """Builds a gather or a scatter that does what the load or the store does."""
    window = op.attrs["window"]
    coordinates = [takes.coordinates(build, window.shape, axis) for axis in range(len(window.shape))]
    if op.kind == "load":
        return gathered(build, op, coordinates, window.shape)
    indices, _ = _window_indices(build, op, coordinates)
    for axis, stop in window.stops(op).items():
        indices[axis] = build("where", build("lt", indices[axis], stop), indices[axis], -1)
    op.attrs["window"] = Window(window.array, (None,) * len(indices), scattered=window.shape)
    build.op("store", [op.args[0], *indices], **op.attrs)
    return None
