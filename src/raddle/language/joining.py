"""`rd.concatenate` and `rd.stack`, which make one tile of several."""

from collections.abc import Sequence

from raddle.ir.takes import concatenated, with_extent
from raddle.language.context import current, refuse
from raddle.language.operands import as_value, common_type, shape_of
from raddle.language.shapes import as_axis
from raddle.language.tiles import Operand, Tile


def concatenate(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """The tiles one after another along an axis. They must agree along the other axes."""
    _check_sequence("concatenate", tiles)
    dtype = common_type(*tiles)
    parts = [as_value(tile, dtype) for tile in tiles]
    axis = as_axis(axis, len(parts[0].shape), tiles[0])
    if len({(len(part.shape), with_extent(part.shape, axis, 1)) for part in parts}) > 1:
        refuse(f"rd.concatenate needs shapes that differ only along axis {axis}, not {_shapes(tiles)}")
    return Tile(concatenated(current().build, parts, axis))


def stack(tiles: Sequence[Operand], axis: int = 0) -> Tile:
    """The tiles, or the scalars, side by side along a new axis. They must have one shape.

    `rd.stack([low, high], axis=-1).reshape(rows, -1)` interleaves the columns of two matrices.
    """
    _check_sequence("stack", tiles)
    shape, dtype = shape_of(tiles[0]), common_type(*tiles)
    if any(shape_of(tile) != shape for tile in tiles):
        refuse(f"rd.stack needs tiles of one shape, not {_shapes(tiles)}")
    axis = as_axis(axis, len(shape) + 1, f"a stack of tiles of shape {shape}")
    return concatenate([Tile(as_value(tile, dtype)).reshape(*shape[:axis], 1, *shape[axis:]) for tile in tiles], axis)


def _check_sequence(function: str, tiles: Sequence[Operand]) -> None:
    """Refuses anything but a list or a tuple with something in it."""
    if not isinstance(tiles, list | tuple) or not tiles:
        refuse(f"rd.{function} takes a list of tiles, as in rd.{function}([a, b], axis=1)")


def _shapes(tiles: Sequence[Operand]) -> str:
    """Their shapes, for a message."""
    return " and ".join(str(shape_of(tile)) for tile in tiles)
