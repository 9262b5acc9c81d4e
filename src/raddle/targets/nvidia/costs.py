"""A rough model of the time of a loop's step and of a work item, good enough to rank schedules."""

import functools
from collections import defaultdict

from raddle.analysis.nesting import nesting
from raddle.analysis.values import viewed
from raddle.ir.core import Block, Op, Role, Value
from raddle.ir.edit import carried
from raddle.machines import Machine
from raddle.passes.cost import TYPICAL_TRIPS, cycles

_SETTLED = 4  # steps after which a loop is in its steady state
_SETTLING = 2  # levels of a nest that are run until then, from the innermost; each multiplies the model's work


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
