"""Says when the search is to try cutting a kernel's widest tiles into columns."""

from collections.abc import Iterator

from raddle.ir.core import Op, Program
from raddle.ir.ops import KINDS
from raddle.ir.types import cdiv
from raddle.targets.nvidia.passes.columns.group import Axis, Group, Uncuttable, widest_group
from raddle.targets.nvidia.passes.place.slices import SLICE_STEP
from raddle.targets.nvidia.register_shares import register_shares
from raddle.targets.nvidia.search import Choices, Situation
from raddle.targets.nvidia.wgmma import WGMMA

_WIDEST_INSTRUCTION = WGMMA.columns[-1]  # columns
_WIDEST_PART = 384  # columns of one strip, beyond which a warp group has too few registers
_MOST_PARTS = 3  # with more, the block's registers run out before a group's do


def suggest_columns(situation: Situation) -> Iterator[Choices]:
    """Suggests numbers of parts, with the common work beside the first or in a role of its own.

    The products are as written: the warp groups of one role can share the columns of a transposed one.
    """
    wanted = situation.wanted
    if wanted.roles or wanted.columns == 1:
        return
    try:
        group = widest_group(situation.prepared)
    except Uncuttable:
        return
    has_common_work = _has_costly_common_work(situation.prepared, group)
    for count in [wanted.columns] if wanted.columns else _part_counts(group, situation):
        choices = {"columns": count, "transposed": []}
        if not wanted.columns or situation.best is None:
            yield choices
        if has_common_work:  # its products would hold a slot into the next step, for which the parts leave no room
            yield choices | {"overlap": False}
        if has_common_work and wanted.common_role is None:
            yield choices | {"common_role": True}


def _part_counts(group: Group, situation: Situation) -> range:
    """Returns the numbers of parts that are worth trying.

    There are some only if a product is a single strip of rows, which one warp group would have to hold and to wait for.
    It must also fill a whole instruction, unless registers are short.
    """
    rows = [tile.shape[0] for tile, number in group.made if tile.kind == "dot" and number == 1]
    least_width = 2 * SLICE_STEP if _is_one_group_short_of_registers(situation) else _WIDEST_INSTRUCTION
    if min(rows) > WGMMA.rows or group.width < least_width:
        return range(0)
    fewest = max(2, cdiv(group.width, _WIDEST_PART))
    most = max(2, cdiv(group.width, _WIDEST_INSTRUCTION))
    return range(min(fewest, _MOST_PARTS), min(most, _MOST_PARTS) + 1)


def _is_one_group_short_of_registers(situation: Situation) -> bool:
    """Whether the best candidate so far has a role of one warp group that needs more than it can have."""
    if situation.best is None:
        return False
    program, schedule = situation.best
    shares = register_shares(program, schedule.registers)
    return any(role.warps == WGMMA.warps and role.need > shares[role] for role in program.computing_roles)


def _has_costly_common_work(program: Program, group: Group) -> bool:
    """Whether a product, or a special function of a matrix, is left outside the parts."""

    def is_costly(op: Op) -> bool:
        return KINDS[op.kind].unit in ("matrix", "special") and len(op.result.shape) == 2 and min(op.result.shape) > 1

    def is_cut(op: Op) -> bool:
        return op in group.joins or any(Axis(op.result, number) in group.made for number in (0, 1))

    return any(is_costly(op) and not is_cut(op) for op in program.body.walk())
