"""Runs a track's loops in part, and scales its time up to the whole. `sampling.py` says which part."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from raddle.ir.carrying import condition_place, is_endless
from raddle.ir.core import Op, Program, Value
from raddle.ir.ops import KINDS
from raddle.ir.types import INTEGERS
from raddle.simulate.sequential import Interpreter, Steps
from raddle.timing.sampling import Sampler
from raddle.timing.timeline import touches_tiles

SKIPPED = "skipped"  # among a track's totals: the cycles of the steps that it left out, which its clock lacks
_MOST_CYCLES = 1e100  # that a loop is taken to last, so that no nest overflows a float


class Scalars(Interpreter):
    """Computes scalars and no tiles. A scalar that was never computed is 1."""

    def get(self, value: Value) -> Any:
        if value.literal is not None:
            return value.literal
        return self.values.get(value, value.dtype.type(1))

    def evaluate(self, op: Op) -> None:
        """Computes the op's results if it is arithmetic on scalars. The block is the first of its cluster."""
        if op.kind == "rank":
            self.set(op.results, [np.int32(0)])
        elif KINDS[op.kind].meaning and not touches_tiles(op):
            self.set(op.results, self.compute(op, self.all(op.args)))


class _Checkpoint(NamedTuple):
    """How far a track had come at the start of one step of a loop."""

    now: float
    totals: Counter[str]
    carried: list[Any]


@dataclass
class _Runs:
    """What a track's runs of one loop have come to, together."""

    steps: int = 0  # with those that were left out
    totals: Counter[str] = field(default_factory=Counter)
    # What each sum has gained, by its place among the values that the loop carries.
    gains: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    results: list[Any] = field(default_factory=list)  # of the last run


