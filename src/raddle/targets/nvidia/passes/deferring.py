"""Operand prefetch for `mma.sync`: each slice of a product is read from shared memory before the last is multiplied.

ptxas does that within a step. It cannot do so from one step to the next, since a wait for a slot stands between them.
So the matrix unit would idle while the warps meet, start their copies and read their first fragments. A product that
`defers` reads its last slice as usual, but leaves the multiplying to the loop's next product, or to the loop's end:

    wait;  fill;  read 0;  multiply 0;  ..  read 3;  multiply 3
    wait;  read 0;  multiply 3 of the step before;  fill;  read 1;  multiply 0;  ..  read 3;  multiply 2

`defer_slices` assumes that the loops' ops are in their order. It guarantees that nothing but a product uses a sum to
which a slice is still owed. Shared memory is read at the same points as before, so no slot is held for longer.

`read_before_filling` assumes that own loads have been placed and counted. It cuts a product in two round the fills that
stand before it, since its first reads would queue behind their copies.
"""

from raddle.analysis.nesting import is_innermost
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import users
from raddle.ir.facts import Fact
from raddle.ir.ops import has_effect
from raddle.ir.roles import Role
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.mma import MMA, slice_registers, slices_of
from raddle.targets.nvidia.registers import register_need
from raddle.targets.target import Target

_OF_FILLS = ("reserve", "acquire", "copy", "publish")


@compiler_pass(needs=[Fact.PIPELINED], before=[Fact.SPLIT], gives=[], decides=["prefetch"])
def defer_slices(program: Program, schedule: Schedule, target: Target) -> None:
    """Marks the products of each role that only adds to sums in a loop, if it has registers for two whole slices."""
    if schedule.prefetch is False:
        return
    for loop in filter(is_innermost, program.find("for")):
        for role in program.computing_roles:
            products = [op for op in loop.walk() if op.kind == "issue" and op.role is role]
            if products and set(products) == _only_adding(loop, role) and _have_registers(program, role, products):
                for op in products:
                    op.attrs["defers"] = True
    schedule.prefetch = any("ahead" in op.attrs or "defers" in op.attrs for op in program.body.walk())


def _only_adding(loop: Op, role: Role) -> set[Op]:
    """The role's products through which a carried sum goes round the loop, with no other use on the way."""
    body, uses = loop.body, users(loop.body)
    found: set[Op] = set()
    for param, passed in zip(body.params[1:], body.yields):
        chain, sums = [], param
        while sums not in body.yields and len(uses[sums]) == 1 and _adds_to(uses[sums][0], sums, role):
            chain += uses[sums]
            sums = chain[-1].results[0]
        if sums is passed and not uses[sums] and body.yields.count(sums) == 1:
            found.update(chain)
    return found


def _adds_to(op: Op, sums: Value, role: Role) -> bool:
    """Whether the op is a product of this role's that adds to this tile."""
    return op.kind == "issue" and op.role is role and op.args[2:] == [sums]


def _have_registers(program: Program, role: Role, products: list[Op]) -> bool:
    """Whether a thread can hold one slice's fragments while it reads the next one's."""
    return register_need(program.body, role) + slice_registers(products) <= program.registers


@compiler_pass(needs=[Fact.WAITS_COUNTED], gives=[])
def read_before_filling(program: Program, schedule: Schedule, target: Target) -> None:
    """Moves the first slice of each product that defers to above the fills that directly precede it."""
    for block in program.body.blocks():
        for product in [op for op in block.ops if "defers" in op.attrs]:
            first_fill = _start_of_fills(block, product)
            is_shared = all(operand.in_scratchpad for operand in product.args[:2])
            if first_fill is not None and is_shared and slices_of(product) > 1:
                _cut(block, product, before=first_fill)


def _start_of_fills(block: Block, product: Op) -> Op | None:
    """The first op of the fills before a product, if nothing else with an effect stands between them and it."""
    first = None
    for op in reversed(block.ops[: block.ops.index(product)]):
        if op.kind == "reserve":
            first = op
        elif op.kind not in _OF_FILLS and has_effect(op):
            break
    return first


def _cut(block: Block, product: Op, before: Op) -> None:
    """Makes a product of the first slice, and puts it before an op. What remains of the product stays where it is."""
    start, stop = block.ops.index(before), block.ops.index(product)
    views = [op for op in block.ops[start:stop] if op.kind in ("transpose", "slice") and op.result.in_scratchpad]
    others = [op for op in block.ops[start:stop] if op not in views]
    build = Builder(views, product.position, product.role)

    def operands(first: int, depth: int) -> list[Value]:
        return [_slice(build, product.args[which], 1 - which, first, depth) for which in range(2)]

    step, whole = MMA.depth(product.args[0].dtype), product.args[0].shape[1]
    early = build.op("issue", [*operands(0, step), product.args[2]], [product.result.like()], **product.attrs)
    product.args = [*operands(step, whole - step), early.result]
    block.ops[start:stop] = [*build.ops, *others]


def _slice(build: Builder, tile: Value, axis: int, start: int, extent: int) -> Value:
    """Builds a view of a part of a tile in shared memory."""
    part = tile.like()
    part.shape = (*tile.shape[:axis], extent, *tile.shape[axis + 1 :])
    part.place = tile.scratch.sliced(tile.shape, axis, start)
    return build.op("slice", [tile], [part], axis=axis, start=start).result
