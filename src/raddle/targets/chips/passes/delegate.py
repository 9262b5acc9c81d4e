"""Roles, where the matrix unit works in the scratchpad: one thread commands it, and teams of workers do the rest.

It assumes a simplified program, whose only roles are those that the source pins.
It guarantees that each product, each load that is worth a DMA, and each op of vector work has a role.

Loads that are worth a DMA go to a loader, or to the control role too if both units take commands from one queue.

    k = load keys[..]               k = load@control keys[..]
    s = dot q, k        =>          s = dot@control q, k
    p = exp2 s                      p = exp2@math s
"""

from raddle.analysis.nesting import in_loops
from raddle.analysis.values import viewed
from raddle.errors import CompileError
from raddle.ir.core import Op, Program
from raddle.ir.facts import Fact
from raddle.ir.roles import Role
from raddle.machines.figures import ChipFigures
from raddle.passes.manager import compiler_pass
from raddle.passes.roles.accesses import order_accesses
from raddle.passes.roles.parts import WORTH_STREAMING, assignment, clear_pins
from raddle.passes.schedule import Schedule
from raddle.targets.chips.instructions import chip_of, most_teams
from raddle.targets.chips.units import DMA
from raddle.targets.target import Target

# Choices that mean something only where warps hold tiles in registers.
_FOR_REGISTERS = (
    "roles",
    "transpose",
    "transposed",
    "common_role",
    "narrow",
    "shuffle",
    "tighten",
    "handed_back",
    "prefetch",
    "warp_grid",
    "evict_first",
    "lead",
    "turns",
    "hold",
    "staging",
    "register_limit",
    "registers",
)


@compiler_pass(
    needs=[Fact.SIMPLE],
    gives=[Fact.ROLES],
    decides=["persistent", "cluster", "band", "dynamic", "pack", "queue", "turns", "hold"],
)
def delegate(program: Program, schedule: Schedule, target: Target) -> None:
    """Gives out the roles, and fills in the choices that follow from the machine."""
    machine = target.machine
    _check_choices(program, schedule, machine)
    _give_roles(program, schedule, machine)
    order_accesses(program)
    _fill_in_choices(program, schedule, machine)


def _check_choices(program: Program, schedule: Schedule, machine: ChipFigures) -> None:
    """Refuses a schedule that asks for what this machine lacks."""
    unmet = [choice for choice in _FOR_REGISTERS if getattr(schedule, choice)]
    unmet += [choice for choice in ("pieces", "columns", "cluster") if getattr(schedule, choice) not in (None, 1)]
    if schedule.persistent is False:
        unmet.append("persistent")
    if unmet:
        reason = f"{machine.name} has no such choice as {unmet[0]}={getattr(schedule, unmet[0])!r}"
        raise CompileError(reason, program.position)
    if (schedule.queue or 1) > machine.queue_depth:
        raise CompileError(f"the queue of {machine.name} holds {machine.queue_depth} commands", program.position)


def _give_roles(program: Program, schedule: Schedule, machine: ChipFigures) -> None:
    """Marks ops with their roles, and lists the roles that have work: the loader, the control role, and the teams."""
    control = Role("control", 1, DMA, lockstep=True)
    loader = control if machine.shared_queue else Role("loader", 1, DMA, lockstep=True)
    shares: dict[str, list[Op]] = {"math": []}  # that team comes first, even if all the work is pinned to others
    shares.update(assignment(program, split=[]))
    clear_pins(program)

    teams = [Role(name, 1, lockstep=True) for name in shares]  # `pack` gives them their real numbers of workers
    for team in teams:
        for op in shares[team.name]:
            op.role = control if op.kind == "dot" else team
    for op in _loads_for_dma(program, machine, stream=bool(schedule.stream)):
        op.role = loader

    busy = {op.role for op in program.body.walk()}
    commanders = [role for role in dict.fromkeys([loader, control]) if role in busy]
    teams = [team for team in teams if team in busy] or teams[:1]
    if len(teams) > machine.workers:
        reason = f"this kernel has {len(teams)} roles for vector work, and {machine.name} has {machine.workers} workers"
        raise CompileError(reason, program.position)
    program.roles = commanders + _joined(program, teams, most_teams(machine))


def _joined(program: Program, teams: list[Role], most: int) -> list[Role]:
    """The first `most` teams. The last of them takes over the work of any others."""
    kept, others = teams[:most], teams[most:]
    for op in program.body.walk():
        if op.role in others:
            op.role = kept[-1]
    program.notes += [f"a team of its own for the role {team.name}" for team in others]
    return kept


def _loads_for_dma(program: Program, machine: ChipFigures, stream: bool) -> list[Op]:
    """The operands and, with `stream`, the large tiles that a loop or a row of items goes through.

    Workers load the rest. One that is worth a DMA, but that no DMA can address, is noted as a slow path.
    """
    operands = {viewed(arg) for op in program.find("dot") for arg in op.args[:2]}
    looped = in_loops(program.body)
    written = program.written
    found = []
    for op in program.find("load"):
        window = op.attrs["window"]
        repeats = op in looped or not looped  # with no loop, the items are the loop
        is_streamed = stream and repeats and op.result.size >= WORTH_STREAMING
        if window.array in written or not (is_streamed or op.result in operands):
            continue
        if reason := _why_no_dma(op, machine):
            program.slow_paths.append(f"{op.position}: a tile is fetched by the workers: {reason}")
        else:
            found.append(op)
    return found


def _why_no_dma(load: Op, machine: ChipFigures) -> str | None:
    """Why the DMA cannot do this load, or None if it can."""
    window, tile, chip = load.attrs["window"], load.result, chip_of(machine)
    if window.array.storage().inner not in window.axes:
        return f"no axis of the tile is contiguous in {window.array.name}"
    side = machine.matrix_tile
    is_of_blocks = tile.dtype.name in machine.operand_types and [size % side for size in tile.shape] == [0, 0]
    if chip and chip.copies_blocks and not is_of_blocks:
        return f"the DMA of {machine.name} moves only whole blocks of {side} x {side} {machine.operand_types[0]}"
    return None


def _fill_in_choices(program: Program, schedule: Schedule, machine: ChipFigures) -> None:
    """Sets the choices that these machines leave no room for, and those that the schedule leaves open."""
    schedule.persistent = True
    schedule.cluster = 1
    schedule.turns = False
    schedule.hold = False
    schedule.band = schedule.band or 1  # 0 asks for the rows that fit in L2, and there is no L2

    has_residents = machine.most_residents > 1
    if schedule.dynamic is None:  # the residents' teams may differ in size, and so in speed
        schedule.dynamic = has_residents and program.roles[0].is_one_thread  # which can draw the items
    if schedule.pack is None:
        schedule.pack = has_residents
    schedule.queue = schedule.queue or machine.queue_depth
    program.queue = schedule.queue
