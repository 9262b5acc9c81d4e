"""Array arguments as a kernel sees them: indexing loads a tile, and assigning stores one."""

import operator
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, overload

from raddle.errors import CompileError
from raddle.ir import core
from raddle.ir.core import Value, Window, literal
from raddle.ir.limits import MAX_EXTENT
from raddle.ir.types import INTEGERS, DType, float32, int32
from raddle.language.context import current, refuse
from raddle.language.tiles import (
    Operand,
    Scalar,
    Tile,
    as_index,
    as_value,
    broadcast,
    common_shape,
    is_operand,
    natural_type,
    with_rank,
)


def as_extent(size: Any) -> int:
    extent = operator.index(size)
    if not 1 <= extent <= MAX_EXTENT:
        refuse(f"a tile's extent must be from 1 to {MAX_EXTENT}, not {extent}")
    return extent


@dataclass(frozen=True, eq=False)
class Span:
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


def _first_of_run(tile: Value) -> Value | None:
    """If it is a vector of consecutive integers, the first."""
    offsets = []
    while tile.kind in ("reshape", "add", "sub"):
        kind, args = tile.kind, tile.source.args
        tile, *steps = args[:: 1 if kind == "sub" or args[0].shape else -1]
        offsets += [(kind, step) for step in steps]
    if tile.kind != "arange" or any(step.shape for _, step in offsets):
        return None
    first = literal(0)
    for kind, step in reversed(offsets):
        first = step if first.literal == 0 and kind == "add" else current().build(kind, first, step)
    return first


class Array:
    __slots__ = ("__weakref__", "_own", "_trace")

    def __init__(self, array: core.Array) -> None:
        self._own, self._trace = array, current()

    @property
    def _array(self) -> core.Array:
        if self._trace is not current():
            refuse(
                f"this uses the array {self._own.name}, which Python has kept from an earlier call or another kernel"
            )
        return self._own

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    @property
    def shape(self) -> tuple[Scalar, ...]:
        return tuple(Tile(size, is_python=True) for size in self._array.sizes)

    @property
    def ndim(self) -> int:
        return len(self._array.sizes)

    @overload
    def __getitem__(self, index: int | tuple[int, ...]) -> Scalar: ...
    @overload
    def __getitem__(self, index: Index) -> Tile: ...
    def __getitem__(self, index: Index) -> Tile:
        if any(getattr(item, "shape", ()) for item in (index if isinstance(index, tuple) else [index])):
            return self._gathered(index if isinstance(index, tuple) else (index,))
        window, indices = self._window(index)
        tile = current().build.value("load", indices, self.dtype, window.shape, window=window)
        return Tile(tile)

    def __setitem__(self, index: Index, tile: Operand) -> None:
        window, indices = self._window(index)
        current().build.op("store", [broadcast(as_value(tile, self.dtype), window.shape), *indices], window=window)

    def _add(self, index: Any, tile: Any) -> None:
        if self.dtype != float32:
            refuse(f"rd.atomic_add adds to float32 arrays, and {self._array.name} is {self.dtype}")
        self[index] = tile
        current().open[-1].ops[-1].attrs["adds"] = True

    def __iter__(self) -> NoReturn:
        refuse(f"cannot iterate over the array {self._array.name}; loop over a range and index it")

    def explain(self, *_: Any, **__: Any) -> NoReturn:
        refuse(f"{self._array.name} is an array; index it to load a tile, or use its .shape")

    if not TYPE_CHECKING:  # so that a type checker refuses these too
        __bool__ = __len__ = __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __radd__ = __rmul__ = explain
        __lt__ = __le__ = __gt__ = __ge__ = __array__ = __reduce__ = explain
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        """No element equals None or a text, as when `None in arrays` is asked. Any other answer needs the elements."""
        if other is None or isinstance(other, str):
            return False
        self.explain()

    def __repr__(self) -> str:
        self._trace.descriptions.add(text := f"the array {self._own.name}")
        return text

    def _gathered(self, items: tuple[Any, ...]) -> Tile:
        """Indices that count along different axes make an ordinary load."""
        if len(items) != self.ndim or not all(is_operand(x) and natural_type(x) in INTEGERS for x in items):
            refuse(f"with a tile among its indices, {self._array.name} needs {self.ndim} integers or tiles of them")
        build, values = current().build, [as_value(item, int32) for item in items]
        shape = common_shape(values)
        values = [with_rank(value, len(shape)) for value in values]
        starts = [_first_of_run(x) if x.shape else x for x in values]
        axes = [x.shape.index(x.size) for x, start in zip(values, starts) if x.shape and start]
        if None in starts or len(set(axes)) < len(axes) or len(axes) > 2:
            return Tile(build.value("gather", values, self.dtype, shape, array=self._array))
        tile = self[tuple(Span(Tile(at), x.size) if x.shape else Tile(at) for x, at in zip(values, starts) if at)]
        return Tile(build.reshape(as_value(tile if axes == sorted(axes) else tile.T), shape))

    def _window(self, index: Any) -> tuple[Window, list[Value]]:
        items = list(index) if isinstance(index, tuple) else [index]
        if dots := [i for i, item in enumerate(items) if item is Ellipsis]:
            items[dots[0] : dots[0] + 1] = [slice(None)] * (self.ndim - len(items) + 1)
        if len(items) > self.ndim:
            refuse(f"{self._array.name} has {self.ndim} axes, but {len(items)} indices were given")
        items += [slice(None)] * (self.ndim - len(items))
        items = [self._span(item, size) if isinstance(item, slice) else item for item, size in zip(items, self.shape)]
        starts = [as_index(item.start if isinstance(item, Span) else item, "an index") for item in items]
        spans = {axis: item for axis, item in enumerate(items) if isinstance(item, Span)}
        stops = {axis: as_index(span.stop, "a stop") for axis, span in spans.items() if span.stop is not None}
        extents = tuple(spans[axis].size if axis in spans else None for axis in range(self.ndim))
        return Window(self._array, extents, tuple(stops)), [*starts, *stops.values()]

    @staticmethod
    def _span(item: slice, size: Scalar) -> Span:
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
