"""From the products of queries and keys to scores, and what else takes a share of the softmax."""

from collections.abc import Callable
from math import inf, nan
from typing import Any, NamedTuple

import raddle as rd
from raddle.kernels.attention.item import Item

LEAST_SCALE = 1e-20  # that counts as positive


class Terms(NamedTuple):
    cap: Any = None
    slopes: Any = None  # [sequences, heads]
    sinks: Any = None  # [heads]
    bias: Any = None  # [sequences, heads, queries, keys]
    mask: Any = None
    q_scale: Any = None
    k_scale: Any = None
    v_scale: Any = None
    tables: tuple[Any, ...] = ()  # for the mods


class Mods(NamedTuple):
    score: Any = None
    mask: Any = None


def is_bounded(terms: Terms, mods: Mods) -> bool:
    """Or else a score may be -inf, or too large to be multiplied before the largest is taken from it."""
    return terms.bias is None and mods.score is None


def scoring(item: Item, terms: Terms, mods: Mods, scale: Any, positive: bool) -> tuple[Callable[..., Any], Any]:
    """A function of the products with tile n, and a positive unit in which its results are scores.

    The unit joins a multiplication that the softmax has anyway, so a scale that is vouched `positive` costs nothing.
    """
    unit = scale if positive else 1.0
    if terms.q_scale is not None or terms.k_scale is not None:
        unit *= item.scale(terms.q_scale) * item.scale(terms.k_scale)
        unit = rd.where(unit < 0, nan, rd.maximum(unit, LEAST_SCALE))
    steps: list[Callable[..., Any]] = [] if positive else [lambda s, n: s * scale]
    if terms.cap is not None:
        steps, unit = [*steps, _capped(unit / terms.cap)], terms.cap
    if terms.slopes is not None:
        steps.append(_sloped(item, terms.slopes[item.b, item.heads()] / unit))
    if terms.bias is not None or mods.score is not None:
        steps, unit = [*steps, _modified(item, terms, mods, unit)], 1.0

    def scores(s: Any, n: Any) -> Any:
        for step in steps:
            s = step(s, n)
        return s

    return scores, unit


def _capped(steepness: Any) -> Callable[..., Any]:
    return lambda s, n: rd.tanh(s * steepness, rough=True)


def _sloped(item: Item, slope: Any) -> Callable[..., Any]:
    def step(s: Any, n: Any) -> Any:
        own = item.token(item.rows()) + (item.Lk - item.Lq - n * item.BN)
        return s - slope * abs(own.astype(rd.float32) - rd.arange(item.BN).astype(rd.float32))

    return step


def _modified(item: Item, terms: Terms, mods: Mods, unit: Any) -> Callable[..., Any]:
    def step(s: Any, n: Any) -> Any:
        s = s * unit if terms.bias is None else s * unit + terms.bias[item.indices(n)]
        return s if mods.score is None else rd.full(s.shape, mods.score(s, *item.indices(n), *terms.tables))

    return step


def visible(item: Item, terms: Terms, mods: Mods, n: Any) -> Any:
    seen = item.sees(n) if terms.mask is None else item.sees(n) & terms.mask[item.indices(n)]
    return (
        seen
        if mods.mask is None
        else seen & rd.full((item.BM, item.BN), mods.mask(*item.indices(n), *terms.tables), bool)
    )


def with_sinks(factor: Any, log_total: Any, item: Item, terms: Terms) -> tuple[Any, Any]:
    """A sink is one more score, whose value is 0. Where the keys are split, the first part has it."""
    if terms.sinks is None:
        return factor, log_total
    sink = terms.sinks[item.heads()].astype(rd.float32)
    sink = sink if item.group is None else rd.where(item.part[0] == 0, sink, -inf)
    lead = rd.where(log_total == sink, 0.0, log_total - sink)
    return factor * rd.sigmoid(lead), rd.maximum(log_total, sink) + rd.log1p(rd.exp(-abs(lead)))


def with_spare_rows(factor: Any, log_total: Any, item: Item) -> tuple[Any, Any]:
    """Gives spare rows an output and a log-sum-exp of 0. Where the keys are split, only the first part counts."""
    if item.batch.offsets is None:
        return factor, log_total
    nothing = 0.0 if item.group is None else rd.where(item.part[0] == 0, 0.0, -inf)
    return item.unless_spare(factor), item.unless_spare(log_total, nothing)
