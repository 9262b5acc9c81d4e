"""Runs a lane's loops in part, and scales its time up to the whole. `sampling.py` says which part."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raddle.ir.core import Op, Program, Value
from raddle.ir.ops import KINDS
from raddle.ir.types import INTEGERS
from raddle.simulate.sequential import Interpreter, Steps
from raddle.timing.sampling import Sampler

_MOST_CYCLES = 1e100  # that a loop is taken to last, so that no nest overflows a float


class Scalars(Interpreter):
    """Computes scalars and no tiles. A scalar that was never computed is 1."""

    def get(self, value: Value) -> Any:
        return self.values.get(value, value.dtype.type(1)) if value.literal is None else value.literal

    def evaluate(self, op: Op) -> None:
        if op.kind == "rank":
            self.set(op.results, [np.int32(0)])
        elif KINDS[op.kind].meaning and not any(x.shape for x in (*op.args, *op.results)):
            self.set(op.results, self.compute(op, self.all(op.args)))


@dataclass
class _Runs:
    """What a lane's runs of one loop have come to, together."""

    steps: int = 0  # with those that were left out
    totals: Counter[str] = field(default_factory=Counter)
    gains: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))  # of each sum, by its place
    results: list[Any] = field(default_factory=list)  # of the last run


class LoopRunner(Scalars):
    """The part of a lane that runs loops. A subclass runs the blocks, and so moves `now` and adds to `totals`."""

    def __init__(self, program: Program, arguments: Sequence[Any], sampler: Sampler) -> None:
        super().__init__(program, arguments)
        self.sampler, self.sampling, self.nests = sampler, sampler.sampling, sampler.nests
        self.now = 0.0
        self.totals: Counter[str] = Counter()  # cycles: of each unit, of each wait, and those that were "skipped"
        self.indices: dict[int, int] = {}  # of the loops that the lane is in, by site
        self._steps_run: Counter[Op] = Counter()
        self._runs: defaultdict[object, _Runs] = defaultdict(_Runs)

    def op(self, op: Op) -> Steps:
        if op.kind == "while":
            return self._search(op)
        if op.kind == "for":
            return self._run_or_recall(op) if self.sampling.recalls else self._run(op)
        return super().op(op)

    def _step(self, loop: Op, index: int, params: list[Any]) -> Steps:
        self.sampler.count_step(loop)
        self._steps_run[loop] += 1
        self.indices[loop.attrs["site"]] = index
        yield from self.block(loop.body, params)
        del self.indices[loop.attrs["site"]]

    def _range(self, loop: Op) -> range:
        start, stop = self.all(loop.args[:2])
        return range(start, stop, loop.attrs["step"])

    def _search(self, loop: Op) -> Steps:
        """Runs a `while`, which only seeks indices. Where loops are recalled, it gives up after a few steps."""
        carried, step = self.all(loop.args), 0
        while carried[0] and not (self.sampling.recalls and step == self.sampling.sample.steps):
            yield from self._step(loop, step, carried)
            carried, step = self.all(loop.body.yields), step + 1
        self.set(loop.results, carried)

    def _run(self, loop: Op) -> Steps:
        """Runs a sample of a `for`'s steps, and adds what the others would have cost."""
        indices, carried = self._range(loop), self.all(loop.args[2:])
        sample, picked = self.sampler.sample(loop, len(indices)), self.sampler.picked(loop, indices)
        then, totals_then, carried_then = 0.0, Counter[str](), carried
        for step, index in enumerate(picked):
            if step == sample.first:
                then, totals_then, carried_then = self.now, self.totals.copy(), carried
            yield from self._step(loop, index, [np.int32(index), *carried])
            carried = self.all(loop.body.yields)
        if left_out := len(indices) - len(picked):
            steady = self.totals - totals_then + Counter({"skipped": self.now - then})
            self._add_scaled(steady, left_out, sample.spread)
            for place in self.nests.sums(loop):
                gain = float(carried[place]) - float(carried_then[place])
                carried[place] = _plus(carried[place], gain * left_out / sample.spread)
        self.set(loop.results, carried)

    def _run_or_recall(self, loop: Op) -> Steps:
        """Recalls an inner `for` if enough of its steps have run in a like case, and otherwise runs it."""
        indices, initial = self._range(loop), self.all(loop.args[2:])
        runs = self._runs[self._case(loop, indices)]
        if self.nests.has_tiles(loop):
            enough = self.sampling.sample.steps
            warm = self._steps_run[loop] >= enough  # its first steps fill the rings, and stand for no others
        else:
            enough, warm = 1, True
        if runs.steps >= enough and self.nests.depths[loop] > 1:
            self._recall(loop, runs, len(indices))
            return
        began, outside, self.totals = self.now, self.totals, Counter()  # or it could be lost in a far larger total
        yield from self._run(loop)
        if warm:
            runs.steps += len(indices)
            runs.totals.update(self.totals + Counter({"skipped": self.now - began}))
            runs.results = self.all(loop.results)
            for place in self.nests.sums(loop):
                runs.gains[place] += float(runs.results[place]) - float(initial[place])
        outside.update(self.totals)
        self.totals = outside

    def _case(self, loop: Op, indices: range) -> object:
        """A key that is equal for two runs of the loop if a step costs about the same in both."""
        site, magnitude = loop.attrs["site"], len(indices).bit_length()
        if not self.sampling.heeds_indices:
            return site, magnitude
        deciders = self.nests.deciders(loop)
        outer = tuple(index for around, index in self.indices.items() if around in deciders)
        return site, outer, indices if site in deciders else magnitude

    def _recall(self, loop: Op, runs: _Runs, steps: int) -> None:
        """Adds what this many steps cost in the earlier runs. The other lanes see a loop of no steps."""
        self._add_scaled(runs.totals, steps, runs.steps)
        initial = self.all(loop.args[2:])
        self.set(loop.results, initial)
        for place in self.nests.needed_results(loop):
            result = runs.results[place]
            if place in runs.gains:
                result = _plus(initial[place], runs.gains[place] * steps / runs.steps)
            self.set([loop.results[place]], [result])

    def _add_scaled(self, totals: Counter[str], steps: int, measured_steps: int) -> None:
        """Adds the cycles of `steps` steps, given the totals of `measured_steps`."""
        scaled = {key: cycles * steps / measured_steps for key, cycles in totals.items()}
        excess = max(1, max(scaled.values(), default=0) / _MOST_CYCLES)
        self.totals.update({key: cycles / excess for key, cycles in scaled.items()})


def _plus(scalar: Any, gain: float) -> Any:
    """The sum, in the scalar's own type. An integer stops at the ends of its range."""
    total = float(scalar) + gain
    if scalar.dtype in INTEGERS:
        limits = np.iinfo(scalar.dtype)
        total = min(max(round(total), limits.min), limits.max)
    return scalar.dtype.type(total)
