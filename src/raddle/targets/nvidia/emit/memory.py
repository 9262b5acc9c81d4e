"""Ordinary loads and stores, of arrays and of the scratchpad."""

import math

from raddle.ir.core import Array, Op, Value
from raddle.ir.layouts import WARP_ROWS
from raddle.ir.types import HALVES, QUARTERS, DType, cdiv
from raddle.targets.emit.text import c_literal
from raddle.targets.nvidia.emit.parameters import Parameter
from raddle.targets.nvidia.emit.writer import Writer, all_of, c_type

_STORED_AS = {
    "float32": "float",
    "bfloat16": "u16",
    "float16": "u16",
    **{dtype.name: dtype.name for dtype in QUARTERS},
    "int32": "int",
    "int8": "i8",
    "uint8": "u8",
    "bool": "bool",
}
_IN_FLIGHT = 8  # loads of one of the copier's threads


def _decoded(text: str, dtype: DType) -> str:
    return f"{dtype}::unpack({text}, 0)" if dtype in HALVES else f"(float){text}" if dtype in QUARTERS else text


def _encoded(w: Writer, tile: Value) -> str:
    """Element [r][c] as it is stored."""
    if tile.dtype not in HALVES:
        return w.element(tile, "r", "c")
    return f"{w.name(tile)}[r][c / 2] >> c % 2 * 16" if tile.shape else f"{tile.dtype}::pack({w.name(tile)}, 0.f)"


def _in_every_lane(w: Writer, text: str, scalar: Value) -> str:
    """Only products gain from it, and it waits for the load."""
    return f"uniform<{c_type(scalar.dtype)}>({text})" if w.has_products and not w.role.is_one_thread else text


class _Runs:
    """A thread's neighbouring elements, moved `width` at a time."""

    def __init__(self, tile: Value, contiguous_axis: int | None, start: int = 0) -> None:
        self.width = 1
        if contiguous_axis is not None and tile.registers.is_innermost(tile.shape, contiguous_axis):
            self.width = math.gcd(
                tile.registers.across.run, 16 // tile.dtype.itemsize, tile.shape[contiguous_axis], start
            )
        halves = tile.dtype in HALVES
        self.words = self.width // 2 if halves else self.width
        self.declared = f"Vector<{'u32' if halves else _STORED_AS[tile.dtype.name]}, {self.words}>"
        self.word = f"{tile.dtype}::unpack(v.at, i)" if tile.dtype in QUARTERS else "v.at[i]"
        down, across = tile.registers.counts(tile.shape)
        self.loops, self.column = f"EACH(r, {down}) EACH(j, {across // self.width})", f"j * {self.width}"
        self.singly = f"EACH(r, {down}) EACH(c, {across})"

    def load(self, w: Writer, tile: Value, reference: str, conditions: list[str]) -> None:
        spread = f"EACH(i, {self.words}) {w.name(tile)}[r][j * {self.words} + i] = {self.word};"
        w.line(f"{self.loops} {{ {self.declared} v = {{}}; if ({all_of(conditions)}) v = {reference}; {spread} }}")

    def store(self, w: Writer, tile: Value, statement: str, conditions: list[str]) -> None:
        """The statement stores `v`."""
        gather = f"EACH(i, {self.words}) v.at[i] = {w.name(tile)}[r][j * {self.words} + i];"
        w.line(f"{self.loops} {{ {self.declared} v; {gather} if ({all_of(conditions)}) {statement}; }}")


def _stride(w: Writer, array: Array, axis: int, is_1: bool) -> str:
    return "1ll" if is_1 else w.parameter(Parameter("stride", array.index, axis), "i64", f"{array.name}_stride{axis}")


class _Access:
    """The addresses and the bounds of a load, store or copy. Making one declares `origin`, its first element."""

    def __init__(self, w: Writer, op: Op) -> None:
        window = op.attrs["window"]
        array, stops = window.array, window.stops(op)
        self.axes, self.stored = window.axes, _STORED_AS[array.dtype.name]
        self.starts = [w.name(start) for start in window.starts(op)]
        self.ends = [w.name(size) for size in array.sizes]
        for axis, stop in stops.items():
            self.ends[axis] = f"max(0, min({self.ends[axis]}, {w.name(stop)}))"
        self.strides = [
            _stride(w, array, axis, axis in self.axes and axis == array.storage().inner)
            for axis in range(len(array.sizes))
        ]
        pointer = w.parameter(Parameter("pointer", array.index), f"{self.stored}*", array.name)
        offsets = "".join(f" + {start} * {stride}" for start, stride in zip(self.starts, self.strides))
        w.line(f"{self.stored}* const origin = {pointer}{offsets};")

    def at(self, coordinates: list[str]) -> str:
        return " + ".join(["origin", *(f"{at} * {self.strides[axis]}" for axis, at in zip(self.axes, coordinates))])

    def element(self, w: Writer, tile: Value, r: str, c: str) -> str:
        """Counted from the thread's first, so that the rest is the same for all threads."""
        if not tile.shape:
            return "origin"
        firsts, steps = w.coordinates(tile, "0", "0"), w.coordinates(tile, r, c, "step(")
        return f"({self.at(firsts)}){self.at(steps).removeprefix('origin')}"

    def within(self, coordinates: list[str], skipping: int | None = None) -> list[str]:
        offsets = dict(zip(self.axes, coordinates))
        return [
            f"(u32){start} + {offsets.get(axis, 0)} < (u32){end}"
            for axis, (start, end) in enumerate(zip(self.starts, self.ends))
            if skipping is None or axis != self.axes[skipping]
        ]

    def whole(self, axis: int, extent: int, width: int) -> str:
        """Whether the window lies inside the array along this axis of the tile, on a boundary of `width` elements."""
        start, end = self.starts[self.axes[axis]], self.ends[self.axes[axis]]
        return f"{start} >= 0 && {start} % {width} == 0 && {start} <= {end} - {extent}"


