"""What the launches of the chunked delta rule and of its gradients share. kernels/delta explains the kernels."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raddle.api.arguments import View
from raddle.ir.types import DType, bfloat16, cdiv, float16, float32, int32, round_up
from raddle.kernels.delta.arrays import Inputs, Prepared
from raddle.kernels.delta.cuts import COLUMNS, LEAST_SEGMENT, plan_cuts
from raddle.kernels.delta.gate_sums import MOST_NEAR
from raddle.kernels.delta.head import Form
from raddle.kernels.delta.norms import normalise
from raddle.kernels.delta.prepare import prepare
from raddle.kernels.delta.segments import PIECES, chain, summarise
from raddle.kernels.slots import Slots
from raddle.ops.recipe import Recipe

CHUNK, SHORT_CHUNK = 64, 32  # tokens; the second is for wide heads
WIDE_HEAD = 128  # channels, above which a head is wide
_LEAST_PART, _LARGEST_PART = 64, 128  # value channels of a work item

_LEAST_CUT = 1600  # tokens, below which the three launches that cut a sequence take longer than they save
_MOST_SEGMENTS = 32  # of a sequence
_PREPARED_SEGMENTS = 4  # up to which it is faster to split the values, once the chunks are solved


class Initial(NamedTuple):
    """Where the sequences' first states are. With no `state` they are 0, and with `slots` it is a pool."""

    state: View | None
    slots: Slots[View] = Slots()


class Segments(NamedTuple):
    """The table of the segments, and the states at which they start. If no sequence can be cut, there are neither."""

    table: View | None = None
    starts: View | None = None


