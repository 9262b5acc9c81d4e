"""How roles wait for each other: by the counters of a channel's slots, and by meeting at barriers.

A slot's counters only rise, and each has one writer. The first counts the times that the slot was filled. Each consumer
has another, of the times that it released the slot. A role's `slot` variable says which slot it has, and on which `lap`
of the ring. Before all those is one counter of the work items that have been drawn.
"""

from raddle.ir.channels import Channel
from raddle.ir.core import Op, Program
from raddle.ir.roles import Role
from raddle.targets.chips.emit.writer import Writer

DRAWN = "&state->counters[0][0]"


def count_counters(program: Program) -> int:
    """How many counters each resident has."""
    return 1 + sum(map(_counters_of, program.channels))


def _counters_of(channel: Channel) -> int:
    """How many counters all a channel's slots have. A team that passes tiles only to itself needs none."""
    return 0 if _is_ordered_by_meetings(channel) else channel.depth * (1 + len(channel.consumers))


def meet(w: Writer, role: Role, parties: tuple[Role, ...]) -> None:
    """Has this role's workers wait for all the workers of these teams. A lone worker need not meet itself."""
    if parties == (role,):
        workers = "team"
    else:
        teams = w.program.computing_roles
        workers = " + ".join(f"team_size(resident * {len(teams)} + {teams.index(party)})" for party in parties)
    number = w.meetings.index(parties)
    barrier = str(number) if w.chip else f"&state->meetings[resident][{number}]"
    call = f"{w.calls}_meet({barrier}, {workers});"
    w.line(f"if (team > 1) {call}" if len(parties) == 1 else call)


def signal(w: Writer, role: Role, op: Op, queue: str) -> None:
    """Publishes or releases a slot. A team's first worker speaks for it, since they have all just met."""
    channel = op.attrs["channel"]
    if _is_ordered_by_meetings(channel):
        return
    counter = _counter(w, op, 0 if op.kind == "publish" else 1 + channel.consumers.index(role))
    if role.commands_units:
        w.line(f"signal_when_done({queue}, {counter});")
    else:
        w.line(f"if (me == 0) {w.calls}_signal({counter});")


def awaited(w: Writer, op: Op) -> list[tuple[str, str]]:
    """The counters that a wait is for, each with the count that it must reach.

    That is until a slot has been filled on this lap, or to acquire it, until all have released it on the last.
    """
    channel, lap = op.attrs["channel"], f"{w.name(op.args[0])}.lap"
    if _is_ordered_by_meetings(channel):
        return []
    if op.kind == "wait":
        return [(_counter(w, op, 0), f"{lap} + 1")]
    return [(_counter(w, op, 1 + place), lap) for place in range(len(channel.consumers))]


def _is_ordered_by_meetings(channel: Channel) -> bool:
    """Whether a team passes tiles only to itself. It meets after each statement."""
    return channel.stays_in_role and not channel.producer.commands_units


def _counter(w: Writer, op: Op, place: int) -> str:
    """The address of one of the counters of an op's slot."""
    channel, channels = op.attrs["channel"], w.program.channels
    first = 1 + sum(map(_counters_of, channels[: channels.index(channel)]))
    return f"&counters[{first + place * channel.depth} + {w.name(op.args[0])}.index]"
