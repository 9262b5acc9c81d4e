"""One vector of a fused tile, made from vectors of the tiles that it comes from.

A fused tile is never stored whole. Asking for it at some place asks for its operands, and so on down to reads and
loads. A view writes no code: it only changes the place that its operand is asked for.

The text expects the variable `n`, which says how many of the lanes count.
"""

from raddle.ir.core import Op, Value
from raddle.ir.ops import VIEWS
from raddle.ir.types import FLOATS
from raddle.targets.chips.emit.addresses import (
    ZERO,
    Access,
    Coordinate,
    Place,
    block_offset,
    byte_strides,
    gathered_element,
    gathered_lanes,
    is_in_blocks,
    rising_axis,
    scratchpad_address,
)
from raddle.targets.chips.emit.arithmetic import computed, decoded
from raddle.targets.chips.emit.writer import Writer, vector_type

# The loops of a statement keep these two variables. `c` is a multiple of the number of lanes.
ALONG_LANES = Coordinate("c", rising=True)
ACROSS_LANES = Coordinate("r")


def vector_of(w: Writer, tile: Value, place: Place) -> str:
    """Writes the lines that make one vector of a tile, and returns an expression for it."""
    return _Vectors(w).at(tile, place)


class _Vectors:
    """The vectors that one step of a statement's loop has made, so that it makes each only once."""

    def __init__(self, w: Writer) -> None:
        self.w = w
        self.made: dict[tuple[Value, Place], str] = {}

    def at(self, value: Value, place: Place) -> str:
        """An expression for a value's vector at this place. A scalar, or an axis of extent 1, is broadcast."""
        if not value.shape:
            return f"spread({self.w.name(value)})"
        place = tuple(coordinate if extent > 1 else ZERO for coordinate, extent in zip(place, value.shape))
        if (value, place) not in self.made:
            self.made[value, place] = self._named(value, self._expression(value.source, place))
        return self.made[value, place]

    def _named(self, tile: Value, expression: str) -> str:
        """A variable that holds this vector of a tile. It is declared here, unless the expression is one already."""
        if expression.isidentifier():
            return expression
        self.w.position = tile.source.position
        name = self.w.fresh(tile.name)
        if tile.dtype not in FLOATS:  # or clang may find a choice in several; lanes.h says why it must not
            expression = f"hidden((ints)({expression}))"
        self.w.line(f"const {vector_type(tile.dtype)} {name} = {expression};")
        return name

    def _expression(self, op: Op, place: Place) -> str:
        """The vector of an op's result at this place."""
        dtype = op.result.dtype
        if op.kind == "read":
            bits, blocks = self._read(op.args[0], place), op.args[0].scratch.blocks
            return decoded(f"unsaturated({bits})" if self.w.chip and blocks and blocks.saturates else bits, dtype)
        if op.kind == "load":
            return decoded(self._loaded(op, place), dtype)
        if op.kind == "arange":
            first = f"spread({place[0].text})"
            return f"{first} + lane_numbers()" if place[0].rising else first
        if op.kind in VIEWS or op.kind == "slice":
            return self.at(op.args[0], _place_in_operand(op, place))

        operands = [self.at(arg, place) for arg in op.args]
        if op.kind == "gather":
            return decoded(self._gathered(op, operands), dtype)
        return computed(self.w, op, operands)

    def _read(self, tile: Value, place: Place) -> str:
        """The bits of a vector of a tile in the scratchpad."""
        address = scratchpad_address(self.w, tile, place)
        itemsize = tile.dtype.itemsize
        axis = rising_axis(place)
        if axis is None:
            return f"spread(get({address}, {itemsize}))"

        stride = byte_strides(tile)[axis]
        is_aligned_vector = stride == itemsize and place[axis] == ALONG_LANES
        if is_in_blocks(self.w, tile):
            if is_aligned_vector:
                return f"get_block_row({address})"
            each = [f"{at.text} + lane_numbers()" if at.rising else at.text for at in place]
            return f"gather_at({self.w.name(tile)}, {itemsize}, {block_offset(tile, each)}, lane_numbers() < n)"
        if is_aligned_vector:
            return f"get_vector({address}, {itemsize})"
        return f"gather({address}, {itemsize}, {stride}, (range){{0, n}})"

    def _loaded(self, load: Op, place: Place) -> str:
        """The bits of a vector of a window of an array."""
        access = Access(self.w, load)
        lanes = access.lanes(place)
        return f"gather({lanes})" if lanes else f"spread({access.load(place)})"

    def _gathered(self, gather: Op, indices: list[str]) -> str:
        """The bits of each lane's element, by these vectors of indices. A thread that holds several needs a loop."""
        if self.w.lanes_are_threads:
            return f"gather_at({gathered_lanes(gather.attrs['array'], indices)})"
        bits = self.w.fresh("bits")
        address, exists = gathered_element(gather.attrs["array"], [f"{vector}[i]" for vector in indices])
        fetch = f"LANE({bits}, i) = get({address}, {gather.result.dtype.itemsize})"
        self.w.line(f"ints {bits} = {{0}}; EACH_LANE(i, 0, LANES) if ({exists}) {fetch};")
        return bits


def _place_in_operand(view: Op, place: Place) -> Place:
    """Where the elements at this place of a view or a slice lie in its operand."""
    operand = view.args[0]
    if view.kind == "broadcast":  # it may have added leading axes
        return place[len(place) - len(operand.shape) :]
    if view.kind == "transpose":
        return place[::-1]
    if view.kind == "reshape":  # it only adds and drops axes of extent 1
        kept = (coordinate for coordinate, extent in zip(place, view.result.shape) if extent > 1)
        return tuple(next(kept) if extent > 1 else ZERO for extent in operand.shape)

    axis = view.attrs["axis"]
    moved = Coordinate(f"{place[axis].text} + {view.attrs['start']}", place[axis].rising)
    return (*place[:axis], moved, *place[axis + 1 :])
