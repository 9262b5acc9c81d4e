"""The op `gated_delta_rule` and its backward pass.

This checks their arguments, and decides between going token by token and going by chunks. `launching` does the second.
"""

import functools
import math
import numbers
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, cast

import numpy as np

from raddle.api.arguments import View
from raddle.ir.types import HALVES, MAX_SIZE, DType, Shape, bfloat16, float32
from raddle.kernels.delta.arrays import Inputs
from raddle.kernels.delta.head import Form
from raddle.kernels.delta.recurrent import recurrent
from raddle.kernels.slots import Slots
from raddle.ops import pools
from raddle.ops.checks import INDEX_TYPES, check_offsets, checked_scale, expect
from raddle.ops.interfaces import GatedDeltaRule
from raddle.ops.launching.delta import CHUNK, Initial
from raddle.ops.launching.delta_backward import DeltaGradients, Incoming, launch_delta_gradients
from raddle.ops.launching.delta_forward import Outputs, launch_by_chunks, token_constants
from raddle.ops.limits import DELTA_HEAD_SIZES
from raddle.ops.operation import operation, seen_as
from raddle.ops.recipe import Recipe
from raddle.targets.target import Target

_SHORT = 16  # tokens a sequence, up to which chunks do not pay
_MOST_HIDDEN = 512  # tokens that one sequence may have beyond its first, in a packed batch that goes token by token


@dataclass(frozen=True, eq=False)
class DeltaArguments:
    """The parameters that both passes have. `GatedDeltaRule` explains them."""

    q: View
    k: View
    v: View
    g: View
    beta: View
    state: View | None = None
    offsets: View | None = None
    a_log: View | None = None
    dt_bias: View | None = None
    slots: View | None = None
    _: KW_ONLY
    scale: float | None = None
    heads: str = "grouped"
    state_v_first: bool = False
    normalize_qk: bool = False
    beta_sigmoid: int | bool = 0
    lower_bound: float | None = None
    snapshots: int = 0
    check: bool = True

    @property
    def inputs(self) -> Inputs[View]:
        """The arrays that every kernel may read, which are all but the state and the slots."""
        return Inputs(self.q, self.k, self.v, self.g, self.beta, self.offsets, self.a_log, self.dt_bias)

    @property
    def keys(self) -> int:
        """The head size of q and k."""
        return self.k.shape[3]

    @property
    def values(self) -> int:
        """The head size of v."""
        return self.v.shape[3]

    @property
    def sequences(self) -> int:
        """The number of sequences."""
        return self.v.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    @property
    def state_shape(self) -> Shape:
        """The shape of an array with a state for each sequence and value head."""
        matrix = (self.values, self.keys) if self.state_v_first else (self.keys, self.values)
        return (self.sequences, self.v.shape[2], *matrix)


@dataclass(frozen=True, eq=False, kw_only=True)
class ForwardArguments(DeltaArguments):
    """The op's parameters."""

    accepted: View | None = None
    checkpoint_slots: View | None = None
    checkpoint_every: int = CHUNK
    padding_slot: int | None = None
    round_state: bool = False
    out: View | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class BackwardArguments(DeltaArguments):
    """The forward pass's arguments, and then the gradients of its output and of its final state."""

    d_out: View | None = None
    d_final: View | None = None


@seen_as(GatedDeltaRule)
@operation(ForwardArguments, arrays=10)
def gated_delta_rule(recipe: Recipe, given: ForwardArguments) -> tuple[View, ...]:
    """Launches the delta rule. Returns the output, the final state, and the snapshots if there are to be any."""
    _check_heads(given)
    _check_arrays(given)
    _check_options(given)
    state, slots = given.state, _checked_slots(given)
    if given.check:
        recipe.check(functools.partial(check_offsets, "offsets", given.v.shape[1]), given.offsets)
        sizes = state.shape[0] if state else 0, given.v.shape[1], given.checkpoint_every, slots.padding
        recipe.check(
            functools.partial(_check_slots, *sizes), slots.own, given.offsets, slots.accepted, slots.checkpoints
        )

    form = _form(given, _operand_type(recipe.target, given.v.dtype))
    if _has_drafts(given):  # their states are checkpoints, with one after every token
        form, slots = replace(form, checkpoint_every=1), slots._replace(checkpoints=slots.own)
    elif slots.checkpoints:
        form = replace(form, checkpoint_every=int(given.checkpoint_every))
    out = recipe.result(given.out, given.v.shape, given.v.dtype)
    if state and slots.own:
        final = state
        recipe.updated.append(state)
    else:
        final = recipe.empty(given.state_shape, float32)
    scale = checked_scale(given.scale, given.keys)

    if _goes_by_chunks(recipe.target, given):
        launch_by_chunks(recipe, form, given.inputs, Initial(state, slots), Outputs(out, final, scale))
        if recipe.fits("the chunked delta rule does not fit, so it goes token by token"):
            return out, final

    history = recipe.empty((given.snapshots, *given.state_shape), float32) if given.snapshots else None
    constants = token_constants(recipe.target, given.keys, given.values)
    recipe.launch(recurrent, *given.inputs, state, slots, history, out, final, scale, form=form, **constants)
    if given.offsets and given.sequences == 0:  # that kernel has no work items then
        recipe.clear_spare(given.offsets, out)
    return (out, final) if history is None else (out, final, history)


