import functools
import numbers
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from raddle.api.arguments import View
from raddle.ir.types import HALVES, bfloat16, boolean, float8_e4m3, float32, int32
from raddle.kernels.attention.item import Batch
from raddle.kernels.attention.scores import Mods, Terms
from raddle.ops._attending import Attending
from raddle.ops._cache import check_cache, check_reading
from raddle.ops.checks import check_offsets, check_operands, checked_scale, expect, expect_functions, factor
from raddle.ops.operation import backward_of, operation
from raddle.ops.recipe import Recipe

_HEAD_SIZES = range(8, 257, 8)
_FAR = 1 << 30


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
    window: tuple[int | None, int | None] = (None, None),
    softcap: float | None = None,
    alibi: View | None = None,
    sinks: View | None = None,
    bias: View | None = None,
    mask: View | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    tables: tuple[View, ...] = (),
    offsets: View | None = None,
    key_offsets: View | None = None,
    lengths: View | None = None,
    pages: View | None = None,
    q_scale: View | float | None = None,
    k_scale: View | float | None = None,
    v_scale: View | float | None = None,
    check: bool = True,
    deterministic: bool = False,
) -> View | tuple[View, View]:
    """softmax(scale * q k') v for arrays of [batch, length, heads, dim]. docs/attention.md explains the options.

    Query head h uses key head h // (heads / key heads). `causal` aligns the last query with the last key, and a query
    that sees no key gives 0. `scale` defaults to dim ** -0.5. With `return_lse` the result is a pair, whose second is
    each query's log-sum-exp in fp32, as [batch, heads, length].
    """
    attending = _checked(recipe, SimpleNamespace(**locals()))
    out = recipe.empty((*q.shape[:-1], v.shape[-1]), bfloat16 if q.dtype == float8_e4m3 else q.dtype)
    lse = recipe.empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), float32) if return_lse else None
    attending.launch(out, lse)
    return out if lse is None else (out, lse)


@backward_of(attention)
def attention_backward(
    recipe: Recipe, x: Any, *, out: View | None = None, d_out: View | None = None, lse: View | None = None,
    d_lse: View | None = None,
) -> tuple[View, ...]:  # fmt: skip
    """The gradients of q, k, v and the sinks."""
    if x.lengths or x.pages or x.k.dtype not in HALVES or (x.q_scale, x.k_scale, x.v_scale) != (None,) * 3:
        raise NotImplementedError("attention has no gradients with a cache, fp8 or their scales")
    found = [recipe.like(each) for each in (x.q, x.k, x.v, x.sinks)]
    _checked(recipe, x).gradients((out, d_out, lse, d_lse), found, bool(x.deterministic))
    return tuple(found)


def _checked(recipe: Recipe, x: Any) -> Attending:
    """From the op's arguments."""
    q, k, v = x.q, x.k, x.v
    if not isinstance(x.causal, numbers.Integral | np.bool_) or x.causal not in (0, 1):
        raise TypeError(f"causal must be True or False, not this {type(x.causal).__name__}")
    if x.softcap is not None and not (isinstance(x.softcap, numbers.Real) and 1e-3 <= float(x.softcap) <= 1e7):
        raise ValueError(f"softcap must be None or a number from 1e-3 to 1e7, not {x.softcap!r}")
    expect_functions(x.tables, score_mod=(x.score_mod, [*"sbhij"]), mask_mod=(x.mask_mod, [*"bhij"]))
    _check_types(recipe, q, k, v)
    batch = Batch(x.offsets, x.key_offsets, x.lengths, x.pages, *_checked_window(x.window, bool(x.causal)))
    sequences, keys = _check_shapes(q, k, v, batch)
    if (x.offsets or x.key_offsets) and (x.bias or x.mask):
        raise ValueError("packed sequences take no bias or mask array; use score_mod or mask_mod, with tables")
    if x.check:
        recipe.check(functools.partial(check_offsets, "offsets", q.shape[0]), x.offsets)
        recipe.check(functools.partial(check_offsets, "key_offsets", k.shape[0]), x.key_offsets)
        recipe.check(functools.partial(check_reading, k, q.shape[-3], batch.left), x.lengths, x.pages, x.offsets)

    (*_, queries, heads, dim), each = q.shape, (sequences, k.shape[-2])
    scores = sequences, heads, queries, keys
    terms = Terms(
        None if x.softcap is None else float(x.softcap),
        recipe.broadcast("alibi", x.alibi, scores[:2]),
        expect("sinks", x.sinks, (heads,)),
        recipe.broadcast("bias", x.bias, scores),
        recipe.broadcast("mask", x.mask, scores, (boolean,)),
        **{name: factor(recipe, name, getattr(x, name), each) for name in ("q_scale", "k_scale", "v_scale")},
        tables=x.tables,
    )
    scale, mods = checked_scale(x.scale, dim), Mods(x.score_mod, x.mask_mod)
    return Attending(recipe, q, k, v, scale, bool(x.causal), batch, terms, mods, sequences, keys)


def _check_types(recipe: Recipe, q: View, k: View, v: View) -> None:
    if not (recipe.machine.multiplies_fp8 and k.dtype == v.dtype == float8_e4m3 and q.dtype in (*HALVES, k.dtype)):
        check_operands(recipe.machine, ", or k and v float8_e4m3fn" * recipe.machine.multiplies_fp8, q=q, k=k, v=v)


def _checked_window(window: Any, causal: bool) -> tuple[int | None, int | None]:
    pair = isinstance(window, tuple) and len(window) == 2
    if not pair or not all(x is None or (isinstance(x, numbers.Integral) and int(x) >= 0) for x in window):
        raise ValueError(f"window must be a tuple (left, right), each None or a count of keys, not {window!r}")
    left, right = (None if x is None else min(int(x), _FAR) for x in window)
    return left, None if causal else right


def _check_shapes(q: View, k: View, v: View, batch: Batch) -> tuple[int, int]:
    """The number of sequences, and of the keys that one can have."""
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if [len(x.shape) for x in (q, k, v)] != [3 if x else 4 for x in (batch.offsets, *[batch.key_offsets] * 2)]:
        raise ValueError(
            f"q, k and v must be [batch, length, heads, dim], with no batch if they have offsets, but {shapes}"
        )
    if k.shape[:-1] != v.shape[:-1] or k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k and v must have one shape but for the head size, which q and k share, but {shapes}")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"the {q.shape[-2]} query heads must be a multiple of the {k.shape[-2]} key heads")
    for size in (size for size in (k.shape[-1], v.shape[-1]) if size not in _HEAD_SIZES):
        raise ValueError(f"a head size must be a multiple of 8 up to {_HEAD_SIZES[-1]}, not {size}")
    if batch.offsets and (len(batch.offsets.shape) != 1 or 0 in batch.offsets.shape):
        raise ValueError(f"offsets must have one axis, of one more than the sequences, not shape {batch.offsets.shape}")
    sequences = batch.offsets.shape[0] - 1 if batch.offsets else q.shape[0]
    for name, offsets in ("offsets", batch.offsets), ("key_offsets", batch.key_offsets):
        expect(name, offsets, (sequences + 1,), dtypes=(int32,))
    if batch.key_offsets and (batch.lengths or batch.pages):
        raise ValueError("packed keys take no lengths or pages")
    return sequences, k.shape[0] if batch.key_offsets else check_cache(k, sequences, batch.lengths, batch.pages)
