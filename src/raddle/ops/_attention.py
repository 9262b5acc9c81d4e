"""The op `attention` and its backward pass. This checks their arguments, and `launching` chooses the kernels."""

import functools
import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from raddle.api.arguments import View
from raddle.ir.types import HALVES, MAX_SIZE, QUARTERS, bfloat16, boolean, float32, int64
from raddle.kernels.attention.item import Batch
from raddle.kernels.attention.scores import Mods, Terms
from raddle.ops._cache import check_cache, check_reading
from raddle.ops.checks import (
    INDEX_TYPES,
    check_offsets,
    checked_rate,
    checked_scale,
    count_packed,
    expect,
    expect_functions,
    expect_operands,
    factor,
)
from raddle.ops.interfaces import Attention
from raddle.ops.launching.attention import AttentionCall
from raddle.ops.launching.attention_backward import AttentionGradients, AttentionResults, launch_attention_gradients
from raddle.ops.launching.attention_dropout import drawn
from raddle.ops.launching.attention_forward import launch_attention
from raddle.ops.launching.attention_learned import launch_bias_gradient, launch_slopes_gradient, launch_table_gradient
from raddle.ops.limits import ATTENTION_HEAD_SIZES, ATTENTION_TRAINED_SIZE
from raddle.ops.operation import operation, seen_as
from raddle.ops.recipe import Recipe, addressable
from raddle.targets.target import Target

_WIDEST_WINDOW = 1 << 30  # keys on one side. A wider one is cut to this, so that it fits the kernel's 32 bits
_LARGEST_BLOCK = 1 << 16  # keys
_LEAST_CAP, _LARGEST_CAP = 1e-3, 1e7


@dataclass(frozen=True, eq=False)
class AttentionArguments:
    """The parameters that both passes have. `Attention` explains them."""

    q: View
    k: View
    v: View
    causal: bool = False
    scale: float | None = None
    _: KW_ONLY
    return_lse: bool = False
    window: tuple[int | None, int | None] = (None, None)
    softcap: float | None = None
    alibi: View | None = None
    sinks: View | None = None
    bias: View | None = None
    mask: View | None = None
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    tables: tuple[View, ...] = ()
    offsets: View | None = None
    key_offsets: View | None = None
    lengths: View | None = None
    pages: View | None = None
    q_scale: View | float | None = None
    k_scale: View | float | None = None
    v_scale: View | float | None = None
    check: bool = True
    deterministic: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class ForwardArguments(AttentionArguments):
    """The op's parameters."""

    out: View | None = None
    chosen: View | None = None
    chosen_block: int = 1
    batch_invariant: bool = False
    dropout: float = 0.0
    seed: View | None = None
    any_order: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class BackwardArguments(AttentionArguments):
    """The forward pass's arguments, and then its results, each with its gradient."""

    out: View | None = None
    d_out: View | None = None
    lse: View | None = None
    d_lse: View | None = None
    dropout: float = 0.0
    seed: View | None = None
    any_order: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class TermArguments(BackwardArguments):
    """The same, and which of the arrays that change the scores is to have its gradient found."""

    term: str = "bias"  # or "alibi" or "tables"
    table: int = 0  # its place among the tables


@seen_as(Attention)
@operation(ForwardArguments, arrays=3, may_share=(1, 2))
def attention(recipe: Recipe, given: ForwardArguments) -> View | tuple[View, View]:
    """Launches attention. Returns the output, with the log-sum-exp if that is asked for."""
    if (given.chosen or given.batch_invariant) and not recipe.target.scatters:
        raise NotImplementedError(f"attention takes chosen and batch_invariant on GPUs, not on {recipe.machine.name}")
    call = _checked(recipe, given)
    if call.terms.dropout and (given.chosen or given.batch_invariant):
        raise NotImplementedError("attention has no dropout with chosen or batch_invariant")
    call.is_invariant = bool(given.batch_invariant)
    call.is_latent = call.k is given.k and call.v is given.v and _are_latent(recipe, given.k, given.v)
    call.chosen, call.chosen_block = _checked_chosen(recipe, given)
    *batch, queries, heads, _ = given.q.shape  # packed queries have no batch axis
    out_dtype = bfloat16 if given.q.dtype in QUARTERS else given.q.dtype
    out = recipe.result(given.out, (*batch, queries, heads, given.v.shape[-1]), out_dtype)
    lse = recipe.empty((*batch, heads, queries), float32) if given.return_lse else None
    launch_attention(call, out, lse)
    return out if lse is None else (out, lse)


