"""Rewrites that save vector work, given the layouts.

It assumes that every tile has its layout, and that products are still single ops.

    for ..:                             for ..:
        t = t * f + sum(p)      =>          parts = parts * f + sum_in_each_lane(p)
    use t                               use sum_across_lanes(parts)

Also, a warp skips scaling an accumulator when its factors are all 1, and `tile * a - b` is one instruction.
"""

from collections import defaultdict

from raddle.analysis.flow import connected
from raddle.analysis.nesting import nesting
from raddle.analysis.values import is_read, is_zero
from raddle.ir.build import Builder
from raddle.ir.core import Block, Program, Value, literal
from raddle.ir.edit import carried, rebuild, remove_dead, users
from raddle.ir.facts import Fact
from raddle.ir.layouts import AxisLayout
from raddle.ir.types import float32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.place import with_spread
from raddle.targets.target import Target


@compiler_pass(
    needs=[Fact.PLACES],
    before=[Fact.ITEM_ORDER, Fact.FLAT, Fact.SLICED, Fact.ASYNCHRONOUS_PRODUCTS],
    gives=[Fact.ECONOMISED],
)
def economise(program: Program, schedule: Schedule, target: Target) -> None:
    body = program.items.body
    alike = defaultdict(list)
    for op in program.find("sum"):
        (tile,), axis = op.args, op.attrs["axis"]
        alike[op.result.shape, op.result.place, axis, tile.registers.spread(tile.shape, axis)].append(op.result)
    for (shape, _, axis, spread), sums in alike.items():
        if spread.lanes > 1 and shape[axis] == 1 and sums[0].size > 1:
            _defer_sums(body, sums, axis, spread)
    _fuse_multiply_adds(body)
    uses = users(body)
    for op in program.find("mul"):
        tile, factors = sorted(op.args, key=lambda value: -value.size)
        accumulated = [user.kind == "dot" and user.args[2:] == [op.result] for user in uses[op.result]] == [True]
        in_place = tile.kind == "for" and len(uses[tile]) == 1
        if accumulated and in_place and factors.shape in ((), (tile.shape[0], 1)) and factors.literal is None:
            op.args, op.attrs["skip_ones"] = [tile, factors], True


def _defer_sums(body: Block, sums: list[Value], axis: int, spread: AxisLayout) -> None:
    """Leaves row sums in their lanes for as long as they are only added to, scaled and carried."""
    flows, whole = [pair for op in body.walk() for pair in carried(op)], sums[0].like()
    candidates = _linear(body, sums)
    # A web: the candidates that a sum reaches, and those that reach them. A product of two stays outside.
    links = [{*same, *sources} for same, sources in flows if same[0] in candidates]
    for op in (value.source for value in candidates if value.kind in ("add", "mul")):
        if op.kind == "mul" and candidates.issuperset(op.args):
            return
        links.append({op.result, *candidates.intersection(op.args)})
    webs = {value: web for web in map(frozenset, connected(links)) for value in web}
    kept = {web for x in sums if (web := webs.get(x))}
    kept = {web for web in kept if any(value.kind == "for" for value in web)}
    kept -= {webs[x] for same, sources in flows for x in sources if x in webs and same[0] not in webs[x]}
    exits = set()
    for op, around in nesting(body):
        for web in (webs[x] for x in op.args if x in webs and not op.blocks and webs[x].isdisjoint(op.results)):
            exits.add(op)
            if any(web.intersection(outer.results) for outer in around):
                kept.discard(web)
    if not (deferred := {value for web in kept for value in web}):
        return
    parts = with_spread(whole, axis, spread.lanes, AxisLayout.of(*spread.digits_at("lane")))
    for value in deferred:
        value.shape, value.place = parts.shape, parts.place
        if is_zero(value):
            value.source.kind, value.source.args = "broadcast", [literal(0, value.dtype)]
    for op, build in rebuild(body):
        if op in exits:
            op.args = [build.op("sum", [x], [whole.like()], axis=axis).result if x in deferred else x for x in op.args]
        build.ops.append(op)
    remove_dead(body)


def _linear(body: Block, sums: list[Value]) -> set[Value]:
    """The tiles like these sums that could be computed lane by lane from them and each other."""
    like, given = (sums[0].shape, sums[0].place), set(sums)
    found = {x for op in body.walk() for x in op.defined() if (x.shape, x.place) == like}
    flows = {value: sources for op in body.walk() for same, sources in carried(op) for value in same}
    made_from = defaultdict(list)
    for value in found:
        for source in flows.get(value, value.source.args):
            made_from[source].append(value)

    def is_linear(value: Value) -> bool:
        if value in flows:
            return found.issuperset(flows[value])
        inside = sum(arg in found for arg in value.source.args)
        return value in given or is_zero(value) or (value.kind, inside) in (("add", 2), ("mul", 1), ("mul", 2))

    work = list(found)
    while work:
        if (value := work.pop()) in found and not is_linear(value):
            found.remove(value)
            work += made_from[value]
    return found


def _fuse_multiply_adds(body: Block) -> None:
    """The CUDA compiler may fuse the small product of `s * c - top * c`, and none across a wait."""
    uses = users(body)
    for op, build in rebuild(body):
        if op.kind in ("add", "sub") and op.result.dtype == float32:
            for product, rest in sorted((op.args, op.args[::-1]), key=lambda pair: -pair[0].size):
                alone = product.kind == "mul" and len(uses[product]) == 1 and product.size == op.result.size
                if alone and (rest.size < product.size or is_read(rest) or rest.kind == "dot"):
                    large, small = factors = sorted(product.source.args, key=lambda value: -value.size)
                    if op.kind == "add":
                        op.args = [*factors, rest]
                    elif product is op.args[0]:
                        op.args = [*factors, _negated(build, rest)]
                    else:
                        op.args = [large, _negated(build, small), rest]
                    op.kind = "fma"
                    break
        build.ops.append(op)
    remove_dead(body)


def _negated(build: Builder, value: Value) -> Value:
    negated = build("neg", value)
    negated.place = value.place
    return negated
