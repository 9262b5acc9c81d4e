"""The launches of the delta rule's gradients.

Two sweeps leave each chunk's first state and the gradient of its last. Then all chunks' gradients are found side by
side, and small kernels take them back through the norms and the activations.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from raddle.api.arguments import View
from raddle.ir.types import DType, bfloat16, cdiv, float16, float32, int32, round_up
from raddle.kernels.copy import copy
from raddle.kernels.delta.arrays import Inputs
from raddle.kernels.delta.channel_gradients import channel_gradients, count_signs, list_owners, list_signs
from raddle.kernels.delta.finishing import GateGradients, finish_channels, finish_heads, pool
from raddle.kernels.delta.gradients import LEAST_BETA, SHARES, Notes, Swept, chunk_gradients
from raddle.kernels.delta.head import Form
from raddle.kernels.delta.norms import normalise
from raddle.kernels.delta.segments_backwards import chain_backwards, find_erasures, summarise_backwards
from raddle.kernels.delta.splits import split_keys
from raddle.kernels.delta.sweeps import Reads, backwards, forwards
from raddle.kernels.total import total
from raddle.ops.launching.delta import CHUNK, SHORT_CHUNK, WIDE_HEAD, Chunks, Initial
from raddle.ops.recipe import Recipe

_KEY_STEP = 16  # an item's key channels are a multiple of this
_MOST_KEYS = 128  # key channels of an item
_MOST_UNPADDED_KEYS = 96  # more take as many registers as the most do, and their narrow panels take further ones
_MOST_SMALL_KEYS, _MOST_SMALL_KDA_KEYS = 64, 32  # on a target that prefers small tiles
_GROUP_KEYS = 64  # key channels of a warp group, in KDA's main kernel
_CROWDING_VALUES = 192  # channels, with more of which a small scratchpad has room for only the fewest keys
_SOLVING_NS = 3600  # for a step of the backward sweep that solves its chunk, on an H100
_COPYING_TILE = 64  # the side of the tile that changes an array's type


class Incoming(NamedTuple):
    """The gradients of the forward pass's results, and the factor that its output had."""

    d_out: View
    d_final: View | None
    scale: float


class DeltaGradients(NamedTuple):
    """The arrays that the backward pass sets. That of an input which was not given has no elements."""

    q: View
    k: View
    v: View
    g: View
    beta: View
    state: View
    a_log: View
    dt_bias: View


def launch_delta_gradients(
    recipe: Recipe, form: Form, inputs: Inputs[View], state: View | None, incoming: Incoming, gradients: DeltaGradients
) -> None:
    """Adds the launches that set the gradients. The form's operands must be bfloat16."""
    chunks, k_low = _rounded_chunks(recipe, form, inputs)
    incoming = incoming._replace(d_out=_rounded(recipe, incoming.d_out, bfloat16))
    gates = chunks.workspace(chunks.C, chunks.keys, dtype=float16) if chunks.is_kda else None
    swept = _sweep(chunks, k_low, gates, state, incoming, gradients)

    dq = _unpooled(chunks, form, gradients.q)
    dk = _unpooled(chunks, form, gradients.k)
    if gates is None:
        notes = _find_chunks_gradients(chunks, incoming, swept, dq, dk, gradients.g)
    else:
        notes = _find_channels_gradients(chunks, gates, incoming, swept, dq, dk, gradients.g)
    if dq is not gradients.q:
        recipe.launch(pool, dq, inputs.q, gradients.q, form=form, main=False)
    if dk is not gradients.k:
        recipe.launch(pool, dk, inputs.k, gradients.k, form=form, main=False)

    _finish_gates(chunks, notes, gradients)
    if inputs.offsets is not None:
        recipe.clear_spare(inputs.offsets, gradients.q, gradients.k, gradients.v, gradients.g, gradients.beta)


