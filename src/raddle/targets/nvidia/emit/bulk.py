"""Loads and stores by TMA.

A load goes straight into its tile in shared memory. A store leaves an accumulator in pieces: each warp writes a piece
of its own rows into its own staging bytes and sends it, so it waits for no other warp.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

from raddle.ir.channels import Buffer
from raddle.ir.core import Op, Value
from raddle.ir.layouts import BY_COLUMNS, BY_ROWS, Order, rearranged
from raddle.ir.segments import segments_of
from raddle.ir.types import HALVES, MAX_SIZE, float16
from raddle.passes.memory.staging import SUMS_STEP
from raddle.targets.nvidia.emit import stores
from raddle.targets.nvidia.emit.layouts import ThreadArray
from raddle.targets.nvidia.emit.parameters import FAR, Box, Parameter
from raddle.targets.nvidia.emit.segments import chosen_segment
from raddle.targets.nvidia.emit.sync import barrier
from raddle.targets.nvidia.emit.writer import Writer, all_of
from raddle.targets.nvidia.wgmma import ROW_LANES, THREAD_ROWS, WARP_ROWS, WGMMA

_Kind = Literal["load", "load_once", "multicast", "store", "store_once", "add"]

# What follows the rank in each instruction. %0 is the tile, %1 the tensor map, %2 the mbarrier, and AT the indices.
_INSTRUCTIONS: dict[_Kind, str] = {
    "load": "shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {AT}], [%2];",
    "load_once": "shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {AT}], [%2], POLICY;",
    "multicast": "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {AT}], [%2], 0x3;",
    "store": "global.shared::cta.bulk_group [%1, {AT}], [%0]; cp.async.bulk.commit_group;",
    "store_once": "global.shared::cta.bulk_group.L2::cache_hint [%1, {AT}], [%0], POLICY; cp.async.bulk.commit_group;",
    "add": "global.shared::cta.add.bulk_group [%1, {AT}], [%0]; cp.async.bulk.commit_group;",
}
_EVICT_FIRST = "0x12f0000000000000"  # what `createpolicy.fractional.L2::evict_first` gives, which no kernel need run
_FIRST_INDEX = 3  # the number of the instruction's first operand after those three
_MOST_AXES = 5  # of a tensor map
_CLIPPING_AXES = 2  # that a tensor map needs beside the array's, to clip at a `stop`
_NO_AXIS = -1  # stands for the outer axis of a tile that has only one
_SEGMENTS_AT_ONCE = 2  # of a joined copy
_NARROW_WIDTHS = 32, 16  # columns of 16 bits, in the pieces that end a strip

# As `stage_rows`, or if TURNED as `stage_columns`, for 32 or 16 columns. Rows have the swizzle of their own length.
_STAGE_NARROW = """\
template <int WIDTH, bool TURNED> INLINE void stage_narrow(u32 slot, u32 lane, const u32* upper, const u32* lower) {
  EACH(j, WIDTH / 16) {
    const u32 turned = (16 * j + lane / 16 * 8 + lane % 8) * 32 + (lane / 8 ^ lane / 4) % 2 * 16;
    const u32 straight = lane % 16 * WIDTH * 2 + ((2 * j + lane / 16) ^ lane % 8 / (64 / WIDTH)) * 16;
    write_matrices<TURNED>(slot + (TURNED ? turned : straight), upper + 2 * j, lower + 2 * j);
  }
}"""

# Stages a warp's 16 rows of WIDTH sums as WIDTH rows of 16. The four lanes that share a row would meet in one bank, so
# each writes its four sums of a block in another order.
_STAGE_TURNED_SUMS = """\
template <int WIDTH, typename T> INLINE void stage_turned_sums(u32 slot, u32 lane, const T* upper, const T* lower) {
  T* const first = (T*)__cvta_shared_to_generic(slot) + lane % 4 * 32 + lane / 4;
  EACH(j, WIDTH / 8) EACH(k, 4) {
    const T* const own = (k % 2 ? lower : upper) + 2 * j, * const other = (k % 2 ? upper : lower) + 2 * j;
    const T near = select(lane & 1, other[k / 2], own[k / 2]);
    const T far = select(lane & 1, other[1 - k / 2], own[1 - k / 2]);
    (first + (k ^ lane % 4) * 8)[128 * j] = select(lane & 2, far, near);
  }
}"""

# Stages a warp's 16 rows of 32 words, under the 128-byte swizzle. Or else 32 rows of 16, under the 64-byte swizzle.
_STAGE_WORDS = """\
template <bool TURNED, typename T> INLINE void stage_words(u32 slot, u32 lane, const T* upper, const T* lower) {
  EACH(j, 4) EACH(i, 2) {
    const T* const x = (i ? lower : upper) + 2 * j;
    const u32 row = lane / 4 + 8 * i, column = lane % 4 * 2;
    if constexpr (TURNED) { EACH(c, 2) (&Panels<32, 16, 4, 48>::at<T>(slot, column + c, row))[128 * j] = x[c]; }
    else Panels<16, 32, 4, 112>::at<Vector<T, 2>>(slot, row, 8 * j + column) = Vector<T, 2>{{x[0], x[1]}};
  }
}"""


def _box(op: Op, kind: _Kind, stops: dict[int, Value], outer: int, inner: int, rows: int, columns: int) -> Box:
    """Returns how TMA is to see the op's array, to move `rows` along its axis `outer` by `columns` along `inner`."""
    window = op.attrs["window"]
    seen = window.moving_axes(op) if stops else list(range(len(window.extents)))
    folded: tuple[int, ...] = ()
    if stops and len(seen) + _CLIPPING_AXES > _MOST_AXES:
        folded = tuple(axis for axis in seen if axis not in window.axes)
    others = [axis for axis in reversed(seen) if axis != inner and axis not in folded]
    axes = (inner, *others)
    extents = {inner: columns, outer: rows}
    is_swizzled = outer != _NO_AXIS and kind != "add"
    return Box(
        axes=axes,
        extents=tuple(extents.get(axis, 1) for axis in axes),
        swizzle=columns * window.array.dtype.itemsize if is_swizzled else 0,
        written=op.kind == "store",
        clipped=next(iter(stops), None),
        folded=folded,
        summed=kind == "add",
    )


