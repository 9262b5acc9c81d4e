"""What the launches of attention and of its gradients share."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from raddle.analysis.flow import dependents
from raddle.api.arguments import View, spec
from raddle.ir.types import cdiv, int32, round_up
from raddle.kernels.attention.block_mask import BlockMask, classify, list_tiles
from raddle.kernels.attention.grid import item_extents
from raddle.kernels.attention.item import HEAD_STEP, Batch
from raddle.kernels.attention.scores import LEAST_SCALE, Mods, Terms, has_mask
from raddle.ops.recipe import Recipe

_SMALL_PAGE = 64  # keys, below which a page is small


class Tiles(NamedTuple):
    """The kernels' BM and BN."""

    queries: int
    keys: int


@dataclass
class AttentionCall:
    """Attention's checked arguments, in the form that the kernels take, and the recipe to add the launches to."""

    recipe: Recipe
    q: View
    k: View
    v: View
    scale: float
    causal: bool
    batch: Batch[View]
    terms: Terms[View]
    mods: Mods
    sequences: int
    keys: int  # that a sequence can have

    # Only the forward pass has these.
    chosen: View | None = None  # with a list for each key head
    chosen_block: int = 1
    is_latent: bool = False  # the values are the keys' first channels
    is_invariant: bool = False

    @property
    def queries(self) -> int:
        """Those of each sequence, or of all if they are packed."""
        return self.q.shape[-3]

    @property
    def most_queries(self) -> int:
        """Those that one sequence has, if every other has at least one."""
        return self.queries - (self.sequences - 1) if self.batch.offsets else self.queries

    @property
    def has_earlier_keys(self) -> bool:
        """Whether there may be keys from earlier tokens than the queries."""
        return self.batch.lengths is not None or self.keys > self.queries

    @property
    def has_small_pages(self) -> bool:
        """Whether a tile of keys may have more than two pages."""
        return self.batch.pages is not None and self.batch.pages.shape[1] > 1 and self.k.shape[1] < _SMALL_PAGE

    @property
    def key_width(self) -> int:
        """The columns of a tile of queries or keys."""
        return round_up(self.q.shape[-1], HEAD_STEP)

    @property
    def value_width(self) -> int:
        """The columns of a tile of values."""
        return round_up(self.v.shape[-1], HEAD_STEP)

    @property
    def widest(self) -> int:
        """The larger of those two."""
        return max(self.key_width, self.value_width)

    @property
    def group(self) -> int:
        """The query heads that share each key head."""
        return self.q.shape[-2] // self.k.shape[-2]

    @property
    def is_positive(self) -> bool:
        """Whether the kernels may count on the scale being above 0."""
        return self.scale > LEAST_SCALE

    @property
    def needs_indices(self) -> bool:
        """Whether some option works on each score's indices. That takes registers, and so calls for smaller tiles."""
        terms = self.terms
        return self.mods != Mods() or bool(terms.bias or terms.mask or terms.slopes)

    def run_in(self, tiles: Tiles) -> int | None:
        """If a tile of keys may span pages, how many of its keys are sure to lie together. Otherwise None."""
        pages = self.batch.pages
        if pages is None or pages.shape[1] <= 1:
            return None
        run = math.gcd(int(self.k.shape[1]), tiles.keys)
        return None if run == tiles.keys else run

    def constants(self, tiles: Tiles) -> dict[str, Any]:
        """The constants of every kernel that works out which scores are visible."""
        return {"causal": self.causal, "mods": self.mods, "BM": tiles.queries, "BN": tiles.keys}


def make_block_mask(call: AttentionCall, tiles: Tiles, mirrored: bool = False) -> BlockMask[View]:
    """Launches the kernels that list the tiles of keys which each tile of queries sees. With no mask, there is no list.

    If `mirrored`, they list the tiles of queries that see each tile of keys.
    """
    if not has_mask(call.terms, call.mods):
        return BlockMask()
    recipe, q = call.recipe, call.q
    by_sequence, by_head = _mask_differs(call, tiles)
    items = item_extents(q, q, call.batch, BM=tiles.queries)
    sequences = items.batch if by_sequence else 1
    heads = items.head if by_head else 1

    kinds = recipe.empty((sequences, heads, items.tile, cdiv(call.keys, tiles.keys)), int32)
    masking = Terms(mask=call.terms.mask, tables=call.terms.tables)
    recipe.launch(classify, q, call.k, kinds, call.batch, masking, **call.constants(tiles))
    if mirrored:
        kinds = recipe.permuted(kinds, 0, 1, 3, 2)

    block_mask = BlockMask(order=recipe.empty(kinds.shape, int32), ends=recipe.empty((*kinds.shape[:3], 2), int32))
    recipe.launch(list_tiles, kinds, block_mask)
    return block_mask


def _mask_differs(call: AttentionCall, tiles: Tiles) -> tuple[bool, bool]:
    """Whether the mask may differ between sequences, and whether between heads.

    For an array its strides tell. For the rest, `classify` is traced to see which indices its result depends on.
    """
    any_kinds = spec((2, 2, 2, 2), int32)
    arguments = call.q, call.k, any_kinds, call.batch, Terms(tables=call.terms.tables)
    program = classify.compile(*arguments, **call.constants(tiles), machine=call.recipe.machine)._traced
    (items,) = program.find("parallel")
    (store,) = program.find("store")
    kind, mask = store.args[0], call.terms.mask

    def differs_along(axis: int) -> bool:
        if mask is not None and mask.strides[axis] != 0:
            return True
        return kind in dependents(items.body, [items.body.params[axis]])

    return differs_along(0), differs_along(1)
