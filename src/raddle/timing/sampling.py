"""Which steps of its loops the timed simulator runs.

A few steps stand for a long loop. That is not enough for a deep nest, where 14 steps at each of d levels are 14^d.
So an inner loop can be *recalled*: once it has run often enough, the simulator adds what it cost then, and runs none
of its steps. The simulator tries the `SAMPLINGS` in turn, and keeps the first that ends within its allowance of steps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from raddle.ir.core import Op
from raddle.timing.nests import Nests

_SHALLOW = 2  # levels of loops
_SCALAR_STEPS = 50_000  # the allowance if all loops are shallow, which lets them search a table to its end
_WHOLE_STEPS, _RECALLING_STEPS = 3_000, 8_000  # the allowances otherwise, without and with recalling
_PERIODS = (12, 6, 4, 2, 1)  # of conditions such as `i % 3 == 0`, which a sample must not fall in step with


class Sample(NamedTuple):
    """The steps of one loop that are run."""

    first: int  # as they come
    spread: int  # further ones, which are spread over the rest and stand for them

    @property
    def steps(self) -> int:
        return self.first + self.spread


class Sampling(NamedTuple):
    sample: Sample
    recalls: bool = False
    heeds_indices: bool = True  # a loop is recalled only where the outer indices that matter to it are the same


_FEW = Sample(2, 4)
SAMPLINGS = (
    Sampling(Sample(8, 6)),
    Sampling(Sample(8, 12), recalls=True),
    Sampling(_FEW, recalls=True),
    Sampling(Sample(8, 12), recalls=True, heeds_indices=False),  # its work grows only with the program's length
)


class TooLong(Exception):
    """The simulator has used up the steps that it was allowed for this sampling."""


class Sampler:
    """A sampling at work on one program. It picks the same steps for every lane, and counts those that they run."""

    def __init__(self, sampling: Sampling, nests: Nests) -> None:
        self.sampling, self.nests = sampling, nests
        self._deep = max(nests.depths.values(), default=0) > _SHALLOW
        self._allowance: float = _WHOLE_STEPS if self._deep else _SCALAR_STEPS
        if sampling.recalls:
            self._allowance = _RECALLING_STEPS if sampling.heeds_indices else math.inf

    def count_step(self, loop: Op) -> None:
        """Raises `TooLong` if it is one too many. Shallow loops with tiles are short enough once they are sampled."""
        if self.nests.depths[loop] > _SHALLOW or not self.nests.has_tiles(loop):
            self._allowance -= 1
            if self._allowance < 0:
                raise TooLong

    def sample(self, loop: Op, steps: int) -> Sample:
        """How much to run of a `for` of this many steps."""
        if self.nests.has_tiles(loop):
            return self.sampling.sample
        if not self.sampling.recalls:
            return Sample(steps, 0)  # all of it, since its results may decide other loops
        if loop.attrs["site"] not in self.nests.deciders(loop):
            return Sample(0, 1)  # its steps are all alike
        return self.sampling.sample if self.sampling.heeds_indices else _FEW

    def picked(self, loop: Op, indices: range) -> Sequence[int]:
        """The indices of the steps to run: the first ones, and then one from each equal part of the rest."""
        first, spread = self.sample(loop, len(indices))
        if len(indices) <= first + spread:
            return indices
        rest = indices[first:]
        places = [(2 * part + 1) * len(rest) // (2 * spread) for part in range(spread)]
        if self._deep or self.sampling.recalls:
            places = _staggered(places, len(rest) // spread, self.nests.depths[loop])
        return [*indices[:first], *(rest[place] for place in places)]


def _staggered(middles: list[int], width: int, depth: int) -> list[int]:
    """Moves each place within its part, which is `width` long, so that the places take each remainder in turn.

    In a nest, a sample of only even steps would be wrong again at every level. The turn starts from the depth, so
    that two loops do not pick the very same indices either.
    """
    period = next(period for period in _PERIODS if period <= width and len(middles) % period == 0)
    starts = [middle - period // 2 for middle in middles]
    return [start + (part + depth - start) % period for part, start in enumerate(starts)]
