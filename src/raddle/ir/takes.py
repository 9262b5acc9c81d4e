"""The op `take`, which moves a tile's elements to other positions that are known at compile time.

A reshape, a transpose of many axes, a slice with a step and a round of a sort are all such moves. The op has a table of
*offsets* for each axis of its result. An element's offsets add up to its number in the operand, counted row by row:

    x of shape (2, 4)       take x, offsets ((0, 4), (1, 3))        is x[:, 1::2]

An offset of `ANY` says that the program ignores those elements of the result, so that any number will do there.
"""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from raddle.ir.attributes import Offsets
from raddle.ir.build import Builder
from raddle.ir.core import Value
from raddle.ir.layouts import dense_strides
from raddle.ir.offsets import ANY
from raddle.ir.types import Shape, int32


def in_order(shape: Shape) -> Offsets:
    """The offsets with which a tile of this shape takes an operand's elements in the order in which they are."""
    return tuple(tuple(range(0, extent * stride, stride)) for extent, stride in zip(shape, dense_strides(shape)))


def along(shape: Shape, axis: int, positions: Iterable[int]) -> Offsets:
    """The offsets that take these positions along one axis of a tile of this shape. A position may be `ANY`."""
    offsets, stride = list(in_order(shape)), dense_strides(shape)[axis]
    offsets[axis] = tuple(ANY if position == ANY else int(position) * stride for position in positions)
    return tuple(offsets)


def joined(tables: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """One table for several neighbouring axes, as if they were one."""
    grids = np.ix_(*map(np.array, tables))
    is_ignored = functools.reduce(np.logical_or, [grid == ANY for grid in grids], np.False_)
    return tuple(np.where(is_ignored, ANY, sum(grids)).ravel().tolist())


def take(build: Builder, tile: Value, offsets: Offsets) -> Value:
    """Builds a `take`, or a plain view if that leaves every element where it is."""
    shape = tuple(map(len, offsets))
    if tile.size == 1:
        only = build.reshape(tile, (1,) * len(shape))
        return only if only.shape == shape else build.value("broadcast", [only], tile.dtype, shape)
    long_tables = [table for table in offsets if len(table) > 1 or table[0] != 0]
    if long_tables == [table for table in in_order(tile.shape) if len(table) > 1]:
        return build.reshape(tile, shape)
    if len(tile.shape) == 2 and offsets == in_order(tile.shape)[::-1]:
        return build.transpose(tile)
    return build.value("take", [tile], tile.dtype, shape, offsets=offsets)


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    """The shape, with another extent along one axis."""
    return (*shape[:axis], extent, *shape[axis + 1 :])


def coordinates(build: Builder, shape: Shape, axis: int) -> Value:
    """Builds 0, 1, 2 and so on along one axis, as a tile that broadcasts to this shape."""
    counting = build.value("arange", [], int32, (shape[axis],))
    return build.reshape(counting, with_extent((1,) * len(shape), axis, shape[axis]))


def concatenated(build: Builder, parts: Sequence[Value], axis: int) -> Value:
    """Builds the parts one after another along an axis. They agree in their type, and along their other axes."""
    shape = with_extent(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    position = coordinates(build, shape, axis)
    whole, start = parts[0], 0
    for part in parts:
        extent = part.shape[axis]
        if extent > 1:  # any other broadcasts
            positions = [ANY] * start + list(range(extent)) + [ANY] * (shape[axis] - start - extent)
            part = take(build, part, along(part.shape, axis, positions))
        whole = build("where", build("lt", position, start), whole, part) if start else part
        start += extent
    return whole
