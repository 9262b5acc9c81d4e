"""Moves a softmax's factor from a product to its weights, so that the product can add to the running sum.

It assumes only that `expand` has run. It guarantees the same results, but for the rounding of the weights.

The first FlashAttention paper takes each step's weights from that step's own maximum, and scales their product
afterwards. The product then needs as many registers again as the sum has, and every step must wait for it.

    p = exp (sub s, high)                               p = exp (sub s, high)
    f = exp (sub high, (maximum top, high))     =>      f = exp (sub high, (maximum top, high))
    acc = add old, (mul f, (dot (convert p), v))        acc = add old, (dot (convert (mul f, p)), v)

The weights must be bfloat16, which has the range of float32. A schedule can turn this off, by `rebase`.
"""

from collections.abc import Mapping

from raddle.analysis.powers import as_power
from raddle.ir.build import Builder
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import rebuild, remove_dead, users
from raddle.ir.facts import Fact
from raddle.ir.types import bfloat16, float32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.tops import maximum_operands
from raddle.targets.target import Target


@compiler_pass(needs=[Fact.EXPANDED], before=[Fact.SIMPLE], gives=[], decides=["rebase"])
def scale_weights(program: Program, schedule: Schedule, target: Target) -> None:
    """Turns each such multiplication into a product of scaled weights."""
    if schedule.rebase is False or not program.find("dot"):
        return
    uses = users(program.body)
    has_moved = False
    for op, build in rebuild(program.body):
        if op.kind == "mul" and [user.kind for user in uses[op.result]] == ["add"]:
            first, second = op.args
            has_moved |= _move_factor(build, op, first, second, uses) or _move_factor(build, op, second, first, uses)
        build.ops.append(op)
    if has_moved:
        schedule.rebase = True
        remove_dead(program.body)


def _move_factor(build: Builder, op: Op, product: Value, factor: Value, uses: Mapping[Value, list[Op]]) -> bool:
    """Rewrites a multiplication of these two, if they are a product of weights and their factor. Says if it did."""
    if product.kind != "dot" or len(uses[product]) > 1 or product.source not in build.ops:
        return False
    rows, columns = product.shape
    if factor.shape not in ((rows, 1), (1, columns)) or op.role or product.source.role:
        return False
    side = 0 if factor.shape == (rows, 1) else 1  # of the operand that has the factor's axis
    operands = list(product.source.args)
    narrow = _unviewed(operands[side])
    if narrow.kind != "convert" or narrow.dtype != bfloat16:
        return False
    weights = narrow.source.args[0]
    if weights.dtype != float32 or not _continues(_unviewed(weights), _unviewed(factor)):
        return False

    if operands[side] is not narrow:
        if operands[side].kind != "transpose" or operands[side].source.args[0] is not narrow:
            return False
        weights = build.transpose(weights)
    operands[side] = build.convert(build("mul", factor, weights), bfloat16)
    op.kind, op.args = "dot", operands
    return True


def _continues(weights: Value, factor: Value) -> bool:
    """Whether the weights are a power of `s - high`, and the factor is one of `high - maximum(top, high)`."""
    first, second = (as_power(tile.op) if tile.op else None for tile in (weights, factor))
    if first is None or second is None:
        return False
    high, new = map(_unviewed, second.difference.args)
    if high is not _unviewed(first.difference.args[1]) or new.op is None:
        return False
    return high in map(_unviewed, maximum_operands(new.op))


def _unviewed(tile: Value) -> Value:
    """The tile that this one shows, with its axes turned round or added to."""
    while tile.kind in ("transpose", "reshape"):
        tile = tile.source.args[0]
    return tile
