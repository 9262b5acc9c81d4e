"""Which kernels an attention with checked arguments takes, and their tiles."""

from dataclasses import dataclass
from typing import Any

from raddle.analysis.flow import dependents
from raddle.api.arguments import View, spec
from raddle.ir.types import HALVES, cdiv, float8_e4m3, float16, float32, int32, round_up
from raddle.kernels.attention import attention
from raddle.kernels.attention.backward import by_keys, by_queries, finish, weigh
from raddle.kernels.attention.cache import merge
from raddle.kernels.attention.item import Batch, items
from raddle.kernels.attention.scores import LEAST_SCALE, Mods, Terms, is_bounded
from raddle.kernels.attention.survey import Survey, classify, list_tiles
from raddle.kernels.total import total
from raddle.ops.recipe import Recipe, addressable, square_tile

_FEW = 16  # queries a sequence, up to which a group's heads share a tile and the keys are split
_PART, _MOST_PARTS = 256, 128  # keys below which a part does not pay
_RESIDENTS = 2  # when decoding: one block's waits hide under the other's work


@dataclass
class Attending:
    recipe: Recipe
    q: View
    k: View
    v: View
    scale: float
    causal: bool
    batch: Batch
    terms: Terms
    mods: Mods
    sequences: int
    keys: int  # that a sequence can have

    def launch(self, out: View, lse: View | None) -> None:
        queries, batch = self.q.shape[-3], self.batch
        few = queries <= _FEW * (self.sequences if batch.offsets else 1) and (self.keys > queries or batch.lengths)
        if few and 0 not in out.shape and not self.recipe.machine.works_in_scratchpad:
            self._in_parts(out, lse)
        else:
            self._whole(out, lse)

    def gradients(self, given: tuple[Any, ...], found: list[View], deterministic: bool) -> None:
        """From the output, its gradient, the log-sum-exp and its gradient, those of q, k, v and the sinks."""
        recipe, terms, batch, (dq, dk, dv, d_sinks) = self.recipe, self.terms, self.batch, found
        heads, (dim, values) = self.q.shape[-2], (round_up(x.shape[-1], 32) for x in (self.q, self.v))
        plain = self.mods == Mods() and not (terms.bias or terms.mask or terms.slopes or terms.cap)
        widest, queries = max(dim, values), Batch(batch.offsets)
        rows = 32 if dim + values > 384 else 112 if widest <= 64 and plain else 64
        tiles, sums = items(self.q, self.q, batch, None, rows), None
        if 64 < dim <= widest <= 128 and not deterministic:  # for smaller heads the adds cost more than a second pass
            sums = recipe.permuted(recipe.empty((*tiles, dim, rows), float32), 0, 1, 2, 4, 3)
        notes = recipe.empty((*tiles[:2], 2, tiles[2] * rows), float32)
        shares = terms.sinks and recipe.empty((heads, tiles[0], tiles[2]), float32)
        bounded, positive = is_bounded(terms, self.mods), self.scale > LEAST_SCALE
        recipe.launch(weigh, *given, notes, sums, terms.sinks, shares, queries, bounded=bounded, BM=rows)
        if shares:
            recipe.launch(total, shares, d_sinks)

        inputs, rest = (self.q, self.k, self.v, given[1], notes), (self.scale, batch, terms)
        masked, constants = bool(terms.mask or self.mods.mask), self._constants(rows, 128)
        survey = self._survey(constants, True) if masked and not (batch.offsets or batch.key_offsets) else Survey()
        turns = bool(sums) and dim == 128  # they slow the other sizes
        constants |= {"positive": positive, "group": heads // self.k.shape[-2], "schedule": {"turns": turns}}
        for pair in [(dk, dv)] if widest <= 128 else [(None, dv), (dk, None)]:  # or they would not fit the registers
            recipe.launch(by_keys, *inputs, sums, *pair, *rest, survey, **constants)
        if sums:
            recipe.launch(finish, sums, dq, self.scale if positive else 1.0, queries, main=False)
            return
        keys = 32 if dim + values > 384 else 64 if widest > 128 or not plain else 96 if widest > 64 else 128
        constants = self._constants(128, keys)
        survey = self._survey(constants) if masked else Survey()
        recipe.launch(by_queries, *inputs, dq, *rest, survey, positive=positive, padding=rows, **constants, main=False)

    def _whole(self, out: View, lse: View | None) -> None:
        recipe, terms, v = self.recipe, self.terms, self.v
        dim, values = (round_up(x.shape[-1], 32) for x in (self.q, v))
        plain = self.mods == Mods() and not (terms.bias or terms.mask or terms.slopes) and v.dtype in HALVES
        rows = 192 if max(dim, values) <= 64 and plain else 128
        keys = 128 if values <= 128 and dim <= 192 and not terms.bias else 64
        if recipe.machine.works_in_scratchpad:
            rows = keys = max(16, square_tile(recipe.machine) * 64 // max(64, 1 << (max(dim, values) - 1).bit_length()))
        constants = self._constants(rows, keys)
        survey = self._survey(constants) if terms.mask or self.mods.mask else Survey()
        narrow = (
            v.dtype == self.q.dtype == float8_e4m3
            and values <= 128
            and not (self.batch.key_offsets or self.batch.lengths)
        )
        if narrow:  # the matrix unit then needs the keys' axis contiguous
            v = recipe.permuted(addressable(recipe, recipe.permuted(v, 0, 2, 1, 3), by_columns=True), 0, 2, 1, 3)
        self._attend(v, out, lse, survey, narrow, **constants)

    def _in_parts(self, out: View, lse: View | None) -> None:
        recipe, terms = self.recipe, self.terms
        (*outer, queries, heads, dim), (key_heads, values) = self.q.shape, self.v.shape[-2:]
        group, constants = heads // key_heads, self._constants(64, 64 if values <= 128 else 32)
        rows = queries * group
        unsplit = self.sequences * key_heads * cdiv(rows, 64 * (self.sequences if self.batch.offsets else 1))
        count = max(1, min(2 * _RESIDENTS * recipe.machine.multiprocessors // unsplit, self.keys // _PART, _MOST_PARTS))
        parts = recipe.empty((*outer, rows, key_heads * count, values), float32)
        lses = recipe.empty((*outer, key_heads * count, rows), float32)
        roomy = dim + values <= 256 and not (terms.bias or terms.mask or terms.tables)
        schedule = {"residents": _RESIDENTS if roomy else 1, "roles": {"math": 1}, "cluster": 1}
        self._attend(self.v, parts, lses, Survey(), False, **constants, group=group, schedule=schedule)
        recipe.launch(merge, parts, lses, out, lse, group=group, most=8 if count <= 8 else _MOST_PARTS, main=False)

    def _constants(self, rows: int, keys: int) -> dict[str, Any]:
        """A tile of keys stays within a page."""
        while self.batch.pages and self.batch.pages.shape[1] > 1 and self.k.shape[1] % keys:
            keys //= 2
        return {"causal": self.causal, "mods": self.mods, "BM": rows, "BN": keys}

    def _attend(self, v: View, out: View, lse: View | None, survey: Survey, narrow: bool, **constants: Any) -> None:
        if v.dtype == float8_e4m3 and not narrow:
            constants["weights"] = self.q.dtype if self.q.dtype in HALVES else float16
        given = self.q, self.k, v, out, lse, self.scale, self.batch, self.terms, survey
        self.recipe.launch(attention, *given, positive=self.scale > LEAST_SCALE, **constants)

    def _survey(self, constants: dict[str, Any], mirrored: bool = False) -> Survey:
        recipe, q, terms = self.recipe, self.q, Terms(mask=self.terms.mask, tables=self.terms.tables)
        by_sequence, by_head = self._mask_differs(constants)
        sequences, heads, tiles = items(q, q, self.batch, None, constants["BM"])
        shape = sequences if by_sequence else 1, heads if by_head else 1, tiles, cdiv(self.keys, constants["BN"])
        recipe.launch(classify, q, self.k, kinds := recipe.empty(shape, int32), self.batch, terms, **constants)
        kinds = recipe.permuted(kinds, 0, 1, 3, 2) if mirrored else kinds
        survey = Survey(recipe.empty(kinds.shape, int32), recipe.empty((*kinds.shape[:3], 2), int32))
        recipe.launch(list_tiles, kinds, survey)
        return survey

    def _mask_differs(self, constants: dict[str, Any]) -> list[bool]:
        """Between sequences, and between heads. For an array its strides tell, and for the rest their trace."""
        given = self.q, self.k, spec((2, 2, 2, 2), int32), self.batch, Terms(tables=self.terms.tables)
        program = classify.compile(*given, **constants, machine=self.recipe.machine)._traced
        (items,), (store,), mask = program.find("parallel"), program.find("store"), self.terms.mask
        traced = [store.args[0] in dependents(items.body, [index]) for index in items.body.params[:2]]
        return [differs or bool(mask and mask.strides[axis]) for axis, differs in enumerate(traced)]
