"""Says when the search is to try cutting a kernel's widest tiles: into parts for roles, or pieces for work items."""

from collections.abc import Iterator

from raddle.ir.core import Op, Program
from raddle.ir.edit import copy_program
from raddle.ir.ops import KINDS
from raddle.ir.roles import Role
from raddle.ir.types import cdiv
from raddle.passes.manager import run
from raddle.targets.nvidia.passes.columns.group import Group, Uncuttable, widest_group
from raddle.targets.nvidia.passes.columns.pieces import group_for_pieces, split_items
from raddle.targets.nvidia.passes.orient import orient
from raddle.targets.nvidia.passes.park import parking
from raddle.targets.nvidia.passes.place.slices import SLICE_STEP
from raddle.targets.nvidia.register_shares import register_shares
from raddle.targets.nvidia.search import Choices, Situation
from raddle.targets.nvidia.wgmma import WGMMA

_WIDEST_INSTRUCTION = WGMMA.columns[-1]  # columns
_WIDEST_PART = 384  # columns of one strip, beyond which a warp group has too few registers
_MOST_PARTS = 3  # with more, the block's registers run out before a group's do
_PIECES = (2, 3, 4)
_MOST_FOR_ONE_TILE = 0.75  # of a multiprocessor's registers
_SHORT = 1.1  # of the registers that a role needs over those that it has, from which on it is likely to spill


def suggest_cuts(situation: Situation) -> Iterator[Choices]:
    """Suggests parts, and then pieces. They are rivals, so neither is tried on top of a win by the other."""
    yield from _parts(situation)
    yield from _pieces(situation)


def _parts(situation: Situation) -> Iterator[Choices]:
    """Suggests numbers of parts, with the common work beside the first or in a role of its own.

    The products are as written, since the warp groups of one role can share the columns of a transposed one. But the
    kernel may itself be written transposed, as `v.T @ p` is. So if the best candidate is short of registers, the
    products are also tried as that has them.
    """
    _, wanted, best, _ = situation
    if wanted.roles or wanted.columns == 1:
        return
    yield from _parts_if_transposed(situation, [])
    if best and best[1].transposed and _roles_short_of_registers(situation):
        yield from _parts_if_transposed(situation, best[1].transposed)


def _parts_if_transposed(situation: Situation, transposed: list[int]) -> Iterator[Choices]:
    """Suggests parts, with just these products transposed."""
    program, wanted, best, target = situation
    try:
        if transposed or wanted.pieces not in (None, 1):
            program = copy_program(program)
            run([split_items, orient], program, wanted.but(transpose=None, transposed=transposed), target)
        group = widest_group(program)
    except Uncuttable:
        return
    has_common_work = _has_costly_common_work(program, group)
    for count in [wanted.columns] if wanted.columns else _part_counts(group, situation):
        choices = {"columns": count, "transposed": transposed}
        if not wanted.columns or best is None:
            yield choices
        if has_common_work:  # its products would hold a slot into the next step, for which there may be no room
            yield choices | {"overlap": False}
        if has_common_work and wanted.common_role is None:
            for parked in [{}, *parking(situation)]:  # that role has few registers in which to keep an operand
                yield {**choices, "common_role": True, **parked}


def _pieces(situation: Situation) -> Iterator[Choices]:
    """Suggests the fewest pieces in which the widest tiles may fit the registers, if the whole ones do not.

    A piece may in turn be better off cut into parts, or with other products transposed.
    """
    program, wanted, best, target = situation
    if wanted.roles or wanted.pieces:
        return
    largest = max((op.result.size for op in program.find("dot")), default=0)
    room = _MOST_FOR_ONE_TILE * target.machine.registers
    if largest <= room and not _roles_short_of_registers(situation):
        return
    count = next((count for count in _PIECES if largest / count <= room and _can_cut(program, count)), None)
    if count is None:
        return
    yield {"pieces": count}
    if wanted.transposed is not None:  # the orientation that suits the whole tiles may not suit a piece
        yield {"pieces": count, "transposed": None}
    elif best is None or best[1].transposed:
        yield {"pieces": count, "transposed": []}
    for choices in _parts(Situation(program, wanted.but(pieces=count), None, target)):
        yield {"pieces": count, **choices}


def _can_cut(program: Program, count: int) -> bool:
    """Whether a work item can be cut into so many pieces."""
    try:
        group_for_pieces(program, count)
    except Uncuttable:
        return False
    return True


def _part_counts(group: Group, situation: Situation) -> range:
    """Returns the numbers of parts that are worth trying.

    There are some only if the products are a single strip of rows, which one warp group would have to hold and to wait
    for. They must also fill a whole instruction, unless registers are short.
    """
    products = [(tile.source, number) for tile, number in group.made if tile.kind == "dot"]
    rows = [op.result.shape[op.left] for op, number in products if number != op.left]
    is_short = any(role.warps == WGMMA.warps for role in _roles_short_of_registers(situation))
    least_width = 2 * SLICE_STEP if is_short else _WIDEST_INSTRUCTION
    if max(rows) > WGMMA.rows or group.width < least_width:
        return range(0)
    fewest = max(2, cdiv(group.width, _WIDEST_PART))
    most = max(2, cdiv(group.width, _WIDEST_INSTRUCTION))
    return range(min(fewest, _MOST_PARTS), min(most, _MOST_PARTS) + 1)


def _roles_short_of_registers(situation: Situation) -> list[Role]:
    """Returns the roles of the best candidate so far that need clearly more registers than they can have."""
    if situation.best is None:
        return []
    program, schedule = situation.best
    shares = register_shares(program, schedule.registers)
    return [role for role in program.computing_roles if role.need > _SHORT * shares[role]]


def _has_costly_common_work(program: Program, group: Group) -> bool:
    """Whether a product, or a special function of a matrix, is left outside the parts."""

    def is_costly(op: Op) -> bool:
        return KINDS[op.kind].unit in ("matrix", "special") and len(op.result.shape) == 2 and min(op.result.shape) > 1

    return any(is_costly(op) and not group.cuts(op) for op in program.body.walk())