@operation(BackwardArguments, arrays=3)
def attention_backward(recipe: Recipe, given: BackwardArguments) -> tuple[View, ...]:
    """Launches the backward pass. Returns the gradients of q, k, v and the sinks."""
    gradients = AttentionGradients(*[recipe.like(x) for x in (given.q, given.k, given.v, given.sinks)])
    launch_attention_gradients(
        *_checked_backward(recipe, given), gradients, bool(given.deterministic), bool(given.any_order)
    )
    return tuple(gradients)


@operation(TermArguments, arrays=3)
def attention_term_backward(recipe: Recipe, given: TermArguments) -> View:
    """Launches a backward pass for the bias, the slopes or one of the tables. Returns its gradient."""
    if given.term == "tables" and given.deterministic:
        raise NotImplementedError(
            "the gradient of a table is summed in any order, so attention has none with deterministic=True or in "
            "torch's deterministic mode; detach the table, or gather from it in torch and pass the result as bias"
        )
    call, results = _checked_backward(recipe, given)
    if given.term == "tables":
        gradient = recipe.like(given.tables[given.table])
        launch_table_gradient(call, results, given.table, gradient)
    elif given.term == "alibi":
        gradient = recipe.like(given.alibi)
        launch_slopes_gradient(call, results, gradient)
    else:
        gradient = recipe.like(given.bias)
        launch_bias_gradient(call, results, gradient)
    return gradient


def _checked_backward(recipe: Recipe, given: BackwardArguments) -> tuple[AttentionCall, AttentionResults]:
    """Refuses a call that has no gradients, and returns the arguments and results in the form that the kernels take."""
    has_scales = any(scale is not None for scale in (given.q_scale, given.k_scale, given.v_scale))
    if given.lengths or given.pages or given.k.dtype not in HALVES or has_scales:
        raise NotImplementedError("attention has no gradients with a cache, fp8 or their scales")
    if (size := max(given.k.shape[-1], given.v.shape[-1])) > ATTENTION_TRAINED_SIZE:
        raise NotImplementedError(f"attention has gradients for heads of up to {ATTENTION_TRAINED_SIZE}, not {size}")
    d_out = given.d_out and _with_aligned_heads(recipe, given.d_out)
    return _checked(recipe, given), AttentionResults(given.out, d_out, given.lse, given.d_lse)


def _checked(recipe: Recipe, given: ForwardArguments | BackwardArguments) -> AttentionCall:
    """Checks the arguments, and returns them in the form that the kernels take."""
    q, k, v = given.q, given.k, given.v
    _check_options(given)
    _check_types(recipe.target, q, k, v)
    causal = bool(given.causal)
    left, right = _checked_window(given.window, causal)
    batch = Batch(given.offsets, given.key_offsets, given.lengths, given.pages, left, right)
    _check_shapes(given)
    sequences = _count_sequences(given)
    keys = _most_keys(given, sequences)
    if (given.offsets or given.key_offsets) and (given.bias or given.mask):
        raise ValueError("packed sequences take no bias or mask array; use score_mod or mask_mod, with tables")
    if given.check:
        recipe.check(functools.partial(check_offsets, "offsets", q.shape[0]), given.offsets)
        recipe.check(functools.partial(check_offsets, "key_offsets", k.shape[0]), given.key_offsets)
        recipe.check(functools.partial(check_reading, k, q.shape[-3], left), given.lengths, given.pages, given.offsets)

    terms = _terms(recipe, given, sequences, keys)
    scale = checked_scale(given.scale, q.shape[-1])
    mods = Mods(given.score_mod, given.mask_mod)
    q = _with_aligned_heads(recipe, q)
    if not given.lengths:  # a call may read little of a cache, so that is never copied
        k, v = _with_aligned_heads(recipe, k), _with_aligned_heads(recipe, v)
    call = AttentionCall(recipe, q, k, v, scale, causal, batch, terms, mods, sequences, keys)
    if rate := checked_rate("dropout", given.dropout):
        call.terms = terms._replace(dropout=drawn(call, rate, _checked_seed(recipe, given)))
    return call


