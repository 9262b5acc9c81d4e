"""Loads and stores by the copy engine (TMA)."""

from raddle.ir.core import Buffer, Op
from raddle.ir.layouts import STAGED_COLUMNS, WARP_ROWS
from raddle.ir.types import MAX_SIZE
from raddle.targets.nvidia.emit import memory
from raddle.targets.nvidia.emit.parameters import FAR, Box, Parameter
from raddle.targets.nvidia.emit.sync import barrier
from raddle.targets.nvidia.emit.writer import Writer, all_of

_INSTRUCTIONS = {
    "load": "shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {AT}], [%2];",
    "multicast": "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {AT}], [%2], 0x3;",
    "store": "global.shared::cta.bulk_group [%1, {AT}], [%0]; cp.async.bulk.commit_group;",
    "add": "global.shared::cta.add.bulk_group [%1, {AT}], [%0]; cp.async.bulk.commit_group;",
}


class _Mover:
    """Moves boxes of `rows` x `columns` between the op's window and the scratchpad."""

    def __init__(self, w: Writer, op: Op, kind: str, flipped: bool, rows: int, columns: int) -> None:
        window = op.attrs["window"]
        array, stops = window.array, {} if op.attrs.get("guarded") else window.stops(op)
        self.outer, self.inner = (-1, *window.axes)[-2:][:: -1 if flipped else 1]
        seen = window.moving_axes(op) if stops else range(len(window.extents))
        folded = tuple(axis for axis in seen if axis not in window.axes) if stops and len(seen) > 3 else ()
        self.axes = (self.inner, *(axis for axis in reversed(seen) if axis not in (self.inner, *folded)))
        extents = tuple({self.inner: columns, self.outer: rows}.get(axis, 1) for axis in self.axes)
        self.starts, self.slid = [w.name(start) for start in window.starts(op)], list[str]()
        for axis, value in enumerate(window.starts(op)):
            if (op.kind == "store" or axis in stops) and value.literal is None:  # it may have wrapped, or be about to
                self.starts[axis] = f"(int)min((u32){self.starts[axis]}, {MAX_SIZE}u)"
        swizzle = columns * array.dtype.itemsize * (self.outer >= 0 and kind != "add")
        box = Box(self.axes, extents, swizzle, op.kind == "store", next(iter(stops), None), folded, kind == "add")
        for axis, stop in stops.items():
            kept, start = w.fresh("kept"), self.starts[axis]
            end = f"max(0, min({w.name(stop)}, {w.name(array.sizes[axis])}))"
            if folded:
                inside = all_of([f"(u32){self.starts[x]} < (u32){w.name(array.sizes[x])}" for x in folded])
                units = [w.parameter(Parameter("units", array.index, x, box), "u32", "units") for x in folded]
                place = " + ".join(f"{self.starts[x]} * {unit}" for x, unit in zip(folded, units))
                end, self.slid = f"({inside} ? {end} : 0)", [f"({inside} ? {place} : 0)"]
            w.line(f"const int {kept} = max(0, min({window.extents[axis]}, {end} - {start}));")
            self.starts[axis] = f"{FAR} - {kept}"
            self.slid += [str(FAR), f"{start} + {kept}"]
        rank = len(self.axes) + len(self.slid)
        declared = "const __grid_constant__ TensorMap"
        self.map = w.parameter(Parameter("map", array.index, box=box), declared, f"{array.name}_map")
        self.function = f"tma_{kind}_{rank}d"
        text = _INSTRUCTIONS[kind].replace("AT", ", ".join(f"%{3 + i}" for i in range(rank)))
        indices = [f"x{i}" for i in range(rank)]
        operands = ", ".join(f'"r"({x})' for x in indices)
        w.helpers[self.function] = (
            f"INLINE void {self.function}(u32 tile, const TensorMap& map, u32 bar, int {', int '.join(indices)}) {{\n"
            f'  asm volatile("cp.{"reduce." * box.summed}async.bulk.tensor.{rank}d.{text}"\n'
            f"""               ::"r"(tile), "l"(&map), "r"(bar), {operands} : "memory");\n}}"""
        )

    def call(self, address: str, bar: str, row: str | int, column: str | int) -> str:
        offsets = {self.outer: row, self.inner: column}
        at = (
            f"add({self.starts[axis]}, {offsets[axis]})" if offsets.get(axis) else self.starts[axis]
            for axis in self.axes
        )
        return f"{self.function}({address}, {self.map}, {bar}, {', '.join([*at, *self.slid])});"


