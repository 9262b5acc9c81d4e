"""Orders the ops of a block so that products are issued early and awaited late."""

from collections import defaultdict

from raddle.ir.core import Block, Op, Value
from raddle.machines import Machine
from raddle.passes.analysis import index_tiles, viewed
from raddle.passes.cost import cycles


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
    """Whether it only makes a tile in the scratchpad available, and no other math role waits for that."""
    if op.kind == "transfer":
        channel = op.attrs["channel"]
        return channel.producer.fetches or channel.consumers == [channel.producer]
    return op.kind in ("transpose", "slice") and op.result.in_scratchpad


def descendants(before: dict[Op, list[Op]], seeds: list[Op]) -> set[Op]:
    found = set(seeds)
    for op, needs in before.items():
        if not found.isdisjoint(needs):
            found.add(op)
    return found


def reorder(body: Block, machine: Machine) -> None:
    """List scheduling of a loop's body. An op that only fetches an operand waits until something needs it."""
    before, position = dependences(body), {op: i for i, op in enumerate(body.ops)}
    for param, passed in zip(body.params[1:], body.yields):
        if param.shape and passed.op in before and not param.in_scratchpad:
            # The next value takes this one's registers, so it must wait for a product that reads them.
            earlier = body.ops[: position[passed.source]]
            before[passed.source] += [op for op in earlier if op.kind == "await" and param in op.args]
    remaining = dict.fromkeys(body.ops, 0.0)
    for op in reversed(body.ops):
        for need in before[op]:
            remaining[need] = max(remaining[need], remaining[op] + cycles(op, machine))
    cheap = index_tiles(body)
    lazy = {
        op
        for op in body.ops
        if fetches(op) or op.kind in ("read", "transpose") or "ahead" in op.attrs or cheap.intersection(op.results)
    }
    done: dict[Op, None] = {}

    def take(op: Op) -> None:
        missing, work = set(), [op]
        while work:
            if (need := work.pop()) not in done and need not in missing:
                missing.add(need)
                work += before[need]
        done.update(dict.fromkeys(sorted(missing, key=position.__getitem__)))

    while left := [op for op in body.ops if op not in done]:
        blocked = descendants({op: before[op] for op in left}, [op for op in left if op.kind == "await"])
        ready = [op for op in left if op not in blocked and op not in lazy]
        if releases := [op for op in ready if op.kind == "release" and all(x in done for x in before[op])]:
            take(releases[0])
        elif issues := [op for op in ready if op.kind == "issue"]:
            take(max(issues, key=remaining.__getitem__))
        elif ready:
            take(ready[0])
        else:
            issued = {ticket: i for i, op in enumerate(done) for ticket in op.results}
            awaits = [op for op in left if op.kind == "await" and op.args[0].op not in left]
            take(min(awaits, key=lambda op: issued.get(op.args[0], -1), default=left[0]))
    body.ops = list(done)
