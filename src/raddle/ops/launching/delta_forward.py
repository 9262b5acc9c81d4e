"""The launches of the delta rule's forward pass."""

from dataclasses import replace
from typing import Any, NamedTuple

from raddle.api.arguments import View
from raddle.ir.types import cdiv, float16, float32
from raddle.kernels.delta.arrays import Inputs
from raddle.kernels.delta.chunked import chunked
from raddle.kernels.delta.head import Form
from raddle.kernels.delta.norms import normalise
from raddle.kernels.delta.overflow import redo, save_states
from raddle.ops.launching.delta import CHUNK, WIDE_HEAD, Chunks, Initial
from raddle.ops.recipe import Recipe
from raddle.targets.target import Target

_SCRATCHPAD_PARTS = 4  # into which a head's values are split, token by token, where the scratchpad holds the state


class Outputs(NamedTuple):
    """The arrays that the forward pass sets, and the factor of the first."""

    out: View
    final: View
    scale: float


def token_constants(target: Target, keys: int, values: int) -> dict[str, Any]:
    """The constants of a kernel that goes token by token, for these head sizes."""
    if not target.holds_tiles_in_registers:
        return {"BV": cdiv(values, _SCRATCHPAD_PARTS)}
    return {"BV": 16 if keys > WIDE_HEAD else 32}


def launch_by_chunks(recipe: Recipe, form: Form, inputs: Inputs[View], initial: Initial, outputs: Outputs) -> None:
    """Adds the launches that set the outputs, a chunk at a time."""
    chunks = Chunks.tuned(recipe, form, inputs)
    if not recipe.target.holds_tiles_in_registers:  # no registers limit the state, so a head stays whole
        chunks = replace(chunks, C=CHUNK, BV=chunks.values)
    if form.half == float16:
        _launch_and_mend(chunks, initial, outputs)
    else:
        _launch(chunks, initial, outputs)
    if inputs.offsets is not None:
        recipe.clear_spare(inputs.offsets, outputs.out)


def _launch(chunks: Chunks, initial: Initial, outputs: Outputs) -> int:
    """Adds the main kernel, after those that it needs. Returns the number of segments in each sequence."""
    q_norms = k_norms = None
    if chunks.form.normalize and not chunks.is_kda:  # KDA's chunks are normalised as they are prepared
        if chunks.form.half == float16:  # whose range is too small to carry the norms as factors
            chunks = chunks.normalised()
        else:
            q_norms = _inverse_norms(chunks.recipe, chunks.inputs.q)
            k_norms = _inverse_norms(chunks.recipe, chunks.inputs.k)
    prepared = chunks.prepare()
    starts = chunks.cut(initial, k_norms, prepared)
    arguments = *chunks.inputs, q_norms, k_norms, *prepared, *initial, starts, *outputs
    chunks.recipe.launch(chunked, *arguments, **chunks.constants(starts))
    return 1 if starts is None else starts.shape[1]


def _inverse_norms(recipe: Recipe, x: View) -> View:
    """Adds the launch that finds the inverse norm of each query or key, and returns those."""
    norms = recipe.empty(x.shape[:3], float32)
    recipe.launch(normalise, x, norms)
    return norms


def _launch_and_mend(chunks: Chunks, initial: Initial, outputs: Outputs) -> None:
    """Adds the launches for float16, whose products may overflow.

    The heads in which they do start again, token by token, from the inputs and the state as they were given.
    """
    recipe, (state, slots) = chunks.recipe, initial
    if state is not None and slots is not None:  # the main kernel overwrites a pool
        saved = recipe.empty((chunks.sequences, *state.shape[1:]), float32)
        recipe.launch(save_states, state, slots, saved, main=False)
        state = saved
    segments = _launch(chunks, initial, outputs)
    constants = {"form": chunks.form, "C": chunks.C, **token_constants(recipe.target, chunks.keys, chunks.values)}
    recipe.launch(redo, chunks.inputs, state, slots, segments, *outputs, **constants, main=False)
