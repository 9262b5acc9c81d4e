"""Does several steps of a loop at a time, so that one step's product runs while the step before is scaled and added.

A product that is scaled before it is added needs registers of its own, and no pipeline can hand those from step to
step while it is in flight. Within one longer step, `pipeline` alternates between two sets of them.

It assumes that no op has a role yet.
It guarantees that the sums are added in the same order. The steps that are left over have a loop of their own. If
they may be many, as they are after groups of 8, another loop first takes them in pairs.

    for k in range(a, b):               for k in range(a, m, 2):        # m leaves out an odd last step
        p = product(k)                      p = product(k);  q = product(k + 1)
        acc += p * s            =>          acc += p * s;  acc += q * t
                                        for k in range(m, b):
                                            ..
"""

from collections.abc import Iterator
from itertools import zip_longest

from raddle.analysis.flow import dependents
from raddle.analysis.nesting import is_innermost
from raddle.analysis.values import viewed
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import clone, rebuild
from raddle.ir.facts import Fact
from raddle.ir.ops import has_effect
from raddle.ir.types import int32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.scaled_sums import only_sums
from raddle.targets.nvidia.register_shares import register_shares
from raddle.targets.nvidia.registers import registers_of
from raddle.targets.nvidia.search import Choices, Situation
from raddle.targets.target import Target

# Steps at a time. The matrix unit runs dry once in so many, unless another warp group keeps it busy.
_STEPS = 4
_MOST_STEPS = 8  # if they prepare no operand, and so take little room in the instruction cache
_FOR_STORES = 48  # registers in which ptxas keeps the addresses of stores that are not staged, even through a loop
_LONGEST_STEP = 1 << 27  # of the index, so that the most steps that a schedule may ask for fit an int32


@compiler_pass(needs=[Fact.ORIENTED], before=[Fact.ROLES], gives=[], decides=["unroll", "tighten"])
def unroll(program: Program, schedule: Schedule, target: Target) -> None:
    """Unrolls each loop that adds up scaled products, as many times as the schedule says."""
    loops = _scaled_sums(program)
    schedule.unroll = (schedule.unroll or 1) if loops else 1
    if schedule.unroll == 1:
        return
    schedule.tighten = bool(schedule.tighten)  # left open, it would put each sum back before the next product
    for op, before in rebuild(program.items.body):
        if op in loops:
            _put_whole_groups_before(op, schedule.unroll, before)
            if schedule.unroll == _MOST_STEPS:  # a loop of 4 would suit the rest better, but ptxas then spills
                _put_whole_groups_before(op, 2, before)
        before.ops.append(op)


def suggest_unrolling(situation: Situation) -> Iterator[Choices]:
    """Suggests unrolling, if there is such a loop, with no cluster and no turns unless the user has chosen those.

    Both tie warp groups together, so that one's wait for a scale holds up the others. The model does not see that.
    """
    loops, wanted = _scaled_sums(situation.prepared), situation.wanted
    if loops and not _is_short_of_registers(situation):
        steps = _MOST_STEPS if all(map(_multiplies_what_it_loads, loops)) else _STEPS
        yield {"unroll": wanted.unroll or steps, "cluster": wanted.cluster or 1, "turns": bool(wanted.turns)}


def _multiplies_what_it_loads(loop: Op) -> bool:
    """Whether both operands of the loop's product are tiles of arrays, as they are."""
    operands = [operand for op in loop.body.ops if op.kind == "dot" for operand in op.args[:2]]
    return all(viewed(operand).kind == "load" for operand in operands)


def _is_short_of_registers(situation: Situation) -> bool:
    """Whether the best candidate so far stores from registers, and has too few for that beside a second product."""
    if situation.best is None:
        return False
    program, schedule = situation.best
    shares = register_shares(program, schedule.registers)
    needs = [(op.role, registers_of(op.result) + _FOR_STORES) for op in program.find("issue") if op.role]
    return not schedule.staging and any(role.need + more > shares[role] for role, more in needs)


def _scaled_sums(program: Program) -> list[Op]:
    """The innermost loops that count up from a literal, and whose one product is only scaled and added."""
    found = []
    for loop in program.find("for"):
        products = [op for op in loop.walk() if op.kind == "dot"]
        start = loop.args[0].literal
        counts_up = 0 < loop.attrs["step"] <= _LONGEST_STEP and start is not None and start >= 0
        if counts_up and is_innermost(loop) and len(products) == 1 and products[0] in loop.body.ops:
            is_scaled = _is_scaled(products[0].result, loop.body)
            starting, _ = _halves_of_step(loop.body)
            can_overlap = products[0] in starting and not any(map(has_effect, loop.body.ops))
            if is_scaled and can_overlap and only_sums(loop.body, products):
                found.append(loop)
    return found


def _is_scaled(product: Value, body: Block) -> bool:
    """Whether an op of the block multiplies a product's result, or the floats that are made of its integers."""
    forms = {product}
    if product.dtype == int32:
        forms.update(op.result for op in body.ops if op.kind == "convert" and op.args[0] is product)
    return any(op.kind == "mul" and not forms.isdisjoint(op.args) for op in body.ops)


def _halves_of_step(body: Block) -> tuple[list[Op], list[Op]]:
    """The ops that need neither a product's result nor the step before, and those that do."""
    late = dependents(body, [*body.params[1:], *(op.result for op in body.ops if op.kind == "dot")])
    summing = [op for op in body.ops if not late.isdisjoint(op.reads())]
    return [op for op in body.ops if op not in summing], summing


def _put_whole_groups_before(loop: Op, count: int, before: Builder) -> None:
    """Builds a loop that does `count` steps at a time, and leaves this one only the steps that remain."""
    (start, stop, *initial), step = loop.args, loop.attrs["step"]
    length = before("sub", before("maximum", stop, start), start)
    middle = before("add", start, before("sub", length, before("mod", length, count * step)))

    body = Block([param.like() for param in loop.body.params])
    index, *carried = body.params
    within = Builder(body.ops, loop.position)
    starting, summing = _halves_of_step(loop.body)
    steps = [{loop.body.params[0]: within("add", index, number * step) if number else index} for number in range(count)]
    body.ops += clone(starting, steps[0])
    for renamed, following in zip_longest(steps, steps[1:]):
        if following:
            body.ops += clone(starting, following)
        renamed.update(zip(loop.body.params[1:], carried))
        body.ops += clone(summing, renamed)
        carried = [renamed.get(value, value) for value in loop.body.yields]
    body.yields = carried

    results = [result.like() for result in loop.results]
    before.op("for", [start, middle, *initial], results, [body], step=count * step)
    loop.args = [middle, stop, *results]
