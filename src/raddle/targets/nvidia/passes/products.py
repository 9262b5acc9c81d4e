"""Makes products asynchronous, in two passes.

`split_products` assumes that each tile has its place. It guarantees that no `dot` is left. Each becomes an issue, a
wait for its *ticket*, and a collect of the result. An accumulator that only the next product needs is not collected:
it stays in flight, around a loop too.

    y = dot a, b, x     =>      in_flight, ticket = issue a, b, x
                                await ticket, a, b
                                y = collect in_flight, ticket

`count_pending` assumes that the ops have their final order. It guarantees that no ticket is left. Each wait has what
the hardware takes instead: how many later products may still be in flight.

    a, first = issue ..;  b, second = issue ..          a = issue ..;  b = issue ..
    await first                                 =>      await pending=1
"""

from collections.abc import Sequence

from raddle.analysis.values import is_zero
from raddle.ir.build import Builder
from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import rebuild, remove_dead, users
from raddle.ir.facts import Fact
from raddle.ir.types import int32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_MOST_PENDING = 7  # products that one wait leaves in flight

_Ages = dict[Value, int]  # for each ticket, the fewest products that can have been issued since its own


@compiler_pass(needs=[Fact.PLACES], before=[Fact.CHANNELS], gives=[Fact.ASYNCHRONOUS_PRODUCTS])
def split_products(program: Program, schedule: Schedule, target: Target) -> None:
    """Turns each product into an issue, an await and, unless its accumulator stays in flight, a collect."""
    body = program.items.body
    stays_in_flight = _accumulators_in_flight(body)
    for op, build in rebuild(body):
        if op.kind == "dot":
            _split(op, build, collect=op.result not in stays_in_flight)
            continue
        build.ops.append(op)
        for place, result in enumerate(op.results):
            if result in stays_in_flight:
                _collect_after_loop(op, place, build)


def _accumulators_in_flight(body: Block) -> set[Value]:
    """The results of products that need no collect, and the results of the loops that carry those in flight."""
    uses = users(body)
    block_of = {op: block for block in body.blocks() for op in block.ops}

    def is_only_added_to(value: Value, block: Block) -> bool:
        """Whether its one use is as the accumulator of a product in this block."""
        if len(uses[value]) != 1:
            return False
        user = uses[value][0]
        return block_of[user] is block and user.kind == "dot" and user.args[2:] == [value]

    def start_of_chain(value: Value, block: Block) -> Value:
        """The first of the accumulators that only lead to this value, from product to product."""
        while value.kind == "dot" and value.source.args[2:] and is_only_added_to(value.source.args[2], block):
            value = value.source.args[2]
        return value

    found = set()
    for op, block in block_of.items():
        if op.kind == "dot" and is_only_added_to(op.result, block):
            found.add(op.result)
        elif op.kind == "for":
            for (result, param), (_, passed) in carried(op):
                only_accumulates = passed is not param and start_of_chain(passed, op.body) is param
                if only_accumulates and len(uses[passed]) == 1:
                    found.update((passed, result))
    return found


def _split(product: Op, build: Builder, *, collect: bool) -> None:
    """Builds the ops that take the place of a `dot`."""
    ticket = Value(int32, name="ticket")
    in_flight = product.result.like() if collect else product.result
    build.op("issue", product.args, [in_flight, ticket], **product.attrs)
    build.op("await", [ticket, *product.args[:2]])
    if collect:
        build.op("collect", [in_flight, ticket], product.results)


def _collect_after_loop(loop: Op, place: int, build: Builder) -> None:
    """Makes this one of the loop's results an accumulator in flight, and builds the collect that gives the tile."""
    tile = loop.results[place]
    in_flight = tile.like()
    in_flight.op = loop
    loop.results[place] = in_flight
    collect = build.op("collect", [in_flight], [tile])
    collect.role = in_flight.role


@compiler_pass(needs=[Fact.DISTRIBUTED, Fact.ASYNCHRONOUS_PRODUCTS], gives=[Fact.WAITS_COUNTED])
def count_pending(program: Program, schedule: Schedule, target: Target) -> None:
    """Tells each await how many products it may leave in flight, and removes the tickets."""
    _count_in_block(program.body, {})
    for block in program.body.blocks():
        _merge_awaits(block)
    for op in program.find("issue", "await", "collect"):
        _drop_ticket(op)
    remove_dead(program.body)


def _count_in_block(block: Block, ages: _Ages) -> _Ages:
    """Gives each await in the block its count, from the ages at the block's start. Returns the ages at its end."""
    for op in block.ops:
        if op.kind == "issue":
            ages = {ticket: age + 1 for ticket, age in ages.items()}
            ages[op.results[1]] = 0
        elif op.kind == "await":
            op.attrs["pending"] = min(_MOST_PENDING, ages[op.args[0]])
        elif op.blocks:
            ages = ages | _count_within(op, ages)
    return ages


def _count_within(op: Op, ages: _Ages) -> _Ages:
    """Gives each await within a loop or a branch its count. Returns the ages of the tickets that the op carries."""
    if op.kind == "if":
        return _carried_ages(op, [_count_in_block(side, ages) for side in op.blocks])
    # A ticket that goes around the loop may come back younger than it came in. So this repeats until none does.
    assumed = _carried_ages(op, [ages])
    while True:
        at_end = _count_in_block(op.body, ages | assumed)
        found = _carried_ages(op, [ages, at_end])
        if found == assumed:
            return found
        assumed = found


def _carried_ages(op: Op, ages_at_sources: Sequence[_Ages]) -> _Ages:
    """The least age that each ticket which the op carries has at any of its sources, as `carried` orders those."""
    found = {}
    for same, sources in carried(op):
        is_ticket = sources[0] in ages_at_sources[0]
        if is_ticket:
            youngest = min(ages[source] for ages, source in zip(ages_at_sources, sources))
            found.update(dict.fromkeys(same, youngest))
    return found


def _merge_awaits(block: Block) -> None:
    """Makes one wait of any two that have no product and no other work between them."""
    last: Op | None = None
    for op in list(block.ops):
        if op.kind == "await" and last:
            last.attrs["pending"] = min(last.attrs["pending"], op.attrs["pending"])
            last.args += op.args[1:]
            block.ops.remove(op)
        elif op.kind == "await":
            last = op
        elif op.kind != "collect":
            last = None


def _drop_ticket(op: Op) -> None:
    """Takes the ticket from an issue, an await or a collect, with any operand that the hardware does not need."""
    if op.kind == "issue":
        del op.results[1:]
        op.args[2:] = [accumulator for accumulator in op.args[2:] if not is_zero(accumulator)]
    elif op.kind == "collect":
        op.args = op.args[:1]
    else:  # the await keeps an operand in registers, which must outlast the product
        op.args = [operand for operand in op.args[1:] if not operand.in_scratchpad]
