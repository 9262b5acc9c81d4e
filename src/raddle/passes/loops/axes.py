"""A step of `order_work`: an index that the kernel takes apart by `//` and `%` becomes two axes of the grid of items.

It guarantees the same items. Their lengths then depend on an axis of their own, along which they can be ordered.

    parallel heads * tiles                  parallel heads, tiles
    with p                          =>      with h, i
        h = p // tiles;  i = p % tiles
"""

from collections.abc import Mapping

from raddle.analysis.ranges import Ranges
from raddle.ir.build import Builder
from raddle.ir.core import Op, Program, Value, literal
from raddle.ir.edit import remove_dead, substitute, users

_MOST_FACTORS = 8  # of one extent


def unfold_axis(program: Program, axis: int) -> bool:
    """Makes two axes of one, if its index is only ever divided by factors of its extent. Returns whether it did."""
    items = program.items
    index, extent = items.body.params[axis], items.args[axis]
    uses = users(items.body)[index]
    ranges = Ranges(program)
    if any(op.kind not in ("floordiv", "mod") or op.args[0] is not index or op.result.shape for op in uses):
        return False
    if any(ranges.of(factor).least < 0 for factor in _factors(extent)):
        return False
    for inner in [op.args[1] for op in uses if op.kind == "mod"]:
        outer = _cofactors(extent, inner)
        further = {op: _cofactors(op.args[1], inner) for op in uses}
        if outer and all(_is_on_one_axis(op, factors, outer) for op, factors in further.items()):
            _unfold(program, axis, outer, {op: factors or [] for op, factors in further.items()})
            return True
    return False


def _factors(value: Value) -> list[Value]:
    """The scalars of which this one is the product."""
    found = [value]
    while len(found) < _MOST_FACTORS and (product := next((each for each in found if each.kind == "mul"), None)):
        found.remove(product)
        found += product.source.args
    return found


def _cofactors(product: Value, divisor: Value) -> list[Value] | None:
    """The factors of the product that are left without those of the divisor, or None if it lacks one of those."""
    return _without(_factors(product), _factors(divisor))


def _without(factors: list[Value], others: list[Value]) -> list[Value] | None:
    """The factors less the others, or None if one of those is not among them."""
    left = list(factors)
    for other in others:
        same = [factor for factor in left if factor.identity == other.identity]
        if not same:
            return None
        left.remove(same[0])
    return left


def _is_on_one_axis(division: Op, further: list[Value] | None, outer: list[Value]) -> bool:
    """Whether the op gives the inner index, or the outer one over some of that axis's factors."""
    if further is None:
        return False
    return not further if division.kind == "mod" else _without(outer, further) is not None


def _unfold(program: Program, axis: int, outer: list[Value], further: Mapping[Op, list[Value]]) -> None:
    """Puts in the two axes. Each division comes with the factors that its divisor has beside the inner extent."""
    items = program.items
    index, build = items.body.params[axis], Builder([], items.position)

    def product(factors: list[Value]) -> Value:
        result, *others = factors or [literal(1)]
        for other in others:
            result = build("mul", result, other)
        return result

    inner = _without(_factors(items.args[axis]), outer)
    assert inner is not None
    items.args[axis : axis + 1] = product(outer), product(inner)
    slow, fast = items.body.params[axis : axis + 1] = index.like(), index.like()
    slow.op = fast.op = items
    replaced = {}
    for op, factors in further.items():
        if factors:
            op.args = [slow, product(factors)]
        else:
            replaced[op.result] = fast if op.kind == "mod" else slow
    program.body.ops[-1:-1] = build.ops
    substitute(items.body, replaced)
    remove_dead(program.body)
