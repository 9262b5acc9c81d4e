"""All the samples of a `torch.vmap` in one call of a custom op, as a larger batch.

Each function takes the op, its arguments, and the names of the tensors whose first axis has the samples. It returns
None if the samples need a call each: when a function would see other batch indices, or an array has no batch axis.
"""

from typing import Any

import torch

from raddle.ops._matmul import MOST_AXES

Results = tuple[Any, ...]
# The arrays of attention, the delta rule and their gradients whose first axis can only be the batch.
_BY_SEQUENCE = {"q", "k", "v", "g", "beta", "state", "lengths", "out", "lse", "d_out", "d_lse", "d_final"}


def _tensors(given: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in given.items() if torch.is_tensor(x)}


def matmuls(op: Any, given: dict[str, Any], mapped: set[str]) -> Results | None:
    """The samples become one more batch axis, in front."""
    ranks = {name: x.ndim - 1 if name in mapped else x.ndim for name, x in _tensors(given).items()}
    most = max(ranks.values())
    if (
        ranks.keys() != {"a", "b"}
        or given["epilogue"]
        or given["tables"]
        or min(ranks.values()) < 2
        or most >= MOST_AXES
    ):
        return None
    aligned = {name: given[name][:, *[None] * (most - ranks[name])] for name in mapped}
    return (op(*(given | aligned).values()),)


def sequences(op: Any, given: dict[str, Any], mapped: set[str]) -> Results | None:
    """The sequences of each sample follow those of the sample before."""
    tensors = _tensors(given)
    if not tensors.keys() <= _BY_SEQUENCE or any(map(given.get, ("score_mod", "mask_mod", "tables", "snapshots"))):
        return None
    count = tensors[min(mapped)].shape[0]
    tensors = {name: x if name in mapped else x.expand(count, *x.shape) for name, x in tensors.items()}
    if any(x.ndim < 2 for x in tensors.values()) or len({x.shape[1] for x in tensors.values()}) > 1:
        return None
    results = op(*(given | {name: x.flatten(0, 1) for name, x in tensors.items()}).values())
    return tuple(x.unflatten(0, (count, x.shape[0] // count)) for x in results)
