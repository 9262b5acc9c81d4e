"""Rewrites that save vector work, given the layouts.

It assumes that every tile has its layout, and that products are still single ops.

It guarantees the same results, but for the order and the rounding of some operations. There are five rewrites.

1. A sum that a loop carries stays in its lanes: see `place/sums.py`.
2. `tile * a - b` is one instruction.
3. A warp skips scaling an accumulator when its factors are all 1.
4. A softmax's scales are folded into its exponents: see `fold.py`.
5. A tile is divided by one reciprocal for each row: see `divisions.py`.
"""

from collections.abc import Mapping

from raddle.analysis.nesting import nesting
from raddle.analysis.values import is_read
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import rebuild, remove_dead, users
from raddle.ir.facts import Fact
from raddle.ir.types import float32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.divisions import divide_by_reciprocals, shares_factors
from raddle.targets.nvidia.passes.fold import fold_scales
from raddle.targets.nvidia.passes.place.sums import keep_sums_in_lanes
from raddle.targets.target import Target

_Users = Mapping[Value, list[Op]]


@compiler_pass(
    needs=[Fact.PLACES],
    before=[Fact.ITEM_ORDER, Fact.FLAT, Fact.SLICED, Fact.ASYNCHRONOUS_PRODUCTS],
    gives=[Fact.ECONOMISED],
)
def economise(program: Program, schedule: Schedule, target: Target) -> None:
    """Makes the five rewrites."""
    body = program.items.body
    fold_scales(body)
    keep_sums_in_lanes(body)
    divide_by_reciprocals(body)
    _fuse_multiply_adds(body)
    _skip_scaling_by_ones(program)


# Multiplications.


def _larger_first(a: Value, b: Value) -> tuple[Value, Value]:
    """Returns two values, swapped only if the second has more elements."""
    return (b, a) if b.size > a.size else (a, b)


def _fuse_multiply_adds(body: Block) -> None:
    """Makes one `fma` of a multiplication and an addition, where the CUDA compiler might not.

    Left to itself, that may fuse the small product of `s * c - top * c`, and it fuses none across a wait.
    """
    uses = users(body)
    for op, build in rebuild(body):
        if op.kind in ("add", "sub") and op.result.dtype == float32 and "from_top" not in op.attrs:
            larger, smaller = _larger_first(*op.args)
            if _is_worth_fusing(op, larger, smaller, uses):
                _fuse(build, op, larger, smaller)
            elif _is_worth_fusing(op, smaller, larger, uses):
                _fuse(build, op, smaller, larger)
        build.ops.append(op)
    remove_dead(body)


def _is_worth_fusing(op: Op, product: Value, rest: Value, uses: _Users) -> bool:
    """Whether one operand is a full-sized product with no other use, and the other is smaller or is waited for."""
    if product.kind != "mul" or len(uses[product]) != 1 or product.size != op.result.size:
        return False
    if "unfused" in product.source.attrs:
        return False
    return rest.size < product.size or is_read(rest) or rest.kind == "dot"


def _fuse(build: Builder, op: Op, product: Value, rest: Value) -> None:
    """Turns an addition or a subtraction into an `fma`. A product is subtracted by negating its smaller factor."""
    large, small = _larger_first(*product.source.args)
    if op.kind == "add":
        op.args = [large, small, rest]
    elif product is op.args[0]:
        op.args = [large, small, _negated(build, rest)]
    else:
        op.args = [large, _negated(build, small), rest]
    op.kind = "fma"


def _negated(build: Builder, value: Value) -> Value:
    """Returns the negative of a value, in the same layout."""
    negated = build("neg", value)
    negated.place = value.place
    return negated


def _skip_scaling_by_ones(program: Program) -> None:
    """Marks the multiplications that scale a carried accumulator in place, by one factor for many elements."""
    uses = users(program.items.body)
    for op, around in nesting(program.items.body):
        if op.kind != "mul":
            continue
        tile, factors = _larger_first(*op.args)
        others = [user for user in uses[tile] if user is not op]
        # A step that a branch skips passes the tile on as it is.
        is_passed_on = all(user.kind == "if" and user in around for user in others)
        is_in_place = tile.kind == "for" and (not others or (is_passed_on and shares_factors(tile, factors)))
        if not is_in_place or not _is_only_accumulated_onto(op.result, uses):
            continue
        if factors.literal is None and (factors.shape in ((), (tile.shape[0], 1)) or shares_factors(tile, factors)):
            op.args = [tile, factors]
            op.attrs["skip_ones"] = True


def _is_only_accumulated_onto(tile: Value, uses: _Users) -> bool:
    """Whether the tile's one use is as what a product adds to."""
    if len(uses[tile]) != 1:
        return False
    (user,) = uses[tile]
    return user.kind == "dot" and user.args[2:] == [tile]
