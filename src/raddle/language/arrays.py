"""`rd.Array`: an array argument as a kernel sees it. Indexing loads a tile, and assigning stores one."""

import operator
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, overload

from raddle.errors import CompileError
from raddle.ir.arrays import Array as ProgramArray
from raddle.ir.arrays import Window
from raddle.ir.core import Value, literal
from raddle.ir.limits import MAX_EXTENT
from raddle.ir.types import INTEGERS, DType, float32, int32
from raddle.language.context import current, refuse
from raddle.language.operands import (
    as_index,
    as_value,
    broadcast,
    common_shape,
    is_operand,
    natural_type,
    shape_of,
    with_rank,
)
from raddle.language.tiles import Operand, Scalar, Tile

_TILE_AXES = 2  # the most that a load may give


def as_extent(size: Any) -> int:
    """Checks a size that is to be a tile's extent, and returns it as a Python int."""
    extent = operator.index(size)
    if not 1 <= extent <= MAX_EXTENT:
        refuse(f"a tile's extent must be from 1 to {MAX_EXTENT}, not {extent}")
    return extent


@dataclass(frozen=True, eq=False)
class Span:
    """What `rd.span` gives: `size` positions along an array's axis from `start`, of which none from `stop` on count."""

    start: Scalar
    size: int
    stop: Scalar | None = None

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Span | slice) and other is not self:
            refuse("spans cannot be compared; compare their starts")
        return other is self

    __hash__ = object.__hash__


AxisIndex: TypeAlias = int | Span | slice | Tile | EllipsisType
Index: TypeAlias = AxisIndex | tuple[AxisIndex, ...]