def _instruction_function(w: Writer, kind: _Kind, rank: int) -> str:
    """Defines a function for one TMA instruction with so many indices, and returns its name."""
    function = f"tma_{kind}_{rank}d"
    opcode = "cp.reduce.async.bulk.tensor" if kind == "add" else "cp.async.bulk.tensor"
    indices = ", ".join(f"%{_FIRST_INDEX + axis}" for axis in range(rank))
    text = _INSTRUCTIONS[kind].replace("AT", indices).replace("POLICY", _EVICT_FIRST)
    parameters = ", ".join(f"int x{axis}" for axis in range(rank))
    operands = ", ".join(f'"r"(x{axis})' for axis in range(rank))
    w.helpers[function] = (
        f"INLINE void {function}(u32 tile, const TensorMap& map, u32 bar, {parameters}) {{\n"
        f'  asm volatile("{opcode}.{rank}d.{text}"\n'
        f'               ::"r"(tile), "l"(&map), "r"(bar), {operands} : "memory");\n'
        "}"
    )
    return function


class _Mover:
    """Moves boxes of `rows` x `columns` between an op's window and shared memory, where its axes lie in `order`.

    Making one writes whatever all its calls need. `Box` explains how a window is clipped at a `stop`.
    """

    def __init__(self, w: Writer, op: Op, kind: _Kind, order: Order, rows: int, columns: int) -> None:
        self.w = w
        self.window = op.attrs["window"]
        self.array = self.window.array
        self.outer, self.inner = rearranged(self.window.axes, order, _NO_AXIS)
        stops = {} if op.attrs.get("guarded") else self.window.stops(op)  # a guard has seen that none cuts the window
        self.box = _box(op, kind, stops, self.outer, self.inner, rows, columns)

        self.starts = []  # along each axis of the array
        for axis, start in enumerate(self.window.starts(op)):
            if start.literal is None and (op.kind == "store" or axis in stops):  # it may have wrapped, or be about to
                self.starts.append(f"(int)min((u32){w.name(start)}, {MAX_SIZE}u)")
            else:
                self.starts.append(w.name(start))
        self.added_indices: list[str] = []  # along the axes that the tensor map has, and the array has not
        for axis, stop in stops.items():
            self._clip(axis, stop)

        parameter = Parameter("map", self.array.index, box=self.box)
        self.map = w.parameter(parameter, "const __grid_constant__ TensorMap", f"{self.array.name}_map")
        self.function = _instruction_function(w, kind, len(self.box.axes) + len(self.added_indices))

    def _clip(self, axis: int, stop: Value) -> None:
        """Puts the window at the far end of this axis, so that only what comes before the stop is kept."""
        w = self.w
        start = self.starts[axis]
        end = f"max(0, min({w.name(stop)}, {w.name(self.array.sizes[axis])}))"
        if self.box.folded:  # TMA cannot check the folded axes, so nothing is kept if an index is outside its axis
            inside = all_of([self._starts_inside(folded) for folded in self.box.folded])
            index = " + ".join(f"{self.starts[folded]} * {self._units(folded)}" for folded in self.box.folded)
            end = f"({inside} ? {end} : 0)"
            self.added_indices.append(self._named("folded", f"{inside} ? {index} : 0"))
        kept = self._named("kept", f"max(0, min({self.window.extents[axis]}, {end} - {start}))")
        self.starts[axis] = self._named("first", f"{FAR} - {kept}")
        self.added_indices += [str(FAR), self._named("end", f"{start} + {kept}")]

    def _named(self, stem: str, number: str) -> str:
        """Defines an integer, and returns its name."""
        name = self.w.fresh(stem)
        self.w.line(f"const int {name} = {number};")
        return name

    def _starts_inside(self, axis: int) -> str:
        """Returns the condition for the window to start inside the array along this axis."""
        return f"(u32){self.starts[axis]} < (u32){self.w.name(self.array.sizes[axis])}"

    def _units(self, axis: int) -> str:
        """Returns the parameter that holds a folded axis's stride, in steps of the axis that it is folded into."""
        return self.w.parameter(Parameter("units", self.array.index, axis, self.box), "u32", "units")

    def call(self, address: str, row: str | int, column: str | int, mbarrier: str = "0") -> str:
        """Returns the statement that moves the box at this row and column of the window. A load signals `mbarrier`."""
        offsets = {self.outer: row, self.inner: column}
        indices = []
        for axis in self.box.axes:
            offset = offsets.get(axis, 0)
            indices.append(self.starts[axis] if offset == 0 else f"add({self.starts[axis]}, {offset})")
        return f"{self.function}({address}, {self.map}, {mbarrier}, {', '.join(indices + self.added_indices)});"


