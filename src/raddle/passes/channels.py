"""Gives each tile in the scratchpad a channel.

The program is still one sequence: a `transfer` stands for the producer filling a slot and the consumer waiting for it.
Loads with the same first and last user share a slot, and transfers that are never held at once share a ring.

    x = load a[..] role=loader          slot, x = transfer
    ..                                      copy a[..]
    issue x, ..                 =>      issue x, ..
    await ..                            await ..
                                        release slot
"""

from collections import defaultdict

from raddle.ir.build import Builder
from raddle.ir.core import Block, Buffer, Channel, Op, Program, Value
from raddle.ir.types import int32, round_up
from raddle.machines import Machine
from raddle.passes.analysis import untransposed
from raddle.passes.cost import matrix_cycles
from raddle.passes.schedule import Schedule


def add_channels(program: Program, schedule: Schedule, machine: Machine) -> None:
    rings: defaultdict[object, list[Channel]] = defaultdict(list)

    def free_channel(fills: list[Op], held: set[Channel], step_cycles: int) -> Channel:
        def source(op: Op) -> object:
            array = op.attrs["window"].array if op.kind == "load" else None
            return array, op.result.place, op.attrs.get("role"), op.attrs.get("multicast")

        alike = rings[step_cycles > 0, *map(source, fills)]
        if held.issuperset(alike):
            alike.append(_new_channel(program, fills))
            alike[-1].step_cycles = step_cycles
        return next(channel for channel in alike if channel not in held)

    def visit(block: Block, held: set[Channel], step_cycles: int) -> None:
        starting, old = _lifetimes(block), block.ops
        ending: defaultdict[Op, list[Op]] = defaultdict(list)
        block.ops = []
        for op in old:
            for fills, last in starting[op]:
                channel = free_channel(fills, held, step_cycles)
                held = held | {channel}
                block.ops.append(_transfer(fills, channel))
                ending[last].append(block.ops[-1])
            if not _fills(op):
                block.ops.append(op)
            for inner in op.blocks:
                visit(inner, held, max(1, round(matrix_cycles(inner, machine))) if op.kind == "for" else step_cycles)
            for transfer in ending[op]:
                channel = transfer.attrs["channel"]
                Builder(block.ops, transfer.position).op("release", transfer.results, channel=channel)
                held = held - {channel}

    visit(program.items.body, set(), 0)


def _fills(op: Op) -> bool:
    return op.kind in ("load", "stash") and op.result.in_scratchpad


def _lifetimes(block: Block) -> defaultdict[Op, list[tuple[list[Op], Op]]]:
    """For each op: the groups of loads or stashes to transfer just before it, and the last user of each group."""
    readers: defaultdict[Value, list[Op]] = defaultdict(list)
    for op in block.ops:
        for value in op.reads():
            if value.in_scratchpad:
                readers[untransposed(value)].append(op)
    groups: defaultdict[object, list[Op]] = defaultdict(list)
    for op in filter(_fills, block.ops):
        real = [user for user in readers[op.result] if user.kind != "transpose"]
        groups[op if op.kind == "stash" else (op.attrs["role"], real[0], real[-1])].append(op)
    starting = defaultdict(list)
    for fills in groups.values():
        first = min((op if op.kind == "stash" else readers[op.result][0] for op in fills), key=block.ops.index)
        starting[first].append((fills, readers[fills[0].result][-1]))
    return starting


def _new_channel(program: Program, fills: list[Op]) -> Channel:
    buffers = []
    for op in fills:
        name = op.attrs["window"].array.name if op.kind == "load" else op.result.name or "tile"
        layout = op.result.scratch
        buffers.append(add_buffer(program, name, round_up(layout.bytes, layout.alignment), layout.alignment))
    math = program.role("math")
    channel = Channel(
        "+".join(b.name for b in buffers), fills[0].attrs.get("role", math), [math], buffers, fills[0].position
    )
    channel.multicast = any(op.attrs.get("multicast") for op in fills)
    program.channels.append(channel)
    return channel


def add_buffer(program: Program, name: str, slot_bytes: int, alignment: int) -> Buffer:
    count = sum(buffer.name.partition(".")[0] == name for buffer in program.buffers)
    program.buffers.append(Buffer(f"{name}.{count}" if count else name, slot_bytes, alignment))
    return program.buffers[-1]


def _transfer(fills: list[Op], channel: Channel) -> Op:
    results = [Value(int32, name="slot"), *(op.result for op in fills)]
    producer = Block([value.like() for value in results])
    slot, *tiles = producer.params
    for op, tile in zip(fills, tiles):
        build = Builder(producer.ops, op.position)
        if op.kind == "load":
            build.op("copy", [slot, tile, *op.args], **op.attrs).attrs["channel"] = channel
        else:
            build.op("write", [tile, *op.args])
    return Op("transfer", [], results, fills[0].position, {"channel": channel}, [producer])
