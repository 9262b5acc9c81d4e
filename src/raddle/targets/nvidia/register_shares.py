"""Shares out the registers of a block among its roles.

Every thread is launched with the same number, and together those are the block's *pool*. Each warp group then trades
registers with the rest, by setmaxnreg, so that every role has about the same margin over its need. The roles of less
than a warp group lie together in the last one, and so have one count between them. Only Hopper trades.

    16 warps of 128     =>      math, 8 warps: 184;  converter, 4 warps: 112;  loader, in the last 4: 32
"""

from collections.abc import Iterator, Mapping

from raddle.errors import CompileError
from raddle.ir.core import Program
from raddle.ir.roles import Role
from raddle.ir.types import round_up
from raddle.machines.capabilities import HOPPER
from raddle.machines.hopper import MOST_WARPS, REGISTER_COUNTS, THREAD_REGISTERS, WARP_GROUP, WARP_LANES
from raddle.targets.nvidia.wgmma import BESIDE_PRODUCT, WGMMA

UNSPILLED_EXCESS = 1.06  # of the registers that a role needs over those that it has, up to which ptxas finds a way
SNUG_EXCESS = 1.05  # the same, up to which a choice may count on that, once the ops are in their final order

_STEP = REGISTER_COUNTS.step
_FEWEST = REGISTER_COUNTS.start
_MOST = THREAD_REGISTERS // _STEP * _STEP  # that the compiler gives a thread by setmaxnreg

# What to offer the last warp group, where that has the fetching roles.
_FETCHING = (40, 32, _FEWEST)  # best first
_FETCHING_IF_CROWDED = (32, _FEWEST)
_ROOMY_WARPS = 3 * WARP_GROUP  # a block with more is crowded
_COPYING = 56  # what plain loads, or many arrays, may need
_INDEXING = 88  # and a loader that looks up many addresses for each tile

_FAVOUR = 32  # registers that a favoured role is taken to need beyond its count
_PLENTY = 64  # spare registers, with which a role is not the one that spills, if another has fewer
_LEAST_LAUNCH_WITH_PRODUCTS = 2 * BESIDE_PRODUCT


def whole_steps(registers: int) -> int:
    """Rounds a count down to a multiple of the step in which threads get registers."""
    return registers // _STEP * _STEP


def least_registers(program: Program, role: Role) -> int:
    """The count below which ptxas cannot compile the role at all: one wgmma's accumulator, and some more."""
    widths = [op.result.shape[1 - op.left] for op in program.find("dot", "issue") if op.role is role]
    if not widths or program.capability != HOPPER:
        return _FEWEST
    columns = min(max(widths), WGMMA.columns[-1])
    accumulator = WGMMA.rows * columns // (WGMMA.warps * WARP_LANES)
    return round_up(accumulator + BESIDE_PRODUCT, _STEP)


