"""A team's statements, as loops over vectors that its workers share out.

A statement makes a fused tile, a vector at a time, and hands it to its *sink*: a store, a write to the scratchpad, or
a reshape to a scalar. The tile may be a *fold*, which is a reduction or a running sum. Then one worker goes all the
way along the folded axis, so no two workers have parts of one result.

In the text, this worker is number `me` of a `team` of them. A vector starts at `c` along the axis of the lanes, and
lies at `r` along the other axis. Its first `n` lanes are inside the tile.
"""

from raddle.analysis.statements import before_rounding, gone_through, lane_axis
from raddle.ir.core import Op, Value
from raddle.ir.meanings import identity_of
from raddle.ir.ops import REDUCTIONS
from raddle.ir.types import FLOATS
from raddle.targets.chips.emit.addresses import (
    ZERO,
    Access,
    Coordinate,
    Place,
    byte_strides,
    is_in_blocks,
    scratchpad_address,
)
from raddle.targets.chips.emit.arithmetic import applied, encoded
from raddle.targets.chips.emit.vectors import ACROSS_LANES, ALONG_LANES, vector_of
from raddle.targets.chips.emit.writer import Writer, scalar_type, vector_type
from raddle.targets.chips.instructions import takes_whole_rows
from raddle.targets.emit.text import c_literal

# Functions that take half the instructions of `maximum` and `minimum`, since they do not pass NaN on.
_BARE_EXTREMES = {"max": "larger", "min": "smaller"}


def statement(w: Writer, sink: Op, tile: Value) -> None:
    """Writes the statement that makes this fused tile for its sink."""
    _Statement(w, sink, tile).write()