class Array:
    """An array argument, as the kernel's code sees it. The caller passes a torch tensor, or a CuPy or numpy array.

    Indexing it loads a tile. Assigning to an index stores one, converted to the array's type:

        tile = x[batch, rd.span(row, 64), :]
        out[batch, rd.span(row, 64), :] = tile * 2

    An index for one axis is an integer, an `rd.span`, or a slice with constant ends. A load may also be indexed by
    tiles of integers, as in `x[rows, rd.span(k, 64)]`. Reads outside the array give 0, and writes there are dropped.
    Negative indices are outside.
    """

    __slots__ = ("__weakref__", "_own", "_trace")

    def __init__(self, array: ProgramArray) -> None:
        self._own = array
        self._trace = current()

    @property
    def dtype(self) -> DType:
        """The element type. It is Raddle's, such as `rd.bfloat16`, whichever library the array is from."""
        return self._array.dtype

    @property
    def shape(self) -> tuple[Scalar, ...]:
        """The size along each axis. These are run-time scalars, so one binary serves every size.

        Using one as a tile's extent fixes it, and the kernel is compiled again for another.
        """
        return tuple(Tile(size, is_python=True) for size in self._array.sizes)

    @property
    def ndim(self) -> int:
        """The number of axes, which is known at compile time."""
        return len(self._array.sizes)

    @overload
    def __getitem__(self, index: int | tuple[int, ...]) -> Scalar: ...
    @overload
    def __getitem__(self, index: Index) -> Tile: ...
    def __getitem__(self, index: Index) -> Tile:
        """Loads a tile, or a scalar if every axis has an integer."""
        items = _items_of(index)
        if any(map(shape_of, items)):
            return self._load_by_tiles_and_spans(items)
        window, indices = self._window(items)
        return Tile(current().build.value("load", indices, self.dtype, window.shape, window=window))

    def __setitem__(self, index: Index, tile: Operand) -> None:
        """Stores a tile, a scalar or a number, broadcast to the shape that the index covers."""
        window, indices = self._window(_items_of(index))
        stored = broadcast(as_value(tile, self.dtype), window.shape)
        current().build.op("store", [stored, *indices], window=window)

    @property
    def _array(self) -> ProgramArray:
        """The program's array. Refuses one that belongs to another trace."""
        if self._trace is not current():
            refuse(
                f"this uses the array {self._own.name}, which Python has kept from an earlier call or another kernel"
            )
        return self._own

    def _add(self, index: Index, tile: Operand) -> None:
        """Does `rd.atomic_add`, which is a store that is marked as adding."""
        if self.dtype != float32:
            refuse(f"rd.atomic_add adds to float32 arrays, and {self._array.name} is {self.dtype}")
        self[index] = tile
        store = current().open[-1].ops[-1]
        store.attrs["adds"] = True

    def _window(self, items: tuple[Any, ...]) -> tuple[Window, list[Value]]:
        """The part of the array that an index covers, with the operands of its load or store: starts, then stops."""
        starts: list[Value] = []
        spans: dict[int, Span] = {}  # by axis
        for axis, item in enumerate(self._one_for_each_axis(items)):
            if isinstance(item, Span):
                spans[axis] = item
                starts.append(as_index(item.start, "an index"))
            else:
                starts.append(as_index(item, "an index"))
        stops = {axis: as_index(span.stop, "a stop") for axis, span in spans.items() if span.stop is not None}
        extents = tuple(spans[axis].size if axis in spans else None for axis in range(self.ndim))
        return Window(self._array, extents, tuple(stops)), [*starts, *stops.values()]

    def _one_for_each_axis(self, given: tuple[Any, ...]) -> list[Any]:
        """The index with `...` and any missing axes spelled out, and with spans in place of slices."""
        items = list(given)
        whole = slice(None)
        dots = next((place for place, item in enumerate(items) if item is Ellipsis), None)
        if dots is not None:
            items[dots : dots + 1] = [whole] * (self.ndim - len(items) + 1)
        if len(items) > self.ndim:
            refuse(f"{self._array.name} has {self.ndim} axes, but {len(items)} indices were given")
        items += [whole] * (self.ndim - len(items))
        return [_as_span(item, size) if isinstance(item, slice) else item for item, size in zip(items, self.shape)]

    def _load_by_tiles_and_spans(self, given: tuple[Any, ...]) -> Tile:
        """Loads by an index that has a tile of integers in it, and perhaps a span or a slice.

        As in numpy, the tiles together give the result one axis, and the span gives it the other.
        """
        items = self._one_for_each_axis(given)
        spanned = [axis for axis, item in enumerate(items) if isinstance(item, Span)]
        if not spanned:
            return self._load_by_tiles(tuple(items))
        name = self._array.name
        if len(spanned) > 1 or any(len(shape_of(item)) > 1 for item in items):
            refuse(
                f"this would give a tile of more than two axes; beside tiles of one axis, {name} may have one span, "
                f"as in {name}[rows, rd.span(k, 64)]"
            )
        (axis,) = spanned
        span, before = items[axis], items[:axis]
        is_span_first = not any(map(shape_of, before))
        if is_span_first and before:
            refuse(
                "numpy and torch disagree on the axes of an index with an integer, then a span, then a tile; "
                "in place of the span, write start + rd.arange(size)[:, None]"
            )

        build = current().build
        coordinates = build.value("arange", [], int32, (span.size,))
        coordinates = build.reshape(coordinates, (span.size, 1) if is_span_first else (1, span.size))
        positions = build("add", coordinates, as_index(span.start, "an index"))
        if not is_span_first:
            items = [item[:, None] if shape_of(item) else item for item in items]
        items[axis] = Tile(positions)
        tile = self._load_by_tiles(tuple(items))
        if span.stop is None:
            return tile
        counts = build("lt", positions, as_index(span.stop, "a stop"))
        return Tile(build("where", counts, as_value(tile), literal(0, self.dtype)))

    def _load_by_tiles(self, items: tuple[Any, ...]) -> Tile:
        """Loads by an index that has a tile of integers in it.

        That is a gather, unless each such tile counts up along an axis of its own. Then it is an ordinary load.
        """
        if not all(is_operand(x) and natural_type(x) in INTEGERS for x in items):
            refuse(f"an index of {self._array.name} must be an integer, a tile of integers, a span or a slice")
        build = current().build
        indices = [as_value(item, int32) for item in items]
        shape = common_shape(indices)
        indices = [with_rank(index, len(shape)) for index in indices]
        starts = [_first_of_run(index) if index.shape else index for index in indices]

        ordinary: list[Span | Tile] = []  # the same index, by spans and scalars
        axes: list[int] = []  # of the result, along which the spans lie
        for index, start in zip(indices, starts):
            if start is not None and index.shape:
                ordinary.append(Span(Tile(start), index.size))
                axes.append(index.shape.index(index.size))
            elif start is not None:
                ordinary.append(Tile(start))
        if len(ordinary) < len(indices) or len(set(axes)) < len(axes) or len(axes) > _TILE_AXES:
            return Tile(build.value("gather", indices, self.dtype, shape, array=self._array))
        tile = self[tuple(ordinary)]
        if axes != sorted(axes):
            tile = tile.T
        return Tile(build.reshape(as_value(tile), shape))

    # The rest answers what Python itself asks of an object, or refuses where the answer needs the elements.

    def _refuse_use(self, *_: Any, **__: Any) -> NoReturn:
        """Refuses to stand for a tile or a number."""
        refuse(f"{self._array.name} is an array; index it to load a tile, or use its .shape")

    if not TYPE_CHECKING:  # so that a type checker refuses these too
        __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __radd__ = __rmul__ = _refuse_use
        __bool__ = __len__ = __lt__ = __le__ = __gt__ = __ge__ = __array__ = __reduce__ = _refuse_use

    def __iter__(self) -> NoReturn:
        refuse(f"cannot iterate over the array {self._array.name}; loop over a range and index it")

    def __eq__(self, other: object) -> bool:
        """False for None or a text, which no element equals, so that `None in arrays` works. Refuses the rest."""
        if other is None or isinstance(other, str):
            return False
        self._refuse_use()

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        """Describes the array. The trace notes the words, so that `text.marked` knows them again."""
        text = f"the array {self._own.name}"
        self._trace.descriptions.add(text)
        return text