@operation(BackwardArguments, arrays=10)
def gated_delta_rule_backward(recipe: Recipe, given: BackwardArguments) -> tuple[View, ...]:
    """Launches the backward pass. Returns the gradients of q, k, v, g, beta, the state, a_log and dt_bias."""
    differentiable = given.q, given.k, given.v, given.g, given.beta, given.state, given.a_log, given.dt_bias
    gradients = DeltaGradients(*[recipe.like(x) for x in differentiable])
    form = _form(given, bfloat16)
    d_out = cast(View, given.d_out)  # autograd always gives it
    incoming = Incoming(d_out, given.d_final, checked_scale(given.scale, given.keys))
    launch_delta_gradients(recipe, form, given.inputs, given.state, incoming, gradients)
    return tuple(gradients)


def _goes_by_chunks(target: Target, given: DeltaArguments) -> bool:
    """Whether the chunked kernels can give what is asked for, and are the faster."""
    batch, length = given.v.shape[:2]
    if given.sequences == 0 or given.snapshots or _has_drafts(given):
        return False
    is_long = batch * length > _SHORT * given.sequences
    may_hide_a_long_one = given.offsets is not None and length - given.sequences > _MOST_HIDDEN
    return (is_long or may_hide_a_long_one) and (given.v.dtype in HALVES or target.prefers_products)


def _has_drafts(given: DeltaArguments) -> bool:
    """Whether each token has a slot of its own."""
    return given.slots is not None and len(given.slots.shape) == 2


def _operand_type(target: Target, dtype: DType) -> DType:
    """Returns the type in which the target multiplies inputs of this type."""
    return dtype if dtype in target.wide_operand_types else target.wide_operand_types[-1]


