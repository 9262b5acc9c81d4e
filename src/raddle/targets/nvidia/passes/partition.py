"""Gives each op on tiles to a role. Scalars and index tiles are nobody's: each role recomputes those that it needs.

A load that feeds the matrix unit goes to the loader, which drives the copy engine, or to the copier's ordinary loads
where that cannot address it. A pinned op goes to its role. Of the rest, the schedule may split off the parts below,
and what remains is the math role's.

    x = load a[..]              x = load@loader a[..]
    w = convert x       =>      w = convert@converter x
    y = dot w, ..               y = dot@math w, ..
"""

from raddle.analysis.flow import operand_chains
from raddle.analysis.nesting import in_loops
from raddle.analysis.values import viewed
from raddle.errors import CompileError
from raddle.ir.core import Op, Program, Role
from raddle.ir.facts import Fact
from raddle.ir.types import cdiv
from raddle.passes.manager import compiler_pass
from raddle.passes.roles.accesses import order_accesses
from raddle.passes.roles.parts import PARTS, WORTH_STREAMING, assignment, clear_pins, parts
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.copying import PLAIN_LOADS, TMA, copy_engine_obstacle
from raddle.targets.nvidia.passes.warps import WARP_GROUP, share_warps
from raddle.targets.target import Target

_WORTH_FETCHING = 32  # the same, between products, which would wait for an ordinary load


def group_counts(ops: list[Op]) -> list[int]:
    """The numbers of warp groups worth trying for a role with these ops, best first."""
    if products := [op for op in ops if op.kind == "dot"]:
        strips = max(cdiv(op.result.shape[op.left], 64) for op in products)
        return [n for n in (2, 3, 4) if strips % n == 0] or [min(strips, 2)]
    largest = max(value.size for op in ops for value in (*op.args, *op.results))
    return [1, 2, 4] if largest <= 4096 else [2, 4]


@compiler_pass(needs=[Fact.ORIENTED], gives=[Fact.ROLES])
def partition(program: Program, schedule: Schedule, target: Target) -> None:
    if unmet := [choice for choice in ("pack", "queue") if getattr(schedule, choice)]:
        raise CompileError(f"{target.machine.name} has no such choice as {unmet[0]}", program.position)
    shares = assignment(program, [name for name in PARTS if name in schedule.roles])
    if unknown := [name for name in schedule.roles if name not in shares]:
        known = ", ".join(dict.fromkeys([*assignment(program, []), *parts(program)]))
        raise CompileError(
            f"the schedule has a role {unknown[0]!r}, but this kernel's can be {known}", program.position
        )
    if schedule.roles.get("vectors", 1) > 1:
        raise CompileError("the vectors role is one warp, so its count in a schedule is 1", program.position)
    roles = {Role(name, 1 if name == "vectors" else WARP_GROUP * schedule.roles[name]): x for name, x in shares.items()}
    clear_pins(program)
    roles = share_warps(program, roles)
    for role, ops in roles.items():
        for op in ops:
            op.role = role
    program.roles = _assign_fetches(program, bool(schedule.stream), WARP_GROUP - 1 - sum(role.minor for role in roles))
    program.roles += [role for role, ops in roles.items() if any(op.role is role for op in ops)]
    order_accesses(program)


def _assign_fetches(program: Program, stream: bool, copying_warps: int) -> list[Role]:
    loader, copier = Role("loader", 1, TMA), Role("copier", copying_warps, PLAIN_LOADS)
    operands = {viewed(arg) for op in program.find("dot") for arg in op.args[:2]}
    chains, written = operand_chains(program.body), program.written
    looped = in_loops(program.body)
    looped = looped if any(op.kind == "dot" for op in looped) else {}  # or else the items are the loop
    for op in (op for op in program.find("load") if op.result.size > 1 and not (op.role and op.role.minor)):
        fresh = op.attrs["window"].array in written
        if op.result in operands:
            obstacle = "the kernel also writes this array" if fresh else copy_engine_obstacle(op, program)
            op.role = op.role if fresh else copier if obstacle else loader
            if obstacle:
                program.slow_paths.append(f"{op.position}: an operand is fetched by ordinary loads: {obstacle}")
        elif stream and operands and not fresh and (op in looped or not looped):
            large, prepared = op.result.size >= WORTH_STREAMING, op.result in chains
            waited_for = op in looped and op.result.size >= _WORTH_FETCHING
            if (large or prepared or waited_for) and (obstacle := copy_engine_obstacle(op, program)) is None:
                op.role = loader
            elif large and prepared:
                program.slow_paths.append(f"{op.position}: an operand is fetched by ordinary loads: {obstacle}")
    used = {op.role for op in program.find("load")}
    return [loader, copier] if copier in used else [loader] if loader in used else []
