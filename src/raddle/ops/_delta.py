import functools
import itertools
import math
import numbers
from dataclasses import replace
from typing import Any

from raddle.ir.types import HALVES, as_dtype, bfloat16, cdiv, float16, float32, int32, round_up
from raddle.kernels.delta.chunked import PIECES, chain, chunked, find_erasures, normalise, summarise
from raddle.kernels.delta.head import Form
from raddle.kernels.delta.prepare import prepare
from raddle.kernels.delta.recurrent import recurrent
from raddle.ops.checks import check_offsets, checked_scale, expect
from raddle.ops.operation import operation
from raddle.ops.recipe import Recipe
from raddle.runtime.arguments import View

_HEAD_SIZES = range(16, 257)
_SHORT = 16  # tokens a sequence, up to which chunks do not pay
_SEGMENT, _MOST_SEGMENTS = 512, 32  # tokens below which a segment does not pay for its summary
_PREPARED_SEGMENTS = 4  # up to which it is faster to split the values, once the chunks are solved
_STEPS_AT_ONCE = 5  # blocks on a multiprocessor, whose states in flight then fill the memory's bandwidth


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
    beta_sigmoid: int = 0,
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
    if slots is not None and state is not None and state.overlaps_itself:
        raise ValueError("a state that is updated in place cannot overlap itself, as an expanded array does")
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

    machine, sharers = recipe.machine, (batch // max(1, q.shape[0]), batch // max(1, k.shape[0]))
    half = v.dtype if v.dtype.name in machine.operand_types else as_dtype(machine.operand_types[-1])
    flags = heads == "tiled", bool(state_v_first), bool(normalize_qk), int(beta_sigmoid)
    form = Form((q.shape[2], k.shape[2], value_heads), values, sharers, half, *flags, lower_bound)
    results = recipe.empty(v.shape, v.dtype), state if state and slots else recipe.empty(state_shape, float32)
    inputs, scale = (q, k, v, g, beta, offsets, a_log, dt_bias), checked_scale(scale, keys)
    long = batch * length > _SHORT * sequences > 0 and not snapshots
    if long and (v.dtype in HALVES or machine.works_in_scratchpad):
        _in_chunks(recipe, form, sequences, inputs, (state, slots), (*results, scale))
        if recipe.fits("the chunked delta rule does not fit, so it goes token by token"):
            return results
    history = [recipe.empty((snapshots, *state_shape), float32)] if snapshots else []
    tiles = {"BV": 32 if keys <= 128 else 16, "schedule": {"residents": _STEPS_AT_ONCE}}
    tiles = {"BV": cdiv(values, 4)} if machine.works_in_scratchpad else tiles
    recipe.launch(recurrent, *inputs, state, slots, *history or [None], *results, scale, form=form, **tiles)
    return (*results, *history)


def _in_chunks(recipe: Recipe, form: Form, sequences: int, inputs: Any, initial: Any, outputs: Any) -> None:
    q, k, v, g, _, offsets = inputs[:6]
    (batch, length, heads, values), keys, machine = v.shape, k.shape[3], recipe.machine
    C, BV = (64, min(round_up(values, 64), 128)) if keys <= 128 else (32, 64)
    solving: dict[str, Any] = {"schedule": {"residents": 2}}
    if machine.works_in_scratchpad:
        C, BV, solving = 64, values, {"near": 1 if machine.operand_types == ("float16",) else 8}
    norms, prepared = list[Any]([None] * 2), list[Any]([None] * 3)
    if g.shape[3:]:
        each = (batch * cdiv(length, C) if offsets is None else length // C + sequences, heads)
        prepared = [recipe.empty((*each, *shape), form.half) for shape in [(3, C, keys), (C, C)]]
        prepared.append(recipe.empty((*each, keys), float32))
        recipe.launch(prepare, *inputs, *prepared, form=form, C=C, **solving)
    elif form.normalize:
        whole = form.half == float16  # whose range is too small to carry the norms as factors
        norms = [recipe.empty(x.shape, float16) if whole else recipe.empty(x.shape[:3], float32) for x in (q, k)]
        for x, found in zip((q, k), norms):
            recipe.launch(normalise, x, found)
        if whole:
            inputs, norms, form = (*norms, *inputs[2:]), [None] * 2, replace(form, normalize=False)
    spare = machine.multiprocessors // max(1, sequences * heads * cdiv(values, BV))
    segments, starts = min(spare, batch * length // (sequences * _SEGMENT), _MOST_SEGMENTS), None
    if segments > (_PREPARED_SEGMENTS if g.shape[3:] else 1):
        erasures = recipe.empty((sequences, (segments - 1) * PIECES, heads), int32)
        parts = [recipe.empty((*erasures.shape, values + keys, keys), bfloat16) for _ in range(2)]
        starts = recipe.empty((sequences, segments, heads, values, keys), float32)
        recipe.launch(find_erasures, v, g, *inputs[5:], erasures, form=form, C=C)
        recipe.launch(summarise, *inputs[1:], norms[1], *prepared, erasures, *parts, form=form, BV=BV, C=C)
        recipe.launch(chain, *initial, *parts, starts, form=form)
    elif spare > 1:
        BV = 64
    recipe.launch(chunked, *inputs, *norms, *prepared, *initial, starts, *outputs, form=form, BV=BV, C=C)
