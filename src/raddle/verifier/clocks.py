"""Runs the roles' paths side by side with vector clocks, and finds the accesses that nothing orders.

Each wait is for one known phase of a barrier, so what happens before what does not depend on the interleaving, and one
run stands for all. A role of several warps is two agents, and each copy, product and staged store acts for itself, at
some time between its issue and the wait that covers it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from raddle.ir.core import Buffer, Channel, Op, Program, Role
from raddle.verifier.findings import Fault, Finding, Party
from raddle.verifier.paths import Path, Slot, Step

_FENCED = "fenced"  # (_FENCED, actor) in a clock: how far the actor had got before some proxy fence


class _Clock(dict[Hashable, int]):
    def join(self, other: "_Clock") -> None:
        get = self.get
        self.update([(actor, time) for actor, time in other.items() if get(actor, 0) < time])


class _Event(NamedTuple):
    actor: Hashable  # an agent, or something asynchronous
    time: int
    role: Role
    op: Op
    use: object = None  # the writes of one use touch different elements, or agree

    def precedes(self, clock: _Clock) -> bool:
        return clock.get(self.actor, 0) >= self.time

    def is_fenced(self, clock: _Clock) -> bool:
        return not isinstance(self.actor, _Agent) or clock.get((_FENCED, self.actor), 0) >= self.time

    @property
    def party(self) -> Party:
        return Party.of(self.role, self.op)


@dataclass
class _Phase:
    count: int
    clock: _Clock = field(default_factory=_Clock)
    arrivals: list[_Event] = field(default_factory=list)
    waits: list[_Event] = field(default_factory=list)

    def is_complete(self) -> bool:
        return len(self.arrivals) >= self.count


class _Cell(NamedTuple):
    """A slot of a buffer in one block, or a whole array."""

    block: int
    home: Hashable
    slot: int = 0


def _agents(role: Role) -> int:
    return 1 if role.is_one_thread or role.lockstep else 2


class _Run:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.findings: list[Finding] = []
        self.phases: dict[Hashable, _Phase] = {}
        self.accesses: defaultdict[_Cell, dict[tuple[Hashable, bool], _Event]] = defaultdict(dict)
        self.turns: Counter[Hashable] = Counter()
        self.overlapping = {a: [b for b in program.buffers if b is not a and a.overlaps(b)] for a in program.buffers}

    def blocks(self, channel: Channel, block: int) -> range:
        return range(self.program.cluster) if channel.multicast else range(block, block + 1)

    def phase(self, block: int, slot: Slot, full: bool, lap: int) -> _Phase:
        channel = slot.channel
        if (key := (block, channel, slot.index, full, lap)) not in self.phases:
            parties = _agents(channel.producer) if full else sum(map(_agents, channel.consumers))
            self.phases[key] = _Phase(parties * len(self.blocks(channel, block)) if lap >= 0 else 0)
        return self.phases[key]

    def access(self, cell: _Cell, event: _Event, clock: _Clock, writes: bool) -> None:
        neighbours = self.overlapping[cell.home] if isinstance(cell.home, Buffer) else []
        for other in [cell, *(_Cell(cell.block, buffer, i) for buffer in neighbours for i in range(buffer.slots))]:
            for (_, wrote), earlier in self.accesses[other].items():
                if (writes or wrote) and not (writes and wrote and earlier.use == event.use):
                    if not earlier.precedes(clock):
                        self.findings.append(Finding(_race(cell, other, writes), earlier.party, event.party))
                    elif not isinstance(event.actor, _Agent) and not earlier.is_fenced(clock):
                        self.findings.append(Finding("missing proxy fence", earlier.party, event.party))
        self.accesses[cell][event.actor, writes] = event


def _race(cell: _Cell, other: _Cell, writes: bool) -> Fault:
    if not isinstance(cell.home, Buffer):
        return "unordered accesses to an array"
    if other != cell:
        return "two live buffers on the same bytes"
    return "overwrite before release" if writes else "read before landing"


class _Agent:
    """Some threads of a role in one block."""

    def __init__(self, run: _Run, block: int, path: Path, half: int) -> None:
        self.run, self.block, self.role, self.half = run, block, path.role, half
        self.clock = _Clock({self: 1})
        self.counts: Counter[Hashable] = Counter()
        self.stored: _Event | None = None
        self.progress = (wait for step in path.steps for wait in self.take(step))

    def event(self, op: Op, use: object = None) -> _Event:
        return _Event(self, self.clock[self], self.role, op, use)

    def count(self, what: Hashable) -> int:
        self.counts[what] += 1
        return self.counts[what]

    def take(self, step: Step) -> Iterator[tuple[Callable[[], bool], Op]]:
        """Yields a condition for going on, where it may have to wait."""
        op, run, slot = step.op, self.run, step.slot
        if slot and op.kind in ("acquire", "wait"):
            lap = slot.lap - (op.kind == "acquire")
            self.follow(run.phase(self.block, slot, op.kind == "wait", lap - 1), op)
            phase = run.phase(self.block, slot, op.kind == "wait", lap)
            yield phase.is_complete, op
            self.clock.join(phase.clock)
            phase.waits.append(self.event(op))
        elif slot and op.kind in ("publish", "release"):
            for block in run.blocks(slot.channel, self.block):
                before, phase = (run.phase(block, slot, op.kind == "publish", slot.lap - n) for n in (1, 0))
                self.follow(before, op)
                self.arrive(phase, op)
                for late in before.waits if phase.is_complete() else ():
                    if not late.precedes(phase.clock):
                        run.findings.append(Finding("phase overrun", late.party, Party.of(self.role, op)))
        elif op.kind == "barrier":
            roles = op.attrs["roles"]
            phase = run.phases.setdefault((self.block, roles, self.count(roles)), _Phase(sum(map(_agents, roles))))
            self.arrive(phase, op)
            yield phase.is_complete, op
            self.clock.join(phase.clock)
        elif op.kind == "take_turn":  # it orders nothing that a result may depend on
            needed = self.count("turn") - (self.half == 0)
            yield lambda: run.turns[self.block, self.role, 1 - self.half] >= needed, op
        else:
            self.act(step)

    def follow(self, phase: _Phase, op: Op) -> None:
        """A barrier shows only the parity of its phase, so the one before must be known to be over."""
        if unknown := [arrival for arrival in phase.arrivals if not arrival.precedes(self.clock)]:
            self.run.findings.append(Finding("phase overrun", unknown[0].party, Party.of(self.role, op)))

    def arrive(self, phase: _Phase, op: Op) -> None:
        phase.arrivals.append(self.event(op))
        phase.clock.join(self.clock)
        self.clock[self] += 1

    def fence(self) -> None:
        self.clock.update([((_FENCED, x), time) for x, time in self.clock.items() if isinstance(x, _Agent)])
        self.clock[self] += 1

    def act(self, step: Step) -> None:
        op, run, clock = step.op, self.run, self.clock
        for slot, buffer in step.tiles:
            if op.kind == "copy" and self.role.copies_need_fence:
                for block in run.blocks(slot.channel, self.block) if op.attrs.get("multicast") else [self.block]:
                    copy = _Event((self, block, slot.channel, slot.index), slot.lap + 1, self.role, op, slot.lap)
                    run.access(_Cell(block, buffer, slot.index), copy, clock, writes=True)
                    run.phase(block, slot, True, slot.lap).clock[copy.actor] = copy.time
            else:
                product = op.kind == "issue"
                event = _Event((self, "issue"), step.products, self.role, op) if product else self.event(op, slot.lap)
                run.access(_Cell(self.block, buffer, slot.index), event, clock, op.kind in ("copy", "write", "put"))
        if op.kind == "await":
            clock[self, "issue"] = step.products
        elif op.kind == "fence":
            self.fence()
        elif op.kind == "pass_turn":
            run.turns[self.block, self.role, self.half] += 1
        elif op.kind == "drain":
            clock[self, "store"], self.stored = self.counts["store"], None
        elif "staging" in op.attrs:  # its warps have their own bytes, and wait for and fence those themselves
            self.fence()
            self.stored = _Event((self, "store"), self.count("store"), self.role, op, self.role)
            run.access(_Cell(self.block, op.attrs["staging"]), self.stored, clock, writes=True)
        elif "ordered" in op.attrs:
            event = self.event(op, (self.role, self.count("ordered")))
            run.access(_Cell(self.block, op.attrs["window"].array), event, clock, op.kind == "store")


def concurrent_findings(program: Program, paths: list[Path]) -> list[Finding]:
    run = _Run(program)
    agents = [
        _Agent(run, block, path, half)
        for block in range(program.cluster)
        for path in paths
        for half in range(_agents(path.role))
    ]
    waiting = {agent: wait for agent in agents if (wait := next(agent.progress, None))}
    while ready := [agent for agent, (condition, _) in waiting.items() if condition()]:
        for agent in ready:
            del waiting[agent]
            if wait := next((wait for wait in agent.progress if not wait[0]()), None):
                waiting[agent] = wait
    stuck = [Party.of(agent.role, op) for agent, (_, op) in waiting.items()]
    if stuck:
        return [*run.findings, Finding("deadlock", stuck[0], stuck[-1])]
    undrained = [agent.stored.party for agent in agents if agent.stored]
    return run.findings + [
        Finding("missing wait for a store", party, party._replace(action="end")) for party in undrained
    ]