def _items_of(index: Any) -> tuple[Any, ...]:
    """What stands between the brackets, as a tuple even if it is one item."""
    return index if isinstance(index, tuple) else (index,)


def _as_span(item: slice, size: Scalar) -> Span:
    """The span for a slice along an axis of this size. An open end fixes the size at compile time."""
    if item.step is not None:
        refuse("a slice of an array cannot have a step; pass a strided view of the array")
    try:
        start = 0 if item.start is None else operator.index(item.start)
        stop = operator.index(size if item.stop is None else item.stop)
    except CompileError:
        refuse("a slice needs constant ends; write rd.span(start, size) for a run-time start")
    if start < 0 or stop < 0:
        refuse("negative indices do not count from the end in a kernel; use rd.span with the array's size")
    return Span(start, as_extent(stop - start))


def _first_of_run(tile: Value) -> Value | None:
    """The first element of a tile that is `rd.arange` plus or minus some scalars, or None for any other tile."""
    offsets: list[tuple[str, Value]] = []  # each after "add" or "sub", the outermost first
    while tile.kind in ("reshape", "add", "sub"):
        kind, args = tile.kind, tile.source.args
        if kind == "reshape":
            tile = args[0]
        elif kind == "sub" or args[0].shape:
            tile, offset = args
            offsets.append((kind, offset))
        else:
            offset, tile = args
            offsets.append((kind, offset))
    if tile.kind != "arange" or any(offset.shape for _, offset in offsets):
        return None
    first = literal(0)
    for kind, offset in reversed(offsets):
        adds_to_zero = first.literal == 0 and kind == "add"
        first = offset if adds_to_zero else current().build(kind, first, offset)
    return first
