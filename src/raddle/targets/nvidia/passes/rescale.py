"""Scales a loaded matrix anew for each use, in place of keeping the scaled one.

It assumes a simplified program.
It guarantees the same results, to the last bit.

A matrix of float32 takes twice the room of the 16-bit one that was loaded, which stays in its slot anyway. Kept for a
second use, it fills the registers meanwhile, and ties both uses to one role. Making it again is one multiplication.

    kb = mul (convert k), beta              a = convert (mul (convert k), beta)
    a = convert kb                  =>      b = convert (mul (mul (convert k), beta), e)
    b = convert (mul kb, e)
"""

from raddle.analysis.values import is_matrix, viewed
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import clone, rebuild, remove_dead, users
from raddle.ir.facts import Fact
from raddle.ir.types import HALVES, float32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target


@compiler_pass(needs=[Fact.SIMPLE], before=[Fact.ORIENTED], gives=[])
def rescale(program: Program, schedule: Schedule, target: Target) -> None:
    """Gives each use of such a matrix its own copy, in the loops that have several products."""
    if schedule.compact is False:
        return
    uses = users(program.body)
    repeated: set[Value] = set()
    for loop in program.find("for"):
        if sum(op.kind == "dot" for op in loop.body.ops) > 1:
            plain = {op for op in loop.body.ops if not op.blocks and not op.role}
            scaled = [op.result for op in loop.body.ops if op in plain and _scales_a_load(op, program)]
            repeated.update(tile for tile in scaled if len(set(uses[tile])) > 1 and plain.issuperset(uses[tile]))
    if not repeated:
        return
    for op, build in rebuild(program.body):
        copies: dict[Value, Value] = {}
        build.ops += clone([tile.source for tile in dict.fromkeys(op.args) if tile in repeated], copies)
        op.args = [copies.get(arg, arg) for arg in op.args]
        build.ops.append(op)
    remove_dead(program.body)


def _scales_a_load(op: Op, program: Program) -> bool:
    """Whether it multiplies a widened matrix, from an array that is only read, by a vector or a scalar."""
    if op.kind != "mul" or op.result.dtype != float32 or not is_matrix(op.result):
        return False
    matrices = [arg for arg in op.args if is_matrix(arg)]
    if len(matrices) != 1 or matrices[0].kind != "convert":
        return False
    narrow = viewed(matrices[0].source.args[0])
    return (
        narrow.kind == "load" and narrow.dtype in HALVES and narrow.source.attrs["window"].array not in program.written
    )
