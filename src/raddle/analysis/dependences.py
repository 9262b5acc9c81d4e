"""Which ops of a block must come before which."""

from collections import defaultdict

from raddle.analysis.values import viewed
from raddle.ir.core import Block, Op, Value


def dependences(block: Block) -> dict[Op, list[Op]]:
    """For each op, those that must come before it."""
    members = set(block.ops)
    awaits = {op.args[0]: op for op in block.ops if op.kind == "await"}
    readers: defaultdict[Value, list[Op]] = defaultdict(list)
    accesses: list[Op] = []
    before: dict[Op, list[Op]] = {}
    for op in block.ops:
        needs = [value.source for value in op.reads() if value.op in members]
        if op.kind == "collect" and op.args[-1] in awaits:
            needs.append(awaits[op.args[-1]])
        if op.kind == "release":
            needs += [reader for tile in op.args[1:] for reader in readers[tile] if reader.role in (None, op.role)]
            # A tile carried over from the step before may be read through a view that was carried beside it.
            if op.args[0] in block.params:
                mine = (x for x in before if x.role in (None, op.role))
                needs += [x for x in mine if any(v.in_scratchpad and v in block.params for v in x.reads())]
        else:
            for value in op.reads():
                if value.in_scratchpad:
                    readers[viewed(value)].append(op)
        if any(inner.kind in ("barrier", "store") or "ordered" in inner.attrs for inner in op.walk()):
            needs += accesses[-1:]
            accesses.append(op)
        before[op] = needs
    return before


def fetches(op: Op) -> bool:
    """Whether it only makes a tile in the scratchpad available, at no cost to a math role."""
    if op.kind == "transfer":
        return op.attrs["channel"].producer.fetches
    return op.kind in ("transpose", "slice") and op.result.in_scratchpad


def descendants(before: dict[Op, list[Op]], seeds: list[Op]) -> set[Op]:
    found = set(seeds)
    for op, needs in before.items():
        if not found.isdisjoint(needs):
            found.add(op)
    return found
