"""The values that loops and branches carry.

    result = for start, stop, initial           result = if condition
    with index, param                             yield first
      yield passed                              else
                                                  yield second

In a loop, `param` is `initial` in the first step and the last step's `passed` after that. A `while` is the same, but
that it has no start, stop or index.

A `for` can end early, as a kernel's `break` and `while` need. It then carries a bool called `while`, as no variable can
be, and all its work lies under a branch on that:

    for i in range(n), from while = true, acc = ..
        if while:  ..;  yield more, new
        else:      yield while, acc

Once that bool is false, the remaining steps do nothing. So a pass may treat the loop as any other, and what runs it may
leave those steps out. Every role's copy of the loop keeps the bool, so they all leave out the same ones.
"""

from collections import defaultdict
from typing import NamedTuple

from raddle.ir.core import Block, Op, Value
from raddle.ir.types import INT32_MAX, boolean

ENDLESS = INT32_MAX  # the stop of a `for` that only its condition is to end
_CONDITION = "while"  # the name of the parameter by which a `for` ends early


class Carried(NamedTuple):
    """One value that a loop or branch carries."""

    same: list[Value]  # those that stand for it: a loop's result and param, or a branch's result
    sources: list[Value]  # the two that flow into it: a loop's initial and passed, or what each side yields


def carried(op: Op) -> list[Carried]:
    """What the op carries, in the order of its results. Only loops and branches carry anything."""
    if not op.blocks:
        return []
    if op.kind == "if":
        then, otherwise = op.blocks
        return [Carried([result], [then.yields[i], otherwise.yields[i]]) for i, result in enumerate(op.results)]
    if op.kind == "for":
        columns = zip(op.results, op.body.params[1:], op.args[2:], op.body.yields)
    elif op.kind == "while":
        columns = zip(op.results, op.body.params, op.args, op.body.yields)
    else:
        return []
    return [Carried([result, param], [initial, passed]) for result, param, initial, passed in columns]


def carried_in(block: Block) -> list[Carried]:
    """What all the loops and branches in the block carry, in program order."""
    return [each for op in block.walk() if op.blocks for each in carried(op)]


def source_lists(op: Op) -> list[list[Value]]:
    """The two lists that end in what flows into the results of a loop or branch."""
    if op.kind == "if":
        return [block.yields for block in op.blocks]
    return [op.args, op.body.yields]


def add_carried(op: Op, like: Value, sources: list[Value]) -> list[Value]:
    """Makes a `for` or `if` carry one more value, from these sources, and returns those that stand for it."""
    same = [like.like()]
    op.results.append(same[0])
    if op.kind == "for":
        same.append(like.like())
        op.body.params.append(same[1])
    for value in same:
        value.op = op
    for values, source in zip(source_lists(op), sources):
        values.append(source)
    return same


def end_early(loop: Op, at_first: Value, after_step: Value) -> None:
    """Makes a `for` go on only while a condition holds, given its value before the loop and at the end of a step."""
    if at_first.literal and after_step.literal:
        return
    body = loop.body
    _, condition = add_carried(loop, Value(boolean, name="more"), [at_first, after_step])
    condition.name = _CONDITION
    sides = [Block(ops=body.ops, yields=body.yields), Block(yields=body.params[1:])]
    body.yields = [each.like() for each in loop.results]
    body.ops = [Op("if", [condition], list(body.yields), loop.position, blocks=sides, role=loop.role)]


def condition_place(op: Op) -> int | None:
    """If this is a `for` that can end early: the index of its condition, among the values that it carries."""
    if op.kind == "for":
        for place, param in enumerate(op.body.params[1:]):
            if param.name == _CONDITION:
                return place
    return None


def is_endless(op: Op) -> bool:
    """Whether this is a `for` whose range says nothing of how many steps it has."""
    return condition_place(op) is not None and bool(op.args[1].literal == ENDLESS)


def select_carried(op: Op, kept: list[int]) -> None:
    """Keeps only these of the values that a `for` or `if` carries, in this order."""
    op.results = [op.results[i] for i in kept]
    for block in op.blocks:
        block.yields = [block.yields[i] for i in kept]
    if op.kind == "for":
        initial, params = op.args[2:], op.body.params[1:]
        op.args[2:] = [initial[i] for i in kept]
        op.body.params[1:] = [params[i] for i in kept]


def accumulator_chains(block: Block) -> list[list[Value]]:
    """For each accumulator in flight, the values that pass it on from product to product, in program order.

    The values of one chain share their registers.
    """
    issues = [op for op in block.walk() if op.kind == "issue"]
    if not issues:
        return []
    passes_to: defaultdict[Value, list[Value]] = defaultdict(list)
    for op in issues:
        for onto in op.args[2:]:
            passes_to[onto].append(op.result)
    for same, sources in carried_in(block):
        for source in sources:
            passes_to[source] += same

    # A chain starts at an issue and spreads forwards. Two that reach one value are one chain.
    chain_of = {op.result: {op.result} for op in issues}
    work = list(chain_of)
    while work:
        value = work.pop()
        for later in passes_to[value]:
            if later in chain_of[value]:
                continue
            if later not in chain_of:
                work.append(later)
            merged = chain_of[value] | chain_of.get(later, {later})
            chain_of.update(dict.fromkeys(merged, merged))

    chains: defaultdict[int, list[Value]] = defaultdict(list)
    for op in block.walk():
        for value in op.defined():
            if value in chain_of:
                chains[id(chain_of[value])].append(value)
    return list(chains.values())


def first_of_chains(block: Block) -> dict[Value, Value]:
    """For each value of an accumulator chain, the chain's first, which can stand for the registers that they share."""
    return {value: chain[0] for chain in accumulator_chains(block) for value in chain}
