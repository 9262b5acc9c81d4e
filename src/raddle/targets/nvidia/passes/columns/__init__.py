"""Cuts a kernel's widest tiles into parts by their columns, and gives each part to a role of its own.

A role's warp groups divide the rows of its tiles, 64 to each. So a sum of 64 x 512 would fall to one group, which has
too few registers for it. But its columns are independent, and two roles can have half each.

It assumes that no op has a role yet, but for the user's pins, and that products know their left operands.
It guarantees the same results, but for the order of a sum across the parts. The parts' ops are pinned to their roles.
The *common* work, which has none of those columns, is done once, and the parts get its results through channels.

    p = exp2 s                      p = exp2 s
    y = dot p, v, acc       =>      y0 = dot@math p, v[:, :256], acc0
                                    y1 = dot@columns1 p, v[:, 256:], acc1

`group.py` finds the tiles that are cut together, `cutting.py` rewrites the program, and `suggest.py` says when to try.
`pieces.py` makes such a cut for work items, in place of roles.
"""

from raddle.errors import CompileError
from raddle.ir.core import Program, literal
from raddle.ir.facts import Fact
from raddle.ir.roles import Role
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.columns.cutting import Part, cut
from raddle.targets.nvidia.passes.columns.group import widest_group
from raddle.targets.nvidia.passes.place.slices import SLICE_STEP
from raddle.targets.target import Target


@compiler_pass(needs=[Fact.ORIENTED], before=[Fact.ROLES], gives=[], decides=["columns", "common_role"])
def split_columns(program: Program, schedule: Schedule, target: Target) -> None:
    """Cuts the widest products, and all that shares their columns, into as many parts as the schedule asks for."""
    schedule.columns = schedule.columns or 1
    schedule.common_role = bool(schedule.common_role) and schedule.columns > 1
    if schedule.columns == 1:
        return
    group = widest_group(program)
    if group.width < schedule.columns * SLICE_STEP:
        reason = f"{group.width} columns are too few for {schedule.columns} parts, since each has {SLICE_STEP} or more"
        raise CompileError(reason, group.position)

    roles = [Role(f"columns{number}") for number in range(schedule.columns)]
    if not schedule.common_role:
        roles[0] = Role("math")
    spans = _spans(group.width, schedule.columns)
    cut(program, group, [Part(role, literal(span.start), len(span)) for role, span in zip(roles, spans)])


def _spans(width: int, count: int) -> list[range]:
    """Returns the columns of each part. They start where products can read them in place, and the last is widest."""
    steps = width // SLICE_STEP
    starts = [steps * number // count * SLICE_STEP for number in range(count)]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], width])]
