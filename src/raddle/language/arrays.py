"""`rd.Array`: an array argument as a kernel sees it. Indexing loads a tile, and assigning stores one."""

import math
import operator
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, overload

from raddle.errors import CompileError
from raddle.ir.arrays import Array as ProgramArray
from raddle.ir.arrays import Window
from raddle.ir.core import Value, literal
from raddle.ir.limits import MAX_EXTENT
from raddle.ir.types import INTEGERS, DType, bfloat16, float16, float32, int32
from raddle.language.context import current, refuse
from raddle.language.operands import (
    as_index,
    as_indices,
    as_value,
    broadcast,
    common_shape,
    is_operand,
    natural_type,
    shape_of,
    with_rank,
)
from raddle.language.scalars import Scalar
from raddle.language.shapes import coordinates
from raddle.language.suggestions import missing_attribute
from raddle.language.tiles import Operand, Tile

_ATOMIC_TYPES = {"add": (float32, bfloat16, float16, int32), "max": (float32, int32)}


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

    An index for one axis is an integer, an `rd.span`, or a slice with constant ends. It may also be a
    tile of integers, as in `x[rows, rd.span(k, 64)]`. Reads outside the array give 0, and writes there are dropped.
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
        items = _items_of(index)
        if any(map(shape_of, items)):
            self._scatter(items, tile)
            return
        window, indices = self._window(items)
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

    def _combine(self, how: Literal["add", "max"], index: Index, tile: Operand) -> None:
        """Does `rd.atomic_add` or `rd.atomic_max`, each of which is a store that is marked as atomic."""
        if self.dtype not in _ATOMIC_TYPES[how]:
            *others, last = map(str, _ATOMIC_TYPES[how])
            types = f"{', '.join(others)} or {last}"
            refuse(f"rd.atomic_{how} takes arrays of {types}, and {self._array.name} is {self.dtype}")
        self[index] = tile
        store = current().open[-1].ops[-1]
        store.attrs["atomic"] = how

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

    def _as_tiles(self, given: tuple[Any, ...]) -> tuple[list[Value], Value | None]:
        """An index that has a tile in it, as a tile or a scalar for each axis, and where it is before its stops.

        As in numpy, the tiles broadcast to some of the result's axes, and each span gives it one more.
        """
        items = self._one_for_each_axis(given)
        spans = {axis: item for axis, item in enumerate(items) if isinstance(item, Span)}
        if not all(is_operand(x) and natural_type(x) in INTEGERS for x in items if not isinstance(x, Span)):
            refuse(f"an index of {self._array.name} must be an integer, a tile of integers, a span or a slice")
        indices = {axis: as_indices(item) for axis, item in enumerate(items) if axis not in spans}
        of_tiles = common_shape(list(indices.values()))
        before = _spans_before_tiles(items)
        sizes = [span.size for span in spans.values()]
        shape = (*sizes[:before], *of_tiles, *sizes[before:])

        build, counts = current().build, None
        for number, (axis, span) in enumerate(spans.items()):
            counting = coordinates(shape, number if number < before else number + len(of_tiles))
            indices[axis] = build("add", counting, as_index(span.start, "an index"))
        for axis, index in indices.items():
            if index.shape and axis not in spans:
                indices[axis] = with_rank(build.reshape(index, index.shape + (1,) * (len(sizes) - before)), len(shape))
        for axis, span in spans.items():
            if span.stop is not None:
                is_before = build("lt", indices[axis], as_index(span.stop, "a stop"))
                counts = is_before if counts is None else build("and", counts, is_before)
        return [indices[axis] for axis in range(self.ndim)], counts

    def _scatter(self, given: tuple[Any, ...], tile: Operand) -> None:
        """Stores by an index that has a tile of integers in it. From a `stop` on, an index counts as outside."""
        build = current().build
        indices, counts = self._as_tiles(given)
        shape = common_shape(indices)
        stored = broadcast(as_value(tile, self.dtype), shape)
        if counts is not None:
            at = min(range(self.ndim), key=lambda axis: math.prod(common_shape([indices[axis], counts])))
            indices[at] = build("where", counts, indices[at], -1)
        window = Window(self._array, (None,) * self.ndim, scattered=shape)
        build.op("store", [stored, *indices], window=window)

    def _load_by_tiles_and_spans(self, given: tuple[Any, ...]) -> Tile:
        """Loads by an index that has a tile of integers in it, and perhaps spans or slices."""
        indices, counts = self._as_tiles(given)
        tile = self._load_by_tiles(indices)
        if counts is None:
            return tile
        return Tile(current().build("where", counts, as_value(tile), literal(0, self.dtype)))

    def _load_by_tiles(self, indices: list[Value]) -> Tile:
        """Loads by a tile or a scalar for each axis.

        That is a gather, unless each tile counts up along an axis of its own. Then it is an ordinary load.
        """
        build, shape = current().build, common_shape(indices)
        starts = [_first_of_run(index) if index.shape else index for index in indices]

        ordinary: list[Span | Tile] = []  # the same index, by spans and scalars
        axes: list[int] = []  # of the result, along which the spans lie
        for index, start in zip(indices, starts):
            if start is not None and index.shape:
                ordinary.append(Span(Tile(start), index.size))
                axes.append(index.shape.index(index.size))
            elif start is not None:
                ordinary.append(Tile(start))
        if len(ordinary) < len(indices) or len(set(axes)) < len(axes):
            return Tile(build.value("gather", indices, self.dtype, shape, array=self._array))
        tile = self[tuple(ordinary)]
        tile = tile.transpose([axes.index(axis) for axis in sorted(axes)])
        return Tile(build.reshape(as_value(tile), shape))

    # The rest answers what Python itself asks of an object, or refuses where the answer needs the elements.

    def _refuse_use(self, *_: Any, **__: Any) -> NoReturn:
        """Refuses to stand for a tile or a number."""
        refuse(f"{self._array.name} is an array; index it to load a tile, or use its .shape")

    if not TYPE_CHECKING:  # so that a type checker refuses these too
        __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __radd__ = __rmul__ = _refuse_use
        __bool__ = __len__ = __lt__ = __le__ = __gt__ = __ge__ = __array__ = __reduce__ = _refuse_use

        def __getattr__(self, name: str) -> NoReturn:
            raise missing_attribute("Array", name, dir(Array))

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


def _spans_before_tiles(items: list[Any]) -> int:
    """How many of an index's spans give axes that come before those of its tiles.

    The tiles' axes stand where the tiles do, unless a span lies between two tiles. Then they come first.
    """
    is_span = [isinstance(item, Span) for item in items]
    tiles = [axis for axis, item in enumerate(items) if shape_of(item)]
    if any(is_span[tiles[0] : tiles[-1]]):
        return 0
    before = sum(is_span[: tiles[0]])
    others = [axis for axis in range(len(items)) if not is_span[axis]]
    if before and any(is_span[others[0] : others[-1]]):
        refuse(
            "numpy and torch disagree on the axes of an index with a span before a tile, and a span between that tile "
            "and an integer; in place of the span, write start + rd.arange(size)[:, None]"
        )
    return before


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
