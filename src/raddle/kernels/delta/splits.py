"""Operands of two parts, with which the backward pass keeps the digits of float16 and float32 inputs.

A gradient may be of any size, so the products are in bfloat16, which has float32's range but only 8 bits. Some
operands' errors add up from chunk to chunk, or grow where similar keys nearly cancel. If `Form.splits` is set, each of
those also has a low part, which is what its rounding left over. That takes one more product.
"""

from typing import NamedTuple

import raddle as rd
from raddle.kernels.delta.head import Form, inverse_norm


class Split(NamedTuple):
    """A tile, as the sum of its parts."""

    high: rd.Tile
    low: rd.Tile | None = None

    @property
    def T(self) -> "Split":
        """Its transpose."""
        return Split(self.high.T, None if self.low is None else self.low.T)


def split(form: Form, x: rd.Tile) -> Split:
    """The parts of a tile of fp32."""
    high = x.astype(form.half)
    return Split(high, (x - high).astype(form.half) if form.splits else None)


def times(a: Split | rd.Tile, b: Split, onto: rd.Tile | None = None) -> rd.Tile:
    """The product, which may be added `onto` a tile. That of the two low parts is too small to count."""
    high, low = a if isinstance(a, Split) else (a, None)
    product = high @ b.high if onto is None else onto + high @ b.high
    if b.low is not None:
        product += high @ b.low
    if low is not None:
        product += low @ b.high
    return product


def load_split(form: Form, workspace: rd.Array, chunk: rd.Scalar, h: rd.Scalar) -> Split:
    """Loads a head's matrix for a chunk. The low parts come after all the heads, as if they were more heads."""
    return Split(workspace[chunk, h], workspace[chunk, form.value_heads + h] if form.splits else None)


def store_split(form: Form, workspace: rd.Array, chunk: rd.Scalar, h: rd.Scalar, x: Split) -> None:
    """Stores what `load_split` loads."""
    workspace[chunk, h] = x.high
    if x.low is not None:
        workspace[chunk, form.value_heads + h] = x.low


@rd.kernel
def split_keys(k: rd.Array, high: rd.Array, low: rd.Array, *, normalize: bool, BT: int = 64) -> None:
    """Sets the two parts of the keys, which it may `normalize` first. A work item has BT tokens of one head."""
    for b, block, h in rd.parallel(k.shape[0], rd.cdiv(k.shape[1], BT), k.shape[2]):
        at = b, rd.span(block * BT, BT), h
        rows = k[at].astype(rd.float32)
        if normalize:
            rows *= inverse_norm(rows)[:, None]
        rounded = rows.astype(high.dtype)
        high[at], low[at] = rounded, rows - rounded
