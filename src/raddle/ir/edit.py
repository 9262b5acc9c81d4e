"""Copying and rewriting programs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.ops import KINDS


def clone(ops: Iterable[Op], renamed: dict[Value, Value]) -> list[Op]:
    """Copies of `ops` that read through `renamed`, to which the values that they define are added."""

    def fresh(values: list[Value]) -> list[Value]:
        renamed.update((value, value.like()) for value in values)
        return [renamed[value] for value in values]

    def current(values: list[Value]) -> list[Value]:
        return [renamed.get(value, value) for value in values]

    copies = []
    for op in ops:
        blocks = [Block(fresh(block.params), clone(block.ops, renamed), current(block.yields)) for block in op.blocks]
        copies.append(Op(op.kind, current(op.args), fresh(op.results), op.position, op.attrs.copy(), blocks, op.role))
    return copies


def copy_program(program: Program) -> Program:
    """A copy of a program that has no roles yet."""
    body = Block(ops=clone(program.body.ops, {}))
    return Program(
        program.name,
        program.position,
        program.arrays,
        program.scalars,
        body,
        facts=set(program.facts),
        history=program.history,
    )


def substitute(block: Block, replacements: Mapping[Value, Value]) -> None:
    for inner in block.blocks():
        for values in (inner.yields, *(op.args for op in inner.ops)):
            for index, value in enumerate(values):
                while value in replacements:
                    value = values[index] = replacements[value]


def rebuild(block: Block) -> Iterator[tuple[Op, Builder]]:
    """Empties each block, innermost first, and yields its old ops with a builder to put back those that stay."""
    for inner in block.blocks():
        old, inner.ops = inner.ops, []
        for op in old:
            yield op, Builder(inner.ops, op.position, op.role)


def users(block: Block) -> defaultdict[Value, list[Op]]:
    """The ops that use each value, once per use. A yield counts as a use by the op that owns the block."""
    found = defaultdict(list)
    for op in block.walk():
        for values in (op.args, *(inner.yields for inner in op.blocks)):
            for value in values:
                found[value].append(op)
    return found


def carried(op: Op) -> list[tuple[list[Value], list[Value]]]:
    """For each result of a loop or branch: the values that stand for it, and the values that flow into it."""
    if op.kind == "if":
        return [([result], [block.yields[i] for block in op.blocks]) for i, result in enumerate(op.results)]
    if op.kind in ("for", "while"):
        columns = zip(op.results[::-1], op.body.params[::-1], op.args[::-1], op.body.yields[::-1])
        return [([result, param], [initial, passed]) for result, param, initial, passed in columns][::-1]
    return []


def add_carried(op: Op, like: Value, sources: list[Value]) -> list[Value]:
    """Makes a `for` or `if` carry one more value, from these sources, and returns those that stand for it."""
    same = [like.like() for _ in range(1 + (op.kind == "for"))]
    for value in same:
        value.op = op
    for values, value in zip((op.results, op.body.params), same):
        values.append(value)
    for values, value in zip(source_lists(op), sources):
        values.append(value)
    return same


def source_lists(op: Op) -> list[list[Value]]:
    """The two lists that end in what flows into the results of a loop or branch."""
    return [block.yields for block in op.blocks] if op.kind == "if" else [op.args, op.body.yields]


def accumulator_chains(block: Block) -> list[list[Value]]:
    """The accumulators in flight: for each, the values that pass it on from product to product."""
    issues = [op for op in block.walk() if op.kind == "issue"]
    links = [(op.args[2], op.result) for op in issues if op.args[2:]]
    links += [(x, y) for op in block.walk() for same, sources in carried(op) for x in sources for y in same]
    webs = {op.result: {op.result} for op in issues}
    while joins := [(x, y) for x, y in links if x in webs and y not in webs[x]]:
        for x, y in joins:
            merged = webs[x] | webs.get(y, {y})
            webs.update(dict.fromkeys(merged, merged))
    found = defaultdict(list)
    for value in (value for op in block.walk() for value in op.defined() if value in webs):
        found[id(webs[value])].append(value)
    return list(found.values())


def remove_dead(block: Block) -> None:
    """Drops the ops and the carried values that no effect depends on."""
    owner = {inner: op for op in block.walk() for body in op.blocks for inner in body.ops}
    live: set[Op | Value] = set()
    work: list[Op | Value] = [op for op in block.walk() if KINDS[op.kind].effect]
    work += block.yields
    flows = {v: (*same, *sources) for op in block.walk() for same, sources in carried(op) for v in same}
    while work:
        if (node := work.pop()) in live:
            continue
        live.add(node)
        if isinstance(node, Value):
            work += [*flows.get(node, ()), node.op] if node.op else []
        else:
            work += node.args[:2] if node.kind == "for" else node.args
            work += node.results if node.kind == "while" else []
            work += [owner[node]] if node in owner else []
    for inner in block.blocks():
        inner.ops = [op for op in inner.ops if op in live]
        for op in inner.ops:
            if op.kind in ("for", "if"):
                select_carried(op, [i for i, result in enumerate(op.results) if result in live])


def select_carried(op: Op, kept: list[int]) -> None:
    """Keeps these of the values that a `for` or `if` carries, in this order."""
    op.results = [op.results[i] for i in kept]
    for block in op.blocks:
        block.yields = [block.yields[i] for i in kept]
    if op.kind == "for":
        op.args[2:] = [op.args[2 + i] for i in kept]
        op.body.params[1:] = [op.body.params[1 + i] for i in kept]