def _rounded_chunks(recipe: Recipe, form: Form, inputs: Inputs[View]) -> tuple[Chunks, View | None]:
    """The chunks as the backward kernels take them, with q and k normalised and in 16 bits, and any low part of k."""
    splits = inputs.v.dtype != bfloat16
    chunks = Chunks.tuned(recipe, replace(form, least_beta=LEAST_BETA, splits=splits, normalize=False), inputs)
    if chunks.values > WIDE_HEAD or (splits and recipe.target.has_small_scratchpad):
        chunks = replace(chunks, C=SHORT_CHUNK)

    # KDA's kernels decay q and k before they round them to bfloat16, and `prepare` needs them to fit float16 anyway.
    dtype = float16 if splits and chunks.is_kda else bfloat16
    q, k_low = _rounded(recipe, inputs.q, dtype, form.normalize), None
    if splits and not chunks.is_kda:
        k, k_low = recipe.empty(inputs.k.shape, dtype), recipe.empty(inputs.k.shape, dtype)
        recipe.launch(split_keys, inputs.k, k, k_low, normalize=form.normalize)
    else:
        k = _rounded(recipe, inputs.k, dtype, form.normalize)
    return replace(chunks, inputs=inputs._replace(q=q, k=k)), k_low


def _rounded(recipe: Recipe, x: View, dtype: DType, normalize: bool = False) -> View:
    """The array in this type, and perhaps normalised. It is a copy, unless that changes nothing."""
    if x.dtype == dtype and not normalize:
        return x
    converted = recipe.empty(x.shape, dtype)
    if normalize:
        recipe.launch(normalise, x, converted)
    else:
        _copy(recipe, x, converted)
    return converted


def _copy(recipe: Recipe, source: View, target: View) -> None:
    """Adds a launch that copies an array of [batch, length, heads, dim], a head at a time."""
    by_head = [recipe.permuted(x, 0, 2, 1, 3) for x in (source, target)]
    recipe.launch(copy, *by_head, BM=_COPYING_TILE, BN=_COPYING_TILE, main=False)


def _sweep(
    chunks: Chunks,
    k_low: View | None,
    gates: View | None,
    state: View | None,
    incoming: Incoming,
    gradients: DeltaGradients,
) -> Swept[View]:
    """Adds the two sweeps, which also set the gradients of v and of the state. For KDA it fills `gates` too."""
    recipe, C = chunks.recipe, chunks.C
    q, k, v, g, beta, offsets, a_log, dt_bias = chunks.inputs
    dv = gradients.v if gradients.v.dtype == bfloat16 else recipe.empty(v.shape, bfloat16)
    solvers = chunks.workspace(C, C, may_split=True) if _keeps_solvers(chunks) else None
    u = chunks.workspace(chunks.values, C)
    states = chunks.workspace(chunks.values, chunks.keys)
    d_states = chunks.workspace(chunks.values, chunks.keys)
    prepared = chunks.prepare(solvers, gates, incoming.scale)
    segments = chunks.cut(Initial(state), prepared)

    constants = chunks.constants(is_cut=segments.table is not None)
    inputs = k, k_low, v, g, beta, offsets, a_log, dt_bias, prepared.decayed, prepared.totals, state, *segments
    recipe.launch(forwards, *inputs, solvers, states, u, **constants)

    d_state = None if state is None else gradients.state
    reads = Reads(q, k, k_low, incoming.d_out, beta, solvers), g, offsets, a_log, dt_bias, *prepared
    ends = None if segments.table is None else _find_ends(chunks, reads, segments.table, incoming)
    writes = d_states, dv, d_state
    is_usual = chunks.C == CHUNK and not (chunks.is_kda or chunks.form.splits or recipe.target.prefers_small_tiles)
    if is_usual and chunks.keys == _MOST_UNPADDED_KEYS:  # the compiler's own roles are no faster there, and spill
        constants["schedule"] = {"handed_back": 1}
    recipe.launch(backwards, *reads, incoming.d_final, segments.table, ends, *writes, incoming.scale, **constants)
    if dv is not gradients.v:
        _copy(recipe, dv, gradients.v)
    return Swept(states, d_states, u, dv)


