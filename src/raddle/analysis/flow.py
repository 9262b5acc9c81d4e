"""Which values flow into which."""

import itertools
from collections.abc import Iterable, Iterator

from raddle.analysis.nesting import controls
from raddle.ir.core import Block, Program, Value
from raddle.ir.edit import carried


def dependents(block: Block, seeds: Iterable[Value]) -> set[Value]:
    """The seeds, and every value that may differ when one of them does."""
    found, count = set(seeds), -1
    while count != len(found):
        count = len(found)
        for op in block.walk():
            if not op.blocks and not found.isdisjoint(op.args):
                found.update(op.results)
            if op.kind == "for" and op.args[0] in found:
                found.add(op.body.params[0])
            for same, sources in carried(op):
                if not found.isdisjoint(sources):
                    found.update(same)
                elif not found.isdisjoint(controls(op)):
                    found.add(same[0])
    return found


def connected(links: Iterable[Iterable[Value]]) -> list[set[Value]]:
    """The sets of values that these links join."""
    groups: dict[Value, set[Value]] = {}
    for link in links:
        if parts := sorted((groups.setdefault(value, {value}) for value in link), key=len):
            for part in (part for part in parts if part is not parts[-1]):
                parts[-1].update(part)
                groups.update(dict.fromkeys(part, parts[-1]))
    return list({id(group): group for group in groups.values()}.values())


def computed_by_math(program: Program) -> set[Value]:
    """Tiles, and the scalars that another role could not recompute: those that come from a tile or a written array."""
    written = program.written
    tiles = [value for op in program.body.walk() for value in op.defined() if value.shape]
    fresh = [op.result for op in program.find("load") if op.attrs["window"].array in written]
    return dependents(program.body, tiles + fresh)


def ancestors(block: Block, seeds: Iterable[Value]) -> set[Value]:
    """The seeds, and every value that flows into one of them."""
    flows = {value: sources for op in block.walk() for same, sources in carried(op) for value in same}
    found, work = set(), list(seeds)
    while work:
        if (value := work.pop()) not in found:
            found.add(value)
            work += value.source.args if value.op and not value.source.blocks else flows.get(value, ())
    return found


def sent_scalars(program: Program) -> Iterator[tuple[Value, Value]]:
    """Once the roles are split: each scalar that one puts in a channel, with each that another may get for it."""
    for put, get in itertools.product(program.find("put"), program.find("get")):
        if put.args[0].source.attrs["channel"] is get.args[0].source.attrs["channel"]:
            yield from zip(put.args[1:], get.results)


def operand_chains(block: Block) -> set[Value]:
    """The operands that no other product feeds, and the tiles that they are made from."""
    fed = dependents(block, (op.result for op in block.walk() if op.kind == "dot"))
    operands = [value for op in block.walk() if op.kind == "dot" for value in op.args[:2] if value not in fed]
    return {value for value in ancestors(block, operands) if value.shape}
