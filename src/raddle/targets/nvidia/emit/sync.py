"""How warps wait for each other: at a channel's mbarriers, and at named barriers.

Each slot of a channel has two mbarriers. The producer waits at the `empty` one and arrives at the `full` one, and the
consumers do the reverse. A role counts its laps of the ring in a *phase* bit, which says what to wait for.

Named barriers are for warps that all meet at once: the roles of a `barrier` op, warp groups that take turns, and a warp
group that passes tiles to itself.
"""

from typing import Literal

from raddle.errors import CompileError
from raddle.ir.channels import Channel
from raddle.ir.core import Block, Op
from raddle.ir.roles import Role
from raddle.machines.capabilities import HOPPER
from raddle.machines.hopper import WARP_GROUP, WARP_LANES
from raddle.targets.nvidia.emit import rows
from raddle.targets.nvidia.emit.parameters import Parameter
from raddle.targets.nvidia.emit.writer import Writer

Side = Literal["full", "empty"]

# From the PTX ISA.
_MBARRIER_BYTES = 8
_NAMED_BARRIERS = 16  # of a block

_OWN_GROUP = f"warp / {WARP_GROUP}"  # among its role's warp groups
_TURN_THREADS = 2 * WARP_GROUP * WARP_LANES  # of the warp group that passes a turn on, and of the one that takes it


def barrier(w: Writer, channel: Channel, side: Side, slot: str) -> str:
    """The address of one of a slot's two mbarriers."""
    return f"{w.label(channel)}_{side} + {_MBARRIER_BYTES} * {slot}"


# Setting up.


def set_up(w: Writer) -> None:
    """Names the addresses of all buffers and mbarriers. One thread initialises those, while the others wait."""
    program = w.program
    for buffer in program.buffers:
        size = f"{buffer.slots} x {buffer.slot_bytes} bytes"
        w.line(f"const u32 {w.label(buffer)}_buffer = scratchpad_base() + {buffer.offset};  // {size}")
    for channel in program.channels:
        full, empty = f"{w.label(channel)}_full", f"{w.label(channel)}_empty"
        full_bytes = _MBARRIER_BYTES * channel.depth
        w.line(f"const u32 {full} = scratchpad_base() + {channel.barriers}, {empty} = {full} + {full_bytes};")

    signalled = [channel for channel in program.channels if not _stays_in_a_group(w, channel)]
    if not signalled:
        return
    with w.block("if (threadIdx.x == 0)"):
        for channel in signalled:
            _initialise(w, channel)
        if program.capability == HOPPER:
            w.line("mbar_publish();")
    w.line("cluster_sync();" if program.cluster > 1 else "__syncthreads();")


def _initialise(w: Writer, channel: Channel) -> None:
    """Tells each of a channel's mbarriers how many arrivals complete a phase."""
    releases = sum(map(_arrivals, channel.consumers))
    if channel.multicast:
        releases *= w.program.cluster
    producer = channel.producer
    fills = WARP_LANES * producer.warps if channel.threads_report_copies else _arrivals(producer)
    full = f"mbar_init({barrier(w, channel, 'full', 'i')}, {fills});"
    empty = f"mbar_init({barrier(w, channel, 'empty', 'i')}, {releases});"
    w.line(f"EACH(i, {channel.depth}) {{ {full} {empty} }}")


def begin_role(w: Writer, body: Block) -> None:
    """Declares the role's place in each ring that it uses. If its warp groups take turns, this gives out the first."""
    rings = [(op.kind, op.attrs["channel"]) for op in body.walk() if op.kind in ("reserve", "receive")]
    for kind, channel in dict.fromkeys(rings):
        w.line(f"Ring<{channel.depth}> {w.label(channel)}_{kind};")

    if any(op.kind == "take_turn" for op in body.walk()):
        is_last_group = f"{_OWN_GROUP} == {w.role.groups - 1}"
        w.line(f"if ({is_last_group}) named_arrive({_turns(w)}, {_TURN_THREADS});  // the first turn is group 0's")


# Channels.


def next_slot(w: Writer, op: Op) -> None:
    """Takes the next slot of a channel's ring, with its phase and the address of each tile in it."""
    channel = op.attrs["channel"]
    slot, *tiles = op.results
    ring = f"{w.label(channel)}_{op.kind}"
    w.line(f"const u32 {w.name(slot)}_phase = {ring}.phase; const {w.declaration(slot)} = {ring}.advance();")
    for tile, buffer in zip(tiles, channel.buffers):
        w.names[tile] = w.fresh(buffer.name)
        if channel.depth == 1:
            w.fixed.add(w.name(tile))
        w.line(f"const u32 {w.name(tile)} = {w.label(buffer)}_buffer + {w.name(slot)} * {buffer.slot_bytes};")