def _keeps_solvers(chunks: Chunks) -> bool:
    """Whether the backward sweep should read the chunks' solvers. If not, it solves each chunk again.

    That is free where memory sets the sweep's pace, and it saves both sweeps some bytes. The sequences must be equally
    long, or else the last would set the pace alone.
    """
    target = chunks.recipe.target
    is_one_part = chunks.values <= chunks.BV and not (chunks.form.splits or target.prefers_small_tiles)
    has_registers = chunks.inputs.a_log is None  # the gates' activation takes those that solving would
    if chunks.is_kda or chunks.inputs.offsets is not None or not (is_one_part and has_registers) or chunks.may_be_cut():
        return True
    C, keys, values = chunks.C, chunks.keys, chunks.values
    step_bytes = (values * keys + 2 * C * values + C * keys + C * C) * bfloat16.itemsize
    items = chunks.sequences * chunks.heads
    rounds = cdiv(items, target.multiprocessors)
    return bool(items * step_bytes < rounds * _SOLVING_NS * target.machine.memory_gigabytes_per_second)


def _find_ends(chunks: Chunks, reads: tuple[Any, ...], table: View, incoming: Incoming) -> View:
    """Adds the launches that find the state's gradient at the end of each segment, and returns those gradients.

    `reads` are the first arguments of `backwards`.
    """
    recipe, form = chunks.recipe, chunks.form
    _, _, v, g, _, offsets, a_log, dt_bias = chunks.inputs
    erasures, summaries, ends = chunks.workspaces_of_cuts(table.shape[0] - chunks.sequences)
    constants, common = chunks.constants(is_cut=True), chunks.options_of_cuts()
    recipe.launch(find_erasures, v, g, offsets, a_log, dt_bias, table, erasures, form=form, follows=True)
    recipe.launch(summarise_backwards, *reads, table, erasures, summaries, incoming.scale, **constants, **common)
    recipe.launch(chain_backwards, incoming.d_final, table, erasures, summaries, ends, form=form, **common)
    return ends


def _unpooled(chunks: Chunks, form: Form, gradient: View) -> View:
    """Where `chunk_gradients` is to leave the gradient of q or k: in its own array, or in one that `pool` then reads.

    `chunk_gradients` itself sums over value heads that are neighbours, share both q and k, and have one gate each.
    """
    q_heads, k_heads, _ = form.heads
    sums_groups = q_heads == k_heads and not form.tiled and not chunks.is_kda
    shape = (*chunks.inputs.v.shape[:2], q_heads if sums_groups else chunks.heads, chunks.keys)
    if gradient.shape == shape and not form.normalize:
        return gradient
    return chunks.recipe.empty(shape, bfloat16)


def _find_chunks_gradients(
    chunks: Chunks, incoming: Incoming, swept: Swept[View], dq: View, dk: View, dg: View
) -> Notes[View]:
    """Adds the main kernel for a gate per head, and returns its notes."""
    q, k, _, g, _, offsets, a_log, dt_bias = chunks.inputs
    BK = _keys_of_an_item(chunks, _MOST_SMALL_KEYS)
    notes = _empty_notes(chunks, cdiv(chunks.keys, BK), dg)
    arguments = q, k, incoming.d_out, g, offsets, a_log, dt_bias, swept, dq, dk, notes, incoming.scale
    chunks.recipe.launch(chunk_gradients, *arguments, form=chunks.form, BK=BK, C=chunks.C)
    return notes


def _find_channels_gradients(
    chunks: Chunks, gates: View, incoming: Incoming, swept: Swept[View], dq: View, dk: View, dg: View
) -> Notes[View]:
    """Adds the main kernel for KDA, and returns its notes. `gates` are those that `prepare` has left."""
    recipe, inputs, C = chunks.recipe, chunks.inputs, chunks.C
    signs = recipe.empty((count_signs(C), C, C), float16)
    recipe.launch(list_signs, signs, C=C, follows=True)
    owners = None
    if inputs.offsets is not None:
        owners = recipe.empty(gates.shape[:1], int32)
        recipe.launch(list_owners, inputs.v, inputs.offsets, owners, C=C, follows=True)

    BK = _keys_of_an_item(chunks, _MOST_SMALL_KDA_KEYS)
    constants: dict[str, Any] = {"helper": "math"}
    if not recipe.target.prefers_small_tiles:
        # The compiler expects the channels not to fit the registers, and would cut them into pieces.
        groups = cdiv(BK, _GROUP_KEYS)
        schedule = {"roles": {"math": groups, "pairs": 1}, "pieces": 1, "transpose": False}
        BK, constants = groups * _GROUP_KEYS, {"helper": "pairs", "schedule": schedule}
    notes = _empty_notes(chunks, cdiv(chunks.keys, BK), dg)
    reads = inputs.q, inputs.k, incoming.d_out, gates, signs, inputs.offsets, owners, swept
    recipe.launch(channel_gradients, *reads, dq, dk, notes, incoming.scale, form=chunks.form, BK=BK, C=C, **constants)
    return notes


