"""Channels and barriers."""

from raddle.errors import CompileError
from raddle.ir.core import Block, Channel, Op, Role
from raddle.targets.nvidia.emit.parameters import Parameter
from raddle.targets.nvidia.emit.writer import Writer

_NAMED_BARRIERS = 16


def barrier(w: Writer, channel: Channel, side: str, slot: str) -> str:
    return f"{w.label(channel)}_{side} + 8 * {slot}"


def _arrivals(role: Role) -> int:
    return 1 if role.is_one_thread else role.warps


def set_up(w: Writer) -> None:
    program = w.program
    for buffer in program.buffers:
        size = f"{buffer.slots} x {buffer.slot_bytes} bytes"
        w.line(f"const u32 {w.label(buffer)}_buffer = scratchpad_base() + {buffer.offset};  // {size}")
    for channel in program.channels:
        full, empty = f"{w.label(channel)}_full", f"{w.label(channel)}_empty"
        w.line(f"const u32 {full} = scratchpad_base() + {channel.barriers}, {empty} = {full} + {8 * channel.depth};")
    if not (signalled := [channel for channel in program.channels if not _is_own(channel)]):
        return
    with w.block("if (threadIdx.x == 0)"):
        for channel in signalled:
            readers = sum(map(_arrivals, channel.consumers)) * (program.cluster if channel.multicast else 1)
            full = f"mbar_init({barrier(w, channel, 'full', 'i')}, {_arrivals(channel.producer)});"
            w.line(f"EACH(i, {channel.depth}) {{ {full} mbar_init({barrier(w, channel, 'empty', 'i')}, {readers}); }}")
        w.line("mbar_publish();")
    w.line("cluster_sync();" if program.cluster > 1 else "__syncthreads();")


def begin_role(w: Writer, body: Block) -> None:
    takers = [inner for inner in body.walk() if inner.kind in ("reserve", "receive")]
    for kind, channel in dict.fromkeys((inner.kind, inner.attrs["channel"]) for inner in takers):
        w.line(f"Ring<{channel.depth}> {w.label(channel)}_{kind};")
    if any(inner.kind == "take_turn" for inner in body.walk()):
        first = f"named_arrive({_turns(w)}, 256);  // the first turn is group 0's"
        w.line(f"if (warp / 4 == {w.role.groups - 1}) {first}")


def next_slot(w: Writer, op: Op) -> None:
    channel, (slot, *tiles) = op.attrs["channel"], op.results
    ring = f"{w.label(channel)}_{op.kind}"
    w.line(f"const u32 {w.name(slot)}_phase = {ring}.phase; const {w.declaration(slot)} = {ring}.advance();")
    for tile, buffer in zip(tiles, channel.buffers):
        tile_name = w.names[tile] = w.fresh(buffer.name)
        w.line(f"const u32 {tile_name} = {w.label(buffer)}_buffer + {w.name(slot)} * {buffer.slot_bytes};")


def _is_own(channel: Channel) -> bool:
    """Whether one warp group passes tiles to itself. Its warps then simply meet, which is cheaper than a signal."""
    return channel.consumers == [channel.producer] and channel.producer.groups == 1


def wait(w: Writer, op: Op) -> None:
    slot, filling = w.name(op.args[0]), op.kind == "acquire"
    if _is_own(op.attrs["channel"]):
        if (op.attrs["channel"], filling) not in w.settled:
            w.line(f"named_sync({_named(w, (w.role,), 1)}, {32 * w.role.warps});")
            w.settled = {(channel, side) for channel in w.program.channels for side in (False, True)}
        return
    awaited = f"{barrier(w, op.attrs['channel'], 'empty' if filling else 'full', slot)}, {slot}_phase{' ^ 1' * filling}"
    if w.watched is None:
        w.line(f"mbar_wait({awaited});")
    else:
        w.line(f"mbar_watch({awaited}, {w.parameter(Parameter('stuck'), 'u8*', 'stuck')} + {len(w.watched)});")
        w.watched.append((w.role, op))


def _arrive(w: Writer, bar: str) -> None:
    w.line(f"mbar_arrive({bar});" if w.role.is_one_thread else f"__syncwarp(); mbar_arrive({bar}, lane == 0);")


def publish(w: Writer, op: Op) -> None:
    full = barrier(w, op.attrs["channel"], "full", w.name(op.args[0]))
    if _is_own(op.attrs["channel"]):
        w.settled.discard((op.attrs["channel"], False))
    elif expected := w.copied.pop(op.args[0], 0):
        w.line(f"mbar_expect({full}, {expected});")
    else:
        _arrive(w, full)


def release(w: Writer, op: Op) -> None:
    channel = op.attrs["channel"]
    empty = barrier(w, channel, "empty", w.name(op.args[0]))
    if _is_own(channel):
        w.settled.discard((channel, True))
    elif channel.multicast:
        w.line(f"__syncwarp(); mbar_arrive_in({empty}, lane, lane < {w.program.cluster});")
    else:
        _arrive(w, empty)


def _named(w: Writer, purpose: object, count: int) -> int:
    """The first of this many named barriers. Number 0 is the whole block's."""
    if purpose not in w.named:
        first = max((numbers.stop for numbers in w.named.values()), default=1)
        if first + count > _NAMED_BARRIERS:
            reason = f"these roles need more than a block's {_NAMED_BARRIERS} named barriers; pin fewer"
            raise CompileError(reason, w.position)
        w.named[purpose] = range(first, first + count)
    return w.named[purpose].start


def _turns(w: Writer) -> int:
    return _named(w, w.role, w.role.groups)


def role_barrier(w: Writer, op: Op) -> None:
    roles = op.attrs["roles"]
    w.line(f"named_sync({_named(w, roles, 1)}, {32 * sum(role.warps for role in roles)});")


def take_turn(w: Writer, op: Op) -> None:
    w.line(f"named_sync({_turns(w)} + warp / 4, 256);")


def pass_turn(w: Writer, op: Op) -> None:
    w.line(f"named_arrive({_turns(w)} + (warp / 4 + 1) % {w.role.groups}, 256);")
