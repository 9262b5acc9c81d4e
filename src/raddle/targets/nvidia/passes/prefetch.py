"""Slices a product whose left operand passes through registers, so that one slice is prepared under another's product.

It assumes that tiles have their places, and that products are still single ops.

The vector ops between the scratchpad and the product are redone for each slice, whatever else uses their results.
`pipeline` then carries the overlap from one step to the next.

    w = mul (read x), s                 w0 = mul (read x[:, 0:16]), s;   y0 = dot w0, b[0:16], acc
    y = dot w, b, acc       =>          w1 = mul (read x[:, 16:32]), s;  y = dot w1, b[16:32], y0
"""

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
from raddle.targets.nvidia.passes.place import DEPTH_STEP
from raddle.targets.target import Target

_SLICES = 4


@compiler_pass(needs=[Fact.PLACES], before=[Fact.ASYNCHRONOUS_PRODUCTS], gives=[Fact.SLICED], decides=["prefetch"])
def prefetch(program: Program, schedule: Schedule, target: Target) -> None:
    looped = in_loops(program.body)
    found = False
    for block in program.body.blocks():
        members = set(block.ops)
        late = dependents(block, [*block.params[1:], *(op.result for op in block.ops if op.kind == "dot")])
        for op in [op for op in block.ops if op.kind == "dot" and op in looped and op.args[0].dtype in HALVES]:
            leaves = _leaves(members, op.args[op.left], 1 - op.left)
            fetched = [leaf for leaf in leaves if leaf.in_scratchpad and leaf is not op.args[op.left]]
            if schedule.prefetch is not False and fetched and late.isdisjoint(set(leaves) - set(fetched)):
                at, found = block.ops.index(op), True
                block.ops[at : at + 1] = _sliced(members, op)
    schedule.prefetch = found
    remove_dead(program.body)


def _inputs(members: set[Op], value: Value, axis: int) -> list[tuple[Value, int | None]] | None:
    """What a slice of the value is made from, each with the axis to slice if any; None if it can only be cut out."""
    op = value.source
    pointwise = KINDS[op.kind].elementwise or op.kind in ("convert", "read", *VIEWS)
    if value.in_scratchpad or not pointwise or op not in members:
        return None
    if op.kind in ("transpose", "reshape"):
        return [(op.args[0], 1 - axis if op.kind == "transpose" else op.args[0].shape.index(value.size))]
    return [(arg, axis if arg.shape and arg.shape[axis] > 1 else None) for arg in op.args]


def _leaves(members: set[Op], operand: Value, axis: int) -> list[Value]:
    leaves, seen, work = [], set(), [(operand, axis)]
    while work:
        if (node := work.pop()) not in seen:
            seen.add(node)
            if (inputs := _inputs(members, *node)) is None:
                leaves.append(node[0])
            work += [(value, axis) for value, axis in inputs or () if axis is not None]
    return leaves


def _sliced(members: set[Op], product: Op) -> list[Op]:
    build, depth = Builder([], product.position, product.role), product.args[0].shape[1]
    width = DEPTH_STEP * cdiv(depth, DEPTH_STEP * _SLICES)
    if width == depth:
        return [product]

    @memoised
    def part(value: Value, axis: int | None, start: int) -> Value:
        if axis is None:
            return value
        piece = value.like()
        piece.shape = (*value.shape[:axis], min(width, depth - start), *value.shape[axis + 1 :])
        if (inputs := _inputs(members, value, axis)) is None:
            op = build.op("slice", [value], [piece], axis=axis, start=start)
            piece.place = value.scratch.sliced(value.shape, axis, start) if value.in_scratchpad else value.place
        else:
            op = build.op(value.kind, [part(*each, start) for each in inputs], [piece])
            op.position = value.source.position
        op.attrs["ahead"] = True
        return piece

    onto = product.args[2:]
    for start in range(0, depth, width):
        result = product.result if start + width >= depth else product.result.like()
        operands = [part(operand, 1 - i, start) for i, operand in enumerate(product.args[:2])]
        onto = build.op("dot", [*operands, *onto], [result], **product.attrs).results[:]
    return build.ops
