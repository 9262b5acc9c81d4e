import functools
import itertools
import math
import numbers
from typing import Any

from raddle.api.arguments import View
from raddle.ir.types import HALVES, DType, as_dtype, bfloat16, float32, int32
from raddle.kernels.delta.head import Form
from raddle.kernels.delta.recurrent import recurrent
from raddle.ops._chunking import Chunking, Inputs, token_tiles
from raddle.ops.checks import check_offsets, checked_scale, expect
from raddle.ops.operation import backward_of, operation
from raddle.ops.recipe import Recipe

_HEAD_SIZES = range(16, 257)
_SHORT = 16  # tokens a sequence, up to which chunks do not pay


def _check_slots(count: int, slots: Any) -> None:
    used = sorted(slot for slot in slots.tolist() if slot >= 0)
    if used and used[-1] >= count:
        raise ValueError(f"slots has {used[-1]}, but the state has only {count}")
    if twice := [a for a, b in itertools.pairwise(used) if a == b]:
        raise ValueError(f"slots has {twice[0]} twice, and two sequences cannot update one state")


@operation(arrays=10)
def gated_delta_rule(
    recipe: Recipe,
    q: View,
    k: View,
    v: View,
    g: View,
    beta: View,
    state: View | None = None,
    offsets: View | None = None,
    a_log: View | None = None,
    dt_bias: View | None = None,
    slots: View | None = None,
    *,
    scale: float | None = None,
    heads: str = "grouped",
    state_v_first: bool = False,
    normalize_qk: bool = False,
    beta_sigmoid: int | bool = 0,
    lower_bound: float | None = None,
    snapshots: int = 0,
    check: bool = True,
) -> tuple[View, ...]:
    """Gated DeltaNet, or KDA if g has a gate for each key channel. Returns the output and the final state, in fp32.

    For each token: S = exp(g) S; u = beta (v - S' k); S = S + k u'; out = scale S' q. docs/ops.md explains the options.
    """
    if {len(x.shape) for x in (q, k, v)} != {4}:
        raise ValueError(f"q, k and v must be [batch, length, heads, dim], not {q.shape}, {k.shape} and {v.shape}")
    (batch, length, value_heads, values), keys = v.shape, k.shape[3]
    for name, x in ("q", q), ("k", k):
        shared = x.shape[0] > 0 and batch % x.shape[0] == 0
        expect(name, x, (x.shape[0] if shared else batch, length, x.shape[2], keys))
        if x.shape[2] == 0 or value_heads % x.shape[2]:
            raise ValueError(f"the {value_heads} value heads must be a multiple of the {x.shape[2]} heads of {name}")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one type, not {q.dtype}, {k.dtype} and {v.dtype}")
    if keys not in _HEAD_SIZES or values not in _HEAD_SIZES:
        raise ValueError(f"head sizes must be from {_HEAD_SIZES[0]} to {_HEAD_SIZES[-1]}, not {keys} and {values}")
    if offsets is not None and (len(offsets.shape) != 1 or offsets.dtype != int32 or batch != 1 or 0 in offsets.shape):
        raise ValueError("offsets must be an int32 array of one more than the sequences, which are packed in one batch")
    sequences = batch if offsets is None else offsets.shape[0] - 1
    state_shape = (sequences, value_heads, *(keys, values)[:: -1 if state_v_first else 1])
    expect("g", g, v.shape[:3], (*v.shape[:3], keys))
    expect("beta", beta, v.shape[:3])
    if slots is not None and (state is None or slots.shape != (sequences,) or slots.dtype != int32):
        raise ValueError(f"slots must be an int32 array with an index into the state for each of {sequences} sequences")
    expect("state", state, state_shape if slots is None or state is None else (*state.shape[:1], *state_shape[1:]))
    if slots is not None and state is not None and state.dtype != float32:
        raise TypeError(f"a state that is updated in place must be float32, since {state.dtype} rounds slow decay away")
    expect("a_log", a_log, (value_heads,))
    expect("dt_bias", dt_bias, g.shape[2:])
    if dt_bias is not None and a_log is None and lower_bound is None:
        raise ValueError("dt_bias is part of the gate's activation, so it needs a_log or lower_bound too")
    if lower_bound is not None and not (isinstance(lower_bound, numbers.Real) and -math.inf < lower_bound <= 0):
        raise ValueError(f"lower_bound must be a finite number of at most 0, not {lower_bound!r}")
    if not isinstance(beta_sigmoid, numbers.Integral) or beta_sigmoid not in (0, 1, 2):
        raise ValueError(f"beta_sigmoid must be 0, 1 or 2, not {beta_sigmoid!r}")
    if heads not in ("grouped", "tiled"):
        raise ValueError(f"heads must be 'grouped' or 'tiled', not {heads!r}")
    if not isinstance(snapshots, numbers.Integral) or snapshots < 0:
        raise ValueError(f"snapshots must be a count, not {snapshots!r}")
    if check:
        recipe.check(functools.partial(check_offsets, "offsets", length), offsets)
        recipe.check(functools.partial(_check_slots, state.shape[0] if state else 0), slots)

    machine, recipe.updated = recipe.machine, [state] if state and slots else []
    half = v.dtype if v.dtype.name in machine.operand_types else as_dtype(machine.operand_types[-1])
    form = _form(q, k, v, half, heads, state_v_first, normalize_qk, beta_sigmoid, lower_bound)
    results = recipe.empty(v.shape, v.dtype), state if state and slots else recipe.empty(state_shape, float32)
    inputs, scale = Inputs(q, k, v, g, beta, offsets, a_log, dt_bias), checked_scale(scale, keys)
    long = batch * length > _SHORT * sequences > 0 and not snapshots
    if long and (v.dtype in HALVES or machine.works_in_scratchpad):
        Chunking(recipe, form, inputs).launch((state, slots), (*results, scale))
        if recipe.fits("the chunked delta rule does not fit, so it goes token by token"):
            return results
    history = [recipe.empty((snapshots, *state_shape), float32)] if snapshots else []
    tiles = token_tiles(machine, keys, values)
    recipe.launch(recurrent, *inputs, state, slots, *history or [None], *results, scale, form=form, **tiles)
    if offsets and sequences == 0:  # that kernel has no work items then
        recipe.clear_spare(offsets, results[0])
    return (*results, *history)


