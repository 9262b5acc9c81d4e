"""Which tiles of keys a work item visits, and which of those need the mask.

A window's tiles follow from its ends. For any other mask, two small kernels make a block mask beforehand: `classify`
finds how much of each tile is visible, and `list_tiles` lists those that are.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple

import raddle as rd
from raddle.kernels.attention.grid import item_at
from raddle.kernels.attention.item import Batch, Item
from raddle.kernels.attention.scores import Mods, Terms, has_mask, visible
from raddle.kernels.types import ArrayT

_PARTLY, _WHOLLY = 1, 2  # how much of a tile is visible; 0 is for none of it


class BlockMask(NamedTuple, Generic[ArrayT]):
    """The tiles that each item visits. There is just one sequence or head here if the mask is the same for all."""

    order: ArrayT | None = None  # [sequences, heads, items, tiles]: those partly visible, and then those wholly visible
    ends: ArrayT | None = None  # [sequences, heads, items, 2]: where each of these two lists ends


class Stretch(NamedTuple):
    """A loop over some tiles of keys."""

    masked: bool  # some row does not see some key
    steps: range
    tile_of: Callable[[rd.Scalar], rd.Scalar]  # gives a step's tile


def stretches(
    item: Item, block_mask: BlockMask[rd.Array], terms: Terms[rd.Array], mods: Mods, ragged: rd.Scalar = False,
    in_order: bool = False,
) -> list[Stretch]:  # fmt: skip
    """The loops that take an item through its tiles of keys. Those that need no mask have a loop of their own.

    An item is `ragged` if its rows run past its sequence's end and must be masked too, in every tile. `in_order` has
    the tiles visited from the last to the first, whichever of them need the mask.
    """
    if block_mask.order is not None and block_mask.ends is not None:
        return _listed_stretches(item, block_mask.order, block_mask.ends)

    begin, inner, clear, end = item.key_tiles()
    clear = inner if ragged else clear
    if has_mask(terms, mods) or item.masks_every_tile or (in_order and item.batch.left is not None):
        return [Stretch(masked=True, steps=range(end - 1, begin - 1, -1), tile_of=_itself)]

    # One loop has both edges of the window. It counts down through the last tiles, and then jumps to the first ones.
    def edge(step: rd.Scalar) -> rd.Scalar:
        return step if item.batch.left is None else rd.where(step < clear, step - clear + inner, step)

    return [
        Stretch(masked=True, steps=range(end - 1, clear - 1 - (inner - begin), -1), tile_of=edge),
        Stretch(masked=False, steps=range(clear - 1, inner - 1, -1), tile_of=_itself),
    ]


def _itself(step: rd.Scalar) -> rd.Scalar:
    """The tile of a step, in a loop that counts tiles."""
    return step


def _listed_stretches(item: Item, order: rd.Array, ends: rd.Array) -> list[Stretch]:
    """The loops over the two lists that a block mask has for this item."""
    at = [min(index, size - 1) for index, size in zip(item.index, order.shape)]  # an axis of size 1 serves all
    middle, end = ends[*at, 0], ends[*at, 1]

    def listed(step: rd.Scalar) -> rd.Scalar:
        return order[*at, step]

    return [
        Stretch(masked=True, steps=range(middle), tile_of=listed),
        Stretch(masked=False, steps=range(middle, end), tile_of=listed),
    ]


@rd.kernel
def classify(
    q: rd.Array, k: rd.Array, kinds: rd.Array, batch: Batch[rd.Array], terms: Terms[rd.Array],
    *, causal: bool, mods: Mods, BM: int, BN: int,
) -> None:  # fmt: skip
    """Fills `kinds`, of [sequences, heads, items, tiles], with how much of each tile of keys each item sees."""
    for b, h, i, n in rd.parallel(*kinds.shape):
        item = item_at((b, h, i), q, k, q, batch, causal=causal, BM=BM, BN=BN)
        tiles = item.key_tiles()
        kind = rd.zeros((), rd.int32)
        if tiles.begin <= n < tiles.end:
            count = (visible(item, terms, mods, n) & (item.rows() < item.Lq)).sum()
            kind = rd.where(count == _real_rows(item) * BN, _WHOLLY, min(count, _PARTLY))
        kinds[*item.index, n] = kind


def _real_rows(item: Item) -> rd.Scalar:
    """How many of an item's rows lie within its sequence."""
    return min(item.Lq - item.first, item.BM)


@rd.kernel
def list_tiles(kinds: rd.Array, survey: BlockMask[rd.Array], *, N: int = 64) -> None:
    """Fills the block mask `survey` from what `classify` has found. It looks at N tiles at a time."""
    assert survey.order is not None and survey.ends is not None
    for at in rd.parallel(*kinds.shape[:3]):
        count = 0
        for kind in _PARTLY, _WHOLLY:
            for start in range(0, kinds.shape[3], N):
                chosen = kinds[*at, rd.span(start, N)] == kind
                # The j-th chosen tile comes after all those up to which j or fewer are chosen.
                places = (chosen.cumsum() <= rd.arange(N)[:, None]).sum(axis=1)
                found = chosen.sum()
                survey.order[*at, rd.span(count, N, stop=count + found)] = start + places
                count += found
            survey.ends[*at, kind - _PARTLY] = count
