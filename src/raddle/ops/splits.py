"""The axes along which each op's work can be split among ranks, and where its arrays have those axes.

Each function takes an op's arguments by name, with their whole shapes. `sharded` does the splitting. An op's new array
needs a row here, since a call with DTensors refuses any array that has none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Given = dict[str, Any]

SUMMED = "the summed axis"  # a split along it leaves each rank with a part of every sum
_SCALE_BLOCK = 128  # the side of a block of a matrix that has one scale


class Axis(NamedTuple):
    """An axis of an array that goes along one of the work's axes."""

    name: str
    group: int = 1  # each element serves so many neighbours along the work's axis, as a key head does query heads
    broadcasts: bool = False  # a size of 1 serves them all


Axes = dict[int, Axis]  # by their places in an array. Every rank needs the whole of any other axis


class Splits(NamedTuple):
    """How one call can be split."""

    sizes: dict[str, int]  # of the work's axes that can be split. An `Axis` with another name stays whole
    rule: str  # the same in words, for a refusal
    arrays: dict[str, Axes]
    results: list[Axes]  # the first is also for `out`
    functions: dict[str, tuple[str, ...]]  # the axis that each of a function's first arguments counts along, or ""
    pool: str | None = None  # an array that is updated in place, and is the second result


_BATCH, _HEADS = Axis("the batch"), Axis("the heads")
_ANY_BATCH, _ANY_HEADS = Axis(_BATCH.name, broadcasts=True), Axis(_HEADS.name, broadcasts=True)
HEADS = _HEADS.name  # the ops refuse an array with none of these


def _attention(given: Given) -> Splits:
    """Attention is split by sequences, unless they are packed, and by query heads."""
    q, k = given["q"], given["k"]
    sizes, rule = {HEADS: _size(q, -2)}, "packed sequences can be sharded only over the heads"
    if given["offsets"] is None and given["key_offsets"] is None:
        sizes[_BATCH.name] = _size(q, -4)
        rule = "it can be sharded only over the batch and the heads"
    key_heads = _grouped(HEADS, _size(q, -2), _size(k, -2))
    any_key_heads = Axis(HEADS, key_heads.group, broadcasts=True)
    queries = {-4: _BATCH, -2: _HEADS}
    keys = {-4: _BATCH, -2: key_heads}
    if given["pages"] is not None:
        keys, rule = {-2: key_heads}, f"{rule}, and a paged cache only over the heads"
    scores = {-4: _ANY_BATCH, -3: _ANY_HEADS}
    scales = {-2: _ANY_BATCH, -1: any_key_heads}
    has_lists_by_head = getattr(given["chosen"], "ndim", 0) == q.ndim
    arrays = {
        "q": queries,
        "k": keys,
        "v": keys,
        "alibi": {-2: _ANY_BATCH, -1: _ANY_HEADS},
        "sinks": {0: _HEADS},
        "bias": scores,
        "mask": scores,
        "tables": {},
        "offsets": {},
        "key_offsets": {},
        "seed": {},
        "lengths": {0: _BATCH},
        "pages": {0: _BATCH},
        "q_scale": scales,
        "k_scale": scales,
        "v_scale": scales,
        "chosen": {0: _BATCH, -2: any_key_heads} if has_lists_by_head else {0: _BATCH},
    }
    functions = {"score_mod": ("", _BATCH.name, HEADS), "mask_mod": (_BATCH.name, HEADS)}
    return Splits(sizes, rule, arrays, [queries, {-3: _BATCH, -2: _HEADS}], functions)


def _gated_delta_rule(given: Given) -> Splits:
    """The delta rule is split by value heads, and by sequences unless they are packed or share a pool."""
    v = given["v"]
    batch, heads = _size(v, 0), _size(v, 2)
    sizes, rule = _by_sequences(given, batch, HEADS, heads)
    if given["heads"] == "tiled" and any(_size(given[name], 2) not in (1, heads) for name in ("q", "k")):
        del sizes[HEADS]  # neighbouring value heads do not use neighbouring key heads
        rule = f"{rule}, but not over heads that are tiled"
    tokens, states = {0: _BATCH, 2: _HEADS}, {0: _BATCH, 1: _HEADS}
    arrays: dict[str, Axes] = {
        "v": tokens,
        "g": tokens,
        "beta": tokens,
        "state": states,
        "a_log": {0: _HEADS},
        "dt_bias": {0: _HEADS},
        "offsets": {},
        "slots": {},
        "accepted": {},
        "checkpoint_slots": {},
    }
    for name in "q", "k":
        x = given[name]
        arrays[name] = {0: _grouped(_BATCH.name, batch, _size(x, 0)), 2: _grouped(HEADS, heads, _size(x, 2))}
    results = [tokens, states, {1: _BATCH, 2: _HEADS}]
    return Splits(sizes, rule, arrays, results, {}, _pool(given))


