"""The launches of the delta rule's forward pass."""

from dataclasses import replace
from typing import Any, NamedTuple

from raddle.api.arguments import View
from raddle.ir.types import cdiv, float16, float32
from raddle.kernels.delta.arrays import Inputs
from raddle.kernels.delta.chunked import chunked
from raddle.kernels.delta.head import Form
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


def _launch(chunks: Chunks, initial: Initial, outputs: Outputs) -> View | None:
    """Adds the main kernel, after those that it needs. Returns the table of the segments, if there is one."""
    # The range of float16 is too small for the products of vectors of any length. KDA's are normalised in `prepare`.
    if chunks.form.normalize and chunks.form.half == float16 and not chunks.is_kda:
        chunks = chunks.normalised()
    prepared = chunks.prepare()
    offsets = chunks.inputs.offsets
    segments = chunks.cut(initial, prepared, None if offsets is None else outputs.out)
    constants = chunks.constants(is_cut=segments.table is not None)
    target = chunks.recipe.target
    is_crowded = chunks.form.normalize or (segments.table is not None and target.has_small_scratchpad)
    if is_crowded and not chunks.is_kda and target.holds_tiles_in_registers:
        # The compiler may expect the written order to fit beside the norms or the cuts, but ptxas then spills.
        constants["schedule"] = {"tighten": True}
    arguments = *chunks.inputs, *prepared, *initial, *segments, *outputs
    chunks.recipe.launch(chunked, *arguments, **constants, follows=segments.table is not None)
    if offsets is not None and segments.table is None:
        chunks.recipe.clear_spare(offsets, outputs.out)
    return segments.table


def _launch_and_mend(chunks: Chunks, initial: Initial, outputs: Outputs) -> None:
    """Adds the launches for float16, whose products may overflow.

    The heads in which they do start again, token by token, from the inputs and the state as they were given.
    """
    recipe, (state, slots) = chunks.recipe, initial
    if state is not None and slots.own is not None:  # the main kernel overwrites a pool
        saved = recipe.empty((chunks.sequences, *state.shape[1:]), float32)
        recipe.launch(save_states, state, slots, saved, main=False)
        state = saved
    table = _launch(chunks, initial, outputs)
    constants = {"form": chunks.form, **token_constants(recipe.target, chunks.keys, chunks.values)}
    recipe.launch(redo, chunks.inputs, state, slots, table, *outputs, **constants, main=False)
