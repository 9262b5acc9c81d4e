"""Which kernels the chunked delta rule takes, forwards and backwards, and their tiles."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raddle.api.arguments import View
from raddle.ir.types import bfloat16, cdiv, float16, float32, int32, round_up
from raddle.kernels.copy import copy
from raddle.kernels.delta.chunked import PIECES, chain, chunked, find_erasures, normalise, summarise
from raddle.kernels.delta.gradients import LEAST_BETA, Notes, chunk_gradients, finish_gates, pool
from raddle.kernels.delta.head import Form, sequences
from raddle.kernels.delta.overflow import redo, save_states
from raddle.kernels.delta.prepare import prepare
from raddle.kernels.delta.sweeps import backwards, forwards
from raddle.kernels.total import total
from raddle.machines import Machine
from raddle.ops.recipe import Recipe
from raddle.targets.registry import target_for
from raddle.targets.target import Target

_SEGMENT, _MOST_SEGMENTS = 512, 32  # tokens below which a segment does not pay for its summary
_PREPARED_SEGMENTS = 4  # up to which it is faster to split the values, once the chunks are solved
_STEPS_AT_ONCE = 5  # blocks on a multiprocessor, whose states in flight then fill the memory's bandwidth


def token_tiles(machine: Machine, keys: int, values: int) -> dict[str, Any]:  # TEMPORARY: use token_constants
    return token_constants(target_for(machine), keys, values)


def token_constants(target: Target, keys: int, values: int) -> dict[str, Any]:
    """The constants of a kernel that goes token by token."""
    if not target.holds_tiles_in_registers:
        return {"BV": cdiv(values, 4)}
    return {"BV": 32 if keys <= 128 else 16, "schedule": {"residents": _STEPS_AT_ONCE}}


class Inputs(NamedTuple):
    q: View
    k: View
    v: View
    g: View
    beta: View
    offsets: View | None
    a_log: View | None
    dt_bias: View | None


@dataclass
class Chunking:
    recipe: Recipe
    form: Form
    inputs: Inputs

    def __post_init__(self) -> None:
        (_, _, self.heads, self.values), self.keys = self.inputs.v.shape, self.inputs.k.shape[3]
        self.C, self.BV = (64, min(round_up(self.values, 64), 128)) if self.keys <= 128 else (32, 64)
        self.kda, self.sequences = len(self.inputs.g.shape) == 4, sequences(self.inputs.v, self.inputs.offsets)

    def launch(self, initial: tuple[Any, Any], outputs: tuple[Any, ...]) -> None:
        """`initial` is the state and the slots, and `outputs` the output, the final state and the scale."""
        if self.recipe.machine.works_in_scratchpad:
            self.C, self.BV = 64, self.values
        if self.form.half == float16:
            self._by_chunks_and_mend(initial, outputs)
        else:
            self._by_chunks(initial, outputs)
        if self.inputs.offsets:
            self.recipe.clear_spare(self.inputs.offsets, outputs[0])

    def _by_chunks_and_mend(self, initial: tuple[Any, Any], outputs: tuple[Any, ...]) -> None:
        """The heads whose chunks overflow float16 start again, token by token, from the inputs as they were given."""
        recipe, form, inputs, (state, slots) = self.recipe, self.form, self.inputs, initial
        if slots:
            state = recipe.empty((self.sequences, *state.shape[1:]), float32)
            recipe.launch(save_states, *initial, state, main=False)
        segments = self._by_chunks(initial, outputs)
        tiles = token_tiles(recipe.machine, self.keys, self.values)
        recipe.launch(redo, inputs, state, slots, segments, *outputs, form=form, C=self.C, **tiles, main=False)

    def _by_chunks(self, initial: tuple[Any, Any], outputs: tuple[Any, ...]) -> int:
        """Returns the number of segments into which it cuts each sequence."""
        recipe, norms = self.recipe, list[Any]([None] * 2)
        if self.form.normalize and not self.kda:
            if self.form.half == float16:  # whose range is too small to carry the norms as factors
                self._normalise()
            else:
                norms = [recipe.empty(x.shape[:3], float32) for x in self.inputs[:2]]
                for x, found in zip(self.inputs, norms):
                    recipe.launch(normalise, x, found)
        prepared = self._prepare()
        starts = self._cut(initial, norms[1], prepared)
        recipe.launch(chunked, *self.inputs, *norms, *prepared, *initial, starts, *outputs, **self._constants(starts))
        return 1 if starts is None else starts.shape[1]

    def gradients(self, state: View | None, d_out: Any, d_final: View | None, scale: float, found: list[View]) -> None:
        """Of q, k, v, g, beta, the state, a_log and dt_bias."""
        recipe, given, form = self.recipe, self.inputs, self.form
        self.form, self.C = replace(form, least_beta=LEAST_BETA), 32 if self.values > 128 else self.C
        if form.normalize:
            self._normalise()
        q, k, v, d_out = (self._converted(x) for x in (*self.inputs[:3], d_out))
        self.inputs = self.inputs._replace(q=q, k=k, v=v)
        dv = found[2] if found[2].dtype == bfloat16 else recipe.empty(v.shape, bfloat16)
        swept = self._sweep(state, d_out, d_final, scale, dv, state and found[5])
        if dv is not found[2]:
            self._copy(dv, found[2])

        heads = form.heads[0] if form.heads[0] == form.heads[1] and not (form.tiled or self.kda) else self.heads
        shape, BK = (*v.shape[:2], heads, self.keys), min(round_up(self.keys, 16), 64 if self.kda else 128)
        parts = [x if x.shape == shape and not form.normalize else recipe.empty(shape, bfloat16) for x in found[:2]]
        notes = self._notes(cdiv(self.keys, BK), found[3])
        arguments = q, k, d_out, given.g, *given[5:], *swept, dv, *parts, notes, scale
        recipe.launch(chunk_gradients, *arguments, form=self.form, BK=BK, C=self.C)
        for part, x, dx in zip(parts, given, found):
            if part is not dx:
                recipe.launch(pool, part, x, dx, form=form, main=False)
        self._finish_gates(notes, found[3], found[4], found[6:])
        if given.offsets:
            recipe.clear_spare(given.offsets, *found[:5])

    def _sweep(self, state: Any, d_out: View, d_final: Any, scale: float, dv: View, d_state: Any) -> list[View]:
        """Each chunk's first state, the gradient of its last, and its u."""
        recipe, (q, k, v, g, beta, *rest) = self.recipe, self.inputs
        solvers, u = self._workspace(self.C, self.C), self._workspace(self.values, self.C)
        states, d_states = (self._workspace(self.values, self.keys) for _ in range(2))
        decayed, _, totals = prepared = self._prepare(solvers, scale)
        starts = self._cut((state, None), None, prepared)
        remembered = decayed, totals, state, starts, solvers, states, u
        recipe.launch(forwards, k, v, g, beta, *rest, *remembered, **self._constants(starts))
        returned = d_final, d_states, dv, d_state, scale
        recipe.launch(backwards, q, k, d_out, g, *rest, *prepared, solvers, *returned, **self._constants(None))
        return [states, d_states, u]

    def _notes(self, parts: int, dg: View) -> Notes:
        products = self._workspace(parts, self.C, dtype=float32)
        if not self.kda:
            return Notes(products, *(self._workspace(parts, *size, dtype=float32) for size in [(3, self.C), (1,)]))
        activated = self.inputs.a_log or self.form.lower_bound is not None
        return Notes(products, self.recipe.empty(dg.shape, float32) if activated else dg)

    def _finish_gates(self, notes: Notes, dg: View, d_beta: View, d_parameters: list[View]) -> None:
        recipe, chunks = self.recipe, notes.products.shape[0]
        shares = [x and recipe.empty((self.heads, 1, chunks, *x.shape[1:]), float32) for x in self.inputs[6:]]
        gates = (Notes(notes.products), None) if notes.sums is dg else (notes, dg)
        recipe.launch(finish_gates, *self.inputs[2:], *gates, d_beta, *shares, form=self.form, C=self.C, main=False)
        for share, summed in zip(shares, d_parameters):
            if share:
                rows, columns = (32, self.keys) if share.shape[3:] else (256, 1)
                recipe.launch(total, share, summed, BM=rows, BN=columns, main=False)

    def _workspace(self, *shape: int, dtype: Any = None) -> View:
        """One for each chunk and head."""
        (batch, length), packed = self.inputs.v.shape[:2], self.inputs.offsets is not None
        chunks = length // self.C + self.sequences if packed else batch * cdiv(length, self.C)
        return self.recipe.empty((chunks, self.heads, *shape), self.form.half if dtype is None else dtype)

    def _copy(self, source: View, target: View) -> None:
        by_head = (self.recipe.permuted(x, 0, 2, 1, 3) for x in (source, target))
        self.recipe.launch(copy, *by_head, BM=64, BN=64, main=False)

    def _converted(self, x: View) -> View:
        if x.dtype == self.form.half:
            return x
        self._copy(x, narrow := self.recipe.empty(x.shape, self.form.half))
        return narrow

    def _normalise(self) -> None:
        q, k = (self.recipe.empty(x.shape, self.form.half) for x in self.inputs[:2])
        for x, found in zip(self.inputs, (q, k)):
            self.recipe.launch(normalise, x, found)
        self.inputs, self.form = self.inputs._replace(q=q, k=k), replace(self.form, normalize=False)

    def _prepare(self, *backward: Any) -> list[Any]:
        if not self.kda:
            return [None] * 3
        machine, C = self.recipe.machine, self.C
        prepared = [self._workspace(3, C, self.keys), self._workspace(C, C), self._workspace(self.keys, dtype=float32)]
        solving: dict[str, Any] = {"schedule": {"residents": 2}}
        if machine.works_in_scratchpad:
            solving = {"near": 1 if machine.operand_types == ("float16",) else 8}
        self.recipe.launch(prepare, *self.inputs, *prepared, *backward, form=self.form, C=C, **solving)
        return prepared

    def _spare(self) -> int:
        """Multiprocessors for each work item, if the sequences are not cut."""
        return self.recipe.machine.multiprocessors // max(1, self.sequences * self.heads * cdiv(self.values, self.BV))

    def _cut(self, initial: tuple[Any, Any], k_norms: View | None, prepared: list[Any]) -> View | None:
        """The state at the start of each segment, if there are to be several."""
        recipe, form, inputs, (batch, length) = self.recipe, self.form, self.inputs, self.inputs.v.shape[:2]
        segments = min(self._spare(), batch * length // max(1, self.sequences * _SEGMENT), _MOST_SEGMENTS)
        if segments <= (_PREPARED_SEGMENTS if self.kda else 1):
            return None
        erasures = recipe.empty((self.sequences, (segments - 1) * PIECES, self.heads), int32)
        parts = [recipe.empty((*erasures.shape, self.values + self.keys, self.keys), bfloat16) for _ in range(2)]
        starts = recipe.empty((self.sequences, segments, self.heads, self.values, self.keys), float32)
        recipe.launch(find_erasures, inputs.v, inputs.g, *inputs[5:], erasures, form=form, C=self.C)
        recipe.launch(summarise, *inputs[1:], k_norms, *prepared, erasures, *parts, **self._constants(starts))
        recipe.launch(chain, *initial, *parts, starts, form=form)
        return starts

    def _constants(self, starts: View | None) -> dict[str, Any]:
        return {"form": self.form, "BV": 64 if starts is None and self._spare() > 1 else self.BV, "C": self.C}
