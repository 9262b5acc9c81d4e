"""Where the elements of a vector lie, in the scratchpad or in an array, and which of them the array has."""

from collections.abc import Collection
from typing import NamedTuple

from raddle.ir.arrays import Array
from raddle.ir.core import Op, Value
from raddle.targets.chips.emit.writer import Writer, descriptor
from raddle.targets.emit.arrays import WindowAccess, bounds_tests, strided_terms

_UNSIGNED = "uint32_t"


class Coordinate(NamedTuple):
    """Where a vector's first lane lies along one axis of a tile."""

    text: str
    rising: bool = False  # by 1 from each lane to the next; or else all the lanes have this coordinate


Place = tuple[Coordinate, ...]  # one for each axis of a tile, of which at most one is rising
ZERO = Coordinate("0")


def rising_axis(place: Place) -> int | None:
    """The axis of the tile along which the lanes lie, or None if they all have one element."""
    for axis, coordinate in enumerate(place):
        if coordinate.rising:
            return axis
    return None


def byte_strides(tile: Value) -> list[int]:
    """The bytes from one element to the next, along each axis of a tile in the scratchpad."""
    layout = tile.scratch
    strides = [layout.row_bytes, layout.itemsize]
    if layout.is_transposed:
        strides.reverse()
    return strides[-len(tile.shape) :]


def is_in_blocks(w: Writer, tile: Value) -> bool:
    """Whether a tile lies in the blocks of its matrix unit. In portable C none does: it has the same bytes, by rows."""
    return w.chip is not None and tile.scratch.blocks is not None


def block_strides(tile: Value) -> tuple[int, int]:
    """The bytes from a block of such a tile to the one below it, and to the one beside it, as it is stored."""
    layout = tile.scratch
    assert layout.blocks
    side, by_columns, _ = layout.blocks
    block_bytes = side * side * layout.itemsize
    if by_columns:
        return block_bytes, layout.rows // side * block_bytes
    return layout.width // side * block_bytes, block_bytes


def block_offset(tile: Value, coordinates: list[str]) -> str:
    """The bytes from the start of such a tile to an element. The coordinates may be scalars or vectors."""
    row, column = reversed(coordinates) if tile.scratch.is_transposed else coordinates
    down, across = block_strides(tile)
    return f"BLOCK_ROW({row}, {down}) + BLOCK_COLUMN({column}, {across})"


def scratchpad_address(w: Writer, tile: Value, place: Place) -> str:
    """The address of the first lane's element, in a tile in the scratchpad."""
    if is_in_blocks(w, tile):
        return f"{w.name(tile)} + {block_offset(tile, [coordinate.text for coordinate in place])}"
    terms = [w.name(tile)]
    for coordinate, stride in zip(place, byte_strides(tile)):
        if coordinate != ZERO:
            terms.append(f"({coordinate.text}) * {stride}")
    return " + ".join(terms)


def gathered_element(array: Array, indices: list[str]) -> tuple[str, str]:
    """The address of the element of an array that has these indices, and the condition for it to exist."""
    given = descriptor(array)
    sizes = [f"{given}.size[{axis}]" for axis in range(len(indices))]
    strides = [f"{given}.stride[{axis}]" for axis in range(len(indices))]
    address = " + ".join([f"{given}.data", *strided_terms(indices, strides)])
    return address, " && ".join(bounds_tests(indices, sizes, _UNSIGNED))


def gathered_lanes(array: Array, indices: list[str]) -> str:
    """The arguments of `gather_at` for the elements of an array that have these vectors of indices."""
    given = descriptor(array)
    terms = [f"(words){index} * (uint32_t){given}.stride[{axis}]" for axis, index in enumerate(indices)]
    tests = [f"((words){index} < (uint32_t){given}.size[{axis}])" for axis, index in enumerate(indices)]
    return f"{given}.data, {array.dtype.itemsize}, (ints)({' + '.join(terms)}), {' & '.join(tests)}"


class Access(WindowAccess):
    """The part of an array that a load, store or copy covers. Addresses and strides are in bytes."""

    unsigned_type = _UNSIGNED

    def __init__(self, w: Writer, op: Op) -> None:
        super().__init__(op, w.name)
        self.data = f"{descriptor(self.array)}.data"
        self.itemsize = self.array.dtype.itemsize

    def clipped_end(self, size: str, stop: str) -> str:
        return f"clamp({stop}, 0, {size})"

    def index(self, start: str, offset: str | None) -> str:
        return start if offset is None else f"add({start}, {offset})"

    def stride(self, axis: int) -> str:
        return f"{descriptor(self.array)}.stride[{axis}]"

    def _indices_at(self, place: Place) -> list[str]:
        """The indices of the first lane's element."""
        return self.indices([coordinate.text for coordinate in place])

    def _exists(self, indices: list[str], skipping: Collection[int] = ()) -> str:
        """The condition that these indices lie inside the array, along all its axes but those to skip."""
        return " && ".join(self.bounds(indices, skipping)) or "1"

    def range_inside(self, indices: list[str], axis: int, count: int | str, skipping: Collection[int]) -> str:
        """The `range` of those that exist, among `count` elements that go along an axis from these indices.

        It is empty if they lie outside the array along any axis that is not skipped.
        """
        return f"inside({indices[axis]}, {count}, {self._exists(indices, skipping)} ? {self.ends[axis]} : 0)"

    def lanes(self, place: Place) -> str | None:
        """The arguments of `gather` or `scatter` for the first `n` lanes, or None if all lanes have one element."""
        tile_axis = rising_axis(place)
        if tile_axis is None:
            return None
        axis = self.axes[tile_axis]
        indices = self._indices_at(place)
        inside = self.range_inside(indices, axis, "n", skipping=[axis])
        return f"{self.address(self.data, indices)}, {self.itemsize}, {self.strides[axis]}, {inside}"

    def load(self, place: Place = ()) -> str:
        """The bits of one element, which are 0 outside the array."""
        indices = self._indices_at(place)
        return f"({self._exists(indices)} ? get({self.address(self.data, indices)}, {self.itemsize}) : 0)"

    def store(self, bits: str) -> str:
        """A statement that stores the one element of a scalar's window, unless it lies outside the array."""
        return f"if ({self._exists(self.starts)}) put({self.address(self.data, self.starts)}, {self.itemsize}, {bits});"
