"""Which tiles of keys an item visits. With a mask, two small kernels list them beforehand."""

from typing import Any, NamedTuple

import raddle as rd
from raddle.kernels.attention.item import Batch, Item, item_at
from raddle.kernels.attention.scores import Mods, Terms, visible

_PARTLY, _WHOLLY = 1, 2  # how much of a tile is visible, if any


class Survey(NamedTuple):
    """For each item. There is one sequence or head if the mask is the same for all."""

    order: Any = None  # the tiles that are partly visible, and then those that are wholly
    ends: Any = None  # of these two lists


def stretches(item: Item, survey: Survey, terms: Terms, mods: Mods, ragged: Any = False) -> list[tuple[bool, Any, Any]]:
    """Loops, each with whether it needs the mask, its steps, and the tile for a step. If `ragged`, all tiles do."""
    if survey.order is not None:
        at = [min(index, size - 1) for index, size in zip(item.index, survey.order.shape)]
        middle, end = survey.ends[*at, 0], survey.ends[*at, 1]
        listed = range(middle), range(middle, end)
        return [(masked, steps, lambda step: survey.order[*at, step]) for masked, steps in zip((True, False), listed)]
    begin, inner, clear, end = item.tiles()
    clear = inner if ragged else clear
    if terms.mask is not None or mods.mask is not None:
        return [(True, range(end - 1, begin - 1, -1), lambda step: step)]

    def edge(step: Any) -> Any:
        return step if item.batch.left is None else rd.where(step < clear, step - clear + inner, step)

    edges = range(end - 1, clear - 1 - (inner - begin), -1)
    return [(True, edges, edge), (False, range(clear - 1, inner - 1, -1), lambda step: step)]


@rd.kernel
def classify(
    q: Any, k: Any, kinds: Any, batch: Batch, terms: Terms, *, causal: bool, mods: Mods, BM: int, BN: int
) -> None:
    for b, h, i, n in rd.parallel(*kinds.shape):
        item = item_at(b, h, i, q, k, q, batch, causal, None, BM, BN)
        (begin, _, _, end), kind = item.tiles(), rd.zeros((), rd.int32)
        if begin <= n < end:
            count = (visible(item, terms, mods, n) & (item.rows() < item.Lq)).sum()
            kind = rd.where(count == min(item.Lq - item.first, BM) * BN, _WHOLLY, min(count, _PARTLY))
        kinds[*item.index, n] = kind


@rd.kernel
def list_tiles(kinds: Any, survey: Survey, *, N: int = 64) -> None:
    for at in rd.parallel(*kinds.shape[:3]):
        count = 0
        for kind in _PARTLY, _WHOLLY:
            for start in range(0, kinds.shape[3], N):
                chosen = kinds[*at, rd.span(start, N)] == kind
                places, found = (chosen.cumsum() <= rd.arange(N)[:, None]).sum(axis=1), chosen.sum()
                survey.order[*at, rd.span(count, N, count + found)] = start + places
                count += found
            survey.ends[*at, kind - _PARTLY] = count
