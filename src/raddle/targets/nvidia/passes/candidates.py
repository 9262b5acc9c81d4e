"""The search for a kernel's roles: which to have, and how many warp groups each gets.

This is where a loop starts to become roles. All its work on tiles could be one role, `math`, fed by a loader. But some
parts of it could run beside the rest, each as a role of its own: `passes/roles/parts.py` finds those. The search

1. lists the *splits*, which are the sets of parts to give roles of their own;
2. for each split, runs the placing passes (`partition` first), with the warp groups that `groups.py` finds;
3. runs the scheduling passes on that, and has the cost model time a work item. That is slow for a long loop, so there
   it leaves out the splits whose busiest role has clearly more to do than the best one's;
4. keeps the split that is least short of registers, and of those that are equal in this, the fastest. Each warp group
   that a split adds must save a tenth of the time.

    parts: ahead, storer    =>    math | math, ahead | math, storer | math, ahead, storer

The best split then meets a few *variations*, such as one with no role for the vectors. Each try works on a
copy of the program. A schedule that names its roles leaves only one split to try.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from raddle.analysis.nesting import in_loops
from raddle.errors import CompileError
from raddle.ir.core import Program
from raddle.ir.roles import Role
from raddle.locks import cached_property
from raddle.machines.capabilities import HOPPER
from raddle.machines.figures import GpuFigures
from raddle.passes.lower import Candidate
from raddle.passes.roles.parts import ALL_PARTS, PARTS, assignment, other_parts, parts
from raddle.passes.roles.strands import spare_strands, tail
from raddle.passes.schedule import MOST_STRANDS, Schedule
from raddle.targets.nvidia.costs import price
from raddle.targets.nvidia.demands import demands, lone_cycles, product_cycles
from raddle.targets.nvidia.passes.groups import Passes, count_needs, place_with_enough_warps, with_tightest_role
from raddle.targets.nvidia.register_shares import SNUG_EXCESS, register_shares

# A role's *excess* is the registers that a thread needs, as a multiple of those that it can have.
_TIGHT = 1.1  # up to this excess, ptxas may well find a way without spills
_MARGIN = 8  # spare registers, with fewer of which a role has none to give to another
_LIKELY_SPILL = 1.5  # times the modelled time, if no role has any

_WORTH_A_GROUP = 0.9  # of the modelled time, for each warp group that is split off: it thins out the registers
_CLEARLY_FASTER = 0.9  # of the modelled time, for a variation
_MANY_PRODUCTS = 6  # in one loop; from so many on, only the splits that look promising are scheduled
_NO_CHANCE = 1.2  # times the best split's rough time, from which another does not look so
_MOST_HANDED_BACK = 4  # strands, one at a time
_TIE = 1.03  # times the modelled time, up to which the model cannot tell which is faster


class _Try(NamedTuple):
    """What to compile."""

    split: list[str]
    asked: Schedule


class _Rival(NamedTuple):
    """A variation on the best try."""

    choices: _Try
    wins_ties: bool = False  # it is the plainer of the two; otherwise it must be clearly faster


@dataclass
class _Result:
    """A try that has been placed, and perhaps scheduled."""

    choices: _Try
    program: Program
    schedule: Schedule
    excess: float  # before it was scheduled; or the most that is bearable, if that is more
    machine: GpuFigures

    @property
    def final_excess(self) -> float:
        """The excess of the tightest role in the order in which its ops are to run."""
        return with_tightest_role(self.program, self.schedule).excess

    @property
    def total_need(self) -> int:
        """The registers that all the roles need, for one lane of each warp."""
        return sum(role.warps * role.need for role in self.program.computing_roles)

    @cached_property
    def cycles(self) -> float:
        """The modelled time of a work item, raised for each warp group that the split adds."""
        return self._charged(price(self.program, self.schedule, self.machine))

    @cached_property
    def wary_cycles(self) -> float:
        """The same, raised further if the split is likely to spill."""
        return self.cycles * _LIKELY_SPILL if _leaves_no_room(self.program, self.schedule) else self.cycles

    @cached_property
    def rough_cycles(self) -> float:
        """The same for one step, before it is scheduled: what the busiest role takes if it overlaps nothing."""
        busy: defaultdict[Role, float] = defaultdict(float)
        for op in in_loops(self.program.body):
            if op.role and not op.role.fetches and not op.blocks:
                needs = demands(op, op.role, self.machine)
                busy[op.role] += lone_cycles(needs, self.machine)
                if op.kind == "dot":
                    busy[op.role] += product_cycles(needs, self.machine) + self.machine.product_latency
        return self._charged(max(busy.values(), default=0))

    def _charged(self, cycles: float) -> float:
        """This time, raised for each warp group that the split adds."""
        added_groups = sum(self.schedule.roles.get(name, 1) for name in self.choices.split if name != "vectors")
        return cycles / _WORTH_A_GROUP**added_groups


def best_partition(
    prepared: Program, wanted: Schedule, machine: GpuFigures, placing: Passes, scheduling: Passes
) -> Candidate:
    """The program, placed and scheduled with the best set of roles. If no set compiles, it raises the first error."""
    wanted = _without_lost_pin(prepared, wanted)
    asked = wanted.but(narrow=_starts_narrow(prepared, wanted))
    optional = [] if wanted.own_loads else _optional_parts(prepared, asked)  # that allows no second role
    search = _Search(prepared, machine, placing, scheduling)
    splits = _splits(optional) if optional else [[name for name in ALL_PARTS if name in wanted.roles]]
    others = {} if wanted.roles or wanted.own_loads else other_parts(prepared)
    if "partner" in others:  # it takes the place of the roles that run ahead or behind
        splits.append([name for name in optional if name == "vectors"] + ["partner"])
    search.consider([_Try(split, asked) for split in splits])
    if search.best is None:
        raise search.errors[0]

    if shorter := _shortening_ahead(prepared, asked, optional):
        search.consider_each(shorter)
    else:
        search.consider_most_promising(_handing_back(prepared, wanted, search.best))
    for vary in _VARIATIONS:
        if rival := vary(prepared, wanted, search.best):
            search.challenge(rival)
    return search.best.program, search.best.schedule


class _Search:
    """Compiles tries, and remembers the best."""

    def __init__(self, prepared: Program, machine: GpuFigures, placing: Passes, scheduling: Passes) -> None:
        self._prepared = prepared
        self._machine = machine
        self._placing = placing
        self._scheduling = scheduling
        self._prunes = _has_long_loop(prepared)
        self.best: _Result | None = None
        self.errors: list[CompileError] = []

    def consider(self, tries: list[_Try]) -> None:
        """Keeps the try that is least short of registers, and of those that are equal in this, the fastest."""
        drafts = [draft for draft in map(self._place, tries) if draft]
        if len(drafts) > 1 and self._prunes:
            drafts.sort(key=lambda draft: (draft.excess, draft.rough_cycles))
        for draft in drafts:
            result, best = self._schedule(draft), self.best
            if result and (best is None or result.excess < best.excess or result.wary_cycles < best.wary_cycles):
                self.best = result

    def consider_most_promising(self, tries: list[_Try]) -> None:
        """Schedules the try whose rough time is least, if that is less than the best one's, and keeps it if it wins."""
        drafts = [draft for draft in map(self._place, tries) if draft]
        best = self.best
        if best is None or not drafts:
            return
        draft = min(drafts, key=lambda draft: (draft.excess, draft.rough_cycles))
        if draft.rough_cycles < best.rough_cycles:
            self._keep_if_better(self._schedule(draft))

    def consider_each(self, tries: list[_Try]) -> None:
        """Schedules each try, whatever its rough time, and keeps it if it wins."""
        for draft in filter(None, map(self._place, tries)):
            self._keep_if_better(self._schedule(draft, slack=math.inf))

    def _keep_if_better(self, result: _Result | None) -> None:
        """Keeps a scheduled try if it is less short of registers than the best, or faster."""
        best = self.best
        if result and best and (result.excess < best.excess or result.cycles * _TIE < best.cycles):
            self.best = result

    def challenge(self, rival: _Rival) -> None:
        """Keeps this variation if it is less short of registers than the best, clearly faster, or wins a tie."""
        draft = self._place(rival.choices)
        slack = _NO_CHANCE if rival.wins_ties else 1
        result, best = draft and self._schedule(draft, slack), self.best
        if result is None or best is None:
            return
        is_no_tighter = result.final_excess <= best.final_excess and result.total_need <= best.total_need
        is_snug = result.final_excess <= min(SNUG_EXCESS, _bearable(self._machine))
        is_tie = result.cycles <= _TIE * best.cycles and (is_no_tighter or is_snug)
        if result.excess < best.excess or result.cycles < _CLEARLY_FASTER * best.cycles or (is_tie and rival.wins_ties):
            self.best = result

    def _place(self, choices: _Try) -> _Result | None:
        """Runs the placing passes on a try. It returns None if that fails."""
        try:
            placed = place_with_enough_warps(self._prepared, choices.split, choices.asked, self._placing)
        except CompileError as error:
            self.errors.append(error)
            return None
        return _Result(
            choices, placed.program, placed.schedule, max(placed.excess, _bearable(self._machine)), self._machine
        )

    def _schedule(self, draft: _Result, slack: float = _NO_CHANCE) -> _Result | None:
        """Runs the scheduling passes on a placed try. It returns None if that fails, or if the try stands no chance.

        In a long loop, it stands none if its rough time is over `slack` times that of the best.
        """
        best = self.best
        if best and draft.excess > best.excess:
            return None  # it loses however fast it is
        rough_cycles = draft.rough_cycles  # which it remembers from before its ops are moved
        if self._prunes and best and draft.excess == best.excess and rough_cycles > slack * best.rough_cycles:
            return None
        try:
            self._scheduling(draft.program, draft.schedule)
        except CompileError as error:
            self.errors.append(error)
            return None
        count_needs(draft.program)  # again, since scheduling has moved the ops
        return draft


