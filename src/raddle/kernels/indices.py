"""Offsets, lengths, pages and slots, which a caller may give as int32 or as int64. The kernels count in int32."""

import raddle as rd
from raddle.ir.types import MAX_SIZE


def narrowed(entry: rd.Scalar, most: rd.Scalar = MAX_SIZE) -> rd.Scalar:
    """An element of such an array, as an int32. An int64 is first clamped, so that it cannot wrap into a valid index.

    By default it is clamped to the longest that an axis can be, which is outside every array.
    """
    if entry.dtype == rd.int32:
        return entry
    return rd.minimum(rd.maximum(entry, -most), most).astype(rd.int32)
