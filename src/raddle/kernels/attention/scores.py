"""From the products of queries and keys to scores, and what else takes a share of the softmax."""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import Generic, NamedTuple, TypeAlias

import raddle as rd
from raddle.kernels.attention.dropout import Dropout
from raddle.kernels.attention.item import Item
from raddle.kernels.types import ArrayT, UserFunction

LEAST_SCALE = 1e-20  # that counts as positive

ScoreStep: TypeAlias = Callable[[rd.Tile, rd.Scalar], rd.Tile]  # it changes the scores with tile n of the keys


class Terms(NamedTuple, Generic[ArrayT]):
    """The numbers and arrays that attention's options add to the plain formula. Each may be left out."""

    cap: float | None = None  # a score s becomes cap * tanh(s / cap)
    slopes: ArrayT | None = None  # [sequences, heads]: what a score loses for each key of distance (ALiBi)
    sinks: ArrayT | None = None  # [heads]
    bias: ArrayT | None = None  # [sequences, heads, queries, keys]
    mask: ArrayT | None = None  # the same shape; true where a key is visible
    q_scale: ArrayT | float | None = None  # each of the three is a number, or [sequences, key heads]
    k_scale: ArrayT | float | None = None
    v_scale: ArrayT | float | None = None
    tables: tuple[ArrayT, ...] = ()  # for the mods
    dropout: Dropout[ArrayT] | None = None


class Mods(NamedTuple):
    """The user's functions. Both take the indices of a tile of scores, and then the tables."""

    score: UserFunction | None = None  # it takes the scores first, and gives new ones
    mask: UserFunction | None = None  # it gives true where a key is visible


def is_bounded(terms: Terms[ArrayT], mods: Mods) -> bool:
    """Whether every score is finite, and small enough to be multiplied before the highest is taken from it."""
    return terms.bias is None and mods.score is None


def has_mask(terms: Terms[ArrayT], mods: Mods) -> bool:
    """Whether an array or a function hides some keys, beside those outside the window."""
    return terms.mask is not None or mods.mask is not None


def scoring(
    item: Item, terms: Terms[rd.Array], mods: Mods, scale: rd.Scalar, positive: bool
) -> tuple[ScoreStep, rd.Scalar]:
    """A function of the products with tile n of the keys, and a positive unit. Its result times the unit is the score.

    The unit joins a multiplication that the softmax has anyway, so a scale that is vouched `positive` costs nothing.
    """
    steps: list[ScoreStep] = []
    if positive:
        unit = scale
    else:
        unit = 1.0
        steps.append(lambda s, n: s * scale)
    if terms.q_scale is not None or terms.k_scale is not None:
        unit *= item.factor(terms.q_scale) * item.factor(terms.k_scale)
        unit = rd.where(unit < 0, nan, rd.maximum(unit, LEAST_SCALE))
    if terms.cap is not None:
        steps.append(partial(_capped, unit / terms.cap))
        unit = terms.cap
    if terms.slopes is not None:
        steps.append(partial(_sloped, item, terms.slopes[item.b, item.heads()] / unit))
    if not is_bounded(terms, mods):
        steps.append(partial(_modified, item, terms, mods, unit))
        unit = 1.0
    return partial(_in_turn, steps), unit


def _in_turn(steps: list[ScoreStep], s: rd.Tile, n: rd.Scalar) -> rd.Tile:
    """The scores after each of the steps."""
    for step in steps:
        s = step(s, n)
    return s


def _capped(steepness: rd.Scalar, s: rd.Tile, n: rd.Scalar) -> rd.Tile:
    """The scores under a soft cap, in units of that cap."""
    return rd.tanh(s * steepness, rough=True)


def _sloped(item: Item, slope: rd.Tile, s: rd.Tile, n: rd.Scalar) -> rd.Tile:
    """The scores, less the slope times each key's distance from the query's own key."""
    return s - slope * item.distances(n)


def _modified(item: Item, terms: Terms[rd.Array], mods: Mods, unit: rd.Scalar, s: rd.Tile, n: rd.Scalar) -> rd.Tile:
    """The scores with the bias and through the user's function. Both need true scores, so the unit goes in first."""
    s = s * unit if terms.bias is None else s * unit + terms.bias[item.indices(n)]
    if mods.score is None:
        return s
    return rd.full(s.shape, mods.score(s, *item.indices(n), *terms.tables))


def visible(item: Item, terms: Terms[rd.Array], mods: Mods, n: rd.Scalar) -> rd.Tile:
    """Whether each row sees each key of tile n, by the window, the mask and the user's function."""
    seen = item.sees(n) if terms.mask is None else item.sees(n) & terms.mask[item.indices(n)]
    if mods.mask is None:
        return seen
    return seen & rd.full((item.BM, item.BN), mods.mask(*item.indices(n), *terms.tables), bool)


def with_sinks(factor: rd.Tile, log_total: rd.Tile, item: Item, terms: Terms[rd.Array]) -> tuple[rd.Tile, rd.Tile]:
    """The factor of each row's output, and its log-sum-exp, once its head's sink has taken a share.

    A sink is one more score, whose value is 0. Where the keys are split, the first part has it.
    """
    if terms.sinks is None:
        return factor, log_total
    sink = terms.sinks[item.heads()].astype(rd.float32)
    if item.part is not None:
        sink = rd.where(item.part.is_first, sink, -inf)
    lead = rd.where(log_total == sink, 0.0, log_total - sink)  # both may be -inf
    return factor * rd.sigmoid(lead), rd.maximum(log_total, sink) + rd.log1p(rd.exp(-abs(lead)))


def with_spare_rows(factor: rd.Tile, log_total: rd.Tile, item: Item) -> tuple[rd.Tile, rd.Tile]:
    """Gives spare rows an output and a log-sum-exp of 0. Where the keys are split, only the first part counts."""
    if item.batch.offsets is None:
        return factor, log_total
    nothing = 0.0 if item.part is None else rd.where(item.part.is_first, 0.0, -inf)
    return item.unless_spare(factor), item.unless_spare(log_total, nothing)


def reciprocal_or_zero(total: rd.Tile) -> rd.Tile:
    """1 / total, or 0 for a query that has seen no key."""
    return rd.where(total > 0, 1 / total, 0.0)
