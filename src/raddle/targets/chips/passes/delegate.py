"""Roles, where the matrix unit works in the scratchpad: one thread commands it, and teams of workers do the rest.

Loads that are worth a DMA go to a loader, or to the control role too if both units take commands from one queue.

    k = load keys[..]               k = load@control keys[..]
    s = dot q, k        =>          s = dot@control q, k
    p = exp2 s                      p = exp2@math s
"""

from raddle.analysis.nesting import in_loops
from raddle.analysis.values import viewed
from raddle.errors import CompileError
from raddle.ir.core import Op, Program, Role
from raddle.ir.facts import Fact
from raddle.machines import Machine
from raddle.passes.manager import compiler_pass
from raddle.passes.roles.accesses import order_accesses
from raddle.passes.roles.parts import WORTH_STREAMING, assignment, clear_pins
from raddle.passes.schedule import Schedule
from raddle.targets.chips.units import DMA
from raddle.targets.target import Target

_FOR_REGISTERS = ("transpose", "prefetch", "turns", "hold", "staging", "register_limit", "registers")


@compiler_pass(
    needs=[Fact.SIMPLE],
    gives=[Fact.ROLES],
    decides=["persistent", "cluster", "band", "dynamic", "pack", "queue", "turns", "hold"],
)
def delegate(program: Program, schedule: Schedule, target: Target) -> None:
    machine = target.machine
    _check_choices(program, schedule, machine)
    control = Role("control", 1, DMA, lockstep=True)
    loader = control if machine.shared_queue else Role("loader", 1, DMA, lockstep=True)
    shares = {"math": list[Op]()} | assignment(program, [])
    clear_pins(program)
    teams = [Role(name, 1, lockstep=True) for name in shares]
    for role, ops in zip(teams, shares.values()):
        for op in ops:
            op.role = control if op.kind == "dot" else role
    for op in _worth_a_copy(program, bool(schedule.stream)):
        op.role = loader
    used = {op.role for op in program.body.walk()}
    teams = [role for role in teams if role in used] or teams[:1]
    if len(teams) > machine.workers:
        reason = f"this kernel has {len(teams)} roles for vector work, and {machine.name} has {machine.workers} workers"
        raise CompileError(reason, program.position)
    program.roles = [*(role for role in dict.fromkeys([loader, control]) if role in used), *teams]
    order_accesses(program)
    schedule.persistent, schedule.cluster = True, 1
    schedule.turns = schedule.hold = False
    schedule.band = schedule.band or 1  # 0 asks for the rows that fit in L2, and there is no L2
    if schedule.dynamic is None:  # the residents' teams may differ in size
        schedule.dynamic = program.roles[0].commands_units and machine.most_residents > 1
    if schedule.pack is None:
        schedule.pack = machine.most_residents > 1
    program.queue = schedule.queue = schedule.queue or machine.queue_depth


def _check_choices(program: Program, schedule: Schedule, machine: Machine) -> None:
    unmet = [choice for choice in ("roles", *_FOR_REGISTERS) if getattr(schedule, choice)]
    unmet += ["cluster"] * (schedule.cluster == 2)
    if unmet := unmet + ["persistent"] * (schedule.persistent is False):
        reason = f"{machine.name} has no such choice as {unmet[0]}={getattr(schedule, unmet[0])!r}"
        raise CompileError(reason, program.position)
    if (schedule.queue or 1) > machine.queue_depth:
        raise CompileError(f"the queue of {machine.name} holds {machine.queue_depth} commands", program.position)


def _worth_a_copy(program: Program, stream: bool) -> list[Op]:
    """The operands, and the large tiles that a loop or a row of items goes through. Workers load the rest."""
    operands = {viewed(arg) for op in program.find("dot") for arg in op.args[:2]}
    looped, written, found = in_loops(program.body), program.written, []
    for op in program.find("load"):
        window = op.attrs["window"]
        streamed = stream and op.result.size >= WORTH_STREAMING and (op in looped or not looped)
        if (streamed or op.result in operands) and window.array not in written:
            if window.array.storage().inner in window.axes:
                found.append(op)
            else:
                reason = f"no axis of the tile is contiguous in {window.array.name}"
                program.slow_paths.append(f"{op.position}: a tile is fetched by the workers: {reason}")
    return found
