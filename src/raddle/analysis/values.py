"""Facts about values that several passes ask for."""

from typing import Any

from raddle.ir.core import Block, Value
from raddle.ir.ops import KINDS, VIEWS

_CHEAP = {
    "arange",
    "convert",
    *VIEWS,
    *(kind for kind, row in KINDS.items() if row.elementwise and row.unit == "vector"),
}
_LONGEST_CHEAP = 32  # ops in a chain that each user redoes


def index_tiles(block: Block) -> set[Value]:
    """Tiles that are cheap functions of coordinates and scalars, which each user can recompute."""
    depths: dict[Value, int] = {}
    for op in block.walk():
        if op.results and op.results[0].shape and op.kind in _CHEAP:
            depth = 1 + max([depths.get(arg, _LONGEST_CHEAP) for arg in op.args if arg.shape], default=0)
            if depth <= _LONGEST_CHEAP:
                depths[op.result] = depth
    return set(depths)


def literal_of(value: Value) -> Any:
    """The number in every element, if this is a literal or a view of one; or None."""
    while value.kind in VIEWS:
        value = value.source.args[0]
    return value.literal


def is_zero(value: Value) -> bool:
    return bool(literal_of(value) == 0)


def is_read(tile: Value) -> bool:
    """Whether it comes straight from the scratchpad, but for its type."""
    return tile.kind == "read" or (tile.kind == "convert" and tile.source.args[0].kind == "read")


def viewed(value: Value) -> Value:
    """The tile of which this is a transpose or a slice, or itself."""
    while value.kind in ("transpose", "slice"):
        value = value.source.args[0]
    return value