def load(w: Writer, op: Op) -> None:
    """The blocks of a cluster each fetch their share of a multicast tile's pieces."""
    slot, tile = op.args[:2]
    layout, blocks = tile.scratch, w.program.cluster if op.attrs.get("multicast") else 1
    pieces = layout.pieces(blocks)
    mover = _Mover(w, op, "multicast" if blocks > 1 else "load", layout.flipped, len(pieces[0][1]), layout.width)
    bar = barrier(w, op.attrs["channel"], "full", w.name(slot))
    w.copied[slot] += sum(len(rows) for _, rows in pieces) * layout.row_bytes
    for index, (panel, rows) in enumerate(pieces):
        address = f"{w.name(tile)} + {panel * layout.panel_bytes + rows.start * layout.row_bytes}"
        guard = f"if (blockIdx.x % {blocks} == {index * blocks // len(pieces)}) " if blocks > 1 else ""
        w.line(guard + mover.call(address, bar, rows.start, panel * layout.width))


def store(w: Writer, op: Op) -> None:
    staged = _staged_sums if "adds" in op.attrs else _staged
    if not op.attrs["guarded"]:
        return staged(w, op)
    window = op.attrs["window"]
    starts = [w.name(start) for start in window.starts(op)]
    uncut = [f"(i64){starts[axis]} + {window.extents[axis]} <= {w.name(x)}" for axis, x in window.stops(op).items()]
    with w.block(f"if ({all_of([*(f'{start} >= 0' for start in starts), *uncut])})"):
        staged(w, op)
    w.line("else")
    return memory.store(w, op)


def _is_even(w: Writer, staging: Buffer) -> bool:
    """Whether each store through these bytes ends at their last slot. If not, the role counts the pieces."""
    tiles = [op.args[0] for op in w.program.find("store") if op.attrs.get("staging") is staging]
    return all(x.registers.extents(x.shape)[1] % (staging.slots * STAGED_COLUMNS) == 0 for x in tiles)


def _staged(w: Writer, op: Op) -> None:
    """Each warp sends its own rows through its own staging bytes, so it waits for no other."""
    tile, staging, window = op.args[0], op.attrs["staging"], op.attrs["window"]
    layout, piece_bytes = tile.registers, WARP_ROWS * STAGED_COLUMNS * 2
    (rows, columns), name = layout.extents(tile.shape), w.name(tile)
    flipped = window.array.storage().inner == window.axes[0]
    order = 1 if flipped == layout.flipped else -1  # -1 if the array's rows run down the threads' matrices
    mover = _Mover(w, op, "store", flipped, *(WARP_ROWS, STAGED_COLUMNS)[::order])
    with w.block(f"EACH(r, {layout.counts(tile.shape)[0] // 2}) EACH(j, {columns // STAGED_COLUMNS})"):
        w.line(f"const u32 row = r * {layout.down.period} + warp * {WARP_ROWS};")
        if layout.down.is_padded(rows):
            w.line(f"if (row >= {rows}) continue;")
        slot = f"{'j' if _is_even(w, staging) else 'staged++'} % {staging.slots} * {staging.slot_bytes}"
        w.line(f"const u32 piece = {w.label(staging)}_buffer + {slot} + warp * {piece_bytes};")
        w.line(f"if (lane == 0) tma_store_wait<{staging.slots - 1}>();")
        w.line("__syncwarp();")
        stage = "stage_rows" if order > 0 else "stage_columns"
        w.line(f"{stage}(piece, lane, {name}[2 * r] + 8 * j, {name}[2 * r + 1] + 8 * j);")
        w.line("async_fence(); __syncwarp();")
        w.line(f"if (lane == 0) {mover.call('piece', '0', *('row', f'j * {STAGED_COLUMNS}')[::order])}")


def _staged_sums(w: Writer, op: Op) -> None:
    """The same for an atomic add. A piece's width is an odd multiple of 8, which spreads its rows over the banks."""
    tile, staging = op.args[0], op.attrs["staging"]
    layout, (rows, columns) = tile.registers, tile.registers.extents(tile.shape)
    first = columns if columns % 16 else columns // 2 | 8
    pieces = [(start, width) for start, width in ((0, first), (first, columns - first)) if width]
    movers = [_Mover(w, op, "add", layout.flipped, WARP_ROWS, width) for _, width in pieces]
    with w.block(f"EACH(r, {layout.counts(tile.shape)[0] // 2})"):
        w.line(f"const u32 row = r * {layout.down.period} + warp * {WARP_ROWS};")
        if layout.down.is_padded(rows):
            w.line(f"if (row >= {rows}) continue;")
        w.line(f"const u32 own = {w.label(staging)}_buffer + warp * {staging.slot_bytes // w.role.warps};")
        w.line("if (lane == 0) tma_store_wait<0>();")
        w.line("__syncwarp();")
        places = [f"own + {start * WARP_ROWS * 4}" for start, _ in pieces]
        for place, (start, width) in zip(places, pieces):
            halves = ", ".join(f"{w.name(tile)}[2 * r + {half}] + {start // 4}" for half in range(2))
            w.line(f"stage_sums<{width}>({place}, lane, {halves});")
        w.line("async_fence(); __syncwarp();")
        calls = [mover.call(place, "0", "row", start) for mover, place, (start, _) in zip(movers, places, pieces)]
        w.line(f"if (lane == 0) {{ {' '.join(calls)} }}")