class _Statement:
    """One statement, and the shape of its loops."""

    def __init__(self, w: Writer, sink: Op, tile: Value) -> None:
        self.w = w
        self.sink = sink
        self.tile = tile
        self.terms = gone_through(tile)  # what a fold combines, or else the tile itself
        self.lane_axis = lane_axis(self.terms)
        self.extent = self.terms.shape[self.lane_axis]
        self.rows = self.terms.size // self.extent
        axes = range(len(self.terms.shape))
        self.place = tuple(ALONG_LANES if axis == self.lane_axis else ACROSS_LANES for axis in axes)
        self.count_lanes = f"n = minimum(LANES, {self.extent} - c)"

    def write(self) -> None:
        """Writes the loops that suit the tile and its sink."""
        if self.sink.kind == "reshape":
            self._to_scalar()
        elif self.terms is self.tile:
            self._vector_by_vector()
        elif self.tile.source.attrs["axis"] == self.lane_axis:
            self._fold_along_lanes()
        else:
            self._fold_across_lanes()
        if self.sink.kind == "write" and is_in_blocks(self.w, self.sink.args[0]):
            self._clear_spare_rows(self.sink.args[0])

    def _clear_spare_rows(self, operand: Value) -> None:
        """Fills up an operand's last blocks with zeros, since the matrix unit multiplies whole ones."""
        w, layout = self.w, operand.scratch
        if layout.rows > self.rows:
            with w.block(f"for (int r = {self.rows} + me; r < {layout.rows}; r += team)"):
                address = scratchpad_address(w, operand, self.place)
                w.line(f"for (int c = 0; c < {layout.width}; c += LANES) put_block_row({address}, spread(0));")

    def _to_scalar(self) -> None:
        """Every worker makes the tile's one element for itself."""
        w = self.w
        scalar = w.name(self.sink.result)
        w.line(f"{scalar_type(self.tile.dtype)} {scalar};")
        with w.block(""):
            vector = vector_of(w, self.tile, self.place)
            w.line(f"{scalar} = {vector}[0];")

    def _vector_by_vector(self) -> None:
        """The workers take the tile's vectors in turn, or whole rows if there are enough of those."""
        w = self.w
        if takes_whole_rows(self.rows, w.chip, w.machine):
            with w.block(f"for (int r = me; r < {self.rows}; r += team)"), w.block(self._along_row()):
                self._hand_over(vector_of(w, before_rounding(self.tile), self.place), self.place)
            return
        per_row = f"VECTORS({self.extent})"
        with w.block(f"for (uint32_t share = me; share < {self.rows} * {per_row}; share += team)"):
            w.line(f"const int r = share / {per_row}, c = share % {per_row} * LANES, {self.count_lanes};")
            self._hand_over(vector_of(w, before_rounding(self.tile), self.place), self.place)

    def _along_row(self) -> str:
        """The head of a loop over the vectors of a row."""
        unrolling = '_Pragma("unroll 8") ' if self.w.lanes_are_threads else ""
        return f"{unrolling}for (int c = 0, n; {self.count_lanes}, c < {self.extent}; c += LANES)"

    def _fold_across_lanes(self) -> None:
        """The workers take columns of vectors in turn. Going down one, each lane gathers a result of its own."""
        w, tile = self.w, self.tile
        is_running = tile.kind == "cumsum"
        with w.block(f"for (int c = me * LANES, n; {self.count_lanes}, c < {self.extent}; c += team * LANES)"):
            w.line(f"{vector_type(tile.dtype)} parts = spread({_identity(tile)});")
            with w.block(f"for (int r = 0; r < {self.rows}; ++r)"):
                terms = vector_of(w, self.terms, self.place)
                w.line(f"parts = {_combined(tile, 'parts', terms)};")
                if is_running:
                    self._hand_over("parts", self.place)
            if not is_running:
                self._hand_over("parts", _at_zero(self.place, ACROSS_LANES))

    def _fold_along_lanes(self) -> None:
        """The workers take rows in turn. Going along one, they gather its `total`."""
        w, tile = self.w, self.tile
        identity = _identity(tile)
        along_row = self._along_row()
        take_lane = f"total = {_combined(tile, 'total', 'LANE(parts, i)')}"

        with w.block(f"for (int r = me; r < {self.rows}; r += team)"):
            total = f"{scalar_type(tile.dtype)} total = {identity};"
            w.line(f"{total} {vector_type(tile.dtype)} parts = spread({identity});")
            if tile.kind == "cumsum":
                self._running_sums(along_row, take_lane)
            else:
                self._reduce_row(along_row, take_lane)

    def _running_sums(self, along_row: str, take_lane: str) -> None:
        """Adds a row's terms to the total one by one, and hands over each vector of the totals so far."""
        w = self.w
        with w.block(along_row):
            terms = vector_of(w, self.terms, self.place)
            if w.lanes_are_threads:
                total = _combined(self.tile, "total", f"lane_of({terms}, i)")
                w.line(f"EACH_LANE(i, 0, n) total = {total}, parts = pick(lane_numbers() == i, spread(total), parts);")
            else:
                w.line(f"parts = {terms}; EACH_LANE(i, 0, n) LANE(parts, i) = {take_lane};")
            self._hand_over("parts", self.place)

    def _reduce_row(self, along_row: str, take_lane: str) -> None:
        """Combines a row's vectors, and then the lanes of what comes of them. The result goes to the scratchpad."""
        w, tile = self.w, self.tile
        is_whole = w.chip is not None and self.extent % w.machine.lanes == 0
        extreme = _BARE_EXTREMES.get(tile.kind) if is_whole and tile.dtype in FLOATS else None
        if extreme:
            w.line("ints nans = {0};")
        with w.block(along_row):
            terms = vector_of(w, self.terms, self.place)
            more = _combined(tile, "parts", terms)
            if extreme:
                w.line(f"parts = {extreme}(parts, {terms}), nans |= is_nan({terms});")
            else:
                w.line(f"parts = {more};" if is_whole else f"parts = pick(lane_numbers() < n, {more}, parts);")
        if extreme:
            w.line("parts = or_nan(parts, nans);")
        address = scratchpad_address(w, self.sink.args[0], _at_zero(self.place, ALONG_LANES))
        if w.chip:
            halving = "for (int distance = LANES / 2; distance; distance /= 2)"
            w.line(f"{halving} parts = {_combined(tile, 'parts', 'rotated(parts, distance)')};")
            w.line("total = lane_of(parts, 0);")
        else:
            w.line(f"EACH_LANE(i, 0, LANES) {take_lane};")
        w.line(f"put({address}, {tile.dtype.itemsize}, {encoded('total', tile.dtype)});")

    def _hand_over(self, vector: str, place: Place) -> None:
        """Stores the tile's vector at this place, or writes it to the scratchpad."""
        w, sink = self.w, self.sink
        w.position = sink.position
        bits = encoded(vector, self.tile.dtype)
        if sink.kind == "store":
            w.line(f"scatter({Access(w, sink).lanes(place)}, {bits});")
            return

        destination = sink.args[0]
        address = scratchpad_address(w, destination, place)
        itemsize = self.tile.dtype.itemsize
        stride = byte_strides(destination)[self.lane_axis]
        if is_in_blocks(w, destination):  # the lanes past the tile's edge fill up a block
            if self.extent % w.machine.lanes:
                bits = f"pick(lane_numbers() < n, {bits}, spread(0))"
            w.line(f"put_block_row({address}, {bits});")
        elif stride == itemsize:
            w.line(f"put({address}, {itemsize}, {bits});")
        else:
            w.line(f"scatter({address}, {itemsize}, {stride}, (range){{0, n}}, {bits});")


def _at_zero(place: Place, folded: Coordinate) -> Place:
    """Where a reduction's result lies, if its terms lie at this place: at 0 instead of the folded coordinate."""
    return tuple(ZERO if coordinate == folded else coordinate for coordinate in place)


def _reduction(fold: Value) -> str:
    """The kind of reduction that combines its terms as this fold does."""
    return "sum" if fold.kind == "cumsum" else fold.kind


def _identity(fold: Value) -> str:
    """The literal that a fold starts from."""
    return c_literal(identity_of(_reduction(fold), fold.dtype), fold.dtype)


def _combined(fold: Value, so_far: str, term: str) -> str:
    """What a fold has once it has taken in one more term."""
    return applied(REDUCTIONS[_reduction(fold)], fold.dtype, [so_far, term])
