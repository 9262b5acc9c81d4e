"""A team's statements, as loops over vectors that its workers share out, and accesses to arrays."""

from typing import NamedTuple

from raddle.analysis.statements import gone_through, lane_axis
from raddle.ir.core import Op, Value
from raddle.ir.ops import REDUCTIONS, identity_of
from raddle.ir.types import FLOATS
from raddle.targets.chips.emit.writer import Writer, c_type, combined, decoded, encoded
from raddle.targets.emit.text import c_literal


class At(NamedTuple):
    """A coordinate of a vector's first lane."""

    text: str
    rising: bool = False  # with the lanes; or else they all have it


Place = tuple[At, ...]
_FIRST = At("0")


def steps(tile: Value) -> list[int]:
    """The bytes from one element to the next, along each axis of a tile in the scratchpad."""
    layout = tile.scratch
    return [layout.row_bytes, layout.itemsize][:: -1 if layout.flipped else 1][-len(tile.shape) :]


class Access:
    """The part of an array that a load, store or copy covers."""

    def __init__(self, w: Writer, op: Op) -> None:
        self.window = window = op.attrs["window"]
        self.array, self.size = f"arrays[{window.array.index}]", window.array.dtype.itemsize
        self.starts, self.ends = list(map(w.name, window.starts(op))), list(map(w.name, window.array.sizes))
        for axis, stop in window.stops(op).items():
            self.ends[axis] = f"clamp({w.name(stop)}, 0, {self.ends[axis]})"

    def stride(self, axis: int) -> str:
        return f"{self.array}.stride[{axis}]"

    def indices(self, place: Place) -> list[str]:
        offsets = dict(zip(self.window.axes, place))
        return [f"add({x}, {offsets[axis].text})" if axis in offsets else x for axis, x in enumerate(self.starts)]

    def address(self, indices: list[str]) -> str:
        return " + ".join([f"{self.array}.data", *(f"{x} * {self.stride(axis)}" for axis, x in enumerate(indices))])

    def holds(self, indices: list[str], skipping: tuple[int, ...] = ()) -> str:
        tests = [
            f"(uint32_t){x} < (uint32_t){self.ends[axis]}" for axis, x in enumerate(indices) if axis not in skipping
        ]
        return " && ".join(tests) or "1"

    def part(self, indices: list[str], axis: int, count: object, skipping: tuple[int, ...]) -> str:
        """Of so many elements along that axis, those that are inside the array."""
        return f"inside({indices[axis]}, {count}, {self.holds(indices, skipping)} ? {self.ends[axis]} : 0)"

    def lanes(self, place: Place) -> str | None:
        """The arguments of a gather or a scatter, unless all the lanes have one element."""
        indices = self.indices(place)
        for axis in (axis for axis, at in zip(self.window.axes, place) if at.rising):
            return (
                f"{self.address(indices)}, {self.size}, {self.stride(axis)}, {self.part(indices, axis, 'n', (axis,))}"
            )
        return None

    def load(self, place: Place) -> str:
        indices = self.indices(place)
        return f"({self.holds(indices)} ? get({self.address(indices)}, {self.size}) : 0)"

    def store(self, place: Place, bits: str) -> str:
        indices = self.indices(place)
        return f"if ({self.holds(indices)}) put({self.address(indices)}, {self.size}, {bits});"


def _address(w: Writer, tile: Value, place: Place) -> str:
    return " + ".join([w.name(tile), *(f"({at.text}) * {n}" for at, n in zip(place, steps(tile)) if at != _FIRST)])


class _Vectors:
    """Makes a statement's tiles at some place, each once. `n` lanes count."""

    def __init__(self, w: Writer) -> None:
        self.w = w
        self.made: dict[tuple[Value, Place], str] = {}

    def __call__(self, value: Value, place: Place) -> str:
        if not value.shape:
            return f"spread({self.w.name(value)})"
        place = tuple(at if extent > 1 else _FIRST for at, extent in zip(place, value.shape))
        if (value, place) not in self.made:
            text = self.expression(value.source, place)
            if not text.isidentifier():
                self.w.position, name = value.source.position, self.w.fresh(value.name)
                self.w.line(f"const {c_type(value.dtype, vector=True)} {name} = {text};")
            self.made[value, place] = text if text.isidentifier() else name
        return self.made[value, place]

    def expression(self, op: Op, place: Place) -> str:
        dtype = op.result.dtype
        match op.kind:
            case "read":
                return decoded(self.read(op.args[0], place), dtype)
            case "load":
                access = Access(self.w, op)
                lanes = access.lanes(place)
                return decoded(f"gather({lanes})" if lanes else f"spread({access.load(place)})", dtype)
            case "gather":
                return decoded(self.gathered(op, [self(arg, place) for arg in op.args]), dtype)
            case "arange":
                return f"spread({place[0].text})" + " + lane_numbers()" * place[0].rising
            case "broadcast":
                return self(op.args[0], place[len(place) - len(op.args[0].shape) :])
            case "transpose":
                return self(op.args[0], place[::-1])
            case "reshape":
                long = (at for at, extent in zip(place, op.result.shape) if extent > 1)
                return self(op.args[0], tuple(next(long) if extent > 1 else _FIRST for extent in op.args[0].shape))
            case "slice":
                axis, at = op.attrs["axis"], place[op.attrs["axis"]]
                moved = at._replace(text=f"{at.text} + {op.attrs['start']}")
                return self(op.args[0], (*place[:axis], moved, *place[axis + 1 :]))
        return self.w.spelled(op, [self(arg, place) for arg in op.args])

    def gathered(self, op: Op, indices: list[str]) -> str:
        array, bits = f"arrays[{op.attrs['array'].index}]", self.w.fresh("bits")
        holds = " && ".join(f"(uint32_t){x}[i] < (uint32_t){array}.size[{axis}]" for axis, x in enumerate(indices))
        address = f"{array}.data" + "".join(f" + {x}[i] * {array}.stride[{axis}]" for axis, x in enumerate(indices))
        getting = f"{bits}[i] = get({address}, {op.result.dtype.itemsize})"
        self.w.line(f"ints {bits} = {{0}}; EACH_LANE(i, 0, LANES) if ({holds}) {getting};")
        return bits

    def read(self, tile: Value, place: Place) -> str:
        address, size = _address(self.w, tile, place), tile.dtype.itemsize
        for at, step in zip(place, steps(tile)):
            if at.rising:
                whole = step == size and at.text == "c"
                return (
                    f"get_vector({address}, {size})" if whole else f"gather({address}, {size}, {step}, (range){{0, n}})"
                )
        return f"spread(get({address}, {size}))"


