"""Leaves a sum that a loop carries in the threads that have its terms. Their parts are added up once, after the loop.

It assumes that every tile in registers has its layout.
It guarantees the same results, but for the order of some additions.

    for ..:                             for ..:
        t = t * f + sum(p)      =>          parts = parts * f + sum_in_each_thread(p)
    use t                               use sum_across_threads(parts)

That saves each step its shuffles. Where warps share the summed axis, it saves a trip through shared memory too.

The factor must not be infinite, since parts that are 0, or that differ in sign, would then add up to NaN.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from raddle.analysis.flow import connected, dependents
from raddle.analysis.nesting import nesting
from raddle.analysis.powers import as_power
from raddle.analysis.values import is_zero, literal_of
from raddle.ir.build import Builder
from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.edit import rebuild, remove_dead, users
from raddle.ir.layouts import AxisLayout, Registers
from raddle.ir.ops import VIEWS
from raddle.ir.types import FLOATS, DType, Shape
from raddle.targets.nvidia.passes.place.exchanges import with_axis

_Chain = frozenset[Value]  # tiles that are made from one another, and so must all be kept in parts, or none of them

_PASSING_ON = (*VIEWS, "stash", "read", "where", "neg")  # each element is as large as one of an operand's
_BOUNDED = ("sigmoid", "tanh", "rough_tanh")


class _Form(NamedTuple):
    """What sums must have in common for their threads' parts to be added to each other."""

    dtype: DType
    shape: Shape  # of the result
    layout: Registers  # of the result
    axis: int
    summed: AxisLayout  # of that axis, in the operand
    is_squeezed: bool  # the result is used only as a tile without that axis


def keep_sums_in_warps(body: Block) -> None:
    """Does so for the sums of transposed products, which warps share. It runs before such reductions are split."""
    transposed = dependents(body, [op.result for op in body.walk() if op.kind == "dot" and op.left == 1])
    if transposed:
        for form, sums in _sums_by_form(body).items():
            if form.summed.warps > 1 and transposed.issuperset(sums):
                _keep_in_parts(body, sums, form)


def keep_sums_in_lanes(body: Block) -> None:
    """Does so for the sums that the lanes of one warp share."""
    for form, sums in _sums_by_form(body).items():
        if form.summed.lanes > 1:
            _keep_in_parts(body, sums, form)


def _sums_by_form(body: Block) -> dict[_Form, list[Value]]:
    """Groups the results of the block's sums that leave a vector. A squeezed one is taken as it is used."""
    groups = defaultdict(list)
    sums = [op for op in body.walk() if op.kind == "sum" and op.result.shape[op.attrs["axis"]] == 1 < op.result.size]
    uses = users(body) if sums else {}
    for op in sums:
        (tile,), axis, total = op.args, op.attrs["axis"], op.result
        is_squeezed = [user.kind for user in uses[total]] == ["reshape"] and len(uses[total][0].result.shape) == 1
        summed = tile.registers.along(tile.shape, axis)
        form = _Form(tile.dtype, total.shape, total.registers, axis, summed, is_squeezed)
        groups[form].append(uses[total][0].result if is_squeezed else total)
    return groups


def _keep_in_parts(body: Block, sums: list[Value], form: _Form) -> None:
    """Leaves these sums in their threads for as long as they are only added to, scaled and carried."""
    chains = _chains(body, _linear_in(body, sums))
    kept = {chains[total] for total in sums if total in chains}
    kept = {chain for chain in kept if any(value.kind == "for" for value in chain)}  # only a loop makes it worth while
    kept -= _carried_into_other_tiles(body, chains)
    exits, used_in_own_loop = _exits(body, chains)
    kept -= used_in_own_loop
    in_parts = {value for chain in kept for value in chain}
    if not in_parts:
        return

    as_used = sums[0].like()
    whole = Value(form.dtype, form.shape, as_used.name, form.layout)
    one_per_thread = AxisLayout.of(*form.summed.digits_at("lane"), *form.summed.digits_at("warp"))
    parts = with_axis(whole, form.axis, one_per_thread.period, one_per_thread)
    for value in in_parts:
        value.shape, value.place = parts.shape, parts.place
        if is_zero(value):  # it may be a view of a zero that keeps its shape
            value.source.kind, value.source.args = "broadcast", [literal(0, value.dtype)]

    for op, build in rebuild(body):
        if op in exits:
            for index, arg in enumerate(op.args):
                if arg in in_parts:
                    total = build.op("sum", [arg], [whole.like()], axis=form.axis).result
                    op.args[index] = _reshaped(build, total, as_used)
        elif form.is_squeezed and not op.blocks and not in_parts.isdisjoint(op.results):
            _restore_axis(build, op, in_parts, whole)
        build.ops.append(op)
    remove_dead(body)


def _restore_axis(build: Builder, op: Op, in_parts: set[Value], whole: Value) -> None:
    """Fits an op of a squeezed chain to the parts, which have the summed axis."""
    if op.kind == "reshape":  # it takes the place of the sum that it squeezed
        total = op.args[0].source
        op.kind, op.args, op.attrs = total.kind, list(total.args), total.attrs.copy()
    elif op.kind == "mul":
        for index, factor in enumerate(op.args):
            if factor.shape and factor not in in_parts:
                shape = whole.shape if factor.size > 1 else (1, 1)
                op.args[index] = _reshaped(build, factor, Value(factor.dtype, shape, factor.name, whole.place))


def _reshaped(build: Builder, tile: Value, like: Value) -> Value:
    """Returns the tile in the shape and layout of another, which has the same elements in the same threads."""
    return tile if tile.shape == like.shape else build.op("reshape", [tile], [like.like()]).result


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
        if value.kind != "mul":
            return False
        left, right = value.source.args
        return (left in found and _is_never_infinite(right)) or (right in found and _is_never_infinite(left))

    unchecked = list(found)
    while unchecked:
        value = unchecked.pop()
        if value in found and not is_linear(value):
            found.remove(value)
            unchecked += made_from[value]
    return found


def _is_never_infinite(factor: Value) -> bool:
    """Whether it is made only of integers, finite literals, bounded functions and powers that take away a maximum."""
    seen, work = set(), [factor]
    while work:
        value = work.pop()
        if value in seen or value.dtype not in FLOATS:
            continue
        seen.add(value)
        if value.kind in _PASSING_ON or (value.kind == "convert" and value.dtype.itemsize == 4):
            work += value.source.args
        elif literal_of(value) is not None:
            if math.isinf(literal_of(value)):
                return False
        elif value.kind not in _BOUNDED:
            power = as_power(value.source) if value.op else None
            if power is None or "from_top" not in power.difference.attrs:
                return False
    return True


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
