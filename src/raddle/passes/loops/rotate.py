"""Rewrites a loop so that the late stage of one step runs beside the early stage of the next.

This is the rewrite behind software pipelining. A target's own pass decides where to cut a loop, and calls `rotate`.
It assumes that the early stage needs nothing from the late stage of the same step.
It guarantees that each step still runs both stages, for any number of steps.

    for i in range(a, b):               if a < b:
        early(i)                            early(a)                        # the prologue
        late(i)             =>              for i in range(a + 1, b):
                                                late(i - 1); early(i)       # the steady body
                                            late(b - 1)                     # the drain
"""

from collections.abc import Callable
from dataclasses import dataclass

from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import clone


@dataclass
class Cut:
    """A division of a loop's body into an early stage and a late one."""

    loop: Op
    late: set[Op]  # the other ops of the body are early
    # Whether the late stage follows the next step's early one. It can only do so if it does not feed that.
    behind: bool = False
    # Puts the ops of the steady body in a better order, in place. With None, one stage just follows the other.
    reorder: Callable[[Block], None] | None = None

    @property
    def early_ops(self) -> list[Op]:
        """The early stage, in the body's order."""
        return [op for op in self.loop.body.ops if op not in self.late]

    @property
    def late_ops(self) -> list[Op]:
        """The late stage, in the body's order."""
        return [op for op in self.loop.body.ops if op in self.late]

    @property
    def state(self) -> list[Value]:
        """What the early stage hands to the late one, and through it to the next step. The new loop carries these."""
        body = self.loop.body
        known_early = set(body.params)
        for op in self.early_ops:
            known_early.update(op.results)
        needed_late = [value for op in self.late_ops for value in op.reads()]
        return [value for value in dict.fromkeys(needed_late + body.yields) if value in known_early]

    def start_step(self, ops: list[Op], index: Value, carried: list[Value]) -> list[Value]:
        """Appends the early stage of step `index` to `ops`, and returns the state that it leaves."""
        renamed = dict(zip(self.loop.body.params, [index, *carried]))
        ops += clone(self.early_ops, renamed)
        return [renamed[value] for value in self.state]

    def finish_step(self, ops: list[Op], state: list[Value]) -> list[Value]:
        """Appends to `ops` the late stage of the step that left `state`, and returns what that step yields."""
        renamed = dict(zip(self.state, state))
        for op in clone(self.late_ops, renamed):
            _mark_a_stage_later(op)
            ops.append(op)
        return [renamed.get(value, value) for value in self.loop.body.yields]

    def steady_body(self) -> Block:
        """A new loop body, which finishes the step before and starts its own. The loop itself is left as it is."""
        index = self.loop.body.params[0].like()
        state = [value.like() for value in self.state]
        early: list[Op] = []
        late: list[Op] = []
        carried = self.finish_step(late, state)
        next_state = self.start_step(early, index, carried)
        body = Block([index, *state], early + late if self.behind else late + early, next_state)
        if self.reorder:
            self.reorder(body)
        return body

    def signature(self) -> list[object]:
        """A description of the late stage, which is equal for two cuts if they do the same to their states."""
        numbers = {value: number for number, value in enumerate(self.state)}
        description: list[object] = [(value.dtype, value.shape, value.place, value.role) for value in numbers]
        used: list[Value] = []
        for op in Block(ops=self.late_ops).walk():
            for value in op.defined():
                numbers[value] = len(numbers)
                description.append((value.dtype, value.shape, value.place))
            description += [op.kind, op.role, op.attrs, [len(block.ops) for block in op.blocks]]
            used += op.args
            for block in op.blocks:
                used += block.yields
        used += self.loop.body.yields
        # A value of the loop's own is known by its number. One from outside must be the very same in both cuts.
        return description + [numbers.get(value, value.identity) for value in used]


def _mark_a_stage_later(op: Op) -> None:
    """Records that the op runs one more step late. The producer's part of a transfer is as late as the transfer."""
    marked = list(op.walk()) if op.kind == "transfer" else [op]
    for each in marked:
        each.attrs["stage"] = each.attrs.get("stage", 0) + 1


def rotate(block: Block, chain: list[Cut]) -> Op:
    """Pipelines some loops of `block`, and returns the branch that takes their place.

    The loops of a `chain` stand next to each other, each carries on with the results of the one before, and their cuts
    have equal signatures. So they share one prologue and one drain: each finishes the last step of the one before.
    """
    loops = [cut.loop for cut in chain]
    initial = loops[0].args[2:]
    build = Builder([], loops[0].position)
    has_steps = [_has_steps(build, loop) for loop in loops]
    started = [has_steps[0]]  # for each loop: whether it, or one before it, has a step
    for condition in has_steps[1:]:
        started.append(build("or", started[-1], condition))

    with build.inside(Block()) as pipelined:
        state = _prologue(build, chain, has_steps, initial)
        for number, cut in enumerate(chain):
            build.position = cut.loop.position
            start, stop = cut.loop.args[:2]
            step = cut.loop.attrs["step"]
            # The prologue has started this loop's first step, unless an earlier loop had a step to start.
            first_index = build("add", start, step)
            if number > 0:
                first_index = build("where", started[number - 1], start, first_index)
            results = [value.like() for value in state]
            state = build.op("for", [first_index, stop, *state], results, [cut.steady_body()], step=step).results
        pipelined.yields = chain[-1].finish_step(build.ops, state)
    branch = build.op("if", [started[-1]], loops[-1].results, [pipelined, Block(yields=list(initial))])

    at = block.ops.index(loops[0])
    block.ops[at : at + len(loops)] = build.ops
    return branch


def _has_steps(build: Builder, loop: Op) -> Value:
    """Builds the test of whether the loop runs at all."""
    start, stop = loop.args[:2]
    if loop.attrs["step"] > 0:
        return build("lt", start, stop)
    return build("lt", stop, start)


def _prologue(build: Builder, chain: list[Cut], has_steps: list[Value], initial: list[Value]) -> list[Value]:
    """Starts the first step of the first of these loops that has any, and returns the state. One of them has."""
    cut = chain[0]
    if len(chain) <= 1 + cut.loop.attrs.get("leads", 0):
        return cut.start_step(build.ops, cut.loop.args[0], initial)
    with build.inside(Block()) as this_loop:
        this_loop.yields = cut.start_step(build.ops, cut.loop.args[0], initial)
    with build.inside(Block()) as later_loop:
        later_loop.yields = _prologue(build, chain[1:], has_steps[1:], initial)
    state = [value.like() for value in cut.state]
    return build.op("if", [has_steps[0]], state, [this_loop, later_loop]).results
