"""The steps of `place` that add moves between registers and shared memory, and that tidy them."""

from collections.abc import Set
from typing import NamedTuple

from raddle.analysis.values import viewed
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import rebuild, remove_dead, substitute
from raddle.ir.ops import VIEWS
from raddle.ir.roles import Role
from raddle.ir.types import round_up
from raddle.passes.roles.cross import uses_by
from raddle.targets.matrix import MatrixInstruction

_HOISTED = (*VIEWS, "pad", "make_operand", "stash")  # a stash, and the ops that only prepare a tile for a product


def is_shared(value: Value) -> bool:
    """Whether the value is to lie in shared memory. Unlike `Value.in_scratchpad`, this needs no layout yet."""
    origin = viewed(value)
    return origin.kind == "stash" or (origin.role is not None and origin.role.fetches)


def stash(build: Builder, tile: Value) -> Value:
    """Adds a move of the tile to shared memory, and returns the tile that is there."""
    stashed = build.value("stash", [tile], tile.dtype, tile.shape)
    stashed.name = tile.name
    return stashed


def read(build: Builder, tile: Value) -> Value:
    """Adds a move of the tile from shared memory, and returns the tile in registers."""
    return build.value("read", [tile], tile.dtype, tile.shape)


def by_way_of_shared_memory(build: Builder, tile: Value) -> Value:
    """Returns a copy of a tile in registers, which is free to have another layout."""
    return read(build, stash(build, tile))


def _in_registers(build: Builder, value: Value) -> Value:
    """Returns the value, after reading it if it is in shared memory."""
    return read(build, value) if is_shared(value) else value


def _in_shared_memory(build: Builder, tile: Value) -> Value:
    """Returns the tile, after stashing it if it is in registers."""
    return tile if is_shared(tile) else stash(build, tile)


def move_operands(block: Block, matrix: MatrixInstruction, in_place: Set[Op]) -> None:
    """Moves each operand to a memory in which its op can use it. Only products use tiles in shared memory.

    The slices that are `in_place` stay there, and the others are read.
    """
    old, block.ops = block.ops, []
    for op in old:
        for inner in op.blocks:
            move_operands(inner, matrix, in_place)
        build = Builder(block.ops, op.position, op.role)
        if op.kind == "dot":
            _pad_depth(build, op, matrix)
            _move_factors(build, op)
        elif op in in_place:
            op.args = [_in_shared_memory(build, op.args[0])]
        elif op.kind == "slice":
            _slice_in_shared_memory(build, op)
        elif op.kind == "repeat":  # its elements change threads, so it is a way to read shared memory
            op.kind, op.args = "read", op.args if is_shared(op.args[0]) else [stash(build, op.args[0])]
        elif op.kind != "transpose":
            _read_operands(block, op)
        block.ops.append(op)


def _pad_depth(build: Builder, product: Op, matrix: MatrixInstruction) -> None:
    """Pads the axis that a product sums over with zeros, up to what a whole number of instructions take.

    The depth of an 8-bit product is whole already.
    """
    rows, depth = product.args[0].shape
    columns = product.result.shape[1]
    padded = round_up(depth, matrix.depth(product.args[0].dtype))
    if padded == depth:
        return
    for which, shape in enumerate([(rows, padded), (padded, columns)]):
        operand = product.args[which]
        product.args[which] = build.value("pad", [_in_registers(build, operand)], operand.dtype, shape)


def _move_factors(build: Builder, product: Op) -> None:
    """Puts wgmma's right operand into shared memory, and what the product adds to into registers."""
    right = 1 - product.left
    product.args[right] = _in_shared_memory(build, product.args[right])
    # wgmma reads 8-bit numbers from shared memory only along the depth. `simplify` has seen to the right operand.
    first = product.args[0]
    if first.dtype.itemsize == 1 and is_shared(first) and not _is_loaded_by_rows(first):
        product.args[0] = read(build, first)
    product.args[2:] = [_in_registers(build, onto) for onto in product.args[2:]]


def _is_loaded_by_rows(tile: Value) -> bool:
    """Whether a matrix in shared memory is sure to have its last axis contiguous. A stashed one may lie either way."""
    origin = _before_transposes(tile)
    if origin.tile.kind != "load":
        return False
    window = origin.tile.source.attrs["window"]
    is_loaded_by_columns: bool = window.array.storage().inner == window.axes[0]
    return is_loaded_by_columns == origin.transposed


def _slice_in_shared_memory(build: Builder, op: Op) -> None:
    """Turns a slice into the read of a slice of shared memory, since its elements change threads."""
    whole = _in_shared_memory(build, op.args[0])
    part = build.value("slice", [whole], op.result.dtype, op.result.shape, **op.attrs)
    op.kind, op.args, op.attrs = "read", [part], {}


def _read_operands(block: Block, op: Op) -> None:
    """Reads whatever the op takes from shared memory. What one of its blocks yields is read at that block's end."""
    known: dict[tuple[int, Value, Role | None], Value] = {}
    for values, index, role in uses_by(op):
        key = id(values), values[index], role
        if key not in known:
            owner = next((inner for inner in op.blocks if inner.yields is values), block)
            known[key] = _in_registers(Builder(owner.ops, op.position, role), values[index])
        values[index] = known[key]


class _View(NamedTuple):
    """A tile, and whether its transpose is meant."""

    tile: Value
    transposed: bool


def _before_transposes(tile: Value) -> _View:
    """Returns the tile of which this one is a chain of transposes."""
    transposed = False
    while tile.kind == "transpose":
        tile = tile.source.args[0]
        transposed = not transposed
    return _View(tile, transposed)


def share_stashes(body: Block) -> None:
    """Has each role stash a tile only once in a block, for the tile and its transposes."""
    replaced: dict[Value, Value] = {}
    for block in body.blocks():
        first_stashes: dict[tuple[Value, Role | None], _View] = {}
        for op in [op for op in block.ops if op.kind == "stash"]:
            origin = _before_transposes(op.args[0])
            first = first_stashes.setdefault((origin.tile, op.role), _View(op.result, origin.transposed))
            if first.transposed != origin.transposed:
                op.kind, op.args = "transpose", [first.tile]
            elif first.tile is not op.result:
                replaced[op.result] = first.tile
    substitute(body, replaced)
    remove_dead(body)


def hoist_stashes(body: Block) -> None:
    """Stashes a tile from outside a loop once, before the loop."""
    for op, build in rebuild(body):
        if op.kind == "for":
            _hoist_from(op, build)
        build.ops.append(op)


def _hoist_from(loop: Op, before: Builder) -> None:
    """Moves out of the loop the stashes and the views of tiles in registers that no step changes."""
    inside = {value for op in loop.walk() for value in op.defined()}
    for op in list(loop.body.ops):
        is_invariant = op.kind in _HOISTED and inside.isdisjoint(op.args)
        if is_invariant and op.result.shape and not is_shared(op.args[0]):
            loop.body.ops.remove(op)
            before.ops.append(op)
            inside.remove(op.result)


def stash_at_once(body: Block) -> None:
    """Moves each stash up to the op that makes its tile, along with any transposes between them.

    That frees the registers, and the other warps have written their parts by the time that they are needed.
    """
    for block in body.blocks():
        for stashing in [op for op in block.ops if op.kind == "stash"]:
            moved = [stashing]
            maker = stashing.args[0].op
            while maker in block.ops and maker.kind == "transpose":
                moved.insert(0, maker)
                maker = maker.args[0].op
            if maker in block.ops:
                block.ops = [op for op in block.ops if op not in moved]
                after = block.ops.index(maker) + 1
                block.ops[after:after] = moved
