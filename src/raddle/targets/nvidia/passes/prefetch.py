"""Slices a product whose left operand passes through registers, so that one slice is prepared under another's product.

It assumes that tiles have their places, and that products are still single ops.

It guarantees that each slice has its own copy of the vector ops between shared memory and the product, whatever else
uses their results. Those copies are marked `ahead`. `pipeline` then carries the overlap from one step to the next.

    w = mul (read x), s                 w0 = mul (read x[:, 0:16]), s;   y0 = dot w0, b[0:16], acc
    y = dot w, b, acc       =>          w1 = mul (read x[:, 16:32]), s;  y = dot w1, b[16:32], y0
"""

from typing import NamedTuple

from raddle.analysis.flow import dependents
from raddle.analysis.nesting import in_loops
from raddle.ir.build import Builder
from raddle.ir.chains import memoised
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import remove_dead
from raddle.ir.facts import Fact
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.types import HALVES, cdiv
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.matrix import MatrixInstruction
from raddle.targets.target import Target

_MOST_SLICES = 4


@compiler_pass(needs=[Fact.PLACES], before=[Fact.ASYNCHRONOUS_PRODUCTS], gives=[Fact.SLICED], decides=["prefetch"])
def prefetch(program: Program, schedule: Schedule, target: Target) -> None:
    """Slices the 16-bit products in loops that gain from it, unless the schedule forbids that."""
    looped = in_loops(program.body)
    is_allowed = schedule.prefetch is not False
    found = False
    for block in program.body.blocks():
        products = [op for op in block.ops if op.kind == "dot"]
        candidates = [op for op in products if op in looped and op.args[0].dtype in HALVES]
        if not is_allowed or not candidates:
            continue
        members = set(block.ops)
        late = dependents(block, [*block.params[1:], *(op.result for op in products)])
        for product in candidates:
            if _can_prepare_ahead(members, product, late):
                found = True
                at = block.ops.index(product)
                block.ops[at : at + 1] = _sliced(members, product, target.matrix)
    schedule.prefetch = found
    remove_dead(program.body)


class _Input(NamedTuple):
    """A value that a slice is made from, and the axis along which it is sliced too. None means all of it."""

    value: Value
    axis: int | None


def _inputs(members: set[Op], tile: Value, axis: int) -> list[_Input] | None:
    """Returns what a slice of the tile is made from, or None if it can only be cut out of the whole.

    Only ops among `members` are redone.
    """
    op = tile.source
    is_pointwise = KINDS[op.kind].elementwise or op.kind in ("convert", "read", *VIEWS)
    if tile.in_scratchpad or not is_pointwise or op not in members:
        return None
    if op.kind == "transpose":
        return [_Input(op.args[0], 1 - axis)]
    if op.kind == "reshape":
        return [_Input(op.args[0], op.args[0].shape.index(tile.size))]
    inputs = []
    for arg in op.args:
        is_broadcast = not arg.shape or arg.shape[axis] == 1
        inputs.append(_Input(arg, None if is_broadcast else axis))
    return inputs


def _cut_from(members: set[Op], operand: Value, axis: int) -> set[Value]:
    """Returns the tiles out of which slices must be cut, to make a slice of this operand."""
    found, seen = set(), set()
    pending = [_Input(operand, axis)]
    while pending:
        each = pending.pop()
        if each.axis is None or each in seen:
            continue
        seen.add(each)
        inputs = _inputs(members, each.value, each.axis)
        if inputs is None:
            found.add(each.value)
        else:
            pending += inputs
    return found


def _can_prepare_ahead(members: set[Op], product: Op, late: set[Value]) -> bool:
    """Whether the left operand is made from shared memory, and from no tile in registers that comes `late`.

    A tile is late if it depends on an earlier step, or on a product of this one.
    """
    operand, depth_axis = product.args[product.left], 1 - product.left
    sources = _cut_from(members, operand, depth_axis)
    fetched = {tile for tile in sources if tile.in_scratchpad and tile is not operand}
    return bool(fetched) and late.isdisjoint(sources - fetched)


def _sliced(members: set[Op], product: Op, matrix: MatrixInstruction) -> list[Op]:
    """Returns the ops that replace a product: for each slice of its depth, the operands' and a product of those."""
    a, b, *onto = product.args
    depth, step = a.shape[1], matrix.depth(a.dtype)
    width = step * cdiv(depth, step * _MOST_SLICES)
    if width == depth:
        return [product]
    build = Builder([], product.position, product.role)

    @memoised
    def part(value: Value, axis: int | None, start: int) -> Value:
        """Returns the slice of a value that begins at `start`, after adding the ops that make it."""
        if axis is None:
            return value
        piece = value.like()
        piece.shape = (*value.shape[:axis], min(width, depth - start), *value.shape[axis + 1 :])
        inputs = _inputs(members, value, axis)
        if inputs is None:
            op = build.op("slice", [value], [piece], axis=axis, start=start)
            if value.in_scratchpad:
                piece.place = value.scratch.sliced(value.shape, axis, start)
        else:
            op = build.op(value.kind, [part(each.value, each.axis, start) for each in inputs], [piece])
            op.position = value.source.position
        op.attrs["ahead"] = True
        return piece

    for start in range(0, depth, width):
        is_last = start + width >= depth
        result = product.result if is_last else product.result.like()
        build.op("dot", [part(a, 1, start), part(b, 0, start), *onto], [result], **product.attrs)
        onto = [result]
    return build.ops