def _checked_seed(recipe: Recipe, given: ForwardArguments | BackwardArguments) -> View:
    """Returns the seed of a call that has dropout, as an array of one element. For tensors, `library` has drawn it."""
    if not recipe.target.scatters:
        raise NotImplementedError(f"attention takes dropout on GPUs, not on {recipe.machine.name}")
    seed = expect("seed", given.seed, (), (1,), dtypes=(int64,))
    if seed is not None:
        return seed if seed.shape else recipe.with_axis(seed, 0)
    if given.q.library is None:  # specs can only be planned
        return recipe.empty((1,), int64)
    raise ValueError(
        "dropout needs a seed here, as an array of one int64; only a call of rd.ops.attention on tensors draws its own"
    )


def _are_latent(recipe: Recipe, k: View, v: View) -> bool:
    """Whether the values are the first channels of the keys, so that one load serves both."""
    return v.shape[-1] < k.shape[-1] and v.strides == k.strides and recipe.start_together(k, v)


def _checked_chosen(recipe: Recipe, given: ForwardArguments) -> tuple[View | None, int]:
    """Returns the lists of chosen keys, with one for each key head, and the keys that each entry stands for."""
    chosen, block = given.chosen, given.chosen_block
    if isinstance(block, bool) or not _is_count(block) or not 1 <= block <= _LARGEST_BLOCK:
        raise ValueError(f"chosen_block must be a number of keys from 1 to {_LARGEST_BLOCK:,}, not {block!r}")
    if chosen is None:
        if block != 1:
            raise ValueError("chosen_block is for lists of chosen keys, and there are none")
        return None, 1
    tokens, key_heads = given.q.shape[:-2], given.k.shape[-2]
    if chosen.shape[:-1] not in (tokens, (*tokens, 1), (*tokens, key_heads)):
        raise ValueError(
            f"chosen must have a list for each query, and so be {[*tokens, 'entries']} or "
            f"{[*tokens, key_heads, 'entries']}, not {list(chosen.shape)}"
        )
    entries = chosen.shape[-1]
    if entries * block > MAX_SIZE:
        raise ValueError(f"a list can stand for {MAX_SIZE:,} keys, not {entries * block:,}")
    if len(chosen.shape) == len(tokens) + 1:
        chosen = recipe.with_axis(chosen, len(tokens))
    return recipe.broadcast("chosen", chosen, (*tokens, key_heads, entries), INDEX_TYPES), int(block)


def _with_aligned_heads(recipe: Recipe, x: View) -> View:
    """Returns x, or a copy in which each head starts on a boundary, if an odd head size keeps them from that."""
    if x.shape[-1] in ATTENTION_HEAD_SIZES:
        return x
    heads_first = (0, 2, 1, 3) if len(x.shape) == 4 else (1, 0, 2)
    return recipe.permuted(addressable(recipe, recipe.permuted(x, *heads_first)), *heads_first)


def _check_options(given: AttentionArguments) -> None:
    """Refuses a `causal`, a `softcap` or functions that are not of their kinds."""
    causal, softcap = given.causal, given.softcap
    if not isinstance(causal, numbers.Integral | np.bool_) or causal not in (0, 1):
        raise TypeError(f"causal must be True or False, not this {type(causal).__name__}")
    is_cap = isinstance(softcap, numbers.Real) and _LEAST_CAP <= float(softcap) <= _LARGEST_CAP
    if softcap is not None and not is_cap:
        raise ValueError(f"softcap must be None or a number from 1e-3 to 1e7, not {softcap!r}")
    indices = ["b", "h", "i", "j"]
    expect_functions(given.tables, score_mod=(given.score_mod, ["s", *indices]), mask_mod=(given.mask_mod, indices))


