"""The shapes and types of each custom op's results, which is all that torch.compile traces of it.

Each function takes the op's arguments as a namespace, and returns empty tensors. A schema has no optional results, so
one that was not asked for has no elements.
"""

from collections.abc import Callable
from typing import Any

import torch

from raddle.ir.types import as_dtype


def absent(beside: Any) -> Any:
    """Returns what stands for a result that there is not, on the device of this tensor."""
    return beside.new_empty(0, dtype=torch.float32)


def matmul(given: Any) -> list[Any]:
    """Returns the product."""
    a, b = given.a, given.b
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if given.out_dtype is not None:
        dtype = getattr(torch, as_dtype(given.out_dtype).name)
    elif not a.dtype.is_floating_point and given.a_scale is None and given.b_scale is None:
        dtype = torch.int32
    else:
        dtype = _result_type(a)
    return [a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=dtype)]


def attention(given: Any) -> list[Any]:
    """Returns the output and the log-sum-exp."""
    q = given.q
    *batch, length, heads, _ = q.shape
    out = q.new_empty((*batch, length, heads, given.v.shape[-1]), dtype=_result_type(q))
    lse = q.new_empty((*batch, heads, length), dtype=torch.float32) if given.return_lse else absent(q)
    return [out, lse]


def attention_term(given: Any) -> list[Any]:
    """Returns the gradient of the bias, the slopes or a table."""
    term = given.tables[given.table] if given.term == "tables" else getattr(given, given.term)
    return [term.new_empty(term.shape)]


def append_to_cache(given: Any) -> list[Any]:
    """Returns the new lengths. With slots there are none."""
    lengths = given.lengths
    return [absent(given.k) if lengths is None else lengths.new_empty(lengths.shape)]


def rotate(given: Any) -> list[Any]:
    """Returns the rotated tokens."""
    return [given.x.new_empty(given.x.shape)]


def combine(given: Any) -> list[Any]:
    """Returns the output and the log-sum-exp."""
    parts, lses = given.parts, given.lses
    dtype = parts.dtype if given.out_dtype is None else getattr(torch, as_dtype(given.out_dtype).name)
    return [parts.new_empty(parts.shape[1:], dtype=dtype), lses.new_empty(lses.shape[1:])]


def gated_delta_rule(given: Any) -> list[Any]:
    """Returns the output, the final state unless that is updated in place, and the snapshots."""
    v = given.v
    keys, values = given.k.shape[3], v.shape[3]
    sequences = v.shape[0] if given.offsets is None else given.offsets.shape[0] - 1
    matrix = (values, keys) if given.state_v_first else (keys, values)
    state_shape = (sequences, v.shape[2], *matrix)
    out = v.new_empty(v.shape)
    final = v.new_empty(state_shape, dtype=torch.float32) if given.slots is None else absent(v)
    history = v.new_empty((given.snapshots, *state_shape), dtype=torch.float32) if given.snapshots else absent(v)
    return [out, final, history]


def causal_conv(given: Any) -> list[Any]:
    """Returns the output, and the final state unless that is updated in place."""
    x = given.x
    sequences = x.shape[0] if given.offsets is None else given.offsets.shape[0] - 1
    state_shape = (sequences, given.weight.shape[1] - 1, x.shape[2])
    return [x.new_empty(x.shape), x.new_empty(state_shape) if given.slots is None else absent(x)]


def into_out(fake: Callable[[Any], list[Any]], given: Any) -> list[Any]:
    """Returns what an op's `fake` does, but for the main result, which goes into `out`."""
    _, *others = fake(given)
    return [absent(given.out), *others]


def gradients(names: tuple[str, ...], given: Any) -> list[Any]:
    """Returns the results of a backward pass: a gradient for each of the arguments of these names."""
    arguments = [getattr(given, name) for name in names]
    return [absent(arguments[0]) if x is None else x.new_empty(x.shape) for x in arguments]


def _result_type(operand: Any) -> Any:
    """Returns the operand's type, or bfloat16 for one of 8 bits."""
    return torch.bfloat16 if operand.dtype.itemsize == 1 else operand.dtype
