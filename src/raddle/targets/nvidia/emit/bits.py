"""Casts between floats and their bits.

Tiles of 16-bit floats are held as their bits, so those are only moved. Every other float is held as an fp32, and a NaN
of a narrower type loses its sign and payload on the way.
"""

from raddle.ir.core import Op
from raddle.ir.types import HALVES, DType, float8_e4m3, float8_e5m2, float32
from raddle.targets.nvidia.emit.layouts import ThreadArray
from raddle.targets.nvidia.emit.writer import Writer

_TO_BITS: dict[DType, str] = {
    float32: "(int)__float_as_uint({0})",
    **{half: f"(int)(u16){half}::pack({{0}}, 0.f)" for half in HALVES},
    float8_e4m3: "(int)float8_e4m3fn({0}).bits",
    float8_e5m2: "(int)(u8)(float16::pack({0}, 0.f) >> 8)",  # its own conversion would saturate an infinity
}
_FROM_BITS: dict[DType, str] = {
    float32: "__int_as_float({0})",
    **{half: f"{half}::unpack({{0}}, 0)" for half in HALVES},
    **{quarter: f"float16::unpack({quarter}::widen((u8)({{0}})), 0)" for quarter in (float8_e4m3, float8_e5m2)},
}


def to_bits(w: Writer, op: Op) -> None:
    """Writes the bits of floats, as integers."""
    (floats,), bits = op.args, op.result
    if floats.shape and floats.dtype in HALVES:
        word = f"{w.name(floats)}[{ThreadArray(floats).row}][c / 2]"
        w.line(f"{w.declaration(bits)}; {w.filling_words(bits, f'(u16)({word} >> c % 2 * 16)')}")
    else:
        w.define(bits, lambda *index: _TO_BITS[floats.dtype].format(w.element(floats, *index)))


def from_bits(w: Writer, op: Op) -> None:
    """Writes the floats whose bits are the lowest of some integers."""
    (bits,), floats = op.args, op.result
    if floats.shape and floats.dtype in HALVES:
        array = ThreadArray(floats)
        # The last pair of an odd number of elements holds one of them twice.
        columns = "(2 * c)", f"min(2 * c + 1, {array.columns - 1})"
        low, high = (w.element(bits, *array.outer, column) for column in columns)
        w.line(f"{w.declaration(floats)}; {w.filling_words(floats, f'__byte_perm({low}, {high}, 0x5410)')}")
    else:
        w.define(floats, lambda *index: _FROM_BITS[floats.dtype].format(w.element(bits, *index)))
