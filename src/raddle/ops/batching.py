"""All the samples of a `torch.vmap` in one call of a custom op, as a larger batch.

Each function takes the op, its arguments, and the names of the tensors whose first axis has the samples. It returns
None if the samples need a call each: when a function would see other batch indices, or an array has no batch axis.
"""

from typing import Any

import torch

from raddle.ops.limits import MATMUL_AXES

Results = tuple[Any, ...]
# The arrays of attention, the delta rule and their gradients whose first axis can only be the batch.
_BY_SEQUENCE = {"q", "k", "v", "g", "beta", "state", "lengths", "out", "lse", "d_out", "d_lse", "d_final"}
# With these, a function sees the batch's indices, or a result has the batch on another axis than its first.
_ONE_BY_ONE = ("score_mod", "mask_mod", "tables", "snapshots")


def matmuls(op: Any, given: dict[str, Any], mapped: set[str]) -> Results | None:
    """Runs a matmul in which the samples are one more batch axis, in front."""
    ranks = {name: x.ndim - 1 if name in mapped else x.ndim for name, x in _tensors(given).items()}  # of one sample
    if ranks.keys() != {"a", "b"} or given["epilogue"] or given["tables"]:
        return None
    highest = max(ranks.values())
    if min(ranks.values()) < 2 or highest >= MATMUL_AXES:
        return None
    aligned = {}
    for name in mapped:  # axes of size 1 keep the samples in front of the other operand's batches
        new_axes = [None] * (highest - ranks[name])
        aligned[name] = given[name][:, *new_axes]
    return (op(*(given | aligned).values()),)


def sequences(op: Any, given: dict[str, Any], mapped: set[str]) -> Results | None:
    """Runs an op on a batch in which the sequences of each sample follow those of the sample before."""
    tensors = _tensors(given)
    if not tensors.keys() <= _BY_SEQUENCE or any(given.get(name) for name in _ONE_BY_ONE):
        return None
    count = tensors[min(mapped)].shape[0]
    tensors = {name: x if name in mapped else x.expand(count, *x.shape) for name, x in tensors.items()}
    if any(x.ndim < 2 for x in tensors.values()):
        return None
    batch_sizes = {x.shape[1] for x in tensors.values()}
    if len(batch_sizes) > 1:
        return None
    joined = {name: x.flatten(0, 1) for name, x in tensors.items()}
    results = op(*(given | joined).values())
    return tuple(x.unflatten(0, (count, x.shape[0] // count)) for x in results)


def _tensors(given: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the arguments that are tensors."""
    return {name: x for name, x in given.items() if torch.is_tensor(x)}
