"""Fixes the depth of each ring and the offset of each buffer.

It assumes that every channel exists, and that transfers and releases are in their final order.

Every ring starts as deep as its latency asks for, and stores leave through staging bytes by the copy engine. While that
does not fit, the cheapest thing is given up; in the end the kernel is refused with an itemised bill.

    channel k, v; store o       =>      k: 2 x 32768 at 0;  v: 2 x 32768 at 65536;  staging: 2 x 16384 at 131072
"""

import itertools
from collections import Counter
from collections.abc import Iterator

from raddle.errors import CompileError
from raddle.ir.core import Block, Buffer, Channel, Op, Program, Role, Value
from raddle.ir.edit import carried
from raddle.ir.facts import Fact
from raddle.ir.layouts import STAGED_COLUMNS, WARP_ROWS
from raddle.ir.types import cdiv, round_up
from raddle.machines import Machine
from raddle.passes.manager import compiler_pass
from raddle.passes.memory.channels import add_buffer
from raddle.passes.memory.lifetimes import Sharing, Tenant, possible_sharings
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_DEEPEST = 6
_SMALL = 1024  # bytes that are not worth giving anything up for
_BARRIER_PAIR = 16  # bytes


class OverBudget(CompileError):
    """The scratchpad cannot hold this schedule."""


class NoSuchChannel(CompileError):
    """The schedule's depths are for other choices."""


@compiler_pass(needs=[Fact.SCALARS_SENT], gives=[Fact.OFFSETS], decides=["depths", "staging"])
def allocate(program: Program, schedule: Schedule, target: Target) -> None:
    machine = target.machine
    settle_least_depths(program, schedule)
    for channel in program.channels:
        channel.resize(schedule.depths.get(channel.name, _wanted_depth(channel, machine)))
    stagings = [tenant for role in program.math_roles if (tenant := _staging(program, role, schedule))]
    sums = [tenant for role in program.math_roles if (tenant := _sums(program, role))]
    barriers = add_buffer(program, "barriers", 0, 8)
    permitted: list[list[Sharing]] = [[]]
    sacrifices = _sacrifices(program, schedule, stagings, sums, permitted)
    budget = (machine.scratchpad_bytes + target.reserved_bytes) // program.residents - target.reserved_bytes
    while (allowed := _fit(program, barriers, permitted, budget)) is None:
        if (note := next(sacrifices, None)) is None:
            raise OverBudget(bill(program, schedule, machine, budget), program.position)
        program.notes += [note] * bool(note)
    schedule.depths = {channel.name: channel.depth for channel in program.channels}
    schedule.staging = max((tenant.buffers[0].slots for tenant in stagings), default=0)
    for tenant in *stagings, *sums:
        for op in tenant.ops if tenant.bytes else ():
            op.attrs["staging"] = tenant.buffers[0]
    for sharing in allowed:
        sharing.hand_over(program)
        program.notes.append(f"overlap between {sharing.first.name} and {sharing.second.name}, which share bytes")
    offset = barriers.offset
    for channel in program.channels:
        channel.barriers, offset = offset, offset + _BARRIER_PAIR * channel.depth
    program.buffers = sorted((buffer for buffer in program.buffers if buffer.bytes), key=lambda buffer: buffer.offset)


def _bulk_stores(program: Program, role: Role, adding: bool) -> list[Op]:
    return [
        op for op in program.find("store") if op.attrs["bulk"] and op.role is role and ("adds" in op.attrs) == adding
    ]


def _sums(program: Program, role: Role) -> Tenant | None:
    """The staging bytes for atomic adds: each warp has room for its rows of the widest."""
    if not (adds := _bulk_stores(program, role, adding=True)):
        return None
    columns = max(op.args[0].registers.extents(op.args[0].shape)[1] for op in adds)
    buffer = add_buffer(program, "sums", role.warps * WARP_ROWS * columns * 4, 128)
    return Tenant(buffer.name, [buffer], adds, role, [role])


