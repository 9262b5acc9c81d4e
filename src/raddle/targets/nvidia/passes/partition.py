"""Makes the roles, and gives each op on tiles to one of them.

It assumes a schedule that names each computing role with its number of warp groups. `candidates.py` tries several.
It guarantees that the program has its roles, and that accesses to an array which must keep their order have barriers.
The ops stay in one sequence, each marked with its role. `split_roles` makes a program for each role much later.

    x = load a[..]              x = load@loader a[..]
    w = convert x       =>      w = convert@converter x
    y = dot w, ..               y = dot@math w, ..

| Op                                                    | Role                                                    |
| ----------------------------------------------------- | ------------------------------------------------------- |
| One that the source pins with `rd.role`               | That role                                               |
| One in a part that the schedule splits off            | That part's, such as `vectors`, `ahead` or `storer`     |
| Any other work on tiles                               | `math`                                                  |
| The load of a product's operand, or of joined windows | `loader`, by TMA; where TMA cannot address it, `copier` |
| A load of gathered rows                               | `gatherer`, by `cp.async`                               |
| Another load that is worth fetching ahead             | `loader`, if TMA can address it                         |
| Any other load of an array that is only read; a view  | None yet: it goes with its users                        |
| A scalar or an index tile                             | None: each role recomputes those that it needs          |
"""

from collections.abc import Collection

from raddle.analysis.flow import operand_chains
from raddle.analysis.nesting import in_loops
from raddle.analysis.values import viewed
from raddle.errors import CompileError
from raddle.ir.copying import CopyMethod
from raddle.ir.core import Op, Program
from raddle.ir.facts import Fact
from raddle.ir.roles import Role
from raddle.ir.segments import segments_of
from raddle.passes.manager import compiler_pass
from raddle.passes.roles.accesses import order_accesses
from raddle.passes.roles.parts import ALL_PARTS, WORTH_STREAMING, assignment, clear_pins, other_parts, parts
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.copying import registers_for_indices
from raddle.targets.nvidia.passes.warps import share_warps
from raddle.targets.target import Target

# The elements of a tile that is worth fetching ahead between products, which would wait for a plain load.
_WORTH_FETCHING = 32
_BESIDE_INDICES = 32  # registers that a thread of the gatherer needs


@compiler_pass(needs=[Fact.ORIENTED], gives=[Fact.ROLES], decides=["narrow", "handed_back", "own_loads"])
def partition(program: Program, schedule: Schedule, target: Target) -> None:
    """Makes the computing roles that the schedule names and the fetching roles that the loads need; deals out ops."""
    split = [name for name in ALL_PARTS if name in schedule.roles]
    schedule.narrow, schedule.own_loads = bool(schedule.narrow), bool(schedule.own_loads)
    schedule.handed_back = schedule.handed_back or 0
    ops_by_name = assignment(program, split, schedule.narrow, schedule.handed_back)
    _check_schedule(program, schedule, target, ops_by_name)
    clear_pins(program)

    ops_by_role = {_math_role(name, schedule, target): ops for name, ops in ops_by_name.items()}
    ops_by_role = share_warps(program, ops_by_role)
    for role, ops in ops_by_role.items():
        for op in ops:
            op.role = role

    fetchers = [_fetching_role(method, target, ops_by_role) for method in target.copy_methods]
    _assign_loads(program, fetchers, stream=bool(schedule.stream))
    if schedule.compact is not False:
        _free_slices_of_fetched_operands(program)

    # A computing role that was given only loads may have lost them all to the fetching roles.
    working = [role for role, ops in ops_by_role.items() if any(op.role is role for op in ops)]
    fetchers = _needed_fetchers(program, fetchers)
    _deal_small_warps(fetchers, ops_by_role, target)
    if schedule.own_loads:
        _lend_warps(program, fetchers, working)
    _count_needs_of_gatherer(program)
    program.roles = fetchers + working
    order_accesses(program)


def _check_schedule(program: Program, schedule: Schedule, target: Target, role_names: Collection[str]) -> None:
    """Refuses a schedule that has another target's choices, or roles that this kernel cannot have."""
    for choice in target.lacking_choices:
        if getattr(schedule, choice):
            raise CompileError(f"{target.machine.name} has no such choice as {choice}", program.position)
    for name in schedule.roles:
        if name not in role_names:
            optional = parts(program, bool(schedule.narrow)) | other_parts(program)
            possible = ", ".join(dict.fromkeys([*assignment(program, []), *optional]))
            reason = f"the schedule has a role {name!r}, but for this kernel `roles` may name only {possible}"
            reason += "; the compiler adds the roles that fetch"
            raise CompileError(reason, program.position)
    if schedule.roles.get("vectors", 1) > 1:
        raise CompileError("the vectors role is one warp, so its count in a schedule is 1", program.position)


def _math_role(name: str, schedule: Schedule, target: Target) -> Role:
    """A new role with as many warp groups as the schedule gives it. The vectors have a single warp."""
    if name == "vectors":
        return Role(name, 1)
    return Role(name, schedule.roles[name] * target.matrix.warps)


