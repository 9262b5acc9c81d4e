"""What a tile of indices has along each row of a gather, as a first element and a slope.

    x[t[:, None], k + arange(64)]       axis 0: first is the vector t, and the slope is 0
                                        axis 1: first is the scalar k, and the slope is 1

The indices are followed back through views and arithmetic, to `arange` and to loads. That makes new ops, on vectors
with an element for each row, whatever shapes the kernel gave its indices on the way.
"""

from typing import NamedTuple

import numpy as np

from raddle.analysis.runs import pattern_of
from raddle.analysis.values import literal_of
from raddle.errors import Position
from raddle.ir.arrays import Array, Window
from raddle.ir.build import Builder
from raddle.ir.chains import memoised
from raddle.ir.core import Op, Value, literal
from raddle.ir.ops import KINDS
from raddle.ir.types import cdiv, int32


class NoLine(Exception):
    """A tile is not known to change evenly along the rows."""


class Unreachable(NoLine):
    """A tile comes from work that only a computing role can do."""


class _Place(NamedTuple):
    """A coordinate along one axis of some tile, in terms of the row and the column of the gathered one."""

    per_row: int
    per_column: int
    first: int = 0


_ROW, _COLUMN, _FIRST = _Place(1, 0), _Place(0, 1), _Place(0, 0)


class Line(NamedTuple):
    """What some tile has along each gathered row: `first`, and then `slope` more with each column."""

    first: Value  # a vector with an element for each row, or a scalar if they agree
    slope: int = 0


class Lines:
    """The lines of the tiles that broadcast to one matrix. Their vectors and new scalars are the results of `ops`."""

    chunk: int | None = None  # as in `Rows`

    def __init__(self, matrix: Value, row_axis: int, written: set[Array], position: Position) -> None:
        """The rows are numbered along `row_axis` of the matrix. The kernel stores to the arrays that are `written`."""
        self.row_axis = row_axis
        self.count = matrix.shape[row_axis]
        self.places = (_ROW, _COLUMN) if row_axis == 0 else (_COLUMN, _ROW)
        self.written = written
        self.ops: list[Op] = []
        self.build = Builder(self.ops, position)
        self._at = memoised(self._derive)

    def of(self, value: Value, places: tuple[_Place, ...] | None = None) -> Line:
        """The line of a scalar, or of a tile that broadcasts to the matrix, or to a tile at these other places."""
        places = self.places if places is None else places
        own = places[len(places) - len(value.shape) :]
        line: Line = self._at(value, tuple(_FIRST if extent == 1 else at for at, extent in zip(own, value.shape)))
        return line

    def column(self, value: Value, at: int) -> Value:
        """The element that such a value has in each row at this column, whatever the others are."""
        return self.of(value, tuple(_Place(0, 0, at) if place is _COLUMN else place for place in self.places)).first

    def first_element(self, value: Value) -> Value:
        """The scalar that such a value has in the first row and the first column."""
        return self.of(value, (_FIRST, _FIRST)).first

    def _derive(self, value: Value, places: tuple[_Place, ...]) -> Line:
        """The line of a value's elements at these places."""
        if not value.shape:
            return Line(value)
        op = value.source
        if op.kind in ("transpose", "reshape", "slice"):
            return self.of(op.args[0], _places_in_operand(op, places))
        if op.kind == "broadcast":
            return self.of(op.args[0], places)
        if op.kind == "arange":
            return self._coordinates(places[0])
        if op.kind == "load" and op.attrs["window"].array not in self.written and op.attrs["window"].is_one_box:
            return Line(self._loaded(op, places))
        is_steady_gather = op.kind == "gather" and op.attrs["array"] not in self.written
        if KINDS[op.kind].elementwise or op.kind == "convert" or is_steady_gather:
            lines = [self.of(arg, places) for arg in op.args]
            firsts = [line.first for line in lines]
            shape = np.broadcast_shapes(*(first.shape for first in firsts))
            slope = self._slope(op, lines, places)
            if op.kind == "gather" and not shape:
                window = Window(op.attrs["array"], (None,) * len(firsts))
                return Line(self.build.value("load", firsts, value.dtype, window=window))
            return Line(self.build.value(op.kind, firsts, value.dtype, shape, **op.attrs), slope)
        raise Unreachable

    def _coordinates(self, place: _Place) -> Line:
        """Builds the line of the coordinates that a place has."""
        if not place.per_row:
            return Line(literal(place.first), place.per_column)
        numbers = self._down_the_rows(self.build.value("arange", [], int32, (self.count,)))
        return Line(self.build("add", numbers, place.first) if place.first else numbers)

    def _down_the_rows(self, vector: Value) -> Value:
        """The tile that stands for a vector with an element for each row."""
        return vector

    def _loaded(self, load: Op, places: tuple[_Place, ...]) -> Value:
        """Builds a load of only those of a tile's elements that are at these places."""
        if any(place.per_column for place in places):
            raise NoLine
        window = load.attrs["window"]
        starts = list(window.starts(load))
        extents: list[int | None] = [None] * len(starts)
        for axis, place in zip(window.axes, places):
            if place.first:
                starts[axis] = self.build("add", starts[axis], place.first)
            if place.per_row:
                extents[axis] = self.count
        part = Window(window.array, tuple(extents), window.clipped)
        indices = [*starts, *window.stops(load).values()]
        loaded = self.build.value("load", indices, load.result.dtype, part.shape, window=part)
        loaded.name = load.result.name
        return self._down_the_rows(loaded) if loaded.shape else loaded

    def _slope(self, op: Op, lines: list[Line], places: tuple[_Place, ...]) -> int:
        """The slope of the result of an op at these places, whose operands have these lines."""
        slopes = [line.slope for line in lines]
        if not any(slopes):
            return 0
        if op.kind == "add":
            return slopes[0] + slopes[1]
        if op.kind == "sub":
            return slopes[0] - slopes[1]
        if op.kind == "neg":
            return -slopes[0]
        if op.kind == "mul":
            for slope, other in zip(slopes, reversed(op.args)):
                if slope and literal_of(other) is not None:
                    return slope * int(literal_of(other))
        axis = [place.per_column for place in places].index(1)  # it may be a quotient that no row crosses
        pattern = pattern_of(op.result, axis - len(places), op.result.shape[axis])
        if pattern and (pattern.is_uniform or pattern.counts_up):
            return 0 if pattern.is_uniform else 1
        raise NoLine


