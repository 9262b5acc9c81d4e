"""A rough model of time and registers, good enough to rank schedules."""

import functools
import math
from collections import defaultdict

from raddle.ir.core import Block, Op, Role, Value
from raddle.ir.edit import carried
from raddle.ir.layouts import Registers
from raddle.ir.ops import KINDS
from raddle.ir.types import HALVES, boolean, cdiv, round_up
from raddle.machines import Machine
from raddle.passes.analysis import index_tiles, is_read, nesting, viewed

TYPICAL_TRIPS = 16  # of a loop whose bounds are not known
_ADDRESS_REGISTERS = 16  # what a math role needs beside its tiles
_PER_MOVE = 5  # more, for each tile past the first few that it moves by itself, up to twice that in all
_SETTLED = 4  # steps after which a loop is in its steady state
_SETTLING = 2  # levels of a nest that are run until then, from the innermost; each multiplies the model's work


def cycles(op: Op, machine: Machine) -> float:
    """How long the op keeps its unit busy, over all the warps of its role."""
    unit = KINDS[op.kind].unit
    if op.blocks:
        return max(sum(cycles(inner, machine) for inner in block.ops) for block in op.blocks)
    if unit == "matrix":
        return (
            _padded(op.result) * op.args[0].shape[1] * op.args[0].dtype.itemsize / 2 / machine.multiply_adds_per_cycle
        )
    if unit in ("vector", "special") or op.kind in ("read", "write", "load", "gather", "store"):
        elements = max(map(_padded, (*op.args, *op.results)))
        return elements / (machine.special_lanes if unit == "special" else machine.vector_lanes)
    return 0


def _padded(value: Value) -> int:
    """Its elements, and those that warps work on for want of real ones."""
    if not isinstance(value.place, Registers) or not value.place.is_accumulator:
        return value.size
    down, across = value.place.extents(value.shape)
    return value.size if min(down, across) == 1 else round_up(down, value.place.down.period) * across


def matrix_cycles(block: Block, machine: Machine) -> float:
    return sum(cycles(op, machine) for op in block.walk() if KINDS[op.kind].unit == "matrix")


def _steps(loop: Op) -> int:
    """How many of the loop's steps the model runs."""
    within = (sum(x.kind == "for" for x in (*around, op)) for op, around in nesting(loop.body) if op.kind == "for")
    return _SETTLED if max(within, default=0) < _SETTLING else 1


class _Clocks:
    """When each math role, and its queue of products, is next free; and the total work of each kind of unit."""

    def __init__(self, machine: Machine, staggered: bool) -> None:
        self.machine = machine
        self.cycles = functools.cache(functools.partial(cycles, machine=machine))
        self.steps = functools.cache(_steps)
        self.staggered = staggered  # a role's warp groups drift apart, so each waits only for its own products
        self.at: defaultdict[tuple[Role | None, str], float] = defaultdict(float)
        self.ready: dict[Value, float] = {}

    def run(self, block: Block) -> None:
        at, ready = self.at, self.ready
        for op in block.ops:
            role, time = op.role, 0 if op.blocks else self.cycles(op)
            if op.kind == "for":
                self.loop(op)
            elif op.blocks:
                side = max(op.blocks, key=lambda block: sum(map(self.cycles, block.ops)))
                self.run(side)
                self.hand_on(op.results, side.yields)
                if op.kind == "transfer":
                    full = at[op.attrs["channel"].producer, "now"] + self.machine.signal_latency
                    ready.update(dict.fromkeys(op.results, full))
            elif role and not role.fetches:
                now = at[role, "now"]
                for x in op.args if op.kind != "collect" else ():
                    now = max(now, ready.get(viewed(x), 0))
                at[None, "matrix" if op.kind == "issue" else "vector"] += time
                if op.kind == "issue":
                    at[role, "products"] = max(now, at[role, "products"]) + time * (4 / role.warps) ** self.staggered
                    ready[op.results[1]] = at[role, "products"] + self.machine.product_latency
                else:  # a scheduler with one warp of the role issues every other cycle at best
                    now += time * max(1, 8 / role.warps)
                at[role, "now"] = now

    def hand_on(self, targets: list[Value], sources: list[Value]) -> None:
        self.ready.update({target: self.ready.get(source, 0) for target, source in zip(targets, sources)})

    def steady(self, body: Block, steps: int = _SETTLED) -> dict[tuple[Role | None, str], float]:
        """How far each clock moves in a step."""
        for _ in range(steps):
            before = self.at.copy()
            self.run(body)
            self.hand_on(body.params[::-1], body.yields[::-1])
        return {clock: time - before[clock] for clock, time in self.at.items()}

    def loop(self, op: Op) -> None:
        start, stop = (bound.literal for bound in op.args[:2])
        trips = TYPICAL_TRIPS if start is None or stop is None else len(range(start, stop, op.attrs["step"]))
        self.hand_on(op.body.params[1:], op.args[2:])
        for clock, time in self.steady(op.body, self.steps(op)).items():
            self.at[clock] += (trips - self.steps(op)) * time
        self.ready.update((value, 0) for same, _ in carried(op) for value in same)