def _staging(program: Program, role: Role, schedule: Schedule) -> Tenant | None:
    if not (stores := _bulk_stores(program, role, adding=False)):
        return None
    buffer = add_buffer(program, "staging", role.warps * WARP_ROWS * STAGED_COLUMNS * 2, 1024)
    pieces = sum(op.args[0].registers.extents(op.args[0].shape)[1] for op in stores) // STAGED_COLUMNS
    most = min(2, pieces)
    buffer.slots = most if schedule.staging is None else min(most, schedule.staging)
    return Tenant(buffer.name, [buffer], stores, role, [role])


def _find_least_depths(
    block: Block,
    filled: Counter[Channel],
    numbers: dict[Value, tuple[Channel, int]],
    held: set[tuple[Channel, int, Role | None]],
) -> None:
    """Walks each loop twice. Slots are filled in turn, so a ring must reach from the oldest one held to the newest."""

    def hand_on(targets: list[Value], sources: list[Value]) -> None:
        numbers.update({target: numbers[source] for target, source in zip(targets, sources) if source in numbers})

    for op in block.ops:
        if op.kind == "transfer":
            channel = op.attrs["channel"]
            filled[channel] += 1
            numbers[op.result] = channel, filled[channel]
            held.update((*numbers[op.result], role) for role in channel.consumers)
            oldest = min(number for ring, number, _ in held if ring is channel)
            channel.least_depth = max(channel.least_depth, filled[channel] - oldest + 1)
        elif op.kind == "release":
            held.remove((*numbers[op.args[0]], op.role))
        elif op.kind == "if":
            _find_least_depths(op.blocks[1], otherwise := filled.copy(), numbers.copy(), held.copy())
            _find_least_depths(op.body, filled, numbers, held)
            hand_on(op.results, op.body.yields)
            filled |= otherwise  # the larger counts
        elif op.kind in ("for", "parallel"):
            params = [same[1] for same, _ in carried(op)]
            hand_on(params, op.args[2:])
            for _ in range(2 if any(param in numbers for param in params) else 1):
                _find_least_depths(op.body, filled, numbers, held)
                hand_on(params, op.body.yields)
            hand_on(op.results, params)


def settle_least_depths(program: Program, schedule: Schedule) -> None:
    _find_least_depths(program.body, Counter(), {}, set())
    channels = {channel.name: channel for channel in program.channels}
    for name, depth in schedule.depths.items():
        if name not in channels:
            raise NoSuchChannel(f"the schedule has a depth for {name!r}, but the channels are {', '.join(channels)}")
        if depth < channels[name].least_depth:
            reason = f"channel {name} holds {channels[name].least_depth} slots at once, so {depth} would deadlock"
            raise CompileError(reason, channels[name].position)


def _wanted_depth(channel: Channel, machine: Machine) -> int:
    if channel.consumers == [channel.producer]:
        return channel.least_depth
    ahead = cdiv(machine.load_latency, channel.step_cycles) if channel.producer.fetches and channel.step_cycles else 1
    if channel.step_cycles:
        ahead += len(channel.consumers) - 1  # they may be a step apart
    if channel.producer.minor and not channel.producer.fetches:  # it feeds the first of them and the last
        ahead += 2
    return max(channel.least_depth + 1, min(channel.least_depth + ahead, _DEEPEST))


