"""How roles wait for each other: by the counters of a channel's slots, and by meeting at barriers.

A slot has two counters, which only rise. `full` counts the times that it was filled, and `empty` the times that a
consumer released it. A role's `slot` variable says which slot it has, and on which `lap` of the ring.
"""

from raddle.ir.channels import Channel
from raddle.ir.core import Op
from raddle.ir.roles import Role
from raddle.targets.chips.emit.writer import Writer


def meet(w: Writer, role: Role, parties: tuple[Role, ...]) -> None:
    """Has this role's workers wait for all the workers of these teams. A lone worker need not meet itself."""
    if parties == (role,):
        workers = "team"
    else:
        teams = w.program.computing_roles
        workers = " + ".join(f"team_size(resident * {len(teams)} + {teams.index(party)})" for party in parties)
    call = f"port_meet(&state->meetings[resident][{w.meetings.index(parties)}], {workers});"
    w.line(f"if (team > 1) {call}" if len(parties) == 1 else call)


def signal(w: Writer, role: Role, op: Op) -> None:
    """Publishes or releases a slot. A team's first worker speaks for it, since they have all just met."""
    if _is_ordered_by_meetings(role, op.attrs["channel"]):
        return
    counter = _counter(w, op, "full" if op.kind == "publish" else "empty")
    if role.commands_units:
        w.line(f"signal_when_done(&queue, {counter});")
    else:
        w.line(f"if (me == 0) port_signal({counter});")


def wait(w: Writer, role: Role, op: Op) -> None:
    """Waits until a slot has been filled on this lap, or to acquire it, until all have released it on the last."""
    channel = op.attrs["channel"]
    if _is_ordered_by_meetings(role, channel):
        return
    lap = f"{w.name(op.args[0])}.lap"
    if op.kind == "wait":
        counter, count = _counter(w, op, "full"), f"{lap} + 1"
    else:
        counter, count = _counter(w, op, "empty"), f"{lap} * {len(channel.consumers)}"

    if role.commands_units:
        w.line(f"finish_and_await(&queue, {counter}, {count});")
    else:
        w.line(f"port_await({counter}, {count});")


def _is_ordered_by_meetings(role: Role, channel: Channel) -> bool:
    """Whether a team passes tiles only to itself. It meets after each statement, so it needs no counters."""
    return not role.commands_units and channel.stays_in_role


def _counter(w: Writer, op: Op, side: str) -> str:
    """The address of the "full" or the "empty" counter of an op's slot. All channels' slots are in one array."""
    channels = w.program.channels
    earlier = channels[: channels.index(op.attrs["channel"])]
    first_slot = sum(channel.depth for channel in earlier)
    return f"&slots[{first_slot} + {w.name(op.args[0])}.index].{side}"