def step_cycles(body: Block, machine: Machine) -> float:
    """The time of one step of a loop in its steady state, in this order, summed over the roles."""
    moves = _Clocks(machine, staggered=False).steady(body)
    roles = {role for role, _ in moves if role}
    return sum(max(moves.get((role, "now"), 0), moves.get((role, "products"), 0)) for role in roles)


def item_cycles(body: Block, machine: Machine) -> float:
    """The time of a typical work item: that of the slowest role, or of the busiest unit."""
    return max(_Clocks(machine, staggered=True).steady(body).values(), default=0)


def registers_of(value: Value) -> int:
    if not isinstance(value.place, Registers):
        return 0
    per_register = 32 if value.dtype == boolean else 4 if value.place.packed else 2 if value.dtype in HALVES else 1
    return cdiv(math.prod(value.place.counts(value.shape)), per_register)


class Pressure:
    """Counts the registers of one of a role's threads, for any order of a block's ops.

    Index tiles take none. Nor does what is read from the scratchpad as it is consumed, unless it is held over a wait.
    """

    def __init__(self, block: Block, role: Role) -> None:
        values = {x for op in block.walk() for x in op.args + op.defined()}
        values.update(x for inner in block.blocks() for x in inner.yields)
        self.role = role
        own = (x for x in values - index_tiles(block) if x.shape and x.role is role)
        self.held = {x: size for x in own if (size := registers_of(x))}
        self.reads: dict[Op, set[Value]] = {}  # of those
        self.passing = {x: 0 if is_read(x) else size for x, size in self.held.items()}
        moves = [op for op in block.walk() if op.role is role and op.kind in ("stash", "write", "load", "read")]
        busy = 0 if role.minor else max(0, len(moves) - 2)
        self.addresses = _ADDRESS_REGISTERS + min(_ADDRESS_REGISTERS, _PER_MOVE * busy)

    def concerns(self, op: Op) -> bool:
        return op.role is self.role or not self.held.keys().isdisjoint((*op.reads(), *op.results))

    def need(self, block: Block) -> int:
        """The most at once."""
        return self._peak(block, set()) + self.addresses

    def _peak(self, block: Block, after: set[Value]) -> int:
        live, most, passing = after | (self.held.keys() & block.yields), 0, self.passing
        total = sum(map(passing.__getitem__, live))
        for op in reversed(block.ops):
            if op.kind == "await" and op.role is self.role:
                most = max(most, sum(map(self.held.__getitem__, live)))
            elif total > most:
                most = total
            for x in op.results:
                if x in live:
                    live.remove(x)
                    total -= passing[x]
            if (reads := self.reads.get(op)) is None:
                reads = self.reads[op] = self.held.keys() & op.reads()
            if op.blocks:
                through = live | reads.difference(op.args) if op.kind == "for" else live
                most = max([most, *(self._peak(inner, through) for inner in op.blocks)])
            for x in reads:
                if x not in live:
                    live.add(x)
                    total += passing[x]
        return most


def register_need(block: Block, role: Role) -> int:
    return Pressure(block, role).need(block)
