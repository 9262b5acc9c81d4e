"""Normalises the queries or the keys, ahead of the backward pass or of chunks in float16."""

import raddle as rd
from raddle.kernels.delta.head import inverse_norm


@rd.kernel
def normalise(x: rd.Array, out: rd.Array, *, BT: int = 64) -> None:
    """Sets `out` to `x`, of [batch, length, heads, keys], with each vector divided by its length.

    A work item has BT tokens of one head.
    """
    for b, block, h in rd.parallel(x.shape[0], rd.cdiv(x.shape[1], BT), x.shape[2]):
        at = b, rd.span(block * BT, BT), h
        rows = x[at].astype(rd.float32)
        out[at] = rows * inverse_norm(rows)[:, None]
