"""Copies of gathered rows into shared memory, by cp.async.

A *team* of 8 lanes copies 128 bytes at a time, which is a row of the widest panel. The warps take bands of 8 rows in
turn, and each team has a pair of rows in each of its warp's bands. With three warps:

    rows      0 1   2 3   4 5   6 7   8 9   ..   24 25
    warp       0     0     0     0     1           0
    team       0     1     2     3     0           0

Each lane has the indices of one of its team's rows, or of a few, and works out where that lies. The others then get
that from it by a shuffle. So no address is worked out twice, and few registers are needed.

A chunk that lies outside the array is filled with zeros. No thread waits: the slot's barrier counts each thread once
all its chunks have arrived.
"""

from raddle.ir.core import Op
from raddle.ir.types import cdiv
from raddle.machines.hopper import WARP_LANES
from raddle.targets.emit.arrays import bounds_tests
from raddle.targets.nvidia.copying import BAND_ROWS, CHUNK_BYTES, TEAM_LANES
from raddle.targets.nvidia.emit import memory
from raddle.targets.nvidia.emit.writer import Writer, all_of

_HELPERS = {
    "copy_chunk": """\
INLINE void copy_chunk(u32 to, u64 from, bool exists) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
               ::"r"(to), "l"(from), "r"((u32)exists) : "memory");
}""",
    "copy_bytes": """\
INLINE void copy_bytes(u32 to, u64 from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}""",
    "arrive_after_copies": """\
INLINE void arrive_after_copies(u32 bar) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(bar) : "memory");
}""",
    "wait_for_copies": 'INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }',
}


def _call(w: Writer, function: str, *arguments: str) -> str:
    """Defines one of the functions above, and returns a statement that calls it."""
    w.helpers[function] = _HELPERS[function]
    return f"{function}({', '.join(arguments)});"


def arrive(w: Writer, mbarrier: str) -> None:
    """Has each thread arrive at an mbarrier, once the chunks that it has asked for are there."""
    w.line(_call(w, "arrive_after_copies", mbarrier))


def drain(w: Writer) -> None:
    """Waits until all the chunks that the thread has asked for are there."""
    w.line(_call(w, "wait_for_copies"))


def copy(w: Writer, op: Op) -> None:
    """Writes a copy of rows, whose indices are vectors in the layout that `index_layout` gives."""
    with w.block(""):
        _RowCopy(w, op).write()


class _RowCopy:
    """The text of one copy. A row's *place* is its distance from the array's start in chunks, or all ones if none."""

    def __init__(self, w: Writer, op: Op) -> None:
        self.w = w
        self.tile = op.args[1]
        self.layout = self.tile.scratch
        window = op.attrs["window"]
        assert window.rows is not None
        self.array = window.array
        self.inner = window.axes[1]
        self.rows = window.rows.count
        self.starts = [w.name(start) for start in window.starts(op)]
        self.ends = [w.name(size) for size in self.array.sizes]
        for axis, stop in window.stops(op).items():
            self.ends[axis] = f"max(0, min({self.ends[axis]}, {w.name(stop)}))"
        self.vectors = dict(zip(window.rows.axes, window.row_inputs(op)))

        storage = self.array.storage("ends_aligned", "is_near")
        self.place_type = "u32" if storage.is_near else "u64"
        self.has_whole_chunks = storage.ends_aligned and self.inner not in window.clipped
        self.per_chunk = CHUNK_BYTES // self.array.dtype.itemsize  # elements
        self.lanes_across = self.layout.row_bytes // CHUNK_BYTES

    def write(self) -> None:
        """Writes the places of each lane's rows, and then the loop over the rows that its team copies."""
        w, across = self.w, self.lanes_across
        at_once = TEAM_LANES // across  # rows of a team, in one instruction
        period = BAND_ROWS * w.role.warps  # after so many rows it has its next pair, with the same swizzle
        self._write_places()
        w.line(f"const u32 own = lane % {TEAM_LANES} / {across}, column = lane % {across} * {self.per_chunk};")
        with w.block(f"EACH(i, {cdiv(2 * cdiv(self.rows, period), at_once)})"):
            w.line(f"const int before = i * {at_once}, skipped = before / 2 * {period};  // of its rows; of all")
            pair = f"own / 2 * {period} + warp * {BAND_ROWS} + lane / {TEAM_LANES} * 2"
            w.line(f"const u32 row = {pair} + own % 2 + before % 2;")
            register = f"before / {TEAM_LANES}"
            w.line(f"const {self.place_type} place = {self._shuffled(f'places[{register}]')};")
            first = self.starts[self.inner]
            if self.inner in self.vectors:
                first = self._shuffled(self._index(self.inner, register))
            w.line(f"const int first = add({first}, (int)column);")
            all_exist = f"skipped + {cdiv(at_once, 2) * period} <= {self.rows}"  # which the C++ compiler can tell
            with w.block(f"if ({all_exist} || row + skipped < {self.rows})"):
                address = w.shared_address(self.tile, ["row", "column"])
                self._write_chunks(f"{address} + skipped * {self.layout.row_bytes}")

    def _index(self, axis: int, register: str) -> str:
        """Returns the index, along an axis of the array, of one of a lane's own rows."""
        if axis not in self.vectors:
            return self.starts[axis]
        return f"add({self.starts[axis]}, {self.w.element(self.vectors[axis], '0', register)})"

    def _shuffled(self, own: str) -> str:
        """Returns what the lane that has the indices of the row at hand makes of this expression."""
        return f"__shfl_sync(~0u, {own}, before % {TEAM_LANES} + own, {TEAM_LANES})"

    def _write_places(self) -> None:
        """Writes the array `places`, which has one for each of a lane's own rows."""
        w, kind = self.w, self.place_type
        outer = [axis for axis in range(len(self.starts)) if axis != self.inner]
        indices = [self._index(axis, "i") for axis in outer]
        exists = all_of(bounds_tests(indices, [self.ends[axis] for axis in outer], "u32"))
        shift = self.per_chunk.bit_length() - 1
        steps = [f"({kind})({memory.stride_of(w, self.array, axis)} >> {shift})" for axis in outer]
        place = " + ".join(f"(u32){index} * {step}" for index, step in zip(indices, steps)) or "0"
        count = cdiv(self.rows, WARP_LANES * w.role.warps)
        w.line(f"{kind} places[{count}]; EACH(i, {count}) places[i] = select<{kind}>({exists}, {place}, ~({kind})0);")

    def _write_chunks(self, to: str) -> None:
        """Writes the copies of a lane's chunk of the row at hand, one in each panel. The first goes to `to`."""
        w, layout, itemsize = self.w, self.layout, self.array.dtype.itemsize
        start = f"__cvta_generic_to_global({memory.pointer_of(w, self.array)}) + (i64)first * {itemsize}"
        w.line(f"const u64 from = {start} + (u64)place * {CHUNK_BYTES};")
        with w.block(f"EACH(panel, {layout.panels})"):
            w.line(f"const u32 at = add(first, panel * {layout.width}), end = {self.ends[self.inner]};")
            ends = f"{to} + panel * {layout.panel_bytes}", f"from + panel * {layout.row_bytes}"
            exists = "(~place != 0) & (at < end)"
            if self.has_whole_chunks:
                w.line(_call(w, "copy_chunk", *ends, exists))
            else:
                count = f"select({exists}, min(end - at, {self.per_chunk}u) * {itemsize}, 0u)"
                w.line(_call(w, "copy_bytes", *ends, count))
