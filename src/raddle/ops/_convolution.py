"""The op `causal_conv`, which is the short convolution that comes before a delta rule, and its backward pass."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any

from raddle.api.arguments import View
from raddle.ir.types import Shape, cdiv, float32
from raddle.kernels.convolution import convolve
from raddle.kernels.convolution_gradients import convolve_backwards, sum_shares
from raddle.kernels.slots import Slots
from raddle.ops import pools
from raddle.ops.checks import check_offsets, count_packed, expect
from raddle.ops.interfaces import CausalConv
from raddle.ops.limits import CONVOLUTION_WIDTHS
from raddle.ops.operation import operation, seen_as
from raddle.ops.recipe import Recipe

_STRETCH = 64  # tokens of a work item of the backward pass


@dataclass(frozen=True, eq=False)
class ConvolutionArguments:
    """The op's parameters. `CausalConv` explains them."""

    x: View
    weight: View
    bias: View | None = None
    state: View | None = None
    offsets: View | None = None
    slots: View | None = None
    _: KW_ONLY
    silu: bool = False
    accepted: View | None = None
    padding_slot: int | None = None
    check: bool = True
    out: View | None = None


@dataclass(frozen=True, eq=False)
class BackwardArguments:
    """Those of the forward pass's arguments that matter, and then the gradients of its output and its final state."""

    x: View
    weight: View
    bias: View | None = None
    state: View | None = None
    offsets: View | None = None
    _: KW_ONLY
    silu: bool = False
    d_out: View | None = None
    d_final: View | None = None


@seen_as(CausalConv)
@operation(ConvolutionArguments, arrays=6)
def causal_conv(recipe: Recipe, given: ConvolutionArguments) -> tuple[View, View]:
    """Launches the convolution. Returns the output and the final state."""
    x, state, offsets = given.x, given.state, given.offsets
    width = _checked_width(given)
    batch, length, channels = x.shape
    if offsets is not None and batch != 1:
        raise ValueError(f"with offsets, the sequences are packed in one batch, but x has {batch}")
    sequences = batch if offsets is None else count_packed(offsets)
    slots = pools.checked_slots(Slots(given.slots, given.accepted, padding=given.padding_slot), state, sequences)
    if given.check:
        recipe.check(functools.partial(check_offsets, "offsets", length), offsets)

    out = recipe.result(given.out, x.shape, x.dtype)
    if state is None or given.slots is None:
        expect("state", state, (sequences, width - 1, channels), dtypes=(x.dtype,))
        final = recipe.empty((sequences, width - 1, channels), x.dtype)
    else:
        _check_pool(state, x, width)
        final = state
        recipe.updated.append(state)
        if given.check:
            checking = functools.partial(_check_slots, state.shape, width, length, slots.padding)
            recipe.check(checking, given.slots, offsets, given.accepted)

    arguments = x, given.weight, given.bias, state, offsets, slots, out, final
    recipe.launch(convolve, *arguments, width=width, silu=bool(given.silu))
    return out, final


@operation(BackwardArguments, arrays=5)
def causal_conv_backward(recipe: Recipe, given: BackwardArguments) -> tuple[View, ...]:
    """Launches the backward pass. Returns the gradients of x, the weight, the bias and the state."""
    x, weight, bias, state, offsets = given.x, given.weight, given.bias, given.state, given.offsets
    dx, d_weight, d_bias, d_state = [recipe.like(each) for each in (x, weight, bias, state)]
    (batch, length, channels), width = x.shape, int(weight.shape[1])
    # As many as `count_stretches` gives in the kernel.
    stretches = batch * max(cdiv(length, _STRETCH), 1) if offsets is None else length // _STRETCH + offsets.shape[0]
    shares = recipe.empty((stretches, width + 1, channels), float32)

    reads = x, weight, bias, state, offsets, given.d_out, given.d_final
    writes = dx, None if state is None else d_state, shares
    recipe.launch(convolve_backwards, *reads, *writes, width=width, silu=bool(given.silu), BT=_STRETCH)
    recipe.launch(sum_shares, shares, d_weight, None if bias is None else d_bias, main=False)
    return dx, d_weight, d_bias, d_state


def _checked_width(given: ConvolutionArguments) -> int:
    """Returns the number of weights of each channel. It refuses inputs, weights and a bias that do not go together."""
    x, weight = given.x, given.weight
    if len(x.shape) != 3:
        raise ValueError(f"x must be [batch, length, channels], not {x.shape}")
    channels = x.shape[2]
    if len(weight.shape) != 2 or weight.shape[0] != channels or weight.shape[1] not in CONVOLUTION_WIDTHS:
        widths = f"a width from {CONVOLUTION_WIDTHS[0]} to {CONVOLUTION_WIDTHS[-1]}"
        raise ValueError(f"weight must be [{channels} channels, width], with {widths}, not {weight.shape}")
    expect("x", x, x.shape)
    expect("weight", weight, weight.shape)
    expect("bias", given.bias, (channels,))
    return int(weight.shape[1])


def _check_pool(pool: View, x: View, width: int) -> None:
    """Refuses a pool that cannot hold these inputs exactly."""
    if len(pool.shape) != 3 or pool.shape[1] < width - 1 or pool.shape[2] != x.shape[2]:
        raise ValueError(f"state must be [slots, {width - 1} rows or more, {x.shape[2]} channels], not {pool.shape}")
    expect("state", pool, pool.shape, dtypes=tuple(dict.fromkeys([x.dtype, float32])))


def _check_slots(
    pool_shape: Shape, width: int, length: int, padding: int | None, slots: Any, offsets: Any, accepted: Any
) -> None:
    """Reads a call's slots, and refuses any that are outside the pool, are used twice, or lack room for the drafts."""
    own = pools.read(slots)
    pools.check_used("slots", own, pool_shape[0], padding)
    if accepted is not None:
        lengths = pools.lengths_of(len(own), length, offsets)
        counts = pools.is_real(own, padding) & (lengths > 0)
        most = pool_shape[1] - (width - 2)
        pools.check_drafts(lengths[counts], pools.read(accepted)[counts], most, "rows in the state")
