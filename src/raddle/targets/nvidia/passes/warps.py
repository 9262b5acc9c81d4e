"""Deals out the warps of a block, and its registers.

The main role takes the first warps. The others follow, largest first, and idle warps fill their last group. Each group
then trades registers with the rest, so that every role has about the same margin over its need.

    math: 8 warps; converter: 4; loader: 1      =>      math 0..7: 184;  converter 8..11: 112;  loader 12: 32
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from raddle.errors import CompileError
from raddle.ir.core import Op, Program, Role
from raddle.ir.facts import Fact
from raddle.ir.layouts import BESIDE_PRODUCT
from raddle.ir.types import round_up
from raddle.machines.hopper import REGISTER_COUNTS, THREAD_REGISTERS
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

WARP_GROUP = 4  # warps that issue a product, and change their register count, together
MOST_WARPS = 32
_FEWEST, _STEP = REGISTER_COUNTS.start, REGISTER_COUNTS.step
_MOST = THREAD_REGISTERS // _STEP * _STEP  # that the compiler gives a thread by setmaxnreg
_FETCHING = (40, 32, _FEWEST)  # what the group of the minor roles can do with, best first
_COPYING = 56  # what ordinary loads, or many arrays, may need
_FAVOUR = 32


def deal_warps(base: int, regions: Sequence[Sequence[int]]) -> tuple[int, list[list[int]]]:
    """The total, and for each region the first warp of each role and then of each idle part.

    Regions run one after another, so their roles, which have these numbers of warps, use the same ones.
    """
    extra, starts = round_up(max(map(sum, regions), default=0), WARP_GROUP), []
    for region in regions:
        short = extra - sum(region)
        padding = [1 << bit for bit in reversed(range(short.bit_length())) if short >> bit & 1]
        sizes = [*region, *padding]
        starts.append([base + sum(n for j, n in enumerate(sizes) if (-n, j) < (-m, i)) for i, m in enumerate(sizes)])
    return base + extra, starts


def share_warps(program: Program, roles: Mapping[Role, list[Op]]) -> dict[Role, list[Op]]:
    """Roles that live inside consecutive loops, and would start at the same warp, become one."""
    loops = (set(op.walk()) for op in program.items.body.ops if op.kind == "for")
    sharers = [role for role in roles if role.name != "math" and not role.minor]
    regions = [[role for role in sharers if loop.issuperset(roles[role])] for loop in loops]
    _, dealt = deal_warps(0, [[role.warps for role in region] for region in regions])
    starts = {role: start for region, starts in zip(regions, dealt) for role, start in zip(region, starts)}
    together = defaultdict(list)
    for role in roles:
        together[starts.get(role, role)].append(role)
    return {
        Role("+".join(role.name for role in group), max(role.warps for role in group)): [
            op for role in group for op in roles[role]
        ]
        for group in together.values()
    }


@compiler_pass(needs=[Fact.ROLES], gives=[Fact.WARPS], decides=["residents"])
def assign_warps(program: Program, schedule: Schedule, target: Target) -> None:
    main = max(program.math_roles, key=lambda role: (role.name == "math", role.warps))
    others = [role for role in program.roles if role is not main]
    program.warps, (starts,) = deal_warps(main.warps, [[role.warps for role in others]])
    for role, start in zip(others, starts):
        role.first_warp = start
    program.residents = schedule.residents = schedule.residents or 1
    threads = 32 * program.warps * program.residents
    launched = min(target.machine.registers // threads, schedule.register_limit or THREAD_REGISTERS, THREAD_REGISTERS)
    program.registers = launched if launched == THREAD_REGISTERS else launched // _STEP * _STEP


def least_registers(program: Program, role: Role) -> int:
    """With fewer, ptxas cannot compile the role at all."""
    widths = [op.result.shape[1 - op.left] for op in program.find("dot", "issue") if op.role is role]
    return round_up(min(256, max(widths)) // 2 + BESIDE_PRODUCT, _STEP) if widths else _FEWEST


def register_shares(
    program: Program, pinned: Mapping[str, int], fetching: int = _FEWEST, favoured: Role | None = None
) -> dict[Role, int]:
    """For each thread of each role. They may come to more than the pool only if the least that each can have does."""
    math, minors = ([role for role in program.roles if role.minor == minor] for minor in (False, True))
    if program.registers == THREAD_REGISTERS and not pinned:
        return dict.fromkeys(program.roles, THREAD_REGISTERS)
    shares = {role: pinned.get(role.name, least_registers(program, role)) for role in math}
    asked = [pinned[role.name] for role in minors if role.name in pinned]
    spare = program.registers // _STEP * _STEP * program.warps - sum(role.warps * n for role, n in shares.items())
    fetching = max([fetching, *(round_up(role.need, _STEP) for role in minors)])
    kept = max(asked, default=max(_FEWEST, min(fetching, spare // WARP_GROUP // _STEP * _STEP))) if minors else 0
    spare -= WARP_GROUP * kept
    free = [role for role in math if role.name not in pinned]
    while free := [role for role in free if shares[role] < _MOST and _STEP * role.warps <= spare]:
        role = max(free, key=lambda role: (role.need + _FAVOUR * (role is favoured) - shares[role], role.warps))
        shares[role] += _STEP
        spare -= _STEP * role.warps
    rest = kept if asked else max(kept, min(_MOST, program.registers, kept + spare // WARP_GROUP))
    return shares | dict.fromkeys(minors, rest)


def check_registers(program: Program, pinned: Mapping[str, int]) -> None:
    """A launch whose roles ask for more than its pool would hang."""
    names = [role.name for role in program.roles]
    if unknown := [name for name in pinned if name not in names]:
        raise CompileError(f"the schedule has registers for {unknown[0]!r}, but the roles are {', '.join(names)}")
    if program.warps > MOST_WARPS:
        bill = ", ".join(f"{role.name} {role.warps}" for role in program.roles)
        raise CompileError(f"a block has at most {MOST_WARPS} warps, and the roles need {bill}", program.position)
    shares = register_shares(program, pinned)
    for role in program.math_roles:
        if shares[role] < (least := least_registers(program, role)):
            raise CompileError(f"the products of the {role.name} role need {least} registers or more", program.position)
    if program.find("dot") and program.registers < (least := 2 * BESIDE_PRODUCT):
        cause = f", and {program.residents} residents leave {program.registers}" * (program.residents > 1)
        raise CompileError(f"a kernel with products needs a register limit of {least} or more{cause}", program.position)
    groups = {role.first_warp // WARP_GROUP: role for role in program.roles}.values()
    asked = sum(32 * round_up(role.warps, WARP_GROUP) * shares[role] for role in groups)
    if asked > (pool := 32 * program.warps * program.registers) or program.registers < _FEWEST:
        bill = ", ".join(f"{role.name} {shares[role]} x {32 * round_up(role.warps, WARP_GROUP)}" for role in groups)
        reason = f"the roles need at least {asked:,} registers ({bill}) and the launch has {pool:,}, so it would hang"
        raise CompileError(reason, program.position)


def register_splits(program: Program, pinned: Mapping[str, int]) -> Iterator[dict[Role, int]]:
    """The splits to try, in turn, for as long as ptxas spills."""
    (first, *leaner), math = _FETCHING[program.warps > 3 * WARP_GROUP :], [x for x in program.roles if not x.minor]
    copying = [_COPYING] if any(role.minor and not role.is_one_thread for role in program.roles) else []
    yield from (register_shares(program, pinned, fetching) for fetching in (first, *copying, *leaner))
    yield from (register_shares(program, pinned, first, role) for role in math if len(math) > 1)
    yield register_shares(program, pinned, _COPYING)