def wait(w: Writer, op: Op) -> None:
    """Waits until a slot is full, or to acquire it, until it is empty."""
    channel = op.attrs["channel"]
    slot = w.name(op.args[0])
    for_empty = op.kind == "acquire"
    if _stays_in_a_group(w, channel):
        if "pending" in op.attrs:  # each thread knows only of its own copies, so the warps must meet after this
            rows.wait_for_group(w, op.attrs["pending"])
            _unsettle(w, channel, for_empty=False)
        _meet_unless_settled(w, channel, for_empty)
        return

    if for_empty:  # that waits for the phase before, so on the first lap it passes at once
        awaited = f"{barrier(w, channel, 'empty', slot)}, {slot}_phase ^ 1"
    elif op.args[0].kind == "receive":
        awaited = f"{barrier(w, channel, 'full', slot)}, {slot}_phase"
    else:  # an earlier step took the slot. It is of the ring's last lap, unless it lies before the next to be taken
        ring = f"{w.label(channel)}_receive"
        awaited = f"{barrier(w, channel, 'full', slot)}, {ring}.phase ^ ((u32){slot} >= {ring}.slot)"

    if w.watched is None:
        w.line(f"mbar_wait({awaited});")
    else:
        flags = w.parameter(Parameter("stuck"), "u8*", "stuck")
        w.line(f"mbar_watch({awaited}, {flags} + {len(w.watched)});")
        w.watched.append((w.role, op))


def publish(w: Writer, op: Op) -> None:
    """Says that a slot is full, or that it will be once the bytes that are being copied have arrived."""
    channel, slot = op.attrs["channel"], op.args[0]
    full = barrier(w, channel, "full", w.name(slot))
    if _stays_in_a_group(w, channel):
        if channel.is_own:
            rows.end_group(w)
        _unsettle(w, channel, for_empty=False)
    elif channel.threads_report_copies:
        rows.arrive(w, full)
    elif bytes_to_come := w.copied.pop(slot, 0):
        w.line(f"mbar_expect({full}, {bytes_to_come});")
    else:
        _arrive(w, full)


def release(w: Writer, op: Op) -> None:
    """Says that this role has finished with a slot. If the cluster's blocks all fill it, one lane tells each."""
    channel = op.attrs["channel"]
    empty = barrier(w, channel, "empty", w.name(op.args[0]))
    if _stays_in_a_group(w, channel):
        _unsettle(w, channel, for_empty=True)
    elif channel.multicast:
        w.line(f"__syncwarp(); mbar_arrive_in({empty}, lane, lane < {w.program.cluster});")
    else:
        _arrive(w, empty)


def _arrivals(role: Role) -> int:
    """How many times `_arrive` arrives for this role."""
    return 1 if role.is_one_thread else role.warps


def _arrive(w: Writer, mbarrier: str) -> None:
    """Arrives at an mbarrier. The first lane does so for each warp, once the warp's lanes have met."""
    if w.role.is_one_thread:
        w.line(f"mbar_arrive({mbarrier});")
    else:
        w.line(f"__syncwarp(); mbar_arrive({mbarrier}, lane == 0);")


# Channels that stay in one warp group. Its warps simply meet where they would wait, which is cheaper than a signal.
# One meeting serves all such channels: a side of one is *settled* until it would next have been signalled.


def _stays_in_a_group(w: Writer, channel: Channel) -> bool:
    """Whether one warp group passes tiles to itself. On other GPUs than Hopper any role counts, as signals are dear."""
    is_worth_signals = channel.producer.groups > 1 and w.program.capability == HOPPER
    return channel.stays_in_role and not is_worth_signals


def _meet_unless_settled(w: Writer, channel: Channel, for_empty: bool) -> None:
    """Has the role's warps meet, unless they have since the signal that this wait is for."""
    if (channel, for_empty) not in w.settled:
        _meet(w, (w.role,))
        w.settled = {(each, side) for each in w.program.channels for side in (False, True)}


def _unsettle(w: Writer, channel: Channel, for_empty: bool) -> None:
    """Notes that the next wait at this side of a channel needs a meeting."""
    w.settled.discard((channel, for_empty))


def forget_meetings(w: Writer) -> None:
    """Assumes no earlier meeting. This is for the edges of a block, which can be reached in more ways than one."""
    w.settled = set()


# Named barriers.


def role_barrier(w: Writer, op: Op) -> None:
    """Waits for all the warps of a `barrier` op's roles."""
    _meet(w, op.attrs["roles"])


def take_turn(w: Writer, op: Op) -> None:
    """Waits until the warp group before this one has passed the turn on."""
    w.line(f"named_sync({_turns(w)} + {_OWN_GROUP}, {_TURN_THREADS});")


def pass_turn(w: Writer, op: Op) -> None:
    """Lets the role's next warp group go on, without waiting for it."""
    next_group = f"({_OWN_GROUP} + 1) % {w.role.groups}"
    w.line(f"named_arrive({_turns(w)} + {next_group}, {_TURN_THREADS});")


def _meet(w: Writer, roles: tuple[Role, ...]) -> None:
    """Waits for all the warps of these roles."""
    threads = WARP_LANES * sum(role.warps for role in roles)
    w.line(f"named_sync({_named_barriers(w, roles, 1)}, {threads});")


def _turns(w: Writer) -> int:
    """The first of the named barriers at which the role's warp groups wait for their turns, one for each."""
    return _named_barriers(w, w.role, w.role.groups)


def _named_barriers(w: Writer, purpose: object, count: int) -> int:
    """The first of `count` named barriers, which are set aside for this purpose when it first asks.

    Number 0 is the whole block's.
    """
    if purpose not in w.named:
        first = max((numbers.stop for numbers in w.named.values()), default=1)
        if first + count > _NAMED_BARRIERS:
            reason = f"these roles need more than a block's {_NAMED_BARRIERS} named barriers; pin fewer"
            raise CompileError(reason, w.position)
        w.named[purpose] = range(first, first + count)
    return w.named[purpose].start
