"""Zeros for the spare rows of an array whose heads lie apart, as a caller's `out` may."""

import raddle as rd
from raddle.kernels.clear import first_spare


@rd.kernel
def clear_spare_heads(array: rd.Array, offsets: rd.Array, *, BM: int = 16) -> None:
    """Sets the spare rows of an array of [1, tokens, heads, dim] to 0. A work item has BM of them, in one head."""
    _, tokens, heads, _ = array.shape
    for i, h in rd.parallel(rd.cdiv(tokens, BM), heads):
        first = first_spare(offsets, tokens)
        if i * BM < tokens - first:
            array[0, rd.span(first + i * BM, BM), h, :] = 0.0