@backward_of(gated_delta_rule)
def gated_delta_rule_backward(
    recipe: Recipe, x: Any, *, d_out: View | None = None, d_final: View | None = None
) -> tuple[View, ...]:
    """The gradients of q, k, v, g, beta, the state, a_log and dt_bias."""
    flags = x.heads, x.state_v_first, x.normalize_qk, x.beta_sigmoid, x.lower_bound
    found = [recipe.like(each) for each in (x.q, x.k, x.v, x.g, x.beta, x.state, x.a_log, x.dt_bias)]
    inputs = Inputs(x.q, x.k, x.v, x.g, x.beta, x.offsets, x.a_log, x.dt_bias)
    chunking = Chunking(recipe, _form(x.q, x.k, x.v, bfloat16, *flags), inputs)
    chunking.gradients(x.state, d_out, d_final, checked_scale(x.scale, x.k.shape[3]), found)
    return tuple(found)


def _form(
    q: View, k: View, v: View, half: DType, heads: str, v_first: bool, normalize: bool, beta_sigmoid: int, bound: Any
) -> Form:
    sharers = v.shape[0] // max(1, q.shape[0]), v.shape[0] // max(1, k.shape[0])
    flags = heads == "tiled", bool(v_first), bool(normalize), int(beta_sigmoid)
    return Form((q.shape[2], k.shape[2], v.shape[2]), v.shape[3], sharers, half, *flags, bound)
