"""The search among schedules: what to give up so that a kernel fits, which roles to have, and how large."""

import itertools
import math
from collections.abc import Callable

from raddle.errors import CompileError
from raddle.ir.core import Program, Role
from raddle.ir.edit import copy_program
from raddle.ir.layouts import Registers
from raddle.ir.limits import MAX_PER_THREAD
from raddle.machines import Machine
from raddle.passes.lower import Candidate
from raddle.passes.roles.parts import PARTS, assignment, parts
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.costs import item_cycles
from raddle.targets.nvidia.passes.partition import group_counts
from raddle.targets.nvidia.passes.warps import MOST_WARPS, WARP_GROUP, check_registers, register_shares
from raddle.targets.nvidia.registers import register_need, registers_of

Passes = Callable[[Program, Schedule], None]  # runs some of them

_HOPELESS = 3  # times the registers that a thread can have
_TIGHT = 1.1  # up to here, ptxas may well find a way
_WORTH_A_GROUP = 0.9  # of the modelled time, for each warp group that is split off: it thins out the registers


def best_partition(
    simple: Program, wanted: Schedule, machine: Machine, placing: Passes, scheduling: Passes
) -> Candidate:
    """Tries splitting off each set of parts, unless the schedule names roles. Spills count before time.

    The vectors take a warp that would be idle, so they are always split off. Without products nothing is: more
    blocks on a multiprocessor then give the same overlap for less.
    """
    names = [] if wanted.roles or not simple.find("dot") else list(parts(simple))
    free, costly = [name for name in names if name == "vectors"], [name for name in names if name != "vectors"]
    extra = [[*free, *split] for count in range(len(costly) + 1) for split in itertools.combinations(costly, count)]
    errors, best, best_score = [], None, (float("inf"), 0.0)
    for split in extra if names else [[name for name in PARTS if name in wanted.roles]]:
        try:
            excess, (program, schedule) = _sized(simple, split, wanted, placing)
            excess = max(excess, _TIGHT)
            if excess <= best_score[0]:
                scheduling(program, schedule)
                added = sum(schedule.roles.get(name, 1) for name in split)
                time = item_cycles(program.items.body, machine) / _WORTH_A_GROUP**added if names else 0
                if (excess, time) < best_score:
                    best, best_score = (program, schedule), (excess, time)
                    _count_needs(program)
        except CompileError as error:
            errors.append(error)
    if best is None:
        raise errors[0]
    return best


def _sized(simple: Program, split: list[str], wanted: Schedule, placing: Passes) -> tuple[float, Candidate]:
    """Placed, with warp groups added to a role while it needs more registers than it can have: by what factor."""
    options = {name: group_counts(ops) for name, ops in assignment(simple, split).items()}
    if sum(counts[0] for name, counts in options.items() if name != "vectors") > MOST_WARPS // WARP_GROUP // 2:
        options = {name: counts if name == "math" else sorted({1, *counts}) for name, counts in options.items()}
    options |= {name: [1] for name in options if name == "vectors"}
    options |= {name: [count] for name, count in wanted.roles.items()}
    tried: list[tuple[float, Role, int, Program, Schedule]] = []
    while True:
        program, schedule = copy_program(simple), wanted.but(roles={name: n[0] for name, n in options.items()})
        placing(program, schedule)
        _count_needs(program)
        try:
            check_registers(program, schedule.registers)
        except CompileError:
            if tried:
                break
            raise
        shares = register_shares(program, schedule.registers)
        role = max(program.math_roles, key=lambda role: role.need / shares[role])
        tried.append((max(1, role.need / shares[role]), role, shares[role], program, schedule))
        growing = [name for name in role.name.split("+") if len(options[name]) > 1]
        if tried[-1][0] == 1 or not growing:
            break
        options[growing[0]].pop(0)
    excess, role, share, program, schedule = min(tried, key=lambda attempt: attempt[0])
    if excess > _HOPELESS:
        largest = max((x for op in program.body.walk() for x in op.results if x.role is role), key=registers_of)
        raise CompileError(
            f"the {role.name} role needs about {role.need} registers a thread and can have {share}; "
            f"this tile of shape {largest.shape} alone takes {registers_of(largest)}. Use smaller tiles",
            largest.source.position,
        )
    for op in program.body.walk():  # index tiles, and tiles that are consumed as they are read, count no registers
        for x in op.results:
            if isinstance(x.place, Registers) and math.prod(x.place.counts(x.shape)) > MAX_PER_THREAD:
                reason = (
                    f"a thread is limited to {MAX_PER_THREAD:,} elements of a tile, and shape {x.shape} gives it more"
                )
                raise CompileError(f"{reason}. Use smaller tiles", op.position)
    return excess, (program, schedule)


def _count_needs(program: Program) -> None:
    for role in program.math_roles:
        role.need = register_need(program.body, role)