def prepare_load(w: Writer, op: Op) -> None:
    """Writes the arithmetic that clips a copy, ahead of the wait for its slot.

    After the wait, it would hold the copy up in each step. A joined window is left alone, as most steps do not clip it.
    """
    window = op.attrs["window"]
    if window.clipped and not window.is_joined:
        w.prepared[op] = _segment_instructions(w, op, op, 0)


def load(w: Writer, op: Op) -> None:
    """Writes a copy into shared memory.

    To clip a window takes more instructions and registers than to copy it, and a joined one has that cost for each
    segment. So it is clipped only in the steps in which a `stop` cuts it, and then by a loop over its segments.
    """
    slot, tile = op.args[:2]
    window, segments = op.attrs["window"], segments_of(op)
    w.copied[slot] += sum(len(piece.rows) for piece in tile.scratch.pieces()) * tile.scratch.row_bytes
    if op in w.prepared:
        for instruction in w.prepared.pop(op):
            w.line(instruction)
        return
    if not (window.is_joined and window.clipped):
        _load_segments(w, op, segments)
        return
    uncut = [f"({condition})" for segment in segments for condition in _ends_before_stops(w, segment)]
    with w.block(f"if ({' & '.join(uncut)})"):
        _load_segments(w, op, [replace(segment, attrs={**segment.attrs, "guarded": True}) for segment in segments])
    with w.block(f'else _Pragma("unroll 1") for (int segment = 0; segment < {len(segments)}; ++segment)'):
        _load_segment(w, op, chosen_segment(w, segments, "segment"), "segment")


