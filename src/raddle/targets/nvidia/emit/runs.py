"""How the elements of a tile in registers are stored in memory, and how a thread moves several at a time."""

import math

from raddle.ir.core import Value
from raddle.ir.types import HALVES, QUARTERS, DType
from raddle.targets.nvidia.emit.layouts import ThreadArray
from raddle.targets.nvidia.emit.writer import Writer, all_of

_STORED_AS = {
    "float32": "float",
    "bfloat16": "u16",
    "float16": "u16",
    **{dtype.name: dtype.name for dtype in QUARTERS},  # the prelude has a struct for each
    "int64": "i64",
    "int32": "int",
    "uint32": "u32",
    "int16": "i16",
    "uint16": "u16",
    "int8": "i8",
    "uint8": "u8",
    "bool": "bool",
}
_WIDEST_ACCESS = 16  # bytes that one instruction moves for one thread


def stored_type(dtype: DType) -> str:
    """Returns the C++ type of an element in memory."""
    return _STORED_AS[dtype.name]


def decoded(text: str, dtype: DType) -> str:
    """Turns an element as it is stored into one to compute with."""
    if dtype in HALVES:
        return f"{dtype}::unpack({text}, 0)"
    if dtype in QUARTERS:
        return f"(float){text}"
    return text


def encoded_scalar(w: Writer, scalar: Value) -> str:
    """Returns a scalar as it is stored."""
    if scalar.dtype in HALVES:
        return f"{scalar.dtype}::pack({w.name(scalar)}, 0.f)"
    return w.name(scalar)


class Elements:
    """A thread's elements of a tile, to be moved one by one."""

    def __init__(self, tile: Value) -> None:
        self.tile = tile
        self.array = ThreadArray(tile)
        self.loops = f"{self.array.each_row} EACH(c, {self.array.columns})"
        self.index = (*self.array.outer, "c")  # of the element that the loops have reached

    def encoded(self, w: Writer) -> str:
        """Returns that element as it is stored."""
        if self.tile.dtype in HALVES:
            return f"{w.name(self.tile)}[{self.array.row}][c / 2] >> c % 2 * 16"
        return w.element(self.tile, *self.index)


def run_width(tile: Value, axis: int, start: int = 0) -> int:
    """Returns how many elements a thread can move at a time, if this axis is the contiguous one in memory.

    Each run must be whole and aligned, given that the tile begins at `start` along that axis.
    """
    layout = tile.registers
    if not layout.is_innermost(tile.shape, axis):
        return 1
    return math.gcd(layout.innermost.run, _WIDEST_ACCESS // tile.dtype.itemsize, tile.shape[axis], start)


class Runs:
    """A thread's elements of a tile, to be moved in runs of `width` neighbours. A run passes through a vector `v`."""

    def __init__(self, tile: Value, width: int) -> None:
        array = ThreadArray(tile)
        self.tile = tile
        self.width = width
        self.loops = f"{array.each_row} EACH(j, {array.columns // width})"
        self.index = (*array.outer, f"j * {width}")  # of the first element of the run that the loops have reached
        self._row = array.row
        if tile.dtype in HALVES:
            self._words, word_type = width // 2, "u32"
        else:
            self._words, word_type = width, stored_type(tile.dtype)
        self.vector_type = f"Vector<{word_type}, {self._words}>"

    def load(self, w: Writer, reference: str, conditions: list[str]) -> None:
        """Writes the loops that fill the tile. A run comes from `reference` if the conditions hold, and else is 0."""
        dtype = self.tile.dtype
        word = f"{dtype}::unpack(v.at, i)" if dtype in QUARTERS else "v.at[i]"
        fetch = f"{self.vector_type} v = {{}}; if ({all_of(conditions)}) v = {reference};"
        w.line(f"{self.loops} {{ {fetch} EACH(i, {self._words}) {self._register(w)} = {word}; }}")

    def store(self, w: Writer, statement: str, conditions: list[str]) -> None:
        """Writes the loops that store the tile. The statement stores `v`, and runs if the conditions hold."""
        fill = f"{self.vector_type} v; EACH(i, {self._words}) v.at[i] = {self._register(w)};"
        w.line(f"{self.loops} {{ {fill} if ({all_of(conditions)}) {statement}; }}")

    def _register(self, w: Writer) -> str:
        """Returns the register for word `i` of the run."""
        return f"{w.name(self.tile)}[{self._row}][j * {self._words} + i]"
