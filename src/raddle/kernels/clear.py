"""Zeros for the spare rows of a packed batch: those after its last sequence."""

import raddle as rd
from raddle.kernels.indices import narrowed


def first_spare(offsets: rd.Array, tokens: rd.Scalar) -> rd.Scalar:
    """The first row that no sequence has. It is from 0 to `tokens`, whatever the offsets hold."""
    return rd.minimum(rd.maximum(narrowed(offsets[offsets.shape[0] - 1]), 0), tokens)


@rd.kernel
def clear_spare(arrays: tuple[rd.Array, ...], offsets: rd.Array, *, BM: int = 16, BN: int = 256) -> None:
    """Sets the spare rows of these arrays to 0. Each is [tokens, channels], with the same tokens.

    Work item i has the i-th tile of spare rows. There are enough items for all the rows to be spare.
    """
    tokens = arrays[0].shape[0]
    for i in rd.parallel(rd.cdiv(tokens, BM)):
        first = first_spare(offsets, tokens)
        if i * BM < tokens - first:
            for array in arrays:
                for channel in range(0, array.shape[1], BN):
                    array[rd.span(first + i * BM, BM), rd.span(channel, BN)] = 0.0