def _contiguous_axis(op: Op, tile: Value) -> int | None:
    """The axis of the tile along which a thread can move several elements at once."""
    window = op.attrs["window"]
    for axis in range(len(tile.shape)):
        if _Runs(tile, axis).width > 1:
            storage = window.array.storage()
            return axis if storage.aligned and storage.inner == window.axes[axis] else None
    return None


def load(w: Writer, op: Op) -> None:
    tile = op.result
    w.line(f"{w.declaration(tile)};")
    with w.block(""):
        axis = _contiguous_axis(op, tile)
        access = _Access(w, op)

        def stored(r: str, c: str) -> str:
            at = w.coordinates(tile, r, c) if tile.shape else []
            valid = access.within(at) + (w.inside(tile, r, c) if tile.shape else [])
            return f"({all_of(valid)} ? *({access.element(w, tile, r, c)}) : {access.stored}())"

        def singly() -> str:
            if tile.dtype not in HALVES:
                return w.filling(tile, lambda r, c: _decoded(stored(r, c), tile.dtype))
            down, across = tile.registers.counts(tile.shape)
            high = f"(2 * c + 1 < {across} ? (u32){stored('r', '(2 * c + 1)')} << 16 : 0)"
            return (
                f"EACH(c, {cdiv(across, 2)}) EACH(r, {down}) {w.name(tile)}[r][c] = {stored('r', '(2 * c)')} | {high};"
            )

        if not tile.shape:
            w.line(f"{w.name(tile)} = {_in_every_lane(w, _decoded(stored('0', '0'), tile.dtype), tile)};")
        elif axis is None:
            w.line(singly())
        else:
            runs = _Runs(tile, axis)
            at = w.coordinates(tile, "r", runs.column)
            with w.block(f"if ({access.whole(axis, tile.shape[axis], runs.width)})"):
                valid = access.within(at, axis) + w.inside(tile, "r", runs.column)
                runs.load(w, tile, f"*({runs.declared}*)({access.element(w, tile, 'r', runs.column)})", valid)
            w.line(f"else {{ {singly()} }}")


def gather(w: Writer, op: Op) -> None:
    array, stored = op.attrs["array"], _STORED_AS[op.result.dtype.name]
    pointer = w.parameter(Parameter("pointer", array.index), f"{stored}*", array.name)
    strides = [_stride(w, array, axis, axis == array.storage().inner) for axis in range(len(op.args))]

    def element(r: str, c: str) -> str:
        indices = [w.element(arg, r, c) for arg in op.args]
        valid = all_of([f"(u32){at} < (u32){w.name(size)}" for at, size in zip(indices, array.sizes)])
        offset = " + ".join(f"{at} * {stride}" for at, stride in zip(indices, strides))
        return _decoded(f"({valid} ? {pointer}[{offset}] : {stored}())", op.result.dtype)

    w.define(op.result, element)


def store(w: Writer, op: Op) -> None:
    tile = op.args[0]
    whole, single = ("add_whole", "atomicAdd({}, {})") if "adds" in op.attrs else ("store_whole", "*({}) = {}")
    with w.block(""):
        axis = _contiguous_axis(op, tile)
        access = _Access(w, op)
        if not tile.shape:
            first = all_of(["warp == 0 && lane == 0", *access.within([])])
            w.line(f"if ({first}) {single.format('origin', _encoded(w, tile))};")
            return
        layout, runs = tile.registers, _Runs(tile, axis)
        # Along an axis of extent 1 many threads hold the element, and the first stores it.
        spreads = zip((layout.down, layout.across), layout.extents(tile.shape))
        owns = [f"{w.coordinate(spread, 2, '0')} == 0" for spread, extent in spreads if extent == 1]
        if axis is not None:
            at = w.coordinates(tile, "r", runs.column)
            with w.block(f"if ({access.whole(axis, tile.shape[axis], runs.width)})"):
                valid = owns + access.within(at, axis) + w.inside(tile, "r", runs.column)
                runs.store(w, tile, f"{whole}({access.element(w, tile, 'r', runs.column)}, v)", valid)
        at = w.coordinates(tile, "r", "c")
        valid = owns + access.within(at) + w.inside(tile, "r", "c")
        with w.block("" if axis is None else "else"):
            statement = single.format(access.element(w, tile, "r", "c"), _encoded(w, tile))
            w.line(f"{runs.singly} if ({all_of(valid)}) {statement};")


