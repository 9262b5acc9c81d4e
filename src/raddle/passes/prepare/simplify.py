"""Puts a traced program into the form that the other passes expect, and refuses what they cannot compile.

It assumes that `expand` has run. Afterwards:

- the body is some scalar ops and one `parallel` op;
- every product has operands of a type that the matrix unit takes, and no extent of 1;
- nothing is dead or computed twice, and tiles have at most two axes;
- a sum of a product and a tile is one op, where the target gains by that.

    t = dot a, b            =>      y = dot a, b, x
    y = add x, t
"""

from raddle.errors import CompileError
from raddle.ir.core import Program
from raddle.ir.edit import remove_dead
from raddle.ir.facts import Fact
from raddle.passes.manager import compiler_pass
from raddle.passes.prepare.addresses import carry_addresses
from raddle.passes.prepare.products import (
    accumulate_in_products,
    add_negated_products,
    expand_thin_products,
    scale_after_adding,
    widen_operands,
)
from raddle.passes.prepare.redundancy import remove_redundant
from raddle.passes.prepare.work_loop import make_one_work_loop
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_MOST_AXES = 2  # of a tile


@compiler_pass(needs=[Fact.EXPANDED], gives=[Fact.SIMPLE])
def simplify(program: Program, schedule: Schedule, target: Target) -> None:
    """Runs the steps in turn. Dead ops go first, so that a kernel is refused only for what it needs."""
    remove_dead(program.body)
    _check_gathers(program)
    _check_atomic_adds(program, target)
    make_one_work_loop(program)
    expand_thin_products(program.body)
    widen_operands(program, target.matrix)
    carry_addresses(program)
    remove_redundant(program)
    scale_after_adding(program.body, target.matrix)
    add_negated_products(program.body, target.matrix)
    accumulate_in_products(program.body, target.matrix)
    _check_ranks(program)


def _check_gathers(program: Program) -> None:
    """Refuses a gather from an array that the kernel writes."""
    written = program.written
    for op in program.find("gather"):
        if op.attrs["array"] in written:
            raise CompileError("an array that the kernel writes cannot be indexed by a tile; use rd.span", op.position)


def _check_atomic_adds(program: Program, target: Target) -> None:
    """Refuses `rd.atomic_add` on a target that has none, and any other access to an array that it adds to."""
    added_to = {op.attrs["window"].array for op in program.find("store") if "atomic" in op.attrs}
    for op in program.find("load", "store"):
        if op.attrs["window"].array not in added_to:
            continue
        if "atomic" not in op.attrs:
            raise CompileError("an array that rd.atomic_add adds to cannot be read or assigned to", op.position)
        if not target.adds_atomically:
            raise CompileError(f"{target.machine.name} has no rd.atomic_add", op.position)


def _check_ranks(program: Program) -> None:
    """Refuses a tile with too many axes."""
    for op in program.body.walk():
        if any(len(value.shape) > _MOST_AXES for value in op.results):
            raise CompileError("a tile has at most two axes; index the others with integers", op.position)
