"""Rewrites that save vector work, given the layouts.

It assumes that every tile has its layout, and that products are still single ops.

It guarantees the same results, but for the order and the rounding of some operations. There are five rewrites.

1. A sum that a loop carries stays in its lanes, whose parts are added up once, after the loop.

    for ..:                             for ..:
        t = t * f + sum(p)      =>          parts = parts * f + sum_in_each_lane(p)
    use t                               use sum_across_lanes(parts)

2. `tile * a - b` is one instruction.
3. A warp skips scaling an accumulator when its factors are all 1.
4. A softmax's scales are folded into its exponents: see `fold.py`.
5. A tile is divided by one reciprocal for each row: see `divisions.py`.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from raddle.analysis.flow import connected
from raddle.analysis.nesting import nesting
from raddle.analysis.values import is_read, is_zero
from raddle.ir.build import Builder
from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import rebuild, remove_dead, users
from raddle.ir.facts import Fact
from raddle.ir.layouts import AxisLayout, Registers
from raddle.ir.types import DType, Shape, float32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.divisions import divide_by_reciprocals
from raddle.targets.nvidia.passes.fold import fold_scales
from raddle.targets.nvidia.passes.place.exchanges import with_axis
from raddle.targets.target import Target

_Chain = frozenset[Value]  # tiles that are made from one another, and so must all be kept in parts, or none of them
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
    for form, sums in _sums_by_form(program).items():
        is_across_lanes = form.summed.lanes > 1 and form.shape[form.axis] == 1
        if is_across_lanes and sums[0].size > 1:
            _keep_sums_in_lanes(body, sums, form)
    divide_by_reciprocals(body)
    _fuse_multiply_adds(body)
    _skip_scaling_by_ones(program)


# Sums that stay in their lanes.


class _Form(NamedTuple):
    """What sums must have in common for their lanes' parts to be added to each other."""

    dtype: DType
    shape: Shape  # of the result
    layout: Registers  # of the result
    axis: int
    summed: AxisLayout  # of that axis, in the operand


def _sums_by_form(program: Program) -> dict[_Form, list[Value]]:
    """Groups the results of the program's sums."""
    groups = defaultdict(list)
    for op in program.find("sum"):
        (tile,), axis = op.args, op.attrs["axis"]
        form = _Form(tile.dtype, op.result.shape, op.result.registers, axis, tile.registers.along(tile.shape, axis))
        groups[form].append(op.result)
    return groups


def _keep_sums_in_lanes(body: Block, sums: list[Value], form: _Form) -> None:
    """Leaves these sums in their lanes for as long as they are only added to, scaled and carried."""
    chains = _chains(body, _linear_in(body, sums))
    kept = {chains[total] for total in sums if total in chains}
    kept = {chain for chain in kept if any(value.kind == "for" for value in chain)}  # only a loop makes it worth while
    kept -= _carried_into_other_tiles(body, chains)
    exits, used_in_own_loop = _exits(body, chains)
    kept -= used_in_own_loop
    in_parts = {value for chain in kept for value in chain}
    if not in_parts:
        return

    whole = sums[0].like()
    one_per_lane = AxisLayout.of(*form.summed.digits_at("lane"))
    parts = with_axis(whole, form.axis, one_per_lane.lanes, one_per_lane)
    for value in in_parts:
        value.shape, value.place = parts.shape, parts.place
        if is_zero(value):  # it may be a view of a zero that keeps its shape
            value.source.kind, value.source.args = "broadcast", [literal(0, value.dtype)]

    for op, build in rebuild(body):
        if op in exits:
            for index, arg in enumerate(op.args):
                if arg in in_parts:
                    op.args[index] = build.op("sum", [arg], [whole.like()], axis=form.axis).result
        build.ops.append(op)
    remove_dead(body)


def _linear_in(body: Block, sums: list[Value]) -> set[Value]:
    """Returns the tiles like these sums that could be computed lane by lane, from the sums and from each other.

    It starts from all tiles of their shape and layout, and drops those that could not until none is left to drop.
    """
    given, like = set(sums), (sums[0].shape, sums[0].place)
    found = {value for op in body.walk() for value in op.defined() if (value.shape, value.place) == like}
    carried_from = {}
    for op in body.walk():
        for same, sources in carried(op):
            carried_from.update(dict.fromkeys(same, sources))
    made_from = defaultdict(list)
    for value in found:
        for source in carried_from.get(value, value.source.args):
            made_from[source].append(value)

    def is_linear(value: Value) -> bool:
        if value in carried_from:
            return found.issuperset(carried_from[value])
        if value in given or is_zero(value):
            return True
        if value.kind == "add":
            return found.issuperset(value.source.args)
        return value.kind == "mul" and not found.isdisjoint(value.source.args)

    unchecked = list(found)
    while unchecked:
        value = unchecked.pop()
        if value in found and not is_linear(value):
            found.remove(value)
            unchecked += made_from[value]
    return found


def _chains(body: Block, linear: set[Value]) -> dict[Value, _Chain]:
    """Returns the chain of each of these tiles that is made from others, or that others are made from.

    A product of two of them cannot be taken lane by lane. If there is one, it returns no chains at all.
    """
    links = []
    for op in body.walk():
        links += [{*same, *sources} for same, sources in carried(op) if same[0] in linear]
    for value in linear:
        if value.kind == "mul" and linear.issuperset(value.source.args):
            return {}
        if value.kind in ("add", "mul"):
            links.append({value, *linear.intersection(value.source.args)})
    return {value: chain for chain in map(frozenset, connected(links)) for value in chain}


def _carried_into_other_tiles(body: Block, chains: dict[Value, _Chain]) -> set[_Chain]:
    """Returns the chains from which a loop or a branch carries a tile on, as one that is not in the chain."""
    found: set[_Chain] = set()
    for op in body.walk():
        for same, sources in carried(op):
            found.update(chains[source] for source in sources if source in chains and same[0] not in chains[source])
    return found


def _exits(body: Block, chains: dict[Value, _Chain]) -> tuple[set[Op], set[_Chain]]:
    """Returns the ops that need a chain's whole sum, and the chains that have such an op inside what carries them."""
    exits, used_in_own_loop = set(), set()
    for op, around in nesting(body):
        if op.blocks:
            continue
        for arg in op.args:
            chain = chains.get(arg)
            if chain is not None and chain.isdisjoint(op.results):
                exits.add(op)
                if any(not chain.isdisjoint(outer.results) for outer in around):
                    used_in_own_loop.add(chain)
    return exits, used_in_own_loop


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
    """Marks the multiplications that scale a carried accumulator in place, by one factor or by one for each row."""
    uses = users(program.items.body)
    for op in program.find("mul"):
        tile, factors = _larger_first(*op.args)
        is_in_place = tile.kind == "for" and len(uses[tile]) == 1
        if not is_in_place or not _is_only_accumulated_onto(op.result, uses):
            continue
        if factors.literal is None and factors.shape in ((), (tile.shape[0], 1)):
            op.args = [tile, factors]
            op.attrs["skip_ones"] = True


def _is_only_accumulated_onto(tile: Value, uses: _Users) -> bool:
    """Whether the tile's one use is as what a product adds to."""
    if len(uses[tile]) != 1:
        return False
    (user,) = uses[tile]
    return user.kind == "dot" and user.args[2:] == [tile]
