"""Fixes the ring depths, the offsets and the number of residents, where the matrix unit works in the scratchpad.

Residents overlap each other, so each is packed tight: only loads have a spare slot, and two buffers share bytes if the
channels that exist already order their uses. If not even one fits, it gives up its spare slots.

    k = copy;  h = stash (convert k);  s = stash (dot h, h);  p = stash (exp2 s)       =>      p has the bytes of h
"""

import itertools
from collections import Counter, defaultdict

from raddle.ir.core import Block, Buffer, Channel, Program, Role, Value
from raddle.ir.facts import Fact
from raddle.ir.types import round_up
from raddle.machines import Machine
from raddle.passes.manager import compiler_pass
from raddle.passes.memory.allocate import OverBudget, bill, first_fit, settle_least_depths
from raddle.passes.schedule import Schedule
from raddle.targets.chips.costs import best_residents
from raddle.targets.target import Target

Pairs = set[frozenset[Buffer]]


@compiler_pass(needs=[Fact.SCALARS_SENT], gives=[Fact.OFFSETS], decides=["depths", "residents"])
def pack(program: Program, schedule: Schedule, target: Target) -> None:
    machine = target.machine
    settle_least_depths(program, schedule)
    free = [channel for channel in program.channels if channel.name not in schedule.depths]
    for channel in program.channels:
        crossing = channel.consumers != [channel.producer] and not schedule.pack
        spare = bool(schedule.overlap) and (channel.fetched or crossing or channel.name == "item")
        channel.resize(schedule.depths.get(channel.name, channel.least_depth + spare))
    stashes = Counter(op.attrs["channel"] for op in program.find("transfer") if op.body.ops[0].kind == "write")
    single = {channel for channel, count in stashes.items() if count == channel.depth == 1 and schedule.pack}
    pairs = {pair for block in program.body.blocks() for pair in _ordered_pairs(block, single)}
    most = min(machine.most_residents, machine.workers // len(program.math_roles))
    if (schedule.residents or 1) > most:
        message = f"{machine.name} can keep {most} such work items in flight, not {schedule.residents}"
        raise OverBudget(message, program.position)
    room = machine.scratchpad_bytes - round_up(machine.port_bytes, _alignment(program)) * bool(program.find("dot"))
    budget = room // (schedule.residents or 1)
    while not _lay_out(program, pairs, machine) or program.scratchpad_bytes > budget:
        if not (deep := [channel for channel in free if channel.depth > channel.least_depth]):
            program.residents = schedule.residents or 1
            halves = "; the two operands of a product must also lie in opposite halves" * machine.opposite_halves
            raise OverBudget(bill(program, schedule, machine, budget, halves), program.position)
        channel = max(deep, key=lambda channel: (channel.name != "item", not channel.step_cycles, channel.bytes))
        channel.resize(channel.depth - 1)
        program.notes.append(f"slot {channel.depth + 1} of channel {channel.name}")
    program.most_residents = fitting = min(most, room // max(1, program.scratchpad_bytes))
    program.residents = schedule.residents = schedule.residents or best_residents(program, machine, fitting)
    program.port_bytes = machine.scratchpad_bytes - room
    schedule.depths = {channel.name: channel.depth for channel in program.channels}
    program.buffers.sort(key=lambda buffer: buffer.offset)
    for role in program.math_roles:
        role.warps = machine.workers // program.residents // len(program.math_roles)
    for before, role in itertools.pairwise(program.roles):
        role.first_warp = before.first_warp + before.warps


def _ordered_pairs(block: Block, channels: set[Channel]) -> Pairs:
    """Runs through the block twice with vector clocks, for the pairs whose uses take turns without a new wait."""
    clocks: defaultdict[Role | None, dict[Role | None, int]] = defaultdict(dict)
    published: dict[Value, dict[Role | None, int]] = {}
    open_uses: Counter[Channel] = Counter()
    last_uses: defaultdict[Channel, dict[Role | None, int]] = defaultdict(dict)
    clashes = set()
    for time, op in enumerate(block.ops * 2, 1):
        channel = op.attrs.get("channel")
        if op.kind == "release" and channel and channel in open_uses:
            open_uses[channel] -= 1
            last_uses[channel][op.role] = clocks[op.role].get(op.role, 0)
        elif op.kind != "release":
            for role in {inner.role for inner in op.walk()}:
                clocks[role][role] = time
        if op.kind == "read":
            mine = clocks[op.role]
            mine.update({role: max(at, mine.get(role, 0)) for role, at in published.get(op.args[0], {}).items()})
        elif op.kind == "transfer" and channel:
            known = clocks[channel.producer]
            published.update(dict.fromkeys(op.results, known.copy()))
            for other, count in open_uses.items() if channel in channels else ():
                if count or any(known.get(role, 0) < at for role, at in last_uses[other].items()):
                    clashes.add(frozenset((channel, other)))
            if channel in channels:
                open_uses[channel] = len(channel.consumers)
    apart = (pair for pair in itertools.combinations(open_uses, 2) if frozenset(pair) not in clashes)
    return {frozenset(pair) for a, b in apart for pair in itertools.product(a.buffers, b.buffers)}


def _alignment(program: Program) -> int:
    return max((buffer.alignment for buffer in program.buffers), default=1)


def _lay_out(program: Program, pairs: Pairs, machine: Machine) -> bool:
    """Largest first, each at the lowest offset that it may have. Says whether each stayed within its half."""
    placed: list[Buffer] = []
    middle = machine.scratchpad_bytes // 2
    for buffer in sorted(program.buffers, key=lambda buffer: (buffer.half is None, -buffer.bytes)):
        first_fit(buffer, middle if buffer.half else 0, placed, pairs)
        placed.append(buffer)
    program.scratchpad_bytes = round_up(max((x.offset + x.bytes for x in placed), default=0), _alignment(program))
    return all(buffer.offset + buffer.bytes <= middle for buffer in placed if buffer.half == 0)
