import numbers

import numpy as np

from raddle.ir.types import float32
from raddle.kernels.attention import attention as kernel
from raddle.ops.operation import Recipe, check_operands, checked_scale, operation, square_tile
from raddle.runtime.arguments import View

_TILES = {64: (192, 128), 128: (128, 128), 256: (128, 64)}  # queries and keys, by head size


@operation(arrays=3)
def attention(
    recipe: Recipe,
    q: View,
    k: View,
    v: View,
    causal: bool = False,
    scale: float | None = None,
    *,
    return_lse: bool = False,
) -> View | tuple[View, View]:
    """softmax(scale * q k') v for arrays of [batch, length, heads, dim], in bfloat16 or float16.

    Query head h uses key head h // (heads / key heads). `causal` aligns the last query with the last key, and a query
    that sees no key gives 0. `scale` defaults to dim ** -0.5. With `return_lse` the result is a pair, whose second is
    each query's log-sum-exp in fp32, as [batch, heads, length].
    """
    check_operands(recipe.machine, q=q, k=k, v=v)
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if {len(x.shape) for x in (q, k, v)} != {4}:
        raise ValueError(f"q, k and v must be [batch, length, heads, dim], but {shapes}")
    batch, length, heads, dim = q.shape
    if k.shape != v.shape or (k.shape[0], k.shape[3]) != (batch, dim):
        raise ValueError(f"k and v must have one shape, with the batch and the head size of q, but {shapes}")
    if k.shape[2] == 0 or heads % k.shape[2]:
        raise ValueError(f"the {heads} query heads must be a multiple of the {k.shape[2]} key heads")
    if dim not in _TILES:
        raise ValueError(f"the head size must be one of {', '.join(map(str, _TILES))}, not {dim}")
    scale = checked_scale(scale, dim)
    if not isinstance(causal, numbers.Integral | np.bool_) or causal not in (0, 1):
        raise TypeError(f"causal must be True or False, not this {type(causal).__name__}")
    out = recipe.empty(q.shape, q.dtype)
    lse = recipe.empty((batch, heads, length), float32) if return_lse else None
    rows, keys = [square_tile(recipe.machine) * 64 // dim] * 2 if recipe.machine.works_in_scratchpad else _TILES[dim]
    constants = {"causal": bool(causal), "positive": scale > 1e-30, "BM": rows, "BN": keys}
    recipe.launch(kernel, q, k, v, out, lse, scale, **constants)
    return out if lse is None else (out, lse)
