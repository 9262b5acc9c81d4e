"""Splits a loop's range, so that the steps in which a mask hides nothing, or everything, have loops of their own.

It assumes a simplified program. It guarantees that the same steps run in the same order, with the same results.

    for n in range(0, stop, 128):                   for n in range(0, edge, 128):           # the clear steps
        s = where(n + j <= i, dot .., -inf)     =>      s = dot ..
                                                    for n in range(edge, stop, 128):        # as written
                                                        s = where(n + j <= i, dot .., -inf)

There are up to five *pieces*: hidden, as written, clear, as written, hidden. `fold.py` simplifies the body of each that
knows its masks. If nothing is left of a hidden step, its loop goes. The edges are worked out at run time, and steps
that cannot be shown to be clear or hidden run as written.

A piece costs code, so it is made only if it saves enough in a step, and if made-up sizes give it enough steps.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from raddle.analysis.flow import computed_by_math
from raddle.analysis.indices import IndexReader
from raddle.analysis.masks import Cases, both, requirements, when_all
from raddle.analysis.sampling import Samples
from raddle.analysis.typical import TYPICAL_TRIPS
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import substitute
from raddle.ir.facts import Fact
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.types import Data
from raddle.passes.manager import compiler_pass
from raddle.passes.masks.finding import Mask, find_masks
from raddle.passes.masks.fold import Truths, folded_copy
from raddle.passes.masks.invariants import Invariants
from raddle.passes.masks.solve import FARTHEST, Steps, StepSolver, Tester, holds_early, holds_late, step_factors
from raddle.passes.masks.trim import trim
from raddle.passes.prepare.redundancy import remove_redundant
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_MOST_OPS = 400  # in a body that is copied
_MOST_MASKS = 8  # that are looked at in one loop

_CLEAR_SAVING = 0.04  # of a step's time, from which clear steps get a loop
_CLEAR_SHARE = 0.25  # of the steps: so many must be clear in some made-up run,
_FEWEST_CLEAR = 2  # and no fewer than this,
_FEWEST_PARTLY_CLEAR = 8  # or than this, if only a part of the mask would go
_LONG_LOOP = 16  # steps, in some made-up run
_HIDDEN_SHARE = 0.1  # of the steps: so many must be hidden, over all the made-up runs


@compiler_pass(needs=[Fact.SIMPLE], before=[Fact.ROLES], gives=[], decides=["split_masks"])
def split_by_masks(program: Program, schedule: Schedule, target: Target) -> None:
    """Splits each loop that gains by it, innermost first, unless the schedule forbids that."""
    if schedule.split_masks is not False:
        schedule.split_masks = split_loops(program, target, eager=bool(schedule.split_masks))


def split_loops(program: Program, target: Target, *, eager: bool = False) -> bool | None:
    """Splits the loops that gain enough, or if `eager`, all that gain. Returns a `split_masks` that does the same."""
    body = program.items.body
    computed = computed_by_math(program)
    pieces: set[Op] = set()
    hidden: set[Op] = set()
    changed = declined = False
    for block in list(body.blocks()):
        for loop in [op for op in block.ops if op.kind == "for" and pieces.isdisjoint(op.walk())]:
            changed |= trim(block, loop, program, computed)
            masks = find_masks(loop.body)[:_MOST_MASKS] if _may_be_copied(loop) else []
            if not masks:
                continue
            splitter = _Splitter(program, loop, computed, target, eager)
            ops = splitter.split(masks, is_nested=_is_all_the_work_of_a_loop(loop, body))
            declined |= splitter.declined
            if ops:
                at = block.ops.index(loop)
                block.ops[at : at + 1] = ops
                substitute(body, dict(zip(loop.results, ops[-1].results)))
                pieces.update(ops)
                hidden.update(splitter.hidden_loops)
                changed, computed = True, computed_by_math(program)
    if not changed:
        return False
    remove_redundant(program)
    for block in body.blocks():
        for loop in [op for op in block.ops if op in hidden]:
            _hoist_vectors(block, loop)
    return None if declined else True


def _is_all_the_work_of_a_loop(loop: Op, body: Block) -> bool:
    """Whether it lies in another loop that has only scalars beside it. One pipeline can run through both."""
    for outer in body.walk():
        if outer.kind == "for" and loop in outer.body.ops:
            return not any(value.shape for op in outer.body.ops if op is not loop for value in op.results)
    return False


def _hoist_vectors(block: Block, loop: Op) -> None:
    """Moves out of a loop of hidden steps the work on vectors that no step changes, as `exp(-inf - top)` is."""
    staying = {loop, *loop.body.ops}
    for op in loop.body.ops:
        is_pure = KINDS[op.kind].meaning is not None and op.kind != "dot"
        if is_pure and staying.isdisjoint(arg.op for arg in op.args):
            is_small = op.result.size == max(op.result.shape, default=1)
            if is_small or op.kind in VIEWS:
                staying.remove(op)
                block.ops.insert(block.ops.index(loop), op)
    loop.body.ops = [op for op in loop.body.ops if op in staying]


def _may_be_copied(loop: Op) -> bool:
    """Whether the loop is short enough, and stores nothing but by atomic adds.

    Two loops that store to one array would seem to overlap, so their stores would have to wait for each other.
    """
    ops = list(loop.walk())
    return len(ops) <= _MOST_OPS and all(op.kind != "store" or "atomic" in op.attrs for op in ops)


class _Known(NamedTuple):
    """Masks that are all true or all false, and the cases in which they are."""

    truths: Truths
    cases: Cases


class _Piece(NamedTuple):
    """Some steps of the loop, and what is known of the masks there."""

    steps: Steps
    truths: Truths
    is_hidden: bool = False
    leads: int = 0  # so many of the next pieces have steps only if this one has


class _Splitter:
    """Chooses the pieces of one loop, and builds the ops that take its place."""

    def __init__(self, program: Program, loop: Op, computed: set[Value], target: Target, eager: bool) -> None:
        self.declined = False  # a piece that would have saved something, but too little
        self.hidden_loops: list[Op] = []  # those that it has built for hidden steps
        self._eager = eager
        self._loop = loop
        self._target = target
        self._build = Builder([], loop.position)
        self._samples = Samples(program)
        self._invariants = Invariants(loop, computed, self._build)
        self._tester = Tester(self._build, self._invariants.before_loop)

    def split(self, masks: list[Mask], is_nested: bool) -> list[Op]:
        """The ops that take the loop's place, of which the last gives its results. None if it is to stay as it is.

        A loop that `is_nested` must be long, since its pieces would fill and drain a pipeline in each outer step.
        """
        if is_nested and self._samples.steps_of(self._loop).max() < _LONG_LOOP:
            return []
        clear = self._clear(masks)
        early, late = self._hidden(masks, late=False), self._hidden(masks, late=True)
        cases = [case for known in (early, clear, late) if known for case in known.cases]
        if not cases:
            return []
        solver = StepSolver(self._tester, self._loop, cases)
        self._build_loops(self._pieces(solver, early, clear, late), solver)
        return self._build.ops

    # Which pieces are worth having.

    def _when_all(self, mask: Value, truth: bool) -> Cases:
        """The cases in which every element of a mask is `truth`."""
        return when_all(mask, truth, IndexReader(self._invariants.has, self._loop))

    def _clear(self, masks: list[Mask]) -> _Known | None:
        """As much of the masks as can be known in one run of steps, if that pays.

        It cannot unless the body itself has products. Pieces that have them in a loop or a branch share no pipeline.
        """
        if not any(op.kind == "dot" for op in self._loop.body.ops):
            return None
        known = _Known({}, [()])
        fewest = _FEWEST_PARTLY_CLEAR
        for mask in masks:
            required = requirements(mask.value, mask.clear, self._loop)
            parts = [(part, truth, self._when_all(part, truth)) for part, truth in required]
            if not any(_follows_the_step(cases) for _, _, cases in parts):
                continue
            for part, truth, cases in sorted(parts, key=lambda each: not _follows_the_step(each[2])):
                more = _Known({**known.truths, part: truth}, both([known.cases, cases]))
                if part not in known.truths and self._holds_often(more.cases, _FEWEST_CLEAR):
                    known = more
            if all(known.truths.get(part) == truth for part, truth, _ in parts):
                fewest = _FEWEST_CLEAR
        return known if self._holds_often(known.cases, fewest) and self._saves_enough(known.truths) else None

    def _holds_often(self, cases: Cases, fewest: int) -> bool:
        """Whether the cases follow the step, and in some made-up run hold in so many steps and a good share."""
        if not _follows_the_step(cases):
            return False
        holding, steps = self._sampled_steps(cases)
        return bool(np.any(holding >= np.maximum(fewest, _CLEAR_SHARE * steps)))

    def _hidden(self, masks: list[Mask], late: bool) -> _Known | None:
        """The first mask that hides enough of the first steps, or of the last, and whose hiding saves enough."""
        for mask in masks:
            cases = list(filter(holds_late if late else holds_early, self._when_all(mask.value, not mask.clear)))
            if _follows_the_step(cases):
                truths = {mask.value: not mask.clear}
                holding, steps = self._sampled_steps(cases)
                if holding.sum() > _HIDDEN_SHARE * steps.sum() and self._spares_main_work(truths):
                    return _Known(truths, cases)
        return None

    def _spares_main_work(self, truths: Truths) -> bool:
        """Whether a step has fewer products if the masks are known; or if it has none, whether it loads fewer tiles."""
        has_products = any(op.kind == "dot" for op in self._loop.walk())
        kinds = ("dot",) if has_products else ("load", "gather")
        before, after = (
            sum(op.kind in kinds and bool(op.result.shape) for op in loop.walk())
            for loop in (self._loop, folded_copy(self._loop, truths))
        )
        return after < before

    def _sampled_steps(self, cases: Cases) -> tuple[Data, Data]:
        """For each made-up run: the steps in which the cases hold, and all the steps."""
        solver = StepSolver(self._tester, self._loop, cases)
        first, end = map(self._samples.of, solver.longest(cases))
        return end - first, self._samples.of(solver.count)

    def _saves_enough(self, truths: Truths) -> bool:
        """Whether the work that goes from a step if the masks are known counts beside that of its busiest unit."""
        before = _work(self._loop.body, self._target)
        after = _work(folded_copy(self._loop, truths).body, self._target)
        saved = before.total() - after.total()
        if saved <= 0:
            return False
        is_enough = self._eager or saved >= _CLEAR_SAVING * max(before.values())
        self.declined |= not is_enough
        return is_enough

    # The pieces.

    def _pieces(
        self, solver: StepSolver, early: _Known | None, clear: _Known | None, late: _Known | None
    ) -> list[_Piece]:
        """Builds the edges between the pieces, and returns the pieces in order. At least one is as written."""
        build = self._build
        first = solver.longest(early.cases).end if early else literal(0)
        end = build("maximum", solver.longest(late.cases, late=True).first, first) if late else solver.count

        pieces = [_Piece(Steps(literal(0), first), early.truths, is_hidden=True)] if early else []
        if clear is None:
            pieces.append(_Piece(Steps(first, end), {}))
        else:
            starts_clear, ends_clear = all(map(holds_early, clear.cases)), all(map(holds_late, clear.cases))
            found = solver.longest(clear.cases, late=ends_clear)
            # If the first step always runs as written, the pipeline needs no other way to start.
            low = (
                first if starts_clear else build("minimum", build("maximum", found.first, build("add", first, 1)), end)
            )
            high = end if ends_clear else build("minimum", build("maximum", found.end, low), end)
            if not starts_clear:
                pieces.append(_Piece(Steps(first, low), {}, leads=1 if ends_clear else 2))
            pieces.append(_Piece(Steps(low, high), clear.truths))
            if not ends_clear:
                pieces.append(_Piece(Steps(high, end), {}))
        if late:
            pieces.append(_Piece(Steps(end, solver.count), late.truths, is_hidden=True))
        return pieces

    def _build_loops(self, pieces: list[_Piece], solver: StepSolver) -> None:
        """Builds a loop for each piece. If the solver's sums might wrap, one that is as written takes all the steps."""
        build = self._build
        start, stop, *state = self._loop.args
        step = self._loop.attrs["step"]

        earlier, later = ("minimum", "maximum") if step > 0 else ("maximum", "minimum")

        def index(steps: Value) -> Value:
            """The index after so many steps. Later passes can see that it is not before the start."""
            return start if steps.literal == 0 else build(later, build("add", start, build("mul", steps, step)), start)

        fallback = next(piece for piece in pieces if not piece.truths)
        ranges = []
        for piece in pieces:
            its_stop = build(earlier, index(piece.steps.end), stop)
            if piece is fallback:
                its_stop = stop if piece.steps.end is solver.count else build("where", solver.fits, its_stop, stop)
            elif step > 1:  # this changes no range, but shows that the index cannot wrap as it steps
                its_stop = build("minimum", its_stop, FARTHEST)
            ranges.append([index(piece.steps.first), its_stop])
        for piece, bounds in zip(pieces, ranges):
            loop = folded_copy(self._loop, piece.truths)
            loop.args = [*bounds, *state]
            if piece.leads:
                loop.attrs["leads"] = piece.leads
            build.ops.append(loop)
            state = loop.results
            if piece.is_hidden:
                self.hidden_loops.append(loop)


def _follows_the_step(cases: Cases) -> bool:
    """Whether the cases hold in some steps of the loop, and not in others."""
    return any(map(step_factors, cases))


def _work(block: Block, target: Target) -> Counter[str]:
    """For each unit, the cycles for which the block keeps it busy. Loads run ahead, and are left out."""
    found: Counter[str] = Counter()
    for op in block.ops:
        for inner in op.blocks:
            for unit, time in _work(inner, target).items():
                found[unit] += time * (TYPICAL_TRIPS if op.kind == "for" else 1)
        if not op.blocks and op.kind != "load":
            found[KINDS[op.kind].unit] += round(target.cycles(op))
    return found