def copy(w: Writer, op: Op) -> None:
    """The role's threads share out the elements in the order in which they lie in the array."""
    tile, threads = op.args[1], 32 * w.role.warps
    columns = tile.shape[not tile.scratch.flipped]
    at = [f"(int)(i / {columns})", f"(int)(i % {columns})"][:: -1 if tile.scratch.flipped else 1]
    index = f"const u32 i = (batch * {_IN_FLIGHT} + j) * {threads} + warp * 32 + lane;"
    with w.block(""):
        access = _Access(w, op)
        batches = cdiv(tile.size, threads * _IN_FLIGHT)
        with w.block(f'_Pragma("unroll 1") for (u32 batch = 0; batch < {batches}; ++batch)'):
            valid = all_of([f"i < {tile.size}", *access.within(at)])
            w.line(f"{access.stored} v[{_IN_FLIGHT}];")
            w.line(f"EACH(j, {_IN_FLIGHT}) {{ {index} v[j] = {valid} ? *({access.at(at)}) : {access.stored}(); }}")
            target = w.in_panels(tile, access.stored, at)
            w.line(f"EACH(j, {_IN_FLIGHT}) {{ {index} if (i < {tile.size}) {target} = v[j]; }}")


def _runs_in(source: Value, tile: Value) -> _Runs:
    return _Runs(tile, 0 if source.scratch.flipped else len(tile.shape) - 1, source.scratch.origin[1])


def _in_matrices(home: Value, tile: Value) -> bool:
    """Whether each warp can move its part of the tile 16 x 16 elements at a time."""
    if tile.dtype not in HALVES or not tile.registers.is_accumulator:
        return False
    down, across = tile.registers.extents(tile.shape)
    return down % tile.registers.down.period == across % 16 == home.scratch.origin[1] % 8 == 0


def _matrices(w: Writer, function: str, home: Value, tile: Value) -> str:
    layout, name = tile.registers, w.name(tile)
    turned, (down, across) = layout.flipped != home.scratch.flipped, layout.counts(tile.shape)
    row = f"r * {layout.down.period} + warp * {WARP_ROWS} + {'lane / 8 % 2 * 8' if turned else 'lane % 16'}"
    column = f"16 * j + lane / 16 * 8{' + lane % 8' * turned}"
    address = w.in_panels(home, None, [row, column][:: -1 if layout.flipped else 1])
    call = f"{function}<{int(turned)}>({address}, {name}[2 * r] + 2 * j, {name}[2 * r + 1] + 2 * j);"
    return f"EACH(j, {across // 4}) EACH(r, {down // 2}) {call}"


def read(w: Writer, op: Op) -> None:
    (source,), tile = op.args, op.result
    runs = _runs_in(source, tile)
    if _in_matrices(source, tile):
        w.line(f"{w.declaration(tile)}; {_matrices(w, 'read_matrices', source, tile)}")
    elif runs.width > 1:
        w.line(f"{w.declaration(tile)};")
        reference = w.in_panels(source, runs.declared, w.coordinates(tile, "r", runs.column))
        if len(tile.shape) == 1 and not source.scratch.swizzled:  # so that one register addresses them all
            first, (step,) = w.coordinates(tile, "0", "0"), w.coordinates(tile, "r", runs.column, "step(")
            reference = f"(&{w.in_panels(source, runs.declared, first)})[{step} / {runs.width}]"
        runs.load(w, tile, reference, w.inside(tile, "r", runs.column))
    else:

        def element(r: str, c: str) -> str:
            reference = w.in_panels(source, _STORED_AS[tile.dtype.name], w.coordinates(tile, r, c))
            return f"({all_of(w.inside(tile, r, c))} ? {_decoded(reference, tile.dtype)} : {c_literal(0, tile.dtype)})"

        w.define(tile, element)


def write(w: Writer, op: Op) -> None:
    target, tile = op.args
    runs = _runs_in(target, tile)
    if _in_matrices(target, tile):
        w.line(_matrices(w, "write_matrices", target, tile))
    elif runs.width > 1:
        reference = w.in_panels(target, runs.declared, w.coordinates(tile, "r", runs.column))
        runs.store(w, tile, f"{reference} = v", w.inside(tile, "r", runs.column))
    else:
        reference = w.in_panels(target, _STORED_AS[tile.dtype.name], w.coordinates(tile, "r", "c"))
        w.line(f"{runs.singly} if ({all_of(w.inside(tile, 'r', 'c'))}) {reference} = {_encoded(w, tile)};")


def put(w: Writer, op: Op) -> None:
    for index, scalar in enumerate(op.args[1:]):
        w.line(f"{w.in_panels(op.args[0], c_type(scalar.dtype), [str(index)])} = {w.name(scalar)};")


def get(w: Writer, op: Op) -> None:
    for index, scalar in enumerate(op.results):
        text = w.in_panels(op.args[0], c_type(scalar.dtype), [str(index)])
        w.line(f"const {w.declaration(scalar)} = {_in_every_lane(w, text, scalar)};")