def register_shares(
    program: Program, pinned: Mapping[str, int], fetching: int = _FEWEST, favoured: Role | None = None
) -> dict[Role, int]:
    """The registers of each thread of each role. They exceed the pool only if the least that each can have does.

    The schedule has `pinned` the counts of some roles. The roles of less than a warp group get `fetching` or their
    need, if there is room. The others then take what is left, and the `favoured` one takes more than its part.
    """
    if program.capability != HOPPER or (program.registers == THREAD_REGISTERS and not pinned):
        return dict.fromkeys(program.roles, program.registers)
    large = [role for role in program.roles if not role.is_less_than_a_group]
    small = [role for role in program.roles if role.is_less_than_a_group]

    # `spare` counts one lane of each warp: a role's count costs it that many for each of the role's warps.
    shares = {role: pinned.get(role.name, least_registers(program, role)) for role in large}
    spare = whole_steps(program.registers) * program.warps - sum(role.warps * count for role, count in shares.items())

    small_pins = [pinned[role.name] for role in small if role.name in pinned]
    if small_pins:
        small_share = max(small_pins)
    elif small:
        wanted = max(fetching, *(round_up(role.need, _STEP) for role in small))
        small_share = max(_FEWEST, min(wanted, whole_steps(spare // WARP_GROUP)))
    else:
        small_share = 0
    spare -= WARP_GROUP * small_share

    takers = [role for role in large if role.name not in pinned]
    spare = _deal_for_products(shares, takers, spare)
    spare = _deal_spare(shares, takers, spare, favoured)
    if not small_pins:  # they take what nobody else could
        small_share = max(small_share, min(_MOST, program.registers, small_share + spare // WARP_GROUP))
    return shares | dict.fromkeys(small, small_share)


def _deal_for_products(shares: dict[Role, int], takers: list[Role], spare: int) -> int:
    """Raises the takers' shares to what their products need, if there is enough for all. Returns what is left."""
    raised = {role: max(shares[role], round_up(role.product_need, _STEP)) for role in takers}
    cost = sum(role.warps * (count - shares[role]) for role, count in raised.items())
    if cost > spare or any(count not in REGISTER_COUNTS for count in raised.values()):
        return spare
    shares.update(raised)
    return spare - cost


def _deal_spare(shares: dict[Role, int], takers: list[Role], spare: int, favoured: Role | None) -> int:
    """Raises the takers' shares a step at a time, always that of the neediest. Returns what is still spare."""

    def neediness(role: Role) -> tuple[int, int]:
        need = role.need + _FAVOUR if role is favoured else role.need
        return need - shares[role], role.warps

    while True:
        takers = [role for role in takers if shares[role] < _MOST and _STEP * role.warps <= spare]
        if not takers:
            return spare
        neediest = max(takers, key=neediness)
        shares[neediest] += _STEP
        spare -= _STEP * neediest.warps


def register_splits(program: Program, pinned: Mapping[str, int]) -> Iterator[dict[Role, int]]:
    """The ways to share out the registers, to be tried in turn for as long as ptxas spills."""
    usual, *leaner = _offers_for_fetching(program)
    first = register_shares(program, pinned, usual)
    yield first

    # Threads that each move their part of a tile need more than one that only instructs TMA.
    if any(role.fetches and not role.is_one_thread for role in program.roles):
        yield register_shares(program, pinned, _COPYING)
    for fetching in leaner:
        if _relieves(shares := register_shares(program, pinned, fetching), first):
            yield shares
    for shares in _favouring_each(program, pinned):
        if all(role.need <= UNSPILLED_EXCESS * count for role, count in shares.items()):
            yield shares


def other_splits(program: Program, pinned: Mapping[str, int]) -> Iterator[dict[Role, int]]:
    """The ways that are left when none of those is enough. They may take from a role that the model says is short."""
    yield from _favouring_each(program, pinned)
    yield register_shares(program, pinned, _COPYING)
    generous = register_shares(program, pinned, _INDEXING)
    if all(role.need <= count for role, count in generous.items()):
        yield generous
    if all(role.is_one_thread for role in program.roles if role.is_less_than_a_group):
        leanest = {role.name: _FEWEST for role in program.roles if role.is_one_thread}
        yield from _favouring_each(program, {**leanest, **pinned})


def _favouring_each(program: Program, pinned: Mapping[str, int]) -> list[dict[Role, int]]:
    """If several roles have warp groups: for each of those, the shares in which it has more than its part."""
    usual = _offers_for_fetching(program)[0]
    large = [role for role in program.roles if not role.is_less_than_a_group]
    return [register_shares(program, pinned, usual, favoured=role) for role in large if len(large) > 1]


def _offers_for_fetching(program: Program) -> tuple[int, ...]:
    """What to offer the last warp group, best first."""
    return _FETCHING_IF_CROWDED if program.warps > _ROOMY_WARPS else _FETCHING


def _relieves(shares: Mapping[Role, int], usual: Mapping[Role, int]) -> bool:
    """Whether these shares give more than the usual ones to a role that may be the one that spills."""
    large = [role for role in usual if not role.is_less_than_a_group]
    suspects = [role for role in large if usual[role] < role.need + _PLENTY] or large
    return any(shares[role] > usual[role] for role in suspects)


def check_registers(program: Program, pinned: Mapping[str, int]) -> None:
    """Refuses roles that a block has too few warps or registers for, and pins for roles that it lacks."""
    names = [role.name for role in program.roles]
    for name in pinned:
        if name not in names:
            raise CompileError(f"the schedule has registers for {name!r}, but the roles are {', '.join(names)}")
    if program.warps > MOST_WARPS:
        bill = ", ".join(f"{role.name} {role.warps}" for role in program.roles)
        raise CompileError(f"a block has at most {MOST_WARPS} warps, and the roles need {bill}", program.position)
    shares = register_shares(program, pinned)
    _check_products_fit(program, shares)
    _check_pool(program, shares)


def _check_products_fit(program: Program, shares: Mapping[Role, int]) -> None:
    """Refuses a role, or a launch, that has too few registers for ptxas to compile its products."""
    for role in program.computing_roles:
        least = least_registers(program, role)
        if shares[role] < least:
            raise CompileError(f"the products of the {role.name} role need {least} registers or more", program.position)
    if program.find("dot") and program.registers < _LEAST_LAUNCH_WITH_PRODUCTS:
        reason = f"a kernel with products needs a register limit of {_LEAST_LAUNCH_WITH_PRODUCTS} or more"
        if program.residents > 1:
            reason += f", and {program.residents} residents leave {program.registers}"
        raise CompileError(reason, program.position)


def _check_pool(program: Program, shares: Mapping[Role, int]) -> None:
    """Refuses shares that come to more than the pool. The launch would hang, waiting for registers."""
    by_first_group = {role.first_warp // WARP_GROUP: role for role in program.roles}  # of those that share one, any
    threads = {role: WARP_LANES * round_up(role.warps, WARP_GROUP) for role in by_first_group.values()}
    asked = sum(shares[role] * count for role, count in threads.items())
    pool = WARP_LANES * program.warps * program.registers
    if asked > pool or program.registers < _FEWEST:
        bill = ", ".join(f"{role.name} {shares[role]} x {count}" for role, count in threads.items())
        reason = f"the roles need at least {asked:,} registers ({bill}) and the launch has {pool:,}, so it would hang"
        raise CompileError(reason, program.position)