def statement(w: Writer, sink: Op, tile: Value) -> None:
    whole = gone_through(tile)
    axis = lane_axis(whole)
    extent, rows = whole.shape[axis], whole.size // whole.shape[axis]
    vectors, count = f"VECTORS({extent})", f"n = minimum(LANES, {extent} - c)"
    place = tuple(At("c", True) if each == axis else At("r") for each in range(len(whole.shape)))
    if sink.kind == "reshape":
        w.line(f"{c_type(tile.dtype)} {w.name(sink.result)};")
        with w.block(""):
            w.line(f"{w.name(sink.result)} = {_Vectors(w)(tile, place)}[0];")
    elif whole is tile:
        with w.block(f"for (uint32_t share = me; share < {rows} * {vectors}; share += team)"):
            w.line(f"const int r = share / {vectors}, c = share % {vectors} * LANES, {count};")
            rounds = tile.kind == "convert" and {tile.dtype, tile.source.args[0].dtype} <= set(
                FLOATS
            )  # as storing does
            _sink(w, sink, tile, place, _Vectors(w)(tile.source.args[0] if rounds else tile, place))
    elif tile.source.attrs["axis"] == axis:
        with w.block(f"for (int r = me; r < {rows}; r += team)"):
            _along_lanes(w, sink, tile, place, f"for (int c = 0, n; {count}, c < {extent}; c += LANES)")
    else:
        with w.block(f"for (int c = me * LANES, n; {count}, c < {extent}; c += team * LANES)"):
            _across_lanes(w, sink, tile, place, f"for (int r = 0; r < {rows}; ++r)")


def _sink(w: Writer, sink: Op, tile: Value, place: Place, vector: str) -> None:
    w.position, bits = sink.position, encoded(vector, tile.dtype)
    if sink.kind == "store":
        w.line(f"scatter({Access(w, sink).lanes(place)}, {bits});")
        return
    home, size = sink.args[0], tile.dtype.itemsize
    address, step = _address(w, home, place), next(n for at, n in zip(place, steps(home)) if at.rising)
    w.line(
        f"put({address}, {size}, {bits});"
        if step == size
        else f"scatter({address}, {size}, {step}, (range){{0, n}}, {bits});"
    )


def _folding(tile: Value) -> tuple[str, str]:
    """The op that combines the terms, and what they start from."""
    kind = "sum" if tile.kind == "cumsum" else tile.kind
    return REDUCTIONS[kind], c_literal(identity_of(kind, tile.dtype), tile.dtype)


def _across_lanes(w: Writer, sink: Op, tile: Value, place: Place, loop: str) -> None:
    kind, start = _folding(tile)
    w.line(f"{c_type(tile.dtype, vector=True)} parts = spread({start});")
    with w.block(loop):
        w.line(f"parts = {combined(kind, tile.dtype, ['parts', _Vectors(w)(tile.source.args[0], place)])};")
        if tile.kind == "cumsum":
            _sink(w, sink, tile, place, "parts")
    if tile.kind != "cumsum":
        _sink(w, sink, tile, tuple(at if at.rising else _FIRST for at in place), "parts")


def _along_lanes(w: Writer, sink: Op, tile: Value, place: Place, loop: str) -> None:
    (kind, start), vector = _folding(tile), c_type(tile.dtype, vector=True)
    fold = f"total = {combined(kind, tile.dtype, ['total', 'parts[i]'])}"
    w.line(f"{c_type(tile.dtype)} total = {start}; {vector} parts = spread({start});")
    with w.block(loop):
        terms = _Vectors(w)(tile.source.args[0], place)
        if tile.kind == "cumsum":
            w.line(f"parts = {terms}; EACH_LANE(i, 0, n) parts[i] = {fold};")
            _sink(w, sink, tile, place, "parts")
        else:
            w.line(f"parts = pick(lane_numbers() < n, {combined(kind, tile.dtype, ['parts', terms])}, parts);")
    if tile.kind != "cumsum":
        address = _address(w, sink.args[0], tuple(_FIRST if at.rising else at for at in place))
        w.line(f"EACH_LANE(i, 0, LANES) {fold};")
        w.line(f"put({address}, {tile.dtype.itemsize}, {encoded('total', tile.dtype)});")