class LoopRunner(Scalars):
    """The part of a track that runs loops. A subclass runs the blocks, and so moves `now` and adds to `totals`."""

    def __init__(self, program: Program, arguments: Sequence[Any], sampler: Sampler) -> None:
        super().__init__(program, arguments)
        self.sampler = sampler
        self.sampling = sampler.sampling
        self.nests = sampler.nests
        self.now = 0.0  # in cycles
        self.totals: Counter[str] = Counter()  # cycles: of each unit, of each wait, and those that were `SKIPPED`
        self.indices: dict[int, int] = {}  # of the loops that the track is in, by site
        self._steps_run: Counter[Op] = Counter()
        self._runs: defaultdict[Hashable, _Runs] = defaultdict(_Runs)  # by `_case`

    def spend(self, account: str, cycles: float) -> None:
        """Adds to one of the totals."""
        self.totals.update({account: cycles})

    def op(self, op: Op) -> Steps:
        if op.kind == "while":
            return self._search(op)
        if op.kind != "for":
            return super().op(op)
        return self._run_or_recall(op) if self.sampling.recalls else self._run(op)

    def _step(self, loop: Op, index: int, params: list[Any]) -> Steps:
        """Runs one step of a loop."""
        self.sampler.count_step(loop)
        self._steps_run[loop] += 1
        self.indices[loop.attrs["site"]] = index
        yield from self.block(loop.body, params)
        del self.indices[loop.attrs["site"]]

    def _range(self, loop: Op) -> range:
        """All the indices of a `for`. One that only its condition ends is taken to have a few."""
        if is_endless(loop):
            return range(self.sampler.most_steps(loop))
        start, stop = self.all(loop.args[:2])
        return range(start, stop, loop.attrs["step"])

    def _search(self, loop: Op) -> Steps:
        """Runs a `while`, which only seeks indices. Where loops are recalled, it gives up after a few steps."""
        carried = self.all(loop.args)
        step = 0
        while carried[0]:
            if self.sampling.recalls and step == self.sampling.sample.steps:
                break
            yield from self._step(loop, step, carried)
            carried = self.all(loop.body.yields)
            step += 1
        self.set(loop.results, carried)

    def _run(self, loop: Op) -> Steps:
        """Runs a sample of a `for`'s steps, and adds what the others would have cost."""
        indices = self._range(loop)
        sample = self.sampler.sample(loop, len(indices))
        picked = self.sampler.picked(loop, indices)
        carried = self.all(loop.args[2:])
        steady = _Checkpoint(0.0, Counter(), carried)  # where the steps begin that stand for those left out
        condition = condition_place(loop)
        for step, index in enumerate(picked):
            if condition is not None and not carried[condition]:  # the loop has ended with the last step that was run
                picked = picked[:step]
                indices = indices[: indices.index(picked[-1]) + 1 if picked else 0]
                break
            if step == sample.first:
                steady = _Checkpoint(self.now, self.totals.copy(), carried)
            yield from self._step(loop, index, [np.int32(index), *carried])
            carried = self.all(loop.body.yields)

        if condition is not None and carried[condition] and is_endless(loop):
            self.sampler.cut_short[loop.position] = len(indices)

        left_out = len(indices) - len(picked)
        if left_out:
            measured = len(picked) - sample.first
            spent = self.totals - steady.totals + Counter({SKIPPED: self.now - steady.now})
            self._add_scaled(spent, left_out, measured)
            for place in self.nests.sums(loop):
                gain = float(carried[place]) - float(steady.carried[place])
                carried[place] = _plus(carried[place], gain * left_out / measured)
        self.set(loop.results, carried)

    def _run_or_recall(self, loop: Op) -> Steps:
        """Recalls an inner `for` if enough of its steps have run in a like case, and otherwise runs it."""
        indices = self._range(loop)
        runs = self._runs[self._case(loop, indices)]
        if self.nests.has_tiles(loop):
            enough = self.sampling.sample.steps
            is_typical = self._steps_run[loop] >= enough  # its first steps fill the rings, and stand for no others
        else:
            enough = 1
            is_typical = True
        if runs.steps >= enough and self.nests.depths[loop] > 1:
            self._recall(loop, runs, len(indices))
            return

        began, initial = self.now, self.all(loop.args[2:])
        outside = self.totals
        self.totals = Counter()  # or the loop's own could be lost in far larger totals
        yield from self._run(loop)
        if is_typical:
            runs.steps += len(indices)
            runs.totals.update(self.totals + Counter({SKIPPED: self.now - began}))
            runs.results = self.all(loop.results)
            for place in self.nests.sums(loop):
                runs.gains[place] += float(runs.results[place]) - float(initial[place])
        outside.update(self.totals)
        self.totals = outside

    def _case(self, loop: Op, indices: range) -> Hashable:
        """A key that is equal for two runs of the loop if a step costs about the same in both."""
        site = loop.attrs["site"]
        magnitude = len(indices).bit_length()
        if not self.sampling.heeds_indices:
            return site, magnitude
        deciders = self.nests.deciders(loop)
        outer_indices = tuple(index for outer, index in self.indices.items() if outer in deciders)
        if site in deciders:
            return site, outer_indices, indices
        return site, outer_indices, magnitude

    def _recall(self, loop: Op, runs: _Runs, steps: int) -> None:
        """Adds what this many steps cost in the earlier runs. The other tracks see a loop of no steps."""
        self._add_scaled(runs.totals, steps, runs.steps)
        results = self.all(loop.args[2:])
        for place in self.nests.needed_results(loop):
            if place in runs.gains:
                results[place] = _plus(results[place], runs.gains[place] * steps / runs.steps)
            else:
                results[place] = runs.results[place]
        self.set(loop.results, results)

    def _add_scaled(self, totals: Counter[str], steps: int, measured_steps: int) -> None:
        """Adds the cycles of `steps` steps, given the totals of `measured_steps`."""
        scaled = {account: cycles * steps / measured_steps for account, cycles in totals.items()}
        excess = max(1, max(scaled.values(), default=0) / _MOST_CYCLES)
        self.totals.update({account: cycles / excess for account, cycles in scaled.items()})


def _plus(scalar: Any, gain: float) -> Any:
    """The sum, in the scalar's own type. An integer stops at the ends of its range."""
    total = float(scalar) + gain
    if scalar.dtype in INTEGERS:
        limits = np.iinfo(scalar.dtype)
        total = min(max(round(total), limits.min), limits.max)
    return scalar.dtype.type(total)