@dataclass(frozen=True)
class Chunks:
    """The delta rule's checked inputs, the tiles that they are cut into, and the recipe to add the launches to."""

    recipe: Recipe
    form: Form
    inputs: Inputs[View]
    C: int  # tokens of a chunk
    BV: int  # value channels of a work item

    @staticmethod
    def tuned(recipe: Recipe, form: Form, inputs: Inputs[View]) -> "Chunks":
        """The inputs, with the tiles that suit a target whose registers hold the state."""
        if inputs.k.shape[3] > WIDE_HEAD:
            return Chunks(recipe, form, inputs, SHORT_CHUNK, _LEAST_PART)
        solves_as_it_goes = len(inputs.g.shape) < 4  # KDA's chunks are solved beforehand
        if recipe.target.prefers_small_tiles and solves_as_it_goes:
            return Chunks(recipe, form, inputs, CHUNK, _LEAST_PART)
        return Chunks(recipe, form, inputs, CHUNK, min(round_up(inputs.v.shape[3], _LEAST_PART), _LARGEST_PART))

    # Sizes.

    @property
    def heads(self) -> int:
        """The number of value heads."""
        return self.inputs.v.shape[2]

    @property
    def keys(self) -> int:
        """The head size of q and k."""
        return self.inputs.k.shape[3]

    @property
    def values(self) -> int:
        """The head size of v."""
        return self.inputs.v.shape[3]

    @property
    def sequences(self) -> int:
        """The number of sequences."""
        offsets = self.inputs.offsets
        return self.inputs.v.shape[0] if offsets is None else offsets.shape[0] - 1

    @property
    def is_kda(self) -> bool:
        """Whether each key channel has a gate of its own."""
        return len(self.inputs.g.shape) == 4

    def _side_by_side(self) -> int:
        """How many sequences or segments the machine can run at once, with all their heads."""
        return self.recipe.target.multiprocessors // max(1, self.heads * cdiv(self.values, self.BV))

    def constants(self, is_cut: bool) -> dict[str, Any]:
        """The constants of a kernel that goes chunk by chunk.

        If the sequences are not cut and some multiprocessors would be idle, the values are split more finely.
        """
        has_idle = not is_cut and self._side_by_side() >= 2 * self.sequences
        return {"form": self.form, "BV": _LEAST_PART if has_idle else self.BV, "C": self.C}

    def workspace(self, *shape: int, dtype: DType | None = None, may_split: bool = False) -> View:
        """Adds an array that has this shape for each chunk and head. By default it has the operands' type.

        If it `may_split`, and the form does, it has room for the low parts too.
        """
        batch, length = self.inputs.v.shape[:2]
        is_packed = self.inputs.offsets is not None  # then each sequence may add a partial chunk
        chunks = length // self.C + self.sequences if is_packed else batch * cdiv(length, self.C)
        heads = 2 * self.heads if may_split and self.form.splits else self.heads
        return self.recipe.empty((chunks, heads, *shape), self.form.half if dtype is None else dtype)

    def workspaces_of_cuts(self, cuts: int) -> tuple[View, View, View]:
        """Adds the erasures and the summaries for so many cuts, and the array for the states that they give."""
        return (
            self.recipe.empty((cuts, self.heads), int32),
            self.recipe.empty((cuts * PIECES, self.heads, 2, self.values + self.keys, self.keys), bfloat16),
            self.recipe.empty((2 * cuts, self.heads, self.values, self.keys), float32),
        )

    def options_of_cuts(self) -> dict[str, Any]:
        """How the kernels that summarise segments and chain them are launched."""
        # A packed batch may have nothing to cut. Blocks pass over empty items sooner if they need not draw them.
        return {"follows": True} | ({} if self.inputs.offsets is None else {"schedule": {"dynamic": False}})

    # Launches.

    def normalised(self) -> "Chunks":
        """Adds the launches that make normalised copies of q and k, and returns the chunks of those copies."""
        recipe, inputs = self.recipe, self.inputs
        q = recipe.empty(inputs.q.shape, self.form.half)
        k = recipe.empty(inputs.k.shape, self.form.half)
        recipe.launch(normalise, inputs.q, q)
        recipe.launch(normalise, inputs.k, k)
        return replace(self, inputs=inputs._replace(q=q, k=k), form=replace(self.form, normalize=False))

    def prepare(
        self, solvers: View | None = None, gates: View | None = None, scale: float = 1
    ) -> Prepared[View | None]:
        """Adds the launch that solves KDA's chunks. With a gate per head there is none, and all three results are None.

        The backward pass gives `solvers`, `gates` and the outputs' scale.
        """
        if not self.is_kda:
            return Prepared(None, None, None)
        C, target = self.C, self.recipe.target
        prepared: Prepared[View | None] = Prepared(
            decayed=self.workspace(3, C, self.keys),
            mixing=self.workspace(C, C, may_split=True),
            totals=self.workspace(self.keys, dtype=float32),
        )
        # Blocks of several tokens need more range than float16 has.
        near = 1 if target.wide_operand_types == (float16,) else MOST_NEAR
        self.recipe.launch(prepare, *self.inputs, *prepared, solvers, gates, scale, form=self.form, C=C, near=near)
        return prepared

    def cut(self, initial: Initial, prepared: Prepared[View | None], out: View | None = None) -> Segments:
        """Adds the launches that cut the sequences into segments, and find the state at the start of each.

        They also clear the spare rows of `out`, if it is given. If cutting cannot pay, whatever the offsets hold, this
        adds nothing.
        """
        cuts = self._count_lanes() - 1
        if cuts == 0:
            return Segments()
        recipe, form = self.recipe, self.form
        _, k, v, g, beta, offsets, a_log, dt_bias = self.inputs
        table = recipe.empty((cuts + self.sequences, COLUMNS), int32)
        erasures, summaries, starts = self.workspaces_of_cuts(cuts)

        recipe.launch(plan_cuts, v, g, offsets, a_log, dt_bias, table, erasures, out, form=form, C=self.C)
        inputs = k, v, g, beta, offsets, a_log, dt_bias
        constants, common = self.constants(is_cut=True), self.options_of_cuts()
        recipe.launch(summarise, *inputs, *prepared, table, erasures, summaries, **constants, **common)
        recipe.launch(chain, *initial, table, erasures, summaries, starts, form=form, **common)
        return Segments(table, starts)

    def may_be_cut(self) -> bool:
        """Whether `cut` adds any launches."""
        return self._count_lanes() > 1

    def _count_lanes(self) -> int:
        """Into how many equal shares the tokens are best divided, or 1. kernels/delta/cuts.py explains lanes."""
        batch, length = self.inputs.v.shape[:2]
        if self.sequences == 0 or length < _LEAST_CUT:
            return 1
        # Packed sequences share the lanes of their one batch, by their lengths.
        each = min(self._side_by_side() // batch, length // LEAST_SEGMENT, _MOST_SEGMENTS)
        too_few = _PREPARED_SEGMENTS if self.is_kda else 1
        return batch * each if each > too_few else 1
