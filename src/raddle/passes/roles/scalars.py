"""Sends the scalars that a role needs and cannot recompute: those that come from a tile or from a written array.

The loader also takes over an item's searches, which are loops of scalar loads, since it runs ahead of the others.

    n = reshape@math t              n = reshape@math t
    for k in range(n):      =>      slot, m = transfer: put@math n
        copy@loader ..              n2 = get m;  release@loader slot
                                    for k in range(n2): ..
"""

from collections import defaultdict

from raddle.analysis.nesting import controls, nesting
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Role, Value
from raddle.ir.edit import carried, substitute
from raddle.ir.facts import Fact
from raddle.ir.layouts import Scratch
from raddle.ir.types import int32
from raddle.passes.manager import compiler_pass
from raddle.passes.memory.channels import add_channel, open_transfer
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target


def message(count: int, name: str) -> Value:
    """A tile that holds this many scalars, of any type."""
    return Value(int32, (count,), name, Scratch(1, count, 1, int32.itemsize, swizzled=False, flipped=False))


@compiler_pass(needs=[Fact.CHANNELS], gives=[Fact.SCALARS_SENT])
def send_scalars(program: Program, schedule: Schedule, target: Target) -> None:
    body, first = program.items.body, program.roles[0]
    around = dict(nesting(body))
    for op, outer in around.items():
        alone = op.kind == "for" and not any(x.role or x.kind in ("transfer", "barrier") for x in op.walk())
        if (
            first.copies_asynchronously
            and alone
            and any(x.kind == "load" for x in op.walk())
            and all(x.kind == "if" for x in outer)
        ):
            op.role = first
    readers = defaultdict(list)
    for role in program.roles:
        for source in _sources(around, role):
            readers[source].append(role)
    for block in list(body.blocks()):
        for source in [op for op in block.ops if readers[op] not in ([], [op.role])]:
            _send(program, block, source, readers[source], any(op.kind == "for" for op in around[source]))
    if followers := program.roles[1:]:
        item = message(len(program.items.body.params) + 2, "item")  # two flags, then the indices
        program.items.attrs["channel"] = add_channel(
            program, first, followers, [("item", item)], program.items.position
        )


def _sources(around: dict[Op, tuple[Op, ...]], role: Role) -> set[Op]:
    """The ops that some role runs and whose scalar results this one needs."""
    flows = {value: sources for op in around for same, sources in carried(op) for value in same}
    work: list[Op | Value] = [op for op in around if op.role is role or role in op.attrs.get("roles", ())]
    work += [op for op in around if op.kind == "transfer" and role in op.attrs["channel"].consumers]
    found, seen = set(), set()
    while work:
        if (node := work.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, Op):
            work += [*(controls(node) if node.blocks else node.args), *around.get(node, ())]
            if node.kind == "while" or (node.role is role and node.blocks):  # these keep all that they carry
                work += node.results
        elif node.op and node.kind not in ("transfer", "issue") and (node.op.blocks or not node.shape):
            if node.op.role and node in node.op.results:
                found.add(node.op)
            if node.op.role in (None, role):
                work += [node.op, *flows.get(node, ())]
    return found


def _send(program: Program, block: Block, source: Op, readers: list[Role], looped: bool) -> None:
    assert source.role is not None
    name, scalars = next((x.name for x in source.results if x.name), "scalar"), source.results
    tile, received = message(len(scalars), name), [scalar.like() for scalar in scalars]
    substitute(block, dict(zip(scalars, received)))
    channel = add_channel(program, source.role, readers, [(name, tile)], source.position)
    channel.step_cycles = int(looped)
    transfer, producer = open_transfer(channel, [tile], source.position)
    producer.op("put", [transfer.body.params[1], *scalars])
    build = Builder([transfer], source.position)
    build.op("get", [tile], received)
    for build.role in readers:
        build.op("release", transfer.results, channel=channel)
    at = block.ops.index(source) + 1
    block.ops[at:at] = build.ops