def _load_segments(w: Writer, copy: Op, segments: list[Op]) -> None:
    """Writes the TMA instructions for all a copy's segments.

    ptxas gives registers to all the instructions in a run at once. So many segments go a few at a time, in a loop.
    """
    rounds, rest = divmod(len(segments), _SEGMENTS_AT_ONCE)
    if rounds < 2 or rest:
        for number, segment in enumerate(segments):
            _load_segment(w, copy, segment, number)
        return
    with w.block(f'_Pragma("unroll 1") for (int round = 0; round < {rounds}; ++round)'):
        for place in range(_SEGMENTS_AT_ONCE):
            segment = chosen_segment(w, segments[place::_SEGMENTS_AT_ONCE], "round")
            _load_segment(w, copy, segment, f"(round * {_SEGMENTS_AT_ONCE} + {place})")


def _load_segment(w: Writer, copy: Op, segment: Op, number: int | str) -> None:
    """Writes the TMA instructions for the copy's segment of this number, which may be known only as the kernel runs."""
    for instruction in _segment_instructions(w, copy, segment, number):
        w.line(instruction)


def _segment_instructions(w: Writer, copy: Op, segment: Op, number: int | str) -> list[str]:
    """Writes the indices that a segment's TMA instructions need, and returns those instructions.

    The blocks of a cluster each fetch their share of a multicast tile's pieces.
    """
    slot, tile = copy.args[:2]
    layout, count = tile.scratch, copy.attrs["window"].segments
    blocks = w.program.cluster if copy.attrs.get("multicast") else 1
    all_pieces = layout.pieces(blocks, count)
    height = all_pieces[-1].rows.stop // count
    pieces = [piece for piece in all_pieces if piece.rows.start < height]  # the first segment's; the rest are alike
    alone: _Kind = "load_once" if w.program.evicts_first or "evict_first" in copy.attrs else "load"
    mover = _Mover(w, segment, "multicast" if blocks > 1 else alone, layout.order, len(pieces[0].rows), layout.width)
    full = barrier(w, copy.attrs["channel"], "full", w.name(slot))
    instructions = []
    for place, (panel, rows) in enumerate(pieces):
        address = f"{w.name(tile)} + {panel * layout.panel_bytes + rows.start * layout.row_bytes}"
        fetcher = str(place * blocks // len(pieces))
        if count > 1:
            address += f" + {number} * {height * layout.row_bytes}"
            fetcher = f"({number} * {len(pieces)} + {place}) * {blocks} / {len(all_pieces)}"
        statement = mover.call(address, rows.start, panel * layout.width, full)
        instructions.append(f"if (blockIdx.x % {blocks} == {fetcher}) {statement}" if blocks > 1 else statement)
    return instructions


def store(w: Writer, op: Op) -> None:
    """Writes a store or an atomic add by TMA. A guarded one falls back on plain stores where TMA cannot do it."""
    send = _send_sums if "atomic" in op.attrs else _send_pieces
    if not op.attrs["guarded"]:
        send(w, op)
        return
    with w.block(f"if ({_guard(w, op)})"):
        send(w, op)
    w.line("else")
    stores.store(w, op)


def _guard(w: Writer, op: Op) -> str:
    """Returns the condition that no start of a store is negative, and that no `stop` cuts its window."""
    not_negative = [f"{w.name(start)} >= 0" for start in op.attrs["window"].starts(op)]
    return all_of(not_negative + _ends_before_stops(w, op))


def _ends_before_stops(w: Writer, op: Op) -> list[str]:
    """Returns, for each `stop` of the op's window, the condition that it does not cut the window."""
    window = op.attrs["window"]
    starts, stops = window.starts(op), window.stops(op)
    return [f"(i64){w.name(starts[axis])} + {window.extents[axis]} <= {w.name(stop)}" for axis, stop in stops.items()]


def _each_strip(tile: Value) -> str:
    """Returns the head of a loop over a warp's strips of an accumulator, each of `WARP_ROWS` neighbouring rows."""
    return f"EACH(r, {ThreadArray(tile).rows // THREAD_ROWS})"


def _begin_strip(w: Writer, tile: Value) -> None:
    """Writes `row`, the first of strip `r`, and skips a strip that is only padding."""
    rows, _ = tile.registers.extents(tile.shape)
    w.line(f"const u32 row = r * {tile.registers.outermost.period} + warp * {WARP_ROWS};")
    if tile.registers.outermost.is_padded(rows):
        w.line(f"if (row >= {rows}) continue;")


def _wait_for_staging(w: Writer, pending: int) -> None:
    """Writes a wait until TMA has read all but so many of the pieces that this warp has sent."""
    w.line(f"if (lane == 0) tma_store_wait<{pending}>();")
    w.line("__syncwarp();")


class _Columns(NamedTuple):
    """The columns of one piece of a strip."""

    start: int
    width: int


def _piece_width(tile: Value) -> int:
    """Returns the columns of each piece of a stored tile. A piece has the same bytes for any type."""
    return WGMMA.staged_columns * float16.itemsize // tile.dtype.itemsize


def _narrow_pieces(tile: Value) -> list[_Columns]:
    """Returns the pieces of a strip that follow those of full width. Each is a power of 2 wide, as its swizzle is."""
    _, columns = tile.registers.extents(tile.shape)
    return [_Columns(columns // (2 * width) * 2 * width, width) for width in _NARROW_WIDTHS if columns & width]


def _pieces_per_strip(tile: Value) -> int:
    """Returns the number of pieces in which a warp sends each strip of a stored tile."""
    _, columns = tile.registers.extents(tile.shape)
    return columns // _piece_width(tile) + len(_narrow_pieces(tile))


def _always_ends_at_last_slot(w: Writer, staging: Buffer) -> bool:
    """Whether each store through these bytes ends at their last slot. If not, the role counts the pieces."""
    stores = [op for op in w.program.find("store") if op.attrs.get("staging") is staging]
    return all(_pieces_per_strip(op.args[0]) % staging.slots == 0 for op in stores)


def _order_in_array(store: Op) -> Order:
    """Returns how the stored tile lies in its array."""
    window = store.attrs["window"]
    return BY_COLUMNS if window.array.storage().inner == window.axes[0] else BY_ROWS


def _send_pieces(w: Writer, op: Op) -> None:
    """Writes the store of a tile of 16 or 32 bits. Its pieces go round the slots of the staging buffer."""
    tile = op.args[0]
    narrow, width = _narrow_pieces(tile), _piece_width(tile)
    count = _pieces_per_strip(tile) - len(narrow)  # of full width
    sender = _PieceSender(w, op, width)
    with w.block(f"{_each_strip(tile)} EACH(j, {count})"):
        _begin_strip(w, tile)
        sender.send("j", f"j * {width}", f"{sender.words(width)} * j")
        for number, piece in enumerate(narrow, count):
            with w.block(f"if (j == {count - 1})"):
                _PieceSender(w, op, piece.width).send(str(number), str(piece.start), str(sender.words(piece.start)))


class _PieceSender:
    """Stages and sends those pieces of a stored tile that have one width."""

    def __init__(self, w: Writer, op: Op, width: int) -> None:
        self._w, self._tile, self._staging = w, op.args[0], op.attrs["staging"]
        order = _order_in_array(op)
        self._is_turned = order != self._tile.registers.order  # the accumulator's rows are the array's columns
        kind: _Kind = "store_once" if "evict_first" in op.attrs else "store"
        self._mover = _Mover(w, op, kind, order, *((width, WARP_ROWS) if self._is_turned else (WARP_ROWS, width)))
        if self._tile.dtype not in HALVES:
            w.helpers["stage_words"] = _STAGE_WORDS
            self._stage = f"stage_words<{int(self._is_turned)}>"
        elif width < _piece_width(self._tile):
            w.helpers["stage_narrow"] = _STAGE_NARROW
            self._stage = f"stage_narrow<{width}, {int(self._is_turned)}>"
        else:
            self._stage = "stage_columns" if self._is_turned else "stage_rows"

    def words(self, columns: int) -> int:
        """Returns the registers that so many columns take in each of a thread's rows."""
        return columns // ROW_LANES // self._tile.registers.per_register(self._tile.dtype)

    def send(self, number: str, column: str, word: str) -> None:
        """Writes the store of the piece with this number in its strip, which starts at this column and this word."""
        w, tile, staging = self._w, self._tile, self._staging
        slot = f"{number if _always_ends_at_last_slot(w, staging) else 'staged++'} % {staging.slots}"
        warp_bytes = WARP_ROWS * _piece_width(tile) * tile.dtype.itemsize
        w.line(f"const u32 piece = {w.label(staging)}_buffer + {slot} * {staging.slot_bytes} + warp * {warp_bytes};")
        _wait_for_staging(w, staging.slots - 1)
        w.line(f"{self._stage}(piece, lane, {w.name(tile)}[2 * r] + {word}, {w.name(tile)}[2 * r + 1] + {word});")
        w.line("async_fence(); __syncwarp();")
        place = (column, "row") if self._is_turned else ("row", column)
        w.line(f"if (lane == 0) {self._mover.call('piece', *place)}")


def _pieces_of_sums(columns: int) -> list[_Columns]:
    """Cuts a strip into one piece or two. Each is an odd multiple of 8 wide, which spreads its rows over the banks."""
    units = columns // SUMS_STEP
    if units % 2 == 1:
        return [_Columns(0, columns)]
    first = (units // 2 | 1) * SUMS_STEP  # half of them, rounded up to an odd number
    return [_Columns(0, first), _Columns(first, columns - first)]


def _send_sums(w: Writer, op: Op) -> None:
    """Writes the atomic add of a float32 tile. A warp stages one whole strip at a time."""
    tile, staging = op.args[0], op.attrs["staging"]
    _, columns = tile.registers.extents(tile.shape)
    order = _order_in_array(op)
    is_turned = order != tile.registers.order  # the accumulator's rows are the array's columns
    padding = op.attrs.get("padding", 0)
    if is_turned:
        stage, pieces = "stage_turned_sums", [_Columns(0, columns)]
        movers = [_Mover(w, op, "add", order, columns, WARP_ROWS)]
        w.helpers[stage] = _STAGE_TURNED_SUMS
    else:
        stage, pieces = "stage_sums", [_Columns(0, columns)] if padding else _pieces_of_sums(columns)
        movers = [_Mover(w, op, "add", order, WARP_ROWS, piece.width + padding) for piece in pieces]

    with w.block(_each_strip(tile)):
        _begin_strip(w, tile)
        w.line(f"const u32 own = {w.label(staging)}_buffer + warp * {staging.slot_bytes // w.role.warps};")
        _wait_for_staging(w, 0)
        sends = []
        for piece, mover in zip(pieces, movers):
            address = f"own + {piece.start * WARP_ROWS * tile.dtype.itemsize}"
            rows = [f"{w.name(tile)}[2 * r + {row}] + {piece.start // ROW_LANES}" for row in range(THREAD_ROWS)]
            sizes = f"{piece.width}, {padding}" if padding else piece.width
            w.line(f"{stage}<{sizes}>({address}, lane, {', '.join(rows)});")
            sends.append(mover.call(address, 0, "row") if is_turned else mover.call(address, "row", piece.start))
        w.line("async_fence(); __syncwarp();")
        w.line(f"if (lane == 0) {{ {' '.join(sends)} }}")
