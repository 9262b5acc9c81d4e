"""Gives each role its own program: the one sequence, less what the others do. Each recomputes the scalars it needs.

All roles follow that one order, and each ring is at least as deep as it needs there, so they cannot deadlock.

    slot, x = transfer              loader:  slot, x = acquire          math:  slot, x = wait
        copy a[..]          =>               copy a[..]                        issue x, ..
    issue x, ..                              publish slot                      release slot
    release slot
"""

from collections import Counter

from raddle.ir.core import Block, Channel, Op, Program, Role, Value
from raddle.ir.edit import carried, clone, rebuild, remove_dead
from raddle.ir.ops import KINDS
from raddle.machines import Machine
from raddle.passes.schedule import Schedule


def split_roles(program: Program, schedule: Schedule, machine: Machine) -> None:
    _find_least_depths(program.body, Counter(), {}, set())
    items = program.body.ops.pop()
    for role in program.roles:
        body = Block(ops=clone([items], {}))
        _keep_share(body, role, program.role("math"))
        program.body.ops.append(Op("role", [], [], items.position, {"role": role}, [body]))


def _keep_share(body: Block, role: Role, math: Role) -> None:
    producing = {inner for op in body.walk() if op.kind == "transfer" for inner in op.body.ops}
    for op, build in rebuild(body):
        if op.kind == "transfer":
            channel = op.attrs["channel"]
            if role is channel.producer:
                build.op("acquire", [], op.body.params, **op.attrs)
                build.ops += op.body.ops
                build.op("publish", op.body.params[:1], channel=channel)
            if role in channel.consumers:
                build.op("wait", [], op.results, **op.attrs)
        elif op in producing or role is math or not KINDS[op.kind].effect:
            build.ops.append(op)
        if op.kind == "release":
            del op.args[1:]
    kept = body.ops[0]
    remove_dead(body)
    body.ops = [kept]


def _find_least_depths(
    block: Block, filled: Counter[Channel], numbers: dict[Value, tuple[Channel, int]], held: set[tuple[Channel, int]]
) -> None:
    """Walks each loop twice. Slots are filled in turn, so a ring must reach from the oldest one held to the newest."""

    def hand_on(targets: list[Value], sources: list[Value]) -> None:
        numbers.update({target: numbers[source] for target, source in zip(targets, sources) if source in numbers})

    for op in block.ops:
        if op.kind == "transfer":
            channel = op.attrs["channel"]
            filled[channel] += 1
            numbers[op.result] = channel, filled[channel]
            held.add(numbers[op.result])
            oldest = min(number for ring, number in held if ring is channel)
            channel.least_depth = max(channel.least_depth, filled[channel] - oldest + 1)
        elif op.kind == "release":
            held.remove(numbers[op.args[0]])
        elif op.kind == "if":
            _find_least_depths(op.blocks[1], filled.copy(), numbers.copy(), held.copy())
            _find_least_depths(op.body, filled, numbers, held)
            hand_on(op.results, op.body.yields)
        elif op.blocks:
            params = [same[1] for same, _ in carried(op)]
            hand_on(params, op.args[2:])
            for _ in range(2 if any(param in numbers for param in params) else 1):
                _find_least_depths(op.body, filled, numbers, held)
                hand_on(params, op.body.yields)
            hand_on(op.results, params)