def _causal_conv(given: Given) -> Splits:
    """The convolution is split by channels, and by sequences unless they are packed or share a pool."""
    x, channels = given["x"], Axis("the channels")
    sizes, rule = _by_sequences(given, _size(x, 0), channels.name, _size(x, 2))
    tokens = {0: _BATCH, 2: channels}
    arrays: dict[str, Axes] = {
        "x": tokens,
        "weight": {0: channels},
        "bias": {0: channels},
        "state": tokens,
        "offsets": {},
        "slots": {},
        "accepted": {},
    }
    return Splits(sizes, rule, arrays, [tokens, tokens], {}, _pool(given))


def _matmul(given: Given) -> Splits:
    """A product is split along any of its axes. An epilogue needs whole sums, so then the summed axis stays whole."""
    a, b = given["a"], given["b"]
    rows, columns, summed = Axis("the rows"), Axis("the columns"), Axis(SUMMED)
    sizes = {rows.name: _size(a, -2), columns.name: _size(b, -1)}
    if given["epilogue"] is None:
        sizes[SUMMED] = _size(a, -1)
    batch: Axes = {}
    for place in range(-max(a.ndim, b.ndim), -2):
        batch[place] = Axis(f"batch axis {place}", broadcasts=True)
        sizes[batch[place].name] = _size(b, place) if _size(a, place) == 1 else _size(a, place)

    a_scale = {**batch, -2: Axis(rows.name, broadcasts=True)}
    b_scale = {**batch, -1: Axis(columns.name, broadcasts=True)}
    if _has_block_scales(given):
        a_scale = {**batch, -2: rows, -1: Axis(SUMMED, _SCALE_BLOCK)}
        b_scale = {**batch, -2: Axis(SUMMED, _SCALE_BLOCK), -1: Axis(columns.name, _SCALE_BLOCK)}
    arrays = {
        "a": {**batch, -2: rows, -1: summed},
        "b": {**batch, -2: summed, -1: columns},
        "a_scale": a_scale,
        "b_scale": b_scale,
        "tables": {},
    }
    product = {**batch, -2: rows, -1: columns}
    functions = {"epilogue": ("", *[axis.name for axis in product.values()])}
    rule = "an epilogue needs whole sums, so the summed axis cannot be sharded"
    return Splits(sizes, rule, arrays, [product], functions)


def _has_block_scales(given: Given) -> bool:
    """Whether a product's scales are for blocks of its operands, since their shapes do not suit its result."""
    a_scale, b_scale = given["a_scale"], given["b_scale"]
    if given["a"].dtype.itemsize != 1 or not (torch.is_tensor(a_scale) and torch.is_tensor(b_scale)):
        return False
    return _size(a_scale, -1) != 1 or _size(b_scale, -2) != 1 or _size(b_scale, -1) not in (1, _size(given["b"], -1))


def _by_sequences(given: Given, batch: int, other: str, size: int) -> tuple[dict[str, int], str]:
    """Returns the sizes and the rule for an op with states, which can be split along one `other` axis in any case."""
    if given["offsets"] is None and given["slots"] is None:
        return {_BATCH.name: batch, other: size}, f"it can be sharded only over the batch and {other}"
    return {other: size}, f"with offsets or slots it can be sharded only over {other}"


def _pool(given: Given) -> str | None:
    """Returns the name of the states, if they are updated in place."""
    return None if given["slots"] is None else "state"


def _grouped(name: str, whole: int, size: int) -> Axis:
    """Returns an array's axis of this size, whose elements serve equal groups of the work's `whole` axis."""
    return Axis(name, group=max(1, whole // max(1, size)))


def _size(x: Any, place: int) -> Any:
    """Returns the size of an axis, or 1 if the tensor has no such axis."""
    return x.shape[place] if -x.ndim <= place < x.ndim else 1


# For each op: its operands, whose placements choose the split, and its function.
SPLITS: dict[str, tuple[tuple[str, ...], Callable[[Given], Splits]]] = {
    "attention": (("q", "k", "v"), _attention),
    "gated_delta_rule": (("q", "k", "v"), _gated_delta_rule),
    "causal_conv": (("x",), _causal_conv),
    "matmul": (("a", "b"), _matmul),
}
