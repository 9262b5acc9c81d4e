"""The op `rotate`, with which the drop-ins turn their queries, and the checks that `append_to_cache` shares."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from raddle.api.arguments import View
from raddle.ir.types import FLOATS, Data
from raddle.kernels import rotary as kernels
from raddle.ops.checks import INDEX_TYPES, count_packed, expect
from raddle.ops.operation import operation
from raddle.ops.recipe import Recipe


@dataclass(frozen=True, eq=False)
class RotateArguments:
    """The op's parameters. Positions outside the tables, and bad offsets, give wrong results but no error."""

    x: View  # [sequences, tokens, heads, dim], or with offsets [tokens, heads, dim]
    cos: View  # [positions, pairs]
    sin: View
    positions: View  # [sequences]: that of each one's first token
    offsets: View | None = None
    _: KW_ONLY
    interleaved: bool = False
    advances: bool = True  # if not, all of a sequence's tokens have the position of its first
    out: View | None = None


@operation(RotateArguments, arrays=5)
def rotate(recipe: Recipe, given: RotateArguments) -> View:
    """Launches the rotation of each head of x, and returns the result."""
    x, offsets = given.x, given.offsets
    if len(x.shape) != (3 if offsets else 4):
        raise ValueError(f"what is rotated must be [batch, length, heads, dim], or packed with offsets, not {x.shape}")
    expect("x", x, x.shape, dtypes=FLOATS)
    sequences = count_packed(offsets) if offsets else x.shape[0]
    rotary = checked_rotary(given.cos, given.sin, given.positions, sequences, x.shape[-1])
    out = recipe.result(given.out, x.shape, x.dtype)
    pairing = kernels.Pairing(given.cos.shape[1], x.shape[-1], bool(given.interleaved))
    recipe.launch(kernels.rotate, x, out, offsets, rotary, pairing=pairing, advances=bool(given.advances))
    return out


def checked_rotary(
    cos: View | None, sin: View | None, positions: View | None, count: int, dim: int
) -> kernels.Rotary[View]:
    """Returns the tables with their positions. It refuses any that do not suit so many sequences, or this head size."""
    if cos is None or sin is None:
        raise ValueError("a rotation needs both tables, cos and sin")
    if len(cos.shape) != 2 or not 1 <= cos.shape[1] <= dim // 2:
        raise ValueError(f"cos must be [positions, pairs], with 1 to {dim // 2} pairs of channels, not {cos.shape}")
    expect("cos", cos, cos.shape)
    expect("sin", sin, cos.shape)
    expect("positions", positions, (count,), dtypes=INDEX_TYPES)
    return kernels.Rotary(cos, sin, positions)


def check_positions(rows: int, first: Data, counts: Any) -> None:
    """Refuses runs of positions that leave tables of so many rows. Run n has `counts[n]`, from `first[n]` on."""
    counts = np.broadcast_to(counts, first.shape)
    wrong = np.flatnonzero((counts > 0) & ((first < 0) | (first > rows - counts)))
    if len(wrong):
        start, count = int(first[wrong[0]]), int(counts[wrong[0]])
        position = start if start < 0 else start + count - 1
        raise ValueError(f"a new key has position {position}, but the rotary tables have {rows} rows")
