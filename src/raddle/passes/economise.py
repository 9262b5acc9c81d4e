"""Rewrites that save vector work, given the layouts.

    for ..:                             for ..:
        t = t * f + sum(p)      =>          parts = parts * f + sum_in_each_lane(p)
    use t                               use sum_across_lanes(parts)

Also, a warp skips scaling an accumulator when its factors are all 1, and `tile * a - b` is one instruction.
"""

from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import carried, rebuild, remove_dead, users
from raddle.ir.layouts import Spread
from raddle.ir.types import float32
from raddle.machines import Machine
from raddle.passes.analysis import is_read, is_zero, nesting
from raddle.passes.place import with_spread
from raddle.passes.schedule import Schedule


def economise(program: Program, schedule: Schedule, machine: Machine) -> None:
    body = program.items.body
    for op in program.find("sum"):
        _defer_sum(body, op)
    _fuse_multiply_adds(body)
    uses = users(body)
    for op in program.find("mul"):
        tile, factors = sorted(op.args, key=lambda value: -value.size)
        accumulated = [user.kind == "dot" and user.args[2:] == [op.result] for user in uses[op.result]] == [True]
        in_place = tile.kind == "for" and len(uses[tile]) == 1
        if accumulated and in_place and factors.shape in ((), (tile.shape[0], 1)) and factors.literal is None:
            op.args, op.attrs["skip_ones"] = [tile, factors], True


def _defer_sum(body: Block, reduction: Op) -> None:
    """Leaves a row sum in its lanes for as long as it is only added to, scaled and carried."""
    (tile,), axis = reduction.args, reduction.attrs["axis"]
    spread, shape = tile.registers.spread(tile.shape, axis), reduction.result.shape
    if spread.lanes == 1 or shape[axis] > 1 or reduction.result.size == 1:
        return
    flows = [pair for op in body.walk() for pair in carried(op)]
    candidates = {
        v for op in body.walk() for v in op.defined() if (v.shape, v.place) == (shape, reduction.result.place)
    }

    def is_linear(value: Value) -> bool:
        """Whether it could be computed lane by lane from the other candidates."""
        op = value.source
        if op.kind == "sum":
            source = op.args[0]
            return op.attrs["axis"] == axis and source.registers.spread(source.shape, axis) == spread
        if op.blocks:
            return all(candidates.issuperset(sources) for same, sources in flows if value in same)
        inside = sum(arg in candidates for arg in op.args)
        return is_zero(value) or (op.kind, inside) in (("add", 2), ("mul", 1), ("mul", 2))

    while nonlinear := {value for value in candidates if not is_linear(value)}:
        candidates -= nonlinear
    # The web: the candidates that this sum reaches, and those that reach them. A product of two stays outside.
    links = [{*same, *sources} for same, sources in flows if same[0] in candidates]
    for op in (value.source for value in candidates if value.kind in ("add", "mul")):
        if op.kind == "mul" and candidates.issuperset(op.args):
            return
        links.append({op.result, *candidates.intersection(op.args)})
    web, size = {reduction.result}, 0
    while size != len(web):
        size = len(web)
        web.update(*(link for link in links if link & web))
    if not any(value.kind == "for" for value in web):
        return
    exits = [
        (op, around)
        for op, around in nesting(body)
        if not op.blocks and web.intersection(op.args) and web.isdisjoint(op.results)
    ]
    leaks = any(web.intersection(sources) and same[0] not in web for same, sources in flows)
    if leaks or any(web.intersection(outer.results) for _, around in exits for outer in around):
        return
    whole, parts = (
        reduction.result.like(),
        with_spread(reduction.result, axis, spread.lanes, Spread(1, spread.lanes, spread.lane_stride)),
    )
    for value in web:
        value.shape, value.place = parts.shape, parts.place
        if is_zero(value):
            value.source.kind, value.source.args = "broadcast", [literal(0, value.dtype)]
    leaving = {op for op, _ in exits}
    for op, build in rebuild(body):
        if op in leaving:
            op.args = [build.op("sum", [x], [whole.like()], axis=axis).result if x in web else x for x in op.args]
        build.ops.append(op)
    remove_dead(body)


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
