"""Makes products asynchronous.

An accumulator that only the next product needs stays in flight, around a loop too.

    y = dot a, b, x     =>      flight, ticket = issue a, b, x
                                await ticket, a, b
                                y = collect flight, ticket

Once the ops have their final order, `count_pending` turns each ticket into what the hardware takes: how many later
products may still be in flight.

    a, first = issue ..;  b, second = issue ..          a = issue ..;  b = issue ..
    await first                                 =>      await pending=1
"""

from raddle.analysis.values import is_zero
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import carried, rebuild, remove_dead, users
from raddle.ir.facts import Fact
from raddle.ir.types import int32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target


@compiler_pass(needs=[Fact.PLACES], before=[Fact.CHANNELS], gives=[Fact.ASYNCHRONOUS_PRODUCTS])
def split_products(program: Program, schedule: Schedule, target: Target) -> None:
    body = program.items.body
    uses, homes = users(body), {op: block for block in body.blocks() for op in block.ops}

    def only_accumulated(value: Value, block: Block) -> bool:
        return [homes[x] is block and x.kind == "dot" and x.args[2:] == [value] for x in uses[value]] == [True]

    chained = {
        op.result
        for block in body.blocks()
        for op in block.ops
        if op.kind == "dot" and only_accumulated(op.result, block)
    }
    for loop in program.find("for"):
        for (result, param), (_, passed) in carried(loop):
            first = passed
            while first.kind == "dot" and first.source.args[2:] and only_accumulated(first.source.args[2], loop.body):
                first = first.source.args[2]
            if first is param is not passed and len(uses[passed]) == 1:
                chained |= {passed, result}
    for op, build in rebuild(body):
        if op.kind == "dot":
            ticket, flight = Value(int32, name="ticket"), op.result if op.result in chained else op.result.like()
            build.op("issue", op.args, [flight, ticket], **op.attrs)
            build.op("await", [ticket, *op.args[:2]])
            if flight is not op.result:
                build.op("collect", [flight, ticket], op.results)
            continue
        build.ops.append(op)
        for i, result in enumerate(op.results):
            if result in chained:
                op.results[i] = result.like()
                op.results[i].op = op
                build.op("collect", [op.results[i]], [result]).role = op.results[i].role


@compiler_pass(needs=[Fact.DISTRIBUTED, Fact.ASYNCHRONOUS_PRODUCTS], gives=[Fact.WAITS_COUNTED])
def count_pending(program: Program, schedule: Schedule, target: Target) -> None:
    def run(block: Block, ages: dict[Value, int]) -> dict[Value, int]:
        """`ages` has, for each ticket, the fewest products that can have been issued since."""
        for op in block.ops:
            if op.kind == "issue":
                ages = {ticket: age + 1 for ticket, age in ages.items()} | {op.results[1]: 0}
            elif op.kind == "await":
                op.attrs["pending"] = min(7, ages[op.args[0]])
            elif op.blocks:
                ages = ages | through(op, ages)
        return ages

    def through(op: Op, ages: dict[Value, int]) -> dict[Value, int]:
        flows, known = carried(op), None
        found = {v: ages[sources[0]] for same, sources in flows if sources[0] in ages for v in same}
        while found != known:
            known, ends = found, [run(block, ages | found) for block in op.blocks]
            ends = ends if op.kind == "if" else [ages, *ends]
            found = {
                v: min(end[source] for end, source in zip(ends, sources))
                for same, sources in flows
                if sources[0] in ends[0]
                for v in same
            }
            if op.kind == "if":
                break
        return found

    run(program.body, {})
    for block in program.body.blocks():
        _merge_awaits(block)
    for op in program.find("issue", "await", "collect"):
        if op.kind == "issue":
            del op.results[1:]
            op.args[2:] = [onto for onto in op.args[2:] if not is_zero(onto)]
        else:  # an operand in registers must outlast the product
            op.args = op.args[:1] if op.kind == "collect" else [x for x in op.args[1:] if not x.in_scratchpad]
    remove_dead(program.body)


def _merge_awaits(block: Block) -> None:
    """Of two waits with no product and no other work between them, one does for both."""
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
