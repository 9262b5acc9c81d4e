"""Which values flow into which."""

import itertools
from collections.abc import Iterable, Iterator

from raddle.analysis.nesting import controls
from raddle.analysis.values import is_matrix, viewed
from raddle.ir.carrying import carried, carried_in
from raddle.ir.core import Block, Op, Program, Value


def dependents(block: Block, seeds: Iterable[Value]) -> set[Value]:
    """The seeds, and every value in the block that may differ when one of them does."""
    found = set(seeds)
    if not found:
        return found
    ops = list(block.walk())
    while True:  # a loop carries values back to earlier ops, so one sweep may not find them all
        count = len(found)
        for op in ops:
            if op.blocks:
                _add_dependents_through(op, found)
            elif not found.isdisjoint(op.args):
                found.update(op.results)
        if len(found) == count:
            return found


def _add_dependents_through(op: Op, found: set[Value]) -> None:
    """Adds the values that a loop or branch defines, and that may differ when those already found do."""
    if op.kind == "for" and op.args[0] in found:
        found.add(op.body.params[0])
    for same, sources in carried(op):
        if not found.isdisjoint(sources):
            found.update(same)
        elif not found.isdisjoint(controls(op)):  # the number of steps changes the result, and no one step's value
            found.add(same[0])


def ancestors(block: Block, seeds: Iterable[Value]) -> set[Value]:
    """The seeds, and every value that flows into one of them. The bounds of loops and conditions do not flow."""
    sources_of = {value: sources for same, sources in carried_in(block) for value in same}
    found: set[Value] = set()
    work = list(seeds)
    while work:
        value = work.pop()
        if value in found:
            continue
        found.add(value)
        if value.op and not value.op.blocks:
            work += value.op.args
        else:
            work += sources_of.get(value, ())
    return found


def connected(links: Iterable[Iterable[Value]]) -> list[set[Value]]:
    """The sets of values that these links join. A link joins all the values in it."""
    group_of: dict[Value, set[Value]] = {}
    for link in links:
        groups = sorted((group_of.setdefault(value, {value}) for value in link), key=len)
        if not groups:
            continue
        largest = groups.pop()  # the others move into it, so that no value moves often
        for group in groups:
            if group is not largest:
                largest.update(group)
                group_of.update(dict.fromkeys(group, largest))
    distinct = {id(group): group for group in group_of.values()}
    return list(distinct.values())


def computed_by_math(program: Program) -> set[Value]:
    """Tiles, and the scalars that another role could not recompute: those that come from a tile or a written array."""
    written = program.written
    tiles = [value for op in program.body.walk() for value in op.defined() if value.shape]
    may_change = [op.result for op in program.find("load") if op.attrs["window"].array in written]
    return dependents(program.body, tiles + may_change)


def sent_scalars(program: Program) -> Iterator[tuple[Value, Value]]:
    """Once the roles are split: each scalar that one puts in a channel, with each that another may get for it."""
    for put, get in itertools.product(program.find("put"), program.find("get")):
        (sent_in, *sent), (received_in,) = put.args, get.args
        if sent_in.source.attrs["channel"] is received_in.source.attrs["channel"]:
            yield from zip(sent, get.results)


def matrix_operands(program: Program) -> set[Value]:
    """The tiles that the matrix unit takes, in whole or in part. A product with an extent of 1 is vector work."""
    products = [op for op in program.find("dot") if all(map(is_matrix, op.args))]
    return {viewed(arg) for op in products for arg in op.args[:2]}


def operand_chains(block: Block) -> set[Value]:
    """The operands of products that no other product feeds, and the tiles that they are made from."""
    products = [op for op in block.walk() if op.kind == "dot"]
    fed = dependents(block, [op.result for op in products])
    operands = [value for op in products for value in op.args[:2] if value not in fed]
    return {value for value in ancestors(block, operands) if value.shape}