class Chunks(Lines):
    """The same for rows that are cut into chunks. A tile is taken only at the first column of each, so no slope counts.

    The new tiles have a row for each row and a column for each chunk, or broadcast to that.
    """

    def __init__(self, matrix: Value, row_axis: int, written: set[Array], position: Position, chunk: int) -> None:
        super().__init__(matrix, row_axis, written, position)
        self.chunk: int = chunk
        self.chunks = cdiv(matrix.shape[1 - row_axis], chunk)  # in each row

    def _coordinates(self, place: _Place) -> Line:
        if not place.per_column:
            return super()._coordinates(place)
        numbers = self.build.reshape(self.build.value("arange", [], int32, (self.chunks,)), (1, self.chunks))
        return Line(self.build("add", self.build("mul", numbers, self.chunk), place.first))

    def _down_the_rows(self, vector: Value) -> Value:
        return self.build.reshape(vector, (self.count, 1))


def _places_in_operand(view: Op, places: tuple[_Place, ...]) -> tuple[_Place, ...]:
    """Where the operand of a transpose, a slice or a reshape has the elements that its result has at these places."""
    if view.kind == "transpose":
        return places[::-1]
    if view.kind == "slice":
        moved, axis = list(places), view.attrs["axis"]
        moved[axis] = moved[axis]._replace(first=moved[axis].first + view.attrs["start"])
        return tuple(moved)
    long_axes = iter([place for place, extent in zip(places, view.result.shape) if extent > 1])
    return tuple(next(long_axes) if extent > 1 else _FIRST for extent in view.args[0].shape)
