"""Normalises the queries or the keys, ahead of the kernels that read them many times."""

import raddle as rd
from raddle.kernels.delta.head import inverse_norm


@rd.kernel
def normalise(x: rd.Array, out: rd.Array, *, BT: int = 64) -> None:
    """Sets `out` to `x`, of [batch, length, heads, keys], with each vector divided by its length.

    If `out` has no axis for the keys, it takes just the inverse norms. A work item has BT tokens of one head.
    """
    for b, block, h in rd.parallel(x.shape[0], rd.cdiv(x.shape[1], BT), x.shape[2]):
        at = b, rd.span(block * BT, BT), h
        rows = x[at].astype(rd.float32)
        if out.ndim == 3:
            out[at] = inverse_norm(rows)
        else:
            out[at] = rows * inverse_norm(rows)[:, None]
