"""The timed simulator: one block's roles on the machine's units, with real scalars and no tiles.

It runs a sample of the work items, and of the steps of their loops (see `sampling.py`). `scaling.py` then scales that
up. Each unit serves requests in the order in which they come. `assuming.py` makes up the arrays of lengths that it
was not given. Any other scalar that it cannot know, from a tile or from an array, is 1.

A target has a subclass of `TimedTrack` that prices its ops, and a function `estimate` that calls `run_sample` with it.
"""

import contextlib
import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raddle.errors import Position
from raddle.ir.carrying import is_endless
from raddle.ir.core import Block, Program
from raddle.ir.types import Data
from raddle.machines import Machine
from raddle.timing.assuming import Assumption
from raddle.timing.loops import Scalars
from raddle.timing.nests import Nests
from raddle.timing.sampling import SAMPLINGS, Sampler, Sampling, TooLong
from raddle.timing.timeline import Timeline, Track, tracks
from raddle.timing.tracks import SharedState, TimedTrack

_EVEN_ITEMS = 2  # work items that are run, where all have one length
_UNEVEN_ITEMS = 16  # and where their lengths differ
_POOL = 4096  # work items that those are picked from
_GOLDEN = (5**0.5 - 1) / 2  # its multiples, less their whole parts, spread evenly and have no period

TrackClass = Callable[[SharedState, Track, Sequence[Any]], TimedTrack]


@dataclass
class Estimate:
    """What the model says of one launch."""

    timeline: Timeline
    cycles: float
    utilization: dict[str, float]  # the share of the time that each unit is busy
    limit: str  # the unit or the role that sets the pace
    guessed: list[Position]  # where a scalar that decides a loop or a branch was made up
    scratchpad_bytes: int  # that a launch asks for: one block's, or where it has all the residents, theirs
    assumed: list[str] = field(default_factory=list)  # what those scalars were taken to be

    def assuming(self, assumptions: Sequence[Assumption]) -> "Estimate":
        """This estimate, which was made on arguments with these assumptions, with words on all that was made up."""
        assumed = [assumption.sentence for assumption in assumptions]
        assumed += [f"the scalar at {position} is 1" for position in self.guessed]
        assumed += self.assumed
        guessed = {*self.guessed, *(position for assumption in assumptions for position in assumption.positions)}
        return replace(self, guessed=sorted(guessed), assumed=assumed)


@dataclass
class SampleRun:
    """One block, after it has run a sample of the work items."""

    shared: SharedState
    tracks: list[TimedTrack]

    @property
    def guessed(self) -> list[Position]:
        """Where a scalar that decides a loop or a branch was taken to be 1."""
        return sorted(self.shared.guessed)

    @property
    def assumed(self) -> list[str]:
        """Says which loops were stopped before their conditions ended them."""
        cut_short = sorted(self.shared.sampler.cut_short.items())
        return [f"the loop at {position} ends after {steps} steps" for position, steps in cut_short]

    def timeline(self, seconds: float) -> Timeline:
        """What the tracks and units did, in a launch that takes this long. A launch without work has no tracks."""
        ran = self.tracks if self.shared.items else []
        timeline = Timeline(
            program=self.shared.program,
            marks={each.track: each.marks for each in ran},
            units=dict(self.shared.units),
            seconds=seconds,
            work={each.track: each.work for each in ran},
            unsignalled={each.track: each.unsignalled for each in ran},
        )
        if self.shared.sampler.sampling.recalls:
            timeline.scaled_stalls = {each.track.name: each.scaled_stalls() for each in ran}
        return timeline


def run_sample(
    program: Program, machine: Machine, arguments: Sequence[Any], items: int, track_class: TrackClass
) -> SampleRun:
    """Runs some of the launch's `items`, with the finest sampling of their loops that ends in time.

    The first of them runs twice, to fill the pipeline.
    """
    with np.errstate(all="ignore"):
        picked = _pick_items(program, arguments, items)
        nests = Nests(program)

        def run(sampling: Sampling) -> SampleRun:
            shared = SharedState(program, machine, [*picked[:1], *picked], Sampler(sampling, nests))
            timed = [track_class(shared, track, arguments) for track in tracks(program)]
            _interleave(program, timed)
            return SampleRun(shared, timed)

        *bounded, coarsest = SAMPLINGS
        for sampling in bounded:
            with contextlib.suppress(TooLong):
                return run(sampling)
        return run(coarsest)


def _interleave(program: Program, timed: list[TimedTrack]) -> None:
    """Runs the tracks to their ends.

    The one that is furthest behind goes next, so that each unit sees its requests in the order of time.
    """
    setup = [op for op in program.body.ops if op.kind != "role"]
    threads = [each.block(Block(ops=setup + program.bodies[each.track.role].ops)) for each in timed]
    ready = [(0.0, number) for number in range(len(timed))]  # a heap, by the tracks' clocks
    blocked: dict[int, Callable[[], bool]] = {}  # each with the condition on which it can go on
    while ready:
        _, number = heapq.heappop(ready)
        pause = next(threads[number], None)
        if pause is not None:
            condition, _ = pause
            blocked[number] = condition
        freed = [number for number, condition in blocked.items() if condition()]
        for number in freed:
            del blocked[number]
            heapq.heappush(ready, (timed[number].now, number))


def _pick_items(program: Program, arguments: Sequence[Any], items: int) -> list[int]:
    """The work items to run. Where they differ in length, they are spread evenly over the lengths, longest first."""
    if not program.uneven:
        return list(range(min(items, _EVEN_ITEMS)))
    if items <= _UNEVEN_ITEMS:
        return list(range(items))
    pool = (np.arange(_POOL) * _GOLDEN % 1 * items).astype(np.int32)
    longest_first = pool[np.argsort(-_steps_of_items(program, arguments, pool), kind="stable")]
    share = _POOL // _UNEVEN_ITEMS
    return list(longest_first[share // 2 :: share])  # the middle one of each share


def _steps_of_items(program: Program, arguments: Sequence[Any], pool: Data) -> Data:
    """For each work item in the array `pool`, the steps of the first role's loops. It computes all at once."""
    first_role = program.bodies[program.roles[0]]
    item_loop = next(op for op in first_role.ops if op.kind == "while")
    scalars = Scalars(program, arguments)
    scalars.set(item_loop.body.params[1:], [pool])
    steps = np.zeros(len(pool))
    for op in (*program.body.ops, *item_loop.walk()):
        scalars.evaluate(op)
        if op.kind == "for" and not is_endless(op):
            start, stop = scalars.all(op.args[:2])
            steps += np.maximum(0, (stop - start) / op.attrs["step"])
    return steps
