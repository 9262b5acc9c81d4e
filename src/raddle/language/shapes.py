"""Tiles in other shapes: reshaped, transposed, sliced and joined. The functions here work on values of the program."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from raddle.errors import CompileError
from raddle.ir import takes
from raddle.ir.core import Value
from raddle.ir.takes import with_extent
from raddle.ir.types import Shape
from raddle.language.context import current, refuse

_MATRIX_AXES = 2


def as_axis(axis: Any, rank: int, owner: object) -> int:
    """Checks an axis that the user gave for `owner`, and returns it as counted from the first."""
    if not (isinstance(axis, int | np.integer) and -rank <= axis < rank):
        refuse(f"{owner!r} has no axis {axis}")
    return int(axis) % rank


def coordinates(shape: Shape, axis: int) -> Value:
    """0, 1, 2 and so on along one axis, as a tile that broadcasts to this shape."""
    return takes.coordinates(current().build, shape, axis)


def at_positions(value: Value, axis: int, positions: Sequence[int]) -> Value:
    """The tile's elements at these positions along an axis. Where a position is `ANY`, the caller must ignore them."""
    return takes.take(current().build, value, takes.along(value.shape, axis, positions))


def reshaped(value: Value, sizes: Sequence[Any]) -> Value:
    """The elements in their order, in a tile of these extents. One of them may be -1, for whatever is left."""
    extents = [operator.index(size) for size in sizes]
    if extents.count(-1) == 1 and 0 not in extents:
        extents[extents.index(-1)] = value.size // -math.prod(extents)
    if math.prod(extents) != value.size or min(extents, default=1) < 1:
        refuse(f"a tile of shape {value.shape} cannot be reshaped to {tuple(map(operator.index, sizes))}")
    if value.size == 1:
        return current().build.reshape(value, tuple(extents))
    return takes.take(current().build, value, takes.in_order(tuple(extents)))


def transposed(value: Value, axes: Sequence[int]) -> Value:
    """The tile whose axis `i` is axis `axes[i]` of this one."""
    if sorted(axes) != list(range(len(value.shape))):
        refuse(f"to transpose a tile of shape {value.shape}, name each of its axes once, not {tuple(axes)}")
    if list(axes) == sorted(axes):
        return value
    if len(axes) == _MATRIX_AXES:
        return current().build.transpose(value)
    tables = takes.in_order(value.shape)
    return takes.take(current().build, value, tuple(tables[axis] for axis in axes))


def indexed(value: Value, items: Sequence[Any], owner: object) -> Value:
    """The part of a tile that constant indices and slices pick. A None adds an axis."""
    shape: list[int] = []  # of the result, so far
    kept: list[range] = []  # along each of the tile's axes, so far
    for item in _one_for_each_axis(items, len(value.shape), owner):
        if item is None:
            shape.append(1)
            continue
        kept.append(_kept_positions(item, value.shape[len(kept)]))
        if isinstance(item, slice):
            shape.append(len(kept[-1]))
    return current().build.reshape(_part(value, kept), tuple(shape))


def _one_for_each_axis(given: Sequence[Any], rank: int, owner: object) -> list[Any]:
    """The index with `...` and any missing axes spelled out."""
    items = list(given)
    missing = rank - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0:
        refuse(f"too many indices for {owner!r}")
    dots = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
    items[dots : dots + 1] = [slice(None)] * missing
    return items


def _kept_positions(item: Any, extent: int) -> range:
    """The positions that a constant index or slice picks along a tile's axis. Negative ones count from the end."""
    if isinstance(item, bool):
        refuse(f"{item} does not index a tile's axis")
    try:
        picked = range(extent)[item]
    except CompileError:
        refuse("a tile is indexed by constants; for a run-time index, load the part that you need or use rd.where")
    except (IndexError, TypeError, ValueError):
        refuse(f"{item!r} does not index a tile's axis of extent {extent}")
    kept: range = range(picked, picked + 1) if isinstance(picked, int) else picked
    if not kept:
        refuse(f"a slice of a tile is not empty, but {item!r} is, along an axis of extent {extent}")
    return kept


def _part(value: Value, kept: list[range]) -> Value:
    """The tile with only these positions along each axis. A block of a matrix is a `slice`, which may need no copy."""
    build = current().build
    has_steps = any(positions.step != 1 and len(positions) > 1 for positions in kept)
    if has_steps or len(kept) > _MATRIX_AXES:
        tables = zip(takes.in_order(value.shape), kept)
        return takes.take(build, value, tuple(tuple(table[at] for at in positions) for table, positions in tables))
    for axis, positions in enumerate(kept):
        if len(positions) < value.shape[axis]:
            shape = with_extent(value.shape, axis, len(positions))
            value = build.value("slice", [value], value.dtype, shape, axis=axis, start=positions.start)
    return value
