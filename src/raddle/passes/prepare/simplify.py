"""Puts a traced program into the form that the other passes expect, and refuses what they cannot compile.

It assumes that `expand` has run. Afterwards:

- the body is some scalar ops and one `parallel` op;
- every product has operands of a type that the matrix unit takes, and no extent of 1;
- nothing is dead or computed twice;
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


@compiler_pass(needs=[Fact.EXPANDED], gives=[Fact.SIMPLE])
def simplify(program: Program, schedule: Schedule, target: Target) -> None:
    """Runs the steps in turn. Dead ops go first, so that a kernel is refused only for what it needs."""
    remove_dead(program.body)
    _check_gathers(program)
    _check_atomics(program, target)
    _check_moves(program, target)
    make_one_work_loop(program)
    expand_thin_products(program.body)
    widen_operands(program, target.matrix)
    carry_addresses(program)
    remove_redundant(program)
    scale_after_adding(program.body, target.matrix)
    add_negated_products(program.body, target.matrix)
    accumulate_in_products(program.body, target.matrix)


def _check_gathers(program: Program) -> None:
    """Refuses a gather from an array that the kernel writes."""
    written = program.written
    for op in program.find("gather"):
        if op.attrs["array"] in written:
            raise CompileError("an array that the kernel writes cannot be indexed by a tile; use rd.span", op.position)


def _check_atomics(program: Program, target: Target) -> None:
    """Refuses an atomic store on a target that has none, and any other kind of access to its array."""
    atomics = {op.attrs["window"].array: op.attrs["atomic"] for op in program.find("store") if "atomic" in op.attrs}
    for op in program.find("load", "store"):
        how = atomics.get(op.attrs["window"].array)
        if how is None:
            continue
        if "atomic" not in op.attrs:
            action = "adds to" if how == "add" else "raises"
            raise CompileError(f"an array that rd.atomic_{how} {action} cannot be read or assigned to", op.position)
        if op.attrs["atomic"] != how:
            raise CompileError("one array cannot take both rd.atomic_add and rd.atomic_max", op.position)
        if not target.adds_atomically:
            raise CompileError(f"{target.machine.name} has no rd.atomic_{how}", op.position)


def _check_moves(program: Program, target: Target) -> None:
    """Refuses scatters, and moves of elements within a tile, unless threads hold the tiles."""
    if target.holds_tiles_in_registers:
        return
    name = target.machine.name
    for op in program.find("take", "store"):
        if op.kind == "take":
            reason = f"{name} cannot move the elements of a computed tile, as a reshape, a join, a sort or a scan does"
            raise CompileError(reason, op.position)
        if op.attrs["window"].scattered:
            raise CompileError(f"{name} cannot store at a tile of indices, or a tile of over two axes", op.position)