def _keys_of_an_item(chunks: Chunks, most_if_small: int) -> int:
    """The key channels of a work item of the main kernel. A target that prefers small tiles has at most so many."""
    target = chunks.recipe.target
    if target.has_small_scratchpad and chunks.values > _CROWDING_VALUES:
        return _KEY_STEP
    if target.prefers_small_tiles:
        return min(round_up(chunks.keys, _KEY_STEP), most_if_small)
    return _MOST_KEYS if chunks.keys > _MOST_UNPADDED_KEYS else round_up(chunks.keys, _KEY_STEP)


def _empty_notes(chunks: Chunks, parts: int, dg: View) -> Notes[View]:
    """Adds the notes for so many parts of the keys. With no activation, KDA's go straight to `dg`."""
    products = chunks.workspace(parts, chunks.C, dtype=float32)
    if not chunks.is_kda:
        sums = chunks.workspace(parts, SHARES, chunks.C, dtype=float32)
        return Notes(products, sums, totals=chunks.workspace(parts, 1, dtype=float32))
    is_activated = chunks.inputs.a_log is not None or chunks.form.lower_bound is not None
    return Notes(products, sums=chunks.recipe.empty(dg.shape, float32) if is_activated else dg)


def _finish_gates(chunks: Chunks, notes: Notes[View], gradients: DeltaGradients) -> None:
    """Adds the launches that set the gradients of the gates, of beta, and of the gates' parameters."""
    recipe = chunks.recipe
    _, _, v, g, beta, offsets, a_log, dt_bias = chunks.inputs
    a_log_shares = _empty_shares(chunks, notes, a_log)
    dt_bias_shares = _empty_shares(chunks, notes, dt_bias)
    d_gating = GateGradients(gradients.g, a_log_shares, dt_bias_shares)

    inputs = v, g, beta, offsets, a_log, dt_bias
    options: dict[str, Any] = {"form": chunks.form, "C": chunks.C, "main": False}
    if not chunks.is_kda:
        recipe.launch(finish_heads, *inputs, notes, gradients.beta, d_gating, **options)
    else:
        recipe.launch(finish_heads, *inputs, Notes(notes.products), gradients.beta, None, **options)
        if notes.sums is not gradients.g:
            count = notes.products.shape[0]
            recipe.launch(finish_channels, v, g, offsets, a_log, dt_bias, notes.sums, d_gating, count, **options)
    if a_log_shares is not None:
        _sum_shares(recipe, a_log_shares, gradients.a_log)
    if dt_bias_shares is not None:
        _sum_shares(recipe, dt_bias_shares, gradients.dt_bias)


def _empty_shares(chunks: Chunks, notes: Notes[View], parameter: View | None) -> View | None:
    """Adds an array for each chunk's share in the gradient of one of the gates' parameters, if that was given."""
    if parameter is None:
        return None
    count = notes.products.shape[0]
    return chunks.recipe.empty((chunks.heads, 1, count, *parameter.shape[1:]), float32)


def _sum_shares(recipe: Recipe, shares: View, gradient: View) -> None:
    """Adds the launch that sums the chunks' shares."""
    if len(shares.shape) == 4:  # one for each key channel
        recipe.launch(total, shares, gradient, BM=32, BN=shares.shape[3], main=False)
    else:
        recipe.launch(total, shares, gradient, BM=256, BN=1, main=False)
