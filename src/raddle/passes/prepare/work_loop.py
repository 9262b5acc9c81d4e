"""A step of `simplify`: makes the body some scalar ops and one loop over work items.

A kernel with no `rd.parallel` becomes one item. Otherwise what lies outside the loop moves into each item, and only the
scalars that give the loop's extents stay.

    w = load weights                    parallel n
    parallel n                  =>        w = load weights
      store y, w                          store y, w
"""

from raddle.analysis.flow import computed_by_math
from raddle.errors import CompileError
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import clone, remove_dead, substitute
from raddle.ir.types import int32


def make_one_work_loop(program: Program) -> None:
    """Makes the last op of the body a `parallel` that holds all the work. It assumes that no op is dead."""
    if not program.body.ops:
        raise CompileError("this kernel stores nothing", program.position)
    loops = program.find("parallel")
    if not loops:
        item = Block([Value(int32)], program.body.ops)
        program.body.ops = [Op("parallel", [literal(1)], [], program.position, blocks=[item])]
        return
    items = loops[0]
    outside = [op for op in program.body.ops if op is not items]
    _check_outside(program, outside)
    _copy_into_items(program, items, outside)
    _prune_outside(program, items, outside)
    _check_extents(program, items)


def _check_outside(program: Program, outside: list[Op]) -> None:
    """Refuses a second loop over items, and whatever else outside the loop would mean something else in each item."""
    written = program.written
    for op in outside:
        if op.kind == "parallel":
            raise CompileError("a kernel has one rd.parallel loop; move this one to a kernel of its own", op.position)
        accessed = {inner.attrs["window"].array for inner in op.walk() if inner.kind in ("load", "store")}
        if not accessed.isdisjoint(written):
            raise CompileError("an array that the kernel writes can be used only inside rd.parallel", op.position)


def _copy_into_items(program: Program, items: Op, outside: list[Op]) -> None:
    """Makes each item start with a copy of the ops outside the loop, and use that copy's values."""
    renamed: dict[Value, Value] = {}
    copies = clone(outside, renamed)
    substitute(items.body, renamed)
    if any(op.kind == "record" for op in Block(ops=outside).walk()):
        _run_at_least_one_item(program, items)
    items.body.ops[:0] = copies


def _run_at_least_one_item(program: Program, items: Op) -> None:
    """Gives a loop with no items one that skips the body, so that prints and checks from outside it still run."""
    build = Builder([], items.position)
    least = items.args[0]
    for extent in items.args[1:]:
        least = build("minimum", least, extent)
    has_items = build("lt", 0, least)
    items.args = [build("where", has_items, extent, 1) for extent in items.args]
    items.body.ops = [Op("if", [has_items], [], items.position, blocks=[Block(ops=items.body.ops), Block()])]
    at = program.body.ops.index(items)
    program.body.ops[at:at] = build.ops


def _prune_outside(program: Program, items: Op, outside: list[Op]) -> None:
    """Drops the ops outside the loop, which each item has a copy of, but for those that its extents need."""
    del program.body.ops[program.body.ops.index(items) + 1 :]
    nested = [block for op in Block(ops=outside).walk() for block in op.blocks]
    for block in (program.body, *nested):
        block.ops = [op for op in block.ops if op.kind != "record"]
    remove_dead(program.body)


def _check_extents(program: Program, items: Op) -> None:
    """Refuses extents that the host could not compute, since it reads no array and makes no tile."""
    before_items = Block(ops=program.body.ops[:-1])
    if any(op.kind == "load" for op in before_items.walk()) or not computed_by_math(program).isdisjoint(items.args):
        raise CompileError("the extents of rd.parallel must come from sizes and scalar arguments", items.position)