def _bearable(machine: GpuFigures) -> float:
    """The excess that does not count against a split. Only on Hopper can another role make up for one."""
    return _TIGHT if machine.capability == HOPPER else 1


def _leaves_no_room(program: Program, schedule: Schedule) -> bool:
    """Whether several roles have warp groups, and none has registers to spare. Only ptxas knows their needs exactly.

    If one of them then spills, no other split of the registers can help it. Nor can any if a role is already short,
    and has more warps than the others' spare registers would serve.
    """
    shares = register_shares(program, schedule.registers)
    large = [role for role in program.computing_roles if not role.is_less_than_a_group]
    to_give = sum(role.warps * ((shares[role] - role.need) // _MARGIN) for role in large if shares[role] > role.need)
    wanted = max((role.warps for role in large if role.need > shares[role]), default=1)
    return len(large) > 1 and to_give < wanted


def _without_lost_pin(prepared: Program, wanted: Schedule) -> Schedule:
    """The schedule, adapted if it was saved while the source pinned a role that the search would now find by itself.

    That role's counts go to the part that takes its place. The depths are left open, since the channels have changed.
    """
    if not wanted.depths:
        return wanted
    lost = wanted.roles.keys() - assignment(prepared, []).keys() - set(ALL_PARTS)
    spare = other_parts(prepared).keys() - wanted.roles.keys() if len(lost) == 1 else set()
    if not spare:
        return wanted
    names = {lost.pop(): spare.pop()}
    roles = {names.get(name, name): count for name, count in wanted.roles.items()}
    registers = {names.get(name, name): count for name, count in wanted.registers.items()}
    return wanted.but(roles=roles, registers=registers, depths={}, narrow=True)


def _has_long_loop(prepared: Program) -> bool:
    """Whether some loop has so many products that trying its cuts takes most of the time to compile it."""
    return any(sum(op.kind == "dot" for op in loop.body.ops) >= _MANY_PRODUCTS for loop in prepared.find("for"))


def _starts_narrow(prepared: Program, wanted: Schedule) -> bool:
    """Whether the parts are to have narrow borders. They do by default, unless a named role then has no work."""
    if wanted.narrow is not None:
        return wanted.narrow
    named = set(PARTS).intersection(wanted.roles)
    return not named or named.intersection(parts(prepared)) <= parts(prepared, narrow=True).keys()


def _optional_parts(prepared: Program, wanted: Schedule) -> list[str]:
    """The names of the parts among which the search may choose. There are none if the schedule names its roles.

    Nor are there any without products. More blocks on a multiprocessor then give the same overlap for less.
    """
    if wanted.roles or not prepared.find("dot"):
        return []
    return list(parts(prepared, bool(wanted.narrow)))


def _splits(optional: list[str]) -> list[list[str]]:
    """Every set of these parts, the smallest first. The vectors take a warp that would be idle, so each has them."""
    free = [name for name in optional if name == "vectors"]
    costly = [name for name in optional if name != "vectors"]
    splits = []
    for size in range(len(costly) + 1):
        splits += [[*free, *chosen] for chosen in itertools.combinations(costly, size)]
    return splits


# Variations on the best split. Each is given the user's choices, and returns None if it has nothing to try.


def _handing_back(prepared: Program, wanted: Schedule, best: _Result) -> list[_Try]:
    """The tries in which `ahead` hands back one of its strands, two, and so on."""
    split, asked = best.choices
    if wanted.roles or wanted.handed_back is not None or "ahead" not in split:
        return []
    spare = spare_strands(prepared, assignment(prepared, split, bool(asked.narrow))["ahead"])
    return [_Try(split, asked.but(handed_back=count + 1)) for count in range(min(len(spare), _MOST_HANDED_BACK))]


def _shortening_ahead(prepared: Program, asked: Schedule, optional: list[str]) -> list[_Try]:
    """The same, up to the try in which `ahead` hands back its tail too. There are none unless it has a tail.

    With one, it has so much to do and to hold that it may be in no good split until it hands something back.
    """
    if "ahead" not in optional or asked.handed_back is not None:
        return []
    split = [name for name in optional if name in ("vectors", "ahead")]
    ahead = assignment(prepared, split, bool(asked.narrow))["ahead"]
    if not tail(prepared, ahead):
        return []
    strands = len(spare_strands(prepared, ahead))
    counts = [*range(1, min(strands + 1, _MOST_HANDED_BACK)), strands + 1]
    return [_Try(split, asked.but(handed_back=count)) for count in counts if count <= MOST_STRANDS]


def _with_preparer(prepared: Program, wanted: Schedule, best: _Result) -> _Rival | None:
    """A preparer relieves a role that is short of registers. Otherwise a second resident does as well for less."""
    if wanted.roles or best.excess <= _bearable(best.machine) or "preparer" not in other_parts(prepared):
        return None
    return _Rival(_Try(["preparer"], best.choices.asked))


def _without_vectors(prepared: Program, wanted: Schedule, best: _Result) -> _Rival | None:
    """The other roles do the work on short vectors themselves."""
    split, asked = best.choices
    if wanted.roles or "vectors" not in split:
        return None
    return _Rival(_Try([name for name in split if name != "vectors"], asked))


def _with_wide_borders(prepared: Program, wanted: Schedule, best: _Result) -> _Rival | None:
    """The role `ahead` does all that it can, and sends wide matrices."""
    if wanted.roles or wanted.narrow is not None or not prepared.find("dot"):
        return None
    wide = parts(prepared)
    further = set(wide.get("ahead", ())) - set(parts(prepared, narrow=True).get("ahead", ()))
    if all(op.kind == "convert" for op in further):  # each user widens a tile for itself anyway
        return None
    split = [name for name in wide if name == "ahead" or name in best.choices.split]
    return _Rival(_Try(split, wanted.but(narrow=False)))


def _in_written_order(prepared: Program, wanted: Schedule, best: _Result) -> _Rival | None:
    """The loops are not tightened. The author's order is preferred, unless it leaves a role shorter of registers."""
    if wanted.tighten is not None or not best.schedule.tighten:
        return None
    split, asked = best.choices
    return _Rival(_Try(split, asked.but(tighten=False)), wins_ties=True)


_VARIATIONS = (_with_preparer, _without_vectors, _with_wide_borders, _in_written_order)
