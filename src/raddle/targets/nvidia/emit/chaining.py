"""Lets a launch overlap its neighbours in a stream, if the runtime asks for that. Only Hopper's code can.

A kernel that follows another may start early, so it waits until that one has ended before it touches any array. One
that leads then lets the next start.

A kernel of one role waits as late as it can. It has then found its work item's indices, which may take several
divisions, while the kernel before it still ran.
"""

from raddle.ir.core import Op, Program
from raddle.ir.ops import KINDS
from raddle.ir.types import int32
from raddle.targets.nvidia.emit.parameters import Parameter
from raddle.targets.nvidia.emit.writer import Writer

LEADS = Parameter("leads")


def first_access(program: Program) -> Op | None:
    """The op of a work item before which a kernel of one role can wait. None if it must wait at its start."""
    if len(program.roles) > 1:
        return None
    (body,) = program.bodies.values()
    accessing = [op for op in body.ops if _may_touch_memory(op)]
    if len(accessing) != 1 or accessing[0].kind != "while":
        return None
    return next(filter(_may_touch_memory, accessing[0].body.ops))


def _may_touch_memory(op: Op) -> bool:
    """Whether the op, or any within it, reads or writes memory."""
    return any(KINDS[each.kind].unit == "memory" for each in op.walk())


def wait(w: Writer, access: Op | None = None) -> None:
    """Writes the wait. The indices of the `access` that follows it are made first. To wait again does nothing."""
    indices = [arg for arg in access.args if arg.op and not arg.shape and arg.dtype == int32] if access else []
    for index in dict.fromkeys(index for index in indices if index.literal is None):
        w.line(f'asm volatile("" ::"r"({w.name(index)}));')
    leads = w.parameter(LEADS, "bool", "leads")
    w.line('asm volatile("griddepcontrol.wait;" ::: "memory");')
    w.line(f'if ({leads}) asm volatile("griddepcontrol.launch_dependents;");')