def _form(given: DeltaArguments, operand_type: DType) -> Form:
    """Returns what the kernels are compiled for."""
    q, k, v = given.q.shape, given.k.shape, given.v.shape
    return Form(
        heads=(q[2], k[2], v[2]),
        values=given.values,
        sharers=(v[0] // max(1, q[0]), v[0] // max(1, k[0])),
        half=operand_type,
        tiled=given.heads == "tiled",
        v_first=bool(given.state_v_first),
        normalize=bool(given.normalize_qk),
        beta_sigmoid=int(given.beta_sigmoid),
        lower_bound=given.lower_bound,
    )


def _check_heads(given: DeltaArguments) -> None:
    """Refuses queries, keys and values whose shapes or types do not go together."""
    q, k, v = given.q, given.k, given.v
    if any(len(x.shape) != 4 for x in (q, k, v)):
        raise ValueError(f"q, k and v must be [batch, length, heads, dim], not {q.shape}, {k.shape} and {v.shape}")
    batch, length, value_heads, _ = v.shape
    for name, x in ("q", q), ("k", k):
        own_batch, _, heads, _ = x.shape
        divides_batch = own_batch > 0 and batch % own_batch == 0
        expect(name, x, (own_batch if divides_batch else batch, length, heads, given.keys))
        if heads == 0 or value_heads % heads:
            raise ValueError(f"the {value_heads} value heads must be a multiple of the {heads} heads of {name}")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one type, not {q.dtype}, {k.dtype} and {v.dtype}")
    sizes = DELTA_HEAD_SIZES
    if given.keys not in sizes or given.values not in sizes:
        raise ValueError(f"head sizes must be from {sizes[0]} to {sizes[-1]}, not {given.keys} and {given.values}")


def _check_arrays(given: DeltaArguments) -> None:
    """Refuses other arrays that do not go with the queries, keys and values."""
    batch, _, value_heads = by_head = given.v.shape[:3]
    offsets = given.offsets
    if offsets is not None:
        is_list = len(offsets.shape) == 1 and offsets.shape[0] > 0 and offsets.dtype in INDEX_TYPES
        if not is_list or batch != 1:
            raise ValueError(
                "offsets must be an int32 or int64 array of one more than the sequences, which are packed in one batch"
            )
    expect("g", given.g, by_head, (*by_head, given.keys))
    expect("beta", given.beta, by_head)
    expect("a_log", given.a_log, (value_heads,))
    expect("dt_bias", given.dt_bias, given.g.shape[2:])
    if given.dt_bias is not None and given.a_log is None and given.lower_bound is None:
        raise ValueError("dt_bias is part of the gate's activation, so it needs a_log or lower_bound too")


def _checked_slots(given: ForwardArguments) -> Slots[View]:
    """Returns the slots. It refuses a state that is not one for each sequence, or with slots a pool of any number."""
    state, every = given.state, given.checkpoint_every
    slots = Slots(given.slots, given.accepted, given.checkpoint_slots, given.padding_slot)
    slots = pools.checked_slots(slots, state, given.sequences, with_drafts=True)
    if not isinstance(every, numbers.Integral) or not 0 < every <= MAX_SIZE or every % CHUNK:
        raise ValueError(f"checkpoint_every must be a positive multiple of {CHUNK}, not {every!r}")
    if state is None or slots.own is None:
        expect("state", state, given.state_shape)
        return slots

    expect("state", state, (*state.shape[:1], *given.state_shape[1:]))
    if state.dtype != float32 and not given.round_state:
        raise TypeError(
            f"a state that is updated in place must be float32, since {state.dtype} rounds slow decay away; "
            "round_state=True allows that"
        )
    if slots.accepted and not _has_drafts(given):
        raise ValueError("accepted chooses among the slots of draft tokens, so slots must be [sequences, drafts]")
    if slots.checkpoints and _has_drafts(given):
        raise ValueError("slots for draft tokens already take every state, so there can be no checkpoint_slots")
    return slots


def _check_options(given: DeltaArguments) -> None:
    """Refuses options that are out of their ranges."""
    bound = given.lower_bound
    if bound is not None and not (isinstance(bound, numbers.Real) and -math.inf < bound <= 0):
        raise ValueError(f"lower_bound must be a finite number of at most 0, not {bound!r}")
    if not isinstance(given.beta_sigmoid, numbers.Integral) or given.beta_sigmoid not in (0, 1, 2):
        raise ValueError(f"beta_sigmoid must be 0, 1 or 2, not {given.beta_sigmoid!r}")
    if given.heads not in ("grouped", "tiled"):
        raise ValueError(f"heads must be 'grouped' or 'tiled', not {given.heads!r}")
    if not isinstance(given.snapshots, numbers.Integral) or given.snapshots < 0:
        raise ValueError(f"snapshots must be a count, not {given.snapshots!r}")


def _check_slots(
    pool_size: int, length: int, every: int, padding: int | None,
    slots: Any, offsets: Any, accepted: Any, checkpoints: Any,
) -> None:  # fmt: skip
    """Reads a call's slots, and refuses one that is outside the pool or is used twice. It ignores those not used."""
    own = pools.read(slots)
    lengths = pools.lengths_of(len(own), length, offsets)
    if own.ndim == 2:
        counts = np.ones_like(lengths) if accepted is None else pools.read(accepted)
        is_live = pools.is_real(own, padding).any(axis=1) & (lengths > 0)
        own, lengths, counts = own[is_live], lengths[is_live], counts[is_live]
        pools.check_drafts(lengths, counts, own.shape[1], "slots")
        columns = np.arange(own.shape[1])
        own = own[(columns < lengths[:, None]) | (columns == counts[:, None] - 1)]
    pools.check_used("slots", own, pool_size, padding)
    if checkpoints is not None:
        table = pools.read(checkpoints)
        due = table[np.arange(table.shape[1]) < lengths[:, None] // every]
        pools.check_used("checkpoint_slots, with slots,", np.concatenate([own, due]), pool_size, padding)
