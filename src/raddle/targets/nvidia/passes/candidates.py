"""The search for a kernel's roles: which to have, and how many warp groups each gets.

This is where a loop starts to become roles. All its work on tiles could be one role, `math`, fed by a loader. But some
parts of it could run beside the rest, each as a role of its own: `passes/roles/parts.py` finds those. The search

1. lists the *splits*, which are the sets of parts to give roles of their own;
2. for each split, runs the placing passes (`partition` first), adding warp groups until the tiles fit the registers;
3. runs the scheduling passes on that, and has the cost model time a work item;
4. keeps the split that is least short of registers, and of those that are equal in this, the fastest. Each warp group
   that a split adds must save a tenth of the time.

    parts: ahead, storer    =>    math | math, ahead | math, storer | math, ahead, storer

The best split then meets a few *variations*, such as one with no role for the vectors. Each try works on a
copy of the program. A schedule that names its roles leaves only one split to try.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from raddle.errors import CompileError
from raddle.ir.core import Op, Program
from raddle.ir.edit import copy_program
from raddle.ir.limits import MAX_PER_THREAD
from raddle.ir.roles import Role
from raddle.ir.types import cdiv
from raddle.locks import cached_property
from raddle.machines.figures import GpuFigures
from raddle.machines.hopper import MOST_WARPS, WARP_GROUP
from raddle.passes.lower import Candidate
from raddle.passes.roles.parts import ALL_PARTS, PARTS, assignment, other_parts, parts
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.costs import price
from raddle.targets.nvidia.register_shares import check_registers, register_shares
from raddle.targets.nvidia.registers import elements_per_thread, register_need, registers_of
from raddle.targets.nvidia.wgmma import WGMMA

Passes = Callable[[Program, Schedule], None]  # runs a list of passes

# A role's *excess* is the registers that a thread needs, as a multiple of those that it can have.
_TIGHT = 1.1  # up to this excess, ptxas may well find a way without spills
_SNUG = 1.05  # and up to this, once the ops are in their final order, it nearly always does
_HOPELESS = 3  # above this, the kernel is refused

_WORTH_A_GROUP = 0.9  # of the modelled time, for each warp group that is split off: it thins out the registers
_CLEARLY_FASTER = 0.9  # of the modelled time, for a variation
_TIE = 1.03  # times the modelled time, up to which the model cannot tell which is faster
_ONE_GROUP_ELEMENTS = 4096  # the largest tile for which a role without products may be a single warp group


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
    """A try that has been scheduled."""

    choices: _Try
    program: Program
    schedule: Schedule
    excess: float  # before it was scheduled; or `_TIGHT`, if that is more
    machine: GpuFigures

    @property
    def final_excess(self) -> float:
        """The excess of the tightest role in the order in which its ops are to run."""
        return _with_tightest_role(self.program, self.schedule).excess

    @cached_property
    def cycles(self) -> float:
        """The modelled time of a work item, raised for each warp group that the split adds."""
        added_groups = sum(self.schedule.roles.get(name, 1) for name in self.choices.split if name != "vectors")
        return price(self.program, self.schedule, self.machine) / _WORTH_A_GROUP**added_groups


class _Placed(NamedTuple):
    """A program after the placing passes, with the role that is shortest of registers."""

    program: Program
    schedule: Schedule
    tightest: Role
    share: int  # the registers that a thread of that role can have

    @property
    def excess(self) -> float:
        """That of the tightest role, or 1 if every role has what it needs."""
        return max(1, self.tightest.need / self.share)


def best_partition(
    prepared: Program, wanted: Schedule, machine: GpuFigures, placing: Passes, scheduling: Passes
) -> Candidate:
    """The program, placed and scheduled with the best set of roles. If no set compiles, it raises the first error."""
    wanted = _without_lost_pin(prepared, wanted)
    asked = wanted.but(narrow=_starts_narrow(prepared, wanted))
    optional = _optional_parts(prepared, asked)
    search = _Search(prepared, machine, placing, scheduling)
    for split in _splits(optional) if optional else [[name for name in ALL_PARTS if name in wanted.roles]]:
        search.consider(_Try(split, asked))
    if search.best is None:
        raise search.errors[0]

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
        self.best: _Result | None = None
        self.errors: list[CompileError] = []

    def consider(self, choices: _Try) -> None:
        """Keeps this try if it is less short of registers than the best so far, or else faster."""
        result, best = self._compile(choices), self.best
        if result and (best is None or result.excess < best.excess or result.cycles < best.cycles):
            self.best = result

    def challenge(self, rival: _Rival) -> None:
        """Keeps this variation if it is less short of registers than the best, clearly faster, or wins a tie."""
        result, best = self._compile(rival.choices), self.best
        if result is None or best is None:
            return
        is_tie = result.cycles <= _TIE * best.cycles and result.final_excess <= max(best.final_excess, _SNUG)
        if result.excess < best.excess or result.cycles < _CLEARLY_FASTER * best.cycles or (is_tie and rival.wins_ties):
            self.best = result

    def _compile(self, choices: _Try) -> _Result | None:
        """Places and schedules a try. It returns None if that fails, or is shorter of registers than the best."""
        try:
            placed = _place_with_enough_warps(self._prepared, choices.split, choices.asked, self._placing)
            excess = max(placed.excess, _TIGHT)
            if self.best and excess > self.best.excess:
                return None  # it loses however fast it is
            self._scheduling(placed.program, placed.schedule)
        except CompileError as error:
            self.errors.append(error)
            return None
        _count_needs(placed.program)  # again, since scheduling has moved the ops
        return _Result(choices, placed.program, placed.schedule, excess, self._machine)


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


def _in_halves(prepared: Program, wanted: Schedule, best: _Result) -> _Rival | None:
    """One other role takes about half of the work, in place of those that run ahead or behind.

    A preparer is tried only where registers are short. Otherwise a second resident gives the same overlap for less.
    """
    split, asked = best.choices
    if wanted.roles or not (others := other_parts(prepared)):
        return None
    if "preparer" in others and best.excess <= _TIGHT:
        return None
    return _Rival(_Try([name for name in split if name == "vectors"] + list(others), asked))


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


_VARIATIONS = (_in_halves, _without_vectors, _with_wide_borders, _in_written_order)


# Warp groups and registers.


def _place_with_enough_warps(prepared: Program, split: list[str], wanted: Schedule, placing: Passes) -> _Placed:
    """Places a copy of the program with this split. While a role is short of registers, it tries more warp groups.

    More groups have fewer elements of each tile in a thread, but also fewer registers. So the last try may not be best.
    If that role cannot have more, a part's role goes down to one group, which leaves more registers for each thread.
    """
    untried = _group_counts_by_role(prepared, split, wanted)
    shrinkable = [name for name in split if name not in wanted.roles and name in untried]
    tries: list[_Placed] = []
    while True:
        program = copy_program(prepared)
        schedule = wanted.but(roles={name: counts[0] for name, counts in untried.items()})
        placing(program, schedule)
        _count_needs(program)
        try:
            check_registers(program, schedule.registers)
        except CompileError:
            if tries:
                break  # the block has no room for so many warps
            raise
        placed = _with_tightest_role(program, schedule)
        tries.append(placed)
        names = placed.tightest.name.split("+")  # roles that share their warps have become one
        can_grow = [name for name in names if len(untried[name]) > 1]
        can_shrink = [name for name in shrinkable if name not in names and untried[name][0] == 2]
        has_got_worse = len(tries) > 1 and placed.excess > tries[-2].excess
        if placed.excess == 1 or has_got_worse or not (can_grow or can_shrink):
            break
        if can_grow:
            untried[can_grow[0]].pop(0)
        else:
            untried[can_shrink[0]] = [1]

    best = min(tries, key=lambda placed: placed.excess)
    _refuse_hopeless_need(best)
    _refuse_huge_tiles(best.program)
    return best


def _group_counts_by_role(prepared: Program, split: list[str], wanted: Schedule) -> dict[str, list[int]]:
    """For each role, by name, the numbers of warp groups to try in turn."""
    counts = {name: _group_counts(ops) for name, ops in assignment(prepared, split, bool(wanted.narrow)).items()}
    first_total = sum(own[0] for name, own in counts.items() if name != "vectors")
    is_crowded = first_total * WARP_GROUP > MOST_WARPS // 2
    for name, own in counts.items():
        if name == "vectors":
            counts[name] = [1]
        elif is_crowded and name != "math":
            counts[name] = sorted({1, *own})  # it starts small
    for name, count in wanted.roles.items():
        counts[name] = [count]
    return counts


def _group_counts(ops: list[Op]) -> list[int]:
    """The numbers of warp groups worth trying for a role with these ops, best first."""
    products = [op for op in ops if op.kind == "dot"]
    if products:
        # Each wgmma makes one strip of the result's rows, and the groups should have equally many.
        strips = max(cdiv(op.result.shape[op.left], WGMMA.rows) for op in products)
        even = [groups for groups in (2, 3, 4) if strips % groups == 0]
        return even or [min(strips, 2)]
    largest = max(value.size for op in ops for value in (*op.args, *op.results))
    return [1, 2, 4] if largest <= _ONE_GROUP_ELEMENTS else [2, 4]


def _count_needs(program: Program) -> None:
    """Tells each computing role how many registers a thread of it needs."""
    for role in program.computing_roles:
        role.need = register_need(program.body, role)


def _with_tightest_role(program: Program, schedule: Schedule) -> _Placed:
    """Shares out the registers, and finds the role that needs the most for what it gets."""
    shares = register_shares(program, schedule.registers)
    tightest = max(program.computing_roles, key=lambda role: role.need / shares[role])
    return _Placed(program, schedule, tightest, shares[tightest])


def _refuse_hopeless_need(placed: _Placed) -> None:
    """Refuses a program that would spill most of a role's tiles. The error points at the largest."""
    if placed.excess <= _HOPELESS:
        return
    role = placed.tightest
    own = [value for op in placed.program.body.walk() for value in op.results if value.role is role]
    largest = max(own, key=registers_of)
    raise CompileError(
        f"the {role.name} role needs about {role.need} registers a thread and can have {placed.share}; "
        f"this tile of shape {largest.shape} alone takes {registers_of(largest)}. Use smaller tiles",
        largest.source.position,
    )


def _refuse_huge_tiles(program: Program) -> None:
    """Refuses a tile of which one thread has too many elements.

    A role's need does not show them all: index tiles, and tiles that are consumed as they are read, count no registers.
    """
    for op in program.body.walk():
        for tile in op.results:
            if elements_per_thread(tile) > MAX_PER_THREAD:
                raise CompileError(
                    f"a thread is limited to {MAX_PER_THREAD:,} elements of a tile, "
                    f"and shape {tile.shape} gives it more. Use smaller tiles",
                    op.position,
                )