def _fetching_role(method: CopyMethod, target: Target, computing_roles: Collection[Role]) -> Role:
    """A new role that copies by this method. It has one warp so far."""
    if method is target.copy_methods[0]:
        return Role("loader", 1, method)
    if not method.is_asynchronous:
        return Role("copier", 1, method)
    is_pinned_too = any(role.name == "gatherer" for role in computing_roles)
    return Role("gatherer.1" if is_pinned_too else "gatherer", 1, method)


def _deal_small_warps(fetchers: list[Role], computing_roles: Collection[Role], target: Target) -> None:
    """The roles of less than a warp group share one. This gives what is left of it to those whose threads all copy."""
    taken = sum(role.warps for role in (*fetchers, *computing_roles) if role.is_less_than_a_group)
    copying = [role for role in fetchers if not role.is_one_thread]
    if copying:
        copying[-1].warps += target.matrix.warps - taken  # of two, the one that waits for its loads needs them more


def _lend_warps(program: Program, fetchers: list[Role], computing: list[Role]) -> None:
    """Gives the loader the warps of the one computing role, or refuses roles for which that cannot be."""
    if len(fetchers) > 1 or len(computing) > 1 or any(op.attrs["window"].rows for op in program.find("load")):
        reason = "own_loads needs one computing role, and no load that is gathered or that cp.async cannot do"
        raise CompileError(reason, program.position)
    for loader in fetchers:
        loader.host, loader.warps = computing[0], computing[0].warps


def _count_needs_of_gatherer(program: Program) -> None:
    """Says how many registers the role that gathers rows needs, if there is one. Chunks have many more indices."""
    for load in program.find("load"):
        rows = load.attrs["window"].rows
        if rows and rows.chunk and load.role:
            load.role.need = (load.role.need or _BESIDE_INDICES) + registers_for_indices(rows, load.role.warps)


def _needed_fetchers(program: Program, fetchers: list[Role]) -> list[Role]:
    """The fetching roles that have a load. The loader is there whenever another is, since it picks the work items."""
    used = {op.role for op in program.find("load")}
    if used.isdisjoint(fetchers):
        return []
    return [role for role in fetchers if role in used or role is fetchers[0]]


def _assign_loads(program: Program, fetchers: list[Role], *, stream: bool) -> None:
    """Gives the fetching roles the loads of products' operands, and with `stream`, others that are worth it.

    A fetching role runs ahead of the stores, so it gets no load of an array that the kernel writes.
    """
    operands = {viewed(arg) for op in program.find("dot") for arg in op.args[:2]}
    become_operands = operand_chains(program.body)
    written = program.written
    looped = in_loops(program.body)
    if not any(op.kind == "dot" for op in looped):
        looped = {}  # the work items are then the loop that matters

    for load in filter(_may_be_fetched, program.find("load")):
        is_written = load.attrs["window"].array in written
        if load.attrs["window"].rows:
            load.role = next(role for role in fetchers if _obstacle(role, load, program) is None)
        elif load.attrs["window"].is_joined:
            _fetch_operand(program, load, fetchers)
        elif load.result in operands:
            if is_written:
                _note_slow_operand(program, load, "the kernel also writes this array")
            else:
                _fetch_operand(program, load, fetchers)
        elif stream and operands and not is_written and (load in looped or not looped):
            _stream(program, load, fetchers[0], in_loop=load in looped, becomes_operand=load.result in become_operands)


def _free_slices_of_fetched_operands(program: Program) -> None:
    """Takes the role from each slice by which a product reads a fetched tile. As a view, it goes with its users."""
    for product in program.find("dot"):
        for tile in product.args[:2]:
            fetcher = viewed(tile).role
            while fetcher and fetcher.fetches and tile is not viewed(tile):
                tile.source.role = None
                tile = tile.source.args[0]


def _may_be_fetched(load: Op) -> bool:
    """Whether the load is of more than one element, and is not one that the vectors role does for itself."""
    return load.result.size > 1 and not (load.role and load.role.is_less_than_a_group)


def _fetch_operand(program: Program, load: Op, fetchers: list[Role]) -> None:
    """Gives the load to the first role whose copy method can do it. The user hears what kept it from a faster one."""
    load.role = next(role for role in fetchers if _obstacle(role, load, program) is None)
    if obstacle := _obstacle(fetchers[0], load, program):
        _note_slow_operand(program, load, obstacle)


def _stream(program: Program, load: Op, loader: Role, *, in_loop: bool, becomes_operand: bool) -> None:
    """Gives the loader a load for vector work, if fetching it ahead pays and the loader's copy method can do it."""
    is_large = load.result.size >= WORTH_STREAMING
    delays_products = in_loop and load.result.size >= _WORTH_FETCHING
    if not (is_large or becomes_operand or delays_products):
        return
    obstacle = _obstacle(loader, load, program)
    if obstacle is None:
        load.role = loader
    elif is_large and becomes_operand:
        _note_slow_operand(program, load, obstacle)


def _obstacle(fetcher: Role, load: Op, program: Program) -> str | None:
    """Why this fetching role cannot do the load, or None if it can."""
    assert fetcher.copy_method is not None
    obstacles = (fetcher.copy_method.obstacle(segment, program) for segment in segments_of(load))
    return next(filter(None, obstacles), None)


def _note_slow_operand(program: Program, load: Op, reason: str) -> None:
    """Has the user warned that TMA does not fetch this tile."""
    program.slow_paths.append(f"{load.position}: an operand is fetched by ordinary loads: {reason}")