def _check_types(target: Target, q: View, k: View, v: View) -> None:
    """Refuses types that the target cannot multiply."""
    if not target.multiplies_fp8:
        expect_operands(target, q=q, k=k, v=v)
        return
    is_fp8 = k.dtype == v.dtype and k.dtype in QUARTERS and q.dtype in (*HALVES, k.dtype)
    if not is_fp8:
        expect_operands(target, ", or k and v float8_e4m3fn or float8_e5m2, which q may be too", q=q, k=k, v=v)


def _checked_window(window: Any, causal: bool) -> tuple[int | None, int | None]:
    """Returns how many keys a query sees before its own, and after. `causal` makes the second limit needless."""
    is_pair = isinstance(window, tuple) and len(window) == 2
    if not is_pair or not all(side is None or _is_count(side) for side in window):
        raise ValueError(f"window must be a tuple (left, right), each None or a count of keys, not {window!r}")
    left, right = (None if side is None else min(int(side), _WIDEST_WINDOW) for side in window)
    return left, None if causal else right


def _is_count(x: Any) -> bool:
    """Whether it is a whole number that is not negative."""
    return isinstance(x, numbers.Integral) and int(x) >= 0


def _check_shapes(given: AttentionArguments) -> None:
    """Refuses queries, keys and values whose shapes do not go together."""
    q, k, v = given.q.shape, given.k.shape, given.v.shape

    def refusal(rule: str) -> ValueError:
        return ValueError(f"{rule}, but q is {q}, k is {k} and v is {v}")

    query_axes = 3 if given.offsets else 4
    key_axes = 3 if given.key_offsets else 4
    if (len(q), len(k), len(v)) != (query_axes, key_axes, key_axes):
        raise refusal("q, k and v must be [batch, length, heads, dim], with no batch if they have offsets")
    if k[:-1] != v[:-1] or k[-1] != q[-1]:
        raise refusal("k and v must have one shape but for the head size, which q and k share")
    heads, key_heads = q[-2], k[-2]
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"the {heads} query heads must be a multiple of the {key_heads} key heads")
    largest = ATTENTION_HEAD_SIZES[-1]
    for size in k[-1], v[-1]:
        if not 1 <= size <= largest:
            raise ValueError(f"a head size must be from 1 to {largest}, not {size}")


def _count_sequences(given: AttentionArguments) -> int:
    """Returns the number of sequences, and refuses offsets that are not for so many."""
    sequences = count_packed(given.offsets) if given.offsets else given.q.shape[0]
    expect("key_offsets", given.key_offsets, (sequences + 1,), dtypes=INDEX_TYPES)
    return sequences


def _most_keys(given: AttentionArguments, sequences: int) -> int:
    """Returns how many keys a sequence can have, and refuses lengths and pages that do not suit the keys."""
    if not given.key_offsets:
        return check_cache(given.k, sequences, given.lengths, given.pages)
    if given.lengths or given.pages:
        raise ValueError("packed keys take no lengths or pages")
    return given.k.shape[0]


def _terms(recipe: Recipe, given: AttentionArguments, sequences: int, keys: int) -> Terms[View]:
    """Returns the numbers and arrays that change the scores and values, each broadcast to its whole shape."""
    queries, heads, _ = given.q.shape[-3:]
    scores = sequences, heads, queries, keys
    by_key_head = sequences, given.k.shape[-2]
    return Terms(
        cap=None if given.softcap is None else float(given.softcap),
        slopes=recipe.broadcast("alibi", given.alibi, (sequences, heads)),
        sinks=expect("sinks", given.sinks, (heads,)),
        bias=recipe.broadcast("bias", given.bias, scores),
        mask=recipe.broadcast("mask", given.mask, scores, (boolean,)),
        q_scale=factor(recipe, "q_scale", given.q_scale, by_key_head),
        k_scale=factor(recipe, "k_scale", given.k_scale, by_key_head),
        v_scale=factor(recipe, "v_scale", given.v_scale, by_key_head),
        tables=given.tables,
    )
