"""Channels and barriers."""

from raddle.emit.parameters import Parameter
from raddle.emit.writer import Writer
from raddle.ir.core import Channel, Op, Role

_TURNS, _ROLE_BARRIER = 1, 8  # numbers of named barriers; 0 is the whole block's


def barrier(w: Writer, channel: Channel, side: str, slot: str) -> str:
    return f"{w.label(channel)}_{side} + 8 * {slot}"


def _arrivals(role: Role) -> int:
    return 1 if role.solo else role.warps


def set_up(w: Writer) -> None:
    program = w.program
    for buffer in program.buffers:
        size = f"{buffer.slots} x {buffer.slot_bytes} bytes"
        w.line(f"const u32 {w.label(buffer)}_buffer = scratchpad_base() + {buffer.offset};  // {size}")
    for channel in program.channels:
        full, empty = f"{w.label(channel)}_full", f"{w.label(channel)}_empty"
        w.line(f"const u32 {full} = scratchpad_base() + {channel.barriers}, {empty} = {full} + {8 * channel.depth};")
    if not program.channels:
        return
    with w.block("if (threadIdx.x == 0)"):
        for channel in program.channels:
            readers = sum(map(_arrivals, channel.consumers)) * (program.cluster if channel.multicast else 1)
            full = f"mbar_init({barrier(w, channel, 'full', 'i')}, {_arrivals(channel.producer)});"
            w.line(f"EACH(i, {channel.depth}) {{ {full} mbar_init({barrier(w, channel, 'empty', 'i')}, {readers}); }}")
        w.line("mbar_publish();")
    w.line("cluster_sync();" if program.cluster > 1 else "__syncthreads();")


def begin_role(w: Writer, op: Op) -> None:
    takers = [inner for inner in op.walk() if inner.kind in ("acquire", "wait")]
    for kind, channel in dict.fromkeys((inner.kind, inner.attrs["channel"]) for inner in takers):
        w.line(f"Ring<{channel.depth}> {w.label(channel)}_{kind};")
    if any(inner.kind == "take_turn" for inner in op.walk()):
        w.line(f"if (warp / 4 == {w.role.warps // 4 - 1}) named_arrive({_TURNS}, 256);  // the first turn is group 0's")


def take_slot(w: Writer, op: Op) -> None:
    channel, (slot, *tiles) = op.attrs["channel"], op.results
    ring, filling = f"{w.label(channel)}_{op.kind}", op.kind == "acquire"
    awaited = f"{barrier(w, channel, 'empty' if filling else 'full', f'{ring}.slot')}, {ring}.phase{' ^ 1' * filling}"
    if w.watched is None:
        w.line(f"mbar_wait({awaited});")
    else:
        w.line(f"mbar_watch({awaited}, {w.parameter(Parameter('stuck'), 'u8*', 'stuck')} + {len(w.watched)});")
        w.watched.append((w.role, op))
    w.line(f"const {w.declaration(slot)} = {ring}.advance();")
    for tile, buffer in zip(tiles, channel.buffers):
        tile_name = w.names[tile] = w.fresh(buffer.name)
        w.line(f"const u32 {tile_name} = {w.label(buffer)}_buffer + {w.name(slot)} * {buffer.slot_bytes};")


def publish(w: Writer, op: Op) -> None:
    full = barrier(w, op.attrs["channel"], "full", w.name(op.args[0]))
    swizzled = [tile.scratch.bytes for tile in op.args[0].source.results[1:] if tile.scratch.swizzled]
    if w.role.solo:  # its swizzled tiles are the copy engine's
        w.line(f"mbar_expect({full}, {sum(swizzled)});" if swizzled else f"mbar_arrive({full});")
    else:
        w.line(f"{'async_fence(); ' * bool(swizzled)}__syncwarp(); mbar_arrive({full}, lane == 0);")


def release(w: Writer, op: Op) -> None:
    channel = op.attrs["channel"]
    empty = barrier(w, channel, "empty", w.name(op.args[0]))
    if channel.multicast:
        w.line(f"__syncwarp(); mbar_arrive_in({empty}, lane, lane < {w.program.cluster});")
    else:
        w.line(f"__syncwarp(); mbar_arrive({empty}, lane == 0);")


def role_barrier(w: Writer, op: Op) -> None:
    w.line(f"named_sync({_ROLE_BARRIER}, {32 * w.role.warps});")


def take_turn(w: Writer, op: Op) -> None:
    w.line(f"named_sync({_TURNS} + warp / 4, 256);")


def pass_turn(w: Writer, op: Op) -> None:
    w.line(f"named_arrive({_TURNS} + (warp / 4 + 1) % {w.role.warps // 4}, 256);")
