"""Fixes the depth of each ring, the offset of each buffer, and each role's warps and registers.

Every ring starts as deep as the latency of a load asks for, and stores leave through staging bytes by the copy engine.
While that does not fit, the cheapest thing is given up; in the end the kernel is refused with an itemised bill.

    channel k, v; store o       =>      k: 2 x 32768 at 0;  v: 2 x 32768 at 65536;  staging: 2 x 16384 at 131072
"""

from collections.abc import Iterator

from raddle.errors import CompileError
from raddle.ir.core import Buffer, Channel, Program
from raddle.ir.layouts import STAGED_COLUMNS, STAGED_ROWS
from raddle.ir.types import cdiv, round_up
from raddle.machines import Machine
from raddle.passes.channels import add_buffer
from raddle.passes.cost import HELPER_REGISTERS, WARP_GROUP, launch_registers, register_split
from raddle.passes.schedule import Schedule

_DEEPEST = 6


class OverBudget(CompileError):
    """The scratchpad cannot hold this schedule."""


def allocate(program: Program, schedule: Schedule, machine: Machine) -> None:
    _check_depths(program, schedule)
    for channel in program.channels:
        _set_depth(channel, schedule.depths.get(channel.name, _wanted_depth(channel, machine)))
    stores = [op for op in program.find("store") if op.attrs["bulk"]]
    staging = add_buffer(program, "staging", program.role("math").warps * STAGED_ROWS * STAGED_COLUMNS * 2, 1024)
    # A warp uses its slots in turn and starts each store at the first, so two need an even number of pieces.
    most = (
        0 if not stores else 1 if any(op.args[0].registers.extents(op.args[0].shape)[1] % 128 for op in stores) else 2
    )
    staging.slots = most if schedule.staging is None else min(most, schedule.staging)
    barriers = add_buffer(program, "barriers", 0, 8)
    sacrifices = _sacrifices(program, schedule, staging)
    while _lay_out(program, barriers) > machine.scratchpad_bytes:
        if (note := next(sacrifices, None)) is None:
            raise OverBudget(_bill(program, machine), program.position)
        program.notes.append(note)
    for op in stores if staging.slots else ():
        op.attrs["staging"] = staging
    program.buffers = sorted((buffer for buffer in program.buffers if buffer.bytes), key=lambda buffer: buffer.offset)
    schedule.staging, schedule.depths = staging.slots, {channel.name: channel.depth for channel in program.channels}
    first = 0
    for role in program.roles:
        role.first_warp = round_up(first, WARP_GROUP) if role.warps >= WARP_GROUP else first
        first = role.first_warp + role.warps
    share_registers(program, machine, HELPER_REGISTERS[0])


def share_registers(program: Program, machine: Machine, helper: int) -> None:
    """The loading roles, which share one warp group, keep about `helper` registers; the math role takes the rest."""
    math = program.role("math")
    groups, launched = math.warps // WARP_GROUP, launch_registers(cdiv(program.warps, WARP_GROUP), machine)
    if helper == HELPER_REGISTERS[0] and groups > 2:  # here the math role is short already
        helper = HELPER_REGISTERS[1]
    math.registers = register_split(program, machine, helper)
    for role in program.roles[:-1]:
        role.registers = min(launched, launched * (groups + 1) - groups * math.registers)


def _check_depths(program: Program, schedule: Schedule) -> None:
    channels = {channel.name: channel for channel in program.channels}
    for name, depth in schedule.depths.items():
        if name not in channels:
            raise CompileError(f"the schedule has a depth for {name!r}, but the channels are {', '.join(channels)}")
        if depth < channels[name].least_depth:
            reason = f"channel {name} holds {channels[name].least_depth} slots at once, so {depth} would deadlock"
            raise CompileError(reason, channels[name].position)


def _wanted_depth(channel: Channel, machine: Machine) -> int:
    if channel.producer in channel.consumers:
        return channel.least_depth
    ahead = cdiv(machine.load_latency, channel.step_cycles) if channel.step_cycles else 1
    return max(channel.least_depth + 1, min(channel.least_depth + ahead, _DEEPEST))


def _set_depth(channel: Channel, depth: int) -> None:
    for buffer in channel.buffers:
        buffer.slots = depth


def _sacrifices(program: Program, schedule: Schedule, staging: Buffer) -> Iterator[str]:
    """Gives things up, cheapest first, and says what."""
    free = [channel for channel in program.channels if channel.name not in schedule.depths and channel.bytes > 1024]

    def shrink(channels: list[Channel], spare: int) -> Iterator[str]:
        while deep := [channel for channel in channels if channel.depth > channel.least_depth + spare]:
            channel = max(deep, key=lambda channel: (channel.depth - channel.least_depth, channel.bytes))
            _set_depth(channel, channel.depth - 1)
            yield f"slot {channel.depth + 1} of channel {channel.name}"

    def shrink_staging(slots: int, note: str) -> Iterator[str]:
        if schedule.staging is None and staging.slots > slots:
            staging.slots = slots
            yield note

    looped = [channel for channel in free if channel.step_cycles]
    yield from shrink(looped, 2)
    yield from shrink_staging(1, "the second staging slot for stores")
    yield from shrink([channel for channel in free if channel not in looped], 0)
    yield from shrink(looped, 1)
    yield from shrink_staging(0, "staging: stores go straight from registers")
    yield from shrink(looped, 0)


def _lay_out(program: Program, barriers: Buffer) -> int:
    barriers.slot_bytes = sum(16 * channel.depth for channel in program.channels)
    end = 0
    for buffer in sorted(program.buffers, key=lambda buffer: -buffer.alignment):
        buffer.offset = round_up(end, buffer.alignment)
        end = buffer.offset + buffer.bytes
    offset = barriers.offset
    for channel in program.channels:
        channel.barriers, offset = offset, offset + 16 * channel.depth
    program.scratchpad_bytes = end
    return end


def _bill(program: Program, machine: Machine) -> str:
    lines = [f"  {b.name}: {b.slots} x {b.slot_bytes:,} = {b.bytes:,} bytes" for b in program.buffers if b.bytes]
    head = f"this kernel needs {program.scratchpad_bytes:,} bytes of scratchpad and {machine.name} has"
    return "\n".join([f"{head} {machine.scratchpad_bytes:,}; use smaller tiles", *lines])
