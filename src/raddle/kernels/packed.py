"""Where a token of a packed batch belongs."""

import raddle as rd
from raddle.kernels.indices import narrowed


def place_of(offsets: rd.Array, token: rd.Scalar) -> tuple[rd.Scalar, rd.Scalar]:
    """The sequence that has this token, and the token's number within it. Spare rows count as one more sequence.

    It is the last sequence that starts no later, and is found a bit at a time.
    """
    count = offsets.shape[0]
    highest_bit = int(rd.log2(count) + 0.01)  # the margin allows for a logarithm that is a little low
    b = rd.zeros((), rd.int32)
    for bit in range(highest_bit, -1, -1):
        later = b + (1 << bit)
        b = rd.where((later < count) & (narrowed(offsets[later]) <= token), later, b)
    return b, token - narrowed(offsets[b])