def _sacrifices(
    program: Program, schedule: Schedule, stagings: list[Tenant], sums: list[Tenant], permitted: list[list[Sharing]]
) -> Iterator[str]:
    """Gives things up, cheapest first, and says what. Leave to share bytes is noted only if it is used."""
    free = [channel for channel in program.channels if channel.name not in schedule.depths and channel.bytes > _SMALL]
    sharings = list(possible_sharings(program, [*stagings, *sums]))

    def shrink(channels: list[Channel], spare: int) -> Iterator[str]:
        while deep := [channel for channel in channels if channel.depth > channel.least_depth + spare]:
            channel = max(deep, key=lambda channel: (channel.depth - channel.least_depth, channel.bytes))
            channel.resize(channel.depth - 1)
            yield f"slot {channel.depth + 1} of channel {channel.name}"

    def shrink_staging(slots: int, note: str) -> Iterator[str]:
        for (buffer,) in (tenant.buffers for tenant in stagings):
            if schedule.staging is None and buffer.slots > slots:
                buffer.slots = slots
                yield note

    tiny = [channel for channel in free if channel.bytes <= 2 * _SMALL * channel.depth]
    looped = [channel for channel in free if channel.step_cycles and channel not in tiny]
    yield from shrink(looped, 2)
    yield from shrink_staging(1, "the second staging slot for stores")
    yield from shrink([channel for channel in free if channel not in looped + tiny], 0)
    yield from shrink(looped, 1)
    permitted.append([sharing for sharing in sharings if not sharing.looped])
    yield ""
    yield from shrink_staging(0, "staging: stores go straight from registers")
    yield from shrink(looped + tiny, 0)
    permitted.append(sharings)
    yield ""


def _fit(program: Program, barriers: Buffer, permitted: list[list[Sharing]], budget: int) -> list[Sharing] | None:
    """Lays the buffers out under the first set of sharings that is enough, less those that it can do without."""
    for sharings in permitted:
        allowed = sorted((x for x in sharings if x.saving > _SMALL), key=lambda x: (-x.cost, x.saving))
        if _lay_out(program, barriers, allowed) <= budget:
            for sharing in list(allowed):
                if _lay_out(program, barriers, fewer := [x for x in allowed if x is not sharing]) <= budget:
                    allowed = fewer
            _lay_out(program, barriers, allowed)
            return [sharing for sharing in allowed if sharing.overlaps]
    return None


def _lay_out(program: Program, barriers: Buffer, allowed: list[Sharing]) -> int:
    """Returns the bytes that it takes."""
    pairs = {frozenset(pair) for x in allowed for pair in itertools.product(x.first.buffers, x.second.buffers)}
    placed: list[Buffer] = []
    for buffer in sorted(program.buffers, key=lambda buffer: (-buffer.alignment, -buffer.bytes * bool(allowed))):
        if buffer is barriers:
            handovers = sum(len(x.first.readers) + len(x.second.readers) for x in allowed if x.overlaps)
            buffer.slot_bytes = _BARRIER_PAIR * (handovers + sum(channel.depth for channel in program.channels))
        first_fit(buffer, 0, placed, pairs)
        placed.append(buffer)
    program.scratchpad_bytes = max(buffer.offset + buffer.bytes for buffer in placed)
    return program.scratchpad_bytes


def first_fit(buffer: Buffer, start: int, placed: list[Buffer], pairs: set[frozenset[Buffer]]) -> None:
    """Gives it the lowest offset from `start` at which it overlaps only those that it is paired with."""
    buffer.offset = round_up(start, buffer.alignment)
    for other in sorted(placed, key=lambda other: other.offset):
        if buffer.overlaps(other) and frozenset((buffer, other)) not in pairs:
            buffer.offset = round_up(other.offset + other.bytes, buffer.alignment)


def bill(program: Program, schedule: Schedule, machine: Machine, budget: int, rule: str = "") -> str:
    lines = [f"  {b.name}: {b.slots} x {b.slot_bytes:,} = {b.bytes:,} bytes" for b in program.buffers if b.bytes]
    head = f"this kernel needs {program.scratchpad_bytes:,} bytes of scratchpad and {machine.name} has"
    advice = "use smaller tiles" + ", or leave the depths and staging to the compiler" * bool(
        schedule.depths or schedule.staging
    )
    each = f" for each of {program.residents} residents" * (program.residents > 1)
    return "\n".join([f"{head} {budget:,}{each}{rule}; {advice}", *lines])
