"""Which steps of its loops the timed simulator runs.

A few steps stand for a long loop. That is not enough for a deep nest, where 14 steps at each of d levels are 14^d.
So an inner loop can be *recalled*: once it has run often enough, the simulator adds what it cost then, and runs none
of its steps. The simulator tries the `SAMPLINGS` in turn, and keeps the first that ends within its allowance of steps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from raddle.analysis.typical import TYPICAL_TRIPS
from raddle.errors import Position
from raddle.ir.carrying import is_endless
from raddle.ir.core import Op
from raddle.timing.nests import Nests

_SHALLOW = 2  # levels of loops; a nest with more is deep

# The allowances of steps.
_SHALLOW_STEPS = 50_000  # if all loops are shallow, which lets them search a table to its end
_DEEP_STEPS = 3_000  # otherwise
_RECALLING_STEPS = 8_000  # if loops are recalled

_SEARCH_STEPS = 64  # at which an endless loop of scalars is stopped; that is enough for a bisection
_PERIODS = (12, 6, 4, 2, 1)  # of conditions such as `i % 3 == 0`, which a sample must not fall in step with


class Sample(NamedTuple):
    """The steps of one loop that are run."""

    first: int  # as they come
    spread: int  # further ones, which are spread over the rest and stand for them

    @property
    def steps(self) -> int:
        """How many there are in all."""
        return self.first + self.spread


class Sampling(NamedTuple):
    """One way to cut a program's loops short."""

    sample: Sample  # of each loop that has tiles
    recalls: bool = False
    heeds_indices: bool = True  # a loop is recalled only where the outer indices that matter to it are the same


_FEW = Sample(first=2, spread=4)
SAMPLINGS = (  # the finest first
    Sampling(Sample(first=8, spread=6)),
    Sampling(Sample(first=8, spread=12), recalls=True),
    Sampling(_FEW, recalls=True),
    # The work of this one grows only with the program's length, so it needs no allowance.
    Sampling(Sample(first=8, spread=12), recalls=True, heeds_indices=False),
)


class TooLong(Exception):
    """The simulator has used up the steps that it was allowed for this sampling."""


class Sampler:
    """A sampling at work on one program. It picks the same steps for every track, and counts those that they run."""

    def __init__(self, sampling: Sampling, nests: Nests) -> None:
        self.sampling = sampling
        self.nests = nests
        self.cut_short: dict[Position, int] = {}  # the endless loops that had not ended after so many steps
        self._has_deep_nest = max(nests.depths.values(), default=0) > _SHALLOW
        self._steps_left = self._allowance()

    def _allowance(self) -> float:
        """How many steps the tracks may run between them."""
        if not self.sampling.heeds_indices:
            return math.inf
        if self.sampling.recalls:
            return _RECALLING_STEPS
        return _DEEP_STEPS if self._has_deep_nest else _SHALLOW_STEPS

    def count_step(self, loop: Op) -> None:
        """Counts a step of the loop, and raises `TooLong` if it is one too many."""
        if self.nests.depths[loop] <= _SHALLOW and self.nests.has_tiles(loop):
            return  # such loops are short enough once they are sampled
        self._steps_left -= 1
        if self._steps_left < 0:
            raise TooLong

    def most_steps(self, loop: Op) -> int:
        """After how many steps to stop an endless loop, whose condition may rest on scalars that are made up."""
        return TYPICAL_TRIPS if self.nests.has_tiles(loop) else _SEARCH_STEPS

    def sample(self, loop: Op, steps: int) -> Sample:
        """How much to run of a `for` of this many steps."""
        if is_endless(loop) and not self.sampling.recalls:
            return Sample(first=steps, spread=0)  # only the steps themselves tell when it ends
        if self.nests.has_tiles(loop):
            return self.sampling.sample
        if not self.sampling.recalls:
            return Sample(first=steps, spread=0)  # all of it, since its results may decide other loops
        if loop.attrs["site"] not in self.nests.deciders(loop):
            return Sample(first=0, spread=1)  # its steps are all alike
        return self.sampling.sample if self.sampling.heeds_indices else _FEW

    def picked(self, loop: Op, indices: range) -> Sequence[int]:
        """The indices of the steps to run: the first ones, and then one from each equal part of the rest."""
        sample = self.sample(loop, len(indices))
        if len(indices) <= sample.steps:
            return indices
        first, rest = indices[: sample.first], indices[sample.first :]
        parts = sample.spread
        places = [(2 * part + 1) * len(rest) // (2 * parts) for part in range(parts)]  # the middle of each
        if self._has_deep_nest or self.sampling.recalls:
            places = _staggered(places, len(rest) // parts, self.nests.depths[loop])
        return [*first, *(rest[place] for place in places)]


def _staggered(middles: list[int], width: int, depth: int) -> list[int]:
    """Moves each place within its part, which is `width` long, so that the places take each remainder in turn.

    In a nest, a sample of only even steps would be wrong again at every level. The turn starts from the depth, so
    that two loops do not pick the very same indices either.
    """
    period = next(period for period in _PERIODS if period <= width and len(middles) % period == 0)
    places = []
    for part, middle in enumerate(middles):
        earliest = middle - period // 2
        remainder = part + depth
        places.append(earliest + (remainder - earliest) % period)  # the first from there that has this remainder
    return places
